"""From settings to a run that is ready for its first step, or for its next one."""

import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch

import grpo
import verifier
from cooper_rl import assistant, cli, config, cooper, migrate, models, rules, runtime, storage, toy
from cooper_rl.run import fitting, inputs, preflight, provenance, resume
from cooper_rl.run.log import RunLog, regrade
from cooper_rl.run.state import Run


@contextmanager
def opened(
    given: config.Config, rule: rules.Function = verifier.check, write_negatives: Callable | None = None
) -> Iterator[tuple[Run, RunLog]]:
    """`loaded` and `get_ready` in one, for a loop of your own. Pass `write_negatives` to have that function tried."""
    with loaded(given, rule) as (run, log):
        get_ready(run, log, write_negatives)
        yield run, log


@contextmanager
def loaded(given: config.Config, rule: rules.Function = verifier.check) -> Iterator[tuple[Run, RunLog]]:
    """A new or resumed run with its data and its given models, and its log. An error within the block saves."""
    provenance.source_hash()  # now, before an edit can come between the code that runs and the code on the disk
    runtime.start_processes()
    saved = runtime.on_main(lambda: resume.check_folder(given))
    preflight.check_device(given, saved)
    c = inputs.with_paths(given, saved)
    loaded_rule = rules.load(c.rule) if rule is verifier.check else rules.Rule(rule)
    with ExitStack() as stack:
        # Tiny models gain little from more threads, and their results would vary with the count.
        if not c.policy and c.task != "pretrained":
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        run, rows = _load(inputs.with_built_in_task(c, saved), saved, loaded_rule)
        record = runtime.on_main(lambda: _claim_folder(given, run, rows, stack))
        runtime.say(f"writing to {record.out}")
        log = RunLog(run, record)
        with runtime.handling([signal.SIGTERM], signal.default_int_handler), log.saving_on_error():  # SIGTERM as Ctrl-C
            yield run, log


def get_ready(run: Run, log: RunLog, write_negatives: Callable | None = cooper.write_negatives) -> None:
    """The quick checks, the long work of fitting an RM, the check of that RM, and then any checkpoint."""
    c, record, checks = run.config, log.record, preflight.Preflight(run)
    is_before_step_1 = not runtime.on_main(lambda: resume.steps_done(record.out))
    runtime.on_main(lambda: fitting.discard_if_stale(run, record))
    judges_in_stage_2 = c.reward == "cooper" and (c.mine_negatives or not run.rule.is_maths)
    judges_labels = c.needs_labels and not run.labelled
    judge = fitting.trusted_judge(run, record.out, checks) if judges_in_stage_2 or judges_labels else None
    run.judge = judge if judges_in_stage_2 else None
    if is_before_step_1 and write_negatives:
        checks.try_negatives(write_negatives)
    fitting.complete(run, record, judge)
    if is_before_step_1:
        checks.check_reward_model(record.out)
    cooper.add_optimizers(run, models.Optimizer)
    log.restore()


# ---- Loading what the settings name


def _load(c: config.Config, saved: config.Values, rule: rules.Rule) -> tuple[Run, inputs.Inputs]:
    """The quick checks come first. Nothing is written."""
    c = replace(c, micro_batch_tokens=runtime.token_budget(c.micro_batch_tokens))
    grader = rules.load(c.eval_rule) if c.eval_rule else rule
    rows = inputs.read(c, saved, rule, grader) if saved.get("run_format", 3) >= 3 else {}  # see `migrate.problems`
    may_judge = c.rm_judge and (c.reward == "cooper" or (c.needs_labels and not c.rm_data))
    assistant_name = c.assistant if c.source_of_negatives == "assistant" or may_judge else None
    preflight.check_capacity(c, assistant_name)

    policy, ref_policy = _load_policy(c)
    if not rows:
        training, held_out = migrate.problems(saved, c, rule.is_maths, inputs.fits(c, policy))
        rows = {"data": training, "eval_data": held_out} | inputs.labelled(c, rule)
    run = Run(
        config=c,
        problems=inputs.short_enough(c, policy, rows["data"], "training"),
        rule=rule,
        policy=policy,
        ref_policy=ref_policy,
        rm=models.reward_model_to_train(c.reward_model, c, False) if c.reward_model and c.reward != "rule" else None,
        assistant=_load_assistant(c, assistant_name, ref_policy) if assistant_name else None,
        held_out=inputs.to_evaluate(c, policy, rows["eval_data"]),
        rm_held_out=rows["rm_eval_data"] or rows.get("rm_reserved", [])[: fitting.MOST_VALIDATION],
        labelled=rows["rm_data"],
        grader=grader,
    )
    if runtime.device().type == "cuda" and not c.plain_update:  # on a CPU, the system would kill the process
        preflight.try_a_full_step(run)
    _introduce(run)
    return run, rows


