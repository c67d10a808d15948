"""Loading models, sampling examples from them, optimizing them, and making both sampling and training fast."""

from cooper_rl.models.fast_model import FastModel
from cooper_rl.models.loading import (
    check_name,
    checkpoint_activations,
    fingerprint,
    identity,
    language_model,
    parameter_count,
    reward_model,
    with_adapters,
)
from cooper_rl.models.optimizer import Optimizer
from cooper_rl.models.sampling import as_examples, rollout, sample_examples

__all__ = [
    "FastModel",
    "Optimizer",
    "as_examples",
    "check_name",
    "checkpoint_activations",
    "fingerprint",
    "identity",
    "language_model",
    "parameter_count",
    "reward_model",
    "rollout",
    "sample_examples",
    "with_adapters",
]
