"""Sampling and the policy's update, against each model's own plain forward pass."""

import collections
import contextlib
import functools
import itertools
import json
import math

import pytest
import tokenizers
import torch
import transformers
from conftest import ROOT, WORDS, KeepGradients, make_lm, make_model, make_tokenizer, plain_logits, tensor

import grpo
import verifier
import verify_rm
from cooper_rl import models, runtime, storage
from cooper_rl.models import cuda_graph
from grpo import Objective, Prompting, Sampling

QUESTIONS = ["What is 1 + 2 + 3 + 0 ?", "1", "", "What is 2 ?"]


ADVANTAGES = torch.tensor([[1.0, -2, 0.5], [0, 0, 0], [-1, 0.3, 2], [0.2, 1, -1]])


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
    stats = grpo.update_policy(lm, reference, models.Optimizer(lm.model, lr=0), *arguments, updates=2)
    assert stats["kl"] == 0 and stats["clip_share"] == 0
    stats = grpo.update_policy(lm, reference, models.Optimizer(lm.model, lr=0.01), *arguments, updates=2)
    assert stats["kl"] > 0 and stats["clip_share"] > 0.1


def test_the_stop_token_gets_gradient_when_it_is_also_the_pad():
    lm = make_lm()
    groups = [grpo.Group([1, 4], [[0], [5, 6]], [], [])]
    before = plain_logprobs(lm, [1, 4], [0], 1).item()
    learner = torch.optim.SGD(lm.model.parameters(), 1e-3)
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
    grpo.update_policy(lm, None, models.Optimizer(lm.model, 1e-6), groups, ADVANTAGES, Objective(beta=0), 64)
    assert (torch.nn.utils.parameters_to_vector(lm.model.parameters()) != before).float().mean() > 0.95
    storage.export(lm.model, lm.tokenizer, tmp_path / "end")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "end").to(runtime.device())
    torch.testing.assert_close(reloaded(tensor([[1, 4]])).logits[0], plain_logits(lm, [1, 4]))


@pytest.mark.parametrize("kind", [grpo.LanguageModel, models.FastModel])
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


@pytest.mark.parametrize(
    "kind, options, engine",
    [(kind, {}, engine) for kind in ("gpt2", "llama") for engine in ("loop", "graph")]
    + [("mistral", {"sliding_window": 4}, "loop")],
)
def test_padded_cached_decoding_equals_plain_decoding(kind, options, engine, monkeypatch):
    """Follow the sampler's logits at every token, as rows finish and leave and the cache grows."""
    lm, seen, draw = make_lm(kind, engine=engine, **options), [], grpo.draw

    def scripted(logits, *rest):  # row 0 stops at once and row 1 later; the others never do
        seen.append(logits[-1])
        tokens = draw(logits, *rest).clamp(min=4)
        if len(seen) in (1, 12):
            tokens[0 if len(seen) == 1 else -3] = 0
        return tokens

    monkeypatch.setattr(grpo, "draw", scripted)
    monkeypatch.setattr(cuda_graph, "FEW_ROWS", 0)
    groups = grpo.rollout(lm, QUESTIONS, 1, Sampling(80), seed=0)
    assert [(len(g.completions[0]), g.finished[0]) for g in groups] == [(1, True), (12, True), (80, False), (80, False)]
    expected = plain_logits(lm, groups[-1].prompt + groups[-1].completions[0])[len(groups[-1].prompt) - 1 : -1]
    torch.testing.assert_close(torch.stack(seen), expected, atol=1e-3, rtol=1e-3)
    assert lm.graph == (engine == "graph")


