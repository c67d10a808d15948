"""Ours: finding the rewrite within an assistant's reply.

An assistant wraps its rewrite in a preamble, a code fence, quotation marks or a closing note. No list of phrases can
cover these. But the rewrite is made mostly of the original's tokens, and the wrapping is not. So the reply is split
into pieces, and the run of pieces that overlaps most with the original is kept.
"""

import re
from collections import Counter
from typing import NamedTuple

# Marks that only wrap text: a code fence, quotation marks, bold, a block quote, a tag such as <text>
MARK = r"""```\w*|[`"“”„«»‘「」]|(?<!\w)['’]|['’](?!\w)|\*\*|(?m:^>)|</?[a-z_]+>"""
# Where a piece ends: at a line break, around a mark, after punctuation that ends a clause, before a bracket or dash
BOUNDARY = re.compile(rf"(\n|{MARK})|(?<=[.!?:,;])(?=\s)|(?<=[。！？：，])|(?<=\s)(?=[(\[—–]|- )")
TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[\u3041-\u9fff]|[^\W\d]+|\S")  # a number, a Chinese character, a word or a sign
CLOSING_PUNCTUATION = ".!。,;"
MIN_OVERLAP = 0.5  # the token F1 score from which a text counts as a rewrite of the original


class Span(NamedTuple):
    gain: int  # tokens that the original has too, minus those that it lacks
    overlap: float  # the token F1 score
    start: int
    end: int


def matching_span(reply: str, original: str, reference: str) -> str | None:
    """The part of `reply` that rewrites `original`. None if no part does, or if two parts could.

    >>> matching_span('Sure! Here it is: “The capital is Lyon.” I hope this helps.', "The capital is Paris", "Paris")
    'The capital is Lyon'
    """
    pieces = [piece for piece in BOUNDARY.split(reply) if piece]
    foreign_marks = {piece for piece in pieces if re.fullmatch(MARK, piece) and piece not in original}
    pieces = ["" if piece in foreign_marks else piece for piece in pieces]
    spans = [span for span in _spans(pieces, original, reference) if span.overlap >= MIN_OVERLAP]
    if not spans:
        return None
    best = max(spans, key=lambda span: (span.gain, span.overlap))
    others = [span for span in spans if span.end <= best.start or span.start >= best.end]
    if any(span.gain >= best.gain - 1 for span in others):  # as in "Sure. Lyon.", for the original "Paris"
        return None
    text = "".join(pieces[best.start : best.end]).strip()
    ending = original[len(original.rstrip(CLOSING_PUNCTUATION)) :]
    return text.rstrip(CLOSING_PUNCTUATION) + ending


def _spans(pieces: list[str], original: str, reference: str) -> list[Span]:
    """Every run of pieces that could be the rewrite. Any number matches any other, and any word the old answer."""
    wanted, answer = Counter(_tokens(original)), set(_tokens(reference))
    answer_words = sum(wanted.pop(token) for token in list(wanted) if token in answer and token.isalpha())
    original_length = wanted.total() + answer_words
    tokens = list(map(_tokens, pieces))
    spans = []
    body = original.rstrip(CLOSING_PUNCTUATION)
    is_mark = [bool(re.fullmatch(MARK, piece)) for piece in pieces]
    for start in range(len(pieces)):
        if not tokens[start] or (is_mark[start] and not body.startswith(pieces[start])):
            continue
        unmatched, free_words, matched, length = wanted.copy(), answer_words, 0, 0
        for end in range(start, len(pieces)):
            for token in tokens[end]:
                length += 1
                if unmatched[token] > 0:
                    unmatched[token] -= 1
                    matched += 1
                elif free_words and token.isalnum():
                    free_words -= 1
                    matched += 1
            introduces_more = pieces[end].endswith((":", "：")) and not original.endswith((":", "："))
            wraps = is_mark[end] and not body.endswith(pieces[end])
            lacks_an_answer = 0 < answer_words == free_words
            if tokens[end] and not (introduces_more or wraps or lacks_an_answer):
                spans.append(Span(2 * matched - length, 2 * matched / (length + original_length), start, end + 1))
    return spans


def _tokens(text: str) -> list[str]:
    """In lower case, with every number as "0". Closing punctuation does not count."""
    found = TOKEN.findall(text.lower())
    return ["0" if token[0].isdigit() else token for token in found if token not in CLOSING_PUNCTUATION]
