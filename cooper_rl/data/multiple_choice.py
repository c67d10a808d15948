"""Multiple choice: finding a record's options, and which of them its reference names."""

import re
import string
from typing import Any

from cooper_rl.data.cells import Record, as_text, checked, is_blank, unpacked
from cooper_rl.data.files import matching, plain

WAYS = {  # in which a reference can name an option
    "letter": "its letter or label",
    "text": "its text",
    "index": "its place, counted from 0",
    "number": "its place, counted from 1",
}
_COLUMN = re.compile(r"(?:(option|opt|op|choice|answer|ans|alternative|ending)s?_?(?=.)|(?=[a-j]))\(?([a-j]|\d\d?)\)?")
_LABELS = string.ascii_uppercase, "123456789"


def columns_of(record: Record, used: list[str]) -> list[str]:
    """The one column that lists the options, or else a column for each."""
    names = [name for name in record if name not in used and not is_blank(record[name])]
    listed = matching(names, [["options", "choices", "answer_choices", "answer_options", "alternatives", "endings"]])
    apart = sorted((name for name in names if _COLUMN.fullmatch(plain(name))), key=lambda name: _label(name).zfill(2))
    if len(listed) > 1 or len(set(map(_label, apart))) < len(apart):
        raise ValueError(f"{' and '.join(listed or apart)} hold several sets of options; name yours in --columns")
    return listed or (apart if len(apart) > 1 else [])


def _label(column: str) -> str:
    return _COLUMN.fullmatch(plain(column))[2].upper()  # type: ignore[index]


def options_of(record: Record, columns: list[str]) -> dict[str, str]:
    """The options in order, by the labels that the file gives them, or else by letter."""
    options: Any = unpacked(record[columns[0]]) if len(columns) == 1 else {_label(c): record[c] for c in columns}
    if isinstance(options, list) and all(isinstance(o, dict) and {"text", "label"} <= o.keys() for o in options):
        options = {option["label"]: option["text"] for option in options}
    if isinstance(options, dict) and {"text", "label"} <= options.keys():  # ARC
        options = dict(zip(options["label"], options["text"], strict=True))
    if isinstance(options, str):
        parts = re.split(r"(?:\A|[\s,]+)\(?([A-Ja-j]|[1-9](?= ?\))) ?[).:] ?", options)
        in_order = any(labels.startswith("".join(parts[1::2]).upper()) for labels in _LABELS)
        options = dict(zip(parts[1::2], parts[2::2], strict=True)) if in_order and not parts[0].strip() else {}
    if isinstance(options, list):
        texts = (re.sub(r"\A\(?[A-J]\) ?", "", as_text(option)) for option in options)
        options = dict(zip(string.ascii_uppercase, texts, strict=False)) if len(options) <= 26 else {}
    if not isinstance(options, dict) or not 2 <= len(options) <= 26:
        raise ValueError(
            f"cannot tell the options in {columns[0]} apart: give a list of 2 to 26, or write A) ... B) ..."
        )
    given = {str(label).upper(): text for label, text in options.items() if not is_blank(text)}
    return {label: checked(as_text(text).strip(), "option") for label, text in given.items()}


def letters(options: dict[str, str]) -> list[str]:
    """What the model sees. Digits would clash with options that are numbers, so they give way to letters."""
    are_letters = all(re.fullmatch("[A-Z]", label) for label in options)
    return list(options if are_letters else string.ascii_uppercase[: len(options)])


def readings(reference: str, options: dict[str, str]) -> dict[str, str]:
    """For each way in which the reference could name an option, that option's letter."""
    found: dict[str, str] = {}
    bare = re.sub(r"\A(OPTION|CHOICE|ANSWER)[ _]?", "", reference.upper()).strip("().")
    for i, (letter, (label, text)) in enumerate(zip(letters(options), options.items(), strict=True)):
        if bare in (label, letter) or reference == f"{label}) {text}":
            found["letter"] = letter
        if reference in (text, f"{label}) {text}"):
            found.setdefault("text", letter)
        if not label.isdigit() and reference in (str(i), str(i + 1)):  # labels that are digits say how to count
            found["index" if reference == str(i) else "number"] = letter
    return found


def way_of(rows: list[tuple[list[str], str, dict[str, str]]]) -> str:
    """The one way in which all these (columns, reference, options) name an option; "none" if they are no options."""
    found = [readings(reference, options) for _, reference, options in rows]
    ways = [way for way in WAYS if all(way in fits for fits in found)]
    differ = any(fits[way] != fits[ways[0]] for fits in found for way in ways)
    if all(len(name.strip()) == 1 for name in rows[0][0]):  # columns A, B... may also be operands
        if 2 * sum("letter" in fits for fits in found) > len(found):
            return "letter"
        ways, differ = [*ways, "none"], bool(ways)
    if differ:
        meanings = (f"--columns answer_is={way} ({WAYS.get(way, 'these are no options')})" for way in ways)
        raise ValueError(f"it is ambiguous how a reference names an option. Add {' or '.join(meanings)}")
    return (ways or [*found[0], "letter"])[0]  # if none fits all, the first row that differs is refused
