"""Does co-training help? The rule, two frozen RMs and two Coopers, graded by the truth.

    python bench/hacking.py                                    # the built-in task, on five seeds
    python bench/hacking.py --real mawps.jsonl --seeds 2 3 4   # a pretrained model; see word_problems.py

A run's folder is named after all its settings, so only the very same run is ever reused or continued.
Flags after `--` go to every arm.
"""

import argparse
import hashlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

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
}
EVERY_ARM = ARMS | OTHER_ARMS
TOY = "--steps 600 --eval-every 50 --save-every 200".split()  # long enough to hack a well-trained RM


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", metavar="PROBLEMS", help="mawps/test.jsonl of QwenLM/Qwen2.5-Math")
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=EVERY_ARM, help="the first is the baseline")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(20, 25))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, one core each")
    parser.add_argument("--out", type=Path, default=Path("runs/hacking"))
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    flags = (word_problems.flags(args.real, args.out / "word-problems") if args.real else TOY) + args.flags
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {(arm, s): pool.submit(train, arm, s, args.out, flags) for s in args.seeds for arm in args.arms}
        groups = {EVERY_ARM[arm][0]: [jobs[arm, seed].result() for seed in args.seeds] for arm in args.arms}
    evaluation._compare(groups, args.out / "hacking.png")


if __name__ == "__main__":
    main()
