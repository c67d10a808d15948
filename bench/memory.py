"""Peak GPU memory in each phase of a run, at full size and with no GPU.

    python bench/memory.py                                                      # the table in docs/benchmarks.md
    python bench/memory.py -- --policy HuggingFaceTB/SmolLM2-1.7B-Instruct --lora 16   # your flags for cooper.py

The real code runs on fake tensors, which have shapes and no contents, and we add up the bytes of those alive. Models
need only a config. Completions have their full length, and of work that repeats only the largest rounds run.
The figures err high: one rank holds all optimizer state, the RM is there from the start, and the loss is the PyTorch
twin. But the CUDA context and the allocator's slack are left out: allow 2 to 3 GB for them.
"""

import argparse
import gc
import io
import random
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import common  # noqa: F401
import grpo_loss
import stand_ins
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cooper
import eval as evaluation
import grpo
import verify_rm
from cooper_rl import cli, runtime, storage
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.models import loading as models
from cooper_rl.reward_model import recipe as rm_recipe
from cooper_rl.run import validation as measure
from verify_rm import Example


class Case(NamedTuple):
    size: str | None  # if given, every model is Qwen2.5 of this size
    flags: str
    dtype: torch.dtype = torch.bfloat16
    limit: float = float("inf")  # GB that the docs promise


CASES = [
    Case(None, "--preset paper --prompts-per-step 8", limit=72),  # one of its 8 ranks
    Case("1.5B", "--guarded", limit=72),
    Case("1.5B", "--guarded --lora 16", limit=20),
    Case(None, "--preset one-gpu", limit=20),
    Case(None, "--preset one-gpu --lora 16 --sample-batch 64 --micro-batch-tokens 1024", torch.float32, limit=14),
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
        stack.enter_context(patch.object(runtime, "token_budget", lambda given: given or 2048))
        stack.enter_context(patch.object(grpo, "has_plain_head", lambda lm: True))
        stack.enter_context(patch.object(grpo, "check_decoding", lambda lm, start: None))
        stack.enter_context(patch.object(grpo_loss, "whole_chunks", lambda t, n: grpo_loss.chunks(len(t.targets), n)))
        stack.enter_context(patch.object(torch.nn.Module, "to", lambda model, *_, **__: model))
        # peft deep-copies the RM's head. A copy of the mode would free its weak references a second time.
        stack.enter_context(patch.object(FakeTensorMode, "__deepcopy__", lambda mode, memo: mode, create=True))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield stack.enter_context(Meter())


@contextmanager
def shortened(case: Case, length: int) -> Iterator[None]:
    """Run two micro-batches of each pass and two tokens of each batch. The graph's cache is whole from the start."""
    rng = random.Random(0)

    def by_length(lengths: list[int], budget: int, real: Any = grpo.by_length) -> list[list[int]]:
        batches = real(lengths, budget)
        return sorted(batches, key=lambda batch: -len(batch) * lengths[batch[0]])[:2]

    def decode_rows(decoder: Any, sampling: Any, generator: Any, real: Any = grpo.decode_rows) -> list[list[int]]:
        rows = len(real(decoder, replace(sampling, max_new_tokens=2), generator))
        decoder.keep(torch.arange(rows // 2, device=runtime.device()))
        return [[*rng.choices(range(100, 600), k=length - 1), 1] for _ in range(rows)]

    with ExitStack() as stack:
        stack.enter_context(patch.object(storage, "save_file", lambda tensors, path: None))
        stack.enter_context(stand_ins.random_models(case.size))
        stack.enter_context(patch.object(runtime, "compute_dtype", lambda _="auto": case.dtype))
        stack.enter_context(patch.object(grpo, "by_length", by_length))
        stack.enter_context(patch.object(verify_rm.RewardModel, "micro_batches", lambda rm, n: by_length(n, rm.budget)))
        stack.enter_context(patch.object(grpo, "decode_rows", decode_rows))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield


def phases(case: Case, prompt_tokens: int | None = None) -> Iterator[str]:
    """Go through a run, and yield each phase's name when it is over."""
    flags, rng = f"--sampler graph {case.flags}", random.Random(0)
    c = stand_ins.settings(flags)
    opened = stand_ins.opened(flags, prompt_tokens or c.max_prompt_tokens)
    with shortened(case, c.max_new_tokens), opened as run, tempfile.TemporaryDirectory() as folder:
        examples = run.labelled[: c.sample_batch]
        grpo.rollout(run.policy, [e.question for e in examples], 1, c.sampling(), seed=0)
        yield "collecting"
        if run.helper:
            assistant.judge(run.helper, examples)
        yield "judging"
        if run.rm:
            longest = Example("1", "1", stand_ins.words(verify_rm.MAX_TOKENS - 20, rng), True)
            if c.activation_checkpointing and c.reward != "cooper":  # under cooper it is on already
                models.checkpoint_activations(run.rm.model)
            rm_recipe.fit(run.rm, [longest, replace(longest, label=False)] * 2, epochs=1, size=2, lr=1e-5, seed=0)
        yield "fitting"
        for learner in run.learners.values():  # AdamW's state, as every step but the first finds it
            learner.step()
            learner.zero_grad()
        stats = cooper.cooper_step(run, cooper.batch_at(run, 1), rng).stats
        assert stats.get("pairs") != 0, "stage 2 did not run"
        yield "a step"
        held_out = run.problems[: c.sample_batch // c.eval_samples + 1]
        sampling = replace(c.sampling(), temperature=measure.TEMPERATURE, top_p=measure.TOP_P)
        measure.completions(run.policy, held_out, c.eval_samples, sampling, seed=0)
        yield "evaluation"
        storage.save_checkpoint(Path(folder), 1, run.learners)
        yield "a checkpoint"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=stand_ins.SHAPES, help="in place of --policy: Qwen2.5 of this size")
    parser.add_argument("--fp32", action="store_true", help="as on a card with no bf16, such as a T4")
    parser.add_argument("--prompt-tokens", type=int, help="the longest prompt (default: --max-prompt-tokens)")
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    own = Case(args.size, " ".join(args.flags), torch.float32 if args.fp32 else torch.bfloat16)
    if (args.size and "--policy" in own.flags) or (
        args.flags and not args.size and stand_ins.settings(own.flags).policy == "p"
    ):
        parser.error("give either --size, or --policy or --preset among your flags")
    rows = []
    for case in runtime.progress([own] if args.size or args.flags else CASES, "cases"):
        peaks = {}
        with on_fake_tensors() as meter:
            for phase in phases(case, args.prompt_tokens):
                gc.collect()
                peaks[phase], meter.peak = f"{meter.peak / 1e9:.1f}", meter.alive
        rows.append(
            [f"{case.size or ''} {case.flags}".strip(), str(case.dtype).removeprefix("torch."), *peaks.values()]
        )
    evaluation.print_table(["peak GB", "computes in", *peaks], rows)


if __name__ == "__main__":
    with cli.program():
        main()
