"""Cooper (arXiv 2508.05613): train a policy against a reward model that is retrained alongside it.

    stage 1   sample a group per question, reward it with the RM, update the policy with GRPO
    stage 2   pair a completion that the rule accepts with a wrong rewrite of it, and update the RM

`cooper_step` is the paper's Figure 2, and examples/plain_cooper.py has all of it on one page. What we add is marked
"ours"; --guarded turns it on, and a run prints what is on. The settings are in config.py; prepare.py loads the models.

    torchrun cooper.py --task hard            # the paper's method, on a built-in task
    torchrun cooper.py --preset one-gpu       # Qwen2.5-0.5B-Instruct on GSM8K
"""

import collections
import json
import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

import assistant
import cli
import config
import eval as evaluation
import grpo
import prepare
import rm_recipe
import rules
import runlog
import runtime
import sampler
import storage
import toy
import verifier
import verify_rm
from config import Config
from prepare import Run, with_built_in_task
from records import Example, Problem, Rollout
from runlog import timed

Pair = tuple[Example, Example]  # (positive, negative)

# ---- The method


def cooper_step(run: Run, problems: Sequence[Problem], rng: random.Random) -> tuple[list[list[Rollout]], dict]:
    """Figure 2, on this rank's problems. Returns the rollouts, and the step's numbers for the log."""
    c, run.stats = run.config, {}

    # Collect. A rule or a server may fail here, so neither model changes until all is in hand.
    with runtime.failing_together():
        groups = sample(run, problems, rng)
        rollouts = reward(run, problems, groups)
        pairs, mined = _pairs(run, rollouts, rng) if c.reward == "cooper" else ([], [])

    # Stage 1: update the policy
    rewards = torch.tensor([r.reward for group in rollouts for r in group]).view(-1, c.group_size)
    advantages = grpo.group_advantages(rewards, c.std_floor)
    stage_1 = update_policy(run, groups, advantages)

    # Stage 2: update the reward model
    stage_2 = update_reward_model(run, pairs, mined, rng) if c.reward == "cooper" else {}
    return rollouts, run.stats | stage_1 | stage_2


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
        statuses = [rules.verdict(run.rule, example).status for example in examples]
        scores = run.rm.score(examples) if run.rm else [float(status == "correct") for status in statuses]
    if run.config.threshold:
        scores = [float(score > 0.5) for score in scores]
    maths = run.rule is verifier.check
    flat = [Rollout(*row, maths) for row in zip(examples, statuses, scores, finished, strict=True)]
    size = run.config.group_size
    return [flat[i : i + size] for i in range(0, len(flat), size)]


def _pairs(run: Run, rollouts: list[list[Rollout]], rng: random.Random) -> tuple[list[Pair], list[Pair]]:
    """The paper's pairs, and our mined ones. A question with no positive or no negative is masked out."""
    accepted = [[r.example for r in group if r.positive] for group in rollouts]
    positives = [rng.choice(examples) for examples in accepted if examples]
    negatives = write_negatives(run, positives, rng)
    pairs = [(positive, negative) for positive, negative in zip(positives, negatives, strict=True) if negative]
    return pairs, mined_pairs(rollouts, positives, run.judge, rng) if run.config.mine_negatives else []


def write_negatives(run: Run, positives: list[Example], rng: random.Random) -> list[Example | None]:
    refused = collections.Counter[str]()
    with timed(run.stats, "negatives"):
        negatives = assistant.write_negatives(run.helper, positives, rng, run.rule, run.judge, refused)
    run.stats |= {f"refused_{cause}": refused[cause] for cause in runlog.REFUSALS}
    return negatives


