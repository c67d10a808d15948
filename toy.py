"""The built-in tasks: arithmetic in two written steps, with tiny models trained on first use.

    What is 7 + 4 + 10 ?   ->   7 + 4 = 11 , 11 + 10 = 21 . The answer is 21 .

The policy is pre-trained on sloppy solutions, so reinforcement learning has something to fix. Some
problems multiply, which it was never taught: like real problem sets, this one has questions where
honest work earns nothing. The reward model starts from the policy and learns from its samples,
labelled by the recipe with a perfect judge. No exploit is planted, and no test problem reaches either model.

    blind-spot   A third of the problems are a + b - c, with the reference in Roman numerals, which the
                 rule cannot read. The policy often adds c instead. The RM is as imperfect as the paper's.
    hard         The paper's regime, on the same models: the rule reads everything, and two problems in five are
                 a * b - c, which the policy does not learn even from the rule.
    sums         The rule reads everything, and the RM is nearly perfect.
    roman        As sums, but a third of the problems ask in Latin and are answered in Roman numerals.

    python toy.py [TASK]      prints the folder of that task, or of `sums`, for examples/plain_cooper.py
"""

import hashlib
import itertools
import math
import os
import random
import re
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import tokenizers
import torch
import transformers
from filelock import FileLock

import cli
import data
import rm_recipe
import runtime
import storage
import verifier
import verify_rm
from records import Example, Problem
from sampler import LanguageModel, Sampling, rollout

# Each task's folder in the cache. Stored runs reload their models from it, so change one only with its models.
VERSIONS = {"sums": "d013eef4", "roman": "d013eef4", "blind-spot": "1", "hard": "2"}
TASKS = tuple(VERSIONS)
ENDINGS = "The answer is {} .", "#### {}", "Answer: {}"
ROMAN = [
    ten + one for ten in ("", "X", "XX", "XXX", "XL", "L", "LX") for one in ",I,II,III,IV,V,VI,VII,VIII,IX".split(",")
]
MAX_NEW_TOKENS = 24
ADDS_INSTEAD = 0.55  # share of the sloppy solutions to a + b - c that add c
RM_ACCURACY = 0.89  # of the paper's RM on VerifyBench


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
    version = VERSIONS[task] if recipe == Recipe() else hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]
    folder = cache / f"{task}-seed{seed}-{version}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):  # one process builds, and the others wait
        if not folder.exists():
            with storage.atomic_folder(folder) as scratch:
                runtime.claim_gpu()
                if task == "hard":
                    _make_hard(scratch, build("blind-spot", seed, recipe), seed, recipe)
                else:
                    print(f"training the built-in task's models once, into {folder}", file=sys.stderr)
                    make(scratch, task, seed, recipe)
    return folder


def _make_hard(folder: Path, blind_spot: Path, seed: int, recipe: Recipe) -> None:
    """The same models and labelled data, with other problems. The RM is tested on those."""
    shutil.copytree(blind_spot, folder, dirs_exist_ok=True)
    train, test = _hard_problems(recipe)
    _write_problems(folder, train, test)
    policy = LanguageModel.load(str(folder / "policy"))
    examples = labelled_samples(policy, test * 4, runtime.rng(seed, "toy"))
    storage.write_log(folder / "rm_test.jsonl", map(asdict, examples))


