"""Our additions to what stage 2 trains on. docs/hacking.md measures them."""

import random
from collections.abc import Sequence

from cooper_rl import runtime
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.rules import Rollout
from verify_rm import Example, Pair


def mined_pairs(
    rollouts: list[list[Rollout]], positives: list[Example], judge: assistant.Assistant | None, rng: random.Random
) -> list[Pair]:
    """Each group's best-rewarded wrong completion is a negative, since that is where hacks start.

    It must be surely wrong, or else undecided beside an accepted answer and called wrong by a trusted judge.
    A group with no positive borrows another's.
    """
    sure: list[Pair] = []
    doubtful: list[Pair] = []
    for group in rollouts:
        own = [r.example for r in group if r.positive]
        wrong = [r for r in group if r.surely_wrong or (judge and own and r.status == "undecided")]
        if wrong and positives:
            liked = max(wrong, key=lambda r: r.reward)
            (sure if liked.surely_wrong else doubtful).append((rng.choice(own or positives), liked.example))
    confirmed = assistant.judged_wrong(judge, {i: negative for i, (_, negative) in enumerate(doubtful)})
    return sure + [doubtful[i] for i in confirmed]


def replayed(labelled: Sequence[Example], count: int, rng: random.Random) -> list[Example]:
    """This rank's share of `count` examples from the RM's first training."""
    return rng.choices(labelled, k=len(runtime.my_share(range(count))))