@pytest.mark.parametrize("engine", ["loop", "graph"])
@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_samples_follow_the_tempered_distribution_whatever_the_checkpoint_says(engine, top_p, monkeypatch):
    """Of the second token, which the engine's own step decodes."""
    draws = itertools.cycle([lambda logits, *_: tensor([5] * len(logits)), grpo.draw])
    monkeypatch.setattr(grpo, "draw", lambda *arguments: next(draws)(*arguments))
    lm, n = make_lm(engine=engine, vocab_size=200, initializer_range=0.1), 1000
    lm.model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=5.0)
    state = torch.get_rng_state()
    (group,) = grpo.rollout(lm, ["What is 1 ?"], n, Sampling(2, 0.7, top_p, 500), seed=0)
    assert torch.equal(state, torch.get_rng_state())
    probs, order = (plain_logits(lm, [*group.prompt, 5])[-1] / 0.7).softmax(-1).sort(descending=True)
    probs = probs[: int((probs.cumsum(0) < top_p).sum()) + 1]
    counts = collections.Counter(c[1] for c in group.completions)
    observed = torch.tensor([counts[token] for token in order.tolist()[: len(probs)]]).cumsum(0) / n
    distance = (observed - (probs / probs.sum()).cumsum(0).cpu()).abs().max()
    assert observed[-1] == 1 and distance < 1.63 / n**0.5  # Kolmogorov-Smirnov at 1%
    assert max(counts) >= len(WORDS) and group.texts[group.completions.index([5, max(counts)])] == "1"
    assert lm.graph == (engine == "graph")


def test_all_engines_decode_alike_and_leave_the_model_trainable():
    lms = grpo.LanguageModel(make_model(), make_tokenizer()), make_lm(), (lm := make_lm(engine="graph"))
    plain, loop, graph = (grpo.rollout(each, QUESTIONS, 3, Sampling(20, 0, 1, 5), 0) for each in lms)
    assert plain == loop == graph and lm.graph
    assert (
        grpo.update_policy(lm, make_lm(), KeepGradients(lm.model), loop, torch.ones(4, 3), Objective(), 64)["kl"] == 0
    )


@pytest.mark.parametrize("sharpness", [0.1, 5])  # the nucleus reaches far beyond the likeliest 1,024, or does not
def test_top_p_picks_what_a_full_sort_picks(sharpness):
    logits = sharpness * torch.randn(64, 5000, generator=torch.Generator().manual_seed(0))
    picked = grpo.draw(logits, Sampling(top_p=0.9), torch.Generator().manual_seed(1))
    probs, order = logits.double().softmax(-1).sort(descending=True)
    cumulative = (probs * (probs.cumsum(1) - probs < 0.9)).cumsum(1)
    uniform = 1 - torch.rand(64, 1, generator=torch.Generator().manual_seed(1))
    place = (cumulative < uniform * cumulative[:, -1:]).sum(1)
    assert (picked == order[range(64), place]).sum() >= 63  # fp32 may round one across a border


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


CHAT = "{% for m in messages %}{{ m.content }} is {% endfor %}"


@pytest.mark.parametrize("chat, expected", [(True, "ok 3 is What 1 ? is"), (False, "<bos> ok 3 What 1 ?")])
def test_the_system_prompt_and_the_template_reach_the_prompt(chat, expected):
    lm = grpo.LanguageModel(make_model(), make_tokenizer(chat_template=CHAT))
    lm.prompting = Prompting("ok", "What {question} ?", chat_template=chat)
    (group,) = grpo.rollout(lm, ["1"], 1, Sampling(1), 0, systems=["3"])
    assert lm.decode_raw(group.prompt) == expected


def test_a_question_cannot_spell_a_control_token():
    assert 0 not in make_lm().encode("1 <eos> 2")


def say(monkeypatch, lm, text):
    """Make the model say this, and then "ok" for ever."""
    script = iter(lm.tokenizer.encode(text, add_special_tokens=False))
    monkeypatch.setattr(grpo, "draw", lambda logits, *_: tensor([next(script, 12)] * len(logits)))


