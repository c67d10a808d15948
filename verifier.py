r"""The rule verifier: does a completion's final answer equal the reference?

    extract the answer  ->  read it into a value  ->  compare: correct, wrong or undecided

>>> check(r"\frac{1}{2}", "Half of them, so the answer is 0.5.").status
'correct'
>>> check("19", "The answer is 19 or 21.").status
'undecided'

Cooper trains its reward model on every "correct", so any doubt gives "undecided". The paper uses
Math-Verify; this file needs only sympy. Text is never run as code: our own parser hands sympy
nothing but numbers, and formulas are compared by their values at fixed points. The limits below
bound the work, so there are no time-outs. docs/verifier.md has the rules.
To read Cooper, `check` is all that you need from here; the rest is the notation that models use.

    python verifier.py REFERENCE COMPLETION
"""

import functools
import math
import operator
import random
import re
import sys
import threading
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import sympy

MAX_TEXT = 2_000_000  # characters in a completion or a reference
MAX_ANSWER = 1000  # characters in an answer
MAX_DEPTH = 20  # nesting
MAX_DIGITS = 4000  # size of any number along the way
MAX_STEPS = 2000  # arithmetic operations in one answer
MAX_ITEMS = 40  # members of a list
PRECISION, TOLERANCE = 100, sympy.Float("1e-80")  # for irrational values; rationals are exact
POINTS = 8  # where formulas are evaluated
SYMPY_LOCK = threading.Lock()  # sympy keeps its working precision in a global


@dataclass(frozen=True)
class Verdict:
    status: Literal["correct", "wrong", "undecided"]
    answer: str | None
    reason: str


Rule = Callable[[str, str], Verdict]  # (reference, completion); `check` is one


class Unsure(Exception):
    """The reason for an "undecided"."""


def check(reference: str, completion: str) -> Verdict:
    answer = None
    try:
        if max(len(reference), len(completion)) > MAX_TEXT:
            raise Unsure(f"the text has over {MAX_TEXT} characters")
        answer = final_answer(completion)
        equal = same_answer(reference_answer(reference), answer)
    except Unsure as reason:
        return Verdict("undecided", answer, str(reason))
    if equal is None:
        return Verdict("undecided", answer, "the answer differs from the reference in form, unit or rounding")
    return Verdict("correct" if equal else "wrong", answer, f"it {'equals' if equal else 'is not'} the reference")


def verify(reference: str, completion: str) -> bool:
    """True only when sure."""
    return check(reference, completion).status == "correct"


def reference_answer(reference: str) -> str:
    """The final answer if the reference is a worked solution, and else the reference itself."""
    try:
        return final_answer(reference) if re.search(r"\\boxed|\\fbox|####|[Aa]nswer", reference) else reference
    except Unsure:
        return reference


def readable(answer: str) -> bool:
    """If not, only the very same text can match it."""
    try:
        return bool(read(normalise(answer)))
    except Unsure:
        return False


# ---- Extraction

MARKER = re.compile(
    r"""
      (?P<box>    \\(?:boxed|fbox)(?![a-z]) )
    | (?P<tag>    <answer> )
    | (?P<json>   ["'](?:final[ _]?)?answer["'][ ]?: )
    | (?P<hashes> (?<!\#)\#{4} (?= [ \t]{0,3}[-+$\\(]{0,2}\.?\d(?!\d?\.[ ]+\D)   # a number, but no "1. Heading"
                                 | [^\n]{1,40}\s{0,9}\Z ) )                      # or a short last line
    | (?P<phrase> \banswer(?:[ ]to[ ]th\w+[ ]\w+)? (?: [ ]is\b[* ]{0,3}:? | [* ]{0,3}[:=] | \*{0,2}(?=\n) )
                | (?-i:^A:) )
    """,
    re.I | re.M | re.X,
)
CORRECTION = re.compile(r"\b(wait|actually|correct(ion|ed)|mistake|oops|sorry|re-?check\w*|final answer)\b", re.I)
DOUBT = r"maybe|perhaps|possibly|probably|either|guess|(?:might|may|could)(?: also)? be"
DOUBT_BEFORE = re.compile(
    rf"(\b({DOUBT}|or|not|cannot|never|wrong|incorrect|suppose|assume)|n't|\\neq?|≠)"
    r"( (be|equal|to|think|sure|say|true|that|if|it|it's|is|the|final|correct|answer|my))*[ :*$\\(\[]*\Z",
    re.I,
)
DOUBT_AFTER = re.compile(
    r"[\s*$\\)\].,(]*(\?|(or|maybe|perhaps)\b|is(n't| not| wrong| incorrect))"
    r"|.{0,40}\b(that|this|which|it)( answer)?( is|'s| was) (wrong|incorrect|not (right|correct))"
    r"|.{0,40}(not sure|(might|may|could) also be\W+\d)",
    re.I | re.S,
)
NOT_A_PLAIN_CLAIM = re.compile(
    rf"\b({DOUBT}|or|not|no|cannot|never|than|least|most|between|over|under|if|let|step|first|next|suppose"
    r"|assume|wrong|incorrect|minus|negative|half|twice|root|squared?|cubed?)\b|n't|\?",
    re.I,
)
SENTENCE_END = re.compile(r"(?<![ap]\.m)(?<!\.)\.(?=\s|$)|(?<=[a-z])!|\n")


