r"""The rule verifier: does a completion's final answer equal the reference?

    extract the answer  ->  read it into a value  ->  compare: correct, wrong or undecided

>>> check(r"\frac{1}{2}", "Half of them, so the answer is 0.5.").status
'correct'
>>> check("19", "The answer is 19 or 21.").status
'undecided'

Cooper trains its reward model on every "correct" and mines every "wrong", so a verdict needs positive
evidence, and anything unknown gives "undecided". Free prose is the reward model's job. The paper uses
Math-Verify; this file and verifier_math/ need only sympy. docs/verifier.md has the rules.

    python verifier.py REFERENCE COMPLETION
"""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from typing import Literal, NamedTuple

from verifier_math import compare, reading
from verifier_math.arithmetic import Unsure
from verifier_math.compare import same_answer
from verifier_math.reading import MAX_ANSWER, normalise, parses, read

MAX_TEXT = 2_000_000  # characters in a completion or a reference
WINDOW = 50_000  # characters at the end of a text in which we look for the answer
MAX_STATEMENTS = 200  # of an answer, within that window; at most 12 may differ


@dataclass(frozen=True)
class Verdict:
    status: Literal["correct", "wrong", "undecided"]
    answer: str | None
    reason: str

    def __bool__(self) -> bool:
        return self.status == "correct"


Rule = Callable[..., Verdict]  # of (reference, completion), and perhaps the question; `check` is one


def check(reference: str | float, completion: str, question: str = "") -> Verdict:
    """Given the question, an answer that only copies one of its formulas is not accepted."""
    reference, answer = str(reference) if isinstance(reference, Number) else reference, None
    if not (isinstance(reference, str) and isinstance(completion, str) and isinstance(question, str)):
        kinds = ", ".join(type(text).__name__ for text in (reference, completion, question))
        raise TypeError(f'the verifier takes texts, not ({kinds}). Of a chat, pass one turn: chat[-1]["content"]')
    try:
        if max(len(reference), len(completion), len(question)) > MAX_TEXT:
            raise Unsure(f"the text has over {MAX_TEXT} characters")
        answer, expected = final_answer(completion), reference_answer(reference)
        equal = same_answer(expected, answer)
        if equal and compare.copies(question[-WINDOW:], expected, answer):
            raise Unsure("the answer only repeats the question")
        if compare.is_open(question[-WINDOW:], expected, answer, equal):
            raise Unsure("the question asks for a form or an order, or leaves constants free")
        if equal is False and _is_also_stated(expected, completion[-WINDOW:]):
            raise Unsure("the last sentence states several numbers, and the reference is one")
    except Unsure as reason:
        return Verdict("undecided", answer, str(reason))
    if equal is None:
        return Verdict("undecided", answer, "the answer differs from the reference in form, unit or rounding")
    return Verdict("correct" if equal else "wrong", answer, f"it {'equals' if equal else 'is not'} the reference")


def _is_also_stated(number: str, text: str) -> bool:
    """As 12 is in "So 12 boxes hold 144 eggs.", where no marker or equation says which number is the answer."""
    sentence = SENTENCE_END.split(text.rstrip(" .!\n"))[-1]
    return f" {number} " in f" {sentence}".replace("$", "") and "=" not in sentence and not MARKER.search(text)


def verify(reference: str | float, completion: str, question: str = "") -> bool:
    """True only when sure."""
    return check(reference, completion, question).status == "correct"


def reference_answer(reference: str) -> str:
    """The final answer if the reference is a worked solution, and else the reference itself."""
    is_worked = re.search(r"\\(boxed|fbox|framebox)|####|[Aa]nswer|<SOLUTION>", reference)
    try:
        return final_answer(reference) if is_worked else reference
    except Unsure:
        return reference


def readable(answer: str) -> bool:
    """If not, only the very same text can match it."""
    try:
        return bool(read(normalise(answer)))
    except Unsure:
        return False


# ---- Finding the answer

