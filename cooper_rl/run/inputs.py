"""A run's rows: what it trains on, and what it holds out from both models. Its folder keeps a copy of them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import grpo
from cooper_rl import config, data, migrate, rules, runtime, storage, toy
from cooper_rl.data import Problem, columns, files, splits
from verify_rm import Example

# By setting: data, eval_data, rm_data and rm_eval_data. Then "reserved", all problems that were ever held out, whether
# or not they are evaluated, and "rm_reserved", the completions in --rm-data of those problems.
Inputs = dict[str, list]
_PATHS = "policy reward_model rm_base assistant data eval_data rm_data rm_eval_data rule eval_rule".split()
WAS_TRAINED = "since a model was trained on them"

# In this file, `saved` is the config.json of the run that is being resumed. It is empty for a new run.

# ---- Finding the files


def with_paths(c: config.Config, saved: config.Values) -> config.Config:
    """`c` with paths that lead to the run's files, from whichever folder it is resumed."""
    paths: config.Values = {name: find(getattr(c, name), Path(str(c.out)), saved) for name in _PATHS if saved}
    return replace(c, **paths)


def with_built_in_task(c: config.Config, saved: config.Values) -> config.Config:
    """`c` with the files of its built-in task, if it has no --policy. They are built on first use."""
    if c.policy:
        return c
    folder = Path(str(c.out), "task")
    if not (saved and folder.exists()):
        folder = toy.build(c.task, c.seed, saved.get("task_version"))
    own = {path.stem: str(path) for path in folder.iterdir()}  # not every task has every file
    return replace(
        c,
        policy=own.get("policy", config.SMALL_POLICY),
        reward_model=c.reward_model or (None if c.rm_base else own["reward_model"]),
        data=own["train"],
        eval_data=c.eval_data or own["test"],
        rm_data=c.rm_data or own.get("rm_train"),
        rm_eval_data=c.rm_eval_data or own.get("rm_test"),
        eval_rule=c.eval_rule or truth_of(c.task),
    )


def truth_of(task: str) -> str:
    """The --eval-rule of a built-in task."""
    return f"{toy.__file__}:is_the_number" if task == "pretrained" else rules.TRUTH


def find(value: str | None, out: Path, saved: config.Values) -> str | None:
    """A stored path may be relative to the folder in which the run began. That folder may have moved with the run."""
    homes = [Path(out, home).resolve() for home in saved["started_in"]]
    return next((str(home / value) for home in homes if value and (home / files.parts_of(value)[0]).exists()), value)


# ---- Reading them


def read(c: config.Config, saved: config.Values, rule: rules.Rule, grader: rules.Rule) -> Inputs:
    """A resumed run takes its own copy of the rows while its files are unchanged, however those are read today."""
    if saved and saved["columns"] == c.columns and (rows := _read_copy(Path(str(c.out), copy_name(c)))):
        return rows
    problems = data.load_problems(str(c.data), c.columns, "train", maths=rule.is_maths)
    rows, before = labelled(c, rule), _earlier_rows(Path(str(c.out)), saved) if saved else {}
    models = [c.policy, c.reward_model, c.rm_base]
    if c.eval_data:
        reserved = with_columns_that_fit(data.load_problems, c.eval_data, c.columns, split="test", maths=rule.is_maths)
        unseen = data.without_questions_of(unseen_by(models, reserved), before.get("data", []))
        held_out = _distinct(data.report_dropped(reserved, unseen, f"questions cannot be held out, {WAS_TRAINED}"))
    else:
        held_out, reserved = _hold_out(c, before, problems, models)
    reserved = list(dict.fromkeys(reserved + before.get("reserved", [])))

    why = "are held out, for the policy or in --rm-eval-data"
    training = data.without_questions_of(data.without_questions_of(problems, reserved), rows["rm_eval_data"])
    if c.eval_data or rows["rm_eval_data"] or before or not training:
        data.report_dropped(problems, training, f"problems of --data {why}")
    if completions := rows["rm_data"]:
        kept = data.without_questions_of(data.without_questions_of(completions, reserved), rows["rm_eval_data"])
        rows["rm_data"] = data.report_dropped(completions, kept, f"completions in --rm-data {why}")
        rows["rm_reserved"] = data.without_questions_of(completions, kept)
    return {"data": rule.adapt(training), "eval_data": grader.adapt(held_out), "reserved": reserved} | rows


def labelled(c: config.Config, rule: rules.Rule) -> Inputs:
    def load(source: str, split: str) -> list[Example]:
        return rule.adapt(
            with_columns_that_fit(data.load_examples, source, c.columns, split=split, maths=rule.is_maths)
        )

    return {
        "rm_data": load(c.rm_data, "train") if c.rm_data and c.needs_labels else [],
        "rm_eval_data": load(c.rm_eval_data, "test") if c.rm_eval_data else [],
    }


def with_columns_that_fit(load: Callable[..., list], source: str, flag: str, **options: object) -> list:
    """Load with a --columns that was written for --data. A file that lacks those columns is read by the usual names."""
    with suppress(files.NoColumn):
        return load(source, flag, **options)
    of_labels = [f"{role}={name}" for role, name in columns.parse(flag).items() if role in ("completion", "label")]
    return load(source, ",".join(of_labels), **options)


