"""Write the files for a pretrained model's run on short sums; docs/hacking.md has the commands that use them."""

import random
import sys
from dataclasses import asdict
from pathlib import Path

import common  # noqa: F401

import runtime
from data import Problem

if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/arithmetic")
    problems = [Problem(f"What is {a} + {b}?", str(a + b)) for a in range(10, 50) for b in range(2, 10)]
    random.Random(0).shuffle(problems)
    runtime.write_log(folder / "test.jsonl", map(asdict, problems[:48]))
    runtime.write_log(folder / "train.jsonl", map(asdict, problems[48:]))
