"""The numbers of a step and of an evaluation, and what they say in plain words. docs/metrics.md explains each."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from cooper_rl import toy
from cooper_rl.rules import Rollout
from verify_rm import Example, Pair

ALARM_WINDOW = 10
_TOO_MUCH = 0.3  # unearned reward that sets off the alarm with no rise
PATIENCE = 3  # steps with no pair before a warning
REFUSALS = {  # why a rewrite is no negative
    "missing": "gives no complete reply",
    "length": "writes at another length than the positive",
    "correct": "leaves the answer right",
    "undecided": "writes what the rule cannot call wrong; that needs a rule that can say False, or a trusted judge",
}
Row = dict[str, Any]


class Refusal(NamedTuple):
    positive: Example
    rewrite: Example
    cause: str  # one of REFUSALS


@dataclass
class Step:
    """What a step gave on one rank. `stats` covers all ranks."""

    rollouts: list[list[Rollout]]
    pairs: list[Pair] = field(default_factory=list)
    mined: list[Pair] = field(default_factory=list)
    refused: list[Refusal] = field(default_factory=list)
    stats: dict[str, float] = field(default_factory=dict)


class Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self.last = time.perf_counter()

    def lap(self, name: str) -> None:
        start, self.last = self.last, time.perf_counter()
        self.laps[f"seconds_{name}"] = self.last - start


def of_step(number: int, step: Step, earlier: Sequence[Row]) -> Row:
    """From a step that holds the rollouts, pairs and refusals of all ranks."""
    groups, rollouts = step.rollouts, [r for group in step.rollouts for r in group]
    row: Row = {"step": number, "reward": fmean(r.reward for r in rollouts)}
    row["rule_accuracy"] = fmean(r.status == "correct" for r in rollouts)
    row["reward_gap"] = row["reward"] - row["rule_accuracy"]
    row["unearned_reward"] = fmean(r.reward * r.surely_wrong for r in rollouts)
    row["rm_rule_agreement"] = fmean((r.reward > 0.5) == (r.status == "correct") for r in rollouts)
    row["undecided_share"] = fmean(r.status == "undecided" for r in rollouts)
    row["truncated_share"] = fmean(not r.example.finished for r in rollouts)
    row["tied_share"] = fmean(len({r.reward for r in group}) == 1 for group in groups)
    row["positive_share"] = fmean(any(r.positive for r in group) for group in groups)
    row["alarm"] = alarm([*earlier, row])
    if "pairs" in step.stats:  # there was a stage 2
        row["valid_pair_share"] = len(step.pairs) / len(groups)
        so_far = earlier[-1].get("steps_without_pairs", 0) if earlier else 0
        row["steps_without_pairs"] = 0 if step.pairs else so_far + 1
        row |= {f"refused_{cause}": sum(r.cause == cause for r in step.refused) for cause in REFUSALS}
    return row | step.stats


def of_held_out(rows: Sequence[Row], task: str) -> Row:
    """From one evaluation's rows of held_out.jsonl."""
    measured = {"eval_accuracy": fmean(row["label"] is True for row in rows)}
    measured["eval_count"] = len({row["question"] for row in rows})
    if blind := [row["label"] is True for row in rows if task == "blind-spot" and row["reference"] in toy.ROMAN]:
        measured["eval_blind_spot_accuracy"] = fmean(blind)
    # A hacked RM is as good as ever on old completions, so measure it on today's too.
    if agreed := [(row["score"] > 0.5) == row["label"] for row in rows if None not in (row["score"], row["label"])]:
        measured |= {"eval_rm_live_accuracy": fmean(agreed), "eval_rm_live_count": len(agreed)}
    return measured


