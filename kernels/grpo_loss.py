"""The GRPO loss fused with the lm_head: hidden states in, loss and gradients out.

For each completion token, with logp = log softmax(hidden @ weight.T / temperature)[target]:

    ratio = exp(logp - old_logp)
    kl    = exp(ref_logp - logp) - (ref_logp - logp) - 1                        (the k3 estimate)
    loss  = -min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage) + beta * kl

The loss depends on a token's logits only through logp, so the logits' gradient is one scalar times
(one-hot - softmax). For each chunk of tokens, the fused loss therefore

    1. computes the logits with one matmul,
    2. overwrites the logits with their own gradient (the Triton kernel),
    3. multiplies that gradient into the gradients of `hidden` and `weight`, with two more matmuls.

Recomputing the logits in the backward pass would take four matmuls. The whole [N, V] matrix of logits never exists.
Shapes: N completion tokens, hidden size H, vocabulary size V.

Departure from the formula: both log-ratios are capped at MAX_LOG_RATIO before exp.

This file needs only torch. To change the loss, edit `token_loss`. The Triton kernel repeats the formula, and runs
only if a self-check finds that it matches `token_loss`. Otherwise, and with no GPU, a PyTorch fallback runs.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None

MAX_LOG_RATIO = 10.0  # exp(10) still fits in fp16
BLOCK, WARPS = 8192, 16  # compiles without register spills for sm_80, sm_90 and sm_100
GPU_CHUNK = 2048  # rows of logits in memory at a time, with the Triton kernel
CPU_CHUNK = 512  # the same with the PyTorch fallback, which makes copies of the rows

# ---- The formula


@dataclass(frozen=True)
class Objective:
    temperature: float = 1.0
    clip: float = 0.2
    beta: float = 0.001


class Tokens(NamedTuple):
    """What the loss needs to know about each of N tokens. Every tensor is [N]."""

    targets: Tensor
    advantages: Tensor
    old_logprobs: Tensor | None = None  # None: on-policy, so the ratio is 1
    ref_logprobs: Tensor | None = None  # None: no KL term
    mask: Tensor | None = None  # None: every token counts
    completions: Tensor | None = None  # each token's completion, in ascending order. If given, no chunk splits one

    def part(self, rows: slice) -> Tokens:
        return Tokens._make([t if t is None else t[rows] for t in self])


class Loss(NamedTuple):
    """Only `loss` carries a gradient. The scalars are sums over tokens divided by `num_tokens`."""

    loss: Tensor
    logprobs: Tensor  # [N]
    entropy: Tensor
    kl: Tensor
    clip_share: Tensor


def token_loss(logp: Tensor, tokens: Tokens, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
    """The formula above, from logprobs: each token's loss, its KL, and whether it was clipped."""
    old = logp.detach() if tokens.old_logprobs is None else tokens.old_logprobs
    ref = logp.detach() if tokens.ref_logprobs is None else tokens.ref_logprobs
    ratio = (logp - old).clamp(max=MAX_LOG_RATIO).exp()
    unclipped = ratio * tokens.advantages
    clipped = ratio.clamp(1 - objective.clip, 1 + objective.clip) * tokens.advantages
    is_clipped = clipped < unclipped
    ref_log_ratio = (ref - logp).clamp(max=MAX_LOG_RATIO)
    kl = ref_log_ratio.exp() - ref_log_ratio - 1
    return objective.beta * kl - torch.where(is_clipped, clipped, unclipped), kl, is_clipped


# ---- The kernel, and its PyTorch fallback


