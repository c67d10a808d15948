"""Cooper (arXiv 2508.05613): train a policy against a reward model that is retrained alongside it.

    stage 1   sample a group per question, reward it with the RM, update the policy with GRPO
    stage 2   pair a completion that the rule accepts with a wrong rewrite of it, and update the RM

`cooper_step` is the paper's Figure 2. Skip what is marked "ours": it is off unless asked for, as by --guarded.

    torchrun cooper.py                        # a built-in task with tiny models, on a CPU
    torchrun cooper.py --preset one-gpu       # Qwen2.5-0.5B-Instruct on GSM8K
"""

import functools
import random
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import grpo
import verifier
import verify_rm
from cooper_rl import cli, config, rules, runtime
from cooper_rl import extensions as guards
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.data.problems import Problem
from cooper_rl.report.metrics import Refusal, Step, Stopwatch
from cooper_rl.rules import Rollout
from cooper_rl.run import prepare
from cooper_rl.run import validation as measure
from cooper_rl.run.prepare import Run
from verify_rm import Example, Pair

TRIES = 3  # for each negative

# ---- The method


def cooper_step(run: Run, problems: Sequence[Problem], rng: random.Random) -> Step:
    """Figure 2, on this process's share of the problems."""
    c, clock = run.config, Stopwatch()
    questions, systems = [p.question for p in problems], [p.system for p in problems]

    # Collect. A rule or a server may fail here, so neither model changes until all is in hand.
    with runtime.failing_together():
        groups = grpo.rollout(run.policy, questions, c.group_size, c.sampling(), rng.getrandbits(63), systems)
        clock.lap("sample")
        rollouts = reward(run, problems, groups)
        clock.lap("reward")
        positives = pick_positives(rollouts, rng) if c.reward == "cooper" else []
        pairs, refused = write_negatives(run.helper, positives, rng, run.rule, c.rewrite_prompt, run.judge)
        mined = guards.mined_pairs(rollouts, positives, run.judge, rng) if c.mine_negatives else []  # ours
        clock.lap("negatives")

    # Stage 1: update the policy
    rewards = torch.tensor([r.reward for group in rollouts for r in group]).view(-1, c.group_size)
    advantages = grpo.group_advantages(rewards, c.std_floor)
    counts = runtime.total(grpo.count_tokens(groups, advantages, c.objective()))  # over all processes
    update = grpo.plain_update if c.plain_update else functools.partial(grpo.update_policy, budget=run.budget)
    models = run.policy, run.reference, run.learners["policy"]
    stats = update(*models, groups, advantages, c.objective(), updates=c.updates_per_rollout, counts=counts)
    stats["completion_tokens"] = sum(len(ids) for group in groups for ids in group.completions)
    clock.lap("policy")

    # Stage 2: update the reward model
    if run.rm and c.reward == "cooper":
        replay = guards.replayed(run.labelled, c.replay, rng)  # ours
        counts = runtime.total([len(pairs + mined), len(replay)])
        optimizer = run.learners["reward_model"]
        stats |= verify_rm.contrastive_update(run.rm, optimizer, pairs + mined, c.level_weight, replay, counts)
        clock.lap("reward_model")

    return Step(rollouts, pairs, mined, refused, runtime.totals(stats) | run.health() | clock.laps)


def reward(run: Run, problems: Sequence[Problem], groups: Sequence[grpo.Group]) -> list[list[Rollout]]:
    """Give every completion the rule's verdict, and a reward: the RM's score or, with no RM, that verdict."""
    examples = [
        Example(problem.question, problem.reference, text, finished=finished)
        for problem, group in zip(problems, groups, strict=True)
        for text, finished in zip(group.texts, group.finished, strict=True)
    ]
    statuses = [rules.verdict(run.rule, example).status for example in examples]
    scores = run.rm.score(examples) if run.rm else [float(status == "correct") for status in statuses]
    if run.config.threshold:  # the paper's binary reward
        scores = [float(score > 0.5) for score in scores]
    flat = [Rollout(*row, maths=run.rule is verifier.check) for row in zip(examples, statuses, scores, strict=True)]
    size = run.config.group_size
    return [flat[i : i + size] for i in range(0, len(flat), size)]