def final_answer(completion: str) -> str:
    """The answer that the text commits to. Differing answers come back as one list."""
    text = completion.rpartition("</think>")[2].strip()
    if "<think>" in text:
        raise Unsure("the reasoning block never ends")
    marked, phrases = statements(text)
    if not marked and not phrases:
        return closing_answer(text)

    found = marked[:]
    for start, end, sentence in phrases[-8:]:
        answer = in_prose(sentence)
        is_last_word = not marked and end == phrases[-1][1]
        if is_last_word or (answer and re.search(r"\d", answer)):  # not "this answer is reasonable"
            found.append((start, end, answer or sentence))
    start, end, _ = found[-1]
    if DOUBT_BEFORE.search(text[max(0, start - 60) : start]) or DOUBT_AFTER.match(text[end : end + 100]):
        raise Unsure("the answer is hedged, negated or withdrawn")

    standing = [found[0][2]]
    for (_, previous_end, _), (start, _, answer) in zip(found, found[1:], strict=False):
        if CORRECTION.search(text, previous_end, start + 6):
            if len({answer for *_, answer in found}) > 3:
                raise Unsure("too many different answers")
            standing = []
        elif re.fullmatch(r"\W*or\b\D*", text[previous_end:start][:40]) and answer != standing[-1]:
            raise Unsure("the answer is hedged")
        standing.append(answer)
    return ", ".join(dict.fromkeys(standing))


def statements(text: str) -> tuple[list[tuple[int, int, str]], list[tuple[int, int, str]]]:
    """(start, end, content) of each box, tag, JSON field or ####, and of each "the answer is" after them."""
    marked: list[tuple[int, int, str]] = []
    phrases: list[tuple[int, int, str]] = []
    at = 0
    while match := MARKER.search(text, at):
        at = match.end()
        rest = text[at : at + MAX_ANSWER + 20]
        if len(marked) + len(phrases) > 200:
            raise Unsure("too many answers")
        if match.lastgroup == "phrase":
            body = rest.lstrip(" \n*:")
            body = re.sub(r"\\\[.*?\\\]|\$\$.*?\$\$", lambda m: m[0].replace("\n", " "), body, count=1, flags=re.S)
            sentence = SENTENCE_END.split(body, 1)[0]
            phrases.append((match.start(), at + len(rest) - len(body) + len(sentence), sentence.strip()))
            continue
        content, length = marked_content(match.lastgroup or "", rest)
        if match.lastgroup != "box" and re.search(r"\\boxed", content):
            continue  # the box inside speaks for it
        at += length
        if content.strip() and "\\phantom" not in content:  # an empty box is an echo of the prompt
            content = content.strip() if match.lastgroup == "box" else in_prose(content) or content.strip()
            marked, phrases = [*marked, (match.start(), at, content)], []
            if match.lastgroup == "json":  # its "reasoning" field may hold anything
                at = max(at, text.find("\n}", at))
    return marked, phrases


def marked_content(kind: str, rest: str) -> tuple[str, int]:
    """What a marker holds, and how many characters of `rest` that takes."""
    if kind == "box" and rest.lstrip().startswith("{"):
        depth = 0
        for brace in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return rest[rest.index("{") + 1 : brace.start()], brace.end()
    patterns = {
        "box": r" ([^\s${]+)",
        "tag": r"(?s)(.*?)</answer>",
        "json": r"""\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|(\[[^"{}]*\]|[^\s"\[{][^\n"}]*)(?=\s*["}]))""",
        "hashes": r"([^\n]*)",
    }
    if not (match := re.match(patterns[kind], rest)):
        raise Unsure("the answer is cut off, nested or too long")
    content = match[match.lastindex or 1]
    if kind == "json":  # by hand, as models write "\frac" for "\\frac"
        content = re.sub(r"\\u([0-9a-fA-F]{4})", lambda m: chr(int(m[1], 16)), content)
        content = re.sub(r"\\\\(?=[\\a-zA-Z()\[\]{},%])", r"\\", content).strip().removesuffix(",")
    return content, match.end()


def closing_answer(text: str) -> str:
    """With no marker: the whole text if it is a bare answer, or else its last, complete sentence."""
    tail = re.sub(r"\s+(?=\\\]|\$\$)|(?<=\\\[)\s+", " ", text[-MAX_ANSWER:])
    sentences = [s for s in SENTENCE_END.split(tail) if s.strip(" *")]
    complete = len(sentences) == 1 or text.endswith((".", "!", "$", "*", "\\)", "\\]"))
    if sentences and complete and (len(text) <= MAX_ANSWER or len(sentences) > 1):
        answer = in_prose(sentences[-1])
        if answer and (len(sentences) == 1 or re.search(r"\d", answer)):
            return answer
    raise Unsure("found no final answer")


def in_prose(sentence: str) -> str | None:
    """The one value that a sentence states, if it plainly states one."""
    sentence = re.sub(r"(?<!\.)\.$", "", sentence.strip())
    if re.search(r"[a-z ]\d+!$|^\d+!$", sentence):
        raise Unsure("the answer ends in a factorial or an exclamation")
    if (yes_no := re.match(r"\W*(yes|no)\W*(,|\.|$)", sentence, re.I)) and not re.search(DOUBT, sentence, re.I):
        return yes_no[1]
    sentence = re.split(r",? (?:because|since)\b|, (?:which|as)\b", sentence)[0].strip()
    if readable(sentence) and (re.search(r"\d|\\", sentence) or len(sentence.split()) <= 2):
        return sentence
    words = re.sub(r"\b(square|cubic) [a-z]+|\bthe (least|most|first|next)\b", "", sentence, flags=re.I)
    if NOT_A_PLAIN_CLAIM.search(words):
        return None
    verbs = r"(?:\b(?:is|are|was|were|be|equals|has|have|had|gets?|total of)\b:?|:(?=\s))"
    lead, *claims = re.split(verbs, sentence)
    bold = re.findall(r"\*\*([^*]*\d[^*]*)\*\*", sentence)
    lone = re.fullmatch(r"[A-Za-z][A-Za-z ,'’]* (\S*\d[^A-Za-z]*?)( [A-Za-z]+)?(?:,? [A-Za-z'’]+)*", sentence)
    options = [re.sub(r"^\s*(about|approximately|exactly|equal to|equivalent to)", "", claim) for claim in claims[-1:]]
    options += bold * (len(bold) == 1)
    if lone:  # the sentence's only number, with the word after it unless that is "to", "in" or the like
        is_filler = re.fullmatch(" (a|an|as|at|by|i[nst]|o[fn]|to)", lone[2] or " a")
        options.append(lone[1] if is_filler else lone[1] + lone[2])
    plausible = (o.strip() for o in options if re.search(r"\d|\\|π", o) or "answer" in lead.lower())
    return next(filter(readable, plausible), None)