MARKER = re.compile(
    r"""
      (?P<box>    \\(?:boxed|fbox|framebox)(?![a-z]) )
    | (?P<tag>    <answer> )
    | (?P<json>   ["'](?:final[ _]?)?answer["'][ ]?: )
    | (?P<hashes> (?<!\#)\#{4} (?= [ \t]{0,3}[-+$\\(]{0,2}\.?\d(?!\d?\.[ ]+\D)   # a number, but no "1. Heading"
                                 | [^\n]{1,40}\s{0,9}\Z ) )                      # or a short last line
    | (?P<phrase> \b(?:answer(?:[ ]to[ ]th\w+[ ]\w+)? | (?:correct|right)[ ](?:option|choice))
                  (?: [ ]is\b[* ]{0,3}:? | [* ]{0,3}[:=] | \*{0,2}(?=\n) )
                | (?-i:^A:)(?=[^\n]*\Z) )                                        # only on the last line
    """,
    re.I | re.M | re.X,
)
REASONING_STARTS = re.compile(r"<think>|\[THINK\]|<\|channel\|?>")  # most models'; Mistral's; Gemma 4's and gpt-oss's
REASONING_ENDS = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|channel\|> ?final ?<\|message\|>")
NEW_QUESTION = re.compile(r"\n[#* \[]{0,6}(Question|Problem|Q|Exercise|Human|User)( ?\d{1,3})?\*{0,2}[:\]]", re.I)
SENTENCE_END = re.compile(r"(?<![ap]\.m)(?<!\.)\.(?=\s|$)|(?<=[a-z])!|\n")
SIGN_OFF = re.compile(r"\W*((I )?hope|(please )?(let me know|feel free)|happy|good luck|thank)\D*", re.I)

# What may stand right before a value. After any other word, the text may only be talking about it.
VERBS = "equal get give yield make need take pay cost earn save spend use buy sell own find obtain leave receive"
VERBS += " weigh measure contain hold travel walk run read eat win score remain become total require produce"
STATES = r"\b(?:is|are|was|were|be|has|have|had|got|made|took|paid|spent|bought|sold|ate|won|found|left|ran|it's"
STATES += rf"|(?:{VERBS.replace(' ', '|')})(?:s|d|ed)?|total of|(?:equal|equivalent|simplifies|evaluates) to)\b"
SOFTENERS = r"(?: (?:about|approximately|exactly|just|only|simply|indeed|also|still|now|then|thus|therefore|us))*"
LEADS_TO_BOX = re.compile(
    rf"(\A|[\n.?=:,;≈→⇒]|\\(approx|implies|[rR]ightarrow|Longrightarrow|to|equiv|therefore|in)|{STATES}{SOFTENERS}"
    r"|\b(so|thus|hence|therefore|and|or|of|in|at|to|by|as|for|on|with|after|namely|answer|option|choice|result"
    r"|the|an?|degree|radius|point|interval|vector|matrix|equation|\w+ing|[a-z]{3,}(?<!minus)s)"
    r"|\b(so|thus|hence|therefore)\b[^.\n]*[a-z]{2})\Z",  # any word, in a sentence that concludes
    re.I,
)
OPENERS = r"(?:[ \t$*&`(]|\\[$(\[,; ]|\\(?:q?quad|displaystyle|text\w*\{|mathbf\{|begin\{[a-z*]+\})|\}|<answer>)*\Z"

