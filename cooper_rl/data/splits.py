"""Holding questions out: when two questions are the same, and which side of a split each one is on."""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

from cooper_rl.data.problems import Problem
from verify_rm import Example

HasQuestion = TypeVar("HasQuestion", Problem, Example)


@functools.lru_cache(2**17)
def normalised(question: str) -> str:
    """The question without letter case, spacing and the punctuation of its words. Its maths stays.

    >>> normalised("What's 3 - 2?") == normalised("whats 3-2") != normalised("What's 3 + 2?")
    True
    """
    text = re.sub("[‐-―−]", "-", unicodedata.normalize("NFKC", question).casefold())  # all dashes alike
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)  # 1,000
    text = re.sub(r"\(\s*([^\W\d]{2}[^\d()]*)\)|-+(?=\s*([^\W\d]{2}|\Z))", r" \1 ", text)  # "(in all)", "twenty-one"
    number = r"(?:\d+(?:[.:]\d+)*|(?<![\w.])\.\d+)(?:!(?=\s*[-+*/=?$)}.]))?"  # 3.5, .5, 3:2 and 5!
    return " ".join(re.findall(number + r"|[^\s.,;:!?¿¡'\"‘’“”«»`$。、]", text))


def question_hash(question: str, seed: int = 0) -> str:
    """Twelve hexadecimal digits. An exported model keeps those of the questions that it was trained on."""
    return hashlib.sha256(f"{seed or ''}{normalised(question)}".encode()).hexdigest()[:12]


def split_by_question(
    rows: Sequence[HasQuestion], share: float, seed: int = 0, trained: Collection[str] = ()
) -> tuple[list[HasQuestion], list[HasQuestion]]:
    """Training rows, and held-out rows: those whose question's hash is in the lowest `share` of all possible hashes.

    So a question keeps its side when the file grows or is shuffled. If no hash is that low, the lowest is held out.
    A question whose hash is in `trained` is never held out, and the next lowest takes its place.
    """
    hashes = [question_hash(row.question, seed) for row in rows]
    count = max(sum(int(h, 16) < share * 16**12 for h in set(hashes)), share > 0)
    held_out = set(sorted(set(hashes).difference(trained))[:count])
    sides = [(row, h in held_out) for row, h in zip(rows, hashes, strict=True)]
    return [row for row, is_held in sides if not is_held], [row for row, is_held in sides if is_held]


def without_questions_of(rows: Sequence[HasQuestion], others: Sequence[Problem | Example]) -> list[HasQuestion]:
    """The rows whose question is not among the others', with or without a prompt's wrapping on either side."""
    ours = list(dict.fromkeys(normalised(row.question) for row in rows))
    theirs = list(dict.fromkeys(normalised(row.question) for row in others))
    shared = set(theirs) | {outer for outer, _ in _wrappings(ours, theirs)}
    shared |= {inner for _, inner in _wrappings(theirs, ours)}
    return [row for row in rows if normalised(row.question) not in shared]


def _wrappings(outers: list[str], inners: list[str]) -> Iterator[tuple[str, str]]:
    """Each (outer, inner) where outer is inner within a wrapping: words that a tenth of all the outers have too."""
    lines = "".join(f"\n {outer} " for outer in outers) + "\n"  # one search of this is far faster than one of each
    sample = [f" {outer} " for outer in outers[:: len(outers) // 200 + 1]]
    for inner in (f" {inner} " for inner in inners if inner):
        at = 0
        while (at := lines.find(inner, at + 1)) >= 0:
            outer = lines[lines.rindex("\n", 0, at) + 1 : lines.index("\n", at)]
            before, _, after = outer.partition(inner)
            is_words = re.search(r"[^\W\d]", before + after) and outer.rindex(inner) == len(before)
            alike = (each.startswith(before) and each.endswith(after) for each in sample)
            if is_words and sum(alike) >= len(sample) / 10:
                yield outer.strip(), inner.strip()
