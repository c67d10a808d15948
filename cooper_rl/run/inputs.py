"""A run's rows: what it trains on, and what it holds out from both models. Its folder keeps a copy of them."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import grpo
from cooper_rl import config, data, migrate, pretrained, rules, runtime, storage, toy
from cooper_rl.config import Config, Values
from cooper_rl.data import Problem, columns, files, splits
from cooper_rl.rules import Rule
from verify_rm import Example

Inputs = dict[str, list]  # by setting: data, eval_data, rm_data and rm_eval_data
_PATHS = "policy reward_model rm_base assistant data eval_data rm_data rm_eval_data rule eval_rule".split()

# In this file, `saved` is the config.json of the run that is being resumed. It is empty for a new run.

# ---- Finding the files


def with_paths(c: Config, saved: Values) -> Config:
    """`c` with paths that lead to the run's files, from whichever folder it is resumed."""
    paths: Values = {name: find(getattr(c, name), Path(str(c.out)), saved) for name in _PATHS if saved}
    return replace(c, **paths)


def with_built_in_task(c: Config, saved: Values) -> Config:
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
    return pretrained.TRUTH if task == "pretrained" else rules.TRUTH


def find(value: str | None, out: Path, saved: Values) -> str | None:
    """A stored path may be relative to the folder in which the run began. That folder may have moved with the run."""
    homes = [Path(out, home).resolve() for home in saved["started_in"]]
    return next((str(home / value) for home in homes if value and (home / value.split(":")[0]).exists()), value)


# ---- Reading them


def read(c: Config, saved: Values, rule: Rule, grader: Rule) -> Inputs:
    """A resumed run takes its own copy of the rows while its files are unchanged, however those are read today."""
    if saved and saved["columns"] == c.columns and (rows := _read_copy(Path(str(c.out), copy_name(c)))):
        return rows
    problems = data.load_problems(str(c.data), c.columns, "train", maths=rule.is_maths)
    rows = labelled(c, rule)
    trained = set().union(*map(trained_questions, [c.policy, c.reward_model, c.rm_base]))
    if c.eval_data:
        reserved = with_columns_that_fit(data.load_problems, c.eval_data, c.columns, split="test", maths=rule.is_maths)
        unseen = [problem for problem in reserved if splits.question_hash(problem.question) not in trained]
        held_out = _report_dropped(
            reserved, unseen, "questions cannot be held out, since a given model was trained on them"
        )
        held_out = list({problem.question: problem for problem in held_out}.values())
    else:
        problems, reserved = _hold_out(c, saved, problems, trained)
        held_out = list({problem.question: problem for problem in reserved}.values())[: c.eval_problems]

    why = "are also held out, for the policy or in --rm-eval-data"
    elsewhere = (reserved if c.eval_data else []) + rows["rm_eval_data"]
    problems = _report_dropped(problems, splits.without_questions_of(problems, elsewhere), f"training problems {why}")
    if rows["rm_data"]:
        kept = splits.without_questions_of(rows["rm_data"], reserved + rows["rm_eval_data"])
        rows["rm_data"] = _report_dropped(rows["rm_data"], kept, f"completions in --rm-data {why}")
    return {"data": rule.adapt(problems), "eval_data": grader.adapt(held_out)} | rows


def labelled(c: Config, rule: Rule) -> Inputs:
    def load(source: str | None, split: str) -> list[Example]:
        if not source:
            return []
        return rule.adapt(
            with_columns_that_fit(data.load_examples, source, c.columns, split=split, maths=rule.is_maths)
        )

    return {"rm_data": load(c.rm_data, "train") if c.needs_labels else [], "rm_eval_data": load(c.rm_eval_data, "test")}


def with_columns_that_fit(load: Callable[..., list], source: str, flag: str, **options: object) -> list:
    """Load with a --columns that was written for --data. A file that lacks those columns is read by the usual names."""
    with suppress(files.NoColumn):
        return load(source, flag, **options)
    of_labels = [f"{role}={name}" for role, name in columns.parse(flag).items() if role in ("completion", "label")]
    return load(source, ",".join(of_labels), **options)


