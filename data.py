"""Problems and labelled completions, from the layouts in which people publish them.

A source is a benchmark's short name, a hub name (`owner/name[:config[:split]]`), a data set folder, or a JSON
Lines, JSON, CSV, TSV or Parquet file; readers.py gives its records. Columns are found by name. A row is loaded,
or skipped with a note, or refused with its place and the cause. docs/data.md has the rules.
"""

import itertools
import json
import math
import os
import random
import re
import string
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any, TypeVar

import numpy

import rules
import verifier
from readers import BENCHMARKS, COLUMNS, MAX_CELL, Cells, NoColumn, Rows, Wanted, located, matching, plain, records
from records import Example, Problem

LABELS = dict.fromkeys(["1", "1.0", "true", "yes", "correct"], True)
LABELS |= dict.fromkeys(["0", "0.0", "false", "no", "wrong", "incorrect"], False)
# LaTeX typed into JSON with one backslash: \frac has become a form feed and "rac".
LOST_BACKSLASH = re.compile(
    r"\f(?=rac|orall|box)|\x08(?=[a-z])|\r(?=ight|ho\b|angle|floor|ceil)|\n(?=abla|otin\b)"
    r"|((?<=[\w})])|(?<=[\w})] ))\n(?=eq[ \d\\][^:=\n$]*([\n$]|\Z))"  # "x \neq 0", but no line that starts "eq 1:"
    r"|\t(?=imes|ext[a-z]*\{|heta|frac|riangle|ilde|au\b|an ?[\\(^{\d]|an [a-z]\b|o ?[\\\d])"
)
ESCAPES = {"\f": r"\f", "\b": r"\b", "\r": r"\r", "\n": r"\n", "\t": r"\t"}
_PLACEHOLDERS = "proof", "notfound"  # what NuminaMath has where there is no answer
_WAYS = "letter", "text", "index"  # in which a reference can name an option
_OPTION_COLUMN = re.compile(r"((option|choice)[ _]?)?[a-j]", re.I)
_SAMPLE = 1000  # rows that are enough to learn how a file is written

Row = TypeVar("Row", Problem, Example)
Record = dict[str, Any]
Note = Callable[[str], None]


class Missing(ValueError):
    """A row has no value where one is needed."""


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
    return [Example(*(values[role] for role in roles)) for values in table]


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


def split_by_question(rows: Sequence[Row], share: float, seed: int) -> tuple[list[Row], list[Row]]:
    """Hold out `share` of the questions. Rows that repeat a question stay on one side."""
    questions = list(dict.fromkeys(row.question for row in rows))
    held_out = set(random.Random(seed).sample(questions, math.ceil(min(share, 1) * len(questions) - 1e-9)))
    return [r for r in rows if r.question not in held_out], [r for r in rows if r.question in held_out]


def load(source: str, roles: list[str], columns: str, split: str, limit: int | None, maths: bool) -> list[Record]:
    """For each row of the source, its value for each role, and its system turn."""
    wanted = wanted_columns(source, roles, columns)
    rows = _rows(source, wanted, split)
    answer_is = _pairs(columns).get("answer_is")
    notes: dict[str, list[str]] = {}  # what happened, and at which places
    found: list[Record] = []

    def note(what: str) -> None:
        notes.setdefault(what, []).append(place)

    while block := list(itertools.islice(rows, min(limit - len(found), _SAMPLE) if limit else _SAMPLE)):
        answer_is = answer_is or _answer_is(source, block, wanted)  # the first rows with options decide
        for place, row in block:
            with located(source, place):
                try:
                    found.append(values_of(row, wanted, maths, note, answer_is))
                except Missing as error:
                    note(f"{error}, so the row is skipped")
    remarks = [f"{source}, {places[0]}: {what} ({len(places)} in all)" for what, places in notes.items()]
    if not found:
        raise ValueError("; ".join([f"{source} has no rows", *remarks]))
    for remark in remarks:
        say(remark)
    return found


def wanted_columns(source: str, roles: Sequence[str], columns: str) -> Wanted:
    named = {} if source in BENCHMARKS else _pairs(columns)
    return {role: [[plain(named[role])]] if role in named else list(map(str.split, COLUMNS[role])) for role in roles}


