"""What the docs promise: their names, their commands, the files to copy, the examples and the wheel."""

import doctest
import importlib
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import gpu
import memory
import pytest
import stand_ins
import torch
from conftest import ROOT, make_model, make_tokenizer, run, write_jsonl
from safetensors.torch import load_file

from cooper_rl import cli, config, storage
from cooper_rl.report import compare, evaluate, hacks
from cooper_rl.reward_model import commands
from cooper_rl.run import preflight, provenance

DOCS = "\n".join(path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
POINTERS = {ROOT / "cooper_rl/cooper.py", ROOT / "cooper_rl/eval.py"}  # in the wheel, the scripts take these places
FILES = sorted({*ROOT.glob("*.py"), *ROOT.glob("kernels/*.py"), *ROOT.glob("cooper_rl/**/*.py")} - POINTERS)
# Each module's import name, by the name that the docs use.
MODULES = {
    path.parent.name if path.stem == "__init__" else path.stem: ".".join(path.relative_to(ROOT).with_suffix("").parts)
    .removeprefix("kernels.")
    .removesuffix(".__init__")
    for path in FILES
    if path.stem != "__main__"
}
COMMANDS = re.findall(r"^(?:python|torchrun.*?) (cooper|verify_rm|eval)\.py(.*)", DOCS.replace("\\\n", ""), re.M)


def test_the_walkthroughs_links_lead_to_the_functions_that_they_name():
    links = re.findall(r"\[`[\w.]*?(\w+)`\]\(\.\./([\w/]+\.py)#L(\d+)\)", DOCS)
    assert len(links) > 8
    for name, path, line in links:
        assert f"def {name}(" in (ROOT / path).read_text().splitlines()[int(line) - 1], name


@pytest.mark.slow
def test_the_package_runs_from_a_checkout():
    assert "--reward" in run("-m", "cooper_rl", "--help")


def test_docstring_examples():
    results = [
        doctest.testmod(importlib.import_module(name)) for name in [*MODULES.values(), "verifier_math.languages"]
    ]
    assert sum(r.attempted for r in results) > 4 and not any(r.failed for r in results)


def test_what_the_docs_name_exists():
    names = re.findall(rf"`({'|'.join(MODULES)})\.(?!py|json)([\w.]+)", DOCS)
    assert len(names) > 15
    for module, path in names:
        thing = importlib.import_module(MODULES[module])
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
            modules = [evaluate, compare, hacks] if script == "eval" else [commands]
            (settings,) = {getattr(module, argv[0].title(), None) for module in modules} - {None}
            cli.parse_flags(settings, argv[1:])


def test_the_docs_quick_commands_print_what_the_docs_show():
    sessions = re.findall(r"^\$ python (.*)\n((?:[^$`].*\n)+)", DOCS, re.M)
    assert sessions
    for line, shown in sessions:
        assert run(*shlex.split(line)) == shown


def test_the_glossary_has_every_metric(flags, tmp_path):
    run("examples/own_rule.py", *flags, "--out", tmp_path, env={"PYTHONPATH": str(ROOT)})
    logged = {key for row in storage.read_log(tmp_path / "metrics.jsonl") for key in row}
    assert "rm_loss" in logged and not [key for key in logged if f"`{key}`" not in DOCS]


def snippet(heading, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", DOCS.partition(f"## {heading}\n")[2].partition("\n## ")[0], re.S)


@pytest.mark.parametrize(
    "heading, files",
    [
        ("All of Cooper", ["cooper.py", "grpo.py", "verify_rm.py", "verifier.py", "verifier_math", "kernels"]),
        ("The verifier", ["verifier.py", "verifier_math"]),
        ("The reward model", ["verify_rm.py"]),
        ("GRPO", ["grpo.py", "kernels"]),
        ("GRPO", ["grpo.py", "kernels/grpo_loss.py"]),
        ("The fused loss", ["kernels/grpo_loss.py"]),
    ],
)
@pytest.mark.slow
def test_a_piece_works_in_an_empty_folder(heading, files, assets, tmp_path):
    for name in files:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / Path(name).name)
    (program,) = snippet(heading)
    program = program.replace("runs/rm", f"{assets}/rm").replace(
        "HuggingFaceTB/SmolLM2-135M-Instruct", f"{assets}/policy"
    )
    run("-c", f"{program}\nimport sys; assert 'cooper_rl' not in sys.modules", cwd=tmp_path)


EDITED = """
import torch, grpo, grpo_loss
lm = grpo.LanguageModel.load({policy!r})
group = grpo.Group([1, 4], [[5, 6, 0], [7, 0]], [], [])
grpo_loss.CPU_CHUNK = 2  # shorter than a completion

class Shift:  # an optimizer that moves the weights a fixed way, so that the second update is off-policy
    def __init__(self, sign): self.sign = sign
    def zero_grad(self): lm.model.zero_grad()
    def step(self):
        hidden = lm.outputs([grpo.Sample([1, 4], [5], 0)])[0].detach()
        lm.model.lm_head.weight.data[5] += self.sign * 0.05 * hidden
        self.sign *= -1

def logprobs():
    rows = [grpo.Sample(group.prompt, ids, 0) for ids in group.completions]
    return [lm.logits(row).double().log_softmax(-1)[range(len(row.completion)), row.completion] for row in rows]

work = [group], torch.ones(1, 2), grpo.Objective(beta=0)
losses = [grpo.plain_update(lm, None, Shift(1), *work, 2), grpo.update_policy(lm, None, Shift(1), *work, 64, 2)]
old = logprobs()
Shift(1).step()
print([[(new - was).tolist() for new, was in zip(logprobs(), old)], [stats["loss"] for stats in losses]])
"""


@pytest.mark.parametrize("edit", [0, 1], ids=["higher upper clip", "ratio of the sequence"])
@pytest.mark.slow
def test_the_docs_edits_to_the_loss_take_effect_in_both_updates(edit, assets, tmp_path):
    removed, added = (
        [line[1:] for line in snippet("Changing the loss", "diff")[edit].splitlines() if line[0] == sign]
        for sign in "-+"
    )
    source = (ROOT / "kernels/grpo_loss.py").read_text()
    assert source.count(*removed) == 1
    (tmp_path / "grpo_loss.py").write_text(source.replace(*removed, "\n".join(added)))
    shutil.copy(ROOT / "grpo.py", tmp_path)
    printed = run("-c", EDITED.format(policy=f"{assets}/policy"), cwd=tmp_path, env={"TRITON_INTERPRET": "1"})
    log_ratios, losses = json.loads(printed)

    def loss(upper, whole):  # the mean of two updates, the first of which has ratios of 1
        ratios = [math.exp(sum(row) / len(row) if whole else x) for row in log_ratios for x in row]
        return -(1 + sum(min(ratio, upper) for ratio in ratios) / 5) / 2

    expected = loss(1.2, True) if edit else loss(1.28, False)
    assert losses == pytest.approx([expected] * 2, abs=1e-5) and abs(expected - loss(1.2, False)) > 1e-3


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment in which the built wheel is installed."""
    folder = tmp_path_factory.mktemp("wheel")
    run("-m", "build", "--wheel", "--outdir", folder)
    run("-m", "pip", "install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl"))
    return {"PYTHONPATH": str(folder / "site")}


def test_cooper_in_trl(installed, assets, tmp_path):
    model = make_model(initializer_range=0.02)  # made to say "1" and stop, more often than not
    model.model.embed_tokens.weight.data = torch.eye(len(model.lm_head.weight), 16)
    model.lm_head.weight.data[0, 5], model.lm_head.weight.data[5, 11] = 1.5, 1.0
    storage.export(model, make_tokenizer(chat_template="{{ messages[0].content }}"), tmp_path / "policy")
    problems = write_jsonl(tmp_path / "a.jsonl", [{"question": f"{i} ?", "answer": 1} for i in range(20)])
    inputs = tmp_path / "policy", assets / "rm", problems, tmp_path / "out"
    printed = run(ROOT / "examples/trl_rewards.py", *inputs, cwd=tmp_path, env=installed)
    assert printed.count("stage 2:") == printed.count("stage 2: {'pairs': ") == 2  # two steps; none in evaluation
    assert min(map(int, re.findall(r"'pairs': (\d+)", printed))) >= 8
    log = json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())["log_history"][0]
    assert 0 < log["rewards/rm_reward/mean"] < 1
    before, after = (
        load_file(folder / "model.safetensors") for folder in (assets / "rm", tmp_path / "out/reward_model")
    )
    assert (after["score.weight"] - before["score.weight"]).abs().max() > 5e-6


@pytest.mark.slow
def test_the_gpu_checks_dry_run_without_datasets_or_peers(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['datasets', 'trl', 'liger_kernel']))\n"
        "import torch; torch.use_deterministic_algorithms(True, warn_only=True)"  # unwritten memory then holds NaN
    )
    printed = run("bench/gpu.py", "--dry-run", env={"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(tmp_path)})
    checks = {json.loads(line)["check"] for line in printed.splitlines()}
    assert checks == {"kernel", "loss", "graphs", "sampler", "step", "lora", "memory", "built-in", "done"}


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_memory_benchmark_goes_through_a_run_that_fits_its_own_rm(assets, monkeypatch):
    flags = f"--policy {assets}/policy --prompts-per-step 8 --group-size 4 --sample-batch 32 --max-new-tokens 8"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # it must work beside a GPU too
    peaks = memory.peaks_of(memory.Case(None, flags), prompt_tokens=16)
    assert list(peaks) == ["collecting", "judging", "fitting", "a step", "evaluation", "a checkpoint"]


def test_the_wheel_holds_the_files_as_they_are_and_trains(installed, flags, tmp_path):
    site = Path(installed["PYTHONPATH"])
    top = {path.name for path in site.iterdir() if "dist-info" not in path.name} - {"bin", "__pycache__"}
    assert top == {"cooper_rl", "verifier_math", "grpo.py", "grpo_loss.py", "verify_rm.py", "verifier.py"}
    assert sorted(path.read_bytes() for path in site.rglob("*.py") if "verifier_math" not in path.parts) == sorted(
        path.read_bytes() for path in FILES
    )
    there = {"cwd": tmp_path, "env": installed}
    for name in "eval", "data", "config", "cooper":  # the user's own files
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not yours')")
    run(site / "bin/cooper", *flags, "--out", "run", **there)
    run("-m", "cooper_rl", "--out", "run", "--resume", "--steps", "4", processes=2, **there)
    assert storage.read_log(tmp_path / "run/metrics.jsonl")[-1]["step"] == 4
    assert [version["sha256"] for version in config.read_stored(tmp_path / "run")["code"]] == [provenance.source_hash()]
    assert run("-m", "verify_rm", "train", "--help", **there).startswith("usage: python -m verify_rm train")
    assert run("-m", "cooper_rl.eval", "plot", "--help", **there).startswith("usage: python -m cooper_rl.eval plot")


def test_run_sh_refuses_an_old_python_before_it_installs_anything(tmp_path):
    shutil.copy(ROOT / "run.sh", tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 0)")
    old = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([tmp_path / "run.sh"], env=old, capture_output=True, text=True)
    assert done.returncode == 1 and "PYTHON=python3.12" in done.stderr and not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("heading, more", [("Another contrastive loss", ""), ("A new flag", "--rm-every 3")])
def test_the_docs_edits_to_stage_2_apply_and_compare_keeps_them_apart(heading, more, train, flags, tmp_path):
    baseline = train(same := "--group-size 256 --lr 0 --steps 2", "baseline")
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "tests", "runs", "docs"))
    for diff in snippet(heading, "diff"):
        title, *lines = diff.splitlines()
        old, new = ("\n".join(line[1:] for line in lines if line[0] in signs) for signs in (" -", " +"))
        source = (file := copy / title.removeprefix("--- ")).read_text()
        assert source.count(old) == 1
        file.write_text(source.replace(old, new))
    run("cooper.py", *flags, *f"{same} {more} --name edited --out {tmp_path}/edited".split(), cwd=copy)
    edited = storage.read_log(tmp_path / "edited/metrics.jsonl")
    assert edited[1]["pairs"] == baseline[1]["pairs"] > 0 and edited[2].get("rm_loss") != baseline[2]["rm_loss"]
    table = run("eval.py", "compare", "--runs", tmp_path / "baseline", tmp_path / "edited", cwd=copy)
    assert "| baseline " in table and re.search("edited: .*code=", table)


def flat_copy(folder):
    """All that docs/copying.md says a copy of Cooper needs."""
    for name in "kernels", "verifier_math":
        shutil.copytree(ROOT / name, folder / name)
    for name in "cooper.py", "grpo.py", "verify_rm.py", "verifier.py", "examples/minimal.py":
        shutil.copy(ROOT / name, folder)


SPY = """
import runpy, torch, cooper
cooper.Assistant.ask_for_rewrites = lambda self, positives, seed: ["<text>0</text>"] * len(positives)
def loop(run, real=cooper.loop):
    run.config.lr, run.config.rm_lr = 1e-2, 1e-2
    cooper.add_optimizers(run, cooper.Optimizer)
    def margin():
        right, wrong = run.rm.logits([run.rm.encode(cooper.Example("1 ?", "1", text)) for text in "10"])
        return (right - wrong).item()
    margins, accuracies = [margin()], []
    for number, step in real(run):
        accuracies.append(sum(s.positive for group in step.rollouts for s in group) / 32)
        yield number, step
    weights = [torch.cat([p.flatten() for p in each.model.parameters()]) for each in (run.policy, run.rm)]
    torch.save([weights, [*margins, margin()], accuracies], f"rank{cooper.rank()}.pt")
cooper.loop = loop
cooper.grpo.LanguageModel.encode = lambda lm, question, system="": lm.tokenizer.encode(question)
runpy.run_path("minimal.py", run_name="__main__")
"""


@pytest.mark.slow
def test_the_minimal_example_trains_both_models_on_two_ranks_with_no_package(assets, tmp_path):
    """The tiny models know no English, so the assistant's reply is scripted and the prompt is the bare question."""
    flat_copy(tmp_path)
    (tmp_path / "spy.py").write_text(SPY)
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": f"{i} ?", "reference": "1"} for i in range(4)])
    run("spy.py", file, assets / "answerer", assets / "rm", assets / "policy", processes=2, cwd=tmp_path)
    (weights, (before, after), accuracies), (others, *_) = (torch.load(tmp_path / f"rank{i}.pt") for i in (0, 1))
    assert all(map(torch.equal, weights, others)) and (tmp_path / "runs/minimal/reward_model").exists()
    assert after > before + 1 and sum(accuracies[-5:]) / 5 > sum(accuracies[:5]) / 5 + 0.2


@pytest.mark.parametrize(
    "script, line, argv",
    [
        ("cooper.py", "    c = run.config\n    run.optimizers", ""),
        ("verify_rm.py", "    lengths = [len(rm.encode", "train --data a.jsonl --model {}/rm --out rm"),
    ],
)
def test_a_renamed_copy_of_a_script_is_what_runs(script, line, argv, flags, assets, tmp_path):
    source = (ROOT / script).read_text()
    assert source.count(line) == 1
    (tmp_path / "mine.py").write_text(source.replace(line, f"    print('my edit')\n{line}"))
    write_jsonl(
        tmp_path / "a.jsonl",
        [{"question": f"{i} ?", "answer": 1, "completion": i % 2, "label": i % 2} for i in range(9)],
    )
    argv = argv.format(assets).split() or [*flags, "--reward", "rule"]
    assert "my edit" in run("mine.py", *argv, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})


