"""One Cooper step on one question of the built-in task, with every number printed. See docs/paper.md.

PYTHONPATH=. python examples/trace_step.py
"""

import random

import torch

import cooper
import grpo
import verifier
import verify_rm
from cooper_rl import cli, toy
from verify_rm import Example

with cli.program():
    folder = toy.build("hard", seed=0)
    policy, reference = (grpo.LanguageModel.load(str(folder / "policy")) for _ in range(2))
    rm = verify_rm.RewardModel.load(str(folder / "reward_model"))
    question, answer, rng = "What is 7 + 4 + 9 ?", "20", random.Random(0)

    (group,) = grpo.rollout(policy, [question], 4, grpo.Sampling(toy.MAX_NEW_TOKENS), seed=0)
    examples = [Example(question, answer, text) for text in group.texts]
    rewards = torch.tensor([rm.score(examples)])
    advantages = grpo.group_advantages(rewards)
    print(f"{'completion':52}tokens  rule       reward  advantage")
    for ids, text, r, a in zip(group.completions, group.texts, rewards[0], advantages[0], strict=True):
        print(f"{text:52}{len(ids):6}  {verifier.check(answer, text).status:10}{r:7.3f}{a:+11.3f}")
    optimizer = torch.optim.AdamW(policy.model.parameters(), lr=1.5e-4)
    stats = grpo.update_policy(policy, reference, optimizer, [group], advantages, grpo.Objective(), budget=1024)
    print(f"policy loss {stats['loss']:.4f}, KL {stats['kl']:.4f}")

    positive = rng.choice([e for e in examples if verifier.verify(answer, e.completion)])
    pairs, _ = cooper.write_negatives(None, [positive], rng)
    for name, e in zip(["positive", "negative"], pairs[0], strict=True):
        print(f"{name}: {e.completion:52}logit {rm.logits([rm.encode(e)]).item():+.3f}")
    stats = verify_rm.contrastive_update(rm, torch.optim.AdamW(rm.model.parameters(), lr=1.5e-3), pairs)
    print(f"reward model loss {stats['rm_loss']:.5f}")
