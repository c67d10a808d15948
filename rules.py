"""A rule of your own: `--rule FILE.py:FUNCTION`, or a function handed to `cooper.train`.

It takes (reference, completion) and returns a bool, or a verifier.Verdict if it can also be undecided.
"""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import verifier
from records import without_reasoning
from verifier import Rule, Verdict

Function = Callable[[str, str], Any]


def load(name: str | None) -> Rule:
    """The rule that --rule names, or with none the verifier for maths."""
    if not name:
        return verifier.check
    file, _, function = name.rpartition(":")
    path = Path(file).expanduser()
    spec = importlib.util.spec_from_file_location(f"rule_{path.stem}", path)
    if not spec or not spec.loader or not function:
        raise ValueError(f"--rule takes FILE.py:FUNCTION, not {name!r}")
    if not path.is_file():
        raise FileNotFoundError(f"--rule: no such file: {file}")
    sys.path.append(str(path.resolve().parent))  # it may import its neighbours
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        inspect.signature(getattr(module, function)).bind("reference", "completion")
    except (Exception, SystemExit) as error:
        raise ValueError(f"--rule {name} is no function of (reference, completion): {summary(error)}") from error
    return as_rule(getattr(module, function))


def as_rule(function: Function) -> Rule:
    """Keep reasoning from the function, and turn what it returns into a Verdict."""
    if function is verifier.check:
        return function

    def rule(reference: str, completion: str) -> Verdict:
        answer = without_reasoning(completion)
        if "<think>" in completion and not answer:
            return Verdict("undecided", None, "there is only reasoning")
        try:
            result = function(reference, answer)
        except Exception as error:
            raise ValueError(f"the rule failed on ({reference[:60]!r}, {answer[-60:]!r}): {summary(error)}") from error
        if getattr(result, "status", None) in ("correct", "wrong", "undecided"):
            return result
        if result not in (True, False):
            raise ValueError(f"the rule must return True, False or a verifier.Verdict, not {repr(result)[:60]}")
        return Verdict("correct" if result else "wrong", None, "by the given rule")

    return rule


def try_out(rule: Rule, reference: str) -> None:
    """Let a rule that cannot cope fail now, and not after hours."""
    for completion in reference, "", "I do not know.":
        rule(reference, completion)


def summary(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
