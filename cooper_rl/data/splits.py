"""Holding questions out: when two questions are the same, and which side of a split each one is on."""

import collections
import functools
import hashlib
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import TypeVar

from cooper_rl.cooper import Example, Problem

HasQuestion = TypeVar("HasQuestion", Problem, Example)
Rows = Sequence[Problem | Example]
NUMBER = re.compile(r"((?=[\d.])(?:\d+(?:[.:]\d+)*|(?<![\w.])\.\d+)(?:!(?=\s*[-+*/=?$)}.]))?)")  # 3.5, .5, 3:2 and 5!
NO_PUNCTUATION = str.maketrans("", "", ".,;:!?¿¡'\"‘’“”«»`$。、")
# A question's own number, as in "12. " or "Question 12: ", also after an instruction
NUMBERING = re.compile(r"(?m)^\W*(?:[^\W\d]+ ?#?)?\d+[.):\]] +(?![-+*/=^])|\b(?:question|problem|exercise) #?\d+")
TOKEN = re.compile(
    r"[\u3041-\u9fff]|[^\W\d_]+|\d+(?:[.,]\d+)*|[-+*/^=<>%]"
)  # a Chinese character, a word, a number, a sign


@functools.lru_cache(2**20)
def normalised(question: str) -> str:
    """The question without letter case, spacing and the punctuation of its words. Its maths stays.

    Exported models keep hashes of this text, so it must never change.

    >>> normalised("What's 3 - 2?") == normalised("whats 3-2") != normalised("What's 3 + 2?")
    True
    """
    text = re.sub("[‐-―−]", "-", unicodedata.normalize("NFKC", question).casefold())  # all dashes alike
    text = re.sub(r",(?<=\d,)(?=\d{3})", "", text)  # 1,000
    text = re.sub(r"\(\s*([^\W\d]{2}[^\d()]*)\)|--*(?=\s*([^\W\d]{2}|\Z))", r" \1 ", text)  # "(in all)", "twenty-one"
    parts = NUMBER.split(text)  # the numbers are at the odd places. Between them, each character stands alone
    parts[::2] = [" ".join("".join(part.translate(NO_PUNCTUATION).split())) for part in parts[::2]]
    return " ".join(filter(None, parts))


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
    chosen = [row for row, h in zip(rows, hashes, strict=True) if h in held_out]
    return without_questions_of(rows, chosen), chosen


def without_questions_of(rows: Sequence[HasQuestion], others: Rows) -> list[HasQuestion]:
    """The rows whose question is not among the others'."""
    return [row for row, same in zip(rows, matches(rows, others), strict=True) if same is None]


def matches(rows: Rows, others: Rows) -> list[Problem | Example | None]:
    """For each row, the one of the others that is the same question, if any. This is the one identity of a question.

    Two rows are the same question if their normalised texts are equal. They are also the same if their references are
    equal, and their texts differ only in numbering, in LaTeX's delimiters, or in what either set wraps around them.
    """
    if not (rows and others):
        return [None] * len(rows)
    ours, theirs = Wrapping(rows), Wrapping(others)
    ignored = ours.words | theirs.words
    by_text = {normalised(other.question): other for other in others}
    by_core = {(normalised(other.reference), theirs.core(other.question, ignored)): other for other in others}
    references = {reference for reference, _ in by_core}

    def match(row: Problem | Example) -> Problem | Example | None:
        reference = normalised(row.reference)
        core = ours.core(row.question, ignored) if reference in references else None  # finding a core is slow
        return by_text.get(normalised(row.question)) or (by_core.get((reference, core)) if core else None)

    return list(map(match, rows))


class Wrapping:
    """The instructions that a set puts around its questions, as far as a sample of them shows."""

    def __init__(self, rows: Rows) -> None:
        questions = list(dict.fromkeys(row.question for row in rows))
        sample = [_tokens(question) for question in questions[:: len(questions) // 200 + 1]]
        # An opening or an ending that all questions have is cut off. Maths beside the part that varies stays.
        self.opening = _shared_words(sample)
        self.ending = _shared_words([tokens[::-1] for tokens in sample])[::-1]
        # The words of one that a tenth of them have count nowhere, so it does not matter where a wrapping ends.
        ends = collections.Counter(
            end for tokens in sample for n in range(1, min(len(tokens), 100)) for end in {tokens[:n], tokens[-n:]}
        )
        common = [end for end, count in ends.items() if count >= max(2, len(sample) / 10)]
        self.words = {token for end in common for token in end if token.isalpha()}

    def core(self, question: str, ignored: Collection[str]) -> tuple[str, ...]:
        tokens = _tokens(question)
        if tokens[: len(self.opening)] == self.opening:
            tokens = tokens[len(self.opening) :]
        if self.ending and tokens[-len(self.ending) :] == self.ending:
            tokens = tokens[: -len(self.ending)]
        return tuple(token for token in tokens if token not in ignored)


def _tokens(question: str) -> tuple[str, ...]:
    return tuple(TOKEN.findall(NUMBERING.sub("", re.sub(r"</?[a-z_]+>|\*\*", " ", question.casefold()))))


def _shared_words(sample: list[tuple[str, ...]]) -> tuple[str, ...]:
    """The tokens with which several texts all start, up to the last word among them."""
    shared = os.path.commonprefix(sample) if len(set(sample)) > 1 else ()
    return tuple(shared[: max((i + 1 for i, token in enumerate(shared) if token.isalpha()), default=0)])
