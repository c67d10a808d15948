"""The policy update, against each model's own plain forward pass."""

import pytest
import torch
import transformers
from conftest import KeepGradients, make_lm, make_model, make_tokenizer, tensor

import grpo
from cooper_rl import runtime, storage
from cooper_rl.models.cuda_graph import FastModel
from grpo import Objective, Sampling

QUESTIONS = ["What is 1 + 2 + 3 + 0 ?", "1", "", "What is 2 ?"]
ADVANTAGES = torch.tensor([[1.0, -2, 0.5], [0, 0, 0], [-1, 0.3, 2], [0.2, 1, -1]])


def plain_logits(lm, ids):
    return lm.model(tensor([ids])).logits[0]


def plain_logprobs(lm, prompt, completion, temperature):
    logp = (plain_logits(lm, prompt + completion)[len(prompt) - 1 : -1] / temperature).log_softmax(-1)
    return logp[range(len(completion)), completion]


def plain_gradient(lm, reference, groups, o):
    """One unpadded sequence at a time, with the mean over all tokens at the end."""
    losses = []
    for group, advantages in zip(groups, ADVANTAGES, strict=True):
        for completion, advantage in zip(group.completions, advantages, strict=True):
            logp = plain_logprobs(lm, group.prompt, completion, o.temperature)
            d = plain_logprobs(reference, group.prompt, completion, o.temperature).detach() - logp
            losses.append(-advantage * logp + o.beta * (d.exp() - d - 1))
    torch.cat(losses).mean().backward()
    (kept := KeepGradients(lm.model)).step()
    kept.zero_grad()
    return kept.gradient


@pytest.mark.parametrize("budget, beta", [(1, 0.1), (40, 0.0), (4096, 0.1)])
@pytest.mark.parametrize(
    "kind, options, plain_head",
    [
        ("llama", {}, True),
        ("llama", {"recompute": True, "tie_word_embeddings": True}, True),
        ("gpt2", {}, True),  # learnt positions, and dropout 0.1
        ("mistral", {"sliding_window": 4}, True),
        ("gemma2", {"head_dim": 8, "attn_logit_softcapping": None}, False),  # a soft cap
        ("cohere", {}, False),  # a scale
        ("granite", {"logits_scaling": 4.0}, False),
        ("phi", {}, False),  # a head bias
    ],
)
def test_gradient_equals_the_plain_computation(kind, options, plain_head, budget, beta):
    lm, reference = make_lm(kind, **options), make_lm(kind, seed=1, **options)
    assert lm.plain_head == plain_head
    groups = grpo.rollout(lm, QUESTIONS, 3, Sampling(12), seed=0)
    assert len({len(c) for group in groups for c in group.completions}) > 1
    objective, kept = Objective(0.7, 0.2, beta), KeepGradients(lm.model)
    grpo.update_policy(lm, reference, kept, groups, ADVANTAGES, objective, budget)
    expected = plain_gradient(lm, reference, groups, objective)
    assert (kept.gradient - expected).norm() < 1e-4 * expected.norm()


def test_each_prompt_runs_once_and_tied_groups_not_at_all():
    lm = make_lm()
    groups = [grpo.Group([1] * 50, [[4, 0]] * 3, [], []), grpo.Group([2] * 50, [[5, 0]] * 3, [], [])]
    seen = []
    lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    grpo.update_policy(lm, None, KeepGradients(lm.model), groups, ADVANTAGES[:2], Objective(beta=0), 60)
    assert seen == [49, 2, 2, 2]


def test_entropy_is_the_mean_over_the_groups_that_ran():
    lm = make_lm()
    groups = [grpo.Group([1, 4], [[5, 0]] * 3, [], []), grpo.Group([2], [[6, 6, 0]] * 3, [], [])]
    stats = grpo.update_policy(lm, None, KeepGradients(lm.model), groups, ADVANTAGES[:2], Objective(beta=0), 60)
    expected = torch.distributions.Categorical(logits=plain_logits(lm, [1, 4, 5])[1:]).entropy().mean()
    assert stats["entropy"] == pytest.approx(expected.item(), rel=1e-4)


def test_bf16_compute_stays_close_and_starts_at_zero_kl():
    lm, reference = (make_lm(initializer_range=0.1, dtype=torch.bfloat16) for _ in range(2))
    groups, kept = grpo.rollout(lm, QUESTIONS, 3, Sampling(12), seed=0), KeepGradients(lm.model)
    assert grpo.update_policy(lm, reference, kept, groups, ADVANTAGES, Objective(), 64)["kl"] == 0
    expected = plain_gradient(lm, reference, groups, Objective())
    assert 0 < (kept.gradient - expected).norm() < 0.05 * expected.norm()


