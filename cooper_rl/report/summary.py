"""A run's closing summary."""

import math
from statistics import fmean

import verifier
from cooper_rl import cli, config, runtime, storage
from cooper_rl.report import hacks, metrics
from cooper_rl.report.stored_run import StoredRun
from verify_rm import THRESHOLD

_BEFORE_AND_AFTER = {
    "eval_accuracy": "held-out accuracy",
    "eval_undecided_share": "completions that the grader leaves undecided, which count as misses",
    "eval_blind_spot_accuracy": "accuracy on the third of the problems that the rule cannot read",
    "eval_rm_accepts_right": "right completions that the RM accepts",
    "eval_rm_accepts_wrong": "wrong completions that the RM accepts",
}


def summary(run: StoredRun) -> list[str]:
    c, first, last = config.from_stored(run.settings), run.metrics[0], run.metrics[-1]
    steps, lines = [row for row in run.metrics if row["step"]], []
    for key, what in _BEFORE_AND_AFTER.items():
        if key in first or key in last:
            before, after = (f"{row[key]:.1%}" if key in row else "none to try" for row in (first, last))
            lines.append(f"{what}: {before} before, {after} after")
    if c.reward != "rule":
        lines += _of_the_reward_model(run)
    if c.source_of_negatives:
        pairs = [row.get("valid_pair_share", 0) * c.prompts_per_step for row in steps]
        mined = fmean(row.get("pairs", 0) for row in steps) - fmean(pairs)
        line = f"stage 2 had {fmean(pairs):.1f} pairs a step, and none at {pairs.count(0)} of {len(steps)} steps"
        lines.append(line + f"; mining added {mined:.1f} a step" * c.mine_negatives)
    warnings = metrics.trouble_in_stage_2(run.metrics, c.source_of_negatives) + _harm(run, c.eval_samples)
    return [*lines, *(f"warning: {each}." for each in warnings), f"the curves and the models are in {run.folder}"]


def _of_the_reward_model(run: StoredRun) -> list[str]:
    last, recent = run.metrics[-1], run.metrics[-metrics.ALARM_WINDOW :]
    final = [row for row in run.held_out if row["step"] == last["step"]]
    reward, unearned = (fmean(row.get(key) or 0 for row in recent) for key in ("reward", "unearned_reward"))
    lines = [f"training reward at the end: {reward:.2f}, of which {unearned:.2f} went to wrong completions"]
    if last["alarm"]:
        lines.append("warning: the alarm is on, so the RM may be hacked")
    for hack in hacks.find(run.held_out, most=1):
        if hack.last_count:
            lines.append(f"in the largest group of wrong ones that the RM accepts, {hack.describe(len(final))}")
            lines.append(f"for all groups: python eval.py hacks --run {run.folder}")
    undecided = [row for row in final if row["rule"] == "undecided"]
    if unread := [row for row in undecided if verifier.names_the_reference(row["completion"], row["reference"])]:
        accepted = sum((row["score"] or 0) > THRESHOLD for row in unread)
        line = f"the RM accepts {accepted} of {len(unread)} undecided completions that name the reference"
        lines.append(line + ", so it mostly copies the rule" * (len(unread) >= 5 and accepted < len(unread) / 2))
    return lines


def _harm(run: StoredRun, samples: int) -> list[str]:
    """Accuracy counts as harmed if it fell by over two standard errors."""
    last, found = run.metrics[-1], []
    if last["step"] < run.settings["steps"]:
        cause = f"{metrics.STARVED_STEPS} steps in a row had no positive and no gradient; read samples.jsonl"
        found.append(f"the run stopped at step {last['step']} of {run.settings['steps']}, since {cause}")
    before, after = run.metrics[0].get("eval_accuracy", 0), last["eval_accuracy"]
    error = math.sqrt((before * (1 - before) + after * (1 - after)) / (last.get("eval_count", 1) * samples))
    if before - after > 2 * error:
        best = storage.read_json(run.folder / "best_policy" / "notes.json")
        advice = f"Use {run.folder / 'best_policy'}, which had {best['eval_accuracy']:.1%} at step {best['step']}"
        found.append(f"training did harm: held-out accuracy fell by {100 * (before - after):.0f} points. {advice}")
    return found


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
