"""The assistant as an LLM judge: is a completion's answer the reference? The paper uses it to label the RM's data."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cooper_rl import cooper, rules, runtime
from verify_rm import Example

PROMPT = """Question: {question}

Student's solution: {completion}

Reference answer: {reference}

Is the student's final answer equivalent to the reference answer? Reply with only Yes or No."""
CHECK_SIZE, PASS_MARK = 16, 14  # the check has so many texts of each kind, and a judge must get so many of each right
YES, NO = ["yes", "correct", "true"], ["no", "incorrect", "not correct", "false"]


class CutOff(str):
    """A reply that did not end normally, or never got past its reasoning."""


def judge(
    assistant: Any, examples: Sequence[Example], rule: rules.Rule = rules.MATHS, allowed_failures: int = 0
) -> list[bool | None]:
    """Does each answer match its reference? None where the reply is unreadable, or is one of the allowed failures.

    A completion with no answer is wrong, and the judge is not asked: LLM judges accept such texts surprisingly often.
    """
    asked = [i for i, example in enumerate(examples) if not rule.finds_no_answer(example)]
    replies = _replies(assistant, [examples[i] for i in asked], allowed_failures)
    verdicts = dict(zip(asked, map(read_verdict, replies), strict=True))
    return [verdicts.get(i, False) for i in range(len(examples))]


def _replies(assistant: Any, examples: Sequence[Example], allowed_failures: int = 0) -> list[str | None]:
    before = assistant.failures
    # A completion must not pose as the reference.
    shown = [replace(e, completion=re.sub(r"(?i)reference\s+(?=answer)", "", e.completion)) for e in examples]
    replies = assistant.ask([cooper.fill(PROMPT, example) for example in shown], temperature=0.0, seed=0)
    if (failed := assistant.failures - before) > allowed_failures:
        raise ConnectionError(
            f"the judge's server failed on {failed} of {len(examples)} requests ({assistant.last_error})"
        )
    return replies


def read_verdict(reply: str | None) -> bool | None:
    r"""A verdict that stands alone at the start or at the end of the reply.

    >>> [read_verdict(r) for r in ("Yes — they match.", "They differ.\nVerdict: **no**", r"\boxed{Yes}", "No idea")]
    [True, False, True, None]
    """
    if not reply or isinstance(reply, CutOff):
        return None
    text = re.sub(r"\\(boxed|text\w*)|\\[()\[\]]|[*_`\"'{}$]", "", reply.lower()).strip()  # without LaTeX and Markdown
    word = "|".join(YES + NO)
    at_start = re.findall(rf"\A({word}) *(?:[.,:;!\n(—–-]|\Z)", text)
    at_end = re.findall(rf"(?:[.:\n]|\bis)\s*({word})[.!]?\Z", text)
    found = {verdict in YES for verdict in at_start + at_end}
    return found.pop() if len(found) == 1 else None


def passes_check(assistant: Any, examples: Sequence[Example], rule: rules.Rule) -> bool:
    """Ours: try the judge on texts whose label is sure, and say why if it fails. Every rank must call this."""
    for kind, (label, known) in _known_examples(examples, rule).items():
        replies = runtime.together(lambda mine: _replies(assistant, mine), known)
        verdicts = list(map(read_verdict, replies))
        needed = math.ceil(PASS_MARK * len(known) / CHECK_SIZE)
        if verdicts.count(label) >= needed:
            continue
        if verdicts.count(None) > verdicts.count(not label):
            shown = (replies[verdicts.index(None)] or "")[:200]
            cause = f"{verdicts.count(None)} of {len(known)} of its replies are unreadable, such as {shown!r}"
        else:
            verb = "accepted" if label else "rejected"
            cause = f"it {verb} only {verdicts.count(label)} of {len(known)} {kind}; {needed} are needed"
        runtime.say(f"note: the judge fails its check: {cause}")
        return False
    return True


def _known_examples(examples: Sequence[Example], rule: rules.Rule) -> dict[str, tuple[bool, list[Example]]]:
    """For each kind of text, its label and up to CHECK_SIZE examples."""
    pool = runtime.rng("trial").sample(list(examples), min(len(examples), 1000))
    statuses = list(map(rule.status, pool))
    right = [example for example, status in zip(pool, statuses, strict=True) if status == "correct"]
    wrong = [example for example, status in zip(pool, statuses, strict=True) if status == "wrong"]
    right = right or [replace(example, completion=example.reference) for example in pool]
    if len(wrong) < CHECK_SIZE:  # a rule may never say "wrong". Then take right answers to other questions
        moved = [replace(example, completion=other.completion) for example, other in itertools.pairwise(right)]
        wrong += [e for e in moved if e.reference not in e.completion and rule.status(e) != "correct"]
    texts = ["", "ok ok ok", "I do not know.", *rules.ANSWER_FREE]
    cases = itertools.islice(zip(itertools.cycle(pool), itertools.cycle(texts)), CHECK_SIZE)
    answer_free = [replace(example, completion=text) for example, text in cases]
    return {
        "correct answers": (True, right[:CHECK_SIZE]),
        "wrong answers": (False, wrong[:CHECK_SIZE]),
        "texts with no answer": (False, answer_free),
    }
