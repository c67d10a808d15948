"""Read problems and labelled completions from files and hub data sets.

A source is a benchmark's short name, a hub name (`owner/name[:config[:split]]`), a data set folder,
or a JSON Lines, JSON, CSV, TSV or Parquet file. Columns are found by name. A row is either loaded
or refused with its place and the cause; none is skipped. docs/data.md has the rules.
"""

import codecs
import csv
import io
import itertools
import json
import math
import os
import random
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import verifier

BENCHMARKS = {
    "gsm8k": "openai/gsm8k:main",
    "svamp": "ChilleD/SVAMP::train+test",  # together, the original 1,000 problems
    "math500": "HuggingFaceH4/MATH-500",
    "olympiadbench": "Hothan/OlympiadBench:OE_TO_maths_en_COMP",
    "odyssey": "MathOdyssey/MathOdyssey",
}
# For each role, tiers of column names. The first tier with a match wins; two matches in it are ambiguous.
COLUMNS = {
    "question": ["question problem problem_statement", "prompt", "input query instruction"],
    "reference": [
        "reference reference_answer final_answer ground_truth reward_model",
        "answer target gold expected_answer",
        "solution",
    ],
    "completion": ["completion", "response output"],
    "label": ["label gold_correct", "correct is_correct"],
}
LABELS = dict.fromkeys(["1", "1.0", "true", "yes", "correct"], True)
LABELS |= dict.fromkeys(["0", "0.0", "false", "no", "wrong", "incorrect"], False)
Rows = Iterator[tuple[str, Any]]  # (place, record), such as ("line 3", {...})


@dataclass(frozen=True)
class Problem:
    question: str
    reference: str


@dataclass(frozen=True)
class Example:
    """What the reward model judges, with the right verdict if it is known."""

    question: str
    reference: str
    completion: str
    label: bool | None = None


Row = TypeVar("Row", Problem, Example)


def load_problems(source: str, columns: str = "", split: str = "test") -> list[Problem]:
    """`split` is the one to prefer when a hub data set has several and `source` names none."""
    rows = read(str(source), ["question", "reference"], columns, split)
    problems = [Problem(question, verifier.reference_answer(reference)) for question, reference in rows]
    unreadable = [p.reference for p in problems if not verifier.readable(p.reference)]
    if unreadable and os.environ.get("RANK", "0") == "0":
        count = f"{len(unreadable)} of {len(problems)} references"
        print(f"note: {source}: the rule cannot read {count}, such as {unreadable[0][:60]!r}", file=sys.stderr)
    return problems


def load_examples(source: str, columns: str = "", split: str = "test", labelled: bool = True) -> list[Example]:
    roles = ["question", "reference", "completion"] + ["label"] * labelled
    return [Example(*values) for values in read(str(source), roles, columns, split)]


def split_by_question(rows: Sequence[Row], share: float, seed: int) -> tuple[list[Row], list[Row]]:
    """Hold out `share` of the questions. Rows that repeat a question stay on one side."""
    questions = list(dict.fromkeys(row.question for row in rows))
    held_out = set(random.Random(seed).sample(questions, math.ceil(min(share, 1) * len(questions) - 1e-9)))
    return [r for r in rows if r.question not in held_out], [r for r in rows if r.question in held_out]


def read(source: str, roles: Sequence[str], columns: str, split: str) -> list[list[Any]]:
    """For each row of the source, one value per role."""
    wanted = {role: [tier.split() for tier in COLUMNS[role]] for role in roles}
    for pair in filter(None, columns.split(",")):
        role, _, name = pair.partition("=")
        if role.strip() not in COLUMNS or not name:
            raise ValueError(f"--columns takes ROLE=NAME pairs with roles {', '.join(COLUMNS)}, not {pair!r}")
        if role.strip() in wanted and source not in BENCHMARKS:
            wanted[role.strip()] = [[plain(name)]]
    table = []
    for place, record in records(source, wanted, split):
        try:
            if not isinstance(record, dict):
                raise ValueError("expected an object with named fields")
            table.append([cell(record, role, tiers) for role, tiers in wanted.items()])
        except ValueError as error:
            raise ValueError(f"{source}, {place}: {error}") from None
    if not table:
        raise ValueError(f"{source} has no rows")
    return table


