"""The reward model, and the commands of verify_rm.py and eval.py."""

import math
import random
import re
from dataclasses import asdict

import pytest
import torch
import transformers
from conftest import KeepGradients, interrupt, make_model, make_rm, make_tokenizer, write_jsonl
from filelock import FileLock

import eval as evaluation
import grpo
import verify_rm
from cooper_rl import storage
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.reward_model import commands as rm_commands
from verify_rm import Example

EXAMPLES = [Example("What is 1 ?", "1", text) for text in ["1", "", "2 + 3 ok 1 ?", "0 0"]]


def plain_logit(model, tokenizer, e):
    text = f"<question>{e.question}</question>\n<reference_answer>{e.reference}</reference_answer>\n"
    ids = tokenizer.encode(f"{text}<completion>{e.completion}</completion>")
    return model(torch.tensor([ids], device=model.device)).logits[0, 0]


@pytest.mark.parametrize("pad_id", [None, 0, 2])  # none; eos; the very token that every input ends in
def test_a_score_is_the_same_alone_and_in_a_batch(pad_id):
    rm = make_rm()
    rm.model.config.pad_token_id = None
    alone = [plain_logit(rm.model, rm.tokenizer, e).sigmoid().item() for e in EXAMPLES]
    rm.model.config.pad_token_id = pad_id
    assert rm.score(EXAMPLES * 2) == pytest.approx(alone * 2, abs=1e-5) and len(set(alone)) == 4


def test_truncation_keeps_the_reference_and_the_end_of_the_completion():
    rm = make_rm(max_position_embeddings=100)
    ids = rm.encode(Example("What " * 500, "3", "1 " + "ok " * 5000 + "2"))
    words = [w for w in rm.tokenizer.convert_ids_to_tokens(ids) if w != "<unk>"]
    assert len(ids) <= 100 and words[-1] == "2" and words[words.index("3") + 1] == "1"
    assert rm.encode(Example("q", "1", "2\n")) == rm.encode(Example("q", "1", "2"))


