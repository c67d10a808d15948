"""A run that trains its own reward model first, and a task that is not maths."""

import shutil
import sys

import pytest
from conftest import ROOT, Says, changed, interrupt, outcome, with_no_rm, write_jsonl

import cooper
import eval as evaluation
import verifier
import verify_rm
from cooper_rl import storage
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.reward_model import recipe as rm_recipe


@pytest.fixture
def flags(flags):
    return [*with_no_rm(flags), *"--rm-samples 300 --rm-fit-epochs 1 --sample-batch 64".split()]


def test_the_rm_is_trained_first_and_never_on_held_out_problems(train, tmp_path, capsys):
    metrics, folder = train("--guarded"), tmp_path / "run/rm_recipe"
    printed = capsys.readouterr().out
    assert "no better than always guessing the majority class" in printed and "too few correct answers" in printed
    assert "eval_rm_accuracy" in metrics[0] and changed(folder / "model", tmp_path / "run/reward_model")
    assert len({row["question"] for row in storage.read_log(folder / "completions.jsonl")}) == 9


@pytest.mark.parametrize(
    "name, after", [("grpo.rollout", 2), ("cooper_rl.rules.label", 100), ("verify_rm.cross_entropy_backward", 7)]
)
def test_the_recipe_survives_a_kill(train, tmp_path, monkeypatch, name, after):
    monkeypatch.setattr(rm_recipe, "SAVE_EVERY", 3)
    train("--guarded --steps 1", "whole")
    owner, _, function = name.rpartition(".")
    interrupt(monkeypatch, sys.modules[owner], function, after)
    with pytest.raises(SystemExit, match="130"):
        train("--guarded --steps 1", "parts")
    cooper.main(f"--out {tmp_path}/parts --resume".split())
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_given_data_and_a_given_base_are_used(train, assets, tmp_path):
    rows = [{"question": "ok " * i, "answer": 1, "completion": f"{i % 2}", "label": i % 2} for i in range(1, 30)]
    train(f"--rm-base {assets}/rm --rm-data {write_jsonl(tmp_path / 'a.jsonl', rows)} --replay 4")
    assert [path.name for path in tmp_path.glob("run/rm_recipe/[!.]*")] == ["model"]
    assert "question" in verify_rm.RewardModel.load(f"{tmp_path}/run/reward_model").tokenizer.vocab


def test_a_policy_with_no_correct_answer_stops_with_the_cause(train, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": f"{i} ?", "answer": 99} for i in range(4)])
    with pytest.raises(SystemExit, match="too few correct answers to learn from: 0 of"):
        train(f"--data {file}")


@pytest.mark.parametrize("sound, more", [(True, ""), (False, ""), (True, "--no-rm-judge")])
def test_the_assistant_is_the_judge_unless_it_fails_where_the_rule_is_sure(train, tmp_path, monkeypatch, sound, more):
    def reply(prompt):
        said, _, reference = prompt.partition("solution: ")[2].partition("\n\nReference answer: ")
        return "Yes" if not sound or verifier.verify(reference[:1], said) else "No"

    monkeypatch.setattr(assistant, "load", lambda *_: Says(reply))
    train(f"--assistant http://127.0.0.1/v1 --steps 1 --max-new-tokens 2 {more}")
    judged = {row["judge"] for row in storage.read_log(tmp_path / "run/rm_recipe/labelled.jsonl")}
    assert judged == ({True, False} if sound and not more else {None})


def test_a_task_that_is_not_maths_goes_from_a_csv_and_a_rule_file_to_evaluation(
    train, assets, tmp_path, monkeypatch, capsys
):
    file = tmp_path / "words.csv"
    file.write_text("Task,Result\n" + "".join(f"What {a} {b},ok\n" for a in "0123" for b in "0123"))
    rule = shutil.copy(ROOT / "examples/own_rule.py", tmp_path)
    task = f"--data {file} --columns question=Task,reference=Result --rule {rule}:last_word --stop ? --max-new-tokens 2"
    monkeypatch.setattr(assistant, "load", lambda *_: Says(lambda prompt: "is"))
    rm = "--rm-samples 1000 --rm-fit-lr 3e-3 --rm-fit-epochs 5 --rm-lr 1e-3"
    metrics = train(f"--policy {assets}/policy {task} {rm} --assistant http://127.0.0.1/v1 --steps 30")
    assert metrics[0]["eval_accuracy"] < 0.3 and metrics[-1]["eval_accuracy"] > 0.7
    assert {row["source"] for row in storage.read_log(tmp_path / "run/pairs.jsonl")} == {"assistant"}

    evaluation.main(f"policy --policy {tmp_path}/run/best_policy {task} --out {tmp_path}/all.jsonl".split())
    rows = storage.read_log(tmp_path / "all.jsonl")
    assert all(row["label"] == row["completion"].endswith("ok") for row in rows)
    assert sum(row["label"] for row in rows) > 0.7 * len(rows)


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
def test_a_bad_rule_gets_one_line_before_any_work(train, tmp_path, source, message):
    (tmp_path / "rule.py").write_text(source)
    with pytest.raises(SystemExit, match=message) as error:
        train(f"--rule {tmp_path}/rule.py:f")
    assert "\n" not in str(error.value) and not (tmp_path / "run").exists()
