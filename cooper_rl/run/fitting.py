"""What a run makes for itself if it is not given: labelled completions, and a reward model (RM) fitted to them.

These lie in OUT/rm_recipe, and whether the judge passed its check in OUT/judge.json. All of them follow from the rule's
verdicts, so all are made again when the rule changes.
"""

from pathlib import Path

from cooper_rl import data, migrate, models, runtime, storage
from cooper_rl.assistant import Assistant, judging
from cooper_rl.reward_model import augment, recipe
from cooper_rl.run import inputs, preflight, resume
from cooper_rl.run.state import Run
from verify_rm import Example

VALIDATION = 0.05  # share of the labelled questions that fitting leaves out, to measure the RM on
SPLIT_SEED = 1  # under seed 0, the questions with the lowest hashes are already held out from both models
MOST_VALIDATION = 1000  # completions on which every evaluation measures the RM
SAMPLES_PER_PROBLEM = 4  # so that the RM cannot guess a label from the question alone
FEW = 50  # right completions that are too few to learn much from


def discard_if_stale(run: Run, record: resume.Record) -> None:
    """If the rule has changed its verdict on a labelled completion, set aside what was derived from the labels.

    `recipe.label` then labels those completions again. Only rank 0 calls this.
    """
    out, folder = record.out, record.out / "rm_recipe"
    is_under_way = resume.steps_done(out) > 0
    if is_under_way and run.rule.is_maths and not resume.allows(run.config, "rule"):
        return  # an upgrade of the maths rule does not replace the RM of a run that is under way
    if stale := recipe.stale_labels(folder / "labelled.jsonl", run.rule):
        if is_under_way:
            record.refuse_unless_allowed(
                "rule", f"the verdicts of --rule have changed, on {len(stale)} labelled completions"
            )
        record.pin(rm_recipe=None)
        if (folder / "model").exists():
            (folder / "model").rename(storage.free_name(folder / "model-of-earlier-rule"))
        storage.remove_folder(folder / "checkpoints")
        (out / "judge.json").unlink(missing_ok=True)
        (folder / ".labelled").unlink(missing_ok=True)


def trusted_judge(run: Run, out: Path, checks: preflight.Preflight) -> Assistant | None:
    """The assistant, if it passes the judge's check. A run makes that check once."""
    verdict = out / "judge.json"
    if not (run.assistant and run.config.rm_judge):
        return None
    if not runtime.on_main(verdict.exists):
        passed = judging.passes_check(run.assistant, checks.sample, run.rule)
        runtime.on_main(lambda: storage.write_log(verdict, [{"trusted": passed}]))
    if runtime.on_main(lambda: storage.read_json(verdict))["trusted"]:
        return run.assistant
    runtime.say("note: the assistant did not pass as a judge, so only the rule's verdicts count")
    return None


def complete(run: Run, record: resume.Record, judge: Assistant | None) -> None:
    """Give the run its labelled completions and its RM, making whichever it lacks."""
    c, folder = run.config, record.out / "rm_recipe"
    if c.needs_labels:
        runtime.on_main(lambda: _check_nothing_is_gone(run, record))
        examples = run.labelled or _sample_and_label(run, folder, judge, str(record.saved["policy"]))
        if runtime.on_main(lambda: record.saved["rm_split"]) == "hash":
            run.labelled, validation = data.split_by_question(examples, VALIDATION, SPLIT_SEED)
        else:
            run.labelled, validation = migrate.split_by_position(examples, VALIDATION, c.seed)
        if not run.labelled:
            raise ValueError("the labelled completions are all of one question, which leaves none to train on")
        if not c.rm_eval_data:
            run.rm_held_out = (validation + run.rm_held_out)[:MOST_VALIDATION]
        count, rng = round(c.move_references * len(run.labelled)), runtime.rng(c.seed, "references")
        sampled = runtime.on_main(lambda: storage.read_examples(folder / "completions.jsonl")) or run.labelled
        run.labelled += augment.with_references_moved(
            data.without_questions_of(sampled, validation), run.rule, count, rng
        )
        if not run.rm:
            if not runtime.on_main((folder / "model").exists):
                _fit_reward_model(run, record, validation)
            runtime.on_main(lambda: storage.remove_folder(folder / "checkpoints"))
            run.rm = models.reward_model_to_train(str(folder / "model"), c, new_head=False)
    run.rm_held_out = inputs.unseen_by([c.reward_model, c.rm_base], run.rm_held_out)  # `eval_rm_count` has their number
    runtime.on_main(lambda: record.pin(rm_recipe=_digest_of(folder)))