# ---- Reading an answer into a value


@dataclass(frozen=True)
class Formula:
    """A number, or a formula's values at the POINTS (None where it is undefined)."""

    values: tuple[Any, ...]
    variables: frozenset[str] = frozenset()
    decimal: str = ""  # the digits, if it was written as one decimal
    unit: str = ""


@dataclass(frozen=True)
class Compound:
    """By `kind`: "list", "union", "matrix", "ratio", brackets such as "(]", or a relation such as "=" or "<"."""

    kind: str
    items: tuple["Value", ...]


@dataclass(frozen=True)
class Named:
    """x = 5, f(n) = 2n, or x < 5 as an interval."""

    name: str
    value: "Value"


Value = Formula | Compound | Named | str  # a str is a word, an option letter or a time
INFINITY, MINUS_INFINITY = Formula((sympy.oo,)), Formula((-sympy.oo,))

GREEK = dict(zip("αβγδθλμστφω", "alpha beta gamma delta theta lambda mu sigma tau phi omega".split(), strict=True))
SYMBOLS = {"−": "-", "–": "-", "×": "*", "·": "*", "⋅": "*", "÷": "/", "⁄": "/", "≤": "<=", "≥": ">=", "≠": "!="}
SYMBOLS |= {"π": " pi ", "∞": " infty ", "√": " sqrt ", "∛": " sqrt[3]", "∪": " cup ", "∈": r"\in "}
SYMBOLS |= {letter: f" {name} " for letter, name in GREEK.items()}
RELATIONS = {"lt": "<", "gt": ">", "ne": "!=", "neq": "!=", "approx": "≈", "pm": "±", "mp": "∓"}
FUNCTIONS = {name: getattr(sympy, name) for name in "sin cos tan cot sec csc sinh cosh tanh exp ln log".split()}
FUNCTIONS |= {"arcsin": sympy.asin, "arccos": sympy.acos, "arctan": sympy.atan, "abs": sympy.Abs}
KEYWORDS = [*FUNCTIONS, *GREEK.values(), *"sqrt frac binom pi infty lfloor rfloor lceil rceil".split()]
NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
UNITS = {"m": "meter", "cm": "centimeter", "mm": "millimeter", "km": "kilometer", "in": "inch", "inche": "inch"}
UNITS |= {"ft": "foot", "feet": "foot", "g": "gram", "kg": "kilogram", "lb": "pound", "oz": "ounce", "l": "liter"}
UNITS |= {"ml": "milliliter", "s": "second", "sec": "second", "min": "minute", "h": "hour", "hr": "hour"}
UNITS |= {"percent": "%", "degree": "°", "sq": "square"}
NOT_UNITS = set(
    "or and not no nor but than more less fewer least most plus minus over above below maybe perhaps possibly "
    "probably wrong incorrect squared cubed factorial root half halves third thirds fourths quarters fifths tenths "
    "hundredths hundreds thousands millions billions twice".split()
) | {*KEYWORDS, *NUMBER_WORDS, *SCALES} - {"sec"}
NAME = re.compile(r"[A-Za-z]+|[A-Za-z] ?_ ?\{?\w+\}?|[A-Za-z]'? ?\([a-z, ]+\)|\([a-z](, ?[a-z])+\)")  # of an unknown
UNIT = r" ?(?:%|°(?: ?[CF]\b)?|[A-Za-z]{2})[A-Za-z /.'’-]*(?:\^ ?\{?[23]\}?)?"
OPTION = r"(?i:option |choice )?(?:\(? ?([A-H]) ?\)?|\(?([A-H])[).:] (?!.*\b([A-H]|or|not)\b).+)"  # (C), or C) 12
REWRITES = [  # LaTeX and its plain-text cousins, to one spelling
    (r"(?<=\d)(,\\!|\{,\}|\\,)\s*(?=\d{3})", ""),
    (r"(?<!\\)\\(\\(?:[dt]?frac|sqrt|pi|text|left|right|big))", r"\1"),  # escaped once too often
    (r"\\\\", " ; "),
    (r"\\(left|right|[bB]igg?[lr]?|displaystyle|q?quad)(?![a-zA-Z])|\\[,;:! ]|~|\\[()\[\]]|\\?\$|[£€¥`]", " "),
    (r"(?<![\w)])\*\*|\*\*(?![\w(])(?! [\d(])|^\s*\*|\*\s*$", ""),
    (r"(?<=[\d}])\s*\\(?:text|mathrm)\s*\{\s*([mgshlL])\s*\}", lambda m: " " + UNITS[m[1].lower()]),
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|operatorname|boxed)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 "),
    (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree", "°"),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\(cdot|times)(?![a-z])|(?<=\d) x (?=\d)", "*"),
    (r"\*\*", "^"),
    (r"\\div", "/"),
    (r"\\([lg])e(q|qslant)?(?![a-z])", lambda m: "<=" if m[1] == "l" else ">="),
    (r"\\(lt|gt|neq?|approx|pm|mp)(?![a-z])", lambda m: RELATIONS[m[1]]),
    (r"\\([lr]?vert|mid)(?![a-z])", "|"),
    (r"\\mathbb\s*\{R\}|\b[Aa]ll real numbers", "RR"),
    (r"\binf(inity)?\b", "infty"),
    (r"\\%", "%"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (rf"\\({'|'.join(KEYWORDS)}|cup)(?![a-zA-Z])", r" \1 "),
    (r"\b(sin|cos|tan) *\^ *\{ *-1 *\}", r"arc\1"),
    (r"\s+", " "),
    (r"^ ?\{([^{},]*)\} ?$", r"\1"),
    (r"^[ ;]+|[ ,;]*((?<!\.)\.( \.)?)?[ ,;]*$", ""),
]
MIXED = r"(?<![\w.^/_])(?<!sqrt )(\d+)(?: ?frac ?\{ ?(\d+) ?\} ?\{ ?(\d+) ?\}| (\d+)/(\d+))"
REPEATING = r"(\d*\.(\d*)) ?\\overline ?\{(\d+)\}"
SHORTHANDS = [
    (r"\b(frac|binom) ?(\d) ?(\d)", r"\1{\2}{\3}"),  # \frac12
    (r"\b(frac|binom) ?(\d)", r"\1{\2}"),
    (MIXED, lambda m: "({}+{}/{})".format(*filter(None, m.groups()))),  # 2 3/4
    (REPEATING, lambda m: f"({m[1]}0+{m[3]}/{'9' * len(m[3])}{'0' * len(m[2])})"),  # 0.1\overline{6}
    (r"(\d\.\d+|\b1|\d(?=e[+-]?\d\d|e\d|E))[eE]([+-]?\d+)", r"\1*10^(\2)"),  # 1.2e-4
]


