"""VerifyRM, the reference-based reward model, and stage 2 of Cooper, which keeps retraining it.

    reward          = sigmoid(logit(question, reference, completion))
    training recipe : binary cross-entropy on completions that a rule and an LLM judge label alike
    stage 2         : -log sigmoid(logit(positive) - logit(negative)), averaged over the valid pairs

    python verify_rm.py collect | label | train | score      (each has its own --help)

Departures from the paper's code: positives and negatives are rendered alike, and a long input loses
the middle of its completion, not its end. `level_weight` is our addition and is off by default.
"""

import collections
import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import assistant
import cli
import data
import grpo
import runtime
import verifier
from cli import option
from data import Example

TEMPLATE = "<question>{}</question>\n<reference_answer>{}</reference_answer>\n<completion>{}</completion>"
MAX_TOKENS = 2048
OUT_OF_MEMORY = "lower --micro-batch-tokens"


class RewardModel:
    """A one-label Hugging Face sequence classifier with its tokenizer."""

    def __init__(self, model: Any, tokenizer: Any, budget: int | None = None) -> None:
        self.model, self.tokenizer = model.to(runtime.device()).eval(), tokenizer
        self.budget = budget or runtime.default_token_budget()  # tokens per micro-batch
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or MAX_TOKENS
        self.max_tokens = min(MAX_TOKENS, context, tokenizer.model_max_length)

    @classmethod
    def load(cls, name: str, budget: int | None = None, new_head: bool = False) -> "RewardModel":
        """Load a trained RM or, with `new_head`, any pretrained model to train one from."""
        options = {"num_labels": 1, "ignore_mismatched_sizes": True, "output_loading_info": True}
        loader = transformers.AutoModelForSequenceClassification
        model, report = runtime.pretrained(loader, name, dtype=torch.float32, **options)
        if not new_head and (report["missing_keys"] or report["mismatched_keys"]):
            raise ValueError(f"'{name}' is not a one-label classifier: train one with `verify_rm.py train`")
        tokenizer = runtime.pretrained(transformers.AutoTokenizer, name)
        if model.config.pad_token_id is None:  # plain transformers code needs one to batch the saved model
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            model.config.pad_token_id = tokenizer.pad_token_id
        return cls(model, tokenizer, budget)

    def encode(self, example: Example) -> list[int]:
        """Token ids of the template. If too long, cut the completion's middle, then the longest part's."""
        parts = [example.question, example.reference, example.completion.strip()]
        while len(ids := self.tokenizer.encode(TEMPLATE.format(*parts))) > self.max_tokens:
            i = 2 if len(parts[2]) > self.max_tokens else max(range(3), key=lambda i: len(parts[i]))
            keep = int(len(parts[i]) * max(0.25, 0.45 * self.max_tokens / len(ids)))  # at each end
            if keep < 2:
                raise ValueError(f"the reward model's context of {self.max_tokens} tokens is too short")
            parts[i] = f"{parts[i][:keep]} {parts[i][-keep:]}"
        return ids

    def logits(self, rows: Sequence[list[int]]) -> Tensor:
        """One logit per row. The head reads the last token that is not the pad id, so no row may end in it."""
        config, ends = self.model.config.get_text_config(), {row[-1] for row in rows}
        saved, config.pad_token_id = config.pad_token_id, next(i for i in itertools.count() if i not in ends)
        ids, mask = runtime.pad(rows, fill=config.pad_token_id)
        try:
            with runtime.autocast():
                no_cache = {"use_cache": False} if getattr(config, "use_cache", False) else {}
                return self.model(input_ids=ids, attention_mask=mask, **no_cache).logits[:, 0].float()
        finally:
            config.pad_token_id = saved

    @torch.no_grad()
    @runtime.if_out_of_memory(OUT_OF_MEMORY)
    def score(self, examples: Sequence[Example]) -> list[float]:
        """The reward of each example, between 0 and 1."""
        distinct = {example: i for i, example in enumerate(dict.fromkeys(examples))}
        rows = [self.encode(example) for example in distinct]
        logits = torch.empty(len(rows), device=runtime.device())
        for batch in runtime.micro_batches([len(row) for row in rows], self.budget):
            logits[runtime.tensor(batch)] = self.logits([rows[i] for i in batch])
        scores = logits.sigmoid().tolist()
        return [scores[distinct[example]] for example in examples]

    def accuracy(self, examples: Sequence[Example]) -> float:
        """Agreement with the labels at a threshold of 0.5. The ranks share the work."""
        mine = runtime.my_share(examples)
        hits = sum((score > 0.5) == e.label for score, e in zip(self.score(mine), mine, strict=True))
        return runtime.total(hits) / len(examples)


