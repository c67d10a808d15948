"""VerifyRM, the reference-based reward model (RM): its score, its update in stage 2, and its first training.

    reward          = sigmoid(logit(question, reference, completion))
    stage 2         : -log sigmoid(logit(positive) - logit(negative)), averaged over the valid pairs
    training recipe : binary cross-entropy (BCE), on completions that a rule-based verifier and an LLM judge label alike

What is marked "ours" is not in the paper, and does nothing unless asked for. A copy of this file works alone, except
for its commands:

    python verify_rm.py collect | label | train | score      (each has its own --help)
"""

import html
import itertools
import random
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

TEMPLATE = "<question>{}</question>\n<reference_answer>{}</reference_answer>\n<completion>{}</completion>"
THRESHOLD = 0.5  # the score above which the RM accepts a completion
MAX_TOKENS = 2048  # in the RM's input, unless the model or its tokenizer allows fewer


@dataclass(frozen=True)
class Example:
    """What the reward model scores."""

    question: str
    reference: str  # the right answer
    completion: str
    label: bool | None = None  # whether the completion is correct, if that is known
    finished: bool = True  # False if the completion was cut off by a length limit


Pair = tuple[Example, Example]  # (positive, negative)

# ---- Stage 2


def contrastive_loss(positive: Tensor, negative: Tensor) -> Tensor:
    """The paper's loss for each pair, from the logits [pairs] of the positives and of the negatives."""
    return -F.logsigmoid(positive - negative)


def contrastive_update(
    rm: "RewardModel",
    optimizer: Any,  # any torch optimizer
    pairs: Sequence[Pair],
    level_weight: float = 0.0,  # ours: the weight of `_bce_term`
    replay: Sequence[Example] = (),  # ours: labelled examples from the RM's first training
    counts: Sequence[float] = (),  # on several processes, the sums of their len(pairs) and len(replay)
) -> dict[str, float]:
    """One optimizer step on the pairs. On several processes, the caller sums the statistics that each returns."""
    num_pairs, num_replayed = counts or (len(pairs), len(replay))
    if num_pairs + num_replayed == 0:  # the counts cover all processes, so all of them skip the step together
        return {"pairs": 0}
    encoded = [(rm.encode(positive), rm.encode(negative)) for positive, negative in pairs]
    loss = torch.zeros((), device=rm.model.device)
    for batch in rm.micro_batches([2 * max(map(len, pair)) for pair in encoded]):
        logits = rm.logits([ids for i in batch for ids in encoded[i]])  # [2 * pairs]: positive, negative, positive...
        positive, negative = logits[0::2], logits[1::2]
        losses = contrastive_loss(positive, negative) + level_weight * _bce_term(positive, negative)  # [pairs]
        (losses.sum() / num_pairs).backward()
        loss += losses.sum().detach() / num_pairs
    # Ours: pairs hold only answers that the rule can read. Replay keeps the RM from forgetting the other answers.
    loss += cross_entropy_backward(rm, replay, num_replayed)
    optimizer.step()
    optimizer.zero_grad()
    return {"pairs": len(pairs), "rm_loss": loss.item()}


def _bce_term(positive: Tensor, negative: Tensor) -> Tensor:
    """Ours: the paper's loss constrains only the difference of two logits. This term holds the scores at 1 and 0."""
    return -F.logsigmoid(positive) - F.logsigmoid(-negative)


# ---- The training recipe


def hybrid_label(rule_status: str, judged: bool | None, judge_settles: bool = False) -> bool | None:
    """The label on which the rule and the judge agree, or None to drop the example.

    "undecided" counts as "not accepted", so it gives the label False only if the judge says no too.
    """
    if judge_settles and rule_status == "undecided":  # ours
        return judged
    rule_accepts = rule_status == "correct"
    return judged if judged == rule_accepts else None


