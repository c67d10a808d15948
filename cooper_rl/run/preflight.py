"""Ours: checks before the long work. Can the machine hold the run, can stage 2 get pairs, and does the RM work?"""

import collections
import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

import grpo
from cooper_rl import cli, cooper, models, runtime, storage
from cooper_rl.config import Config, Values
from cooper_rl.report import metrics
from cooper_rl.reward_model import check
from cooper_rl.run.state import Run

SAMPLE_PROBLEMS, SAMPLE_SIZE = 64, 2  # the checks share one sample of the starting policy: 2 completions of 64 problems
TRIED = 16  # positives on which the source of negatives must give one pair
MOST_LABELLED = 200  # right completions from the RM's own data that its check uses, and wrong ones

# ---- The machine


def check_device(c: Config, saved: Values) -> None:
    if c.preset in ("paper", "one-gpu") and not torch.cuda.is_available() and saved.get("device") != "cpu":
        build = f"was built for CUDA {torch.version.cuda}" if torch.version.cuda else "was built without CUDA"
        raise ValueError(
            f"--preset {c.preset} needs a GPU, and torch finds none. This torch ({torch.__version__}) {build}, and "
            f"`nvidia-smi` shows the newest CUDA that your driver supports. {runtime.OTHER_BUILD}\n"
            "With no GPU, use --preset cpu"
        )


def check_capacity(c: Config, assistant_name: str | None) -> None:
    """Compare lower bounds on memory and on disk space with what there is. Only the models' configs are read."""
    policy = models.parameter_count(str(c.policy))
    rm = models.parameter_count(str(c.reward_model or c.rm_base or c.policy)) if c.reward != "rule" else 0
    is_loaded = assistant_name and not (
        cli.is_url(assistant_name) or (assistant_name == c.policy and (c.beta or c.lora))
    )
    assistant = models.parameter_count(str(assistant_name)) if is_loaded else 0
    trained = 0 if c.lora else policy + (rm if c.reward == "cooper" else 0)  # adapters are too small to count

    # In bytes: 4 for an fp32 weight, 4 for its gradient, and 8 for AdamW's state, which the ranks share.
    frozen_size = runtime.compute_dtype(c.precision).itemsize
    weights = frozen_size * (policy + rm) if c.lora else 4 * (policy + rm + (policy if c.beta else 0))
    memory = weights + frozen_size * assistant + trained * (4 + 8 / runtime.world_size())
    if memory > runtime.memory():
        raise ValueError(
            f"the weights and optimizer states alone need {memory / 1e9:.1f} GB, and the {runtime.device().type} has "
            f"{runtime.memory() / 1e9:.1f} GB: add --lora 16, or use smaller models or a served --assistant"
        )

    # A checkpoint is written before the oldest is removed. The exports are the policy, the best policy and the RM.
    # It takes 12 bytes for each trained parameter. A run that fits its own RM keeps that RM's start too.
    checkpoints = min(storage.KEPT_CHECKPOINTS + 1, math.ceil(c.steps / c.save_every))
    needed = checkpoints * 12 * trained + 4 * (2 * policy + rm + (rm if not c.reward_model else 0))
    out = Path(c.out or "runs/NEW").absolute()
    needed -= runtime.on_main(lambda: sum(file.stat().st_size for file in out.rglob("*") if file.is_file()))
    free = runtime.on_main(lambda: shutil.disk_usage(next(p for p in [out, *out.parents] if p.exists())).free)
    if needed > free:
        sizes = f"{needed / 1e9:.1f} GB, and the disk of {out.parent} has {free / 1e9:.1f} GB free"
        raise OSError(f"the checkpoints and the exported models need {sizes}: choose another --out, or add --lora 16")


