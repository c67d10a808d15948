"""Multiple choice: a record's options, and which of them its reference names."""

import re
import string
from typing import Any

from cooper_rl.data.cells import Record, as_text, is_blank, unpacked

WAYS = "letter", "text", "index", "number"  # in which a reference names an option; index counts from 0, number from 1
LETTERS = string.ascii_uppercase


def options_of(record: Record, columns: list[str]) -> dict[str, str]:
    """The options by their labels, from one column that lists them or from a column for each."""
    options: Any = unpacked(record.get(columns[0])) if len(columns) == 1 else [record.get(name) for name in columns]
    if is_blank(options):
        return {}
    if isinstance(options, list) and all(isinstance(o, dict) and {"text", "label"} <= o.keys() for o in options):
        options = {option["label"]: option["text"] for option in options}
    if isinstance(options, dict) and {"text", "label"} <= options.keys():  # ARC
        options = dict(zip(options["label"], options["text"], strict=True))
    if isinstance(options, str):  # "A) 21 B) 23"
        options = _split_at_labels(options)
    if isinstance(options, list) and len(options) <= len(LETTERS):
        texts = (re.sub(r"\A\(?[A-J]\) ?", "", as_text(option)) for option in options)  # without any "A) "
        options = dict(zip(LETTERS, texts, strict=False))
    if not isinstance(options, dict) or not 2 <= len(options) <= len(LETTERS):
        raise ValueError(f"cannot tell the options in {columns[0]} apart: give a list of 2 to 26, or A) ... B) ...")
    return {str(label).upper(): as_text(text).strip() for label, text in options.items() if not is_blank(text)}


def _split_at_labels(text: str) -> dict[str, str]:
    """Only the label that is due next starts an option, so the "c)" of "f(a + c)" does not."""
    options: dict[str, str] = {}
    found = re.match(r"\s*\(?([Aa]|1(?= ?\))) ?[).:] ?", text)
    while found:
        label, start = found[1], found.end()
        mark = r"\)" if label.isdigit() else "[).:]"
        found = re.compile(rf"[\s,]+\(?({re.escape(chr(ord(label) + 1))}) ?{mark} ?").search(text, start)
        options[label] = text[start : found.start() if found else None]
    return options


def lettered(options: dict[str, str]) -> dict[str, str]:
    """The options as the policy sees them. Digits as labels would clash with options that are numbers."""
    return options if set(options) <= set(LETTERS) else dict(zip(LETTERS, options.values(), strict=False))


def letters_named(reference: str, options: dict[str, str]) -> dict[str, str]:
    """For each way in which the reference could name an option, that option's letter."""
    found: dict[str, str] = {}
    bare = re.sub(r"\A(OPTION|CHOICE|ANSWER)[ _]?", "", reference.upper()).strip("().")  # "Option (b)" is "B"
    for i, (letter, (label, text)) in enumerate(zip(lettered(options), options.items(), strict=True)):
        has_both = re.fullmatch(rf"\(?{re.escape(label)} ?[).:-] ?{re.escape(text)}", reference, re.I)  # "A. Paris"
        if bare in (label, letter) or has_both:
            found["letter"] = letter
        if reference == text or has_both:
            found.setdefault("text", letter)
        if not label.isdigit() and reference in (str(i), str(i + 1)):  # labels that are digits say how to count
            found["index" if reference == str(i) else "number"] = letter
    several = re.findall("[^, ]", reference)  # "AD", where two options are right
    if not found and len(several) > 1 and several == sorted(set(several) & set(lettered(options))):
        found["letter"] = ", ".join(several)
    return found


def ways_that_fit(rows: list[tuple[str, dict[str, str]]]) -> list[str]:
    """The ways in which every (reference, options) names an option. Of ways that agree on all rows, only the first."""
    found = [letters_named(reference, options) for reference, options in rows if reference and options]
    fitting = {tuple(each[way] for each in found): way for way in reversed(WAYS) if all(way in each for each in found)}
    return sorted(fitting.values(), key=WAYS.index)
