"""--lora, in fp32 and under the mixed precision of a GPU."""

import pytest
import torch
import transformers
from conftest import changed, make_lm, outcome, run, tensor, with_no_rm, write_jsonl
from safetensors.torch import load_file

import cooper
import verify_rm
from cooper_rl import config, runtime, storage
from cooper_rl.models import loading as models
from cooper_rl.reward_model import commands as rm_commands


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request, monkeypatch):
    monkeypatch.setattr(runtime, "compute_dtype", lambda _="auto": request.param)
    return request.param


def test_the_policy_the_reference_and_the_assistant_share_frozen_weights(set_up, assets, dtype):
    loaded = set_up(f"--lora 2 --assistant {assets}/policy")
    frozen = {p for p in loaded.policy.model.parameters() if not p.requires_grad}
    assert frozen == set(loaded.reference.model.parameters()) == set(loaded.helper.lm.model.parameters())
    assert {p.dtype for p in frozen} == {dtype}
    assert {p.dtype for learner in loaded.learners.values() for p in learner.parameters} == {torch.float32}


@pytest.mark.parametrize("more", ["--sampler graph", "--activation-checkpointing"])
def test_a_run_resumes_exactly_and_stores_only_what_it_trains(train, assets, tmp_path, dtype, more, capsys):
    same = f"--lora 2 --group-size 32 {more} --resume"
    metrics = train(same, "whole")
    assert metrics[1]["kl"] == 0 and metrics[3]["kl"] > 0 and "gives way" not in capsys.readouterr().err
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
    rm_commands.main(f"{given} --lora 4 --lr 2e-2 --batch-size 8 --epochs 6".split())
    assert "validation accuracy 1.000" in capsys.readouterr().out
    right, wrong = verify_rm.RewardModel.load(f"{tmp_path}/rm").score([verify_rm.Example("q", "1", t) for t in "12"])
    assert right > 0.5 > wrong


def test_the_default_rates_are_higher_unless_given():
    c = config.parse("--policy p --data d --lora 8 --rm-lr 3e-6".split())
    assert (c.lr, c.rm_lr) == (1e-5, 3e-6)


@pytest.mark.skipif(torch.cuda.is_available(), reason='run this with CUDA_VISIBLE_DEVICES=""')
def test_two_processes_train_their_own_rm_and_one_goes_on(flags, assets, tmp_path):
    flags = [*with_no_rm(flags), *"--lora 2 --rm-samples 200 --guarded --out".split(), str(tmp_path)]
    assert run("cooper.py", *flags, processes=2).count("validation accuracy") == 1
    assert len(storage.read_log(tmp_path / "rm_recipe/completions.jsonl")) == 200
    cooper.main(f"--out {tmp_path} --resume --steps 4".split())
    state = load_file(tmp_path / "checkpoints/step-00000004/policy.optimizer.safetensors")
    assert {value.item() for name, value in state.items() if name.endswith(":step")} == {4}
    assert changed(assets / "policy", tmp_path / "policy")
