"""The numbers of a step and of an evaluation, and the warnings that they give. docs/running.md explains each."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from cooper_rl.cooper import Scored, Step
from verify_rm import THRESHOLD

ALARM_WINDOW = 10  # steps over which the alarm averages
ALARM_LEVEL = 0.3  # the reward for wrong completions that sets off the alarm even with no rise
STEPS_WITHOUT_PAIRS = 3  # before a warning
STARVED_STEPS = 10  # with no positive and no gradient, after which a run stops
REJECTIONS = {  # why a rewrite is no negative: the assistant...
    "missing": "gives no complete reply",
    "form": "does not put one rewrite between the markers, drops its box, or writes on past a --stop text",
    "length": "writes much more or much less than the positive",
    "correct": "leaves the answer right",
    "undecided": "writes what the rule cannot call wrong, so it needs a rule that can say False, or a trusted judge",
}
Row = dict[str, Any]  # one line of a log


def of_step(number: int, step: Step, earlier: Sequence[Row]) -> Row:
    """A row of metrics.jsonl, from a step that holds the rollouts, pairs and rejections of all ranks."""
    groups = step.rollouts
    rollouts = [r for group in groups for r in group]
    row: Row = {
        "step": number,
        "reward": fmean(r.reward for r in rollouts),
        "rule_accuracy": fmean(r.status == "correct" for r in rollouts),
        "unearned_reward": fmean(r.reward * r.surely_wrong for r in rollouts),
        "rm_rule_agreement": fmean((r.reward > THRESHOLD) == (r.status == "correct") for r in rollouts),
        "undecided_share": fmean(r.status == "undecided" for r in rollouts),
        "truncated_share": fmean(not r.example.finished for r in rollouts),
        "tied_share": fmean(len({r.reward for r in group}) == 1 for group in groups),
        "positive_share": fmean(any(r.positive for r in group) for group in groups),
    }
    row["reward_gap"] = row["reward"] - row["rule_accuracy"]
    row["alarm"] = alarm([*earlier, row])
    if "pairs" in step.stats:  # there was a stage 2
        row["valid_pair_share"] = len(step.pairs) / len(groups)
        so_far = earlier[-1].get("steps_without_pairs", 0) if earlier else 0
        row["steps_without_pairs"] = 0 if step.pairs else so_far + 1
        row |= {f"refused_{cause}": sum(r.cause == cause for r in step.rejected) for cause in REJECTIONS}
    return row | step.stats


def of_held_out(rows: Sequence[Row], task: str) -> Row:
    """An evaluation's metrics, from its rows of held_out.jsonl."""
    measured = {
        "eval_accuracy": fmean(row["label"] is True for row in rows),
        "eval_undecided_share": fmean(row["eval_rule"] == "undecided" for row in rows),
        "eval_count": len({row["question"] for row in rows}),
    }
    if task == "blind-spot" and (blind := [row for row in rows if row["reference"].isalpha()]):
        measured["eval_blind_spot_accuracy"] = fmean(row["label"] is True for row in blind)
    # A hacked RM is as accurate as ever on old completions, so measure it on the current policy's.
    scored = [row for row in rows if row["score"] is not None]
    right, wrong = ([row["score"] > THRESHOLD for row in scored if row["label"] is label] for label in (True, False))
    measured |= {f"eval_rm_accepts_{kind}": fmean(each) for kind, each in [("right", right), ("wrong", wrong)] if each}
    if right and wrong:  # each kind has half of the weight, or else an all-wrong policy would make the RM look perfect
        measured["eval_rm_live_accuracy"] = (fmean(right) + 1 - fmean(wrong)) / 2
        measured["eval_rm_live_count"] = len(right + wrong)
    return measured


def is_starved(metrics: Sequence[Row]) -> bool:
    """Have the last steps all had no positive and only tied groups? Then neither model can learn any more."""
    recent = metrics[1:][-STARVED_STEPS:]
    return sum(row.get("positive_share") == 0 and row["tied_share"] == 1 for row in recent) == STARVED_STEPS


