"""Files as people save them, layouts as they publish them, and what is held out."""

import contextlib
import csv
import io
import json
import random
import re
import shlex
import tracemalloc

import datasets
import pytest
from conftest import ROOT, write_jsonl

import verifier
from cooper_rl import data, rules
from cooper_rl.data import Problem, files, splits
from verify_rm import Example

ROWS = [("Café’s price, in €?", "007"), ('Say "half";\nthen stop', "1/2"), ("Which?", "None"), ("Sum", "12")]


CLEAN = [Problem(*row) for row in ROWS]


RECORDS = [{"question": q, "answer": a} for q, a in ROWS]


def as_csv(delimiter=",", header=("question", "answer")):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows([header, *ROWS])
    return text.getvalue()


def load(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return data.load_problems(str(tmp_path / name), **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", as_csv()),
        ("a.csv", "Homework, week 3;\n\n" + as_csv(";", (" Question", "ANSWER ")) + "\n;\n"),
        ("a.tsv", as_csv("\t", ("Problem", "Final answer"))),
        ("a.jsonl", "\n\n".join(json.dumps(r, ensure_ascii=False) for r in RECORDS).replace('"12"', "12.0")),
        ("a.json", json.dumps(RECORDS, indent=2, ensure_ascii=False).replace('"12"', "12")),
        ("a.json", json.dumps({"version": 1, "data": RECORDS})),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, newline, encoding):
    assert load(tmp_path, name, text.replace("\n", newline).encode(encoding)) == CLEAN


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Two. And two?", "answer": "2 + 2 = <<2+2=4>>4\n#### 4"},  # GSM8K
        {"ID": 1, "Body": "Two", "Question": "And two?", "Equation": "2 + 2", "Answer": 4.0},  # SVAMP
        {"problem": "Two. And two?", "solution": r"\boxed{9}", "answer": "4", "level": 1, "subject": "s"},
        {
            "question": "Two. And two?",
            "solution": ["9"],
            "final_answer": ["4"],
            "answer_type": "Numerical",
        },  # OlympiadBench
        {"Problem_1": {"question": "Two. And two?\n\\end{problem}\n\\noindent", "answer": "4. \\\\\n\\noindent"}},
        {"input": "Two. And two?", "target": 4.0},  # MAWPS
        {"prompt": [{"role": "user", "content": "Two. And two?"}], "reward_model": {"ground_truth": "4"}},  # verl
        {"prompt": "Two. And two?", "reward_model": {"ground_truth": {"target": "", "solution": r"So \boxed{4}."}}},
    ],
)
def test_published_layouts(tmp_path, record):
    assert load(tmp_path, "a.jsonl", json.dumps(record)) == [Problem("Two. And two?", "4")]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.jsonl", '{"question": "a", "answer": 1}\n{"question": "b", "ans', "a.jsonl, line 2: broken JSON"),
        ("a.json", '[{"question": "a", "answer": 1},\n', "line 1: broken JSON"),
        ("a.jsonl", '\n{"question": "a", "answer": null}', "no rows; the reference is missing"),
        ("a.jsonl", '{"question": "a", "answer": Infinity}', "not a usable number"),
        ("a.jsonl", '{"question": "a", "answer": 1, "target": 2}', "reference=answer\n.*reference=target"),
        ("a.jsonl", '{"q": "a", "answer": 1}', "--columns question=NAME"),
        ("a.jsonl", "", "has no rows"),
        ("a.csv", "question,answer\na,1\nb,1,000\n", "line 3: 3 cells under 2 columns"),
        ("a.csv", 'question,answer\n"a,1\nb,2\n', "line 2: unexpected end"),
        ("a.csv", "question,answer\na,\n", "no rows; the reference is missing"),
        ("a.csv", "question;answer\na;3,5\n", "decimal_comma=yes"),
        ("a.csv", "question,answer,answer\na,1,2\n", "names a column twice"),
        ("a.csv", "a,1\n", "found no header"),
        ("a.jsonl", r'{"question": "\ud83d", "answer": 1}', "lone surrogate"),
        ("a.parquet", b"PAR1 and then nothing", "damaged"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_broken_files_name_the_place_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, name, text)