def update_policy(run: Run, groups: Sequence[sampler.Group], advantages: torch.Tensor) -> dict[str, float]:
    c = run.config
    objective = grpo.Objective(c.temperature, c.clip, c.beta)
    work = run.learners["policy"], groups, advantages, objective
    budget = c.micro_batch_tokens or runtime.default_token_budget()
    with timed(run.stats, "policy"):
        if c.plain_update:
            stats = grpo.plain_update(run.policy, run.reference or run.policy, *work, c.updates_per_rollout)
        else:
            stats = grpo.update_policy(run.policy, run.reference, *work, budget, c.updates_per_rollout)
    stats["completion_tokens"] = runtime.total(sum(len(ids) for group in groups for ids in group.completions))
    run.stats |= stats  # where a step of your own may look for them
    return stats


def update_reward_model(run: Run, pairs: list[Pair], mined: list[Pair], rng: random.Random) -> dict[str, float]:
    assert run.rm
    c = run.config
    replay = rng.choices(run.labelled, k=len(runtime.my_share(range(c.replay))))  # ours; none unless --replay
    learner = run.learners["reward_model"]
    with timed(run.stats, "reward_model"):
        stats = verify_rm.contrastive_update(run.rm, learner, pairs + mined, c.level_weight, replay)
    stats["valid_pair_share"] = runtime.total(len(pairs)) / c.prompts_per_step
    stats |= {key: runtime.total(count) for key, count in run.stats.items() if key.startswith("refused_")}
    run.stats |= stats
    run.pairs = {"assistant" if run.helper else "stand-in": pairs, "mined": mined}
    return stats


def mined_pairs(
    rollouts: list[list[Rollout]], positives: list[Example], helper: assistant.Assistant | None, rng: random.Random
) -> list[Pair]:
    """Ours: each group's best-rewarded wrong completion is a negative, since that is where hacks start.

    It must be surely wrong, or else undecided beside an accepted answer and called wrong by `helper`, a trusted
    judge. A group with no positive borrows another's.
    """
    sure: list[Pair] = []
    doubtful: list[Pair] = []
    for group in rollouts:
        own = [r.example for r in group if r.positive]
        wrong = [r for r in group if r.surely_wrong or (helper and own and r.status == "undecided")]
        if wrong and positives:
            liked = max(wrong, key=lambda r: r.reward)
            (sure if liked.surely_wrong else doubtful).append((rng.choice(own or positives), liked.example))
    confirmed = assistant.judged_wrong(helper, {i: negative for i, (_, negative) in enumerate(doubtful)})
    return sure + [doubtful[i] for i in confirmed]


# ---- The loop


def train(c: Config, rule: rules.Function = verifier.check) -> Path:
    """Run Cooper and return the run's folder. For a task other than maths, pass your own `rule`; see rules.py."""
    runlog.check_folder(c)
    if rule is verifier.check:
        rule = rules.load(c.rule)
    run = prepare.load(c if c.policy else with_built_in_task(c), rule)
    models = prepare.source_models(run.config)
    with runlog.opened(c, run.problems, run.learners, models, lambda out: prepare.complete(run, out), run) as log:
        _loop(run, log)
    return log.out


def _loop(run: Run, log: runlog.RunLog) -> None:
    c = run.config
    if not log.metrics:  # step 0: the starting policy on the first batch, with no update
        problems = batch_at(run, 1)
        with runtime.failing_together():
            rollouts = reward(run, problems, sample(run, problems, runtime.rng(c.seed, 0, runtime.rank())))
        log.add(0, runtime.gather(rollouts), {})
    if log.step % c.eval_every == 0 and "eval_accuracy" not in log.metrics[-1]:
        measure(run, log)
    bar = runtime.progress(range(log.step + 1, c.steps + 1), "cooper", initial=log.step, total=c.steps)
    with runtime.stop_requests() as stop_requested:
        for step in bar:
            rollouts, stats = cooper_step(run, batch_at(run, step), runtime.rng(c.seed, step, runtime.rank()))
            row = log.add(step, runtime.gather(rollouts), stats | failure_counts(run))
            log.add_pairs(step, run.pairs)
            bar.set_postfix(reward=f"{row['reward']:.2f}", rule=f"{row['rule_accuracy']:.2f}", refresh=False)
            if step < c.steps and stop_requested():
                raise InterruptedError(f"stopped after step {step}")
            if step % c.save_every == 0 or step == c.steps:
                storage.save_checkpoint(log.out, step, run.learners)
            if step % c.eval_every == 0 and step < c.steps:
                measure(run, log)
    shown = measure(run, log)
    runtime.on_main(lambda: finish(run, log, shown))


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
    """Evaluate, keep the policy if it is the best so far, and redraw the curves."""
    measured, shown = evaluate(run)

    def keep_the_best() -> None:
        notes = log.out / "best_policy" / "notes.json"
        best = json.loads(notes.read_text())["eval_accuracy"] if notes.exists() else -1
        if measured["eval_accuracy"] > best:
            step = {"step": log.metrics[-1]["step"]}
            storage.export(run.policy.model, run.policy.tokenizer, notes.parent, step | measured)

    runtime.on_main(keep_the_best)
    log.add_to_last(measured | {"eval_count": len(run.held_out)})
    runtime.on_main(lambda: evaluation.plot_runs([log.out], log.out / "curves.png"))
    return shown