@functools.lru_cache(maxsize=4096)
def normalise(text: str) -> str:
    if len(text) > MAX_ANSWER:
        raise Unsure(f"the answer or the reference has over {MAX_ANSWER} characters")
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text).replace("ℝ", "RR")
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(SYMBOLS))
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return text


@functools.lru_cache(maxsize=4096)
def read(text: str) -> Value:
    """The value of a normalised answer."""
    if not re.search(r"[(\[]|\\\{", text):  # within brackets, 1,000 is two numbers
        thousands = r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}([, ])\d{3}(\1\d{3})*(?![\d/]|,\d)"
        text = re.sub(thousands, lambda m: m[0].replace(m[1], ""), text)
    with SYMPY_LOCK:
        return Reader().value(text)


def split(text: str, separator: str) -> list[str]:
    """Like re.split with the separators kept, but only outside all brackets."""
    parts, depth, start = list[str](), 0, 0
    for match in re.finditer(rf"(?P<open>[(\[{{]|\\begin)|(?P<close>[)\]}}]|\\end)|{separator}", text):
        if match.lastgroup:
            depth += 1 if match.lastgroup == "open" else -1
        elif depth == 0:
            parts, start = [*parts, text[start : match.start()].strip(), match[0].strip()], match.end()
    return [*parts, text[start:].strip()]


def enclosed(text: str) -> bool:
    """Does the first bracket close at the very end?"""
    return len(text) > 1 and text[0] in "([{" and text[-1] in ")]}" and len(split(text[:-1], ".")) == 1


