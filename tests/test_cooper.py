"""One `cooper_step` against Figure 2 written out again, and whole runs."""

import copy
import json
import random
import re
import shutil

import pytest
import torch
import transformers
from conftest import ROOT, KeepGradients, Says, changed, make_lm, make_rm, marked, tensor, with_no_rm, write_jsonl
from safetensors.torch import load_file

import cooper
import eval as evaluation
import grpo
import verifier
from cooper_rl import assistant, config, rules, storage
from cooper_rl.data import Problem
from cooper_rl.rules import Rule
from verify_rm import Example

POSITIVE = Example("What is 3 + 4?", "7", "3 + 4 = 7. The answer is 7.")


class Scripted(Says):
    def __init__(self, *rounds):
        self.rounds, self.asked = list(rounds), []

    def ask(self, prompts, temperature, seed):
        self.asked.append(len(prompts))
        return list(map(marked, self.rounds.pop(0)))


def test_negatives_must_be_wrong_against_the_reference_within_three_tries():
    source = Scripted(
        ["3 + 4 = 8. The answer is 8.", "3 + 4 = 7. The answer is 14/2.", None],
        ["3 + 4 = 8. The answer is 8 or 9.", "7"],
        ["3 + 4 = 9. The answer is 9.", POSITIVE.completion],
    )
    pairs, refused = cooper.write_negatives(source, [POSITIVE] * 3, random.Random(0))
    assert [negative.completion for _, negative in pairs] == [
        "3 + 4 = 8. The answer is 8.",
        "3 + 4 = 9. The answer is 9.",
    ]
    assert [r.cause for r in refused] == ["correct", "missing", "undecided", "length", "correct"]
    assert source.asked == [3, 2, 2]


@pytest.mark.parametrize("reward", ["cooper", "static", "rule"])
@pytest.mark.curves
def test_a_run_and_its_folder(train, assets, tmp_path, reward, capsys):
    metrics, out = train(f"--reward {reward}"), tmp_path / "run"
    assert [(row["step"], "eval_accuracy" in row) for row in metrics] == [(0, 1), (1, 0), (2, 0), (3, 1)]
    assert all((row["reward"] == row["rule_accuracy"]) == (reward == "rule") for row in metrics)
    assert json.loads((out / "config.json").read_text())["reward"] == reward
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG") and storage.read_log(out / "samples.jsonl")
    assert changed(assets / "policy", out / "policy")
    transformers.AutoModelForCausalLM.from_pretrained(out / "policy")
    if reward != "rule":
        assert changed(assets / "rm", out / "reward_model") == (reward == "cooper")
        transformers.AutoModelForSequenceClassification.from_pretrained(out / "reward_model")
    assert ("editing numbers and garbling words" in capsys.readouterr().out) == (reward == "cooper")


def test_the_policy_sees_scores_from_before_the_rm_update(train):
    co, static = train("--group-size 32", "a"), train("--group-size 32 --reward static", "b")
    assert co[1]["pairs"] and co[1]["grad_norm"] == static[1]["grad_norm"] and co[2]["reward"] != static[2]["reward"]


@pytest.mark.parametrize("limit", [0.001, 100])
def test_the_rms_gradient_is_clipped_where_the_flag_says(train, tmp_path, limit):
    norm = train(f"--steps 1 --group-size 32 --rm-grad-clip {limit}")[1]["rm_grad_norm"]
    state = load_file(storage.checkpoints(tmp_path / "run")[-1] / "reward_model.optimizer.safetensors")
    moment = torch.cat([value.flatten() for key, value in state.items() if key.endswith(":exp_avg")])
    assert 0.001 < norm < 100  # after one step, Adam's first moment is a tenth of the gradient it was given
    assert 10 * moment.norm().item() == pytest.approx(min(norm, limit), rel=1e-3)


def test_thresholded_rewards(train, tmp_path):
    train("--threshold")
    assert {row["reward"] for row in storage.read_log(tmp_path / "run/samples.jsonl")} <= {0, 1}


@pytest.mark.skipif(grpo.grpo_loss.triton is None or torch.cuda.is_available(), reason="needs the interpreter")
def test_a_step_through_the_triton_kernel_equals_the_fallbacks(train, monkeypatch, capsys):
    fallback = train("--steps 1 --temperature 0.7", "fallback")[1]
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernel = train("--steps 1 --temperature 0.7", "kernel")[1]
    printed = capsys.readouterr()
    assert "loss: triton" in printed.out and "falls back" not in printed.err
    assert all(kernel[key] == pytest.approx(fallback[key], rel=1e-4) for key in ("loss", "entropy", "grad_norm"))


