"""Useful tokens a second of our sampler or of `model.generate`, for bench/gpu.py."""

import time

import common  # noqa: F401
import torch
import transformers

import grpo


def tokens_per_second(
    engine: str, lm: grpo.LanguageModel, questions: list[str], size: int, length: int, seed: int
) -> float:
    useful_tokens(engine, lm, questions, size, 4, seed)  # a warm-up
    start = time.perf_counter()
    return useful_tokens(engine, lm, questions, size, length, seed) / (time.perf_counter() - start)


def useful_tokens(engine: str, lm: grpo.LanguageModel, questions: list[str], size: int, length: int, seed: int) -> int:
    if engine != "generate":
        groups = grpo.rollout(lm, questions, size, grpo.Sampling(length), seed)
        return sum(len(completion) for group in groups for completion in group.completions)
    torch.manual_seed(seed)
    ids, mask = lm.pad([lm.encode(question) for question in questions], left=True)
    # The same plain sampling as ours, whatever the checkpoint asks for.
    lm.model.generation_config = transformers.GenerationConfig(eos_token_id=sorted(lm.stop_ids), pad_token_id=0)
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": length, "num_return_sequences": size}
    rows = lm.model.generate(ids, attention_mask=mask, **settings)[:, ids.shape[1] :].tolist()
    return sum(next((i for i, token in enumerate(row, 1) if token in lm.stop_ids), len(row)) for row in rows)
