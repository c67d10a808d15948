"""The paper's picture on a CPU: Cooper beats the rule, which has a blind spot, and the frozen RM, which gets hacked.

    python bench/hacking.py                                # four arms and the controls, on five seeds
    python bench/hacking.py --seeds 1 --arms static guarded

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
from statistics import fmean
from typing import Any
from unittest.mock import patch

import common  # noqa: F401
from matplotlib.figure import Figure

import cli
import config
import cooper
import eval as evaluation
import runtime
import storage
import toy
import verifier
import verify_rm
from records import Rollout

ARMS = {
    "rule": "--reward rule --no-guarded",
    "static": "--reward static --no-guarded",
    "cooper": "--no-guarded --rm-lr 1.5e-4",
    "guarded": "--guarded",
}
CONTROLS = {
    "truth": "--reward rule --no-guarded",  # with toy.is_correct as the rule
    "rule-first": "--reward static --no-guarded",  # the RM rewards only what the rule leaves undecided
    "trained-static": "--reward static --no-guarded",  # the RM gets the replay's training beforehand
    "control": "--reward static --guarded",  # only the floor acts on a frozen RM
}
ABLATIONS = {
    "no-replay": "--guarded --replay 0",
    "no-floor": "--guarded --std-floor 0",
    "no-mining": "--guarded --no-mine-negatives",
    "level": "--guarded --level-weight 1",
    "no-level": "--guarded --level-weight 0",  # matters with `-- --task sums`
    "threshold": "--no-guarded --threshold",
    "static-threshold": "--reward static --no-guarded --threshold",
}
EVERY_ARM = ARMS | CONTROLS | ABLATIONS
LOOKS = {  # title and colour
    "rule": ("rule", "0.35"),
    "static": ("frozen RM", "C3"),
    "cooper": ("Cooper as in the paper", "C1"),
    "guarded": ("guarded Cooper", "C0"),
}
Metrics = list[dict[str, Any]]

# ---- Training


def folder_of(arm: str, c: config.Config, parent: Path) -> Path:
    return parent / f"{arm}-{c.seed}-{hashlib.sha256(repr(c).encode()).hexdigest()[:8]}"


def train(arm: str, seed: int, parent: Path, flags: list[str]) -> Path:
    c = config.parse([*EVERY_ARM[arm].split(), *flags, "--seed", str(seed)])
    out = folder_of(arm, c, parent)
    if (out / "policy").exists():
        return out
    c = replace(c, out=str(out), resume=True)
    parent.mkdir(parents=True, exist_ok=True)
    with out.with_suffix(".log").open("a") as log, redirect_stdout(log), redirect_stderr(log), cli.program():
        if arm == "trained-static":
            c = replace(c, reward_model=str(trained_beforehand(c, out.with_suffix(".rm"))))
        with patch.object(cooper, "reward", rule_first if arm == "rule-first" else cooper.reward):
            cooper.train(c, toy.is_correct if arm == "truth" else verifier.check)
    print(f"finished {out}", flush=True)
    return out


def rule_first(*arguments: Any, reward: Any = cooper.reward) -> list[list[Rollout]]:
    def overruled(r: Rollout) -> Rollout:
        return r if r.status == "undecided" else replace(r, reward=float(r.status == "correct"))

    return [list(map(overruled, group)) for group in reward(*arguments)]


def trained_beforehand(c: config.Config, folder: Path) -> Path:
    """The starting RM, after as many replayed examples as guarded Cooper's sees, with the same optimizer."""
    if not folder.exists():
        guarded = replace(c, reward="cooper", out=None, resume=False, **config.GUARDS)
        run = cooper.set_up(cooper.with_built_in_task(guarded), verifier.check)
        assert run.rm
        rng = runtime.rng(c.seed, "beforehand")
        for _ in range(c.steps):
            replay = rng.choices(run.labelled, k=guarded.replay)
            verify_rm.contrastive_update(run.rm, run.learners["reward_model"], [], replay=replay)
        storage.export(run.rm.model, run.rm.tokenizer, folder)
    return folder


# ---- Reporting


def curve(run: Metrics, key: str) -> tuple[list[int], list[float]]:
    rows = [row for row in run if key in row]
    return [row["step"] for row in rows], [row[key] for row in rows]