@pytest.mark.parametrize("token, warning", [(0, "nothing is learnt"), (12, "raise --max-new-tokens")])
def test_every_completion_empty_or_cut_off(train, monkeypatch, capsys, token, warning):
    monkeypatch.setattr(grpo, "draw", lambda logits, *_: tensor([token] * len(logits)))
    last = train("--beta 0")[-1]
    assert (last["tied_share"], last["truncated_share"], last["loss"], last["pairs"]) == (1, bool(token), 0, 0)
    assert capsys.readouterr().out.count(warning) == 1


def test_each_epoch_holds_each_problem_once():
    run = cooper.Run(cooper.Settings(prompts_per_step=4), list(range(6)), *[None] * 5)
    stream = [p for step in (1, 2, 3) for p in cooper.batch_at(run, step)]
    assert sorted(stream[:6]) == sorted(stream[6:]) == run.problems and stream[:6] != stream[6:]


def test_a_rule_of_your_own_is_what_the_policy_learns(flags, tmp_path):
    def says_ok(reference, completion):
        return verifier.Verdict("correct" if "ok" in completion else "wrong", completion, "")

    out = cooper.train(config.parse([*flags, "--reward", "rule", "--steps", "15", "--out", str(tmp_path)]), says_ok)
    metrics = storage.read_log(out / "metrics.jsonl")
    assert metrics[0]["reward"] < 0.4 and metrics[-1]["eval_accuracy"] > 0.8


PROBLEMS = [Problem("What is 1 ?", "1"), Problem("What is 1 + 1 ?", "2"), Problem("3 ?", "3")]


def gradient_of(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))]).cpu()


TEXTS = [["2", "1", "ok ok"], ["2 <cut>", "0", "3"], ["3", "1", "2"]]  # only the first and the last have a positive


EARLIER = Example("What is 2 ?", "2", "2 ok", True)


REWRITES = {"1": ["1", "ok", "0"], "3": ["3", "3", "3"]}  # right, undecided, and at last wrong; never wrong


class Rewriter(Says):
    def __init__(self):
        self.left = copy.deepcopy(REWRITES)

    def ask(self, prompts, temperature, seed):
        return [marked((self.left.get(prompt.split('"')[1]) or ["0"]).pop(0)) for prompt in prompts]


def group_of(lm, problem, texts):
    words = [text.removesuffix(" <cut>") for text in texts]
    finished = ["<cut>" not in text for text in texts]
    ids = [lm.encode(text)[1:] + [0] * done for text, done in zip(words, finished, strict=True)]
    return grpo.Group(lm.encode(problem.question), ids, words, finished)


def take_a_step(monkeypatch, **settings):
    policy, reference, rm = make_lm(), make_lm(seed=1), make_rm()
    groups = [group_of(policy, p, texts) for p, texts in zip(PROBLEMS, TEXTS, strict=True)]
    monkeypatch.setattr(grpo, "rollout", lambda *_: groups)
    c = cooper.Settings(group_size=3, beta=0.3, **config.PAPERS_METHOD | settings)
    learners = {"policy": KeepGradients(policy.model), "reward_model": KeepGradients(rm.model)}
    run = cooper.Run(c, PROBLEMS, verifier.Rule(), policy, reference, rm, Rewriter(), learners, [EARLIER])
    cooper.cooper_step(run, PROBLEMS, random.Random(0))
    return run, groups


