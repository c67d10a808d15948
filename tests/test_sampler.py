"""Prompts, and both engines against each model's own plain forward pass."""

import collections
import itertools
import json
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from conftest import ROOT, WORDS, KeepGradients, make_lm, make_model, make_tokenizer, tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import grpo
import verifier
import verify_rm
from cooper_rl.models import cuda_graph as fast
from grpo import Objective, Prompting, Sampling

QUESTIONS = ["What is 1 + 2 + 3 + 0 ?", "1", "", "What is 2 ?"]
CHAT = "{% for m in messages %}{{ m.content }} is {% endfor %}"


def plain_logits(lm, ids):
    return lm.model(tensor([ids])).logits[0]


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
    monkeypatch.setattr(fast, "_FEW_ROWS", 0)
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


@pytest.mark.parametrize("length, new_tokens, distinct", [(10, 10, True), (10, 4000, False), (900, 1, True)])
def test_a_batch_is_bounded_by_its_rows_its_cache_and_its_prompts(length, new_tokens, distinct):
    prompts = [[i * distinct] * length for i in range(100)]
    batches = fast._batches(prompts, Sampling(new_tokens, batch=32))
    assert sum(batches, []) == prompts
    assert len(batches[0]) == {10: 32, 4000: 32 * 1024 // 4010, 1: 32 * 128 // 900}[new_tokens]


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


def say(monkeypatch, lm, text):
    """Make the model say this, and then "ok" for ever."""
    script = iter(lm.tokenizer.encode(text, add_special_tokens=False))
    monkeypatch.setattr(grpo, "draw", lambda logits, *_: tensor([next(script, 12)] * len(logits)))


@pytest.mark.parametrize("chat, expected", [(True, "ok 3 is What 1 ? is"), (False, "<bos> ok 3 What 1 ?")])
def test_the_system_prompt_and_the_template_reach_the_prompt(chat, expected):
    lm = grpo.LanguageModel(make_model(), make_tokenizer(chat_template=CHAT))
    lm.prompting = Prompting("ok", "What {question} ?", chat_template=chat)
    (group,) = grpo.rollout(lm, ["1"], 1, Sampling(1), 0, systems=["3"])
    assert lm.spell(group.prompt) == expected


def test_a_question_cannot_spell_a_control_token():
    assert 0 not in make_lm().encode("1 <eos> 2")


@pytest.mark.parametrize("engine", ["loop", "graph"])
def test_a_stop_text_ends_the_completion_and_is_trained_on(engine, monkeypatch):
    lm = make_lm(engine=engine)
    lm.prompting = Prompting(stop=["? What"])
    say(monkeypatch, lm, "1 ? 2 ? What 3")
    (group,) = grpo.rollout(lm, ["1"], 1, Sampling(20), 0)
    assert (group.texts, lm.spell(group.completions[0]), group.finished) == (["1 ? 2"], "1 ? 2 ? What", [True])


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


# ---- The step that a GPU captures


class Operations(TorchDispatchMode):
    """Records each operation with the shapes of its arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append((operation, [a.shape for a in args if isinstance(a, torch.Tensor)]))
        return operation(*args, **(kwargs or {}))

    def waits(self):
        """Those that would make the host wait for a GPU: reading a value, or a shape that depends on values."""
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return [operation for operation, _ in self.seen if tags & set(operation.tags)]


@pytest.fixture(params=[(k, d) for k in ("qwen2", "qwen3", "llama") for d in (torch.float32, torch.bfloat16)], ids=str)
def lm(request):
    kind, dtype = request.param
    lm = make_lm(kind, dtype=dtype, num_attention_heads=4, num_key_value_heads=2, head_dim=4)
    with torch.no_grad(), lm.autocast():
        yield lm


def test_a_step_never_waits_and_has_one_shape(lm):
    decoder = fast.Graph(lm, list(map(lm.encode, QUESTIONS)), 20)
    token, traces = decoder.logits.argmax(-1), []
    decoder.step(token)  # casts the weights
    for _ in range(10):
        with Operations() as operations:
            decoder.step(token)
        assert not operations.waits()
        traces.append(operations.seen)
    assert all(trace == traces[0] for trace in traces)
    with Operations() as operations:
        token[0].item()
    assert operations.waits()


def test_a_recorded_step_replays_to_the_loops_greedy_tokens(lm):
    prompts = list(map(lm.encode, QUESTIONS))
    loop, graph = grpo.Decoder(lm, prompts), fast.Graph(lm, prompts, 41)
    token = loop.logits.argmax(-1)
    graph.step(token)
    graph.forward = make_fx(lambda: fast.Graph.forward(graph))()  # from here on, no Python of the model runs
    graph.lm = None
    token = loop.step(token).argmax(-1)
    for _ in range(39):
        expected, replayed = loop.step(token), graph.step(token)
        token = expected.argmax(-1)
        behind = expected.amax(-1) - expected.gather(1, replayed.argmax(-1, keepdim=True))[:, 0]
        assert behind.max() <= (0.05 if expected.dtype == torch.bfloat16 else 0)  # rounding may break a near tie


@pytest.mark.parametrize("fault, cause", [("wrong", "away from the plain forward pass"), ("raises", "cannot capture")])
def test_the_loop_takes_over_if_the_graph_fails(fault, cause, monkeypatch, capsys):
    def faulty(self, forward=fast.Graph.forward):
        if fault == "raises":
            raise RuntimeError("cannot capture")
        return forward(self).roll(1, 1)

    monkeypatch.setattr(fast.Graph, "forward", faulty)
    loop, graph = (grpo.rollout(make_lm(engine=e), QUESTIONS, 2, Sampling(9), 0) for e in ("loop", "graph"))
    assert graph == loop and capsys.readouterr().err.count(cause) == 1


def test_the_graph_sees_the_weights_of_today():
    (lm, other), greedy = (make_lm(seed=seed, engine="graph", dtype=torch.bfloat16) for seed in (0, 1)), Sampling(9, 0)
    before = grpo.rollout(lm, QUESTIONS, 1, greedy, 0)
    lm.model.load_state_dict(other.model.state_dict())
    assert before != grpo.rollout(lm, QUESTIONS, 1, greedy, 0) == grpo.rollout(other, QUESTIONS, 1, greedy, 0)


def test_cached_memory_is_freed_just_before_a_capture(monkeypatch):
    cuda = mock.MagicMock()
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(fast, "side_stream", cuda.Stream)
    monkeypatch.setattr(fast, "_latest", [])
    fast.capture(cuda.forward)
    calls = [name for name, *_ in cuda.mock_calls]
    assert calls.index("forward") < calls.index("empty_cache") < calls.index("CUDAGraph().capture_begin")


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
    assert lm.spell(lm.encode("What is 1 ?")) == "What is 1 ? ok"
