"""A run's closing summary."""

from statistics import fmean

from cooper_rl import cli, config, runtime
from cooper_rl.report import hacks, metrics
from cooper_rl.report.stored_run import StoredRun

_BEFORE_AND_AFTER = {
    "eval_accuracy": "held-out accuracy",
    "eval_blind_spot_accuracy": "on the third of it that the rule cannot read",
    "eval_rm_live_accuracy": "the RM's accuracy on the current policy's completions",
}


def summary(run: StoredRun) -> list[str]:
    c, first, last = config.from_stored(run.settings), run.metrics[0], run.metrics[-1]
    lines = [
        f"{what}: {first[key]:.1%} before, {last[key]:.1%} after"
        for key, what in _BEFORE_AND_AFTER.items()
        if key in first and key in last
    ]
    if c.reward != "rule":
        recent = run.metrics[-metrics.ALARM_WINDOW :]
        reward, unearned = (fmean(row.get(key) or 0 for row in recent) for key in ("reward", "unearned_reward"))
        lines.append(f"training reward at the end: {reward:.2f}, of which {unearned:.2f} went to wrong completions")
        if last["alarm"]:
            lines.append("warning: the alarm is on, so the RM may be hacked")
        lines.append(hacks.overview(run.held_out))
        for hack in hacks.find(run.held_out, most=1):
            if hack.last_count:
                completions = sum(row["step"] == last["step"] for row in run.held_out)
                lines.append(f"in the largest group of them, {hack.describe(completions)}")
                lines.append(f"for all groups: python eval.py hacks --run {run.folder}")
    if c.source_of_negatives:
        steps = [row for row in run.metrics if row["step"]]
        lines.append(
            f"stage 2 had pairs at {sum(bool(row.get('valid_pair_share')) for row in steps)} of {len(steps)} steps"
        )
    lines += [f"warning: {trouble}." for trouble in metrics.trouble_in_stage_2(run.metrics, c.source_of_negatives)]
    return [*lines, f"the curves and the models are in {run.folder}"]


def suggest_the_other_arm(c: config.Config) -> None:
    """After a built-in task, print the command for the run to compare it with."""
    if c.policy or c.task not in config.TASKS:
        return
    same = ["--task", c.task] if c.task != "hard" else []
    same += ["--seed", str(c.seed)] if c.seed else []
    if c.reward == "static":
        return runtime.say(f"to see the same RM retrained by Cooper:\n  {cli.command(*same)}")
    frozen = ["--reward", "static", "--no-guarded"] if c.guarded else ["--reward", "static"]
    runtime.say(f"to see the frozen RM:\n  {cli.command(*frozen, *same)}")
