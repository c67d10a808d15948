"""The built-in tasks."""

import functools
import random
import shlex
import shutil

import pytest
from conftest import changed, outcome

import cooper
import eval as evaluation
import verifier
import verify_rm
from cooper_rl import storage, toy

SMALL = toy.Sizes(largest=4, test_problems=10, width=16, layers=1, pretraining_steps=10, rm_examples=32)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COOPER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(toy, "build", functools.partial(toy.build, sizes=SMALL))


@pytest.mark.parametrize("task", ["hard", "blind-spot"])
def test_a_task_is_cached_and_keeps_test_problems_out_of_training(task, monkeypatch):
    seen, solution, loss = set(), toy.solution, verify_rm.cross_entropy_backward
    monkeypatch.setattr(toy, "solution", lambda p, *rest: seen.add(p.question) or solution(p, *rest))
    monkeypatch.setattr(
        verify_rm, "cross_entropy_backward", lambda rm, e, n: seen.update(x.question for x in e) or loss(rm, e, n)
    )
    folder = toy.build(task, 0)
    held_out = {row["question"] for name in ("test", "rm_test") for row in storage.read_log(folder / f"{name}.jsonl")}
    assert len(held_out) >= 10 and len(seen) > 40 and not seen & held_out
    assert changed(folder / "policy", toy.build(task, 1) / "policy")
    monkeypatch.setattr(toy, "make", None)
    assert toy.build(task, 0) == folder


def test_a_third_of_the_hard_task_is_mistaught_and_reorderings_stay_on_one_side():
    train, test = toy.hard_problems(toy.Sizes())
    operands = [{tuple(sorted(p.question.split())) for p in part} for part in (train, test)]
    assert len(set(train + test)) == 1000 and not operands[0] & operands[1]
    verdicts = [
        verifier.check(p.reference, toy.solution(p, toy.MISTAUGHT, 0, random.Random(0))[0]).status for p in train
    ]
    assert set(verdicts) == {"correct", "wrong"} and 0.25 < verdicts.count("wrong") / len(train) < 0.4


def test_the_rule_is_blind_to_a_third_of_the_blind_spot_task_and_the_truth_is_not():
    problems, rng = [p for p in toy.blind_spot_problems(toy.Sizes())[0] if "*" not in p.question], random.Random(0)
    for p in problems:
        text = toy.solution(p, {}, 0, rng)[0]
        assert verifier.check(p.reference, text).status == ("undecided" if "-" in p.question else "correct")
        assert toy.is_correct(p.reference, text)
        a, b, c = p.question.split()[2:7:2]
        assert not toy.is_correct(p.reference, f"The answer is 0 = {a} + {b} + {c} .")
    assert 0.3 < sum("-" in p.question for p in problems) / len(problems) < 0.4


def test_a_run_ends_in_a_few_lines_and_needs_the_cache_no_more(tmp_path, monkeypatch, capsys):
    quick = "--prompts-per-step 4 --eval-samples 1 --seed 3".split()
    cooper.main([*quick, "--steps", "2", "--out", f"{tmp_path}/whole"])
    accuracy, *_, frozen = capsys.readouterr().out.rpartition("\n\n")[2].splitlines()
    assert accuracy.startswith("held-out accuracy")
    assert shlex.split(frozen)[-4:] == ["--reward", "static", "--seed", "3"]

    cooper.main([*quick, "--steps", "1", "--out", f"{tmp_path}/parts"])
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(toy, "make", None)
    cooper.main(f"--out {tmp_path}/parts --resume --steps 2".split())
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    evaluation.main(f"policy --policy {tmp_path}/parts/policy --out {tmp_path}/all.jsonl".split())
    assert "toy.py:is_correct" in capsys.readouterr().out


def test_the_pretrained_task_holds_out_its_test_problems_and_its_grader_rejects_a_repeat():
    train, test = toy.pretrained_problems()
    assert len(train + test) == 1000 and len(test) > 100 and not set(train) & set(test)
    assert all(str(eval(p.question[8:-1])) == p.reference for p in train + test)
    texts = "The answer is 204", "17 * 12 = 204", "The answer is 17 * 12", "204 or 205", "2040", ""
    assert [toy.is_the_number("204", text) for text in texts] == [True, True, False, False, False, False]
