"""All that a run needs before its first step: problems, models, optimizers and, if none is given, a trained RM."""

import copy
import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

import assistant
import cli
import config
import data
import grpo
import rm_recipe
import rules
import runlog
import runtime
import storage
import toy
import verifier
from config import Config
from records import Example, Problem
from sampler import LanguageModel, Prompting, rollout
from verify_rm import RewardModel

VALIDATION = 0.05  # share of the labelled questions that measure the RM and never train it
FEW = 50  # labelled completions of one kind that are too few to learn from
_VERDICT_TOKENS = 64  # of a local judge's reply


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
    """A Run for a loop of your own. `cooper.train` takes the two steps apart, to claim its folder between them."""
    run = load(c, rule)
    with tempfile.TemporaryDirectory() as scratch:
        complete(run, runtime.on_main(lambda: Path(c.out or scratch)))
    return run


def with_built_in_task(c: Config) -> Config:
    torch.set_num_threads(1)  # models this small gain little from more, and results would vary with the count
    runtime._precision = "auto"  # the cached models serve runs of every precision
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
        eval_rule=c.eval_rule or (None if c.task == "sums" else config._TRUTH),
    )


def source_models(c: Config) -> dict[str, str]:
    """The models that a run reads again when it resumes, by setting."""
    names = {"policy": c.policy}
    if c.reward != "rule":
        names |= {"reward_model": c.reward_model} if c.reward_model else {"rm_base": c.rm_base}
    return {setting: name for setting, name in names.items() if name}


def _fingerprints(run: Run) -> dict[str, str]:
    """Hashes, by setting, of all else that sets a run's rewards or its scores."""
    c = run.config
    found = {name: runlog._digest(rows) for name, rows in run.inputs.items() if name != "data"}
    found["rule"] = rules._fingerprint(run.rule)
    found["chat_template"] = runlog._digest([run.policy.tokenizer.chat_template])
    if run.grade and c.eval_rule != config._TRUTH:
        found["eval_rule"] = rules._fingerprint(run.grade)
    if run.helper and c.assistant and c.assistant != c.policy and runtime.rank() == 0:
        is_served = assistant.is_url(c.assistant)
        found["assistant"] = getattr(run.helper, "model", "") if is_served else storage.fingerprint(c.assistant)
    return found


# ---- What is given


def load(c: Config, rule: rules.Function) -> Run:
    """Load what the settings name, the quick checks first. Nothing is written."""
    assert c.policy
    rule = rules.as_rule(rule)
    grade = rules.load(c.eval_rule) if c.eval_rule else None
    inputs = _read_inputs(c, maths=rule is verifier.check)
    rules.try_out(rule, inputs["data"][0].reference)
    rules.try_out(grade or rule, inputs["eval_data"][0].reference)
    wants_helper = c.reward == "cooper" or (needs_labels(c) and c.rm_judge and not c.rm_data)
    helper_name = c.assistant if wants_helper else None
    local = source_models(c) | ({"assistant": helper_name} if helper_name and not assistant.is_url(helper_name) else {})
    shapes = {setting: runtime.pretrained(transformers.AutoConfig, name) for setting, name in local.items()}

    runtime._precision = c.precision
    runtime.start_processes()
    _check_device(c, shapes)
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
    where = f"{runtime.world_size()} x {runtime.device().type}, {runtime.compute_dtype()}"
    runtime.say(f"reward: {c.reward}; {len(problems)} problems, {len(held_out)} held out; {where}; loss: {kernel}")
    departures = config.departures(c) or ["none"]
    runtime.say("\n  ".join(["departures from the paper's method and the authors' example:", *departures]))
    return run


def _read_inputs(c: Config, maths: bool) -> dict[str, list]:
    """The rows of each source. While the files are the same, a resumed run takes its own copy of them."""
    kept = Path(c.out or "", _copy_name(c))
    if c.resume and kept.exists():
        (stored,) = storage.read_log(kept)
        return {name: [(Example if "rm_" in name else Problem)(**r) for r in rows] for name, rows in stored.items()}

    def examples(source: str | None, split: str) -> list[Example]:
        if source and c.columns:
            with suppress(ValueError):  # the names may be meant for --data alone
                return data.load_examples(source, c.columns, split, maths=maths)
        return data.load_examples(source, "", split, maths=maths) if source else []

    problems, held_out = training_and_held_out(c, maths)
    labelled = examples(c.rm_data if needs_labels(c) else None, "train")
    return {
        "data": problems,
        "eval_data": held_out,
        "rm_data": labelled,
        "rm_eval_data": examples(c.rm_eval_data, "test"),
    }


def _copy_name(c: Config) -> str:
    digest = hashlib.sha256()
    for source in filter(None, [c.data, c.eval_data, c.rm_data, c.rm_eval_data]):
        path = Path(source.split(":")[0]).expanduser()  # a file or a folder; a hub name adds nothing
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            with file.open("rb") as handle:
                digest.update(hashlib.file_digest(handle, "sha256").digest())
    return f"inputs-{digest.hexdigest()[:12]}.json"


