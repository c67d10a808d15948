"""All that a run needs before its first step: problems, models, optimizers and, if none is given, a trained RM."""

import copy
import importlib.util
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

import assistant
import cli
import config
import data
import grpo
import readers
import rm_recipe
import rules
import runlog
import runtime
import toy
import verifier
from config import Config
from records import Example, Problem
from sampler import LanguageModel, Prompting
from verify_rm import RewardModel


@dataclass
class Run:
    config: Config
    rule: verifier.Rule
    policy: LanguageModel
    reference: LanguageModel | None  # the frozen starting policy; None if nothing needs it
    rm: RewardModel | None  # None under --reward rule
    helper: assistant.Assistant | None
    learners: dict[str, runtime.Learner]  # "policy", and "reward_model" under --reward cooper
    problems: list[Problem]
    held_out: list[Problem]
    rm_held_out: list[Example]
    labelled: list[Example] = field(default_factory=list)  # what the RM first learnt from, to replay
    stats: dict[str, float] = field(default_factory=dict)  # of the latest step, for the log
    pairs: dict[str, list[tuple[Example, Example]]] = field(default_factory=dict)  # likewise, by source
    grade: verifier.Rule | None = None  # for held-out problems, if not `rule`
    judge: assistant.Assistant | None = None  # for stage 2: the helper, if it has passed its trial
    inputs: dict[str, list] = field(default_factory=dict)  # by setting, the rows as they were read


def set_up(c: Config, rule: rules.Function) -> Run:
    """A Run, ready for `cooper_step`. `cooper.train` takes the two steps apart, to claim its folder between them."""
    run = load(c, rule)
    with tempfile.TemporaryDirectory() as scratch:
        complete(run, runtime.on_main(lambda: Path(c.out or scratch)))
    return run


def with_built_in_task(c: Config) -> Config:
    if c.data:
        raise ValueError("the built-in models know only the built-in task: add --policy to train on --data")
    torch.set_num_threads(1)  # models this small gain little from more, and results would vary with the count
    folder = toy.build(c.task, c.seed)
    labelled = folder / "rm_train.jsonl"
    return replace(
        c,
        policy=str(folder / "policy"),
        reward_model=c.reward_model or (None if c.rm_base else str(folder / "reward_model")),
        data=str(folder / "train.jsonl"),
        eval_data=c.eval_data or str(folder / "test.jsonl"),
        rm_data=c.rm_data or (str(labelled) if labelled.exists() else None),
        rm_eval_data=c.rm_eval_data or str(folder / "rm_test.jsonl"),
        eval_rule=c.eval_rule or (None if c.task == "sums" else config.TRUTH),
    )


def source_models(c: Config) -> dict[str, str]:
    """The models that a run reads again when it resumes, by setting."""
    names = {"policy": c.policy}
    if c.reward != "rule":
        names |= {"reward_model": c.reward_model} if c.reward_model else {"rm_base": c.rm_base}
    return {setting: name for setting, name in names.items() if name}


# ---- What is given