def _hold_out(c: Config, saved: Values, problems: list[Problem], trained: set[str]) -> tuple[list, list]:
    """Training and held-out problems. The held-out ones are in the order of their hashes, which no shuffle changes."""
    if saved and (before := _latest_copy(Path(str(c.out)), saved)):  # the file has changed: keep the same questions
        questions = {splits.normalised(problem.question) for problem in before["eval_data"]}
        held_out = [problem for problem in problems if splits.normalised(problem.question) in questions]
        training = [problem for problem in problems if splits.normalised(problem.question) not in questions]
        held_out = held_out or before["eval_data"]
    else:
        training, held_out = data.split_by_question(problems, c.eval_share, trained=trained)
    if not held_out:
        raise ValueError("no question can be held out, since a given model was trained on them all: add --eval-data")
    if not training:
        raise ValueError(f"no question of {c.data} is left to train on: it needs more, or a lower --eval-share")
    return training, sorted(held_out, key=lambda problem: (splits.question_hash(problem.question), problem.question))


def trained_questions(model: str | None) -> set[str]:
    """The hashes of the questions that a model was trained on: from its folder, or else from the run that holds it."""
    if (recorded := storage.trained_questions(model)) or not (model and Path(model).is_dir()):
        return recorded
    run = Path(model).resolve().parent
    rows = _latest_copy(run, config.read_stored(run)) if (run / "metrics.jsonl").exists() else {}
    return {splits.question_hash(row.question) for row in rows.get("data", []) + rows.get("rm_data", [])}


def questions_learnt(start: str | None, rows: Sequence[Problem | Example]) -> list[str]:
    """The record for a model that began as `start` and was trained on `rows`. No later run holds these out."""
    return sorted(trained_questions(start) | {splits.question_hash(row.question) for row in rows})


def fits(c: Config, policy: grpo.LanguageModel) -> Callable[[Problem], bool]:
    return lambda problem: len(policy.encode(problem.question, problem.system)) <= _prompt_limit(c, policy)


def _prompt_limit(c: Config, policy: grpo.LanguageModel) -> int:
    return min(c.max_prompt_tokens, policy.context - c.max_new_tokens)


def short_enough(c: Config, policy: grpo.LanguageModel, problems: list[Problem], kind: str) -> list[Problem]:
    limit = _prompt_limit(c, policy)
    why = f"{kind} problems have over {limit} prompt tokens (see --max-prompt-tokens and --max-new-tokens)"
    return _report_dropped(problems, list(filter(fits(c, policy), problems)), why)


def to_evaluate(c: Config, policy: grpo.LanguageModel, held_out: list[Problem]) -> list[Problem]:
    held_out = short_enough(c, policy, held_out, "held-out")
    return runtime.rng("held out").sample(held_out, min(len(held_out), c.eval_problems))


def held_out_of(out: Path, saved: Values, policy: grpo.LanguageModel) -> list[Problem]:
    """The problems on which the run in `out` was evaluated."""
    c = replace(config.from_stored(saved), out=str(out))
    if rows := _latest_copy(out, saved):
        return to_evaluate(c, policy, rows["eval_data"])
    _, held_out = migrate.problems(saved, with_built_in_task(with_paths(c, saved), saved), not c.rule, fits(c, policy))
    return to_evaluate(c, policy, held_out)


def _report_dropped(rows: list, kept: list, why: str) -> list:
    if not kept:
        raise ValueError(f"none are left: {len(rows)} {why}")
    if len(kept) < len(rows):
        runtime.say(f"dropped: {len(rows) - len(kept)} {why}")
    return kept


# ---- The run's copy of its rows


def copy_name(c: Config) -> str:
    """The copy is named after the contents of the files that it was read from."""
    sources = filter(None, [c.data, c.eval_data, c.rm_data, c.rm_eval_data])
    paths = [Path(source.split(":")[0]).expanduser() for source in sources]  # a hub name is no path, and adds nothing
    contents = [file for path in paths for file in [path, *sorted(path.rglob("*"))] if file.is_file()]
    return f"inputs-{storage.digest_of_files(contents)[:12]}.json"


def write_copy(path: Path, rows: Inputs) -> None:
    storage.write_log(path, [{name: list(map(asdict, part)) for name, part in rows.items()}])


def _latest_copy(out: Path, saved: Values) -> Inputs:
    copies = sorted(out.glob(saved.get("inputs", "inputs-*.json")), key=os.path.getmtime)
    return _read_copy(copies[-1]) if copies else {}


def _read_copy(path: Path) -> Inputs:
    stored = storage.read_json(path).items()
    return {name: [(Example if "rm_" in name else Problem)(**row) for row in rows] for name, rows in stored}
