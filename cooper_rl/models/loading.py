"""Loading models as the flags say: precision, LoRA, recomputed activations, and errors that name the model."""

import copy
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint

from cooper_rl import runtime, storage
from cooper_rl.models.fast_model import FastModel
from verify_rm import RewardModel


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn transformers' errors into one line that names the model."""
    if os.path.isfile(os.path.join(name, "metrics.jsonl")):
        raise ValueError(f"'{name}' is the folder of a run. Its models are {name}/policy and {name}/reward_model")
    if os.path.isfile(os.path.join(name, "adapter_config.json")):
        raise ValueError(f"'{name}' holds an adapter: merge it with peft's merge_and_unload, and save that apart")
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = runtime.first_line(error)
        if cause.startswith("Unrecognized configuration class"):
            cause = "transformers has no class for it in this role. Of a vision model, save the language model apart"
        elif isinstance(error, OSError):
            cause = f"give a folder written by save_pretrained, or a hub model that you can reach ({cause})"
        raise ValueError(f"cannot load the model '{name}': {cause}") from error


def parameter_count(name: str) -> int:
    """From the model's config alone, so that no weights are downloaded or allocated."""
    with _loading(name), torch.device("meta"):
        return transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(name)).num_parameters()


def language_model(name: str, precision: str, sampler: str, frozen: bool = False) -> FastModel:
    """Weights that will be trained are fp32. `frozen` ones take the dtype of the matmuls, which saves memory."""
    dtype = runtime.compute_dtype(precision)
    with _loading(name):
        lm = FastModel.load(name, dtype, dtype if frozen else torch.float32)
    if sampler == "graph":
        lm.try_graph()
    return lm


def reward_model(
    name: str, budget: int | None = None, precision: str = "auto", lora: int = 0, new_head: bool = False
) -> RewardModel:
    dtype = runtime.compute_dtype(precision)
    with _loading(name):
        rm = RewardModel.load(name, runtime.token_budget(budget), new_head, dtype, dtype if lora else torch.float32)
    if lora:
        add_adapters(rm.model, lora, train_head=True)
    return rm


def reward_model_to_train(name: str, c: Any, new_head: bool) -> RewardModel:
    """`c` has the settings of a run, or of `verify_rm.py train`."""
    torch.manual_seed(c.seed)  # for a new head, and for adapters
    rm = reward_model(name, c.micro_batch_tokens, c.precision, c.lora, new_head)
    if c.activation_checkpointing:
        checkpoint_activations(rm.model)
    return rm


def with_adapters(lm: FastModel, rank: int) -> FastModel:
    """The model plus LoRA. The two share their frozen weights, so `lm` is the same model with its adapters off."""
    adapted = copy.copy(lm)
    adapted.model = copy.deepcopy(lm.model, memo={id(p): p for p in lm.model.parameters()})
    add_adapters(adapted.model, rank)
    if lm.graph:
        adapted.try_graph()
    return adapted


def add_adapters(model: Any, rank: int, train_head: bool = False) -> None:
    """LoRA: freeze the model, and give each linear layer of its body a trained fp32 update of low rank."""
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"), model)
    body = set(model.base_model.parameters())
    for p in model.parameters():
        if p.requires_grad or (train_head and p not in body):
            p.data = p.data.float()
            p.requires_grad_()
    for layer in model.eval().modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False  # autocast would only cast the input back, and keep the copy


def checkpoint_activations(model: torch.nn.Module) -> None:
    """Recompute each layer in backward. transformers' own switch needs train mode, which turns dropout on."""
    for layer in model.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            # Wrapping `layer.forward` would make a reference cycle, which keeps a dropped model in memory.
            layer.__class__ = _recomputing(type(layer))  # type: ignore[arg-type]


@functools.cache
def _recomputing(kind: Any) -> type:
    def forward(layer: Any, *arguments: Any, **options: Any) -> Any:
        return checkpoint(functools.partial(kind.forward, layer), *arguments, use_reentrant=False, **options)

    return type(kind.__name__, (kind,), {"forward": forward})


def fingerprint(name: str) -> str:
    """A hash of a model's weight files. Load a hub model first, or its weights may not have been downloaded."""
    folder = Path(transformers.utils.cached_file(name, "config.json")).parent
    return storage.digest_of_files(sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")))


def identity(name: str) -> str:
    """What tells this model from another before it is loaded: a folder's weights, or a hub name."""
    return f"weights {fingerprint(name)[:12]}" if os.path.isdir(name) else name
