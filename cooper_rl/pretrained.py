"""`--task pretrained`: SmolLM2-135M on arithmetic, with a reward model (RM) that is fitted on first use.

    Q: What is 17 * 12?   ->   A: The answer is 204

About half of the questions are easy sums and differences. The rest are products that the policy seldom gets right. The
RM is fitted on the policy's samples, with the rule's labels, until it is about as accurate as the paper's RM. No
exploit is planted, and no test problem reaches either model.
"""

import re
from dataclasses import asdict, replace
from pathlib import Path

import torch

from cooper_rl import config, data, models, rules, runtime, storage
from cooper_rl.reward_model import check, recipe

TRUTH = f"{Path(__file__).resolve()}:is_correct"  # this task's --eval-rule
RM_ACCURACY = 0.85  # on right answers and on wrong ones. Fitting stops once both are reached, a few points past it
RM_QUESTIONS, RM_SAMPLES = 256, 4


def problems() -> tuple[list[data.Problem], list[data.Problem]]:
    """Training and test problems, the same for every seed."""
    sums = [(f"{a} + {b}", a + b) for a in range(2, 41) for b in range(2, 16)]
    differences = [(f"{a + b} - {b}", a) for a in range(2, 41) for b in range(2, 16)]
    products = [(f"{a} * {b}", a * b) for a in range(13, 50) for b in range(3, 20)]
    rng = runtime.keyed_rng("pretrained")
    chosen = rng.sample(sums + differences, 560) + rng.sample(products, 440)
    return data.split_by_question([data.Problem(f"What is {text}?", str(value)) for text, value in chosen], 0.15)


def is_correct(reference: str, completion: str) -> bool:
    """The grader, which shares no code with the rule: the only number after any last "=" is the reference."""
    return re.findall(r"-?\d+(?:[.,]\d+)*", completion.rpartition("=")[2]) == [reference]


def make(folder: Path, seed: int) -> None:
    """Write the problems, the labelled completions and the RM."""
    c, rng = config.parse(["--task", "pretrained"]), runtime.keyed_rng(seed, "pretrained")
    train, test = problems()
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
    if not recipe.fit_to_accuracy(rm, batches, validation, RM_ACCURACY, lr=5e-5, check_every=1):
        raise ValueError(f"the reward model did not reach {RM_ACCURACY:.0%}: try another --seed")
    storage.export(rm.model, rm.tokenizer, folder / "reward_model")
