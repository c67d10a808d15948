r"""A box among words that are not English.

In English, only known words may lead to a box. No such list can cover every language, so in the others any word may,
except those that negate, hedge or change a value. Those are listed here for the languages that models write most.
"""

import re

# Words that are common in English and rare elsewhere. "is", "was" and "of" are also Dutch or German.
_ENGLISH = re.compile(
    r"\b(the|and|that|this|these|it|its|are|were|be|has|have|with|answer|she|they|you|there|which|what|from|than"
    r"|would|should|can|does|not|never|but|about|any\w*|without|unlike|get|gets"
    r"|he|his|him|her|if|when|then|some|just|only|[a-z]{4,}ed)\b",
    re.I,
)
# A negation or a doubt, a few words from the box: "ist nicht gleich", "no es", "не равен", "可能是", "ではありません"
_DENIAL = re.compile(
    r"\b(nicht|kein\w*|vielleicht|falsch|no (es|son|sea|será|puede|vale|da|hay)|quizás?|tal vez|incorrect[oae]|não"
    r"|talvez|pas|jamais|peut-être|faux|fausse|non|forse|sbagliat[oa]|niet|geen|misschien|nie|może|není|nem|nu|inte"
    r"|ikke|ei|bukan|tidak|mungkin|salah|değil\w*|belki|không|hindi|si|δεν|не|ні|возможно|неверн\w+|ليس\w*|لا|ربما"
    r"|نیست|לא|אינ[הו])\b"
    r"|不是|不为|不為|不等|不对|不正确|不能|不会|并非|而非|可能|也许|或许|错误|错的|ではな|ではあり|じゃな|かもしれ|間違"
    r"|아니|아닙|아닌|아닐|않|नहीं|शायद|गलत|নয়|ไม่",
    re.I,
)
# An alternative, a bound or an operation, directly before the box: "oder", "mayor que", "moins", "大于"
_RELATION_BEFORE = re.compile(
    r"(\b(oder|ou|o|oppure|of|lub|albo|atau|veya|hoặc|или|або|أو|als|(may|men)or que|(grand|petit)e? que|maior que"
    r"|(más|menos|plus|moins|mais) de|(più|meno) di|menos|moins|meno|mindestens|höchstens|больше|меньше|чем|минус)"
    r"|或者?|还是|大于|小于|超过|少于|多于|负|または|또는|या)\Z",
    re.I,
)
# The same directly after the box, or a word that scales the number: "oder", "Millionen", "万", "以上"
RELATION_AFTER = re.compile(
    r"(oder|ou|o|oppure|lub|albo|atau|veya|hoặc|или|або|أو|mil|mill\w+|mili[oaó]\w+|milh\w+|mila|tausend|hundert"
    r"|duizend|ribu|juta|bin|nghìn|triệu|tys\w+|тыс\w*|млн|милли\w+|сот\w+|ألف|مليون)\b"
    r"|[万萬亿億百十半或多]|千(?![米克瓦])|还是|以上|以下|分之|分の|的(平方|立方|一半|倒数|倍数)|より|または|[만억천]|이상|이하|또는"
    r"|हज़ार|हजार|लाख|करोड़|या\s",
    re.I,
)
# A word in a script that maths does not use, so neither Latin nor Greek: "元", "яблок"
OTHER_SCRIPT = r"[\u0400-\u1dff\u3041-\ud7ff]+"
# The last word before a box: in such a script, or of two letters or more and no LaTeX command, or "é" or "è"
_LAST_WORD = re.compile(rf"({OTHER_SCRIPT}|(?<![\\\w])[^\W\d_]{{2,}}|\b[à-ž]|[^\W\d] ?[：，。；—])\Z")
_FIRST_WORD = re.compile(rf"{OTHER_SCRIPT}|[^\W\d_]{{2,}}")
_CLAUSE_END = re.compile(r"[,;.\n，；。]")
_NEAR_WORDS, _NEAR_CHARACTERS = 4, 6  # how far before the box a denial counts, with and without spaces between words


def is_foreign(text: str) -> bool:
    """Does this text hold words, but none that is plainly English?"""
    has_words = re.search(rf"{OTHER_SCRIPT}|[^\W\d_]{{2}} [^\W\d_]", text)
    return bool(has_words) and not _ENGLISH.search(text)


def ends_in_a_word(lead: str) -> bool:
    return bool(_LAST_WORD.search(lead))


def starts_with_a_word(following: str) -> bool:
    return bool(_FIRST_WORD.match(following))


def changes_the_claim(lead: str, following: str) -> bool:
    """Do the words before or after a box negate its value, hedge it, or make it another value?

    >>> [changes_the_claim(lead, "") for lead in ("Die Antwort ist", "Die Antwort ist nicht", "答案不是")]
    [False, True, True]
    """
    words = _CLAUSE_END.split(lead)[-1].split()[-_NEAR_WORDS:]
    if words and re.search(r"[\u3041-\u9fff]", words[-1]):  # Chinese and Japanese
        words = [words[-1][-_NEAR_CHARACTERS:]]
    is_denied = _DENIAL.search(" ".join(words)) or _DENIAL.search(following)
    is_question = re.match(r"[^.。]*[?？؟]", following)
    is_relation = _RELATION_BEFORE.search(lead) or RELATION_AFTER.match(following.lstrip(",， "))
    return bool(is_denied or is_question or is_relation)
