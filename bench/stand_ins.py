"""Runs on random models of Qwen2.5's shapes, for benchmarks that need real sizes and no network."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import common  # noqa: F401
import tokenizers
import torch
import transformers

import config
import cooper
import runtime
import sampler
import storage
from records import Example

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads".split()
SHAPES = {
    "1.5B": dict(zip(SIZES, [151_936, 1536, 8960, 28, 12, 2], strict=True)),
    "0.5B": dict(zip(SIZES, [151_936, 896, 4864, 24, 14, 2], strict=True)),
    "tiny": dict(zip(SIZES, [600, 16, 32, 2, 2, 1], strict=True)),
}


@contextmanager
def random_models(size: str, mean_length: int | None = None) -> Iterator[None]:
    """Whatever name is loaded, the model is this one. It stops after `mean_length` tokens on average, or never."""
    vocabulary = SHAPES[size]["vocab_size"]
    numbers = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(vocabulary)}, "0"))
    numbers.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=numbers)
    stops = list(range(1, 2 + (vocabulary // mean_length if mean_length else 0)))

    def pretrained(loader: Any, name: str, **options: Any) -> Any:
        ids = {"eos_token_id": stops, "pad_token_id": 0}
        settings = transformers.Qwen2Config(tie_word_embeddings=True, num_labels=1, **ids, **SHAPES[size])
        if loader in (transformers.AutoTokenizer, transformers.AutoConfig):
            return tokenizer if loader is transformers.AutoTokenizer else settings
        torch.manual_seed(0)
        with runtime.device():
            model = loader.from_config(settings, dtype=options["dtype"])
        return (model, {"missing_keys": [], "mismatched_keys": []}) if "output_loading_info" in options else model

    with patch.object(runtime, "pretrained", pretrained):
        yield


def words(count: int, rng: random.Random) -> str:
    return " ".join(str(rng.randrange(100, 600)) for _ in range(count))


def save(size: str, mean_length: int, folder: str) -> list[str]:
    """Write a model and problems that any trainer can read. Returns the flags that name them."""
    with random_models(size, mean_length):
        lm = sampler.LanguageModel.load("p", torch.bfloat16)
    lm.tokenizer.chat_template = "{{ messages[-1].content }}"
    lm.tokenizer.pad_token, lm.tokenizer.eos_token = "0", "1"
    storage.export(lm.model, lm.tokenizer, Path(folder, "model"))
    rng = random.Random(0)
    rows = [{"question": words(rng.randint(64, 256), rng), "reference": "1"} for _ in range(256)]
    storage.write_log(Path(folder, "problems.jsonl"), rows)
    return ["--policy", f"{folder}/model", "--data", f"{folder}/problems.jsonl"]


def coin(reference: str, completion: str) -> bool:
    """Random weights never reach an answer, so a coin stands in for the rule and stage 2 gets its pairs."""
    return random.Random(completion).random() < 0.5


def set_up(flags: str, prompt_tokens: int) -> cooper.Run:
    """A run with its policy as its assistant, on prompts of a quarter of that length up to all of it."""
    c, rng = config.parse(f"--policy p --data d {flags}".split()), random.Random(0)
    questions = [words(rng.randint(prompt_tokens // 4, prompt_tokens), rng) for _ in range(2 * c.prompts_per_step)]
    examples = [Example(question, "1", words(c.max_new_tokens, rng), True) for question in questions]
    with tempfile.TemporaryDirectory() as folder:
        storage.write_log(file := Path(folder, "problems.jsonl"), map(asdict, examples))
        given = f"--policy p --assistant p --reward-model r --data {file} --rm-data {file} {flags}"
        return cooper.set_up(config.parse(given.split()), coin)
