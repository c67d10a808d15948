"""VerifyRM, the reference-based reward model: its labels, its first training, and its update in stage 2.

    reward          = sigmoid(logit(question, reference, completion))
    training recipe : binary cross-entropy, on completions that a rule and an LLM judge label alike
    stage 2         : -log sigmoid(logit(positive) - logit(negative)), averaged over the valid pairs

What is marked "ours" does nothing unless asked for. A copy of this file works alone, but for its commands:

    python verify_rm.py collect | label | train | score      (each has its own --help)
"""

import html
import itertools
import random
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

TEMPLATE = "<question>{}</question>\n<reference_answer>{}</reference_answer>\n<completion>{}</completion>"
TAG = re.compile(r"<\s*+/?\s*+(question|reference\s*+_\s*+answer|completion)\s*+>", re.I)
MAX_TOKENS = 2048
# Most models' markers, then Mistral's, Gemma 4's and gpt-oss's.
REASONING_STARTS = re.compile(r"<think>|\[THINK\]|<\|channel\|?>")
REASONING_ENDS = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|channel\|> ?final ?<\|message\|>")


@dataclass(frozen=True)
class Example:
    """What the reward model judges, with the right verdict if it is known."""

    question: str
    reference: str
    completion: str
    label: bool | None = None
    finished: bool = field(default=True, repr=False)  # False if it was cut off. Stored runs hash the repr


Pair = tuple[Example, Example]  # (positive, negative)


def without_reasoning(text: str) -> str:
    """What follows the reasoning, which is never graded. Nothing, if the reasoning never ends.

    >>> [without_reasoning(text) for text in ("<think>3?</think> 4", "[THINK]3?", "4")]
    ['4', '', '4']
    """
    text = REASONING_ENDS.split(text)[-1].strip()
    return "" if REASONING_STARTS.search(text) else text


