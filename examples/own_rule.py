"""A three-way rule for a task other than maths. Every command that grades takes it:

python cooper.py --preset cpu --data examples/capitals.csv --rule examples/own_rule.py:short_answer
"""

import difflib
import re
import unicodedata

NUMBER_WORD = re.compile(
    r"(?i)\b(zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|\w{3,5}ty"
    r"|hundred|thousand|million|billion|dozen|half|minus|negative|below)\b"
)
HEDGES = {"not", "t", "or", "never", "maybe"}  # "t" as in "isn't"


def words(text: str) -> list[str]:
    """Lower case, without accents or punctuation. A number stays whole: -40, 1.2, 1/2, and 1,000 as 1000."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold())).replace("−", "-")
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    return re.findall(r"(?<!\w)-?\.?\d+(?:[.,/:⁄]\d+)*%?|\w+", text)


def short_answer(reference: str, completion: str) -> bool | None:
    """True and False both train the reward model, so say them only when sure. None is "undecided"."""
    wanted, said = words(reference), words(completion)
    if (
        wanted
        and not HEDGES & (set(said) - set(wanted))
        and (said == wanted or said[-len(wanted) - 1 :] == ["is", *wanted])
    ):
        return True  # "Buenos Aires", or "The capital is Buenos Aires."
    if re.search(r"\d", reference):
        return None if names_a_like_number(reference, completion) else False
    if NUMBER_WORD.search(reference) and re.search(r"\d", completion):
        return None  # "seven" may be written 7
    if not any(difflib.get_close_matches(word, said, cutoff=0.5) for word in wanted):
        return False  # nothing is even like it, as Kiev is like Kyiv
    return None  # "Buenos Aires is the capital", or "Buenos Aires and Lima"


def names_a_like_number(reference: str, completion: str) -> bool:
    """A number has many spellings: 7 is "seven", and 1/2 is 0.5. Only whole numbers in digits surely differ."""
    wanted, said = ([word for word in words(text) if re.search(r"\d", word)] for text in (reference, completion))
    are_whole = all(re.fullmatch(r"-?[1-9]\d*|0", number) for number in wanted + said)
    return not (said and are_whole) or bool(set(wanted) & set(said)) or bool(NUMBER_WORD.search(completion))


def states_it(reference: str, completion: str) -> bool:
    """A grader for quiz.csv, as --eval-rule. It reads every form of answer, and has no "undecided"."""
    wanted, said = words(reference), words(completion)
    if reference.isdigit():
        return [word for word in said if re.search(r"\d", word)][-1:] == wanted
    return f" {' '.join(wanted)} " in f" {' '.join(said)} " and not HEDGES & (set(said) - set(wanted))


def last_word(reference: str, completion: str) -> bool:
    """A two-way rule. It calls "Paris is the capital" wrong, and so would teach the reward model that."""
    return completion.lower().strip(" .!\n").split()[-1:] == [reference.lower()]


if __name__ == "__main__":  # a program can pass the function itself
    import sys

    from cooper_rl import cli, config, cooper

    with cli.program():
        cooper.train(config.parse(sys.argv[1:]), rule=short_answer)
