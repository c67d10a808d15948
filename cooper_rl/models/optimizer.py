"""The optimizer of the policy and of the reward model, on one process or on several."""

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cooper_rl import runtime

ADAM_KEYS = "step", "exp_avg", "exp_avg_sq"
MAX_SKIPS_IN_A_ROW = 5  # of updates whose gradient is not finite


class Optimizer:
    """AdamW with warm-up and gradient clipping. Each rank holds only a shard of AdamW's state."""

    def __init__(
        self, model: torch.nn.Module, lr: float, warmup: int = 0, weight_decay: float = 0.01, clip: float = 1.0
    ) -> None:
        self.model, self.warmup, self.clip = model, warmup, clip
        self.param_groups = [{"lr": lr}]  # as in torch's optimizers, so that `verify_rm.fit` can set the rate
        self.norms: list[float] = []  # of each step's gradient, before clipping
        self.counts = {"updates": 0, "skipped": 0, "skipped_in_a_row": 0}
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.parameters = list(self.trained.values())
        options: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "fused": True}
        self.adamw: Any
        if runtime.world_size() == 1:
            self.adamw = self.my_shard = torch.optim.AdamW(self.parameters, **options)
        else:
            from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

            for p in self.parameters:
                dist.broadcast(p.data, 0)
            self.adamw = ZeroRedundancyOptimizer(self.parameters, torch.optim.AdamW, **options)
            self.my_shard = self.adamw.optim

    def step(self) -> None:
        """Sum the gradients over the ranks, and apply them unless they are not finite."""
        for p in self.parameters:
            if p.grad is None:
                p.grad = torch.zeros_like(p)
            if runtime.world_size() > 1:
                dist.all_reduce(p.grad)
        self.norms.append(torch.nn.utils.clip_grad_norm_(self.parameters, self.clip).item())
        if math.isfinite(self.norms[-1]):
            self.counts["updates"] += 1
            self.counts["skipped_in_a_row"] = 0
            warmed_up = min(1, self.counts["updates"] / max(self.warmup, 1))
            self.adamw.param_groups[0]["lr"] = self.param_groups[0]["lr"] * warmed_up
            self.adamw.step()
        else:
            self.counts["skipped"] += 1
            self.counts["skipped_in_a_row"] += 1
            runtime.say("warning: skipped an update whose gradient was not finite")
        if self.counts["skipped_in_a_row"] >= MAX_SKIPS_IN_A_ROW:
            raise FloatingPointError(f"{MAX_SKIPS_IN_A_ROW} non-finite updates in a row: lower the learning rate")

    def zero_grad(self) -> None:
        self.model.zero_grad()

    def optimizer_state(self) -> dict[str, Tensor]:
        """All ranks' AdamW state, on rank 0's CPU. Any number of ranks can load it."""
        owners = dict(
            runtime.gather([(name, runtime.rank()) for name, p in self.trained.items() if self.my_shard.state.get(p)])
        )
        state = {}
        for name, key in itertools.product(owners, ADAM_KEYS):
            p = self.trained[name]
            if owners[name] == runtime.rank() == 0:
                state[f"{name}:{key}"] = self.my_shard.state[p][key].cpu().contiguous()
            elif owners[name] == runtime.rank():
                dist.send(self.my_shard.state[p][key].cpu().contiguous(), 0)
            elif runtime.rank() == 0:
                state[f"{name}:{key}"] = torch.empty(() if key == "step" else p.shape)
                dist.recv(state[f"{name}:{key}"], owners[name])
        return state

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        mine = set(self.my_shard.param_groups[0]["params"])
        for name, p in self.trained.items():
            if p in mine and f"{name}:step" in state:
                self.my_shard.state[p] = {key: state[f"{name}:{key}"].to(p.device, copy=True) for key in ADAM_KEYS}