class RewardModel:
    """A one-label Hugging Face sequence classifier with its tokenizer."""

    def __init__(self, model: Any, tokenizer: Any, budget: int = 2048, dtype: torch.dtype = torch.float32) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer
        self.budget, self.dtype = budget, dtype  # tokens per micro-batch, and what its matmuls run in
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or MAX_TOKENS
        self.max_tokens = min(MAX_TOKENS, context, tokenizer.model_max_length)
        self.control_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    @classmethod
    def load(
        cls,
        name: str,
        budget: int = 2048,
        new_head: bool = False,
        dtype: torch.dtype = torch.float32,
        weights: torch.dtype = torch.float32,
    ) -> Self:
        """Load a trained RM or, with `new_head`, any pretrained model to train one from."""
        options = {"num_labels": 1, "ignore_mismatched_sizes": True, "output_loading_info": True}
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=weights, **options)
        if not new_head and (report["missing_keys"] or report["mismatched_keys"]):
            raise ValueError("it is not a one-label classifier: train one with `python -m verify_rm train`")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        config = model.config.get_text_config()
        if getattr(config, "pad_token_id", None) is None:  # plain transformers code needs one to batch the saved model
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            config.pad_token_id = tokenizer.pad_token_id
        return cls(model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer, budget, dtype)

    def escape(self, text: str) -> str:
        """Keep text from acting as a tag of the template, such as a planted reference, or as a control token."""
        text = TAG.sub(lambda tag: html.escape(tag[0]), text)
        for token in self.control_tokens:
            if token in text:
                text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def encode(self, example: Example) -> list[int]:
        """Token ids of the template. If too long, cut the completion's middle, then the longest part's."""
        parts = [example.question, example.reference, without_reasoning(example.completion)]
        while len(parts[2]) > 50 * self.max_tokens:  # too long under any tokenizer, and slow to encode
            parts[2] = _ends_of(parts[2], 0.25)
        while len(ids := self.tokenizer.encode(TEMPLATE.format(*map(self.escape, parts)))) > self.max_tokens:
            longest = parts.index(max(parts, key=len))
            i = 2 if len(parts[2]) > self.max_tokens else longest
            if len(parts[i]) < 8:
                raise ValueError(f"the reward model's context of {self.max_tokens} tokens is too short")
            parts[i] = _ends_of(parts[i], max(0.25, 0.45 * self.max_tokens / len(ids)))
        return ids

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values).to(self.model.device, non_blocking=True)

    def logits(self, rows: Sequence[list[int]]) -> Tensor:
        """One logit per row. The head reads the last token that is not the pad id, so no row may end in it."""
        config = self.model.config.get_text_config()
        last_ids, width = {row[-1] for row in rows}, max(map(len, rows))
        pad = next(i for i in itertools.count() if i not in last_ids)
        ids = self.tensor([row + [pad] * (width - len(row)) for row in rows])  # [B, T]
        mask = self.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
        no_cache = {"use_cache": False} if getattr(config, "use_cache", False) else {}
        usual_pad, config.pad_token_id = config.pad_token_id, pad
        try:
            with torch.autocast(ids.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                return self.model(input_ids=ids, attention_mask=mask, **no_cache).logits[:, 0].float()  # [B]
        finally:
            config.pad_token_id = usual_pad

    def micro_batches(self, lengths: Sequence[int]) -> list[list[int]]:
        """Indices, longest first, grouped so that a padded group is within the budget, or is one row."""
        order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
        batches = []
        while order:
            size = max(1, self.budget // lengths[order[0]])
            batches.append(order[:size])
            del order[:size]
        return batches

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> list[float]:
        """The reward of each example, between 0 and 1."""
        distinct = {example: i for i, example in enumerate(dict.fromkeys(examples))}
        rows = [self.encode(example) for example in distinct]
        logits = torch.zeros(len(rows), device=self.model.device)
        for batch in self.micro_batches([len(row) for row in rows]):
            logits[self.tensor(batch)] = self.logits([rows[i] for i in batch])
        if logits.isnan().any():
            raise FloatingPointError("the reward model's scores are NaN: its weights are damaged, or training diverged")
        scores = logits.sigmoid().tolist()
        return [scores[distinct[example]] for example in examples]


def _ends_of(text: str, share: float) -> str:
    """That share of the text from its start, and as much from its end, where the answer is."""
    keep = int(len(text) * share)
    return f"{text[:keep]} {text[-keep:]}"


# ---- The training recipe


def hybrid_label(rule_status: str, judged: bool | None, judge_settles: bool = False) -> bool | None:
    """The label on which the rule and the judge agree, or None to drop the example.

    "undecided" counts as "not accepted", so it yields a negative only if the judge says no too.
    """
    if judge_settles and rule_status == "undecided":  # ours
        return judged
    return judged if judged == (rule_status == "correct") else None


def fit(
    rm: RewardModel,
    optimizer: Any,  # any of torch's. Its rate is the peak: it warms up over a tenth of the steps, then falls to 0
    examples: Sequence[Example],
    epochs: int = 3,
    batch_size: int = 128,
    seed: int = 0,
    done: int = 0,  # steps that were taken before
    share: slice = slice(None),  # of each batch, on one of several processes
) -> Iterator[float]:
    """Train with cross-entropy, as in `for loss in fit(...)`. It yields after each step, so its caller can save."""
    lengths = [len(rm.encode(example)) for example in examples]
    rng = random.Random(repr((seed, "batches")))
    batches = [batch for _ in range(epochs) for batch in length_grouped(lengths, batch_size, rng)]
    peaks, warmup = [group["lr"] for group in optimizer.param_groups], len(batches) // 10
    for step in range(done, len(batches)):
        rising = min(1, (step + 1) / max(warmup, 1))
        falling = min(1, (len(batches) - step) / (len(batches) - warmup))
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * falling * rising
        loss = cross_entropy_backward(rm, [examples[i] for i in batches[step][share]], len(batches[step]))
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def length_grouped(lengths: Sequence[int], size: int, rng: random.Random) -> list[list[int]]:
    """One epoch of batches, in random order. Sorting within pools of 8 batches saves padding."""
    order = rng.sample(range(len(lengths)), len(lengths))
    pools = (sorted(order[i : i + 8 * size], key=lengths.__getitem__) for i in range(0, len(order), 8 * size))
    batches = [pool[i : i + size] for pool in pools for i in range(0, len(pool), size)]
    return rng.sample(batches, len(batches))


def cross_entropy_backward(rm: RewardModel, examples: Sequence[Example], count: float) -> Tensor:
    """The recipe's loss. Adds the gradient of these examples' part in a mean over `count`, and returns that part."""
    rows = [rm.encode(example) for example in examples]
    loss = torch.zeros((), device=rm.model.device)
    for batch in rm.micro_batches([len(row) for row in rows]):
        logits = rm.logits([rows[i] for i in batch])  # [B]
        labels = rm.tensor([examples[i].label for i in batch]).float()  # [B]
        part = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / count
        part.backward()
        loss += part.detach()
    return loss


# ---- Stage 2


def contrastive_loss(positive: Tensor, negative: Tensor) -> Tensor:
    """The paper's loss, from the two logits of each pair."""
    return -F.logsigmoid(positive - negative)


def _level_loss(positive: Tensor, negative: Tensor) -> Tensor:
    """Ours: a difference leaves both scores free to drift, and cross-entropy holds them at 1 and 0."""
    return -F.logsigmoid(positive) - F.logsigmoid(-negative)


def contrastive_update(
    rm: RewardModel,
    optimizer: Any,
    pairs: Sequence[Pair],
    level_weight: float = 0.0,
    replay: Sequence[Example] = (),
    counts: Sequence[float] = (),  # on several processes, their sums of len(pairs) and len(replay)
) -> dict[str, float]:
    """One optimizer step on the pairs. The statistics add up over processes."""
    count, replayed = counts or (len(pairs), len(replay))
    if count + replayed == 0:  # on every process, so all skip together
        return {"pairs": 0}
    rows = [(rm.encode(positive), rm.encode(negative)) for positive, negative in pairs]
    loss = torch.zeros((), device=rm.model.device)
    for batch in rm.micro_batches([2 * max(map(len, pair)) for pair in rows]):
        logits = rm.logits([row for i in batch for row in rows[i]])  # [2 * pairs], in turn positive and negative
        positive, negative = logits[0::2], logits[1::2]
        losses = contrastive_loss(positive, negative) + level_weight * _level_loss(positive, negative)
        (losses.sum() / count).backward()
        loss += losses.sum().detach() / count
    # Ours: pairs show only what the rule can read, and earlier labelled examples keep the rest from fading.
    loss += cross_entropy_backward(rm, replay, replayed)
    optimizer.step()
    optimizer.zero_grad()
    return {"pairs": len(pairs), "rm_loss": loss.item()}


if __name__ == "__main__":
    from cooper_rl.reward_model import commands as rm_commands

    rm_commands.main(sys.argv[1:])
