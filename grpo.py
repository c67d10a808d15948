"""Stage 1 of Cooper: GRPO. For each question, `rollout` samples a group of completions, and each gets a reward. Then

    advantage = (reward - group mean) / group standard deviation
    loss      = mean over all tokens of  -clipped(ratio * advantage) + beta * KL(policy || reference)

The loss of a token is `token_loss` in kernels/grpo_loss.py, the one file that a copy of this needs. `plain_update`
applies it to one completion at a time, and `update_policy` gets the same gradient fast. Models stay in eval mode, so
dropout never makes the ratio or the KL noisy.

This file is a library: cooper.py trains with it, and docs/copying.md has a loop of your own.
"""

import bisect
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import jinja2
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from tqdm import tqdm

# transformers owns the import name `kernels`, so our folder goes on the path and is not a package.
if (KERNEL := Path(__file__).resolve().parent / "kernels" / "grpo_loss.py").exists():
    sys.path.insert(0, str(KERNEL.parent))
import grpo_loss
from grpo_loss import Objective, Tokens

SYNC_EVERY = 8  # tokens between looks at which rows have finished; each look waits for the GPU
LIKELIEST = 1024  # tokens among which the nucleus of top-p nearly always lies
# Special tokens that mark reasoning: Mistral's, Gemma 4's and gpt-oss's. They stay in the text, or it would be graded.
MARKERS = "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<|channel|>", "<|message|>"
OPEN_REASONING = re.compile(r"(<think>|\[THINK\]|<\|channel>\s*thought|<\|channel\|>\s*analysis\s*<\|message\|>)\s*\Z")

progress = functools.partial(tqdm, leave=False, delay=10, mininterval=5, disable=os.environ.get("RANK", "0") != "0")


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 512
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    batch: int = 256  # most completions in flight, which bounds the KV cache


@dataclass(frozen=True)
class Prompting:
    """How a question becomes a prompt, and where a completion ends."""

    system_prompt: str = ""
    prompt_template: str = "{question}"
    stop: Sequence[str] = ()
    chat_template: bool = True  # if the tokenizer has one
    thinking: bool = True  # False asks a reasoning model to answer at once


@dataclass
class Group:
    """One prompt and the completions sampled for it. What stopped one is in `completions`, not in `texts`."""

    prompt: list[int]
    completions: list[list[int]]
    texts: list[str]
    finished: list[bool]  # False where max_new_tokens cut the completion off


class Row(NamedTuple):
    prompt: list[int]
    completion: list[int]
    advantage: float


# ---- The method


def rollout(
    lm: "LanguageModel", questions: Sequence[str], size: int, sampling: Sampling, seed: int, systems: Sequence[str] = ()
) -> list[Group]:
    """Sample `size` completions for each question."""
    prompts = list(map(lm.encode, questions, systems or [""] * len(questions)))
    longest = max(map(len, prompts), default=0)
    if longest + sampling.max_new_tokens > lm.context:
        raise ValueError(f"a prompt of {longest} tokens overruns the context of {lm.context}: lower --max-new-tokens")
    sampled = sample(lm, [prompt for prompt in prompts for _ in range(size)], sampling, seed)
    groups = []
    for i, prompt in enumerate(prompts):
        rows = sampled[i * size : (i + 1) * size]
        opening = "".join(OPEN_REASONING.findall(lm.spell(prompt[-8:])))  # a chat template may open the reasoning
        texts = [opening + lm.decode(row) for row in rows]
        groups.append(Group(prompt, rows, texts, [lm.has_stopped(row) for row in rows]))
    return groups


def group_advantages(rewards: Tensor, std_floor: float = 0.0) -> Tensor:
    """Normalise rewards [questions, group] within each group.

    >>> group_advantages(torch.tensor([[1.0, 0.0, 0.0, 0.0], [0.35, 0.35, 0.35, 0.35]])).tolist()
    [[1.5, -0.5, -0.5, -0.5], [0.0, 0.0, 0.0, 0.0]]
    """
    shifted = rewards.double() - rewards[:, :1]  # exactly 0 in a tied group, where the mean may round
    centred = shifted - shifted.mean(1, keepdim=True)
    std = (centred.square().sum(1, keepdim=True) / (rewards.shape[1] - 1)).sqrt()
    # Ours: a floor keeps tiny differences between rewards from becoming full-size advantages.
    return (centred / std.clamp(min=max(std_floor, 1e-6))).float()


