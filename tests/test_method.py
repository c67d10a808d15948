"""One whole `cooper_step` against Figure 2 written out again. Then the method is broken on purpose, in many ways."""

import copy
import inspect
import random
import textwrap

import pytest
import torch
from conftest import KeepGradients, make_lm, make_rm

import assistant
import config
import cooper
import grpo
import runtime
import sampler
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


def check_a_step(monkeypatch):
    monkeypatch.setattr(runtime, "compute_dtype", lambda: torch.float32)
    policy, reference, rm = make_lm(), make_lm(seed=1), make_rm()
    groups = [group_of(policy, p, texts) for p, texts in zip(PROBLEMS, TEXTS, strict=True)]
    monkeypatch.setattr(sampler, "rollout", lambda *_: groups)
    c = config.Config("p", data="d", group_size=3, temperature=0.7, beta=0.3, std_floor=0.6, level_weight=0.5, replay=2)
    learners = {"policy": KeepGradients(policy.model), "reward_model": KeepGradients(rm.model)}
    run = cooper.Run(c, verifier.check, policy, reference, rm, Helper(), learners, PROBLEMS, [], [], [EARLIER])
    cooper.cooper_step(run, PROBLEMS, random.Random(0))

    def logit(question, answer, text):
        shown = f"<question>{question}</question>\n<reference_answer>{answer}</reference_answer>\n"
        ids = rm.tokenizer.encode(f"{shown}<completion>{text}</completion>")
        return rm.model(runtime.tensor([ids])).logits[0, 0].double()

    def logp(lm, prompt, ids):
        logits = lm.model(runtime.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].double()
        return (logits / 0.7).log_softmax(-1)[range(len(ids)), ids]

    losses = []
    for p, group in zip(PROBLEMS, groups, strict=True):
        rewards = torch.stack([logit(p.question, p.reference, text) for text in group.texts]).sigmoid().detach()
        assert 0 < rewards.std() < 0.6
        for ids, advantage in zip(group.completions, (rewards - rewards.mean()) / 0.6, strict=True):
            mine = logp(policy, group.prompt, ids)
            drift = logp(reference, group.prompt, ids).detach() - mine
            losses.append(-advantage * mine + 0.3 * (drift.exp() - drift - 1))
    positive, negative = logit("What is 1 ?", "1", "1"), logit("What is 1 ?", "1", "0")
    rm_loss = -(positive - negative).sigmoid().log() - 0.5 * (positive.sigmoid() * (1 - negative.sigmoid())).log()
    rm_loss -= logit("What is 2 ?", "2", "2 ok").sigmoid().log()
    for name, loss in ("policy", torch.cat(losses).mean()), ("reward_model", rm_loss):
        expected = gradient_of(loss, learners[name].model)
        assert (learners[name].gradient - expected).norm() < 1e-3 * expected.norm(), name


def test_a_step_has_the_gradients_of_figure_2(monkeypatch):
    check_a_step(monkeypatch)


@pytest.mark.parametrize(
    "function, right, broken",
    [
        (cooper.cooper_step, "[(positive, negative) for", "[(negative, positive) for"),
        (cooper.cooper_step, ", run.config.std_floor", ""),
        (cooper.cooper_step, "groups, advantages)", "groups, -advantages)"),
        (cooper.cooper_step, "if r.positive", 'if r.status == "correct"'),
        (cooper.reward, "if run.rm else", "if False else"),
        (cooper.reward, "Example(p.question, p.reference,", "Example(p.question, PROBLEMS[0].reference,"),
        (cooper.update_policy, "c.temperature", "1.0"),
        (cooper.update_policy, "run.reference", "run.policy"),
        (cooper.update_reward_model, "c.level_weight", "0"),
        (cooper.update_reward_model, "c.replay", "0"),
        (grpo.group_advantages, "shifted.mean(1, keepdim=True)", "shifted.mean()"),
        (grpo.grpo_loss.token_loss, "objective.beta * kl", "-objective.beta * kl"),
        (assistant.write_negatives, '== "wrong"', '!= "correct"'),
        (verify_rm.contrastive_update, "positive - negative", "negative - positive"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_that_check_notices_a_broken_method(function, right, broken, monkeypatch):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    module = inspect.getmodule(function)
    scope = vars(module) | {"PROBLEMS": PROBLEMS}
    exec(source.replace(right, broken), scope)
    monkeypatch.setattr(module, function.__name__, scope[function.__name__])
    with pytest.raises(AssertionError, match="^(policy|reward_model)"):
        check_a_step(monkeypatch)


def test_pairs_reach_the_log_the_right_way_round(train, tmp_path):
    train("--group-size 32 --mine-negatives")
    pairs = runtime.read_log(tmp_path / "run/pairs.jsonl")
    assert {row["source"] for row in pairs} == {"stand-in", "mined"}
    for row in pairs:
        assert not verifier.verify(row["reference"], row["negative"])
        assert "positive_question" in row or verifier.verify(row["reference"], row["positive"])
