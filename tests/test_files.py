"""No command replaces or continues a file that it did not make with the same settings and inputs."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import Says, contents, write_jsonl

import eval as evaluation
import verify_rm
from cooper_rl import storage
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.reward_model import commands as rm_commands

ROWS = [{"question": "ok " * i, "answer": 1, "completion": f"{i % 2}"} for i in range(1, 9)]


def command(line):
    rm_commands.main(line.split())


@pytest.fixture(autouse=True)
def here(assets, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(assets, tmp_path / "here"))
    write_jsonl(Path("in.jsonl"), ROWS)
    write_jsonl(Path("other.jsonl"), [row | {"answer": 0} for row in ROWS])
    Path("rule.py").write_text("f = lambda reference, completion: reference == completion")


COLLECT = "collect --policy policy --data in.jsonl --max-new-tokens 1 --out out.jsonl"
LABEL = "label --data in.jsonl --out out.jsonl"


def refused(line, message):
    before = contents(Path())
    with pytest.raises(SystemExit, match=message):
        command(line)
    assert contents(Path()) == before


@pytest.mark.parametrize("line", [COLLECT, LABEL, LABEL.replace("in.jsonl", "out.jsonl")])
def test_a_users_file_is_kept_even_if_it_is_one_line_of_json(line):
    Path("out.jsonl").write_text(json.dumps(ROWS[0]))
    refused(line, "holds something else")


@pytest.mark.parametrize(
    "line, change",
    [(COLLECT, change) for change in ("--policy rm", "--system-prompt ok", "--max-new-tokens 2", "--data other.jsonl")]
    + [(LABEL, change) for change in ("--judge policy", "--rule rule.py:f", "--data other.jsonl")],
)
def test_other_settings_are_refused_by_name(line, change):
    command(line)
    refused(f"{line} {change}", f"another.*{change.split()[0]} ")


@pytest.mark.parametrize(
    "line, source, target, flag",
    [
        (COLLECT, "other.jsonl", "in.jsonl", "--data"),
        (LABEL, "other.jsonl", "in.jsonl", "--data"),
        (COLLECT, "rm/model.safetensors", "policy/model.safetensors", "--policy"),
        (f"{LABEL} --rule rule.py:f", "lenient.py", "rule.py", "--rule"),
    ],
)
def test_an_edited_input_is_refused_by_name(line, source, target, flag):
    Path("lenient.py").write_text("f = lambda reference, completion: True")
    command(line)
    shutil.copy(source, target)
    refused(line, flag)


@pytest.mark.parametrize("line", [COLLECT, LABEL])
def test_a_users_file_in_the_place_of_ours_is_kept(line):
    command(line)
    shutil.copy("other.jsonl", "out.jsonl")
    refused(line, "holds something else")


def test_a_row_typed_with_no_newline_is_kept():
    command(LABEL)
    with Path("out.jsonl").open("a") as file:
        file.write(
            '{"question": "mine", "reference": "1", "completion": "1", "label": true, "rule": "correct", "judge": null}'
        )
    command(LABEL)
    assert [row["question"] for row in storage.read_log(Path("out.jsonl"))][8:] == ["mine"]


def test_a_link_stays_a_link_and_a_private_file_private():
    Path("private").touch(0o600)
    Path("out.jsonl").symlink_to("private")
    command(COLLECT)
    assert Path("out.jsonl").is_symlink() and len(storage.read_log(Path("private"))) == 8
    Path("secret").touch(0o600)
    command("score --reward-model rm --data in.jsonl --out secret")
    assert [Path(name).stat().st_mode & 0o777 for name in ("private", "secret")] == [0o600, 0o600]


@pytest.mark.parametrize("out", ["../link", "."])
def test_a_trained_model_goes_into_a_link_or_the_current_folder(out, monkeypatch):
    write_jsonl(Path("labelled.jsonl"), [row | {"label": row["completion"]} for row in ROWS])
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    monkeypatch.chdir("empty")
    command(f"train --data ../labelled.jsonl --model ../rm --out {out}")
    assert Path("../link").is_symlink() and verify_rm.RewardModel.load(".")


def test_a_judge_that_always_says_no_labels_nothing(monkeypatch):
    monkeypatch.setattr(assistant, "load", lambda *_: Says(lambda _: "No"))
    with pytest.raises(SystemExit, match="too weak"):
        command(f"{LABEL} --judge policy")
    assert not Path("out.jsonl").exists()


def test_a_cut_off_completion_is_never_labelled_right():
    command(f"{COLLECT} --samples 20")
    command("label --data out.jsonl --out labelled.jsonl")
    assert any(row["rule"] == "correct" for row in storage.read_log(Path("labelled.dropped.jsonl")))
    assert {row["label"] for row in storage.read_log(Path("labelled.jsonl"))} == {False}


def test_score_reads_references_as_train_does():
    write_jsonl(Path("lists.jsonl"), [row | {"answer": ["25"]} for row in ROWS])
    command("score --reward-model rm --data lists.jsonl --rule rule.py:f --out scores.jsonl")
    assert {row["reference"] for row in storage.read_log(Path("scores.jsonl"))} == {"25"}


@pytest.mark.parametrize("name", ["plot", "compare"])
def test_only_a_picture_of_the_same_runs_is_drawn_anew(train, tmp_path, name):
    train("--steps 1")
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    for _ in range(2):
        evaluation.main(f"{name} --runs ../run".split())
    before = contents(Path())
    for more in "../other", "../run --out in.jsonl":
        with pytest.raises(SystemExit, match="no picture of these runs"):
            evaluation.main(f"{name} --runs {more}".split())
    assert contents(Path()) == before
