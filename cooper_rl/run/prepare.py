"""All that a run needs before its first step: problems, models, its folder and, if none is given, a trained RM."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import torch

import grpo
import verifier
from cooper_rl import config, migrate, rules, runtime, storage, toy
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.config import Config
from cooper_rl.data import problems as data
from cooper_rl.data.problems import Problem
from cooper_rl.models import loading as models
from cooper_rl.models.cuda_graph import FastModel
from cooper_rl.reward_model import recipe as rm_recipe
from cooper_rl.run import inputs
from cooper_rl.run import log as runlog
from cooper_rl.run import resume as folder
from verify_rm import Example, RewardModel

VALIDATION = 0.05  # share of the labelled questions that fitting leaves out, to measure the RM on
FEW = 50  # right completions that are too few to learn much from


@dataclass
class Run:
    config: Config
    rule: verifier.Rule
    policy: grpo.LanguageModel
    reference: grpo.LanguageModel | None  # the frozen starting policy; None if nothing needs it
    rm: RewardModel | None  # None under --reward rule
    helper: assistant.Assistant | None
    learners: dict[str, runtime.Learner]  # "policy", and "reward_model" under --reward cooper
    problems: list[Problem]
    held_out: list[Problem]
    rm_held_out: list[Example]
    labelled: list[Example] = field(default_factory=list)  # what the RM first learnt from, to replay
    grade: verifier.Rule = verifier.check  # for held-out problems
    judge: assistant.Assistant | None = None  # for stage 2: the helper, if it has passed its trial

    @property
    def budget(self) -> int:
        return runtime.token_budget(self.config.micro_batch_tokens)

    def health(self) -> dict[str, float]:
        """The gradients' norms and the failed requests since the last call, and the skipped updates so far."""
        found: dict[str, float] = {"skipped_updates": sum(x.counts["skipped"] for x in self.learners.values())}
        for name, learner in self.learners.items():
            if learner.norms:
                found["grad_norm" if name == "policy" else "rm_grad_norm"] = fmean(learner.norms)
                learner.norms.clear()
        if self.helper:
            found["assistant_failures"], self.helper.failures = runtime.total(self.helper.failures), 0
        return found


@contextmanager
def opened(c: Config, rule: rules.Function = verifier.check) -> Iterator[tuple[Run, runlog.RunLog]]:
    """The one way to a run that is ready for `cooper_step`, new or resumed. An error saves its finished steps."""
    runtime.start_processes()
    runtime.on_main(lambda: folder.check(c))
    rule = rules.load(inputs.found(c).rule) if rule is verifier.check else rules.as_rule(rule)
    if not c.policy:
        torch.set_num_threads(1)  # models this small gain little from more, and results would vary with the count
    run, rows = _load(inputs.located(c), rule)
    with ExitStack() as held:
        out = runtime.on_main(lambda: _claim(c, run, rows, held))
        runtime.say(f"writing to {out}")
        log = runlog.RunLog(c, out, run.learners)
        try:
            _complete(c, run, out)
        except ConnectionError as error:
            error.add_note(f"What was finished is kept. Continue with:\n  {log.resume_command()}")
            raise
        log.restore()
        if c.tensorboard and runtime.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            log.board = held.enter_context(SummaryWriter(out / "tensorboard", purge_step=len(log.metrics)))
        try:
            yield run, log
        except (ValueError, OSError, MemoryError, RuntimeError) as error:
            # Saving takes every rank, and a RuntimeError is one rank's alone.
            if not isinstance(error, RuntimeError) or (runtime.is_out_of_memory(error) and runtime.world_size() == 1):
                log.save_finished_steps()
                error.add_note(f"Continue with:\n  {log.resume_command()}")
            raise


# ---- What is given


def _load(c: Config, rule: verifier.Rule) -> tuple[Run, inputs.Inputs]:
    """Load what the settings name, the quick checks first. Nothing is written."""
    grade = rules.load(c.eval_rule) if c.eval_rule else rule
    saved = config.stored(c.out) if c.resume else {}
    rows = {} if migrate.lacks_its_rows(saved) else inputs.read(c, rule, grade)
    wants_helper = c.reward == "cooper" or (inputs.needs_labels(c) and c.rm_judge and not c.rm_data)
    helper_name = c.assistant if wants_helper else None
    for name in c.policy, helper_name, c.reward != "rule" and (c.reward_model or c.rm_base):
        if name and not assistant.is_url(name):
            models.check_name(name)

    policy, reference = _load_policy(c)
    if not rows:
        training, held_out = migrate.problems(saved, c, rule is verifier.check, inputs.fits(c, policy))
        rows = {"data": training, "eval_data": held_out} | inputs.labelled(c, rule)
    problems = inputs.usable(c, policy, rows["data"], "training")
    held_out = inputs.to_evaluate(c, policy, rows["eval_data"])
    helper = _load_helper(c, helper_name, reference) if helper_name else None
    learners = {"policy": runtime.Learner(policy.model, c.lr, c.warmup)}
    run = Run(c, rule, policy, reference, None, helper, learners, problems, held_out, rows["rm_eval_data"])
    run.labelled, run.grade = rows["rm_data"], grade
    if c.reward != "rule" and c.reward_model:
        _add_reward_model(run, c.reward_model)
    _introduce(run)
    return run, rows


