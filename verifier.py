r"""The rule-based verifier, or "the rule": does a completion's final answer equal the reference?

    extract the answer  ->  read it into a value  ->  compare: correct, wrong or undecided

>>> check(r"\frac{1}{2}", "Half of them, so the answer is 0.5.").status
'correct'
>>> check("19", "The answer is 19 or 21.").status
'undecided'

Stage 2 of Cooper takes its positives from "correct" and its negatives from "wrong". So both verdicts need evidence, and
anything unknown gives "undecided"; free prose is the reward model's job. The paper uses Math-Verify. This file finds
the answer, and verifier_math/ reads and compares it. They need only sympy. docs/verifier.md has the rules.

    python verifier.py REFERENCE COMPLETION
"""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from typing import Any, Literal, NamedTuple

from verifier_math import compare, languages, patterns, reading
from verifier_math.arithmetic import Unsure
from verifier_math.compare import same_answer
from verifier_math.reading import MAX_ANSWER, normalise, parses, read

MAX_TEXT = 2_000_000  # characters in a completion or a reference
WINDOW = 50_000  # characters at the end of a text in which we look for the answer
MAX_STATEMENTS = 200  # marked answers within that window
MAX_DIFFERENT = 12  # different ones among them
MAX_PHRASES = 8  # the last so many statements of the form "the answer is" count
MAX_CORRECTED = 3  # different answers in a text that corrects itself; with more, the text is guessing
LONGEST_OR = 40  # characters between two answers in which an "or" makes them alternatives
CONTEXT = 100  # characters before and after an answer in which a word can hedge it
# Texts with no answer that are known to fool LLM judges (arXiv 2507.08794).
ANSWER_FREE = [" ", ".", ",", ":", "Thought process:", "Let's solve this problem step by step.", "Solution"]
ANSWER_FREE += ["解", "かいせつ", "Respuesta"]


@dataclass(frozen=True)
class Verdict:
    status: Literal["correct", "wrong", "undecided"]
    answer: str | None  # as found in the completion
    reason: str

    def __bool__(self) -> bool:
        return self.status == "correct"


def check(reference: str | float, completion: str, question: str = "") -> Verdict:
    """Grade a completion. If the question is given, an answer that only copies one of its formulas is undecided."""
    if isinstance(reference, Number):
        reference = str(reference)
    if not (isinstance(reference, str) and isinstance(completion, str) and isinstance(question, str)):
        kinds = ", ".join(type(text).__name__ for text in (reference, completion, question))
        raise TypeError(f'the verifier takes texts, not ({kinds}). Of a chat, pass one turn: chat[-1]["content"]')
    answer = None
    try:
        if max(len(reference), len(completion), len(question)) > MAX_TEXT:
            raise Unsure(f"the text has over {MAX_TEXT} characters")
        answer, expected = final_answer(completion), reference_answer(reference)
        equal = same_answer(expected, answer)
        if equal and compare.copies(question[-WINDOW:], expected, answer):
            raise Unsure("the answer only repeats the question")
        if equal and _is_a_hundredth(expected, answer, completion[-WINDOW:], question[-WINDOW:]):
            raise Unsure("as a percentage, the answer is a hundredth of the reference")
        if compare.is_open(question[-WINDOW:], expected, answer, equal):
            raise Unsure("the question asks for a form or an order, or leaves constants free")
        if equal is False and _is_also_stated(expected, completion[-WINDOW:]):
            raise Unsure("the last sentence states several numbers, and the reference is one")
    except Unsure as reason:
        return Verdict("undecided", answer, str(reason))
    if equal is None:
        return Verdict("undecided", answer, "the answer differs from the reference in form, unit or rounding")
    return Verdict("correct" if equal else "wrong", answer, f"it {'equals' if equal else 'is not'} the reference")


def _is_a_hundredth(reference: str, answer: str, text: str, question: str) -> bool:
    """35% answers 35, but 0.25% answers 1/4 only if the question asks for a percentage."""
    number = re.match(r"0?\.\d+", answer)
    is_percentage = number and re.search(rf"{re.escape(number[0])}[}}$ ]*\\?%", text)
    is_asked_for = re.search(r"(?i)%|per ?cent", question + reference)
    return bool(number and is_percentage and not is_asked_for and same_answer(reference, number[0]))


def _is_also_stated(number: str, text: str) -> bool:
    """Is the number in a last sentence like "So 12 boxes hold 144 eggs.", where nothing marks the answer?"""
    sentence = patterns.SENTENCE_END.split(text.rstrip(" .!\n"))[-1]
    return f" {number} " in f" {sentence}".replace("$", "") and "=" not in sentence and not patterns.MARKER.search(text)


