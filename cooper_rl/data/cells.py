"""From what a cell stores to text: numbers, chats, lists and records, also where they were saved as text."""

import ast
import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy

import verifier
from cooper_rl.data.files import MAX_CELL

Record = dict[str, Any]
ANSWER_KEYS = "ground_truth", "target", "solution", "value"
_SAVED_CHAT = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']\s*:.*\}\s*\]\s*""", re.S)
_SAVED_ANSWER = re.compile(rf"""\s*\{{.*["']({"|".join(ANSWER_KEYS)})["']\s*:.*\}}\s*""", re.S)


def is_blank(value: Any) -> bool:
    """NaN is how pandas writes an empty cell."""
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def unpacked(value: Any) -> Any:
    """A list or a record that was saved as JSON or, as pandas does, as Python prints it. Nothing is run."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and len(value) <= MAX_CELL:
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(re.sub(r"\}\n +\{", "}, {", value.strip()))  # numpy prints no commas
    return value


def with_chat_unpacked(value: Any) -> Any:
    is_saved = isinstance(value, str) and value.lstrip().startswith("[") and _SAVED_CHAT.fullmatch(value)
    if is_saved and not is_chat(value := unpacked(value)):
        raise ValueError("the cell holds a chat saved as text, which cannot be read back: save it as JSON")
    return value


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
        return as_text(value["text"] if value.get("type") == "text" else inner(value))
    if not isinstance(value, str | int):
        raise ValueError("expected text or a number")
    return str(value)


def as_passage(value: Any) -> str:
    """Text that goes with a question, where nothing of a table or a record may be lost."""
    if isinstance(value, dict):
        return "\n".join(f"{name}: {as_passage(part)}" for name, part in value.items())
    if isinstance(value, list) and not is_chat(value):
        rows = (" | ".join(map(as_passage, row)) if isinstance(row, list) else as_passage(row) for row in value)
        return "\n".join(rows)
    return "" if is_blank(value) else as_text(value)


def inner(value: Record) -> Any:
    return next((value[key] for key in ANSWER_KEYS if value.get(key) not in (None, "")), None)


def is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)


def turns(chat: list[Record]) -> list[tuple[Any, Any]]:
    return [(turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))) for turn in chat]


def checked(text: str, role: str) -> str:
    if len(text) > MAX_CELL:
        raise ValueError(f"the {role} has {len(text):,} characters, over the limit of {MAX_CELL:,}")
    if half := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the {role} holds half a character, the lone surrogate {half[0]!r}")
    return text.replace("\r\n", "\n")


def tidy(text: str, role: str) -> str:
    text = checked(text, role).replace("\xa0", " ").strip()
    if text.endswith("\\noindent"):  # Math Odyssey's LaTeX debris
        text = text.removesuffix("\\noindent").rstrip().removesuffix("\\end{problem}").rstrip("\\ \t\n")
        text = text.removesuffix(".") if role == "reference" else text
    return text


def one_answer(value: Any, maths: bool, listed_are: str = "") -> Any:
    """Undo the ways of storing a reference: in a record, as text of one, in fp32, as a matrix, or as spellings."""
    if isinstance(value, str) and (maths or "ground_truth" in value) and _SAVED_ANSWER.fullmatch(value):
        value = unpacked(value)
    if isinstance(value, dict) and (maths or "ground_truth" in value):
        return one_answer(inner(value), maths, listed_are)
    if isinstance(value, float) and not value.is_integer() and abs(value) < 1e9 and len(repr(value)) > 12:
        narrow = numpy.float32(value)
        return Decimal(str(narrow)) if float(narrow) == value else value
    if not maths:  # a user's rule gets a list or a record whole
        is_whole = value and isinstance(value, list | dict) and not is_chat(value)
        return json.dumps(value, ensure_ascii=False, default=float) if is_whole else value
    if isinstance(value, str) and re.fullmatch(r"""\[\s*(".*"|'[^'\\]*')\s*\]""", value, re.S):
        value = unpacked(value)
    if isinstance(value, str):
        counted = re.fullmatch(r"([-\d.,/:]+) \([a-zA-Z ]+\)", value)  # ASDiv's "23 (pears)", but no "5 (million)"
        return counted[1] if counted and verifier.verify(value, counted[1]) else value
    if not isinstance(value, list) or len(value) < 2 or is_chat(value):
        return value
    if all(isinstance(row, list) for row in value):
        rows = (" & ".join(map(as_text, row)) for row in value)
        return r"\begin{pmatrix} " + r" \\ ".join(rows) + r" \end{pmatrix}"
    spellings = (
        isinstance(other, str) and verifier.verify(as_text(value[0]), rf"\boxed{{{other}}}") for other in value
    )
    if listed_are == "first" or all(spellings):
        return value[0]
    if listed_are != "all":
        advice = "--columns answer_is=all if an answer needs them all, or answer_is=first if they are alternatives"
        raise ValueError(f"the reference lists several values, which is ambiguous. Add {advice}")
    return value
