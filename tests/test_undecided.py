"""Answers that the rule cannot read: how the RM gets to learn them, and how a user sees the result."""

import collections
import random
import re
import runpy

import pytest
from conftest import ROOT, Says

import assistant
import config
import cooper
import eval as evaluation
import rm_recipe
import rules
import runlog
import storage
from records import Example, Rollout

RULE = rules.load(f"{ROOT}/examples/own_rule.py:short_answer")
POSITIVE = Example("What is the capital of Argentina?", "Buenos Aires", "The capital is Buenos Aires.")


def only_yes(reference, completion):
    return completion == reference or None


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


def test_a_rule_gets_the_question_if_it_asks_for_it():
    assert rules._verdict(lambda r, c, question: "Argentina" in question, POSITIVE).status == "correct"


@pytest.mark.parametrize("settles, labels", [(False, [True, False, False]), (True, [True, True, False, False])])
def test_a_judge_settles_only_what_the_rule_leaves_undecided(tmp_path, settles, labels):
    texts = ["Buenos Aires", "Buenos Aires is the capital", "It is not Buenos Aires", "Lima", "Quito"]
    judge = Says(lambda prompt: "No" if "Lima" in prompt or "is not B" in prompt else "Yes")
    examples = [Example("q", "Buenos Aires", text) for text in texts]
    rm_recipe.label_into(tmp_path / "a.jsonl", examples, judge, RULE, 8, judge_settles=settles)
    assert [row["label"] for row in storage.read_log(tmp_path / "a.jsonl")] == labels


@pytest.mark.parametrize(
    "rewrite, cause",
    [(None, "missing"), ("Lima. " * 20, "length"), ("Buenos Aires", "correct"), ("Buenos Aires or Lima", "undecided")],
)
def test_refused_rewrites_are_counted_by_cause(rewrite, cause):
    refused = collections.Counter()
    negatives = assistant.write_negatives(Says(lambda _: rewrite), [POSITIVE], random.Random(0), RULE, None, refused)
    assert negatives == [None] and refused == {cause: assistant.TRIES}


@pytest.mark.parametrize("verdict, kept", [("No", True), ("Yes", False), (None, False)])
def test_a_rule_that_never_says_false_gets_negatives_only_from_a_trusted_judge(verdict, kept):
    judge = verdict and Says(lambda _: verdict)
    (negative,) = assistant.write_negatives(
        Says(lambda _: "It is Lima."), [POSITIVE], random.Random(0), only_yes, judge
    )
    assert bool(negative) == kept


def test_a_judge_that_fails_its_trial_decides_nothing(train, tmp_path, monkeypatch, capsys):
    (tmp_path / "rule.py").write_text("def f(reference, completion):\n    return completion == reference or None\n")
    monkeypatch.setattr(assistant, "load", lambda *_: Says(lambda _: "No"))
    metrics = train(f"--rule {tmp_path}/rule.py:f --assistant http://127.0.0.1/v1 --mine-negatives --group-size 64")
    assert any(row.get("refused_undecided") for row in metrics)
    finished = [row for row in storage.read_log(tmp_path / "run/pairs.jsonl") if len(row["negative"].split()) < 2]
    assert all(row["source"] == "mined" and row["reference"] not in row["negative"] for row in finished)
    printed = capsys.readouterr().out
    assert "too weak a judge" in printed and "needs a rule that can say False, or a trusted judge" in printed


def test_guarded_lets_the_judge_settle_in_new_runs():
    real = "--policy p --data d --assistant a"
    assert config.parse(f"{real} --guarded".split()).judge_settles and not config.parse(real.split()).judge_settles


def test_the_eval_rule_grades_and_eval_py_takes_the_runs_settings(train, assets, tmp_path, capsys):
    (tmp_path / "rule.py").write_text("def f(reference, completion):\n    return True\n")
    graded = train(f"--eval-rule {tmp_path}/rule.py:f --prompt-template 'ok {{question}}'")
    assert graded[-1]["eval_accuracy"] == 1 > graded[-1]["rule_accuracy"]
    evaluation.main(f"policy --policy {tmp_path}/run/policy --data {assets}/problems.jsonl --out {tmp_path}/a".split())
    printed = capsys.readouterr().out
    assert "100.00 ± 0.00" in printed and "--prompt-template 'ok {question}'" in printed


def test_a_judge_settles_undecided_answers_in_evaluation(assets, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(assistant, "load", lambda *_: Says(lambda _: "Yes"))
    given = f"--policy {assets}/policy --data {assets}/problems.jsonl --max-new-tokens 2 --out {tmp_path}/a"
    evaluation.main(f"policy {given} --judge http://127.0.0.1/v1".split())
    rows, printed = storage.read_log(tmp_path / "a"), capsys.readouterr().out
    statuses = collections.Counter(row["status"] for row in rows)
    assert (
        statuses["wrong"] and statuses["undecided"] and all(row["label"] == (row["status"] != "wrong") for row in rows)
    )
    assert (
        f"{100 - 100 * statuses['wrong'] / 80:.2f} ±" in printed
        and f"{100 * statuses['undecided'] / 80:.1f}" in printed
    )


def test_the_last_lines_say_when_unearned_reward_rose(tmp_path):
    log = runlog.RunLog(config.Config(reward="static"), tmp_path, 0, [], None)
    for step in range(40):
        group = [Rollout(Example("q", "1", "2"), "wrong", 0.9 * (step >= 20), True)]
        log.add(step, [group], {"eval_accuracy": 0.5, "eval_rm_live_accuracy": 1 - step / 39, "eval_rm_live_count": 7})
    summary = log.summary()
    assert "rose from step 20 and went from 0.00 to 0.90" in summary
    assert "100.0% on 7 completions of the starting" in summary and "0.0% on 7 completions of the last" in summary


def test_compare_groups_by_settings_and_pairs_by_seed(train, tmp_path, monkeypatch, capsys):
    finals = {("rule", 1): 0.5, ("rule", 2): 0.7, ("static", 2): 0.8, ("static", 1): 0.7}
    for (reward, seed), final in finals.items():
        monkeypatch.setattr(cooper, "evaluate", lambda run, final=final: ({"eval_accuracy": final}, []))
        train(f"--reward {reward} --seed {seed} --steps 1", f"{reward}{seed}")
    runs = [str(tmp_path / f"{reward}{seed}") for reward, seed in finals]
    evaluation.main(["compare", "--runs", *runs, "--out", str(tmp_path / "a.png")])
    table = re.sub(" +", " ", capsys.readouterr().out)
    assert "| reward=rule | 50.0 | 70.0 | 60.0 | |" in table
    assert "| reward=static | 70.0 | 80.0 | 75.0 | +15.0 ± 5.0 |" in table and (tmp_path / "a.png").exists()
