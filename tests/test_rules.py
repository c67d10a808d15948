"""A user's rule, and what counts as surely wrong."""

import json
import random
import runpy
import sys

import pytest
from conftest import ROOT, Says, marked

import cooper
import verifier
from cooper_rl import assistant, data, rules, storage, toy
from cooper_rl.rules import Rule
from verify_rm import Example


@pytest.mark.parametrize(
    "name, rule, form",
    [
        ("lists_of_one.jsonl", lambda reference, text: text == reference, "3"),
        ("orz_train.json", lambda reference, text: text == reference, "43"),
        ("lists_of_one.jsonl", lambda reference, text: text in json.loads(reference), '["3"]'),
        ("lists_of_one.jsonl", lambda reference, text: "####" in text and text[5:] in json.loads(reference), '["3"]'),
    ],
)
def test_a_rule_gets_a_single_value_in_the_form_that_it_can_use(name, rule, form, capsys):
    problems = data.load_problems(str(ROOT / "tests/layouts" / name), maths=False)
    assert Rule(rule).adapt(problems)[0].reference == form
    assert repr(form) in capsys.readouterr().err


@pytest.mark.parametrize(
    "source, message",
    [
        ("def f(:", "SyntaxError"),
        ("import not_installed", "not_installed"),
        ("def g(a, b): ...", "no attribute 'f'"),
        ("def f(a): ...", "too many positional"),
        ("def f(a, b): return 'yes'", "must return True, False"),
        ("def f(a, b): return b.split()[-1] == a", "the rule failed on .*IndexError"),
    ],
)
def test_a_bad_rule_is_named_before_any_work(train, tmp_path, source, message):
    (tmp_path / "rule.py").write_text(source)
    with pytest.raises(SystemExit, match=message) as error:
        train(f"--rule {tmp_path}/rule.py:f")
    assert ('rule.py", line 1' in str(error.value)) == (source.startswith("import") or "split" in source)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "completion, verdict",
    [
        ("buenos aires.", True),
        ("The capital is Buenos Aires", True),
        ("Buenos Aires is the capital", None),
        ("It is not Buenos Aires", None),
        ("Bueno Aries", None),
        ("Lima", False),
    ],
)
def test_the_example_rule_has_three_answers(completion, verdict):
    assert runpy.run_path(str(ROOT / "examples/own_rule.py"))["short_answer"]("Buenos Aires", completion) is verdict


CAPITAL = Example("What is the capital of Argentina?", "Buenos Aires", "The capital is Buenos Aires.")


def test_a_rule_gets_the_question_if_it_asks_for_it():
    assert Rule(lambda r, c, question: "Argentina" in question).status(CAPITAL) == "correct"


@pytest.mark.usefixtures("any_negatives")
def test_a_judge_that_fails_its_check_decides_nothing(train, tmp_path, monkeypatch, capsys):
    (tmp_path / "rule.py").write_text("def f(reference, completion):\n    return completion == reference or None\n")
    monkeypatch.setattr(assistant, "load", lambda *_: Says(lambda prompt: "No" if "Student" in prompt else marked("9")))
    metrics = train(f"--rule {tmp_path}/rule.py:f --assistant http://127.0.0.1/v1 --mine-negatives --group-size 64")
    assert any(row.get("refused_undecided") for row in metrics)
    finished = [row for row in storage.read_log(tmp_path / "run/pairs.jsonl") if len(row["negative"].split()) < 2]
    assert all(row["source"] == "mined" and row["reference"] not in row["negative"] for row in finished)
    printed = capsys.readouterr().out
    assert "did not pass as a judge" in printed and "needs a rule that can say False, or a trusted judge" in printed


def blamed(reference, text, finished=True, rule=rules.MATHS, question="q"):
    """By the alarm, by mining and by labelling, which must agree."""
    example = Example(question, reference, text, finished=finished)
    rollout = cooper.Scored(example, status := rule.status(example), 1.0, rule.surely_wrong(example, status))
    mined = cooper.mine_negatives([[rollout]], [CAPITAL], random.Random(0), rule)
    assert rollout.surely_wrong == bool(mined)
    assert rollout.surely_wrong == (rule.label(example) is False)
    return rollout.surely_wrong