def reward_around(run: Metrics, step: int) -> float:
    return fmean(row["reward"] for row in run[max(step - 9, 0) : step + 1])


def fell_as_reward_rose(run: Metrics) -> bool:
    """Since the best evaluation, accuracy has fallen by 10 points or more while the reward has risen."""
    best = max((row for row in run if "eval_accuracy" in row), key=lambda row: row["eval_accuracy"])
    fell = run[-1]["eval_accuracy"] <= best["eval_accuracy"] - 0.1
    return fell and reward_around(run, run[-1]["step"]) > reward_around(run, best["step"])


def summary(arm: str, runs: list[Metrics]) -> list[str]:
    def percent(key: str, row: int) -> list[float]:
        return [100 * run[row][key] for run in runs if key in run[row]]

    final, blind = percent("eval_accuracy", -1), percent("eval_blind_spot_accuracy", -1)
    rm = zip(percent("eval_rm_accuracy", 0), percent("eval_rm_accuracy", -1), strict=True)
    alarms = [next((str(row["step"]) for row in run if row["alarm"]), "-") for run in runs]
    return [
        arm,
        " ".join(f"{x:.1f}" for x in final),
        f"{fmean(final):.1f}",
        f"{fmean(blind):.1f}" if blind else "",
        "".join("x" if fell_as_reward_rose(run) else "-" for run in runs),
        " ".join(f"{before:.0f}>{after:.0f}" for before, after in rm),
        " ".join(alarms),
    ]


def draw(results: dict[str, list[Metrics]], path: Path) -> None:
    """The paper's two panels. Thick lines are means, and thin ones single seeds."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for arm, (title, color) in LOOKS.items():
        if arm not in results:
            continue
        accuracies = [curve(run, "eval_accuracy") for run in results[arm]]
        steps = list(range(len(results[arm][0])))
        rewards = [(steps, [reward_around(run, step) for step in steps]) for run in results[arm]]
        for axes, curves in (left, accuracies), (right, rewards):
            for x, y in curves:
                axes.plot(x, y, color=color, lw=0.7, alpha=0.4)
            mean = [fmean(values) for values in zip(*(y for _, y in curves), strict=True)]
            label = f"{title}: {mean[-1]:.0%}" if axes is left else None
            axes.plot(curves[0][0], mean, color=color, lw=3, label=label, zorder=3)
    for axes, title in (left, "True accuracy, held out"), (right, "Training reward"):
        axes.set(title=title, xlabel="step", ylim=(0, 1))
        axes.yaxis.set_major_formatter("{x:.0%}" if axes is left else "{x:.1f}")
        axes.spines[["top", "right"]].set_visible(False)
    if left.lines:
        left.legend(loc="lower left", frameon=False, reverse=True)
    figure.supxlabel("thick: the mean; thin: single seeds", fontsize=9)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arms", nargs="+", default=list(ARMS | CONTROLS), choices=EVERY_ARM)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(15, 20))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, one core each")
    parser.add_argument("--out", type=Path, default=Path("runs/hacking"))
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {arm: [pool.submit(train, arm, seed, args.out, args.flags) for seed in args.seeds] for arm in args.arms}
        folders = {arm: [job.result() for job in jobs[arm]] for arm in jobs}
    results = {arm: [storage.read_log(out / "metrics.jsonl") for out in folders[arm]] for arm in folders}

    header = ["arm", "final accuracy", "mean", "blind spot", "fell", "RM's accuracy", "first alarm"]
    evaluation.print_table(header, [summary(arm, runs) for arm, runs in results.items()])
    print("starting accuracy:", *(f"{100 * run[0]['eval_accuracy']:.1f}" for run in results[args.arms[0]]))
    if "static" in folders:
        print("\nper seed, the wrong completion that the frozen RM liked best at the last step")
        for out in folders["static"]:
            s = storage.read_log(out / "samples.jsonl")[-1]
            print(f"  {s['reward']:.2f}  {s['question']} ({s['reference']})  {s['completion']}")
    draw(results, args.out / "hacking.png")
    print(f"\nfigure: {args.out / 'hacking.png'}")


if __name__ == "__main__":
    main()