def plain_update(
    policy: "LanguageModel",
    reference: "LanguageModel | None",  # the frozen starting policy; not needed when beta is 0
    optimizer: Any,  # any of torch's
    groups: Sequence[Group],
    advantages: Tensor,  # [questions, group]
    objective: Objective,
    updates: int = 1,
    counts: Sequence[float] = (),  # on several processes, their sum of `count_tokens`
) -> dict[str, float]:
    """Take `updates` optimizer steps, one completion at a time. The statistics add up over processes."""
    num_tokens, trained = counts or count_tokens(groups, advantages, objective)
    old_logprobs, losses = dict[int, Tensor](), []
    for _ in range(updates):
        for i, row in enumerate(rows_to_train(groups, advantages, objective)):
            tokens = policy.tokens([row])._replace(old_logprobs=old_logprobs.get(i))
            if reference and objective.beta:
                with torch.no_grad():
                    ref_logprobs = grpo_loss.unfused_loss(reference.logits(row), tokens, objective).logprobs
                tokens = tokens._replace(ref_logprobs=ref_logprobs)
            losses.append(_backward(grpo_loss.unfused_loss(policy.logits(row), tokens, objective, int(num_tokens))))
            old_logprobs.setdefault(i, losses[-1].logprobs)  # the first pass is on-policy: it is the old policy
        optimizer.step()
        optimizer.zero_grad()
    return _statistics(losses, updates, trained / max(num_tokens, 1))


def update_policy(
    policy: "LanguageModel",
    reference: "LanguageModel | None",
    optimizer: Any,
    groups: Sequence[Group],
    advantages: Tensor,
    objective: Objective,
    budget: int,  # tokens per micro-batch
    updates: int = 1,
    counts: Sequence[float] = (),
) -> dict[str, float]:
    """`plain_update` in micro-batches, with a loss that never holds all the logits."""
    num_tokens, trained = counts or count_tokens(groups, advantages, objective)
    rows = rows_to_train(groups, advantages, objective)
    ref_logprobs, old_logprobs = dict[int, Tensor](), dict[int, Tensor]()  # by batch; every pass cuts the same ones
    losses = []
    if reference and objective.beta:
        with torch.no_grad():
            for i, (states, tokens) in enumerate(reference.micro_batches(rows, budget)):
                ref_logprobs[i] = reference.loss(states, tokens, objective).logprobs
    for _ in range(updates):
        for i, (states, tokens) in enumerate(policy.micro_batches(rows, budget)):
            tokens = tokens._replace(old_logprobs=old_logprobs.get(i), ref_logprobs=ref_logprobs.get(i))
            losses.append(_backward(policy.loss(states, tokens, objective, int(num_tokens))))
            old_logprobs.setdefault(i, losses[-1].logprobs)
        optimizer.step()
        optimizer.zero_grad()
    return _statistics(losses, updates, trained / max(num_tokens, 1))


def rows_to_train(groups: Sequence[Group], advantages: Tensor, objective: Objective) -> list[Row]:
    rows = []
    for group, scores in zip(groups, advantages.tolist(), strict=True):
        if objective.beta or any(scores):  # with no KL term, a tied group has no gradient at all
            rows += [Row(group.prompt, *pair) for pair in zip(group.completions, scores, strict=True)]
    return rows


def count_tokens(groups: Sequence[Group], advantages: Tensor, objective: Objective) -> tuple[int, int]:
    """The completions' tokens, over which the loss is a mean, and how many of them are trained on."""
    trained = sum(len(row.completion) for row in rows_to_train(groups, advantages, objective))
    return sum(len(completion) for group in groups for completion in group.completions), trained


def _backward(out: grpo_loss.Loss) -> grpo_loss.Loss:
    out.loss.backward()
    return out._replace(loss=out.loss.detach())


def _statistics(losses: list[grpo_loss.Loss], updates: int, trained_share: float) -> dict[str, float]:
    names = "loss", "kl", "entropy", "clip_share"
    means = {name: float(sum(getattr(loss, name) for loss in losses)) / updates for name in names}
    return means | {"entropy": means["entropy"] / (trained_share or 1)}


# ---- The model


