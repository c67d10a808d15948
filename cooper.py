"""Cooper (arXiv 2508.05613): train a policy against a reward model (RM) that is retrained alongside it.

    stage 1   sample a group of completions for each question, reward each with the RM, update the policy with GRPO
    stage 2   pair a completion that the rule-based verifier accepts with a wrong rewrite of it, and update the RM

`cooper_step` is the paper's Figure 2, and docs/walkthrough.md follows it with real numbers. What is marked "ours" is
not in the paper. Each run begins by listing which of our extensions it uses.

    torchrun cooper.py                        # a built-in task with tiny models, on a CPU
    torchrun cooper.py --preset cpu ...       # pretrained models on your own short-answer file; see the README
    torchrun cooper.py --preset one-gpu       # Qwen2.5-0.5B-Instruct on GSM8K
"""

import random
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import grpo
import verifier
import verify_rm
from cooper_rl import cli, config, extensions, models, rules, runtime
from cooper_rl.assistant import Assistant, NegativeSource, Rewrite, judging
from cooper_rl.data import Problem
from cooper_rl.report import metrics, summary
from cooper_rl.report.metrics import Rejection, Step
from cooper_rl.rules import Rollout, Rule
from cooper_rl.run import prepare, validation
from cooper_rl.run.state import Run
from verify_rm import Example, Pair

TRIES = 3  # to get a valid negative for a positive

# ---- The method


def cooper_step(run: Run, problems: Sequence[Problem], rng: random.Random) -> Step:
    """One step of Figure 2, on this process's share of the problems. The code numbers these seven lines:

    1  groups     = grpo.rollout(policy, questions)
    2  rollouts   = reward(groups)                       # by the RM, before its update
    3  positives  = pick_positives(rollouts)             # by the rule
    4  pairs      = write_negatives(assistant, positives)
    5  advantages = grpo.group_advantages(rewards)
    6  grpo.update_policy(policy, groups, advantages)    # stage 1
    7  verify_rm.contrastive_update(rm, pairs)           # stage 2
    """
    c, clock = run.config, metrics.Stopwatch()

    # Gather the data for both stages first, so that a failure cannot leave only one model updated.
    with runtime.failing_together():
        groups = models.rollout(run.policy, problems, c.group_size, c.sampling(), rng.getrandbits(63))  # 1
        clock.lap("sample")
        rollouts = reward(run, problems, groups)  # 2
        clock.lap("reward")
        positives = pick_positives(rollouts, rng) if c.reward == "cooper" else []  # 3
        pairs, rejected = write_negatives(run.negative_source(rollouts), positives, rng, run.rule, run.judge)  # 4
        mined: list[Pair] = []
        if c.mine_negatives:  # ours
            mined = extensions.mined_pairs(rollouts, positives, run.rule, run.judge, rng)
        clock.lap("negatives")

    # Stage 1: update the policy. `counts` makes the loss a mean over the tokens of all processes.
    rewards = torch.tensor([r.reward for group in rollouts for r in group]).view(-1, c.group_size)  # [questions, group]
    advantages = grpo.group_advantages(rewards, c.std_floor)  # 5
    optimizer, objective, updates = run.optimizers["policy"], c.objective(), c.updates_per_rollout
    counts = runtime.total(grpo.count_tokens(groups, advantages, objective))
    stats = grpo.update_policy(  # 6
        run.policy, run.ref_policy, optimizer, groups, advantages, objective, run.budget, updates, counts
    )
    clock.lap("policy")

    # Stage 2: update the reward model.
    scores = {}
    if run.rm and c.reward == "cooper":
        scores = metrics.scores_to_log(run.rm, pairs, mined)
        replay = extensions.replayed(run.labelled, c.replay, rng)  # ours
        optimizer, counts = run.optimizers["reward_model"], runtime.total([len(pairs + mined), len(replay)])
        stats |= verify_rm.contrastive_update(run.rm, optimizer, pairs + mined, c.level_weight, replay, counts)  # 7
        clock.lap("reward_model")

    stats["completion_tokens"] = sum(len(ids) for group in groups for ids in group.completions)
    return Step(rollouts, pairs, mined, rejected, runtime.totals(stats) | run.health() | clock.laps, scores)


def reward(run: Run, problems: Sequence[Problem], groups: Sequence[grpo.Group]) -> list[list[Rollout]]:
    """Give every completion the rule's verdict, and a reward: the RM's score or, with no RM, 1 for "correct"."""
    examples = models.as_examples(problems, groups)
    statuses = [run.rule.status(example) for example in examples]
    scores = run.rm.score(examples) if run.rm else [float(status == "correct") for status in statuses]
    if run.config.threshold:  # the paper's binary reward
        scores = [float(score > 0.5) for score in scores]
    rollouts = [Rollout(*parts, run.rule.is_maths) for parts in zip(examples, statuses, scores, strict=True)]
    size = run.config.group_size
    return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]


