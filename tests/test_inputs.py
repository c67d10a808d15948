"""What sets a run's rewards cannot change in silence, and nothing finished is lost when it fails."""

import functools
import json
import random
import re
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from conftest import ROOT, make_model, make_rm, make_tokenizer, write_jsonl
from kill import outcome

import config
import cooper
import data
import runlog
import runtime
import storage
import verifier
import verify_rm

RULE = "def f(reference, completion):\n    return completion == reference\n"
LABELLED = [{"question": "ok " * i, "answer": 1, "completion": f"{i % 2}", "label": i % 2} for i in range(1, 30)]


@pytest.mark.parametrize("flag", ["rule", "eval-rule", "rm-data", "rm-eval-data", "eval-data"])
def test_an_edited_input_is_refused_by_name_until_it_is_allowed(train, tmp_path, flag):
    file = tmp_path / ("rule.py" if "rule" in flag else "a.jsonl")
    file.write_text(RULE) if "rule" in flag else write_jsonl(file, LABELLED)
    same = f"--{flag} {file}{':f' * ('rule' in flag)} --resume" + " --replay 2" * (flag == "rm-data")
    train(f"{same} --steps 1")
    before = outcome(tmp_path / "run")
    file.write_text(file.read_text().replace("==", "!=").replace('"answer": 1', '"answer": 0'))
    with pytest.raises(SystemExit, match=f"--{flag} ha.*--allow-changed") as error:
        train(same)
    assert outcome(tmp_path / "run") == before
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
    assert "the rule has been edited, but gives the same verdicts" in capsys.readouterr().out
    with pytest.raises(ValueError, match="verdicts of --rule have changed"):
        train(functools.partial(says, "is"), 3)
    train(functools.partial(says, "is"), 3, "--allow-changed", "rule")
    train(functools.partial(says, "is"), 4)  # the verdicts from before the change no longer count


def test_an_edit_to_what_the_grader_imports_is_refused(train, tmp_path):
    (tmp_path / "graders_helper.py").write_text(RULE)
    (tmp_path / "grader.py").write_text("from graders_helper import f as g\nf = lambda r, c: g(r, c)\n")
    train(same := f"--eval-rule {tmp_path}/grader.py:f --resume --steps 1")
    (tmp_path / "graders_helper.py").write_text(RULE.replace("==", "!="))
    with pytest.raises(SystemExit, match="--eval-rule have changed"):
        train(same)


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


def test_a_step_that_fails_after_an_update_is_not_saved_as_the_step_before(train, tmp_path, monkeypatch):
    def update(run, *rest, real=cooper.update_reward_model):
        if run.learners["policy"].counts["updates"] == 3:
            raise OSError("half-way")
        return real(run, *rest)

    monkeypatch.setattr(cooper, "update_reward_model", update)
    with pytest.raises(SystemExit, match="half-way"):
        train()
    assert not storage.checkpoints(tmp_path / "run")


def test_a_loop_of_ones_own_may_train_its_rm_and_gets_the_checks_of_train(flags, tmp_path):
    def loop(rule, *more):
        c = config.parse([*flags[:2], *flags[4:], "--rm-samples", "200", "--out", str(tmp_path), *more])
        run = cooper.set_up(c, rule)
        with runlog.opened(c, run.problems, run.learners, run=run) as log:
            log.add(1, *cooper.cooper_step(run, cooper.batch_at(run, 1), random.Random(0)))

    loop(lambda reference, completion: "ok" in completion)
    with pytest.raises(ValueError, match="verdicts of --rule"):
        loop(lambda reference, completion: "is" in completion, "--resume")


def test_a_mistyped_folder_does_not_start_the_built_in_task(tmp_path):
    with pytest.raises(ValueError, match="holds no run to resume"):
        config.parse(f"--out {tmp_path}/typo --resume --rule mine.py:f".split())


