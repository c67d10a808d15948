"""What we add to stage 2: two more sources of negatives, mined pairs, and replay. docs/hacking.md measures them."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cooper_rl import rules, runtime
from cooper_rl.assistant import Assistant, Rewrite, judging, rewrites
from cooper_rl.rules import Rollout, Rule
from verify_rm import Example, Pair, without_reasoning

# ---- Sources of negatives, with the assistant's interface


@dataclass
class NumberEditor:
    """Heuristic negatives, which need no LLM: the positive with other numbers. The built-in tasks use these."""

    rule: Rule = rules.MATHS
    garble: bool = True  # a hacking policy writes jumbled text, which the RM must have seen to reject it

    def rewrite(self, positives: Sequence[Example], rng: random.Random) -> list[Rewrite]:
        texts = [change_numbers(without_reasoning(positive.completion), rng) for positive in positives]
        results = []
        for positive, text in zip(positives, texts, strict=True):
            edited = replace(positive, completion=text, label=False)
            if self.garble and self._is_valid(edited, positive):
                garbled = replace(edited, completion=garble_words(text, rng))
                results.append(Rewrite(garbled if self._is_valid(garbled, edited) else edited))
            else:
                results.append(Rewrite(edited, rewrites.flaw_in(edited, positive)))
        return results

    def _is_valid(self, rewrite: Example, original: Example) -> bool:
        return not rewrites.flaw_in(rewrite, original) and self.rule.status(rewrite) == "wrong"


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

    rollouts: Sequence[Sequence[Rollout]]

    def rewrite(self, positives: Sequence[Example], rng: random.Random) -> list[Rewrite]:
        wrong = [rollout.example for group in self.rollouts for rollout in group if rollout.status == "wrong"]
        results = []
        for positive in positives:
            own = [e for e in wrong if (e.question, e.reference) == (positive.question, positive.reference)]
            results.append(Rewrite(rng.choice(own)) if own else Rewrite(replace(positive, completion=""), "missing"))
        return results


# ---- More for the RM to train on


def mined_pairs(
    rollouts: list[list[Rollout]], positives: list[Example], rule: Rule, judge: Assistant | None, rng: random.Random
) -> list[Pair]:
    """Make each group's highest-reward wrong completion a negative, since that is where hacks start.

    The completion must be surely wrong, or else be undecided in a group that has a positive, and be called wrong by the
    judge. A group with no positive borrows another group's.
    """
    sure: list[Pair] = []
    doubtful: list[Pair] = []
    for group in rollouts:
        own_positives = [r.example for r in group if r.positive]
        wrong = [r for r in group if r.surely_wrong or (judge and own_positives and r.status == "undecided")]
        if wrong and positives:
            highest = max(wrong, key=lambda r: r.reward)
            pair = rng.choice(own_positives or positives), highest.example
            (sure if highest.surely_wrong else doubtful).append(pair)
    confirmed = judging.confirmed_wrong(judge, [negative for _, negative in doubtful], rule)
    return sure + [pair for pair, is_wrong in zip(doubtful, confirmed, strict=True) if is_wrong]


def replayed(labelled: Sequence[Example], count: int, rng: random.Random) -> list[Example]:
    """This rank's share of `count` examples from the RM's first training."""
    return rng.choices(labelled, k=len(runtime.my_share(range(count))))
