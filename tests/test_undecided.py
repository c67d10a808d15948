"""Answers that the rule cannot read: how the RM gets to learn them, and how a user sees the result."""

import random
import re
import runpy

import pytest
from conftest import ROOT, Says, with_no_rm, write_jsonl

import cooper
import eval as evaluation
import verifier
from cooper_rl import config, rules, storage, toy
from cooper_rl import extensions as guards
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.data import problems as data
from cooper_rl.report import metrics
from cooper_rl.reward_model import recipe as rm_recipe
from cooper_rl.rules import Rollout
from cooper_rl.run import log as runlog
from verify_rm import Example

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
    assert rules.verdict(lambda r, c, question: "Argentina" in question, POSITIVE).status == "correct"


@pytest.mark.parametrize("settles, labels", [(False, [True, False, False]), (True, [True, True, False, False])])
def test_a_judge_settles_only_what_the_rule_leaves_undecided(tmp_path, settles, labels):
    texts = ["Buenos Aires", "Buenos Aires is the capital", "It is not Buenos Aires", "Lima", "Quito"]
    judge = Says(lambda prompt: "No" if "Lima" in prompt or "is not B" in prompt else "Yes")
    examples = [Example("q", "Buenos Aires", text) for text in texts]
    rm_recipe.label(tmp_path / "a.jsonl", examples, judge, RULE, 8, judge_settles=settles)
    assert [row["label"] for row in storage.read_log(tmp_path / "a.jsonl")] == labels


@pytest.mark.parametrize(
    "rewrite, cause",
    [(None, "missing"), ("Lima. " * 20, "length"), ("Buenos Aires", "correct"), ("Buenos Aires or Lima", "undecided")],
)
def test_refused_rewrites_are_counted_by_cause(rewrite, cause):
    pairs, refused = cooper.write_negatives(Says(lambda _: rewrite), [POSITIVE], random.Random(0), RULE)
    assert not pairs and [(r.cause, r.rewrite.completion) for r in refused] == [(cause, rewrite or "")] * cooper.TRIES


@pytest.mark.parametrize("verdict, kept", [("No", True), ("Yes", False), (None, False)])
def test_a_rule_that_never_says_false_gets_negatives_only_from_a_trusted_judge(verdict, kept):
    judge = verdict and Says(lambda _: verdict)
    helper = Says(lambda _: "It is Lima.")
    assert bool(cooper.write_negatives(helper, [POSITIVE], random.Random(0), only_yes, judge=judge)[0]) == kept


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


def judge_who_errs(times):
    """Right on whatever the rule decides, but for the first few right answers. It says yes to all the rest."""
    errors = iter(range(times))

    def reply(prompt):
        said, _, reference = prompt.partition("solution: ")[2].partition("\n\nReference answer: ")
        status = verifier.check(reference.split("\n")[0], said).status
        return "No" if status == "wrong" or (status == "correct" and next(errors, -1) >= 0) else "Yes"

    return Says(reply)


@pytest.mark.parametrize("errors, passes", [(2, True), (3, False)])
def test_a_judge_must_know_14_of_16(errors, passes):
    examples = [Example("q", str(i), str(i + wrong)) for i in range(20) for wrong in (0, 1)]
    assert assistant.passes_trial(judge_who_errs(errors), examples, verifier.check) == passes


@pytest.mark.parametrize("judge, sound", [(judge_who_errs(0), True), (Says(lambda _: "Yes"), False)])
def test_only_a_sound_judge_settles_answers_in_evaluation(assets, tmp_path, monkeypatch, capsys, judge, sound):
    monkeypatch.setattr(assistant, "load", lambda *_: judge)
    given = f"--policy {assets}/policy --data {assets}/problems.jsonl --max-new-tokens 2 --out {tmp_path}/a"
    evaluation.main(f"policy {given} --judge http://127.0.0.1/v1".split())
    rows, printed = storage.read_log(tmp_path / "a"), capsys.readouterr().out
    right = [row["status"] == "correct" or (sound and row["status"] == "undecided") for row in rows]
    undecided = sum(row["status"] == "undecided" for row in rows)
    assert undecided and [row["label"] for row in rows] == right and ("fails its trial" in printed) != sound
    assert f"{100 * sum(right) / 80:.2f} ±" in printed and f"{100 * undecided / 80:.1f}" in printed


