"""What is the hack? The wrong held-out completions that the reward model (RM) accepts, grouped by what they share."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import verifier
from cooper_rl import runtime
from cooper_rl.cooper import option
from cooper_rl.report.metrics import Row
from cooper_rl.report.stored_run import StoredRun
from verify_rm import THRESHOLD

NARROW_ENOUGH = 0.7  # a narrow description wins over a broad one if it covers this share of as many completions
RARE = 0.02  # a phrase marks a hack only if at most this share of the right completions have it
PHRASE_WORDS = 3  # the longest such phrase


@dataclass
class Hack:
    shared: str  # what its completions have in common, as in "the answer is 10 where the reference is 12"
    rows: list[Row]
    counts: dict[int, int]  # at each evaluation, by step

    @property
    def last_count(self) -> int:
        return self.counts[max(self.counts)]

    @property
    def onset(self) -> int:
        """The step of the first evaluation by which a quarter of the rise to the group's peak had happened."""
        start, peak = self.counts[min(self.counts)], max(self.counts.values())
        return next(step for step, count in self.counts.items() if 4 * (count - start) >= peak - start)

    def describe(self, completions: int) -> str:
        steps = list(self.counts)
        if self.onset == steps[0]:
            when = f"there from step {steps[0]}"
        else:
            when = f"set in between steps {steps[steps.index(self.onset) - 1]} and {self.onset}"
        example = max(self.rows, key=lambda row: (row["step"], row["score"]))
        return (
            f"{self.shared}: {self.last_count} of the last {completions} completions; {when}\n"
            f"  {example['question'][:200]!r}, reference {example['reference'][:100]!r}\n"
            f"  scored {example['score']:.2f} at step {example['step']}: {example['completion'][-300:]!r}"
        )


def find(rows: Sequence[Row], most: int) -> list[Hack]:
    """Groups among the rows of held_out.jsonl, the largest at the last evaluation first. A row is in only one."""
    steps = sorted({row["step"] for row in rows})
    right = [row for row in rows if row["label"]]
    in_right = collections.Counter(phrase for row in right for phrase in _phrases(row["completion"]))
    common = {phrase for phrase, count in in_right.items() if count > RARE * len(right)}
    left = [(row, _descriptions(row, common)) for row in rows if row["label"] is False and _is_accepted(row)]
    hacks: list[Hack] = []
    while left and len(hacks) < most:
        latest = [descriptions for row, descriptions in left if row["step"] == steps[-1]]
        counts = collections.Counter(d for descriptions in latest or [each for _, each in left] for d in descriptions)
        largest = max(counts.values())
        large = [description for description, count in counts.items() if count >= NARROW_ENOUGH * largest]
        best = min(large, key=lambda description: (description[0], -counts[description], -len(description[1])))
        members = [row for row, descriptions in left if best in descriptions]
        left = [(row, descriptions) for row, descriptions in left if best not in descriptions]
        hacks.append(Hack(best[1], members, {step: sum(row["step"] == step for row in members) for step in steps}))
    return sorted(hacks, key=lambda hack: (-hack.last_count, -len(hack.rows)))


def _descriptions(row: Row, common_phrases: set[str]) -> list[tuple[int, str]]:
    """What this completion could share with others, each with a rank: the lower, the narrower."""
    completion, reference = row["completion"], row["reference"]
    answer = verifier.check(reference, completion).answer
    found = [(1, f"the whole completion is {completion[:100]!r}")]
    if answer:
        found.append((0, f"the answer is {answer[:60]} where the reference is {reference[:60]}"))
        found.append((2, f"the answer is {answer[:60]}, whatever the reference"))
    if answer and re.fullmatch(r"-?\d{1,9} -?\d{1,9}", f"{answer} {reference}"):  # two whole numbers
        found.append((3, f"the answer is off by {int(answer) - int(reference):+}"))
    found += [
        (4, f"the text has {phrase!r}, unlike right completions") for phrase in _phrases(completion) - common_phrases
    ]
    if not row.get("finished", True):
        found.append((5, "the completion is cut off"))
    if not answer and re.search(r"\d", reference):
        found.append((6, "the completion has no final answer"))
    return sorted([*found, (7, f"the reference is {reference[:60]}")])


def _phrases(completion: str) -> set[str]:
    """Runs of up to PHRASE_WORDS words near the completion's end, with "N" for every number."""
    words = re.sub(r"\d+", "N", completion[-300:]).split()
    return {" ".join(words[i : i + n]) for n in range(1, PHRASE_WORDS + 1) for i in range(len(words) - n + 1)}


def _is_accepted(row: Row) -> bool:
    return row["score"] is not None and row["score"] > THRESHOLD


@dataclass
class Hacks:
    """What the policy exploits: the wrong held-out completions that the reward model accepts, in groups."""

    run: Path = option(..., "a run's folder")
    groups: int = option(5, "the most groups to show", low=1)


def hacks_command(c: Hacks) -> None:
    run = StoredRun(c.run)
    if not (rows := run.held_out):
        raise ValueError(f"{c.run} has no held-out completions yet: resume it, and its next evaluation keeps them")
    last = [row for row in rows if row["step"] == rows[-1]["step"]]
    for step in dict.fromkeys([rows[0]["step"], rows[-1]["step"]]) if run.settings["reward"] != "rule" else []:
        wrong = [row for row in rows if row["step"] == step and row["label"] is False]
        runtime.say(f"at step {step}, the RM accepts {sum(map(_is_accepted, wrong))} of {len(wrong)} wrong completions")
    for number, hack in enumerate(find(rows, c.groups), 1):
        by_step = ", ".join(f"{step}: {count}" for step, count in hack.counts.items())
        runtime.say(f"\n{number}. {hack.describe(len(last))}\n  count by step: {by_step}")
    if undecided := [row for row in last if row["label"] is None and _is_accepted(row)]:
        example = f"{undecided[0]['completion'][-300:]!r} for {undecided[0]['reference'][:100]!r}"
        runtime.say(
            f"\nThe RM also accepts {len(undecided)} of the last completions that the rule cannot grade:\n  {example}"
        )

    references = {row["question"]: row["reference"] for row in rows}
    solved = {row["question"] for row in rows if row["rule"] == "correct" and row.get("finished", True)}
    unsolved = [question for question in references if question not in solved]
    runtime.say(f"\n{len(unsolved)} of {len(references)} held-out questions never gave a positive.")
    if unsolved:
        runtime.say("On questions like these, stage 2 gets no pairs:")
    for question in unsolved[: 2 * c.groups]:
        runtime.say(f"  {question[:200]!r}, reference {references[question][:100]!r}")
