"""The built-in task: add three numbers in two written steps, with tiny models trained on first use.

    What is 7 + 4 + 10 ?   ->   7 + 4 = 11 , 11 + 10 = 21 . The answer is 21 .

The policy is pre-trained on sloppy solutions, so reinforcement learning has something to fix. About
a fifth of the problems multiply, which it was never taught: like real problem sets, this one has
questions where honest work earns nothing. The reward model starts from the policy and learns from
its samples, labelled by the truth. Nothing is planted for the policy to exploit. Both are ordinary
Hugging Face folders, and no test problem reaches either.

In the "roman" variant a third of the problems ask in Latin and are answered in Roman numerals. The
rule cannot read those, so it misses correct answers as a real verifier does.
"""

import hashlib
import itertools
import os
import random
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from filelock import FileLock

import grpo
import runtime
import verifier
import verify_rm
from data import Example, Problem

TASKS = "sums", "roman"
ENDINGS = "The answer is {} .", "#### {}", "Answer: {}"
ROMAN = [
    ten + one for ten in ("", "X", "XX", "XXX", "XL", "L", "LX") for one in ",I,II,III,IV,V,VI,VII,VIII,IX".split(",")
]
MAX_NEW_TOKENS = 24


@dataclass(frozen=True)
class Recipe:
    largest: int = 10  # numbers run from 1 to this
    test_problems: int = 200
    slip_rate: float = 0.3  # share of the sloppy additions that are off by 1 or 2
    width: int = 64
    layers: int = 3
    pretraining_steps: int = 1500
    rm_examples: int = 16000


def build(task: str, seed: int, recipe: Recipe = Recipe()) -> Path:  # noqa: B008
    """The cached folder with policy/, reward_model/, train.jsonl, test.jsonl and rm_test.jsonl."""
    cache = Path(os.environ.get("COOPER_CACHE") or Path.home() / ".cache" / "cooper")
    version = hashlib.sha256(Path(__file__).read_bytes() + repr(recipe).encode())  # edit this file, get new models
    folder = cache / f"{task}-seed{seed}-{version.hexdigest()[:8]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):  # one process builds, and the others wait
        if not folder.exists():
            print(f"training the built-in task's models once, into {folder}", flush=True)
            with runtime.atomic_folder(folder) as scratch:
                make(scratch, task, seed, recipe)
    return folder


def make(folder: Path, task: str, seed: int, recipe: Recipe) -> None:
    rng = runtime.rng(seed, "toy")
    torch.manual_seed(seed)
    train, test = problems(task, recipe)
    runtime.write_log(folder / "train.jsonl", map(asdict, train))
    runtime.write_log(folder / "test.jsonl", map(asdict, test))

    for _ in range(3):  # now and then an RM never learns to compare numbers, and no one would train against it
        policy = new_policy(task, recipe)
        pretrain(policy, [p for p in train if "*" not in p.question], recipe, rng)
        runtime.export(policy.model, policy.tokenizer, folder / "policy")

        rm = verify_rm.RewardModel.load(str(folder / "policy"), budget=4096, new_head=True)
        examples = labelled_samples(policy, rng.choices(train, k=recipe.rm_examples), rng)
        verify_rm.fit(rm, examples, epochs=2, batch_size=64, lr=4e-3, seed=seed)
        if (fitted := rm.accuracy(examples[:1000])) > 0.9:
            break
        print(f"the reward model stalled at {fitted:.0%} on its own training data", flush=True)
    runtime.export(rm.model, rm.tokenizer, folder / "reward_model")
    runtime.write_log(folder / "rm_test.jsonl", map(asdict, labelled_samples(policy, test * 4, rng)))


def problems(task: str, recipe: Recipe) -> tuple[list[Problem], list[Problem]]:
    """Training and test problems. The split is the same for every seed."""
    triples = list(itertools.product(range(1, recipe.largest + 1), repeat=3))
    sums = [(f"{a} + {b} + {c}", a + b + c) for a, b, c in triples]
    sums += [
        (f"{a} * {b} + {c}", a * b + c) for a, b, c in triples if min(a, b) > 1 and a * b + c <= 3 * recipe.largest
    ]
    random.Random(0).shuffle(sums)
    openings = itertools.cycle(["What is", "What is", "Quid est" if task == "roman" else "What is"])
    every = [Problem(f"{next(openings)} {text} ?", str(value)) for text, value in sums]
    return every[recipe.test_problems :], every[: recipe.test_problems]