def fit(
    rm: "RewardModel",
    optimizer: Any,  # any torch optimizer
    examples: Sequence[Example],
    epochs: int = 3,
    batch_size: int = 128,
    seed: int = 0,
    done: int = 0,  # steps that were taken before an interruption
    share: slice = slice(None),  # on several processes, this process's part of each batch
) -> Iterator[float]:
    """Train with BCE, as in `for loss in fit(...)`. It yields after each step, so that the caller can save.

    The learning rate rises to the optimizer's own over a tenth of the steps, and then falls to 0. Afterwards the
    optimizer has its own rate again.
    """
    lengths = [len(rm.encode(example)) for example in examples]
    rng = random.Random(repr((seed, "batches")))
    batches = [batch for _ in range(epochs) for batch in length_grouped(lengths, batch_size, rng)]
    peaks = [group["lr"] for group in optimizer.param_groups]
    warmup = len(batches) // 10

    def scale_learning_rate(factor: float) -> None:
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * factor

    try:
        for step in range(done, len(batches)):
            rising = (step + 1) / max(warmup, 1)
            falling = (len(batches) - step) / (len(batches) - warmup)
            scale_learning_rate(min(rising, falling))
            batch = [examples[i] for i in batches[step]]
            loss = cross_entropy_backward(rm, batch[share], len(batch))
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()
    finally:
        scale_learning_rate(1)


def cross_entropy_backward(rm: "RewardModel", examples: Sequence[Example], count: float) -> Tensor:
    """Backpropagate sum(BCE) / count, and return that value. `count` is the batch size over all processes."""
    encoded = [rm.encode(example) for example in examples]
    loss = torch.zeros((), device=rm.model.device)
    for batch in rm.micro_batches([len(ids) for ids in encoded]):
        logits = rm.logits([encoded[i] for i in batch])  # [B]
        labels = rm.tensor([examples[i].label for i in batch]).float()  # [B]
        part = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / count
        part.backward()
        loss += part.detach()
    return loss


def length_grouped(lengths: Sequence[int], size: int, rng: random.Random) -> list[list[int]]:
    """One epoch of batches of indices, in random order. Sorting by length within small pools saves padding."""
    order = rng.sample(range(len(lengths)), len(lengths))
    pool_size = 8 * size  # small enough for the batches to stay random
    batches = []
    for start in range(0, len(order), pool_size):
        pool = sorted(order[start : start + pool_size], key=lengths.__getitem__)
        batches += [pool[i : i + size] for i in range(0, len(pool), size)]
    return rng.sample(batches, len(batches))


# ---- The model

# A tag of the template, however it is spaced: "</completion>", "< reference _ answer >".
TAG = re.compile(r"<\s*+/?\s*+(question|reference\s*+_\s*+answer|completion)\s*+>", re.I)
# The markers around reasoning: "<think>" for most models, then Mistral's, Gemma 4's and gpt-oss's.
REASONING_STARTS = re.compile(r"<think>|\[THINK\]|<\|channel\|?>")
REASONING_ENDS = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|channel\|> ?final ?<\|message\|>")
# An input that is too long is cut towards these proportions of question, reference and completion. The question gets
# the least, since the RM's task is to compare the other two.
PROPORTIONS = 1, 4, 10
MOST_CHARACTERS_PER_TOKEN = 50  # under any tokenizer


