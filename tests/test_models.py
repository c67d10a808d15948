"""Loading, precision, LoRA, shared prompts and the decoding step that a GPU captures."""

import gc
import random
import re
import shutil
import weakref

import pytest
import torch
import transformers
from conftest import (
    KeepGradients,
    changed,
    make_lm,
    make_model,
    make_rm,
    make_tokenizer,
    outcome,
    run,
    tensor,
    with_no_rm,
    write_jsonl,
)
from safetensors.torch import load_file
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import cooper
import grpo
import verify_rm
from cooper_rl import models, runtime, storage
from cooper_rl.models import cuda_graph, fast_model
from cooper_rl.reward_model import commands
from cooper_rl.run import preflight
from grpo import Objective, Sampling

ADVANTAGES = torch.tensor([[1.0, -2, 0.5], [0, 0, 0], [-1, 0.3, 2], [0.2, 1, -1]])


def test_each_prompt_runs_once_and_tied_groups_not_at_all():
    lm = make_lm()
    groups = [grpo.Group([1] * 50, [[4, 0]] * 3, [], []), grpo.Group([2] * 50, [[5, 0]] * 3, [], [])]
    seen = []
    lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    grpo.update_policy(lm, None, KeepGradients(lm.model), groups, ADVANTAGES[:2], Objective(beta=0), 60)
    assert seen == [49, 2, 2, 2]


def test_an_adapter_folder_is_refused_with_advice(train, assets, tmp_path):
    (shutil.copytree(assets / "policy", tmp_path / "adapted") / "adapter_config.json").write_text("{}")
    with pytest.raises(SystemExit, match="holds an adapter: merge it"):
        train(f"--policy {tmp_path}/adapted")


def test_a_model_with_no_text_only_class_is_refused_with_the_cause(train, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "check_capacity", lambda *_: None)
    transformers.Mistral3Config().save_pretrained(tmp_path / "vision")
    with pytest.raises(SystemExit, match="no class for it in this role"):
        train(f"--policy {tmp_path}/vision")


def test_two_runs_in_one_program_each_keep_their_precision(set_up):
    runs = [set_up(f"--precision {name}", name) for name in ("bf16", "fp32")]
    for each, dtype in zip(runs, [torch.bfloat16, torch.float32], strict=True):
        seen = set()
        for layer in (
            each.policy.model.lm_head,
            each.ref_policy.model.model.layers[0].mlp,
            each.rm.model.model.layers[0].mlp,
        ):
            layer.register_forward_hook(lambda _, __, output, seen=seen: seen.add(output.dtype))
        cooper.cooper_step(each, cooper.batch_at(each, 1), random.Random(0))
        assert seen == {dtype}


def test_the_plain_update_recomputes_a_sliding_window_model(train, tmp_path):
    storage.export(make_model("mistral", sliding_window=3), make_tokenizer(), tmp_path / "sliding")
    assert train(f"--policy {tmp_path}/sliding --plain-update --activation-checkpointing --steps 1")[1]["grad_norm"]


@pytest.mark.parametrize("precision, dtype", [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_matmuls_run_in_the_precision_asked_for_which_a_run_keeps(train, tmp_path, precision, dtype):
    train(f"--precision {precision} --steps 1")
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: (
            seen.add(output.dtype) if isinstance(module, torch.nn.Linear) and torch.is_grad_enabled() else None
        )
    ):
        cooper.main(f"--out {tmp_path}/run --resume --steps 2".split())
    assert seen == {dtype}


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request, monkeypatch):
    monkeypatch.setattr(runtime, "compute_dtype", lambda _="auto": request.param)
    return request.param


def test_the_policy_the_reference_and_the_assistant_share_frozen_weights(set_up, assets, dtype):
    loaded = set_up(f"--lora 2 --assistant {assets}/policy")
    frozen = {p for p in loaded.policy.model.parameters() if not p.requires_grad}
    assert frozen == set(loaded.ref_policy.model.parameters()) == set(loaded.assistant.lm.model.parameters())
    assert {p.dtype for p in frozen} == {dtype}
    assert {p.dtype for learner in loaded.optimizers.values() for p in learner.parameters} == {torch.float32}


@pytest.mark.parametrize("more", ["--sampler graph", "--activation-checkpointing"])
def test_a_run_resumes_exactly_and_stores_only_what_it_trains(train, assets, tmp_path, dtype, more, capsys):
    same = f"--lora 2 --group-size 32 {more} --resume"
    metrics = train(same, "whole")
    assert metrics[1]["kl"] == 0 and metrics[3]["kl"] > 0 and "falls back" not in capsys.readouterr().err
    train(f"{same} --steps 2", "parts")
    train(same, "parts")
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    checkpoint = storage.checkpoints(tmp_path / "whole")[-1]
    assert all("lora_" in name for name in load_file(checkpoint / "policy.safetensors"))
    assert all("lora_" in name or "score" in name for name in load_file(checkpoint / "reward_model.safetensors"))
    assert changed(assets / "policy", tmp_path / "whole/policy") and changed(
        assets / "rm", tmp_path / "whole/reward_model"
    )


