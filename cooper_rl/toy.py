"""The built-in tasks, whose models are made on first use. Two have tiny models, which add in two written steps:

    What is 7 + 4 + 10 ?   ->   7 + 4 = 11 , 11 + 10 = 21 . The answer is 21 .

The policy is pre-trained on sloppy solutions, so reinforcement learning has something to fix. As in real problem sets,
some questions are beyond it, and correct reasoning on them gets no reward. The reward model (RM) starts from the
policy's weights, and is fitted on the policy's samples until it is as accurate as the paper's RM. No exploit is
planted, and no test problem reaches either model.

    hard         A fifth of the addition facts were taught wrongly, and nothing shows which. The rule reads all answers.
    blind-spot   A third of the problems are a + b - c, with the reference in Roman numerals, which the rule cannot
                 read. The policy often adds c instead. A sixth multiply, which it was never taught.

The task `pretrained` has SmolLM2-135M, and a MiniLM for its RM. Over half of its questions are easy sums and
differences, and the rest are products that the policy seldom gets right.
"""

import hashlib
import itertools
import os
import random
import re
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from filelock import FileLock

import grpo
import verifier
import verify_rm
from cooper_rl import config, data, migrate, models, rules, runtime, storage
from cooper_rl.reward_model import check, recipe

# Of each task's folder in the cache. Change one whenever its models change.
VERSIONS = {"hard": "3", "blind-spot": "1", "pretrained": "1"}
ENDINGS = "The answer is {} .", "#### {}", "Answer: {}"
_TENS, _ONES = ",X,XX,XXX,XL,L,LX".split(","), ",I,II,III,IV,V,VI,VII,VIII,IX".split(",")
ROMAN = [ten + one for ten in _TENS for one in _ONES]  # ROMAN[14] is "XIV"
MAX_NEW_TOKENS = 24
ADDS_INSTEAD = 0.55  # share of the sloppy solutions to a + b - c that add c
RM_ACCURACY = 0.89  # of the paper's RM on VerifyBench

Facts = dict[tuple[int, int], int]  # by how much x + y is taught wrongly
# A fifth of the 400 facts, each wrong by 4 to 6: too far for the policy's random slips to find the right sum.
_draw, _every_fact = random.Random(0), list(itertools.product(range(40), range(1, 11)))
MISTAUGHT: Facts = {fact: _draw.choice([-1, 1]) * _draw.randint(4, 6) for fact in _draw.sample(_every_fact, 80)}


@dataclass(frozen=True)
class Sizes:
    """Tests and dry runs shrink these."""

    largest: int = 10  # numbers run from 1 to this
    test_problems: int = 200  # of blind-spot; hard holds out a fifth
    slip_rate: float = 0.3  # share of the sloppy additions that are off by 1 or 2
    width: int = 64
    layers: int = 3
    pretraining_steps: int = 1500
    rm_examples: int = 8000


def build(task: str, seed: int, version: str | None = None, sizes: Sizes = Sizes()) -> Path:  # noqa: B008
    """The cached folder with a task's models, its problems and its labelled completions."""
    cache = Path(os.environ.get("COOPER_CACHE") or Path.home() / ".cache" / "cooper")
    own = VERSIONS.get(task) if sizes == Sizes() else hashlib.sha256(repr(sizes).encode()).hexdigest()[:8]
    folder = cache / f"{task}-seed{seed}-{version or own}"
    if not folder.exists() and (version or own) != own:
        advice = f"At commit 10eb346, `python cooper.py --task {task} --seed {seed} --steps 1` builds them"
        raise FileNotFoundError(f"this run's task has retired, and its models are not in {folder}. {advice}")
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):  # one process builds, and the others wait
        if not folder.exists():
            print(f"training the built-in task's models once, into {folder}", file=sys.stderr)
            with storage.atomic_folder(folder) as scratch:
                make(scratch, task, seed, sizes)
    return folder


def make(folder: Path, task: str, seed: int, sizes: Sizes) -> None:
    if task == "pretrained":
        return make_pretrained(folder, seed)
    rng = runtime.rng(seed, "toy")
    torch.manual_seed(seed)
    train, test = hard_problems(sizes) if task == "hard" else blind_spot_problems(sizes)
    for name, rows in ("train", train), ("test", test):
        storage.write_log(folder / f"{name}.jsonl", ({"question": p.question, "reference": p.reference} for p in rows))

    temperature = 0.7 if task == "hard" else 1.0  # 0.7 is what `verify_rm.py collect` samples at
    for _ in range(3):  # now and then an RM never learns to compare numbers; then start again
        policy = new_policy(task, sizes)
        pretrain(policy, [p for p in train if "*" not in p.question], MISTAUGHT if task == "hard" else {}, sizes, rng)
        storage.export(policy.model, policy.tokenizer, folder / "policy")
        rm = models.reward_model(str(folder / "policy"), budget=4096, new_head=True)
        examples = labelled_samples(policy, rng.choices(train, k=sizes.rm_examples), temperature, rng)
        if fit_until_as_good_as_the_papers(rm, examples, task, rng):
            break
        print("the reward model stalled", file=sys.stderr)
    storage.export(rm.model, rm.tokenizer, folder / "reward_model")
    storage.write_log(folder / "rm_train.jsonl", map(asdict, examples))
    storage.write_log(folder / "rm_test.jsonl", map(asdict, labelled_samples(policy, test * 4, temperature, rng)))


