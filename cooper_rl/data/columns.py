"""Which columns hold the question, its options and the reference. Three steps decide it, and none is a guess.

1. What --columns says is final.
2. A public data set is recognised by its whole set of columns.
3. Any other file gives its question and its reference by their usual names. If the rows show that another column could
   be part of the question, its options or its reference, the load stops and prints the --columns for each reading.
"""

import collections
import itertools
import re
import shlex
import statistics

from cooper_rl.data import multiple_choice
from cooper_rl.data.cells import Record, TableRow, as_reference, is_blank
from cooper_rl.data.files import NoColumn
from verifier import reference_answer

Reading = dict[str, str]  # what --columns says, such as {"question": "{context} {question}", "reference": "answer"}

USUAL_NAMES = {
    "question": """question problem problem_statement prompt query instruction input messages questions
        problems""".split(),
    "reference": """reference_answer final_answer ground_truth reward_model correct_answer correct_option answerkey
        answer_key gold_answer expected_answer gt expected answer answers target gold reference solution
        solutions""".split(),
    "completion": "completion response output".split(),
    "label": "label gold_correct correct is_correct".split(),
}
CHOICES = {"answer_is": (*multiple_choice.WAYS, "none", "all", "first"), "decimal_comma": ("yes", "no")}
# The columns that a public data set has, and after "|" those that some of its copies add; and how it is read.
# GSM8K, MATH, Math Odyssey, MAWPS and Big-Math need no entry, since step 3 finds only one reading.
KNOWN_LAYOUTS = {
    "body question equation answer | question_concat": "question={body}. {question}",  # SVAMP
    "body question formula answer": "question={body}. {question}",  # ASDiv
    "problem solution answer level subject": "reference=answer",  # MATH-500
    "id problem solution answer": "reference=answer",  # AIME
    "question solution final_answer answer_type": "reference=final_answer",  # OlympiadBench
    "problem solution messages": "question=problem",  # NuminaMath-CoT
    "problem solution answer problem_type | messages generations finish_reasons correctness_math_verify"
    " correctness_llama": "reference=answer",  # NuminaMath 1.5, OpenR1
    "question final_answer r1_solution_1 | r1_solution_2 r1_solution_3": "reference=final_answer",  # DeepMath
    "prompt reward_model | question problem input source_prompt answer target solution gt_answer ground_truth_answer": (
        "question=prompt,reference=reward_model"  # verl's, such as DAPO and SimpleRL
    ),
    "question subject choices answer": "options=choices,answer_is=index",  # MMLU
    "question a b c d answer": "options=a+b+c+d,answer_is=letter",  # MMLU's CSV files
    "question choices answerkey": "options=choices,answer_is=letter",  # ARC
    "question options answer": "options=options",  # MMLU-Pro
    "question answer entity_pages search_results": "reference=answer",  # TriviaQA
    "title context question answers": "question={context}\n\n{question},answer_is=first",  # SQuAD
    "instruction output | input text": "question={instruction}\n\n{input},reference=output",  # Alpaca
}
TEMPLATE_PART = re.compile(r"\{([^{}]+)\}")  # "{context}"

# These patterns only make the load stop and ask. None gives a column a role.
BOOKKEEPING = re.compile(  # an extra, unless questions repeat without it: "id", "notes", "is_hard", or no name
    r"(.*_)?(u?u?id|idx|index|type|source|url|notes?|comments?|remarks?|difficulty|level|topic|subject|category"
    r"|domain|tags?|explanation|rationale|reason(s|ing)?|equation|info|meta(data)?"
    r"|hints?|steps|feedback|licen[cs]e|system|system_prompt|completion|response|output)|is_.*|"
)
PASSAGE = re.compile(  # perhaps part of the question: "context", "pre_text", "table_2"
    r"(.*_)?(instruction|input|context|passage|paragraph|story|article|background|document|scenario|premise|table"
    r"|body|text)s?(_?\d+)?"
)
PROSE = 6  # words in a typical cell, from which a column of any other name could be part of the question too
LONG_PROSE = 30  # words, from which a column is more like a passage than a remark
FEW = 0.1  # a share of the rows
WORD = re.compile(r"[\u3041-\u9fff]{1,2}|\S+")  # in Chinese and Japanese, a word is about two characters
REFERENCE = re.compile(  # perhaps the reference: "true_answer", "answer_2", or one of its usual names
    r"(.*_)?(answers?|ans|gold|gt|truth|expected|target|result)(_.*|\d+)?|" + "|".join(USUAL_NAMES["reference"])
)
OPTION_LIST = re.compile(r"(.*_)?(options|choices|alternatives|endings)")  # "answer_choices"
OPTION = re.compile(r"(\w+_|[a-z]+(?=\d)|option|choice|opt?|)\(?([a-j]|\d\d?)\)?")  # one of a series: "b", "choice_2"
COMMA_NUMBER = re.compile(r"\W{0,2}[\d.]*\d,(\d+)[^\d,]{0,12}")  # "3,5", "1.200,50 €", "1,125"
POINT_NUMBER = re.compile(r"\W{0,2}[\d.]*\d\.(\d+)[^\d,.]{0,12}")  # "3.5", "2.000"


