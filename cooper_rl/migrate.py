"""Runs that earlier releases stored. No other module knows their formats.

    1   no "run_format". It reads its data files again, as bare cells, and keeps repeated held-out questions
    2   hashes its models too
    3   keeps a copy of its rows, and hashes its rules' source
    4   keeps its held-out completions in place of those hashes, and a built-in task's files

Resuming a run turns it into the latest. Checkpoints have had one format.
"""

import hashlib
import inspect
import math
import os
import random
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import verifier
from cooper_rl import runtime, storage, toy
from cooper_rl.data import cells
from cooper_rl.data import columns as layouts
from cooper_rl.data import files as readers
from cooper_rl.data import problems as data
from cooper_rl.data.problems import Problem

RUN_FORMAT = 4
Values = dict[str, Any]

# What a run did that was stored before a setting existed. These never follow today's defaults.
_BEFORE: Values = {"rule": None, "system_prompt": "", "prompt_template": "{question}", "stop": []}
_BEFORE |= {"chat_template": True, "rm_base": None, "rm_data": None, "rm_samples": 8192, "rm_judge": True}
_BEFORE |= {"rm_fit_epochs": 3, "rm_fit_lr": 2e-5, "replay": 0, "lora": 0, "judge_settles": False, "eval_rule": None}
_BEFORE |= {"precision": "auto", "plain_update": False, "allow_changed": [], "thinking": True, "run_format": 1}
_BEFORE["rewrite_prompt"] = (
    'Text: "{completion}"\n\nChange the text so that its final answer is no longer {reference}, but another, '
    "believable one. Change as little as you can. Write out the full changed text, and nothing else."
)
_TASK_VERSIONS = {"sums": "d013eef4", "roman": "d013eef4", "blind-spot": "1", "hard": "2"}
_QUESTION = ["question problem problem_statement", "prompt", "input query instruction"]
_REFERENCE = ["reference reference_answer final_answer ground_truth reward_model", "answer target gold", "solution"]


def settings(saved: Values) -> Values:
    """A config.json with all that the latest format has. Its "run_format" stays."""
    if saved.get("run_format", 1) > RUN_FORMAT:
        raise ValueError(f"the run has format {saved['run_format']}, and this version reads up to {RUN_FORMAT}")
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
            saved[name] = toy.TRUTH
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


def tolerated(saved: Values, rule: verifier.Rule, verdicts: int) -> int:
    """How many stored verdicts may differ. The maths rule has been corrected, and before format 3 may not have run."""
    if saved["run_format"] == RUN_FORMAT or rule is not verifier.check:
        return 0
    return verdicts if saved.get("rule_sha256") == "maths" else verdicts // 4


def grader_was_edited(saved: Values, grade: verifier.Rule) -> bool:
    """Format 3 hashed the file of --eval-rule, with the neighbours that it imports. The project's own may differ."""
    scope = getattr(getattr(grade, "users_function", None), "__globals__", {})
    own = Path(scope.get("__file__", __file__))
    is_ours = own.is_relative_to(Path(__file__).resolve().parent.parent) and own.parent.name in ("bench", "examples")
    if "eval_rule_sha256" not in saved or saved["eval_rule"] == toy.TRUTH or is_ours:
        return False
    imported = {getattr(inspect.getmodule(value), "__file__", None) for value in scope.values()}
    files = {own} | {Path(file) for file in imported if file and Path(file).parent == own.parent}
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest() != saved["eval_rule_sha256"]


def lacks_its_rows(saved: Values) -> bool:
    return saved.get("run_format", RUN_FORMAT) < 3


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
        if is_plain and found[0] == found[-1] and not failure:  # any release reads it so, and the hash can tell
            return found[0]
    runtime.say("note: this run's format cannot show whether its problems have changed")
    c.allow_changed = [*c.allow_changed, "data"]
    return found[0]


def _split(saved: Values, c: Any, read: Callable[..., list[Problem]]) -> list[list[Problem]]:
    def distinct(rows: list[Problem]) -> list[Problem]:
        return rows if saved["run_format"] == 1 else list({p.question: p for p in rows}.values())

    every = read(c.data, "train")
    held_out = read(c.eval_data, "test") if c.eval_data else []
    if not held_out:
        questions = list(dict.fromkeys(p.question for p in every))
        count = math.ceil(min(0.1, c.eval_problems / len(distinct(every))) * len(questions) - 1e-9)
        chosen = set(random.Random(0).sample(questions, count))
        held_out = [p for p in every if p.question in chosen]
    unseen = {p.question for p in held_out}
    return [[p for p in every if p.question not in unseen], distinct(held_out)]


def _bare_cells(source: str, columns: str, split: str, maths: bool) -> list[Problem]:
    named = {} if source in readers.BENCHMARKS else layouts.pairs(columns)
    wanted = {"question": [*map(str.split, _QUESTION)], "reference": [*map(str.split, _REFERENCE)]}
    wanted |= {role: [[readers.plain(name)]] for role, name in named.items() if role in wanted}
    found = []
    for place, record in readers.records(source, wanted, split):
        names = {
            role: readers.matching(list(record), t) if isinstance(record, dict) else [] for role, t in wanted.items()
        }
        if not all(names.values()):
            raise ValueError(f"{source}, {place}: no question or no reference")
        question, reference = (cells.tidy(cells.as_text(record[name]), role) for role, (name, *_) in names.items())
        found.append(Problem(question, verifier.reference_answer(reference) if maths else reference))
    return found
