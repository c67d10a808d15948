"""Defaults, presets and departures from the paper."""

import json

import pytest

import cooper
import eval as evaluation
from cooper_rl import config, storage


def test_defaults_are_those_of_the_authors_example_and_departures_are_listed():
    real = "--policy p --data d --reward-model r --assistant a --no-guarded"
    c = config.parse(real.split())
    assert (c.group_size, c.temperature, c.max_prompt_tokens, c.max_new_tokens) == (16, 1.0, 512, 512)
    assert (c.lr, c.warmup, c.clip, c.beta, c.rm_lr, c.rm_grad_clip) == (1e-6, 20, 0.2, 0.001, 1e-5, 1.0)
    assert (c.rm_fit_lr, c.rm_fit_epochs) == (2e-5, 3)
    assert not (c.threshold or c.std_floor or c.replay or c.mine_negatives or c.level_weight)
    *settings, markers = config.departures(config.parse(f"{real} --std-floor .1 --beta 0".split()))
    assert settings == ["--std-floor 0.1 (not in the paper)", "--beta 0.0 (the authors' example: 0.001)"]
    assert "between the markers" in markers


def test_the_cpu_preset_lists_all_that_is_ours():
    listed = "\n".join(config.departures(config.parse("--preset cpu --data d".split())))
    assert all(
        part in listed for part in ("--std-floor", "--mine-negatives", "--move-references", "no judge", "markers")
    )


def test_a_stored_run_stays_unguarded(train, tmp_path):
    train("--steps 1")
    c = config.parse(f"--out {tmp_path}/run --resume".split())
    assert not (c.guarded or c.std_floor or c.mine_negatives or c.replay or c.level_weight)


def test_with_no_flag_it_is_the_papers_method_on_the_hard_task():
    c = config.parse([])
    assert (c.task, c.reward) == ("hard", "cooper") and not (c.guarded or c.std_floor or c.replay or c.mine_negatives)
    (ours,) = (line for line in config.departures(c) if "not in the paper" in line)
    assert "editing numbers and garbling words" in ours
    assert not config.parse("--task blind-spot --no-guarded".split()).replay
    assert config.parse("--task blind-spot".split()).replay


@pytest.mark.parametrize("settings", [{"group_size": 1}, {"preset": "paper"}])
def test_a_config_that_would_not_mean_what_it_says_is_refused(settings):
    with pytest.raises(ValueError, match="--group-size must be|config.parse"):
        config.Config(**settings)


@pytest.mark.parametrize("name", ["paper", "one-gpu"])
def test_the_presets_ask_for_a_box_and_have_an_assistant(name):
    c = config.parse(["--preset", name])
    assert r"\boxed{}" in c.prompt_template and c.assistant == c.policy and c.guarded == (name == "one-gpu")


def test_a_mistyped_folder_does_not_start_the_built_in_task(tmp_path):
    with pytest.raises(ValueError, match="holds no run to resume"):
        config.parse(f"--out {tmp_path}/typo --resume --rule mine.py:f".split())


def test_the_default_rates_are_higher_unless_given():
    c = config.parse("--policy p --data d --lora 8 --rm-lr 3e-6".split())
    assert (c.lr, c.rm_lr) == (1e-5, 3e-6)


def test_guarded_lets_the_judge_settle_in_new_runs():
    real = "--policy p --data d --assistant a"
    assert (
        config.parse(f"{real} --guarded".split()).judge_settles
        and not config.parse(f"{real} --no-guarded".split()).judge_settles
    )


@pytest.mark.parametrize("flag", ["--guarded", "--preset paper"])
def test_a_resumed_run_refuses_a_flag_that_stands_for_other_settings(train, tmp_path, flag):
    train("--steps 1")
    with pytest.raises(ValueError, match=rf"other settings: {flag.split()[0]} \(was"):
        config.parse(f"--out {tmp_path}/run --resume {flag}".split())


def test_a_setting_that_a_stored_run_lacks_takes_its_default(train, tmp_path, capsys):
    train("--steps 1")
    saved = storage.read_json(file := tmp_path / "run/config.json")
    file.write_text(json.dumps({name: value for name, value in saved.items() if name != "rm_grad_clip"}))
    evaluation.main(f"compare --runs {tmp_path}/run --out {tmp_path}/a.png".split())
    cooper.main(f"--out {tmp_path}/run --resume --steps 2".split())
    assert storage.read_json(file)["rm_grad_clip"] == 1
