"""From a file or a hub data set to its records. `datasets` cannot read our files: it turns the text 007 into 7."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import chardetng_py
import webencodings

from cooper_rl import runtime
from cooper_rl.data.cells import MAX_CELL, TableRow

BENCHMARKS = {
    "gsm8k": "openai/gsm8k:main",
    "svamp": "ChilleD/SVAMP::train+test",  # together, the original 1,000 problems
    "math500": "HuggingFaceH4/MATH-500",
    "olympiadbench": "Hothan/OlympiadBench:OE_TO_maths_en_COMP",
    "odyssey": "MathOdyssey/MathOdyssey",
}
MAX_FILE = 4 * 10**9  # bytes
MAX_ROW = 64 * MAX_CELL  # characters or bytes in one row
# A TSV cell that opens with a quotation mark but is not a quoted cell, as in: "Ten" is what?
UNQUOTED = re.compile(r'(?:\A|\t)"(?:[^"\t]|"")*+(?:"[^\t\n]|\t[^"]*\Z)')

Records = Iterator[tuple[str, Any]]  # (place, record), such as ("line 3", {...})
Lines = Iterator[tuple[int, str]]  # numbered from 1
IsHeader = Callable[[list[str]], bool]  # does this line of a table name the columns that are needed?


class NoColumn(ValueError):
    """A file lacks a column that is needed."""


def parts_of(source: str) -> list[str]:
    r"""NAME[:CONFIG[:SPLIT]] or FILE:FUNCTION, split at its colons. A drive's colon is part of the name.

    >>> parts_of(r"C:\data::test")
    ['C:\\data', '', 'test']
    """
    return [source] if Path(source).exists() else re.split(r":(?![\\/])", source)


def records(source: str, split: str, is_header: IsHeader) -> Records:
    path = Path(source).expanduser()
    if path.is_file():
        return _file_records(path, is_header)
    like_a_file = path.suffix.lower() in (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet")
    like_a_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.*)?", source) and not like_a_file  # owner/name:config
    if source in BENCHMARKS or like_a_hub_name or Path(parts_of(source)[0] or path).is_dir():
        return _hub_records(BENCHMARKS.get(source, source), split, is_header)
    raise FileNotFoundError(f"no such file: {source}. Give a file, a hub data set or one of {', '.join(BENCHMARKS)}")


def _file_records(path: Path, is_header: IsHeader) -> Records:
    if path.stat().st_size > MAX_FILE:
        raise ValueError(f"the file is over the limit of {MAX_FILE / 1e9:g} GB: use a part of it")
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return _parquet_records(path)
    lines = _lines(path)
    first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    looks_like_json = path.suffix.lower() not in (".csv", ".tsv") and first[1].lstrip().startswith(("{", "["))
    if looks_like_json or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_records(itertools.chain([first], lines))
    return _table_records(itertools.chain([first], lines), is_header)


def _lines(path: Path) -> Lines:
    with path.open("rb") as file:  # only lines that are not ASCII tell encodings apart
        sample = b"".join(itertools.islice((line for line in file if not line.isascii()), 1000))
    # The hint "uk" reads a lone ÷ or £ as Western text, but Polish too. Where the hint decides, the file is ambiguous.
    guesses = [chardetng_py.detect(sample, allow_utf8=True, tld=hint) for hint in (b"uk", None)]
    (text, encoding), (other_text, other) = (
        webencodings.decode(sample, g.replace("cp874", "windows-874")) for g in guesses
    )
    for line, other_line in zip(text.split("\n"), other_text.split("\n"), strict=False):
        if line != other_line:
            readings = f"{encoding.name}: {line.strip()[:200]!r}\n  {other.name}: {other_line.strip()[:200]!r}"
            raise ValueError(
                f"it is not Unicode, and its encoding is ambiguous. Save it as UTF-8 (CSV UTF-8)\n  {readings}"
            )
    if not encoding.name.startswith("utf"):
        runtime.note(f"{path} is not Unicode, and is read as {encoding.name}, as in {text.splitlines()[-1][:200]!r}")
    with path.open(encoding=encoding.codec_info.name) as file:
        for number, line in enumerate(file, 1):
            if re.search(r"[\0\x03]", line):
                raise ValueError("this is not text. Unpack an archive; of a workbook, save it as CSV UTF-8")
            yield number, line.lstrip("\ufeff").removesuffix("\x1a")  # a byte-order mark, and DOS's end of file


def _json_records(lines: Lines) -> Records:
    """JSON Lines is read a line at a time. From the first line that is no whole value, the rest is read at once."""
    for number, line in lines:
        try:
            values = list(_json_values(line, number))
        except ValueError:
            values = list(_json_values(line + "".join(more for _, more in lines), number))
        yield from values


def _json_values(text: str, line: int) -> Records:
    """Values that follow one another, or the items of an array. Stepping through them gives each its line."""
    decoder, gap = json.JSONDecoder(parse_float=Decimal, strict=False), re.compile(r"[\s,]*")
    at = array_line = 0  # our place in the text, and the line on which an open array began
    while (start := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        if text[start] == ("]" if array_line else "["):
            array_line, at = 0 if array_line else line, start + 1
            continue
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = str(getattr(error, "msg", error)).replace("escape", "escape; a backslash is written twice")
            raise ValueError(f"line {line}: broken JSON in the record that starts here: {cause}") from None
        yield f"line {line}", value
        line += text.count("\n", start, at)
    if array_line:
        raise ValueError(f"line {array_line}: broken JSON: the array that starts here never ends")


def _table_records(lines: Lines, is_header: IsHeader) -> Records:
    header, delimiter = _find_header(lines, is_header)
    if twice := [name for name in header if name.strip() and header.count(name) > 1]:
        raise ValueError(f"the header names a column twice: {twice[0]}")
    width = max(i for i, name in enumerate(header, 1) if name.strip())
    for number, line in lines:
        usual_limit = csv.field_size_limit(MAX_ROW)
        try:
            if delimiter == "\t" and line.count("\t") >= width - 1 and UNQUOTED.search(line):
                cells = line.removesuffix("\n").split("\t")
            else:  # a quoted cell may take further lines
                rest = itertools.chain([line], (more for _, more in lines))
                cells = next(csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise ValueError(f"line {number}: {error}") from None
        finally:
            csv.field_size_limit(usual_limit)
        if "".join(cells).strip() and cells != header:
            if "".join(cells[width:]).strip():
                raise ValueError(f"line {number}: {len(cells)} cells under {width} columns; quote any {delimiter!r}")
            if len(cells) < width and not is_header(
                header[: len(cells)]
            ):  # other empty cells at the end may be left out
                raise ValueError(f"line {number}: it ends before the column {header[len(cells)]}; quote any line break")
            yield f"line {number}", TableRow(zip(header, cells, strict=False), delimiter)


def _find_header(lines: Lines, is_header: IsHeader) -> tuple[list[str], str]:
    """The header's cells and the delimiter. A title or notes may fill up to 49 lines above the header."""
    seen = ""
    for _, line in itertools.islice(lines, 50):
        seen += line[:80]
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(header):
                return header, delimiter
    raise NoColumn(f"found no header in {seen[:80]!r}; name the columns, as in --columns question=NAME,reference=NAME")


