"""From the value of --assistant or --judge to an assistant."""

import grpo
from cooper_rl import models, runtime
from cooper_rl.assistant.local import LocalModel
from cooper_rl.assistant.rewrites import Assistant
from cooper_rl.assistant.server import ServedModel, is_url


def load(name: str, max_new_tokens: int, batch: int = grpo.Sampling.batch) -> Assistant:
    """`name` is a model's folder or hub name, or an OpenAI-compatible URL[#model]."""
    if is_url(name):
        return ServedModel(name, max_new_tokens)
    sampler = "graph" if runtime.device().type == "cuda" else "loop"
    return LocalModel(models.language_model(name, "auto", sampler, frozen=True), max_new_tokens, batch)
