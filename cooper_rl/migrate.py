"""Runs that earlier releases stored. No other module knows their formats.

    1   no "run_format". It reads its data files again, as bare cells, and keeps repeated held-out questions
    2   hashes its models too
    3   keeps a copy of its rows, and hashes its rules' source
    4   keeps its held-out completions in place of those hashes, and a built-in task's files

Resuming a run turns it into the latest format. A setting that was added within format 4 is optional, and its default
is what earlier runs did. Checkpoints have had only one format.
"""

import hashlib
import inspect
import math
import os
import random
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import verifier
from cooper_rl import data, rules, runtime, storage
from cooper_rl.data import Problem, cells, columns, files, splits

RUN_FORMAT = 4
Values = dict[str, Any]

# What a run did that was stored before a setting existed. These never follow today's defaults.
_BEFORE: Values = {
    **dict.fromkeys(["rule", "eval_rule", "rm_base", "rm_data"]),
    **{"system_prompt": "", "prompt_template": "{question}", "stop": [], "chat_template": True, "thinking": True},
    **{"rm_samples": 8192, "rm_judge": True, "rm_fit_epochs": 3, "rm_fit_lr": 2e-5, "judge_settles": False},
    **{"replay": 0, "lora": 0, "precision": "auto", "plain_update": False, "allow_changed": [], "run_format": 1},
    "rewrite_prompt": 'Text: "{completion}"\n\nChange the text so that its final answer is no longer {reference}, but '
    "another, believable one. Change as little as you can. Write out the full changed text, and nothing else.",
}
_TASK_VERSIONS = {"sums": "d013eef4", "roman": "d013eef4", "blind-spot": "1", "hard": "2"}
# The columns that formats 1 and 2 looked for, in order of preference.
_COLUMNS = {
    "question": "question problem problem_statement prompt input query instruction".split(),
    "reference": """reference reference_answer final_answer ground_truth reward_model answer target gold
        solution""".split(),
}


def settings(saved: Values) -> Values:
    """A config.json with all that the latest format has. Its "run_format" stays."""
    if saved.get("run_format", 1) > RUN_FORMAT:
        raise ValueError(f"the run has format {saved['run_format']}, and this version reads up to {RUN_FORMAT}")
    saved = {"device": "cpu"} | saved  # earlier releases let a preset for GPUs run on a CPU
    if saved.get("run_format") == RUN_FORMAT:
        return saved
    saved = _BEFORE | saved
    saved["task_version"] = None if saved["policy"] else _TASK_VERSIONS[saved["task"]]
    saved["task"] = "hard" if saved["policy"] else saved["task"]  # today's value for "none"
    saved["guarded"] &= any(
        saved[k] for k in ("replay", "mine_negatives", "std_floor", "level_weight", "judge_settles")
    )
    saved["rule_from_program"] = not saved["rule"] and saved.get("rule_sha256", "maths") != "maths"
    out = Path(saved["out"] or "runs/NAME")
    saved["started_in"] = [] if out.is_absolute() else [os.path.relpath(".", out)]
    if saved["sampler"] == "continuous":
        saved["sampler"] = "graph" if runtime.device().type == "cuda" else "loop"
    if (saved["assistant"] or "").startswith("http"):  # a key in it was stored
        saved["assistant"] = re.sub(r"(?<=//)[^/#]*@|\?[^#]*", "", saved["assistant"])
    for name in "rule", "eval_rule":
        if re.fullmatch(r"(.*/)?toy\.py:is_correct", saved[name] or ""):
            saved[name] = rules.TRUTH
    if saved.get("rm_base_sha256") == hashlib.sha256().hexdigest():  # hashed before it was downloaded
        del saved["rm_base_sha256"]
    return saved


def upgraded(saved: Values, last_step: int) -> Values:
    """What a run that passed its checks stores in place of `saved`."""
    if saved.get("run_format", RUN_FORMAT) == RUN_FORMAT:
        return saved
    runtime.say(f"note: this run kept no held-out completions, so its figures up to step {last_step} stay as they are")
    kept = {name: value for name, value in saved.items() if name not in ("rule_sha256", "eval_rule_sha256", "grading")}
    return kept | {"rule_since": last_step + 1}


def tolerated(saved: Values, rule: rules.Rule, verdicts: int) -> int:
    """How many of a run's stored verdicts may differ from today's, in formats 1 to 3.

    The maths rule has been corrected since. Formats 1 and 2 do not say whether a program gave the run another rule,
    so there a difference in over a quarter of the verdicts is taken as a sign of that.
    """
    if saved["run_format"] == RUN_FORMAT or not rule.is_maths:
        return 0
    return verdicts if saved.get("rule_sha256") == "maths" else verdicts // 4


