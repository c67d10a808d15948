"""One `cooper_step` against Figure 2 written out again, that method broken on purpose, and whole runs."""

import copy
import inspect
import json
import random
import shutil
import textwrap

import pytest
import torch
import transformers
from conftest import ROOT, KeepGradients, Says, changed, make_lm, make_rm, tensor, with_no_rm, write_jsonl
from safetensors.torch import load_file

import cooper
import eval as evaluation
import grpo
import verifier
import verify_rm
from cooper_rl import assistant, config, rules, storage
from cooper_rl.assistant import Assistant
from cooper_rl.data import Problem
from cooper_rl.rules import Rule
from cooper_rl.run.state import Run
from verify_rm import Example

POSITIVE = Example("What is 3 + 4?", "7", "3 + 4 = 7. The answer is 7.")


class Scripted(Assistant):
    def __init__(self, *rounds):
        self.rounds, self.asked = list(rounds), []

    def ask(self, prompts, temperature, seed):
        self.asked.append(len(prompts))
        return self.rounds.pop(0)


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
    assert [r.cause for r in refused] == ["correct", "missing", "undecided", "form", "correct"]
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
    run = Run(config.Config(prompts_per_step=4), *[None] * 6, list(range(6)), [], [])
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


class Rewriter(Assistant):
    def __init__(self):
        self.left = copy.deepcopy(REWRITES)

    def ask(self, prompts, temperature, seed):
        return [(self.left.get(prompt.split('"')[3]) or ["0"]).pop(0) for prompt in prompts]


def group_of(lm, problem, texts):
    words = [text.removesuffix(" <cut>") for text in texts]
    finished = ["<cut>" not in text for text in texts]
    ids = [lm.encode(text)[1:] + [0] * done for text, done in zip(words, finished, strict=True)]
    return grpo.Group(lm.encode(problem.question), ids, words, finished)


def take_a_step(monkeypatch, **settings):
    policy, reference, rm = make_lm(), make_lm(seed=1), make_rm()
    groups = [group_of(policy, p, texts) for p, texts in zip(PROBLEMS, TEXTS, strict=True)]
    monkeypatch.setattr(grpo, "rollout", lambda *_: groups)
    c = config.Config("p", data="d", assistant="a", group_size=3, beta=0.3, **settings)
    learners = {"policy": KeepGradients(policy.model), "reward_model": KeepGradients(rm.model)}
    run = Run(c, rules.MATHS, policy, reference, rm, Rewriter(), learners, PROBLEMS, [], [], [EARLIER])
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


@pytest.mark.parametrize(
    "function, right, broken, extended",
    [
        (cooper.write_negatives, "(positives[i], negatives[i]) for", "(negatives[i], positives[i]) for", False),
        (cooper.pick_positives, "if r.positive", 'if r.status == "correct"', False),
        (cooper.cooper_step, "optimizer, groups, advantages", "optimizer, groups, -advantages", False),
        (cooper.reward, "if run.rm else", "if False else", False),
        (cooper.reward, "(problems, groups)", "(PROBLEMS[:1] * 3, groups)", False),
        (cooper.cooper_step, "c.objective(),", "grpo.Objective(1.0, beta=c.beta),", False),
        (cooper.cooper_step, "run.ref_policy,", "run.policy,", False),
        (grpo.group_advantages, "shifted.mean(1, keepdim=True)", "shifted.mean()", False),
        (grpo.group_advantages, "std.clamp(min=max(std_floor, 1e-6))", "0.6", False),
        (grpo.group_advantages, "rewards.shape[1] - 1", "rewards.shape[1]", False),
        (grpo.plain_update, ", int(num_tokens)", "", False),
        (grpo.grpo_loss.token_loss, "objective.beta * kl", "-objective.beta * kl", False),
        (cooper.write_negatives, 'verdict == "wrong"', 'verdict != "correct"', False),
        (verify_rm.contrastive_loss, "positive - negative", "negative - positive", False),
        (cooper.cooper_step, ", c.std_floor", "", True),
        (cooper.cooper_step, "c.level_weight", "0", True),
        (cooper.cooper_step, "c.replay", "0", True),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_that_check_notices_a_broken_method(function, right, broken, extended, monkeypatch):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    module = inspect.getmodule(function)
    scope = vars(module) | {"PROBLEMS": PROBLEMS}
    exec(source.replace(right, broken), scope)
    monkeypatch.setattr(module, function.__name__, scope[function.__name__])
    with pytest.raises(AssertionError, match="^(policy|reward_model)"):
        check_a_step(monkeypatch, extended, plain_update=function.__name__ == "plain_update")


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
    monkeypatch.setattr(assistant, "load", lambda *_: Says(lambda prompt: "is"))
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
        (f"The capital is {'Lima' * 20}.", "length"),
        ("The capital is Buenos Aires.", "correct"),
        ("The capital is Buenos Aires or Lima.", "undecided"),
    ],
)
def test_refused_rewrites_are_counted_by_cause(rewrite, cause):
    pairs, refused = cooper.write_negatives(Says(lambda _: rewrite), [CAPITAL], random.Random(0), SHORT_ANSWER)
    assert not pairs and [(r.cause, r.rewrite.completion) for r in refused] == [(cause, rewrite or "")] * cooper.TRIES


def only_yes(reference, completion):
    return completion == reference or None


@pytest.mark.parametrize("verdict, kept", [("No", True), ("Yes", False), (None, False)])
def test_a_rule_that_never_says_false_gets_negatives_only_from_a_trusted_judge(verdict, kept):
    judge = verdict and Says(lambda _: verdict)
    source = Says(lambda _: "The capital is Lima.")
    assert bool(cooper.write_negatives(source, [CAPITAL], random.Random(0), Rule(only_yes), judge=judge)[0]) == kept
