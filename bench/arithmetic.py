"""Cooper on a pretrained model: SmolLM2-135M-Instruct learns to answer short sums, with the rule arm beside it.

    python bench/arithmetic.py [FOLDER]

It runs the whole recipe: collect completions, label them, train an RM, then train the policy. No small
judge is reliable, so the labels are the rule's alone. Run it again to continue.
"""

import random
import sys
from dataclasses import asdict
from pathlib import Path

import common

import cooper
import eval as evaluation
import runtime
import verifier
import verify_rm
from data import Problem

RM_BASE = "cross-encoder/ms-marco-MiniLM-L6-v2"
SETTINGS = "--steps 20 --prompts-per-step 4 --group-size 8 --lr 1e-5 --warmup 5 --eval-every 10 --eval-samples 4"
ARMS = {"guarded": "--reward cooper --guarded", "rule": "--reward rule"}
SAMPLING = ["--policy", common.SMALL_MODEL, "--max-new-tokens", "16"]


def labelled(folder: Path, split: str, problems: list[Problem], samples: int) -> str:
    """Write the problems of a split, and return a file of labelled completions of them."""
    runtime.write_log(folder / f"{split}.jsonl", map(asdict, problems))
    raw, out = folder / f"{split}.completions.jsonl", folder / f"{split}.labelled.jsonl"
    files = ["--data", f"{folder}/{split}.jsonl", "--out", str(raw)]
    verify_rm.main(["collect", *SAMPLING, *files, "--samples", str(samples), "--temperature", "1"])
    rows = runtime.read_log(raw)
    runtime.write_log(out, (row | {"label": verifier.verify(row["reference"], row["completion"])} for row in rows))
    return str(out)


def main() -> None:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/arithmetic")
    question = "Compute {}+{}. Reply with only the number."
    problems = [Problem(question.format(a, b), str(a + b)) for a in range(10, 50) for b in range(2, 10)]
    random.Random(0).shuffle(problems)
    rm_test, rm_train = labelled(folder, "test", problems[:64], 4), labelled(folder, "train", problems[64:], 8)
    if not (folder / "rm").exists():
        recipe = "--epochs 3 --batch-size 32 --lr 1.5e-4 --validation 0".split()
        verify_rm.main(["train", "--model", RM_BASE, "--data", rm_train, "--out", f"{folder}/rm", *recipe])

    files = ["--data", f"{folder}/train.jsonl", "--eval-data", f"{folder}/test.jsonl"]
    files += ["--reward-model", f"{folder}/rm", "--rm-eval-data", rm_test]
    for arm, flags in ARMS.items():
        cooper.main([*SAMPLING, *files, *SETTINGS.split(), *flags.split(), "--out", f"{folder}/{arm}", "--resume"])
    evaluation.plot_runs([folder / arm for arm in ARMS], folder / "curves.png")


if __name__ == "__main__":
    main()
