"""`grpo.LanguageModel` with the same results, sooner: shared prompts in training, and a CUDA graph in sampling.

A forward pass launches over a thousand small kernels, and on a GPU launching them takes longer than running
them. A CUDA graph launches them all at once, provided that no shape or address changes and the host reads
nothing. `Graph` is `grpo.Decoder` under those rules.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

import grpo
from cooper_rl import runtime
from grpo import Decoder, LanguageModel, Row, Sampling, Tokens

_FEW_ROWS = 64  # a step of fewer rows is hardly faster
_ROW_TOKENS, _ROW_PROMPT_TOKENS = 1024, 128  # a batch of longer rows holds fewer than `Sampling.batch`


class FastModel(LanguageModel):
    graph = False  # see `try_graph`

    def has_plain_cache(self) -> bool:
        """Sliding-window and recurrent layers have caches of their own kinds, which neither trick can use."""
        return all(type(layer) is DynamicLayer for layer in DynamicCache(config=self.model.config).layers)

    def try_graph(self) -> None:
        """Decode with the graph from now on, if it proves itself on this model."""
        try:
            if not self.has_plain_cache():
                raise ValueError("this model has sliding-window or recurrent layers")
            with self.autocast():
                grpo.check_decoding(self, lambda prompts: Graph(self, prompts, 3))
            self.graph = True
        except Exception as error:  # models and drivers fail in many ways, and the loop needs neither trick
            print(f"note: --sampler graph gives way to the loop: {runtime.first_line(error)}", file=sys.stderr)

    def decoders(self, prompts: list[list[int]], sampling: Sampling) -> Iterator[Decoder]:
        for batch in grpo.progress(_batches(prompts, sampling), "batches"):
            if self.graph:
                yield Graph(self, batch, sampling.max_new_tokens)
            else:
                yield Decoder(self, batch, appending_cache(self, spare=64))

    def micro_batches(self, rows: Sequence[Row], budget: int) -> Iterator[tuple[Tensor, Tokens]]:
        """Each prompt runs once for its whole group. Take all the batches, or the prompts get no gradient."""
        if not self.has_plain_cache():
            yield from super().micro_batches(rows, budget)
            return
        groups = [list(group) for _, group in itertools.groupby(rows, key=lambda row: row.prompt)]
        shared = [group[0].prompt[:-1] for group in groups]  # the last token stays with each row: it predicts the first
        # The prompts' activations stay alive beside each micro-batch, so they get only a part of the budget.
        for chunk in grpo.progress(grpo.by_length(list(map(len, shared)), budget // 4), "training"):
            prompts = SharedPrompts(self, [shared[i] for i in chunk])
            owners = [owner for owner, i in enumerate(chunk) for _ in groups[i]]
            rest = [row._replace(prompt=row.prompt[-1:]) for i in chunk for row in groups[i]]
            for batch in grpo.by_length([prompts.width + len(row.completion) for row in rest], budget):
                some = [rest[i] for i in batch]
                yield self.states(some, *prompts.lend(self.tensor([owners[i] for i in batch]))), self.tokens(some)
            prompts.backward()  # the caller has run backward on each batch; finish that, through the prompts


# ---- Training


class SharedPrompts:
    """Prompts that run once, not once per completion. Their keys and values are detached and lent out."""

    def __init__(self, lm: LanguageModel, prompts: list[list[int]]) -> None:
        self.width = max(map(len, prompts))
        ids, self.mask = lm.pad(prompts, left=True)  # [prompts, width]
        self.computed: list[Tensor] = []  # each layer's keys and values, [prompts, heads, width, D]
        if self.width:
            cache = DynamicCache(config=lm.model.config)
            cache.layers = [_UnchangingLayer() for _ in cache.layers]
            with lm.autocast():
                lm.model.base_model(**lm.inputs(ids, self.mask, cache))
            self.computed = [t for layer in cache.layers for t in layer.newest]
        self.lent = [t.detach().requires_grad_(t.requires_grad) for t in self.computed]

    def lend(self, owners: Tensor) -> tuple[DynamicCache | None, Tensor | None]:
        """A cache whose row i holds the prompt `owners[i]`, and its mask."""
        if not self.width:
            return None, None
        taken = [t.index_select(0, owners) for t in self.lent]  # each [B, heads, width, D]
        cache = DynamicCache()
        cache.layers = list(map(_UnchangingLayer, taken[::2], taken[1::2]))
        return cache, self.mask[owners]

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


# ---- Sampling


def _batches(prompts: list[list[int]], sampling: Sampling) -> list[list[list[int]]]:
    """Cut the rows so that neither a batch's cache, nor the one pass over its distinct prompts, grows without bound."""
    batches: list[list[list[int]]] = []
    rows = distinct = width = 0
    for prompt in prompts:
        rows += 1
        distinct += not batches or prompt != batches[-1][-1]
        width = max(width, len(prompt))
        cache_fits = rows * (width + sampling.max_new_tokens) <= sampling.batch * _ROW_TOKENS
        prompts_fit = distinct * width <= sampling.batch * _ROW_PROMPT_TOKENS
        if not (batches and rows <= sampling.batch and cache_fits and prompts_fit):
            batches.append([])
            rows, distinct, width = 1, 1, len(prompt)
        batches[-1].append(prompt)
    return batches


