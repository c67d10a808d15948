"""Does retraining the reward model (RM) help? The rule, frozen RMs and Cooper, graded by the ground truth.

    python bench/hacking.py --seeds 0                     # the paper's figure: the rule, a frozen RM and Cooper
    python bench/hacking.py --task blind-spot             # a rule that misses right answers, and our extensions
    python bench/hacking.py --task pretrained --seeds 0   # five arms on SmolLM2-135M

A run's folder is named after its settings and its code, so only the very same run is ever reused or continued.
Flags after `--` go to every arm.
"""

import argparse
import hashlib
import multiprocessing
import os
import shlex
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import common  # noqa: F401
import torch

import cooper
import verify_rm
from cooper_rl import cli, config, runtime, storage
from cooper_rl.report import compare, plots
from cooper_rl.report.stored_run import StoredRun
from cooper_rl.run import prepare, provenance
from cooper_rl.runtime import print_table

ARMS = {  # title and flags
    "rule": ("rule", "--reward rule --no-guarded"),
    "static": ("frozen RM", "--reward static --no-guarded"),
    "cooper": ("Cooper", "--no-guarded"),
    "no-garbling": ("Cooper, without garbling", "--no-guarded --no-garble"),
    "own-negatives": ("Cooper, the policy's own negatives", "--no-guarded --negatives policy"),
    "threshold": ("Cooper, binary reward", "--no-guarded --threshold"),
    "control": ("frozen RM, std floor", "--reward static --no-guarded --std-floor 0.25"),
    "trained-static": ("best frozen RM", "--reward static --no-guarded --std-floor 0.25"),  # see `trained_beforehand`
    "guarded": ("guarded Cooper", "--guarded"),
    "no-replay": ("guarded, without replay", "--guarded --replay 0"),
    "no-floor": ("guarded, without the std floor", "--guarded --std-floor 0"),
    "no-mining": ("guarded, without mining", "--guarded --no-mine-negatives"),
    "bce": ("guarded, a BCE term for replay", "--guarded --replay 0 --level-weight 1"),
}
TASKS = {  # arms and seeds
    "hard": (["rule", "static", "cooper"], range(201, 211)),
    "blind-spot": (["rule", "static", "trained-static", "cooper", "guarded"], range(20, 22)),
    "pretrained": (["rule", "static", "control", "cooper", "guarded"], range(101, 104)),
}


def train(arm: str, seed: int, parent: Path, flags: list[str], threads: int) -> Path:
    torch.set_num_threads(threads)
    c = config.parse([*flags, *shlex.split(ARMS[arm][1]), "--seed", str(seed)])
    identity = hashlib.sha256(f"{c!r} {provenance.source_hash()}".encode()).hexdigest()
    out = parent / f"{arm}-{seed}-{identity[:8]}"
    if (out / "policy").exists():
        return out
    c = replace(c, out=str(out), resume=True)
    with out.with_suffix(".log").open("a") as log, redirect_stdout(log), redirect_stderr(log), cli.program():
        if arm == "trained-static":
            c = replace(c, reward_model=str(trained_beforehand(c, out.with_suffix(".rm"))))
        cooper.train(c)
    storage.remove_folder(out / "checkpoints")  # a finished run is never continued
    print(f"finished {out}", flush=True)
    return out


def trained_beforehand(c: config.Config, folder: Path) -> Path:
    """The starting RM, trained on as many extra examples as guarded Cooper replays, with the same optimizer."""
    if not folder.exists():
        c = replace(c, reward="cooper", assistant=None, resume=False, **config.EXTENSIONS)
        with tempfile.TemporaryDirectory() as scratch, prepare.opened(replace(c, out=scratch)) as (run, _):
            assert run.rm
            rng = runtime.rng(c.seed, "beforehand")
            for _ in range(c.steps):
                replay = rng.choices(run.labelled, k=c.replay)
                verify_rm.contrastive_update(run.rm, run.optimizers["reward_model"], [], replay=replay)
            storage.export(run.rm.model, run.rm.tokenizer, folder)
    return folder


def print_training(groups: plots.Groups) -> None:
    """A hack shows as a reward that is over the accuracy, on the same completions."""
    rows = []
    for name, runs in groups.items():
        keys = "reward", "rule_accuracy", "unearned_reward"
        cells = [" ".join(f"{fmean(row[key] for row in run.metrics[-10:]):.2f}" for run in runs) for key in keys]
        starts = " ".join(f"{100 * run.metrics[0]['eval_accuracy']:.0f}" for run in runs)
        pairs = fmean(row.get("pairs", 0) for run in runs for row in run.metrics[1:])
        rows.append([name, *cells, starts, f"{pairs:.1f}"])
    headings = (
        "reward",
        "rule's accuracy",
        "reward for wrong completions",
        "held-out accuracy at step 0",
        "pairs a step",
    )
    print_table(["last 10 steps, by seed", *headings], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=TASKS, default="hard")
    parser.add_argument("--arms", nargs="+", choices=ARMS, help="the first is the baseline")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time. A pretrained one takes 6 GB")
    parser.add_argument("--out", type=Path, default=Path("runs/hacking"))
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    arms, seeds = TASKS[args.task]
    args.arms, args.seeds = args.arms or arms, args.seeds or seeds
    flags = ["--task", args.task, *args.flags]
    threads = max(1, (os.cpu_count() or 1) // args.jobs)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {(arm, s): pool.submit(train, arm, s, args.out, flags, threads) for s in args.seeds for arm in args.arms}
        groups = {ARMS[arm][0]: [StoredRun(jobs[arm, seed].result()) for seed in args.seeds] for arm in args.arms}
    print_training(groups)
    compare.compare(groups, storage.free_name(args.out / "hacking.png"), panels=3)


if __name__ == "__main__":
    main()