@pytest.mark.slow
def test_run_sh_uses_an_environment_that_has_no_pip(tmp_path):
    shutil.copy(ROOT / "run.sh", tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    for name, text in (".venv/mine", ""), ("requirements.txt", ""), ("cooper.py", "import sys; print(sys.prefix)"):
        (tmp_path / name).write_text(text)
    printed = subprocess.run([tmp_path / "run.sh"], capture_output=True, text=True, check=True).stdout
    assert printed.endswith(f"{tmp_path}/.venv\n") and (tmp_path / ".venv/mine").exists()


@pytest.mark.slow
def test_the_trial_before_the_long_work_takes_about_the_memory_of_a_step(monkeypatch):
    """For one of the paper's eight ranks, whose weights and optimizer states alone would fit in 40 GB."""
    case = memory.Case(None, "--preset paper --prompts-per-step 8 --sampler graph")
    with memory.on_fake_tensors() as meter, memory.shortened(case, 2048), stand_ins.opened(case.flags, 1024) as run:
        monkeypatch.setattr("cooper_rl.runtime.world_size", lambda: 8)
        monkeypatch.setattr("cooper_rl.runtime.gather", list)
        preflight.try_a_full_step(run)
        monkeypatch.undo()
    assert 40e9 < meter.peak < 50e9