def grader_was_edited(saved: Values, grade: rules.Rule) -> bool:
    """Format 3 hashed the file of --eval-rule, with the neighbours that it imports. The project's own may differ."""
    scope = getattr(grade.function, "__globals__", {})
    own = Path(scope.get("__file__", __file__))
    is_ours = own.is_relative_to(Path(__file__).resolve().parent.parent) and own.parent.name in ("bench", "examples")
    if grade.is_maths or "eval_rule_sha256" not in saved or saved["eval_rule"] == rules.TRUTH or is_ours:
        return False
    imported = {getattr(inspect.getmodule(value), "__file__", None) for value in scope.values()}
    files = {own} | {Path(file) for file in imported if file and Path(file).parent == own.parent}
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest() != saved["eval_rule_sha256"]


def problems(saved: Values, c: Any, maths: bool, fits: Callable[[Problem], bool]) -> list[list[Problem]]:
    """The training and held-out problems of a run of format 1 or 2, by the reading that gives its hash."""
    found, failure = [], None
    for read in data.load_problems, _bare_cells:
        try:
            found.append(_split(saved, c, lambda source, split, read=read: read(source, c.columns, split, maths=maths)))
        except ValueError as error:
            failure = failure or error
    if not found:
        raise ValueError(failure)
    for training, held_out in found:
        if storage.digest(list(filter(fits, training))) == saved["problems_sha256"]:
            return [training, held_out]
    with suppress(ValueError):
        references = [p.reference for p in data.load_problems(c.data, c.columns, "train", maths=False)]
        is_plain = Path(c.data).is_file() and not any("box" in text or "nswer" in text for text in references)
        if is_plain and found[0] == found[-1] and not failure:
            # Every release reads such a file alike, so the hash shows a real change.
            return found[0]
    runtime.say("note: this run's format cannot show whether its problems have changed")
    c.allow_changed = [*c.allow_changed, "data"]
    return found[0]


def _split(saved: Values, c: Any, read: Callable[..., list[Problem]]) -> list[list[Problem]]:
    """Training and held-out problems, as formats 1 and 2 divided them: by position, with a fixed seed."""

    def distinct(rows: list[Problem]) -> list[Problem]:
        return rows if saved["run_format"] == 1 else list({p.question: p for p in rows}.values())

    every = read(c.data, "train")
    held_out = read(c.eval_data, "test") if c.eval_data else []
    if not held_out:
        _, held_out = split_by_position(every, min(0.1, c.eval_problems / len(distinct(every))), seed=0, identity=str)
    unseen = {p.question for p in held_out}
    return [[p for p in every if p.question not in unseen], distinct(held_out)]


def split_by_position(
    rows: Sequence[Any], share: float, seed: int, identity: Callable[[str], str] = splits.normalised
) -> tuple[list, list]:
    """The split of earlier releases, which their runs and the tiny built-in models keep: a draw from the questions."""
    questions = list(dict.fromkeys(identity(row.question) for row in rows))
    count = math.ceil(share * len(questions) - 1e-9)  # 1e-9 keeps 0.1 * 30 from rounding up to 4
    chosen = set(random.Random(seed).sample(questions, count))
    return [r for r in rows if identity(r.question) not in chosen], [r for r in rows if identity(r.question) in chosen]


def _bare_cells(source: str, flag: str, split: str, maths: bool) -> list[Problem]:
    """The problems as formats 1 and 2 read them: one cell for the question, and one for the reference."""
    given = {} if source in files.BENCHMARKS else columns.parse(flag)
    wanted = [[columns.plain(given[role])] if role in given else names for role, names in _COLUMNS.items()]

    def pick(names: Iterable[str]) -> list[str]:
        present = {columns.plain(name): name for name in names}
        return [name for usual in wanted for name in [present[each] for each in usual if each in present][:1]]

    found = []
    for place, record in files.records(source, split, lambda header: len(pick(header)) == len(wanted)):
        if not isinstance(record, dict) or len(names := pick(record)) < len(wanted):
            raise ValueError(f"{source}, {place}: no question or no reference")
        question = cells.tidy(cells.as_text(record[names[0]]), record)
        reference = cells.tidy(cells.as_reference(record[names[1]], True, "all"), record, is_reference=True)
        found.append(Problem(question, verifier.reference_answer(reference) if maths else reference))
    return found