def _load_policy(c: Config) -> tuple[FastModel, FastModel | None]:
    """The policy, and its frozen start. With LoRA, that is the same weights with no adapters."""
    reference: FastModel | None
    if c.lora:
        torch.manual_seed(c.seed)
        reference = models.language_model(str(c.policy), c.precision, c.sampler, narrow=True)
        policy = models.with_adapters(reference, c.lora, c.sampler)
    else:
        policy = models.language_model(str(c.policy), c.precision, c.sampler)
        reference = models.language_model(str(c.policy), c.precision, c.sampler) if c.beta > 0 else None
    if c.activation_checkpointing:
        models.checkpoint_activations(policy.model)
    policy.prompting = c.prompting()
    return policy, reference


def _load_helper(c: Config, name: str, reference: FastModel | None) -> assistant.Assistant:
    room = max(2 * c.max_new_tokens, 64)  # a rewrite is as long as its original, give or take
    if assistant.is_url(name):
        return assistant.load(name, room + 2048)  # some servers reason although they are asked not to
    shared = reference if name == c.policy else None
    lm = shared or models.language_model(name, c.precision, c.sampler, narrow=True)
    return assistant.LocalModel(lm, room, c.sample_batch)


def _add_reward_model(run: Run, name: str) -> None:
    c = run.config
    torch.manual_seed(c.seed)  # for its adapters
    run.rm = models.reward_model(name, c.micro_batch_tokens, c.precision, c.lora)
    if c.reward == "cooper":
        run.learners["reward_model"] = runtime.Learner(run.rm.model, c.rm_lr, clip=c.rm_grad_clip)
        if c.activation_checkpointing:
            models.checkpoint_activations(run.rm.model)


def _introduce(run: Run) -> None:
    c, policy, first = run.config, run.policy, run.problems[0]
    kernel = grpo.grpo_loss.backend(runtime.device()) if policy.plain_head and not c.plain_update else "unfused"
    where = f"{runtime.world_size()} x {runtime.device().type}, {policy.dtype}; loss: {kernel}"
    runtime.say(f"reward: {c.reward}; {len(run.problems)} problems, {len(run.held_out)} held out; {where}")
    prompt = policy.spell(policy.encode(first.question, first.system)).replace("\n", "\n  ")
    runtime.say(f"the first problem, as the policy sees it:\n  {prompt}\nits reference: {first.reference[:300]}")
    departures = config.departures(c) or ["none"]
    runtime.say("\n  ".join(["departures from the paper's method and the authors' example:", *departures]))


def _claim(given: Config, run: Run, rows: inputs.Inputs, held: ExitStack) -> Path:
    """Lock the folder, refuse it if an input has changed, and only then write to it."""
    c, out = run.config, folder.make(given)
    held.enter_context(storage.locked(out / ".lock", out))
    folder.check(given)  # again, now that nobody else can get in
    hashes = {"problems": storage.digest(run.problems), "policy": models.fingerprint(str(c.policy))}
    hashes |= {name: storage.digest(part) for name, part in rows.items() if name != "data"}
    hashes["chat_template"] = storage.digest([run.policy.tokenizer.chat_template])
    if run.rm:
        hashes["reward_model"] = models.fingerprint(str(c.reward_model))
    if run.helper and c.assistant and c.assistant != c.policy:
        is_served = assistant.is_url(c.assistant)
        hashes["assistant"] = getattr(run.helper, "model", "") if is_served else models.fingerprint(c.assistant)
    folder.check_hashes(c, out, hashes)
    folder.check_rules(c, out, run.rule, run.grade)

    if c.allow_changed:
        runlog.regrade(out, c.task, run.held_out, run.rule, run.grade)
    version = None if given.policy else config.stored(out).get("task_version") or toy.VERSIONS[c.task]
    from_program = run.rule is not verifier.check and not c.rule
    notes = {"task_version": version, "rule_from_program": from_program, "inputs": inputs.copy_name(c)}
    folder.write_settings(given, out, hashes, notes)
    inputs.write_copy(out / str(notes["inputs"]), rows)
    if not (given.policy or (out / "task").exists()):  # the cache may be cleared, and another CPU builds other weights
        with storage.atomic_folder(out / "task") as scratch:
            shutil.copytree(Path(str(c.policy)).parent, scratch, dirs_exist_ok=True)
    return out


# ---- What the run makes for itself


