"""What sets a run's rewards cannot change in silence, and nothing finished is lost when it fails."""

import functools
import json
import random
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from conftest import ROOT, contents, make_model, make_rm, make_tokenizer, outcome, write_jsonl

import cooper
import eval as evaluation
import verifier
import verify_rm
from cooper_rl import config, storage
from cooper_rl.data import problems as data
from cooper_rl.models import loading as models
from cooper_rl.report import metrics
from cooper_rl.reward_model import commands as rm_commands
from cooper_rl.run import prepare

RULE = "def f(reference, completion):\n    return completion == reference\n"
LABELLED = [{"question": "ok " * i, "answer": 1, "completion": f"{i % 2}", "label": i % 2} for i in range(1, 30)]


@pytest.mark.parametrize("flag", ["rule", "eval-rule", "rm-data", "rm-eval-data", "eval-data"])
def test_an_edited_input_is_refused_by_name_until_it_is_allowed(train, tmp_path, flag):
    file = tmp_path / ("rule.py" if "rule" in flag else "a.jsonl")
    file.write_text(RULE) if "rule" in flag else write_jsonl(file, LABELLED)
    same = f"--{flag} {file}{':f' * ('rule' in flag)} --resume" + " --replay 2" * (flag == "rm-data")
    train(f"{same} --steps 1")
    before = contents(tmp_path / "run")
    file.write_text(file.read_text().replace("==", "!=").replace('"answer": 1', '"answer": 0'))
    with pytest.raises(SystemExit, match=f"--{flag} ha.*--allow-changed") as error:
        train(same)
    assert contents(tmp_path / "run") == before
    assert len(train(same + str(error.value).rpartition("add")[2])) == 4


def test_a_run_that_a_program_gave_its_rule_does_not_resume_under_the_maths_rule(flags, tmp_path):
    cooper.train(config.parse([*flags, "--out", str(tmp_path)]), lambda reference, completion: "ok" in completion)
    with pytest.raises(SystemExit, match="--rule"):
        cooper.main(f"--out {tmp_path} --resume --steps 4".split())


def test_a_resumed_run_never_trains_its_frozen_rm_again(flags, tmp_path):
    given = f"--reward static --rm-data {write_jsonl(tmp_path / 'a.jsonl', LABELLED)} --out {tmp_path}/run"
    cooper.main([*flags[:2], *flags[4:], *given.split()])
    shutil.rmtree(tmp_path / "run/rm_recipe")
    with pytest.raises(SystemExit, match="rm_recipe is gone"):
        cooper.main(f"--out {tmp_path}/run --resume --steps 4".split())


def test_a_rule_is_told_by_what_it_does(flags, tmp_path, capsys):
    def says(word, reference, completion):
        return word in completion

    def train(rule, steps, *more):
        cooper.train(config.parse([*flags, "--out", str(tmp_path), "--resume", "--steps", str(steps), *more]), rule)

    train(functools.partial(says, "ok"), 1)
    train(lambda reference, completion: completion.count("ok") > 0, 2)
    with pytest.raises(ValueError, match="verdicts of --rule have changed"):
        train(functools.partial(says, "is"), 3)
    train(functools.partial(says, "is"), 3, "--allow-changed", "rule")
    train(functools.partial(says, "is"), 4)  # the verdicts from before the change no longer count


def test_an_edit_to_what_the_grader_imports_is_refused_or_regrades_the_whole_run(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "constants", constants := SimpleNamespace(LENIENT=False))
    (tmp_path / "grader.py").write_text("from constants import LENIENT\nf = lambda r, c: LENIENT or r == c\n")
    assert train(same := f"--eval-rule {tmp_path}/grader.py:f --resume --eval-every 1")[0]["eval_accuracy"] < 1
    constants.LENIENT = True
    with pytest.raises(SystemExit, match="--eval-rule have changed"):
        train(f"{same} --steps 4")
    assert [row["eval_accuracy"] for row in train(f"{same} --steps 4 --allow-changed eval-rule")] == [1] * 5
    assert json.loads((tmp_path / "run/best_policy/notes.json").read_text())["eval_accuracy"] == 1
    train(f"{same} --steps 5")


def test_an_edit_to_the_verifier_is_refused(train, monkeypatch):
    train("--steps 1")
    monkeypatch.setattr(verifier, "same_answer", lambda reference, answer: True)
    with pytest.raises(SystemExit, match="verdicts of --rule have changed"):
        train("--resume")