def test_named_columns_and_the_count_of_unreadable_references(tmp_path, capsys):
    text = "Task,Result\na,1\nb,see the proof on page 3\n"
    assert len(rules.MATHS.adapt(load(tmp_path, "a.csv", text, columns="question=task,reference=Result"))) == 2
    assert "cannot read 1 of 2 references" in capsys.readouterr().err


def test_parquet_and_a_local_copy_of_a_hub_data_set(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for split, rows in ("train", RECORDS[:3]), ("test", RECORDS[3:]):
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "hub/data" / f"{split}-00000-of-00001.parquet")
    assert data.load_problems(f"{tmp_path}/hub/data/test-00000-of-00001.parquet") == CLEAN[3:]
    assert data.load_problems(f"{tmp_path}/hub", split="train") == CLEAN[:3]
    monkeypatch.setitem(files.BENCHMARKS, "svamp", f"{tmp_path}/hub::train+test")
    assert data.load_problems("svamp") == CLEAN
    with pytest.raises(ValueError, match="has the splits"):
        data.load_problems(f"{tmp_path}/hub::dev")


def test_labelled_layouts(tmp_path):
    shared = {"question": "q", "completion": ""}
    rows = [shared | {"answer": "1", "gold_correct": True}, shared | {"reference_answer": 1, "label": 0}]
    examples = [data.load_examples(write_jsonl(tmp_path / "a.jsonl", [row]))[0] for row in rows]
    assert examples == [Example("q", "1", "", True), Example("q", "1", "", False)]
    with pytest.raises(ValueError, match="line 1: the label '0.5'"):
        data.load_examples(write_jsonl(tmp_path / "a.jsonl", [rows[1] | {"label": 0.5}]))


def test_a_split_never_divides_a_question():
    train, held_out = data.split_by_question([Problem(str(i % 10), str(i)) for i in range(50)], 0.3, seed=0)
    assert len(held_out) % 5 == 0 < len(held_out) and not {p.question for p in train} & {p.question for p in held_out}


def layout(name, columns=""):
    """layouts/ is model-written, after the layouts of public data sets."""
    return data.load_problems(str(ROOT / "tests/layouts" / name), columns)


@pytest.mark.parametrize(
    "name, answers",
    [
        ("answer_alternatives.json", ["43", "3/8", "5.2e7"]),
        ("skywork_json_string.parquet", ["43", "3/8"]),
        ("orz_train.json", ["43", "3/8"]),
        ("orz_eval.json", ["43", "3/8"]),
        ("solution_only.jsonl", ["2500", "318"]),
        ("nested_list.jsonl", [r"\begin{bmatrix} 1 & 2 \\ 3 & 4 \end{bmatrix}"]),
        ("columns_as_lists.json", ["2", "4", "6"]),
        ("hand_typed_latex.jsonl", ["2"]),
    ],
)
def test_stored_references_accept_their_answers(name, answers):
    for problem, answer in zip(layout(name), answers, strict=True):
        assert verifier.verify(problem.reference, rf"\boxed{{{answer}}}"), problem


@pytest.mark.parametrize("name", ["options_with_letter.jsonl", "options_in_columns.csv"])
def test_options_join_the_question_and_the_reference_is_a_letter(name):
    assert layout(name)[0] == Problem("Which of these is prime?\nA) 21\nB) 23\nC) 25\nD) 27", "B")


