"""The frozen helper LLM, local or served. It rewrites positives for stage 2, and judges answers for the labels.

With no assistant, `corrupt` and `garble` stand in for its rewrites.
"""

import copy
import itertools
import os
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol
from urllib.parse import urlsplit

import grpo
import verifier
from cooper_rl import rules, runtime
from cooper_rl.models import loading as models
from verify_rm import Example, without_reasoning

REWRITE_TEMPERATURE = 0.7
TRIAL, PASS_MARK = 16, 14  # a judge is tried on so many right and wrong answers, and must know so many of each
CONCURRENCY = 16  # requests in flight per process
TIMEOUT = 300.0  # seconds for one request. A step's few calls must fit in runtime.GROUP_TIMEOUT
PATIENCE = 120.0  # seconds with no answer to any request, after which a busy server counts as down
NORMAL_ENDS = "stop", "eos", "eos_token", "stop_sequence", "end_turn"
NO_THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
# How chat formats spell their control tokens. A server would obey one that it found in our text.
CONTROL = re.compile(r"<[|｜][^<>\s]{1,40}>|<\w+\|>|</?(s|bos|eos|think|\w+_of_turn)>|\[/?(INST|SYSTEM_PROMPT|THINK)\]")

# A small model answers a question that is simply put to it, and copies an example if it is shown one.
REWRITE = """We need a wrong answer to the quiz question "{question}"

Text: "{completion}"

Change the text so that its final answer is no longer {reference}, but another, believable one. \
Change as little as you can. Write out the full changed text, and nothing else."""

JUDGE = """Question: {question}

Student's solution: {completion}

Reference answer: {reference}

Is the student's final answer equivalent to the reference answer? Reply with only Yes or No."""


class CutOff(str):
    """A reply that did not end normally, or never got past its reasoning. It is fit only for the log."""


class Assistant(Protocol):
    """A LocalModel or a ServedModel."""

    failures: int  # requests that got no answer

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        """One reply per prompt; None where there is none."""


# ---- Rewriting


def rewrite(helper: Assistant | None, positives: Sequence[Example], rng: random.Random, prompt: str) -> list[Example]:
    """One attempt at a wrong version of each positive."""
    if helper and positives:
        replies = helper.ask([fill(prompt, e) for e in positives], REWRITE_TEMPERATURE, rng.getrandbits(63))
    else:
        replies = [corrupt(without_reasoning(e.completion), rng) for e in positives]
    return [
        replace(positive, completion=unquoted(reply or ""), label=False, finished=not isinstance(reply, CutOff))
        for positive, reply in zip(positives, replies, strict=True)
    ]


def fill(template: str, example: Example) -> str:
    """A prompt in which the example's text can neither start a new turn nor pose as the reference."""
    completion = re.sub(r"(?i)reference\s+(?=answer)", "", without_reasoning(example.completion))
    parts = {"question": example.question, "reference": example.reference, "completion": completion}
    text = re.sub(r"\{(question|reference|completion)\}", lambda name: parts[name[1]], template)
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


def garble(negative: Example, rng: random.Random) -> Example:
    """Vary a corrupted solution: while a coin says so, swap a run of its words for others of them, or none."""
    words = negative.completion.split(" ")
    while rng.random() < 0.5 and words:
        start, end = sorted(rng.choices(range(len(words) + 1), k=2))
        source = rng.randrange(len(words))
        words[start:end] = words[source : source + rng.randint(0, 4)] * rng.randint(1, 3)
    return replace(negative, completion=" ".join(words))


# ---- Judging


def judge(helper: Assistant, examples: Sequence[Example], spare: int = 0) -> list[bool | None]:
    """Does each answer match its reference? None for a reply that is unreadable or refused, or `spare` failures."""
    before = helper.failures
    replies = helper.ask([fill(JUDGE, example) for example in examples], temperature=0.0, seed=0)
    if (failed := helper.failures - before) > spare:  # an outage is no verdict
        cause = getattr(helper, "last_error", "no answer")
        raise ConnectionError(f"the judge's server failed on {failed} of {len(examples)} requests ({cause})")
    return [None if isinstance(reply, CutOff) else read_verdict(reply or "") for reply in replies]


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


