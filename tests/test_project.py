"""What the docs promise: their names, their commands, the files to copy, the examples and the wheel."""

import doctest
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from dataclasses import fields

import pytest
from conftest import ROOT, run

import cli
import config
import eval as evaluation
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
            cli.parse_flags(getattr(evaluation if script == "eval" else verify_rm, argv[0].title()), argv[1:])
    assert not [f.name for f in fields(config.Config) if cli.flag(f.name) not in DOCS]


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
        ("verify_rm.py", "print(len(verify_rm.RewardModel.load('{}/rm').score([verify_rm.Example(*'123')])))"),
    ],
)
def test_a_script_works_with_only_the_files_that_the_docs_list(script, use, assets, tmp_path):
    (row,) = re.findall(rf"^\| `{script}` \| take along: (.*)", DOCS, re.M)
    for name in [script, *re.findall(r"`(\S+\.py)`", row)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    assert run("-c", f"import {script[:-3]}; {use.format(assets)}", cwd=tmp_path) == "1\n"


def test_rewards_in_trl(assets, tmp_path):
    inputs = assets / "policy", assets / "rm", assets / "problems.jsonl", tmp_path
    run("examples/trl_rewards.py", *inputs, env={"PYTHONPATH": str(ROOT)})
    log = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())["log_history"][0]
    assert 0 < log["rewards/rm_reward/mean"] < 1 and "rewards/rule_reward/mean" in log


def test_the_gpu_checks_dry_run_without_datasets_or_peers():
    block = "import sys, runpy; sys.modules.update(dict.fromkeys(['datasets', 'trl', 'liger_kernel']))"
    start = "sys.path.insert(0, 'bench'); runpy.run_path('bench/gpu.py', run_name='__main__')"
    printed = run("-c", f"{block}; {start}", "--dry-run", env={"HF_HUB_OFFLINE": "1"})
    checks = {json.loads(line)["check"] for line in printed.splitlines()}
    assert checks == {"kernel", "loss", "sampler", "step", "done"}


def test_the_wheel(flags, tmp_path):
    run("-m", "build", "--wheel", "--outdir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    top = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert top == {"cooper_rl", "verifier.py"}
    run("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    subprocess.run([*torchrun, tmp_path / "site/bin/cooper", *flags], cwd=tmp_path, env=env, check=True)
    assert list(tmp_path.glob("runs/*/curves.png"))
    assert run("-c", "import verifier; print(verifier.verify('2', '4/2'))", cwd=tmp_path, env=env) == "True\n"
