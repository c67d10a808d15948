"""The records that pass between the parts: a problem, a completion of it, and that completion graded."""

from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Problem:
    question: str
    reference: str
    system: str = field(default="", repr=False)  # the data's own system turn. Stored runs hash the repr


@dataclass(frozen=True)
class Example:
    """What the reward model judges, with the right verdict if it is known."""

    question: str
    reference: str
    completion: str
    label: bool | None = None


@dataclass(frozen=True)
class Rollout:
    example: Example
    status: str  # the rule's verdict
    reward: float
    finished: bool
    maths: bool = True  # whether that rule is verifier.check

    @property
    def positive(self) -> bool:
        return self.status == "correct" and self.finished  # one that was cut off might have gone on to another answer

    @cached_property
    def surely_wrong(self) -> bool:
        import rules  # only here, so that a copy of this file needs no verifier

        return rules.surely_wrong(self.example, self.status, self.finished, self.maths)


def without_reasoning(text: str) -> str:
    """What follows the reasoning block, which is never graded. Nothing, if the block never closes.

    >>> [without_reasoning(text) for text in ("<think>3?</think> 4", "<think>3?", "4")]
    ['4', '', '4']
    """
    text = text.rpartition("</think>")[2].strip()
    return "" if "<think>" in text else text
