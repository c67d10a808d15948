"""What the docs promise: their names, their commands, the files to copy, the examples and the wheel."""

import doctest
import importlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from unittest.mock import Mock

import gpu
import memory
import pytest
import torch
from conftest import ROOT, make_model, make_tokenizer, run, write_jsonl
from safetensors.torch import load_file

import cli
import config
import eval as evaluation
import storage
import verify_rm

DOCS = "\n".join(path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
MODULES = [path.stem for path in [*ROOT.glob("*.py"), *ROOT.glob("kernels/*.py")]]
COMMANDS = re.findall(r"^(?:python|torchrun.*?) (cooper|verify_rm|eval)\.py(.*)", DOCS.replace("\\\n", ""), re.M)


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(r.attempted for r in results) > 4 and not any(r.failed for r in results)


def test_what_the_docs_name_exists():
    names = re.findall(rf"`({'|'.join(MODULES)})\.(?!py|json)([\w.]+)", DOCS)
    assert len(names) > 15
    for module, path in names:
        thing = importlib.import_module(module)
        for part in path.split("."):
            thing = getattr(thing, part)
    for path in re.findall(r"\b(?:bench|docs|examples|tests|kernels)/\w+\.\w+", DOCS):
        assert (ROOT / path).exists(), path


def test_the_docs_commands_have_valid_flags():
    assert len(COMMANDS) > 8
    for script, rest in COMMANDS:
        argv = shlex.split(rest, comments=True)
        if script == "cooper":
            config.parse(argv)
        else:
            name = "_Compare" if argv[0] == "compare" else argv[0].title()
            cli.parse_flags(getattr(evaluation if script == "eval" else verify_rm, name), argv[1:])


def test_the_docs_quick_commands_print_what_the_docs_show():
    sessions = re.findall(r"^\$ python (.*)\n((?:[^$`].*\n)+)", DOCS, re.M)
    assert sessions
    for line, shown in sessions:
        assert run(*shlex.split(line)) == shown


def test_the_glossary_has_every_metric(flags, tmp_path):
    run("examples/own_rule.py", *flags, "--out", tmp_path, env={"PYTHONPATH": str(ROOT)})
    logged = {key for row in storage.read_log(tmp_path / "metrics.jsonl") for key in row}
    assert "rm_loss" in logged and not [key for key in logged if f"`{key}`" not in DOCS]


@pytest.mark.parametrize(
    "script, use",
    [
        ("grpo.py", "print(len(grpo.rollout(grpo.LanguageModel.load('{}/policy'), ['1'], 2, grpo.Sampling(2), 0)))"),
        (
            "assistant.py",
            "import random; print(len(assistant.write_negatives(None, [assistant.Example(*'122')], random)))",
        ),
        (
            "verify_rm.py",
            "from verify_rm import *; rm = RewardModel.load('{}/rm'); pair = Example(*'122'), Example(*'123')"
            "; print(contrastive_update(rm, runtime.Learner(rm.model, 1e-5), [pair])['pairs'])",
        ),
    ],
)
def test_a_script_works_with_only_the_files_that_the_docs_list(script, use, assets, tmp_path):
    (row,) = re.findall(rf"^\| `{script}` \| take along: (.*)", DOCS, re.M)
    for name in [script, *re.findall(r"`(\S+)`", row)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if name.endswith("/") else shutil.copy)(ROOT / name, tmp_path / name)
    assert run("-c", f"import {script[:-3]}; {use.format(assets)}", cwd=tmp_path) == "1\n"


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}"])
def test_cooper_in_trl(template, assets, tmp_path):
    model = make_model(initializer_range=0.02)  # made to say "1" and stop, more often than not
    model.model.embed_tokens.weight.data = torch.eye(len(model.lm_head.weight), 16)
    model.lm_head.weight.data[0, 5], model.lm_head.weight.data[5, 11] = 1.5, 1.0
    storage.export(model, make_tokenizer(chat_template=template), tmp_path / "policy")
    problems = write_jsonl(tmp_path / "a.jsonl", [{"question": f"{i} ?", "answer": 1} for i in range(4)])
    inputs = tmp_path / "policy", assets / "rm", problems, tmp_path / "out"
    printed = run(ROOT / "examples/trl_rewards.py", *inputs, cwd=tmp_path)
    assert printed.count("stage 2:") == printed.count("stage 2: {'pairs': 1") == 2  # two steps; none in evaluation
    log = json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())["log_history"][0]
    assert 0 < log["rewards/rm_reward/mean"] < 1
    before, after = (
        load_file(folder / "model.safetensors") for folder in (assets / "rm", tmp_path / "out/reward_model")
    )
    assert (after["score.weight"] - before["score.weight"]).abs().max() > 5e-6