def test_an_edit_that_only_a_held_out_completion_shows_is_refused(train, tmp_path):
    (rule := tmp_path / "rule.py").write_text("def f(r, c, question):\n    return r == c\n")
    train(same := f"--rule {rule}:f --resume")
    held_out = storage.read_log(tmp_path / "run/held_out.jsonl")[0]["question"]
    rule.write_text(f"def f(r, c, question):\n    return r == c or question == {held_out!r}\n")
    with pytest.raises(SystemExit, match="verdicts of --rule have changed"):
        train(f"{same} --steps 4")


def test_an_unchanged_run_resumes_from_another_folder_and_under_an_erratic_rule(flags, assets, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(assets, tmp_path / "project"))
    (tmp_path / "project/coin.py").write_text(
        "import random\ncoin = random.Random()\nf = lambda r, c: coin.random() < 0.5"
    )
    cooper.main([*(flag.replace(f"{assets}/", "") for flag in flags), "--rule", "coin.py:f", "--out", "run"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").rename("moved")
    cooper.main("--out moved/run --resume --steps 4".split())
    assert storage.checkpoints(tmp_path / "moved/run")[-1].name == "step-00000004"


def test_corrected_held_out_references_are_refused_or_applied_to_the_whole_run(train, tmp_path):
    rows = [{"question": "ok " * i, "answer": 1} for i in range(1, 21)]
    same = f"--data {write_jsonl(tmp_path / 'a.jsonl', rows)} --resume --eval-samples 64"
    assert train(same)[0]["eval_accuracy"] > 0
    held_out = {row["question"] for row in storage.read_log(tmp_path / "run/held_out.jsonl")}
    write_jsonl(
        tmp_path / "a.jsonl", [row | {"answer": 7} if row["question"].strip() in held_out else row for row in rows]
    )
    with pytest.raises(SystemExit, match="problems in --data have changed"):
        train(same)
    log = train(f"{same} --allow-changed data")
    assert log[0]["eval_accuracy"] == log[-1]["eval_accuracy"] == 0


def test_a_run_that_downloads_its_rm_base_resumes(flags, assets, tmp_path, monkeypatch):
    weights = shutil.copytree(assets / "rm", tmp_path / "hub") / "model.safetensors"
    weights.unlink()  # as in the hub's cache, where only the config has arrived

    def download(name, *rest, real=models.reward_model, **named):
        shutil.copy(assets / "rm/model.safetensors", weights)
        return real(name, *rest, **named)

    monkeypatch.setattr(models, "reward_model", download)
    given = f"--rm-base {tmp_path}/hub --rm-data {write_jsonl(tmp_path / 'a.jsonl', LABELLED)} --out {tmp_path}/run"
    cooper.main([*flags[:2], *flags[4:], *given.split(), "--steps", "1"])
    cooper.main(f"--out {tmp_path}/run --resume --steps 2".split())
    assert config.stored(tmp_path / "run")["rm_base_sha256"] == models.fingerprint(f"{assets}/rm")


def test_a_resumed_run_keeps_its_rows_though_its_file_is_read_better(train, tmp_path, monkeypatch):
    train("--steps 1")
    monkeypatch.setattr(data, "load_problems", lambda *_, **__: [data.Problem(str(i), "0") for i in range(9)])
    train("--resume")
    assert all("What" in row["question"] for row in storage.read_log(tmp_path / "run/samples.jsonl"))


def test_changed_data_keep_their_held_out_problems(train, tmp_path):
    rows = [{"question": "ok " * i, "answer": 1} for i in range(1, 61)]
    train(same := f"--data {write_jsonl(tmp_path / 'a.jsonl', rows)} --resume --steps 1")
    write_jsonl(tmp_path / "a.jsonl", rows[1:])
    train(f"{same} --allow-changed data")
    first, second = (storage.read_log(path)[0] for path in tmp_path.glob("run/inputs-*.json"))
    assert first["eval_data"] == second["eval_data"] and first["data"] != second["data"]


def test_a_loop_of_ones_own_resumes_and_gets_the_checks_of_train(flags, tmp_path):
    def loop(rule, steps):
        c = config.parse([*flags, "--out", str(tmp_path), "--resume", "--steps", str(steps)])
        with prepare.opened(c, rule) as (run, log):
            for step in log.steps():
                log.add(step, cooper.cooper_step(run, cooper.batch_at(run, step), random.Random(step)))
                log.save_checkpoint()
        return [row["step"] for row in log.metrics]

    assert [loop(lambda reference, completion: "ok" in completion, steps) for steps in (1, 2)] == [[1], [1, 2]]
    with pytest.raises(ValueError, match="verdicts of --rule"):
        loop(lambda reference, completion: "ok" not in completion, 3)


def test_a_mistyped_folder_does_not_start_the_built_in_task(tmp_path):
    with pytest.raises(ValueError, match="holds no run to resume"):
        config.parse(f"--out {tmp_path}/typo --resume --rule mine.py:f".split())


@pytest.mark.parametrize("failure", ["1 / 0", "__import__('sys').exit()"])
def test_a_rule_that_fails_in_mid_run_costs_no_finished_step(train, tmp_path, failure):
    metrics = tmp_path / "run/metrics.jsonl"
    fails = f"os.path.exists('{metrics}') and len(open('{metrics}').readlines()) == 3 and not os.path.exists('{tmp_path}/ok')"  # noqa: E501
    (tmp_path / "rule.py").write_text(f"import os\ndef f(r, c):\n    return {failure} if {fails} else r == c\n")
    with pytest.raises(SystemExit, match="(?s)the rule failed.*Continue with"):
        train(same := f"--rule {tmp_path}/rule.py:f --resume")
    assert storage.checkpoints(tmp_path / "run")[-1].name == "step-00000002"
    (tmp_path / "ok").touch()
    train(same)
    train(same, "whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_failure_between_the_two_stages_saves_no_half_step(train, tmp_path, monkeypatch):
    def update(*arguments, real=verify_rm.contrastive_update):
        if len(storage.read_log(tmp_path / "run/metrics.jsonl")) == 2:
            raise OSError("the device is gone")
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="the device is gone"):
        patch.setattr(verify_rm, "contrastive_update", update)
        train()
    train("--resume")
    train(out="whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_the_best_policy_is_rewound_with_the_run(train, tmp_path, monkeypatch):
    scores = iter([0.1, 0.2, 0.3, 0.9, 0.3, 0.3])
    monkeypatch.setattr(metrics, "of_held_out", lambda *_: {"eval_accuracy": next(scores)})
    train("--eval-every 1 --save-every 2")
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000003")
    train("--eval-every 1 --save-every 2 --steps 2 --resume")
    assert json.loads((tmp_path / "run/best_policy/notes.json").read_text())["step"] == 2


def test_repeated_stop_flags_add_up_and_data_needs_a_policy():
    assert config.parse("--stop a --stop b c".split()).stop == ["a", "b", "c"]
    assert config.parse("--columns question=a --columns label=b".split()).columns == "question=a,label=b"
    with pytest.raises(ValueError, match="add --policy"):
        cooper.train(config.Config(data="mine.jsonl"))


def test_columns_reach_the_labelled_files(train, assets, tmp_path):
    rows = [{"Task": row["question"], "answer": 1, "completion": "1", "label": 1} for row in LABELLED]
    file, usual = write_jsonl(tmp_path / "a.jsonl", rows), write_jsonl(tmp_path / "b.jsonl", LABELLED[:5])
    log = train(f"--data {file} --rm-data {file} --rm-eval-data {usual} --replay 2 --columns question=Task")
    assert log[0]["eval_rm_count"] == 5
    with pytest.raises(SystemExit, match="no column chekced"):
        train(f"--rm-eval-data {usual} --columns label=chekced", "typo")


def test_a_bad_row_in_a_named_column_is_no_reason_to_take_another_column(train):
    with pytest.raises(SystemExit, match="line 5: the label 'unsure'"):
        train(f"--rm-eval-data {ROOT}/tests/layouts/two_label_columns.csv --columns label=checked")


def test_nan_scores_are_an_error():
    rm = make_rm()
    rm.model.score.weight.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="NaN"):
        rm.score([verify_rm.Example("1", "1", "1", True)])


def test_an_adapter_folder_is_refused_with_advice(train, assets, tmp_path):
    (shutil.copytree(assets / "policy", tmp_path / "adapted") / "adapter_config.json").write_text("{}")
    with pytest.raises(SystemExit, match="holds an adapter: merge it"):
        train(f"--policy {tmp_path}/adapted")


def test_a_model_with_no_text_only_class_is_refused_with_the_cause(train, tmp_path):
    transformers.Mistral3Config().save_pretrained(tmp_path / "vision")
    with pytest.raises(SystemExit, match="no class for it in this role"):
        train(f"--policy {tmp_path}/vision")


def test_two_runs_in_one_program_each_keep_their_precision(set_up):
    runs = [set_up(f"--precision {name}", name) for name in ("bf16", "fp32")]
    for run, dtype in zip(runs, [torch.bfloat16, torch.float32], strict=True):
        seen = set()
        for layer in run.policy.model.lm_head, run.reference.model.model.layers[0].mlp, run.rm.model.score:
            layer.register_forward_hook(lambda _, __, output, seen=seen: seen.add(output.dtype))
        cooper.cooper_step(run, cooper.batch_at(run, 1), random.Random(0))
        assert seen == {dtype}


def test_the_plain_update_recomputes_a_sliding_window_model(train, tmp_path):
    storage.export(make_model("mistral", sliding_window=3), make_tokenizer(), tmp_path / "sliding")
    assert train(f"--policy {tmp_path}/sliding --plain-update --activation-checkpointing --steps 1")[1]["grad_norm"]


@pytest.mark.parametrize("precision, dtype", [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_matmuls_run_in_the_precision_asked_for_which_a_run_keeps(train, tmp_path, precision, dtype):
    train(f"--precision {precision} --steps 1")
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: (
            seen.add(output.dtype) if isinstance(module, torch.nn.Linear) and torch.is_grad_enabled() else None
        )
    ):
        cooper.main(f"--out {tmp_path}/run --resume --steps 2".split())
    assert seen == {dtype}


# ---- What is held out


def test_a_retyped_question_stays_on_one_side_and_trains_neither_model(set_up, tmp_path):
    forms = "What is {} - 2?", "what is  {}-2 !", "WHAT IS {} - 2", "What is {} + 2?"
    rows = [
        {"question": form.format(i), "answer": 1, "completion": "1", "label": 1} for i in range(50) for form in forms
    ]
    file, for_rm = write_jsonl(tmp_path / "a.jsonl", rows), write_jsonl(tmp_path / "b.jsonl", rows[1:20:4])
    run = set_up(f"--data {file} --rm-data {file} --rm-eval-data {for_rm} --replay 2")

    def sums(rows):
        return {re.search(r"\d+[-+]2", row.question.replace(" ", ""))[0] for row in rows}

    held_out = sums(run.held_out + run.rm_held_out)
    assert len(sums(run.held_out)) == 10 and not held_out & sums(run.problems + run.labelled)
    assert len(held_out | sums(run.problems)) == 100


def test_a_question_that_trained_the_given_rm_is_not_held_out(set_up, assets, tmp_path):
    seen, file = write_jsonl(tmp_path / "seen.jsonl", LABELLED[:25]), write_jsonl(tmp_path / "all.jsonl", LABELLED)
    rm_commands.main(f"train --data {seen} --model {assets}/rm --validation 0 --out {tmp_path}/rm".split())
    held_out = set_up(f"--data {file} --reward-model {tmp_path}/rm").held_out
    assert len(held_out) == 3 and all(p.question.count("ok") > 25 for p in held_out)


@pytest.fixture
def project(assets, tmp_path, monkeypatch):
    """Trains runs with their own columns, prompt and rule, all named by relative paths, and then leaves the folder."""
    (home := tmp_path / "project").mkdir()
    (home / "r.py").write_text("def f(reference, completion):\n    return reference in completion\n")
    write_jsonl(home / "a.jsonl", [{"Task": "1 " * i, "Result": "ok", "answer": 0} for i in range(1, 41)])

    def train(name, more):
        monkeypatch.chdir(home)
        given = f"--policy {assets}/policy --reward rule --data a.jsonl --columns question=Task,reference=Result"
        given += f" --steps 8 --prompts-per-step 4 --max-new-tokens 2 --lr 1e-2 --warmup 0 --out {name} {more}"
        cooper.main([*given.split(), "--prompt-template", "What {question}"])
        monkeypatch.chdir(tmp_path)
        return home / name

    return train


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
    assert [evaluation.Policy.settle({"policy": [f"{run}/policy"]})["precision"] for run in (full, adapted)] == [
        "bf16",
        "fp32",
    ]
    with pytest.raises(SystemExit, match="runs differ in --precision"):
        evaluation.main(f"policy --policy {full}/policy {adapted}/policy".split())