def _load_policy(c: config.Config) -> tuple[models.FastModel, models.FastModel | None]:
    """The policy and the ref_policy. With LoRA, the ref_policy is the same weights without the adapters."""
    ref_policy: models.FastModel | None
    if c.lora:
        torch.manual_seed(c.seed)
        ref_policy = models.language_model(str(c.policy), c.precision, c.sampler, frozen=True)
        policy = models.with_adapters(ref_policy, c.lora)
    else:
        policy = models.language_model(str(c.policy), c.precision, c.sampler)
        ref_policy = models.language_model(str(c.policy), c.precision, c.sampler) if c.beta > 0 else None
    if c.activation_checkpointing:
        models.checkpoint_activations(policy.model)
    policy.prompting = c.prompting()
    return policy, ref_policy


def _load_assistant(c: config.Config, name: str, ref_policy: models.FastModel | None) -> assistant.Assistant:
    longest_reply = max(2 * c.max_new_tokens, 64)  # a rewrite is about as long as its positive
    if cli.is_url(name):
        loaded = assistant.load(name, longest_reply + 2048)  # some servers reason although they are asked not to
        if c.source_of_negatives == "assistant" and (tokens := c.max_prompt_tokens + 2 * c.max_new_tokens) > 4000:
            loaded.check_context(tokens)  # type: ignore[attr-defined]
    else:
        shared = ref_policy if name == c.policy else None
        lm = shared or models.language_model(name, c.precision, c.sampler, frozen=True)
        loaded = assistant.Assistant(lm, longest_reply, c.sample_batch)
    loaded.rewrite_prompt, loaded.stop = c.rewrite_prompt, c.stop
    return loaded


def _introduce(run: Run) -> None:
    c, policy, first = run.config, run.policy, run.problems[0]
    kernel = grpo.grpo_loss.backend(runtime.device()) if policy.plain_head and not c.plain_update else "unfused"
    where = f"{runtime.world_size()} x {runtime.device().type}, {policy.dtype}; loss: {kernel}"
    runtime.say(f"reward: {c.reward}; {len(run.problems)} problems, {len(run.held_out)} held out; {where}")
    prompt = policy.decode_raw(policy.encode(first.question, first.system)).replace("\n", "\n  ")
    runtime.say(f"the first problem, as the policy sees it:\n  {prompt}\nits reference: {first.reference[:300]}")
    departures = config.departures(c) or ["none"]
    runtime.say("\n  ".join(["departures from the paper's method and the authors' example:", *departures]))


# ---- The run's folder


def _claim_folder(given: config.Config, run: Run, rows: inputs.Inputs, stack: ExitStack) -> resume.Record:
    """Lock the folder, refuse it if an input has changed, and only then write to it."""
    c, out = run.config, resume.make_folder(given)
    stack.enter_context(storage.locked(out))
    record = resume.Record(c, out, resume.check_folder(given))  # checked again, now that no other run can get in
    hashes = _input_hashes(run, rows)
    record.check_hashes(hashes)
    record.check_rules(run.rule, run.grader)

    if c.allow_changed or record.rules_changed:
        regrade(out, c.task, run.held_out, run.rule, run.grader)
    notes = {
        "task_version": None if given.policy else record.saved.get("task_version") or toy.VERSIONS[c.task],
        "rule_from_program": not run.rule.is_maths and not c.rule,
        "inputs": inputs.copy_name(c),
        "device": runtime.device().type,
        "rm_split": record.saved.get("rm_split") if record.saved else "hash",
    }
    record.write(given, hashes, notes)
    storage.write_log(out / str(notes["inputs"]), [{name: list(map(asdict, part)) for name, part in rows.items()}])
    if not (given.policy or (out / "task").exists()):  # the cache may be cleared, and another CPU builds other weights
        with storage.atomic_folder(out / "task") as scratch:
            shutil.copytree(Path(str(c.data)).parent, scratch, dirs_exist_ok=True)
    return record


def _input_hashes(run: Run, rows: inputs.Inputs) -> dict[str, str]:
    c = run.config
    hashes = {"problems": storage.digest(run.problems), "policy": models.fingerprint(str(c.policy))}
    hashes |= {name: storage.digest(part) for name, part in rows.items() if name.endswith("_data")}
    hashes["chat_template"] = storage.digest([run.policy.tokenizer.chat_template])
    if run.rm:
        hashes["reward_model"] = models.fingerprint(str(c.reward_model))
    if run.assistant and c.assistant and c.assistant != c.policy:
        hashes["assistant"] = run.assistant.model if cli.is_url(c.assistant) else models.fingerprint(c.assistant)
    return hashes