def test_the_gpu_checks_dry_run_without_datasets_or_peers(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['datasets', 'trl', 'liger_kernel']))\n"
        "import torch; torch.use_deterministic_algorithms(True, warn_only=True)"  # unwritten memory then holds NaN
    )
    printed = run("bench/gpu.py", "--dry-run", env={"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(tmp_path)})
    checks = {json.loads(line)["check"] for line in printed.splitlines()}
    assert checks == {"kernel", "loss", "graphs", "sampler", "step", "lora", "memory", "built-in", "done"}


def test_a_failing_gpu_check_hides_no_other(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "CHECKS", {"no such check": None, "kernel": None})
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--dry-run"])
    with pytest.raises(SystemExit, match="True"):
        gpu.main()
    failed, kernel, done = map(json.loads, capsys.readouterr().out.splitlines())
    assert "failed" in failed and "gradient_errors" in kernel and done["failed"] == ["no such check"]


def test_the_memory_meter_on_a_worked_example():
    with memory.on_fake_tensors() as meter:
        x = torch.empty(10**9, requires_grad=True)
        x.exp().view(2, -1).sum().backward()  # x, its exp, and then its gradient
    assert meter.peak == pytest.approx(12e9, rel=1e-6) and meter.alive == pytest.approx(8e9, rel=1e-6)


def test_the_wheel_is_an_ordinary_package(flags, assets, tmp_path):
    run("-m", "build", "--wheel", "--outdir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    top = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert top == {"cooper_rl", "verifier.py"}
    run("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel)
    there = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    for name in {*MODULES, "verifier_math"} - {"verifier"}:  # the user's own files
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not yours')")

    use = "".join(f"import cooper_rl.{path.stem}; " for path in ROOT.glob("*.py"))
    use += "import verifier; from cooper_rl import verify_rm; verify_rm.fit, cooper_rl.runtime.read_log"
    assert run("-c", f"{use}; print(verifier.verify('2', '4/2'))", **there) == "True\n"
    assert run("-m", "verifier", "1", "1", **there).startswith("correct")
    run(tmp_path / "site/bin/cooper", *flags, "--out", "run", **there)
    run("-m", "cooper_rl", "--out", "run", "--resume", "--steps", "4", processes=2, **there)
    collect = f"collect --policy run/policy --data {assets}/problems.jsonl --max-new-tokens 2 --out a.jsonl"
    run("-m", "cooper_rl.verify_rm", *collect.split(), **there)
    assert len(storage.read_log(tmp_path / "a.jsonl")) == 10
    example = shutil.copy(ROOT / "examples/trl_rewards.py", tmp_path / "site")
    inputs = assets / "policy", assets / "rm", assets / "problems.jsonl", "trl"
    assert run(example, *inputs, **there).count("stage 2:") == 2
    assert run("-m", "cooper_rl.eval", "plot", "--help", **there).startswith("usage: python -m cooper_rl.eval plot")


def test_the_build_fails_on_an_import_that_it_cannot_rewrite(monkeypatch):
    monkeypatch.setitem(sys.modules, "hatchling.builders.hooks.plugin.interface", Mock(BuildHookInterface=object))
    in_package = runpy.run_path(str(ROOT / "install/build_hook.py"))["in_package"]
    for source in "import os, data\n", "import grpo_loss\n":
        with pytest.raises(ValueError, match="rewrite"):
            in_package(source, ["data"])


def test_no_file_uses_anothers_underscored_names():
    ours = "|".join([*MODULES, "evaluation", "compare", "reading", "log", "run"])
    for folder in ".", "kernels", "verifier_math", "bench", "examples":
        for path in ROOT.glob(f"{folder}/*.py"):
            text = path.read_text().replace("config._attn_implementation", "")  # that config is transformers'
            assert not re.findall(rf"\b(?:{ours})\._[a-zA-Z]\w*|^from .* import .*\b_[a-zA-Z]\w*", text, re.M), path


def test_run_sh_refuses_an_old_python_before_it_installs_anything(tmp_path):
    shutil.copy(ROOT / "run.sh", tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 0)")
    old = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([tmp_path / "run.sh"], env=old, capture_output=True, text=True)
    assert done.returncode == 1 and "PYTHON=python3.12" in done.stderr and not (tmp_path / ".venv").exists()


def test_the_calls_that_the_docs_show_run(assets):
    snippets = re.findall(r"```python\n(.*?)```", DOCS, re.S)
    assert len(snippets) >= 3
    program = "\n".join(snippets).replace("runs/rm", f"{assets}/rm")
    run("-c", program, env={"PYTHONPATH": str(ROOT / "kernels")})


def test_the_logger_imports_no_trainer():
    assert (
        run("-c", "import runlog, sys; print({'toy', 'grpo', 'verify_rm', 'sampler'} & set(sys.modules))") == "set()\n"
    )