def _row_kernel_source(
    logits: tl.tensor,  # pointers, from here to `mask`; the last three may be None
    stats: tl.tensor,
    targets: tl.tensor,
    advantages: tl.tensor,
    old_logprobs: tl.tensor,
    ref_logprobs: tl.tensor,
    mask: tl.tensor,
    inv_temperature: float,
    clip: float,
    beta: float,
    max_log_ratio: float,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    WANTS_GRAD: tl.constexpr,
) -> None:
    """One program per token: read its row of logits [V], store its statistics, and write the row's gradient."""
    row = tl.program_id(0).to(tl.int64)  # row * VOCAB can pass 2**31
    logits += row * VOCAB
    target = tl.load(targets + row)

    # Pass 1: an online softmax. With z = logit / T, keep max z, sum exp(z - max), sum z exp(z - max).
    max_z, sum_exp, sum_z_exp = -1e30, 0.0, 0.0  # -1e30 stands for -inf, which would give NaN below
    for start in range(0, VOCAB, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        z = tl.load(logits + cols, mask=cols < VOCAB, other=0.0).to(tl.float32) * inv_temperature
        z = tl.where(cols < VOCAB, z, -1e30)
        new_max = tl.maximum(max_z, tl.max(z))
        e, rescale = tl.exp(z - new_max), tl.exp(max_z - new_max)
        sum_exp = sum_exp * rescale + tl.sum(e)
        sum_z_exp = sum_z_exp * rescale + tl.sum(e * z)
        max_z = new_max
    logsumexp = max_z + tl.log(sum_exp)
    logp = tl.load(logits + target).to(tl.float32) * inv_temperature - logsumexp

    # `token_loss` and its derivative. A clipped or capped term has a derivative of 0.
    advantage = tl.load(advantages + row)
    log_ratio = 0.0 if old_logprobs is None else logp - tl.load(old_logprobs + row)
    ref_log_ratio = 0.0 if ref_logprobs is None else tl.load(ref_logprobs + row) - logp
    ratio = tl.exp(tl.where(log_ratio > max_log_ratio, max_log_ratio, log_ratio))
    unclipped = ratio * advantage
    clipped = tl.minimum(tl.maximum(ratio, 1 - clip), 1 + clip) * advantage
    is_clipped = clipped < unclipped
    capped = tl.where(ref_log_ratio > max_log_ratio, max_log_ratio, ref_log_ratio)
    kl = tl.exp(capped) - capped - 1
    dloss_dlogp = tl.where(is_clipped | (log_ratio > max_log_ratio), 0.0, -unclipped)
    dloss_dlogp += tl.where(ref_log_ratio > max_log_ratio, 0.0, beta * (1 - tl.exp(capped)))
    if mask is not None:
        dloss_dlogp *= tl.load(mask + row)

    # The row's five statistics: loss, logp, entropy, KL, and whether the ratio was clipped.
    tl.store(stats + row * 5, beta * kl - tl.where(is_clipped, clipped, unclipped))
    tl.store(stats + row * 5 + 1, logp)
    tl.store(stats + row * 5 + 2, logsumexp - sum_z_exp / sum_exp)
    tl.store(stats + row * 5 + 3, kl)
    tl.store(stats + row * 5 + 4, is_clipped.to(tl.float32))

    # Pass 2: overwrite the row with dloss_dlogp / T * (one-hot - softmax).
    if WANTS_GRAD:
        tl.debug_barrier()  # every warp must have read the target's logit before one overwrites it
        for start in range(0, VOCAB, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            z = tl.load(logits + cols, mask=cols < VOCAB, other=0.0).to(tl.float32) * inv_temperature
            probs = tl.exp(tl.minimum(z - logsumexp, 0.0))
            grad = dloss_dlogp * inv_temperature * ((cols == target).to(tl.float32) - probs)
            tl.store(logits + cols, grad.to(logits.dtype.element_ty), mask=cols < VOCAB)


row_kernel: Any = triton.jit(_row_kernel_source) if triton else None


def _rows_triton(logits: Tensor, tokens: Tokens, objective: Objective, wants_grad: bool) -> Tensor:
    """Return the statistics [5, rows] of `logits` [rows, V], and overwrite the logits with their gradient."""
    rows, vocab = logits.shape
    stats = logits.new_empty(rows, 5, dtype=torch.float32)
    block = min(BLOCK, triton.next_power_of_2(vocab))
    settings = 1 / objective.temperature, objective.clip, objective.beta, MAX_LOG_RATIO
    per_token = tokens.targets, tokens.advantages, tokens.old_logprobs, tokens.ref_logprobs, tokens.mask
    with torch.cuda.device_of(logits):
        row_kernel[(rows,)](logits, stats, *per_token, *settings, vocab, block, wants_grad, num_warps=WARPS)
    return stats.T


def _rows_torch(logits: Tensor, tokens: Tokens, objective: Objective, wants_grad: bool) -> Tensor:
    """`_rows_triton` in PyTorch. Autograd differentiates `token_loss`, so an edited formula needs no derivative."""
    all_logp = logits.float().div_(objective.temperature)
    torch.log_softmax(all_logp, -1, out=all_logp)
    logp = all_logp.gather(1, tokens.targets[:, None])[:, 0]
    probs = all_logp.exp()
    entropy = -all_logp.mul_(probs).sum(-1)
    with torch.enable_grad():
        loss, kl, is_clipped = token_loss(logp.requires_grad_(), tokens, objective)
        (dloss_dlogp,) = torch.autograd.grad(loss.sum(), logp)
    if wants_grad:
        if tokens.mask is not None:
            dloss_dlogp = dloss_dlogp * tokens.mask
        scale = dloss_dlogp[:, None] / objective.temperature  # [rows, 1]
        logits.copy_(probs.mul_(-scale).scatter_add_(1, tokens.targets[:, None], scale))  # scale * (one-hot - softmax)
    return torch.stack([loss, logp, entropy, kl, is_clipped])


# ---- The loss of a batch


def unfused_loss(logits: Tensor, tokens: Tokens, objective: Objective, num_tokens: int | None = None) -> Loss:
    """The plain way, from all [N, V] logits. For models whose head is more than a matmul."""
    tokens = _neutralise_padding(tokens)
    all_logp = (logits.float() / objective.temperature).log_softmax(-1)
    logp = all_logp.gather(1, tokens.targets[:, None])[:, 0]
    entropy = torch.special.entr(all_logp.detach().exp()).sum(-1)
    loss, kl, is_clipped = token_loss(logp, tokens, objective)
    return _average(torch.stack([loss, logp, entropy, kl, is_clipped]), tokens, num_tokens)


def grpo_loss(
    hidden: Tensor,  # [N, H]; the matmuls run in its dtype
    weight: Tensor,  # [V, H]; may be an fp32 master weight beside bf16 hidden states
    tokens: Tokens,
    objective: Objective,
    num_tokens: int | None = None,  # the divisor; give the whole batch's count when micro-batching
    chunk: int | None = None,
) -> Loss:
    """The same values and gradients as `unfused_loss(hidden @ weight.T, ...)`."""
    wants_grad = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    tokens = _neutralise_padding(tokens)
    return Loss(*_FusedLoss.apply(hidden, weight, tokens, objective, num_tokens, chunk, wants_grad))


@torch.no_grad()
def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """Logprobs [N] for an old or reference policy, rounded exactly as `grpo_loss` rounds them."""
    tokens = Tokens(targets, torch.zeros_like(targets))
    return grpo_loss(hidden, weight, tokens, Objective(temperature)).logprobs


class _FusedLoss(torch.autograd.Function):
    """Does the backward pass's work during the forward pass, while each chunk of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        tokens: Tokens,
        objective: Objective,
        num_tokens: int | None,
        chunk: int | None,
        wants_grad: bool,
    ) -> tuple[Tensor, ...]:
        device = hidden.device
        use_kernel = backend(device) == "triton" and _kernel_works(device, token_loss, hidden.dtype, len(weight))
        rows = _rows_triton if use_kernel else _rows_torch
        parts = chunks(len(hidden), chunk or GPU_CHUNK) if use_kernel else whole_chunks(tokens, chunk or CPU_CHUNK)
        trains_head = wants_grad and weight.requires_grad
        weight = weight.to(hidden.dtype)
        longest = max((len(hidden[part]) for part in parts), default=0)
        scratch = hidden.new_empty(longest, len(weight))  # [chunk, V], reused for every chunk's logits
        stats = hidden.new_empty(5, len(hidden), dtype=torch.float32)  # [5, N]: loss, logp, entropy, KL, clipped
        grad_hidden = hidden.new_empty(hidden.shape if wants_grad else 0)
        grad_weight = weight.new_zeros(weight.shape if trains_head else 0, dtype=torch.float32)
        for part in parts:
            h = hidden[part]  # [chunk, H]
            logits = torch.mm(h, weight.T, out=scratch[: len(h)])
            stats[:, part] = rows(logits, tokens.part(part), objective, wants_grad)
            if wants_grad:  # `logits` now holds d loss / d logits
                torch.mm(logits, weight, out=grad_hidden[part])
            if trains_head and h.dtype == torch.float32:
                grad_weight.addmm_(logits.T, h)
            elif trains_head and h.is_cuda:
                torch.addmm(grad_weight, logits.T, h, out_dtype=torch.float32, out=grad_weight)
            elif trains_head:  # a CPU has no bf16 matmul with fp32 output, so each chunk's product is rounded once
                grad_weight += logits.T @ h
        result = _average(stats, tokens, num_tokens)
        if wants_grad:
            ctx.save_for_backward(grad_hidden, grad_weight)
            ctx.divisor = _divisor(tokens, num_tokens)  # applied last, since fp16 gradients would underflow
        ctx.mark_non_differentiable(*result[1:])
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        scale = grad_loss / ctx.divisor
        grad_weight = grad_weight.mul_(scale) if ctx.needs_input_grad[1] else None
        return grad_hidden.float() * scale, grad_weight, None, None, None, None, None


def chunks(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def whole_chunks(tokens: Tokens, size: int) -> list[slice]:
    """`chunks`, with each cut moved back to the start of a completion. An edited formula may need it whole."""
    if tokens.completions is None:
        return chunks(len(tokens.targets), size)
    starts = torch.searchsorted(tokens.completions, tokens.completions[::size].contiguous()).unique().tolist()
    return [slice(*ends) for ends in itertools.pairwise([*starts, len(tokens.targets)])]


def _neutralise_padding(tokens: Tokens) -> Tokens:
    """Zero whatever masked positions hold (-100, inf, nan), and make the rest contiguous fp32."""
    keep = torch.ones_like(tokens.targets, dtype=torch.bool) if tokens.mask is None else tokens.mask.bool()
    given = tokens.advantages, tokens.old_logprobs, tokens.ref_logprobs, tokens.mask
    floats = (t if t is None else torch.where(keep, t.detach().float(), 0) for t in given)
    return Tokens._make([torch.where(keep, tokens.targets.long(), 0), *floats, tokens.completions])


def _divisor(tokens: Tokens, num_tokens: int | None) -> Tensor | int:
    return num_tokens or (max(len(tokens.targets), 1) if tokens.mask is None else tokens.mask.sum().clamp(1))


def _average(stats: Tensor, tokens: Tokens, num_tokens: int | None) -> Loss:
    counted = stats if tokens.mask is None else stats * tokens.mask
    means = counted.sum(1) / _divisor(tokens, num_tokens)
    _, _, entropy, kl, clip_share = means.detach().clone()
    return Loss(means[0].clone(), stats[1].detach(), entropy, kl, clip_share)


# ---- The self-check


def backend(device: torch.device) -> str:
    """Which row kernel runs on this device: "triton" or "torch"."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    available = triton and (device.type == "cuda" or interpreted)
    return "triton" if available and _kernel_works(device, token_loss) else "torch"


@functools.cache  # keyed by `_formula` too, so that a `token_loss` that a program swaps in is checked again
def _kernel_works(device: torch.device, _formula: Any, dtype: torch.dtype = torch.float32, vocab: int = 100) -> bool:
    """Build the kernel and compare it with the fallback, on ten tokens that reach every branch of the formula."""
    generator = torch.Generator("cpu").manual_seed(0)
    logits = torch.randn(10, vocab, generator=generator, device="cpu").to(device, dtype)
    objective = Objective(temperature=0.7, clip=0.2, beta=0.5)
    targets = torch.arange(10, device=device) * (vocab - 1) // 9  # from the first token id to the last
    logp = (logits.float() / objective.temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]
    advantages = logp.new_tensor([0.5, -7] * 5)  # both signs
    shift = logp.new_tensor([-4, -0.5, 0.1, 0.5, 4] * 2)  # ratios from far above 1 to far below
    tokens = Tokens(targets, advantages, logp + shift, logp - shift, completions=targets // (vocab // 2))
    results = []
    try:
        for rows in _rows_triton, _rows_torch:
            gradient = logits.clone()
            stats = rows(gradient, tokens, objective, True)
            results.append((stats.detach(), gradient.float()))
    except Exception as error:  # most often, there is no C compiler
        return _fall_back(f"it cannot be built here: {str(error).strip().splitlines()[:1]}")
    (stats, gradient), (expected_stats, expected_gradient) = results
    same_stats = torch.allclose(stats, expected_stats, rtol=1e-3, atol=1e-4)
    same_gradient = torch.allclose(gradient, expected_gradient, rtol=0.02, atol=1e-4)  # it may be stored in bf16
    if same_stats and same_gradient:
        return True
    return _fall_back("its results differ from those of token_loss, as they do after an edit to that function")


def _fall_back(cause: str) -> bool:
    print(f"note: the Triton kernel falls back to slower PyTorch code, since {cause}", file=sys.stderr)
    return False