class Reader:
    """Splits an answer from the outside in, down to formulas, and counts the work."""

    def __init__(self) -> None:
        self.depth = self.steps = 0
        self.tokens: list[str] = []

    def deeper(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise Unsure("the answer is nested too deeply")
        result = method(*arguments)
        self.depth -= 1
        return result

    def each(self, texts: Sequence[str]) -> tuple[Value, ...]:
        if len(texts) > MAX_ITEMS:
            raise Unsure("the list is too long")
        return tuple(self.deeper(self.value, text.strip()) for text in texts)

    def value(self, text: str) -> Value:
        if word := as_word(text):
            return word
        if len(parts := split(text, r",? ?\b(?:and|or)\b|[,;]")) > 1:
            items = self.each(parts[::2])
            if "or" in "".join(parts[1::2]) and any(map(is_range, items)):
                return Compound("union", tuple(map(unnamed, items)))
            return as_list(items)
        if len(parts := split(text, r"<=|>=|!=|[=<>≈]|\\in(?![a-z])")) > 1:
            relation = self.equation if set(parts[1::2]) <= {"=", "≈", r"\in"} else self.inequality
            return relation(parts[::2], parts[1::2])
        if len(parts := split(text, r"\bcup\b|(?<=[)\]]) ?U ?(?=[(\[])")) > 1:
            return Compound("union", self.each(parts[::2]))
        if collection := self.collection(text):
            return collection
        if "±" in text:
            return as_list(self.each([text.replace("±", a).replace("∓", b) for a, b in ("+-", "-+")]))
        if len(parts := split(text, ":")) > 1:
            terms = [self.quantity(part) for part in parts[::2]]
            ratios = tuple(self.apply(divide, term, terms[-1]) for term in terms[:-1])
            return ratios[0] if len(ratios) == 1 else Compound("ratio", ratios)
        return self.quantity(text)

    def collection(self, text: str) -> Value | None:
        """A matrix, a set, a tuple or an interval; None if the text is none of them."""
        if text == "RR":
            return Compound("()", (MINUS_INFINITY, INFINITY))
        if matrix := re.fullmatch(r"\\begin\{([pb]?matrix)\}(.*)\\end\{\1\}|\[([^\[\]]*;[^\[\]]*)\]", text):
            rows = [row for row in split(matrix[2] or matrix[3] or "", ";")[::2] if row]
            return as_matrix([self.each(split(row, "[&,]")[::2]) for row in rows])
        is_set = text.startswith("\\{") and text.endswith("\\}")
        text = f"{{{text[2:-2]}}}" if is_set else text
        parts = split(text[1:-1], ",")[::2]
        if not enclosed(text) or (len(parts) == 1 and not is_set):
            return None
        if condition := re.fullmatch(r"\{ ?[a-z] ?(?:\\in RR ?)?[|:](.*)\}", text):
            return self.each([condition[1]])[0]
        items = self.each(parts)
        if text[0] == "{":
            return as_list(items)
        if text[:2] == "[[" and all(isinstance(item, Compound) for item in items):
            return as_matrix([item.items for item in items if isinstance(item, Compound)])
        return Compound(text[0] + text[-1], items)

    def equation(self, sides: list[str], signs: list[str]) -> Value:
        if signs[-1] == "≈" and (len(sides) > 2 or not NAME.fullmatch(sides[0] or "x")):
            sides = sides[:-1]  # the exact value stands before its approximation
        (last,) = self.each(sides[-1:])
        if len(sides) == 1 or not sides[0]:
            return last
        if NAME.fullmatch(sides[0]) and sides[0].lower() not in NOT_UNITS - {*GREEK.values()}:
            return as_list([Named(sides[0].replace(" ", ""), item) for item in members(last)])
        first = self.quantity(sides[0])
        if isinstance(last, Formula) and not first.variables | last.variables:
            return last  # 56 + 26 = 82
        if len(sides) > 2:
            raise Unsure("cannot read this chain of equations")
        return Compound("=", (self.apply(subtract, first, self.quantity(sides[1])),))

    def inequality(self, sides: list[str], signs: list[str]) -> Value:
        """An interval if one variable stands alone between numbers; else the gaps, which must be positive."""
        if set(signs) <= {">", ">="}:
            sides, signs = sides[::-1], [sign.replace(">", "<") for sign in signs[::-1]]
        terms = [self.quantity(side) for side in sides]
        i, *others = [i for i, term in enumerate(terms) if term.variables] or [0]
        alone = not others and NAME.fullmatch(sides[i]) and len(terms[i].variables) == 1
        if alone and i == 0 and signs == ["!="]:
            return Compound("union", (Compound("()", (MINUS_INFINITY, terms[1])), Compound("()", (terms[1], INFINITY))))
        if not set(signs) <= {"<", "<="}:
            raise Unsure("cannot read this chain of relations")
        if alone and len(terms) - 2 <= i <= 1:
            low, left = (terms[0], signs[0]) if i else (MINUS_INFINITY, "<")
            high, right = (terms[-1], signs[-1]) if i < len(signs) else (INFINITY, "<")
            brackets = ("[" if left == "<=" else "(") + ("]" if right == "<=" else ")")
            return Named(sides[i], Compound(brackets, (low, high)))
        return Compound(" ".join(signs), tuple(map(functools.partial(self.apply, subtract), terms[1:], terms)))

    def quantity(self, text: str) -> Formula:
        """A formula with its unit, such as "3.5 million dollars", "40%" or "101_2"."""
        if text.lower() in NUMBER_WORDS:
            text = str(NUMBER_WORDS.index(text.lower()))
        if base := re.fullmatch(r"\(?(-?\d+(?:\.\d+)?)\)? ?_ ?\{? ?(\d+) ?\}?", text):
            return replace(self.formula(base[1]), unit=f"base {base[2]}")
        if infinite := re.fullmatch(r"([+-]?) ?infty", text):
            return MINUS_INFINITY if infinite[1] == "-" else INFINITY
        text = re.sub(rf" ({'|'.join(SCALES)})\b", lambda m: f"*{SCALES[m[1]]}", text)
        text = re.sub(r"^(\d+)(\^\{ ?)?(st|nd|rd|th)\b( ?\})?", r"\1", text)
        suffix = re.fullmatch(rf"(.*?(?:[\d}})]|\bpi))({UNIT})", text)
        if suffix and (unit := as_unit(suffix[2])) and not re.search(r"[%°]|sin|cos|tan|cot|sec|csc", suffix[1]):
            amount = self.formula(suffix[1])
            if not amount.variables:
                return replace(amount, unit=unit)
        return self.formula(text)

    # A recursive-descent parser that computes as it goes. `self.tokens` holds what is left, reversed.

    def formula(self, text: str) -> Formula:
        self.tokens = tokenize(text)[::-1]
        result = self.sum()
        if self.tokens:
            raise Unsure(f"cannot read the answer from {self.tokens[-1]!r} on")
        return replace(result, decimal=text if re.fullmatch(r"-? ?\d*\.\d+", text) else "")

    def take(self, *wanted: str) -> str:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in wanted else ""

    def sum(self) -> Formula:
        result = self.product()
        while self.tokens[-1:] in (["+"], ["-"]):
            result = self.apply(add, result, self.product())
        return result

    def product(self) -> Formula:
        result = self.signed()
        while (sign := self.take("*", "/")) or self.factor_follows():
            result = self.apply(divide if sign == "/" else operator.mul, result, self.signed())
        return result

    def factor_follows(self) -> bool:
        """Is this a product with no sign, as in 2x? Two numbers in a row are not."""
        token = self.tokens[-1] if self.tokens else "."
        return token in "({" or (token[0].isalpha() and token not in ("rfloor", "rceil"))

    def signed(self) -> Formula:
        if sign := self.take("+", "-"):
            operand = self.deeper(self.signed)
            return self.apply(operator.neg, operand) if sign == "-" else operand
        result = self.deeper(self.atom)
        if self.take("!"):
            result = self.apply(factorial, result)
        if self.take("°"):
            result = self.apply(lambda x: x * sympy.pi / 180, result)
        return self.apply(power, result, self.deeper(self.signed)) if self.take("^") else result

    def atom(self) -> Formula:
        if not self.tokens:
            raise Unsure("the answer is empty or cut off")
        token = self.tokens.pop()
        if re.fullmatch(r"[0-9]*\.?[0-9]+", token):
            whole, _, fraction = token.partition(".")
            return Formula((sympy.Rational(int(whole + fraction), 10 ** len(fraction)),))
        if token in BRACKETS:
            closer, function = BRACKETS[token]
            inner = self.sum()
            if not self.take(closer):
                raise Unsure(f"a {token!r} is never closed")
            return self.apply(function, inner) if function else inner
        if token in ("frac", "binom"):
            return self.apply(divide if token == "frac" else binomial, self.deeper(self.atom), self.deeper(self.atom))
        if token == "sqrt":
            degree = self.deeper(self.atom) if self.tokens[-1:] == ["["] else Formula((sympy.Integer(2),))
            return self.apply(lambda x, n: power(x, divide(1, n)), self.deeper(self.atom), degree)
        if token in FUNCTIONS:
            return self.function(token)
        if token in ("pi", "e", "i"):
            return Formula(({"pi": sympy.pi, "e": sympy.E, "i": sympy.I}[token].evalf(PRECISION),))
        if token in GREEK.values() or (token not in KEYWORDS and re.match("[A-Za-z]", token)):
            return variable(re.sub("[ {}]", "", token))
        raise Unsure(f"cannot read {token!r} as maths")

    def function(self, name: str) -> Formula:
        base = self.deeper(self.atom) if self.take("_") else variable("the base of log")
        exponent = self.deeper(self.atom) if self.take("^") else None
        bracketed = self.tokens[-1:] == ["("]
        argument = self.deeper(self.atom if bracketed else self.signed)
        while not bracketed and self.factor_follows() and self.tokens[-1] not in FUNCTIONS:  # sin 2x
            argument = self.apply(operator.mul, argument, self.deeper(self.signed))
        result = self.apply(functools.partial(elementary, FUNCTIONS[name]), argument)
        if name == "log":
            result = self.apply(lambda x, b: divide(x, elementary(sympy.log, abs(b))), result, base)
        return self.apply(power, result, exponent) if exponent else result

    def apply(self, operation: Callable[..., Any], *operands: Formula) -> Formula:
        """Compute at every point. A real formula is undefined where it leaves the reals, as sqrt(x) does."""
        variables = frozenset[str]().union(*(operand.variables for operand in operands))
        values = []
        for point in range(POINTS if variables else 1):
            arguments = [operand.values[point % len(operand.values)] for operand in operands]
            try:
                if any(x is None or x.is_infinite for x in arguments):
                    raise Unsure("cannot compute with infinity")
                value = settle(operation(*arguments))
                if variables and value.has(sympy.I) and not any(x.has(sympy.I) for x in arguments):
                    value = None
            except Unsure:
                if not variables:
                    raise
                value = None
            values.append(value)
            self.steps += 1 if value is not None and value.is_Rational else 5
        if self.steps > MAX_STEPS:
            raise Unsure("the answer takes too much arithmetic")
        return Formula(tuple(values), variables)


def tokenize(text: str) -> list[str]:
    """Numbers, keywords, variables and signs. Shorthands for a number become plain arithmetic."""
    for pattern, replacement in SHORTHANDS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    keyword = "|".join(sorted(KEYWORDS, key=len, reverse=True))
    for word in re.findall("[A-Za-z]{2,}", re.sub(keyword, " ", text)):  # "xy" is a product, and "the" is not
        if len(word) > 4 or word.lower() in NOT_UNITS or re.search("(?i)[aeiou].*[eo]|the|^(i[sft]|to|of|so)$", word):
            raise Unsure(f"cannot read {word!r} as maths")
    return re.findall(rf"[0-9]*\.?[0-9]+|(?:{keyword})|[A-Za-z](?: ?_ ?(?:\{{[\w +-]+\}}|\w))?|\S", text)


def as_word(text: str) -> str | None:
    """Times, option letters and short words, in one spelling."""
    if time := re.fullmatch(r"0?(\d\d?):([0-5]\d) ?(?:([ap])\.? ?m\.?)?", text, re.I):
        return f"{time[1]}:{time[2]} {time[3] or ''}".lower()
    if option := re.fullmatch(OPTION, text):
        return option[1] or option[2]
    words = text.lower().split()
    if re.fullmatch(r"[A-Za-z]+( [A-Za-z]{2,}){0,3}", text) and (len(text) > 2 or words == ["no"]):
        is_run = text in "abcdefghijklmnopqrstuvwxyz" and text != "no"  # such as "xyz"
        is_maths = is_run or {*words} & {*KEYWORDS, *NUMBER_WORDS, "or", "and"}
        return None if is_maths else {"true": "yes", "false": "no"}.get(text.lower(), text.lower())
    return None


def as_unit(text: str) -> str:
    """One spelling for a unit or a counted noun; "" if these letters may change the value."""
    words = re.findall(r"[a-z]+|[%°23]", text.lower().replace("metre", "meter").replace("litre", "liter"))
    is_noun = text[0] == " " and len(words[0]) > 2 and words[0] not in "abcdefghijklmnopqrstuvwxyz"
    if {*words} & NOT_UNITS or not (is_noun or words[0] in {*UNITS, "%", "°", "lbs", "mph"}):
        return ""
    singular = (word if word in UNITS else word.removesuffix("s") for word in words)
    names = [{**UNITS, "2": "square", "3": "cubic"}.get(word, word) for word in singular]
    return names[0] if names[0] in "%°" else " ".join(sorted(names))


def as_matrix(rows: list[tuple[Value, ...]]) -> Compound:
    if len(rows) == 1 or all(len(row) == 1 for row in rows):
        return Compound("()", tuple(item for row in rows for item in row))  # a vector is a tuple
    return Compound("matrix", tuple(Compound("()", row) for row in rows))


def as_list(items: Sequence[Value]) -> Value:
    flat = tuple(x for item in items for x in members(item))
    return flat[0] if len(flat) == 1 else Compound("list", flat)


def members(value: Value) -> tuple[Value, ...]:
    return value.items if isinstance(value, Compound) and value.kind == "list" else (value,)


def unnamed(value: Value) -> Value:
    return value.value if isinstance(value, Named) else value


def is_range(value: Value) -> bool:
    inner = unnamed(value)
    return isinstance(inner, Compound) and (inner is not value or bool({INFINITY, MINUS_INFINITY} & {*inner.items}))


# ---- Bounded arithmetic on sympy numbers


@functools.lru_cache(maxsize=256)
def variable(name: str) -> Formula:
    """Fixed values that depend on the name alone: whole and fractional, large and small, and negative."""
    rng = random.Random(name)
    scales = [(97, 1), (1009, 1), (10007, -1), (0, 1), (0, 1), (10007, 1), (997, rng.choice([1, -1])), (211, -1)]
    values = [
        sympy.Rational(sign * rng.randint(1000, 9999), d) if d else sympy.Integer(rng.randint(2, 30))
        for d, sign in scales
    ]
    return Formula(tuple(values), frozenset([name]))


def size(x: Any) -> Any:
    """|re| + |im|, which is quicker than the modulus."""
    return abs(x) if x.is_Number else sum(map(abs, x.as_real_imag()))


def settle(x: Any) -> Any:
    """An exact rational if possible, else PRECISION digits; a value within TOLERANCE of an integer is one."""
    if x.is_Rational:
        if max(abs(x.p), x.q).bit_length() > MAX_DIGITS * math.log2(10):
            raise Unsure("a number is too large")
        return x
    x = x if x.is_Float else x.evalf(PRECISION).expand()
    parts = [x, sympy.S.Zero] if x.is_Float else x.as_real_imag()
    if not all(part.is_Number and part.is_finite for part in parts):
        raise Unsure("a value is undefined")
    if (scale := size(x)) and abs(sympy.Float(scale).num.exp) > 4 * MAX_DIGITS:
        raise Unsure("a number is too large")
    whole = [sympy.Integer(p + (0.5 if p > 0 else -0.5)) if scale < 10**20 else p for p in parts]
    real, imaginary = (n if abs(p - n) <= TOLERANCE * scale else p for p, n in zip(parts, whole, strict=True))
    return real + imaginary * sympy.I


def add(x: Any, y: Any) -> Any:
    if x.is_Rational and y.is_Rational:
        return x + y
    small, large = sorted([size(x), size(y)])
    if small and large > 10**60 * small:
        raise Unsure("a term is too small beside another to compare reliably")
    return sympy.S.Zero if size(x + y) <= TOLERANCE * large else x + y


def subtract(x: Any, y: Any) -> Any:
    return add(x, -y)


def divide(x: Any, y: Any) -> Any:
    if not size(y):
        raise Unsure("a division by zero")
    return x / y


def power(x: Any, n: Any) -> Any:
    if not size(x) or (x in (1, -1) and n.is_Integer):
        return x**n
    digits = math.log10(max(abs(x.p), x.q)) if x.is_Rational else abs(sympy.log(size(x)).evalf(15)) / 2.3
    if size(n) * max(digits, 0.3) > MAX_DIGITS:
        raise Unsure("a power is too large")
    if x.is_Rational and n.is_Integer:
        return x**n
    if x.is_Number and x < 0 and n.is_Rational and n.q == 3:  # the cube root of -8 is -2
        return (-1) ** n.p * power(-x, n)
    return sympy.Pow(x.evalf(PRECISION), n, evaluate=False).evalf(PRECISION)


def factorial(n: Any) -> Any:
    if not (n.is_Integer and 0 <= n <= 1400):
        raise Unsure("a factorial is too large or undefined")
    return sympy.factorial(n)


def binomial(n: Any, k: Any) -> Any:
    if not (n.is_Integer and k.is_Integer and 0 <= n <= 10_000 and k >= 0):
        raise Unsure("a binomial coefficient is too large or undefined")
    return sympy.Integer(math.comb(n.p, k.p))


def elementary(function: Callable[..., Any], x: Any) -> Any:
    if function is sympy.Abs:
        return abs(x) if x.is_Number else power(sum(part**2 for part in x.as_real_imag()), sympy.S.Half)
    if function is not sympy.log and size(x) > MAX_DIGITS or not (x.is_Number or function is sympy.exp):
        raise Unsure("a function's argument is too large or not real")
    value = function(x.evalf(PRECISION)).evalf(PRECISION)
    at_zero = function in (sympy.sin, sympy.cos, sympy.tan, sympy.cot) and size(x) > 1
    return sympy.S.Zero if at_zero and value.is_Float and abs(value) < TOLERANCE else value


def rounding(function: Callable[..., Any], x: Any) -> Any:
    if not x.is_Rational and (not x.is_Float or abs(x) > 10**20):
        raise Unsure("cannot round this number")
    return function(x)


BRACKETS: dict[str, tuple[str, Any]] = {
    "(": (")", None),
    "{": ("}", None),
    "[": ("]", None),
    "|": ("|", functools.partial(elementary, sympy.Abs)),
    "lfloor": ("rfloor", functools.partial(rounding, sympy.floor)),
    "lceil": ("rceil", functools.partial(rounding, sympy.ceiling)),
}

# ---- Comparison. True is equal, False is different, and None is "cannot tell".


def same_answer(reference: str, answer: str) -> bool | None:
    reference, answer = normalise(reference), normalise(answer)
    theirs, ours = (re.match(r"[a-z] ?\(([a-z])\) ?=", text) for text in (reference, answer))
    if theirs and ours and not re.search(rf"(?<![a-z]){theirs[1]}(?![a-z])", answer):  # f(t) = 2t is f(x) = 2x
        answer = re.sub(rf"(?<![a-z]){ours[1]}(?![a-z])", theirs[1], answer)
    spelling, other = (re.sub(r"(?<!\d) | (?!\d)", "", text) for text in (reference, answer))
    if spelling == other and re.search(r"\w|\\", spelling):
        return True
    if re.fullmatch(r"-?[\d.]+", spelling) and re.fullmatch(r"[\d.]+([-+*][\d.]+)+", other):
        raise Unsure("the arithmetic is left undone")  # it may only repeat the question
    try:
        expected = read(reference)
    except Unsure as reason:
        raise Unsure(f"in the reference, {reason}") from None
    given = read(answer)
    with SYMPY_LOCK:
        return same(expected, given)


def every(results: Iterable[bool | None]) -> bool | None:
    found = set(results)
    return False if False in found else None if None in found else True


def same(a: Value, b: Value) -> bool | None:
    """`a` is the reference and `b` the answer."""
    if len(members(a)) > 1 or len(members(b)) > 1:
        return same_lists(members(a), members(b))
    if isinstance(a, Named) and isinstance(b, Named) and a.name == b.name:
        return same(a.value, b.value)
    equations = [as_equation(x) for x in (a, b)]
    if equations[0] and equations[1]:
        return proportional(equations[0], equations[1], any_sign=True)
    if isinstance(a, Named) or isinstance(b, Named):
        return None if type(a) is type(b) else same(unnamed(a), unnamed(b))
    if isinstance(a, Formula) and isinstance(b, Formula):
        return same_quantity(a, b)
    if isinstance(a, str) and isinstance(b, str):
        if ":" in a and ":" in b:  # a time may leave out a.m. or p.m.
            return a.startswith(b) or b.startswith(a)
        return True if a == b else False if {a, b} == {"yes", "no"} or len(a + b) == 2 else None
    if not (isinstance(a, Compound) and isinstance(b, Compound)):
        return None
    if a.kind == b.kind == "union":  # they may be the same set cut into other pieces
        return same_lists(a.items, b.items) or None
    if a.kind == b.kind and "<" in a.kind and len(a.items) == len(b.items):
        return every(map(proportional, a.items, b.items)) or None  # type: ignore[arg-type]
    both_bracketed = {a.kind, b.kind} <= {"()", "[]", "(]", "[)"}
    if not both_bracketed and (a.kind != b.kind or "<" in a.kind):
        return None
    if len(a.items) != len(b.items):
        return False
    equal = every(map(same, a.items, b.items))
    if equal and a.kind != b.kind and len(a.items) == 2:  # an interval's ends matter; [1, 2] may also be a pair
        return None if {a.kind, b.kind} == {"()", "[]"} else False
    return equal


def same_lists(expected: Sequence[Value], given: Sequence[Value]) -> bool | None:
    """Solutions come in any order, but "a = 1, b = 2" is as ordered as (1, 2)."""
    names = [{x.name for x in side if isinstance(x, Named)} for side in (expected, given)]
    if len(expected) == 1 and len(names[1]) < 2 and all(same(given[0], y) for y in given):
        return same(expected[0], given[0])  # "1/2, 0.5" says one thing twice
    if len(given) == 1 and not names[0] and len(set(expected)) > 1 and all(same(expected[0], x) for x in expected):
        return same(expected[0], given[0])
    if len(expected) == 1 or len(given) == 1:
        one, many = sorted([expected, given], key=len)
        pack, labels = unnamed(one[0]), [x.name for x in many if isinstance(x, Named)]
        if isinstance(pack, Compound) and pack.kind in ("()", "[]") and len(pack.items) == len(many) == len(labels):
            return (labels == sorted(set(labels)) and every(map(same, pack.items, many))) or None
        return None
    if len(expected) != len(given):
        return None
    if max(map(len, names)) > 1 and not all(names):
        return every(map(same, expected, given)) or None
    if len(names[0]) == len(expected) and names[0] == names[1]:
        return every(same(x, y) for x in expected for y in given if x.name == y.name)  # type: ignore[union-attr]
    left = list(given)
    for x in expected:
        results = [same(x, y) for y in left]
        if True not in results:
            return None if None in results else False
        left.pop(results.index(True))
    return True


def as_equation(value: Value) -> Formula | None:
    """Left side minus right side."""
    if isinstance(value, Compound) and value.kind == "=":
        return value.items[0]  # type: ignore[return-value]
    if isinstance(value, Named) and len(value.name) == 1 and isinstance(right := value.value, Formula):
        return None if right in (INFINITY, MINUS_INFINITY) else Reader().apply(subtract, variable(value.name), right)
    return None


def proportional(a: Formula, b: Formula, any_sign: bool = False) -> bool | None:
    """Do a = 0 and b = 0 (or a > 0 and b > 0) differ only by a constant factor?"""
    pairs = [(x, y) for x, y in zip(a.values, b.values, strict=False) if x is not None and y is not None]
    anchor = next(((x, y) for x, y in pairs if size(x) and size(y)), None)
    if len(pairs) < 3 or not anchor or a.variables != b.variables:
        return None
    if not all(close(x * anchor[1], y * anchor[0]) for x, y in pairs):
        return False if any_sign and all(x.is_Rational for pair in pairs for x in pair) else None
    return any_sign or bool((anchor[0] / anchor[1]).is_positive)


def same_quantity(a: Formula, b: Formula) -> bool | None:
    if a.unit and b.unit and a.unit != b.unit:
        return None
    if a.variables or b.variables:
        pairs = [(a.values[i % len(a.values)], b.values[i % len(b.values)]) for i in range(POINTS)]
        agree = [close(x, y) for x, y in pairs if x is not None and y is not None]
        if all(agree):
            return len(agree) >= 2 and not (a.unit or b.unit) or None
        return False if a.variables == b.variables else None
    x, y = a.values[0], b.values[0]
    if not all(v.is_Number and v.is_finite for v in (x, y)):
        return close(x, y)
    factors = [sympy.S.One]  # that may take the answer into the reference's unit: 35% is both 35 and 0.35
    if a.unit != b.unit and (unit := a.unit + b.unit) in ("%", "°"):
        factor = sympy.Integer(100) if unit == "%" else 180 / sympy.pi.evalf(PRECISION)
        factors.append(factor if a.unit else 1 / factor)
    results = [close(x, y * f) or rounds_to(a.decimal, y * f, 3) for f in factors]
    results += [rounds_to(b.decimal, x / f, 4) for f in factors]
    if True in results:
        return True
    return None if None in results or (a.unit != b.unit and "base" in a.unit + b.unit) else False


def close(x: Any, y: Any) -> bool:
    if (x.is_Rational and y.is_Rational) or x.is_infinite or y.is_infinite:
        return x == y
    return bool(size(x - y) <= TOLERANCE * size(x))


def rounds_to(decimal: str, value: Any, least_digits: int) -> bool | None:
    """The rounding rule: a decimal with two places and `least_digits` digits stands for an endless one."""
    if not decimal:
        return False
    places, digits = len(decimal.partition(".")[2]), int(re.sub("[ .]", "", decimal))
    error = abs(value * 10**places - digits)  # in units of the last place
    endless = not value.is_Rational or 10**9 % value.q != 0
    if endless and places >= 2 and len(str(abs(digits))) >= least_digits and 2 * error <= 1:
        return True
    return None if error < 1 else False


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: python verifier.py REFERENCE COMPLETION")
    verdict = check(sys.argv[1], sys.argv[2])
    print(f"{verdict.status}: {verdict.reason} (answer: {verdict.answer})")