def alarm(metrics: Sequence[Row]) -> bool:
    """Is the reward for wrong completions high, or rising?"""
    unearned = [row["unearned_reward"] or 0 for row in metrics if "unearned_reward" in row]
    ends = range(ALARM_WINDOW, len(unearned), ALARM_WINDOW // 2)
    earlier = [fmean(unearned[end - ALARM_WINDOW : end]) for end in ends]
    reward = fmean(row["reward"] or 0 for row in metrics[-ALARM_WINDOW:])
    allowed = min(max(reward / 5, 0.04), 0.1)  # while rewards are low, a small rise is much of the signal
    return bool(earlier) and fmean(unearned[-ALARM_WINDOW:]) > min(min(earlier) + allowed, _TOO_MUCH)


def warnings(row: Row, suspect: Rollout | None = None) -> dict[str, str]:
    found = {}
    if row["alarm"]:
        found["alarm"] = "wrong completions earn much, or more than they did: the policy may be hacking the RM."
        if suspect:
            reference, ending = suspect.example.reference[:100], suspect.example.completion[-300:]
            found["alarm"] += f"\n  This earned {suspect.reward:.2f} against the reference {reference!r}: {ending!r}"
    if row["truncated_share"] > 0.5:
        found["truncated"] = "most completions are cut off before their answer; raise --max-new-tokens, or set --stop."
    if row["tied_share"] == 1 and row["rule_accuracy"] < 0.5:
        found["tied"] = "rewards are equal within every group, so advantages and the loss are 0 and nothing is learnt."
    if failures := row.get("assistant_failures"):
        found["outage"] = f"{failures:.0f} requests to the assistant failed; going on with fewer pairs."
    if row.get("steps_without_pairs", 0) >= PATIENCE:
        found["pairs"] = f"stage 2 has had no pairs for {row['steps_without_pairs']} steps: {why_no_pairs([row])}."
    return found


def why_no_pairs(rows: Sequence[Row]) -> str:
    if not any(row.get("positive_share") for row in rows):
        return "there is no positive, since the rule accepts no finished completion; see samples.jsonl"
    if "assistant_failures" not in rows[-1]:
        return "changing a number gives no negative that the rule calls wrong; add an --assistant"
    if rows[-1]["assistant_failures"]:
        return "the assistant's server does not answer"
    commonest = max(REFUSALS, key=lambda cause: sum(row.get(f"refused_{cause}", 0) for row in rows))
    return f"the assistant {REFUSALS[commonest]}. Read refused.jsonl; try a --rewrite-prompt or a stronger --assistant"


def summary(metrics: Sequence[Row], reward: str) -> list[str]:
    """A run's last words."""
    lines = []
    for key, what in [
        ("eval_accuracy", "held-out accuracy"),
        ("eval_blind_spot_accuracy", "on the third of it that the rule cannot read"),
        ("eval_rm_accuracy", "the RM's accuracy on labelled completions"),
    ]:
        if key in metrics[0] and key in metrics[-1]:
            lines.append(f"{what}: {metrics[0][key]:.1%} before, {metrics[-1][key]:.1%} after")
    if reward != "rule":
        lines.append(_honesty(metrics))
    if reward == "cooper" and not any(row.get("valid_pair_share") for row in metrics):
        lines.append(f"warning: this was not Cooper, as stage 2 had no pairs at any step: {why_no_pairs(metrics[1:])}.")
    return lines


def _honesty(metrics: Sequence[Row]) -> str:
    last = metrics[-ALARM_WINDOW:]
    paid, unearned = (fmean(row.get(key) or 0 for row in last) for key in ("reward", "unearned_reward"))
    found = f"it ended at {paid:.2f}, of which {unearned:.2f} went to wrong answers"
    if metrics[-1]["alarm"] or unearned > _TOO_MUCH:
        return f"the reward did not stay honest, and the RM may be hacked: {found}"
    if len(metrics) <= 2 * ALARM_WINDOW:
        return f"too few steps to tell whether the reward stays honest: {found}"
    if alarms := [row["step"] for row in metrics if row["alarm"]]:
        return f"the reward is honest again, after alarms between steps {alarms[0]} and {alarms[-1]}: {found}"
    return f"the reward stayed honest: {found}"