def pick_positives(rollouts: Sequence[Sequence[Rollout]], rng: random.Random) -> list[Example]:
    """For each question, a finished completion that the rule accepts. A question with none is masked out."""
    accepted = [[r.example for r in group if r.positive] for group in rollouts]
    return [rng.choice(examples) for examples in accepted if examples]


def write_negatives(
    source: NegativeSource | None,  # the assistant LLM; None is the number editor
    positives: Sequence[Example],
    rng: random.Random,
    rule: Rule = rules.MATHS,
    judge: Assistant | None = None,
) -> tuple[list[Pair], list[Rejection]]:
    """Pair each positive with a wrong rewrite. Also returns the rewrites that were rejected, for the log."""
    source = source or extensions.NumberEditor(rule)
    negatives: dict[int, Example] = {}  # by the index of their positive
    rejected = []
    for _ in range(TRIES):
        # 1. Ask for a wrong rewrite of each positive that has no negative yet.
        pending = [i for i in range(len(positives)) if i not in negatives]
        rewrites = source.rewrite([positives[i] for i in pending], rng)
        # 2. Keep the rewrites that the rule calls wrong.
        for i, rewrite, verdict in zip(pending, rewrites, check_negatives(rewrites, rule, judge), strict=True):
            if verdict == "wrong":
                negatives[i] = rewrite.example
            else:
                rejected.append(Rejection(positives[i], rewrite.example, verdict))
    # 3. Mask out the positives that still have no negative.
    return [(positives[i], negatives[i]) for i in sorted(negatives)], rejected


def check_negatives(rewrites: Sequence[Rewrite], rule: Rule, judge: Assistant | None) -> list[str]:
    """For each rewrite, "wrong" if it is a valid negative, and otherwise why it is rejected."""
    verdicts = [rewrite.flaw or rule.status(rewrite.example) for rewrite in rewrites]
    # An "undecided" rewrite may be right. Ours: a judge that has passed its check can confirm that it is wrong.
    undecided = [i for i, verdict in enumerate(verdicts) if verdict == "undecided"]
    confirmed = judging.confirmed_wrong(judge, [rewrites[i].example for i in undecided], rule)
    for i, is_wrong in zip(undecided, confirmed, strict=True):
        if is_wrong:
            verdicts[i] = "wrong"
    return verdicts


# ---- The loop


def train(c: config.Config, rule: rules.Function = verifier.check) -> Path:
    """Run Cooper and return the run's folder. For a task other than maths, pass your own `rule`."""
    with prepare.opened(c, rule, write_negatives) as (run, log):
        if not log.metrics:
            log.add(0, step_zero(run))
        if log.step % c.eval_every == 0 and "eval_accuracy" not in log.metrics[-1]:
            validation.evaluate(run, log)
        for step in log.steps():  # a resumed run goes on after its checkpoint
            rng = runtime.rng(c.seed, step, runtime.rank())
            log.add(step, cooper_step(run, batch_at(run, step), rng))
            if step % c.save_every == 0 or step == c.steps:
                log.save_checkpoint()
            if step % c.eval_every == 0 and step < c.steps:
                validation.evaluate(run, log)
        validation.finish(run, log)
    return log.out


def batch_at(run: Run, step: int) -> list[Problem]:
    """This process's problems at a step: a window on an endless series of shuffled epochs."""
    size = run.config.prompts_per_step
    epoch, start = divmod((step - 1) * size, len(run.problems))
    stream: list[Problem] = []
    while len(stream) < start + size:
        stream += runtime.rng(run.config.seed, "epoch", epoch).sample(run.problems, len(run.problems))
        epoch += 1
    return runtime.my_share(stream[start : start + size])


def step_zero(run: Run) -> Step:
    """The first row of the log: the starting policy on the first batch, with no update."""
    c, problems = run.config, batch_at(run, 1)
    seed = runtime.rng(c.seed, 0, runtime.rank()).getrandbits(63)
    with runtime.failing_together():
        groups = models.rollout(run.policy, problems, c.group_size, c.sampling(), seed)
        return Step(reward(run, problems, groups))


def main(argv: Sequence[str] | None = None) -> None:
    with cli.program():
        c = config.parse(sys.argv[1:] if argv is None else argv)
        train(c)
        if suggestion := summary.other_arm(c):
            runtime.say(suggestion)


if __name__ == "__main__":
    main()