def _pairs(columns: str) -> dict[str, str]:
    pairs = {}
    for pair in filter(None, columns.split(",")):
        role, _, name = map(str.strip, pair.partition("="))
        if not (name in _WAYS if role == "answer_is" else name and role in COLUMNS):
            allowed = f"ROLE=NAME pairs with roles {', '.join(COLUMNS)}, and answer_is={'|'.join(_WAYS)}"
            raise ValueError(f"--columns takes {allowed}; not {pair!r}")
        pairs[role] = name
    return pairs


def _rows(source: str, wanted: Wanted, split: str) -> Rows:
    for place, record in records(source, wanted, split):
        with located(source, place):
            yield from ((place, row) for row in rows_in(record, wanted))


def say(message: str, example: str = "") -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"note: {message}" + (f", such as {example[:60]!r}" if example else ""), file=sys.stderr)


# ---- Layouts


def as_record(value: Any) -> Record:
    """A record, also from a bare chat whose reply holds the answer, as in Open-Reasoner-Zero."""
    if is_chat(value) and "ground_truth" in value[-1]:
        return {"prompt": value[:-1], "ground_truth": value[-1]["ground_truth"]}
    if not isinstance(value, dict):
        raise ValueError("expected an object with named fields")
    return value


def rows_in(value: Any, wanted: Wanted) -> list[Record]:
    """One record may be several rows: whole columns as lists, or several completions of one question."""
    record = as_record(value)
    names = {role: column(record, role, tiers) for role, tiers in wanted.items()}
    listed = {role for role, name in names.items() if isinstance(record[name], list) and not is_chat(record[name])}
    if "question" in listed:
        spread = list(names.values())
    elif "completion" in listed:
        spread = [names[role] for role in ("completion", "label") if role in names]
    else:
        return [record]
    if not all(isinstance(record[name], list) and len(record[name]) == len(record[spread[0]]) for name in spread):
        raise ValueError(f"this record holds several rows, so {' and '.join(spread)} must be lists of one length")
    return [record | {name: record[name][i] for name in spread} for i in range(len(record[spread[0]]))]


def values_of(record: Record, wanted: Wanted, maths: bool, note: Note, answer_is: str = "") -> Record:
    """`answer_is` says how the file's references name options: in one of _WAYS, or "plain" for no options at all."""
    question = _question_column(record, wanted, note)
    reference = column(record, "reference", wanted["reference"])
    tidied = record | {reference: one_answer(record[reference], maths, note)}
    if not isinstance(record, Cells):
        tidied |= {name: _repaired(tidied[name], note) for name in (question, reference) if tidied[name] is not None}
    values = {role: cell(tidied, role, tiers) for role, tiers in (wanted | {"question": [[plain(question)]]}).items()}
    if options := answer_is != "plain" and options_of(record, used=[question, reference]):
        values["question"] += "".join(f"\n{letter}) {text}" for letter, text in options.items())
        values["reference"] = letter_of(record[reference], values["reference"], options, note, answer_is)
    elif maths and values["reference"] in _PLACEHOLDERS:
        raise Missing(f"the reference is the placeholder {values['reference']!r}")
    elif maths:
        values["reference"] = verifier.reference_answer(values["reference"])
    return values | {"system": _system_turn(record, question)}


def _question_column(record: Record, wanted: Wanted, note: Note) -> str:
    question = column(record, "question", wanted["question"])
    prompts = [name for name in matching(list(record), [["prompt"]]) if record[name] and name != question]
    if prompts and len(wanted["question"]) > 1:  # the user has not named a column
        if is_chat(record[prompts[0]]):
            return prompts[0]  # verl's prompt is the question with its instruction
        if record[prompts[0]] != record[question]:
            note(f"{prompts[0]!r} is not used; to use it, add --columns question={prompts[0]}")
    return question


def _repaired(value: Any, note: Note) -> str:
    text, repairs = LOST_BACKSLASH.subn(lambda escape: ESCAPES[escape[0]], as_text(value))
    if repairs:
        note(r"a control character is read as the start of a LaTeX command, such as \frac")
    return text


def _system_turn(record: Record, question: str) -> str:
    systems = [record[name] for name in matching(list(record), [["system", "system_prompt"]])]
    if is_chat(record[question]):
        systems += [content for role, content in turns(record[question]) if role == "system"]
    return checked("\n\n".join(as_text(text) for text in systems if text), "system turn")