def test_nothing_is_dropped_or_rounded_in_silence(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    assert all(p.system for p in layout("verl_system_prompt.parquet"))
    stored = datasets.Dataset.from_parquet(str(ROOT / "tests/layouts/verl_question_and_prompt.parquet"))
    assert layout("verl_question_and_prompt.parquet")[0].question == stored[0]["prompt"][-1]["content"]
    assert len(layout("one_null_answer.json")) == 2 and "missing, so the row is skipped" in capsys.readouterr().err
    assert [p.reference for p in layout("float32.parquet")] == ["0.1", "2.3"]
    assert [p.reference for p in layout("csv_folder")] == ["007", "1.50", "12345678901234567890", "3"]
    assert len(set(layout("dapo_repeated.parquet"))) == 2
    examples = data.load_examples(str(ROOT / "tests/layouts/response_list.jsonl"), labelled=False)
    assert [e.completion for e in examples] == ["it is 2", "it is 3"]


@pytest.mark.parametrize("maths, reference", [(True, "4"), (False, r"So \boxed{4}.")])
def test_problems_and_examples_get_the_same_reference(tmp_path, maths, reference):
    row = {"question": "q", "answer": r"So \boxed{4}.", "completion": "4", "label": 1}
    file = write_jsonl(tmp_path / "a.jsonl", [row])
    for load_rows in data.load_problems, data.load_examples:
        assert load_rows(file, maths=maths)[0].reference == reference


def test_files_and_cells_past_the_limits_are_refused(tmp_path):
    with pytest.raises(ValueError, match="over the limit of 1,000,000"):
        load(tmp_path, "a.csv", f"question,answer\n{'x' * 1_000_001},1\n")
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(files.MAX_FILE + 1)
    with pytest.raises(ValueError, match="over the limit of 4 GB"):
        data.load_problems(str(tmp_path / "huge.jsonl"))


@pytest.mark.parametrize(
    "name, references",
    [
        ("operands_in_columns.csv", ["7", "4"]),
        ("options_that_are_letters.jsonl", ["A", "B"]),  # the second row fits only by text, and so both are read
        ("numina15_placeholders.parquet", ["7", "12"]),
        ("tulu_messages.parquet", ["36", r"\frac{5}{6}"]),
    ],
)
def test_a_file_is_read_in_one_way(name, references):
    assert [p.reference for p in layout(name)] == references
    assert ("A)" in layout(name)[0].question) == name.startswith("options")


def test_options_that_fit_two_readings_need_a_word_from_the_user(tmp_path):
    file = str(ROOT / "tests/layouts/numeric_options.jsonl")
    with pytest.raises(ValueError, match="(?s)ambiguous.*answer_is=text.*answer_is=index"):
        data.load_problems(file)
    for way, letters in ("text", "BA"), ("index", "CD"):
        assert [p.reference for p in data.load_problems(file, f"answer_is={way}")] == list(letters)
    rows = [{"question": "q", "options": ["x", "y"], "answer": answer} for answer in "Ay"]
    with pytest.raises(ValueError, match="line 2: the reference 'y' is no option's letter"):
        data.load_problems(write_jsonl(tmp_path / "a.jsonl", rows), "answer_is=letter")


def test_a_newline_stays_a_newline(tmp_path):
    (problem,) = layout("lines_that_start_with_eq.csv")
    assert problem.question == "Find x:\neq1: x + y = 3\neq2: x - y = 1"
    assert load(tmp_path, "a.jsonl", json.dumps({"question": problem.question, "answer": 2})) == [problem]
    assert load(tmp_path, "a.csv", 'question,answer\n"a\times",1')[0].question == "a\times"
    assert load(tmp_path, "b.jsonl", r'{"question": "x \neq 0", "answer": 1}')[0].question == r"x \neq 0"


@pytest.mark.parametrize(
    "name, reference",
    [
        ("nq_aliases.jsonl", ["Mars", "the planet Mars"]),
        ("countdown_numbers.parquet", {"target": 19, "numbers": [3, 8, 5]}),
        ("triviaqa_aliases.jsonl", json.loads((ROOT / "tests/layouts/triviaqa_aliases.jsonl").read_text())["answer"]),
    ],
)
def test_a_users_rule_gets_lists_and_records_whole(name, reference):
    assert json.loads(data.load_problems(str(ROOT / "tests/layouts" / name), maths=False)[0].reference) == reference


def test_the_first_accent_may_come_late(tmp_path):
    text = "question,answer\n" + f"{'q' * 999},1\n" * 3000
    assert load(tmp_path, "a.csv", (text + "é,2").encode("cp1252"))[-1] == Problem("é", "2")


@pytest.mark.parametrize("name, last", [("one_answer_with_its_text.csv", "C"), ("lowercase_options.csv", "A")])
def test_options_in_bare_columns_are_kept(name, last):
    problems = layout(name, "options=A+B+C,answer_is=letter")
    assert problems[0] == Problem("Capital of France?\nA) Paris\nB) Rome\nC) Oslo", "A")
    assert problems[-1].reference == last


def test_options_may_first_appear_late(tmp_path):
    rows = [{"question": "q", "answer": 1}] * 1500 + [{"question": "q", "options": ["x", "y"], "answer": "y"}]
    assert data.load_problems(write_jsonl(tmp_path / "a.jsonl", rows))[-1] == Problem("q\nA) x\nB) y", "B")


@pytest.mark.parametrize("typed", [r"$x\neq 0$", r"If $x\neq0$ and y = 2: find x", r"x\neq y"])
def test_a_lost_backslash_needs_no_space_before_it(tmp_path, typed):
    assert load(tmp_path, "a.jsonl", f'{{"question": "{typed}", "answer": 1}}')[0].question == typed


@pytest.mark.parametrize(
    "name, columns, question, reference",
    [
        (
            "context_column.jsonl",
            "question={context} {question}",
            "A tank holds 80 litres and is a quarter full. How many litres are in it?",
            "20",
        ),
        ("instruction_and_input.jsonl", "", "What is 6 times 7?", "42"),
        (
            "asdiv_nouns.jsonl",
            "question={body} {question}",
            "Ida packs 48 cups, 6 to a box. How many boxes are filled?",
            "8 (boxes)",
        ),
        ("numbered_option_columns.csv", "answer_is=text", "Which is an animal?\nA) hen\nB) blue\nC) pan", "A"),
        ("digit_labels.jsonl", "", "How many legs has a spider?\nA) 2\nB) 4\nC) 6\nD) 8", "D"),
        ("chat_as_json_text.jsonl", "", r"What is $\frac{1}{2}$ of 18?", "9"),
        ("choices_with_index.jsonl", "answer_is=index", "Which of these is a square?\nA) 18\nB) 28\nC) 38\nD) 49", "D"),
        (
            "choices_with_index.jsonl",
            "answer_is=number",
            "Which of these is a square?\nA) 18\nB) 28\nC) 38\nD) 49",
            "C",
        ),
    ],
)
def test_the_whole_question_goes_in(name, columns, question, reference):
    assert data.load_problems(str(ROOT / "tests/layouts" / name), columns)[-1] == Problem(question, reference)


@pytest.mark.parametrize(
    "record, columns, question, reference",
    [
        ({"input": "4, 9", "instruction": "Add.", "output": "13"}, "", "Add.\n\n4, 9", "13"),
        ({"input": "4", "instruction": "Add 4 to:", "y": 8}, "question=instruction,reference=y", "Add 4 to:", "8"),
        (
            {"question": "Sum?", "table": [["a", "b"], [1, 2]], "answer": 3},
            "question={table} {question}",
            "a | b\n1 | 2 Sum?",
            "3",
        ),
        (
            {"question": "Who?", "Passage": {"title": "T", "text": "Al"}, "answer": "Al"},
            "question={passage} {question}",
            "title: T\ntext: Al Who?",
            "Al",
        ),
        (
            {"question": "q", "answer_a": "x", "answer_b": "y", "answer": "B"},
            "options=answer_a+answer_b",
            "q\nA) x\nB) y",
            "B",
        ),
        ({"question": "q", "Choice 1": "x", "Choice 2": "y", "answer": 2}, "answer_is=number", "q\nA) x\nB) y", "B"),
        ({"question": "q", "choices": "['x', 'y']", "answer": "0"}, "options=choices", "q\nA) x\nB) y", "A"),
        ({"question": "q", "choices": ["x", "y"], "answer": 2}, "options=choices", "q\nA) x\nB) y", "B"),
        ({"prompt": "[{'content': 'q', 'role': 'user'}]", "reward_model": "{'ground_truth': '4'}"}, "", "q", "4"),
        ({"a": 3, "b": 4, "sum": 7}, "question=With {a}, add {B}.,reference=sum", "With 3, add 4.", "7"),
        ({"question": "q", "context": "c", "answer": 1}, "question={question}", "q", "1"),
        ({"question": "q", "answer": ["1", "2"]}, "answer_is=all", "q", "1, 2"),
    ],
)
def test_layouts_of_the_same_kinds(tmp_path, record, columns, question, reference):
    assert load(tmp_path, "a.jsonl", json.dumps(record), columns=columns) == [Problem(question, reference)]


@pytest.mark.parametrize(
    "record, readings",
    [
        ({"Question": "q", "Answer": 4, "Reference": "see p. 2"}, [("q", "4"), ("q", "see p. 2")]),
        ({"question": "q", "gold_answer": 8, "response": "So 7", "answer": 7}, [("q", "8"), ("q", "7")]),
        ({"question": "q", "gt": 8, "answer": 7}, [("q", "8"), ("q", "7")]),
        ({"question": "q", "prompt": "Read. q", "answer": 4}, [("q", "4"), ("Read. q", "4")]),
        ({"question": "q", "input": "<user> q", "answer": 4}, [("q", "4"), ("<user> q", "4"), ("<user> q q", "4")]),
        ({"question": "q", "background": "It is 4", "answer": 4}, [("q", "4"), ("It is 4 q", "4")]),
        ({"question": "q", "table": 7, "answer": 4}, [("q", "4"), ("7 q", "4")]),
        ({"Sachverhalt": "a b c d e f", "question": "q", "answer": 4}, [("q", "4"), ("a b c d e f q", "4")]),
        ({"question": "q", "A": "x", "B": "y", "answer": "y"}, [("q\nA) x\nB) y", "B"), ("q", "y")]),
        (
            {"question": "q", "choices": ["x", "y"], "answer": 1},
            [("q\nA) x\nB) y", "B"), ("q\nA) x\nB) y", "A"), ("q", "1")],
        ),
        ({"question": "q", "answer_1": 3, "answer_2": 4, "answer": 7}, [("q", "7"), ("q", "3"), ("q", "4")]),
        (
            {"context": "c", "question": "q", "answer": 1, "target": 2},
            [("q", "1"), ("q", "2"), ("c q", "1"), ("c q", "2")],
        ),
    ],
)
def test_where_several_readings_fit_the_load_stops_and_each_printed_flag_gives_one(tmp_path, record, readings):
    with pytest.raises(ValueError, match="ambiguous") as error:
        load(tmp_path, "a.jsonl", json.dumps(record))
    flags = [shlex.split(line)[1] for line in str(error.value).splitlines()[1:]]
    found = [load(tmp_path, "a.jsonl", json.dumps(record), columns=flag)[0] for flag in flags]
    assert sorted((p.question, p.reference) for p in found) == sorted(readings)


@pytest.mark.parametrize(
    "record, message",
    [
        ({"question": "q", "answer": ["Mars", "the red one"]}, "answer_is=all.*answer_is=first"),
        ({"prompt": "[{'role': 'user', 'content': q}]", "answer": 4}, "a chat saved as text"),
        ({"question": "q", "output": 4}, "no reference among.*reference=NAME"),
    ],
)
def test_a_cell_or_a_column_that_cannot_be_read_surely_is_refused(tmp_path, record, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, "a.jsonl", json.dumps(record))


@pytest.mark.parametrize(
    "encoding, question",
    [
        ("cp1251", "У Маши было пять яблок, и она съела два. Сколько яблок осталось?"),
        ("euc-jp", "太郎はりんごを五個持っています。二個食べました。残りは何個ですか。"),
        ("cp1252", "What is 3 × 4?"),
        ("cp1252", "Combien coûtent trois cafés à 2 € ?"),
        ("cp1253", "Ο Γιάννης έχει πέντε μήλα. Πόσα μένουν;"),
        ("koi8-r", "У Маши было пять яблок, и она съела два."),
        ("cp932", "太郎はりんごを五個持っています。"),
        ("cp949", "철수는 사과를 다섯 개 가지고 있습니다."),
        ("cp874", "มีแอปเปิ้ลห้าลูก กินไปสองลูก"),
        ("gbk", "小明有五个苹果，吃了两个，还剩下几个苹果？"),
    ],
)
def test_other_encodings_are_read_and_named(tmp_path, encoding, question, capsys):
    assert load(tmp_path, "a.csv", f'question,answer\n"{question}",3\n'.encode(encoding)) == [Problem(question, "3")]
    assert re.search(f"is not Unicode, and is read as .*{re.escape(question)}", capsys.readouterr().err)


def test_a_file_that_ends_within_a_character_is_named(tmp_path):
    with pytest.raises(ValueError, match="a.csv: damaged or cut short"):
        load(tmp_path, "a.csv", "question,answer\nWhat is 3 × 4?,12\n".encode("utf-16")[:-1])


def test_a_tsv_cell_may_open_with_a_quotation_mark_and_nan_is_an_empty_cell(tmp_path):
    text = 'question\tanswer\n"Ten" is what?\t10\n"One, she said\t1\n"Two\nlines"\t2\nTotal\t13\n'
    assert [p.question for p in load(tmp_path, "a.tsv", text)] == ['"Ten" is what?', '"One, she said', "Two\nlines"]
    text = '{"question": "a", "answer": NaN}\n{"question": "b", "context": NaN, "answer": 1}'
    assert load(tmp_path, "a.jsonl", text) == [Problem("b", "1")]


def test_a_question_is_the_same_however_typed_but_its_maths_counts():
    same = [
        "Tom's twenty-one pens (in all) cost $1,000. What is 3 - 2?",
        "toms  twenty one pens, in all, cost 1000; WHAT is 3-2 !",
    ]
    assert splits.normalised(same[0]) == splits.normalised(same[1])
    different = (
        "3 - 2",
        "3 + 2",
        "32",
        "3 2",
        "3.2",
        "3:2",
        "3/2",
        "-3 2",
        "3! - 2",
        "(1 + 2) * 3",
        "1 + 2 * 3",
        "x-y",
        "xy",
    )
    assert len({splits.normalised(f"What is {text}?") for text in different}) == len(different)


LONG = "Three sevens make twenty-one, so it is \\boxed{4}."
CHAT = [{"role": "user", "content": "q"}]


@pytest.mark.parametrize(
    "record, question, reference",
    [
        ({"problem": "q", "level": "Level 1", "type": "Algebra", "solution": LONG}, "q", "4"),  # MATH
        ({"id": 1, "problem": "q", "solution": LONG, "answer": "004", "url": "u", "year": 2024}, "q", "004"),  # AIME
        ({"data_source": "d", "prompt": CHAT, "ability": "MATH", "reward_model": {"ground_truth": "4"}}, "q", "4"),
        ({"source": "s", "problem": "q", "solution": LONG, "messages": CHAT * 2}, "q", "4"),  # NuminaMath
        (
            {"problem": "q", "solution": "s", "answer": "4", "problem_type": "t", "uuid": "u", "generations": [LONG]}
            | {"correctness_math_verify": [True] * 8, "finish_reasons": ["stop"] * 8, "messages": CHAT * 2},  # OpenR1
            "q",
            "4",
        ),
        ({"problem": "q", "answer": "4", "source": "s", "domain": [LONG], "llama8b_solve_rate": 0.5}, "q", "4"),
        (
            {"question": "q", "final_answer": "4", "difficulty": 5.0, "topic": LONG}
            | {f"r1_solution_{i}": LONG for i in "123"},  # DeepMath
            "q",
            "4",
        ),
        ({"question": "q", "subject": "s", "choices": ["x", "y"], "answer": 1}, "q\nA) x\nB) y", "B"),  # MMLU
        (
            {"question": "q", "question_id": "i", "question_source": "s", "entity_pages": {"wiki_context": [LONG]}}
            | {"search_results": {"title": [LONG]}, "answer": {"value": "Al", "aliases": ["Alan"]}},  # TriviaQA
            "q",
            "Al",
        ),
        (
            {"id": "i", "title": "T", "context": "c", "question": "q"}
            | {"answers": {"text": ["Al", "Alan"], "answer_start": [0, 0]}},  # SQuAD
            "c\n\nq",
            "Al",
        ),
        ({"text": "q\n\n### Response:\nParis", "instruction": "q", "input": "", "output": "Paris"}, "q", "Paris"),
        ({"id": 1, "question": "q", "answer": 4, "notes": LONG, "difficulty": "easy"}, "q", "4"),
        ({"op1": 2, "op2": 3, "question": "q", "answer": 5}, "q", "5"),
        ({"input": "q", "output": 6, "expected": 5}, "q", "5"),
        (
            {"question": "q", **dict(zip("ABCD", "wxyz", strict=True)), "answer": "B. x"},
            "q\nA) w\nB) x\nC) y\nD) z",
            "B",
        ),
        ({"question": "q", **dict(zip("ABCD", "wxyz", strict=True)), "answer": "b"}, "q\nA) w\nB) x\nC) y\nD) z", "B"),
    ],
)
def test_public_layouts_and_ordinary_sheets_need_no_flag(tmp_path, record, question, reference):
    assert load(tmp_path, "a.jsonl", json.dumps(record)) == [Problem(question, reference)]


def test_a_users_rule_gets_the_first_of_a_list_if_the_flag_says_so():
    problems = data.load_problems(str(ROOT / "tests/layouts/nq_aliases.jsonl"), "answer_is=first", maths=False)
    assert [p.reference for p in problems] == ["Mars", "carbon dioxide"]


@pytest.mark.parametrize(
    "text", ["question;answer\nq;1,125", "question\tanswer\nq\t1,125", 'question,answer\nq,"1,125"\nr,"0,5"']
)
def test_a_decimal_comma_is_never_read_as_thousands(tmp_path, text):
    with pytest.raises(ValueError, match="decimal_comma=yes"):
        load(tmp_path, "a.csv", text)
    assert load(tmp_path, "a.csv", text, columns="decimal_comma=yes")[0].reference == "1.125"
    assert load(tmp_path, "a.csv", text, columns="decimal_comma=no")[0].reference == "1,125"


def test_the_first_rows_of_a_large_file_take_little_memory_and_no_global_state_changes(tmp_path):
    (file := tmp_path / "a.jsonl").write_text((json.dumps({"question": "q" * 500, "answer": 1}) + "\n") * 60_000)
    limit = csv.field_size_limit()
    tracemalloc.start()
    assert len(data.load_problems(str(file), limit=10)) == 10
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    load(tmp_path, "a.csv", as_csv())
    assert peak < file.stat().st_size / 10 and csv.field_size_limit() == limit


def test_a_question_keeps_its_side_when_the_file_grows_or_is_shuffled():
    rows = [Problem(f"What is {i} + 1?", "") for i in range(2000)]
    held_out = set(data.split_by_question(rows, 0.1)[1])
    assert 160 < len(held_out) < 240
    assert set(data.split_by_question(random.Random(0).sample(rows, 2000), 0.1)[1]) == held_out
    assert set(data.split_by_question(rows[:700], 0.1)[1]) == held_out & set(rows[:700])


@pytest.mark.parametrize(
    "wrapping", ["{} Let's think step by step.", "Solve this.\n\n{}\n\nEnd with Answer:", "Q: {} A:"]
)
def test_questions_are_compared_without_a_prompts_wrapping(wrapping):
    bare = [Problem(f"Find ${i} + 2$", "") for i in range(40)] + [Problem("Find $1 + 2$ + 3", "")]
    wrapped = [Problem(wrapping.format(p.question), "") for p in bare]
    assert splits.without_questions_of(wrapped, bare[:20]) == wrapped[20:]
    assert splits.without_questions_of(bare, wrapped[:20]) == bare[20:]


def test_later_rows_are_read_from_the_same_columns(tmp_path, capsys):
    rows = [{"problem": "q", "answer": 1, "solution": "So 1"}] * 1000 + [{"problem": "r", "solution": "So 2"}] * 2
    assert set(data.load_problems(write_jsonl(tmp_path / "a.jsonl", rows))) == {Problem("q", "1")}
    assert "2 rows are skipped" in capsys.readouterr().err


EXPECTED = json.loads((ROOT / "tests/layouts/expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_sheet_gives_its_expected_rows_or_is_called_ambiguous(name):
    case = EXPECTED[name]
    if case.get("ambiguous"):
        with pytest.raises(ValueError, match="ambiguous"):
            layout(name)
        return
    for problem, row in zip(layout(name, case.get("columns", "")), case["rows"], strict=False):
        assert all(part in problem.question for part in row["question_contains"])
        assert not any(part in problem.question for part in row["question_lacks"])
        assert problem.reference in row["reference_in"]


@pytest.mark.parametrize(
    "encoding, text",
    [("cp1250", "Które miasto leży nad Łódką?,Łódź"), ("cp1254", "Türkiye'nin başkenti neresidir?,Ağrı değil")],
)
def test_an_encoding_that_depends_on_the_hint_stops_with_both_readings(tmp_path, encoding, text):
    with pytest.raises(ValueError, match="(?s)ambiguous.*UTF-8.*windows-1252") as error:
        load(tmp_path, "a.csv", f"question,answer\n{text}\n".encode(encoding))
    assert text in str(error.value)


@pytest.mark.parametrize("name", ["equation", "word", "Zahl", "id"])
def test_one_question_with_several_references_shows_a_missing_column_whatever_its_name(tmp_path, name):
    text = f"{name},question,answer\n7,Is it prime?,yes\n8,Is it prime?,no\n"
    with pytest.raises(ValueError, match=rf"question=\{{{name.lower()}\}} \{{question\}}"):
        load(tmp_path, "a.csv", text)


@pytest.mark.parametrize(
    "header, row, stops",
    [
        ("question,answer,x", "What is 2 + 3?,5,First count 2 and then 3 more to reach 5", False),
        ("x,question,answer", "Try to count it on your fingers,What is 2 + 3?,5", False),
        ("question,answer,x", "Capital of France?,Paris,Think of the city on the Seine", False),
        ("question,answer,x", "How many are left?,3,Tom has 5 pens and he loses 2", True),
        ("question,answer,x", "Where does Tom live?,Oslo,Tom moved to Oslo when he was young", True),
        ("x,question,answer", "Tom has 5 pens in his school bag,How many has he after losing 2?,3", True),
    ],
)
def test_the_rows_tell_a_remark_from_a_passage(tmp_path, header, row, stops):
    with pytest.raises(ValueError, match="ambiguous") if stops else contextlib.nullcontext():
        assert load(tmp_path, "a.csv", f"{header}\n{row}\n")[0].question.endswith("?")


def test_one_late_comment_and_one_mislabelled_repeat_stop_nothing(tmp_path):
    rows = [f"{i},Name number {chr(0x4E00 + i)},{i}," for i in range(1300)] + ["1300,Name number 一,7,"]
    rows[1200] += "I am not sure that this one is right in 2024"
    assert len(load(tmp_path, "a.csv", "\n".join(["nr,question,answer,review", *rows]))) == 1301


@pytest.mark.parametrize("cell, system", [("Circulatory", ""), ("Answer briefly.", "Answer briefly.")])
def test_a_system_column_is_a_turn_only_if_it_holds_sentences(tmp_path, cell, system):
    assert load(tmp_path, "a.csv", f"system,question,answer\n{cell},q,1\n") == [Problem("q", "1", system)]


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ("Solve this: {q} Think step-by-step.", "Q: {q} Answer in at most 3 words."),
        ("{i}. {q}", "Question {j}: {q}"),
        (r"{q} Use \({i}+3\)", "{q} Use ${i}+3$"),
        ("Please work out {q}", "{q}"),
    ],
)
def test_a_question_is_the_same_under_two_wrappings(ours, theirs):
    forms = "Tom has {} pens. How many has he after buying one", "What is {} + 1", "Add one to {}"
    bare = [(forms[i % 3].format(i // 3), str(i // 3 + 1)) for i in range(90)]
    first, second = (
        [Problem(w.format(q=q, i=i, j=500 - i), a) for i, (q, a) in enumerate(bare)] for w in (ours, theirs)
    )
    assert splits.without_questions_of(first, second[:30]) == first[30:]
    assert splits.without_questions_of(second, first[:30]) == second[30:]


def test_two_kinds_of_question_about_one_thing_stay_apart():
    capitals = [Problem(f"What is the capital of {name}?", f"{name} City") for name in ("Peru", "Chad", "Mali")]
    sizes = [Problem(f"What is the size of {name}?", "large") for name in ("Peru", "Chad", "Mali")]
    assert splits.without_questions_of(capitals, sizes) == capitals


def test_two_worked_solutions_of_one_question_are_one_reference(tmp_path):
    rows = [{"id": i, "problem": "q", "solution": rf"Way {i} gives \boxed{{4}}."} for i in range(2)]
    assert data.load_problems(write_jsonl(tmp_path / "a.jsonl", rows)) == [Problem("q", "4")] * 2
