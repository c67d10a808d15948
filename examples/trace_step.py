"""One Cooper step on one question of the built-in task, with every number printed. docs/walkthrough.md explains them.

PYTHONPATH=. python examples/trace_step.py
"""

import random

import torch

import cooper
import grpo
import verifier
import verify_rm
from cooper_rl import cli, config, extensions, toy
from verify_rm import Example

QUESTION, REFERENCE = "What is 7 + 4 + 9 ?", "20"

with cli.program():
    folder, rng = toy.build("hard", seed=0), random.Random(0)
    policy, ref_policy = (grpo.LanguageModel.load(str(folder / "policy")) for _ in range(2))
    rm = verify_rm.RewardModel.load(str(folder / "reward_model"))

    (group,) = grpo.rollout(policy, [QUESTION], 4, grpo.Sampling(toy.MAX_NEW_TOKENS), seed=0)
    examples = [Example(QUESTION, REFERENCE, text) for text in group.texts]
    rewards = torch.tensor([rm.score(examples)])  # [1 question, 4 completions]
    advantages = grpo.group_advantages(rewards)
    print(f"{'completion':48}tokens  rule       reward  advantage")
    for ids, text, reward, advantage in zip(group.completions, group.texts, rewards[0], advantages[0], strict=True):
        print(f"{text:48}{len(ids):6}  {verifier.check(REFERENCE, text).status:10}{reward:7.3f}{advantage:+11.3f}")
    print(f"rewards: mean {rewards.mean():.4f}, standard deviation {rewards.std():.4f}\n")

    positive = rng.choice([example for example in examples if verifier.verify(REFERENCE, example.completion)])
    (pair,), _ = cooper.write_negatives(extensions.NumberEditor(), [positive], rng)

    def logprobs() -> str:
        samples = [grpo.Sample(group.prompt, ids, 0) for ids in group.completions]
        each = [policy.logits(s).log_softmax(-1)[range(len(s.completion)), s.completion].sum() for s in samples]
        return " ".join(f"{value:+.3f}" for value in each)

    def logits() -> str:
        return " ".join(f"{value:+.3f}" for value in rm.logits([rm.encode(example) for example in pair]))

    print(f"positive: {pair[0].completion}\nnegative: {pair[1].completion}\n")

    print(f"logprobs of the completions, before: {logprobs()}")
    optimizer = torch.optim.AdamW(policy.model.parameters(), config.HARD["lr"])
    stats = grpo.update_policy(policy, ref_policy, optimizer, [group], advantages, grpo.Objective(), budget=1024)
    print(f"policy loss {stats['loss']:.4f}, KL {stats['kl']:.4f}\nlogprobs of the completions, after:  {logprobs()}\n")

    print(f"logits of the pair, before: {logits()}")
    stats = verify_rm.contrastive_update(rm, torch.optim.AdamW(rm.model.parameters(), config.HARD["rm_lr"]), [pair])
    print(f"reward model loss {stats['rm_loss']:.5f}\nlogits of the pair, after:  {logits()}")