def plain(name: str) -> str:
    """A column's name without letter case and spacing: "Final answer" is "final_answer"."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def parse(columns: str) -> Reading:
    """What --columns says. A question's template may hold commas."""
    reading = {}
    for pair in filter(None, re.split(r",(?=\s*\w+\s*=|,|\Z)", columns)):
        role, _, value = map(str.strip, pair.partition("="))
        if not (value in CHOICES[role] if role in CHOICES else value and role in [*USUAL_NAMES, "options"]):
            allowed = ", ".join(f"{role}={'|'.join(values)}" for role, values in CHOICES.items())
            raise ValueError(
                f"--columns takes {'=NAME, '.join(USUAL_NAMES)}=NAME, options=A+B, {allowed}; not {pair!r}"
            )
        reading[role] = value
    return reading


def candidates(role: str, given: Reading, names: list[str]) -> list[str]:
    """The columns among `names` that --columns gives this role, or else those with one of its usual names."""
    if role not in given:
        return [name for name in USUAL_NAMES[role] if name in names]
    wanted = named_in(given[role])
    return wanted if set(wanted) <= set(names) else []


def named_in(value: str) -> list[str]:
    """The columns in a role's value, which is one name or a template."""
    return [plain(name) for name in TEMPLATE_PART.findall(value) or [value]]


def is_header(cells: list[str], roles: list[str], given: Reading) -> bool:
    names = [plain(cell) for cell in cells]
    return all(candidates(role, given, names) or (role == "reference" and "output" in names) for role in roles)


def unused(record: Record, roles: list[str], reading: Reading) -> list[str]:
    used = [name for role in roles for name in named_in(reading[role])] + reading["options"].split("+")
    return [name for name in record if plain(name) not in [*used, reading["system"], "system_prompt", "finished", ""]]


