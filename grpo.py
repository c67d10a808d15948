"""Stage 1 of Cooper, policy optimization with GRPO: `rollout`, `group_advantages`, `update_policy`.

For each question, sample a group of completions and reward each. Then

    advantage = (reward - group mean) / group standard deviation
    loss      = mean over all tokens of  -clipped(ratio * advantage) + beta * KL(policy || reference)

The per-token formula is in kernels/grpo_loss.py. Departure from the paper, off by default:
`std_floor` keeps tiny differences between rewards from becoming full-size advantages.

Models stay in eval mode throughout, so dropout never makes the ratio or the KL noisy.
"""

import copy
import inspect
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

import runtime

# transformers owns the import name `kernels`, so our folder goes on the path and is not a package.
sys.path.append(str(Path(__file__).resolve().parent / "kernels"))
import grpo_loss
from grpo_loss import Objective, Tokens

ENGINES = "loop", "continuous"
SYNC_EVERY = 8  # tokens between looks at which rows have finished; each look waits for the GPU


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 512
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    batch: int = 256  # most completions in flight, which bounds the KV cache
    engine: str = "loop"  # or "continuous"


@dataclass
class Group:
    """One prompt and the completions sampled for it. Stop tokens are in `completions`, not in `texts`."""

    prompt: list[int]
    completions: list[list[int]]
    texts: list[str]
    finished: list[bool]  # False where max_new_tokens cut the completion off


