"""Does co-training help? The rule, two frozen RMs and two Coopers, graded by the truth.

    python bench/hacking.py --task hard                        # the paper's figure: the rule, a frozen RM and Cooper
    python bench/hacking.py                                    # a rule with a blind spot, and all five arms
    python bench/hacking.py --real mawps.jsonl --seeds 2 3 4   # a pretrained model; see word_problems.py
    python bench/hacking.py --real mawps.jsonl --task hard     # the same, with problems that are beyond it

A run's folder is named after all its settings, so only the very same run is ever reused or continued.
Flags after `--` go to every arm.
"""

import argparse
import hashlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import common  # noqa: F401
import torch
import word_problems

import cli
import config
import cooper
import eval as evaluation
import runtime
import storage
import verifier
import verify_rm

ARMS = {  # title and flags
    "trained-static": ("best frozen RM", "--reward static --no-guarded --std-floor 0.25"),  # see `trained_beforehand`
    "rule": ("rule", "--reward rule --no-guarded"),
    "static": ("frozen RM", "--reward static --no-guarded"),
    "cooper": ("Cooper as in the paper", "--no-guarded"),
    "guarded": ("guarded Cooper", "--guarded"),
}
OTHER_ARMS = {
    "control": ("frozen RM with the floor", "--reward static --no-guarded --std-floor 0.25"),
    "no-replay": ("guarded, without replay", "--guarded --replay 0"),
    "no-floor": ("guarded, without the floor", "--guarded --std-floor 0"),
    "no-mining": ("guarded, without mining", "--guarded --no-mine-negatives"),
    "slow-rm": ("Cooper, RM at 3e-5", "--no-guarded --rm-lr 3e-5"),
    "medium-rm": ("Cooper, RM at 3e-4", "--no-guarded --rm-lr 3e-4"),
    "2-pairs": ("Cooper, 2 pairs a step", "--no-guarded"),  # see `with_fewer_pairs`
    "6-pairs": ("Cooper, 6 pairs a step", "--no-guarded"),
}
EVERY_ARM = ARMS | OTHER_ARMS
TOY = "--steps 600 --eval-every 50 --save-every 200".split()  # long enough to hack a well-trained RM
TASKS = {  # flags, arms, seeds, and the panels to draw
    "blind-spot": (TOY, list(ARMS), range(20, 25), 3),
    "hard": (["--task", "hard"], ["rule", "static", "cooper"], range(40, 45), 2),
}


def train(arm: str, seed: int, parent: Path, flags: list[str]) -> Path:
    torch.set_num_threads(1)
    c = config.parse([*flags, *EVERY_ARM[arm][1].split(), "--seed", str(seed)])
    out = parent / f"{arm}-{seed}-{hashlib.sha256(repr(c).encode()).hexdigest()[:8]}"
    if (out / "policy").exists():
        return out
    c = replace(c, out=str(out), resume=True)
    with out.with_suffix(".log").open("a") as log, redirect_stdout(log), redirect_stderr(log), cli.program():
        if arm == "trained-static":
            c = replace(c, reward_model=str(trained_beforehand(c, out.with_suffix(".rm"))))
        with with_fewer_pairs(int(arm.split("-")[0])) if arm.endswith("-pairs") else nullcontext():
            cooper.train(c)
    print(f"finished {out}", flush=True)
    return out


def trained_beforehand(c: config.Config, folder: Path) -> Path:
    """The starting RM, after as many replayed examples as guarded Cooper's sees, with the same optimizer."""
    if not folder.exists():
        c = replace(c, reward="cooper", assistant=None, out=None, resume=False, **config.GUARDS)
        run = cooper.set_up(c if c.policy else cooper.with_built_in_task(c), verifier.check)
        assert run.rm
        rng = runtime.rng(c.seed, "beforehand")
        for _ in range(c.steps):
            replay = rng.choices(run.labelled, k=c.replay)
            verify_rm.contrastive_update(run.rm, run.learners["reward_model"], [], replay=replay)
        storage.export(run.rm.model, run.rm.tokenizer, folder)
    return folder


def with_fewer_pairs(most: int) -> Any:
    """Mask out the later questions in stage 2. Asking fewer would change the policy's batch as well."""

    def write_negatives(run: cooper.Run, positives: list, rng: Any, real: Any = cooper.write_negatives) -> list:
        return real(run, positives[:most], rng) + [None] * len(positives[most:])

    return patch.object(cooper, "write_negatives", write_negatives)


def print_training(groups: dict[str, list[Path]]) -> None:
    """A hack shows as reward over accuracy, on the same rollouts."""
    rows = []
    for name, runs in groups.items():
        logs = [storage.read_log(run / "metrics.jsonl") for run in runs]
        last = min(50, max(len(logs[0]) // 4, 1))
        keys = "reward", "rule_accuracy", "unearned_reward"
        cells = [" ".join(f"{fmean(row[key] for row in log[-last:]):.2f}" for log in logs) for key in keys]
        pairs = fmean(row.get("pairs", 0) for log in logs for row in log[1:])
        rows.append([name, *cells, f"{pairs:.1f}"])
    headings = "reward", "rule's accuracy", "unearned", "pairs a step"
    evaluation.print_table([f"last {last} steps, by seed", *headings], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", metavar="PROBLEMS", help="mawps/test.jsonl of QwenLM/Qwen2.5-Math")
    parser.add_argument("--task", choices=TASKS, default="blind-spot")
    parser.add_argument("--arms", nargs="+", choices=EVERY_ARM, help="the first is the baseline")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, one core each")
    parser.add_argument("--out", type=Path, default=Path("runs/hacking"))
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    flags, arms, seeds, panels = TASKS[args.task]
    args.arms, args.seeds = args.arms or arms, args.seeds or seeds
    if args.real:
        flags = word_problems.flags(args.real, args.out, hard=args.task == "hard")
    flags = flags + args.flags
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {(arm, s): pool.submit(train, arm, s, args.out, flags) for s in args.seeds for arm in args.arms}
        groups = {EVERY_ARM[arm][0]: [jobs[arm, seed].result() for seed in args.seeds] for arm in args.arms}
    print_training(groups)
    evaluation.compare(groups, args.out / "hacking.png", panels)


if __name__ == "__main__":
    main()