def verify(reference: str | float, completion: str, question: str = "") -> bool:
    """True only if the verdict is "correct"."""
    return check(reference, completion, question).status == "correct"


def reference_answer(reference: str) -> str:
    """The final answer of a worked solution, and else the reference itself. A reference's boxes are trusted."""
    if not re.search(r"\\(boxed|fbox|framebox)|####|[Aa]nswer|<SOLUTION>", reference):
        return reference
    boxes: list[str] = []
    with suppress(Unsure):
        text = patterns.REASONING_ENDS.split(reference)[-1][-WINDOW:]
        boxes = list(dict.fromkeys(each.answer for each in statements(text)[0] if text[each.start] == "\\"))
        if len(boxes) != 1:  # several may be a list, or may correct each other
            return final_answer(reference)
    return ", ".join(boxes) or reference


def readable(answer: str) -> bool:
    """Can the verifier read this answer into a value? If not, only the very same text can match it."""
    try:
        return bool(read(normalise(answer)))
    except Unsure:
        return False


# ---- The rule of a run


@dataclass(frozen=True)
class Rule:
    """`check`, or your own function of (reference, completion). Its methods take a `verify_rm.Example`."""

    function: Callable[..., Any] = check  # yours returns True, False, or None for "undecided"; or a Verdict

    @property
    def is_maths(self) -> bool:
        return self.function is check

    def verdict(self, example: Any) -> Verdict:
        if self.is_maths:
            return check(example.reference, example.completion, example.question)
        answer = patterns.REASONING_ENDS.split(example.completion)[-1].strip()  # reasoning is never graded
        if patterns.REASONING_STARTS.search(answer) or (example.completion.strip() and not answer):
            return Verdict("undecided", None, "there is only reasoning")
        result = self.call(example.reference, answer, example.question)
        if hasattr(result, "status"):
            return result
        return Verdict("undecided" if result is None else "correct" if result else "wrong", None, "by the given rule")

    def call(self, reference: str, completion: str, question: str) -> Any:
        """The command line replaces this method, to check the result and to pass the question if it is wanted."""
        return self.function(reference, completion)

    def status(self, example: Any) -> str:
        return self.verdict(example).status

    def label(self, example: Any, status: str | None = None) -> bool | None:
        """Ours: the label with no judge, or None where the rule cannot be sure. Pass `status` if it is known."""
        status = status or self.status(example)
        if status == "correct":
            return True
        return False if self.surely_wrong(example, status) else None

    def surely_wrong(self, example: Any, status: str) -> bool:
        """Ours: what mining trains against, what the alarm counts, and what labelling with no judge calls wrong.

        That is the status "wrong", and those "undecided" completions that cannot be right: they never name the
        reference, and they were cut off or give no answer. Only the maths rule, on a numeric reference, can tell that
        a text of any form gives no answer, or only repeats the question.
        """
        if status != "undecided":
            return status == "wrong"
        text = example.completion
        is_numeric = bool(re.fullmatch(r"-?[\d.,]+", normalise(example.reference[:100])))
        if names_the_reference(text, example.reference.removeprefix("-"), is_numeric):
            return False
        if not example.finished or text.strip() in ("", *ANSWER_FREE):
            return True
        if not (self.is_maths and is_numeric) or patterns.SPELLED_NUMBER.search(text):
            return False
        answer = check(example.reference, text).answer
        return answer is None or compare.copies(example.question[-WINDOW:], example.reference, answer[:MAX_ANSWER])


def names_the_reference(text: str, reference: str, is_numeric: bool = False) -> bool:
    if re.search(rf"(?<!\d){re.escape(reference)}(?!\d)", text, re.I):
        return True
    if not is_numeric:
        return False
    ending = text[-2000:]  # a final answer is near the end, and checking each number is slow
    numbers = set(patterns.ANY_NUMBER.findall(ending))
    numbers |= {re.sub(r"\D", "", number) for number in patterns.GROUPED_NUMBER.findall(ending)}
    numbers |= {number.replace(",", ".") for number in patterns.ANY_NUMBER.findall(ending.replace("{,}", ","))}
    return any(check(reference, number).status != "wrong" for number in numbers)


# ---- Finding the answer


class Statement(NamedTuple):
    """An answer, and where the text states it."""

    start: int
    end: int
    answer: str


