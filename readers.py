"""From a file or a hub data set to its records, one at a time, each with its place.

These are our own readers because `datasets` guesses types: it turns 007 into 7. They read no further than
they are asked to. docs/data.md has the rules and the limits.
"""

import csv
import functools
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer

BENCHMARKS = {
    "gsm8k": "openai/gsm8k:main",
    "svamp": "ChilleD/SVAMP::train+test",  # together, the original 1,000 problems
    "math500": "HuggingFaceH4/MATH-500",
    "olympiadbench": "Hothan/OlympiadBench:OE_TO_maths_en_COMP",
    "odyssey": "MathOdyssey/MathOdyssey",
}
# For each role, tiers of column names. The first tier with a match wins; two matches in it are ambiguous.
COLUMNS = {
    "question": ["question problem problem_statement", "prompt", "input query instruction", "messages"],
    "reference": [
        "reference reference_answer final_answer ground_truth reward_model",
        "answer target gold expected_answer",
        "solution",
    ],
    "completion": ["completion", "response output"],
    "label": ["label gold_correct", "correct is_correct"],
}
MAX_FILE = 4 * 10**9  # bytes
MAX_CELL = 10**6  # characters in a cell that we use
MAX_LINE = 16 * MAX_CELL  # characters in any other cell, and in a line of a table
TOO_LONG = f"a cell is far over the limit of {MAX_CELL:,} characters"
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
BLOCK = 2**20  # bytes read at a time

Rows = Iterator[tuple[str, Any]]  # (place, record), such as ("line 3", {...})
Wanted = dict[str, list[list[str]]]  # the tiers of names for each role


class NoColumn(ValueError):
    """A file lacks a column that is wanted."""


class Cells(dict):
    """A row of a table. Unlike JSON, it has no escapes that could have gone wrong."""


@functools.lru_cache(1024)
def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def matching(names: Sequence[str], tiers: list[list[str]]) -> list[str]:
    for tier in tiers:
        if found := [name for name in names if plain(name) in tier]:
            return found
    return []


@contextmanager
def located(source: str, place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        kind = NoColumn if isinstance(error, NoColumn) else ValueError
        raise kind(f"{source}, {place}: {error}") from None


def records(source: str, wanted: Wanted, split: str) -> Rows:
    path = Path(source).expanduser()
    if path.is_file():
        return file_records(source, path, wanted)
    like_a_file = path.suffix.lower() in (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet")
    like_a_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.*)?", source) and not like_a_file
    if source in BENCHMARKS or like_a_hub_name or Path(source.split(":")[0] or path).is_dir():
        return hub_records(BENCHMARKS.get(source, source), split, wanted)
    raise FileNotFoundError(f"no such file: {source}. Give a file, a hub data set or one of {', '.join(BENCHMARKS)}")


def file_records(source: str, path: Path, wanted: Wanted) -> Rows:
    if path.stat().st_size > MAX_FILE:
        raise ValueError(f"{source} is over the limit of {MAX_FILE / 1e9:g} GB for a file: use a part of it")
    with path.open("rb") as file:
        if file.peek(4).startswith(b"PAR1"):
            yield from parquet_records(source, path)
            return
        blocks = text_blocks(source, file)
        first = next(blocks, "")
        suffix = path.suffix.lower()
        looks_like_json = suffix not in (".csv", ".tsv") and first.lstrip().startswith(("{", "["))
        if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
            yield from json_records(source, itertools.chain([first], blocks))
        else:
            yield from csv_records(source, itertools.chain([first], blocks), wanted)


def hub_records(source: str, preferred: str, wanted: Wanted | None = None) -> Rows:
    import datasets  # slow to import, and files do not need it

    name, config, split = (source.split(":") + ["", ""])[:3]
    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
        elif (builder := datasets.load_dataset_builder(name, config or None)).name == "csv" and wanted:
            loaded = dict(datasets.DownloadManager().download_and_extract(dict(builder.config.data_files)))
        else:
            loaded = datasets.load_dataset(name, config or None)
    except Exception as error:  # the hub's clients raise many kinds
        cause = str(error).strip().splitlines()[:1]
        raise ValueError(f"cannot load the data set {name}: check the name, or give a file. {cause}") from error
    splits = loaded if isinstance(loaded, dict) else {preferred: loaded}
    default = str(next(iter(splits))) if len(splits) == 1 else preferred
    for part in (split or default).split("+"):
        if part not in splits:
            raise ValueError(f"{name} has the splits {list(map(str, splits))}: choose with {name}:{config}:SPLIT")
        if wanted and isinstance(splits[part], list):  # CSV files
            for file in splits[part]:
                yield from file_records(file, Path(file), wanted)
        else:
            yield from ((f"{part} row {i}", record) for i, record in enumerate(splits[part], 1))


def parquet_records(source: str, raw: bytes | Path) -> Rows:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(raw) if isinstance(raw, bytes) else raw, buffer_size=BLOCK)
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        if any(group.total_byte_size > 4 * MAX_LINE * max(group.num_rows, 1) for group in groups):
            raise ValueError(TOO_LONG)
        rows = (row for batch in file.iter_batches(32) for row in batch.to_pylist())
        yield from ((f"row {i}", record) for i, record in enumerate(rows, 1))
    except (ValueError, OSError) as error:
        raise ValueError(f"{source} is damaged or too large: {error}") from error