def load(c: Config, rule: rules.Function) -> Run:
    """Load what the settings name, the quick checks first. Nothing is written."""
    assert c.policy
    rule = rules.as_rule(rule)
    grade = rules.load(c.eval_rule) if c.eval_rule else None
    inputs = runlog.same_inputs(c) or _read_inputs(c, rule, grade or rule)
    wants_helper = c.reward == "cooper" or (needs_labels(c) and c.rm_judge and not c.rm_data)
    helper_name = c.assistant if wants_helper else None
    local = source_models(c) | ({"assistant": helper_name} if helper_name and not assistant.is_url(helper_name) else {})
    shapes = {setting: runtime.pretrained(transformers.AutoConfig, name) for setting, name in local.items()}

    runtime.start_processes()
    with runtime.computing_in(c.precision):
        _check_room(c, shapes)
        policy, reference = load_policy(c)
        helper = load_helper(c, helper_name, reference) if helper_name else None
    limit = min(c.max_prompt_tokens, policy.context - c.max_new_tokens)
    too_long = f"problems have over {limit} prompt tokens (see --max-prompt-tokens and --max-new-tokens)"

    def fits(problem: Problem) -> bool:
        return len(policy.encode(problem.question, problem.system)) <= limit

    problems = keep(inputs["data"], fits, f"training {too_long}")
    held_out = keep(inputs["eval_data"], fits, f"held-out {too_long}")
    held_out = runtime.rng("held out").sample(held_out, min(len(held_out), c.eval_problems))
    learners = {"policy": runtime.Learner(policy.model, c.lr, c.warmup)}
    run = Run(c, rule, policy, reference, None, helper, learners, problems, held_out, inputs["rm_eval_data"])
    run.labelled, run.grade, run.inputs = inputs["rm_data"], grade, inputs
    if c.reward != "rule" and c.reward_model:
        add_reward_model(run, c.reward_model)

    kernel = grpo.grpo_loss.backend(runtime.device()) if policy.plain_head else "unfused (the head is not plain)"
    where = f"{runtime.world_size()} x {runtime.device().type}, {policy.dtype or runtime.compute_dtype()}"
    runtime.say(f"reward: {c.reward}; {len(problems)} problems, {len(held_out)} held out; {where}; loss: {kernel}")
    departures = config.departures(c) or ["none"]
    runtime.say("\n  ".join(["departures from the paper's method and the authors' example:", *departures]))
    return run


def _read_inputs(c: Config, rule: verifier.Rule, grade: verifier.Rule) -> dict[str, list]:
    maths = rule is verifier.check
    problems, held_out = training_and_held_out(c, maths)
    labelled = _read_labelled(c.rm_data, c.columns, "train", maths) if c.rm_data and needs_labels(c) else []
    rm_held_out = _read_labelled(c.rm_eval_data, c.columns, "test", maths) if c.rm_eval_data else []
    return {
        "data": data.for_rule(rule, problems),
        "eval_data": data.for_rule(grade, held_out),
        "rm_data": data.for_rule(rule, labelled),
        "rm_eval_data": data.for_rule(rule, rm_held_out),
    }


def _read_labelled(source: str, columns: str, split: str, maths: bool) -> list[Example]:
    """A name in --columns may be meant for another file, so one that this file lacks gives way to the usual ones."""
    own = ",".join(pair for pair in columns.split(",") if pair.strip().startswith(("completion", "label")))
    for names in filter(None, [columns, own]):
        with suppress(readers.NoColumn):
            return data.load_examples(source, names, split, maths=maths)
        data.say(f"{source} lacks a column of --columns {names}, so the usual names are tried")
    return data.load_examples(source, "", split, maths=maths)


def load_policy(c: Config) -> tuple[LanguageModel, LanguageModel | None]:
    """The policy, and its frozen start. With LoRA, that is the same weights with no adapters."""
    assert c.policy
    reference: LanguageModel | None
    if c.lora:
        torch.manual_seed(c.seed)
        reference = LanguageModel.load(c.policy, runtime.compute_dtype())
        policy = reference.with_adapters(c.lora, c.activation_checkpointing)
    else:
        policy = LanguageModel.load(c.policy, recompute=c.activation_checkpointing)
        reference = LanguageModel.load(c.policy) if c.beta > 0 else None
    policy.prompting = Prompting.of(c)
    return policy, reference


def load_helper(c: Config, name: str, reference: LanguageModel | None) -> assistant.Assistant:
    room = 2 * c.max_new_tokens  # a rewrite is as long as its original, give or take
    if assistant.is_url(name):
        return assistant.load(name, room + 2048)  # a server may also reason before it replies
    return assistant.LocalModel(name, room, c.sample_batch, c.sampler, reference if name == c.policy else None)


