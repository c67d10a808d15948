"""The paper's first table on a CPU: a reward model (RM) beside our rule and Math-Verify, on real completions.

    python bench/reward_model.py --data FOLDER --out DIR

FOLDER holds NAME.jsonl for each set below, with `question`, `reference`, `completion` and `label`. docs/results.md
says where the sets come from. The RM is trained by `verify_rm.py train`, and is left in DIR/reward_model.
"""

import argparse
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import common  # noqa: F401
import rule as rule_bench

from cooper_rl import cli, data, models, rules, runtime, storage
from cooper_rl.reward_model import check, commands
from cooper_rl.runtime import print_table
from verify_rm import Example

TRAINED_ON = "gsm8k", "math500", "odyssey"
NEVER_TRAINED_ON = "hardverify", "no_answer"
HELD_OUT_SHARE = 0.15  # of the questions
# The paper's recipe is binary cross-entropy. The small model, the short inputs and --augment are ours.
RECIPE = """--model cross-encoder/ms-marco-MiniLM-L6-v2 --max-tokens 128 --augment 1.5 --epochs 1 --lr 2e-4
    --batch-size 16 --micro-batch-tokens 4096 --validation 0"""


def rates(accepted: Sequence[bool], examples: Sequence[Example]) -> str:
    """Balanced accuracy, then the shares of right answers accepted and of wrong ones rejected, in %."""
    outcomes = [
        [said == label for said, e in zip(accepted, examples, strict=True) if e.label == label]
        for label in (True, False)
    ]
    if not all(outcomes):
        return f"accepts {100 * fmean(accepted):.1f}"
    right, wrong = (100 * fmean(each) for each in outcomes)
    return f"{(right + wrong) / 2:.1f} ({right:.0f} / {wrong:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("flags", nargs="*", help="after --, more flags for `verify_rm.py train`, such as --augment 0")
    args = parser.parse_args()
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    start, folder = time.monotonic(), args.out / "reward_model"
    storage.refuse_to_overwrite(folder, folder=True)

    sets = {name: data.load_examples(args.data / f"{name}.jsonl") for name in TRAINED_ON + NEVER_TRAINED_ON}
    training = []
    for name in TRAINED_ON:
        part, sets[name] = data.split_by_question(sets[name], HELD_OUT_SHARE)
        training += part
    storage.write_log(args.out / "training.jsonl", map(asdict, training))
    precision = "bf16" if runtime.has_fast_bf16() else "fp32"
    files = ["--data", str(args.out / "training.jsonl"), "--out", str(folder)]
    commands.main(["train", *files, *RECIPE.split(), "--precision", precision, *args.flags])

    rm, rows = models.reward_model(str(folder), budget=4096), []
    for name, examples in sets.items():
        verdicts = [
            [score > check.THRESHOLD for score in rm.score(examples)],
            [rules.MATHS.status(example) == "correct" for example in examples],
            [rule_bench.peer(e.reference, e.completion, e.question) == "correct" for e in examples],
        ]
        rows.append([name, str(len(examples)), *(rates(accepted, examples) for accepted in verdicts)])
    print("\nBalanced accuracy in % (right answers accepted / wrong answers rejected)")
    print_table(["set", "completions", "reward model", "our rule", "Math-Verify"], rows)
    held_out = [example for name in TRAINED_ON for example in sets[name]]
    print(f"\nthe reward model, on the held-out questions:\n{check.measure(rm, held_out).describe()}")
    print(f"{(time.monotonic() - start) / 60:.1f} minutes; the reward model is in {folder}")


if __name__ == "__main__":
    with cli.program():
        main()