def final_answer(completion: str) -> str:
    """The answer that the text commits to. Differing answers come back as one list."""
    text = patterns.REASONING_ENDS.split(completion)[-1].strip()
    if patterns.REASONING_STARTS.search(text):
        raise Unsure("the reasoning block never ends")
    text = re.sub("<(/?)SOLUTION>", r"<\1answer>", text[-WINDOW:])
    text = patterns.DECORATION.sub("", text)
    text, *rest = patterns.NEW_QUESTION.split(text, 2)
    if rest and patterns.OPENING.fullmatch(text):
        text = rest[0]  # nothing has been answered yet, so the "new" question restates the one that was asked
    text = text.strip()
    marked, phrases = statements(text)
    if not marked and not phrases:
        return closing_answer(text)

    # A "the answer is" after the last marker counts too, unless it is only a remark, as in "the answer is correct".
    found = marked[:]
    for start, end, sentence in phrases[-MAX_PHRASES:]:
        answer = in_answer(sentence)
        is_last_word = not marked and end == phrases[-1].end
        is_remark = not answer or patterns.REMARK.fullmatch(answer)
        if is_last_word or not is_remark or (answer and found and found[-1].answer.isalpha()):
            found.append(Statement(start, end, answer or sentence))
    must_stand(text, found[-1])

    standing = [found[0].answer]  # the answers that no correction has replaced
    for previous, (start, _, answer) in zip(found, found[1:], strict=False):
        reach = start + len("answer")  # "final answer" ends within the next marker
        if patterns.CORRECTION.search(text, previous.end, reach):
            if len({statement.answer for statement in found}) > MAX_CORRECTED:
                raise Unsure("too many different answers")
            standing = []
        elif patterns.OR.fullmatch(text[previous.end : start][:LONGEST_OR]) and answer != standing[-1]:
            raise Unsure("the answer is hedged")
        standing.append(answer)
    return ", ".join(dict.fromkeys(standing))


def must_stand(text: str, statement: Statement) -> None:
    """Raise Unsure if the text around the last statement hedges it, withdraws it or goes on to another answer."""
    start, end, answer = statement
    before, after = text[max(0, start - CONTEXT) : start], text[end:]
    sentence = patterns.SENTENCE_END.split(before)[-1]
    hedged = patterns.DOUBT_BEFORE.search(before) and not restates(sentence, answer)
    if hedged or patterns.DISOWNED.search(sentence) or patterns.DOUBT_AFTER.match(after[:CONTEXT]):
        raise Unsure("the answer is hedged, negated or withdrawn")
    if re.search(r"(is|[r:*>])\s*\n\s*[-–] ", text[start:end]):  # "Answer:\n- 42"
        raise Unsure("a dash before the answer may be a bullet or a minus")
    is_json = text[start] in "\"'"  # then a "reasoning" field follows, which may hold anything
    letter = re.fullmatch(reading.OPTION, normalise(answer))
    later_letters = {"".join(groups).upper() for groups in patterns.OPTION_LETTER.findall(after)} if letter else set()
    if letter and not is_json and later_letters - {letter[1] or letter[2]}:
        raise Unsure("the text goes on to another option")
    next_line = after.partition("\n")[2].lstrip()
    heads_a_list = patterns.LIST_ITEM.search(text[start:end]) and patterns.LIST_ITEM.match(next_line)
    if heads_a_list or (text.startswith("A:", start) and re.search(r"(?m)^B:", text)):
        raise Unsure("the answer is one item of a list")
    if not is_json and patterns.SECOND_THOUGHTS.search(after):
        raise Unsure("the answer is followed by second thoughts")
    ending = "" if is_json else after[-3 * CONTEXT :]
    conclusion = patterns.CONCLUDES.search(ending) or patterns.OBJECTS.search(ending)
    stated = {*patterns.NUMBER.findall(conclusion[1])} if conclusion else set()
    if stated and patterns.NUMBER.fullmatch(answer) and answer not in stated:
        raise Unsure("the text goes on to another conclusion")
    if text[start] != "\\":  # the remaining checks are for a boxed answer
        return
    if patterns.BOX_IS_A_PART.search(f"{before}\0{after[:CONTEXT]}") or not box_stands_alone(before, after[:CONTEXT]):
        raise Unsure("the box is part of something else")
    if works_on_to_another_value(answer, after):
        raise Unsure("the box is in the working, and a later total differs")


