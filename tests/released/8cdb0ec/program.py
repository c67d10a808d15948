"""As 8cdb0ec was used: a rule that uses processes, references in lists, an ablation, and a step of one's own."""

import random
from dataclasses import replace

import torch

import config
import cooper
import eval as evaluation
import grpo
import storage
import verifier

flags = "--policy policy --reward-model rm --prompts-per-step 4 --group-size 32 --max-new-tokens 1 --steps 1 --guarded"
guarded = config.parse(f"{flags} --data 73e56ac/lists.jsonl --rule 8cdb0ec/rule.py:in_a_process --out a".split())
assert all(row["rule_accuracy"] > 0 for row in storage.read_log(cooper.train(guarded) / "metrics.jsonl"))

ablated = replace(guarded, mine_negatives=False, std_floor=0.0, level_weight=0.0, max_new_tokens=2, out="b")
assert not (ablated.mine_negatives or ablated.std_floor or ablated.level_weight or ablated.replay)
cooper.train(ablated)
both = evaluation.Policy(["a/policy", "b/policy"], ["problems.jsonl"])
assert both.max_new_tokens == 1024

c = replace(config.Config(data="problems.jsonl"), policy="policy", reward_model="rm", max_new_tokens=2)
run, rng = cooper.set_up(c, verifier.check), random.Random(0)
problems = cooper.batch_at(run, 1)
groups = cooper.sample(run, problems, rng)
rewards = torch.tensor([[r.reward for r in group] for group in cooper.reward(run, problems, groups)])
cooper.update_policy(run, groups, grpo.group_advantages(rewards))
cooper.update_reward_model(run, [], [], rng)
assert {"seconds_sample", "grad_norm", "pairs"} <= run.stats.keys() and "mined" in run.pairs