class LanguageModel:
    """A Hugging Face causal LM with its tokenizer."""

    def __init__(self, model: Any, tokenizer: Any, recompute: bool = False) -> None:
        self.model, self.tokenizer, self.recompute = model.to(runtime.device()).eval(), tokenizer, recompute
        listed = model.generation_config.eos_token_id
        self.stop_ids = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
        self.vocabulary = len(tokenizer)  # the lm_head is often wider
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        self.cache_keyword = "cache" if takes_cache else "past_key_values"  # renamed in transformers 5.27
        self.plain_head = has_plain_head(model)
        if recompute:
            runtime.checkpoint_activations(model)

    @classmethod
    def load(cls, name: str, dtype: torch.dtype = torch.float32, recompute: bool = False) -> "LanguageModel":
        model = runtime.pretrained(transformers.AutoModelForCausalLM, name, dtype=dtype)
        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # we never read these settings, but save_pretrained would refuse them
            model.generation_config = transformers.GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
        return cls(model, runtime.pretrained(transformers.AutoTokenizer, name), recompute)

    def encode(self, question: str) -> list[int]:
        if not self.tokenizer.chat_template:
            return self.tokenizer.encode(question)
        chat = [{"role": "user", "content": question}]
        text = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        return self.tokenizer.encode(text, add_special_tokens=False)  # the template has written any BOS

    def fits(self, question: str, new_tokens: int) -> bool:
        return len(self.encode(question)) + new_tokens <= self.context

    def decode(self, ids: list[int]) -> str:
        ids = [i for i in ids if i < self.vocabulary and i not in self.stop_ids]
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def inputs(self, ids: Tensor, mask: Tensor, cache: Any) -> dict[str, Any]:
        """Arguments for a forward pass over `ids` [B, T]. `mask` [B, cached + T] also covers the cache."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]  # padding takes no position
        cached = {self.cache_keyword: cache, "use_cache": cache is not None}
        return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **cached}


# ---- The method


def rollout(lm: LanguageModel, questions: Sequence[str], size: int, sampling: Sampling, seed: int) -> list[Group]:
    """Sample `size` completions for each question."""
    prompts = [lm.encode(question) for question in questions]
    if prompts and (longest := max(map(len, prompts))) + sampling.max_new_tokens > lm.context:
        raise ValueError(f"a prompt of {longest} tokens overruns the context of {lm.context}: lower --max-new-tokens")
    engine = sample_continuous if sampling.engine == "continuous" else sample
    sampled = engine(lm, [prompt for prompt in prompts for _ in range(size)], sampling, seed) if prompts else []
    groups = []
    for i, prompt in enumerate(prompts):
        rows = sampled[i * size : (i + 1) * size]
        groups.append(Group(prompt, rows, [lm.decode(r) for r in rows], [r[-1] in lm.stop_ids for r in rows]))
    return groups


def group_advantages(rewards: Tensor, std_floor: float = 0.0) -> Tensor:
    """Normalise rewards [questions, group] within each group.

    >>> group_advantages(torch.tensor([[1.0, 0.0, 0.0, 0.0], [0.35, 0.35, 0.35, 0.35]])).tolist()
    [[1.5, -0.5, -0.5, -0.5], [0.0, 0.0, 0.0, 0.0]]
    """
    shifted = rewards.double() - rewards[:, :1]  # exactly 0 in a tied group, where the mean may round
    centred = shifted - shifted.mean(1, keepdim=True)
    std = (centred.square().sum(1, keepdim=True) / (rewards.shape[1] - 1)).sqrt()
    return (centred / std.clamp(min=max(std_floor, 1e-6))).float()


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
        work, reference = [(group, scores) for group, scores in work if any(scores)], None

    ref_logprobs: dict[int, Tensor] = {}  # by micro-batch; every pass cuts the same ones
    old_logprobs: dict[int, Tensor] = {}
    if reference:
        with torch.no_grad():
            for i, batch in enumerate(completion_states(reference, work, budget, not policy.recompute)):
                ref_logprobs[i] = logprobs(reference, batch, objective.temperature)

    history = []
    for _ in range(updates):
        sums = torch.zeros(4, device=runtime.device())
        for i, batch in enumerate(completion_states(policy, work, budget, not policy.recompute)):
            tokens = Tokens(batch.targets, batch.advantages, old_logprobs.get(i), ref_logprobs.get(i))
            if policy.plain_head:
                weight = policy.model.get_output_embeddings().weight
                out = grpo_loss.grpo_loss(batch.states, weight, tokens, objective, num_tokens)
            else:
                out = grpo_loss.unfused_loss(batch.states, tokens, objective, num_tokens)
            out.loss.backward()
            old_logprobs.setdefault(i, out.logprobs)  # the first pass is on-policy: it is the old policy
            sums += torch.stack([out.loss.detach(), out.kl, out.entropy, out.clip_share])
        means = runtime.total(sums)
        history.append([*means, learner.step(means[0])])
    names = "loss", "kl", "entropy", "clip_share", "grad_norm"
    return dict(zip(names, torch.tensor(history).mean(0).tolist(), strict=True))


# ---- Forward passes for training


class MicroBatch(NamedTuple):
    """N completion tokens, with no prompt positions and no padding among them."""

    states: Tensor  # [N, H] hidden states; [N, V] logits if the model's head is not plain
    targets: Tensor  # [N]
    advantages: Tensor  # [N]


def completion_states(
    lm: LanguageModel, work: Sequence[tuple[Group, list[float]]], budget: int, share_prompts: bool
) -> Iterator[MicroBatch]:
    """Yield length-sorted micro-batches. Call backward on each before taking the next.

    A prompt runs once, not once per completion. Its keys and values are detached and lent to the
    micro-batches; the gradients that gather on them go back through the prompt at the end.
    """
    share_prompts &= all(type(layer) is DynamicLayer for layer in DynamicCache(config=lm.model.config).layers)
    for indices in runtime.micro_batches([len(group.prompt) for group, _ in work], budget):
        chunk = [work[i] for i in indices]
        start = -1 if share_prompts else 0  # where in the prompt a row's own input starts
        prefix, prefix_mask = runtime.pad([group.prompt[:start] for group, _ in chunk], left=True)
        if share_prompts:
            cache = DynamicCache()
            with runtime.autocast():
                lm.model.base_model(**lm.inputs(prefix, prefix_mask, cache))
            computed = [t for keys, values, *_ in cache for t in (keys, values)]
            lent = [t.detach().requires_grad_(t.requires_grad) for t in computed]

        rows = [
            (owner, group.prompt[start:] + completion[:-1], completion, advantage)
            for owner, (group, scores) in enumerate(chunk)
            for completion, advantage in zip(group.completions, scores, strict=True)
        ]
        for batch in runtime.micro_batches([prefix.shape[1] + len(row[1]) for row in rows], budget):
            owners, inputs, completions, advantages = zip(*(rows[i] for i in batch), strict=True)
            ids, mask = runtime.pad(inputs)
            fork = None
            if share_prompts:
                owner = runtime.tensor(owners)
                mask = torch.cat([prefix_mask[owner], mask], 1)
                taken = [t.index_select(0, owner) for t in lent]
                fork = DynamicCache(zip(taken[::2], taken[1::2], strict=True))
            with runtime.autocast():  # [B, T, H or V]: the first output is hidden states or logits
                states = (lm.model.base_model if lm.plain_head else lm.model)(**lm.inputs(ids, mask, fork))[0]
            ends = [b * ids.shape[1] + len(row) for b, row in enumerate(inputs)]
            where = [i for end, c in zip(ends, completions, strict=True) for i in range(end - len(c), end)]
            yield MicroBatch(
                states.flatten(0, 1).index_select(0, runtime.tensor(where)).to(runtime.compute_dtype()),
                runtime.tensor([token for c in completions for token in c]),
                runtime.tensor([a for a, c in zip(advantages, completions, strict=True) for _ in c], torch.float),
            )
        if share_prompts and lent[0].grad is not None:
            torch.autograd.backward(computed, [t.grad for t in lent])


def logprobs(lm: LanguageModel, batch: MicroBatch, temperature: float) -> Tensor:
    if lm.plain_head:
        weight = lm.model.get_output_embeddings().weight
        return grpo_loss.token_logprobs(batch.states, weight, batch.targets, temperature)
    return (batch.states.float() / temperature).log_softmax(-1).gather(1, batch.targets[:, None])[:, 0]


@torch.no_grad()
def has_plain_head(model: Any) -> bool:
    """Are the logits just hidden @ weight.T? Configs name caps and scales in many ways, so we try it."""
    head, seen = model.get_output_embeddings(), []

    def magnify(_module: Any, _inputs: Any, output: Any) -> None:
        seen.append(output[0].mul_(1000))  # a soft cap shows only on large logits

    with model.base_model.register_forward_hook(magnify):
        logits = model(runtime.tensor([[1, 2, 3]])).logits
    if not seen or getattr(head, "bias", None) is not None or seen[0].shape[-1] != head.weight.shape[1]:
        return False
    expected = (seen[0] @ head.weight.T).float()
    return bool((logits - expected).abs().max() <= 1e-4 * expected.abs().max())


# ---- Sampling


@torch.no_grad()
@runtime.if_out_of_memory("lower --sample-batch or --max-new-tokens")
def sample(lm: LanguageModel, prompts: list[list[int]], sampling: Sampling, seed: int) -> list[list[int]]:
    """One completion per prompt, stop token included. The checkpoint's sampling settings are ignored."""
    generator = torch.Generator(runtime.device()).manual_seed(seed)
    with runtime.autocast():
        batches = (prompts[i : i + sampling.batch] for i in range(0, len(prompts), sampling.batch))
        return [row for batch in batches for row in sample_batch(lm, batch, sampling, generator)]


