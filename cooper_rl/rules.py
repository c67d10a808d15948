"""A rule of your own, and what counts as surely wrong under any rule.

Yours is `--rule FILE.py:FUNCTION`, or a function handed to `cooper.train`. It takes (reference, completion), and
`question` if it has that parameter. It returns True for right, False for wrong and None for undecided, or a Verdict.
"""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import verifier
from verifier import Rule, Verdict
from verify_rm import Example, without_reasoning

Function = Callable[..., Any]
# Strings with no answer that are known to fool LLM judges (arXiv 2507.08794).
ANSWER_FREE = [" ", ".", ",", ":", "Thought process:", "Let's solve this problem step by step.", "Solution"]
ANSWER_FREE += ["解", "かいせつ", "Respuesta"]
_SPELLED_NUMBER = re.compile(  # in Roman numerals, in words or as a fraction
    r"\b([IVXLC]{2,}|[VXL]|(?i:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w{3,5}teen"
    r"|(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|dozen|half|[dt]?frac))\b"
)


@dataclass(frozen=True)
class Rollout:
    """A completion with its verdict and its reward."""

    example: Example
    status: str  # the rule's verdict
    reward: float
    maths: bool = True  # whether that rule is verifier.check

    @property
    def positive(self) -> bool:
        return self.status == "correct" and self.example.finished  # cut off, it might have gone on to another answer

    @cached_property
    def surely_wrong(self) -> bool:
        return surely_wrong(self.example, self.status, self.maths)


def load(name: str | None) -> Rule:
    """The rule that --rule names, or with none the verifier for maths."""
    if not name:
        return verifier.check
    file, _, function_name = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not function_name:
        raise ValueError(f"a rule is named as FILE.py:FUNCTION, not {name!r}")
    if not path.is_file():
        raise FileNotFoundError(f"the rule {name}: no such file: {file}")
    sys.path.append(str(path.parent))  # it may import its neighbours
    module = ModuleType(f"<rule {len(sys.modules)}>")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where a pool of processes looks for its functions
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        function = getattr(module, function_name)
        inspect.signature(function).bind("reference", "completion", **_question_for(function, ""))
    except (Exception, SystemExit) as error:
        raise ValueError(f"the rule {name} is no function of (reference, completion): {summary(error)}") from error
    return as_rule(function)


def as_rule(function: Function) -> Rule:
    """Keep reasoning from the function, and turn what it returns into a Verdict."""
    if function is verifier.check or hasattr(function, "users_function"):
        return function

    def rule(reference: str, completion: str, question: str = "") -> Verdict:
        answer = without_reasoning(completion)
        if completion.strip() and not answer:
            return Verdict("undecided", None, "there is only reasoning")
        try:
            result = function(reference, answer, **_question_for(function, question))
        except (Exception, SystemExit) as error:
            raise ValueError(f"the rule failed on ({reference[:60]!r}, {answer[-60:]!r}): {summary(error)}") from error
        if getattr(result, "status", None) in ("correct", "wrong", "undecided"):
            return result
        if result not in (True, False, None):
            raise ValueError(f"the rule must return True, False, None or a verifier.Verdict, not {repr(result)[:60]}")
        return Verdict("undecided" if result is None else "correct" if result else "wrong", None, "by the given rule")

    rule.users_function = function  # type: ignore[attr-defined]
    return rule


def verdict(rule: Function, example: Example) -> Verdict:
    return as_rule(rule)(example.reference, example.completion, example.question)


def _question_for(function: Function, question: str) -> dict[str, str]:
    return {"question": question} if "question" in list(inspect.signature(function).parameters)[2:] else {}


def surely_wrong(example: Example, status: str, maths: bool = True) -> bool:
    """Ours: what the alarm counts, mining trains against, and labelling with no judge calls wrong.

    "undecided" may be right. It counts only if it never names the reference, and was cut off or gives no answer.
    Only the maths rule can tell that a text gives no answer, and only to a numeric reference.
    """
    if status != "undecided":
        return status == "wrong"
    reference, text = example.reference.removeprefix("-"), example.completion
    if re.search(rf"(?<!\d){re.escape(reference)}(?!\d)", text, re.I):
        return False
    is_numeric = maths and re.fullmatch(r"[\d.,]+", reference)
    numbers = set(re.findall(r"\d+(?:[.,/]\d+)*%?", text[-2000:])) if is_numeric else ()
    if any(verifier.check(reference, number).status != "wrong" for number in numbers):
        return False  # as 1,000 names 1000
    if not example.finished:
        return True
    if not is_numeric or _SPELLED_NUMBER.search(text):
        return False
    return text.strip() in ANSWER_FREE or verifier.check(reference, text).answer is None


def label(example: Example, rule: Rule) -> bool | None:
    """Ours: the label with no judge, or None where the rule cannot be sure."""
    status = verdict(rule, example).status
    return False if surely_wrong(example, status, rule is verifier.check) else status == "correct" or None


def changed_verdicts(rule: Rule, given: dict[Example, str]) -> int:
    """Tell an edited rule by what it does: how many verdicts does it no longer give? 0 if it is merely erratic."""
    now = {example: verdict(rule, example).status for example in given}
    changed = [example for example in given if now[example] != given[example]]
    return len(changed) if all(verdict(rule, example).status == now[example] for example in changed * 3) else 0


def try_out(rule: Rule, reference: str) -> None:
    """Let a rule that cannot cope fail now, and not after hours."""
    for completion in reference, "", "I do not know.":
        rule(reference, completion)


def summary(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
