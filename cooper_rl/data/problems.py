"""Problems and labelled completions, from the layouts in which people publish them.

A source is a benchmark's short name, a hub name (`owner/name[:config[:split]]`), a data set folder, or a JSON
Lines, JSON, CSV, TSV or Parquet file; readers.py gives its records, and layouts.py reads them. A row is loaded, or
skipped with a note, or refused with its place and the cause. docs/data.md has the rules.
"""

import functools
import hashlib
import itertools
import json
import math
import os
import random
import re
import sys
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import verifier
from cooper_rl import rules
from cooper_rl.data import columns as layouts
from cooper_rl.data.cells import Record, as_text
from cooper_rl.data.files import BENCHMARKS, NoColumn, Rows, located, records
from verify_rm import Example

_SAMPLE = 1000  # rows that are enough to learn how a file is written


@dataclass(frozen=True)
class Problem:
    question: str
    reference: str
    system: str = field(default="", repr=False)  # the data's own system turn. Stored runs hash the repr


Row = TypeVar("Row", Problem, Example)


def load_problems(
    source: str, columns: str = "", split: str = "test", limit: int | None = None, maths: bool = True
) -> list[Problem]:
    """`split` is the one to prefer when a hub data set has several and `source` names none.

    With `maths`, a worked solution gives way to its final answer. Under a rule of your own, it stays.
    """
    table = load(str(source), ["question", "reference"], columns, split, limit, maths)
    problems = [Problem(**values) for values in table]
    distinct = list(dict.fromkeys(p.reference for p in problems))
    tried = distinct[:: math.ceil(len(distinct) / _SAMPLE)]
    if unreadable := [reference for reference in tried if maths and not verifier.readable(reference)]:
        which = "references" if tried == distinct else "sampled references"
        say(f"{source}: the rule cannot read {len(unreadable)} of {len(tried)} {which}", unreadable[0])
    return problems


def load_examples(
    source: str,
    columns: str = "",
    split: str = "test",
    labelled: bool = True,
    limit: int | None = None,
    maths: bool = True,
) -> list[Example]:
    roles = ["question", "reference", "completion"] + ["label"] * labelled
    table = load(str(source), roles, columns, split, limit, maths)
    return [Example(**{name: value for name, value in values.items() if name != "system"}) for values in table]


def with_columns_that_fit(read: Callable[[str], list[Row]], columns: str) -> list[Row]:
    """`read(columns)`, for names that were checked on another file. If this one lacks them, it gets the usual ones."""
    with suppress(NoColumn):
        return read(columns)
    own = [f"{role}={name}" for role, name in layouts.pairs(columns).items() if role in ("completion", "label")]
    return read(",".join(own))


def for_rule(rule: verifier.Rule, rows: list[Row]) -> list[Row]:
    """Try the rule. If each reference is a list or record of one value, it gets that value, unless it wants JSON."""
    if rows and rule is not verifier.check and all(values := [_only_value(row.reference) for row in rows]):
        with suppress(ValueError):  # the rule fails on the bare value
            for form in "{}", "The answer is {}.", r"\boxed{{{}}}", "<answer>{}</answer>", "#### {}":
                rule(values[0], form.format(values[0]))
            rows = [replace(row, reference=value) for row, value in zip(rows, values, strict=True)]
        say("each reference holds one value, and the rule gets them in one form", rows[0].reference)
    for row in rows[:1]:
        rules.try_out(rule, row.reference)
    return rows


def _only_value(reference: str) -> str:
    with suppress(ValueError, RecursionError):
        value = whole = json.loads(reference)
        while isinstance(value, list | dict):
            (value,) = value.values() if isinstance(value, dict) else value
        return "" if value is whole else as_text(value).strip()
    return ""


@functools.lru_cache(2**17)
def gist(question: str) -> str:
    """What is left of a question without letter case, spacing and the punctuation of its words. Maths stays.

    >>> gist("What's 3 - 2?") == gist("whats 3-2") != gist("What's 3 + 2?")
    True
    """
    text = re.sub("[‐-―−]", "-", unicodedata.normalize("NFKC", question).casefold())
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    text = re.sub(
        r"\(\s*([^\W\d]{2}[^\d()]*)\)|-+(?=\s*([^\W\d]{2}|\Z))", r" \1 ", text
    )  # brackets and dashes of words
    # Each number is one item with the marks that change its value: 3.5, .5, 3:2 and 5!
    items = re.findall(
        r"(?:\d+(?:[.:]\d+)*|(?<![\w.])\.\d+)(?:!(?=\s*[-+*/=?$)}.]))?|[^\s.,;:!?¿¡'\"‘’“”«»`$。、]", text
    )
    return " ".join(items)


def tag(question: str) -> str:
    """A short hash of that."""
    return hashlib.sha256(gist(question).encode()).hexdigest()[:12]


def split_by_question(rows: Sequence[Row], share: float, seed: int) -> tuple[list[Row], list[Row]]:
    """Hold out `share` of the questions. Rows that repeat a question, however typed, stay on one side."""
    questions = list(dict.fromkeys(gist(row.question) for row in rows))
    held_out = set(random.Random(seed).sample(questions, math.ceil(min(share, 1) * len(questions) - 1e-9)))
    return [r for r in rows if gist(r.question) not in held_out], [r for r in rows if gist(r.question) in held_out]


def load(source: str, roles: list[str], columns: str, split: str, limit: int | None, maths: bool) -> list[Record]:
    """For each row of the source, its value for each role, and its system turn."""
    layout = layouts.Layout.of(roles, "" if source in BENCHMARKS else columns, maths)
    rows = _rows(source, layout, split)
    skipped: dict[str, list[str]] = {}  # why, and at which places
    found: list[Record] = []
    while len(found) != limit and (block := list(itertools.islice(rows, _SAMPLE))):
        with located(source, f"from {block[0][0]}"):
            layout.learn_from([row for _, row in block])
        for place, row in itertools.takewhile(lambda _: len(found) != limit, block):
            with located(source, place):
                try:
                    found.append(layout.values(row))
                except layouts.Missing as error:
                    skipped.setdefault(f"{error}, so the row is skipped", []).append(place)
    remarks = [f"{source}, {places[0]}: {what} ({len(places)} in all)" for what, places in skipped.items()]
    if not found:
        raise ValueError("; ".join([f"{source} has no rows", *remarks]))
    if layout.repairs:
        remarks.append(rf"{source}: control characters are read as the start of a LaTeX command, such as \frac")
    if unused := [name for name, is_used in layout.seen.items() if not is_used]:
        remarks.append(f"{source}: the columns left unused are {ascii(unused)[1:-1][:300]}")
    for remark in remarks:
        say(remark)
    return found


def _rows(source: str, layout: layouts.Layout, split: str) -> Rows:
    for place, record in records(source, layout.wanted, split):
        with located(source, place):
            yield from ((place, row) for row in layout.rows_in(record))


def say(message: str, example: str = "") -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"note: {message}" + (f", such as {example[:60]!r}" if example else ""), file=sys.stderr)