def check_a_step(monkeypatch, extended, **settings):
    settings |= {"std_floor": 0.6, "level_weight": 0.5, "replay": 2} if extended else {}
    run, groups = take_a_step(monkeypatch, temperature=0.7, **settings)

    def logit(question, answer, text):
        shown = f"<question>{question}</question>\n<reference_answer>{answer}</reference_answer>\n"
        ids = run.rm.tokenizer.encode(f"{shown}<completion>{text}</completion>")
        return run.rm.model(tensor([ids])).logits[0, 0].double()

    def logp(lm, prompt, ids):
        logits = lm.model(tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].double()
        return (logits / 0.7).log_softmax(-1)[range(len(ids)), ids]

    losses = []
    for p, group in zip(PROBLEMS, groups, strict=True):
        rewards = torch.stack([logit(p.question, p.reference, text) for text in group.texts]).sigmoid().detach()
        assert 0 < rewards.std() < 0.6
        advantages = (rewards - rewards.mean()) / (0.6 if extended else rewards.std())
        for ids, advantage in zip(group.completions, advantages, strict=True):
            mine = logp(run.policy, group.prompt, ids)
            ref_log_ratio = logp(run.ref_policy, group.prompt, ids).detach() - mine
            losses.append(-advantage * mine + 0.3 * (ref_log_ratio.exp() - ref_log_ratio - 1))
    positive, negative = logit("What is 1 ?", "1", "1"), logit("What is 1 ?", "1", "0")
    rm_loss = -(positive - negative).sigmoid().log()
    if extended:
        rm_loss -= 0.5 * (positive.sigmoid() * (1 - negative.sigmoid())).log()
        rm_loss -= logit("What is 2 ?", "2", "2 ok").sigmoid().log()
    for name, loss in ("policy", torch.cat(losses).mean()), ("reward_model", rm_loss):
        expected = gradient_of(loss, run.optimizers[name].model)
        assert (run.optimizers[name].gradient - expected).norm() < 1e-3 * expected.norm(), name


@pytest.mark.parametrize("plain_update", [False, True])
@pytest.mark.parametrize("extended", [False, True])
def test_a_step_has_the_gradients_of_figure_2(monkeypatch, extended, plain_update):
    check_a_step(monkeypatch, extended, plain_update=plain_update)


def test_pairs_reach_the_log_the_right_way_round(train, tmp_path):
    train("--group-size 32 --mine-negatives")
    pairs = storage.read_log(tmp_path / "run/pairs.jsonl")
    assert {row["source"] for row in pairs} == {"editor", "mined"}
    for row in pairs:
        assert not verifier.verify(row["reference"], row["negative"])
        assert 0 < row["positive_score"] < 1 and 0 < row["negative_score"] < 1
        assert "positive_question" in row or verifier.verify(row["reference"], row["positive"])


@pytest.fixture
def own_rm(flags):
    """The run fits its own RM."""
    flags[:] = [*with_no_rm(flags), *"--rm-samples 300 --rm-fit-epochs 1 --sample-batch 64".split()]


@pytest.mark.usefixtures("own_rm")
def test_a_task_that_is_not_maths_goes_from_a_csv_and_a_rule_file_to_evaluation(
    train, assets, tmp_path, monkeypatch, capsys
):
    file = tmp_path / "words.csv"
    file.write_text("Task,Result\n" + "".join(f"What {a} {b},ok\n" for a in "0123" for b in "0123"))
    rule = shutil.copy(ROOT / "examples/own_rule.py", tmp_path)
    task = f"--data {file} --columns question=Task,reference=Result --rule {rule}:last_word --stop ? --max-new-tokens 2"
    monkeypatch.setattr(assistant, "load", lambda *_: Says(lambda prompt: marked("is")))
    rm = "--rm-samples 1000 --rm-fit-lr 3e-3 --rm-fit-epochs 5 --rm-lr 1e-3"
    metrics = train(f"--policy {assets}/policy {task} {rm} --assistant http://127.0.0.1/v1 --steps 30")
    assert metrics[0]["eval_accuracy"] < 0.3 and metrics[-1]["eval_accuracy"] > 0.7
    assert {row["source"] for row in storage.read_log(tmp_path / "run/pairs.jsonl")} == {"assistant"}

    evaluation.main(f"policy --policy {tmp_path}/run/best_policy {task} --out {tmp_path}/all.jsonl".split())
    rows = storage.read_log(tmp_path / "all.jsonl")
    assert all(row["label"] == row["completion"].endswith("ok") for row in rows)
    assert sum(row["label"] for row in rows) > 0.7 * len(rows)


NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_one_step_of_a_real_policy(assets, tmp_path):
    rows = [{"input": f"What is {a} + {b}?", "target": float(a + b)} for a, b in [(1, 1), (2, 2), (2, 3)]]
    given = f"--policy {NAME} --reward-model {assets}/rm --data {write_jsonl(tmp_path / 'a.jsonl', rows)}"
    given += " --steps 1 --prompts-per-step 2 --group-size 4 --max-new-tokens 12 --eval-samples 1 --warmup 0"
    cooper.main([*given.split(), "--out", str(tmp_path / "run")])
    last = storage.read_log(tmp_path / "run/metrics.jsonl")[-1]
    assert last["kl"] == 0 and last["grad_norm"] > 0 and 0.01 < last["entropy"] < 5
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).lm_head.weight
        for name in (NAME, tmp_path / "run/policy")
    )
    assert 0 < (after - before).abs().max() < 2e-6  # AdamW's first step moves a weight by at most lr