def _check_device(c: Config, shapes: dict[str, Any]) -> None:
    """Refuse a run that plainly cannot fit. bench/memory.py counts exactly."""
    if c.preset and runtime.device().type == "cpu":
        runtime.say(f"warning: --preset {c.preset} is meant for GPUs. On a CPU, expect an hour or more for each step")
    with torch.device("meta"):
        sizes = {name: transformers.AutoModel.from_config(shape).num_parameters() for name, shape in shapes.items()}
    text, have = shapes["policy"].get_text_config(), runtime._memory()
    if (needed := _least_memory(c, sizes, text)) <= have:
        return
    advice = "a smaller --policy or --rm-base, or a served --assistant"
    changes: list[config.Values] = [{"lora": 16, "sample_batch": 32}, {"lora": 16}, {"sample_batch": 64}]
    for change in changes:  # the mildest last
        if 1.25 * _least_memory(replace(c, resume=False, **change), sizes, text) + 2e9 <= have:
            advice = " ".join(f"{cli.flag(name)} {value}" for name, value in change.items())
            advice += " --activation-checkpointing"
    found = f"weights, optimizers and cache need at least {needed / 1e9:.1f} GB, and the device has {have / 1e9:.1f}"
    raise MemoryError(f"{found}: try {advice}")


def _least_memory(c: Config, sizes: dict[str, int], text: Any) -> float:
    """Bytes on each rank, activations aside, from the models' parameter counts and the policy's config."""
    narrow, ranks = runtime.compute_dtype().itemsize, runtime.world_size()
    policy = sizes["policy"]
    rm = 0 if c.reward == "rule" else sizes.get("reward_model") or sizes.get("rm_base") or policy
    helper_is_shared = c.assistant == c.policy and (c.lora or c.beta)
    helper = 0 if helper_is_shared else narrow * sizes.get("assistant", 0)
    cache = 0.0
    if c.sampler != "loop":  # the graph takes all of its cache at once
        rows = min(c.sample_batch, c.prompts_per_step * c.group_size / ranks)
        heads = getattr(text, "num_key_value_heads", 0) or 0
        width = heads * (getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)
        cache = rows * min(c.max_new_tokens, 1024) * text.num_hidden_layers * 2 * width * narrow
    if c.lora:
        return narrow * (policy + rm) + helper + cache
    weights = 4 * (policy + policy * bool(c.beta) + rm)  # with the reference
    optimizers = 8 * (policy + rm * (c.reward == "cooper")) / ranks
    return weights + helper + optimizers + max(cache, 4 * policy)  # the cache is gone before the gradients come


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
    run.rm = RewardModel.load(name, c.micro_batch_tokens, lora=c.lora)
    if c.reward == "cooper":
        run.learners["reward_model"] = runtime.Learner(run.rm.model, c.rm_lr, clip=c.rm_grad_clip)
        if c.activation_checkpointing:
            runtime.checkpoint_activations(run.rm.model)


def training_and_held_out(c: Config, maths: bool = True) -> tuple[list[Problem], list[Problem]]:
    assert c.data
    first_format = runlog.run_format(c) == 1  # then the run must meet the very problems that it started with

    def read(source: str, split: str) -> list[Problem]:
        if not first_format:
            return data.load_problems(source, c.columns, split, maths=maths)
        rows = data.read(source, ["question", "reference"], c.columns, split)
        return [Problem(question, verifier.reference_answer(reference)) for question, reference in rows]

    def distinct(problems: list[Problem]) -> list[Problem]:
        return problems if first_format else list({p.question: p for p in problems}.values())

    problems = read(c.data, "train")
    if c.eval_data:
        held_out = read(c.eval_data, "test")
    else:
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
    c, rows = run.config, {name: list(map(asdict, rows)) for name, rows in run.inputs.items()}
    runtime.on_main(lambda: storage.write_log(out / _copy_name(c), [rows]))
    try:
        if needs_labels(c):
            _follow_recipe(run, out / "rm_recipe")
        if c.reward == "cooper" and (c.mine_negatives or run.rule is not verifier.check):
            run.judge = _judge(run, out, [])
    except ConnectionError as error:
        error.add_note(f"To go on, run the same command with --out {out} --resume")
        raise


