"""The frozen helper LLM. It writes Cooper's negatives, and it judges answers for hybrid annotation.

A negative is a rewrite of a correct completion that looks as plausible but ends wrongly. The rule
must confirm that; after TRIES failures the question is masked out of the reward model's update.

Ours, against the authors' code: a rewrite is checked against the reference, not the positive. It must be about as
long as its positive, and surely wrong, since "undecided" may be right. With no assistant, `corrupt` stands in.
"""

import collections
import copy
import os
import random
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import TimeoutError as Silence
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol
from urllib.parse import urlsplit

import rules
import runtime
import verifier
from records import Example, without_reasoning
from sampler import LanguageModel, Prompting, Sampling, rollout

TRIES, REWRITE_TEMPERATURE = 3, 0.7
CONCURRENCY = 16  # requests in flight per process
DEADLINE = 300.0  # seconds of silence after which a server counts as down; TRIES + 1 must fit in runtime.GROUP_TIMEOUT
# How chat formats spell their control tokens. A server would obey one that it found in our text.
CONTROL = re.compile(r"<[|｜][^<>\s]{1,40}>|</?(s|bos|eos|think|\w+_of_turn)>|\[/?(INST|SYSTEM_PROMPT)\]")

# A small model that is shown the question answers it, and one that is shown an example copies it. So: neither.
REWRITE = """Text: "{0.completion}"

Change the text so that its final answer is no longer {0.reference}, but another, believable one. \
Change as little as you can. Write out the full changed text, and nothing else."""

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
    helper: Assistant | None,
    positives: Sequence[Example],
    rng: random.Random,
    rule: verifier.Rule = verifier.check,
    trusted: Assistant | None = None,  # a judge, for rewrites on which the rule is undecided
    refused: collections.Counter[str] | None = None,  # counts the other rewrites, by cause
) -> list[Example | None]:
    """A wrong rewrite of each positive, or None where TRIES attempts gave none."""
    refused = collections.Counter() if refused is None else refused
    negatives: list[Example | None] = [None] * len(positives)
    for _ in range(TRIES):
        pending = [i for i, negative in enumerate(negatives) if negative is None]
        rewrites = dict(zip(pending, _rewrite(helper, [positives[i] for i in pending], rng), strict=True))
        verdicts = {i: _verdict_on(rewrites[i], positives[i], rule) for i in pending}
        undecided = {i: rewrites[i] for i in pending if verdicts[i] == "undecided"}
        verdicts |= dict.fromkeys(judged_wrong(trusted, undecided), "wrong")
        for i, verdict in verdicts.items():
            if verdict == "wrong":
                negatives[i] = rewrites[i] if helper else garble(rewrites[i], rng, rule)
            else:
                refused[verdict] += 1
    return negatives


def _verdict_on(rewrite: Example, positive: Example, rule: verifier.Rule) -> str:
    """The rule's verdict, unless the rewrite is "missing", or differs so in "length" that the RM would learn that."""
    if not rewrite.completion:
        return "missing"
    shorter, longer = sorted(len(without_reasoning(example.completion)) for example in (rewrite, positive))
    return "length" if longer > 2 * shorter + 20 else rules.verdict(rule, rewrite).status


def _rewrite(helper: Assistant | None, positives: list[Example], rng: random.Random) -> list[Example]:
    if helper and positives:
        replies = helper.ask([fill(REWRITE, e) for e in positives], REWRITE_TEMPERATURE, rng.getrandbits(63))
        texts = [unquoted(reply or "") for reply in replies]
    else:
        texts = [corrupt(without_reasoning(e.completion), rng) for e in positives]
    return [replace(e, completion=text, label=False) for e, text in zip(positives, texts, strict=True)]


def fill(template: str, example: Example) -> str:
    """A prompt in which the example's text can neither start a new turn nor pose as the reference."""
    completion = re.sub(r"(?i)reference\s+(?=answer)", "", without_reasoning(example.completion))
    text = template.format(replace(example, completion=completion))
    return CONTROL.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)