def try_a_full_step(run: Run) -> None:
    """Run out of memory now, if a step would: train on completions of full length, beside all that a step holds."""
    c, policy, budget = run.config, run.policy, runtime.token_budget(run.config.micro_batch_tokens)
    rm = models.parameter_count(str(c.reward_model or c.rm_base or c.policy)) if c.reward != "rule" else 0
    trained = sum(p.numel() for p in policy.model.parameters() if p.requires_grad)
    trained += rm if c.reward == "cooper" and not c.lora else 0
    still_to_come = 8 * trained // runtime.world_size()  # bytes of AdamW's state, and then of an RM yet to be fitted
    still_to_come += 0 if run.rm else rm * (policy.dtype.itemsize if c.lora else 4)
    longest = max(run.problems, key=lambda problem: len(problem.question))
    sample = grpo.Sample(policy.encode(longest.question, longest.system), [1] * c.max_new_tokens, advantage=1.0)
    count = min(2 * math.ceil(budget / c.max_new_tokens), c.prompts_per_step * c.group_size)
    with runtime.failing_together():  # two micro-batches, since only the second has the gradients beside it
        _ballast = torch.empty(still_to_come, dtype=torch.uint8, device=runtime.device())
        for outputs, tokens in policy.micro_batches([sample] * count, budget):
            policy.loss(outputs, tokens, grpo.Objective(beta=0)).loss.backward()
    policy.model.zero_grad()


# ---- The models


class Preflight:
    """Checks on a small sample of the starting policy. Every rank must call each of them."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @cached_property
    def sample(self) -> list[cooper.Example]:
        """Completions of training problems, with the rule's labels. It draws no random number that training uses."""
        run, c = self.run, self.run.config
        order = runtime.rng("trial").sample(run.problems, min(len(run.problems), SAMPLE_PROBLEMS))
        problems = [order[i % len(order)] for i in range(SAMPLE_PROBLEMS)]
        seed = runtime.rng(c.seed, "trial", runtime.rank()).getrandbits(63)
        with runtime.failing_together():
            mine = models.sample_examples(run.policy, runtime.my_share(problems), SAMPLE_SIZE, c.sampling(), seed)
            mine = [replace(example, label=run.rule.label(example)) for example in mine]
        return runtime.gather(mine)

    def try_negatives(self, write_negatives: Callable[..., tuple]) -> None:
        """Stop if the source of negatives gives no pair, and show one of its rewrites."""
        run = self.run
        positives = list(dict.fromkeys(example for example in self.sample if example.label and example.finished))
        if not positives or run.config.source_of_negatives not in ("assistant", "editor"):
            return  # nothing can be tried yet. A step with no pairs gives its own warning
        source, rng = run.negative_source(rollouts=[]), runtime.rng("trial", runtime.rank())
        tried = runtime.my_share([positives[i % len(positives)] for i in range(TRIED)])
        with runtime.failing_together():
            mine = write_negatives(source, tried, rng, run.rule, run.judge)
        pairs, rejected = map(runtime.gather, mine)
        error = run.health().get("assistant_error")
        if pairs:
            positive, negative = (example.completion[-300:] for example in pairs[0])
            return runtime.say(f"stage 2 can get pairs, such as:\n  {positive!r}\n  {negative!r}")
        if error:
            raise ConnectionError(f"the assistant's server fails ({error})")
        cause = collections.Counter(each.cause for each in rejected).most_common(1)[0][0]
        shown = next(each for each in rejected if each.cause == cause)
        raise ValueError(
            f"stage 2 can get no pairs: all {len(rejected)} rewrites were rejected, since "
            f"{metrics.explain_rejections(cause, run.config.source_of_negatives)}. For example:\n"
            f"  the positive: {shown.positive.completion[-300:]!r}\n  its rewrite:  {shown.rewrite.completion[-300:]!r}"
        )

    def check_reward_model(self, out: Path) -> None:
        """Stop if the RM is useless on the policy's completions or, where those are too few, on its labelled ones."""
        run = self.run
        if not run.rm:
            return
        result = check.measure(run.rm, list(dict.fromkeys(self.sample)), run.rule)
        runtime.say(f"the reward model, on completions of the starting policy:\n{result.describe()}")
        if not (result.can_tell or result.is_useless):
            right, wrong = check.by_label(list(dict.fromkeys(run.rm_held_out + run.labelled)))
            result = check.measure(run.rm, right[:MOST_LABELLED] + wrong[:MOST_LABELLED], run.rule)
        if result.is_useless:
            raise ValueError(
                f"{result.cause()}. Train an RM with `verify_rm.py train`, or give a model as --rm-base to have the "
                "run fit it. If the run did fit this one, start another with more --rm-samples or --rm-fit-epochs, "
                "another --rm-fit-lr or --rm-base, or data on which the policy is right more often. What the run "
                f"made is kept in {out}"
            )
        if not result.can_tell:
            runtime.say("warning: could not check the reward model, as too few completions are right or wrong")
