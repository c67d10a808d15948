"""The frozen assistant LLM, local or served. It rewrites positives into negatives, and judges answers."""

import grpo
from cooper_rl import cli, models, runtime
from cooper_rl.assistant.judging import judge
from cooper_rl.assistant.rewrites import Assistant, NegativeSource, Rewrite
from cooper_rl.assistant.server import ServedModel


def load(name: str, max_new_tokens: int, batch: int = grpo.Sampling.batch) -> Assistant:
    """`name` is a model's folder or hub name, or an OpenAI-compatible URL[#model]."""
    if cli.is_url(name):
        return ServedModel(name, max_new_tokens)
    sampler = "graph" if runtime.device().type == "cuda" else "loop"
    return Assistant(models.language_model(name, "auto", sampler, frozen=True), max_new_tokens, batch)
