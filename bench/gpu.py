"""Every GPU check in one command, within 8 minutes. It needs no network, no `datasets` and no peers.

    python bench/gpu.py             # meant for one 80 GB card
    python bench/gpu.py --dry-run   # the same code at tiny sizes, on any machine

Each check has a process of its own, so that one that fails or hangs hides no other.
"""

import argparse
import functools
import gc
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import common
import decoding_speed
import grpo_loss
import loss as loss_bench
import memory
import stand_ins
import torch

import cooper
import grpo
from cooper_rl import config, models, runtime, storage, toy
from cooper_rl.models.cuda_graph import GraphDecoder

SECONDS, SECONDS_EACH = 460, 150
ENGINES = "generate", "loop", "graph"


def report(check: str, **results: object) -> None:
    print(json.dumps({"check": check} | results), flush=True)


def loss_size(dry: bool) -> tuple[int, int, int]:
    return (24, 16, 100) if dry else (16384, 1536, 151_936)  # 2.5e9 logits, past 2**31


def check_kernel(dry: bool) -> None:
    """All rows in one chunk, against float64 a few rows at a time."""
    count, width, vocab = loss_size(dry)
    hidden, weight, tokens = loss_bench.inputs(count, width, vocab)
    tokens = tokens._replace(advantages=torch.randn_like(tokens.advantages))
    logp = grpo_loss.token_logprobs(hidden, weight, tokens.targets)
    tokens = tokens._replace(old_logprobs=logp + 0.6 * torch.randint_like(logp, -1, 2), ref_logprobs=logp + 0.5)
    objective = grpo.Objective(beta=0.1)
    loss = grpo_loss.grpo_loss(hidden, weight, tokens, objective, chunk=count).loss
    ours = torch.autograd.grad(loss, [hidden, weight])
    h, w = (x.detach().double().requires_grad_() for x in (hidden, weight))
    for rows in (slice(start, start + 1024) for start in range(0, count, 1024)):
        logp = (h[rows] @ w.T).log_softmax(-1).gather(1, tokens.targets[rows, None])[:, 0]
        (grpo_loss.token_loss(logp, tokens.part(rows), objective)[0].sum() / count).backward()
    errors = [float(torch.norm(g - x.grad) / torch.norm(x.grad)) for g, x in zip(ours, (h, w), strict=True)]  # type: ignore
    report("kernel", backend=grpo_loss.backend(h.device), logits=count * vocab, gradient_errors=errors)
    assert max(errors) < 0.03 and (dry or grpo_loss.backend(h.device) == "triton")


def check_loss(dry: bool) -> None:
    for name in ["ours", "plain"] + ["compile"] * (not dry):
        measured = loss_bench.measure(name, *loss_size(dry))
        target = {"within_42_ms_and_2_gb": measured["ms"] <= 42 and measured["scratch_gb"] <= 2}
        report("loss", contestant=name, **measured, **(target if name == "ours" and not dry else {}))


def check_sampler(dry: bool) -> None:
    """Ragged prompts and rows that stop. Our policy has fp32 weights, as in training; `generate` gets bf16."""
    size, length = ("tiny", 8) if dry else ("1.5B", 512)
    with stand_ins.random_models(size, mean_length=length // 2):
        lms = {name: models.language_model("p", "auto", name, frozen=name == "generate") for name in ENGINES}
    rng, rates = random.Random(0), {}
    questions = [stand_ins.words(rng.randint(64, 256), rng) for _ in range(16)]
    for engine, lm in lms.items():
        rates[engine] = decoding_speed.tokens_per_second(engine, lm, questions, 16, length, seed=0)
    report("sampler", tokens_per_second=rates, graph_over_generate=rates["graph"] / rates["generate"])
    assert lms["graph"].graph


@torch.no_grad()
def check_graphs(dry: bool) -> None:
    """Each capture drops the graph before it. The last must still be right after all free memory is given back."""
    with stand_ins.random_models("tiny" if dry else "1.5B"):
        lm = models.language_model("p", "auto", "loop", frozen=True)
    rng = random.Random(0)
    for count in 128, 64, 32, 16:
        rows = [rng.choices(range(100, 600), k=24) for _ in range(count)]
        decoder = GraphDecoder(lm, [row[:-2] for row in rows], new_tokens=2)
        decoder.step(lm.tensor([row[-2] for row in rows]))
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(2**23, device=runtime.device()) for _ in range(1 if dry else 64)]  # workspace-sized
    logits = decoder.step(lm.tensor([row[-1] for row in rows])).float()
    plain = lm.model(lm.tensor(rows)).logits[:, -1].float()
    error = float((logits - plain).std() / plain.std())
    overwritten = sum(bool(tensor.any()) for tensor in bystanders)
    report("graphs", error=error, overwritten=overwritten)
    assert error < 0.05 and not overwritten


