"""The recipe, the check of an RM, and the commands of verify_rm.py, which never lose a file."""

import collections
import json
import random
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import transformers
from conftest import ROOT, ROWS, Says, contents, interrupt, make_lm, write_jsonl
from filelock import FileLock

import eval as evaluation
import grpo
import verify_rm
from cooper_rl import assistant, rules, storage
from cooper_rl.assistant import Assistant, judging
from cooper_rl.reward_model import augment, check, commands, recipe
from verify_rm import Example

COLLECT = "collect --policy policy --data in.jsonl --max-new-tokens 1 --out out.jsonl"


LABEL = "label --data in.jsonl --out out.jsonl"


def rm_command(line):
    commands.main(line.split())


def refused(line, message):
    before = contents(Path())
    with pytest.raises(SystemExit, match=message):
        rm_command(line)
    assert contents(Path()) == before


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("line", [COLLECT, LABEL, LABEL.replace("in.jsonl", "out.jsonl")])
def test_a_users_file_is_kept_even_if_it_is_one_line_of_json(line):
    Path("out.jsonl").write_text(json.dumps(ROWS[0]))
    refused(line, "holds something else")


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    "line, change",
    [(COLLECT, change) for change in ("--policy rm", "--system-prompt ok", "--max-new-tokens 2", "--data other.jsonl")]
    + [(LABEL, change) for change in ("--judge policy", "--rule rule.py:f", "--data other.jsonl")],
)
def test_other_settings_are_refused_by_name(line, change):
    rm_command(line)
    refused(f"{line} {change}", f"another.*{change.split()[0]} ")


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    "line, source, target, flag",
    [
        (COLLECT, "other.jsonl", "in.jsonl", "--data"),
        (LABEL, "other.jsonl", "in.jsonl", "--data"),
        (COLLECT, "rm/model.safetensors", "policy/model.safetensors", "--policy"),
    ],
)
def test_an_edited_input_is_refused_by_name(line, source, target, flag):
    rm_command(line)
    shutil.copy(source, target)
    refused(line, flag)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("line", [COLLECT, LABEL])
def test_a_users_file_in_the_place_of_ours_is_kept(line):
    rm_command(line)
    shutil.copy("other.jsonl", "out.jsonl")
    refused(line, "holds something else")


@pytest.mark.usefixtures("here")
def test_a_row_typed_with_no_newline_is_kept():
    rm_command(LABEL)
    with Path("out.jsonl").open("a") as file:
        file.write(
            '{"question": "mine", "reference": "1", "completion": "1", "label": true, "rule": "correct", "judge": null}'
        )
    rm_command(LABEL)
    assert [row["question"] for row in storage.read_log(Path("out.jsonl"))][8:] == ["mine"]


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("out", ["../link", "."])
def test_a_trained_model_goes_into_a_link_or_the_current_folder(out, monkeypatch):
    write_jsonl(Path("labelled.jsonl"), [row | {"label": row["completion"]} for row in ROWS])
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    monkeypatch.chdir("empty")
    rm_command(f"train --data ../labelled.jsonl --model ../rm --out {out}")
    assert Path("../link").is_symlink() and verify_rm.RewardModel.load(".")


@pytest.mark.usefixtures("here")
def test_a_judge_that_always_says_no_labels_nothing(monkeypatch):
    monkeypatch.setattr(assistant, "load", lambda *_: Says(lambda _: "No"))
    with pytest.raises(SystemExit, match="failed its check"):
        rm_command(f"{LABEL} --judge policy")
    assert not Path("out.jsonl").exists()


@pytest.mark.usefixtures("here")
def test_a_cut_off_completion_is_never_labelled_right():
    rm_command(f"{COLLECT} --samples 20")
    rm_command("label --data out.jsonl --out labelled.jsonl")
    assert any(row["rule"] == "correct" for row in storage.read_log(Path("labelled.dropped.jsonl")))
    assert {row["label"] for row in storage.read_log(Path("labelled.jsonl"))} == {False}


@pytest.mark.usefixtures("here")
def test_score_reads_references_as_train_does():
    write_jsonl(Path("lists.jsonl"), [row | {"answer": ["25"]} for row in ROWS])
    rm_command("score --reward-model rm --data lists.jsonl --rule rule.py:f --out scores.jsonl")
    assert {row["reference"] for row in storage.read_log(Path("scores.jsonl"))} == {"25"}


SHORT_ANSWER = rules.load(f"{ROOT}/examples/own_rule.py:short_answer")


@pytest.mark.parametrize("settles, labels", [(False, [True, False, False]), (True, [True, True, False, False])])
def test_a_judge_settles_only_what_the_rule_leaves_undecided(tmp_path, settles, labels):
    texts = ["Buenos Aires", "Buenos Aires is the capital", "It is not Buenos Aires", "Lima", "Quito"]
    judge = Says(lambda prompt: "No" if "Lima" in prompt or "is not B" in prompt else "Yes")
    examples = [Example("q", "Buenos Aires", text) for text in texts]
    recipe.label(tmp_path / "a.jsonl", examples, judge, SHORT_ANSWER, 8, judge_settles=settles)
    assert [row["label"] for row in storage.read_log(tmp_path / "a.jsonl")] == labels


