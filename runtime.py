"""What the paper leaves out: processes, precision, adapters and the optimizer.

Everything distributed here does nothing on one process. There is no DDP wrapper, because the
fused loss never calls the model's own forward. Each rank divides its loss by the count over all
ranks, and `Learner.step` sums the gradients, so a rank with no work simply adds zeros.
"""

import functools
import itertools
import math
import os
import random
import re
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
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

T = TypeVar("T")
ADAM_KEYS = "step", "exp_avg", "exp_avg_sq"
MAX_SKIPS_IN_A_ROW = 5
GROUP_TIMEOUT = timedelta(minutes=30)  # how long a rank waits for one that hangs without dying
GPU_TOKEN_BUDGET, CPU_TOKEN_BUDGET = 2048, 512  # per micro-batch, by default
THINK_TAGS = "<think>", "</think>"
chosen_dtype: torch.dtype | None = None  # within `computing_in`

# cuDNN's attention plans anew for every shape, at up to a second each, and has given NaN gradients under masks.
torch.backends.cuda.enable_cudnn_sdp(False)

# ---- Processes


def launched_with_others() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def start_processes() -> None:
    claim_gpu()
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


def total(value: Tensor | Sequence[float] | float) -> Any:
    """The sum over ranks, as a Python number or a list of them."""
    summed = torch.as_tensor(value, dtype=torch.float64).cpu().clone()
    if world_size() > 1:
        dist.all_reduce(summed)
    return summed.tolist()


@contextmanager
def failing_together() -> Iterator[None]:
    """For work that the ranks do apart: if one meets an error, all raise it, and none is left waiting."""
    try:
        yield
    except (OSError, ValueError) as error:
        gather([error])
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


# ---- Models and precision


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= gpus:
        raise ValueError(f"this machine has {gpus} GPU(s): lower --nproc-per-node")
    return torch.device("cuda", index)


def memory() -> float:
    """Bytes that this rank's device has."""
    if device().type == "cuda":
        return torch.cuda.get_device_properties(device()).total_memory
    if not hasattr(os, "sysconf"):  # Windows
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def claim_gpu() -> None:
    """Use this rank's GPU, and say why if there is one that torch cannot use."""
    advice = "pytorch.org lists a build for each driver and card; a V100 needs one for CUDA 12"
    if not torch.cuda.is_available():
        if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            build = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "was built without CUDA"
            say(f"warning: running on the CPU, since torch {torch.__version__} finds no GPU. It {build}; {advice}")
        return
    try:
        torch.cuda.set_device(device())
        torch.ones(1, device=device()).exp().item()
    except RuntimeError as error:
        raise ValueError(f"this torch cannot run on this GPU ({first_line(error)}); {advice}") from error
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        say("note: this GPU has no bf16, so it runs in fp32 by default, which takes more memory; see --lora")


def first_line(error: BaseException) -> str:
    return str(error).strip().split("\n")[0] or type(error).__name__


def compute_dtype() -> torch.dtype:
    """What matmuls run in. Trained weights stay fp32: in bf16 most updates of 1e-6 round to nothing."""
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return chosen_dtype or (torch.bfloat16 if has_bf16 else torch.float32)


@contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """Models that are loaded within keep this --precision, as their `dtype`."""
    global chosen_dtype
    before, chosen_dtype = chosen_dtype, {"fp32": torch.float32, "bf16": torch.bfloat16}.get(precision)
    try:
        yield
    finally:
        chosen_dtype = before


def autocast(dtype: torch.dtype | None = None) -> torch.autocast:
    return torch.autocast(device().type, torch.bfloat16, enabled=(dtype or compute_dtype()) == torch.bfloat16)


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
    return GPU_TOKEN_BUDGET if torch.cuda.is_available() else CPU_TOKEN_BUDGET


def pretrained(loader: Any, name: str, **options: Any) -> Any:
    """`loader.from_pretrained(name)`, failing with a short message."""
    if os.path.isfile(os.path.join(name, "adapter_config.json")):
        raise ValueError(f"'{name}' holds an adapter: merge it with peft's merge_and_unload, and save that apart")
    try:
        return loader.from_pretrained(name, **options)
    except (OSError, ValueError, SafetensorError) as error:
        advice = "Give a folder written by save_pretrained, or the name of a hub model that you can reach"
        raise ValueError(f"cannot load the model '{name}'. {advice}. ({first_line(error)})") from error


def control_tokens(tokenizer: Any) -> dict[int, str]:
    """The special tokens, less the think tags: those must stay visible, or reasoning would be graded."""
    added = tokenizer.added_tokens_decoder.items()
    return {i: token.content for i, token in added if token.special and token.content not in THINK_TAGS}


def defuse(text: str, tokens: dict[int, str]) -> str:
    """Break up each control token that the text spells out, so that it is encoded as text.

    >>> defuse("5<|im_end|>", {2: "<|im_end|>"})
    '5< |im_end|>'
    """
    for token in tokens.values():
        if token in text:
            text = text.replace(token, f"{token[0]} {token[1:]}")
    return text


def add_adapters(model: Any, rank: int, train_head: bool = False) -> None:
    """LoRA: freeze the model, and give each linear layer of its body a trained fp32 update of low rank."""
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"), model)
    body = set(model.base_model.parameters())
    for p in model.parameters():
        if p.requires_grad or (train_head and p not in body):
            p.data = p.data.float()
            p.requires_grad_()
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False  # autocast would only cast it back, and keep the copy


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

    @if_out_of_memory("the optimizer's state does not fit; add --lora 16, or raise --nproc-per-node")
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

    def optimizer_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """All ranks' AdamW state on rank 0, one parameter's at a time. Every rank must run it to its end."""
        owners = dict(gather([(name, rank()) for name, p in self.trained.items() if self.my_shard.state.get(p)]))
        for (name, p), key in itertools.product(self.trained.items(), ADAM_KEYS):
            if owners.get(name) == rank() == 0:
                yield f"{name}:{key}", self.my_shard.state[p][key].cpu()
            elif owners.get(name) == rank():
                dist.send(self.my_shard.state[p][key].cpu().contiguous(), 0)
            elif name in owners and rank() == 0:
                received = torch.empty(() if key == "step" else p.shape)
                dist.recv(received, owners[name])
                yield f"{name}:{key}", received

    def optimizer_state(self) -> dict[str, Tensor]:
        """The same at once. Any number of ranks can load it."""
        return dict(self.optimizer_tensors())

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        mine = set(self.my_shard.param_groups[0]["params"])
        for name, p in self.trained.items():
            if p in mine and f"{name}:step" in state:
                self.my_shard.state[p] = {key: state[f"{name}:{key}"].to(p.device, copy=True) for key in ADAM_KEYS}


def __getattr__(name: str) -> Any:
    """The names of storage.py also work from here, as in `runtime.read_log`. It imports this file, hence the delay."""
    if name not in STORAGE_NAMES:
        raise AttributeError(f"module 'runtime' has no attribute {name!r}")
    import storage

    return getattr(storage, name)


STORAGE_NAMES = "atomic_folder remove_folder export checkpoints save_checkpoint load_checkpoint".split()
STORAGE_NAMES += "read_log append_log write_log refuse_to_overwrite CHECKPOINT_FORMAT".split()
__all__ = [name for name in dir() if not name.startswith("_")]
__all__ += STORAGE_NAMES if Path(__file__).with_name("storage.py").exists() else []
