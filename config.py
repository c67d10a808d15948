"""Every setting of cooper.py, with its flag. The defaults are the paper's; presets change them."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cli
import grpo
import toy
from cli import option


@dataclass
class Config:
    """Train a policy with Cooper. With no --policy, on the built-in task, which has its own defaults."""

    # What to train
    policy: str | None = option(None, "hub name or folder of a causal LM")
    reward: str = option("cooper", "co-trained RM, frozen RM, or the rule", choices=("cooper", "static", "rule"))
    reward_model: str | None = option(None, "hub name or folder of a VerifyRM")
    assistant: str | None = option(None, "writes negatives: a model, or an OpenAI-compatible URL[#model]")
    data: str | None = option(None, "training problems: a benchmark's name, a hub data set or a file")
    columns: str = option("", cli.COLUMNS_HELP)
    task: str = option("sums", "variant of the built-in task", choices=toy.TASKS)
    preset: str | None = option(None, "the paper's models and data", choices=("paper",))
    seed: int = option(0, "random seed; also picks the built-in task's models", low=0)

    # Stage 1: policy optimization
    steps: int = option(180, "rollouts to train on", low=1)
    prompts_per_step: int = option(64, "questions per rollout, over all processes", low=1)
    group_size: int = option(16, "completions per question", low=2)
    temperature: float = option(1.0, "sampling temperature", low=0.01)
    top_p: float = option(1.0, "nucleus size", low=0.001)
    max_prompt_tokens: int = option(512, "longer prompts are dropped and counted", low=1)
    max_new_tokens: int = option(512, "longest completion", low=1)
    lr: float = option(1e-6, "the policy's learning rate", low=0)
    warmup: int = option(20, "updates of linear warm-up", low=0)
    clip: float = option(0.2, "the ratio is clipped to 1 ± this", low=0)
    beta: float = option(0.001, "weight of the KL term", low=0)
    updates_per_rollout: int = option(1, "optimizer steps on each rollout", low=1)
    threshold: bool = option(False, "round the RM's score to 0 or 1")

    # Stage 2: reward model optimization
    rm_lr: float = option(1e-5, "the RM's learning rate", low=0)
    rm_grad_clip: float = option(1.0, "largest norm of the RM's gradient", low=0.001)

    # Our additions to the paper
    guarded: bool = option(False, "switch on the options below, unless they are given")
    std_floor: float = option(0.0, "least deviation to divide advantages by", low=0)
    mine_negatives: bool = option(False, "also train the RM against the wrong rollouts that it likes best")
    level_weight: float = option(0.0, "weight of a cross-entropy term beside the pairwise loss", low=0)

    # Measuring
    eval_data: str | None = option(None, "held-out problems (default: a tenth of --data)")
    eval_problems: int = option(256, "most held-out problems to use", low=1)
    eval_samples: int = option(8, "completions per held-out problem", low=1)
    eval_every: int = option(20, "steps between evaluations", low=1)
    rm_eval_data: str | None = option(None, "labelled completions to measure the RM on")

    # Running
    out: str | None = option(None, "the run's folder (default: a new one under runs/)")
    save_every: int = option(20, "steps between checkpoints", low=1)
    resume: bool = option(False, "continue the run in --out, or start it if there is none")
    tensorboard: bool = option(False, "also log to OUT/tensorboard")
    micro_batch_tokens: int | None = option(None, "tokens per training pass (default: by device)", low=1)
    sample_batch: int = option(grpo.Sampling.batch, "completions in flight per process", low=1)
    sampler: str = option("loop", "see docs/benchmarks.md", choices=grpo.ENGINES)
    activation_checkpointing: bool = option(False, "recompute layers in backward to save memory")

    def sampling(self) -> grpo.Sampling:
        return grpo.Sampling(self.max_new_tokens, self.temperature, self.top_p, self.sample_batch, self.sampler)


GUARDS: dict[str, Any] = {"std_floor": 0.25, "mine_negatives": True, "level_weight": 1.0}
PAPER = {
    "policy": "Qwen/Qwen2.5-1.5B-Instruct",
    "assistant": "Qwen/Qwen2.5-1.5B-Instruct",
    "data": "zwhe99/DeepMath-103K",
    "eval_data": "math500",
}
TOY = {
    "steps": 300,
    "prompts_per_step": 16,
    "group_size": 8,
    "temperature": 1.5,  # a model this small says little that is new at 1.0
    "max_new_tokens": toy.MAX_NEW_TOKENS,
    "lr": 1e-3,
    "warmup": 60,  # gives the RM time to meet the text that this temperature brings out
    "rm_lr": 5e-4,  # at 1.5e-4 the RM can lose the race against an exploit
    "rm_grad_clip": 100.0,  # norms are near 5, so clipping at 1 makes an easy batch count as much as a hard one
    "guarded": True,
    "eval_samples": 4,
    "eval_every": 25,
    "save_every": 75,
    "micro_batch_tokens": 4096,
    "sample_batch": 1024,
}
# What --resume lets change: these leave the objective and the data as they were.
MAY_CHANGE = {"steps", "out", "save_every", "resume", "tensorboard", "eval_every", "preset"}
MAY_CHANGE |= {"micro_batch_tokens", "sample_batch", "sampler", "activation_checkpointing"}


def parse(argv: Sequence[str]) -> Config:
    """Flags win over --guarded, which wins over the preset or the built-in task's defaults."""
    given = cli.parse_flags(Config, argv)
    preset: dict[str, Any] = PAPER if given.get("preset") else {} if given.get("policy") else TOY
    guards = GUARDS if (preset | given).get("guarded") else {}
    c = Config(**(preset | guards | given))
    if c.policy and not c.data:
        raise ValueError("--policy needs problems to train on: add --data, such as --data gsm8k")
    if c.data and not c.policy:
        raise ValueError("the built-in models know only the built-in task: add --policy to train on --data")
    if c.policy and "task" in given:
        raise ValueError("--task picks a built-in task: leave it out, or leave out --policy")
    if c.policy and c.reward != "rule" and not c.reward_model:
        advice = "train one with `python verify_rm.py train` and pass --reward-model, or use --reward rule"
        raise ValueError(f"--reward {c.reward} needs a reward model: {advice}")
    if c.resume and not c.out:
        raise ValueError("--resume needs --out, the folder of the run")
    if c.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise ValueError("--tensorboard needs its package: pip install tensorboard")
    return c


def departures(c: Config) -> list[str]:
    """Where this run differs from the paper's algorithm and published settings."""
    names = ["group_size", "temperature", "top_p", "max_prompt_tokens", "max_new_tokens", "lr", "warmup"]
    names += ["clip", "beta", "updates_per_rollout", "threshold", "std_floor"]
    names += ["rm_lr", "rm_grad_clip", "mine_negatives", "level_weight"] if c.reward == "cooper" else []
    changed = [name for name in names if getattr(c, name) != getattr(Config, name)]
    found = [f"{cli.flag(name)} {getattr(c, name)} (paper: {getattr(Config, name)})" for name in changed]
    if c.reward == "cooper" and not c.assistant:
        found.append("no --assistant: negatives come from assistant.corrupt, which changes numbers and garbles words")
    return found
