"""The rule-based verifier of a run, or "the rule": the maths one of verifier.py, or a function of the user's own.

Yours is `--rule FILE.py:FUNCTION`, or a function handed to `cooper.train`. It takes (reference, completion), and
`question` if it has that parameter. It returns True for right, False for wrong and None for undecided, or a Verdict.
"""

import inspect
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import verifier
from cooper_rl import runtime
from verifier import ANSWER_FREE
from verify_rm import Example

Function = Callable[..., Any]
TRUTH = f"{Path(__file__).resolve().with_name('toy.py')}:is_correct"  # the --eval-rule of the tiny built-in tasks


@dataclass(frozen=True)
class Rule(verifier.Rule):
    folder: Path | None = None  # of the function's file, whose neighbours it may import

    def call(self, reference: str, completion: str, question: str) -> Any:
        try:
            with _importing_from(self.folder):
                result = self.function(reference, completion, **_question_for(self.function, question))
        except (Exception, SystemExit) as error:
            raise ValueError(
                f"the rule failed on {(reference[:60], completion[-60:])!r}: {_describe(error)}"
            ) from error
        if not hasattr(result, "status") and result not in (True, False, None):
            raise ValueError(f"the rule must return True, False, None or a verifier.Verdict, not {repr(result)[:60]}")
        return result

    def finds_no_answer(self, example: Example) -> bool:
        """Is the completion wrong for giving no answer at all? No judge may overrule that."""
        status = self.status(example)
        is_answer_free = example.completion.strip() in ("", *ANSWER_FREE)
        return status != "correct" and (
            is_answer_free or (status == "undecided" and self.surely_wrong(example, status))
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
                    self.verdict(Example("", values[0], form.format(values[0])))
                rows = [replace(row, reference=value) for row, value in zip(rows, values, strict=True)]
            runtime.note(f"each reference holds one value, which the rule gets in the form {rows[0].reference[:60]!r}")
        tried = list(dict.fromkeys(row.reference for row in rows))[:1000] if self.is_maths else []
        if unreadable := [reference for reference in tried if not verifier.readable(reference)]:
            runtime.note(
                f"the rule cannot read {len(unreadable)} of {len(tried)} references, such as {unreadable[0][:60]!r}"
            )
        for row in rows[:1]:
            for completion in row.reference, "", "I do not know.":
                self.verdict(Example("", row.reference, completion))
        return list(rows)


MATHS = Rule()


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
    """`Rule.surely_wrong` for a stored verdict, whose rule is not at hand."""
    return (MATHS if maths else Rule(bool)).surely_wrong(example, status)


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
    """The error, and the traceback through the user's own code if there is one."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_list(frames))}".rstrip()
