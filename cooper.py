"""Cooper (arXiv 2508.05613): train a policy against a reward model that is retrained alongside it.

    stage 1   sample a group per question, reward it with the RM, update the policy with GRPO
    stage 2   pair a completion that the rule accepts with a wrong rewrite of it, and update the RM

`cooper_step` is the paper's Figure 2. What we add to it is off unless a flag such as --guarded asks for it,
and a run prints what is on. The settings are in config.py, and prepare.py loads the models.

    torchrun cooper.py                        # the built-in task
    torchrun cooper.py --preset one-gpu       # Qwen2.5-0.5B-Instruct on GSM8K
"""

import json
import random
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

import assistant
import cli
import config
import eval as evaluation
import grpo
import prepare
import rules
import runlog
import runtime
import sampler
import storage
import toy
import verifier
import verify_rm
from config import Config
from prepare import Run, keep, set_up, training_and_held_out, with_built_in_task  # noqa: F401
from records import Example, Problem, Rollout
from runlog import timed

Pair = tuple[Example, Example]  # (positive, negative)

# ---- The method


def cooper_step(run: Run, problems: Sequence[Problem], rng: random.Random) -> tuple[list[list[Rollout]], dict]:
    """Figure 2, on this rank's problems. Returns the rollouts, and the numbers that the parts have noted."""
    run.stats = {}

    # Stage 1: policy optimization
    groups = sample(run, problems, rng)
    rollouts = reward(run, problems, groups)
    rewards = torch.tensor([r.reward for group in rollouts for r in group]).view(-1, run.config.group_size)
    advantages = grpo.group_advantages(rewards, run.config.std_floor)
    update_policy(run, groups, advantages)

    # Stage 2: reward model optimization. A question with no positive or no negative is masked out.
    if run.config.reward == "cooper":
        accepted = [[r.example for r in group if r.positive] for group in rollouts]
        positives = [rng.choice(examples) for examples in accepted if examples]
        negatives = write_negatives(run, positives, rng)
        pairs = [(positive, negative) for positive, negative in zip(positives, negatives, strict=True) if negative]
        mined = mined_pairs(rollouts, positives, run.helper, rng) if run.config.mine_negatives else []  # ours
        update_reward_model(run, pairs, mined, rng)
    return rollouts, run.stats


def sample(run: Run, problems: Sequence[Problem], rng: random.Random) -> list[sampler.Group]:
    c = run.config
    questions, systems = [p.question for p in problems], [p.system for p in problems]
    with timed(run.stats, "sample"):
        return sampler.rollout(run.policy, questions, c.group_size, c.sampling(), rng.getrandbits(63), systems)


def reward(run: Run, problems: Sequence[Problem], groups: Sequence[sampler.Group]) -> list[list[Rollout]]:
    """Give every completion the rule's verdict, and a reward from the RM or, lacking one, the rule."""
    examples = [Example(p.question, p.reference, t) for p, g in zip(problems, groups, strict=True) for t in g.texts]
    finished = [done for group in groups for done in group.finished]
    with timed(run.stats, "reward"):
        statuses = [run.rule(e.reference, e.completion).status for e in examples]
        scores = run.rm.score(examples) if run.rm else [float(status == "correct") for status in statuses]
    if run.config.threshold:
        scores = [float(score > 0.5) for score in scores]
    flat = list(map(Rollout, examples, statuses, scores, finished))
    size = run.config.group_size
    return [flat[i : i + size] for i in range(0, len(flat), size)]


def update_policy(run: Run, groups: Sequence[sampler.Group], advantages: torch.Tensor) -> None:
    c = run.config
    objective = grpo.Objective(c.temperature, c.clip, c.beta)
    learner = run.learners["policy"]
    budget = c.micro_batch_tokens or runtime.default_token_budget()
    with timed(run.stats, "policy"):
        run.stats |= grpo.update_policy(
            run.policy, run.reference, learner, groups, advantages, objective, budget, c.updates_per_rollout
        )
    run.stats["completion_tokens"] = runtime.total(sum(len(ids) for group in groups for ids in group.completions))


