"""A rule for a task other than maths. Every command that grades takes it:

python cooper.py --policy M --assistant M --data capitals.csv --rule examples/own_rule.py:last_word
"""


def last_word(reference: str, completion: str) -> bool:
    """Say True only when sure: the reward model is trained on it."""
    words = completion.lower().strip(" .!\n").split()
    return words[-1:] == [reference.lower()]


if __name__ == "__main__":  # a program can pass the function itself
    import sys

    import cli
    import config
    import cooper

    with cli.program():
        cooper.train(config.parse(sys.argv[1:]), rule=last_word)
