"""All that a run needs before its first step: problems, models, optimizers and, if none is given, a trained RM."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import transformers

import assistant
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
from sampler import LanguageModel, Prompting
from verify_rm import RewardModel

VALIDATION = 0.05  # share of the labelled questions that measure the RM and never train it
FEW = 50  # labelled completions of one kind that are too few to learn from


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


def set_up(c: Config, rule: rules.Function) -> Run:
    """A Run for a loop of your own. `cooper.train` takes the two steps apart, to claim its folder between them."""
    run = load(c, rule)
    with tempfile.TemporaryDirectory() as scratch:
        complete(run, runtime.on_main(lambda: Path(c.out or scratch)))
    return run


def with_built_in_task(c: Config) -> Config:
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
    maths = rule is verifier.check
    rule = rules.as_rule(rule)
    problems, held_out = training_and_held_out(c, maths)
    rules.try_out(rule, problems[0].reference)
    rm_held_out = data.load_examples(c.rm_eval_data, maths=maths) if c.rm_eval_data else []
    labelled = data.load_examples(c.rm_data, split="train", maths=maths) if c.rm_data and needs_labels(c) else []
    wants_helper = c.reward == "cooper" or (needs_labels(c) and c.rm_judge and not c.rm_data)
    helper_name = c.assistant if wants_helper else None
    for name in *source_models(c).values(), helper_name:
        if name and not assistant.is_url(name):
            runtime.pretrained(transformers.AutoConfig, name)

    runtime.start_processes()
    policy, reference = load_policy(c)
    helper = load_helper(c, helper_name, reference) if helper_name else None
    limit = min(c.max_prompt_tokens, policy.context - c.max_new_tokens)
    too_long = f"problems have over {limit} prompt tokens (see --max-prompt-tokens and --max-new-tokens)"

    def fits(problem: Problem) -> bool:
        return len(policy.encode(problem.question, problem.system)) <= limit

    problems = keep(problems, fits, f"training {too_long}")
    held_out = keep(held_out, fits, f"held-out {too_long}")
    held_out = runtime.rng("held out").sample(held_out, min(len(held_out), c.eval_problems))
    learners = {"policy": runtime.Learner(policy.model, c.lr, c.warmup)}
    run = Run(c, rule, policy, reference, None, helper, learners, problems, held_out, rm_held_out, labelled)
    if c.reward != "rule" and c.reward_model:
        add_reward_model(run, c.reward_model)

    kernel = grpo.grpo_loss.backend(runtime.device()) if policy.plain_head else "unfused (the head is not plain)"
    where = f"{runtime.world_size()} x {runtime.device().type}, {runtime.compute_dtype()}"
    runtime.say(f"reward: {c.reward}; {len(problems)} problems, {len(held_out)} held out; {where}; loss: {kernel}")
    departures = config.departures(c) or ["none"]
    runtime.say("\n  ".join(["departures from the paper's method and the authors' example:", *departures]))
    return run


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
    """Follow the training recipe as far as this run needs: labelled completions, and an RM fitted to them."""
    c = run.config
    if not needs_labels(c):
        return
    folder = out / "rm_recipe"
    examples = run.labelled or sample_and_label(run, folder)
    run.labelled, validation = data.split_by_question(examples, VALIDATION, c.seed)
    run.rm_held_out = run.rm_held_out or validation[:1000]
    if not run.labelled:
        raise ValueError("the labelled completions are all of one question, which leaves none to train on")
    if run.rm:
        return
    if not runtime.on_main((folder / "model").exists):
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
    runtime.on_main(lambda: storage.remove_folder(folder / "checkpoints"))
    add_reward_model(run, str(folder / "model"))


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
        rm_recipe.label_into(labelled, unlabelled, trusted_judge(run, unlabelled), run.rule, c.sample_batch)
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


def trusted_judge(run: Run, examples: list[Example]) -> assistant.Assistant | None:
    """The assistant, unless it fails where the rule is sure. One that always says no would leave no correct label."""
    if not (run.helper and run.config.rm_judge):
        return None
    for status in "correct", "wrong":
        known = [e for e in examples[:1000] if run.rule(e.reference, e.completion).status == status][:16]
        verdicts = assistant.judge(run.helper, runtime.my_share(known))
        agreed = runtime.total(verdicts.count(status == "correct"))
        if agreed < 0.75 * len(known):
            found = f"it agrees with the rule on {agreed:.0f} of {len(known)} {status} completions"
            runtime.say(f"note: the assistant is too weak a judge, so the rule labels alone: {found}")
            return None
    return run.helper
