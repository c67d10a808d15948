"""Compare two answers. True is equal, False is different, and None is "cannot tell"."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import sympy

from . import reading
from .arithmetic import POINTS, PRECISION, SYMPY_LOCK, Formula, Unsure, close, size, subtract, variable
from .reading import INFINITY, MINUS_INFINITY, OPTION, Compound, Named, Reader, Value, members, normalise, read, unnamed

OTHER_READINGS = [  # of ambiguous notation. An answer that is right under one of them is not called wrong.
    (r"(?<=\d),(?=\d{3})", ", "),  # 100,200 as a list
    (r"(?<=\d),(?=\d{3})", "."),  # 1,500 with a decimal comma
    (r"^(\d{1,3})\.(\d{3})$", r"\1\2"),  # 4.200 with a point between thousands
    (r"^(\d+):(\d\d)$", r"\1/\2"),  # 1:10 as a ratio
    (r"(?<=\d)e(?=[+-])", " e "),  # 2e-1 with Euler's number
    (r"(?<=[\d}]) \([^()]*\)$", ""),  # 0.75 (3/4) with a remark
    (r" (dozen|hundred|thousand|[mb]illion)\b.*", ""),  # the question may have asked how many dozen
    (r"^([\d.]+) cents?$", r"\1/100"),
    (r"^0?(\d*)\.(\d\d)$", r"\1\2"),  # or how many cents
]
# Plain arithmetic, as in "total = 31 + 24". It has no unit, since an equation may convert one.
_ARITHMETIC = re.compile(r"([A-Za-z ]+=)?([-+*/^=%(){}\d. ]|frac|sqrt)+")
# A question that asks for a form: "Factor x^2 - 1", "in lowest terms"
_FORM = r"(?i)\b(factor(i[sz]e|ed)?|expand\w*|simpl(if\w+|est)|lowest terms|rationali[sz]e|multiply out|\w+ form)\b"
# A question that asks for an order: "from smallest to largest"
_ORDER = r"(?i)\b((?<!any )order(?! to)|sort|arrange|rank|(a|de)scending|(in|de)creasing|\w+st to \w+st)\b"
# The kind of an amount: "€", "%", "cents", or a dollar sign that opens no maths
_AMOUNT = r"[£€¥%¢°]|(?<=\\)\$|\$(?=\d[^$]*\Z)|\b(?:cent(?=s?\b)|penn|pence|percent)"
# A free constant or a number of periods: "+ C", "2k pi"
_CONSTANT = r"\+ ?c$|(?<![A-Za-z])(C|[cKk] ?_)|(?<![a-z])[kn] *pi|pi +[kn]\b"


def same_answer(reference: str, answer: str) -> bool | None:
    """Compare two answers as written. `same_text` compares their values; the rest here guards against misreading."""
    in_reference, in_answer = (set(re.findall(_AMOUNT, text)) for text in (reference, answer))
    if in_reference and in_answer and in_reference != in_answer and (in_reference | in_answer) & set("$£€¥"):
        return None  # $5 is not 5 cents, 5% or €5
    reference, answer = align(normalise(reference), normalise(answer))
    spelling, other = (re.sub(r"(?<!\d) | (?!\d)", "", text) for text in (reference, answer))
    if spelling == other and re.search(r"[\w\\()\[\]<>]", spelling):
        return True
    working, _, result = reading.join_thousands(answer).rpartition("=")
    if _ARITHMETIC.fullmatch(working) and _verdict_or_none(reference, result) is False:
        return False  # 31 + 24 = 56 ends in 56, whether or not it holds
    equal = same_text(reference, answer)
    if "≈" in answer and _verdict_or_none(reference, answer.rpartition("≈")[2]) is (not equal):
        return None  # of 100/3 ≈ 33, one side is the reference and the other is not
    if equal and is_undone(answer) and not is_undone(reference):
        raise Unsure("the arithmetic is left undone")  # it may only repeat the question
    if equal and re.fullmatch(r"\d+ ?- ?\d+", reference):
        return None  # 10-12 may be a range
    if equal and re.fullmatch(r"[a-z] ?=[^a-z]*", re.sub("frac|sqrt|pi", "", reference)) and _is_unsolved(answer):
        raise Unsure("the equation is left unsolved")
    if equal is False and all(re.search(_CONSTANT, x) for x in (reference, answer)):
        return None  # a constant or a whole number of periods may make up the difference
    if equal is False and re.search("floor|ceil", reference + answer):
        return None  # they may be equal on whole numbers
    if equal is False:
        for pattern, replacement in OTHER_READINGS:
            reread = re.sub(pattern, replacement, reference), re.sub(pattern, replacement, answer)
            with suppress(Unsure):
                if reread != (reference, answer) and same_text(*reread):
                    return None
    return equal


def is_open(question: str, reference: str, answer: str, equal: bool | None) -> bool:
    """Does the question make that comparison unsure? An equal value is not yet factored, simplified or sorted."""
    if not equal:
        return equal is False and bool(re.search("(?i)general solution|antiderivative|indefinite integral", question))
    wanted, given = (normalise(text).rpartition("=")[2] for text in (reference, answer))
    if "," in wanted and re.search(_ORDER, question) and _symbols(wanted) != _symbols(given):
        return not _verdict_or_none(*(f"({text.strip(' ()[]').replace(' and ', ', ')})" for text in (wanted, given)))
    is_number = re.fullmatch(r" ?-?[\d.,]+[ %°]*([a-z]{2}[a-z ]*)?", given)
    return bool(re.search(_FORM, question)) and not is_number and _terms(wanted) != _terms(given)


def _verdict_or_none(reference: str, answer: str) -> bool | None:
    with suppress(Unsure):
        return same_answer(reference, answer)
    return None


def _is_unsolved(answer: str) -> bool:
    return "=" in answer and not any(re.fullmatch(" ?[a-z] ?", side) for side in answer.split("="))


def copies(question: str, reference: str, answer: str) -> bool:
    """Is the answer, or what it ends in, a formula of the question that the reference writes another way?"""
    answer, reference = normalise(answer), normalise(reference)
    result, wanted = (text.rpartition("=")[2] for text in (answer, reference))
    if sorted(_symbols(answer)) == sorted(_symbols(reference)) or reading.as_word(answer):
        return False
    if not _is_unsolved(answer) and (result.strip().isalpha() or _symbols(result) == _symbols(wanted)):
        return False
    is_number, wants_number = (
        re.fullmatch(r" ?-?[\d.,]+[ %°^{]*([a-z]{2}[a-z }]*)?", text) for text in (result, wanted)
    )
    if "=" not in answer and is_number and (wants_number or answer.isdigit()):
        return False
    copied = " ".join(_symbols(answer if is_number or _is_unsolved(answer) else result))
    most = reading.MAX_ANSWER  # that can be normalised at once
    formulas = [_terms(normalise(formula[:most])) for formula in re.findall(r"\$([^$]+)\$", question)[:50]]
    if _terms(answer) in formulas and _terms(answer) != _terms(reference):
        return True
    pieces = (question[start : start + most] for start in range(0, len(question), most // 2))
    return any(f" {copied} " in f" {' '.join(_symbols(normalise(piece)))} " for piece in pieces)


def _symbols(text: str) -> list[str]:
    """Numbers, letters and signs. Brackets and the ways of writing a product or a fraction count for nothing."""
    text = re.sub(r"frac( ?\d)?", r" \1 ", text)
    return re.findall(r"\d*\.?\d+|[^\s{}()\[\]*/.]", text)


def _terms(text: str) -> list[str]:
    """The symbols that are left of a formula after it has been reordered, or has had 0 added."""
    return sorted(symbol for symbol in _symbols(text) if symbol not in ("+", "0"))


def align(reference: str, answer: str) -> tuple[str, str]:
    """Take away what only labels a value: a function's variable, an option's letter, the asked expression."""
    in_reference, in_answer = (re.match(r"[a-z] ?\(([a-z])\) ?=", text) for text in (reference, answer))
    # f(t) = 2t is f(x) = 2x, provided that the answer has no x of its own.
    if in_reference and in_answer and not re.search(rf"(?<![a-z]){in_reference[1]}(?![a-z])", answer):
        answer = re.sub(rf"(?<![a-z]){in_answer[1]}(?![a-z])", in_reference[1], answer)

    in_reference, in_answer = (re.fullmatch(OPTION, text) for text in (reference, answer))
    both_whole = in_reference and in_answer and in_reference[3] and in_answer[3] and in_reference[2] == in_answer[2]
    if in_reference and in_reference[3] and (both_whole or not in_answer):  # (B) 45 against 45
        reference = in_reference[3]
    if in_answer and in_answer[3] and (both_whole or not in_reference):
        answer = in_answer[3]

    if "=" not in reference:  # m + n = 353 against 353
        answer = re.sub(r"^[A-Za-z]( ?[-+*] ?[A-Za-z])+ ?= ?", "", answer)
    return reference, answer


def is_undone(text: str) -> bool:
    """Is this a sum, difference or product of plain numbers, in whatever brackets and with whatever unit?"""
    amount = re.sub(r"(?<=[\d)}]) (?!pi)[a-z]{2,}[a-z ]*$", "", text.rpartition("=")[2])
    bare = re.sub(r"frac|[(){}\[\] ]", "", amount)
    operators = "[-+]" if "^" in bare else "[-+*]"  # 3 * 10^6 is a way to write a number
    return bool(re.fullmatch(r"[-+*/^\d.,%°]+", bare) and re.search(rf"[\d%°]{operators}", bare))


def same_text(reference: str, answer: str) -> bool | None:
    try:
        expected = read(reference)
    except Unsure as reason:
        raise Unsure(f"in the reference, {reason}") from None
    given = read(answer)
    with SYMPY_LOCK:
        return same(expected, given)


def every(results: Iterable[bool | None]) -> bool | None:
    """`all` for three-valued results."""
    found = set(results)
    return False if False in found else None if None in found else True


def same(a: Value, b: Value) -> bool | None:
    """Compare two values of any kind. `a` is the reference and `b` the answer."""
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
            on_a_dial = {(int(time.split(":")[0]) % 12, time.split(":")[1][:2]) for time in (a, b)}
            may_be_equal = len(on_a_dial) == 1 and " " in a[-1] + b[-1]  # as 14:30 and 2:30 p.m.
            return a.startswith(b) or b.startswith(a) or (None if may_be_equal else False)
        exclusive = {a, b} == {"yes", "no"} or len(a) == len(b) == 1  # other words may be synonyms
        return a == b if a == b or exclusive else None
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
        if x in left:  # spares the slow comparisons
            left.remove(x)
            continue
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
        if a.variables != b.variables:
            return None
        if not all(agree):
            return False
        has_unit = a.unit or b.unit
        return True if len(agree) >= 4 and not has_unit else None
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
    is_measured = a.decimal or (b.decimal and x.is_Integer)
    is_near = is_measured and bool(abs(x - y) < abs(x) / 100)
    return None if is_near or None in results or (a.unit != b.unit and "base" in a.unit + b.unit) else False


def rounds_to(decimal: str, value: Any, least_digits: int) -> bool | None:
    """The rounding rule: a decimal with two places and `least_digits` digits stands for an endless one."""
    if not decimal:
        return False
    mantissa, _, exponent = decimal.partition("e")
    value = value / sympy.Integer(10) ** int(exponent or 0)
    places, digits = len(mantissa.partition(".")[2]), int(re.sub("[ .]", "", mantissa))
    error = abs(value * 10**places - digits)  # in units of the last place
    endless = not value.is_Rational or 10**9 % value.q != 0
    if endless and places >= 2 and len(str(abs(digits))) >= least_digits and 2 * error <= 1:
        return True
    if places >= 10 and len(str(abs(digits))) >= 15 and error * 10**12 <= abs(digits):
        return value.is_Rational or None  # a float as Python prints it, with its errors: 0.30000000000000004
    return None if error < 1 else False