def add_reward_model(run: Run, name: str) -> None:
    c = run.config
    torch.manual_seed(c.seed)  # for its adapters
    with runtime.computing_in(c.precision):
        run.rm = RewardModel.load(name, c.micro_batch_tokens, lora=c.lora)
    if c.reward == "cooper":
        run.learners["reward_model"] = runtime.Learner(run.rm.model, c.rm_lr, clip=c.rm_grad_clip)
        if c.activation_checkpointing:
            runtime.checkpoint_activations(run.rm.model)


def training_and_held_out(c: Config, maths: bool = True) -> tuple[list[Problem], list[Problem]]:
    assert c.data
    first_format = runlog.run_format(c) == 1
    read: Any = _load_as_format_1 if first_format else data.load_problems

    def distinct(problems: list[Problem]) -> list[Problem]:
        return problems if first_format else list({p.question: p for p in problems}.values())

    problems = read(c.data, c.columns, "train", maths=maths)
    held_out = read(c.eval_data, c.columns, "test", maths=maths) if c.eval_data else runlog.held_out_before(c)
    if not held_out:
        share = min(0.1, c.eval_problems / len(distinct(problems)))
        problems, held_out = data.split_by_question(problems, share, seed=0)
    unseen = {p.question for p in held_out}
    problems = keep(problems, lambda p: p.question not in unseen, "training problems are also held out")
    return problems, distinct(held_out)


def keep(problems: list[Problem], wanted: Callable[[Problem], bool], why_not: str) -> list[Problem]:
    kept = list(filter(wanted, problems))
    if not kept:
        raise ValueError(f"no problems are left: {len(problems)} {why_not}")
    if len(kept) < len(problems):
        runtime.say(f"dropped: {len(problems) - len(kept)} {why_not}")
    return kept


# ---- What the run makes for itself


def needs_labels(c: Config) -> bool:
    return (c.reward != "rule" and not c.reward_model) or (c.reward == "cooper" and c.replay > 0)


def complete(run: Run, out: Path) -> None:
    """Make what the run still lacks, in its folder: labelled completions, an RM fitted to them, and a judge."""
    c, folder = run.config, out / "rm_recipe"
    if needs_labels(c):
        runlog.require(out, [folder / "model"] * (not run.rm) + [folder / "labelled.jsonl"] * (not run.labelled))
        with runtime.computing_in(c.precision):
            run.labelled, validation = rm_recipe.follow(run, folder)
        run.rm_held_out = run.rm_held_out or validation[:1000]
        if not run.rm:
            add_reward_model(run, str(folder / "model"))
    if c.reward == "cooper" and (c.mine_negatives or run.rule is not verifier.check):
        run.judge = rm_recipe.judge_of(run, out, [])


# ---- Will it fit?

_SAVINGS: list[config.Values] = [  # the mildest first
    {"activation_checkpointing": True},
    {"activation_checkpointing": True, "sample_batch": 64, "micro_batch_tokens": 1024},
    {"lora": 16, "activation_checkpointing": True},
    {"lora": 16, "activation_checkpointing": True, "sample_batch": 32, "micro_batch_tokens": 1024},
]


def _check_room(c: Config, shapes: dict[str, Any]) -> None:
    """Refuse a run that cannot fit the device, and warn of one that is unlikely to fit it or the disk."""
    if c.preset and runtime.device().type == "cpu":
        runtime.say(f"warning: --preset {c.preset} is meant for GPUs. On a CPU, expect an hour or more for each step")
    with torch.device("meta"):
        sizes = {name: transformers.AutoModel.from_config(shape).num_parameters() for name, shape in shapes.items()}
    if c.reward != "rule":
        sizes["rm"] = sizes.get("reward_model") or sizes.get("rm_base") or sizes["policy"]
    _check_disk(c, sizes)
    text, have = shapes["policy"].get_text_config(), runtime.memory()
    least, likely = _memory_needed(c, sizes, text)
    if likely <= have:
        return
    advice = "try a smaller --policy or --rm-base, or a served --assistant"
    for saving in reversed(_SAVINGS):
        vars(changed := copy.copy(c)).update(saving)  # `replace` would ask for peft
        if _memory_needed(changed, sizes, text)[1] <= have:
            flags = (cli.flag(name) + ("" if value is True else f" {value}") for name, value in saving.items())
            lacks_peft = "lora" in saving and not importlib.util.find_spec("peft")
            advice = "pip install peft, and " * lacks_peft + "try " + " ".join(flags)
    found = f"the run will need at least {least / 1e9:.1f} GB, likely {likely / 1e9:.1f}"
    found += f", and the device has {have / 1e9:.1f}: {advice}"
    if least > have:
        raise MemoryError(found)
    runtime.say(f"warning: the device is likely too small: {found}")