class LanguageModel:
    """A Hugging Face causal LM with its tokenizer. cooper_rl/fast.py has a faster subclass."""

    def __init__(self, model: Any, tokenizer: Any, dtype: torch.dtype = torch.float32) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer
        self.dtype = dtype  # of its matmuls. Trained weights stay fp32: in bf16 most updates of 1e-6 round to nothing
        self.prompting = Prompting()
        listed = model.generation_config.eos_token_id
        self.stop_ids = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
        special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.control_tokens = {i: token for i, token in special.items() if token not in ("<think>", "</think>")}
        self.unspoken = self.stop_ids | {i for i, token in self.control_tokens.items() if token not in MARKERS}
        self.vocabulary = len(tokenizer)  # the lm_head is often wider
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        self.cache_keyword = "cache" if takes_cache else "past_key_values"  # renamed in transformers 5.27
        self.plain_head = has_plain_head(self)
        check_decoding(self, lambda prompts: Decoder(self, prompts))

    @classmethod
    def load(cls, name: str, dtype: torch.dtype = torch.float32, weights: torch.dtype = torch.float32) -> Self:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=weights)
        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # we never read these settings, but save_pretrained would refuse them
            model.generation_config = transformers.GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return cls(model.to(device), transformers.AutoTokenizer.from_pretrained(name), dtype)

    def encode(self, question: str, system: str = "") -> list[int]:
        """The prompt's tokens. `system` is the problem's own system turn, which follows the common one."""
        system = self.defuse(f"{self.prompting.system_prompt}\n\n{system}".strip())
        text = self.prompting.prompt_template.replace("{question}", self.defuse(question))
        if not (self.tokenizer.chat_template and self.prompting.chat_template):
            return self.tokenizer.encode(f"{system}\n\n{text}" if system else text)
        turns = [("system", system)] * bool(system) + [("user", self.defuse(text))]
        in_parts = "¿" not in self.chat([("user", "¿")], False)  # some vision templates drop a plain string
        return self.tokenizer.encode(self.chat(turns, in_parts), add_special_tokens=False)  # it has written any BOS

    def chat(self, turns: list[tuple[str, str]], in_parts: bool) -> str:
        chat = [{"role": role, "content": [{"type": "text", "text": t}] if in_parts else t} for role, t in turns]
        options = {} if self.prompting.thinking else {"enable_thinking": False}
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template refuses the prompt ({error}): try --prompt-template alone") from None

    def defuse(self, text: str) -> str:
        """Break up each control token that the text spells out, so that it is encoded as text."""
        for token in self.control_tokens.values():
            text = text.replace(token, f"{token[0]} {token[1:]}") if token in text else text
        return text

    def fits(self, question: str, new_tokens: int, system: str = "") -> bool:
        return len(self.encode(question, system)) + new_tokens <= self.context

    def spell(self, ids: list[int]) -> str:
        return self.tokenizer.decode([i for i in ids if i < self.vocabulary])

    def decode(self, ids: list[int]) -> str:
        """A completion's text, without control tokens, up to any stop text."""
        text = self.spell([i for i in ids if i not in self.unspoken])
        for stop in self.prompting.stop:
            before, found, _ = text.partition(stop)
            text = before + found if stop.startswith("</") else before  # a closing tag belongs to the answer
        return text.strip()

    def has_stopped(self, ids: list[int]) -> bool:
        text = self.spell(ids) if self.prompting.stop else ""
        return not self.stop_ids.isdisjoint(ids) or any(stop in text for stop in self.prompting.stop)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def tensor(self, values: Sequence[Any], dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self.model.device, non_blocking=True)

    def pad(self, rows: Sequence[list[int]], left: bool = False) -> tuple[Tensor, Tensor]:
        """Token ids and their mask, both [rows, longest]. The mask comes from lengths, never from ids."""
        width = max(1, *map(len, rows))

        def padded(row: list[int]) -> list[int]:
            return [0] * (width - len(row)) + row if left else row + [0] * (width - len(row))

        return self.tensor([padded(row) for row in rows]), self.tensor([padded([1] * len(row)) for row in rows])

    def inputs(self, ids: Tensor, mask: Tensor, cache: Any = None) -> dict[str, Any]:
        """Arguments for a forward pass over `ids` [B, T]. `mask` [B, cached + T] also covers the cache."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]  # padding takes no position
        cached = {self.cache_keyword: cache, "use_cache": cache is not None}
        return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **cached}

    def logits(self, row: Row) -> Tensor:
        """[T, V], for each token of the completion, from the model's own forward pass."""
        with self.autocast():
            logits = self.model(self.tensor([row.prompt + row.completion]), use_cache=False).logits[0]
        return logits[len(row.prompt) - 1 : -1]  # each position predicts the next token

    def tokens(self, rows: Sequence[Row]) -> Tokens:
        targets = self.tensor([token for row in rows for token in row.completion])
        completions = self.tensor([i for i, row in enumerate(rows) for _ in row.completion])
        advantages = self.tensor([row.advantage for row in rows], torch.float)[completions]
        return Tokens(targets, advantages, completions=completions)

    def micro_batches(self, rows: Sequence[Row], budget: int) -> Iterator[tuple[Tensor, Tokens]]:
        """The completions' states and tokens, in batches. Call backward on each before taking the next."""
        for batch in progress(by_length([len(row.prompt) + len(row.completion) - 1 for row in rows], budget)):
            some = [rows[i] for i in batch]
            yield self.states(some), self.tokens(some)

    def states(self, rows: Sequence[Row], cache: Any = None, cache_mask: Tensor | None = None) -> Tensor:
        """[N, H]: the hidden state before each completion token. Logits [N, V] if the head is not plain."""
        ids, mask = self.pad([row.prompt + row.completion[:-1] for row in rows])  # [B, T]
        mask = mask if cache_mask is None else torch.cat([cache_mask, mask], 1)
        model = self.model.base_model if self.plain_head else self.model
        with self.autocast():
            states = model(**self.inputs(ids, mask, cache))[0]  # [B, T, H]
        starts = [b * ids.shape[1] + len(row.prompt) - 1 for b, row in enumerate(rows)]  # among the B * T states
        places = [start + t for start, row in zip(starts, rows, strict=True) for t in range(len(row.completion))]
        return states.flatten(0, 1).index_select(0, self.tensor(places)).to(self.dtype)

    def loss(self, states: Tensor, tokens: Tokens, objective: Objective, count: int | None = None) -> grpo_loss.Loss:
        if self.plain_head:
            return grpo_loss.grpo_loss(states, self.model.get_output_embeddings().weight, tokens, objective, count)
        return grpo_loss.unfused_loss(states, tokens, objective, count)

    def decoders(self, prompts: list[list[int]], sampling: Sampling) -> Iterator["Decoder"]:
        for start in progress(range(0, len(prompts), sampling.batch), "batches"):
            yield Decoder(self, prompts[start : start + sampling.batch])