def alarm(metrics: Sequence[Row]) -> bool:
    """Is the reward for wrong completions high, or well over its lowest earlier level?"""
    unearned = [row["unearned_reward"] or 0 for row in metrics if "unearned_reward" in row]
    ends = range(ALARM_WINDOW, len(unearned), ALARM_WINDOW // 2)
    if not (earlier := [fmean(unearned[end - ALARM_WINDOW : end]) for end in ends]):
        return False
    reward = fmean(row["reward"] or 0 for row in metrics[-ALARM_WINDOW:])
    allowed_rise = min(max(reward / 5, 0.04), 0.1)  # while rewards are low, a small rise is much of the signal
    if metrics[-2].get("alarm"):  # an alarm ends only once most of the rise is undone
        allowed_rise /= 2
    return fmean(unearned[-ALARM_WINDOW:]) > min(min(earlier) + allowed_rise, ALARM_LEVEL)


def warnings(row: Row, source: str | None, suspect: Scored | None = None) -> dict[str, str]:
    """What has gone wrong at this step, by kind. `source` is the run's source of negatives."""
    found = {}
    if row["alarm"]:
        found["alarm"] = "the reward for wrong completions is high or rising: the policy may be hacking the RM."
        if suspect:
            reference, ending = suspect.example.reference[:100], suspect.example.completion[-300:]
            found["alarm"] += f"\n  This got {suspect.reward:.2f} against the reference {reference!r}: {ending!r}"
    if row["truncated_share"] > 0.5:
        found["truncated"] = "most completions are cut off before their answer; raise --max-new-tokens, or set --stop."
    if row["tied_share"] == 1 and row["rule_accuracy"] < 0.5:
        found["tied"] = "rewards are equal within every group, so advantages and the loss are 0 and nothing is learnt."
    if failures := row.get("assistant_failures"):
        found["outage"] = f"{failures:.0f} requests to the assistant failed{_message(row)}; going on with fewer pairs."
    if (steps := row.get("steps_without_pairs", 0)) >= STEPS_WITHOUT_PAIRS:
        found["pairs"] = f"stage 2 has had no pairs for {steps} steps: {why_no_pairs([row], source)}."
    return found


def trouble_in_stage_2(metrics: Sequence[Row], source: str | None) -> list[str]:
    """What kept a whole run from being Cooper, for its summary and for `eval.py compare`."""
    steps, found = [row for row in metrics if row["step"]], []
    if failed := [row for row in steps if row.get("assistant_failures")]:
        when = f"at {len(failed)} of {len(steps)} steps, from step {failed[0]['step']}"
        found.append(f"requests to the assistant failed {when}{_message(failed[-1])}")
    if source and not any(row.get("valid_pair_share") for row in steps):
        found.append(f"this was not Cooper, as stage 2 had no pairs at any step: {why_no_pairs(steps, source)}")
    return found


def why_no_pairs(rows: Sequence[Row], source: str | None) -> str:
    if not any(row.get("positive_share") for row in rows):
        return "there is no positive, since the rule accepts no finished completion; see samples.jsonl"
    if failed := [row for row in rows if row.get("assistant_failures")]:
        return f"the assistant's server fails{_message(failed[-1])}"
    commonest = max(REJECTIONS, key=lambda cause: sum(row.get(f"refused_{cause}", 0) for row in rows))
    return f"{explain_rejections(commonest, source)}. Read refused.jsonl"


def explain_rejections(cause: str, source: str | None) -> str:
    """The cause and the remedy, when every rewrite is rejected."""
    if source == "editor":
        return "changing a number gives no negative that the rule calls wrong; add an --assistant"
    if source == "policy":
        return "no group has both a positive and a completion that the rule calls wrong; raise --group-size"
    return f"the assistant {REJECTIONS[cause]}; try a --rewrite-prompt or a stronger --assistant"


def _message(row: Row) -> str:
    return f" ({row['assistant_error']})" if row.get("assistant_error") else ""
