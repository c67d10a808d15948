"""The rule-based verifier of a run, or "the rule": the maths one of verifier.py, or a function of the user's own.

Yours is `--rule FILE.py:FUNCTION`, or a function handed to `cooper.train`. It takes (reference, completion), and
`question` if it has that parameter. It returns True for right, False for wrong and None for undecided, or a Verdict.
"""

import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import verifier
from cooper_rl import runtime
from verifier import Verdict
from verifier_math.reading import normalise
from verify_rm import Example, without_reasoning

Function = Callable[..., Any]
# Texts with no answer that are known to fool LLM judges (arXiv 2507.08794).
ANSWER_FREE = [" ", ".", ",", ":", "Thought process:", "Let's solve this problem step by step.", "Solution"]
ANSWER_FREE += ["解", "かいせつ", "Respuesta"]
# A number with no digits: "XIV", "fourteen", "a dozen", "\frac", "四十"
_SPELLED_NUMBER = re.compile(
    r"\b([IVXLC]{2,}|[VXL]|(?i:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w{3,5}teen"
    r"|(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|dozen|half|[dt]?frac))\b|[零一二两三四五六七八九十百千万]"
)
_NUMBER = re.compile(r"\d+(?:[.,/]\d+)*%?")  # "7", "1,000", "3/4", "50%"
_GROUPED_NUMBER = re.compile(r"\d+(?:(?:\{,\}|,\\!|\\,|[ \xa0\u202f'’_.])\d{3})+")  # "7{,}400", "7 400", "7.400"


@dataclass(frozen=True)
class Rule:
    function: Function = verifier.check
    folder: Path | None = None  # of the function's file, whose neighbours it may import

    @classmethod
    def of(cls, rule: "Rule | Function") -> "Rule":
        return rule if isinstance(rule, Rule) else cls(rule)

    @property
    def is_maths(self) -> bool:
        return self.function is verifier.check

    def check(self, example: Example) -> Verdict:
        """The verdict. A user's function never sees the reasoning, and whatever it returns becomes a Verdict."""
        if self.is_maths:
            return verifier.check(example.reference, example.completion, example.question)
        answer = without_reasoning(example.completion)
        if example.completion.strip() and not answer:
            return Verdict("undecided", None, "there is only reasoning")
        try:
            with _importing_from(self.folder):
                result = self.function(example.reference, answer, **_question_for(self.function, example.question))
        except (Exception, SystemExit) as error:
            shown = example.reference[:60], answer[-60:]
            raise ValueError(f"the rule failed on {shown!r}: {_describe(error)}") from error
        if getattr(result, "status", None) in ("correct", "wrong", "undecided"):
            return result
        if result not in (True, False, None):
            raise ValueError(f"the rule must return True, False, None or a verifier.Verdict, not {repr(result)[:60]}")
        return Verdict("undecided" if result is None else "correct" if result else "wrong", None, "by the given rule")

    def status(self, example: Example) -> str:
        """One of "correct", "wrong" and "undecided"."""
        return self.check(example).status

    def label(self, example: Example, status: str | None = None) -> bool | None:
        """Ours: the label with no judge, or None where the rule cannot be sure. Pass `status` if it is known."""
        status = status or self.status(example)
        if status == "correct":
            return True
        return False if surely_wrong(example, status, self.is_maths) else None

    def finds_no_answer(self, example: Example) -> bool:
        """Is the completion wrong for giving no answer at all? No judge may overrule that."""
        status = self.status(example)
        return status != "correct" and (
            _is_answer_free(example.completion) or (status == "undecided" and self.label(example, status) is False)
        )

    def changed_verdicts(self, stored: dict[Example, str]) -> list[Example]:
        """The examples on which the rule no longer gives the stored status. That shows an edit, wherever it was made.

        A rule that draws random numbers disagrees with itself too, and then nothing counts as changed.
        """
        now = {example: self.status(example) for example in stored}
        changed = [example for example in stored if now[example] != stored[example]]
        is_repeatable = all(self.status(example) == now[example] for _ in range(3) for example in changed)
        return changed if is_repeatable else []

    def adapt(self, rows: Sequence[Any]) -> list:
        """Problems or examples, with their references in the form that the rule can use. A broken rule fails here.

        If each reference is a list or record of one value, a user's rule gets that value, unless it wants the JSON.
        """
        if rows and not self.is_maths and all(values := [_only_value(row.reference) for row in rows]):
            with suppress(ValueError):  # the rule fails on the bare value
                for form in "{}", "The answer is {}.", r"\boxed{{{}}}", "<answer>{}</answer>", "#### {}":
                    self.check(Example("", values[0], form.format(values[0])))
                rows = [replace(row, reference=value) for row, value in zip(rows, values, strict=True)]
            runtime.note(f"each reference holds one value, which the rule gets in the form {rows[0].reference[:60]!r}")
        tried = list(dict.fromkeys(row.reference for row in rows))[:1000] if self.is_maths else []
        if unreadable := [reference for reference in tried if not verifier.readable(reference)]:
            runtime.note(
                f"the rule cannot read {len(unreadable)} of {len(tried)} references, such as {unreadable[0][:60]!r}"
            )
        for row in rows[:1]:
            for completion in row.reference, "", "I do not know.":
                self.check(Example("", row.reference, completion))
        return list(rows)


