"""What the paper leaves out: processes, precision, the optimizer, checkpoints and logs.

Everything distributed here does nothing on one process. There is no DDP wrapper, because the
fused loss never calls the model's own forward. Each rank divides its loss by the count over all
ranks, and `Learner.step` sums the gradients, so a rank with no work simply adds zeros.
"""

import functools
import json
import math
import os
import random
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

T = TypeVar("T")
CHECKPOINT_FORMAT = 1
MAX_SKIPS_IN_A_ROW = 5
GROUP_TIMEOUT = timedelta(minutes=30)  # how long a rank waits for one that hangs without dying

# ---- Processes


def launched_with_others() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def start_processes() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
    if launched_with_others() and not dist.is_initialized():
        store, my_rank, size = next(dist.rendezvous("env://", timeout=GROUP_TIMEOUT))
        # torchrun keeps its store over restarts; without a prefix we would dial dead ranks.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=my_rank, world_size=size, timeout=GROUP_TIMEOUT)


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


def total(value: Tensor | float) -> Any:
    """The sum over ranks, as a Python number or a list of them."""
    value = torch.as_tensor(value, dtype=torch.float64).cpu().clone()
    if world_size() > 1:
        dist.all_reduce(value)
    return value.tolist()


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on rank 0. Every rank gets its result, or its error."""
    try:
        outcome = [action()] if rank() == 0 else []
    except (OSError, ValueError) as error:
        gather([error])
        raise
    (result,) = gather(outcome)
    if isinstance(result, Exception):
        raise result
    return result


def say(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(message)
        sys.stdout.flush()


def progress(items: Iterable[T], label: str, **options: Any) -> tqdm:
    quiet = os.environ.get("RANK", "0") != "0"
    return tqdm(items, label, disable=quiet, mininterval=0.1 if sys.stderr.isatty() else 5, **options)


def rng(*key: object) -> random.Random:
    """A random stream named by its key, such as (seed, step, rank). A resumed run draws the same one."""
    return random.Random(repr(key))


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Catch SIGTERM and Ctrl-C. Yields a function that asks all ranks whether any got one."""
    got: list[int] = []
    signals = [signal.SIGTERM, signal.SIGINT] if threading.current_thread() is threading.main_thread() else []
    before = [signal.signal(s, lambda number, _: got.append(number)) for s in signals]
    try:
        yield lambda: total(len(got)) > 0
    finally:
        for s, handler in zip(signals, before, strict=True):
            signal.signal(s, handler)


# ---- Models and precision


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= gpus:
        raise ValueError(f"this machine has {gpus} GPU(s): lower --nproc-per-node")
    return torch.device("cuda", index)


def compute_dtype() -> torch.dtype:
    """What matmuls run in. Trained weights stay fp32: in bf16 most updates of 1e-6 round to nothing."""
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def autocast() -> torch.autocast:
    return torch.autocast(device().type, torch.bfloat16, enabled=compute_dtype() == torch.bfloat16)


def tensor(values: Sequence[Any], dtype: torch.dtype = torch.long) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(device(), non_blocking=True)


def pad(rows: Sequence[list[int]], left: bool = False, fill: int = 0) -> tuple[Tensor, Tensor]:
    """Token ids and their mask, both [rows, longest]. The mask comes from lengths, never from ids."""
    width = max(1, *map(len, rows))

    def padded(row: list[int], value: int) -> list[int]:
        return [value] * (width - len(row)) + row if left else row + [value] * (width - len(row))

    return tensor([padded(row, fill) for row in rows]), tensor([padded([1] * len(row), 0) for row in rows])


def micro_batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Indices, longest first, grouped so that a padded group holds at most `budget` tokens (or one row).

    >>> micro_batches([2, 9, 3, 4], budget=10)
    [[1], [3, 2], [0]]
    """
    batches: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > budget:
            batches.append([])
        batches[-1].append(i)
    return batches


def default_token_budget() -> int:
    return 4096 if torch.cuda.is_available() else 1024


def pretrained(loader: Any, name: str, **options: Any) -> Any:
    """`loader.from_pretrained(name)`, failing with a short message."""
    try:
        return loader.from_pretrained(name, **options)
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        advice = "Give a folder written by save_pretrained, or the name of a hub model that you can reach"
        raise ValueError(f"cannot load the model '{name}'. {advice}. ({cause})") from error


def checkpoint_activations(model: torch.nn.Module) -> None:
    """Recompute each layer in backward. transformers' own switch needs train mode, and so dropout."""
    for layer in model.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise MemoryError(f"out of memory: {advice}") from error
        raise


