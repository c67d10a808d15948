"""Cooper from the flat scripts alone: fit a reward model (RM) to the rule's labels, then train it with the policy.

PYTHONPATH=. python examples/minimal.py [PROBLEMS.jsonl POLICY RM_BASE ASSISTANT]      (or under torchrun)
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

import cooper
import grpo
import verify_rm

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
DEFAULTS = ["", SMOL.format("135M"), "cross-encoder/ms-marco-MiniLM-L6-v2", SMOL.format("360M")]
file, policy, rm_base, assistant = sys.argv[1:] + DEFAULTS[len(sys.argv) - 1 :]
if file:  # each line is {"question": ..., "reference": ...}
    problems = [cooper.Problem(**json.loads(line)) for line in Path(file).read_text("utf-8").splitlines()]
else:
    problems = [cooper.Problem(f"What is {a} + {b}?", str(a + b)) for a in range(2, 30) for b in range(2, 10)]

c = cooper.Settings(policy, assistant=assistant, steps=20, prompts_per_step=16, group_size=4, max_new_tokens=10)
c = replace(c, lr=2e-5, warmup=5, beta=0, rm_lr=5e-5)
run = cooper.set_up(c, problems)
template = "Q: What is 9 - 4?\nA: The answer is 5.\nQ: {question}\nA:"
run.policy.prompting = grpo.Prompting(prompt_template=template, stop=["\n", "."], chat_template=False)
run.assistant.stop = run.policy.prompting.stop

# The RM's first training, on completions that the rule is sure of. Every rank draws the same ones.
asked = cooper.keyed_rng(c.seed, "labels").choices(problems, k=128)
sampled = cooper.sample_examples(run.policy, asked, c.group_size, c.sampling(), c.seed)
labelled = [replace(example, label=run.rule.label(example)) for example in sampled]
labelled = [example for example in labelled if example.label is not None]
torch.manual_seed(c.seed)  # for the new head, which must be the same on every rank
run.rm = verify_rm.RewardModel.load(rm_base, new_head=True)
share = slice(cooper.rank(), None, cooper.world_size())
for _loss in verify_rm.fit(run.rm, cooper.Optimizer(run.rm.model, 1e-4), labelled, 2, batch_size=16, share=share):
    pass

cooper.add_optimizers(run, cooper.Optimizer)
for number, step in cooper.loop(run):
    scored = [each for group in step.rollouts for each in group]
    accuracy, reward = fmean(each.status == "correct" for each in scored), fmean(each.reward for each in scored)
    if cooper.rank() == 0:  # these figures are of its own share
        print(f"step {number}: accuracy {accuracy:.2f}, reward {reward:.2f}, {step.stats['pairs']} pairs", flush=True)

if cooper.rank() == 0:
    for name, trained in ("policy", run.policy), ("reward_model", run.rm):
        trained.model.save_pretrained(f"runs/minimal/{name}")
        trained.tokenizer.save_pretrained(f"runs/minimal/{name}")
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
