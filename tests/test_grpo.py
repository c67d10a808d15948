"""Sampling and the policy update, against each model's own plain forward pass."""

import collections

import pytest
import torch
import transformers
from conftest import WORDS, KeepGradients, make_lm, make_tokenizer

import grpo
import runtime
from grpo import Objective, Sampling

QUESTIONS = ["What is 1 + 2 + 3 + 0 ?", "1", "", "What is 2 ?"]
ADVANTAGES = torch.tensor([[1.0, -2, 0.5], [0, 0, 0], [-1, 0.3, 2], [0.2, 1, -1]])


def plain_logits(lm, ids):
    return lm.model(runtime.tensor([ids])).logits[0]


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
    (kept := KeepGradients(lm.model)).step(0)
    return kept.gradient


@pytest.fixture(autouse=True)
def in_fp32(monkeypatch):
    monkeypatch.setattr(runtime, "compute_dtype", lambda: torch.float32)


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


def test_bf16_compute_stays_close_and_starts_at_zero_kl(monkeypatch):
    lm, reference = make_lm(initializer_range=0.1), make_lm(initializer_range=0.1)
    monkeypatch.setattr(runtime, "compute_dtype", lambda: torch.bfloat16)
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


@pytest.mark.parametrize("kind, options", [("gpt2", {}), ("llama", {}), ("mistral", {"sliding_window": 4})])
def test_padded_cached_decoding_equals_plain_decoding(kind, options, monkeypatch):
    """Follow the sampler's logits at every token, as rows finish and leave and the cache grows."""
    lm, seen, draw = make_lm(kind, **options), [], grpo.draw

    def scripted(logits, *rest):  # row 0 stops at once and row 1 later; the others never do
        seen.append(logits[-1])
        tokens = draw(logits, *rest).clamp(min=4)
        tokens[0] *= len(seen) not in (1, 12)
        return tokens

    monkeypatch.setattr(grpo, "draw", scripted)
    groups = grpo.rollout(lm, QUESTIONS, 1, Sampling(80), seed=0)
    assert [(len(g.completions[0]), g.finished[0]) for g in groups] == [(1, True), (12, True), (80, False), (80, False)]
    expected = plain_logits(lm, groups[-1].prompt + groups[-1].completions[0])[len(groups[-1].prompt) - 1 : -1]
    torch.testing.assert_close(torch.stack(seen), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("engine", grpo.ENGINES)
@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_samples_follow_the_tempered_distribution_whatever_the_checkpoint_says(engine, top_p):
    lm, n = make_lm(vocab_size=200, initializer_range=0.1), 1000
    lm.model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=5.0)
    state = torch.get_rng_state()
    (group,) = grpo.rollout(lm, ["What is 1 ?"], n, Sampling(1, 0.7, top_p, 500, engine), seed=0)
    assert torch.equal(state, torch.get_rng_state())
    probs, order = (plain_logits(lm, group.prompt)[-1] / 0.7).softmax(-1).sort(descending=True)
    probs = probs[: int((probs.cumsum(0) < top_p).sum()) + 1]
    counts = collections.Counter(c[0] for c in group.completions)
    observed = torch.tensor([counts[token] for token in order.tolist()[: len(probs)]]).cumsum(0) / n
    distance = (observed - (probs / probs.sum()).cumsum(0).cpu()).abs().max()
    assert observed[-1] == 1 and distance < 1.63 / n**0.5  # Kolmogorov-Smirnov at 1%
    assert max(counts) >= len(WORDS) and group.texts[group.completions.index([max(counts)])] == ""


def test_both_engines_decode_alike_and_leave_the_model_trainable():
    lm = make_lm()
    loop, continuous = (grpo.rollout(lm, QUESTIONS, 3, Sampling(20, 0, 1, 5, e), 0) for e in grpo.ENGINES)
    assert loop == continuous
    assert grpo.update_policy(lm, make_lm(), KeepGradients(lm.model), loop, ADVANTAGES, Objective(), 64)["kl"] == 0


def test_partial_results_of_continuous_batching_are_an_error(monkeypatch):
    lm = make_lm()
    monkeypatch.setattr(lm.model, "generate_batch", lambda *a, **k: {})
    with pytest.raises(ValueError, match="lost requests"):
        grpo.rollout(lm, QUESTIONS, 1, Sampling(4, engine="continuous"), 0)


def test_the_sampler_keeps_few_rows_in_flight():
    lm, rows = make_lm(), []
    lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: rows.append(len(ids[0])))
    grpo.rollout(lm, ["1"], 50, Sampling(3, batch=7), 0)
    assert rows[0] == 1 and max(rows) == 7


def test_stops_on_a_second_eos_id():
    (group,) = grpo.rollout(make_lm(eos_token_id=[0, 3], initializer_range=0.02), ["1"], 40, Sampling(200), 0)
    assert {c[-1] for c in group.completions} == {0, 3} and all(group.finished)
    assert not any({0, 3} & set(c[:-1]) for c in group.completions) and "<end>" not in "".join(group.texts)


@pytest.mark.parametrize("template", [None, "{{ bos_token }} {{ messages[0].content }} ok"])
def test_exactly_one_bos(template):
    lm = grpo.LanguageModel(make_lm().model, make_tokenizer(chat_template=template))
    (group,) = grpo.rollout(lm, ["What"], 1, Sampling(1), 0)  # evaluation comes through here too
    assert group.prompt == [1, WORDS.index("What")] + [WORDS.index("ok")] * bool(template)


def test_a_bf16_checkpoint_with_a_tied_head_trains_in_fp32_and_reloads(tmp_path):
    start = make_lm(tie_word_embeddings=True)
    runtime.export(start.model.bfloat16(), start.tokenizer, tmp_path / "start")
    (tmp_path / "start/generation_config.json").write_text('{"do_sample": false, "top_k": 3, "eos_token_id": 0}')
    lm = grpo.LanguageModel.load(str(tmp_path / "start"))
    before = torch.nn.utils.parameters_to_vector(lm.model.parameters()).clone()
    groups = grpo.rollout(lm, QUESTIONS, 3, Sampling(12), seed=0)
    grpo.update_policy(lm, None, runtime.Learner(lm.model, 1e-6), groups, ADVANTAGES, Objective(beta=0), 64)
    assert (torch.nn.utils.parameters_to_vector(lm.model.parameters()) != before).float().mean() > 0.95
    runtime.export(lm.model, lm.tokenizer, tmp_path / "end")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "end").to(runtime.device())
    torch.testing.assert_close(reloaded(runtime.tensor([[1, 4]])).logits[0], plain_logits(lm, [1, 4]))