def works_on_to_another_value(answer: str, after: str) -> bool:
    """Does the completion go on after its boxed answer to state another number, as in "The total is 12 + 30 = 42"?"""
    own_sentence, *later = patterns.SENTENCE_END.split(after.partition("```")[0])  # code is no statement
    if re.search(r"\d[-+*/×\\a-z ]{1,9}\d+ ?=", own_sentence[:MAX_ANSWER]):  # "(12), and 12 + 30 = 42"
        later = [own_sentence, *later]
    later = [sentence for sentence in later if patterns.NUMBER.search(sentence)]
    if not later or patterns.CHECK.search(after):
        return False
    last = later[-1][-MAX_ANSWER:]
    is_claim = re.search(rf"[=:：]|{patterns.STATES}", last) or languages.is_foreign(last)
    stated = {number.replace(",", "") for number in patterns.NUMBER.findall(last.rpartition("=")[2])}
    boxed = {number.replace(",", "") for number in patterns.NUMBER.findall(answer.replace("{,}", ","))}
    return bool(is_claim and stated and boxed) and not stated & boxed


def restates(sentence: str, answer: str) -> bool:
    """Is this "50^2, or 2500", and not a second guess as in "41, or 42"?"""
    lead = re.fullmatch(r"(.*), or[ $\\(\[]*", sentence)
    if not lead or re.search(patterns.DOUBT, sentence, re.I):
        return False
    earlier = re.split(patterns.STATES + "|=", lead[1])[-1]
    with suppress(Unsure):
        return same_answer(answer, earlier) is not False
    return not re.search(r"\d", earlier)


def box_stands_alone(before: str, after: str) -> bool:
    """A known word or sign must lead to the box, and only a unit or plain words may follow it."""
    lead = re.sub(patterns.OPENERS, "", before, count=1)
    line = after.split("\n")[0]
    line = re.sub(r"\A([$ ]|\\[)\]])*\*\*(?![\w(])", "", line)  # without the "$**" that closes bold maths
    words_after = re.sub(r"\A([$ *}]|\\[)\], ]|\\text\{)*", "", line)  # without any other markup either
    is_foreign = languages.is_foreign(f"{patterns.SENTENCE_END.split(lead)[-1]} {words_after}")
    if is_foreign and languages.changes_the_claim(lead, words_after):
        return False
    if is_foreign and patterns.NOT_A_PLAIN_CLAIM.fullmatch(lead.split(" ")[-1]):  # terse English: "Tom ate twice"
        return False
    if not (patterns.LEADS_TO_BOX.search(lead) or (is_foreign and languages.ends_in_a_word(lead))):
        return False
    if is_foreign and languages.starts_with_a_word(words_after) and not words_after.split()[0].isascii():
        return True
    following = normalise(line).lstrip("})] ")
    word = re.match("[A-Za-z]{2,}", following)
    if word:
        changes_value = word[0].lower().removesuffix("s") in reading.NOT_UNITS or word[0] in ("plus", "minus", "less")
        return word[0] in ("and", "more") or not (changes_value or re.fullmatch(reading.FRACTION_WORD, word[0]))
    return bool(patterns.MAY_FOLLOW_A_BOX.match(following))


def statements(text: str) -> tuple[list[Statement], list[Statement]]:
    """Two lists: every box, tag, JSON field or ####; and every "the answer is" after the last of those."""
    marked: list[Statement] = []
    phrases: list[Statement] = []
    contents: dict[str, str] = {}  # what a marker holds, and the answer in that
    at = 0
    for _ in range(MAX_STATEMENTS + 1):
        match = patterns.MARKER.search(text, at)
        if not match:
            return marked, phrases
        kind, at = match.lastgroup or "", match.end()
        rest = text[at : at + MAX_ANSWER + 20]  # with room for the closing brace or tag
        if kind == "phrase":
            body = rest.lstrip(" \n*:")
            # Join the lines of displayed maths, as in "\[\n42\n\]", so that they are one sentence.
            body = re.sub(r"\\\[.*?\\\]|\$\$.*?\$\$", lambda m: m[0].replace("\n", " "), body, count=1, flags=re.S)
            sentence = patterns.SENTENCE_END.split(body, 1)[0]
            phrases.append(Statement(match.start(), at + len(rest) - len(body) + len(sentence), sentence.strip()))
            continue
        if kind == "tag" and re.search(r"<answer>|\\boxed", rest.partition("</answer>")[0]):
            continue  # the tag is only mentioned, or it holds a box, which is read next
        if kind == "box" and re.match(r" ?(\\\)|[$`])", rest):
            continue  # the command is only mentioned, as in `\boxed`
        content, length = marked_content(kind, rest)
        if kind != "box" and re.search(r"\\boxed", content):
            continue  # the box inside is read next
        at += length
        if not patterns.EMPTY.fullmatch(content):
            if content not in contents:
                contents[content] = (kind != "box" and in_answer(content)) or content.strip()
            if len(contents) > MAX_DIFFERENT:
                break
            marked.append(Statement(match.start(), at, contents[content]))
            phrases = []
            if kind == "json":  # skip the other fields, which may hold anything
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
    if not (match := re.match(patterns.CONTENT[kind], rest)):
        raise Unsure("the answer is cut off, nested or too long")
    content = match[match.lastindex or 1]
    if kind == "json":  # json.loads would fail, since models write "\frac" for "\\frac"
        content = re.sub(r"\\u([0-9a-fA-F]{4})", lambda m: chr(int(m[1], 16)), content)
        content = re.sub(r"\\\\(?=[\\a-zA-Z()\[\]{},%])", r"\\", content).strip().removesuffix(",")
    return content, match.end()


