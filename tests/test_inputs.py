"""What sets a run's rewards cannot change in silence, and nothing finished is lost when it fails."""

import json
import shutil

import pytest
import torch
import transformers
from conftest import make_rm, write_jsonl
from kill import outcome

import config
import cooper
import runtime
import storage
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


def test_collect_and_label_do_not_mix_rows_of_other_settings(assets, tmp_path):
    (tmp_path / "rule.py").write_text(RULE)
    collect = f"collect --policy {assets}/policy --data {assets}/problems.jsonl --out {tmp_path}/a --max-new-tokens"
    label = f"label --data {tmp_path}/a --out {tmp_path}/b"
    for first, second, flag in [
        (f"{collect} 2", f"{collect} 3", "--max-new-tokens"),
        (label, f"{label} --rule {tmp_path}/rule.py:f", "--rule"),
    ]:
        verify_rm.main(first.split())
        with pytest.raises(SystemExit, match=f"begun with another {flag}"):
            verify_rm.main(second.split())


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


def test_the_best_policy_is_rewound_with_the_run(train, tmp_path, monkeypatch):
    scores = iter([0.1, 0.2, 0.3, 0.9, 0.3, 0.3])
    monkeypatch.setattr(cooper, "evaluate", lambda run: ({"eval_accuracy": next(scores)}, []))
    train("--eval-every 1 --save-every 2")
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000003")
    train("--eval-every 1 --save-every 2 --steps 2 --resume")
    assert json.loads((tmp_path / "run/best_policy/notes.json").read_text())["step"] == 2


def test_repeated_stop_flags_add_up_and_data_needs_a_policy():
    assert config.parse("--stop a --stop b c".split()).stop == ["a", "b", "c"]
    with pytest.raises(ValueError, match="add --policy"):
        cooper.train(config.Config(data="mine.jsonl"))


def test_columns_reach_the_labelled_files(train, assets, tmp_path):
    rows = [{"Task": row["question"], "answer": 1, "completion": "1", "label": 1} for row in LABELLED]
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    metrics = train(f"--data {file} --rm-data {file} --rm-eval-data {file} --replay 2 --columns question=Task")
    assert metrics[0]["eval_rm_count"] == len(rows)


def test_nan_scores_are_an_error():
    rm = make_rm()
    rm.model.score.weight.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="NaN"):
        rm.accuracy([verify_rm.Example("1", "1", "1", True)])


def test_an_adapter_folder_is_refused_with_advice(train, assets, tmp_path):
    (shutil.copytree(assets / "policy", tmp_path / "adapted") / "adapter_config.json").write_text("{}")
    with pytest.raises(SystemExit, match="holds an adapter: merge it"):
        train(f"--policy {tmp_path}/adapted")


def test_a_run_that_cannot_fit_stops_before_it_loads_weights_and_names_flags_that_fit(train, tmp_path, monkeypatch):
    shape = dict(hidden_size=896, intermediate_size=4864, num_hidden_layers=24, num_attention_heads=14)
    transformers.Qwen2Config(**shape, num_key_value_heads=2).save_pretrained(tmp_path / "0.5B")
    monkeypatch.setattr(runtime, "_memory", lambda: 12e9)
    given = f"--policy {tmp_path}/0.5B --reward-model {tmp_path}/0.5B"
    with pytest.raises(SystemExit, match="need at least 1[5-7].*device has 12.0: try --lora 16") as error:
        train(given)
    with pytest.raises(SystemExit, match="cannot load the model"):  # it got as far as the weights, which are not there
        train(given + str(error.value).partition("try")[2])


@pytest.mark.parametrize("precision, dtype", [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_matmuls_run_in_the_precision_asked_for_which_a_run_keeps(train, tmp_path, precision, dtype):
    train(f"--precision {precision} --steps 1")
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: seen.add(output.dtype) if isinstance(module, torch.nn.Linear) else None
    ):
        cooper.main(f"--out {tmp_path}/run --resume --steps 2".split())
    assert seen == {dtype}