@pytest.mark.parametrize("text", ["{", "<answer></answer>", r"\boxed{40} Wait.", "17 + 17 +", *rules.ANSWER_FREE])
def test_a_completion_with_no_answer_is_surely_wrong(text):
    assert blamed("7", text) and blamed("7", text, finished=False)


@pytest.mark.parametrize(
    "reference, text, finished",
    [
        ("7", "So 7 it must", False),
        ("1000", "So 1,000 it must", True),
        ("7400", r"So she made a profit of $7{,}400$ dollars on the 3 bikes", True),
        ("7400", "Il gagne 7 400 euros sur les 3 vélos", True),
        ("7400", "Das macht 7.400 Euro für 3 Räder", True),
        ("3.5", "Das macht 3,5 Kilo für 2 Tage", True),
        ("42", "一共四十二元", True),
        ("0.5", "Some 50% would", True),
        ("14", "There would be fourteen of them", True),
        ("14", "XIV it would be", True),
        ("Kyiv", "Kyiv, which", False),
        ("Kyiv", "Of all the cities that come to mind, Kyiv is the one which", False),
        ("x + 1", "One more than x", True),
    ],
)
def test_what_may_be_right_is_not_blamed(reference, text, finished):
    assert not blamed(reference, text, finished)


def test_no_right_roman_numeral_is_blamed():
    rng = random.Random(0)
    texts = [
        (p.reference, toy.solution(p, {}, 0.3, rng)[0]) for p in toy.blind_spot_problems(toy.Sizes())[0] for _ in "ab"
    ]
    unread = [pair for pair in texts if toy.is_correct(*pair) and not verifier.verify(*pair)]
    assert len(unread) > 100 and not any(blamed(*pair) for pair in unread)


SHORT_ANSWER = rules.load(f"{ROOT}/examples/own_rule.py:short_answer")


def test_no_right_capital_is_blamed():
    for p in data.load_problems(str(ROOT / "examples/capitals.csv"), maths=False):
        for form in "{} is the capital.", "I think {}, of course", "{}!":
            assert not blamed(p.reference, form.format(p.reference), rule=SHORT_ANSWER)


def test_a_rule_may_import_its_neighbours_and_the_import_path_stays_as_it_was(tmp_path):
    (tmp_path / "late_neighbour.py").write_text("VERDICT = True")
    (tmp_path / "rule.py").write_text("def f(r, c):\n    import late_neighbour\n    return late_neighbour.VERDICT")
    before = list(sys.path)
    assert rules.load(f"{tmp_path}/rule.py:f").status(CAPITAL) == "correct" and sys.path == before


@pytest.mark.parametrize(
    "reference, completion, label",
    [
        ("-40", "The answer is 40.", False),
        ("-40", "The answer is -40.", True),
        ("1/2", "It is 1.2", None),
        ("1/2", "It is 0.5", None),
        ("7", "There are seven days in a week.", None),
        ("seven", "It is 7", None),
        ("1,000", "It is 1000", True),
    ],
)
def test_the_example_rule_reads_numbers_whole(reference, completion, label):
    assert SHORT_ANSWER.label(Example("q", reference, completion)) is label


def test_a_cut_off_completion_that_has_the_number_in_another_form_is_not_blamed():
    assert not blamed("1,000", "1 kilometer is equal to 1000 metres", finished=False, rule=SHORT_ANSWER)


def test_a_repeat_of_the_question_is_surely_wrong_unless_it_may_be_the_answer():
    assert blamed("204", "The answer is 17 * 12", question="What is 17 * 12?")
    assert not blamed("204", "The answer is 200 + 4", question="What is 17 * 12?")
    assert not blamed("0.5", "The answer is 1/2", question="Which is larger, 1/2 or 1/3?")
