"""The rule verifier against Math-Verify on labelled completions, and its time on hostile input."""

import argparse
import logging
import time
from collections.abc import Callable

import common  # noqa: F401
import math_verify

import data
import eval as evaluation
import verifier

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


def peer(reference: str, completion: str) -> bool:
    gold = math_verify.parse(reference if "$" in reference or "\\boxed" in reference else f"${reference}$")
    return math_verify.verify(gold, math_verify.parse(completion))


def timed(rule: Callable[[str, str], bool], reference: str, completion: str) -> tuple[bool, float]:
    start = time.perf_counter()
    return rule(reference, completion), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="with the columns reference, completion and label")
    logging.disable(logging.WARNING)
    table = []
    for file in parser.parse_args().files:
        rows = data.read(file, ["reference", "completion", "label"], "", "test")
        for name, rule in ("ours", verifier.verify), ("Math-Verify", peer):
            said, seconds = zip(*(timed(rule, reference, text) for reference, text, _ in rows), strict=True)
            scores = evaluation.classification(said, [label for *_, label in rows]).values()
            false = sum(yes and not label for yes, (*_, label) in zip(said, rows, strict=True))
            speed = f"{len(rows) / sum(seconds):.0f}", f"{max(seconds):.3f}"
            table.append([file.rpartition("/")[2], name, *(f"{x:.4f}" for x in scores), str(false), *speed])
    header = ["file", "verifier", "agreement", "precision", "recall", "false positives", "rows/s", "slowest s"]
    evaluation.print_table(header, table)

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