@runtime.if_out_of_memory(OUT_OF_MEMORY)
def contrastive_update(
    rm: RewardModel, learner: runtime.Learner, pairs: Sequence[tuple[Example, Example]], level_weight: float = 0.0
) -> dict[str, float]:
    """Stage 2: one step on this rank's (positive, negative) pairs."""
    count = runtime.total(len(pairs))
    if count == 0:  # on every rank, so all skip together
        return {"pairs": 0}
    rows = [(rm.encode(positive), rm.encode(negative)) for positive, negative in pairs]
    loss = torch.zeros((), device=runtime.device())
    for batch in runtime.micro_batches([2 * max(map(len, pair)) for pair in rows], rm.budget):
        positive, negative = rm.logits([row for i in batch for row in rows[i]]).view(-1, 2).T
        losses = -F.logsigmoid(positive - negative)
        # Ours: a difference leaves both scores free to drift, and cross-entropy holds them at 1 and 0.
        losses = losses - level_weight * (F.logsigmoid(positive) + F.logsigmoid(-negative))
        (losses.sum() / count).backward()
        loss += losses.sum().detach() / count
    rm_loss = runtime.total(loss)
    return {"pairs": int(count), "rm_loss": rm_loss, "rm_grad_norm": learner.step(rm_loss)}


