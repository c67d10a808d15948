"""Run by test_processes.py on one and on two processes: the same fixed work, split over the ranks."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from conftest import make_lm, make_rm

import grpo
import verify_rm
from cooper_rl import models, runtime
from verify_rm import Example


def work():
    found = {}
    lm, reference, rm = make_lm(), make_lm(seed=1), make_rm()
    learners = {"policy": models.Optimizer(lm.model, 1e-2, clip=1e9), "rm": models.Optimizer(rm.model, 1e-2, clip=1e9)}
    for name, learner in learners.items():
        learner.my_shard.register_step_pre_hook(
            lambda *_, name=name: found.setdefault(name, []).append(
                torch.cat([p.grad.flatten() for p in learners[name].parameters])
            )
        )
    groups = grpo.rollout(reference, ["1", "What is 2 + 3 ?", "ok ok"], 3, grpo.Sampling(12), seed=0)
    advantages = torch.tensor([[1.0, -2, 0.5], [-1, 0.3, 2], [0.2, 1, -1]])
    pairs = [(Example("1", "1", "1 " * i), Example("1", "1", "2")) for i in (1, 2, 5)]
    for count in 3, 1:  # uneven shares; then a rank with nothing
        mine = runtime.my_share(range(count))
        objective = grpo.Objective(beta=0.1)
        work = [groups[i] for i in mine], advantages[mine], objective
        grpo.update_policy(lm, reference, learners["policy"], *work, 30, counts=runtime.total(grpo.count_tokens(*work)))
        verify_rm.contrastive_update(rm, learners["rm"], [pairs[i] for i in mine], counts=(count, 0))
    assert verify_rm.contrastive_update(rm, learners["rm"], []) == {"pairs": 0}  # then every rank with nothing
    poisoned = advantages[:1] * (torch.nan if runtime.rank() == 0 else 1)
    grpo.update_policy(lm, reference, learners["policy"], groups[:1], poisoned, objective, 30)
    found["weights"] = torch.cat([p.detach().flatten() for x in learners.values() for p in x.parameters])
    return found | {"counts": learners["policy"].counts, "shard": len(learners["policy"].my_shard.state)}


if __name__ == "__main__":
    runtime.start_processes()
    torch.save(work(), Path(sys.argv[1], f"rank{runtime.rank()}.pt"))
    runtime.stop_processes()
