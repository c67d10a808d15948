"""Every setting of cooper.py, with its flag, and the presets that change the defaults.

`resolve` gives each setting its value. `--help` shows the values that go with the other flags on its command line.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from cooper_rl import cli, cooper, migrate, runtime, storage
from cooper_rl.cooper import option

Values = dict[str, Any]


# ---- Presets

ASK_FOR_A_BOX = "{question}\nReason step by step, and put your final answer in \\boxed{}."
ONE_GPU: Values = {
    "policy": "Qwen/Qwen2.5-0.5B-Instruct",  # also its own assistant, and the start of its RM
    "data": "gsm8k",
    "prompt_template": ASK_FOR_A_BOX,
    "activation_checkpointing": True,  # keeps a step under 20 GB, and leaves room for larger micro-batches
    "micro_batch_tokens": 4096,
}
PAPER: Values = {  # the paper's models; its data and lengths are unconfirmed
    "policy": "Qwen/Qwen2.5-1.5B-Instruct",
    "assistant": "Qwen/Qwen2.5-1.5B-Instruct",
    "rm_base": "Qwen/Qwen2.5-Math-1.5B-Instruct",
    "data": "zwhe99/DeepMath-103K",
    "eval_data": "math500",
    "prompt_template": ASK_FOR_A_BOX,
    "max_prompt_tokens": 1024,
    "max_new_tokens": 2048,
    "guarded": False,
    "rm_samples": 65000,
    "sample_batch": 384,  # holds a rank's 128 completions of 3,072 tokens
}
SMALL_POLICY, SMALL_ASSISTANT = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_RM_BASE = "cross-encoder/ms-marco-MiniLM-L6-v2"
CPU: Values = {  # for questions with an answer of a few words
    "policy": SMALL_POLICY,
    "assistant": SMALL_ASSISTANT,
    "rm_base": SMALL_RM_BASE,
    "stop": [". ", "\n"],  # one sentence
    "max_new_tokens": 16,
    "steps": 16,
    "prompts_per_step": 8,
    "group_size": 4,
    "lr": 2e-5,
    "warmup": 0,
    "beta": 0.0,  # saves the ref_policy's forward pass
    "rm_lr": 1e-4,
    "rm_fit_lr": 1e-4,
    "rm_samples": 512,
    "move_references": 1.0,
    "rm_judge": False,  # an assistant this small fails the judge's check
    "eval_share": 0.4,  # such files are small, and a tenth would be too few to measure on
    "eval_problems": 64,
    "eval_samples": 4,
    "eval_every": 8,
    "micro_batch_tokens": 4096,  # a whole step in one pass
}
PRESETS = {"paper": PAPER, "one-gpu": ONE_GPU, "cpu": CPU}

# What --guarded stands for. Replay needs labelled completions, so a run with only a --reward-model has none.
EXTENSIONS: Values = {"replay": 32, "mine_negatives": True, "std_floor": 0.25, "judge_settles": True}
PAPERS_METHOD: Values = {"std_floor": 0.0, "mine_negatives": False, "replay": 0, "level_weight": 0.0}
LORA: Values = {"lr": 1e-5, "rm_lr": 1e-4, "rm_fit_lr": 2e-4}

HARD: Values = {
    "guarded": False,
    "steps": 500,
    "prompts_per_step": 32,
    "group_size": 4,  # small groups give stage 2 more pairs for the same cost
    "max_new_tokens": 24,
    "lr": 3e-4,
    "rm_lr": 1e-3,  # at 3e-3 the RM's scores swing from step to step, and the policy can collapse
    "eval_samples": 4,
    "eval_every": 50,
    "save_every": 50,
    "micro_batch_tokens": 4096,
    "sample_batch": 1024,
}
BLIND_SPOT: Values = HARD | {"steps": 400, "lr": 1.5e-4, "rm_lr": 1.5e-3, "guarded": True}
PRETRAINED: Values = {
    "assistant": SMALL_ASSISTANT,
    "rm_judge": False,
    "chat_template": False,
    "prompt_template": "Q: What is 9 - 4?\nA: The answer is 5.\nQ: {question}\nA:",  # without an example, it rambles
    "stop": ["\n", "."],
    "max_new_tokens": 10,
    "steps": 40,
    "prompts_per_step": 16,
    "group_size": 4,
    "lr": 2e-5,
    "warmup": 5,
    "beta": 0.0,
    "rm_lr": 5e-5,
    "eval_problems": 100,
    "eval_samples": 2,
    "eval_every": 10,
    "micro_batch_tokens": 4096,
}
TASKS = {"hard": HARD, "blind-spot": BLIND_SPOT, "pretrained": PRETRAINED}

# What --resume lets change. These settings leave the objective and the data as they were.
MAY_CHANGE = {"steps", "out", "name", "save_every", "resume", "tensorboard", "eval_every", "allow_changed"}
MAY_CHANGE |= {"micro_batch_tokens", "sample_batch", "sampler", "activation_checkpointing"}

# ---- The settings


@dataclass
class Config(cli.TrainingSettings, cli.SamplingSettings, cooper.Settings):  # type: ignore[misc]
    """Train a policy with Cooper. With no --policy, on the built-in task, which has its own defaults."""

    data: str | None = option(None, "problems: a benchmark's name, a hub data set or a file", heading="what to train")
    task: str = option("hard", "with no --policy, the built-in task: hard, blind-spot or pretrained")
    preset: str | None = option(
        None, "models and settings for 8 large GPUs, one of 24 GB, or a CPU", choices=tuple(PRESETS)
    )
    max_prompt_tokens: int = option(512, "longer prompts are dropped and counted", low=1)

    negatives: str | None = option(
        None,
        "the source of negatives: the assistant LLM, the number editor, or the policy's own wrong completions "
        "(default: the assistant if there is one, and else the editor)",
        choices=("assistant", "editor", "policy"),
        heading="stage 2: reward model optimization",
    )
    garble: bool = option(True, "have the number editor also shuffle some words of its negatives")
    rewrite_prompt: str = option(
        cooper.REQUEST, "the request for a negative, with {completion} and perhaps {question} and {reference}"
    )

    rm_base: str | None = option(
        None, "model to fit (default: the policy)", heading="with no --reward-model: fitting one"
    )
    rm_data: str | None = option(None, "labelled completions to train that RM on, and to replay (default: sampled)")
    rm_samples: int = option(8192, "completions to sample and label, with no --rm-data", low=2)
    rm_judge: bool = option(True, "have the assistant judge those completions beside the rule; slow on a CPU")
    rm_fit_epochs: int = option(3, "passes over the labelled completions", low=1)
    rm_fit_lr: float = option(2e-5, "peak learning rate of those passes", low=0)

    guarded: bool = option(True, "our extensions; --no-guarded is the paper's method", heading="ours")
    judge_settles: bool = option(False, cli.JUDGE_SETTLES_HELP)
    move_references: float = option(0.0, "for each labelled completion, add so many with a reference moved", low=0)

    eval_data: str | None = option(None, "held-out problems (default: a share of --data)", heading="measuring")
    eval_share: float = option(0.1, "that share; a question's hash decides whether it is held out", low=0.001)
    eval_problems: int = option(256, "most held-out problems to use", low=1)
    eval_samples: int = option(8, "completions per held-out problem", low=1)
    eval_every: int = option(20, "steps between evaluations", low=1)
    rm_eval_data: str | None = option(None, "labelled completions to measure the RM on")
    eval_rule: str | None = option(None, cli.EVAL_RULE_HELP)

    out: str | None = option(None, "the run's folder (default: a new one under runs/)", heading="running")
    name: str | None = option(None, "the run's name in `eval.py compare`, which groups runs by it")
    save_every: int = option(20, "steps between checkpoints", low=1)
    resume: bool = option(False, "continue the run in --out, or start it if there is none")
    allow_changed: list[str] = option((), "with --resume: inputs that may differ from the run's, such as rule")
    tensorboard: bool = option(False, "also log to OUT/tensorboard")

    @property
    def source_of_negatives(self) -> str | None:
        """Where stage 2 gets its negatives; None if there is no stage 2."""
        if self.reward != "cooper":
            return None
        return self.negatives or ("assistant" if self.assistant else "editor")

    @property
    def needs_labels(self) -> bool:
        """Does the run need labelled completions, to fit its RM on or to replay?"""
        return (self.reward != "rule" and not self.reward_model) or (self.reward == "cooper" and self.replay > 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        cli.require(
            (self.policy or not self.preset, "`preset` stands for other settings: make this Config with config.parse"),
            ("{completion}" in self.rewrite_prompt, "--rewrite-prompt must hold {completion}, where the positive goes"),
            (self.assistant or self.source_of_negatives != "assistant", "--negatives assistant needs an --assistant"),
            (self.eval_share < 1, "--eval-share must be under 1, or nothing is left to train on"),
            (self.policy or not self.data, "the built-in models know only their task: add --policy to train on --data"),
            (self.data or not self.policy, "the policy needs problems: add --data, with a file or a name like gsm8k"),
            (self.out or not self.resume, "--resume needs --out, the folder of the run"),
        )


# ---- From flags to settings


def parse(argv: Sequence[str]) -> Config:
    return Config(**cli.parse_flags(Config, argv, resolve=resolve))


def resolve(given: Values) -> Values:
    """The one place where flags become settings. A resumed run keeps its own. A new run takes the first of:

    1. the flag
    2. the preset or, with no --policy, the built-in task. So a run with no flags has the rates of HARD
    3. what --lora and --guarded stand for. A run is guarded unless 1 or 2 says otherwise
    4. the default in `Config`, which for the method is that of `cooper.Settings`
    """
    if given.get("resume") and (saved := read_stored(given.get("out"))):
        if changes := cli.changes(saved, {name: given[name] for name in given.keys() & {"guarded", "preset"}}):
            raise ValueError(f"cannot resume {given['out']} with other settings: {changes}")  # these stand for others
        return {field.name: saved[field.name] for field in fields(Config)} | given
    values = {"guarded": True} | _preset_or_task(given) | given
    if values.get("lora"):
        values = LORA | values
    has_labels = not values.get("policy") or values.get("rm_data") or not values.get("reward_model")
    extensions = EXTENSIONS if has_labels else EXTENSIONS | {"replay": 0}
    return (extensions if values["guarded"] else PAPERS_METHOD) | values


def _preset_or_task(given: Values) -> Values:
    if given.get("policy") or given.get("preset"):
        if "task" in given:
            raise ValueError("--task picks a built-in task: leave it out, or leave out --policy and --preset")
        preset = PRESETS.get(given.get("preset", ""))
        return {"assistant": (preset | given)["policy"]} | _for_this_machine(preset) if preset else {}
    # With a mistyped --out, a command that was meant to resume a run must not start the built-in task.
    means_to_continue = "task" not in given and ("rule" in given or given.keys() <= MAY_CHANGE | {"assistant"})
    if given.get("resume") and given.get("out") and means_to_continue:
        raise ValueError(f"{given['out']} holds no run to resume. To start one there, add --policy or --task")
    if given.get("task", "hard") not in TASKS:
        raise ValueError(f"--task must be one of {', '.join(TASKS)}")
    return _for_this_machine(TASKS[given.get("task", "hard")])


def _for_this_machine(values: Values) -> Values:
    """The settings for small pretrained models use bf16 on a CPU too, if it has that."""
    return values | {"precision": "bf16"} if values in (CPU, PRETRAINED) and runtime.has_fast_bf16() else values


def read_stored(out: str | Path | None) -> Values:
    """The config.json of the run in `out`, in today's terms; empty if there is no run.

    A setting that the run lacks takes its default, so a new flag leaves earlier runs readable.
    """
    saved = storage.read_json(Path(out, "config.json")) if out else {}
    is_a_run = "problems_sha256" in saved  # a model's folder has a config.json too
    return asdict(Config()) | PAPERS_METHOD | migrate.settings(saved) if is_a_run else {}


def from_stored(saved: Values) -> Config:
    return Config(**{field.name: saved[field.name] for field in fields(Config)})


# ---- What the settings amount to


def unused(c: Config) -> set[str]:
    """The settings that have no effect under the others."""
    fits_an_rm = c.reward != "rule" and not c.reward_model and (c.policy or c.rm_base)
    is_used = {
        "task": not c.policy,
        "rm_lr rm_grad_clip negatives mine_negatives level_weight replay": c.reward == "cooper",
        "rewrite_prompt": c.source_of_negatives == "assistant",
        "garble": c.source_of_negatives == "editor",
        "rm_base rm_fit_epochs rm_fit_lr": fits_an_rm,
        "move_references": c.needs_labels,
        "eval_share": c.policy and not c.eval_data,
    }
    return {name for names, used in is_used.items() if not used for name in names.split()}


def departures(c: Config) -> list[str]:
    """Where this run differs from the paper's method, and from the settings of the authors' released example."""
    has_a_judge, source = bool(c.assistant and c.rm_judge), c.source_of_negatives
    extensions = "std_floor mine_negatives replay level_weight move_references lora".split()
    extensions += ["judge_settles"] * has_a_judge
    settings = """group_size temperature top_p max_prompt_tokens max_new_tokens lr warmup clip beta updates_per_rollout
        threshold rm_lr rm_grad_clip""".split()
    usual, found = asdict(Config()) | PAPERS_METHOD, []
    for name in extensions + settings:
        if getattr(c, name) != usual[name] and name not in unused(c):
            remark = "not in the paper" if name in extensions else f"the authors' example: {usual[name]}"
            found.append(f"{cli.flag(name)} {getattr(c, name)} ({remark})")
    garbling = " and garbling words" if c.garble else ""
    applies = {
        "--clip does nothing at one update per rollout, where the ratio is 1; see --updates-per-rollout": (
            c.clip != usual["clip"] and c.updates_per_rollout == 1
        ),
        "the rule labels the RM's first data alone, with no judge (not in the paper)": (
            c.policy and c.needs_labels and not c.rm_data and not has_a_judge
        ),
        "--rewrite-prompt is not the paper's request": source == "assistant" and c.rewrite_prompt != cooper.REQUEST,
        "a negative is the text between the markers of a reply (the authors' code: all of it)": source == "assistant",
        f"negatives come from editing numbers{garbling}, not from an assistant LLM (not in the paper)": source
        == "editor",
        "negatives are the policy's own wrong completions (not in the paper)": source == "policy",
    }
    return found + [remark for remark in applies if applies[remark]]
