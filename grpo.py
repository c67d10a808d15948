"""Stage 1 of Cooper: the policy update of GRPO, first plainly and then fast.

For each question, `sampler.rollout` draws a group of completions, and each gets a reward. Then

    advantage = (reward - group mean) / group standard deviation
    loss      = mean over all tokens of  -clipped(ratio * advantage) + beta * KL(policy || reference)

`plain_update` is that, written out; --plain-update trains with it. Otherwise `update_policy` does, which has the
same gradient and takes its formula from `token_loss` in kernels/grpo_loss.py. `std_floor` is our addition.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

import runtime
from sampler import Group, LanguageModel

# transformers owns the import name `kernels`, so our folder goes on the path and is not a package.
sys.path.append(str(Path(__file__).resolve().parent / "kernels"))
import grpo_loss
from grpo_loss import Objective, Tokens

# ---- The method


def plain_update(
    policy: LanguageModel,
    reference: LanguageModel,
    learner: runtime.Learner,
    groups: Sequence[Group],
    advantages: Tensor,  # [questions, group]
    objective: Objective,
    updates: int = 1,
) -> dict[str, float]:
    """The update as it is written on paper, one completion at a time."""
    rows = [(group.prompt, completion) for group in groups for completion in group.completions]
    num_tokens = runtime.total(sum(len(completion) for _, completion in rows))
    with torch.no_grad():
        old_logprobs = [plain_logprobs(policy, *row, objective.temperature) for row in rows]
        ref_logprobs = [plain_logprobs(reference, *row, objective.temperature) for row in rows]
    for _ in range(updates):
        total = 0.0
        for row, advantage, old, ref in zip(rows, advantages.flatten(), old_logprobs, ref_logprobs, strict=True):
            logp = plain_logprobs(policy, *row, objective.temperature)  # [T]
            ratio = (logp - old).exp()  # 1 in the first update
            clipped = ratio.clamp(1 - objective.clip, 1 + objective.clip)
            surrogate = torch.minimum(ratio * advantage, clipped * advantage)
            kl = (ref - logp).exp() - (ref - logp) - 1  # the k3 estimate
            loss = (objective.beta * kl - surrogate).sum() / num_tokens
            loss.backward()
            total += loss.item()
        total = runtime.total(total)
        norm = learner.step(total)
    return {"loss": total, "grad_norm": norm}


def plain_logprobs(lm: LanguageModel, prompt: list[int], completion: list[int], temperature: float) -> Tensor:
    with runtime.autocast(lm.dtype):
        logits = lm.model(runtime.tensor([prompt + completion]), use_cache=False).logits[0]
    logits = logits[len(prompt) - 1 : -1]  # [T, V]; each position predicts the next token
    return (logits.float() / temperature).log_softmax(-1)[range(len(completion)), completion]  # [T]


def group_advantages(rewards: Tensor, std_floor: float = 0.0) -> Tensor:
    """Normalise rewards [questions, group] within each group.

    >>> group_advantages(torch.tensor([[1.0, 0.0, 0.0, 0.0], [0.35, 0.35, 0.35, 0.35]])).tolist()
    [[1.5, -0.5, -0.5, -0.5], [0.0, 0.0, 0.0, 0.0]]
    """
    shifted = rewards.double() - rewards[:, :1]  # exactly 0 in a tied group, where the mean may round
    centred = shifted - shifted.mean(1, keepdim=True)
    std = (centred.square().sum(1, keepdim=True) / (rewards.shape[1] - 1)).sqrt()
    # Ours: a floor keeps tiny differences between rewards from becoming full-size advantages.
    return (centred / std.clamp(min=max(std_floor, 1e-6))).float()


# ---- The same update, fast: micro-batches, each prompt run once, and a loss that never holds all logits

Work = Sequence[tuple[Group, list[float]]]  # groups with their advantages


class Row(NamedTuple):
    owner: int  # which of the shared prompts it continues
    inputs: list[int]  # the rest of the prompt, and the completion less its last token
    completion: list[int]
    advantage: float


class MicroBatch(NamedTuple):
    """N completion tokens, with no prompt positions and no padding among them."""

    states: Tensor  # [N, H] hidden states; [N, V] logits if the model's head is not plain
    targets: Tensor  # [N]
    advantages: Tensor  # [N]


@runtime.if_out_of_memory("lower --micro-batch-tokens, or add --activation-checkpointing")
def update_policy(
    policy: LanguageModel,
    reference: LanguageModel | None,  # not needed when beta is 0
    learner: runtime.Learner,
    groups: Sequence[Group],
    advantages: Tensor,  # [questions, group]
    objective: Objective,
    budget: int,  # tokens per micro-batch
    updates: int = 1,
) -> dict[str, float]:
    """Take `updates` optimizer steps on this rank's groups. Returns means over updates and all ranks."""
    num_tokens = int(runtime.total(sum(len(c) for group in groups for c in group.completions)))
    work = list(zip(groups, advantages.tolist(), strict=True))
    if objective.beta == 0:  # then a tied group has no gradient at all
        work = [(group, scores) for group, scores in work if any(scores)]
    kept_tokens = runtime.total(sum(len(c) for group, _ in work for c in group.completions))

    ref_logprobs: dict[int, Tensor] = {}  # by micro-batch; every pass cuts the same ones
    old_logprobs: dict[int, Tensor] = {}
    if reference and objective.beta:
        with torch.no_grad():
            for i, batch in enumerate(completion_states(reference, work, budget, share_prompts=True)):
                ref_logprobs[i] = logprobs(reference, batch, objective.temperature)

    history = []
    for _ in range(updates):
        sums = torch.zeros(4, device=runtime.device())
        for i, batch in enumerate(completion_states(policy, work, budget, share_prompts=True)):
            tokens = Tokens(batch.targets, batch.advantages, old_logprobs.get(i), ref_logprobs.get(i))
            if policy.plain_head:
                weight = policy.model.get_output_embeddings().weight  # [V, H]
                out = grpo_loss.grpo_loss(batch.states, weight, tokens, objective, num_tokens)
            else:
                out = grpo_loss.unfused_loss(batch.states, tokens, objective, num_tokens)
            out.loss.backward()
            old_logprobs.setdefault(i, out.logprobs)  # the first pass is on-policy: it is the old policy
            sums += torch.stack([out.loss.detach(), out.kl, out.entropy, out.clip_share])
        loss, kl, entropy, clip_share = runtime.total(sums)
        history.append([loss, kl, entropy * num_tokens / max(kept_tokens, 1), clip_share, learner.step(loss)])
    names = "loss", "kl", "entropy", "clip_share", "grad_norm"
    return dict(zip(names, torch.tensor(history).mean(0).tolist(), strict=True))