def passes_trial(helper: Assistant, examples: Sequence[Example], rule: verifier.Rule) -> bool:
    """Ours: try the judge where the rule is sure, and say so if it fails. Every rank must come here."""
    rng = runtime.rng("trial")
    pool = rng.sample(list(examples), min(len(examples), 1000))
    statuses = [rules.verdict(rule, example).status for example in pool]
    right, wrong = ([e for e, s in zip(pool, statuses, strict=True) if s == wanted] for wanted in ("correct", "wrong"))
    right = right or [replace(example, completion=example.reference) for example in pool]
    if len(wrong) < TRIAL:  # a rule may never say "wrong". Then take right answers to other questions
        moved = [replace(e, completion=other.completion) for e, other in itertools.pairwise(right)]
        wrong += [e for e in moved if e.reference not in e.completion and rules.label(e, rule) is not True]
    wrong = wrong or [replace(example, completion="I do not know.") for example in right]
    for label, known in (True, right[:TRIAL]), (False, wrong[:TRIAL]):
        agreed = runtime.together(lambda mine: judge(helper, mine), known).count(label)
        if agreed * TRIAL < PASS_MARK * len(known):
            if isinstance(helper, ServedModel) and runtime.total(helper.refused) > TRIAL - PASS_MARK:
                raise ConnectionError(f"the judge's server refuses our requests ({helper.last_error})")
            found = f"it knows {agreed} of {len(known)} {'right' if label else 'wrong'} answers for what they are"
            runtime.say(f"note: the judge fails its trial: {found}")
            return False
    return True


# ---- Reaching a model