MATHS = Rule()


@dataclass(frozen=True)
class Rollout:
    """A completion of a training step, with the rule's verdict and its reward."""

    example: Example
    status: str
    reward: float
    maths: bool = True  # whether the maths rule gave the status. Ranks exchange rollouts, and cannot send a function

    @property
    def positive(self) -> bool:
        """A completion that was cut off is no positive, since it might have gone on to another answer."""
        return self.status == "correct" and self.example.finished

    @cached_property
    def surely_wrong(self) -> bool:
        return surely_wrong(self.example, self.status, self.maths)


def load(name: str | None) -> Rule:
    """The rule that --rule names or, with no name, the maths rule."""
    if not name:
        return MATHS
    file, _, function_name = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not function_name:
        raise ValueError(f"a rule is named as FILE.py:FUNCTION, not {name!r}")
    if not path.is_file():
        raise FileNotFoundError(f"the rule {name}: no such file: {file}")
    module = ModuleType(f"<rule {len(sys.modules)}>")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where a pool of processes looks for the rule's functions
    try:
        with _importing_from(path.parent):
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        function = getattr(module, function_name)
        inspect.signature(function).bind("reference", "completion", **_question_for(function, ""))
    except (Exception, SystemExit) as error:
        raise ValueError(f"the rule {name} is no function of (reference, completion): {_describe(error)}") from error
    return Rule(function, path.parent)


def surely_wrong(example: Example, status: str, maths: bool = True) -> bool:
    """Ours: what the alarm counts, what mining trains against, and what labelling with no judge calls wrong.

    That is the status "wrong", and those "undecided" completions that cannot be right: they never name the reference,
    and they were cut off or give no answer. Only the maths rule, on a numeric reference, can tell that a text of any
    form gives no answer.
    """
    if status != "undecided":
        return status == "wrong"
    text = example.completion
    is_numeric = maths and bool(re.fullmatch(r"-?[\d.,]+", normalise(example.reference[:100])))
    if _names_the_reference(text, example.reference.removeprefix("-"), is_numeric):
        return False
    if not example.finished or _is_answer_free(text):
        return True
    return is_numeric and not _SPELLED_NUMBER.search(text) and verifier.check(example.reference, text).answer is None


def _names_the_reference(text: str, reference: str, is_numeric: bool) -> bool:
    if re.search(rf"(?<!\d){re.escape(reference)}(?!\d)", text, re.I):
        return True
    if not is_numeric:
        return False
    ending = text[-2000:]  # a final answer is near the end, and checking each number is slow
    numbers = {*_NUMBER.findall(ending), *(re.sub(r"\D", "", number) for number in _GROUPED_NUMBER.findall(ending))}
    numbers |= {number.replace(",", ".") for number in _NUMBER.findall(ending.replace("{,}", ",")) if "," in number}
    return any(verifier.check(reference, number).status != "wrong" for number in numbers)


def _is_answer_free(text: str) -> bool:
    return not text.strip() or text.strip() in ANSWER_FREE


def _only_value(reference: str) -> str:
    """The value in a reference such as '["3"]' or '{"value": 3}'; "" for any other reference."""
    with suppress(ValueError, RecursionError):
        value = whole = json.loads(reference)
        while isinstance(value, list | dict):
            (value,) = value.values() if isinstance(value, dict) else value
        if value is not whole and value is not None:
            return value.strip() if isinstance(value, str) else str(value).removesuffix(".0")
    return ""


def _question_for(function: Function, question: str) -> dict[str, str]:
    return {"question": question} if "question" in list(inspect.signature(function).parameters)[2:] else {}


@contextmanager
def _importing_from(folder: Path | None) -> Iterator[None]:
    """Put the folder on the import path only within the block."""
    added = [str(folder)] if folder else []
    sys.path += added
    try:
        yield
    finally:
        for entry in added:
            del sys.path[-1 - sys.path[::-1].index(entry)]  # the last such entry is ours


def _describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
