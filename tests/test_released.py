"""The two promises: programs written against a release keep working, and so do the runs that it stored.

released/ was written by commit 6520a8f: its names with their arguments, and a two-step run with its inputs.
"""

import dataclasses
import importlib
import inspect
import json
import shutil

import pytest
import torch
import transformers
from conftest import ROOT
from safetensors.torch import load_file

import cli
import cooper
import runtime

NAMES = (ROOT / "tests/released/names.txt").read_text().splitlines()
COMMANDS = "config.Config", "verify_rm.Collect", "verify_rm.Label", "verify_rm.Train", "verify_rm.Score"
COMMANDS += "eval.Policy", "eval.Verifier", "eval.Plot"


def look_up(line):
    """The object that a line of names.txt names, and its released arguments."""
    path, _, arguments = line.removesuffix(")").partition("(")
    module, *parts = path.split(".")
    thing = importlib.import_module(module)
    for part in parts:
        thing = getattr(thing, part)
    return thing, [argument.partition("=") for argument in arguments.split()]


def test_released_calls_still_bind_with_the_same_defaults():
    for line in NAMES:
        thing, released = look_up(line)
        if "(" not in line:
            continue
        now = list(inspect.signature(thing).parameters.values())
        assert [p.name for p in now[: len(released)]] == [name.lstrip("*") for name, *_ in released], line
        assert all(p.default is not p.empty for p in now[len(released) :]), line
        for p, (_, _, default) in zip(now, released, strict=False):
            assert default in ("", repr(p.default)) or (default == "..." and p.default is not p.empty), (line, p)


@pytest.mark.parametrize("command", COMMANDS)
def test_released_flags_still_parse(command):
    settings, released = look_up(next(line for line in NAMES if line.startswith(command + "(")))
    fields, argv = {field.name: field for field in dataclasses.fields(settings)}, []
    for name, *_ in released:
        value = (fields[name].metadata["choices"] or ["2"])[0]
        argv += [cli.flag(name)] if fields[name].type is bool else [cli.flag(name), value]
    assert list(cli.parse_flags(settings, argv)) == [name for name, *_ in released]


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released", tmp_path / "released"))
    return tmp_path / "released/run"


def test_a_released_run_exports_the_weights_that_it_stored(old):
    stored = {name: load_file(old / name / "model.safetensors") for name in ("policy", "reward_model")}
    for name in stored:
        shutil.rmtree(old / name)
    cooper.main("--out run --resume".split())
    for name, weights in stored.items():
        torch.testing.assert_close(load_file(old / name / "model.safetensors"), weights, rtol=0, atol=0)


def test_a_released_run_goes_on_with_its_own_settings_and_optimizer(old):
    settings, before = json.loads((old / "config.json").read_text()), runtime.read_log(old / "metrics.jsonl")
    for steps in 3, 4:  # the second time from the folder as this version leaves it
        cooper.main(f"--out run --resume --steps {steps}".split())
    now = json.loads((old / "config.json").read_text())
    assert {key for key in settings if now[key] != settings[key]} == {"steps", "resume"} and not now.get("replay")
    metrics = runtime.read_log(old / "metrics.jsonl")
    assert metrics[:2] == before[:2] and [row["step"] for row in metrics] == [0, 1, 2, 3, 4]
    state = load_file(old / "checkpoints/step-00000004/policy.optimizer.safetensors")
    assert {value.item() for name, value in state.items() if name.endswith(":step")} == {4}
    transformers.AutoModelForCausalLM.from_pretrained(old / "policy")


def test_a_released_run_still_notices_changed_problems(old):
    file = old.with_name("problems.jsonl")
    file.write_text(file.read_text().replace("3}", "2}"))
    with pytest.raises(SystemExit, match="have changed"):
        cooper.main("--out run --resume".split())