def resolve(rows: list[Record], roles: list[str], given: Reading) -> Reading:
    """The one reading of these rows, whose keys are plain names. If there are several, raise and list them."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    filled = [name for name in names if not all(is_blank(row.get(name)) for row in rows)]
    doubtful = [name for name in filled if _is_doubtful(name, rows)]
    layout = _known_layout(names, doubtful)
    reading = layout | given
    for role in roles:
        if role in given or role not in layout:
            if not (found := candidates(role, given, filled) or candidates(role, given, names)):
                what = f"column {given[role]}" if role in given else role
                raise NoColumn(f"no {what} among {names}; name yours with --columns {role}=NAME")
            reading.setdefault(role, found[0])
    used = [name for role in roles for name in named_in(reading[role])]
    others = [] if layout else [name for name in doubtful if name not in used]

    ways = _ways_with_options(rows, reading, given, others)
    if len(ways) == 1:
        others = [name for name in others if name not in ways[0].get("options", "").split("+")]
    decisions = [ways, _ways_with_commas(rows, reading)]
    if "question" not in given:
        spare = [] if layout or "completion" in roles else [name for name in filled if name not in used]
        decisions.append(_ways_with_question(rows, reading, others, _telling_apart(rows, reading, spare, ways)))
    if "reference" not in given:
        decisions.append(_ways_with_reference(rows, reading["reference"], others))
    readings = [dict(collections.ChainMap(*parts)) for parts in itertools.product(*decisions)]
    if len(readings) > 1:
        flags = [",".join(f"{role}={value}" for role, value in (given | each).items()) for each in readings[:24]]
        listing = "".join(f"\n  --columns {shlex.quote(flag)}" for flag in flags)
        raise ValueError(f"the columns {filled} are ambiguous. Add the reading that you mean:{listing}")
    return reading | {"options": "", "system": _system_column(rows)} | readings[0]


def _is_doubtful(name: str, rows: list[Record]) -> bool:
    """Could this column be part of the question, its options or its reference?"""
    by_name = any(pattern.fullmatch(name) for pattern in (PASSAGE, REFERENCE, OPTION, OPTION_LIST))
    return not BOOKKEEPING.fullmatch(name) and (by_name or name in USUAL_NAMES["question"] or _is_prose(name, rows))


def _is_prose(name: str, rows: list[Record]) -> bool:
    texts = [str(row[name])[:200] for row in rows if not is_blank(row.get(name))]
    return statistics.median(len(WORD.findall(text)) for text in texts) >= PROSE


def _may_be_a_passage(name: str, rows: list[Record], reading: Reading) -> bool:
    """Could this column of sentences hold facts that the questions need? A hint or a worked solution does not."""

    def is_an_extra(row: Record) -> bool:
        text, reference = str(row[name]), _reference(row, reading["reference"])
        given, numbers = (set(re.findall(r"\d+", str(row.get(each)))) for each in (reading["question"], name))
        names_the_answer = bool(re.search(rf"(?i)(?<!\w){re.escape(reference)}(?!\w)", text))
        follows = list(row).index(name) > list(row).index(reading["question"])
        if given and re.search(r"\d", reference):  # a sum with its own numbers: the text adds none, or works it out
            return numbers <= given or (follows and names_the_answer)
        return follows and len(WORD.findall(text)) < LONG_PROSE and numbers <= given and not names_the_answer

    filled = [row for row in rows if not is_blank(row.get(name)) and reading["question"] in row]
    return len(filled) > FEW * len(rows) and _is_prose(name, rows) and statistics.fmean(map(is_an_extra, filled)) <= 0.5


def _telling_apart(rows: list[Record], reading: Reading, names: list[str], ways: list[Reading]) -> list[str]:
    """The columns without which one question has several references. They complete it, whatever their name."""
    options = [name for way in ways for name in way.get("options", "").split("+")]

    def conflicts(columns: list[str]) -> list[Record]:
        keys = [repr([row.get(name) for name in [reading["question"], *options, *columns]]) for row in rows]
        answers, asked = collections.defaultdict(set), collections.Counter(keys)
        for key, row in zip(keys, rows, strict=True):
            answers[key].add(reference_answer(_reference(row, reading["reference"])) if asked[key] > 1 else "")
        return [row for key, row in zip(keys, rows, strict=True) if len(answers[key] - {""}) > 1]

    def filling(name: str, part: list[Record]) -> int:
        return sum(not is_blank(row.get(name)) for row in part)

    unresolved = conflicts([]) if names else []  # a few in a large file are only errors in its references
    suspects = [name for name in names if filling(name, unresolved) > FEW * filling(name, rows)]
    return [name for name in suspects if not REFERENCE.fullmatch(name) and len(conflicts([name])) < len(unresolved)]


def _system_column(rows: list[Record]) -> str:
    """A column named `system` holds a system turn only if it holds sentences, and not a word such as "Circulatory"."""
    texts = [str(row["system"]) for row in rows if not is_blank(row.get("system"))]
    is_a_turn = any(re.search(r"(?i)[.!:。]\s*\Z|\byou", text) or len(WORD.findall(text)) > 3 for text in texts)
    return "system" if is_a_turn else "system_prompt"


def _known_layout(names: list[str], doubtful: list[str]) -> Reading:
    for columns, reading in KNOWN_LAYOUTS.items():
        if set(columns.partition("|")[0].split()) <= set(names) and set(doubtful) <= set(columns.split()):
            return parse(reading)
    return {}


# ---- The ways in which each part of a problem could be read. One way is an answer, and several are a question.


def _ways_with_question(rows: list[Record], reading: Reading, others: list[str], missing: list[str]) -> list[Reading]:
    question = reading["question"]
    others = [name for name in others if any(row.get(name) != row.get(question) for row in rows)]
    rivals = [name for name in others if name in USUAL_NAMES["question"]]
    others = [name for name in others if not any(p.fullmatch(name) for p in (REFERENCE, OPTION, OPTION_LIST))]
    passages = [name for name in others if PASSAGE.fullmatch(name) or _may_be_a_passage(name, rows, reading)]
    passages += [name for name in missing if name not in passages]
    joined = [[name, question] for name in passages] + [[*passages, question]] * (len(passages) > 1)
    templates = [" ".join(f"{{{name}}}" for name in parts) for parts in joined]
    return [{"question": value} for value in [question, *rivals, *templates]] if rivals or passages else [{}]


def _ways_with_reference(rows: list[Record], reference: str, others: list[str]) -> list[Reading]:
    def agrees(name: str) -> bool:
        pairs = [(_reference(row, reference), _reference(row, name)) for row in rows if not is_blank(row.get(name))]
        if name == "solution":  # a worked solution usually holds its answer
            return statistics.fmean(ours in theirs for ours, theirs in pairs) > 0.5
        return all(reference_answer(ours) == reference_answer(theirs) for ours, theirs in pairs)

    rivals = [name for name in others if REFERENCE.fullmatch(name) and not agrees(name)]
    return [{"reference": name} for name in [reference, *rivals]] if rivals else [{}]


def _ways_with_options(rows: list[Record], reading: Reading, given: Reading, others: list[str]) -> list[Reading]:
    series = sorted(filter(OPTION.fullmatch, others), key=lambda name: (len(name), name))
    found = [*filter(OPTION_LIST.fullmatch, others)][:1] or (series if len(series) > 1 else [])
    columns = [plain(name) for name in reading["options"].split("+")] if "options" in reading else found
    if not columns or given.get("answer_is") == "none":
        return [{}]
    options = {"options": "+".join(columns)}
    if given.get("answer_is") in multiple_choice.WAYS:
        return [options]
    cases = [(_reference(row, reading["reference"]), multiple_choice.options_of(row, columns)) for row in rows]
    ways = multiple_choice.ways_that_fit(cases)
    if "options" in reading:  # from --columns or from a known layout, which may also say the way
        ways = [way for way in ways if way == reading.get("answer_is")] or ways
        if len(ways) == 1 and ("options" in given or reading.get("answer_is", ways[0]) == ways[0]):
            return [options | {"answer_is": ways[0]}]
    else:  # columns such as op1 and op2 are options only if most references name one of them
        named = [multiple_choice.letters_named(*case) for case in cases]
        if "question" in given:  # that is final, unless the references would then be letters of nothing
            is_doubtful = statistics.fmean("letter" in each for each in named) > 0.5
        else:
            is_doubtful = statistics.fmean(map(bool, named)) > 0.5 or bool(re.search("option|choice", columns[0]))
        if not is_doubtful:
            return [{}]
    return [*(options | {"answer_is": way} for way in ways or ["letter"]), {"answer_is": "none"}]


def _ways_with_commas(rows: list[Record], reading: Reading) -> list[Reading]:
    """Is 3,5 a decimal or a list? Are 1,125 and 2.000 decimals or thousands? Only a comma file settles the last two."""
    if "decimal_comma" in reading or not isinstance(rows[0], TableRow):
        return [{}]
    references = [_reference(row, reading["reference"]) for row in rows]
    commas, points = (
        {len(match[1]) == 3 and not match[0].startswith("0") for match in map(pattern.fullmatch, references) if match}
        for pattern in (COMMA_NUMBER, POINT_NUMBER)
    )  # for each such number, whether it looks like thousands
    is_doubtful = False in commas or (rows[0].delimiter != "," and (True in commas or points == {True}))
    return [{"decimal_comma": "yes"}, {"decimal_comma": "no"}] if is_doubtful else [{}]


def _reference(row: Record, name: str) -> str:
    return as_reference(row.get(plain(name)), maths=True, list_means="all").strip()
