"""All that `cooper.cooper_step` works with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import grpo
from cooper_rl import extensions, rules, runtime
from cooper_rl.assistant import Assistant, NegativeSource
from cooper_rl.config import Config
from cooper_rl.data import Problem
from cooper_rl.models import Optimizer
from cooper_rl.rules import Rollout, Rule
from verify_rm import Example, RewardModel


@dataclass
class Run:
    config: Config
    rule: Rule
    policy: grpo.LanguageModel
    ref_policy: grpo.LanguageModel | None  # the frozen starting policy; None if beta is 0
    rm: RewardModel | None  # None under --reward rule
    assistant: Assistant | None
    optimizers: dict[str, Optimizer]  # "policy", and under --reward cooper "reward_model"
    problems: list[Problem]
    held_out: list[Problem] = field(default_factory=list)
    rm_held_out: list[Example] = field(default_factory=list)  # labelled completions on which the RM is measured
    labelled: list[Example] = field(default_factory=list)  # those that it was first trained on, for replay
    grader: Rule = rules.MATHS  # of held-out problems: --eval-rule, or else the rule
    judge: Assistant | None = None  # for stage 2: the assistant, if it has passed the judge's check

    @property
    def budget(self) -> int | None:
        """Tokens in a micro-batch of the policy's update. None under --plain-update."""
        return None if self.config.plain_update else runtime.token_budget(self.config.micro_batch_tokens)

    def negative_source(self, rollouts: Sequence[Sequence[Rollout]]) -> NegativeSource:
        """What --negatives chooses, for a step with these rollouts."""
        if self.config.negative_source == "policy":
            return extensions.OwnCompletions(rollouts)
        if self.config.negative_source == "assistant" and self.assistant:
            return self.assistant
        return extensions.NumberEditor(self.rule, self.config.garble)

    def health(self) -> dict[str, Any]:
        """The gradients' norms and the failed requests since the last call, and the skipped updates so far."""
        found: dict[str, Any] = {"skipped_updates": sum(each.counts["skipped"] for each in self.optimizers.values())}
        for name, optimizer in self.optimizers.items():
            if optimizer.norms:
                found["grad_norm" if name == "policy" else "rm_grad_norm"] = fmean(optimizer.norms)
                optimizer.norms.clear()
        if self.assistant:
            errors = runtime.gather([self.assistant.last_error] * self.assistant.failures)
            found["assistant_failures"] = len(errors)
            if errors:
                found["assistant_error"] = errors[-1]
            self.assistant.failures = 0
        return found
