"""Peak GPU memory of a whole Cooper step, and of training an RM, at full size and with no GPU.

    python bench/memory.py                                    # the table in docs/benchmarks.md
    python bench/memory.py --size 1.5B -- --lora 16 --beta 0  # your own flags for cooper.py

The real code runs on fake tensors, which have shapes and no contents, and we add up the bytes of those alive.
A step is 64 x 16 completions of 512 tokens on prompts of up to 256, and the policy is its own assistant.
Of work that repeats, only the first and largest rounds run. The loss is the PyTorch twin, which needs more than
the kernel. The CUDA context and the allocator's slack are left out: allow 2 to 3 GB for them.
"""

import argparse
import gc
import io
import random
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import common  # noqa: F401
import stand_ins
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import config
import cooper
import eval as evaluation
import rm_recipe
import runtime
import sampler
import verify_rm
from records import Example


class Case(NamedTuple):
    size: str
    flags: str
    dtype: torch.dtype = torch.bfloat16
    limit: float = float("inf")  # GB that the docs promise


CASES = [
    Case("1.5B", "--guarded", limit=72),
    Case("1.5B", "--guarded --lora 16", limit=20),
    Case("0.5B", "--preset one-gpu", limit=20),
    Case("0.5B", "--preset one-gpu --lora 16 --sample-batch 64 --micro-batch-tokens 1024", torch.float32, limit=14),
]


class Meter(TorchDispatchMode):
    """Counts the bytes of every storage from its birth to its death. Reading a fake value gives 0."""

    alive = peak = 0

    def __init__(self) -> None:
        super().__init__()
        self.known: weakref.WeakSet = weakref.WeakSet()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten._local_scalar_dense.default:
            return 0.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self.known:
                self.known.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes()).atexit = False
        return result

    def add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


@contextmanager
def on_fake_tensors() -> Iterator[Meter]:
    def total(value: Any, real: Any = runtime.total) -> Any:
        return real(value) if isinstance(value, torch.Tensor) else value

    with ExitStack() as stack:
        stack.enter_context(patch.object(runtime, "device", lambda: torch.device("cpu")))
        stack.enter_context(patch.object(runtime, "total", total))
        stack.enter_context(patch.object(runtime, "default_token_budget", lambda: runtime.GPU_TOKEN_BUDGET))
        stack.enter_context(patch.object(sampler, "has_plain_head", lambda model: True))
        stack.enter_context(patch.object(torch.nn.Module, "to", lambda model, *_, **__: model))
        # peft deep-copies the RM's head. A copy of the mode would free its weak references a second time.
        stack.enter_context(patch.object(FakeTensorMode, "__deepcopy__", lambda mode, memo: mode, create=True))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield stack.enter_context(Meter())


@contextmanager
def shortened(case: Case, length: int) -> Iterator[None]:
    """Run two micro-batches of each pass and two tokens of each batch. The graph's cache is whole from the start."""
    rng = random.Random(0)

    def micro_batches(lengths: list[int], budget: int, real: Any = runtime.micro_batches) -> list[list[int]]:
        batches = real(lengths, budget)
        return sorted(batches, key=lambda batch: -len(batch) * lengths[batch[0]])[:2]

    def decode_rows(decoder: Any, sampling: Any, generator: Any, real: Any = sampler.decode_rows) -> list[list[int]]:
        rows = len(real(decoder, replace(sampling, max_new_tokens=2), generator))
        decoder.keep(torch.arange(rows // 2, device=runtime.device()))
        return [[*rng.choices(range(100, 600), k=length - 1), 1] for _ in range(rows)]

    with ExitStack() as stack:
        stack.enter_context(stand_ins.random_models(case.size))
        stack.enter_context(patch.object(runtime, "compute_dtype", lambda: case.dtype))
        stack.enter_context(patch.object(runtime, "micro_batches", micro_batches))
        stack.enter_context(patch.object(sampler, "decode_rows", decode_rows))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield


def take_a_step(case: Case, prompt_tokens: int = 256) -> cooper.Config:
    """One step, with AdamW's state in place as every step but the first finds it."""
    flags = f"--sampler graph {case.flags}"
    with shortened(case, config.parse(f"--policy p --data d {flags}".split()).max_new_tokens):
        run = stand_ins.set_up(flags, prompt_tokens)
        for learner in run.learners.values():
            learner.step(0.0)
        _, stats = cooper.cooper_step(run, cooper.batch_at(run, 1), random.Random(0))
    assert run.policy.graph_works and stats.get("pairs") != 0, "a part of the step did not run"
    return run.config


def fit_an_rm(case: Case, c: cooper.Config) -> None:
    """Two steps of the recipe on inputs of the RM's full length, alone on the card."""
    examples = [Example("1", "1", stand_ins.words(verify_rm.MAX_TOKENS - 20, random.Random(0)), True)] * 4
    with shortened(case, 0):
        rm = verify_rm.RewardModel.load("r", c.micro_batch_tokens, lora=c.lora)
        if c.activation_checkpointing:
            runtime.checkpoint_activations(rm.model)
        rm_recipe.fit(rm, examples, epochs=1, batch_size=2, lr=1e-5, seed=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=stand_ins.SHAPES)
    parser.add_argument("--fp32", action="store_true", help="as on a card with no bf16, such as a T4")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    if args.flags and not args.size:
        parser.error("give --size with your flags")
    own = Case(args.size, " ".join(args.flags), torch.float32 if args.fp32 else torch.bfloat16)
    rows = []
    for case in runtime.progress([own] if args.size else CASES, "cases"):
        with on_fake_tensors() as step:
            c = take_a_step(case, args.prompt_tokens)
        gc.collect()
        with on_fake_tensors() as fit:
            fit_an_rm(case, c)
        peaks = (f"{meter.peak / 1e9:.1f}" for meter in (step, fit))
        rows.append([case.size, str(case.dtype).removeprefix("torch."), case.flags, *peaks])
    evaluation.print_table(["size", "computes in", "flags", "a step, GB", "fitting the RM, GB"], rows)


if __name__ == "__main__":
    main()
