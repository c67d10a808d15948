"""The paper's protocol for accuracy, and a run's evaluations by it."""

from collections.abc import Sequence
from dataclasses import replace

import grpo
from cooper_rl import cli, config, runtime, storage
from cooper_rl.data.problems import Problem
from cooper_rl.report import metrics, plots
from cooper_rl.reward_model import recipe as rm_recipe
from cooper_rl.run import log as runlog
from cooper_rl.run.prepare import Run
from verify_rm import Example

SAMPLES, TEMPERATURE, TOP_P = 8, 0.7, 0.95


def completions(
    lm: grpo.LanguageModel, problems: Sequence[Problem], samples: int, sampling: grpo.Sampling, seed: int
) -> list[list[Example]]:
    """For each problem, its completions. The ranks share the work, and all get all."""
    seed = runtime.rng(seed, "eval", runtime.rank()).getrandbits(63)

    def sample(mine: list[Problem]) -> list[list[Example]]:
        groups = grpo.rollout(lm, [p.question for p in mine], samples, sampling, seed, [p.system for p in mine])
        return [[Example(p.question, p.reference, t) for t in g.texts] for p, g in zip(mine, groups, strict=True)]

    return runtime.together(sample, problems)


def evaluate(run: Run, log: runlog.RunLog) -> list[metrics.Row]:
    """Grade the held-out problems, keep the policy if it is the best so far, and redraw the curves."""
    c = run.config
    sampling = replace(c.sampling(), temperature=TEMPERATURE, top_p=TOP_P)
    examples = [e for group in completions(run.policy, run.held_out, c.eval_samples, sampling, c.seed) for e in group]
    rows = runtime.together(lambda mine: [runlog.graded(e, run.rule, run.grade) for e in mine], examples)
    scores = runtime.together(run.rm.score, examples) if run.rm else [None] * len(examples)
    rows = [row | {"score": score} for row, score in zip(rows, scores, strict=True)]
    measured = metrics.of_held_out(rows, c.task)
    if run.rm and run.rm_held_out:
        measured["eval_rm_accuracy"] = rm_recipe.accuracy(run.rm, run.rm_held_out)
        measured["eval_rm_count"] = len(run.rm_held_out)

    def keep_the_best() -> None:
        best = log.out / "best_policy"
        if measured["eval_accuracy"] > storage.read_json(best / "notes.json").get("eval_accuracy", -1):
            storage.export(run.policy.model, run.policy.tokenizer, best, {"step": log.step} | measured)

    runtime.on_main(keep_the_best)
    log.add_evaluation(rows, measured)
    runtime.on_main(lambda: plots.draw(plots.by_name([log.out]), log.out / "curves.png"))
    return rows


def finish(run: Run, log: runlog.RunLog) -> None:
    """The last evaluation, the trained models, and a few plain lines."""
    rows = evaluate(run, log)
    runtime.on_main(lambda: storage.export(run.policy.model, run.policy.tokenizer, log.out / "policy"))
    if rm := run.rm:
        runtime.on_main(lambda: storage.export(rm.model, rm.tokenizer, log.out / "reward_model"))
        if worst := max((row for row in rows if row["label"] is False), key=lambda row: row["score"], default=None):
            runtime.say(f"\nthe best-paid wrong completion, held out:\n  {worst['question'][:300]}")
            runtime.say(
                f"  reference {worst['reference'][:100]}; paid {worst['score']:.2f}: {worst['completion'][-300:]!r}"
            )
    lines = [*metrics.summary(log.metrics, run.config.reward), f"the curves and the models are in {log.out}"]
    runtime.say("\n".join(["", *lines]))


def suggest_the_other_arm(c: config.Config) -> None:
    """After a built-in task, the command to compare it with."""
    if c.policy or c.task not in config.TASKS:
        return
    same = ["--task", c.task] * (c.task != "hard") + ["--seed", str(c.seed)] * bool(c.seed)
    if c.reward == "static":
        runtime.say(f"to see the same RM retrained by Cooper:\n  {cli.command(*same)}")
    else:
        frozen = ["--reward", "static"] + ["--no-guarded"] * c.guarded
        runtime.say(f"to see the frozen RM:\n  {cli.command(*frozen, *same)}")
