"""Files that survive a kill or a full disk."""

import hashlib
import json
import os
import random
import subprocess
import time
from pathlib import Path

import pytest
import transformers
from conftest import ROOT, command, interrupt, make_model, make_rm, make_tokenizer, outcome

from cooper_rl import storage
from cooper_rl.data import Problem
from cooper_rl.reward_model import commands
from verify_rm import Example


def test_a_full_disk_leaves_the_last_checkpoint_and_old_ones_are_pruned(train, tmp_path, monkeypatch):
    train("--save-every 1")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(storage, "save_file", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left")))
        train("--steps 4 --resume")
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step-00000002", "step-00000003"]
    assert {p.suffix for p in tmp_path.glob("run/checkpoints/*/*")} == {".json", ".safetensors"}
    assert [row["step"] for row in train("--steps 4 --resume")] == [0, 1, 2, 3, 4]


def test_a_damaged_log_is_named_and_a_blank_line_is_harmless(tmp_path):
    (log := tmp_path / "metrics.jsonl").write_text('{"step": 0}\n\n{"step": 1}\n')
    assert len(storage.read_log(log)) == 2
    log.write_text('{"step": 0}\nstep\n')
    with pytest.raises(ValueError, match="metrics.jsonl, line 2"):
        storage.read_log(log)


def rm_command(line):
    commands.main(line.split())


COLLECT = "collect --policy policy --data in.jsonl --max-new-tokens 1 --out out.jsonl"


@pytest.mark.usefixtures("here")
def test_a_link_stays_a_link_and_a_private_file_private():
    Path("private").touch(0o600)
    Path("out.jsonl").symlink_to("private")
    rm_command(COLLECT)
    assert Path("out.jsonl").is_symlink() and len(storage.read_log(Path("private"))) == 8
    Path("secret").touch(0o600)
    rm_command("score --reward-model rm --data in.jsonl --out secret")
    assert [Path(name).stat().st_mode & 0o777 for name in ("private", "secret")] == [0o600, 0o600]


def wait_for_step(out, step):
    deadline = time.monotonic() + 300
    while len(storage.read_log(out / "metrics.jsonl")) <= step:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_sigkill_during_a_save_and_between_saves_changes_nothing(train, flags, tmp_path):
    train(same := "--steps 30 --save-every 2 --resume", "whole")
    out, rng = tmp_path / "killed", random.Random(0)
    for step, during_a_save in (rng.randint(3, 8), True), (rng.randint(15, 20), False):
        with subprocess.Popen(command("cooper.py", *flags, *same.split(), "--out", out), cwd=ROOT) as process:
            wait_for_step(out, step)
            while during_a_save and not any(out.glob("checkpoints/.*.partial")) and process.poll() is None:
                time.sleep(0.0005)
            process.kill()
        assert not (out / "policy").exists()
    train(same, "killed")
    assert outcome(out) == outcome(tmp_path / "whole")


def test_an_exported_policy_stops_where_training_did(tmp_path):
    storage.export(make_model(eos_token_id=3), make_tokenizer(), tmp_path / "policy")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "policy").generation_config.eos_token_id == [
        3,
        0,
    ]


def test_an_exported_reward_model_says_what_input_it_takes(tmp_path):
    storage.export(make_rm().model, make_tokenizer(), tmp_path / "rm")
    assert "<reference_answer>REFERENCE ANSWER</reference_answer>" in (tmp_path / "rm/README.md").read_text()


def test_the_hash_of_rows_is_that_of_a_fixed_text():
    text = r"[Problem(question='\xe9', reference='1'), "
    text += "Example(question='q', reference='1', completion='2', label=None)]'s'"
    rows = [Problem("é", "1", "s"), Example("q", "1", "2", finished=False)]
    assert storage.digest(rows) == hashlib.sha256(text.encode()).hexdigest()


def test_an_interrupt_while_an_export_replaces_another_leaves_one(tmp_path, monkeypatch):
    storage.export(make_model(), make_tokenizer(), tmp_path / "policy")
    for after in 0, 1:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt(patch, Path, "rename", after)
            storage.export(make_model(seed=1), make_tokenizer(), tmp_path / "policy")
        assert os.listdir(tmp_path) == ["policy"] and (tmp_path / "policy/model.safetensors").exists()


def test_an_export_keeps_the_rope_keys_that_transformers_4_reads(tmp_path):
    storage.export(make_model(), make_tokenizer(), tmp_path / "start")
    settings = storage.read_json(file := tmp_path / "start/config.json")
    del settings["rope_parameters"]
    file.write_text(json.dumps(settings | {"rope_theta": 1e6, "rope_scaling": None}))
    storage.export(transformers.AutoModelForCausalLM.from_pretrained(file.parent), make_tokenizer(), tmp_path / "end")
    assert storage.read_json(tmp_path / "end/config.json")["rope_theta"] == 1e6
    assert transformers.AutoConfig.from_pretrained(tmp_path / "end").rope_parameters["rope_theta"] == 1e6
