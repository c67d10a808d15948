"""`grpo.LanguageModel` with the same results, sooner: shared prompts in training, and a CUDA graph in sampling."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

import grpo
from cooper_rl import runtime
from cooper_rl.models.cuda_graph import GraphDecoder, appending_cache

# `Sampling.batch` counts rows of up to these lengths. A batch of longer rows holds fewer.
ROW_TOKENS = 1024
ROW_PROMPT_TOKENS = 128


class FastModel(grpo.LanguageModel):
    graph = False  # see `try_graph`

    def has_plain_cache(self) -> bool:
        """Sliding-window and recurrent layers have caches of their own kinds, which neither speed-up can use."""
        return all(type(layer) is DynamicLayer for layer in DynamicCache(config=self.model.config).layers)

    def try_graph(self) -> None:
        """Decode with the graph from now on, if it passes a self-check on this model."""
        try:
            if not self.has_plain_cache():
                raise ValueError("this model has sliding-window or recurrent layers")
            with self.autocast():
                grpo.check_decoding(self, lambda prompts: GraphDecoder(self, prompts, new_tokens=3))
            self.graph = True
        except Exception as error:  # models and drivers fail in many ways, and the plain loop always works
            self.graph = False
            runtime.note(f"--sampler graph falls back to the loop: {runtime.first_line(error)}")

    def decoders(self, prompts: list[list[int]], sampling: grpo.Sampling) -> Iterator[grpo.Decoder]:
        for batch in grpo.progress(sampling_batches(prompts, sampling), "batches"):
            yield from super().decoders(batch, sampling)

    def new_decoder(self, prompts: list[list[int]], sampling: grpo.Sampling) -> grpo.Decoder:
        if self.graph:
            return GraphDecoder(self, prompts, sampling.max_new_tokens)
        return grpo.Decoder(self, prompts, appending_cache(self, spare=64))

    def micro_batches(
        self, samples: Sequence[grpo.Sample], budget: int, prefixes: Any = None
    ) -> Iterator[tuple[Tensor, grpo.Tokens]]:
        """Each prompt runs once for its whole group. Take all the micro-batches, or the prompts get no gradient."""
        if not self.has_plain_cache():
            yield from super().micro_batches(samples, budget)
            return
        groups = [list(group) for _, group in itertools.groupby(samples, key=lambda sample: sample.prompt)]
        # A prompt's last token stays with each completion, since it predicts the completion's first token.
        shared = [group[0].prompt[:-1] for group in groups]
        # The prompts' activations stay in memory beside each micro-batch, so they get only a quarter of the budget.
        for chunk in grpo.by_length(list(map(len, shared)), budget // 4):
            owners = [owner for owner, i in enumerate(chunk) for _ in groups[i]]  # each sample's place in the chunk
            prefixes = SharedPrompts(self, [shared[i] for i in chunk], owners)
            tails = [sample._replace(prompt=sample.prompt[-1:]) for i in chunk for sample in groups[i]]
            yield from super().micro_batches(tails, budget, prefixes)
            prefixes.backward()  # by now, the caller has run backward on each micro-batch


def sampling_batches(prompts: list[list[int]], sampling: grpo.Sampling) -> list[list[list[int]]]:
    """Split the rows into batches, so that both the KV cache and the pass over distinct prompts stay bounded."""
    batches: list[list[list[int]]] = []
    rows = distinct = width = 0
    for prompt in prompts:
        rows += 1
        distinct += not batches or prompt != batches[-1][-1]
        width = max(width, len(prompt))
        cache_fits = rows * (width + sampling.max_new_tokens) <= sampling.batch * ROW_TOKENS
        prompts_fit = distinct * width <= sampling.batch * ROW_PROMPT_TOKENS
        if not (batches and rows <= sampling.batch and cache_fits and prompts_fit):
            batches.append([])
            rows, distinct, width = 1, 1, len(prompt)
        batches[-1].append(prompt)
    return batches


# ---- The prompt of a group runs once, and not once for each completion


class SharedPrompts:
    """The keys and values of some prompts.

    Completions attend to detached copies of them. After the completions' backward passes, `backward` sends the
    gradients of those copies through the prompts' own forward pass.
    """

    def __init__(self, lm: grpo.LanguageModel, prompts: list[list[int]], owners: list[int]) -> None:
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