def sample_batch(
    lm: LanguageModel, prompts: list[list[int]], sampling: Sampling, generator: torch.Generator
) -> list[list[int]]:
    # Prefill each distinct prompt once, then fan its cache out to the rows that share it.
    distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    ids, mask = runtime.pad([list(prompt) for prompt in distinct], left=True)
    cache = DynamicCache(config=lm.model.config)
    cache.layers = [AppendingLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    logits = lm.model(**lm.inputs(ids, mask, cache), logits_to_keep=1).logits[:, -1]
    owner = runtime.tensor([distinct[tuple(prompt)] for prompt in prompts])
    cache.reorder_cache(owner)
    logits, mask = logits[owner], mask[owner]

    stop_ids = runtime.tensor(sorted(lm.stop_ids))
    out = owner.new_full((len(prompts), sampling.max_new_tokens), -1)
    live = torch.arange(len(prompts), device=out.device)  # the rows of `out` still in the batch
    done = torch.zeros_like(live, dtype=torch.bool)
    for t in range(sampling.max_new_tokens):
        token = draw(logits, sampling, generator)
        out[live, t] = token.masked_fill(done, -1)
        done |= (token[:, None] == stop_ids).any(1)
        if t + 1 == sampling.max_new_tokens:
            break
        if (t + 1) % SYNC_EVERY == 0 and done.any():
            keep = (~done).nonzero()[:, 0]
            if len(keep) == 0:
                break
            cache.reorder_cache(keep)
            live, done, token, mask = live[keep], done[keep], token[keep], mask[keep]
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        logits = lm.model(**lm.inputs(token[:, None], mask, cache)).logits[:, -1]
    return [list(itertools.takewhile(lambda token: token >= 0, row)) for row in out.tolist()]


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """One token per row of `logits` [B, V], by inverting the cumulative distribution."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    probs, order = (logits.float() / sampling.temperature).softmax(-1), None
    if sampling.top_p < 1:
        probs, order = probs.sort(descending=True)
        probs = probs.masked_fill(probs.cumsum(-1) - probs >= sampling.top_p, 0)
    cumulative = probs.cumsum(-1)
    uniform = 1 - torch.rand(len(probs), 1, device=probs.device, generator=generator)  # in (0, 1]
    picked = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=probs.shape[1] - 1)
    return (picked if order is None else order.gather(1, picked))[:, 0]


class AppendingLayer(DynamicLayer):
    """A KV cache layer that writes into spare room, where transformers' own copies itself every token."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        used = self.get_seq_length()
        end = used + keys.shape[2]  # keys and values are [B, heads, T, D]
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.room = [keys[:, :, :0].to(values.dtype), values[:, :, :0]]
        if end > self.room[0].shape[2]:
            self.room = [torch.nn.functional.pad(t, (0, 0, 0, end + 64 - t.shape[2])) for t in self.room]
        self.room[0][:, :, used:end], self.room[1][:, :, used:end] = keys, values
        self.keys, self.values = (t[:, :, :end] for t in self.room)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:  # type: ignore[override]
        used = self.get_seq_length()
        self.room = [t.index_select(0, rows) for t in self.room]
        self.keys, self.values = (t[:, :, :used] for t in self.room)


def sample_continuous(lm: LanguageModel, prompts: list[list[int]], sampling: Sampling, seed: int) -> list[list[int]]:
    """`sample`, through transformers' continuous batching: paged attention, and CUDA graphs on a GPU."""
    model = lm.model
    if model.dtype != runtime.compute_dtype():  # it runs in its own thread, out of autocast's reach
        model = copy.deepcopy(model)
        for p in model.parameters():
            p.data = p.data.to(runtime.compute_dtype())
    settings = {"max_new_tokens": sampling.max_new_tokens, "eos_token_id": sorted(lm.stop_ids)}
    if sampling.temperature > 0:
        settings |= {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
    rows = min(sampling.batch, len(prompts))
    pages = rows * ((max(map(len, prompts)) + sampling.max_new_tokens) // 256 + 1)  # else it takes all memory
    limits = transformers.ContinuousBatchingConfig(
        num_blocks=pages + 4, max_batch_tokens=1024, max_requests_per_batch=rows, seed=seed
    )
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):  # it reseeds torch
        results = model.generate_batch(prompts, transformers.GenerationConfig(**settings), limits)
    if len(results) != len(prompts) or any(result.error for result in results.values()):
        raise ValueError("continuous batching lost requests: lower --sample-batch, or use --sampler loop")
    return [result.generated_tokens for result in results.values()]
