"""What the paper leaves out: processes, the device and the optimizer.

Everything distributed here does nothing on one process. There is no DDP wrapper, because the
fused loss never calls the model's own forward. Each rank divides its loss by the count over all
ranks, and `Learner.step` sums the gradients, so a rank with no work simply adds zeros.
"""

import gc
import importlib
import itertools
import math
import os
import random
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")
ADAM_KEYS = "step", "exp_avg", "exp_avg_sq"
MAX_SKIPS_IN_A_ROW = 5
GROUP_TIMEOUT = timedelta(minutes=30)  # how long a rank waits for one that hangs without dying

# cuDNN's attention plans anew for every shape, at up to a second each, and has given NaN gradients under masks.
torch.backends.cuda.enable_cudnn_sdp(False)

# ---- Processes


def launched_with_others() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def start_processes() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
    if launched_with_others() and not dist.is_initialized():
        # Imported later, this would hold the group in default arguments, and `stop_processes` could not free it.
        importlib.import_module("torch.distributed.optim")
        store, my_rank, size = next(dist.rendezvous("env://", timeout=GROUP_TIMEOUT))
        # torchrun keeps its store over restarts; without a prefix we would dial dead ranks.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=my_rank, world_size=size, timeout=GROUP_TIMEOUT)


def stop_processes() -> None:
    """Free the group, which ends gloo's threads. One that is still at work when Python exits aborts the process."""
    if dist.is_initialized():
        dist.barrier()
        gc.collect()  # a finished run's optimizers hold the group
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def my_share(items: Sequence[T]) -> list[T]:
    return list(items[rank() :: world_size()])


def gather(items: list[T]) -> list[T]:
    """Every rank's items, rank after rank, on every rank."""
    shares: list[Any] = [items] * world_size()
    if world_size() > 1:
        dist.all_gather_object(shares, items)
    return [item for share in shares for item in share]


def total(value: Tensor | Sequence[float] | float) -> Any:
    """The sum over ranks, as a Python number or a list of them."""
    summed = torch.as_tensor(value, dtype=torch.float64).cpu().clone()
    if world_size() > 1:
        dist.all_reduce(summed)
    return summed.tolist()


def totals(stats: dict[str, float]) -> dict[str, float]:
    """Each value's sum over ranks. Every rank must give the same names."""
    sums = total(list(stats.values()))
    return {name: type(stats[name])(value) for name, value in zip(stats, sums, strict=True)}


def together(work: Callable[[list[T]], Sequence[R]], items: Sequence[T]) -> list[R]:
    """`work(items)`, for the same items on every rank. Each rank does its share, and all get all, in order."""
    with failing_together():
        mine = list(zip(my_share(range(len(items))), work(my_share(items)), strict=True))
    return [result for _, result in sorted(gather(mine), key=lambda pair: pair[0])]


@contextmanager
def failing_together() -> Iterator[None]:
    """For work that the ranks do apart: if one meets an error, all raise it, and none is left waiting."""
    try:
        yield
    except (OSError, ValueError) as error:
        gather([error])
        raise
    except RuntimeError as error:
        if is_out_of_memory(error):
            gather([MemoryError()])
            raise MemoryError from error
        raise
    for others_error in gather(list[Exception]()):
        raise others_error


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on rank 0. Every rank gets its result, or its error."""
    with failing_together():
        outcome = [action()] if rank() == 0 else []
    return gather(outcome)[0]


def say(message: str) -> None:
    """Print on rank 0. The message may quote a model or a file, so terminal escapes are spelled out."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], message))
        sys.stdout.flush()


def progress(items: Iterable[T], label: str, **options: Any) -> tqdm:
    quiet = os.environ.get("RANK", "0") != "0"
    return tqdm(items, label, disable=quiet, mininterval=0.1 if sys.stderr.isatty() else 5, **options)


