"""From problems straight to examples, for all that samples outside a training step."""

from collections.abc import Sequence

import grpo
from cooper_rl import cooper
from verify_rm import Example


def sample_examples(
    lm: grpo.LanguageModel, problems: Sequence[cooper.Problem], size: int, sampling: grpo.Sampling, seed: int
) -> list[Example]:
    groups = grpo.rollout(lm, [p.question for p in problems], size, sampling, seed, [p.system for p in problems])
    return cooper.as_examples(problems, groups)
