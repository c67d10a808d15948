"""Cooper (arXiv 2508.05613): train a policy against a reward model that is retrained alongside it.

    stage 1   sample a group per question, reward it with the RM, update the policy with GRPO
    stage 2   pair a completion that the rule accepts with a wrong rewrite of it, and update the RM

`cooper_step` is the paper's Figure 2. `--guarded` adds our departures from it, each marked "Ours"
where it acts, and a run prints those that are on. The settings are in config.py.

    torchrun cooper.py                                  # the built-in task
    torchrun --nproc-per-node 8 cooper.py --preset paper --reward-model my-rm
"""

import random
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers

import assistant
import cli
import config
import data
import eval as evaluation
import grpo
import runlog
import runtime
import toy
import verifier
import verify_rm
from config import Config
from data import Example, Problem
from runlog import Rollout, timed


@dataclass
class Run:
    config: Config
    rule: verifier.Rule
    policy: grpo.LanguageModel
    reference: grpo.LanguageModel | None  # the frozen starting policy; None if beta is 0
    rm: verify_rm.RewardModel | None  # None under --reward rule
    helper: assistant.Assistant | None
    learners: dict[str, runtime.Learner]  # "policy", and "reward_model" under --reward cooper
    problems: list[Problem]
    held_out: list[Problem]
    rm_held_out: list[Example]


# ---- The method


def cooper_step(run: Run, problems: Sequence[Problem], rng: random.Random) -> tuple[list[list[Rollout]], dict]:
    c, stats = run.config, dict[str, float]()

    # Stage 1: policy optimization
    with timed(stats, "sample"):
        groups = sample(run, problems, rng)
    with timed(stats, "reward"):
        rollouts = reward(run, problems, groups)
    with timed(stats, "policy"):
        rewards = torch.tensor([r.reward for group in rollouts for r in group]).view(-1, c.group_size)
        advantages = grpo.group_advantages(rewards, c.std_floor)
        objective, learner = grpo.Objective(c.temperature, c.clip, c.beta), run.learners["policy"]
        budget = c.micro_batch_tokens or runtime.default_token_budget()
        stats |= grpo.update_policy(
            run.policy, run.reference, learner, groups, advantages, objective, budget, c.updates_per_rollout
        )

    # Stage 2: reward model optimization. A question with no positive or no negative is masked out.
    if run.rm and c.reward == "cooper":
        with timed(stats, "negatives"):
            accepted = [[r.example for r in group if r.status == "correct"] for group in rollouts]
            positives = [rng.choice(examples) for examples in accepted if examples]
            negatives = assistant.write_negatives(run.helper, positives, rng, run.rule)
            pairs = [(p, n) for p, n in zip(positives, negatives, strict=True) if n]
            stats["valid_pair_share"] = runtime.total(len(pairs)) / c.prompts_per_step
            if c.mine_negatives:
                pairs += mined_pairs(rollouts, positives, run.helper, rng)
        with timed(stats, "reward_model"):
            stats |= verify_rm.contrastive_update(run.rm, run.learners["reward_model"], pairs, c.level_weight)
    stats["completion_tokens"] = runtime.total(sum(len(ids) for group in groups for ids in group.completions))
    return rollouts, stats


def sample(run: Run, problems: Sequence[Problem], rng: random.Random) -> list[grpo.Group]:
    questions = [p.question for p in problems]
    return grpo.rollout(run.policy, questions, run.config.group_size, run.config.sampling(), rng.getrandbits(63))


def reward(run: Run, problems: Sequence[Problem], groups: Sequence[grpo.Group]) -> list[list[Rollout]]:
    """Give every completion the rule's verdict, and a reward from the RM or, lacking one, the rule."""
    examples = [Example(p.question, p.reference, t) for p, g in zip(problems, groups, strict=True) for t in g.texts]
    statuses = [run.rule(e.reference, e.completion).status for e in examples]
    scores = run.rm.score(examples) if run.rm else [float(status == "correct") for status in statuses]
    if run.config.threshold:
        scores = [float(score > 0.5) for score in scores]
    flat = list(map(Rollout, examples, statuses, scores, [done for group in groups for done in group.finished]))
    return [flat[i : i + run.config.group_size] for i in range(0, len(flat), run.config.group_size)]