def one_answer(value: Any, maths: bool, note: Note) -> Any:
    """Undo the ways of storing a reference: in a record, as JSON in a string, in fp32, as a matrix, or as spellings."""
    if isinstance(value, dict) and (maths or "ground_truth" in value):
        return one_answer(inner(value), maths, note)
    if isinstance(value, float) and not value.is_integer() and abs(value) < 1e9 and len(repr(value)) > 12:
        narrow = numpy.float32(value)
        return Decimal(str(narrow)) if float(narrow) == value else value
    if not maths:  # a user's rule gets a list or a record whole
        is_whole = value and isinstance(value, list | dict) and not is_chat(value)
        return json.dumps(value, ensure_ascii=False, default=float) if is_whole else value
    if isinstance(value, str) and re.fullmatch(r'\[\s*".*"\s*\]', value, re.S):
        try:
            value = json.loads(value)
        except ValueError:
            return value
    if isinstance(value, str):
        counted = re.fullmatch(r"([-\d.,/:]+) \([a-zA-Z ]+\)", value)  # ASDiv's "23 (pears)", but no "5 (million)"
        return counted[1] if counted and verifier.verify(value, counted[1]) else value
    if not isinstance(value, list) or len(value) < 2:
        return value
    if all(isinstance(row, list) for row in value):
        rows = (" & ".join(map(as_text, row)) for row in value)
        return r"\begin{pmatrix} " + r" \\ ".join(rows) + r" \end{pmatrix}"
    if all(isinstance(other, str) and verifier.verify(as_text(value[0]), rf"\boxed{{{other}}}") for other in value):
        return value[0]
    note("a list of different references is read as one answer that needs them all")
    return value


# ---- Multiple choice


