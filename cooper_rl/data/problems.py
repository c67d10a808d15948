"""From a source's records to problems and examples. A row is loaded, or skipped with a note, or stops the load."""

import collections
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import verifier
from cooper_rl import runtime
from cooper_rl.cooper import Example, Problem
from cooper_rl.data import columns, files, multiple_choice
from cooper_rl.data.cells import Record, TableRow, as_reference, as_text, is_blank, tidy, turns

BLOCK = 1000  # rows that are enough to tell how a file is written
LABELS = dict.fromkeys(["1", "1.0", "true", "yes", "correct"], True)
LABELS |= dict.fromkeys(["0", "0.0", "false", "no", "wrong", "incorrect"], False)


def load_problems(
    source: str, columns: str = "", split: str = "test", limit: int | None = None, maths: bool = True
) -> list[Problem]:
    """`split` is preferred if a data set has several. With `maths`, a worked solution is reduced to its answer."""
    rows = read(str(source), ["question", "reference"], columns, split, maths)
    return list(itertools.islice((Problem(**values) for _, values in rows if values), limit))


def load_examples(
    source: str,
    columns: str = "",
    split: str = "test",
    labelled: bool = True,
    limit: int | None = None,
    maths: bool = True,
) -> list[Example]:
    roles = ["question", "reference", "completion", "label"] if labelled else ["question", "reference", "completion"]
    rows = read(str(source), roles, columns, split, maths)
    return list(itertools.islice((Example(**values) for _, values in rows if values), limit))


def read(source: str, roles: list[str], flag: str, split: str, maths: bool) -> Iterator[tuple[Record, Record]]:
    """Each row as it is stored, with its value for each role. A skipped row has no values."""
    given = columns.parse("" if source in files.BENCHMARKS else flag)
    chosen: columns.Reading = {}
    loaded, skipped = 0, collections.Counter[str]()  # the skipped rows, by cause
    with _located(source):
        rows = _rows(files.records(source, split, lambda cells: columns.is_header(cells, roles, given)), given)
        while block := list(itertools.islice(rows, BLOCK)):
            with _located(f"from {block[0][0]}"):
                reading = columns.resolve([row for _, _, row in block], roles, given) | chosen
            chosen = {role: reading[role] for role in roles}  # later blocks are checked too, but read the same columns
            if reading["options"]:
                given["answer_is"] = reading["answer_is"]
            if not (loaded or skipped) and (unused := columns.unused(block[0][1], roles, reading)):
                runtime.note(f"{source}: the columns left unused are {ascii(unused)[1:-1][:300]}")
            for place, stored, row in block:
                with _located(place):
                    values = _values(row, reading, roles, maths)
                if isinstance(values, str):
                    if values not in skipped:
                        runtime.note(f"{source}, {place}: {values}, so the row is skipped")
                    skipped[values] += 1
                loaded += isinstance(values, dict)
                yield stored, values if isinstance(values, dict) else {}
    if not loaded:
        raise ValueError("; ".join([f"{source} has no rows", *skipped]))
    if skipped.total() > 1:
        runtime.note(f"{source}: {skipped.total()} rows are skipped in all")


@contextmanager
def _located(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError, PermissionError) as error:
        kind = files.NoColumn if isinstance(error, files.NoColumn) else ValueError
        cause = f"damaged or cut short: {error}" if isinstance(error, UnicodeError) else str(error)
        raise kind(f"{place}{', ' if re.match('(from )?(line|row) ', cause) else ': '}{cause}") from None


def _rows(records: files.Records, given: columns.Reading) -> Iterator[tuple[str, Record, Record]]:
    """Each row's place, the row as it is stored, and the row under plain names."""
    for place, record in records:
        with _located(place):
            for stored in _rows_in(record, given):
                pairs = [(columns.plain(name), value) for name, value in stored.items() if name.strip()]
                if len(dict(pairs)) < len(pairs):
                    raise ValueError(f"two of the columns {list(stored)} differ only in letter case or spacing")
                yield place, stored, TableRow(pairs, stored.delimiter) if isinstance(stored, TableRow) else dict(pairs)