def _parquet_records(path: Path) -> Records:
    import pyarrow.parquet  # slow to import

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if any(group.total_byte_size > MAX_ROW * max(group.num_rows, 1) for group in groups):
            raise ValueError(f"a cell is far over the limit of {MAX_CELL:,} characters")
        rows = (row for batch in file.iter_batches(32) for row in batch.to_pylist())
        yield from ((f"row {i}", record) for i, record in enumerate(rows, 1))
    except (ValueError, OSError) as error:
        raise ValueError(f"the file is damaged or too large: {error}") from error


def _hub_records(source: str, preferred_split: str, is_header: IsHeader) -> Records:
    import datasets  # slow to import

    name, config, split = (parts_of(source) + ["", ""])[:3]
    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
        elif (builder := datasets.load_dataset_builder(name, config or None)).name == "csv":
            loaded = dict(datasets.DownloadManager().download_and_extract(dict(builder.config.data_files)))
        else:
            loaded = datasets.load_dataset(name, config or None)
    except Exception as error:  # the hub's clients raise many kinds
        raise ValueError(f"cannot load it: check the name, or give a file ({runtime.first_line(error)})") from error
    splits = loaded if isinstance(loaded, dict) else {preferred_split: loaded}
    default = str(next(iter(splits))) if len(splits) == 1 else preferred_split
    for part in (split or default).split("+"):
        if part not in splits:
            raise ValueError(f"it has the splits {list(map(str, splits))}: choose with {name}:{config}:SPLIT")
        if isinstance(splits[part], list):  # the paths of CSV files
            yield from (row for file in splits[part] for row in _file_records(Path(file), is_header))
        else:
            yield from ((f"{part} row {i}", record) for i, record in enumerate(splits[part], 1))