def _digest_of(folder: Path) -> str:
    weights = [models.fingerprint(str(folder / "model"))] if (folder / "model").exists() else []
    return storage.digest([*storage.read_examples(folder / "labelled.jsonl"), *weights])


def _check_nothing_is_gone(run: Run, record: resume.Record) -> None:
    folder = record.out / "rm_recipe"
    is_whole = (run.rm or (folder / "model").exists()) and (run.labelled or (folder / "labelled.jsonl").exists())
    is_being_remade = record.saved.get("rm_recipe_sha256", "") is None
    if resume.steps_done(record.out) and not (is_whole or is_being_remade):
        raise ValueError(f"cannot resume {record.out}: {folder} is gone or incomplete, and it set the rewards")


def _sample_and_label(run: Run, folder: Path, judge: Assistant | None, policy_name: str) -> list[Example]:
    """Labelled completions of the starting policy, on training problems."""
    c = run.config
    completions, labelled, finished = folder / "completions.jsonl", folder / "labelled.jsonl", folder / ".labelled"
    if not runtime.on_main(finished.exists):
        runtime.say(f"sampling and labelling {c.rm_samples} completions for the reward model, into {folder}")
        runtime.on_main(lambda: folder.mkdir(exist_ok=True))
        order = runtime.rng(c.seed, "recipe").sample(run.problems, len(run.problems))
        asked = [order[i // SAMPLES_PER_PROBLEM % len(order)] for i in range(c.rm_samples)]
        recipe.collect(completions, run.policy, policy_name, asked, c.sampling(), c.seed)
        unlabelled = runtime.on_main(lambda: storage.read_examples(completions))
        is_first_try = not runtime.on_main(labelled.exists)
        recipe.label(labelled, unlabelled, judge, run.rule, c.sample_batch, c.judge_settles)
        if judge and is_first_try and (failed := runtime.total([judge.failures])[0]):
            raise ConnectionError(f"the judge's server failed on {failed:.0f} rows, which get one more try")
        runtime.on_main(finished.touch)

    examples = runtime.on_main(lambda: storage.read_examples(labelled))
    correct = sum(bool(example.label) for example in examples)
    count = f"{correct} of {len(examples)} labelled completions are correct"
    advice = f"Read {completions}; then try a --rule, more --rm-samples or --max-new-tokens, or a --prompt-template"
    if correct == 0:
        raise ValueError(f"there are too few correct answers to learn from: {count}. {advice}")
    if correct < FEW:
        runtime.say(f"warning: there are too few correct answers to learn much from: {count}. {advice}")
    return examples


def _fit_reward_model(run: Run, record: resume.Record, validation: list[Example]) -> None:
    c, folder = run.config, record.out / "rm_recipe"
    base = str(c.rm_base or c.policy)
    rm = models.reward_model_to_train(base, c, new_head=True)
    runtime.on_main(lambda: record.pin(rm_base=models.fingerprint(base)))
    # Aim for 128 steps an epoch, since a small set needs many steps more than it needs large batches.
    batch_size = min(max(len(run.labelled + validation) // 128, 16), 128)
    recipe.fit(rm, run.labelled, c.rm_fit_epochs, batch_size, c.rm_fit_lr, c.seed, folder)
    notes = {"questions": inputs.questions_learnt(base, run.labelled)}
    runtime.on_main(lambda: storage.export(rm.model, rm.tokenizer, folder / "model", notes))
    recipe.report_check(rm, validation, run.rule)
