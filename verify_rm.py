"""VerifyRM, the reference-based reward model, and its two losses.

    reward          = sigmoid(logit(question, reference, completion))
    training recipe : binary cross-entropy on labelled completions
    stage 2         : -log sigmoid(logit(positive) - logit(negative)), averaged over the valid pairs

`level_weight` and `replay` are our additions, and do nothing unless given. docs/copying.md says what a copy of
this file needs. Its commands live in rm_recipe.py:

    python verify_rm.py collect | label | train | score      (each has its own --help)
"""

import html
import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import runtime
from records import Example, without_reasoning

TEMPLATE = "<question>{}</question>\n<reference_answer>{}</reference_answer>\n<completion>{}</completion>"
TAG = re.compile(r"<\s*+/?\s*+(question|reference\s*+_\s*+answer|completion)\s*+>", re.I)
MAX_TOKENS = 2048
OUT_OF_MEMORY = "lower --micro-batch-tokens"


class RewardModel:
    """A one-label Hugging Face sequence classifier with its tokenizer."""

    def __init__(self, model: Any, tokenizer: Any, budget: int | None = None) -> None:
        self.model, self.tokenizer = model.to(runtime.device()).eval(), tokenizer
        self.dtype = runtime.chosen_dtype  # of its matmuls; None is the device's own
        self.budget = budget or runtime.default_token_budget()  # tokens per micro-batch
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or MAX_TOKENS
        self.max_tokens = min(MAX_TOKENS, context, tokenizer.model_max_length)
        self.control_tokens = runtime.control_tokens(tokenizer)

    @classmethod
    def load(cls, name: str, budget: int | None = None, new_head: bool = False, lora: int = 0) -> "RewardModel":
        """Load a trained RM or, with `new_head`, any pretrained model to train one from."""
        options = {"num_labels": 1, "ignore_mismatched_sizes": True, "output_loading_info": True}
        dtype = runtime.compute_dtype() if lora else torch.float32
        loader = transformers.AutoModelForSequenceClassification
        model, report = runtime.pretrained(loader, name, dtype=dtype, **options)
        if not new_head and (report["missing_keys"] or report["mismatched_keys"]):
            script = f"-m {__package__}.verify_rm" if __package__ else "verify_rm.py"
            raise ValueError(f"'{name}' is not a one-label classifier: train one with `python {script} train`")
        tokenizer = runtime.pretrained(transformers.AutoTokenizer, name)
        config = model.config.get_text_config()
        if getattr(config, "pad_token_id", None) is None:  # plain transformers code needs one to batch the saved model
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            config.pad_token_id = tokenizer.pad_token_id
        if lora:
            runtime.add_adapters(model, lora, train_head=True)
        return cls(model, tokenizer, budget)

    def escape(self, text: str) -> str:
        """Keep text from acting as a tag of the template, such as a planted reference, or as a control token."""
        text = TAG.sub(lambda tag: html.escape(tag[0]), text)
        return runtime.defuse(text, self.control_tokens)

    def encode(self, example: Example) -> list[int]:
        """Token ids of the template. If too long, cut the completion's middle, then the longest part's."""
        parts = [example.question, example.reference, without_reasoning(example.completion)]
        while len(parts[2]) > 50 * self.max_tokens:  # too long under any tokenizer, and slow to encode
            parts[2] = ends_of(parts[2], 0.25)
        while len(ids := self.tokenizer.encode(TEMPLATE.format(*map(self.escape, parts)))) > self.max_tokens:
            longest = parts.index(max(parts, key=len))
            i = 2 if len(parts[2]) > self.max_tokens else longest
            if len(parts[i]) < 8:
                raise ValueError(f"the reward model's context of {self.max_tokens} tokens is too short")
            parts[i] = ends_of(parts[i], max(0.25, 0.45 * self.max_tokens / len(ids)))
        return ids

    def logits(self, rows: Sequence[list[int]]) -> Tensor:
        """One logit per row. The head reads the last token that is not the pad id, so no row may end in it."""
        config = self.model.config.get_text_config()
        last_ids = {row[-1] for row in rows}
        usual_pad = config.pad_token_id
        config.pad_token_id = next(i for i in itertools.count() if i not in last_ids)
        ids, mask = runtime.pad(rows, fill=config.pad_token_id)  # [B, T]
        no_cache = {"use_cache": False} if getattr(config, "use_cache", False) else {}
        try:
            with runtime.autocast(self.dtype):
                return self.model(input_ids=ids, attention_mask=mask, **no_cache).logits[:, 0].float()  # [B]
        finally:
            config.pad_token_id = usual_pad

    @torch.no_grad()
    @runtime.if_out_of_memory(OUT_OF_MEMORY)
    def score(self, examples: Sequence[Example]) -> list[float]:
        """The reward of each example, between 0 and 1."""
        distinct = {example: i for i, example in enumerate(dict.fromkeys(examples))}
        rows = [self.encode(example) for example in distinct]
        logits = torch.zeros(len(rows), device=runtime.device())
        batches = runtime.micro_batches([len(row) for row in rows], self.budget)
        for batch in runtime.progress(batches, "scoring", leave=False, delay=10):
            logits[runtime.tensor(batch)] = self.logits([rows[i] for i in batch])
        if logits.isnan().any():
            raise FloatingPointError("the reward model's scores are NaN: its weights are damaged, or training diverged")
        scores = logits.sigmoid().tolist()
        return [scores[distinct[example]] for example in examples]

    def score_together(self, examples: Sequence[Example]) -> list[float]:
        """`score`, for the same examples on every rank. The ranks share the work."""
        places = runtime.my_share(range(len(examples)))
        scores = self.score([examples[i] for i in places])
        return [score for _, score in sorted(runtime.gather(list(zip(places, scores, strict=True))))]

    def accuracy(self, examples: Sequence[Example]) -> float:
        """Agreement with the labels at a threshold of 0.5."""
        scores = self.score_together(examples)
        return sum((score > 0.5) == e.label for score, e in zip(scores, examples, strict=True)) / len(examples)


