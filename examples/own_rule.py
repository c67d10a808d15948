"""A three-way rule for a task other than maths. Every command that grades takes it:

python cooper.py --preset cpu --data examples/capitals.csv --rule examples/own_rule.py:short_answer
"""

import difflib
import re
import unicodedata


def words(text: str) -> list[str]:
    """Lower case, without accents or punctuation."""
    return re.findall(r"\w+", re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold())))


def short_answer(reference: str, completion: str) -> bool | None:
    """True and False both train the reward model, so say them only when sure. None is "undecided"."""
    wanted, said = words(reference), words(completion)
    hedged = {"not", "t", "or", "never", "maybe"} & set(said)  # "t" as in "isn't"
    if wanted and not hedged and (said == wanted or said[-len(wanted) - 1 :] == ["is", *wanted]):
        return True  # "Buenos Aires", or "The capital is Buenos Aires."
    if not any(difflib.get_close_matches(word, said, cutoff=0.5) for word in wanted):
        return False  # nothing is even like it, as Kiev is like Kyiv
    return None  # "Buenos Aires is the capital", or "Buenos Aires and Lima"


def last_word(reference: str, completion: str) -> bool:
    """A two-way rule. It calls "Paris is the capital" wrong, and so would teach the reward model that."""
    return completion.lower().strip(" .!\n").split()[-1:] == [reference.lower()]


if __name__ == "__main__":  # a program can pass the function itself
    import sys

    from cooper_rl import cli, config, cooper

    with cli.program():
        cooper.train(config.parse(sys.argv[1:]), rule=short_answer)