@pytest.mark.parametrize(
    "kind, options",
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {}),
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
    ],
)
def test_the_export_is_an_ordinary_model_with_the_same_logits(kind, options, tmp_path, monkeypatch):
    start, ids = make_lm(kind, **options), tensor([[1, 4, 5]])
    before, lm = start.model(ids).logits, models.with_adapters(start, 2)
    for p in lm.model.parameters():
        if p.requires_grad:
            torch.nn.init.normal_(p, std=0.3)
    storage.export(lm.model, lm.tokenizer, tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(runtime.device())
    torch.testing.assert_close(merged(ids).logits, lm.model(ids).logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(start.model(ids).logits, before) and not torch.allclose(merged(ids).logits, before)
    assert not list(tmp_path.glob("merged/adapter*"))


def test_the_recipe_trains_an_rm(assets, tmp_path, dtype, capsys):
    rows = [{"question": f"{i:03b}", "answer": 1, "completion": t, "label": t == "1"} for i in range(60) for t in "12"]
    given = f"train --data {write_jsonl(tmp_path / 'a.jsonl', rows)} --model {assets}/policy --out {tmp_path}/rm"
    commands.main(f"{given} --lora 4 --lr 2e-2 --batch-size 8 --epochs 6".split())
    assert len(re.findall("(right answers accepted|rejected): 100.0%", capsys.readouterr().out)) == 2
    right, wrong = verify_rm.RewardModel.load(f"{tmp_path}/rm").score([verify_rm.Example("q", "1", t) for t in "12"])
    assert right > 0.5 > wrong


@pytest.mark.skipif(torch.cuda.is_available(), reason='run this with CUDA_VISIBLE_DEVICES=""')
def test_two_processes_train_their_own_rm_and_one_goes_on(flags, assets, tmp_path):
    flags = [*with_no_rm(flags), *"--lora 2 --rm-samples 200 --guarded --out".split(), str(tmp_path)]
    assert run("cooper.py", *flags, processes=2).count("validation completions") == 1
    assert len(storage.read_log(tmp_path / "rm_recipe/completions.jsonl")) == 200
    cooper.main(f"--out {tmp_path} --resume --steps 4".split())
    state = load_file(tmp_path / "checkpoints/step-00000004/policy.optimizer.safetensors")
    assert {value.item() for name, value in state.items() if name.endswith(":step")} == {4}
    assert changed(assets / "policy", tmp_path / "policy")


@pytest.mark.parametrize("length, new_tokens, distinct", [(10, 10, True), (10, 4000, False), (900, 1, True)])
def test_a_batch_is_bounded_by_its_rows_its_cache_and_its_prompts(length, new_tokens, distinct):
    prompts = [[i * distinct] * length for i in range(100)]
    batches = fast_model.sampling_batches(prompts, Sampling(new_tokens, batch=32))
    assert sum(batches, []) == prompts
    assert len(batches[0]) == {10: 32, 4000: 32 * 1024 // 4010, 1: 32 * 128 // 900}[new_tokens]


QUESTIONS = ["What is 1 + 2 + 3 + 0 ?", "1", "", "What is 2 ?"]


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
    decoder = cuda_graph.GraphDecoder(lm, list(map(lm.encode, QUESTIONS)), 20)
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
    loop, graph = grpo.Decoder(lm, prompts), cuda_graph.GraphDecoder(lm, prompts, 41)
    token = loop.logits.argmax(-1)
    graph.step(token)
    graph.forward = make_fx(
        lambda: cuda_graph.GraphDecoder.forward(graph)
    )()  # from here on, no Python of the model runs
    graph.lm = None
    token = loop.step(token).argmax(-1)
    for _ in range(39):
        expected, replayed = loop.step(token), graph.step(token)
        token = expected.argmax(-1)
        behind = expected.amax(-1) - expected.gather(1, replayed.argmax(-1, keepdim=True))[:, 0]
        assert behind.max() <= (0.05 if expected.dtype == torch.bfloat16 else 0)  # rounding may break a near tie


@pytest.mark.parametrize("fault, cause", [("wrong", "away from the plain forward pass"), ("raises", "cannot capture")])
def test_the_loop_takes_over_if_the_graph_fails(fault, cause, monkeypatch, capsys):
    def faulty(self, forward=cuda_graph.GraphDecoder.forward):
        if fault == "raises":
            raise RuntimeError("cannot capture")
        return forward(self).roll(1, 1)

    monkeypatch.setattr(cuda_graph.GraphDecoder, "forward", faulty)
    loop, graph = (grpo.rollout(make_lm(engine=e), QUESTIONS, 2, Sampling(9), 0) for e in ("loop", "graph"))
    assert graph == loop and capsys.readouterr().err.count(cause) == 1


def test_the_graph_sees_the_weights_of_today():
    (lm, other), greedy = (make_lm(seed=seed, engine="graph", dtype=torch.bfloat16) for seed in (0, 1)), Sampling(9, 0)
    before = grpo.rollout(lm, QUESTIONS, 1, greedy, 0)
    lm.model.load_state_dict(other.model.state_dict())
    assert before != grpo.rollout(lm, QUESTIONS, 1, greedy, 0) == grpo.rollout(other, QUESTIONS, 1, greedy, 0)


def test_a_model_that_recomputes_its_layers_is_freed_as_soon_as_it_is_dropped():
    rm = make_rm()
    models.checkpoint_activations(rm.model)
    weight = weakref.ref(rm.model.model.layers[0].mlp.up_proj.weight)
    gc.disable()
    try:
        del rm
        assert weight() is None
    finally:
        gc.enable()


def test_a_runs_folder_is_not_taken_for_a_model(train, tmp_path):
    train("--steps 1")
    with pytest.raises(ValueError, match="run/reward_model"):
        models.reward_model(str(tmp_path / "run"))


@pytest.mark.parametrize("name", ["micro_batches", "decoders"])
def test_an_edit_to_a_plain_method_runs_in_the_fast_model(name, monkeypatch):
    monkeypatch.setattr(grpo.LanguageModel, name, lambda *_: 1 / 0)
    lm = make_lm()
    with pytest.raises(ZeroDivisionError):
        groups = grpo.rollout(lm, QUESTIONS[:1], 2, Sampling(3), 0)
        grpo.update_policy(lm, lm, None, groups, torch.ones(1, 2), grpo.Objective(), 64)
