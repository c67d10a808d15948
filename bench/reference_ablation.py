"""Write the files that measure an RM with and without the reference; docs/benchmarks.md has the commands.

python bench/reference_ablation.py LABELLED_FILE FOLDER
"""

import sys
from dataclasses import asdict, replace
from pathlib import Path

import common  # noqa: F401

import data
import runtime

if __name__ == "__main__":
    examples, folder = data.load_examples(sys.argv[1]), Path(sys.argv[2])
    test = examples[-600:]
    train = sorted(examples[:4000], key=lambda e: len(e.question + e.completion))[:2000]  # short ones train faster
    assert not {e.question for e in train} & {e.question for e in test}
    for name, rows in ("train", train), ("test", test):
        runtime.write_log(folder / f"{name}.jsonl", map(asdict, rows))
        runtime.write_log(folder / f"{name}-blind.jsonl", (asdict(replace(e, reference="?")) for e in rows))