class LocalModel:
    failures = 0

    def __init__(self, lm: grpo.LanguageModel, max_new_tokens: int, batch: int) -> None:
        self.lm, self.max_new_tokens, self.batch = copy.copy(lm), max_new_tokens, batch
        self.lm.prompting = grpo.Prompting(thinking=False)  # Qwen advises against greedy decoding while it thinks

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        room = min(self.max_new_tokens, self.lm.context // 2)
        fitting = [i for i, prompt in enumerate(prompts) if self.lm.fits(prompt, room)]
        sampling = grpo.Sampling(room, temperature, batch=self.batch)
        groups = grpo.rollout(self.lm, [prompts[i] for i in fitting], 1, sampling, seed)
        replies = {i: visible(group.texts[0], group.finished[0]) for i, group in zip(fitting, groups, strict=True)}
        return [replies.get(i) for i in range(len(prompts))]


class ServedModel:
    """An OpenAI-compatible server, as `URL` or `URL#model`."""

    def __init__(self, url: str, max_new_tokens: int) -> None:
        try:
            import openai
        except ImportError:
            raise ValueError("a served assistant needs the openai package: pip install openai") from None
        base, _, self.model = url.partition("#")
        variable = key_variable(base)
        self.key = os.environ.get(variable, "").strip()
        self.client = openai.OpenAI(base_url=base, api_key=self.key or "none", timeout=TIMEOUT, max_retries=0)
        if variable != "OPENAI_API_KEY":  # the client has taken these from the environment
            self.client.organization = self.client.project = self.client.admin_api_key = None
        self.max_new_tokens, self.last_answer = max_new_tokens, time.monotonic()
        self.failures, self.refused, self.last_error = 0, 0, ""
        try:
            self.model = self.model or self.only_model(base)
            self.find_accepted_options()
        except Exception as error:  # a malformed reply can raise anything
            advice = "" if is_refusal(error) else f". Check the URL (it usually ends in /v1) and {variable}"
            raise ValueError(f"cannot use the server at {base}: {self.describe(error)}{advice}") from None

    def only_model(self, base: str) -> str:
        served = [model.id for model in self.patiently(self.client.models.list)]
        if len(served) != 1:
            raise ValueError(f"name the model as {base}#MODEL; the server lists {served[:10]}")
        return served[0]

    def find_accepted_options(self) -> None:
        """Thinking is off, as for a local model. Hosted models refuse that option, and some of them two more."""
        styles = [("max_tokens", True, NO_THINKING), ("max_tokens", True, {})]
        styles += [("max_completion_tokens", True, {}), ("max_completion_tokens", False, {})]
        for self.style in styles:  # noqa: B020
            try:
                self.request("Reply with OK.", REWRITE_TEMPERATURE, min(self.max_new_tokens, 64))
                return
            except Exception as error:
                if not is_refusal(error) or self.style is styles[-1]:
                    raise

    def request(self, prompt: str, temperature: float, limit: int | None) -> str | None:
        limit_name, takes_temperature, extra = self.style
        options: dict[str, Any] = {"model": self.model, "messages": [{"role": "user", "content": prompt}], "n": 1}
        options |= ({"temperature": temperature} if takes_temperature else {}) | ({limit_name: limit} if limit else {})
        choice = self.patiently(self.client.chat.completions.create, **options, **extra).choices[0]
        return visible(choice.message.content or "", choice.finish_reason in NORMAL_ENDS)

    def patiently(self, call: Any, **options: Any) -> Any:
        """Wait for a busy server for as long as it answers anyone. After another fault of its own, try twice more."""
        for attempt in itertools.count():
            try:
                result = call(**options)
                self.last_answer = time.monotonic()
                return result
            except Exception as error:
                status = getattr(error, "status_code", 500)
                is_busy = status in (408, 429, 503, 504, 529) or "Timeout" in type(error).__name__
                if self.is_down() or not (is_busy or (status >= 500 and attempt < 2)):
                    raise
            time.sleep(min(2 ** (attempt - 1), 8) * random.uniform(0.5, 1))

    def is_down(self) -> bool:
        return time.monotonic() - self.last_answer > PATIENCE

    def attempt(self, prompt: str, temperature: float) -> str | None | Exception:
        """A refused prompt may fit without our limit on the reply. If it is refused again, it has no reply."""
        if self.is_down():
            return ConnectionError()
        for limit in self.max_new_tokens, None:
            try:
                return self.request(prompt, temperature, limit)
            except Exception as error:
                self.last_error = self.describe(error)
                if not is_refusal(error):
                    return error
        self.refused += 1
        return None

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        self.last_answer = time.monotonic()
        with ThreadPool(CONCURRENCY) as pool:  # its threads are daemons, so Ctrl-C need not wait for them
            coming = pool.imap(lambda prompt: self.attempt(prompt, temperature), prompts)
            replies = list(grpo.progress(coming, "requests", total=len(prompts)))
        self.failures += sum(isinstance(reply, Exception) for reply in replies)
        return [None if isinstance(reply, Exception) else reply for reply in replies]

    def describe(self, error: Exception) -> str:
        text = runtime.first_line(error)
        return (text.replace(self.key, "***") if self.key else text)[:300]


def key_variable(url: str) -> str:
    """The variable that holds this server's key. OpenAI's is for OpenAI, or else for OPENAI_BASE_URL, alone."""
    home = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com"
    return "OPENAI_API_KEY" if urlsplit(url.lower())[:2] == urlsplit(home.lower())[:2] else "COOPER_API_KEY"


def is_refusal(error: Exception) -> bool:
    """Is it this request that the server objects to? Then asking again is no use."""
    return getattr(error, "status_code", None) in (400, 413, 422)


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def load(name: str, max_new_tokens: int, batch: int = grpo.Sampling.batch) -> Assistant:
    if is_url(name):
        return ServedModel(name, max_new_tokens)
    sampler = "graph" if runtime.device().type == "cuda" else "loop"
    return LocalModel(models.language_model(name, "auto", sampler, narrow=True), max_new_tokens, batch)


def visible(reply: str, ended: bool) -> str:
    """What follows the reasoning."""
    reply = reply.encode(errors="replace").decode()  # JSON can carry half a character
    return (ended and without_reasoning(reply)) or CutOff(reply)