def test_an_ablation_by_replace_keeps_its_zeros():
    ablated = replace(config.parse([]), replay=0, mine_negatives=False, std_floor=0.0, judge_settles=False)
    assert ablated == config.parse(["--no-guarded"])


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
    def update_reward_model(run, *arguments, real=cooper.update_reward_model):
        if run.learners["policy"].counts["updates"] == 2:
            raise OSError("the device is gone")
        return real(run, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="the device is gone"):
        patch.setattr(cooper, "update_reward_model", update_reward_model)
        train()
    train("--resume")
    train(out="whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_the_best_policy_is_rewound_with_the_run(train, tmp_path, monkeypatch):
    scores = iter([0.1, 0.2, 0.3, 0.9, 0.3, 0.3])
    monkeypatch.setattr(cooper, "evaluate", lambda run: ({"eval_accuracy": next(scores)}, []))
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
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    metrics = train(f"--data {file} --rm-data {file} --rm-eval-data {file} --replay 2 --columns question=Task")
    assert metrics[0]["eval_rm_count"] == len(rows)


def test_a_bad_row_in_a_named_column_is_no_reason_to_take_another_column(train):
    with pytest.raises(SystemExit, match="line 5: the label 'unsure'"):
        train(f"--rm-eval-data {ROOT}/tests/layouts/two_label_columns.csv --columns label=checked")


def test_nan_scores_are_an_error():
    rm = make_rm()
    rm.model.score.weight.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="NaN"):
        rm.accuracy([verify_rm.Example("1", "1", "1", True)])


def test_an_adapter_folder_is_refused_with_advice(train, assets, tmp_path):
    (shutil.copytree(assets / "policy", tmp_path / "adapted") / "adapter_config.json").write_text("{}")
    with pytest.raises(SystemExit, match="holds an adapter: merge it"):
        train(f"--policy {tmp_path}/adapted")


@pytest.fixture
def half_a_billion(tmp_path):
    """Flags for a model of Qwen2.5-0.5B's shape. It has no weights, so a run gets no further than loading them."""
    shape = dict(hidden_size=896, intermediate_size=4864, num_hidden_layers=24, num_attention_heads=14)
    transformers.Qwen2Config(**shape, num_key_value_heads=2).save_pretrained(tmp_path / "0.5B")
    return f"--policy {tmp_path}/0.5B --reward-model {tmp_path}/0.5B --precision bf16"


def test_a_run_that_cannot_fit_stops_at_once_and_names_flags_that_fit(train, half_a_billion, monkeypatch, capsys):
    monkeypatch.setattr(runtime, "memory", lambda: 12e9)
    with (
        monkeypatch.context() as patch,
        pytest.raises(SystemExit, match="least 1[5-7].*12.0: pip install peft") as error,
    ):
        patch.setitem(sys.modules, "peft", None)
        train(half_a_billion)
    with pytest.raises(SystemExit, match="cannot load the model"):
        train(half_a_billion + str(error.value).partition("try")[2])
    assert "too small" not in capsys.readouterr().out


@pytest.mark.parametrize("card, disk, warning", [(17, 99, "device"), (24, 30, "disk"), (24, 50, None)])
def test_a_run_says_first_what_is_likely_too_small(train, half_a_billion, monkeypatch, capsys, card, disk, warning):
    """bench/memory.py counts 18.9 GB for these settings. Three checkpoints of two such models take 36 GB."""
    monkeypatch.setattr(runtime, "memory", lambda: card * 1e9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk * 1e9))
    with pytest.raises(SystemExit, match="cannot load the model"):
        train(f"{half_a_billion} --activation-checkpointing --micro-batch-tokens 4096 --steps 180")
    assert re.findall(r"the (\w+) is likely too small.* --\w", capsys.readouterr().out) == [warning] * bool(warning)


def test_two_runs_in_one_program_each_keep_their_precision(flags):
    runs = [cooper.set_up(config.parse([*flags, "--precision", name]), verifier.check) for name in ("bf16", "fp32")]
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
        lambda module, _, output: seen.add(output.dtype) if isinstance(module, torch.nn.Linear) else None
    ):
        cooper.main(f"--out {tmp_path}/run --resume --steps 2".split())
    assert seen == {dtype}
