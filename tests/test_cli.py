"""Flags, --help and one-line errors."""

import os

import pytest
import torch
from conftest import write_jsonl

import cooper
from cooper_rl import config


@pytest.mark.parametrize(
    "argv, message",
    [
        ("--step 3", "unrecognized arguments: --step"),
        ("--group-size 1", "--group-size must be at least 2"),
        ("--lr nan", "--lr must be"),
        ("--prompt-template Q:", "must hold {question}"),
        ("--rule gone.py:f", "no such file: gone.py"),
        ("--rule f", "FILE.py:FUNCTION"),
        ("--out {}/problems.jsonl/run", "cannot write to"),
        ("--policy p --reward rule", "add --data"),
        ("--policy p --reward rule --data gone.jsonl", "no such file: gone.jsonl"),
        ("--policy ./gone --reward rule --data {}/problems.jsonl", "cannot load the model './gone'"),
        ("--policy {0}/policy --reward-model {0}/policy --data {0}/problems.jsonl", "not a one-label classifier"),
        ("--policy {0}/policy --reward rule --data {0}/problems.jsonl --max-prompt-tokens 2", "none are left"),
        ("--resume", "needs --out"),
        ("--task sums", "--task must be one of hard, blind-spot"),
        ("--rewrite-prompt spoil", "must hold {completion}"),
        ("--out {}", "already exists"),
        ("--resume --out {}", "holds no run to resume"),
        ("--data gsm8k", "add --policy"),
    ],
)
def test_mistakes_get_a_short_error_and_leave_nothing(argv, message, assets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message) as error:
        cooper.main(argv.format(assets).split())
    assert "\n" not in str(error.value) and not os.listdir()


@pytest.mark.parametrize("argv, rate", [("", "0.0003"), ("--preset paper", "1e-06"), ("--policy p --lora 4", "1e-05")])
def test_help_is_grouped_and_shows_the_defaults_that_the_run_would_use(argv, rate, capsys):
    with pytest.raises(SystemExit):
        config.parse([*argv.split(), "--help"])
    stage_1 = " ".join(capsys.readouterr().out.split()).partition("stage 1: policy")[2].partition("stage 2: reward")[0]
    assert f"the policy's learning rate (default: {rate})" in stage_1 and "--rm-lr" not in stage_1


@pytest.mark.parametrize(
    "name, flag", [("grpo.draw", "--sample-batch"), ("grpo.LanguageModel.loss", "--micro-batch-tokens")]
)
def test_running_out_of_memory_names_the_flag(train, monkeypatch, name, flag):
    monkeypatch.setattr(name, lambda *_: torch.empty(2**50))
    with pytest.raises(SystemExit, match=f"out of memory: lower {flag}"):
        train()


@pytest.mark.curves
def test_odd_names_and_terminal_escapes_stay_text(train, tmp_path, capsys):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": f"\x1b[2J{i}", "answer": 1} for i in range(4)])
    train(f"--data {file} --steps 1", "x_$A_$B")
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and r"\x1b[2J" in printed and (tmp_path / "x_$A_$B/curves.png").exists()


def test_repeated_stop_flags_add_up_and_data_needs_a_policy():
    assert config.parse("--stop a --stop b c".split()).stop == ["a", "b", "c"]
    assert config.parse("--columns question=a --columns label=b".split()).columns == "question=a,label=b"
    with pytest.raises(ValueError, match="add --policy"):
        cooper.train(config.Config(data="mine.jsonl"))


def slip_in_unpacking(*_):
    first, second = range(3)
    return first + second


def slip_raised(*_):
    raise ValueError("my own check")


@pytest.mark.parametrize("slip", [slip_in_unpacking, slip_raised, lambda *_: open("no such file")])  # noqa: SIM115
def test_a_slip_in_the_code_keeps_its_traceback(train, monkeypatch, slip):
    monkeypatch.setattr("grpo.group_advantages", slip)
    with pytest.raises((ValueError, FileNotFoundError)):
        train()
