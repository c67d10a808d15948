"""Loading models, optimizing them, and making both sampling and training fast."""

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
from cooper_rl.models.sampling import sample_examples

__all__ = [
    "FastModel",
    "Optimizer",
    "check_name",
    "checkpoint_activations",
    "fingerprint",
    "identity",
    "language_model",
    "parameter_count",
    "reward_model",
    "sample_examples",
    "with_adapters",
]