# What takes an answer back.
CORRECTION = re.compile(r"\b(wait|actually|correct(ion|ed)|mistake|oops|sorry|re-?check\w*|final answer)\b", re.I)
SECOND_THOUGHTS = re.compile(
    r"\b(wait|actually|correct(ion|ed)|mistaken?|oops|sorry|hmm+|scratch that|second thought|I mean|kidding"
    r"|(it|that|this|answer) (should|must) (be|have been)|no(?=[,.!]))\b",
    re.I,
)
DOUBT = r"maybe|perhaps|possibly|probably|either|guess|(?:might|may|could)(?: also)? be"
DISOWNED = re.compile(
    r"\b((common|typical|frequent|an) error|mistake\w*|\w*wrongly|incorrectly|naive\w*|tempt\w+|trap|instead of"
    r"|(might|may|could) (get|think|say|answer|expect)|(exclud|reject|eliminat|discard|ignor)\w+|rul\w+ out)\b[^,:;]*\Z"
    r"|\b(except|than|above|below|under|over|exceeds?|divides|(multiple|factor|divisor|half) of)[ $\\(]*\Z",
    re.I,
)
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
    rf"\b({DOUBT}|or|not|no|but|cannot|never|than|least|most|between|over|under|if|let|step|first|next|suppose"
    r"|assume|wrong|incorrect|error|mistake|minus|negative|half|twice|root|power|base|squared?|cubed?)\b|n't|\?",
    re.I,
)
_REMARK = re.compile(r"(?!yes|no|true|false)[a-z ]{3,}", re.I)  # "the answer is reasonable"
_OPENING = re.compile(
    r"\W*(sure|ok(ay)?|alright|certainly|of course|let|here|to \w+|we|I('| wi)ll)\b[^\d\\]{0,200}", re.I
)
_EMPTY = re.compile(r"(\\(text\w*+|q?quad|.?dots|[ ,;])|[\s{}.])*+|.*\\phantom.*", re.S)  # an echo of the prompt
_LETTER = re.compile(r"(?<![\w'’\\])(?:([A-HJ])|(?:(?<=\()|(?<=option |choice ))([a-j]))(?![\w'’])")  # of an option
_LIST_ITEM = re.compile(r"(?m)^[ *]*(?:\(?(?:[A-Ja-j]|\d\d?)[).:] |[-•] |[$\d./]+ *$)")
_OR = re.compile(r"\W*or\b\D*")
_CONCLUDES = re.compile(r"(?:[.!]\s|\n)\W*(?:so|therefore|thus|hence)\b([^\n]*)\Z", re.I)
_PLACE = re.compile(r",? (?:in|at|on|for|to|from|after|during|with|by|now|today|this|that)\b[A-Za-z ,'’]*\Z")
_NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")
_MAY_FOLLOW_A_BOX = re.compile(
    r"\Z|[.,;:%°≈\"。<]|\((?![\d+-])|\\end|\\[pb]?mod|[mgs]\b|[a-z]-[a-z]{2}|a (year|month|week|day)"
)


class Statement(NamedTuple):
    start: int
    end: int
    answer: str


def final_answer(completion: str) -> str:
    """The answer that the text commits to. Differing answers come back as one list."""
    text = REASONING_ENDS.split(completion)[-1].strip()
    if REASONING_STARTS.search(text):
        raise Unsure("the reasoning block never ends")
    text = re.sub("<(/?)SOLUTION>", r"<\1answer>", text[-WINDOW:])
    text, *rest = NEW_QUESTION.split(text, 2)[::3]  # a base model goes on to questions of its own
    if rest and _OPENING.fullmatch(text):
        text = rest[0]  # nothing has been answered yet, so this restates the question that was asked
    text = text.strip()
    marked, phrases = statements(text)
    if not marked and not phrases:
        return closing_answer(text)

    found = marked[:]
    for start, end, sentence in phrases[-8:]:
        answer = in_answer(sentence)
        is_last_word = not marked and end == phrases[-1].end
        is_remark = not answer or _REMARK.fullmatch(answer)
        if is_last_word or not is_remark or (answer and found and found[-1].answer.isalpha()):
            found.append(Statement(start, end, answer or sentence))
    must_stand(text, found[-1])

    standing = [found[0].answer]
    for previous, (start, _, answer) in zip(found, found[1:], strict=False):
        if CORRECTION.search(text, previous.end, start + 6):
            if len({statement.answer for statement in found}) > 3:
                raise Unsure("too many different answers")
            standing = []
        elif _OR.fullmatch(text[previous.end : start][:40]) and answer != standing[-1]:
            raise Unsure("the answer is hedged")
        standing.append(answer)
    return ", ".join(dict.fromkeys(standing))


