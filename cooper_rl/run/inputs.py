"""A run's rows: what it trains on, and what it holds out from both models. Its folder keeps a copy of them."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import grpo
import verifier
from cooper_rl import config, migrate, runtime, storage, toy
from cooper_rl.config import Config
from cooper_rl.data import problems as data
from cooper_rl.data.problems import Problem, Row
from verify_rm import Example

Inputs = dict[str, list]  # by setting: data, eval_data, rm_data and rm_eval_data
_PATHS = "policy reward_model rm_base assistant data eval_data rm_data rm_eval_data rule eval_rule".split()


def found(c: Config) -> Config:
    """`c` with paths that lead to the run's files, wherever it is resumed from."""
    saved = config.stored(c.out) if c.resume else {}
    paths: config.Values = {name: find(getattr(c, name), Path(str(c.out)), saved) for name in _PATHS if saved}
    return replace(c, **paths)


def located(c: Config) -> Config:
    """The same, with the files of a built-in task too."""
    c, saved = found(c), config.stored(c.out) if c.resume else {}
    if c.policy:
        return c
    folder = Path(str(c.out), "task")
    if not (saved and folder.exists()):
        folder = toy.build(c.task, c.seed, saved.get("task_version"))
    labelled = folder / "rm_train.jsonl"
    return replace(
        c,
        policy=str(folder / "policy"),
        reward_model=c.reward_model or (None if c.rm_base else str(folder / "reward_model")),
        data=str(folder / "train.jsonl"),
        eval_data=c.eval_data or str(folder / "test.jsonl"),
        rm_data=c.rm_data or (str(labelled) if labelled.exists() else None),
        rm_eval_data=c.rm_eval_data or str(folder / "rm_test.jsonl"),
        eval_rule=c.eval_rule or toy.TRUTH,
    )


def find(value: str | None, out: Path, saved: config.Values) -> str | None:
    """A stored setting may be a path from the folder in which its run began. That may have moved with the run."""
    homes = [Path(out, home).resolve() for home in saved["started_in"]]
    return next((str(home / value) for home in homes if value and (home / value.split(":")[0]).exists()), value)


def needs_labels(c: Config) -> bool:
    return (c.reward != "rule" and not c.reward_model) or (c.reward == "cooper" and c.replay > 0)


def read(c: Config, rule: verifier.Rule, grade: verifier.Rule) -> Inputs:
    """While its files are the same, a resumed run takes its copy of their rows: they may be read better now."""
    if c.resume and (rows := _read_copy(Path(str(c.out), copy_name(c)))):
        return rows
    maths = rule is verifier.check
    problems = data.load_problems(str(c.data), c.columns, "train", maths=maths)
    if c.eval_data:
        held_out = data.load_problems(c.eval_data, c.columns, "test", maths=maths)
    else:
        held_out = _hold_out(c, problems)
    held_out = list({p.question: p for p in _unseen_by_rm(c, held_out)}.values())
    rows = {"data": data.for_rule(rule, problems), "eval_data": data.for_rule(grade, held_out)} | labelled(c, rule)
    unseen = {data.gist(row.question) for row in rows["eval_data"] + rows["rm_eval_data"]}
    for name, kind in ("data", "training problems"), ("rm_data", "completions in --rm-data"):
        if rows[name]:
            why_not = f"{kind} are also held out, for the policy or in --rm-eval-data"
            rows[name] = keep(rows[name], lambda row: data.gist(row.question) not in unseen, why_not)
    return rows


def labelled(c: Config, rule: verifier.Rule) -> Inputs:
    def load(source: str | None, split: str) -> list[Example]:
        def with_columns(columns: str) -> list[Example]:
            return data.load_examples(source, columns, split, maths=rule is verifier.check) if source else []

        return data.for_rule(rule, data.with_columns_that_fit(with_columns, c.columns))

    return {
        "rm_data": load(c.rm_data, "train") if needs_labels(c) else [],
        "rm_eval_data": load(c.rm_eval_data, "test"),
    }