class Learner:
    """AdamW on one model, with linear warm-up, gradient clipping and state sharded over the ranks."""

    def __init__(
        self, model: torch.nn.Module, lr: float, warmup: int = 0, weight_decay: float = 0.01, clip: float = 1.0
    ) -> None:
        self.model, self.lr, self.warmup, self.clip = model, lr, warmup, clip
        self.counts = {"updates": 0, "skipped": 0, "skipped_in_a_row": 0}
        self.parameters = list(model.parameters())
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

    @if_out_of_memory("the optimizer's state does not fit; raise --nproc-per-node or use a smaller model")
    def step(self, loss: float) -> float:
        """Apply the gradients of `loss` (its sum over ranks) unless non-finite. Returns their norm."""
        for p in self.parameters:
            if p.grad is None:
                p.grad = torch.zeros_like(p)
            if world_size() > 1:
                dist.all_reduce(p.grad)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.clip).item()
        if math.isfinite(norm + loss):
            self.counts["updates"] += 1
            self.counts["skipped_in_a_row"] = 0
            self.optimizer.param_groups[0]["lr"] = self.lr * min(1, self.counts["updates"] / max(self.warmup, 1))
            self.optimizer.step()
        else:
            self.counts["skipped"] += 1
            self.counts["skipped_in_a_row"] += 1
            say("warning: skipped an update whose loss or gradient was not finite")
        self.model.zero_grad()
        if self.counts["skipped_in_a_row"] >= MAX_SKIPS_IN_A_ROW:
            raise FloatingPointError(f"{MAX_SKIPS_IN_A_ROW} non-finite updates in a row: lower the learning rate")
        return norm

    def optimizer_state(self) -> dict[str, Tensor]:
        """All ranks' AdamW state by parameter name, on rank 0. Any number of ranks can load it."""
        state = {}
        for name, p in self.model.named_parameters():
            mine = {f"{name}:{key}": value.cpu() for key, value in self.my_shard.state.get(p, {}).items()}
            shares: list[Any] = [mine] * world_size()
            if world_size() > 1:
                dist.gather_object(mine, shares if rank() == 0 else None)
            for share in shares:
                state.update(share)
        return state

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        for name, p in self.model.named_parameters():
            if f"{name}:step" in state and any(p is mine for mine in self.my_shard.param_groups[0]["params"]):
                keys = ("step", "exp_avg", "exp_avg_sq")
                self.my_shard.state[p] = {key: state[f"{name}:{key}"].to(p.device, copy=True) for key in keys}


# ---- Checkpoints and logs: safetensors and JSON only, so loading one cannot run code


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the name `path` only once all of it is on the disk."""
    scratch = path.with_name(f".{path.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for file in filter(Path.is_file, scratch.rglob("*")):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        remove_folder(path)
        scratch.rename(path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"could not write {path}; what was saved before is intact ({error})") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename first, so that a kill half-way leaves no half folder under the real name."""
    trash = path.with_name(".cooper-trash")
    shutil.rmtree(trash, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(trash))


def export(model: Any, tokenizer: Any, path: Path) -> None:
    """Write an ordinary `from_pretrained` folder."""
    with atomic_folder(path) as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def checkpoints(out: Path) -> list[Path]:
    return sorted(out.glob("checkpoints/step-*"))


def save_checkpoint(out: Path, step: int, learners: dict[str, Learner]) -> None:
    """Keep this and the one before. Data order and random state follow from the seed and `step`."""
    states = {name: learner.optimizer_state() for name, learner in learners.items()}
    counts = {name: learner.counts for name, learner in learners.items()}

    def write() -> None:
        with atomic_folder(out / "checkpoints" / f"step-{step:08d}") as folder:
            for name, learner in learners.items():
                save_model(learner.model, str(folder / f"{name}.safetensors"))
                save_file(states[name], folder / f"{name}.optimizer.safetensors")
            (folder / "state.json").write_text(json.dumps({"format": CHECKPOINT_FORMAT, "step": step} | counts))
        for old in checkpoints(out)[:-2]:
            remove_folder(old)

    on_main(write)


def load_checkpoint(out: Path, learners: dict[str, Learner]) -> int:
    """Restore the newest checkpoint and return its step, or 0 if there is none."""
    folder = on_main(lambda: max(checkpoints(out), default=None))
    if folder is None:
        return 0
    try:
        state = json.loads((folder / "state.json").read_text())
        if state["format"] != CHECKPOINT_FORMAT:
            raise ValueError(f"it has format {state['format']}, and this version reads {CHECKPOINT_FORMAT}")
        for name, learner in learners.items():
            load_model(learner.model, folder / f"{name}.safetensors")
            learner.load_optimizer_state(load_file(folder / f"{name}.optimizer.safetensors"))
            learner.counts = state[name]
    except (OSError, ValueError, SafetensorError) as error:
        advice = "Every node must see it; if it is damaged, move it away to use the one before"
        raise ValueError(f"cannot load {folder}: {error}. {advice}") from error
    return state["step"]


def read_log(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines log, less a last line that a kill cut short."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def append_log(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        for row in rows:
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
            file.write(json.dumps(finite) + "\n")
        file.flush()
        os.fsync(file.fileno())


def write_log(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    scratch.unlink(missing_ok=True)
    append_log(scratch, rows)
    scratch.replace(path)


def refuse_to_overwrite(path: Path) -> None:
    if path.is_file() or (path.exists() and any(path.iterdir())):
        raise FileExistsError(f"{path} already exists: choose another --out")
