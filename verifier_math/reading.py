"""Read an answer into a value: a number with its unit, a formula, a word, or a collection of these."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import sympy

from . import languages
from .arithmetic import GREEK, KEYWORDS, SYMPY_LOCK, Formula, FormulaParser, Unsure, close, divide, subtract

MAX_ANSWER = 1000  # characters in an answer
MAX_ITEMS = 40  # members of a list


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

SYMBOLS = {"−": "-", "–": "-", "×": "*", "·": "*", "⋅": "*", "÷": "/", "⁄": "/", "≤": "<=", "≥": ">=", "≠": "!="}
SYMBOLS |= {"π": " pi ", "∞": " infty ", "√": " sqrt ", "∛": " sqrt[3]", "∪": " cup ", "∈": r"\in "}
SYMBOLS |= {letter: f" {name} " for letter, name in GREEK.items()}
RELATIONS = {"lt": "<", "gt": ">", "ne": "!=", "neq": "!=", "approx": "≈", "pm": "±", "mp": "∓"}
NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# The name of an unknown: "x", "a_{1}", "f(x)", "(x, y)"
NAME = re.compile(r"[A-Za-z]+|[A-Za-z] ?_ ?\{?\w+\}?|[A-Za-z]'? ?\([a-z, ]+\)|\([a-z](, ?[a-z])+\)")
OPTION = r"(?i:option |choice )?(?:\(? ?([A-J]) ?\)?|\(?([A-J])[).:] (?!.*\b(?:[A-I]|or|not)\b)(.+))"  # (C), or C) 12

# Words after a number are dropped only if each is known to leave its value alone; see `as_unit`.
UNITS = {"m": "meter", "cm": "centimeter", "mm": "millimeter", "km": "kilometer", "in": "inch", "inche": "inch"}
UNITS |= {"ft": "foot", "feet": "foot", "g": "gram", "kg": "kilogram", "lb": "pound", "oz": "ounce", "l": "liter"}
UNITS |= {"ml": "milliliter", "s": "second", "sec": "second", "min": "minute", "h": "hour", "hr": "hour"}
UNITS |= {"percent": "%", "degree": "°", "sq": "square", "/": "per", "mph": "mile per hour", "mi": "mile"}
UNITS |= {"J": "joule", "K": "kelvin", "N": "newton", "W": "watt", "V": "volt", "A": "ampere", "L": "liter"}
UNITS |= {"C": "celsius", "F": "fahrenheit", "celsiu": "celsius", "yd": "yard", "rad": "radian", "usd": "dollar"}
UNIT_SYMBOL = r"[kMGm]?(Hz|Pa|eV|mol|Wh|cal|atm)|[kMGT][JWVB]|kN|m[AVWgs]|nm"  # "kHz", "MW"; letter case matters
UNIT_WORDS = {*" ".join(UNITS.values()).split(), *"cubic unit day week month year cent grade place".split()}
UNIT_WORDS |= {*"people children men women teeth mice geese sheep fish deer dice".split()}
FILLERS = {*"a an the of each every old long wide tall high deep left remaining total altogether".split()}
NOT_UNITS = set(
    "or and not no nor but than more less fewer least most plus minus over above below maybe perhaps possibly "
    "probably wrong incorrect squared cubed factorial root half halve third quarter twice lakh crore".split()
) | {*KEYWORDS, *NUMBER_WORDS, *SCALES} - {"sec"}
FRACTION_WORD = r"\w*(four|fif|six|seven|eigh|nin|ten|twelf|teen|tie|hundred|thousand|illion)ths?"  # "fifths"
UNIT = r" ?(?:%|°|[A-Za-z]{2}|(?<= )[mgJ] ?/)[A-Za-z /.'’-]*(?:\^ ?\{?[23]\}?)?"  # "%", " km/h", " cm^2"
REWRITES = [  # LaTeX and its plain-text cousins, to one spelling
    (r"(?<=\d)(,\\!|\{,\}|\\,)\s*(?=\d{3})", ""),  # 1{,}000
    (r"(?<!\\)\\(\\(?:[dt]?frac|sqrt|pi|text|left|right|big))", r"\1"),  # escaped once too often
    (r"\\\\", " ; "),  # the end of a matrix row
    # spacing, $ and currencies
    (r"\\(left|right|[bB]igg?[lr]?|displaystyle|q?quad)(?![a-zA-Z])|\\[,;:! ]|~|\\[()\[\]]|\\?\$|[£€¥`]", " "),
    (r"(?<![\w)])\*\*|\*\*(?![\w(])(?! [\d(])|^\s*\*|\*\s*$", ""),  # **bold**
    (r"\s+", " "),
    (r"(?<=[\d}]) ?\\(?:text|mathrm) ?\{ ?([mgshlLJKNWVA]) ?\}", lambda m: " " + UNITS[m[1]]),  # 5\text{ m}
    (r"(?<=\d) ?\(([a-z]{3,}(?: [a-z]+)?)\)$", lambda m: f" {m[1]}" if as_unit(f" {m[1]}") else m[0]),  # 23 (pears)
    (r"\\var(?=epsilon|phi|theta|rho)", r"\\"),  # \varphi
    # \text{cm}
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|operatorname|boxed)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 "),
    (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree", "°"),  # 30^{\circ}
    (r"\\[dtc](frac|binom)", r"\\\1"),  # \dfrac
    (r"\\(cdot|times)(?![a-z])|(?<=\d) x (?=\d)|(?<=\d) ?[xX] ?(?=10 ?\^)", "*"),  # \times; 3 x 4
    (r"\*\*", "^"),  # 2**3
    (r"\\div", "/"),
    (r"\\([lg])e(q|qslant)?(?![a-z])", lambda m: "<=" if m[1] == "l" else ">="),  # \leq
    (r"\\(lt|gt|neq?|approx|pm|mp)(?![a-z])", lambda m: RELATIONS[m[1]]),  # \neq
    (r"\\([lr]?vert|mid)(?![a-z])", "|"),  # \lvert
    (r"\\mathbb\s*\{R\}|\b[Aa]ll real numbers", "RR"),
    (r"\binf(inity)?\b", "infty"),
    (r"\\%", "%"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (rf"\\({'|'.join(KEYWORDS)}|cup)(?![a-zA-Z])", r" \1 "),  # \sin
    (r"\b(sin|cos|tan) *\^ *\{ *-1 *\}", r"arc\1"),  # sin^{-1}
    (r"\s+", " "),
    (r"^ ?\{([^{},]*)\} ?$", r"\1"),  # {42}
    (r"^[ ;]+|[ ,;]*+((?<!\.)\.( \.)?)?[ ,;]*+$", ""),  # a closing full stop
]


@functools.lru_cache(maxsize=4096)
def normalise(text: str) -> str:
    """One spelling for LaTeX, Unicode and plain-text maths."""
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
    with SYMPY_LOCK:
        return Reader().value(join_thousands(text))


def parses(text: str) -> bool:
    """Is this the notation of an answer? It computes nothing, so it is quick."""
    try:
        return bool(Reader(compute=False).value(join_thousands(normalise(text))))
    except Unsure:
        return False


def join_thousands(text: str) -> str:
    """Turn "1,000" and "1 000" into "1000"."""
    if re.search(r"[(\[]|\\\{", text):  # within brackets, 1,000 is two numbers
        return text
    thousands = r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}([, ])\d{3}(\1\d{3})*(?![\d/]|,\d)"
    return re.sub(thousands, lambda m: m[0].replace(m[1], ""), text)


def split(text: str, separator: str) -> list[str]:
    """Like re.split with the separators kept, but only outside all brackets."""
    parts, depth, start = list[str](), 0, 0
    for match in re.finditer(rf"(?P<open>[(\[{{]|\\begin)|(?P<close>[)\]}}]|\\end)|{separator}", text):
        if match.lastgroup:
            depth += 1 if match.lastgroup == "open" else -1
        elif depth == 0:
            parts += [text[start : match.start()].strip(), match[0].strip()]
            start = match.end()
    return [*parts, text[start:].strip()]


def enclosed(text: str) -> bool:
    """Does the first bracket close at the very end?"""
    return len(text) > 1 and text[0] in "([{" and text[-1] in ")]}" and len(split(text[:-1], ".")) == 1


class Reader(FormulaParser):
    """Splits an answer from the outside in, down to formulas."""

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
        if 1 < len(parts := split(text, ":")) < MAX_ITEMS:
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
        is_name = NAME.fullmatch(sides[0]) and sides[0].lower() not in NOT_UNITS - {*GREEK.values()}
        if self.compute and isinstance(last, Formula) and not last.variables:
            self.must_hold(sides[1:-1] if is_name else sides[:-1], last)
        if any(re.search(r"[\d)}] [A-Za-z](\(\w\))?$", side) for side in sides[1:-1]):
            raise Unsure("several equations are run together")  # x = 3  y = 5
        if is_name:
            return as_list([Named(sides[0].replace(" ", ""), item) for item in members(last)])
        first = self.quantity(sides[0])
        if isinstance(last, Formula) and not first.variables | last.variables:
            return last  # 56 + 26 = 82
        if len(sides) > 2:
            raise Unsure("cannot read this chain of equations")
        return Compound("=", (self.apply(subtract, first, self.quantity(sides[1])),))

    def must_hold(self, sides: list[str], last: Formula) -> None:
        """A chain such as 56 + 26 = 82 stands for its last number only if it is true, rounding aside."""
        for side in self.each(sides):
            if isinstance(side, Formula) and not side.variables and not close(side.values[0], last.values[0]):
                last_place = sympy.Integer(10) ** Decimal(last.decimal or 0).as_tuple().exponent
                gap = side.values[0] - last.values[0]
                if not (last.decimal and gap.is_Number and gap.is_finite and abs(gap) < last_place):
                    raise Unsure("the answer's own equation does not hold")

    def inequality(self, sides: list[str], signs: list[str]) -> Value:
        """An interval if one variable stands alone between numbers; else the gaps, which must be positive."""
        if set(signs) <= {">", ">="}:
            sides, signs = sides[::-1], [sign.replace(">", "<") for sign in signs[::-1]]
        terms = [self.quantity(side) for side in sides]
        unknowns = [i for i, term in enumerate(terms) if term.variables]
        i = unknowns[0] if unknowns else 0
        alone = len(unknowns) == 1 and NAME.fullmatch(sides[i]) and len(terms[i].variables) == 1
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
        foreign = re.fullmatch(rf"(.*[\d}})]) ?({languages.OTHER_SCRIPT})", text)  # "42 元"
        if (
            foreign
            and not languages.changes_the_claim("", foreign[2])
            and not (amount := self.formula(foreign[1])).variables
        ):
            return replace(amount, unit=foreign[2])
        suffix = re.fullmatch(rf"(.*?(?:[\d}})]|\bpi))({UNIT})", text)
        if suffix and (unit := as_unit(suffix[2])) and not re.search(r"[%°]|sin|cos|tan|cot|sec|csc", suffix[1]):
            amount = self.formula(suffix[1].strip())
            if not amount.variables:
                return replace(amount, unit=unit)
        return self.formula(text)


def as_word(text: str) -> str | None:
    """Dates, times, option letters and short words, in one spelling."""
    if re.fullmatch(r"\d{4}-\d\d?-\d\d?|\d\d?[-/]\d\d?[-/]\d{4}", text):  # a date
        return text
    if time := re.fullmatch(r"0?(\d\d?):([0-5]\d) ?(?:([ap])\.? ?m\.?)?", text, re.I):
        return f"{time[1]}:{time[2]} {time[3] or ''}".lower()
    if option := re.fullmatch(OPTION, text):
        return option[1] or option[2]
    words = text.lower().split()
    is_product = len(text) <= 2 and not re.fullmatch("(?i:no)|[IVX]{2}", text)  # xy is yx, but IV is not VI
    if re.fullmatch(r"[A-Za-z]+( [A-Za-z]{2,}){0,3}", text) and not is_product:
        is_run = text in "abcdefghijklmnopqrstuvwxyz" and text != "no"  # such as "xyz"
        is_maths = is_run or {*words} & {*KEYWORDS, *NUMBER_WORDS, "or", "and"}
        is_word = re.fullmatch(r"(?=.*[aeiouy])(?=.{4})([A-Za-z][a-z]*\b ?)+", text)  # case matters in Mgh and AaBb
        truth = {"true": "yes", "yes": "yes", "false": "no", "no": "no"}.get(text.lower())
        return None if is_maths else truth or (text.lower() if is_word else text)
    return None


def as_unit(text: str) -> str:
    """One spelling for a unit or a counted noun; "" unless every word is known to leave the value alone.

    >>> [as_unit(text) for text in (" km/hr", " cm^2", " red apples", " sevenths", "% loss", " mgh")]
    ['kilometer per hour', 'square centimeter', 'red apple', '', '', '']
    """
    words = re.findall(r"[A-Za-z]+|[%°/23]", text.replace("metre", "meter").replace("litre", "liter"))
    names: list[str] = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        singular = word.lower().removesuffix("s")
        name = UNITS.get(word) or UNITS.get(word.lower()) or UNITS.get(singular) or singular
        is_noun = text[0] == " " and (is_plural(word) or is_plural(following) or names[-1:] == ["per"])
        if {word.lower(), singular} & NOT_UNITS or re.fullmatch(FRACTION_WORD, singular):
            return ""
        if word in ("2", "3"):
            names.insert(-1, "square" if word == "2" else "cubic")
        elif re.fullmatch(UNIT_SYMBOL, word):
            names.append(word)
        elif {*name.split()} <= UNIT_WORDS or is_noun or (names and word in FILLERS):
            names.append(name)
        else:
            return ""
    return " ".join(names)


def is_plural(word: str) -> bool:
    return bool(re.fullmatch(r"(?=.*[aeiouy])[A-Za-z]{2,}[^siu]s", word))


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
