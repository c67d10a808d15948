"""What a release stored opens whole.

released/ has a two-step run of commit 6520a8f with its inputs, and a folder for each later release. built-in/ has runs
of built-in tasks with their caches, on shrunken models. Each step3.json is the step that the release itself took next.
For the two runs of 6520a8f, whose random draws later changed, it is the step that 4257c9f took.
"""

import hashlib
import json
import shutil

import pytest
import torch
import transformers
from conftest import ROOT
from safetensors.torch import load_file

import cooper
import eval as evaluation
from cooper_rl import config, data, storage
from cooper_rl.reward_model import commands

RELEASES = [".", "8cdb0ec", "73e56ac", "10eb346", "df7b4a6"]


BUILT_IN = ["built-in/6520a8f-sums", "built-in/8cdb0ec-roman", "built-in/73e56ac-blind-spot", "built-in/10eb346-hard"]
BUILT_IN += ["built-in/df7b4a6-hard"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Put a release's run where it was written, as ./run."""
    monkeypatch.chdir(home := shutil.copytree(ROOT / "tests/released", tmp_path / "released"))

    def stored(release, **settings):
        monkeypatch.setenv("COOPER_CACHE", str(home / release))
        if release != ".":
            shutil.rmtree("run")
            shutil.copytree(home / release / "run", "run")
        (home / "run/config.json").write_text(json.dumps(storage.read_json(home / "run/config.json") | settings))
        return home / "run"

    return stored


def go_on(more=""):
    cooper.main(f"--out run --resume {more}".split())


@pytest.mark.parametrize("release", RELEASES + BUILT_IN)
def test_a_run_exports_its_weights_and_goes_on_with_its_own_settings(stored, release):
    run = stored(release)
    settings, before = storage.read_json(run / "config.json"), storage.read_log(run / "metrics.jsonl")
    weights = load_file(run / "policy/model.safetensors")
    evaluation.main("compare --runs run".split())
    shutil.rmtree(run / "policy")
    go_on()
    torch.testing.assert_close(load_file(run / "policy/model.safetensors"), weights)

    go_on("--steps 3")  # from the folder as this version leaves it
    now, metrics = storage.read_json(run / "config.json"), storage.read_log(run / "metrics.jsonl")
    migrated = {"run_format", "task", "sampler", "grading", "rule_sha256", "eval_rule_sha256", "steps", "resume"}
    assert {key for key in settings if now.get(key) != settings[key]} <= migrated and metrics[:2] == before[:2]
    state = load_file(run / "checkpoints/step-00000003/policy.optimizer.safetensors")
    assert {value.item() for name, value in state.items() if name.endswith(":step")} == {3}
    transformers.AutoModelForCausalLM.from_pretrained(run / "policy")
    expected = storage.read_json(run.parent / release / "step3.json")
    assert expected
    for key in {"reward", "kl", "grad_norm", "rm_loss"} & expected.keys() if not torch.cuda.is_available() else ():
        assert metrics[3][key] == pytest.approx(expected[key], rel=1e-2), key


@pytest.mark.parametrize("release", RELEASES + BUILT_IN[-2:])
def test_eval_py_finds_a_runs_held_out_problems(stored, release, tmp_path, monkeypatch):
    run = stored(release)
    monkeypatch.chdir(tmp_path)
    evaluation.main(f"policy --policy {run}/policy --out all.jsonl".split())
    asked, trained = (
        {row["question"] for row in storage.read_log(p)} for p in (tmp_path / "all.jsonl", run / "samples.jsonl")
    )
    assert asked and not asked & trained


@pytest.mark.parametrize("release", [".", "8cdb0ec", "10eb346"])
def test_a_run_still_notices_changed_problems(stored, release):
    file = stored(release).with_name("problems.jsonl")
    file.write_text(file.read_text().replace("3}", "2}"))
    with pytest.raises(SystemExit, match="have changed"):
        go_on()


@pytest.mark.parametrize("release", [".", "8cdb0ec"])
@pytest.mark.parametrize("column", ["context", "body"])  # today one joins the question, and the other is refused
def test_a_run_goes_on_though_its_file_is_read_better(stored, release, column):
    run = stored(release)
    file = run.with_name("problems.jsonl")
    storage.write_log(file, [row | {column: "ok"} for row in storage.read_log(file)])
    go_on("--steps 3")
    assert not any("ok" in row["question"] for row in storage.read_log(run / "samples.jsonl"))


def test_a_run_whose_rule_was_a_function_does_not_go_on_under_the_maths_rule(stored):
    samples = stored("8cdb0ec") / "samples.jsonl"
    rows = [row | {"rule": "correct" if "ok" in row["completion"] else "wrong"} for row in storage.read_log(samples)]
    storage.write_log(samples, rows)
    with pytest.raises(SystemExit, match="verdicts of --rule have changed"):
        go_on("--steps 3")


def test_a_run_does_not_go_on_under_an_edited_grader(stored):
    (stored("10eb346").parent / "10eb346/grader.py").write_text("says_it = lambda reference, completion: True")
    with pytest.raises(SystemExit, match="--eval-rule have changed"):
        go_on("--steps 3")


def test_a_stored_key_is_dropped_and_so_is_the_hash_of_weights_that_had_not_arrived(stored):
    of_nothing = hashlib.sha256().hexdigest()
    saved = config.read_stored(stored("73e56ac", assistant="http://:KEY@host/v1?k=KEY#m", rm_base_sha256=of_nothing))
    assert saved["assistant"] == "http://host/v1#m" and "rm_base_sha256" not in saved


def test_a_retired_task_with_no_cache_names_the_release_that_builds_it(stored):
    shutil.rmtree(stored("built-in/10eb346-hard").parent / "built-in")
    with pytest.raises(SystemExit, match="retired.*10eb346"):
        go_on("--task hard")


def test_collected_and_labelled_files_open(stored):
    home = stored("10eb346").parent
    commands.main("label --data 10eb346/completions.jsonl --out again.jsonl".split())
    assert data.load_examples("10eb346/labelled.jsonl") == data.load_examples(str(home / "again.jsonl"))
