"""Peak GPU memory in each phase of a run, at full size and with no GPU.

    python bench/memory.py                                                      # the table in docs/results.md
    python bench/memory.py -- --policy HuggingFaceTB/SmolLM2-1.7B-Instruct --lora 16   # your flags for cooper.py

The real code runs on fake tensors, which have shapes and no contents, and we add up the bytes of those alive. Models
need only a config. Completions have their full length, and of work that repeats only the largest rounds run.
The run is prepared as any other is, so whatever its preparation leaves in memory counts in the later phases.
The figures err high: one rank holds all optimizer state, and the loss is the PyTorch fallback. But
the CUDA context and the allocator's slack are left out: allow 2 to 3 GB for them.
"""

import argparse
import io
import random
import tempfile
import weakref
from collections.abc import Callable, Iterator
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
import grpo
import verify_rm
from cooper_rl import cli, runtime, storage
from cooper_rl.assistant import judging
from cooper_rl.reward_model import recipe
from cooper_rl.run import fitting, validation
from cooper_rl.runtime import print_table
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
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.cuda, "is_available", lambda: False))  # fake tensors need no GPU
        stack.enter_context(patch.object(cooper, "total", list))
        stack.enter_context(patch.object(runtime, "total", list))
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
        stack.enter_context(patch.object(storage, "export", lambda model, tokenizer, path, notes: path.mkdir()))
        stack.enter_context(stand_ins.random_models(case.size))
        stack.enter_context(patch.object(runtime, "compute_dtype", lambda _="auto": case.dtype))
        stack.enter_context(patch.object(grpo, "by_length", by_length))
        stack.enter_context(patch.object(verify_rm.RewardModel, "micro_batches", lambda rm, n: by_length(n, rm.budget)))
        stack.enter_context(patch.object(grpo, "decode_rows", decode_rows))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield


def run_through(case: Case, end_phase: Callable[[str], None], prompt_tokens: int | None = None) -> None:
    """Go through a whole run, and call `end_phase` with each phase's name when it is over."""
    flags, rng = f"--sampler graph {case.flags}", random.Random(0)
    flags += f" --rm-samples {stand_ins.settings(flags).sample_batch}"  # one full batch
    c = stand_ins.settings(flags)

    def ending(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*arguments: Any) -> Any:
            result = function(*arguments)
            end_phase(phase)
            return result

        return wrapped

    def fit_longest(rm: verify_rm.RewardModel, *_: Any, real: Any = recipe.fit) -> None:
        longest = Example("1", "1", stand_ins.words(verify_rm.MAX_TOKENS - 20, rng), True)
        real(rm, [longest, replace(longest, label=False)] * 2, epochs=1, size=2, lr=1e-5, seed=0)

    with ExitStack() as stack:
        stack.enter_context(shortened(case, c.max_new_tokens))
        stack.enter_context(patch.object(judging, "passes_check", lambda *_: True))
        stack.enter_context(patch.object(judging, "read_verdict", lambda _: rng.random() < 0.5))
        stack.enter_context(patch.object(recipe, "collect", ending("collecting", recipe.collect)))
        stack.enter_context(patch.object(recipe, "label", ending("judging", recipe.label)))
        stack.enter_context(patch.object(recipe, "fit", fit_longest))
        stack.enter_context(patch.object(fitting, "complete", ending("fitting", fitting.complete)))
        run = stack.enter_context(stand_ins.opened(flags, prompt_tokens or c.max_prompt_tokens, fit=True))
        for optimizer in run.optimizers.values():  # allocate AdamW's state, as every step but the first finds it
            optimizer.step()
            optimizer.zero_grad()
        stats = cooper.cooper_step(run, cooper.batch_at(run, 1), rng).stats
        assert stats.get("pairs") != 0, "stage 2 did not run"
        end_phase("a step")
        held_out = run.problems[: c.sample_batch // c.eval_samples + 1]
        sampling = replace(c.sampling(), temperature=validation.TEMPERATURE, top_p=validation.TOP_P)
        validation.completions(run.policy, held_out, c.eval_samples, sampling, seed=0)
        end_phase("evaluation")
        storage.save_checkpoint(Path(stack.enter_context(tempfile.TemporaryDirectory())), 1, run.optimizers)
        end_phase("a checkpoint")


def peaks_of(case: Case, prompt_tokens: int | None) -> dict[str, str]:
    """GB, by phase. Garbage is not collected in between, since a real run does not collect it either."""
    peaks = {}
    with on_fake_tensors() as meter:

        def end_phase(phase: str) -> None:
            peaks[phase], meter.peak = f"{meter.peak / 1e9:.1f}", meter.alive

        run_through(case, end_phase, prompt_tokens)
    return peaks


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
        peaks = peaks_of(case, args.prompt_tokens)
        rows.append(
            [f"{case.size or ''} {case.flags}".strip(), str(case.dtype).removeprefix("torch."), *peaks.values()]
        )
    print_table(["peak GB", "computes in", *peaks], rows)


if __name__ == "__main__":
    with cli.program():
        main()