def _complete(given: Config, run: Run, out: Path) -> None:
    """Make what the run still lacks, in its folder: labelled completions, an RM fitted to them, and a judge."""
    c, recipe = run.config, out / "rm_recipe"
    if inputs.needs_labels(c):
        made = [recipe / "model"] * (not run.rm) + [recipe / "labelled.jsonl"] * (not run.labelled)
        if runtime.on_main(lambda: storage.checkpoints(out) and not all(path.exists() for path in made)):
            raise ValueError(f"cannot resume {out}: {recipe} is gone or incomplete, and it set the rewards")
        examples = run.labelled or _sample_and_label(run, str(given.policy), recipe)
        run.labelled, validation = data.split_by_question(examples, VALIDATION, c.seed)
        if not run.labelled:
            raise ValueError("the labelled completions are all of one question, which leaves none to train on")
        run.rm_held_out = run.rm_held_out or validation[:1000]
        if not run.rm:
            if not runtime.on_main((recipe / "model").exists):
                _fit_reward_model(c, run.labelled, validation, recipe)
            runtime.on_main(lambda: storage.remove_folder(recipe / "checkpoints"))
            _add_reward_model(run, str(recipe / "model"))
    if c.reward == "cooper" and (c.mine_negatives or run.rule is not verifier.check):
        run.judge = _judge_of(run, out, [])

    def pin() -> None:
        weights = [models.fingerprint(str(recipe / "model"))] if (recipe / "model").exists() else []
        folder.pin(c, out, {"rm_recipe": storage.digest([*storage.read_examples(recipe / "labelled.jsonl"), *weights])})

    runtime.on_main(pin)


def _fit_reward_model(c: Config, training: list[Example], validation: list[Example], recipe: Path) -> None:
    base = str(c.rm_base or c.policy)
    torch.manual_seed(c.seed)  # for the new head
    rm = models.reward_model(base, c.micro_batch_tokens, c.precision, c.lora, new_head=True)
    runtime.on_main(lambda: folder.pin(c, recipe.parent, {"rm_base": models.fingerprint(base)}))
    if c.activation_checkpointing:
        models.checkpoint_activations(rm.model)
    size = min(128, max(16, len(training + validation) // 128))  # a small set needs steps more than it needs size
    rm_recipe.fit(rm, training, c.rm_fit_epochs, size, c.rm_fit_lr, c.seed, recipe)
    runtime.on_main(lambda: storage.export(rm.model, rm.tokenizer, recipe / "model"))
    rm_recipe.report_accuracy(rm, validation)


def _sample_and_label(run: Run, name: str, recipe: Path) -> list[Example]:
    """Completions of the starting policy on training problems. Several for each, so that the RM must read them."""
    c = run.config
    completions, labelled, finished = recipe / "completions.jsonl", recipe / "labelled.jsonl", recipe / ".labelled"
    if not runtime.on_main(finished.exists):
        runtime.say(f"sampling and labelling {c.rm_samples} completions for the reward model, into {recipe}")
        runtime.on_main(lambda: recipe.mkdir(exist_ok=True))
        order = runtime.rng(c.seed, "recipe").sample(run.problems, len(run.problems))
        asked = [order[i // 4 % len(order)] for i in range(c.rm_samples)]
        rm_recipe.collect(completions, run.policy, name, asked, c.sampling(), c.seed)
        unlabelled = runtime.on_main(lambda: storage.read_examples(completions))
        judge = _judge_of(run, recipe.parent, unlabelled)
        is_first_try = not runtime.on_main(labelled.exists)
        rm_recipe.label(labelled, unlabelled, judge, run.rule, c.sample_batch, c.judge_settles)
        if judge and is_first_try and (failed := runtime.total(judge.failures)):
            raise ConnectionError(f"the judge's server failed on {failed:.0f} rows, which get one more try")
        runtime.on_main(finished.touch)

    examples = runtime.on_main(lambda: storage.read_examples(labelled))
    correct = sum(bool(example.label) for example in examples)
    cause = "the policy gives too few correct answers" if 5 * correct <= len(examples) else "there are too few labels"
    count = f"{correct} of {len(examples)} labelled completions are correct"
    advice = f"Read {completions}; then try more --rm-samples, --prompt-template, --max-new-tokens or easier --data"
    if correct == 0:
        raise ValueError(f"{cause} to learn from: {count}. {advice}")
    if correct < FEW:
        runtime.say(f"warning: {cause} to learn much from: {count}. {advice}")
    return examples


def _judge_of(run: Run, out: Path, examples: list[Example]) -> assistant.Assistant | None:
    """The assistant, if it passes its one trial in the run: on these completions, or else on fresh ones."""
    c, trial = run.config, out / "judge.json"
    if not (run.helper and c.rm_judge):
        return None
    if not runtime.on_main(trial.exists):
        asked = [] if examples else runtime.my_share(runtime.rng("trial").choices(run.problems, k=64))
        questions, systems = [p.question for p in asked], [p.system for p in asked]
        groups = grpo.rollout(run.policy, questions, 2, c.sampling(), c.seed, systems)
        fresh = [Example(p.question, p.reference, t) for p, g in zip(asked, groups, strict=True) for t in g.texts]
        passed = assistant.passes_trial(run.helper, examples + runtime.gather(fresh), run.rule)
        runtime.on_main(lambda: storage.write_log(trial, [{"trusted": passed}]))
    if runtime.on_main(lambda: storage.read_json(trial))["trusted"]:
        return run.helper
    runtime.say("note: the assistant is too weak a judge, so only the rule's verdicts count")
    return None
