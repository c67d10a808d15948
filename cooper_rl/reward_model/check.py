"""Ours: one check of a reward model (RM), used after a fit, in `eval.py verifier` and before step 1 of a run.

Plain accuracy hides the ways in which an RM fails. If 5% of the completions are right, an RM that rejects everything
has 95%. An RM that ignores the reference can be accurate too, and the policy soon finds that out.
"""

import bisect
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cooper_rl import rules, runtime
from verify_rm import THRESHOLD, Example, RewardModel

MOST_SWAPPED = 300  # right completions that are tried under another reference
ANSWER_FREE_PROBLEMS = 10  # on which each answer-free text is tried
FEWEST = 10  # right completions, and wrong ones, that are needed to call an RM useless
USEFUL_AUC = 0.75  # GRPO normalises rewards, so an RM that ranks this well is useful however close its scores are
USEFUL_GAP = 0.15  # and so is one whose mean scores for right and for wrong completions may be this far apart


@dataclass(frozen=True)
class Check:
    """The RM's scores on four kinds of text. Only the first kind should be accepted."""

    right: list[float]
    wrong: list[float]
    swapped: list[float]  # right completions under another question's reference
    answer_free: list[float]

    @property
    def auc(self) -> float:
        """The chance that a right completion scores above a wrong one. A tie counts as half."""
        wrong = sorted(self.wrong)
        beaten = [(bisect.bisect_left(wrong, score) + bisect.bisect_right(wrong, score)) / 2 for score in self.right]
        return statistics.fmean(beaten) / len(wrong)

    @property
    def can_tell(self) -> bool:
        return min(len(self.right), len(self.wrong)) >= FEWEST

    @property
    def is_useless(self) -> bool:
        """Is it clear that the RM does not rank right completions over wrong ones? A weak RM is not useless."""
        if min(len(self.right), len(self.wrong)) < 3:
            return False
        gap = statistics.fmean(self.right) - statistics.fmean(self.wrong)
        error = math.sqrt(sum(statistics.variance(scores) / len(scores) for scores in (self.right, self.wrong)))
        is_upside_down = gap < -0.5  # a few completions are enough to show that
        return is_upside_down or (self.can_tell and self.auc < USEFUL_AUC and gap + 2 * error < USEFUL_GAP)

    def describe(self) -> str:
        lines = [
            _line("right answers accepted", [score > THRESHOLD for score in self.right]),
            _line("wrong answers rejected", [score <= THRESHOLD for score in self.wrong]),
            _line("right answers accepted under another question's reference", [s > THRESHOLD for s in self.swapped]),
            _line("answer-free texts accepted", [score > THRESHOLD for score in self.answer_free]),
        ]
        return "\n".join([*lines, f"warning: {self.cause()}"] if self.is_useless else lines)

    def cause(self) -> str:
        """Why the RM is useless."""
        right, wrong = statistics.fmean(self.right), statistics.fmean(self.wrong)
        return (
            f"the reward model does not rank right completions over wrong ones: their mean scores are {right:.2f} and "
            f"{wrong:.2f}, and a right one wins {self.auc:.0%} of comparisons, where a coin wins 50%"
        )


def measure(rm: RewardModel, examples: Sequence[Example], rule: rules.Rule = rules.MATHS) -> Check:
    """Check the RM on those examples that have a label. The ranks share the work."""
    right, wrong = by_label(examples)
    rng = runtime.rng("check")
    swapped = []
    for example in rng.sample(right, min(len(right), MOST_SWAPPED)):
        other = replace(example, reference=rng.choice(examples).reference)
        may_be_right = other.reference.casefold() in other.completion.casefold() or rule.status(other) == "correct"
        if other.reference != example.reference and not may_be_right:
            swapped.append(other)
    problems = list(dict.fromkeys((example.question, example.reference) for example in examples))
    answer_free = [Example(*problem, text) for problem in problems[:ANSWER_FREE_PROBLEMS] for text in rules.ANSWER_FREE]
    return Check(*(runtime.together(rm.score, kind) for kind in (right, wrong, swapped, answer_free)))


def by_label(examples: Sequence[Example]) -> list[list[Example]]:
    """The right examples, and the wrong ones."""
    return [[example for example in examples if example.label is label] for label in (True, False)]


def accuracy(examples: Sequence[Example], scores: Sequence[float]) -> float:
    """The share of examples on which the score agrees with the label."""
    return statistics.fmean((score > THRESHOLD) == e.label for score, e in zip(scores, examples, strict=True))


def _line(what: str, outcomes: list[bool]) -> str:
    return f"  {what}: {statistics.fmean(outcomes):.1%} of {len(outcomes)}" if outcomes else f"  {what}: none to try"