def pick_positives(rollouts: Sequence[Sequence[Rollout]], rng: random.Random) -> list[Example]:
    """For each question, a finished completion that the rule accepts. A question with none is masked out."""
    accepted = [[r.example for r in group if r.positive] for group in rollouts]
    return [rng.choice(examples) for examples in accepted if examples]


def write_negatives(
    helper: assistant.Assistant | None,
    positives: Sequence[Example],
    rng: random.Random,
    rule: verifier.Rule = verifier.check,
    prompt: str = assistant.REWRITE,
    judge: assistant.Assistant | None = None,
) -> tuple[list[Pair], list[Refusal]]:
    """Pair each positive with a wrong rewrite, or after TRIES mask it out. Also returns the refused rewrites."""
    negatives: dict[int, Example] = {}
    refused = []
    for _ in range(TRIES):
        pending = [i for i in range(len(positives)) if i not in negatives]
        written = assistant.rewrite(helper, [positives[i] for i in pending], rng, prompt)
        rewrites = dict(zip(pending, written, strict=True))
        verdicts = {i: check_negative(rewrites[i], positives[i], rule) for i in pending}

        undecided = {i: rewrites[i] for i in pending if verdicts[i] == "undecided"}
        verdicts |= dict.fromkeys(assistant.judged_wrong(judge, undecided), "wrong")  # ours

        for i, verdict in verdicts.items():
            if verdict != "wrong":
                refused.append(Refusal(positives[i], rewrites[i], verdict))
            elif helper:
                negatives[i] = rewrites[i]
            else:  # ours: the stand-in for an assistant changes only numbers, so vary its words too
                garbled = assistant.garble(rewrites[i], rng)
                negatives[i] = garbled if check_negative(garbled, rewrites[i], rule) == "wrong" else rewrites[i]
    return [(positives[i], negatives[i]) for i in sorted(negatives)], refused


def check_negative(rewrite: Example, positive: Example, rule: verifier.Rule) -> str:
    """A negative must be "wrong" by the rule, since "undecided" may be right. Any other result says why it is none."""
    if not (rewrite.completion and rewrite.finished):
        return "missing"
    shorter, longer = sorted(len(verify_rm.without_reasoning(e.completion)) for e in (rewrite, positive))
    if longer > 2 * shorter + 20:
        return "length"  # the RM would learn that, and not the answer
    return rules.verdict(rule, rewrite).status


# ---- The loop


def train(c: config.Config, rule: rules.Function = verifier.check) -> Path:
    """Run Cooper and return the run's folder. For a task other than maths, pass your own `rule`."""
    with prepare.opened(c, rule) as (run, log):
        if not log.metrics:
            log.add(0, first_look(run))
        if log.step % c.eval_every == 0 and "eval_accuracy" not in log.metrics[-1]:
            measure.evaluate(run, log)
        for step in log.steps():  # from where a resumed run stopped
            rng = runtime.rng(c.seed, step, runtime.rank())
            log.add(step, cooper_step(run, batch_at(run, step), rng))
            if step % c.save_every == 0 or step == c.steps:
                log.save_checkpoint()
            if step % c.eval_every == 0 and step < c.steps:
                measure.evaluate(run, log)
        measure.finish(run, log)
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


def first_look(run: Run) -> Step:
    """Step 0 of the log: the starting policy on the first batch, with no update."""
    c, problems = run.config, batch_at(run, 1)
    questions, systems = [p.question for p in problems], [p.system for p in problems]
    seed = runtime.rng(c.seed, 0, runtime.rank()).getrandbits(63)
    with runtime.failing_together():
        groups = grpo.rollout(run.policy, questions, c.group_size, c.sampling(), seed, systems)
        return Step(reward(run, problems, groups))


def main(argv: Sequence[str] | None = None) -> None:
    with cli.program():
        c = config.parse(sys.argv[1:] if argv is None else argv)
        train(c)
        measure.suggest_the_other_arm(c)


if __name__ == "__main__":
    main()