def _hold_out(c: Config, problems: list[Problem]) -> list[Problem]:
    """A tenth of the questions. If the file has changed since the run began, the same ones, as they stand now."""
    if c.resume and (before := latest_copy(Path(str(c.out)))):
        questions = {data.gist(p.question) for p in before["eval_data"]}
        return [p for p in problems if data.gist(p.question) in questions] or before["eval_data"]
    unseen = _unseen_by_rm(c, problems)
    count, choice = (len({data.gist(p.question) for p in rows}) for rows in (problems, unseen))
    return data.split_by_question(unseen, min(0.1 * count, c.eval_problems) / choice, seed=0)[1]


def _unseen_by_rm(c: Config, problems: list[Problem]) -> list[Problem]:
    """`verify_rm.py train` notes beside an RM which questions it learnt from."""
    seen = set(storage.read_json(Path(c.reward_model, "notes.json")).get("questions", [])) if c.reward_model else set()
    return keep(problems, lambda p: data.tag(p.question) not in seen, "candidates for holding out trained the RM")


def fits(c: Config, policy: grpo.LanguageModel) -> Callable[[Problem], bool]:
    limit = min(c.max_prompt_tokens, policy.context - c.max_new_tokens)
    return lambda problem: len(policy.encode(problem.question, problem.system)) <= limit


def usable(c: Config, policy: grpo.LanguageModel, problems: list[Problem], kind: str) -> list[Problem]:
    limit = min(c.max_prompt_tokens, policy.context - c.max_new_tokens)
    why_not = f"{kind} problems have over {limit} prompt tokens (see --max-prompt-tokens and --max-new-tokens)"
    return keep(problems, fits(c, policy), why_not)


def to_evaluate(c: Config, policy: grpo.LanguageModel, held_out: list[Problem]) -> list[Problem]:
    held_out = usable(c, policy, held_out, "held-out")
    return runtime.rng("held out").sample(held_out, min(len(held_out), c.eval_problems))


def held_out_of(out: Path, policy: grpo.LanguageModel) -> list[Problem]:
    """The problems on which the run in `out` was evaluated."""
    c = Config(**config.settle({"out": str(out), "resume": True}))
    if rows := latest_copy(out):
        return to_evaluate(c, policy, rows["eval_data"])
    _, held_out = migrate.problems(config.stored(out), located(c), not c.rule, fits(c, policy))
    return to_evaluate(c, policy, held_out)


def keep(rows: list[Row], wanted: Callable[[Row], bool], why_not: str) -> list[Row]:
    kept = list(filter(wanted, rows))
    if not kept:
        raise ValueError(f"none are left: {len(rows)} {why_not}")
    if len(kept) < len(rows):
        runtime.say(f"dropped: {len(rows) - len(kept)} {why_not}")
    return kept


# ---- The copy


def copy_name(c: Config) -> str:
    sources = filter(None, [c.data, c.eval_data, c.rm_data, c.rm_eval_data])
    paths = [Path(source.split(":")[0]).expanduser() for source in sources]  # a hub name adds nothing
    files = [file for path in paths for file in [path, *sorted(path.rglob("*"))] if file.is_file()]
    return f"inputs-{storage.digest_of_files(files)[:12]}.json"


def write_copy(path: Path, rows: Inputs) -> None:
    storage.write_log(path, [{name: list(map(asdict, part)) for name, part in rows.items()}])


def latest_copy(out: Path) -> Inputs:
    copies = sorted(out.glob(config.stored(out).get("inputs", "inputs-*.json")), key=os.path.getmtime)
    return _read_copy(copies[-1]) if copies else {}


def _read_copy(path: Path) -> Inputs:
    stored = storage.read_json(path).items()
    return {name: [(Example if "rm_" in name else Problem)(**row) for row in rows] for name, rows in stored}
