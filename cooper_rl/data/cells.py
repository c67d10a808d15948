"""From what a cell stores to text: numbers, chats, lists and records, also where they were saved as text."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy

import verifier

Record = dict[str, Any]
MAX_CELL = 10**6  # characters
ANSWER_KEYS = "ground_truth", "target", "solution", "value", "text"  # of a record that holds the reference
# A chat or such a record that was saved as text: "[{'role': 'user', ...}]", "{'ground_truth': '4'}"
SAVED_CHAT = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']\s*:.*\}\s*\]\s*""", re.S)
SAVED_ANSWER = re.compile(rf"""\s*\{{.*["']({"|".join(ANSWER_KEYS)})["']\s*:.*\}}\s*""", re.S)
# LaTeX typed into JSON with one backslash: \frac has become a form feed and "rac", \times a tab and "imes".
LOST_BACKSLASH = re.compile(
    r"\f(?=rac|orall|box)|\x08(?=[a-z])|\r(?=ight|ho\b|angle|floor|ceil)|\n(?=abla|otin\b)"
    r"|((?<=[\w})])|(?<=[\w})] ))\n(?=eq[ \d\\][^:=\n$]*([\n$]|\Z))"  # "x \neq 0", but no line that starts "eq 1:"
    r"|\t(?=imes|ext[a-z]*\{|heta|frac|riangle|ilde|au\b|an ?[\\(^{\d]|an [a-z]\b|o ?[\\\d])"
)


class TableRow(dict):
    """A record from a CSV or TSV file."""

    def __init__(self, cells: Iterable[tuple[str, str]], delimiter: str) -> None:
        super().__init__(cells)
        self.delimiter = delimiter


def is_blank(value: Any) -> bool:
    is_nan = value != value  # how pandas writes an empty cell
    return value is None or is_nan or value == [] or (isinstance(value, str) and not value.strip())


def unpacked(value: Any) -> Any:
    """A list or a record that was saved as JSON or, as pandas does, as Python prints it. Nothing is run."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and len(value) <= MAX_CELL:
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(re.sub(r"\}\n +\{", "}, {", value.strip()))  # numpy prints no commas
    return value


def turns(value: Any) -> list[tuple[str, Any]]:
    """The (role, content) turns of a chat. Empty for any other value."""
    if isinstance(value, str) and SAVED_CHAT.fullmatch(value) and isinstance(value := unpacked(value), str):
        raise ValueError("the cell holds a chat saved as text, which cannot be read back: save it as JSON")
    if isinstance(value, list) and all(isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in value):
        return [(turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))) for turn in value]
    return []


def as_text(value: Any) -> str:
    """Strings stay as typed, 51.0 becomes 51, a chat gives its one turn, and a table or a record loses nothing."""
    if chat := turns(value):
        said = [content for role, content in chat if role != "system"]
        if len(said) != 1:
            raise ValueError(f"a chat must hold one turn besides the system's, not {len(said)}")
        return as_text(said[0])
    if isinstance(value, dict):
        is_text_part = value.get("type") == "text"  # of a chat's turn
        return as_text(value["text"]) if is_text_part else "\n".join(f"{k}: {as_text(v)}" for k, v in value.items())
    if isinstance(value, list):
        return "\n".join(" | ".join(map(as_text, row)) if isinstance(row, list) else as_text(row) for row in value)
    if isinstance(value, float | Decimal) and not is_blank(value):
        if not (number := Decimal(str(value))).is_finite() or abs(number.adjusted()) > 1000:
            raise ValueError(f"{value} is not a usable number")
        return format(number, "f").removesuffix(".0")
    text = value if isinstance(value, str) else "" if is_blank(value) else str(value)
    if len(text) > MAX_CELL:
        raise ValueError(f"a cell has {len(text):,} characters, over the limit of {MAX_CELL:,}")
    if half := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"a cell holds half a character, the lone surrogate {half[0]!r}")
    return text.replace("\r\n", "\n")


def tidy(text: str, record: Record, is_reference: bool = False) -> str:
    """A question or a reference of this record, with lost backslashes restored and Math Odyssey's debris removed."""
    if not isinstance(record, TableRow):
        text = LOST_BACKSLASH.sub(lambda control: json.dumps(control[0])[1:-1], text)
    text = text.replace("\xa0", " ").strip()
    if text.endswith("\\noindent"):
        text = text.removesuffix("\\noindent").rstrip().removesuffix("\\end{problem}").rstrip("\\ \t\n")
        text = text.removesuffix(".") if is_reference else text
    return text


def as_reference(value: Any, maths: bool, list_means: str = "") -> str:
    """Undo the ways of storing a reference. A rule of the user's own gets a list or a record whole, as JSON."""
    if isinstance(value, str) and (maths or "ground_truth" in value) and SAVED_ANSWER.fullmatch(value):
        value = unpacked(value)
    if isinstance(value, dict) and (maths or list_means == "first" or "ground_truth" in value):
        inner = next((value[key] for key in ANSWER_KEYS if not is_blank(value.get(key))), None)
        return as_reference(inner, maths, list_means)
    if isinstance(value, float) and not value.is_integer() and abs(value) < 1e9 and len(repr(value)) > 12:
        is_fp32 = float(numpy.float32(value)) == value  # then 0.10000000149 was 0.1
        value = Decimal(str(numpy.float32(value))) if is_fp32 else value
    if (maths or list_means) and isinstance(value, str) and re.fullmatch(r"""\[\s*(".*"|'[^\\]*')\s*\]""", value, re.S):
        value = unpacked(value)  # ["43"]
    if not isinstance(value, list | dict) or not value or turns(value):
        return as_text(value)
    if not maths and list_means != "first":
        return json.dumps(value, ensure_ascii=False, default=float)
    if len(value) > 1 and all(isinstance(row, list) for row in value):
        rows = (" & ".join(map(as_text, row)) for row in value)
        return r"\begin{pmatrix} " + r" \\ ".join(rows) + r" \end{pmatrix}"
    first, *others = texts = [as_reference(item, maths, "all") for item in value]
    if list_means == "first" or all(verifier.verify(first, rf"\boxed{{{other}}}") for other in others):
        return first
    if list_means != "all":
        advice = "--columns answer_is=all if an answer needs them all, or --columns answer_is=first if any one will do"
        raise ValueError(f"the reference lists several values, which is ambiguous. Add {advice}")
    return ", ".join(texts)
