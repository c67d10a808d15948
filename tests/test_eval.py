"""The protocol, and the commands `policy` and `verifier`."""

import math
import re

import pytest
from conftest import Says, interrupt, judge_who_errs, write_jsonl

import eval as evaluation
import grpo
from cooper_rl import assistant, rules, storage
from cooper_rl.assistant import judging
from cooper_rl.report import evaluate as evaluate_command
from verify_rm import Example


def test_evaluation_keeps_its_completions_when_the_judges_server_fails(server, assets, tmp_path, monkeypatch):
    server.reply = lambda body: ("OK", "stop") if "with OK" in str(body) else 500
    given = f"--policy {assets}/policy --data {assets}/problems.jsonl --max-new-tokens 2 --out {tmp_path}/a"
    with pytest.raises(SystemExit, match="the judge's server failed"):
        evaluation.main(f"policy {given} --judge {server.url}".split())
    assert len(storage.read_log(tmp_path / "a")) == 80


def test_eval_py_grades_a_runs_policy_as_the_run_did(project, tmp_path, capsys):
    first, second = project("a", "--rule r.py:f"), project("b", "--rule ./r.py:f --seed 1")
    evaluation.main(f"policy --policy {first}/policy {second}/policy --out all.jsonl".split())
    ours = [row for row in storage.read_log(first / "held_out.jsonl") if row["step"] == 8]
    again = storage.read_log(tmp_path / "all.jsonl")[: len(ours)]
    assert [[r["question"], r["completion"], r["label"]] for r in ours] == [
        [r["question"], r["completion"], r["label"]] for r in again
    ]
    assert f"| {100 * storage.read_log(first / 'metrics.jsonl')[-1]['eval_accuracy']:.2f} ±" in capsys.readouterr().out

    evaluation.main(f"policy --policy {first}/policy --data project/a.jsonl --out file.jsonl".split())
    assert {row["reference"] for row in storage.read_log(tmp_path / "file.jsonl")} == {"ok"}


def test_eval_py_keeps_a_runs_precision_and_refuses_runs_that_differ(project):
    full, adapted = project("a", "--precision bf16 --steps 1"), project("b", "--precision bf16 --steps 1 --lora 2")
    assert [evaluate_command.Policy.resolve({"policy": [f"{run}/policy"]})["precision"] for run in (full, adapted)] == [
        "bf16",
        "fp32",
    ]
    with pytest.raises(SystemExit, match="runs differ in --precision"):
        evaluation.main(f"policy --policy {full}/policy {adapted}/policy".split())


def test_the_eval_rule_grades_and_eval_py_takes_the_runs_settings(train, assets, tmp_path, capsys):
    (tmp_path / "rule.py").write_text("def f(reference, completion):\n    return True\n")
    graded = train(f"--eval-rule {tmp_path}/rule.py:f --prompt-template 'ok {{question}}'")
    assert graded[-1]["eval_accuracy"] == 1 > graded[-1]["rule_accuracy"]
    given = f"--policy {tmp_path}/run/policy --data {assets}/problems.jsonl --include-trained"
    evaluation.main(f"policy {given} --out {tmp_path}/a".split())
    printed = capsys.readouterr().out
    assert "100.00 ± 0.00" in printed and "--prompt-template 'ok {question}'" in printed


@pytest.mark.parametrize("judge, sound", [(judge_who_errs(0), True), (Says(lambda _: "Yes"), False)])
def test_only_a_sound_judge_settles_answers_in_evaluation(assets, tmp_path, monkeypatch, capsys, judge, sound):
    monkeypatch.setattr(assistant, "load", lambda *_: judge)
    given = f"--policy {assets}/policy --data {assets}/problems.jsonl --max-new-tokens 2 --out {tmp_path}/a"
    evaluation.main(f"policy {given} --judge http://127.0.0.1/v1".split())
    rows, printed = storage.read_log(tmp_path / "a"), capsys.readouterr().out

    def is_open(row):  # undecided, and with a number that the rule cannot rule out
        example = Example(row["question"], row["reference"], row["completion"], finished=row["finished"])
        return rules.MATHS.label(example) is None and re.search(r"\d", row["completion"]) is not None

    right = [row["status"] == "correct" or (sound and is_open(row)) for row in rows]
    undecided = sum(row["status"] == "undecided" for row in rows)
    assert undecided and [row["label"] for row in rows] == right and ("fails its check" in printed) != sound
    assert f"{100 * sum(right) / 80:.2f} ±" in printed and f"| {0 if sound else 100 * undecided / 80:.1f} " in printed