def appending_cache(lm: LanguageModel, spare: int) -> DynamicCache:
    cache = DynamicCache(config=lm.model.config)
    cache.layers = [AppendingLayer(spare) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class AppendingLayer(DynamicLayer):
    """A KV cache layer that writes into spare room, where transformers' own copies itself every token."""

    def __init__(self, spare: int) -> None:
        super().__init__()
        self.spare = spare  # places added at a time
        self.place: Tensor | None = None  # if set, a token is written there and attention sees the whole room

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        keys = keys.to(values.dtype)  # both [B, heads, T, D]
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.room: list[Tensor] = [keys[:, :, :0], values[:, :, :0]]
        if self.place is not None:
            return self.room[0].index_copy_(2, self.place, keys), self.room[1].index_copy_(2, self.place, values)
        used = self.get_seq_length()
        end = used + keys.shape[2]
        if end > self.room[0].shape[2]:
            self.room = [F.pad(t, (0, 0, 0, end + self.spare - t.shape[2])) for t in self.room]
        self.room[0][:, :, used:end] = keys
        self.room[1][:, :, used:end] = values
        self.keys, self.values = (t[:, :, :end] for t in self.room)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:  # type: ignore[override]
        used = self.get_seq_length()
        self.room = [t.index_select(0, rows) for t in self.room]
        self.keys, self.values = (t[:, :, :used] for t in self.room)


class Graph(Decoder):
    """A step of one shape: the cache and the mask have their full length from the start, and change in place."""

    def __init__(self, lm: LanguageModel, prompts: list[list[int]], new_tokens: int) -> None:
        width = max(1, *map(len, prompts))
        self.length = 16 * -(-(width + new_tokens) // 16)  # attention kernels want a multiple of 16
        self.place = lm.tensor([width - 1])  # the cache's newest column
        super().__init__(lm, prompts, appending_cache(lm, spare=self.length - width))
        for layer in self.cache.layers:
            layer.place = self.place

    def worth_shrinking(self, share_going_on: float) -> bool:
        return share_going_on <= 0.5 and len(self.mask) > _FEW_ROWS  # a new batch size needs a new capture

    def keep(self, rows: Tensor) -> None:
        self.replay: Callable[[], Tensor] | None = None
        super().keep(rows)
        self.mask = F.pad(self.mask, (0, self.length - self.mask.shape[1])).bool()  # [B, length]
        self.positions = self.mask.sum(1, keepdim=True) - 1  # [B, 1]; padding takes no position
        self.token = torch.zeros_like(self.positions)

    def step(self, token: Tensor) -> Tensor:
        self.token.copy_(token[:, None])
        self.positions += 1
        self.place += 1
        self.mask.index_fill_(1, self.place, True)
        if not token.is_cuda:
            return self.forward()
        self.replay = self.replay or capture(self.forward)
        return self.replay()

    def forward(self) -> Tensor:
        """What is captured. It reads only tensors that stay where they are, and running it twice does no harm."""
        config = self.lm.model.config.get_text_config()
        usual, config._attn_implementation = config._attn_implementation, "folded"
        mask = self.mask[:, None, None]  # given in 4-D, so transformers builds none
        cached = {self.lm.cache_keyword: self.cache, "use_cache": True}
        try:
            return self.lm.model(self.token, attention_mask=mask, position_ids=self.positions, **cached).logits[:, -1]
        finally:
            config._attn_implementation = usual


def folded_attention(
    _layer: Any,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scaling: float | None = None,
    **_options: Any,
) -> tuple[Tensor, None]:
    """Attention for one token. Query heads that share keys pose as a sequence, so the cache is never repeated."""
    rows, heads, _, size = query.shape  # [B, heads, 1, D]
    folded = query.reshape(rows, keys.shape[1], -1, size)  # [B, key heads, heads per key head, D]
    out = F.scaled_dot_product_attention(folded, keys, values, mask, scale=scaling)
    return out.reshape(rows, 1, heads, -1), None


transformers.AttentionInterface.register("folded", folded_attention)
side_stream = functools.cache(torch.cuda.Stream)  # the default stream cannot be captured
_latest: list[torch.cuda.CUDAGraph] = []  # a capture reuses the last one's memory pool, which must have a live graph


def capture(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record the kernels of `function`. The result launches them again, into the same output, until the next capture.

    Nothing but captures may run on the side stream. Dropping a graph frees its stream's cuBLAS workspace, which the
    next graph still uses. That is safe only if a capture made the workspace, since the graphs' pool then keeps it.
    """
    torch.cuda.set_sync_debug_mode("error")  # a wait must fail here: within a capture it can break the allocator
    try:
        function()  # libraries set themselves up on first use, which cannot be recorded
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # during a capture, the allocator cannot free cached blocks to make room
    graph = torch.cuda.CUDAGraph()
    pool = _latest[0].pool() if _latest else None
    with torch.cuda.stream(side_stream()):
        graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's thread may go on
        try:
            output = function()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(side_stream())
    _latest[:] = [graph]

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