def test_dropout_is_off_and_later_updates_are_clipped():
    lm, reference = make_lm("gpt2", resid_pdrop=0.1), make_lm("gpt2", resid_pdrop=0.1)
    groups = grpo.rollout(lm, QUESTIONS, 3, Sampling(12, 0.7), seed=0)
    arguments = groups, ADVANTAGES, Objective(0.7, clip=1e-4), 64
    stats = grpo.update_policy(lm, reference, runtime.Learner(lm.model, lr=0), *arguments, updates=2)
    assert stats["kl"] == 0 and stats["clip_share"] == 0
    stats = grpo.update_policy(lm, reference, runtime.Learner(lm.model, lr=0.01), *arguments, updates=2)
    assert stats["kl"] > 0 and stats["clip_share"] > 0.1


def test_the_stop_token_gets_gradient_when_it_is_also_the_pad():
    lm = make_lm()
    groups = [grpo.Group([1, 4], [[0], [5, 6]], [], [])]
    before = plain_logprobs(lm, [1, 4], [0], 1).item()
    learner = runtime.Learner(lm.model, 1e-3, weight_decay=0)
    grpo.update_policy(lm, None, learner, groups, torch.tensor([[1.0, 0.0]]), Objective(beta=0), 64)
    assert plain_logprobs(lm, [1, 4], [0], 1).item() > before


@pytest.mark.parametrize("value", [0.35, 0.7, 0.1])
def test_a_tied_group_has_no_advantage(value):
    for size in range(2, 20):
        assert not grpo.group_advantages(torch.full((1, size), value)).any()


def test_the_floor_shrinks_noise_and_leaves_right_or_wrong_rewards_alone():
    rewards = torch.tensor([[0.001] * 15 + [0.01], [0.0] * 15 + [1.0]])
    plain, floored = grpo.group_advantages(rewards), grpo.group_advantages(rewards, std_floor=0.25)
    torch.testing.assert_close(plain, (rewards - rewards.mean(1, True)) / rewards.std(1, keepdim=True))
    assert floored[0].abs().max() < 0.04 and torch.equal(floored[1], plain[1])


def test_a_bf16_checkpoint_with_a_tied_head_trains_in_fp32_and_reloads(tmp_path):
    start = make_lm(tie_word_embeddings=True)
    storage.export(start.model.bfloat16(), start.tokenizer, tmp_path / "start")
    (tmp_path / "start/generation_config.json").write_text('{"do_sample": false, "top_k": 3, "eos_token_id": 0}')
    lm = grpo.LanguageModel.load(str(tmp_path / "start"))
    before = torch.nn.utils.parameters_to_vector(lm.model.parameters()).clone()
    groups = grpo.rollout(lm, QUESTIONS, 3, Sampling(12), seed=0)
    grpo.update_policy(lm, None, runtime.Learner(lm.model, 1e-6), groups, ADVANTAGES, Objective(beta=0), 64)
    assert (torch.nn.utils.parameters_to_vector(lm.model.parameters()) != before).float().mean() > 0.95
    storage.export(lm.model, lm.tokenizer, tmp_path / "end")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "end").to(runtime.device())
    torch.testing.assert_close(reloaded(tensor([[1, 4]])).logits[0], plain_logits(lm, [1, 4]))


@pytest.mark.parametrize("kind", [grpo.LanguageModel, FastModel])
@pytest.mark.parametrize("updates, beta", [(1, 0.1), (3, 0.1), (3, 0.0)])
def test_the_fast_update_has_the_gradient_and_the_metrics_of_the_plain_one(updates, beta, kind):
    """Later updates are off-policy, so the ratio and the clip count too."""

    class Descend(KeepGradients):
        def step(self):
            for p in self.model.parameters():
                p.data -= 0.02 * p.grad
            super().step()

    plain, fast, reference = (kind(make_model(seed=seed), make_tokenizer()) for seed in (0, 0, 1))
    groups, objective = grpo.rollout(plain, QUESTIONS, 3, Sampling(12), seed=0), Objective(0.7, 0.05, beta)
    expected = Descend(plain.model)
    logged = grpo.plain_update(plain, reference, expected, groups, ADVANTAGES, objective, updates)
    stats = grpo.update_policy(fast, reference, got := Descend(fast.model), groups, ADVANTAGES, objective, 40, updates)
    assert (got.gradient - expected.gradient).norm() < 1e-3 * expected.gradient.norm()
    assert (stats["clip_share"] > 0) == (updates > 1) and stats == pytest.approx(logged, abs=1e-4)
