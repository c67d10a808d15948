"""Faster decoding: a KV cache that is never copied, and a decoding step that is replayed as a CUDA graph.

A forward pass launches over a thousand small kernels, and on a GPU launching them takes longer than running them. A
CUDA graph launches them all at once, provided that no shape or address changes and the host reads nothing.
`GraphDecoder` is `grpo.Decoder` under those rules.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from grpo import Decoder, LanguageModel

FEW_ROWS = 64  # a decoding step with fewer rows is hardly faster


def appending_cache(lm: LanguageModel, spare: int) -> DynamicCache:
    cache = DynamicCache(config=lm.model.config)
    cache.layers = [AppendingLayer(spare) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class AppendingLayer(DynamicLayer):
    """A KV cache layer that writes into preallocated space. transformers' own layer copies itself every token."""

    def __init__(self, spare: int) -> None:
        super().__init__()
        self.spare = spare  # places to add whenever the buffers are full
        self.place: Tensor | None = None  # if set, a token is written there and attention sees the whole buffer

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        keys = keys.to(values.dtype)  # both [B, heads, T, D]
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.buffers: list[Tensor] = [keys[:, :, :0], values[:, :, :0]]  # keys and values, with spare places
        if self.place is not None:
            return self.buffers[0].index_copy_(2, self.place, keys), self.buffers[1].index_copy_(2, self.place, values)
        used = self.get_seq_length()
        end = used + keys.shape[2]
        if end > self.buffers[0].shape[2]:
            self.buffers = [F.pad(t, (0, 0, 0, end + self.spare - t.shape[2])) for t in self.buffers]
        self.buffers[0][:, :, used:end] = keys
        self.buffers[1][:, :, used:end] = values
        self.keys, self.values = (t[:, :, :end] for t in self.buffers)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:  # type: ignore[override]
        used = self.get_seq_length()
        self.buffers = [t.index_select(0, rows) for t in self.buffers]
        self.keys, self.values = (t[:, :, :used] for t in self.buffers)


class GraphDecoder(Decoder):
    """A step of one shape: the cache and the mask have their full length from the start, and change in place."""

    def __init__(self, lm: LanguageModel, prompts: list[list[int]], new_tokens: int) -> None:
        width = max(1, *map(len, prompts))
        self.length = 16 * math.ceil((width + new_tokens) / 16)  # attention kernels want a multiple of 16
        self.place = lm.tensor([width - 1])  # the cache's newest column
        super().__init__(lm, prompts, appending_cache(lm, spare=self.length - width))
        for layer in self.cache.layers:
            layer.place = self.place

    def worth_shrinking(self, unfinished_share: float) -> bool:
        return unfinished_share <= 0.5 and len(self.mask) > FEW_ROWS  # a new batch size needs a new capture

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
        """The step that is captured. It reads only tensors at fixed addresses, and running it twice does no harm."""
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
    """Attention for one token. Query heads that share a key head act as a sequence, so keys are never repeated."""
    rows, heads, _, size = query.shape  # [B, heads, 1, D]
    folded = query.reshape(rows, keys.shape[1], -1, size)  # [B, key heads, heads per key head, D]
    out = F.scaled_dot_product_attention(folded, keys, values, mask, scale=scaling)
    return out.reshape(rows, 1, heads, -1), None


transformers.AttentionInterface.register("folded", folded_attention)
side_stream = functools.cache(torch.cuda.Stream)  # the default stream cannot be captured
_latest: list[torch.cuda.CUDAGraph] = []  # a capture reuses the last one's memory pool, which must have a live graph


def capture(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record the kernels of `function`, and return a function that replays them. It is valid until the next capture.

    Nothing but captures may run on the side stream. Dropping a graph frees its stream's cuBLAS workspace, which the
    next graph still uses. That is safe only if a capture made the workspace, since the graphs' pool then keeps it.
    """
    torch.cuda.set_sync_debug_mode("error")  # a wait must fail here: within a capture it can break the allocator
    try:
        function()  # libraries set themselves up on first use, which cannot be recorded
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # during a capture, the allocator cannot free cached blocks to make buffers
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
