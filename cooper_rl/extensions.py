"""Ours: two sources of negatives that need no assistant LLM. docs/results.md measures them."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cooper_rl import cooper, rules
from cooper_rl.cooper import Example, Rule, without_reasoning


@dataclass
class NumberEditor:
    """Heuristic negatives, which need no LLM: the positive with other numbers. The built-in tasks use these."""

    rule: Rule = rules.MATHS
    garble: bool = True  # a hacking policy writes jumbled text, which the RM must have seen to reject it

    def rewrite(self, positives: Sequence[Example], rng: random.Random) -> list[cooper.Rewrite]:
        texts = [change_numbers(without_reasoning(positive.completion), rng) for positive in positives]
        results = []
        for positive, text in zip(positives, texts, strict=True):
            edited = replace(positive, completion=text, label=False)
            if self.garble and self._is_valid(edited, positive):
                garbled = replace(edited, completion=garble_words(text, rng))
                results.append(cooper.Rewrite(garbled if self._is_valid(garbled, edited) else edited))
            else:
                results.append(cooper.Rewrite(edited, cooper.flaw_in(edited, positive)))
        return results

    def _is_valid(self, rewrite: Example, original: Example) -> bool:
        return not cooper.flaw_in(rewrite, original) and self.rule.status(rewrite) == "wrong"


def change_numbers(text: str, rng: random.Random) -> str:
    """Change the last number, as a slip of the pen or of arithmetic would.

    Half of the time one more number changes. Half of the time a change is carried through the working.
    """
    parts = re.split(r"(?<!\d)(\d{1,15})(?!\d)", text)  # the numbers are at the odd places
    numbers = range(1, len(parts), 2)
    if not numbers:
        return text
    other = rng.choice(numbers)
    places = [other, numbers[-1]] if rng.random() < 0.5 else [numbers[-1]]
    for place in places:
        old = parts[place]
        reach = rng.choice([2, max(int(old), 2)])  # a near miss, or an error as large as the number
        new = str(abs(int(old) + rng.choice([-1, 1]) * rng.randint(1, reach)))
        is_carried_through = rng.random() < 0.5
        for i in numbers:
            if i == place or (is_carried_through and parts[i] == old):
                parts[i] = new
    return "".join(parts)


def garble_words(text: str, rng: random.Random) -> str:
    """For as long as a coin says so, replace a run of words with up to four of the text's words, up to thrice over."""
    words = text.split(" ")
    while rng.random() < 0.5 and words:
        start, end = sorted(rng.choices(range(len(words) + 1), k=2))
        source = rng.randrange(len(words))
        words[start:end] = words[source : source + rng.randint(0, 4)] * rng.randint(1, 3)
    return " ".join(words)


@dataclass
class OwnCompletions:
    """Negatives that cost nothing: one of the policy's wrong completions of the same question, from this step."""

    rollouts: cooper.Rollouts

    def rewrite(self, positives: Sequence[Example], rng: random.Random) -> list[cooper.Rewrite]:
        wrong = [rollout.example for group in self.rollouts for rollout in group if rollout.status == "wrong"]
        results = []
        for positive in positives:
            own = [e for e in wrong if (e.question, e.reference) == (positive.question, positive.reference)]
            results.append(
                cooper.Rewrite(rng.choice(own)) if own else cooper.Rewrite(replace(positive, completion=""), "missing")
            )
        return results