@pytest.mark.parametrize("engine", ["loop", "graph"])
def test_a_stop_text_ends_the_completion_and_is_trained_on(engine, monkeypatch):
    lm = make_lm(engine=engine)
    lm.prompting = Prompting(stop=["? What"])
    say(monkeypatch, lm, "1 ? 2 ? What 3")
    (group,) = grpo.rollout(lm, ["1"], 1, Sampling(20), 0)
    assert (group.texts, lm.decode_raw(group.completions[0]), group.finished) == (["1 ? 2"], "1 ? 2 ? What", [True])


@pytest.mark.parametrize(
    "opening, text, status",
    [
        ("", "<think> 1 <eos>", "undecided"),
        ("<think>", "1 <eos>", "undecided"),
        ("<think>", "2 </think> 1 <eos>", "correct"),
    ],
)
def test_reasoning_is_never_graded(opening, text, status, monkeypatch):
    tags = ["<think>", "</think>"]
    tokenizer = make_tokenizer(WORDS + tags, chat_template=CHAT + opening, extra_special_tokens=tags)
    lm = grpo.LanguageModel(make_model(vocab_size=len(tokenizer)), tokenizer)
    say(monkeypatch, lm, text)
    (group,) = grpo.rollout(lm, ["1"], 1, Sampling(20), 0)
    assert verifier.check("1", group.texts[0]).status == status


def test_nan_weights_are_an_error():
    lm = make_lm()
    lm.model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="NaN"):
        grpo.rollout(lm, ["1"], 1, Sampling(4), 0)


def test_a_model_that_decodes_otherwise_than_it_trains_is_refused():
    shape = dict(vocab_size=len(WORDS), hidden_size=32, num_hidden_layers=2, state_size=8)
    torch.manual_seed(0)
    with pytest.raises(ValueError, match="away from the plain forward pass"):
        grpo.LanguageModel(transformers.MambaForCausalLM(transformers.MambaConfig(**shape)), make_tokenizer())


@pytest.mark.parametrize("line", (ROOT / "tests/layouts/reasoning_markers.jsonl").read_text().splitlines())
def test_reasoning_under_other_markers_reaches_neither_the_rule_nor_the_rm(line):
    case = json.loads(line)
    core = tokenizers.Tokenizer(tokenizers.models.BPE({chr(i): i for i in range(128)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=case["special_tokens"])
    lm = grpo.LanguageModel(make_model(vocab_size=len(tokenizer)), tokenizer)
    text = lm.decode(tokenizer.encode(case["sampled"]))
    assert verify_rm.without_reasoning(text) == case["graded_text"] and not max(lm.encode(case["sampled"])) > 127
    assert verifier.check(case["reference"], text).status in case["allowed"]


def test_a_template_that_wants_its_content_in_parts_gets_the_question():
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %} ok"
    lm = grpo.LanguageModel(make_model(), make_tokenizer(chat_template=template))
    assert lm.decode_raw(lm.encode("What is 1 ?")) == "What is 1 ? ok"


@pytest.mark.parametrize("update", [grpo.plain_update, functools.partial(grpo.update_policy, budget=64)])
def test_a_kl_term_needs_a_ref_policy(update):
    lm, groups = make_lm(), [grpo.Group([1, 4], [[5, 0], [6, 0]], [], [])]
    with pytest.raises(ValueError, match="needs a ref_policy"):
        update(lm, None, KeepGradients(lm.model), groups, torch.ones(1, 2), Objective(beta=0.1))


@pytest.mark.parametrize("error, passes", [(1.4e-3, True), (0.1, False), (math.nan, False)])
def test_the_decoding_check_allows_tf32_and_fails_on_nan(error, passes):
    class Noisy(grpo.Decoder):
        def step(self, token):
            return super().step(token) * (1 + error)

    lm = make_lm()
    with contextlib.nullcontext() if passes else pytest.raises(ValueError, match="away from the plain"):
        grpo.check_decoding(lm, lambda prompts: Noisy(lm, prompts))