def solution(problem: Problem, slip_rate: float, rng: random.Random) -> tuple[str, int]:
    """A worked solution, and the answer that it arrives at."""

    def slip(x: int, rate: float) -> int:
        return max(x + (rng.choice([-2, -1, 1, 2]) if rng.random() < rate else 0), 0)

    a, b, c = map(int, re.findall(r"\d+", problem.question))
    first = slip(a + b, slip_rate)
    second = slip(first + c, slip_rate)
    final = max(slip(second, slip_rate / 2), 1)  # copying the result can slip too, so the RM must read the end
    answer = ROMAN[final] if problem.question.startswith("Quid") else final
    return f"{a} + {b} = {first} , {first} + {c} = {second} . " + rng.choice(ENDINGS).format(answer), final


def is_correct(reference: str, completion: str) -> bool:
    """The ground truth: the rule, after Roman numerals are turned into digits."""
    words = [str(ROMAN.index(word)) if word in ROMAN else word for word in completion.split()]
    return verifier.verify(reference, " ".join(words))


def new_policy(task: str, recipe: Recipe) -> grpo.LanguageModel:
    """An untrained Llama whose tokens are whole numbers and phrases."""
    sums = range(3 * recipe.largest + 7)
    phrases = ["What is", "The answer is", "####", "Answer:", *re.findall("<.*?>", verify_rm.TEMPLATE)]
    phrases += ["Quid est"] if task == "roman" else []
    words = ["<pad>", "<eos>", "<unk>", *phrases, *"+*=,.?", *map(str, sums)]
    words += ROMAN[1 : len(sums)] if task == "roman" else []
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    token = tokenizers.Regex("|".join(map(re.escape, phrases)) + r"|\w+|\S")
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(token, "removed", invert=True)
    special: dict[str, Any] = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    shape: dict[str, Any] = {
        "hidden_size": recipe.width,
        "intermediate_size": 2 * recipe.width,
        "num_hidden_layers": recipe.layers,
        "num_attention_heads": 4,
    }
    ids: dict[str, Any] = {"vocab_size": len(words), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(
        tie_word_embeddings=True, initializer_range=0.08, rope_theta=100.0, **shape, **ids
    )
    return grpo.LanguageModel(transformers.LlamaForCausalLM(config), tokenizer)


def pretrain(policy: grpo.LanguageModel, train: list[Problem], recipe: Recipe, rng: random.Random) -> None:
    """Next-token training, on clean solutions first: with slips from the start, addition is learnt badly.

    Every third batch shows a solution's answer before it, as the reference. That teaches the model to
    look back at a reference, and without it the RM stays at chance.
    """
    steps, peak = recipe.pretraining_steps, 3e-3
    learner = runtime.Learner(policy.model, peak, warmup=50)
    for step in runtime.progress(range(steps), "policy"):
        with_reference, texts = step % 3 == 0, []
        for p in rng.choices(train, k=32):
            text, answer = solution(p, recipe.slip_rate if with_reference or step >= 0.6 * steps else 0, rng)
            shown = verify_rm.TEMPLATE.format(p.question, answer, text)
            texts.append(shown if with_reference else f"{p.question} {text} <eos>")
        ids, mask = runtime.pad(policy.tokenizer(texts).input_ids)
        loss = policy.model(ids, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss
        loss.backward()
        learner.lr = peak * min(1, 3 * (1 - step / steps))
        learner.step(loss.item())


def labelled_samples(policy: grpo.LanguageModel, asked: list[Problem], rng: random.Random) -> list[Example]:
    groups = grpo.rollout(policy, [p.question for p in asked], 1, grpo.Sampling(MAX_NEW_TOKENS), rng.getrandbits(63))
    return [
        Example(p.question, p.reference, group.texts[0], is_correct(p.reference, group.texts[0]))
        for p, group in zip(asked, groups, strict=True)
    ]