def _rows_in(record: Any, given: columns.Reading) -> list[Record]:
    """One JSON value may hold several rows."""
    if isinstance(record, list) and turns(record) and "ground_truth" in record[-1]:  # Open-Reasoner-Zero
        record = {"prompt": record[:-1], "ground_truth": record[-1]["ground_truth"]}
    if not isinstance(record, dict):
        raise ValueError("expected an object with named fields")
    lists = {
        columns.plain(name): name for name, value in record.items() if isinstance(value, list) and not turns(value)
    }
    question = columns.candidates("question", given, [*map(columns.plain, record)])
    if not question and record and all(isinstance(inner, dict) for inner in record.values()):
        return list(record.values())  # {"Problem_1": {...}, "Problem_2": {...}}
    tables = [record[name] for name in lists.values() if record[name] and isinstance(record[name][0], dict)]
    if len(tables) == 1 and (not question or record.get(lists.get(question[0])) is tables[0]):
        return [row for inner in tables[0] for row in _rows_in(inner, given)]  # {"data": [...]}
    if question and question[0] in lists and "{" not in given.get("question", ""):
        spread = list(lists.values())  # whole columns as lists
    elif completions := columns.candidates("completion", given, list(lists)):  # several completions of one question
        spread = [lists[name] for name in completions + columns.candidates("label", given, list(lists))]
    else:
        return [record]
    if len({len(record[name]) for name in spread}) > 1:
        raise ValueError(f"this record holds several rows, so {' and '.join(spread)} must be lists of one length")
    return [record | {name: record[name][i] for name in spread} for i in range(len(record[spread[0]]))]


def _values(row: Record, reading: columns.Reading, roles: list[str], maths: bool) -> Record | str:
    """The row's value for each role, or the cause for which the row is skipped."""
    question = _question(row, reading["question"])
    list_means = reading["answer_is"] if reading.get("answer_is") in ("all", "first") else ""
    reference = tidy(
        as_reference(row.get(columns.plain(reading["reference"])), maths, list_means), row, is_reference=True
    )
    if not (question and reference):
        return f"the {'reference' if question else 'question'} is missing"
    if re.fullmatch(r"(?i)(grand |sub)?totals?:?", question):
        return "a spreadsheet's total is no question"
    if reading.get("decimal_comma") == "yes" and re.fullmatch(r"\D{0,2}\d+(\.\d{3})*(,\d+)?\D*", reference):  # 1.200,5
        reference = reference.replace(".", "").replace(",", ".")
    if options := reading["options"] and multiple_choice.options_of(row, reading["options"].split("+")):
        question += "".join(f"\n{letter}) {text}" for letter, text in multiple_choice.lettered(options).items())
        if reading["answer_is"] not in (letters := multiple_choice.letters_named(reference, options)):
            raise ValueError(f"the reference {reference[:60]!r} is no option's {reading['answer_is']}")
        reference = letters[reading["answer_is"]]
    elif maths and reference in ("proof", "notfound"):  # what NuminaMath has where there is no answer
        return f"the reference is the placeholder {reference!r}"
    values: Record = {"question": question, "reference": verifier.reference_answer(reference) if maths else reference}

    if "completion" not in roles:
        systems = [row.get(name) for name in dict.fromkeys([reading["system"], "system_prompt"])]
        systems += [text for role, text in turns(row.get(columns.plain(reading["question"]))) if role == "system"]
        return values | {"system": "\n\n".join(as_text(text) for text in systems if not is_blank(text))}
    completion = row.get(columns.plain(reading["completion"]))
    if is_blank(completion) and not isinstance(completion, str):  # an empty text is a completion too
        return "the completion is missing"
    if "label" in roles:
        if not (label := as_text(row.get(columns.plain(reading["label"]))).strip().lower()):
            return "the label is missing"
        if label not in LABELS:
            raise ValueError(f"the label {label[:60]!r} is none of {', '.join(LABELS)}")
        values["label"] = LABELS[label]
    return values | {"completion": as_text(completion), "finished": LABELS.get(str(row.get("finished")).lower(), True)}


def _question(row: Record, template: str) -> str:
    """Fill in a template such as "{body}. {question}". A part that ends in punctuation gets no second full stop."""
    parts = {name: tidy(as_text(row.get(name)), row) for name in columns.named_in(template)}

    def filled(match: re.Match) -> str:
        text = parts[columns.plain(match[1])]
        return text if text.endswith((".", ",", "?", "!")) else text + match[2]

    if not any(parts.values()) or "{" not in template:
        return "".join(parts.values())
    return re.sub(columns.TEMPLATE_PART.pattern + r"(\.?)", filled, template).strip()


def report_dropped(rows: list, kept: list, why: str) -> list:
    if not kept:
        raise ValueError(f"none are left: {len(rows)} {why}")
    if len(kept) < len(rows):
        runtime.say(f"dropped: {len(rows) - len(kept)} {why}")
    return kept
