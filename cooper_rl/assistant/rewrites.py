"""The source of stage 2's negatives in the paper: an assistant LLM rewrites a positive so that its answer is wrong."""

import random
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import grpo
from cooper_rl.assistant.alignment import matching_span
from verify_rm import Example, without_reasoning

TEMPERATURE = 0.7  # as in the authors' code
# Worded for small models, which answer a question that is put to them directly, and copy any example that they see.
# The smallest do better with no question at all, since they retell it or solve it again.
PROMPT_WITHOUT_QUESTION = """Text: "{completion}"

Change the text so that its final answer is no longer {reference}, but another, believable one. \
Change as little as you can. Write out the full changed text, and nothing else."""
PROMPT = 'We need a wrong answer to the quiz question "{question}"\n\n' + PROMPT_WITHOUT_QUESTION
# How chat formats spell their control tokens: "<|im_end|>", "</s>", "[INST]". A server would obey one in our text.
CONTROL = re.compile(r"<[|｜][^<>\s]{1,40}>|<\w+\|>|</?(s|bos|eos|think|\w+_of_turn)>|\[/?(INST|SYSTEM_PROMPT|THINK)\]")
LENGTH_RATIO, LENGTH_SLACK = 2, 20  # a rewrite may be twice as long as its positive or half as long, and 20 characters


class Rewrite(NamedTuple):
    """A candidate for a negative."""

    example: Example
    flaw: str | None = None  # why it cannot be a negative whatever its answer: "missing", "form" or "length"


class NegativeSource(Protocol):
    """An `Assistant`, or one of the other sources in extensions.py."""

    def rewrite(self, positives: Sequence[Example], rng: random.Random) -> list[Rewrite]:
        """One attempt at a wrong version of each positive."""


class CutOff(str):
    """A reply that did not end normally, or never got past its reasoning."""


class Assistant:
    """What a local model and a served one have in common."""

    rewrite_prompt = PROMPT
    stop: Sequence[str] = ()  # the policy's stop texts
    failures = 0  # requests that got no reply
    last_error = ""

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        """One reply for each prompt, or None where there is none."""
        raise NotImplementedError

    def ask_for_rewrites(self, positives: Sequence[Example], seed: int) -> list[str | None]:
        return self.ask([fill(self.rewrite_prompt, positive) for positive in positives], TEMPERATURE, seed)

    def rewrite(self, positives: Sequence[Example], rng: random.Random) -> list[Rewrite]:
        replies = self.ask_for_rewrites(positives, rng.getrandbits(63)) if positives else []
        return [self.read_rewrite(reply, positive) for reply, positive in zip(replies, positives, strict=True)]

    def read_rewrite(self, reply: str | None, positive: Example) -> Rewrite:
        """A negative must differ from its positive only in content, or the RM learns the assistant's style."""
        as_written = replace(positive, completion=str(reply or ""), label=False)
        if not reply or isinstance(reply, CutOff):
            return Rewrite(as_written, "missing")
        span = matching_span(reply, without_reasoning(positive.completion), positive.reference)
        if span is None:
            return Rewrite(as_written, "form")
        negative = replace(as_written, completion=grpo.cut_at_stop(span, self.stop))
        return Rewrite(negative, flaw_in(negative, positive))


def flaw_in(rewrite: Example, positive: Example) -> str | None:
    if not rewrite.completion:
        return "missing"
    shorter, longer = sorted(len(without_reasoning(example.completion)) for example in (rewrite, positive))
    # If the lengths differ this much, the RM could separate the pair by length alone.
    return "length" if longer > LENGTH_RATIO * shorter + LENGTH_SLACK else None


def fill(template: str, example: Example) -> str:
    """A prompt in which the example's text can neither start a new turn nor pose as the reference."""
    completion = re.sub(r"(?i)reference\s+(?=answer)", "", without_reasoning(example.completion))
    parts = {"question": example.question, "reference": example.reference, "completion": completion}
    text = re.sub(r"\{(question|reference|completion)\}", lambda name: parts[name[1]], template)
    return CONTROL.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)


def visible(reply: str, ended: bool) -> str:
    """The text after the reasoning, or else the whole reply as a `CutOff`."""
    reply = reply.encode(errors="replace").decode()  # JSON can carry half a character
    return (ended and without_reasoning(reply)) or CutOff(reply)