def unquoted(reply: str) -> str:
    """Drop the prompt's frame if the reply repeats it, or the RM could tell a negative by its quotation marks."""
    framed = re.fullmatch(r'(?:Text: )?"(.*)"', reply, re.S)
    return framed[1] if framed else reply


def corrupt(text: str, rng: random.Random) -> str:
    """The stand-in for an assistant: change the last number, as a slip of the pen or of arithmetic.

    Half of the time the change is carried through the working. Half of the time one more number changes.
    """
    parts = re.split(r"(?<!\d)(\d{1,15})(?!\d)", text)  # numbers at the odd places
    numbers = range(1, len(parts), 2)
    if not numbers:
        return text
    other = rng.choice(numbers)
    places = [other, numbers[-1]] if rng.random() < 0.5 else [numbers[-1]]
    for place in places:
        old = parts[place]
        reach = rng.choice([2, max(int(old), 2)])
        new = str(abs(int(old) + rng.choice([-1, 1]) * rng.randint(1, reach)))
        carried_through = rng.random() < 0.5
        for i in numbers:
            if i == place or (carried_through and parts[i] == old):
                parts[i] = new
    return "".join(parts)


def garble(negative: Example, rng: random.Random, rule: verifier.Rule) -> Example:
    """Vary a corrupted solution: while a coin says so, swap a run of its words for others of them, or none."""
    words = negative.completion.split(" ")
    while rng.random() < 0.5 and words:
        start, end = sorted(rng.choices(range(len(words) + 1), k=2))
        source = rng.randrange(len(words))
        words[start:end] = words[source : source + rng.randint(0, 4)] * rng.randint(1, 3)
    garbled = replace(negative, completion=" ".join(words))
    return garbled if _verdict_on(garbled, negative, rule) == "wrong" else negative


# ---- Judging


def judge(helper: Assistant, examples: Sequence[Example], spare: int = 0) -> list[bool | None]:
    """Does each answer match its reference? None for a reply that is unreadable or refused, and for `spare` crashes."""
    before = helper.failures
    replies = helper.ask([fill(JUDGE, example) for example in examples], temperature=0.0, seed=0)
    if (failed := helper.failures - before) > min(spare, getattr(helper, "crashes", 0)):  # an outage is no verdict
        cause = getattr(helper, "last_error", "no answer")
        raise ConnectionError(f"the judge's server failed on {failed} of {len(examples)} requests ({cause})")
    return [read_verdict(reply or "") for reply in replies]


