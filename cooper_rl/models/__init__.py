"""Loading models, sampling examples from them, optimizing them, and making both sampling and training fast."""

from cooper_rl.cooper import sample_examples
from cooper_rl.models.fast_model import FastModel
from cooper_rl.models.loading import (
    checkpoint_activations,
    fingerprint,
    identity,
    language_model,
    parameter_count,
    reward_model,
    reward_model_to_train,
    with_adapters,
)
from cooper_rl.models.optimizer import Optimizer