# ---- From a record to its values


def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def matching(names: Sequence[str], tiers: list[list[str]]) -> list[str]:
    return next((found for tier in tiers if (found := [name for name in names if plain(name) in tier])), [])


def cell(record: dict[str, Any], role: str, tiers: list[list[str]]) -> Any:
    found = matching(list(record), tiers)
    if not found or any(record[name] != record[found[0]] for name in found[1:]):
        cause = f"{' and '.join(found)} could each be the {role}" if found else f"no {role} among {list(record)}"
        raise ValueError(f"{cause}; name its column with --columns {role}=NAME")
    if record[found[0]] is None:
        raise ValueError(f"the {role} is missing")
    text = as_text(record[found[0]]).replace("\r\n", "\n")
    if role == "completion":
        return text  # may be empty: that is a completion too
    text = text.replace("\xa0", " ").strip()
    if text.endswith("\\noindent"):  # Math Odyssey's LaTeX debris
        text = text.removesuffix("\\noindent").rstrip().removesuffix("\\end{problem}").rstrip("\\ \t\n")
        text = text.removesuffix(".") if role == "reference" else text
    if not text:
        raise ValueError(f"the {role} is empty")
    if role == "label":
        if text.lower() not in LABELS:
            raise ValueError(f"the label {text!r} is none of {', '.join(LABELS)}")
        return LABELS[text.lower()]
    if role == "question" and (body := matching(list(record), [["body"]])):  # SVAMP
        story = as_text(record[body[0]] or "").strip()
        return f"{story}{'' if story[-1:] in '.,?!' else '.'} {text}".strip()
    return text


def as_text(value: Any) -> str:
    """Strings stay as typed; numbers lose a trailing .0; chats, lists and verl's records are unwrapped."""
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        if not number.is_finite() or abs(number.adjusted()) > 1000:
            raise ValueError(f"{value} is not a usable number")
        return re.sub(r"\.0+$", "", format(number, "f"))
    if isinstance(value, list) and value and all(isinstance(m, dict) and "role" in m for m in value):
        turns = [message.get("content") for message in value if message["role"] != "system"]
        if len(turns) != 1:
            raise ValueError(f"a chat must hold one turn besides the system's, not {len(turns)}")
        return as_text(turns[0])
    if isinstance(value, list):
        return ", ".join(map(as_text, value))
    if isinstance(value, dict):
        inner = [value[key] for key in ("ground_truth", "target", "solution") if value.get(key) not in (None, "")]
        return as_text(inner[0] if inner else None)
    if not isinstance(value, str | int):
        raise ValueError("expected text or a number")
    return str(value)


# ---- From a source to its records


def records(source: str, wanted: dict[str, list[list[str]]], split: str) -> Rows:
    path = Path(source).expanduser()
    if path.is_file():
        raw = path.read_bytes()
        if raw.startswith(b"PAR1"):
            return parquet_records(source, raw)
        text = decode(source, raw)
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        if is_json or (path.suffix.lower() not in (".csv", ".tsv") and text.lstrip()[:1] in ("{", "[")):
            return json_records(source, text)
        return csv_records(source, text, wanted)
    like_a_file = path.suffix.lower() in (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet")
    like_a_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.*)?", source) and not like_a_file
    if source in BENCHMARKS or like_a_hub_name or Path(source.split(":")[0] or path).is_dir():
        return hub_records(BENCHMARKS.get(source, source), split)
    raise FileNotFoundError(f"no such file: {source}. Give a file, a hub data set or one of {', '.join(BENCHMARKS)}")


def hub_records(source: str, preferred: str) -> Rows:
    import datasets  # slow to import, and files do not need it

    name, config, split = (source.split(":") + ["", ""])[:3]
    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, config or None)
    except Exception as error:  # the hub's clients raise many kinds
        cause = str(error).strip().splitlines()[:1]
        raise ValueError(f"cannot load the data set {name}: check the name, or give a file. {cause}") from error
    splits = loaded if isinstance(loaded, dict) else {preferred: loaded}
    for part in (split or (next(iter(splits)) if len(splits) == 1 else preferred)).split("+"):
        if part not in splits:
            raise ValueError(f"{name} has the splits {list(splits)}: choose with {name}:{config}:SPLIT")
        yield from ((f"{part} row {i}", record) for i, record in enumerate(splits[part], 1))