def _hold_out(
    c: config.Config, before: Inputs, problems: list[Problem], models: Sequence[str | None]
) -> tuple[list, list]:
    """The problems to evaluate on, in the order of their hashes, which no shuffle changes; and all held out."""
    hashes = {splits.question_hash(p.question) for p in problems}
    trained = hashes - {splits.question_hash(p.question) for p in unseen_by(models, problems)}
    _, reserved = data.split_by_question(problems, c.eval_share, trained=trained)
    if not reserved:
        raise ValueError(f"no question can be held out, {WAS_TRAINED} all: add --eval-data")
    if not before:
        in_order = sorted(reserved, key=lambda problem: (splits.question_hash(problem.question), problem.question))
        return _distinct(in_order)[: c.eval_problems], reserved
    # The file has changed. Evaluation keeps its questions, and takes any corrected references.
    now = splits.matches(before["eval_data"], problems)
    held_out = [
        replace(old, reference=(new or old).reference) for old, new in zip(before["eval_data"], now, strict=True)
    ]
    # A new question is held out by its hash, or if it has the reference of one that is gone, which it may reword.
    gone = {problem.reference for problem in data.without_questions_of(before["reserved"], problems)}
    new, by_hash = data.without_questions_of(problems, before["data"]), set(reserved)
    return held_out, [problem for problem in new if problem in by_hash or problem.reference in gone]


def _distinct(problems: list[Problem]) -> list[Problem]:
    return list({problem.question: problem for problem in problems}.values())


def unseen_by(models: Sequence[str | None], rows: list) -> list:
    """The rows on whose question none of these models was trained, as far as their folders and their runs record it."""
    for model in filter(None, models):
        learnt = trained_questions(model)
        texts = [row for row in _rows_of_its_run(model) if splits.question_hash(row.question) in learnt]
        rows = data.without_questions_of(rows, texts)  # a hash alone cannot show a question in another wrapping
        rows = [row for row in rows if not (learnt and splits.question_hash(row.question) in learnt)]
    return rows


def trained_questions(model: str | None) -> set[str]:
    """The hashes of the questions that a model was trained on: from its folder, or else from the run that holds it."""
    recorded = storage.read_json(Path(model, "notes.json")).get("questions", []) if model else []
    return set(recorded) or {splits.question_hash(row.question) for row in _rows_of_its_run(model)}


def _rows_of_its_run(model: str | None) -> list:
    run = Path(model or "").resolve().parent
    is_in_a_run = model and Path(model).is_dir() and (run / "metrics.jsonl").exists()
    rows = _earlier_rows(run, config.read_stored(run)) if is_in_a_run else {}
    return rows.get("data", []) + rows.get("rm_data", [])


def questions_learnt(start: str | None, rows: Sequence[Problem | Example]) -> list[str]:
    """The record for a model that began as `start` and was trained on `rows`. No later run holds these out."""
    return sorted(trained_questions(start) | {splits.question_hash(row.question) for row in rows})


def fits(c: config.Config, policy: grpo.LanguageModel) -> Callable[[Problem], bool]:
    limit = min(c.max_prompt_tokens, policy.context - c.max_new_tokens)
    return lambda problem: len(policy.encode(problem.question, problem.system)) <= limit


def short_enough(c: config.Config, policy: grpo.LanguageModel, problems: list[Problem], kind: str) -> list[Problem]:
    why = f"{kind} problems have over {c.max_prompt_tokens} tokens (--max-prompt-tokens), or leave the answer no room"
    return data.report_dropped(problems, list(filter(fits(c, policy), problems)), why)


def to_evaluate(c: config.Config, policy: grpo.LanguageModel, held_out: list[Problem]) -> list[Problem]:
    held_out = short_enough(c, policy, held_out, "held-out")
    return runtime.rng("held out").sample(held_out, min(len(held_out), c.eval_problems))


def held_out_of(out: Path, policy: grpo.LanguageModel) -> list[Problem]:
    """The problems on which the run in `out` was evaluated."""
    saved = config.read_stored(out)
    c = replace(config.from_stored(saved), out=str(out))
    if rows := _earlier_rows(out, saved):
        return to_evaluate(c, policy, rows["eval_data"])
    _, held_out = migrate.problems(saved, with_built_in_task(with_paths(c, saved), saved), not c.rule, fits(c, policy))
    return to_evaluate(c, policy, held_out)


# ---- The run's copy of its rows


def copy_name(c: config.Config) -> str:
    """The copy is named after the contents of the files that it was read from."""
    sources = filter(None, [c.data, c.eval_data, c.rm_data, c.rm_eval_data])
    # A hub name is no path, and adds nothing.
    paths = [Path(files.parts_of(source)[0]).expanduser() for source in sources]
    contents = [file for path in paths for file in [path, *sorted(path.rglob("*"))] if file.is_file()]
    return f"inputs-{storage.digest_of_files(contents)[:12]}.json"


def _earlier_rows(out: Path, saved: config.Values) -> Inputs:
    """The run's latest rows. "data" and "reserved" also have those of its earlier copies. Empty if it has no copy."""
    copies = sorted(
        out.glob("inputs-*.json"), key=lambda path: (path.name == saved.get("inputs"), path.stat().st_mtime)
    )
    if not (every := list(map(_read_copy, copies))):
        return {}
    training = [row for rows in every for row in rows["data"]]
    return every[-1] | {"data": training, "reserved": [row for r in every for row in r.get("reserved", r["eval_data"])]}


def _read_copy(path: Path) -> Inputs:
    stored = storage.read_json(path).items()
    return {name: [(Example if "rm_" in name else Problem)(**row) for row in rows] for name, rows in stored}
