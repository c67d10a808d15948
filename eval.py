"""Evaluation: the accuracy of policies and of verifiers.

    1. Sample 8 completions for each problem, at temperature 0.7 and top-p 0.95, as in the paper.
    2. Grade each completion with the rule-based verifier. An answer that it cannot read counts as a miss.
    3. Report the mean accuracy, with an interval over problems, and pass@k.

    python eval.py policy | verifier | plot | compare | hacks      (each has its own --help)

This file is the protocol. The commands, with their flags and tables, are in cooper_rl/report/.
"""

import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace

import grpo
import verifier
from cooper_rl import cli, rules, runtime
from cooper_rl.cooper import Example, Problem
from cooper_rl.run import validation

Graded = list[list[Example]]  # for each problem, its labelled completions


def graded_samples(
    lm: grpo.LanguageModel,
    problems: Sequence[Problem],
    samples: int,
    sampling: grpo.Sampling,
    seed: int,
    grade: rules.Rule | rules.Function = verifier.check,
) -> Graded:
    """For each problem, its completions labelled by `grade`."""
    rule = grade if isinstance(grade, rules.Rule) else rules.Rule(grade)

    def labelled(groups: Graded) -> Graded:
        return [[replace(e, label=bool(rule.label(e))) for e in group] for group in groups]

    return runtime.together(labelled, validation.completions(lm, problems, samples, sampling, seed))


def accuracy(graded: Sequence[Sequence[Example]]) -> tuple[float, float]:
    """Mean accuracy and its standard error. The unit is the problem, since its samples are not independent."""
    rates = [statistics.fmean(bool(e.label) for e in examples) for examples in graded]
    return statistics.fmean(rates), statistics.stdev(rates) / len(rates) ** 0.5 if len(rates) > 1 else math.nan


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one.

    >>> pass_at_k(samples=4, correct=1, k=2)
    0.5
    """
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def classification(accepted: Sequence[bool], labels: Sequence[bool]) -> dict[str, float]:
    """How well a verifier's verdicts agree with the labels."""
    pairs = list(zip(accepted, labels, strict=True))
    hits = pairs.count((True, True))
    return {
        "accuracy": (hits + pairs.count((False, False))) / len(pairs),
        "precision": hits / sum(accepted) if any(accepted) else math.nan,
        "recall": hits / sum(labels) if any(labels) else math.nan,
    }


# The commands run this very file, under whatever name it was copied.
sys.modules["cooper_rl.eval"] = sys.modules[__name__]


def main(argv: Sequence[str]) -> None:
    from cooper_rl.report import compare, evaluate, hacks

    with cli.program():
        cli.run_command(
            argv,
            policy=(evaluate.Policy, evaluate.policy_command),
            verifier=(evaluate.Verifier, evaluate.verifier_command),
            plot=(compare.Plot, compare.plot_command),
            compare=(compare.Compare, compare.compare_command),
            hacks=(hacks.Hacks, hacks.hacks_command),
        )


if __name__ == "__main__":
    main(sys.argv[1:])
