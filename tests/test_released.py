"""The two promises: programs written against a release keep working, and so do the runs that it stored.

released/ was written by commit 6520a8f: its names with their arguments, what `import *` gave, and a two-step run with
its inputs. The folders of later commits have the same; their runs are guarded, with LoRA and an RM of their own. Each
program.py runs on its own release, and must go on running.
"""

import dataclasses
import inspect
import json
import pkgutil
import re
import shutil

import pytest
import torch
import transformers
from conftest import ROOT, run
from safetensors.torch import load_file

import cli
import cooper
import runtime


def lines(name):
    return [line for path in sorted(ROOT.glob(f"tests/released/**/{name}")) for line in path.read_text().splitlines()]


NAMES = lines("names.txt")
COMMANDS = [line for line in NAMES if re.match(r"\w+\.(Config|Collect|Label|Train|Score|Policy|Verifier|Plot)\(", line)]


def look_up(line):
    """The object that a line of names.txt names, and its released arguments."""
    path, _, arguments = line.removesuffix(")").partition("(")
    return pkgutil.resolve_name(path), [argument.partition("=") for argument in arguments.split()]


def test_released_calls_still_bind_with_the_same_defaults():
    for line in NAMES:
        thing, released = look_up(line)
        if "(" not in line:
            continue
        now = inspect.signature(thing).parameters
        names = [name.lstrip("*") for name, *_ in released]
        in_order = [name for name in names if now[name].kind != now[name].KEYWORD_ONLY]
        assert list(now)[: len(in_order)] == in_order, line
        assert all(p.default is not p.empty for p in now.values() if p.name not in names), line
        for p, (_, _, default) in zip(map(now.get, names), released, strict=True):
            assert default in ("", repr(p.default)) or (default == "..." and p.default is not p.empty), (line, p)


@pytest.mark.parametrize("line", lines("star.txt"), ids=lambda line: line.split(":")[0])
def test_released_star_imports_still_give_their_names(line):
    module, _, names = line.partition(":")
    exec(f"from {module} import *", scope := {})
    assert not set(names.split()) - set(scope)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda line: line.split("(")[0])
def test_released_flags_still_parse(command):
    settings, released = look_up(command)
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


@pytest.mark.parametrize("release", [".", "8cdb0ec", "73e56ac"])
def test_a_program_of_each_release_runs(old, release):
    run(f"{release}/program.py", cwd=old.parent, env={"PYTHONPATH": str(ROOT)})


def stored_run(old, release):
    shutil.rmtree(old)
    shutil.copytree(old.with_name(release) / "run", old)
    return json.loads((old / "config.json").read_text())


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stored step was taken on a CPU")
@pytest.mark.parametrize("release", ["8cdb0ec", "73e56ac"])
def test_a_guarded_run_takes_the_step_that_its_release_took_and_notes_the_corrections(old, release, capsys):
    settings = stored_run(old, release)
    cooper.main("--out run --resume --steps 3".split())
    expected = json.loads((old.with_name(release) / "step3.json").read_text())
    taken = runtime.read_log(old / "metrics.jsonl")[-1]
    for key in "reward", "kl", "grad_norm", "rm_loss", "rm_grad_norm":
        assert taken[key] == pytest.approx(expected[key], rel=1e-2), key
    now = json.loads((old / "config.json").read_text())
    assert {key for key in settings if now[key] != settings[key]} == {"steps", "resume"}
    assert now["judge_settles"] == settings.get("judge_settles", False) and now["precision"] == "auto"
    cooper.main("--out run --resume --steps 4".split())
    assert capsys.readouterr().out.count("the mining of negatives have been corrected") == 1


def test_a_run_of_format_2_whose_rule_was_a_function_does_not_go_on_under_the_maths_rule(old):
    stored_run(old, "8cdb0ec")
    rows = runtime.read_log(old / "samples.jsonl")
    graded = [row | {"rule": "correct" if "ok" in row["completion"] else "wrong"} for row in rows]
    runtime.write_log(old / "samples.jsonl", graded)
    with pytest.raises(SystemExit, match="verdicts of --rule have changed"):
        cooper.main("--out run --resume --steps 3".split())