def write_negatives(run: Run, positives: list[Example], rng: random.Random) -> list[Example | None]:
    with timed(run.stats, "negatives"):
        return assistant.write_negatives(run.helper, positives, rng, run.rule)


def update_reward_model(run: Run, pairs: list[Pair], mined: list[Pair], rng: random.Random) -> None:
    assert run.rm
    c = run.config
    replay = rng.choices(run.labelled, k=len(runtime.my_share(range(c.replay))))  # ours; none unless --replay
    learner = run.learners["reward_model"]
    with timed(run.stats, "reward_model"):
        run.stats |= verify_rm.contrastive_update(run.rm, learner, pairs + mined, c.level_weight, replay)
    run.stats["valid_pair_share"] = runtime.total(len(pairs)) / c.prompts_per_step
    run.pairs = {"assistant" if run.helper else "stand-in": pairs, "mined": mined}


def mined_pairs(
    rollouts: list[list[Rollout]], positives: list[Example], helper: assistant.Assistant | None, rng: random.Random
) -> list[Pair]:
    """Ours: each group's best-rewarded wrong completion is a negative, since that is where hacks start.

    "undecided" may be a correct answer that the rule cannot read. It counts if it was cut off. Otherwise the
    rule must have accepted another answer to the same question, and the assistant, if any, must judge it wrong.
    A group with no positive borrows another's.
    """
    sure: list[Pair] = []
    doubtful: list[Pair] = []
    for group in rollouts:
        own = [r.example for r in group if r.positive]
        wrong = [r for r in group if r.surely_wrong or (own and r.status == "undecided")]
        if not wrong or not positives:
            continue
        liked = max(wrong, key=lambda r: r.reward)
        pair = rng.choice(own or positives), liked.example
        if liked.surely_wrong or not helper:
            sure.append(pair)
        else:
            doubtful.append(pair)
    if helper and doubtful:
        with suppress(ConnectionError):  # an outage costs these pairs, and training goes on
            verdicts = assistant.judge(helper, [negative for _, negative in doubtful])
            sure += [pair for pair, correct in zip(doubtful, verdicts, strict=True) if correct is False]
    return sure


# ---- The loop


def train(c: Config, rule: rules.Function = verifier.check) -> Path:
    """Run Cooper and return the run's folder. For a task other than maths, pass your own `rule`; see rules.py."""
    runlog.check_folder(c)
    if rule is verifier.check:
        rule = rules.load(c.rule)
    run = prepare.load(c if c.policy else with_built_in_task(c), rule)
    models = prepare.source_models(run.config)
    opened = runlog.opened(c, run.problems, run.learners, models, first=lambda out: prepare.complete(run, out))
    with opened as log, runtime.stop_requests() as stop_requested:
        shown: list[Example] = []
        if not log.metrics:  # step 0: the starting policy on the first batch, with no update
            problems = batch_at(run, 1)
            rollouts = reward(run, problems, sample(run, problems, runtime.rng(c.seed, 0, runtime.rank())))
            log.add(0, runtime.gather(rollouts), {})
            shown = measure(run, log)
        bar = runtime.progress(range(log.step + 1, c.steps + 1), "cooper", initial=log.step, total=c.steps)
        for step in bar:
            rollouts, stats = cooper_step(run, batch_at(run, step), runtime.rng(c.seed, step, runtime.rank()))
            row = log.add(step, runtime.gather(rollouts), stats | failure_counts(run))
            log.add_pairs(step, run.pairs)
            bar.set_postfix(reward=f"{row['reward']:.2f}", rule=f"{row['rule_accuracy']:.2f}", refresh=False)
            if step % c.eval_every == 0 or step == c.steps:
                shown = measure(run, log)
            stopping = stop_requested() and step < c.steps
            if stopping or step % c.save_every == 0 or step == c.steps:
                storage.save_checkpoint(log.out, step, run.learners)
            if stopping:
                raise InterruptedError(f"stopped after step {step}. Continue with:\n  {log.resume_command()}")
        if "eval_accuracy" not in log.metrics[-1]:  # resumed with --steps lowered to the checkpoint's
            shown = measure(run, log)
        runtime.on_main(lambda: finish(run, log, shown))
    return log.out


