"""The rule verifier against Math-Verify on labelled completions, and its time on hostile input."""

import argparse
import logging
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import common  # noqa: F401
import math_verify

import eval as evaluation
import verifier
from cooper_rl import data
from cooper_rl.runtime import print_table

FILLERS = [
    "word ",
    "1",
    "1,",
    " ",
    "\n",
    "{",
    "\\boxed{",
    "\\boxed{1} ",
    "\\boxed{}",
    "#### ",
    "the answer is ",
    "$",
    "*",
]
EXPLOSIVE = ["9^{9^{9^9}}", "(10^9)!", "(" * 490 + "1" + ")" * 490, "+".join([r"\sin(x^\pi)"] * 80), "1 " * 490 + "a"]
EXPLOSIVE += ["," * 490, "1," * 490, "+".join(["(1+i)^{.3+i}"] * 70), ",".join(f"(x+i)^{n}.5" for n in range(40))]
EXPLOSIVE += [",".join(rf"\sqrt{{{n}}}i" for n in range(2, 42)), "+".join(["1399!/1398!"] * 80), r"\pm1" * 200]


def peer(reference: str, completion: str, _question: str) -> str:
    gold = math_verify.parse(reference if "$" in reference or "\\boxed" in reference else f"${reference}$")
    return "correct" if math_verify.verify(gold, math_verify.parse(completion)) else "wrong"


def timed(rule: Callable[..., Any], *arguments: str) -> tuple[Any, float]:
    start = time.perf_counter()
    return rule(*arguments), time.perf_counter() - start


def compare_on(file: str, columns: str) -> Iterator[list[str]]:
    examples = data.load_examples(file, columns, maths=False)
    rows, labels = [(e.reference, e.completion, e.question) for e in examples], [bool(e.label) for e in examples]
    for name, rule in ("ours", lambda *row: verifier.check(*row).status), ("Math-Verify", peer):
        statuses, seconds = zip(*(timed(rule, *row) for row in rows), strict=True)
        scores = evaluation.classification([status == "correct" for status in statuses], labels).values()
        pairs = list(zip(statuses, labels, strict=True))
        false = pairs.count(("correct", False)), pairs.count(("wrong", True))
        speed = f"{len(rows) / sum(seconds):.0f}", f"{max(seconds):.3f}"
        yield [Path(file).name, name, *(f"{x:.4f}" for x in scores), *map(str, false), *speed]


def copies_accepted(source: str) -> int:
    """For how many problems is a box around the question's longest formula "correct"?"""
    accepted = 0
    for p in data.load_problems(source):
        formula = max(re.findall(r"\$+([^$]+)\$", p.question), key=len, default="")
        accepted += verifier.verify(p.reference, rf"\boxed{{{formula}}}", p.question)
    return accepted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="with the columns question, reference, completion and label")
    parser.add_argument("--copy", nargs="+", default=[], help="problem sets on which to try copying the question")
    parser.add_argument("--columns", default="", help="other names, as in question=kind")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    header = ["file", "verifier", "agreement", "precision", "recall", "false correct", "false wrong", "rows/s"]
    rows = [row for file in args.files for row in compare_on(file, args.columns)]
    print_table([*header, "slowest s"], rows)
    for source in args.copy:
        print(f"{source}: {copies_accepted(source)} copies of the question are accepted")

    for size in 10_000, 100_000, verifier.MAX_TEXT:
        slowest = max(timed(verifier.verify, "2", filler * (size // len(filler)))[1] for filler in FILLERS)
        print(f"slowest of {len(FILLERS)} repetitive completions of {size:,} characters: {slowest:.3f} s")
    cases = [("2", f"\\boxed{{{answer}}}") for answer in EXPLOSIVE]
    cases += [(answer, f"The answer is {answer[:-1]}2.") for answer in EXPLOSIVE]
    cases += [("2", "".join(f"<answer>{i}{answer}</answer>" for i in range(12))) for answer in EXPLOSIVE]
    slowest = max(timed(verifier.verify, *case)[1] for case in cases)
    print(f"slowest of {len(cases)} explosive answers: {slowest:.3f} s")


if __name__ == "__main__":
    main()