def rng(*key: object) -> random.Random:
    """A random stream named by its key, such as (seed, step, rank). A resumed run draws the same one."""
    return random.Random(repr(key))


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Catch SIGTERM and Ctrl-C. Yields a function that asks all ranks whether any got one. A second Ctrl-C exits."""
    got: list[int] = []

    def note(number: int, _frame: Any) -> None:
        if number == signal.SIGINT and number in got:
            raise KeyboardInterrupt
        got.append(number)
        os.write(2, b"\nstopping after this step; another Ctrl-C exits now, without saving it\n")

    signals = [signal.SIGTERM, signal.SIGINT] if threading.current_thread() is threading.main_thread() else []
    before = [signal.signal(s, note) for s in signals]
    try:
        yield lambda: total(len(got)) > 0
    finally:
        for s, handler in zip(signals, before, strict=True):
            signal.signal(s, handler)


# ---- The device


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= gpus:
        raise ValueError(f"this machine has {gpus} GPU(s): lower --nproc-per-node")
    return torch.device("cuda", index)


def compute_dtype(precision: str = "auto") -> torch.dtype:
    """What matmuls run in under this --precision."""
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and has_bf16) else torch.float32


def token_budget(given: int | None) -> int:
    return given or (2048 if torch.cuda.is_available() else 512)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def first_line(error: BaseException) -> str:
    return str(error).strip().split("\n")[0] or type(error).__name__


# ---- The optimizer


class Learner:
    """AdamW with the interface of a torch optimizer. It adds warm-up and clipping, and shards its state over ranks."""

    def __init__(
        self, model: torch.nn.Module, lr: float, warmup: int = 0, weight_decay: float = 0.01, clip: float = 1.0
    ) -> None:
        self.model, self.warmup, self.clip = model, warmup, clip
        self.param_groups = [{"lr": lr}]
        self.norms: list[float] = []  # of each step's gradient, before clipping
        self.counts = {"updates": 0, "skipped": 0, "skipped_in_a_row": 0}
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.parameters = list(self.trained.values())
        options: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "fused": True}
        self.optimizer: Any
        if world_size() == 1:
            self.optimizer = self.my_shard = torch.optim.AdamW(self.parameters, **options)
        else:
            from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

            for p in self.parameters:
                dist.broadcast(p.data, 0)
            self.optimizer = ZeroRedundancyOptimizer(self.parameters, torch.optim.AdamW, **options)
            self.my_shard = self.optimizer.optim

    def step(self) -> None:
        """Sum the gradients over the ranks, and apply them unless they are not finite."""
        for p in self.parameters:
            if p.grad is None:
                p.grad = torch.zeros_like(p)
            if world_size() > 1:
                dist.all_reduce(p.grad)
        self.norms.append(torch.nn.utils.clip_grad_norm_(self.parameters, self.clip).item())
        if math.isfinite(self.norms[-1]):
            self.counts["updates"] += 1
            self.counts["skipped_in_a_row"] = 0
            warmed_up = min(1, self.counts["updates"] / max(self.warmup, 1))
            self.optimizer.param_groups[0]["lr"] = self.param_groups[0]["lr"] * warmed_up
            self.optimizer.step()
        else:
            self.counts["skipped"] += 1
            self.counts["skipped_in_a_row"] += 1
            say("warning: skipped an update whose gradient was not finite")
        if self.counts["skipped_in_a_row"] >= MAX_SKIPS_IN_A_ROW:
            raise FloatingPointError(f"{MAX_SKIPS_IN_A_ROW} non-finite updates in a row: lower the learning rate")

    def zero_grad(self) -> None:
        self.model.zero_grad()

    def optimizer_state(self) -> dict[str, Tensor]:
        """All ranks' AdamW state, on rank 0's CPU. Any number of ranks can load it."""
        owners = dict(gather([(name, rank()) for name, p in self.trained.items() if self.my_shard.state.get(p)]))
        state = {}
        for name, key in itertools.product(owners, ADAM_KEYS):
            p = self.trained[name]
            if owners[name] == rank() == 0:
                state[f"{name}:{key}"] = self.my_shard.state[p][key].cpu().contiguous()
            elif owners[name] == rank():
                dist.send(self.my_shard.state[p][key].cpu().contiguous(), 0)
            elif rank() == 0:
                state[f"{name}:{key}"] = torch.empty(() if key == "step" else p.shape)
                dist.recv(state[f"{name}:{key}"], owners[name])
        return state

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        mine = set(self.my_shard.param_groups[0]["params"])
        for name, p in self.trained.items():
            if p in mine and f"{name}:step" in state:
                self.my_shard.state[p] = {key: state[f"{name}:{key}"].to(p.device, copy=True) for key in ADAM_KEYS}