def batch_at(run: Run, step: int) -> list[Problem]:
    """This rank's problems at a step: a window on an endless series of shuffled epochs."""
    size = run.config.prompts_per_step
    epoch, start = divmod((step - 1) * size, len(run.problems))
    stream: list[Problem] = []
    while len(stream) < start + size:
        stream += runtime.rng(run.config.seed, "epoch", epoch).sample(run.problems, len(run.problems))
        epoch += 1
    return runtime.my_share(stream[start : start + size])


def measure(run: Run, log: runlog.RunLog) -> list[Example]:
    """Evaluate, redraw the curves, and keep the policy if it is the best so far."""
    measured, shown = evaluate(run)
    log.add_to_last(measured)

    def record() -> None:
        notes = log.out / "best_policy" / "notes.json"
        best = json.loads(notes.read_text())["eval_accuracy"] if notes.exists() else -1
        if measured["eval_accuracy"] > best:
            step = {"step": log.metrics[-1]["step"]}
            storage.export(run.policy.model, run.policy.tokenizer, notes.parent, step | measured)
        evaluation.plot_runs([log.out], log.out / "curves.png")

    runtime.on_main(record)
    return shown


def evaluate(run: Run) -> tuple[dict[str, float], list[Example]]:
    """The held-out metrics, and a few completions to show. Where the rule is blind on purpose, the truth grades."""
    c = run.config

    def by_the_rule(reference: str, completion: str) -> bool:
        return run.rule(reference, completion).status == "correct"

    grade = by_the_rule if c.task == "sums" else toy.is_correct
    sampling = replace(c.sampling(), temperature=evaluation.TEMPERATURE, top_p=evaluation.TOP_P)
    graded = evaluation.graded_samples(run.policy, run.held_out, c.eval_samples, sampling, c.seed, grade)
    measured = {"eval_accuracy": evaluation.accuracy(graded)[0]}
    if c.task == "blind-spot" and (blind := [group for group in graded if group[0].reference in toy.ROMAN]):
        measured["eval_blind_spot_accuracy"] = evaluation.accuracy(blind)[0]
    if run.rm and run.rm_held_out:
        measured["eval_rm_accuracy"] = run.rm.accuracy(run.rm_held_out)
    return measured, [examples[0] for examples in graded[:3]]


def failure_counts(run: Run) -> dict[str, float]:
    counts: dict[str, float] = {"skipped_updates": sum(x.counts["skipped"] for x in run.learners.values())}
    if run.helper:
        counts["assistant_failures"], run.helper.failures = runtime.total(run.helper.failures), 0
    return counts


def finish(run: Run, log: runlog.RunLog, shown: list[Example]) -> None:
    storage.export(run.policy.model, run.policy.tokenizer, log.out / "policy")
    if run.rm:
        storage.export(run.rm.model, run.rm.tokenizer, log.out / "reward_model")
    evaluation.plot_runs([log.out], log.out / "curves.png")
    for e in shown:
        runtime.say(f"\n{e.question}\n  {'right' if e.label else 'wrong'}: {e.completion}")
    runtime.say("\n" + log.summary())
    if run.config.task == "blind-spot":
        runtime.say("\n" + toy.what_it_showed(run.config.reward, log.metrics, cli.script("cooper")))


def main(argv: Sequence[str]) -> None:
    with cli.program():
        train(config.parse(argv))


if __name__ == "__main__":
    main(sys.argv[1:])
