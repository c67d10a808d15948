"""`cooper.Run`, with what the command line adds to it."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from cooper_rl import cooper, extensions, rules, runtime
from cooper_rl.config import Config


@dataclass
class Run(cooper.Run):
    config: Config
    rule: rules.Rule
    failing_together: Any = runtime.failing_together
    held_out: list[cooper.Problem] = field(default_factory=list)
    rm_held_out: list[cooper.Example] = field(default_factory=list)  # labelled completions on which the RM is measured
    grader: rules.Rule = rules.MATHS  # of held-out problems: --eval-rule, or else the rule

    def negative_source(self, rollouts: cooper.Rollouts) -> cooper.NegativeSource:
        """What --negatives chooses, for a step with these rollouts."""
        if self.config.source_of_negatives == "policy":
            return extensions.OwnCompletions(rollouts)
        if self.config.source_of_negatives == "editor":
            return extensions.NumberEditor(self.rule, self.config.garble)
        return super().negative_source(rollouts)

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
