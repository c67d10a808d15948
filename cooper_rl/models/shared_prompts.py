"""Faster training: the prompt of a group runs once, and not once for each completion."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from grpo import LanguageModel


class SharedPrompts:
    """The keys and values of some prompts.

    Completions attend to detached copies of them. After the completions' backward passes, `backward` sends the
    gradients of those copies through the prompts' own forward pass.
    """

    def __init__(self, lm: LanguageModel, prompts: list[list[int]], owners: list[int]) -> None:
        """`owners` gives the index of each sample's prompt."""
        self.lm, self.owners = lm, owners
        self.width = max(map(len, prompts))
        ids, self.mask = lm.pad(prompts, left=True)  # [prompts, width]
        self.computed: list[Tensor] = []  # each layer's keys and values, [prompts, heads, width, D]
        if self.width:
            cache = DynamicCache(config=lm.model.config)
            cache.layers = [_UnchangingLayer() for _ in cache.layers]
            with lm.autocast():
                lm.model.base_model(**lm.inputs(ids, self.mask, cache))
            self.computed = [t for layer in cache.layers for t in layer.newest]
        self.detached = [t.detach().requires_grad_(t.requires_grad) for t in self.computed]

    def cache_for(self, samples: list[int]) -> tuple[DynamicCache, Tensor]:
        """A cache with the prompt of each of these samples, and its mask."""
        owners = self.lm.tensor([self.owners[i] for i in samples])
        taken = [t.index_select(0, owners) for t in self.detached]  # each [B, heads, width, D]
        cache = DynamicCache()
        cache.layers = list(map(_UnchangingLayer, taken[::2], taken[1::2]))
        return cache, self.mask[owners]

    def backward(self) -> None:
        """Finish the backward pass, through the prompts."""
        if self.detached and self.detached[0].grad is not None:
            torch.autograd.backward(self.computed, [t.grad for t in self.detached])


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
