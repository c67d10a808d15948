"""One Cooper step of a pretrained policy. Downloads SmolLM2-135M-Instruct."""

import torch
import transformers
from conftest import write_jsonl

import cooper
from cooper_rl import storage

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