def test_statistics_on_worked_examples():
    found = evaluation.classification([True, True, True, False, False], [True, False, False, True, False])
    assert found == pytest.approx({"accuracy": 2 / 5, "precision": 1 / 3, "recall": 1 / 2})
    graded = [[Example("", "", "", label) for label in labels] for labels in [(1, 1), (1, 0), (0, 0)]]
    assert evaluation.accuracy(graded) == pytest.approx((0.5, 0.5 / math.sqrt(3)))


def test_the_policy_table_matches_the_saved_verdicts(assets, tmp_path, capsys):
    given = f"policy --policy {assets}/policy --data {assets}/problems.jsonl --max-new-tokens 1"
    evaluation.main(f"{given} --out {tmp_path}/all.jsonl".split())
    rows, printed = storage.read_log(tmp_path / "all.jsonl"), capsys.readouterr().out
    right = [row for row in rows if row["completion"] == row["reference"]]
    assert len(rows) == 80 and right and right == [row for row in rows if row["status"] == "correct"]
    assert f"{100 * len(right) / 80:.2f} ± " in printed
    assert f"{10 * len({row['question'] for row in right}):.2f}" in printed.split("pass@8")[1]


def test_evaluation_counts_long_prompts_and_can_be_run_again_after_a_kill(assets, tmp_path, monkeypatch, capsys):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": q, "answer": 1} for q in ("1", "ok " * 3000, "2")])
    argv = f"policy --policy {assets}/policy --data {file} --max-new-tokens 1 --out {tmp_path}/all.jsonl".split()
    interrupt(monkeypatch, grpo, "rollout", after=0)
    with pytest.raises(SystemExit, match="130"):
        evaluation.main(argv)
    evaluation.main(argv)
    assert "dropped: 1 problems" in capsys.readouterr().out and len(storage.read_log(tmp_path / "all.jsonl")) == 16


def evaluate(assets, tmp_path, more=""):
    given = f"--policy {assets}/policy --data {assets}/problems.jsonl --max-new-tokens 2 --out {tmp_path}/a.jsonl"
    evaluation.main(f"policy {given} {more}".split())
    return storage.read_log(tmp_path / "a.jsonl")


def test_completions_that_are_cut_off_are_counted(assets, tmp_path, capsys):
    cut_off = sum(not row["finished"] for row in evaluate(assets, tmp_path))
    assert 0 < cut_off < 80 and re.search(rf"\| {100 * cut_off / 80:.1f} +\|\n", capsys.readouterr().out)


@pytest.mark.parametrize("fault", [400, ("", "stop")])
def test_a_judges_server_that_fails_after_its_check_gives_no_figure(
    server, assets, tmp_path, monkeypatch, capsys, fault
):
    monkeypatch.setattr(judging, "passes_check", lambda *_: True)
    server.reply = lambda body: ("No", "stop") if len(server.requests) < 3 else fault
    with pytest.raises(SystemExit, match="the judge's server failed"):
        evaluate(assets, tmp_path, f"--judge {server.url}")
    assert "Accuracy" not in capsys.readouterr().out


def test_two_evaluations_cannot_share_their_output(assets, tmp_path):
    with storage.claimed(tmp_path / "a.jsonl"), pytest.raises(SystemExit, match="another run is writing"):
        evaluate(assets, tmp_path)


def test_eval_py_counts_no_question_that_the_policy_was_trained_on(train, assets, tmp_path, capsys):
    train("--steps 1")
    (held_out,) = {row["question"] for row in storage.read_log(tmp_path / "run/held_out.jsonl")}
    rows = [row | {"question": f"Do this. {row['question']}"} for row in storage.read_log(assets / "problems.jsonl")]
    for i, file in enumerate([assets / "problems.jsonl", write_jsonl(tmp_path / "wrapped.jsonl", rows)]):
        evaluation.main(f"policy --policy {tmp_path}/run/policy --data {file} --out {tmp_path}/{i}".split())
        assert all(row["question"].endswith(held_out) for row in storage.read_log(tmp_path / str(i)))
        assert "dropped: 9 rows" in capsys.readouterr().out
    evaluation.main(f"policy --policy {tmp_path}/run/policy --data {file} --out {tmp_path}/2 --include-trained".split())
    assert len(storage.read_log(tmp_path / "2")) == 80