def test_collect_continues_after_an_interruption(assets, tmp_path, monkeypatch):
    def collect(name):
        given = f"collect --policy {assets}/policy --data {assets}/problems.jsonl --out {tmp_path / name}"
        commands.main(f"{given} --samples 3 --sample-batch 4 --max-new-tokens 4".split())
        return storage.read_log(tmp_path / name)

    whole = collect("whole.jsonl")
    interrupt(monkeypatch, grpo, "rollout", after=3)
    with pytest.raises(SystemExit, match="130"):
        collect("parts.jsonl")
    with (tmp_path / "parts.jsonl").open("a") as file:
        file.write('{"model": "half a li')
    assert collect("parts.jsonl") == whole and len(whole) == 30
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="holds something else"):
        collect("notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_label_keeps_agreements_and_continues(tmp_path, monkeypatch, capsys):
    class Judge(Assistant):  # says what the question tells it to
        def ask(self, prompts, temperature, seed):
            return [prompt.split()[1] for prompt in prompts]

    rows = [Example(say, "1", text) for text in ("#### 1", "#### 2", "1 or so") for say in ("Yes", "No", "What")]
    argv = ["label", "--data", write_jsonl(tmp_path / "in.jsonl", map(asdict, rows)), "--judge", "j"]
    argv += ["--out", str(tmp_path / "out.jsonl"), "--sample-batch", "2"]
    monkeypatch.setattr(assistant, "load", lambda *_: Judge(make_lm(), 8))
    monkeypatch.setattr(judging, "passes_check", lambda *_: True)
    interrupt(monkeypatch, assistant, "judge", after=2)
    with pytest.raises(SystemExit, match="130"):
        commands.main(argv)
    commands.main(argv)
    kept = [(row["completion"], row["label"]) for row in storage.read_log(tmp_path / "out.jsonl")]
    assert kept == [("#### 1", True), ("#### 2", False), ("1 or so", False)]
    assert "dropped 3 disagreements and 3 unreadable" in capsys.readouterr().out
    monkeypatch.setattr(Judge, "ask", lambda self, prompts, *_, **__: ["No"] * len(prompts))
    commands.main(argv)  # the unreadable get another try
    assert "kept 5" in capsys.readouterr().out


def plain_logit(model, tokenizer, e):
    text = f"<question>{e.question}</question>\n<reference_answer>{e.reference}</reference_answer>\n"
    ids = tokenizer.encode(f"{text}<completion>{e.completion}</completion>")
    return model(torch.tensor([ids], device=model.device)).logits[0, 0]


def test_train_score_and_measure(assets, tmp_path, capsys):
    rng = random.Random(0)
    questions = [" ".join(rng.choices("0123", k=4)) for _ in range(100)]
    examples = [Example(q, "1", text, text == "1") for q in questions for text in "123"]
    file, rm = write_jsonl(tmp_path / "labelled.jsonl", map(asdict, examples)), tmp_path / "rm"
    train = f"train --data {file} --model {assets}/policy --out {rm} --lr 1e-2 --batch-size 16 --epochs 8".split()
    commands.main(train)
    assert len(re.findall("(right answers accepted|rejected): 100.0%", capsys.readouterr().out)) == 2
    with pytest.raises(SystemExit, match="already exists"):
        commands.main(train)

    commands.main(f"score --reward-model {rm} --data {file} --out {tmp_path}/scores.jsonl".split())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(rm)
    expected = plain_logit(model, transformers.AutoTokenizer.from_pretrained(rm), examples[1]).sigmoid().item()
    assert storage.read_log(tmp_path / "scores.jsonl")[1]["score"] == pytest.approx(expected, rel=1e-3)

    evaluation.main(f"verifier --data {file} --reward-model {rm}".split())
    printed = " ".join(capsys.readouterr().out.split())
    assert "| reward model | 1.000 | 1.000 | 1.000 |" in printed and "answer-free" in printed


def test_with_no_judge_an_unreadable_reference_makes_nothing_wrong(tmp_path):
    cases = [("1", "#### 1"), ("1", "#### 2"), ("1", "I do not know."), ("XIV", "#### 14"), ("see it", "So.")]
    file = write_jsonl(tmp_path / "in.jsonl", [asdict(Example("q", *case)) for case in cases])
    commands.main(f"label --data {file} --out {tmp_path}/out.jsonl".split())
    kept = [(row["reference"], row["completion"], row["label"]) for row in storage.read_log(tmp_path / "out.jsonl")]
    assert kept == [("1", "#### 1", True), ("1", "#### 2", False), ("1", "I do not know.", False)]


def test_a_busy_or_unwritable_output_is_refused_before_the_work(assets, tmp_path):
    collect = f"collect --policy {assets}/policy --data {assets}/problems.jsonl --out {tmp_path}/a.jsonl"
    with FileLock(tmp_path / ".a.jsonl.lock"), pytest.raises(SystemExit, match="another run is writing"):
        commands.main(collect.split())
    with pytest.raises(SystemExit, match="cannot write to"):
        commands.main(f"train --data unread.jsonl --out {assets}/problems.jsonl/rm".split())


class Scores:
    """An RM whose score is a function of the example."""

    def __init__(self, function):
        self.score = lambda examples: list(map(function, examples))


def labelled(right, wrong):
    return [
        Example(f"q{i}", str(100 + i), f"It is {100 + i + 1000 * (i >= right)}", i < right)
        for i in range(right + wrong)
    ]


def test_the_check_shows_an_rm_that_is_accurate_and_ignores_the_reference():
    result = check.measure(Scores(lambda e: float(len(e.completion) < 10)), labelled(40, 40))
    assert re.findall(r"[\d.]+%", result.describe()) == ["100.0%", "100.0%", "100.0%", "80.0%"]


@pytest.mark.parametrize(
    "right, wrong, means, noise, useless",
    [
        (25, 475, (0.05, 0.05), 0.001, True),  # 95% accurate, by rejecting everything
        (200, 200, (0.5, 0.5), 0.3, True),  # a coin
        (30, 30, (0.2, 0.8), 0.1, True),  # upside down
        (30, 30, (0.6, 0.4), 0.3, False),  # weak
        (30, 30, (0.06, 0.05), 0.001, False),  # ranks well, with scores that are close
        (4, 28, (0.5, 0.5), 0, False),  # too few to tell
    ],
)
@pytest.mark.gates
def test_only_an_rm_that_clearly_does_not_rank_is_useless(right, wrong, means, noise, useless):
    rng = random.Random(0)
    rm = Scores(lambda e: rng.gauss(means[not e.label], noise))
    assert check.measure(rm, labelled(right, wrong)).is_useless == useless


def test_the_auc_on_a_worked_example():
    assert check.Check([0.9, 0.5], [0.5, 0.1, 0.7], [], []).auc == (3 + 1.5) / 6


def test_generated_examples_have_true_labels_that_depend_on_the_reference():
    answers = ["12", r"\frac{3}{4}", "1500", r"2\pi", "7"]
    examples = [Example("How many pens?", "7", f"Add them up.\nSo it is \\boxed{{{a}}}.", a == "7") for a in answers]
    generated = augment.generate(examples, 300, random.Random(0))
    statuses = collections.Counter((e.label, rules.MATHS.status(e)) for e in generated)
    assert statuses[True, "correct"] > 100 < statuses[False, "wrong"] + 20
    assert not statuses[True, "wrong"] and not statuses[False, "correct"]


@pytest.mark.usefixtures("here")
def test_score_keeps_every_row_and_column():
    rows = [{"id": 7, "model": "m", "weight": 0.5} | ROWS[0], {"id": 8, "question": "ok", "completion": "1"}]
    rm_command(f"score --reward-model rm --data {write_jsonl(Path('some.jsonl'), rows)} --out scores.jsonl")
    first, second = storage.read_log(Path("scores.jsonl"))
    assert first.items() > rows[0].items() and 0 < first["score"] < 1 and second == rows[1] | {"score": None}


@pytest.mark.usefixtures("here")
def test_labels_are_made_again_when_the_rule_changes():
    rm_command(f"{LABEL} --rule rule.py:f")
    Path("rule.py").write_text("f = lambda reference, completion: reference != completion")
    rm_command(f"{LABEL} --rule rule.py:f")
    rows = storage.read_log(Path("out.jsonl"))
    assert len(rows) == 8 and all(row["label"] == (row["completion"] == "0") for row in rows)


@pytest.mark.usefixtures("here")
def test_a_limit_on_tokens_stays_with_the_trained_model():
    write_jsonl(Path("labelled.jsonl"), [row | {"label": row["completion"]} for row in ROWS])
    rm_command("train --data labelled.jsonl --model rm --out short --max-tokens 64 --epochs 1")
    assert 50 < len(verify_rm.RewardModel.load("short").encode(Example("q", "1", "ok " * 500))) <= 64


def test_moved_references_give_right_answers_that_the_rule_cannot_read():
    texts = {"Paris": "Paris is the capital.", "Oslo": "It is not Oslo.", "7 kg": "It weighs 3 kg."}
    examples = [Example("q", reference, text) for reference, text in texts.items()]
    moved = augment.with_references_moved(examples, rules.Rule(lambda *_: None), 300, random.Random(0))
    assert all(e.label == (e.completion == f"{e.reference} is the capital.") for e in moved)
    assert {(e.reference, e.label) for e in moved} == {
        (reference, label) for reference in texts for label in (True, False)
    }