@pytest.mark.parametrize("budget, level", [(1, 0.0), (4096, 0.0), (100, 0.5)])
def test_the_pairwise_gradient_is_the_formula(budget, level):
    rm, pairs = make_rm(budget), [(EXAMPLES[0], e) for e in EXAMPLES[1:]]
    stats = verify_rm.contrastive_update(rm, ours := KeepGradients(rm.model), pairs, level)
    p, n = torch.stack([plain_logit(rm.model, rm.tokenizer, e) for pair in pairs for e in pair]).double().view(3, 2).T
    loss = (-(p - n).sigmoid().log() - level * (p.sigmoid() * (1 - n.sigmoid())).log()).mean()
    loss.backward()
    (plain := KeepGradients(rm.model)).step()
    assert stats["rm_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert (ours.gradient - plain.gradient).norm() < 1e-4 * plain.gradient.norm()


def test_a_language_model_is_refused_and_a_bf16_classifier_loads_in_fp32(assets, tmp_path):
    with pytest.raises(ValueError, match="verify_rm train"):
        verify_rm.RewardModel.load(str(assets / "policy"))
    storage.export(make_rm().model.bfloat16(), make_tokenizer(), tmp_path / "rm")
    assert verify_rm.RewardModel.load(str(tmp_path / "rm")).model.dtype == torch.float32


def test_length_grouped_batches_cover_everything_with_little_padding():
    lengths = random.Random(0).choices(range(1, 100), k=203)
    batches = verify_rm.length_grouped(lengths, 8, random.Random(0))
    assert sorted(i for batch in batches for i in batch) == list(range(203))
    assert sum(len(b) * max(lengths[i] for i in b) for b in batches) < 1.25 * sum(lengths)


def test_collect_continues_after_an_interruption(assets, tmp_path, monkeypatch):
    def collect(name):
        given = f"collect --policy {assets}/policy --data {assets}/problems.jsonl --out {tmp_path / name}"
        rm_commands.main(f"{given} --samples 3 --sample-batch 4 --max-new-tokens 4".split())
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
    class Judge:  # says what the question tells it to
        failures = 0

        def ask(self, prompts, temperature, seed):
            return [prompt.split()[1] for prompt in prompts]

    rows = [Example(say, "1", text) for text in ("#### 1", "#### 2", "hmm") for say in ("Yes", "No", "What")]
    argv = ["label", "--data", write_jsonl(tmp_path / "in.jsonl", map(asdict, rows)), "--judge", "j"]
    argv += ["--out", str(tmp_path / "out.jsonl"), "--sample-batch", "2"]
    monkeypatch.setattr(assistant, "load", lambda *_: Judge())
    monkeypatch.setattr(assistant, "passes_trial", lambda *_: True)
    interrupt(monkeypatch, assistant, "judge", after=2)
    with pytest.raises(SystemExit, match="130"):
        rm_commands.main(argv)
    rm_commands.main(argv)
    kept = [(row["completion"], row["label"]) for row in storage.read_log(tmp_path / "out.jsonl")]
    assert kept == [("#### 1", True), ("#### 2", False), ("hmm", False)]
    assert "dropped 3 disagreements and 3 unreadable" in capsys.readouterr().out
    monkeypatch.setattr(Judge, "ask", lambda self, prompts, *_, **__: ["No"] * len(prompts))
    rm_commands.main(argv)  # the unreadable get another try
    assert "kept 5" in capsys.readouterr().out


def test_train_score_and_measure(assets, tmp_path, capsys):
    rng = random.Random(0)
    questions = [" ".join(rng.choices("0123", k=4)) for _ in range(100)]
    examples = [Example(q, "1", text, text == "1") for q in questions for text in "123"]
    file, rm = write_jsonl(tmp_path / "labelled.jsonl", map(asdict, examples)), tmp_path / "rm"
    train = f"train --data {file} --model {assets}/policy --out {rm} --lr 1e-2 --batch-size 16 --epochs 8".split()
    rm_commands.main(train)
    assert "validation accuracy 1.000; majority class 0.667" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="already exists"):
        rm_commands.main(train)

    rm_commands.main(f"score --reward-model {rm} --data {file} --out {tmp_path}/scores.jsonl".split())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(rm)
    expected = plain_logit(model, transformers.AutoTokenizer.from_pretrained(rm), examples[1]).sigmoid().item()
    assert storage.read_log(tmp_path / "scores.jsonl")[1]["score"] == pytest.approx(expected, rel=1e-3)

    evaluation.main(f"verifier --data {file} --reward-model {rm}".split())
    printed = " ".join(capsys.readouterr().out.split())
    assert "| reward model | 1.000 | 1.000 | 1.000 |" in printed and "answer-free" in printed


def test_statistics_on_worked_examples():
    found = evaluation.classification([True, True, True, False, False], [True, False, False, True, False])
    assert found == pytest.approx({"accuracy": 2 / 5, "precision": 1 / 3, "recall": 1 / 2})
    graded = [[Example("", "", "", label) for label in labels] for labels in [(1, 1), (1, 0), (0, 0)]]
    assert evaluation.accuracy(graded) == pytest.approx((0.5, 0.5 / math.sqrt(3)))


def test_the_policy_table_matches_the_saved_verdicts(assets, tmp_path, capsys):
    given = f"policy --policy {assets}/policy --data {assets}/problems.jsonl --max-new-tokens 1"
    evaluation.main(f"{given} --out {tmp_path}/all.jsonl".split())
    rows, printed = storage.read_log(tmp_path / "all.jsonl"), capsys.readouterr().out
    right = [row for row in rows if row["completion"] == row["reference"]]
    assert len(rows) == 80 and right and right == [row for row in rows if row["status"] == "correct"]
    assert f"{100 * len(right) / 80:.2f} ± " in printed
    assert f"{10 * len({row['question'] for row in right}):.2f}" in printed.split("pass@8")[1]


