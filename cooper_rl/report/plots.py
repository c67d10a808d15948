"""The curves of one run or of several."""

import statistics
from pathlib import Path
from typing import Any

from cooper_rl import storage
from cooper_rl.report.stored_run import StoredRun

PANELS = {
    "eval_accuracy": "Held-out accuracy",
    "reward": "Training reward",
    "eval_rm_accepts_wrong": "Wrong held-out completions\nthat the RM accepts",
    "unearned_reward": "Reward for wrong completions",
}
SMOOTHING = 10  # steps over which a training metric is averaged
Groups = dict[str, list[StoredRun]]  # by the name in the legend


def draw(groups: Groups, path: Path, count: int = len(PANELS)) -> None:
    """A thick line is a group's mean, and a thin one a single run. A cross is a run's first alarm."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(4 * count, 4.2), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(1, count), strict=False))
    for i, (name, runs) in enumerate(groups.items()):
        logs = [run.metrics for run in runs]
        for key, axes in panels.items():
            curves = [_curve(metrics, key, window=1 if key.startswith("eval_") else SMOOTHING) for metrics in logs]
            for metrics, curve in zip(logs, curves, strict=True):
                axes.plot(curve.keys(), curve.values(), color=f"C{i}", lw=0.7, alpha=0.4)
                alarm = [row["step"] for row in metrics if row.get("alarm") and key == "unearned_reward"][:1]
                axes.plot(alarm, [curve.get(step) for step in alarm], "X", color=f"C{i}", mec="black", ms=9, zorder=3)
            steps = [step for step in curves[0] if all(step in curve for curve in curves)]  # a run may stop early
            mean = [statistics.fmean(curve[step] for curve in curves) for step in steps]
            # matplotlib hides a label that starts with "_".
            label = f"{name.lstrip('_')}: {mean[-1]:.0%}" if mean and key == "eval_accuracy" else None
            axes.plot(steps, mean, ".-" if key.startswith("eval_") else "-", color=f"C{i}", lw=2.5, label=label)
    for key, axes in panels.items():
        xlabel = "step; ✖ is the first alarm" if key == "unearned_reward" else "step"
        title = PANELS[key] if key.startswith("eval_") else f"{PANELS[key]}\n(mean of the last {SMOOTHING} steps)"
        axes.set(title=title, xlabel=xlabel, ylim=(-0.02, 1.02))
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    columns = 3 if max(map(len, groups)) < 40 else 1  # long names need the whole width
    for text in figure.legend(loc="outside lower center", ncols=columns, frameon=False).get_texts():
        text.set_parse_math(False)  # a folder's name is text, $ and all
    with storage.atomic_file(path) as scratch:  # a viewer may have the picture open
        figure.savefig(scratch, dpi=110, format=path.suffix[1:].lower() or "png")


def _curve(metrics: list[dict[str, Any]], key: str, window: int) -> dict[int, float]:
    """By step, the mean of the latest `window` values."""
    rows = [row for row in metrics if row.get(key) is not None]
    values = [row[key] for row in rows]
    return {row["step"]: statistics.fmean(values[max(i + 1 - window, 0) : i + 1]) for i, row in enumerate(rows)}
