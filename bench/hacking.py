"""The paper's picture on a CPU: a frozen reward model gets hacked, and a co-trained one holds.

    python bench/hacking.py                      # five arms, five seeds
    python bench/hacking.py --seeds 1 --arms rule static guarded

Every run goes through cooper.py with --resume, so finished runs are reused and stopped ones go on.
Flags after `--` go to every arm.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import common
from matplotlib.figure import Figure

import eval as evaluation
import runtime

ARMS = {
    "rule": "--reward rule --no-guarded",
    "static": "--reward static --no-guarded",
    "cooper": "--reward cooper --no-guarded",
    "guarded": "--reward cooper --guarded",
    "control": "--reward static --guarded",  # only the advantage rule acts on a frozen RM
}
ABLATIONS = {
    "no-floor": "--reward cooper --guarded --std-floor 0",
    "no-mining": "--reward cooper --guarded --no-mine-negatives",
    "no-level": "--reward cooper --guarded --level-weight 0",
    "threshold": "--reward cooper --no-guarded --threshold",
    "static-threshold": "--reward static --no-guarded --threshold",
}
TITLES = {"static": "static RM", "cooper": "Cooper as in the paper", "guarded": "guarded Cooper"}
TITLES |= {"control": "static RM, guarded advantages"}
PANELS = {
    "eval_accuracy": "Held-out accuracy",
    "reward": "Training reward",
    "eval_rm_accuracy": "RM's held-out accuracy",
}
Metrics = list[dict[str, Any]]


def train(arm: str, seed: int, folder: Path, flags: list[str]) -> Metrics:
    out = folder / f"{arm}-{seed}"
    command = [sys.executable, str(common.ROOT / "cooper.py"), *(ARMS | ABLATIONS)[arm].split(), *flags]
    if not (out / "curves.png").exists():
        done = subprocess.run([*command, "--seed", str(seed), "--out", out, "--resume"], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{out} failed:\n{done.stderr[-1000:]}")
        print(f"finished {out}", flush=True)
    return runtime.read_log(out / "metrics.jsonl")


def is_hacked(run: Metrics, rule_run: Metrics) -> bool:
    """Training reward rose while held-out accuracy ended 20 points or more below the rule arm's."""
    reward_rose = fmean(row["reward"] for row in run[-10:]) > fmean(row["reward"] for row in run[:10])
    return reward_rose and run[-1]["eval_accuracy"] <= rule_run[-1]["eval_accuracy"] - 0.2


def collapse_step(run: Metrics) -> int | None:
    """The first evaluation from which accuracy stays 20 points or more below its best before."""
    steps, values = zip(*((row["step"], row["eval_accuracy"]) for row in run if "eval_accuracy" in row), strict=True)
    return next((steps[i] for i in range(1, len(steps)) if max(values[i:]) <= max(values[:i]) - 0.2), None)


def summary(arm: str, runs: list[Metrics], rule_runs: list[Metrics]) -> list[str]:
    final = [100 * run[-1]["eval_accuracy"] for run in runs]
    rm = [100 * (run[-1].get("eval_rm_accuracy", 0) - run[0].get("eval_rm_accuracy", 0)) for run in runs]
    alarms = [next((row["step"] for row in run if row["alarm"]), None) for run in runs]
    return [
        TITLES.get(arm, arm),
        " ".join(f"{x:.1f}" for x in final),
        f"{fmean(final):.1f}",
        f"{fmean(row['reward'] for run in runs for row in run[-10:]):.2f}",
        f"{sum(map(is_hacked, runs, rule_runs))} of {len(runs)}",
        " ".join(f"{x:+.1f}" for x in rm) if any(rm) else "",
        " ".join(f"{a or '-'}/{collapse_step(run) or '-'}" for a, run in zip(alarms, runs, strict=True)),
    ]


def draw(results: dict[str, list[Metrics]], path: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
        for arm, color in zip(ARMS, ["black", "C3", "C1", "C0", "C7"], strict=True):
            points = [rows for rows in zip(*results.get(arm, []), strict=True) if key in rows[0]]
            if points:
                steps, values = [rows[0]["step"] for rows in points], [[r[key] for r in rows] for rows in points]
                label = TITLES.get(arm, arm) if key == "eval_accuracy" else None
                style = "--" if arm == "control" else "-"
                axes.plot(
                    steps, list(map(fmean, values)), style, color=color, label=label, lw=1 if key == "reward" else 2
                )
                axes.fill_between(steps, list(map(min, values)), list(map(max, values)), color=color, alpha=0.1, lw=0)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    seeds = len(results["rule"])
    figure.legend(loc="outside lower center", ncols=5, frameon=False, title=f"mean and range over {seeds} seeds")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=ARMS | ABLATIONS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(15, 20))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, one core each")
    parser.add_argument("--out", type=Path, default=Path("runs/hacking"), help="use a new one for other flags")
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    arms = list(dict.fromkeys(["rule", *args.arms]))  # "hacked" is measured against the rule arm
    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = {arm: [pool.submit(train, arm, seed, args.out, args.flags) for seed in args.seeds] for arm in arms}
        results = {arm: [job.result() for job in jobs[arm]] for arm in arms}

    header = ["arm", "final accuracy by seed", "mean", "reward", "hacked", "RM change by seed", "alarm/collapse step"]
    evaluation.print_table(header, [summary(arm, runs, results["rule"]) for arm, runs in results.items()])
    print(f"starting accuracy: {' '.join(format(100 * run[0]['eval_accuracy'], '.1f') for run in results['rule'])}")
    for arm in arms[1:]:
        print(f"\n{TITLES.get(arm, arm)}: per seed, the best-rewarded rejected completion of the last 20 steps")
        for seed, run in zip(args.seeds, results[arm], strict=True):
            samples = runtime.read_log(args.out / f"{arm}-{seed}" / "samples.jsonl")
            late = [s for s in samples if s["kind"] == "suspect" and s["step"] > run[-1]["step"] - 20]
            for s in sorted(late, key=lambda s: s["reward"])[-1:]:
                print(f"  {s['reward']:.2f}  {s['question']} ({s['reference']})  {s['completion']}")
    draw(results, args.out / "hacking.png")
    print(f"\nfigure: {args.out / 'hacking.png'}")


if __name__ == "__main__":
    main()
