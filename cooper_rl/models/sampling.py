"""From problems to completions: `grpo.rollout` knows only questions, and the reward model needs whole examples."""

from collections.abc import Sequence
from typing import Any

import grpo
from verify_rm import Example

Problems = Sequence[Any]  # of `data.Problem`: each has a question, a reference and a system turn


def rollout(
    lm: grpo.LanguageModel, problems: Problems, size: int, sampling: grpo.Sampling, seed: int
) -> list[grpo.Group]:
    """`grpo.rollout` on the problems' questions and system turns."""
    return grpo.rollout(lm, [p.question for p in problems], size, sampling, seed, [p.system for p in problems])


def as_examples(problems: Problems, groups: Sequence[grpo.Group]) -> list[Example]:
    """Every completion with its question and reference, group after group."""
    return [
        Example(problem.question, problem.reference, text, finished=finished)
        for problem, group in zip(problems, groups, strict=True)
        for text, finished in zip(group.texts, group.finished, strict=True)
    ]


def sample_examples(
    lm: grpo.LanguageModel, problems: Problems, size: int, sampling: grpo.Sampling, seed: int
) -> list[Example]:
    return as_examples(problems, rollout(lm, problems, size, sampling, seed))