def must_stand(text: str, statement: Statement) -> None:
    """Raise unless the text around its last statement leaves that one standing, whole."""
    start, end, answer = statement
    before, after = text[max(0, start - 100) : start], text[end:]
    sentence = SENTENCE_END.split(before)[-1]
    hedged = DOUBT_BEFORE.search(before) and not restates(sentence, answer)
    if hedged or DISOWNED.search(sentence) or DOUBT_AFTER.match(after[:100]):
        raise Unsure("the answer is hedged, negated or withdrawn")
    if re.search(r"(is|[r:*>])\s*\n\s*[-–] ", text[start:end]):
        raise Unsure("a dash before the answer may be a bullet or a minus")
    is_json = text[start] in "\"'"  # its "reasoning" field may hold anything
    letter = re.fullmatch(reading.OPTION, normalise(answer))
    if letter and not is_json and {"".join(x).upper() for x in _LETTER.findall(after)} - {letter[1] or letter[2]}:
        raise Unsure("the text goes on to another option")
    heads_a_list = _LIST_ITEM.search(text[start:end]) and _LIST_ITEM.match(after.partition("\n")[2].lstrip())
    if heads_a_list or (text.startswith("A:", start) and re.search(r"(?m)^B:", text)):
        raise Unsure("the answer is one item of a list")
    if not is_json and SECOND_THOUGHTS.search(after):
        raise Unsure("the answer is followed by second thoughts")
    conclusion = not is_json and _CONCLUDES.search(after[-300:])
    stated = {*_NUMBER.findall(conclusion[1])} if conclusion else set()
    if stated and _NUMBER.fullmatch(answer) and answer not in stated:
        raise Unsure("the text goes on to another conclusion")
    if text[start] == "\\" and not box_stands_alone(before, after[:100]):
        raise Unsure("the box is part of something else")


def restates(sentence: str, answer: str) -> bool:
    """Is this "50^2, or 2500", and not a second guess as in "41, or 42"?"""
    lead = re.fullmatch(r"(.*), or[ $\\(\[]*", sentence)
    if not lead or re.search(DOUBT, sentence, re.I):
        return False
    earlier = re.split(STATES + "|=", lead[1])[-1]
    with suppress(Unsure):
        return same_answer(answer, earlier) is not False
    return not re.search(r"\d", earlier)


def box_stands_alone(before: str, after: str) -> bool:
    """A known word or sign must lead to the box, and only a unit or plain words may follow it."""
    lead = re.sub(OPENERS, "", before, count=1)
    if not LEADS_TO_BOX.search(lead):
        return False
    following = normalise(re.sub(r"\A([$ ]|\\[)\]])*\*\*(?![\w(])", "", after.split("\n")[0])).lstrip("})] ")
    word = re.match("[A-Za-z]{2,}", following)
    if word:
        changes_value = word[0].lower().removesuffix("s") in reading.NOT_UNITS or word[0] in ("plus", "minus", "less")
        return word[0] in ("and", "more") or not (changes_value or re.fullmatch(reading.FRACTION_WORD, word[0]))
    return bool(_MAY_FOLLOW_A_BOX.match(following))