@runtime.if_out_of_memory(OUT_OF_MEMORY)
def fit(rm: RewardModel, examples: Sequence[Example], epochs: int, batch_size: int, lr: float, seed: int) -> None:
    """The training recipe: BCE with AdamW. The rate warms up over a tenth of the steps, then falls to 0."""
    rows = [rm.encode(example) for example in examples]
    rng = runtime.rng(seed, "batches")
    batches = [batch for _ in range(epochs) for batch in length_grouped([len(r) for r in rows], batch_size, rng)]
    learner = runtime.Learner(rm.model, lr, warmup=len(batches) // 10)
    for step, batch in enumerate(bar := runtime.progress(batches, "reward model")):
        mine, loss = runtime.my_share(batch), torch.zeros((), device=runtime.device())
        for part in runtime.micro_batches([len(rows[i]) for i in mine], rm.budget):
            labels = runtime.tensor([examples[mine[i]].label for i in part], torch.float)
            logits = rm.logits([rows[mine[i]] for i in part])
            share = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(batch)
            share.backward()
            loss += share.detach()
        learner.lr = lr * min(1, (len(batches) - step) / (len(batches) - learner.warmup))
        learner.step(value := runtime.total(loss))
        bar.set_postfix(loss=f"{value:.3f}", refresh=False)


def length_grouped(lengths: Sequence[int], size: int, rng: Any) -> list[list[int]]:
    """One epoch of batches, in random order. Sorting within pools of 8 batches saves padding."""
    order = rng.sample(range(len(lengths)), len(lengths))
    pools = (sorted(order[i : i + 8 * size], key=lengths.__getitem__) for i in range(0, len(order), 8 * size))
    batches = [pool[i : i + size] for pool in pools for i in range(0, len(pool), size)]
    return rng.sample(batches, len(batches))


def hybrid_label(rule_status: str, judged: bool | None) -> bool | None:
    """The label on which the rule and the judge agree, or None to drop the example.

    "undecided" counts as "not accepted", so it yields a negative only if the judge says no too.
    """
    return judged if judged == (rule_status == "correct") else None


# ---- The four commands


@dataclass
class Collect:
    """Sample completions from models over problem sets. Run it again to continue."""

    policy: list[str] = option(..., "models to sample from")
    data: list[str] = option(..., "problem sets")
    out: Path = option(..., "JSON Lines file to append to")
    samples: int = option(1, "completions per problem and model", low=1)
    limit: int | None = option(None, "use only the first problems of each set", low=1)
    temperature: float = option(0.7, "sampling temperature", low=0)
    max_new_tokens: int = option(512, "longest completion", low=1)
    sample_batch: int = option(64, "completions sampled and written at a time", low=1)
    columns: str = option("", cli.COLUMNS_HELP)
    seed: int = option(0, "random seed")


def collect(c: Collect) -> None:
    problems = [p for source in c.data for p in data.load_problems(source, c.columns, "train")[: c.limit]]
    for name in c.policy:
        runtime.pretrained(transformers.AutoConfig, name)
    have = continue_log(c.out, ["model", "question", "reference"])
    sampling = grpo.Sampling(c.max_new_tokens, c.temperature, batch=c.sample_batch)
    for name in dict.fromkeys(c.policy):
        lm = grpo.LanguageModel.load(name, runtime.compute_dtype())
        fitting = [p for p in problems if lm.fits(p.question, c.max_new_tokens)]
        wanted = collections.Counter((name, p.question, p.reference) for p in fitting for _ in range(c.samples))
        todo = list((wanted - have).elements())
        runtime.say(f"{name}: {len(todo)} to sample; {len(problems) - len(fitting)} problems are too long")
        for start in runtime.progress(range(0, len(todo), c.sample_batch), "collect"):
            batch = todo[start : start + c.sample_batch]
            seed = runtime.rng(c.seed, name, wanted.total() - len(todo) + start).getrandbits(63)
            groups = grpo.rollout(lm, [question for _, question, _ in batch], 1, sampling, seed)
            rows = [
                {"model": name, "question": question, "reference": reference, "completion": group.texts[0]}
                for (_, question, reference), group in zip(batch, groups, strict=True)
            ]
            runtime.append_log(c.out, rows)


@dataclass
class Label:
    """Hybrid annotation: keep what the rule and an LLM judge label alike. Run it again to continue."""

    data: str = option(..., "completions, as written by collect")
    judge: str = option(..., "a model, or an OpenAI-compatible URL[#model]")
    out: Path = option(..., "JSON Lines file for the kept rows; the others go to NAME.dropped.jsonl")
    max_new_tokens: int = option(1024, "longest reply of the judge, reasoning included", low=1)
    sample_batch: int = option(32, "rows judged and written at a time", low=1)
    columns: str = option("", cli.COLUMNS_HELP)


def label(c: Label) -> None:
    examples = data.load_examples(c.data, c.columns, "train", labelled=False)
    judge = assistant.load(c.judge, c.max_new_tokens, c.sample_batch)
    dropped, key = c.out.with_suffix(".dropped.jsonl"), ["question", "reference", "completion"]
    have = continue_log(c.out, key, also="judge") + continue_log(dropped, key, also="judge")
    wanted = collections.Counter((e.question, e.reference, e.completion) for e in examples)
    todo = [Example(*triple) for triple in (wanted - have).elements()]
    for start in runtime.progress(range(0, len(todo), c.sample_batch), "label"):
        batch, rows = todo[start : start + c.sample_batch], []
        for example, judged in zip(batch, assistant.judge(judge, batch), strict=True):
            status = verifier.check(example.reference, example.completion).status
            rows.append(asdict(example) | {"label": hybrid_label(status, judged), "rule": status, "judge": judged})
        runtime.append_log(c.out, [row for row in rows if row["label"] is not None])
        runtime.append_log(dropped, [row for row in rows if row["label"] is None])

    kept, lost = runtime.read_log(c.out), runtime.read_log(dropped)
    table = collections.Counter((row["rule"], row["judge"]) for row in kept + lost)
    print(f"{'rule':12}{'judge: yes':>12}{'no':>12}{'unreadable':>12}")
    for status in ("correct", "wrong", "undecided"):
        print(f"{status:12}" + "".join(f"{table[status, judged]:12}" for judged in (True, False, None)))
    unreadable = sum(row["judge"] is None for row in lost)
    print(f"kept {len(kept)} in {c.out}, {sum(row['label'] for row in kept)} of them correct")
    print(f"dropped {len(lost) - unreadable} disagreements and {unreadable} unreadable replies to {dropped}")


def continue_log(path: Path, key: list[str], also: str = "completion") -> collections.Counter:
    """Count the rows that an earlier call wrote, by `key`, and cut off a half-written last line."""
    if runtime.launched_with_others():
        raise ValueError("this command runs on one process: start it with python, one --out per GPU")
    try:
        rows = runtime.read_log(path)
        counts = collections.Counter(tuple(row[name] for name in [*key, also])[:-1] for row in rows)
        torn = path.read_bytes().rpartition(b"\n")[2] if path.exists() else b""
        if not b'{"'.startswith(torn[:2]):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise FileExistsError(f"{path} holds something else: choose another --out") from None
    runtime.write_log(path, rows)
    return counts


@dataclass
class Train:
    """Train a reward model with binary cross-entropy. Runs under torchrun too."""

    data: str = option(..., "labelled completions")
    out: Path = option(..., "folder for the trained model")
    model: str = option("Qwen/Qwen2.5-Math-1.5B-Instruct", "pretrained model to start from")
    epochs: int = option(3, "passes over the data", low=1)
    lr: float = option(2e-5, "peak learning rate", low=0)
    batch_size: int = option(128, "examples per step, over all processes", low=1)
    validation: float = option(0.05, "share of the questions held out", low=0)
    micro_batch_tokens: int | None = option(None, "tokens per forward pass", low=1)
    columns: str = option("", cli.COLUMNS_HELP)
    seed: int = option(0, "random seed")


def train(c: Train) -> None:
    runtime.refuse_to_overwrite(c.out)
    examples = data.load_examples(c.data, c.columns, "train")
    training, validation = data.split_by_question(examples, c.validation, c.seed)
    if len({example.label for example in training}) < 2:
        raise ValueError(f"{c.data} must leave both correct and wrong completions to train on")
    runtime.start_processes()
    torch.manual_seed(c.seed)  # for the new head
    rm = RewardModel.load(c.model, c.micro_batch_tokens, new_head=True)
    runtime.say(f"training on {len(training)} completions; {len(validation)} of other questions are held out")
    fit(rm, training, c.epochs, c.batch_size, c.lr, c.seed)
    runtime.on_main(lambda: runtime.export(rm.model, rm.tokenizer, c.out))
    if validation:
        share = sum(bool(example.label) for example in validation) / len(validation)
        runtime.say(f"validation accuracy {rm.accuracy(validation):.3f}; majority class {max(share, 1 - share):.3f}")
    runtime.say(f"saved {c.out}")


@dataclass
class Score:
    """Give each completion in a file its reward."""

    reward_model: str = option(..., "a trained reward model")
    data: str = option(..., "completions, with or without labels")
    out: Path = option(..., "JSON Lines file to write")
    micro_batch_tokens: int | None = option(None, "tokens per forward pass", low=1)
    columns: str = option("", cli.COLUMNS_HELP)


def score(c: Score) -> None:
    runtime.refuse_to_overwrite(c.out)
    examples = data.load_examples(c.data, c.columns, labelled=False)
    scores = RewardModel.load(c.reward_model, c.micro_batch_tokens).score(examples)
    rows = ({"question": e.question, "reference": e.reference, "completion": e.completion} for e in examples)
    runtime.write_log(c.out, (row | {"score": s} for row, s in zip(rows, scores, strict=True)))
    print(f"scored {len(scores)} completions into {c.out}; mean reward {math.fsum(scores) / len(scores):.3f}")


def main(argv: Sequence[str]) -> None:
    with cli.program():
        cli.run_command(
            argv, collect=(Collect, collect), label=(Label, label), train=(Train, train), score=(Score, score)
        )


if __name__ == "__main__":
    main(sys.argv[1:])