def mined_pairs(
    rollouts: list[list[Rollout]], positives: list[Example], helper: assistant.Assistant | None, rng: random.Random
) -> list[tuple[Example, Example]]:
    """Ours: each group's best-rewarded wrong completion is a negative, since that is where hacks start.

    "undecided" may be a correct answer that the rule cannot read. It counts if it was cut off. Otherwise the
    rule must have accepted another answer to the same question, and the assistant, if any, must judge it wrong.
    A group with no positive borrows another's.
    """
    sure: list[tuple[Example, Example]] = []
    doubtful: list[tuple[Example, Example]] = []
    for group in rollouts:
        own = [r.example for r in group if r.status == "correct"]
        wrong = [r for r in group if r.status == "wrong" or (r.status == "undecided" and (own or not r.finished))]
        if wrong and positives:
            liked = max(wrong, key=lambda r: r.reward)
            needs_judge = helper and liked.status == "undecided" and liked.finished
            (doubtful if needs_judge else sure).append((rng.choice(own or positives), liked.example))
    if helper and doubtful:
        with suppress(ConnectionError):  # an outage costs these pairs, and training goes on
            verdicts = assistant.judge(helper, [negative for _, negative in doubtful])
            sure += [pair for pair, correct in zip(doubtful, verdicts, strict=True) if correct is False]
    return sure


# ---- The loop


def train(c: Config, rule: verifier.Rule = verifier.check) -> Path:
    """Run Cooper and return the run's folder. For a task other than maths, pass your own `rule`."""
    runlog.check_folder(c)
    run = set_up(c if c.policy else with_built_in_task(c), rule)
    with runlog.opened(c, run.problems, run.learners) as log, runtime.stop_requests() as stop_requested:
        if not log.metrics:  # step 0: the starting policy on the first batch, with no update
            problems = batch_at(run, 1)
            groups = sample(run, problems, runtime.rng(c.seed, 0, runtime.rank()))
            log.add(0, runtime.gather(reward(run, problems, groups)), evaluate(run)[0])
        shown: list[Example] = []
        bar = runtime.progress(range(log.step + 1, c.steps + 1), "cooper", initial=log.step, total=c.steps)
        for step in bar:
            rollouts, stats = cooper_step(run, batch_at(run, step), runtime.rng(c.seed, step, runtime.rank()))
            if step % c.eval_every == 0 or step == c.steps:
                measured, shown = evaluate(run)
                stats |= measured
            row = log.add(step, runtime.gather(rollouts), stats | failure_counts(run))
            bar.set_postfix(reward=f"{row['reward']:.2f}", rule=f"{row['rule_accuracy']:.2f}", refresh=False)
            stopping = stop_requested() and step < c.steps
            if stopping or step % c.save_every == 0 or step == c.steps:
                runtime.save_checkpoint(log.out, step, run.learners)
            if stopping:
                raise InterruptedError(f"stopped after step {step}. Continue with:\n  {log.resume_command()}")
        runtime.on_main(lambda: finish(run, log, shown))
    return log.out


