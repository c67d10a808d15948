"""One whole `cooper_step` against Figure 2 written out again. Then the method is broken on purpose, in many ways."""

import copy
import importlib
import inspect
import random
import re
import shutil
import textwrap
from types import SimpleNamespace

import pytest
import torch
import transformers
from conftest import ROOT, KeepGradients, make_lm, make_model, make_rm, make_tokenizer

import assistant
import config
import cooper
import grpo
import runtime
import sampler
import storage
import verifier
import verify_rm
from records import Example, Problem

PROBLEMS = [Problem("What is 1 ?", "1"), Problem("What is 1 + 1 ?", "2"), Problem("3 ?", "3")]
TEXTS = [["2", "1", "ok ok"], ["2 <cut>", "0", "3"], ["3", "1", "2"]]  # only the first and the last have a positive
REWRITES = {"1": ["1", "ok", "0"], "3": ["3", "3", "3"]}  # right, undecided, and at last wrong; never wrong
EARLIER = Example("What is 2 ?", "2", "2 ok", True)


class Helper:
    failures = 0

    def __init__(self):
        self.left = copy.deepcopy(REWRITES)

    def ask(self, prompts, temperature, seed):
        return [(self.left.get(prompt.split('"')[1]) or ["0"]).pop(0) for prompt in prompts]


def group_of(lm, problem, texts):
    words = [text.removesuffix(" <cut>") for text in texts]
    finished = ["<cut>" not in text for text in texts]
    ids = [lm.encode(text)[1:] + [0] * done for text, done in zip(words, finished, strict=True)]
    return sampler.Group(lm.encode(problem.question), ids, words, finished)


def gradient_of(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))]).cpu()


def take_a_step(monkeypatch, **settings):
    monkeypatch.setattr(runtime, "compute_dtype", lambda: torch.float32)
    policy, reference, rm = make_lm(), make_lm(seed=1), make_rm()
    groups = [group_of(policy, p, texts) for p, texts in zip(PROBLEMS, TEXTS, strict=True)]
    monkeypatch.setattr(sampler, "rollout", lambda *_: groups)
    c = config.Config("p", data="d", group_size=3, beta=0.3, **settings)
    learners = {"policy": KeepGradients(policy.model), "reward_model": KeepGradients(rm.model)}
    run = cooper.Run(c, verifier.check, policy, reference, rm, Helper(), learners, PROBLEMS, [], [], [EARLIER])
    cooper.cooper_step(run, PROBLEMS, random.Random(0))
    return run, groups


def check_a_step(monkeypatch, guards, **settings):
    settings |= {"std_floor": 0.6, "level_weight": 0.5, "replay": 2} if guards else {}
    run, groups = take_a_step(monkeypatch, temperature=0.7, **settings)

    def logit(question, answer, text):
        shown = f"<question>{question}</question>\n<reference_answer>{answer}</reference_answer>\n"
        ids = run.rm.tokenizer.encode(f"{shown}<completion>{text}</completion>")
        return run.rm.model(runtime.tensor([ids])).logits[0, 0].double()

    def logp(lm, prompt, ids):
        logits = lm.model(runtime.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].double()
        return (logits / 0.7).log_softmax(-1)[range(len(ids)), ids]

    losses = []
    for p, group in zip(PROBLEMS, groups, strict=True):
        rewards = torch.stack([logit(p.question, p.reference, text) for text in group.texts]).sigmoid().detach()
        assert 0 < rewards.std() < 0.6
        advantages = (rewards - rewards.mean()) / (0.6 if guards else rewards.std())
        for ids, advantage in zip(group.completions, advantages, strict=True):
            mine = logp(run.policy, group.prompt, ids)
            drift = logp(run.reference, group.prompt, ids).detach() - mine
            losses.append(-advantage * mine + 0.3 * (drift.exp() - drift - 1))
    positive, negative = logit("What is 1 ?", "1", "1"), logit("What is 1 ?", "1", "0")
    rm_loss = -(positive - negative).sigmoid().log()
    if guards:
        rm_loss -= 0.5 * (positive.sigmoid() * (1 - negative.sigmoid())).log()
        rm_loss -= logit("What is 2 ?", "2", "2 ok").sigmoid().log()
    for name, loss in ("policy", torch.cat(losses).mean()), ("reward_model", rm_loss):
        expected = gradient_of(loss, run.learners[name].model)
        assert (run.learners[name].gradient - expected).norm() < 1e-3 * expected.norm(), name


@pytest.mark.parametrize("plain_update", [False, True])
@pytest.mark.parametrize("guards", [False, True])
def test_a_step_has_the_gradients_of_figure_2(monkeypatch, guards, plain_update):
    check_a_step(monkeypatch, guards, plain_update=plain_update)


