"""From a file or a hub data set to its records, one at a time, each with its place.

These are our own readers because `datasets` guesses types: it turns 007 into 7. docs/data.md has the rules
and the limits.
"""

import csv
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

import chardet

BENCHMARKS = {
    "gsm8k": "openai/gsm8k:main",
    "svamp": "ChilleD/SVAMP::train+test",  # together, the original 1,000 problems
    "math500": "HuggingFaceH4/MATH-500",
    "olympiadbench": "Hothan/OlympiadBench:OE_TO_maths_en_COMP",
    "odyssey": "MathOdyssey/MathOdyssey",
}
# For each role, tiers of column names. The first tier with a match wins; two matches in it are ambiguous.
COLUMNS = {
    "question": ["question problem problem_statement", "prompt", "query", "instruction", "input", "messages"],
    "reference": [
        "reference_answer final_answer ground_truth reward_model correct_answer correct_option answerkey answer_key",
        "answer target gold expected_answer",
        "solution",
        "reference",  # may also be a source's URL
    ],
    "completion": ["completion", "response output"],
    "label": ["label gold_correct", "correct is_correct"],
}
# With KOI8 or DOS code pages to choose from too, chardet often takes the sign of "3 × 4" for a letter.
ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 mac-roman cp874 cp932 cp949 gb18030 big5".split()
ENCODINGS += ["euc-jp", "iso8859-2", "iso8859-7", "mac-cyrillic", *(f"cp{page}" for page in range(1250, 1259))]
MAX_FILE = 4 * 10**9  # bytes
MAX_CELL = 10**6  # characters in a cell that we use
MAX_ROW = 64 * MAX_CELL  # bytes in a row of a Parquet file, once unpacked
# A cell that opens with a quotation mark but is no quoted cell. Many programs write TSV with no quoting.
QUOTATION = re.compile(r'(?:\A|\t)"(?:[^"\t]|"")*+(?:"[^\t\n]|\t[^"]*\Z)')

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
        if file.read(4) == b"PAR1":
            return parquet_records(source, path)
    text = re.sub(r"\r\r?\n?", "\n", text_of(source, path.read_bytes())).removesuffix("\x1a")
    suffix = path.suffix.lower()
    looks_like_json = suffix not in (".csv", ".tsv") and re.match(r"\s*[{\[]", text)
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        return json_records(source, text)
    return csv_records(source, text, wanted)


def text_of(source: str, raw: bytes) -> str:
    found = chardet.detect(raw, include_encodings=ENCODINGS, max_bytes=len(raw) + 1, no_match_encoding=None)
    if found["encoding"] is None:
        raise ValueError(f"{source} is not text. Unpack an archive, and of a workbook, save it as CSV")
    with located(source, "damaged or cut short"):
        return raw.decode(found["encoding"])


def hub_records(source: str, preferred: str, wanted: Wanted) -> Rows:
    import datasets  # slow to import, and files do not need it

    name, config, split = (source.split(":") + ["", ""])[:3]
    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
        elif (builder := datasets.load_dataset_builder(name, config or None)).name == "csv":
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
        if isinstance(splits[part], list):  # CSV files
            for file in splits[part]:
                yield from file_records(file, Path(file), wanted)
        else:
            yield from ((f"{part} row {i}", record) for i, record in enumerate(splits[part], 1))


def parquet_records(source: str, path: Path) -> Rows:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20)
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        if any(group.total_byte_size > MAX_ROW * max(group.num_rows, 1) for group in groups):
            raise ValueError(f"a cell is far over the limit of {MAX_CELL:,} characters")
        rows = (row for batch in file.iter_batches(32) for row in batch.to_pylist())
        yield from ((f"row {i}", record) for i, record in enumerate(rows, 1))
    except (ValueError, OSError) as error:
        raise ValueError(f"{source} is damaged or too large: {error}") from error


def json_records(source: str, text: str) -> Rows:
    """Objects one after another, or in an array. Stepping through them gives each its line."""
    decoder = json.JSONDecoder(parse_float=Decimal, strict=False)
    gap = re.compile(r"[\s,\ufeff]*")
    at, line = 0, 1  # our place in the text, and that place's line
    array_line = 0  # where the open array began
    while (start := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        if text[start] == ("]" if array_line else "["):
            array_line, at = 0 if array_line else line, start + 1
            continue
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = str(getattr(error, "msg", error)).replace("escape", "escape; a backslash is written twice")
            raise ValueError(f"{source}, line {line}: broken JSON in the record that starts here: {cause}") from None
        yield from ((f"line {line}{key}", record) for key, record in unwrap(value))
        line += text.count("\n", start, at)
    if array_line:
        raise ValueError(f"{source}, line {array_line}: broken JSON: the array that starts here never ends")


def unwrap(value: Any) -> list[tuple[str, Any]]:
    """The records in {"Problem_1": {...}, ...} or {"data": [...]}; any other value is itself a record."""
    if isinstance(value, dict) and not matching(list(value), [tier.split() for tier in COLUMNS["question"]]):
        if value and all(isinstance(inner, dict) for inner in value.values()):
            return [(f", {key}", inner) for key, inner in value.items()]
        tables = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(tables) == 1 and "role" not in tables[0][0]:
            return [(f", item {i}", inner) for i, inner in enumerate(tables[0], 1)]
    return [("", value)]


def csv_records(source: str, text: str, wanted: Wanted) -> Rows:
    csv.field_size_limit(16 * MAX_CELL)
    lines = enumerate((line[0] for line in re.finditer(r".*\n|.+", text)), 1)
    header, delimiter = find_header(source, lines, wanted)
    reference = header.index(matching(header, wanted["reference"])[0])
    width = max(i for i, name in enumerate(header, 1) if name.strip())
    for number, line in lines:
        try:
            if delimiter == "\t" and line.count("\t") >= width - 1 and QUOTATION.search(line):
                cells = line.removesuffix("\n").split("\t")
            else:  # a quoted cell may take further lines
                rest = itertools.chain([line], (more for _, more in lines))
                cells = next(csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True))
            if any(c.strip() for c in cells) and cells != header:
                if any(c.strip() for c in cells[width:]) or len(cells) < width:
                    raise csv.Error(f"{len(cells)} cells under {width} columns; quote text that has {delimiter!r}")
                if delimiter == ";" and re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", cells[reference].strip()):
                    raise csv.Error(f"is {cells[reference]} a decimal or a list? Write 3.5, or 3, 5 with a space")
                yield f"line {number}", Cells(zip(header, cells, strict=False))
        except csv.Error as error:
            raise ValueError(f"{source}, line {number}: {error}") from None


def find_header(source: str, lines: Iterator[tuple[int, str]], wanted: Wanted) -> tuple[list[str], str]:
    """The first line that, under some delimiter, names every column we need: its cells and that delimiter."""
    seen = ""
    for number, line in itertools.islice(lines, 50):
        seen += line[:80]
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:MAX_CELL]], delimiter=delimiter, skipinitialspace=True), [])
            if all(matching(header, tiers) for tiers in wanted.values()):
                if twice := [name for name in header if name.strip() and header.count(name) > 1]:
                    raise ValueError(f"{source}, line {number}: the header names a column twice: {twice[0]}")
                return header, delimiter
    needs = ",".join(f"{role}=NAME" for role in wanted if role in COLUMNS)
    raise NoColumn(f"{source}, line 1: found no header in {seen[:80]!r}; name it with --columns {needs}")