def by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Indices, longest first, grouped so that a padded group holds at most `budget` tokens (or one row).

    >>> by_length([2, 9, 3, 4], budget=10)
    [[1], [3, 2], [0]]
    """
    batches: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > budget:
            batches.append([])
        batches[-1].append(i)
    return batches


@torch.no_grad()
def has_plain_head(lm: LanguageModel) -> bool:
    """Are the logits just hidden @ weight.T? Configs name caps and scales in many ways, so we try it."""
    head = lm.model.get_output_embeddings()
    seen: list[Tensor] = []

    def magnify(_module: Any, _inputs: Any, output: Any) -> None:
        seen.append(output[0].mul_(1000))  # a soft cap shows only on large logits

    with lm.model.base_model.register_forward_hook(magnify), lm.autocast():
        logits = lm.model(lm.tensor([[1, 2, 3]])).logits
        if not seen or getattr(head, "bias", None) is not None or seen[0].shape[-1] != head.weight.shape[1]:
            return False
        expected = seen[0] @ head.weight.T
    return bool((logits - expected).abs().max() <= 0.01 * expected.abs().max())


# ---- Sampling


class Decoder:
    """A batch of rows that grow by a token at a time, on a KV cache."""

    def __init__(self, lm: LanguageModel, prompts: list[list[int]], cache: Any = None) -> None:
        """Run each distinct prompt once, then fan its cache out to the rows that share it."""
        self.lm, self.cache = lm, transformers.DynamicCache(config=lm.model.config) if cache is None else cache
        distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        ids, self.mask = lm.pad([list(prompt) for prompt in distinct], left=True)  # [prompts, T]
        logits = lm.model(**lm.inputs(ids, self.mask, self.cache), logits_to_keep=1).logits[:, -1]
        owners = lm.tensor([distinct[tuple(prompt)] for prompt in prompts])  # [B]
        self.logits = logits[owners]  # [B, V], for the first token
        self.keep(owners)

    def worth_shrinking(self, share_going_on: float) -> bool:
        return share_going_on < 1

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def step(self, token: Tensor) -> Tensor:
        """The logits [B, V] that follow `token` [B]."""
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self.lm.model(**self.lm.inputs(token[:, None], self.mask, self.cache)).logits[:, -1]


@torch.no_grad()
def check_decoding(lm: LanguageModel, start: Callable[[list[list[int]]], Decoder]) -> None:
    """Raise unless three steps on prompts of unequal length give the logits that training will see."""
    ids = lm.tokenizer.encode("What is 1 + 2 + 3 ? It is 6 , since 1 + 2 is 3 .")
    rows = [ids[:6], ids[:12]]
    decoder = start([row[:-3] for row in rows])
    for t in -3, -2, -1:
        logits = decoder.step(lm.tensor([row[t] for row in rows]))
    plain = torch.stack([lm.model(lm.tensor([row])).logits[0, -1] for row in rows]).float()
    error = ((logits - plain).std() / plain.std()).item()
    if error > (1e-3 if logits.dtype == torch.float32 else 0.15):
        raise ValueError(f"decoding with its cache gives logits {error:.1%} away from the plain forward pass")


@torch.no_grad()
def sample(lm: LanguageModel, prompts: list[list[int]], sampling: Sampling, seed: int) -> list[list[int]]:
    """One completion per prompt, stop token included. The checkpoint's sampling settings are ignored."""
    generator = torch.Generator(lm.model.device).manual_seed(seed)
    finish = functools.partial(decode_rows, sampling=sampling, generator=generator)
    with lm.autocast():  # one block, so that weights are cast once and a captured graph sees today's
        return [row for rows in map(finish, lm.decoders(prompts, sampling)) for row in rows]  # one cache at a time


