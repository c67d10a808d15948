"""Processes and the device. With one process, the functions here that communicate do nothing."""

import functools
import gc
import importlib
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TextIO, TypeVar

import psutil
import torch
import torch.distributed as dist
from tqdm import tqdm

import grpo
from cooper_rl.cooper import keyed_rng as rng, my_share, rank, total, world_size  # noqa: F401

T = TypeVar("T")
R = TypeVar("R")
GROUP_TIMEOUT = timedelta(minutes=30)  # how long a rank waits for one that hangs without dying
OTHER_BUILD = (
    "The build for CUDA 12.6 suits older cards and older drivers: "
    "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
)

# cuDNN's attention plans anew for every shape, at up to a second each, and has given NaN gradients under masks.
torch.backends.cuda.enable_cudnn_sdp(False)

# ---- Processes


def start_processes() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
        _check_kernels()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        # If imported later, this module would keep the process group alive, and `stop_processes` could not free it.
        importlib.import_module("torch.distributed.optim")
        store, my_rank, size = next(dist.rendezvous("env://", timeout=GROUP_TIMEOUT))
        # torchrun keeps its store over restarts. Without a prefix, a new rank would connect to a dead one.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=my_rank, world_size=size, timeout=GROUP_TIMEOUT)


def _check_kernels() -> None:
    """torch reports a GPU as available even if this build has no kernels for it, as with a V100 or a GTX 10xx."""
    try:
        torch.ones(1, device=device()).add(1).item()
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"this torch ({torch.__version__}) cannot run on your GPU ({first_line(error)}). {OTHER_BUILD}\n"
            'Or hide the GPU, with CUDA_VISIBLE_DEVICES=""'
        ) from None


def stop_processes() -> None:
    """Free the process group. That ends gloo's threads, which can otherwise abort the process as Python exits."""
    if dist.is_initialized():
        dist.barrier()
        gc.collect()  # a finished run's optimizers hold the group
        dist.destroy_process_group()


def gather(items: Sequence[T]) -> list[T]:
    """Every rank's items, rank after rank, on every rank."""
    shares: list[Any] = [items] * world_size()
    if world_size() > 1:
        dist.all_gather_object(shares, items)
    return [item for share in shares for item in share]


def together(work: Callable[[list[T]], Sequence[R]], items: Sequence[T]) -> list[R]:
    """`work(items)`, for the same items on every rank. The ranks share the work, and each gets all results."""
    with failing_together():
        mine = list(zip(my_share(range(len(items))), work(my_share(items)), strict=True))
    return [result for _, result in sorted(gather(mine), key=lambda pair: pair[0])]


@contextmanager
def failing_together() -> Iterator[None]:
    """For work that the ranks do separately: if one rank meets an error, all raise it, so that none waits."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            gather([MemoryError()])
            raise MemoryError from error
        if not isinstance(error, RuntimeError):
            gather([error])
        raise
    for others_error in gather(list[Exception]()):
        raise others_error


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on rank 0. Every rank gets its result, or its error."""
    with failing_together():
        outcome = [action()] if rank() == 0 else []
    return gather(outcome)[0]


@contextmanager
def entered_on_main(context: AbstractContextManager) -> Iterator[None]:
    """Hold a context, such as a lock, on rank 0."""
    with ExitStack() as stack:
        on_main(lambda: stack.enter_context(context))
        yield


def say(message: str, file: TextIO | None = None) -> None:
    """Print on rank 0. The message may quote a model or a file, so terminal escapes are spelled out."""
    file = file or sys.stdout
    if os.environ.get("RANK", "0") == "0":
        controls = r"[\0-\x08\x0b-\x1f\x7f-\x9f]"  # all but tab and newline
        tqdm.write(re.sub(controls, lambda control: ascii(control[0])[1:-1], message), file)
        file.flush()


def note(message: str) -> None:
    """Print a remark that is no part of a command's result."""
    say(f"note: {message}", sys.stderr)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In a form that can be pasted into Markdown."""
    widths = [max(len(row[i]) for row in [header, *rows]) for i in range(len(header))]
    for row in [header, ["-" * width for width in widths], *rows]:
        say("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


progress = functools.partial(grpo.progress, leave=True, delay=0, mininterval=0.1 if sys.stderr.isatty() else 5)


@contextmanager
def handling(signals: Sequence[signal.Signals], handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Handle these signals within the block. Python allows that only on the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in signals if is_main}
    try:
        yield
    finally:
        for number, usual in before.items():
            signal.signal(number, usual)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Defer SIGTERM and Ctrl-C. Yields a function that asks whether any rank got one. A second Ctrl-C exits."""
    received: list[int] = []

    def defer(number: int, _frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        os.write(2, b"\nstopping after this step; another Ctrl-C exits now, without saving it\n")

    with handling([signal.SIGTERM, signal.SIGINT], defer):
        yield lambda: total([len(received)])[0] > 0


# ---- The device


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= gpus:
        raise ValueError(f"this machine has {gpus} GPU(s): lower --nproc-per-node")
    return torch.device("cuda", index)


def compute_dtype(precision: str = "auto") -> torch.dtype:
    """The dtype of matmuls under this --precision."""
    has_bf16 = torch.cuda.is_available() and has_fast_bf16()
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and has_bf16) else torch.float32


def has_fast_bf16() -> bool:
    """Does the device have bf16 matmuls in hardware? Emulated ones are slower than fp32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def memory() -> int:
    """The device's memory in bytes: the GPU's, or else the machine's."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(device()).total_memory
    return psutil.virtual_memory().total


def token_budget(given: int | None) -> int:
    """Tokens per micro-batch."""
    return given or (2048 if torch.cuda.is_available() else 512)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def first_line(error: BaseException) -> str:
    return str(error).strip().split("\n")[0] or type(error).__name__