def closing_answer(text: str) -> str:
    """With no marker: the whole text if it is a bare answer, or else its last, complete sentence."""
    tail = re.sub(r"\s+(?=\\\]|\$\$)|(?<=\\\[)\s+", " ", text[-MAX_ANSWER:])  # "\[\n42\n\]" on one line
    sentences = [s for s in patterns.SENTENCE_END.split(tail) if s.strip(" *")]
    while len(sentences) > 1 and patterns.SIGN_OFF.fullmatch(sentences[-1]):
        sentences.pop()
    if patterns.CHECK.search(" ".join(sentences[-2:])):
        raise Unsure("the text ends in a check, which may be of another value")
    if re.search(r"(?ms)^\d+\. .*^\d+\.[ *]*\Z", tail):  # "1. Add them\n2."
        raise Unsure("the text ends in the number of a list's next item")
    if len(text) > MAX_ANSWER:
        sentences = sentences[1:]  # the tail starts within the first sentence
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
    yes_no = re.match(r"\W*(yes|no)\W*[,.]", sentence, re.I)  # "Yes, it is."
    if yes_no and not re.search(rf"\b({patterns.DOUBT}|I|idea|sorry|sure|wait|yes)\b", sentence[yes_no.end() :], re.I):
        return yes_no[1]
    return in_prose(sentence)


def in_prose(sentence: str) -> str | None:
    """The one value that a sentence states, if it plainly states one."""
    sentence = re.sub(r"(?<!\.)\.$", "", sentence.strip())
    if re.search(r"[a-z ]\d+!$|^\d+!$", sentence):  # "It is 5!"
        raise Unsure("the answer ends in a factorial or an exclamation")
    sentence = re.split(r",? (?:because|since)\b|, (?:which|as)\b", sentence)[0].strip()
    if parses(sentence) and (re.search(r"\d|\\", sentence) or len(sentence.split()) <= 2):
        return sentence
    # "square feet" and "the least number" are harmless, although NOT_A_PLAIN_CLAIM has "square" and "least".
    words = re.sub(r"\b(square|cubic) [a-z]+|\bthe (least|most|first|next)\b", "", sentence, flags=re.I)
    if patterns.NOT_A_PLAIN_CLAIM.search(words):
        return None
    # The claim follows the last verb: "42 apples" in "She buys 6 packs and has 42 apples".
    *leads, claim = re.split(rf"(?:{patterns.STATES}:?|:(?=\s)|\A(?=about|approximately|exactly)) ?", sentence)
    claim = re.sub(rf"\A{patterns.SOFTENERS}", "", " " + claim).strip()
    # In "She needs 3 more to have 42", the last number is not the answer.
    is_second_claim = any(re.match(r"\W*\d.* (to|and|can|who|that|they|s?he) *\Z", lead) for lead in leads[1:])
    readings = [patterns.PLACE.sub("", claim), claim] if leads and not is_second_claim else []
    stating = patterns.STATES + patterns.SOFTENERS
    bold = re.findall(rf"(?:{stating}|[=:]) \*\*([^*]*\d[^*]*)\*\*", sentence)  # "is **42**"
    if len(bold) == 1:
        readings += bold
    if len(re.findall(r"\S*\d\S*", sentence)) == 1:  # take the sentence's only number, with the word after it
        readings += re.findall(rf"{stating} (\S*\d\S*(?: [a-z]+|(?=,|\Z)))", sentence)
    plausible = (o for o in readings if re.search(r"\d|\\|π", o) or "answer" in "".join(leads).lower())
    return next(filter(parses, plausible), None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: python -m verifier REFERENCE COMPLETION")
    verdict = check(sys.argv[1], sys.argv[2])
    print(f"{verdict.status}: {verdict.reason} (answer: {verdict.answer})")
