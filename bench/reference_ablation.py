"""Write the files that measure an RM with and without the reference. Train and test again on the -blind ones.

    python bench/reference_ablation.py gsm8k-labelled.jsonl runs/g
    python verify_rm.py train --model cross-encoder/ms-marco-MiniLM-L6-v2 --data runs/g/train.jsonl --out runs/g/rm \\
        --epochs 2 --lr 1.2e-4 --batch-size 8 --validation 0
    python eval.py verifier --data runs/g/test.jsonl --reward-model runs/g/rm

It learns to compare abruptly, after some 100 steps near the peak rate; a shorter or slower run never gets there.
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