def decode_rows(decoder: Decoder, sampling: Sampling, generator: torch.Generator) -> list[list[int]]:
    """Draw until every row has stopped. A row may run on past its stop, and is cut there afterwards."""
    lm, logits = decoder.lm, decoder.logits  # [B, V]
    completions: list[list[int]] = [[] for _ in logits]
    live = completions  # those still in the batch
    unseen: list[Tensor] = []  # tokens that the host has not fetched yet
    for length in progress(range(1, sampling.max_new_tokens + 1), "tokens"):
        token = draw(logits, sampling, generator)  # [B]
        unseen.append(token)
        if length % SYNC_EVERY == 0 or length == sampling.max_new_tokens:
            if logits.isnan().any():
                raise FloatingPointError("the model's logits are NaN: its weights are damaged, or training diverged")
            for completion, tokens in zip(live, torch.stack(unseen, 1).tolist(), strict=True):
                completion += tokens
            unseen = []
            going_on = [i for i, completion in enumerate(live) if not lm.has_stopped(completion)]
            if not going_on or length == sampling.max_new_tokens:
                break
            if decoder.worth_shrinking(len(going_on) / len(live)):
                rows = lm.tensor(going_on)
                decoder.keep(rows)
                live, token = [live[i] for i in going_on], token[rows]
        logits = decoder.step(token)
    return [_until_stop(lm, completion) for completion in completions]


def _until_stop(lm: LanguageModel, ids: list[int]) -> list[int]:
    """The shortest start of `ids` that has stopped, or else all of them."""
    return ids[: bisect.bisect_left(range(len(ids)), True, key=lambda n: lm.has_stopped(ids[:n]))]


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """One token per row of `logits` [B, V], by inverting the cumulative distribution."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    probs, order = (logits.float() / sampling.temperature).softmax(-1), None
    if sampling.top_p < 1:
        top = probs.topk(min(LIKELIEST, probs.shape[1]))  # far cheaper than sorting them all
        probs, order = top if (top.values.sum(-1) >= sampling.top_p).all() else probs.sort(descending=True)
        probs = probs.masked_fill(probs.cumsum(-1) - probs >= sampling.top_p, 0)
    cumulative = probs.cumsum(-1)
    uniform = 1 - torch.rand(len(probs), 1, device=probs.device, generator=generator)  # in (0, 1]
    picked = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=probs.shape[1] - 1)
    return (picked if order is None else order.gather(1, picked))[:, 0]


if __name__ == "__main__":
    print(__doc__)
