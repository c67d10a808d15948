"""Cooper on a task other than maths, by swapping one function. It takes cooper.py's flags.

PYTHONPATH=. python examples/own_rule.py --policy M --data D --reward-model M --assistant M
"""

import sys

import cli
import config
import cooper
from verifier import Verdict


def last_word(reference: str, completion: str) -> Verdict:
    """Say "correct" only when sure: the reward model is trained on it."""
    words = completion.lower().strip(" .!\n").split()
    if not words:
        return Verdict("undecided", None, "the completion is empty")
    return Verdict("correct" if words[-1] == reference.lower() else "wrong", words[-1], "by the last word")


with cli.program():
    cooper.train(config.parse(sys.argv[1:]), rule=last_word)