def _follow_recipe(run: Run, folder: Path) -> None:
    c, out = run.config, folder.parent
    own = [folder / "model"] * (not run.rm) + [folder / "labelled.jsonl"] * (not run.labelled)
    if runtime.on_main(lambda: storage.checkpoints(out) and not all(map(Path.exists, own))):
        raise ValueError(f"cannot resume {out}: {folder} is gone or incomplete, and it held what set the rewards")
    examples = run.labelled or sample_and_label(run, folder)
    run.labelled, validation = data.split_by_question(examples, VALIDATION, c.seed)
    run.rm_held_out = run.rm_held_out or validation[:1000]
    if not run.labelled:
        raise ValueError("the labelled completions are all of one question, which leaves none to train on")
    if not (run.rm or runtime.on_main((folder / "model").exists)):
        settings = rm_recipe.Train(
            data=c.rm_data or str(folder / "labelled.jsonl"),
            out=folder / "model",
            model=str(c.rm_base or c.policy),
            epochs=c.rm_fit_epochs,
            lr=c.rm_fit_lr,
            batch_size=min(128, max(16, len(examples) // 128)),  # a small set needs steps more than it needs size
            micro_batch_tokens=c.micro_batch_tokens,
            seed=c.seed,
            lora=c.lora,
            activation_checkpointing=c.activation_checkpointing,
        )
        rm_recipe.train_on(run.labelled, validation, settings, folder)
    made = [] if c.rm_data else list[Any](examples)
    if not run.rm:
        runtime.on_main(lambda: storage.remove_folder(folder / "checkpoints"))
        add_reward_model(run, str(folder / "model"))
        made.append(runtime.on_main(lambda: storage.fingerprint(str(folder / "model"))))
    runtime.on_main(lambda: runlog._pin(out, {"rm_recipe": runlog._digest(made)}, c.allow_changed, {}))


def sample_and_label(run: Run, folder: Path) -> list[Example]:
    """Completions of the starting policy on training problems. Several for each, so that the RM must read them."""
    c = run.config
    completions, labelled, finished = folder / "completions.jsonl", folder / "labelled.jsonl", folder / ".labelled"

    def examples_in(path: Path) -> list[Example]:
        rows = runtime.on_main(lambda: storage.read_log(path))
        return [Example(row["question"], row["reference"], row["completion"], row.get("label")) for row in rows]

    if not runtime.on_main(finished.exists):
        runtime.say(f"sampling and labelling {c.rm_samples} completions for the reward model, into {folder}")
        order = runtime.rng(c.seed, "recipe").sample(run.problems, len(run.problems))
        asked = [order[i // 4 % len(order)] for i in range(c.rm_samples)]
        rm_recipe.collect_into(completions, run.policy, str(c.policy), asked, c.sampling(), c.seed)
        unlabelled = examples_in(completions)
        judge = _judge(run, folder.parent, unlabelled)
        rm_recipe.label_into(labelled, unlabelled, judge, run.rule, c.sample_batch, c.judge_settles)
        runtime.on_main(finished.touch)

    examples = examples_in(labelled)
    correct = sum(bool(example.label) for example in examples)
    count = f"{correct} of {len(examples)} labelled completions are correct"
    advice = f"Read {completions}; then try --prompt-template, --max-new-tokens, easier --data or more --rm-samples"
    if correct == 0:
        raise ValueError(f"the policy gives too few correct answers to learn from: {count}. {advice}")
    if correct < FEW:
        runtime.say(f"warning: the policy gives too few correct answers to learn much from: {count}. {advice}")
    return examples


def _judge(run: Run, out: Path, examples: list[Example]) -> assistant.Assistant | None:
    """`trusted_judge`, with one trial for the whole of a run: on these completions, or else on fresh ones."""
    c, trial = run.config, out / "judge.json"
    if not (run.helper and c.rm_judge):
        return None
    if not runtime.on_main(trial.exists):
        asked = [] if examples else runtime.my_share(runtime.rng("trial").choices(run.problems, k=64))
        groups = rollout(run.policy, [p.question for p in asked], 2, c.sampling(), c.seed, [p.system for p in asked])
        fresh = [Example(p.question, p.reference, t) for p, g in zip(asked, groups, strict=True) for t in g.texts]
        passed = trusted_judge(run, examples + runtime.gather(fresh)) is not None
        runtime.on_main(lambda: storage.write_log(trial, [{"trusted": passed}]))
    return _briefly(run.helper) if runtime.on_main(lambda: storage.read_log(trial))[0]["trusted"] else None


def trusted_judge(run: Run, examples: list[Example]) -> assistant.Assistant | None:
    """The assistant, unless it fails where the rule is sure. One that always says no would leave no correct label."""
    if not (run.helper and run.config.rm_judge):
        return None
    if failure := rm_recipe._failed_trial(_briefly(run.helper), examples, run.rule):
        runtime.say(f"note: the assistant is too weak a judge, so only the rule's verdicts count: {failure}")
        return None
    return run.helper


def _briefly(helper: assistant.Assistant) -> assistant.Assistant:
    """A local model reserves a cache for its longest reply, and a verdict needs little."""
    if isinstance(helper, assistant.LocalModel):
        helper = copy.copy(helper)
        helper.max_new_tokens = _VERDICT_TOKENS
    return helper
