"""The rule verifier and a VerifyRM as reward functions in TRL's GRPOTrainer. The RM stays frozen here.

PYTHONPATH=. python examples/trl_rewards.py POLICY REWARD_MODEL PROBLEMS OUT
"""

import sys
from typing import Any

import datasets
import torch
import trl

import data
import verifier
from verify_rm import RewardModel

policy, reward_model, problems, out = sys.argv[1:]
rm = RewardModel.load(reward_model)


def rule_reward(completions: list[str], reference: list[str], **_: Any) -> list[float]:
    return [float(verifier.verify(*pair)) for pair in zip(reference, completions, strict=True)]


def rm_reward(prompts: list[str], completions: list[str], reference: list[str], **_: Any) -> list[float]:
    return rm.score([data.Example(*triple) for triple in zip(prompts, reference, completions, strict=True)])


rows = [{"prompt": p.question, "reference": p.reference} for p in data.load_problems(problems, split="train")]
settings = trl.GRPOConfig(
    out, max_steps=2, logging_steps=1, max_completion_length=32, use_cpu=not torch.cuda.is_available()
)
trl.GRPOTrainer(policy, [rule_reward, rm_reward], settings, datasets.Dataset.from_list(rows)).train()