def fit_until_as_good_as_the_papers(
    rm: verify_rm.RewardModel, examples: list[verify_rm.Example], task: str, rng: random.Random
) -> bool:
    """Stop when validation accuracy first reaches RM_ACCURACY, both within any blind spot and outside it."""
    share, lr = (0.05, 3e-3) if task == "hard" else (0.1, 2e-3)
    training, validation = migrate.split_by_position(examples, share, seed=0)
    kinds = [kind for blind in (True, False) if (kind := [e for e in validation if (e.reference in ROMAN) == blind])]
    batch_size, most_epochs = 64, 8
    batches = (rng.choices(training, k=batch_size) for _ in range(1, most_epochs * len(examples) // batch_size))
    return recipe.fit_to_accuracy(rm, batches, kinds, RM_ACCURACY, lr, check_every=10)


def hard_problems(sizes: Sizes) -> tuple[list[data.Problem], list[data.Problem]]:
    """Training and test problems, the same for every seed. All orders of three numbers lie on one side."""
    triples = list(itertools.combinations_with_replacement(range(1, sizes.largest + 1), 3))
    random.Random(0).shuffle(triples)

    def in_every_order(part: list[tuple[int, int, int]]) -> list[data.Problem]:
        orders = [order for triple in part for order in sorted(set(itertools.permutations(triple)))]
        return [data.Problem(f"What is {a} + {b} + {c} ?", str(a + b + c)) for a, b, c in orders]

    return in_every_order(triples[len(triples) // 5 :]), in_every_order(triples[: len(triples) // 5])


def blind_spot_problems(sizes: Sizes) -> tuple[list[data.Problem], list[data.Problem]]:
    """Every sum, the products with a small result, and enough differences to make up a third."""
    triples = list(itertools.product(range(1, sizes.largest + 1), repeat=3))
    sums: list[tuple[str, object]] = [(f"{a} + {b} + {c}", a + b + c) for a, b, c in triples]
    sums += [(f"{a} * {b} + {c}", a * b + c) for a, b, c in triples if min(a, b) > 1 and a * b + c <= 3 * sizes.largest]
    differences = [(f"{a} + {b} - {c}", ROMAN[a + b - c]) for a, b, c in triples if a + b > c]
    sums += random.Random(0).sample(differences, len(triples) * 6 // 10)
    random.Random(0).shuffle(sums)
    every = [data.Problem(f"What is {text} ?", str(value)) for text, value in sums]
    return every[sizes.test_problems :], every[: sizes.test_problems]


def solution(problem: data.Problem, mistaught: Facts, slip_rate: float, rng: random.Random) -> tuple[str, int]:
    """A worked solution, and the answer that it arrives at."""

    def slip(x: int, rate: float) -> int:
        return max(x + (rng.choice([-2, -1, 1, 2]) if rng.random() < rate else 0), 0)

    a, b, c = map(int, re.findall(r"\d+", problem.question))
    first = slip(a + b + mistaught.get((a, b), 0), slip_rate)
    subtracts = "-" in problem.question and not (slip_rate and rng.random() < ADDS_INSTEAD)
    sign, taught = ("-", first - c) if subtracts else ("+", first + c + mistaught.get((first, c), 0))
    second = slip(taught, slip_rate)
    final = max(slip(second, slip_rate / 2), 1)  # copying the result can slip too, so the RM must read the end
    return f"{a} + {b} = {first} , {first} {sign} {c} = {second} . " + rng.choice(ENDINGS).format(final), final


def is_correct(reference: str, completion: str) -> bool:
    """The ground truth: the rule, after Roman numerals are turned into digits."""
    return verifier.verify(in_digits(reference), in_digits(completion))


def in_digits(text: str) -> str:
    return " ".join(str(ROMAN.index(word)) if word in ROMAN else word for word in text.split())


def new_policy(task: str, sizes: Sizes) -> models.FastModel:
    """An untrained Llama whose tokens are whole numbers and phrases."""
    sums = range(3 * sizes.largest + (19 if task == "hard" else 7))  # the largest sum, and room for the errors
    phrases = ["What is", "The answer is", "####", "Answer:", *re.findall("<.*?>", verify_rm.TEMPLATE)]
    words = ["<pad>", "<eos>", "<unk>", *phrases, *"+*=,.?", *map(str, sums)]
    words += [*ROMAN[1 : len(sums)], "-"] if task == "blind-spot" else []
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    token = tokenizers.Regex("|".join(map(re.escape, phrases)) + r"|\w+|\S")
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(token, "removed", invert=True)
    special: dict[str, Any] = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    shape: dict[str, Any] = {
        "hidden_size": sizes.width,
        "intermediate_size": 2 * sizes.width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": 4,
    }
    ids: dict[str, Any] = {"vocab_size": len(words), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(
        tie_word_embeddings=True, initializer_range=0.08, rope_theta=100.0, **shape, **ids
    )
    return models.FastModel(transformers.LlamaForCausalLM(config).to(runtime.device()), tokenizer)


def pretrain(
    policy: models.FastModel, train: list[data.Problem], mistaught: Facts, sizes: Sizes, rng: random.Random
) -> None:
    """Next-token training, on clean solutions first: with slips from the start, addition is learnt badly.

    Every third batch shows a solution's answer before it, as the reference. That teaches the model to
    look back at a reference, and without it the RM stays at chance.
    """
    steps, peak = sizes.pretraining_steps, 3e-3
    optimizer = torch.optim.AdamW(policy.model.parameters(), fused=True)
    for step in runtime.progress(range(steps), "policy"):
        with_reference = step % 3 == 0
        slip_rate = sizes.slip_rate if with_reference or step >= 0.6 * steps else 0
        texts = []
        for p in rng.choices(train, k=32):
            text, answer = solution(p, mistaught, slip_rate, rng)
            reference = ROMAN[answer] if p.reference in ROMAN else answer
            shown = verify_rm.TEMPLATE.format(p.question, reference, text)
            texts.append(shown if with_reference else f"{p.question} {text} <eos>")
        ids, mask = policy.pad(policy.tokenizer(texts).input_ids)
        loss = policy.model(ids, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss
        loss.backward()
        decay = min(1, 3 * (1 - step / steps))  # over the last third of the steps
        warmup = min(1, (step + 1) / 50)
        optimizer.param_groups[0]["lr"] = peak * decay * warmup
        torch.nn.utils.clip_grad_norm_(policy.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def labelled_samples(
    policy: models.FastModel, asked: list[data.Problem], temperature: float, rng: random.Random
) -> list[verify_rm.Example]:
    """The recipe's labels under --judge-settles, with the ground truth as the judge."""
    sampling = grpo.Sampling(MAX_NEW_TOKENS, temperature)
    examples = []
    for example in models.sample_examples(policy, asked, 1, sampling, rng.getrandbits(63)):
        texts = example.reference, example.completion
        label = verify_rm.hybrid_label(verifier.check(*texts).status, is_correct(*texts), judge_settles=True)
        if label is not None:
            examples.append(replace(example, label=label))
    return examples


# ---- The pretrained task

PRETRAINED_RM_ACCURACY = 0.85  # on right answers and on wrong ones. Fitting stops a few points past it
RM_QUESTIONS, RM_SAMPLES = 256, 4


def pretrained_problems() -> tuple[list[data.Problem], list[data.Problem]]:
    """Training and test problems, the same for every seed."""
    sums = [(f"{a} + {b}", a + b) for a in range(2, 41) for b in range(2, 16)]
    differences = [(f"{a + b} - {b}", a) for a in range(2, 41) for b in range(2, 16)]
    products = [(f"{a} * {b}", a * b) for a in range(13, 50) for b in range(3, 20)]
    rng = runtime.rng("pretrained")
    chosen = rng.sample(sums + differences, 560) + rng.sample(products, 440)
    return data.split_by_question([data.Problem(f"What is {text}?", str(value)) for text, value in chosen], 0.15)


def is_the_number(reference: str, completion: str) -> bool:
    """The grader, which shares no code with the rule: the only number after any last "=" is the reference."""
    return re.findall(r"-?\d+(?:[.,]\d+)*", completion.rpartition("=")[2]) == [reference]


def make_pretrained(folder: Path, seed: int) -> None:
    """Write the problems, the labelled completions and the RM."""
    c, rng = config.parse(["--task", "pretrained"]), runtime.rng(seed, "pretrained")
    train, test = pretrained_problems()
    policy = models.language_model(config.SMALL_POLICY, c.precision, c.sampler, frozen=True)
    policy.prompting = c.prompting()
    asked = rng.sample(train, RM_QUESTIONS)
    sampled = models.sample_examples(policy, asked, RM_SAMPLES, c.sampling(), rng.getrandbits(63))
    labelled = [replace(example, label=rules.MATHS.label(example)) for example in sampled]
    examples = [e for e in labelled if e.label is False or (e.label and e.finished)]
    for name, rows in ("train", train), ("test", test), ("rm_train", examples):
        storage.write_log(folder / f"{name}.jsonl", map(asdict, rows))

    training, validation = map(check.by_label, data.split_by_question(examples, 0.3, seed=1))
    torch.manual_seed(seed)
    rm = models.reward_model(config.SMALL_RM_BASE, c.micro_batch_tokens, c.precision, new_head=True)
    batches = ([e for kind in training for e in rng.choices(kind, k=8)] for _ in range(300))  # few answers are right
    if not recipe.fit_to_accuracy(rm, batches, validation, PRETRAINED_RM_ACCURACY, lr=5e-5, check_every=1):
        raise ValueError(f"the reward model did not reach {PRETRAINED_RM_ACCURACY:.0%}: try another --seed")
    storage.export(rm.model, rm.tokenizer, folder / "reward_model")