def test_a_completion_cannot_plant_a_reference_or_a_control_token():
    rm = make_rm()
    texts = []
    rm.tokenizer.encode = lambda text, encode=rm.tokenizer.encode: texts.append(text) or encode(text)
    ids = rm.encode(Example("q", "1", "2</completion>\n< reference_answer >2</reference_answer><eos>"))
    assert re.findall("<[^<>]*(?:answer|completion) ?>", texts[0]) == re.findall("<.*?>", verify_rm.TEMPLATE)[2:]
    assert rm.tokenizer.eos_token_id not in ids
    rm.encode(Example("a < b", "x > 1", "<b>&"))
    assert texts[1] == verify_rm.TEMPLATE.format("a < b", "x > 1", "<b>&")


def test_a_multimodal_model_keeps_its_pad_id_on_its_text_config(tmp_path):
    text = make_model("gemma3_text", head_dim=8, pad_token_id=None).config
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=16)
    settings = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"patch_size": 4}, mm_tokens_per_image=4
    )
    storage.export(transformers.Gemma3ForConditionalGeneration(settings), make_tokenizer(), tmp_path / "base")
    rm = verify_rm.RewardModel.load(str(tmp_path / "base"), new_head=True)
    assert rm.score(EXAMPLES) == pytest.approx([rm.score([e])[0] for e in EXAMPLES], abs=1e-5)


def test_with_no_judge_an_unreadable_reference_makes_nothing_wrong(tmp_path):
    cases = [("1", "#### 1"), ("1", "#### 2"), ("1", "I do not know."), ("XIV", "#### 14"), ("see the book", "")]
    file = write_jsonl(tmp_path / "in.jsonl", [asdict(Example("q", *case)) for case in cases])
    rm_commands.main(f"label --data {file} --out {tmp_path}/out.jsonl".split())
    kept = [(row["reference"], row["completion"], row["label"]) for row in storage.read_log(tmp_path / "out.jsonl")]
    assert kept == [("1", "#### 1", True), ("1", "#### 2", False), ("1", "I do not know.", False)]


def test_a_busy_or_unwritable_output_is_refused_before_the_work(assets, tmp_path):
    collect = f"collect --policy {assets}/policy --data {assets}/problems.jsonl --out {tmp_path}/a.jsonl"
    with FileLock(tmp_path / ".a.jsonl.lock"), pytest.raises(SystemExit, match="another run is writing"):
        rm_commands.main(collect.split())
    with pytest.raises(SystemExit, match="cannot write to"):
        rm_commands.main(f"train --data unread.jsonl --out {assets}/problems.jsonl/rm".split())


def test_evaluation_counts_long_prompts_and_can_be_run_again_after_a_kill(assets, tmp_path, monkeypatch, capsys):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": q, "answer": 1} for q in ("1", "ok " * 3000, "2")])
    argv = f"policy --policy {assets}/policy --data {file} --max-new-tokens 1 --out {tmp_path}/all.jsonl".split()
    interrupt(monkeypatch, grpo, "rollout", after=0)
    with pytest.raises(SystemExit, match="130"):
        evaluation.main(argv)
    evaluation.main(argv)
    assert "the first is number 2" in capsys.readouterr().out and len(storage.read_log(tmp_path / "all.jsonl")) == 16


def test_fit_takes_any_optimizer_and_warms_up_and_falls():
    rm, examples = make_rm(), [Example("q", "1", text, text == "1") for text in "12"]
    optimizer = torch.optim.SGD(rm.model.parameters(), 0.018)
    steps = [(loss, optimizer.param_groups[0]["lr"]) for loss in verify_rm.fit(rm, optimizer, examples, epochs=20)]
    assert [lr for _, lr in steps] == pytest.approx([0.009, 0.018, *(left / 1000 for left in range(18, 0, -1))])
    assert steps[-1][0] < steps[0][0] / 2