def test_a_run_passes_judge_settles_on_to_its_labels(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(assistant, "load", lambda *_: judge_who_errs(0))
    given = f"--assistant http://127.0.0.1/v1 --judge-settles --rm-samples 200 --steps 1 --out {tmp_path}"
    cooper.main([*with_no_rm(flags), *given.split()])
    rows = storage.read_log(tmp_path / "rm_recipe/labelled.jsonl")
    assert {row["label"] for row in rows if row["rule"] == "undecided"} == {True}


def test_the_rms_live_accuracy_on_a_worked_example():
    paid = {"1": 0.9, "2": 0.1, "3": 0.2, "{": 0.8, "1 or 2": 0.9}  # right, right, right, wrong, and unknown
    rows = [runlog.graded(Example("q", "1", t), verifier.check, verifier.check) | {"score": paid[t]} for t in paid]
    measured = metrics.of_held_out(rows, "hard")
    assert [measured[f"eval_{key}"] for key in ("accuracy", "rm_live_accuracy", "rm_live_count")] == [0.2, 0.75, 4]


def blamed(reference, text, finished=True, rule=verifier.check):
    """By the alarm, by mining and by labelling, which must agree."""
    example = Example("q", reference, text, finished=finished)
    rollout = Rollout(example, rule(reference, text).status, 1.0, rule is verifier.check)
    mined = guards.mined_pairs([[rollout]], [POSITIVE], None, random.Random(0))
    assert rollout.surely_wrong == bool(mined)
    assert rollout.surely_wrong == (rules.label(example, rule) is False)
    return rollout.surely_wrong


@pytest.mark.parametrize("text", ["{", "<answer></answer>", r"\boxed{40} Wait.", "17 + 17 +", *rules.ANSWER_FREE])
def test_a_completion_with_no_answer_is_surely_wrong(text):
    assert blamed("7", text) and blamed("7", text, finished=False)


@pytest.mark.parametrize(
    "reference, text, finished",
    [
        ("7", "So 7 it must", False),
        ("1000", "So 1,000 it must", True),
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
        (p.reference, toy.solution(p, {}, 0.3, rng)[0]) for p in toy.blind_spot_problems(toy.Recipe())[0] for _ in "ab"
    ]
    unread = [pair for pair in texts if toy.is_correct(*pair) and not verifier.verify(*pair)]
    assert len(unread) > 100 and not any(blamed(*pair) for pair in unread)


def test_no_right_capital_is_blamed():
    for p in data.load_problems(str(ROOT / "examples/capitals.csv"), maths=False):
        for form in "{} is the capital.", "I think {}, of course", "{}!":
            assert not blamed(p.reference, form.format(p.reference), rule=RULE)


@pytest.mark.parametrize(
    "paid, verdict",
    [
        (lambda step: 0.46 + step / 75, "did not stay honest, and the RM may be hacked: it ended at 0.92"),
        (lambda step: 0.9, "did not stay honest"),
        (lambda step: 0.9 * (step < 15), "honest again, after alarms between steps 10 and"),
        (lambda step: 0.05, "stayed honest: it ended at 0.05, of which 0.05 went to wrong answers"),
    ],
)
def test_the_closing_verdict_is_true_of_the_series(tmp_path, paid, verdict):
    log = runlog.RunLog(config.Config(reward="static"), tmp_path, {})
    for step in range(40):
        log.add(step, metrics.Step([[Rollout(Example("q", "42", "{"), "undecided", paid(step))]]))
    assert verdict in metrics.summary(log.metrics, "static")[-1]


def test_compare_groups_by_settings_and_pairs_by_seed(train, tmp_path, monkeypatch, capsys):
    finals = {("rule", 1): 0.5, ("rule", 2): 0.7, ("static", 2): 0.8, ("static", 1): 0.7}
    for (reward, seed), final in finals.items():
        monkeypatch.setattr(metrics, "of_held_out", lambda *_, final=final: {"eval_accuracy": final})
        train(f"--reward {reward} --seed {seed} --steps 1", f"{reward}{seed}")
    runs = [str(tmp_path / f"{reward}{seed}") for reward, seed in finals]
    evaluation.main(["compare", "--runs", *runs, "--out", str(tmp_path / "a.png")])
    table = re.sub(" +", " ", capsys.readouterr().out)
    assert "| rule1, rule2 | 50.0 | 70.0 | 60.0 | |" in table
    assert "| static2, static1 | 70.0 | 80.0 | 75.0 | +15.0 ± 5.0 |" in table and (tmp_path / "a.png").exists()
    assert "rule1, rule2: reward=rule" in table


def compared(capsys, folder, *names):
    capsys.readouterr()
    evaluation.main(["compare", "--runs", *(str(folder / name) for name in names), "--out", f"{folder}/{names[1]}.png"])
    return re.sub(" +", " ", capsys.readouterr().out)


def test_compare_gives_twin_runs_a_row_each_with_the_start_and_the_held_out_size(train, tmp_path, capsys):
    start = [train("--steps 1 --group-size 32", name)[0]["eval_accuracy"] for name in "ab"][0]
    table = compared(capsys, tmp_path, "a", "b")
    assert "| a |" in table and "| b |" in table and f"| {100 * start:.1f} | 1 |" in table
    assert "warning" not in table


def test_compare_says_what_else_may_explain_a_gap(train, flags, assets, tmp_path, capsys):
    (tmp_path / "rule.py").write_text("def f(reference, completion):\n    return False\n")
    train("--steps 1", "a")
    for more, warning in [
        (f"--eval-rule {tmp_path}/rule.py:f", "differ in their grader"),
        (f"--eval-data {write_jsonl(tmp_path / 'p', [{'question': 'ok', 'answer': 1}])}", "differ in their held-out"),
        (f"--rule {tmp_path}/rule.py:f", "(?s)differ in their .*rule, which.*was not Cooper"),
    ]:
        train(f"--steps 1 {more}", name := more.split()[0][2:])
        assert re.search(warning, compared(capsys, tmp_path, "a", name))
    for word in "ok", "is":  # the rule's source is the same
        c = config.parse([*flags, "--steps", "1", "--out", str(tmp_path / word)])
        cooper.train(c, lambda reference, completion, word=word: word in completion)
    assert "rule, which may explain" in compared(capsys, tmp_path, "ok", "is")