@pytest.mark.parametrize(
    "function, right, broken, guards",
    [
        (cooper._pairs, "[(positive, negative) for", "[(negative, positive) for", False),
        (cooper._pairs, "if r.positive", 'if r.status == "correct"', False),
        (cooper.cooper_step, "groups, advantages)", "groups, -advantages)", False),
        (cooper.reward, "if run.rm else", "if False else", False),
        (cooper.reward, "Example(p.question, p.reference,", "Example(p.question, PROBLEMS[0].reference,", False),
        (cooper.update_policy, "c.temperature", "1.0", False),
        (cooper.update_policy, "run.reference,", "run.policy,", False),
        (grpo.group_advantages, "shifted.mean(1, keepdim=True)", "shifted.mean()", False),
        (grpo.group_advantages, "std.clamp(min=max(std_floor, 1e-6))", "0.6", False),
        (grpo.group_advantages, "rewards.shape[1] - 1", "rewards.shape[1]", False),
        (grpo.plain_update, "kl - surrogate", "kl + surrogate", False),
        (grpo.grpo_loss.token_loss, "objective.beta * kl", "-objective.beta * kl", False),
        (assistant.write_negatives, '== "wrong"', '!= "correct"', False),
        (verify_rm.contrastive_loss, "positive - negative", "negative - positive", False),
        (cooper.cooper_step, ", c.std_floor", "", True),
        (cooper.update_reward_model, "c.level_weight", "0", True),
        (cooper.update_reward_model, "c.replay", "0", True),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_that_check_notices_a_broken_method(function, right, broken, guards, monkeypatch):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    module = inspect.getmodule(function)
    scope = vars(module) | {"PROBLEMS": PROBLEMS}
    exec(source.replace(right, broken), scope)
    monkeypatch.setattr(module, function.__name__, scope[function.__name__])
    with pytest.raises(AssertionError, match="^(policy|reward_model)"):
        check_a_step(monkeypatch, guards, plain_update=function.__name__ == "plain_update")


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("plain_cooper")


def test_the_plain_file_has_the_gradients_of_the_real_step(plain, monkeypatch):
    run, groups = take_a_step(monkeypatch)

    def wrap(thing):
        kept = KeepGradients(thing.model)
        return SimpleNamespace(net=thing.model, tokenizer=thing.tokenizer, kept=kept, update=lambda: kept.step(0))

    def sample(lm, prompts):
        if lm is helper:
            return SimpleNamespace(texts=[REWRITES[prompt.split('"')[1]][i % 3] for i, prompt in enumerate(prompts)])
        before, in_prompt = runtime.pad([group.prompt for group in groups for _ in group.texts], left=True)
        after, mask = runtime.pad([ids for group in groups for ids in group.completions])
        ids, real = torch.cat([before, after], 1), torch.cat([in_prompt, mask], 1).bool()
        texts, finished = (sum((getattr(group, name) for group in groups), []) for name in ("texts", "finished"))
        return plain.Samples(ids, real, mask.bool(), texts, finished)

    policy, start, rm = map(wrap, [run.policy, run.reference, run.rm])
    helper = SimpleNamespace(tokenizer=SimpleNamespace(chat_template="follows instructions"))
    for name, value in dict(sample=sample, BETA=0.3, G=3, MICRO_BATCH=4).items():
        monkeypatch.setattr(plain, name, value)
    plain.cooper_step(policy, start, rm, helper, [(p.question, p.reference) for p in PROBLEMS], "cooper")
    for name, model in ("policy", policy), ("reward_model", rm):
        expected = run.learners[name].gradient
        assert (model.kept.gradient - expected).norm() < 1e-3 * expected.norm(), name


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }} ok"])
def test_the_plain_file_masks_what_follows_the_end(plain, template, tmp_path):
    storage.export(make_model(initializer_range=0.1), make_tokenizer(chat_template=template), tmp_path / "lm")
    group = plain.sample(plain.Model(transformers.AutoModelForCausalLM, tmp_path / "lm"), ["What is 1 ?", "1"] * 32)
    rows = group.ids[:, 5:].tolist()  # the prompt has a BOS or an "ok"
    assert group.mask.sum(1).tolist() == [row.index(0) + 1 if 0 in row else len(row) for row in rows]
    assert group.finished == [0 in row for row in rows] and len(set(group.finished)) == 2


@pytest.fixture
def folder(assets, tmp_path):
    shutil.copytree(assets / "policy", tmp_path / "policy")
    shutil.copytree(assets / "rm", tmp_path / "reward_model")
    for name in "train.jsonl", "test.jsonl":
        (tmp_path / name).write_text((assets / "problems.jsonl").read_text().replace("answer", "reference"))
    return tmp_path


@pytest.mark.parametrize("reward", ["rule", "static", "cooper"])
def test_the_plain_file_shows_reward_beside_accuracy(plain, folder, reward, monkeypatch, capsys):
    monkeypatch.setattr(plain, "MAX_NEW_TOKENS", 2)
    monkeypatch.setattr("sys.argv", ["plain", str(folder), "--reward", reward, "--steps", "2", "--questions", "300"])
    plain.main()
    printed = capsys.readouterr().out
    assert re.search(r"step 2: accuracy [\d.]+%, reward 0\.\d\d", printed)
    assert ("wrong, at 0.00" in printed) == (reward == "rule") and ("its negative" in printed) == (reward == "cooper")


def test_the_plain_file_names_a_mistyped_folder_and_an_untrained_rm(plain, folder, monkeypatch):
    shutil.copytree(folder / "policy", folder / "reward_model", dirs_exist_ok=True)
    for given, message in (folder / "typo", "typo has no"), (folder, "reward_model is not trained"):
        monkeypatch.setattr("sys.argv", ["plain", str(given)])
        with pytest.raises(SystemExit, match=message):
            plain.main()


def test_pairs_reach_the_log_the_right_way_round(train, tmp_path):
    train("--group-size 32 --mine-negatives")
    pairs = runtime.read_log(tmp_path / "run/pairs.jsonl")
    assert {row["source"] for row in pairs} == {"stand-in", "mined"}
    for row in pairs:
        assert not verifier.verify(row["reference"], row["negative"])
        assert "positive_question" in row or verifier.verify(row["reference"], row["positive"])
