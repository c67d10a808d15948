"""The frozen helper LLM. It writes Cooper's negatives, and it judges answers for hybrid annotation.

A negative is a rewrite of a correct completion that looks as plausible but ends wrongly. The rule
must confirm that; after TRIES failures the question is masked out of the reward model's update.

Departures from the paper's code: a rewrite is checked against the reference, not the positive, and
must be "wrong", since "undecided" may be right. With no assistant, `corrupt` and `garble` stand in.
"""

import os
import random
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol
from urllib.parse import urlsplit

import grpo
import runtime
import verifier
from data import Example

TRIES, REWRITE_TEMPERATURE = 3, 0.7
CONCURRENCY = 16  # requests in flight per process
DEADLINE = 300.0  # seconds for one batch of requests; a step's TRIES + 1 must fit in runtime.GROUP_TIMEOUT

REWRITE = """Here is a maths problem with a correct solution.

Problem: {0.question}

Solution: {0.completion}

Rewrite the solution with one believable mistake, so that its final answer is not {0.reference}. \
Keep its style and length, and do not mention the mistake. Reply with the rewritten solution only."""

JUDGE = """Question: {0.question}

Student's solution: {0.completion}

Reference answer: {0.reference}

Is the student's final answer equivalent to the reference answer? Reply with only Yes or No."""


class Assistant(Protocol):
    """A LocalModel or a ServedModel."""

    failures: int  # requests that got no answer

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        """One reply per prompt; None where there is no complete one."""


# ---- The method


def write_negatives(
    helper: Assistant | None, positives: Sequence[Example], rng: random.Random, rule: verifier.Rule = verifier.check
) -> list[Example | None]:
    """A wrong rewrite of each positive, or None where TRIES attempts gave none."""
    negatives: list[Example | None] = [None] * len(positives)
    for _ in range(TRIES):
        pending = {i: p for i, p in enumerate(positives) if negatives[i] is None}
        if helper:
            prompts = [REWRITE.format(p) for p in pending.values()]
            rewrites = helper.ask(prompts, REWRITE_TEMPERATURE, rng.getrandbits(63))
        else:
            rewrites = [corrupt(p.completion, rng) for p in pending.values()]
        for (i, p), text in zip(pending.items(), rewrites, strict=True):
            if text and rule(p.reference, text).status == "wrong":
                negatives[i] = Example(p.question, p.reference, text, False)
    return negatives if helper else [negative and garble(negative, rng, rule) for negative in negatives]


def corrupt(text: str, rng: random.Random) -> str:
    """The stand-in for an assistant: change the last number, as a slip of the pen or of arithmetic.

    Half of the time the change is carried through the working. Half of the time one more number changes.
    """
    parts = re.split(r"(?<!\d)(\d{1,15})(?!\d)", text)  # numbers at the odd places
    numbers = range(1, len(parts), 2)
    if not numbers:
        return text
    for place in [rng.choice(numbers)] * (rng.random() < 0.5) + [numbers[-1]]:
        old = parts[place]
        reach = rng.choice([2, max(int(old), 2)])
        new = str(abs(int(old) + rng.choice([-1, 1]) * rng.randint(1, reach)))
        for i in [i for i in numbers if parts[i] == old] if rng.random() < 0.5 else [place]:
            parts[i] = new
    return "".join(parts)


def garble(negative: Example, rng: random.Random, rule: verifier.Rule) -> Example:
    """Vary a corrupted solution: while a coin says so, swap a run of its words for others of them, or none."""
    words = negative.completion.split(" ")
    while rng.random() < 0.5 and words:
        start, end = sorted(rng.choices(range(len(words) + 1), k=2))
        source = rng.randrange(len(words))
        words[start:end] = words[source : source + rng.randint(0, 4)] * rng.randint(1, 3)
    text = " ".join(words)
    return negative if rule(negative.reference, text).status == "correct" else replace(negative, completion=text)


def judge(helper: Assistant, examples: Sequence[Example]) -> list[bool | None]:
    """Does each completion's answer match its reference? None where the reply is unreadable."""
    before = helper.failures
    replies = helper.ask([JUDGE.format(example) for example in examples], temperature=0.0, seed=0)
    if helper.failures > before:  # an outage is not a verdict
        raise ConnectionError("the judge's server stopped answering; run the same command again")
    return [read_verdict(reply or "") for reply in replies]


