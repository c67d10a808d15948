"""Formulas, parsed and computed within fixed limits, so that no answer needs a time-out.

Text is never run as code: our own parser hands sympy nothing but numbers. A formula with variables is
known by its values at fixed points.
"""

import functools
import itertools
import math
import operator
import random
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import sympy

MAX_DEPTH = 20  # nesting
MAX_DIGITS = 4000  # size of any number along the way
MAX_STEPS = 2000  # arithmetic in one answer; see `cost`
PRECISION, TOLERANCE = 100, sympy.Float("1e-80")  # for irrational values; rationals are exact
POINTS = 14  # where formulas are evaluated
SYMPY_LOCK = threading.Lock()  # sympy keeps its working precision in a global


class Unsure(Exception):
    """The reason for an "undecided"."""


@dataclass(frozen=True)
class Formula:
    """A number, or a formula's values at the POINTS (None where it is undefined)."""

    values: tuple[Any, ...]
    variables: frozenset[str] = frozenset()
    decimal: str = ""  # the digits, if it was written as one decimal, such as "3.14" or "1.2e-4"
    unit: str = ""


GREEK_NAMES = "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi rho sigma tau phi chi psi omega"
GREEK = dict(zip("αβγδεζηθκλμνξρστφχψω", GREEK_NAMES.split(), strict=True))
GREEK |= {letter.upper(): GREEK[letter].title() for letter in "γδθλφψω"} | {"ħ": "hbar"}
FUNCTIONS = {name: getattr(sympy, name) for name in "sin cos tan cot sec csc sinh cosh tanh exp ln log".split()}
FUNCTIONS |= {"arcsin": sympy.asin, "arccos": sympy.acos, "arctan": sympy.atan, "abs": sympy.Abs}
KEYWORDS = [*FUNCTIONS, *GREEK.values(), *"sqrt frac binom pi infty lfloor rfloor lceil rceil".split()]
# Short English words, which must not be read as products of variables: "the", "are", "of"
SHORT_WORDS = "(?i)[aeiou].*[eo]|the|^(i[sft]|to|o[fr]|so|and|no[rt]?|but|than|half|less|plus|six|ten|two|most)$"
# A mixed number: "2 3/4", "2 frac{3}{4}"
MIXED = r"(?<![\w.^/_])(?<!sqrt )(\d+)(?: ?frac ?\{ ?(\d+) ?\} ?\{ ?(\d+) ?\}| (\d+)/(\d+))"
# A repeating decimal: "0.1\overline{6}"
REPEATING = r"(\d*\.(\d*)) ?\\overline ?\{(\d+)\}"
SHORTHANDS = [
    (r"\b(frac|binom) ?(\d) ?(\d)", r"\1{\2}{\3}"),  # \frac12
    (r"\b(frac|binom) ?(\d)", r"\1{\2}"),
    (MIXED, lambda m: "({}+{}/{})".format(*filter(None, m.groups()))),  # 2 3/4
    (REPEATING, lambda m: f"({m[1]}0+{m[3]}/{'9' * len(m[3])}{'0' * len(m[2])})"),  # 0.1\overline{6}
    (r"(\d)[eE]([+-]?\d+)(?![\d.])", r"\1*10^(\2)"),  # 1.2e-4
]
# One decimal, perhaps with an exponent: "3.14", "1.2e-4", "1.2 * 10^{-4}"
DECIMAL = r"(-? ?\d*\.\d+)(?:(?:[eE]| ?\* ?10 ?\^ ?[{(]? ?)([+-]?\d{1,4}) ?[})]?)?"