def parquet_records(source: str, raw: bytes) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(io.BytesIO(raw)).iter_batches(1024)
        for i, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {i}", record
    except (ValueError, OSError) as error:
        raise ValueError(f"{source} is damaged: {error}") from error


def decode(source: str, raw: bytes) -> str:
    """UTF-8, UTF-16 or Windows-1252, with every kind of line end as a newline."""
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError(f"{source} is a workbook or an archive: unpack it, or save it as CSV")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:
        encoding = "utf-16-le" if raw[0] else "utf-16-be"
    else:  # one valid multi-byte character shows that the file is meant as UTF-8
        encoding = "cp1252" if raw.decode("utf-8", "ignore").isascii() else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{source}, line {line}: not valid {encoding}; save the file as UTF-8") from None
    return re.sub(r"\r\r?\n?", "\n", text).removesuffix("\x1a")


def json_records(source: str, text: str) -> Rows:
    """Objects one after another, or in one array. Stepping through them gives each its line."""
    decoder, gap = json.JSONDecoder(parse_float=Decimal, strict=False), re.compile(r"[\s,\ufeff]*")
    text = text.rstrip()
    in_array = text.lstrip().startswith("[") and text.endswith("]")
    at, stop = (text.index("[") + 1, len(text) - 1) if in_array else (0, len(text))
    line, counted = 1, 0
    while (at := gap.match(text, at).end()) < stop:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{source}, line {line}: broken JSON in the record that starts here: {error}") from None
        yield from ((f"line {line}{key}", record) for key, record in unwrap(value))


def unwrap(value: Any) -> list[tuple[str, Any]]:
    """The records in {"Problem_1": {...}, ...} or {"data": [...]}; any other value is itself a record."""
    if isinstance(value, dict) and not matching(list(value), [tier.split() for tier in COLUMNS["question"]]):
        if value and all(isinstance(inner, dict) for inner in value.values()):
            return [(f", {key}", inner) for key, inner in value.items()]
        tables = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(tables) == 1 and "role" not in tables[0][0]:
            return [(f", item {i}", inner) for i, inner in enumerate(tables[0], 1)]
    return [("", value)]


def csv_records(source: str, text: str, wanted: dict[str, list[list[str]]]) -> Rows:
    """The header is the first line that, under some delimiter, names every column we need."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    for skipped, delimiter in itertools.product(range(min(50, len(lines))), ",;\t|"):
        header = next(csv.reader([lines[skipped]], delimiter=delimiter, skipinitialspace=True), [])
        if all(matching(header, tiers) for tiers in wanted.values()):
            break
    else:
        needs = ",".join(f"{role}=NAME" for role in wanted)
        raise ValueError(f"{source}, line 1: found no header in {text[:80]!r}; name it with --columns {needs}")
    used = [name for tiers in wanted.values() for name in matching(header, tiers)]
    if len(set(used)) < len(used):
        raise ValueError(f"{source}, line {skipped + 1}: the header names a column twice: {used}")
    reference = header.index(matching(header, wanted["reference"])[0])
    width = max(i for i, name in enumerate(header, 1) if name.strip())
    reader = csv.reader(lines[skipped + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    start = skipped + 2
    try:
        for cells in reader:
            if any(c.strip() for c in cells) and cells != header:
                if any(c.strip() for c in cells[width:]) or len(cells) < width:
                    raise csv.Error(f"{len(cells)} cells under {width} columns; quote text that has {delimiter!r}")
                if delimiter == ";" and re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", cells[reference].strip()):
                    raise csv.Error(f"is {cells[reference]} a decimal or a list? Write 3.5, or 3, 5 with a space")
                yield f"line {start}", dict(zip(header, cells, strict=False))
            start = skipped + 2 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{source}, line {start}: {error}") from None
