"""Decoding one token for every row of a batch: the plain way, and the way that a GPU can replay.

A forward pass launches over a thousand small kernels, and on a GPU launching them takes longer than running
them. A CUDA graph launches them all at once, provided that no shape or address changes and the host reads
nothing. `Graph` is `Loop` under those rules. `lm` is a sampler.LanguageModel.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

import runtime

_FEW_ROWS = 64  # a step of fewer rows is hardly faster


class Loop:
    """An ordinary forward pass per token, on a cache that grows."""

    def __init__(self, lm: Any, prompts: list[list[int]]) -> None:
        """Run each distinct prompt once, then fan its cache out to the rows that share it."""
        self.lm = lm
        distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        ids, self.mask = runtime.pad([list(prompt) for prompt in distinct], left=True)  # [prompts, T]
        self.cache = DynamicCache(config=lm.model.config)
        self.cache.layers = [self.cache_layer(layer) for layer in self.cache.layers]
        logits = lm.model(**lm.inputs(ids, self.mask, self.cache), logits_to_keep=1).logits[:, -1]
        owners = runtime.tensor([distinct[tuple(prompt)] for prompt in prompts])  # [B]
        self.logits = logits[owners]  # [B, V], for the first token
        self.keep(owners)

    def cache_layer(self, usual: Any) -> Any:
        return AppendingLayer() if type(usual) is DynamicLayer else usual

    def worth_shrinking(self, share_going_on: float) -> bool:
        return share_going_on < 1

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def step(self, token: Tensor) -> Tensor:
        """The logits [B, V] that follow `token` [B]."""
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self.lm.model(**self.lm.inputs(token[:, None], self.mask, self.cache)).logits[:, -1]


class AppendingLayer(DynamicLayer):
    """A KV cache layer that writes into spare room, where transformers' own copies itself every token."""

    spare = 64  # places added at a time
    place: Tensor | None = None  # if set, a token is written there and attention sees the whole room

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


class Graph(Loop):
    """A step of one shape: the cache and the mask have their full length from the start, and change in place."""

    def __init__(self, lm: Any, prompts: list[list[int]], new_tokens: int) -> None:
        width = max(1, *map(len, prompts))
        self.length = 16 * -(-(width + new_tokens) // 16)  # attention kernels want a multiple of 16
        self.spare = self.length - width
        self.place = runtime.tensor([width - 1])  # the cache's newest column
        super().__init__(lm, prompts)
        for layer in self.cache.layers:
            layer.place = self.place

    def cache_layer(self, usual: Any) -> Any:
        if type(usual) is not DynamicLayer:
            raise ValueError("this model has sliding-window or recurrent layers")
        layer = AppendingLayer()
        layer.spare = self.spare
        return layer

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


def check_graph(lm: Any, prompts: list[list[int]]) -> None:
    """Raise unless a few steps on two prompts of unequal length give the logits of the plain forward pass."""
    rows = [prompts[0][:-1][:16] or prompts[0], prompts[-1][:32]]
    steps = min(3, lm.context - max(map(len, rows)))
    decoder = Graph(lm, rows, steps)
    logits = decoder.logits
    for _ in range(steps):
        token = logits.argmax(-1)
        rows = [[*row, new] for row, new in zip(rows, token.tolist(), strict=True)]
        logits = decoder.step(token)
    plain = torch.stack([lm.model(runtime.tensor([row])).logits[0, -1] for row in rows]).float()
    error = ((logits - plain).std() / plain.std()).item()
    if error > (1e-3 if logits.dtype == torch.float32 else 0.15):
        raise ValueError(f"its logits are {error:.1%} away from the plain forward pass")