def completion_states(lm: LanguageModel, work: Work, budget: int, share_prompts: bool) -> Iterator[MicroBatch]:
    """Yield length-sorted micro-batches. Call backward on each before taking the next, and take them all."""
    share_prompts &= all(type(layer) is DynamicLayer for layer in DynamicCache(config=lm.model.config).layers)
    cut = -1 if share_prompts else 0  # a prompt's last token stays with each row, since it predicts the first
    # The prompts' activations stay alive beside each micro-batch, so they get only a part of the budget.
    chunks = runtime.micro_batches([len(group.prompt[:cut]) for group, _ in work], budget // 4)
    for chunk in runtime.progress(chunks, "training", leave=False, delay=10):
        groups = [work[i] for i in chunk]
        prompts = SharedPrompts(lm, [group.prompt[:cut] for group, _ in groups])  # 1. run the prompts
        rows = [
            Row(owner, group.prompt[cut:] + completion[:-1], completion, advantage)
            for owner, (group, scores) in enumerate(groups)
            for completion, advantage in zip(group.completions, scores, strict=True)
        ]
        for batch in runtime.micro_batches([prompts.width + len(row.inputs) for row in rows], budget):
            yield forward_rows(lm, prompts, [rows[i] for i in batch])  # 2. continue them; the caller runs backward
        prompts.backward()  # 3. finish those backward passes, through the prompts


class SharedPrompts:
    """Prompts that run once, not once per completion. Their keys and values are detached and lent out."""

    def __init__(self, lm: LanguageModel, prompts: list[list[int]]) -> None:
        self.width = max(map(len, prompts))
        ids, self.mask = runtime.pad(prompts, left=True)  # [prompts, width]
        self.computed: list[Tensor] = []  # each layer's keys and values, [prompts, heads, width, D]
        if self.width:
            cache = DynamicCache(config=lm.model.config)
            cache.layers = [_UnchangingLayer() for _ in cache.layers]
            with runtime.autocast(lm.dtype):
                lm.model.base_model(**lm.inputs(ids, self.mask, cache))
            self.computed = [t for layer in cache.layers for t in layer.newest]
        self.lent = [t.detach().requires_grad_(t.requires_grad) for t in self.computed]

    def lend(self, owners: Tensor) -> DynamicCache:
        """A cache whose row i holds the prompt `owners[i]`."""
        taken = [t.index_select(0, owners) for t in self.lent]  # each [B, heads, width, D]
        cache = DynamicCache()
        cache.layers = list(map(_UnchangingLayer, taken[::2], taken[1::2]))
        return cache

    def backward(self) -> None:
        """Send the gradients that have gathered on the lent copies back through the prompts."""
        if self.lent and self.lent[0].grad is not None:
            torch.autograd.backward(self.computed, [t.grad for t in self.lent])


class _UnchangingLayer(DynamicLayer):
    """A cache layer that appends nothing, since activation checkpointing runs a layer twice."""

    def __init__(self, keys: Tensor | None = None, values: Tensor | None = None) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, keys is not None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.keys is None or self.values is None:
            self.newest = keys.to(values.dtype), values
            return self.newest
        return torch.cat([self.keys, keys.to(values.dtype)], 2), torch.cat([self.values, values], 2)


def forward_rows(lm: LanguageModel, prompts: SharedPrompts, rows: list[Row]) -> MicroBatch:
    ids, mask = runtime.pad([row.inputs for row in rows])  # [B, T]
    cache = None
    if prompts.width:
        owners = runtime.tensor([row.owner for row in rows])  # [B]
        cache = prompts.lend(owners)
        mask = torch.cat([prompts.mask[owners], mask], 1)  # [B, width + T]
    model = lm.model.base_model if lm.plain_head else lm.model
    with runtime.autocast(lm.dtype):
        states = model(**lm.inputs(ids, mask, cache))[0]  # [B, T, H], or logits [B, T, V]

    places: list[int] = []  # among the B * T states, those that predict a completion token
    for b, row in enumerate(rows):
        end = b * ids.shape[1] + len(row.inputs)
        places += range(end - len(row.completion), end)
    return MicroBatch(
        states.flatten(0, 1).index_select(0, runtime.tensor(places)).to(lm.dtype or runtime.compute_dtype()),
        runtime.tensor([token for row in rows for token in row.completion]),
        runtime.tensor([row.advantage for row in rows for _ in row.completion], torch.float),
    )


def logprobs(lm: LanguageModel, batch: MicroBatch, temperature: float) -> Tensor:
    if lm.plain_head:
        weight = lm.model.get_output_embeddings().weight
        return grpo_loss.token_logprobs(batch.states, weight, batch.targets, temperature)
    return (batch.states.float() / temperature).log_softmax(-1).gather(1, batch.targets[:, None])[:, 0]


# ---- For programs written against earlier releases, as in `grpo.rollout`
from decoding import AppendingLayer  # noqa: E402, F401
from sampler import *  # noqa: E402, F403