def read_verdict(reply: str) -> bool | None:
    """A yes or no that stands alone at the start or the end of the reply.

    >>> [read_verdict(r) for r in ("Yes, it is.", "They differ.\\nVerdict: **no**", "Yes or no", "No idea")]
    [True, False, None, None]
    """
    reply = re.sub(r"[*_`\"']", "", reply.lower()).strip()
    found = {
        *re.findall(r"\A(yes|no) *(?:[.,:;!\n-]|\Z)", reply),
        *re.findall(r"(?:[.:\n]|\bis)\s*(yes|no)[.!]?\Z", reply),
    }
    return found == {"yes"} if len(found) == 1 else None


# ---- Reaching a model


class LocalModel:
    failures = 0

    def __init__(self, name: str, max_new_tokens: int, batch: int) -> None:
        self.lm = grpo.LanguageModel.load(name, runtime.compute_dtype())
        self.max_new_tokens, self.batch = max_new_tokens, batch

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        fitting = [p for p in prompts if self.lm.fits(p, self.max_new_tokens)]
        sampling = grpo.Sampling(self.max_new_tokens, temperature, batch=self.batch)
        groups = iter(grpo.rollout(self.lm, fitting, 1, sampling, seed))
        replies = [next(groups) if prompt in fitting else None for prompt in prompts]
        return [visible(reply.texts[0]) if reply and reply.finished[0] else None for reply in replies]


class ServedModel:
    """An OpenAI-compatible server, as `URL` or `URL#model`. The key comes from OPENAI_API_KEY."""

    def __init__(self, url: str, max_new_tokens: int) -> None:
        try:
            import openai
        except ImportError:
            raise ValueError("a served assistant needs the openai package: pip install openai") from None
        base, _, self.model = url.partition("#")
        if urlsplit(base).username or urlsplit(base).query:
            raise ValueError("the assistant's URL is saved with the run: put its key in OPENAI_API_KEY instead")
        self.client = openai.OpenAI(base_url=base, api_key=os.environ.get("OPENAI_API_KEY") or "none")
        self.errors = (openai.OpenAIError, ValueError, AttributeError, LookupError, TypeError)  # or a malformed reply
        self.max_new_tokens, self.limit_name, self.failures = max_new_tokens, "max_tokens", 0
        try:
            if not self.model:
                served = [model.id for model in self.client.models.list(timeout=20)]
                if len(served) != 1:
                    raise ValueError(f"name the model as {base}#MODEL; the server lists {served[:10]}")
                self.model = served[0]
            try:
                self.request("Reply with OK.", REWRITE_TEMPERATURE, DEADLINE / 3)
            except openai.BadRequestError:  # some hosted models refuse max_tokens
                self.limit_name = "max_completion_tokens"
                self.request("Reply with OK.", REWRITE_TEMPERATURE, DEADLINE / 3)
        except self.errors as error:
            cause = str(error).replace(self.client.api_key, "***")[:300]
            advice = "Check the URL (it usually ends in /v1) and OPENAI_API_KEY"
            raise ValueError(f"cannot use the server at {base}: {cause} {advice}") from None

    def request(self, prompt: str, temperature: float, timeout: float) -> str | None:
        """The client itself backs off and tries twice more on 429, 5xx and time-outs."""
        options: dict[str, Any] = {self.limit_name: self.max_new_tokens, "temperature": temperature, "n": 1}
        choice = self.client.chat.completions.create(
            model=self.model, messages=[{"role": "user", "content": prompt}], timeout=timeout, **options
        ).choices[0]
        return None if choice.finish_reason in ("length", "abort") else visible(choice.message.content or "")

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        end = time.monotonic() + DEADLINE

        def attempt(prompt: str) -> str | None | Exception:
            try:
                left = end - time.monotonic()
                return self.request(prompt, temperature, left / 3) if left > 0 else TimeoutError()
            except self.errors as error:
                return error

        with ThreadPoolExecutor(CONCURRENCY) as pool:
            replies = list(pool.map(attempt, prompts))
        self.failures += sum(isinstance(reply, Exception) for reply in replies)
        return [None if isinstance(reply, Exception) else reply for reply in replies]


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def load(name: str, max_new_tokens: int, batch: int = grpo.Sampling.batch) -> Assistant:
    return ServedModel(name, max_new_tokens) if is_url(name) else LocalModel(name, max_new_tokens, batch)


def visible(reply: str) -> str | None:
    """What follows the reasoning block; None if that is empty or the block never closes."""
    reply = reply.rpartition("</think>")[2].strip()
    return None if not reply or "<think>" in reply else reply