def statements(text: str) -> tuple[list[Statement], list[Statement]]:
    """Each box, tag, JSON field or ####, and each "the answer is" after them."""
    marked: list[Statement] = []
    phrases: list[Statement] = []
    contents: dict[str, str] = {}  # what a marker holds, and the answer in that
    at = 0
    for _ in range(MAX_STATEMENTS + 1):
        match = MARKER.search(text, at)
        if not match:
            return marked, phrases
        kind, at = match.lastgroup or "", match.end()
        rest = text[at : at + MAX_ANSWER + 20]
        if kind == "phrase":
            body = rest.lstrip(" \n*:")
            body = re.sub(r"\\\[.*?\\\]|\$\$.*?\$\$", lambda m: m[0].replace("\n", " "), body, count=1, flags=re.S)
            sentence = SENTENCE_END.split(body, 1)[0]
            phrases.append(Statement(match.start(), at + len(rest) - len(body) + len(sentence), sentence.strip()))
            continue
        if kind == "tag" and re.search(r"<answer>|\\boxed", rest.partition("</answer>")[0]):
            continue  # the tag is only mentioned, or a box speaks for it
        if kind == "box" and re.match(r" ?(\\\)|[$`])", rest):
            continue  # the command is only mentioned
        content, length = marked_content(kind, rest)
        if kind != "box" and re.search(r"\\boxed", content):
            continue  # the box inside speaks for it
        at += length
        if not _EMPTY.fullmatch(content):
            if content not in contents:
                contents[content] = (kind != "box" and in_answer(content)) or content.strip()
            if len(contents) > 12:
                break
            marked.append(Statement(match.start(), at, contents[content]))
            phrases = []
            if kind == "json":  # its "reasoning" field may hold anything
                at = max(at, text.find("\n}", at))
    raise Unsure("too many answers")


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
    while len(sentences) > 1 and SIGN_OFF.fullmatch(sentences[-1]):
        sentences.pop()
    if re.search(r"\b(check|verif)\w*", " ".join(sentences[-2:]), re.I):
        raise Unsure("the text ends in a check, which may be of another value")
    if re.search(r"(?ms)^\d+\. .*^\d+\.[ *]*\Z", tail):
        raise Unsure("the text ends in the number of a list's next item")
    if len(text) > MAX_ANSWER:
        sentences = sentences[1:]  # we cut into the first
    if sentences:
        ending = tail[tail.rindex(sentences[-1]) :].split("\n")[0].rstrip()
        is_bare = len(text) <= MAX_ANSWER and len(sentences) == 1
        complete = ending.endswith((".", "!", "$", "*", "\\)", "\\]")) or (is_bare and parses(sentences[0]))
        answer = in_prose(sentences[-1]) if complete else None
        if answer and (is_bare or (re.search(r"\d", answer) and not re.fullmatch(reading.OPTION, answer))):
            return answer
    raise Unsure("found no final answer")


def in_answer(sentence: str) -> str | None:
    """`in_prose` for a sentence that is marked as the answer, which may also open with a yes or a no."""
    yes_no = re.match(r"\W*(yes|no)\W*[,.]", sentence, re.I)
    if yes_no and not re.search(rf"\b({DOUBT}|I|idea|sorry|sure|wait|yes)\b", sentence[yes_no.end() :], re.I):
        return yes_no[1]
    return in_prose(sentence)


def in_prose(sentence: str) -> str | None:
    """The one value that a sentence states, if it plainly states one."""
    sentence = re.sub(r"(?<!\.)\.$", "", sentence.strip())
    if re.search(r"[a-z ]\d+!$|^\d+!$", sentence):
        raise Unsure("the answer ends in a factorial or an exclamation")
    sentence = re.split(r",? (?:because|since)\b|, (?:which|as)\b", sentence)[0].strip()
    if parses(sentence) and (re.search(r"\d|\\", sentence) or len(sentence.split()) <= 2):
        return sentence
    words = re.sub(r"\b(square|cubic) [a-z]+|\bthe (least|most|first|next)\b", "", sentence, flags=re.I)
    if NOT_A_PLAIN_CLAIM.search(words):
        return None
    *leads, claim = re.split(rf"(?:{STATES}:?|:(?=\s)|\A(?=about|approximately|exactly)) ?", sentence)
    claim = re.sub(rf"\A{SOFTENERS}", "", " " + claim).strip()
    is_second_claim = any(re.match(r"\W*\d.* (to|and|can|who|that|they|s?he) *\Z", lead) for lead in leads[1:])
    options = [_PLACE.sub("", claim), claim] if leads and not is_second_claim else []  # "42 apples in the basket"
    bold = re.findall(rf"(?:{STATES}{SOFTENERS}|[=:]) \*\*([^*]*\d[^*]*)\*\*", sentence)
    if len(bold) == 1:
        options += bold
    if len(re.findall(r"\S*\d\S*", sentence)) == 1:  # its only number, with the word after it
        options += re.findall(rf"{STATES}{SOFTENERS} (\S*\d\S*(?: [a-z]+|(?=,|\Z)))", sentence)
    plausible = (o for o in options if re.search(r"\d|\\|π", o) or "answer" in "".join(leads).lower())
    return next(filter(parses, plausible), None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: python -m verifier REFERENCE COMPLETION")
    verdict = check(sys.argv[1], sys.argv[2])
    print(f"{verdict.status}: {verdict.reason} (answer: {verdict.answer})")