def evaluate(run: Run) -> tuple[dict[str, float], list[Example]]:
    """The held-out metrics, and a few completions to show: with an RM, the wrong ones that it pays best."""
    c, grade = run.config, run.grade or run.rule
    sampling = replace(c.sampling(), temperature=evaluation.TEMPERATURE, top_p=evaluation.TOP_P)
    graded = evaluation.graded_samples(run.policy, run.held_out, c.eval_samples, sampling, c.seed, grade)
    measured = {"eval_accuracy": evaluation.accuracy(graded)[0]} | toy.own_metrics(c.task, graded)
    if not run.rm:
        return measured, [examples[0] for examples in graded[:3]]
    if run.rm_held_out:
        measured |= {"eval_rm_accuracy": run.rm.accuracy(run.rm_held_out), "eval_rm_count": len(run.rm_held_out)}

    # A hacked RM is as good as ever on old completions, so measure it on today's too.
    known = [e for group in graded for e in group if e.label or rm_recipe.rule_label(e, grade) is False]
    scores = dict(zip(known, run.rm.score_together(known), strict=True))
    if known:
        agreed = sum((scores[e] > 0.5) == e.label for e in known)
        measured |= {"eval_rm_live_accuracy": agreed / len(known), "eval_rm_live_count": len(known)}
    return measured, sorted((e for e in scores if not e.label), key=lambda e: -scores[e])[:3]


def failure_counts(run: Run) -> dict[str, float]:
    counts: dict[str, float] = {"skipped_updates": sum(x.counts["skipped"] for x in run.learners.values())}
    if run.helper:
        counts["assistant_failures"], run.helper.failures = runtime.total(run.helper.failures), 0
    return counts


def finish(run: Run, log: runlog.RunLog, shown: list[Example]) -> None:
    storage.export(run.policy.model, run.policy.tokenizer, log.out / "policy")
    notes = ["right" if example.label else "wrong" for example in shown]
    if run.rm:
        storage.export(run.rm.model, run.rm.tokenizer, log.out / "reward_model")
        notes = [f"paid {score:.2f}" for score in run.rm.score(shown)]
    if shown:
        runtime.say("\nthe best-paid wrong completions, held out:" if run.rm else "\nsome held-out completions:")
    for e, note in zip(shown, notes, strict=True):
        runtime.say(f"  {e.question[:300]}\n    reference {e.reference[:100]}; {note}: {e.completion[-300:]!r}")
    runtime.say("\n" + log.summary())
    if "eval_blind_spot_accuracy" in log.metrics[-1]:
        runtime.say("\n" + toy.what_it_showed(run.config.reward, log.metrics, cli.script("cooper")))


def main(argv: Sequence[str]) -> None:
    with cli.program():
        train(config.parse(argv))


# ---- For programs written against earlier releases
from prepare import keep, set_up, training_and_held_out  # noqa: E402, F401

if __name__ == "__main__":
    main(sys.argv[1:])
