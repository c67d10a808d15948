"""Runs on random models of real shapes, for benchmarks that need real sizes and no network."""

import functools
import random
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import common  # noqa: F401
import tokenizers
import torch
import transformers

import grpo
from cooper_rl import config, models, runtime, storage
from cooper_rl.assistant import Assistant, Rewrite
from cooper_rl.reward_model import check
from cooper_rl.run import preflight, prepare
from cooper_rl.run.state import Run
from verify_rm import Example

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads".split()
SHAPES = {
    "1.5B": dict(zip(SIZES, [151_936, 1536, 8960, 28, 12, 2], strict=True)),
    "0.5B": dict(zip(SIZES, [151_936, 896, 4864, 24, 14, 2], strict=True)),
    "135M": dict(zip(SIZES, [49_152, 576, 1536, 30, 9, 3], strict=True)),  # SmolLM2's
    "tiny": dict(zip(SIZES, [600, 16, 32, 2, 2, 1], strict=True)),
}


def shape_of(name: str, size: str | None, real: Any = transformers.AutoConfig.from_pretrained) -> Any:
    """The config for a model: Qwen2.5's of that `size`, or with none its own."""
    if known := re.fullmatch(r"Qwen/Qwen2\.5-(?:Math-)?([01]\.5B)(?:-Instruct)?", name):  # needs no network
        size = size or known[1]
    if size:
        return transformers.Qwen2Config(tie_word_embeddings=True, **SHAPES[size])
    return real(name)


@contextmanager
def random_models(size: str | None, mean_length: int | None = None) -> Iterator[None]:
    """Whatever is loaded has random weights. It stops after `mean_length` tokens on average, or never."""
    vocabulary = SHAPES[size or "tiny"]["vocab_size"]
    numbers = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(vocabulary)}, "0"))
    numbers.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=numbers)
    stops = list(range(1, 2 + (vocabulary // mean_length if mean_length else 0)))
    classifiers: list[str] = []  # the names that reward models were loaded from

    def pretrained(loader: Any, name: str, **options: Any) -> Any:
        if Path(name).match("rm_recipe/model"):  # the RM that a run has fitted has the shape of its base
            name = classifiers[0]
        if loader is transformers.AutoModelForSequenceClassification:
            classifiers.append(name)
        settings = shape_of(name, size)
        settings.update({"eos_token_id": stops, "pad_token_id": 0, "num_labels": 1})
        if loader in (transformers.AutoTokenizer, transformers.AutoConfig):
            return tokenizer if loader is transformers.AutoTokenizer else settings
        torch.manual_seed(0)
        with runtime.device():
            model = loader.from_config(settings, dtype=options["dtype"])
        return (model, {"missing_keys": [], "mismatched_keys": []}) if "output_loading_info" in options else model

    with ExitStack() as stack:
        for kind in "Config", "Tokenizer", "ModelForCausalLM", "ModelForSequenceClassification":
            loader = getattr(transformers, f"Auto{kind}")
            stack.enter_context(patch.object(loader, "from_pretrained", functools.partial(pretrained, loader)))
        stack.enter_context(patch.object(models, "fingerprint", str))
        yield


def words(count: int, rng: random.Random) -> str:
    return " ".join(str(rng.randrange(100, 600)) for _ in range(count))


def save(size: str, mean_length: int, folder: str) -> list[str]:
    """Write a model and problems that any trainer can read. Returns the flags that name them."""
    with random_models(size, mean_length):
        lm = grpo.LanguageModel.load("p", weights=torch.bfloat16)
    lm.tokenizer.chat_template = "{{ messages[-1].content }}"
    lm.tokenizer.pad_token, lm.tokenizer.eos_token = "0", "1"
    storage.export(lm.model, lm.tokenizer, Path(folder, "model"))
    rng = random.Random(0)
    rows = [{"question": words(rng.randint(64, 256), rng), "reference": "1"} for _ in range(256)]
    storage.write_log(Path(folder, "problems.jsonl"), rows)
    return ["--policy", f"{folder}/model", "--data", f"{folder}/problems.jsonl"]


def coin(reference: str, completion: str) -> bool:
    """Random weights never reach an answer, so a coin takes the rule's place, and stage 2 gets its pairs."""
    return random.Random(completion).random() < 0.5


def settings(flags: str) -> config.Config:
    """Unless the flags name other models, the policy is also the assistant and the RM's base."""
    c = config.parse(f"{'' if '--preset' in flags else '--policy p'} --data d {flags}".split())
    return replace(c, assistant=c.assistant or c.policy)


def as_written(_assistant: Any, reply: str | None, positive: Example) -> Rewrite:
    """A random model's reply never resembles the positive, so take it as it is."""
    return Rewrite(replace(positive, completion=reply or ""))


@contextmanager
def opened(flags: str, prompt_tokens: int, fit: bool = False) -> Iterator[Run]:
    """A run on prompts of a quarter of that length up to all of it. With `fit`, the run fits its own RM."""
    c, rng = settings(flags), random.Random(0)
    lengths = [rng.randint(prompt_tokens // 4, prompt_tokens) for _ in range(c.prompts_per_step + c.sample_batch)]
    examples = [Example(words(length, rng), "1", words(c.max_new_tokens, rng), True) for length in lengths]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        storage.write_log(file := Path(folder, "problems.jsonl"), map(asdict, examples))
        c = replace(c, data=str(file), eval_data=None, eval_share=0.01, out=f"{folder}/run")
        if not fit:
            c = replace(c, rm_data=str(file), reward_model=c.reward_model or c.rm_base or c.policy)
        # These checks would stop a run on random weights, or on a machine that is smaller than the one it is meant for.
        stack.enter_context(patch.object(preflight, "check_device", lambda *_: None))
        stack.enter_context(patch.object(preflight, "check_capacity", lambda *_: None))
        stack.enter_context(patch.object(check.Check, "is_useless", False))
        stack.enter_context(patch.object(Assistant, "read_rewrite", as_written))
        yield stack.enter_context(prepare.opened(c, coin))[0]
