"""Forward and backward of the GRPO loss, from hidden states, against TRL, Liger and plain PyTorch.

On a GPU it runs 16,384 x 1,536 x 151,936 on bf16 states and an fp32 head, as training does, and adds
torch.compile. Scratch is the peak memory beyond the inputs and their gradients.
"""

import argparse
import importlib.util
import json
import time
from collections.abc import Callable

import common
import grpo_loss
import torch
from grpo_loss import Objective, Tokens
from torch import Tensor

from cooper_rl import runtime

OBJECTIVE = Objective()


def plain(hidden: Tensor, weight: Tensor, tokens: Tokens) -> Tensor:
    """Autograd through all the logits. It computes no entropy, which only helps it."""
    logits = hidden @ weight.to(hidden.dtype).T
    logp = -torch.nn.functional.cross_entropy(logits.float(), tokens.targets, reduction="none")
    return grpo_loss.token_loss(logp, tokens, OBJECTIVE)[0].mean()


def contestant(name: str) -> Callable[[Tensor, Tensor, Tokens], Tensor]:
    if name == "trl":
        from trl.trainer import utils

        def trl(hidden: Tensor, weight: Tensor, tokens: Tokens) -> Tensor:
            options = (1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs", "entropy"))  # as GRPOTrainer
            logp = utils._ChunkedLogProbFunction.apply(hidden, weight.to(hidden.dtype), None, tokens.targets, *options)[
                0
            ]
            return grpo_loss.token_loss(logp, tokens, OBJECTIVE)[0].mean()

        return trl
    if name == "liger":
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        def liger(hidden: Tensor, weight: Tensor, tokens: Tokens) -> Tensor:
            module = LigerFusedLinearGRPOLoss(OBJECTIVE.beta, compiled=hidden.is_cuda, loss_type="bnpo")
            shape = -1, min(512, len(hidden))  # sequences, as Liger wants them
            ids, advantages = tokens.targets.view(shape), tokens.advantages.view(shape)[:, 0]
            ref = tokens.ref_logprobs.view(shape)  # type: ignore[union-attr]
            rows, mask = hidden.view(*ids.shape, -1), torch.ones_like(ids)
            return module(rows, weight.to(rows.dtype), ids, mask, advantages, ref_per_token_logps=ref)[0]

        return liger
    if name == "ours":
        return lambda hidden, weight, tokens: grpo_loss.grpo_loss(hidden, weight, tokens, OBJECTIVE).loss
    return torch.compile(plain, dynamic=False) if name == "compile" else plain


def inputs(count: int, width: int, vocab: int) -> tuple[Tensor, Tensor, Tokens]:
    torch.manual_seed(0)
    with runtime.device():
        hidden = torch.randn(count, width, dtype=runtime.compute_dtype()).requires_grad_()
        weight = torch.randn(vocab, width).mul_(width**-0.5).requires_grad_()
        return (
            hidden,
            weight,
            Tokens(torch.randint(vocab, (count,)), torch.ones(count), None, torch.randn(count) - 12),
        )


def measure(name: str, count: int, width: int, vocab: int) -> dict[str, float]:
    function, on_gpu = contestant(name), torch.cuda.is_available()
    if not on_gpu:  # where the peak cannot be reset, a tiny pass does the lazy imports
        function(*inputs(8, 8, 8)).backward()
    hidden, weight, tokens = inputs(count, width, vocab)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    before, times = common.peak_memory(), []
    for _ in range(6 if on_gpu else 1):  # on a GPU the first pass compiles
        hidden.grad = weight.grad = None
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()  # so that compiling does not count
        start = time.perf_counter()
        (loss := function(hidden, weight, tokens)).backward()
        value = loss.item()  # waits for the GPU
        times.append(time.perf_counter() - start)
    scratch = common.peak_memory() - before - (hidden.nbytes + weight.nbytes) / 1e9
    return {"ms": 1000 * sorted(times)[len(times) // 2], "scratch_gb": scratch, "loss": value}


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384 if on_gpu else 1024, help="a multiple of 512")
    parser.add_argument("--width", type=int, default=1536 if on_gpu else 576)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--seed", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        return print(json.dumps(measure(args.only, args.tokens, args.width, 151_936)))
    peers = [name.split("_")[0] for name in ("trl", "liger_kernel") if importlib.util.find_spec(name)]
    medians = common.take_turns(["ours", *peers, "plain", *["compile"] * on_gpu], args.repeats)
    tenfold = common.take_turns(["ours"], 1, "--tokens", str(10 * args.tokens))["ours"]
    speedup = min(row["ms"] for name, row in medians.items() if name != "ours") / medians["ours"]["ms"]
    print(json.dumps({"speedup": speedup, "ours_tenfold": tenfold} | medians))


if __name__ == "__main__":
    main()