class RewardModel:
    """A Hugging Face sequence classifier with one label, and its tokenizer."""

    def __init__(self, model: Any, tokenizer: Any, budget: int = 2048, dtype: torch.dtype = torch.float32) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer
        self.budget = budget  # tokens per micro-batch
        self.dtype = dtype  # of matmuls
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or MAX_TOKENS
        self.max_tokens = min(MAX_TOKENS, context, tokenizer.model_max_length)
        self.control_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        for layer in set(model.modules()) - set(model.base_model.modules()):
            if isinstance(layer, torch.nn.Linear) and layer.out_features == 1:
                layer.register_forward_hook(_in_fp32)

    @classmethod
    def load(
        cls,
        name: str,
        budget: int = 2048,
        new_head: bool = False,
        dtype: torch.dtype = torch.float32,
        weights: torch.dtype = torch.float32,
    ) -> Self:
        """Load a trained RM or, with `new_head`, any pretrained model from which to train one."""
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

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> list[float]:
        """The reward of each example, between 0 and 1."""
        distinct = {example: i for i, example in enumerate(dict.fromkeys(examples))}  # a repeat is scored once
        encoded = [self.encode(example) for example in distinct]
        logits = torch.zeros(len(encoded), device=self.model.device)
        for batch in self.micro_batches([len(ids) for ids in encoded]):
            logits[self.tensor(batch)] = self.logits([encoded[i] for i in batch])
        if logits.isnan().any():
            raise FloatingPointError("the reward model's scores are NaN: its weights are damaged, or training diverged")
        scores = logits.sigmoid().tolist()
        return [scores[distinct[example]] for example in examples]

    def logits(self, rows: Sequence[list[int]]) -> Tensor:
        """One logit for each row of token ids: [B]."""
        # Hugging Face pools at the last non-pad token, so pad with an id that ends no row.
        last_ids = {row[-1] for row in rows}
        pad = next(i for i in itertools.count() if i not in last_ids)
        width = max(map(len, rows))
        ids = self.tensor([row + [pad] * (width - len(row)) for row in rows])  # [B, T]
        mask = self.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])  # [B, T]
        config = self.model.config.get_text_config()
        no_cache = {"use_cache": False} if getattr(config, "use_cache", False) else {}
        usual_pad, config.pad_token_id = config.pad_token_id, pad
        try:
            with torch.autocast(ids.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                return self.model(input_ids=ids, attention_mask=mask, **no_cache).logits[:, 0].float()
        finally:
            config.pad_token_id = usual_pad

    def encode(self, example: Example) -> list[int]:
        """The token ids of the filled template. A text that is too long loses its middle."""
        texts = [example.question, example.reference, without_reasoning(example.completion)]
        texts = [_without_middle(text, MOST_CHARACTERS_PER_TOKEN * self.max_tokens) for text in texts]  # saves time
        while True:
            ids = self.tokenizer.encode(TEMPLATE.format(*map(self.escape, texts)), verbose=False)
            if len(ids) <= self.max_tokens:
                return ids
            longest = max(range(len(texts)), key=lambda i: len(texts[i]) / PROPORTIONS[i])
            if not texts[longest]:
                raise ValueError(f"the reward model's context of {self.max_tokens} tokens is too short")
            kept_share = min(max(self.max_tokens / len(ids), 0.5), 0.9)  # cut a tenth to a half, and count again
            texts[longest] = _without_middle(texts[longest], int(len(texts[longest]) * kept_share))

    def escape(self, text: str) -> str:
        """Keep the text from acting as a control token, or as a tag of the template that plants a reference."""
        text = TAG.sub(lambda tag: html.escape(tag[0]), text)
        for token in self.control_tokens:
            if token in text:
                text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def micro_batches(self, lengths: Sequence[int]) -> list[list[int]]:
        """Indices, longest first, grouped so that a padded group holds at most `budget` tokens (or one row)."""
        order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
        batches = []
        while order:
            size = max(1, self.budget // lengths[order[0]])
            batches.append(order[:size])
            del order[:size]
        return batches

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values).to(self.model.device, non_blocking=True)


def _in_fp32(head: Any, inputs: tuple[Tensor], _rounded: Tensor) -> Tensor:
    """Compute the head again in fp32. In bf16, logits from 4 to 8 would come in steps of 1/32."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        return F.linear(inputs[0].float(), head.weight.float(), None if head.bias is None else head.bias.float())


def without_reasoning(text: str) -> str:
    """The text after the reasoning, which is never graded. Empty if the reasoning never ends.

    >>> [without_reasoning(text) for text in ("<think>3?</think> 4", "[THINK]3?", "4")]
    ['4', '', '4']
    """
    text = REASONING_ENDS.split(text)[-1].strip()
    return "" if REASONING_STARTS.search(text) else text


def _without_middle(text: str, length: int) -> str:
    """At most `length` characters: a third from the text's start, and the rest from its end, where answers are."""
    if len(text) <= length:
        return text
    head, tail = length // 3, 2 * length // 3 - 1  # one character is left for the space between them
    return f"{text[:head]} {text[len(text) - tail :]}".strip()


if __name__ == "__main__":
    sys.modules["verify_rm"] = sys.modules[__name__]  # the commands run this very file, whatever its name
    from cooper_rl.reward_model import commands

    commands.main(sys.argv[1:])
