"""The frozen assistant LLM, local or served. It rewrites positives into negatives, and judges answers."""

from cooper_rl.assistant.judging import judge
from cooper_rl.assistant.loading import load
from cooper_rl.assistant.rewrites import Assistant, NegativeSource, Rewrite

__all__ = ["Assistant", "NegativeSource", "Rewrite", "judge", "load"]