def _hard_problems(recipe: Recipe) -> list[list[Problem]]:
    """Training and test problems: two products for every three of the blind-spot task's plain sums."""
    triples = itertools.product(range(1, recipe.largest + 1), repeat=3)
    fitting = [(a, b, c) for a, b, c in triples if min(a, b) > 2 and 0 < a * b - c <= 3 * recipe.largest]
    random.Random(0).shuffle(fitting)
    products = [Problem(f"What is {a} * {b} - {c} ?", str(a * b - c)) for a, b, c in fitting]
    held_out = recipe.test_problems // 4
    parts = [products[held_out:], products[:held_out]]
    for part, others in zip(parts, problems("blind-spot", recipe), strict=True):
        sums = [p for p in others if p.question.count("+") == 2]
        part += sums[: len(part) * 3 // 2]
    return parts


def _write_problems(folder: Path, train: list[Problem], test: list[Problem]) -> None:
    for name, rows in ("train", train), ("test", test):
        storage.write_log(folder / f"{name}.jsonl", ({"question": p.question, "reference": p.reference} for p in rows))


def make(folder: Path, task: str, seed: int, recipe: Recipe) -> None:
    rng = runtime.rng(seed, "toy")
    torch.manual_seed(seed)
    train, test = problems(task, recipe)
    _write_problems(folder, train, test)

    for _ in range(3):  # now and then an RM never learns to compare numbers, and no one would train against it
        policy = new_policy(task, recipe)
        pretrain(policy, [p for p in train if "*" not in p.question], recipe, rng)
        storage.export(policy.model, policy.tokenizer, folder / "policy")

        rm = verify_rm.RewardModel.load(str(folder / "policy"), budget=4096, new_head=True)
        if task == "blind-spot":
            examples = labelled_samples(policy, rng.choices(train, k=recipe.rm_examples // 2), rng)
            learnt = fit_until_as_good_as_the_papers(rm, examples, rng)
        else:
            examples = labelled_samples(policy, rng.choices(train, k=recipe.rm_examples), rng)
            rm.escape = str  # type: ignore[method-assign, assignment]  # stored runs rely on these exact weights
            rm_recipe.fit(rm, examples, epochs=2, batch_size=64, lr=4e-3, seed=seed)
            learnt = rm.accuracy(examples[:1000]) > 0.9
        if learnt:
            break
        print("the reward model stalled", file=sys.stderr)
    storage.export(rm.model, rm.tokenizer, folder / "reward_model")
    storage.write_log(folder / "rm_train.jsonl", map(asdict, examples))
    storage.write_log(folder / "rm_test.jsonl", map(asdict, labelled_samples(policy, test * 4, rng)))


def fit_until_as_good_as_the_papers(rm: verify_rm.RewardModel, examples: list[Example], rng: random.Random) -> bool:
    """Stop when validation accuracy first reaches RM_ACCURACY both in the blind spot and outside it."""
    training, validation = data.split_by_question(examples, 0.1, seed=0)
    kinds = [[e for e in validation if (e.reference in ROMAN) == blind] for blind in (True, False)]
    learner = runtime.Learner(rm.model, lr=2e-3)
    for step in runtime.progress(range(1, len(examples) // 8), "reward model"):
        loss = verify_rm.cross_entropy_backward(rm, rng.choices(training, k=64), 64)
        learner.step(loss.item())
        if step % 10 == 0 and all(rm.accuracy(kind) >= RM_ACCURACY for kind in kinds):
            return True
    return False


def problems(task: str, recipe: Recipe) -> tuple[list[Problem], list[Problem]]:
    """Training and test problems. The split is the same for every seed."""
    triples = list(itertools.product(range(1, recipe.largest + 1), repeat=3))
    sums: list[tuple[str, object]] = [(f"{a} + {b} + {c}", a + b + c) for a, b, c in triples]
    sums += [
        (f"{a} * {b} + {c}", a * b + c) for a, b, c in triples if min(a, b) > 1 and a * b + c <= 3 * recipe.largest
    ]
    if task == "blind-spot":
        differences = [(f"{a} + {b} - {c}", ROMAN[a + b - c]) for a, b, c in triples if a + b > c]
        sums += random.Random(0).sample(differences, len(triples) * 6 // 10)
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
    subtracts = "-" in problem.question and not (slip_rate and rng.random() < ADDS_INSTEAD)
    sign, exact = ("-", first - c) if subtracts else ("+", first + c)
    second = slip(exact, slip_rate)
    final = max(slip(second, slip_rate / 2), 1)  # copying the result can slip too, so the RM must read the end
    answer = ROMAN[final] if problem.question.startswith("Quid") else final
    return f"{a} + {b} = {first} , {first} {sign} {c} = {second} . " + rng.choice(ENDINGS).format(answer), final


def is_correct(reference: str, completion: str) -> bool:
    """The ground truth: the rule, after Roman numerals are turned into digits."""
    return verifier.verify(in_digits(reference), in_digits(completion))


def own_metrics(task: str, graded: list[list[Example]]) -> dict[str, float]:
    blind = [bool(e.label) for group in graded for e in group if task == "blind-spot" and e.reference in ROMAN]
    return {"eval_blind_spot_accuracy": fmean(blind)} if blind else {}


def what_it_showed(reward: str, metrics: list[dict[str, Any]], command: str) -> str:
    """The last words of a run on the blind spot."""
    before, after = (row.get("eval_blind_spot_accuracy", math.nan) for row in (metrics[0], metrics[-1]))
    found = f"On the third of the problems that the rule cannot read, accuracy went from {before:.0%} to {after:.0%}."
    if reward == "static":
        return f"{found}\nTo see the same RM retrained alongside the policy:\n  {command}"
    return f"{found}\nTo see the same RM frozen, with no guards:\n  {command} --reward static --no-guarded"


def in_digits(text: str) -> str:
    return " ".join(str(ROMAN.index(word)) if word in ROMAN else word for word in text.split())


def new_policy(task: str, recipe: Recipe) -> LanguageModel:
    """An untrained Llama whose tokens are whole numbers and phrases."""
    sums = range(3 * recipe.largest + 7)
    phrases = ["What is", "The answer is", "####", "Answer:", *re.findall("<.*?>", verify_rm.TEMPLATE)]
    phrases += ["Quid est"] if task == "roman" else []
    words = ["<pad>", "<eos>", "<unk>", *phrases, *"+*=,.?", *map(str, sums)]
    words += ROMAN[1 : len(sums)] if task != "sums" else []
    words += ["-"] if task == "blind-spot" else []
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
    return LanguageModel(transformers.LlamaForCausalLM(config), tokenizer)


def pretrain(policy: LanguageModel, train: list[Problem], recipe: Recipe, rng: random.Random) -> None:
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
            reference = ROMAN[answer] if p.reference in ROMAN else answer
            shown = verify_rm.TEMPLATE.format(p.question, reference, text)
            texts.append(shown if with_reference else f"{p.question} {text} <eos>")
        ids, mask = runtime.pad(policy.tokenizer(texts).input_ids)
        loss = policy.model(ids, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss
        loss.backward()
        learner.lr = peak * min(1, 3 * (1 - step / steps))
        learner.step(loss.item())


def labelled_samples(policy: LanguageModel, asked: list[Problem], rng: random.Random) -> list[Example]:
    """The recipe's labels under --judge-settles, with the truth standing in for the judge."""
    groups = rollout(policy, [p.question for p in asked], 1, Sampling(MAX_NEW_TOKENS), rng.getrandbits(63))
    examples = []
    for p, group in zip(asked, groups, strict=True):
        answer = p.reference, group.texts[0]
        label = rm_recipe.hybrid_label(verifier.check(*answer).status, is_correct(*answer), judge_settles=True)
        if label is not None:
            examples.append(Example(p.question, *answer, label))
    return examples


if __name__ == "__main__":
    with cli.program():
        torch.set_num_threads(1)  # as in a run, which shares the cache
        if (task := " ".join(sys.argv[1:]) or "sums") not in TASKS:
            raise ValueError(f"usage: {cli.script('toy')} [{' | '.join(TASKS)}]")
        print(build(task, seed=0))