def ends_of(text: str, share: float) -> str:
    """That share of the text from its start, and as much from its end, where the answer is."""
    keep = int(len(text) * share)
    return f"{text[:keep]} {text[-keep:]}"


def contrastive_loss(positive: Tensor, negative: Tensor) -> Tensor:
    """The paper's loss for stage 2, from the two logits of each pair."""
    return -F.logsigmoid(positive - negative)


def _level_loss(positive: Tensor, negative: Tensor) -> Tensor:
    """Ours: a difference leaves both scores free to drift, and cross-entropy holds them at 1 and 0."""
    return -F.logsigmoid(positive) - F.logsigmoid(-negative)


@runtime.if_out_of_memory(OUT_OF_MEMORY)
def contrastive_update(
    rm: RewardModel,
    learner: runtime.Learner,
    pairs: Sequence[tuple[Example, Example]],
    level_weight: float = 0.0,
    replay: Sequence[Example] = (),
) -> dict[str, float]:
    """Stage 2: one step on this rank's (positive, negative) pairs."""
    count, replayed = runtime.total([len(pairs), len(replay)])
    if count + replayed == 0:  # on every rank, so all skip together
        return {"pairs": 0}
    rows = [(rm.encode(positive), rm.encode(negative)) for positive, negative in pairs]
    loss = torch.zeros((), device=runtime.device())
    for batch in runtime.micro_batches([2 * max(map(len, pair)) for pair in rows], rm.budget):
        logits = rm.logits([row for i in batch for row in rows[i]])  # [2 * pairs], in turn positive and negative
        positive, negative = logits[0::2], logits[1::2]
        losses = contrastive_loss(positive, negative) + level_weight * _level_loss(positive, negative)
        (losses.sum() / count).backward()
        loss += losses.sum().detach() / count
    # Ours: pairs show only what the rule can read, and earlier labelled examples keep the rest from fading.
    loss += cross_entropy_backward(rm, replay, replayed)
    rm_loss = runtime.total(loss)
    return {"pairs": int(count), "rm_loss": rm_loss, "rm_grad_norm": learner.step(rm_loss)}


@runtime.if_out_of_memory(OUT_OF_MEMORY)
def cross_entropy_backward(rm: RewardModel, examples: Sequence[Example], count: float) -> Tensor:
    """The recipe's loss. Adds the gradient of these examples' part in a mean over `count`, and returns that part."""
    rows = [rm.encode(example) for example in examples]
    loss = torch.zeros((), device=runtime.device())
    for batch in runtime.micro_batches([len(row) for row in rows], rm.budget):
        logits = rm.logits([rows[i] for i in batch])  # [B]
        labels = runtime.tensor([examples[i].label for i in batch], torch.float)  # [B]
        part = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / count
        part.backward()
        loss += part.detach()
    return loss


def __getattr__(name: str) -> Any:
    """The recipe's names also work from here, as in `verify_rm.fit`. It imports this file, hence the delay."""
    if name not in RECIPE_NAMES:
        raise AttributeError(f"module 'verify_rm' has no attribute {name!r}")
    import rm_recipe

    return getattr(rm_recipe, name)


RECIPE_NAMES = "Collect collect Label label Train train Score score main".split()
RECIPE_NAMES += "fit length_grouped hybrid_label continue_log option".split()
_HAS_RECIPE = Path(__file__).with_name("rm_recipe.py").exists()
__all__ = [name for name in dir() if not name.startswith("_")] + (RECIPE_NAMES if _HAS_RECIPE else [])

if __name__ == "__main__":
    if not _HAS_RECIPE:
        sys.exit("this copy is a library. For the commands, pip install the project: python -m cooper_rl.verify_rm")
    __getattr__("main")(sys.argv[1:])