def _memory_needed(c: Config, sizes: dict[str, int], text: Any) -> tuple[float, float]:
    """Bytes on each rank, at least and likely, from the counts of parameters. bench/memory.py counts exactly."""
    narrow, ranks = runtime.compute_dtype().itemsize, runtime.world_size()
    policy, rm = sizes["policy"], sizes.get("rm", 0)
    helper_is_shared = c.assistant == c.policy and (c.lora or c.beta)
    kept: float = 0 if helper_is_shared else narrow * sizes.get("assistant", 0)
    if c.lora:
        kept += narrow * (policy + rm)
    else:
        kept += 4 * (policy + policy * bool(c.beta) + rm)  # with the reference
        kept += 8 * (policy + rm * (c.reward == "cooper")) / ranks  # AdamW
    gradients, cast = (0, 0) if c.lora else (4 * policy, 2 * policy * (narrow == 2))

    rows = min(c.sample_batch, c.prompts_per_step * c.group_size / ranks)
    heads = getattr(text, "num_key_value_heads", 0) or 0
    width = heads * (getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)
    cache = rows * min(c.max_new_tokens, 1024) * text.num_hidden_layers * 2 * width * narrow  # prompts may double it
    least = kept + max(gradients, cache * (c.sampler != "loop"))  # the graph takes all of its cache at once

    tokens = max(c.micro_batch_tokens or runtime.default_token_budget(), c.max_prompt_tokens + c.max_new_tokens)
    activations = tokens * 2 * narrow * policy / text.hidden_size / (8 if c.activation_checkpointing else 1)
    loss = text.vocab_size * (4 * text.hidden_size + 2048 * narrow)
    return least, kept + cast + max(2 * cache, gradients + activations + loss) + 2e9  # CUDA takes some too


def _check_disk(c: Config, sizes: dict[str, int]) -> None:
    out, policy, rm = Path(c.out or "runs").absolute(), sizes["policy"], sizes.get("rm", 0)
    checkpoint = 0 if c.lora else 12 * (policy + rm * (c.reward == "cooper"))  # fp32 weights and two moments
    count = min(-(-c.steps // c.save_every), 3)  # a third is written before the first goes
    exported = 4 * (policy + rm) * (1 if count == 3 and not c.lora else 2)  # the last ones come when it has gone
    needed = count * checkpoint + exported
    have = shutil.disk_usage(next(filter(Path.exists, [out, *out.parents]))).free
    have += sum(path.stat().st_size for path in out.rglob("*.safetensors")) if c.resume else 0
    if needed > have:
        found = f"the run will need about {needed / 1e9:.0f} GB, and {out} has {have / 1e9:.0f}"
        advice = f"choose another --out, or write one checkpoint ({checkpoint / 1e9:.0f} GB): --save-every {c.steps}"
        runtime.say(f"warning: the disk is likely too small: {found}: {advice}")


# ---- For runs and programs of earlier releases


def _load_as_format_1(source: str, columns: str, split: str, maths: bool) -> list[Problem]:
    """Such a run must meet the very problems that it started with, repeated ones too."""
    rows = data.read(source, ["question", "reference"], columns, split)
    return [Problem(question, verifier.reference_answer(reference)) for question, reference in rows]


from rm_recipe import FEW, VALIDATION, sample_and_label, trusted_judge  # noqa: E402, F401
from sampler import rollout  # noqa: E402, F401