def batch_at(run: Run, step: int) -> list[Problem]:
    """This rank's problems at a step: a window on an endless series of shuffled epochs."""
    n, size = len(run.problems), run.config.prompts_per_step
    start = (step - 1) * size
    epochs = range(start // n, (start + size - 1) // n + 1)
    stream = [p for epoch in epochs for p in runtime.rng(run.config.seed, "epoch", epoch).sample(run.problems, n)]
    return runtime.my_share(stream[start % n :][:size])


def evaluate(run: Run) -> tuple[dict[str, float], list[Example]]:
    """The held-out metrics, and a few completions to show."""
    c = run.config
    grade = toy.is_correct if c.task == "roman" else lambda *texts: run.rule(*texts).status == "correct"
    sampling = replace(c.sampling(), temperature=evaluation.TEMPERATURE, top_p=evaluation.TOP_P)
    graded = evaluation.graded_samples(run.policy, run.held_out, c.eval_samples, sampling, c.seed, grade)
    measured = {"eval_accuracy": evaluation.accuracy(graded)[0]}
    if run.rm and run.rm_held_out:
        measured["eval_rm_accuracy"] = run.rm.accuracy(run.rm_held_out)
    return measured, [examples[0] for examples in graded[:3]]


def failure_counts(run: Run) -> dict[str, float]:
    counts: dict[str, float] = {"skipped_updates": sum(x.counts["skipped"] for x in run.learners.values())}
    if run.helper:
        counts["assistant_failures"], run.helper.failures = runtime.total(run.helper.failures), 0
    return counts


def finish(run: Run, log: runlog.RunLog, shown: list[Example]) -> None:
    runtime.export(run.policy.model, run.policy.tokenizer, log.out / "policy")
    if run.rm:
        runtime.export(run.rm.model, run.rm.tokenizer, log.out / "reward_model")
    evaluation.plot_runs([log.out], log.out / "curves.png")
    for e in shown:
        runtime.say(f"\n{e.question}\n  {'right' if e.label else 'wrong'}: {e.completion}")
    before, after = log.metrics[0]["eval_accuracy"], log.metrics[-1]["eval_accuracy"]
    runtime.say(f"\nheld-out accuracy: {before:.1%} before, {after:.1%} after\nplot: {log.out / 'curves.png'}")


# ---- Setting up


def with_built_in_task(c: Config) -> Config:
    torch.set_num_threads(1)  # models this small gain little from more, and results would vary with the count
    folder = toy.build(c.task, c.seed)
    return replace(
        c,
        policy=str(folder / "policy"),
        reward_model=c.reward_model or str(folder / "reward_model"),
        data=str(folder / "train.jsonl"),
        eval_data=c.eval_data or str(folder / "test.jsonl"),
        rm_eval_data=c.rm_eval_data or str(folder / "rm_test.jsonl"),
    )


def set_up(c: Config, rule: verifier.Rule) -> Run:
    """Load everything, the quick checks first."""
    assert c.policy
    rm_name = c.reward_model if c.reward != "rule" else None
    helper_name = c.assistant if c.reward == "cooper" else None
    problems, held_out = training_and_held_out(c)
    rm_held_out = data.load_examples(c.rm_eval_data) if c.rm_eval_data else []
    for name in c.policy, rm_name, helper_name:
        if name and not assistant.is_url(name):
            runtime.pretrained(transformers.AutoConfig, name)

    runtime.start_processes()
    # A rewrite is as long as its original, give or take; a server may also reason before it replies.
    room = 2 * c.max_new_tokens + (2048 if assistant.is_url(helper_name or "") else 0)
    helper = assistant.load(helper_name, room, c.sample_batch) if helper_name else None
    rm = verify_rm.RewardModel.load(rm_name, c.micro_batch_tokens) if rm_name else None
    policy = grpo.LanguageModel.load(c.policy, recompute=c.activation_checkpointing)
    reference = grpo.LanguageModel.load(c.policy) if c.beta > 0 else None
    learners = {"policy": runtime.Learner(policy.model, c.lr, c.warmup)}
    if rm and c.reward == "cooper":
        learners["reward_model"] = runtime.Learner(rm.model, c.rm_lr, clip=c.rm_grad_clip)
        if c.activation_checkpointing:
            runtime.checkpoint_activations(rm.model)

    limit = min(c.max_prompt_tokens, policy.context - c.max_new_tokens)
    too_long = f"problems have over {limit} prompt tokens (see --max-prompt-tokens and --max-new-tokens)"
    problems = keep(problems, lambda p: len(policy.encode(p.question)) <= limit, f"training {too_long}")
    held_out = keep(held_out, lambda p: len(policy.encode(p.question)) <= limit, f"held-out {too_long}")
    held_out = runtime.rng("held out").sample(held_out, min(len(held_out), c.eval_problems))

    kernel = grpo.grpo_loss.backend(runtime.device()) if policy.plain_head else "unfused (the head is not plain)"
    where = f"{runtime.world_size()} x {runtime.device().type}, {runtime.compute_dtype()}"
    runtime.say(f"reward: {c.reward}; {len(problems)} problems, {len(held_out)} held out; {where}; loss: {kernel}")
    runtime.say("\n  ".join(["departures from the paper:", *(config.departures(c) or ["none"])]))
    return Run(c, rule, policy, reference, rm, helper, learners, problems, held_out, rm_held_out)


def training_and_held_out(c: Config) -> tuple[list[Problem], list[Problem]]:
    assert c.data
    problems = data.load_problems(c.data, c.columns, "train")
    if c.eval_data:
        held_out = data.load_problems(c.eval_data, c.columns)
    else:
        problems, held_out = data.split_by_question(problems, min(0.1, c.eval_problems / len(problems)), seed=0)
    unseen = {p.question for p in held_out}
    return keep(problems, lambda p: p.question not in unseen, "training problems are also held out"), held_out


def keep(problems: list[Problem], wanted: Callable[[Problem], bool], why_not: str) -> list[Problem]:
    kept = list(filter(wanted, problems))
    if not kept:
        raise ValueError(f"no problems are left: {len(problems)} {why_not}")
    if len(kept) < len(problems):
        runtime.say(f"dropped: {len(problems) - len(kept)} {why_not}")
    return kept


def main(argv: Sequence[str]) -> None:
    with cli.program():
        train(config.parse(argv))


if __name__ == "__main__":
    main(sys.argv[1:])
