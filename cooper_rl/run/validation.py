"""A run's evaluations on its held-out problems, and its end."""

from collections.abc import Sequence
from dataclasses import replace

import grpo
from cooper_rl import models, runtime, storage
from cooper_rl.cooper import Example, Problem
from cooper_rl.report import metrics, plots, summary
from cooper_rl.report.stored_run import StoredRun
from cooper_rl.reward_model import check
from cooper_rl.run import inputs
from cooper_rl.run.log import RunLog, graded
from cooper_rl.run.state import Run

SAMPLES, TEMPERATURE, TOP_P = 8, 0.7, 0.95  # the paper's protocol


def completions(
    lm: grpo.LanguageModel, problems: Sequence[Problem], samples: int, sampling: grpo.Sampling, seed: int
) -> list[list[Example]]:
    """For each problem, its completions. The ranks share the work, and each gets all results."""
    seed = runtime.rng(seed, "eval", runtime.rank()).getrandbits(63)

    def sample(mine: list[Problem]) -> list[list[Example]]:
        examples = models.sample_examples(lm, mine, samples, sampling, seed)
        return [examples[start : start + samples] for start in range(0, len(examples), samples)]

    return runtime.together(sample, problems)


def evaluate_if_due(run: Run, log: RunLog) -> None:
    """The last step's evaluation is left to `finish`."""
    if log.step % run.config.eval_every == 0 and log.step < run.config.steps and "eval_accuracy" not in log.metrics[-1]:
        evaluate(run, log)


def evaluate(run: Run, log: RunLog) -> None:
    """Grade the held-out problems, keep the policy if it is the best so far, and redraw the curves."""
    c = run.config
    sampling = replace(c.sampling(), temperature=TEMPERATURE, top_p=TOP_P)
    examples = [e for group in completions(run.policy, run.held_out, c.eval_samples, sampling, c.seed) for e in group]
    rows = runtime.together(lambda mine: [graded(example, run.rule, run.grader) for example in mine], examples)
    scores = runtime.together(run.rm.score, examples) if run.rm else [None] * len(examples)
    rows = [row | {"score": score} for row, score in zip(rows, scores, strict=True)]
    measured = metrics.of_held_out(rows, c.task)
    if run.rm and run.rm_held_out:
        measured["eval_rm_accuracy"] = check.accuracy(run.rm_held_out, runtime.together(run.rm.score, run.rm_held_out))
        measured["eval_rm_count"] = len(run.rm_held_out)

    def keep_the_best() -> None:
        best = log.out / "best_policy"
        if measured["eval_accuracy"] > storage.read_json(best / "notes.json").get("eval_accuracy", -1):
            notes = {"step": log.step, **measured, "questions": inputs.questions_learnt(c.policy, run.problems)}
            storage.export(run.policy.model, run.policy.tokenizer, best, notes)

    runtime.on_main(keep_the_best)
    log.add_evaluation(rows, measured)
    runtime.on_main(lambda: plots.draw({log.out.resolve().name: [StoredRun(log.out)]}, log.out / "curves.png"))


def finish(run: Run, log: RunLog) -> None:
    """The last evaluation, the trained models, and the closing summary."""
    c = run.config
    evaluate(run, log)

    def export() -> None:
        if run.rm:
            learnt_from: list = [*run.labelled, *run.problems] if c.reward == "cooper" else run.labelled
            notes = {"questions": inputs.questions_learnt(c.reward_model or c.rm_base or c.policy, learnt_from)}
            storage.export(run.rm.model, run.rm.tokenizer, log.out / "reward_model", notes)
        notes = {"questions": inputs.questions_learnt(c.policy, run.problems)}
        storage.export(run.policy.model, run.policy.tokenizer, log.out / "policy", notes)  # last: it marks the end

    runtime.on_main(export)
    runtime.on_main(lambda: runtime.say("\n".join(["", *summary.summary(StoredRun(log.out))])))
