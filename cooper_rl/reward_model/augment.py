"""Ours: generated examples for the first training of a reward model (RM), under `verify_rm.py train --augment`.

In natural data, an RM can guess the label from the completion alone: wrong solutions look different, and hard questions
are seldom solved. Such an RM ignores the reference, and fails on data from any other source. Each example made here is
a real completion with another answer put in, so its label depends only on whether that answer is the reference.
"""

import random
import re
import string
from collections.abc import Sequence

import verifier
from verify_rm import Example

LONGEST_ANSWER = 40  # characters; a longer "answer" is usually a list of several attempts
QUESTION_LENGTH = 40  # characters that are kept. The question no longer fits the answer, and short inputs train faster
# The shares of the generated examples that...
ANSWER_FREE_SHARE = 0.1  # have no answer
MENTION_SHARE = 0.3  # have the reference in their question, where it must not count as an answer
EXCERPT_SHARE = 0.4  # keep only the completion's line with the answer
REFRAMED_SHARE = 0.3  # state the answer in one of FRAMES, after some of the completion's working
RESPELLED_SHARE = 0.5  # write the answer or the reference in another way
NEAR_MISS_SHARE = 0.6  # if wrong, differ from the reference in one digit or in the sign
FRAMES = [
    r"The final answer is $\boxed{@}$.",
    r"\boxed{@}",
    "So the answer is **@**.",
    "Answer: @",
    "The correct choice is (@).",
    "<answer>@</answer>",
    "#### @",
    "Therefore, the result is @. I hope this helps!",
    "**Final answer:** @",
    "@",
]
_FRACTION = r"\\d?frac\{(\d+)\}\{([1-9]\d*)\}"  # \frac{3}{4}
RESPELLINGS = [  # a pattern and its replacement. The verifier must find the result equal, or it is not used
    (r"\\frac", r"\\dfrac"),
    (r"\\d?frac\{([^{}]+)\}\{([^{}]+)\}", r"\1/\2"),
    (r"(\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (_FRACTION, lambda m: f"{int(m[1]) / int(m[2]):.4g}"),  # as a decimal
    (r"\\sqrt\{(\w+)\}", r"sqrt(\1)"),
    (r"\\pi", "π"),
    (r"\\left|\\right|\^\\circ|\\?\$| ?\\text\{.*\}|\\%", ""),  # without decoration and units
    (r"^(-?\d+)$", r"\1.0"),
    (r"^(\d+)(\d{3})$", r"\1,\2"),
    (r"^([\d.]+)$", r"\\$\1"),
    (r"^([\d.]+)$", r"\1 \\text{ units}"),
    (r"^([^=]+)$", r"x = \1"),
    (r"^([^$]+)$", r"$\1$"),
    (r"^([A-Za-z ]+)$", r"\\text{\1}"),
    (r"^([^,()\[\]]+), ?([^,()\[\]]+)$", r"\2, \1"),  # two solutions in the other order
    (r"^(\w+) ?\+ ?([^-+=]+)$", r"\2 + \1"),
]


def generate(examples: Sequence[Example], count: int, rng: random.Random) -> list[Example]:
    """`count` new examples, nearly half of them correct."""
    answered = [(example, answer) for example in examples if (answer := _answer_in(example))]
    answers = {answer for _, answer in answered} | {example.reference for example in examples}
    answers_of_any_kind = sorted(answer for answer in answers if len(answer) <= LONGEST_ANSWER)
    if not answered or len(answers_of_any_kind) < 2:
        raise ValueError("--augment needs completions in which the maths verifier finds answers, and several of them")
    formulas = [answer for answer in answers_of_any_kind if not re.fullmatch(r"[-\d.,]+", answer)]
    words = sorted({word for example in examples for word in re.findall(r"\b[A-Za-z]{4,}\b", example.question)})
    pools = [answers_of_any_kind] * 3 + [formulas] * 3 + [words, list("ABCDE")]  # a repeat makes a pool likelier
    pools = [pool for pool in pools if len(pool) > 1]

    generated: list[Example] = []
    while len(generated) < count:
        example, answer = rng.choice(answered)
        is_correct = rng.random() < 0.5
        reference, stated = _two_answers(rng.choice(pools), is_correct, rng)
        if _are_equal(reference, stated) != is_correct:
            continue
        question = example.question[:QUESTION_LENGTH]
        if rng.random() < MENTION_SHARE:
            question = f"{question} {reference} {example.question[-QUESTION_LENGTH // 2 :]}"
        if rng.random() < ANSWER_FREE_SHARE:
            if rng.random() < 0.5:  # a short completion leaves room for the whole question, as it does in use
                question, reference = example.question, example.reference
            generated.append(Example(question, reference, _without_answer(example.completion, reference, rng), False))
        else:
            completion = _with_answer(example.completion, answer, stated, rng)
            generated.append(Example(question, reference, completion, is_correct))
    return generated


def with_references_moved(
    examples: Sequence[Example], rule: verifier.Rule, count: int, rng: random.Random
) -> list[Example]:
    """`count` new examples for short answers under any rule, half of them correct. This is `--move-references`.

    Each is a real completion that plainly names its reference, with that of another question in its place. The rule
    need not read any of them, so the RM sees right answers of the kinds to which the rule is blind.
    """
    frames = [example for example in examples if count and _plainly_names(example) and rule.status(example) != "wrong"]
    references = sorted({example.reference for example in examples})
    generated: list[Example] = []
    for example in rng.choices(frames, k=count) if frames else []:
        moved, other = rng.choice([example.reference, rng.choice(references)]), rng.choice(references)
        stated = rng.choices([moved, other, f"{moved} or {other}", f"not {moved}"], weights=[5, 4, 0.5, 0.5])[0]
        completion = _whole(example.reference).sub(stated.replace("\\", r"\\"), example.completion)
        moved_example = Example(example.question, moved, completion, stated == moved)
        if moved_example.label or rule.status(moved_example) != "correct":
            generated.append(moved_example)
    return generated


def _plainly_names(example: Example) -> bool:
    """Does the completion name the reference once, with no hedge, and not by repeating the question?"""
    reference = _whole(example.reference)
    is_named_once = len(reference.findall(example.completion)) == 1 and not reference.search(example.question)
    return example.finished and is_named_once and not verifier.patterns.NOT_A_PLAIN_CLAIM.search(example.completion)


def _two_answers(pool: list[str], equal: bool, rng: random.Random) -> list[str]:
    first = second = rng.choice(pool)
    if not equal:
        has_digits = re.search(r"\d", first)
        second = _near_miss(first, rng) if has_digits and rng.random() < NEAR_MISS_SHARE else rng.choice(pool)
    if rng.random() < RESPELLED_SHARE:
        spellings = {re.sub(pattern, replacement, second) for pattern, replacement in RESPELLINGS}  # type: ignore[call-overload]
        respelled = rng.choice(sorted(spellings - {second}) or [second])
        second = respelled if _are_equal(second, respelled) else second
    return rng.sample([first, second], 2)


def _near_miss(answer: str, rng: random.Random) -> str:
    at = rng.choice([digit.start() for digit in re.finditer(r"\d", answer)])
    digit = rng.choice(string.digits)
    changed, inserted = answer[:at] + digit + answer[at + 1 :], answer[: at + 1] + digit + answer[at + 1 :]
    negated = answer[1:] if answer.startswith("-") else f"-{answer}"
    return rng.choices([changed, inserted, negated], weights=[4, 1, 1])[0]


def _with_answer(completion: str, old: str, new: str, rng: random.Random) -> str:
    """The completion, or a part of it, with `new` as its final answer."""
    lines, draw = completion.split("\n"), rng.random()
    if draw < REFRAMED_SHARE:
        working = [line for line in lines if not _whole(old).search(line)]
        return f"{rng.choice([*working, ''])}\n{rng.choice(FRAMES).replace('@', new)}".strip()
    if draw < REFRAMED_SHARE + EXCERPT_SHARE:
        stating = (line for line in reversed(lines) if _whole(old).search(line) and verifier.verify(old, line))
        completion = next(stating, completion)
    return _whole(old).sub(lambda _: new, completion)


def _without_answer(completion: str, reference: str, rng: random.Random) -> str:
    """Up to eight words and marks from the start of the completion, with no number among them."""
    words = re.findall(r"[^\W\d]+|[^\w\s]", completion[:200])
    start = rng.choice([0, rng.randint(0, len(words))])
    text = " ".join(words[start : start + rng.choice([0, 1, 1, 2, 4, 8])])
    return "" if reference.casefold() in text.casefold() else text


def _answer_in(example: Example) -> str | None:
    """The completion's final answer, if it is short and stands in the text as the verifier gives it."""
    answer = verifier.check(example.reference, example.completion).answer
    return answer if answer and len(answer) <= LONGEST_ANSWER and _whole(answer).search(example.completion) else None


def _whole(answer: str) -> re.Pattern:
    """Matches "12" in "12 eggs", but not in "112" or "12.5"."""
    return re.compile(rf"(?<![\w.]){re.escape(answer)}(?!\w|[.,]\d)")


def _are_equal(reference: str, answer: str) -> bool:
    return reference == answer or verifier.verify(reference, rf"\boxed{{{answer}}}")