def check_step(dry: bool, name: str = "step", flags: str = "") -> None:
    """Two whole steps with a local assistant."""
    size, length = ("tiny", 8) if dry else ("1.5B", 256)
    flags += f" --guarded --sampler graph --prompts-per-step 8 --max-new-tokens {length}"
    with stand_ins.random_models(size, mean_length=length // 2), stand_ins.opened(flags, length) as run:
        for step in 1, 2:
            cooper.SECONDS.clear()
            stats = cooper.cooper_step(run, cooper.batch_at(run, step), random.Random(step)).stats | run.health()
            report(name, peak_gb=common.peak_memory(), seconds=cooper.SECONDS, **stats)
            assert stats["pairs"] and stats["grad_norm"] > 0 and stats["kl"] < (1e-3 if step == 1 else 1)
    assert getattr(run.policy, "graph", False)


def check_memory(dry: bool) -> None:
    """The rows of the memory table, on real tensors."""
    too_large = []
    for case in memory.CASES:
        gc.collect()
        torch.cuda.empty_cache()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        small = case._replace(
            size="tiny", flags=f"{case.flags} --prompts-per-step 4 --max-new-tokens 8 --sample-batch 16"
        )
        memory.run_through(small if dry else case, lambda _phase: None, 16 if dry else None)
        peak, reserved = common.peak_memory(), torch.cuda.max_memory_reserved() / 1e9
        report("memory", size=case.size, flags=case.flags, peak_gb=peak, reserved_gb=reserved, promised_gb=case.limit)
        too_large += [case] * (peak > case.limit)
    assert not too_large


def check_built_in_task(dry: bool) -> None:
    """From an empty cache to the exported models."""
    sizes = toy.Sizes(largest=4, test_problems=10, pretraining_steps=10, rm_examples=64) if dry else toy.Sizes()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, COOPER_CACHE=folder),
        patch.object(toy, "build", functools.partial(toy.build, sizes=sizes)),
    ):
        out = cooper.train(config.parse(["--out", str(Path(folder, "run")), *["--steps", "2"] * dry]))
        first, *_, last = storage.read_log(out / "metrics.jsonl")
    report("built-in", before=first["eval_accuracy"], after=last["eval_accuracy"])
    assert dry or last["eval_accuracy"] > first["eval_accuracy"]


CHECKS: dict[str, Callable[[bool], None]] = {
    "kernel": check_kernel,
    "graphs": check_graphs,
    "sampler": check_sampler,
    "step": check_step,
    "lora": functools.partial(check_step, name="lora", flags="--lora 16"),
    "memory": check_memory,
    "loss": check_loss,
    "built-in": check_built_in_task,
}


def run_apart(name: str, dry: bool, seconds: float) -> bool:
    command = [sys.executable, __file__, "--only", name, *["--dry-run"] * dry]
    try:
        done = subprocess.run(command, capture_output=True, timeout=max(seconds, 1))
        printed, error = done.stdout, done.returncode and f"exit {done.returncode}: {done.stderr[-1500:]!r}"
    except subprocess.TimeoutExpired as late:
        printed, error = late.stdout or b"", f"no end after {seconds:.0f} s"
    for line in printed.decode().splitlines():
        if line.startswith(('{"check"', "note:")):
            print(line, file=sys.stdout if line.startswith("{") else sys.stderr, flush=True)
    if error:
        report(name, failed=error)
    return not error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--only", choices=CHECKS, help="run one check, in this process")
    args = parser.parse_args()
    if not args.dry_run and not torch.cuda.is_available():
        parser.error("no GPU found; --dry-run needs none")
    if args.only:
        return CHECKS[args.only](args.dry_run)
    end = time.monotonic() + SECONDS
    failed = [name for name in CHECKS if not run_apart(name, args.dry_run, min(SECONDS_EACH, end - time.monotonic()))]
    report("done", device=torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu", failed=failed)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