def judged_wrong(trusted: Assistant | None, examples: dict[int, Example]) -> list[int]:
    """The keys of the examples that the judge calls wrong. An outage costs these, and training goes on."""
    if trusted and examples:
        with suppress(ConnectionError):
            verdicts = judge(trusted, list(examples.values()))
            return [key for key, correct in zip(examples, verdicts, strict=True) if correct is False]
    return []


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

    def __init__(
        self,
        name: str,
        max_new_tokens: int,
        batch: int,
        engine: str = Sampling.engine,
        loaded: LanguageModel | None = None,  # the same model, frozen, if its weights are in memory already
    ) -> None:
        self.lm = copy.copy(loaded) if loaded else LanguageModel.load(name, runtime.compute_dtype())
        self.lm.prompting = Prompting(thinking=False)  # Qwen advises against greedy decoding while it thinks
        self.max_new_tokens, self.batch, self.engine = max_new_tokens, batch, engine

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        room = min(self.max_new_tokens, self.lm.context // 2)
        fitting = [i for i, prompt in enumerate(prompts) if self.lm.fits(prompt, room)]
        sampling = Sampling(room, temperature, batch=self.batch, engine=self.engine)
        groups = rollout(self.lm, [prompts[i] for i in fitting], 1, sampling, seed)
        replies = {i: visible(group.texts[0]) for i, group in zip(fitting, groups, strict=True) if group.finished[0]}
        return [replies.get(i) for i in range(len(prompts))]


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
        self.connect = lambda: openai.OpenAI(base_url=base, api_key=os.environ.get("OPENAI_API_KEY") or "none")
        self.client = self.connect()
        self.max_new_tokens = max_new_tokens
        self.failures, self.last_error = 0, ""
        self.refused, self.last_refusal = 0, ""
        try:
            self.model = self.model or self.only_model(base)
            self.find_accepted_options()
        except Exception as error:  # a malformed reply can raise anything
            advice = "" if is_refusal(error) else ". Check the URL (it usually ends in /v1) and OPENAI_API_KEY"
            raise ValueError(f"cannot use the server at {base}: {self.describe(error)}{advice}") from None

    def only_model(self, base: str) -> str:
        served = [model.id for model in self.client.models.list(timeout=20)]
        if len(served) != 1:
            raise ValueError(f"name the model as {base}#MODEL; the server lists {served[:10]}")
        return served[0]

    def find_accepted_options(self) -> None:
        """Some models refuse `max_tokens`, some a limit beyond their context, and some a temperature."""
        refusals = []
        for self.takes_temperature in True, False:  # noqa: B020
            for self.limit_name in "max_tokens", "max_completion_tokens", "":  # noqa: B020
                try:
                    self.request("Reply with OK.", REWRITE_TEMPERATURE, DEADLINE)
                    return
                except Exception as error:
                    if not is_refusal(error):
                        raise
                    refusals.append(error)
        raise refusals[-1]

    def request(self, prompt: str, temperature: float, timeout: float, limited: bool = True) -> str | None:
        """The client itself backs off and tries twice more on 429, 5xx and time-outs."""
        options: dict[str, Any] = {"temperature": temperature} if self.takes_temperature else {}
        if limited and self.limit_name:
            options[self.limit_name] = self.max_new_tokens
        choice = self.client.chat.completions.create(
            model=self.model, messages=[{"role": "user", "content": prompt}], timeout=timeout, n=1, **options
        ).choices[0]
        return None if choice.finish_reason in ("length", "abort") else visible(choice.message.content or "")

    def attempt(self, prompt: str, temperature: float) -> str | None | Exception:
        """A refused prompt may fit without our limit on the reply. If it is refused again, it has no reply."""
        for limited in True, False:
            try:
                return self.request(prompt, temperature, CONCURRENCY * DEADLINE, limited)  # it may wait its turn
            except Exception as error:
                if not is_refusal(error):
                    return error
                self.last_refusal = self.describe(error)
        self.refused += 1
        return None

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        replies, self.crashes = {}, 0
        with ThreadPool(CONCURRENCY) as pool:  # its threads are daemons, so Ctrl-C need not wait for them
            done = pool.imap_unordered(lambda i: (i, self.attempt(prompts[i], temperature)), range(len(prompts)))
            try:
                for _ in runtime.progress(prompts, "requests", leave=False, delay=10):
                    i, reply = done.next(timeout=DEADLINE)
                    if isinstance(reply, Exception):
                        self.last_error = self.describe(reply)
                        self.crashes += getattr(reply, "status_code", 0) == 500 or isinstance(reply, LookupError)
                    else:
                        replies[i] = reply
            except Silence:
                self.client.close()
                self.client = self.connect()
                self.last_error = f"no answer in {DEADLINE:g} s"
        self.failures += len(prompts) - len(replies)
        return [replies.get(i) for i in range(len(prompts))]

    def describe(self, error: Exception) -> str:
        key = os.environ.get("OPENAI_API_KEY")
        text = runtime.first_line(error)
        return (text.replace(key, "***") if key else text)[:300]


def is_refusal(error: Exception) -> bool:
    """Is it this request that the server objects to? Then asking again is no use."""
    return getattr(error, "status_code", None) in (400, 413, 422)


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def load(name: str, max_new_tokens: int, batch: int = Sampling.batch) -> Assistant:
    return ServedModel(name, max_new_tokens) if is_url(name) else LocalModel(name, max_new_tokens, batch)


def visible(reply: str) -> str | None:
    """What follows the reasoning block; None if that is empty or the block never closes."""
    return without_reasoning(reply.encode(errors="replace").decode()) or None  # JSON can carry half a character