def options_of(record: Record, used: list[str]) -> dict[str, str]:
    """The options of a multiple-choice question, by letter."""
    names = [name for name in record if name not in used and record[name] not in (None, "", [])]
    in_columns = [name for name in names if _OPTION_COLUMN.fullmatch(name.strip())]
    found = [record[name] for name in matching(names, [["options", "choices"]])]
    options = found[0] if found else {name.strip()[-1].upper(): record[name] for name in in_columns}
    if isinstance(options, dict) and "text" in options and "label" in options:  # ARC
        options = dict(zip(options["label"], options["text"], strict=True))
    if isinstance(options, str):
        parts = re.split(r"(?:\A|[\s,]+)\(?([A-Ja-j]) ?[).:] ?", options)
        if parts[0].strip() or "".join(parts[1::2]).upper() != string.ascii_uppercase[: len(parts) // 2]:
            raise ValueError(f"cannot tell the options in {options[:60]!r} apart: give a list, or write A) ... B) ...")
        options = parts[2::2]
    if isinstance(options, list):
        texts = (re.sub(r"\A\(?[A-J]\) ?", "", as_text(option)) for option in options)
        options = dict(zip(string.ascii_uppercase, texts, strict=False))
    if not isinstance(options, dict) or not (found or {"A", "B"} <= options.keys()):
        return {}
    return {str(letter): checked(as_text(text).strip(), "option") for letter, text in options.items()}


def letter_of(stored: Any, reference: str, options: dict[str, str], note: Note, answer_is: str = "") -> str:
    """The right option's letter."""
    readings = _readings(stored, reference, options)
    way = answer_is or next(iter(readings), "letter")
    if way not in readings:
        raise ValueError(f"the reference {reference[:60]!r} is no option's {way}, and a file is read in one way")
    if way == "index":
        note("a whole number beside options is read as an index from 0")
    return readings[way]


def _readings(stored: Any, reference: str, options: dict[str, str]) -> dict[str, str]:
    """For each way in which the reference could name an option, that option's letter."""
    found = {}
    for i, (letter, text) in enumerate(options.items()):
        if type(stored) is int and stored == i:
            found["index"] = letter
        is_letter = letter.upper() == reference.strip("().").upper() or reference == f"{letter}) {text}"
        if is_letter and type(stored) is not int:
            found["letter"] = letter
        if reference in (text, f"{letter}) {text}"):
            found.setdefault("text", letter)
    return found


def _answer_is(source: str, rows: list[tuple[str, Record]], wanted: Wanted) -> str:
    """The one way in which all these rows name an option; nothing if they have no options."""
    names = {name for _, row in rows for name in row}
    says_options = any(re.search("option|choice", name, re.I) for name in names)
    if not says_options and not {"a", "b"} <= set(map(plain, names)):
        return ""
    readings = []
    for place, row in rows:
        with located(source, place), suppress(Missing):
            used = [column(row, role, wanted[role]) for role in ("question", "reference")]
            if options := options_of(row, used):
                readings.append(_readings(row[used[1]], cell(row, "reference", wanted["reference"]), options))
    if not readings:
        return ""
    if not says_options:  # A, B... may also be operands
        if 2 * sum("letter" in found for found in readings) > len(readings):
            return "letter"
        say(f"{source}: the columns A, B... are not read as options. If they are, add --columns answer_is=text")
        return "plain"
    ways = [way for way in _WAYS if all(way in found for found in readings)]
    if any(found[way] != found[ways[0]] for found in readings for way in ways):
        advice = " or ".join(f"--columns answer_is={way}" for way in ways)
        raise ValueError(f"{source} is ambiguous: a reference could be an option's {' or '.join(ways)}. Add {advice}")
    return (ways or [*readings[0], "letter"])[0]  # if none fits all, the first row that differs is refused


# ---- Cells


def column(record: Record, role: str, tiers: list[list[str]]) -> str:
    found = matching(list(record), tiers)
    if not found or any(record[name] != record[found[0]] for name in found[1:]):
        cause = f"{' and '.join(found)} could each be the {role}" if found else f"no {role} among {list(record)}"
        raise (ValueError if found else NoColumn)(f"{cause}; name its column with --columns {role}=NAME")
    return found[0]


def cell(record: Record, role: str, tiers: list[list[str]]) -> Any:
    value = record[column(record, role, tiers)]
    if value is None:
        raise Missing(f"the {role} is missing")
    text = checked(as_text(value), role).replace("\r\n", "\n")
    if role == "completion":
        return text  # may be empty: that is a completion too
    text = text.replace("\xa0", " ").strip()
    if text.endswith("\\noindent"):  # Math Odyssey's LaTeX debris
        text = text.removesuffix("\\noindent").rstrip().removesuffix("\\end{problem}").rstrip("\\ \t\n")
        text = text.removesuffix(".") if role == "reference" else text
    if not text:
        raise Missing(f"the {role} is empty")
    if role == "label":
        if text.lower() not in LABELS:
            raise ValueError(f"the label {text[:60]!r} is none of {', '.join(LABELS)}")
        return LABELS[text.lower()]
    if role == "question" and (body := matching(list(record), [["body"]])):  # SVAMP
        story = checked(as_text(record[body[0]] or ""), role).strip()
        return f"{story}{'' if story[-1:] in '.,?!' else '.'} {text}".strip()
    return text


def checked(text: str, role: str) -> str:
    if len(text) > MAX_CELL:
        raise ValueError(f"the {role} has {len(text):,} characters, over the limit of {MAX_CELL:,}")
    if half := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the {role} holds half a character, the lone surrogate {half[0]!r}")
    return text


def as_text(value: Any) -> str:
    """Strings stay as typed; numbers lose a trailing .0; chats, lists and verl's records are unwrapped."""
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        if not number.is_finite() or abs(number.adjusted()) > 1000:
            raise ValueError(f"{value} is not a usable number")
        return re.sub(r"\.0+$", "", format(number, "f"))
    if is_chat(value):
        said = [content for role, content in turns(value) if role != "system"]
        if len(said) != 1:
            raise ValueError(f"a chat must hold one turn besides the system's, not {len(said)}")
        return as_text(said[0])
    if isinstance(value, list):
        return ", ".join(map(as_text, value))
    if isinstance(value, dict):
        return as_text(inner(value))
    if not isinstance(value, str | int):
        raise ValueError("expected text or a number")
    return str(value)


def inner(value: Record) -> Any:
    keys = "ground_truth", "target", "solution", "value"
    return next((value[key] for key in keys if value.get(key) not in (None, "")), None)


def is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)


def turns(chat: list[Record]) -> list[tuple[Any, Any]]:
    return [(turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))) for turn in chat]


# ---- For runs and programs of earlier releases


def read(source: str, roles: Sequence[str], columns: str, split: str) -> list[list[Any]]:
    """The bare cells, with no layout undone. Runs of format 1 keep reading their problems this way."""
    wanted = wanted_columns(source, roles, columns)
    table = []
    for place, record in records(source, wanted, split):
        with located(source, place):
            table.append([cell(as_record(record), role, tiers) for role, tiers in wanted.items()])
    if not table:
        raise ValueError(f"{source} has no rows")
    return table


from readers import *  # noqa: E402, F403  # as in `data.records`