# ---- Text


def text_blocks(source: str, file: BinaryIO) -> Iterator[str]:
    """The file's text, with every kind of line end as a newline."""
    if file.read(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError(f"{source} is a workbook or an archive: unpack it, or save it as CSV")
    file.seek(0)
    blocks = iter(lambda: file.read(BLOCK) + file.readline(BLOCK), b"")
    telling = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    encoding = encoding_of(telling + b"\0" * (len(telling) % 2))  # UTF-16 needs whole pairs of bytes
    if encoding == "cp1252":
        print(f"note: {source} is not UTF-8, and is read as Windows-1252", file=sys.stderr)
    file.seek(0)
    with io.TextIOWrapper(file, encoding, newline="\n") as text:
        try:
            while block := text.read(BLOCK) + text.readline(BLOCK):
                yield re.sub(r"\r\r?\n?", "\n", block).removeprefix("\ufeff").removesuffix("\x1a")
        except UnicodeDecodeError as error:
            place = file.tell() - len(error.object) + error.start
            file.seek(0)
            line = 1 + file.read(place).count(b"\n")
            raise ValueError(f"{source}, line {line}: not valid {encoding}; save the file as UTF-8") from None


def encoding_of(raw: bytes) -> str:
    """Of the encodings that fit, the usual one. Left to choose, the library reads a lone π in UTF-8 as cp1252.

    UTF-16 read as bytes starts with NULs, and bytes read as UTF-16 hold no ASCII.
    """
    fits = charset_normalizer.from_bytes(raw, cp_isolation=ENCODINGS, threshold=100.0)
    names = [fit.encoding for fit in fits if "\0" not in str(fit)[:16] and re.search("[!-~]", str(fit))]
    return next((name for name in ["utf_8", "cp1252", *names] if name in names), "utf_8")


def decode(source: str, raw: bytes) -> str:
    return "".join(text_blocks(source, io.BytesIO(raw)))


def json_records(source: str, text: str | Iterable[str]) -> Rows:
    """Objects one after another, or in an array. Stepping through them gives each its line."""
    decoder = json.JSONDecoder(parse_float=Decimal, strict=False)
    gap = re.compile(r"[\s,\ufeff]*")
    blocks = iter([text] if isinstance(text, str) else text)
    held, at, line = "", 0, 1  # the text at hand, our place in it, and that place's line
    array_line = 0  # where the open array began
    while True:
        start = gap.match(held, at).end()  # type: ignore[union-attr]
        line, at = line + held.count("\n", at, start), start
        if held.startswith("]" if array_line else "[", at):
            array_line, at = 0 if array_line else line, at + 1
            continue
        try:
            value, end = decoder.raw_decode(held, at)
        except json.JSONDecodeError as error:
            in_string = error.msg.startswith("Unterminated")
            if in_string and len(held) - error.pos > MAX_LINE:
                raise ValueError(f"{source}, line {line}: {TOO_LONG}") from None
            only_cut_short = in_string or error.pos > len(held) - 16
            more = "".join(itertools.islice(blocks, 1 + (len(held) - at) // BLOCK)) if only_cut_short else ""
            if more:
                held, at = held[at:] + more, 0
                continue
            if at == len(held) and not array_line:
                return
            cause = f"{error.msg}; a backslash is written twice" if "escape" in error.msg else error.msg
            line = line if at < len(held) else array_line
            raise ValueError(f"{source}, line {line}: broken JSON in the record that starts here: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{source}, line {line}: broken JSON in the record that starts here: {error}") from None
        yield from ((f"line {line}{key}", record) for key, record in unwrap(value))
        line, at = line + held.count("\n", at, end), end


def unwrap(value: Any) -> list[tuple[str, Any]]:
    """The records in {"Problem_1": {...}, ...} or {"data": [...]}; any other value is itself a record."""
    if isinstance(value, dict) and not matching(list(value), [tier.split() for tier in COLUMNS["question"]]):
        if value and all(isinstance(inner, dict) for inner in value.values()):
            return [(f", {key}", inner) for key, inner in value.items()]
        tables = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(tables) == 1 and "role" not in tables[0][0]:
            return [(f", item {i}", inner) for i, inner in enumerate(tables[0], 1)]
    return [("", value)]


def lines_of(source: str, blocks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        *lines, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in lines)
        if len(rest) > MAX_LINE:
            raise ValueError(f"{source}: {TOO_LONG}")
    yield rest


def csv_records(source: str, text: str | Iterable[str], wanted: Wanted) -> Rows:
    csv.field_size_limit(MAX_LINE)
    lines = lines_of(source, [text] if isinstance(text, str) else text)
    header_line, header, delimiter = find_header(source, lines, wanted)
    reference = header.index(matching(header, wanted["reference"])[0])
    width = max(i for i, name in enumerate(header, 1) if name.strip())
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = header_line + 1
    try:
        for cells in reader:
            if any(c.strip() for c in cells) and cells != header:
                if any(c.strip() for c in cells[width:]) or len(cells) < width:
                    raise csv.Error(f"{len(cells)} cells under {width} columns; quote text that has {delimiter!r}")
                if delimiter == ";" and re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", cells[reference].strip()):
                    raise csv.Error(f"is {cells[reference]} a decimal or a list? Write 3.5, or 3, 5 with a space")
                yield f"line {start}", Cells(zip(header, cells, strict=False))
            start = header_line + 1 + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{source}, line {start}: {TOO_LONG if 'field limit' in str(error) else error}") from None


def find_header(source: str, lines: Iterator[str], wanted: Wanted) -> tuple[int, list[str], str]:
    """The first line that, under some delimiter, names every column we need: its number, cells and delimiter."""
    seen = ""
    for number, line in enumerate(itertools.islice(lines, 50), 1):
        seen += line[:80]
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:MAX_CELL]], delimiter=delimiter, skipinitialspace=True), [])
            if all(matching(header, tiers) for tiers in wanted.values()):
                used = [name for tiers in wanted.values() for name in matching(header, tiers)]
                if len(set(used)) < len(used):
                    raise ValueError(f"{source}, line {number}: the header names a column twice: {used}")
                return number, header, delimiter
    needs = ",".join(f"{role}=NAME" for role in wanted)
    raise NoColumn(f"{source}, line 1: found no header in {seen[:80]!r}; name it with --columns {needs}")