class FormulaParser:
    """A recursive-descent parser that computes as it goes, and counts the work."""

    def __init__(self, compute: bool = True) -> None:
        self.compute = compute  # if not, it only finds out whether the text parses
        self.depth = self.steps = 0
        self.tokens: list[str] = []  # what is left, reversed
        self.every_token: list[str] = []

    def deeper(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise Unsure("the answer is nested too deeply")
        result = method(*arguments)
        self.depth -= 1
        return result

    def formula(self, text: str) -> Formula:
        self.every_token = tokenize(text)[::-1]
        self.tokens = self.every_token[:]
        result = self.sum()
        if self.tokens:
            raise Unsure(f"cannot read the answer from {self.tokens[-1]!r} on")
        decimal = re.fullmatch(DECIMAL, text)
        return replace(result, decimal=f"{decimal[1]}e{decimal[2] or 0}".replace(" ", "") if decimal else "")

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
        if token[0].isdigit():  # (k + 2)5, or n 2^n
            before = self.every_token[len(self.tokens)]
            return before == ")" or (self.tokens[-2:-1] == ["^"] and not before[-1].isdigit())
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
        if not self.compute:
            return Formula((sympy.S.One,), variables)
        values = []
        for point in range(POINTS if variables else 1):
            arguments = [operand.values[point % len(operand.values)] for operand in operands]
            try:
                if any(x is None or x.is_infinite for x in arguments):
                    raise Unsure("cannot compute with infinity")
                value = canonical(operation(*arguments))
                if variables and value.has(sympy.I) and not any(x.has(sympy.I) for x in arguments):
                    value = None
            except Unsure:
                if not variables:
                    raise
                value = None
            values.append(value)
            self.steps += cost(value)
            if self.steps > MAX_STEPS:
                raise Unsure("the answer takes too much arithmetic")
        return Formula(tuple(values), variables)


def tokenize(text: str) -> list[str]:
    """Numbers, keywords, variables and signs. Shorthands for a number become plain arithmetic."""
    for pattern, replacement in SHORTHANDS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    keyword = "|".join(sorted(KEYWORDS, key=len, reverse=True))
    for word in re.findall("[A-Za-z]{2,}", re.sub(keyword, " ", text)):  # "xy" is a product, and "the" is not
        if len(word) > 4 or re.search(SHORT_WORDS, word):
            raise Unsure(f"cannot read {word!r} as maths")
    return re.findall(rf"[0-9]*\.?[0-9]+|(?:{keyword})|[A-Za-z](?: ?_ ?(?:\{{[\w +-]+\}}|\w))?|\S", text)


# ---- Bounded arithmetic on sympy numbers


@functools.lru_cache(maxsize=256)
def variable(name: str) -> Formula:
    """Fixed values that depend on the name alone: six fractions of either sign, and eight whole numbers.

    The whole ones leave every remainder by 8, and each letter is odd at other points, so (-1)^(m+n) varies.
    """
    rng = random.Random(name)
    scales = [(97, 1), (1009, 1), (10007, -1), (10007, 1), (997, rng.choice([1, -1])), (211, -1)]
    fractions = [sympy.Rational(sign * rng.randint(1000, 9999), d) for d, sign in scales]
    patterns = list(itertools.combinations(range(7), 4))
    odd_at = patterns[sum(map(ord, name)) % len(patterns)]
    odd, even = rng.sample([3, 5, 7, 9], 4), rng.sample([2, 4, 6, 8], 4)
    whole = [(odd if point in odd_at else even).pop() + 8 * rng.randrange(3) for point in range(8)]
    return Formula((*fractions, *map(sympy.Integer, whole)), frozenset([name]))


def cost(value: Any) -> int:
    """The steps that one result counts for, roughly by the time that it takes."""
    if value is not None and value.is_Rational:
        return 1
    return 8 if value is not None and value.is_Number else 40


def size(x: Any) -> Any:
    """|re| + |im|, which is quicker than the modulus."""
    return abs(x) if x.is_Number else sum(map(abs, x.as_real_imag()))


def canonical(x: Any) -> Any:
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
    digits = math.log10(max(abs(x.p), x.q)) if x.is_Rational else abs(sympy.log(size(x)).evalf(15)) / 2.3  # ln 10
    if size(n) * max(digits, 0.3) > MAX_DIGITS:
        raise Unsure("a power is too large")
    if x.is_Rational and n.is_Integer:
        return x**n
    if x.is_Number and x < 0 and n.is_Rational and n.q == 3:  # the cube root of -8 is -2
        return (-1) ** n.p * power(-x, n)
    return sympy.Pow(x.evalf(PRECISION), n, evaluate=False).evalf(PRECISION)


def factorial(n: Any) -> Any:
    if not (n.is_Integer and 0 <= n <= 1400):  # 1400! has nearly MAX_DIGITS digits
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


def close(x: Any, y: Any) -> bool:
    if (x.is_Rational and y.is_Rational) or x.is_infinite or y.is_infinite:
        return x == y
    return bool(size(x - y) <= TOLERANCE * size(x))


BRACKETS: dict[str, tuple[str, Any]] = {
    "(": (")", None),
    "{": ("}", None),
    "[": ("]", None),
    "|": ("|", functools.partial(elementary, sympy.Abs)),
    "lfloor": ("rfloor", functools.partial(rounding, sympy.floor)),
    "lceil": ("rceil", functools.partial(rounding, sympy.ceiling)),
}
