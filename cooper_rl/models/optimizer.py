"""`cooper.Optimizer` for long runs: its state is divided among the ranks, and goes into checkpoints."""

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist

from cooper_rl import cooper, runtime

ADAM_KEYS = "step", "exp_avg", "exp_avg_sq"
MAX_SKIPS_IN_A_ROW = 5  # of updates whose gradient is not finite


class Optimizer(cooper.Optimizer):
    def __init__(self, model: torch.nn.Module, lr: float, warmup: int = 0, clip: float = 1.0) -> None:
        super().__init__(model, lr, warmup, clip)
        self.counts |= {"skipped": 0, "skipped_in_a_row": 0}
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.my_shard = getattr(self.adamw, "optim", self.adamw)

    def new_adamw(self, **options: Any) -> Any:
        if runtime.world_size() == 1:
            return super().new_adamw(**options)
        from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

        for p in self.parameters:
            dist.broadcast(p.data, 0)
        return ZeroRedundancyOptimizer(self.parameters, torch.optim.AdamW, **options)

    def step(self) -> None:
        super().step()
        if math.isfinite(self.norms[-1]):
            self.counts["skipped_in_a_row"] = 0
            return
        self.counts["skipped"] += 1
        self.counts["skipped_in_a_row"] += 1
        runtime.say("warning: skipped an update whose gradient was not finite")
        if self.counts["skipped_in_a_row"] >= MAX_SKIPS_IN_A_ROW:
            raise FloatingPointError(f"{MAX_SKIPS_IN_A_ROW} non-finite updates in a row: lower the learning rate")

    def optimizer_state(self) -> dict[str, torch.Tensor]:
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

    def load_optimizer_state(self, state: dict[str, torch.Tensor]) -> None:
        mine = set(self.my_shard.param_groups[0]["params"])
        for name, p in self.trained.items():
            if p in mine and f"{name}:step" in state:
                self.my_shard.state[p] = {key: state[f"{name}:{key}"].to(p.device, copy=True) for key in ADAM_KEYS}