SHORT_ANSWER = rules.load(f"{ROOT}/examples/own_rule.py:short_answer")


CAPITAL = Example("What is the capital of Argentina?", "Buenos Aires", "The capital is Buenos Aires.")


@pytest.mark.parametrize(
    "rewrite, cause",
    [
        (None, "missing"),
        ("I cannot help with that.", "form"),
        (marked(f"The capital is {'Lima' * 20}."), "length"),
        (marked("The capital is Buenos Aires."), "correct"),
        (marked("The capital is Buenos Aires or Lima."), "undecided"),
    ],
)
def test_refused_rewrites_are_counted_by_cause(rewrite, cause):
    pairs, refused = cooper.write_negatives(Says(lambda _: rewrite), [CAPITAL], random.Random(0), SHORT_ANSWER)
    assert (
        not pairs
        and [r.cause for r in refused] == [cause] * cooper.TRIES
        and refused[0].rewrite.completion in (rewrite or "")
    )


def only_yes(reference, completion):
    return completion == reference or None


@pytest.mark.parametrize("verdict, kept", [("No", True), ("Yes", False), (None, False)])
def test_a_rule_that_never_says_false_gets_negatives_only_from_a_trusted_judge(verdict, kept):
    judge = verdict and Says(lambda _: verdict)
    source = Says(lambda _: marked("The capital is Lima."))
    assert bool(cooper.write_negatives(source, [CAPITAL], random.Random(0), Rule(only_yes), judge=judge)[0]) == kept


def test_by_default_a_tiny_gap_between_wrong_answers_is_no_full_advantage():
    """A good RM gave an empty one 0.00010 and a wrong one 0.00008, which ruined a policy."""
    rewards = torch.tensor([[0.00010, 0.00008, 0.00008, 0.00008]])
    for c in (
        cooper.Settings(),
        config.parse("--policy p --data d".split()),
        config.parse("--preset cpu --data d".split()),
    ):
        assert grpo.group_advantages(rewards, c.std_floor).max() < 1e-3 and c.mine_negatives
    assert grpo.group_advantages(rewards, config.parse("--preset paper".split()).std_floor).max() > 1


def test_a_starved_run_stops_says_so_and_keeps_what_it_has(train, tmp_path, monkeypatch, capsys):
    def draw(logits, *rest, real=grpo.draw):  # the policy collapses to empty completions after step 2
        is_collapsed = len(storage.read_log(tmp_path / "run/metrics.jsonl")) > 2
        return tensor([0] * len(logits)) if is_collapsed else real(logits, *rest)

    monkeypatch.setattr(grpo, "draw", draw)
    assert train("--steps 100 --group-size 64 --eval-samples 512")[-1]["step"] == 12
    printed = capsys.readouterr().out
    assert "stopped at step 12 of 100" in printed and re.search("did harm.*run/best_policy", printed)
    assert re.search("right completions that the RM accepts: .* before, none to try after", printed)
    assert storage.checkpoints(tmp_path / "run")[-1].name == "step-00000012" and (tmp_path / "run/policy").exists()
    evaluation.main(f"compare --runs {tmp_path}/run --out {tmp_path}/a.png".split())


def test_checkpoints_keep_a_students_own_state(train, tmp_path, monkeypatch):
    def stage_2(run, *rest, real=cooper.stage_2):
        run.state["seen"] = [*run.state.get("seen", []), POSITIVE]
        run.state["average"] = (run.state.get("average", 0) + run.rm.model.score.weight.detach()) / 2
        states.append(copy.deepcopy(run.state))
        return real(run, *rest)

    states = []
    monkeypatch.setattr(cooper, "stage_2", stage_2)
    for more, out in ("--steps 3", "whole"), ("--steps 2", "parts"), ("--steps 3 --resume", "parts"):
        train(more, out)
    assert states[-1]["seen"] == [POSITIVE] * 3 and torch.equal(states[-1]["average"], states[2]["average"])
