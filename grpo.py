"""Stage 1 of Cooper: GRPO, group relative policy optimization.

    1. `rollout` samples a group of completions for each question. The caller gives each completion a reward.
    2. `group_advantages`:  advantage = (reward - group mean) / group standard deviation
    3. `update_policy`:     loss = token mean of  -clipped(ratio * advantage) + beta * KL(policy || ref_policy)

The loss of one token is `token_loss` in kernels/grpo_loss.py, the only other file that a copy of this one needs.
Read `plain_update` first: it trains on one completion at a time. `update_policy` computes the same gradient faster.
Models stay in eval mode, so that dropout adds no noise to the ratio or the KL term.

Shapes: B sequences in a batch, T tokens in a sequence, N completion tokens in all, hidden size H, vocabulary size V.

This file is a library: cooper.py trains with it, and docs/copying.md shows one update on its own.
"""

import bisect
import functools
import importlib.util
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

# transformers owns the import name `kernels`, so kernels/grpo_loss.py is imported by its path, as `grpo_loss`.
_KERNEL = Path(__file__).resolve().parent / "kernels" / "grpo_loss.py"
if _KERNEL.exists() and "grpo_loss" not in sys.modules:
    _spec: Any = importlib.util.spec_from_file_location("grpo_loss", _KERNEL)
    sys.modules["grpo_loss"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["grpo_loss"])
import grpo_loss  # noqa: E402
from grpo_loss import Objective, Tokens  # noqa: E402


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 512
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    batch: int = 256  # the most completions that are sampled at once, which bounds the KV cache


@dataclass
class Group:
    """One prompt and the completions sampled for it."""

    prompt: list[int]
    completions: list[list[int]]  # token ids, with the stop token
    texts: list[str]  # the decoded text, without the stop token
    finished: list[bool]  # False where max_new_tokens cut the completion off


class Sample(NamedTuple):
    """One completion to train on."""

    prompt: list[int]
    completion: list[int]
    advantage: float


class PromptError(ValueError):
    """The model cannot take this prompt."""


# ---- The method


def rollout(
    lm: "LanguageModel", questions: Sequence[str], size: int, sampling: Sampling, seed: int, systems: Sequence[str] = ()
) -> list[Group]:
    """Sample `size` completions for each question. `systems` may give each question a system turn of its own."""
    prompts = list(map(lm.encode, questions, systems or [""] * len(questions)))
    longest = max(map(len, prompts), default=0)
    if longest + sampling.max_new_tokens > lm.context:
        raise PromptError(f"a prompt of {longest} tokens overruns the context of {lm.context}: lower --max-new-tokens")
    sampled = generate(lm, [prompt for prompt in prompts for _ in range(size)], sampling, seed)
    groups = []
    for i, prompt in enumerate(prompts):
        completions = sampled[i * size : (i + 1) * size]
        opening = lm.reasoning_opened_by(prompt)
        texts = [opening + lm.decode(ids) for ids in completions]
        groups.append(Group(prompt, completions, texts, [lm.has_stopped(ids) for ids in completions]))
    return groups


def group_advantages(rewards: Tensor, std_floor: float = 0.0) -> Tensor:
    """Normalise rewards [questions, group] within each group.

    >>> group_advantages(torch.tensor([[1.0, 0.0, 0.0, 0.0], [0.35, 0.35, 0.35, 0.35]])).tolist()
    [[1.5, -0.5, -0.5, -0.5], [0.0, 0.0, 0.0, 0.0]]
    """
    shifted = rewards.double() - rewards[:, :1]  # makes equal rewards exactly 0, whereas their mean may be rounded
    centred = shifted - shifted.mean(1, keepdim=True)
    std = (centred.square().sum(1, keepdim=True) / (rewards.shape[1] - 1)).sqrt()  # [questions, 1]
    # 1e-6 avoids dividing by 0. Ours: a larger std floor keeps tiny reward gaps from becoming full-size advantages.
    return (centred / std.clamp(min=max(std_floor, 1e-6))).float()


def plain_update(
    policy: "LanguageModel",
    ref_policy: "LanguageModel | None",  # the frozen starting policy; may be None if beta is 0
    optimizer: Any,  # any torch optimizer
    groups: Sequence[Group],
    advantages: Tensor,  # [questions, group]
    objective: Objective,
    updates: int = 1,
    counts: Sequence[float] = (),  # on several processes, the sum of their `count_tokens`
) -> dict[str, float]:
    """Take `updates` optimizer steps, with one completion in each forward pass. Returns the loss and statistics."""
    _check_ref_policy(ref_policy, objective)
    num_tokens, trained_tokens = counts or count_tokens(groups, advantages, objective)
    old_logprobs: dict[int, Tensor] = {}  # by sample
    losses = []
    for _ in range(updates):
        for i, sample in enumerate(samples_to_train(groups, advantages, objective)):
            tokens = policy.tokens([sample])._replace(old_logprobs=old_logprobs.get(i))
            if ref_policy and objective.beta:
                with torch.no_grad():
                    ref_logprobs = grpo_loss.unfused_loss(ref_policy.logits(sample), tokens, objective).logprobs
                tokens = tokens._replace(ref_logprobs=ref_logprobs)
            result = grpo_loss.unfused_loss(policy.logits(sample), tokens, objective, int(num_tokens))
            losses.append(_backward(result))
            old_logprobs.setdefault(i, result.logprobs)  # the first pass is on-policy, so it gives the old logprobs
        optimizer.step()
        optimizer.zero_grad()
    return _statistics(losses, updates, trained_tokens / max(num_tokens, 1))


def update_policy(
    policy: "LanguageModel",
    ref_policy: "LanguageModel | None",
    optimizer: Any,
    groups: Sequence[Group],
    advantages: Tensor,
    objective: Objective,
    budget: int,  # tokens per micro-batch
    updates: int = 1,
    counts: Sequence[float] = (),
) -> dict[str, float]:
    """`plain_update` in micro-batches, with the fused loss, which never holds all the logits."""
    _check_ref_policy(ref_policy, objective)
    num_tokens, trained_tokens = counts or count_tokens(groups, advantages, objective)
    samples = samples_to_train(groups, advantages, objective)
    ref_logprobs: dict[int, Tensor] = {}  # by micro-batch; every pass forms the same micro-batches
    old_logprobs: dict[int, Tensor] = {}
    losses = []
    if ref_policy and objective.beta:
        with torch.no_grad():
            for i, (outputs, tokens) in enumerate(ref_policy.micro_batches(samples, budget)):
                ref_logprobs[i] = ref_policy.loss(outputs, tokens, objective).logprobs
    for _ in range(updates):
        for i, (outputs, tokens) in enumerate(policy.micro_batches(samples, budget)):
            tokens = tokens._replace(old_logprobs=old_logprobs.get(i), ref_logprobs=ref_logprobs.get(i))
            losses.append(_backward(policy.loss(outputs, tokens, objective, int(num_tokens))))
            old_logprobs.setdefault(i, losses[-1].logprobs)
        optimizer.step()
        optimizer.zero_grad()
    return _statistics(losses, updates, trained_tokens / max(num_tokens, 1))


def samples_to_train(groups: Sequence[Group], advantages: Tensor, objective: Objective) -> list[Sample]:
    samples = []
    for group, values in zip(groups, advantages.tolist(), strict=True):
        if objective.beta or any(values):  # with no KL term, a group of equal rewards has no gradient
            samples += [Sample(group.prompt, *pair) for pair in zip(group.completions, values, strict=True)]
    return samples


def count_tokens(groups: Sequence[Group], advantages: Tensor, objective: Objective) -> tuple[int, int]:
    """The number of completion tokens, by which the loss is divided, and the number that are trained on."""
    total = sum(len(completion) for group in groups for completion in group.completions)
    trained = sum(len(sample.completion) for sample in samples_to_train(groups, advantages, objective))
    return total, trained


def _check_ref_policy(ref_policy: "LanguageModel | None", objective: Objective) -> None:
    if objective.beta and ref_policy is None:
        raise ValueError(f"beta is {objective.beta}, so the KL term needs a ref_policy: pass one, or Objective(beta=0)")


def _backward(result: grpo_loss.Loss) -> grpo_loss.Loss:
    result.loss.backward()
    return result._replace(loss=result.loss.detach())


def _statistics(losses: list[grpo_loss.Loss], updates: int, trained_share: float) -> dict[str, float]:
    """Means per token. On several processes, the caller sums what each process returns."""
    names = "loss", "kl", "entropy", "clip_share"
    means = {name: float(sum(getattr(loss, name) for loss in losses)) / updates for name in names}
    means["entropy"] /= trained_share or 1  # skipped groups have no entropy, so they must not count as 0
    return means


# ---- The model

# Special tokens that mark reasoning: Mistral's, Gemma 4's and gpt-oss's. They stay in the decoded text, so that
# the verifier and the reward model can leave the reasoning out.
REASONING_MARKERS = "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<|channel|>", "<|message|>"
# A prompt that ends by opening the reasoning, as in "...assistant\n<think>\n".
OPEN_REASONING = re.compile(r"(<think>|\[THINK\]|<\|channel>\s*thought|<\|channel\|>\s*analysis\s*<\|message\|>)\s*\Z")

# A progress bar that appears only after 10 seconds, and only on the first process.
progress = functools.partial(tqdm, leave=False, delay=10, mininterval=5, disable=os.environ.get("RANK", "0") != "0")


@dataclass(frozen=True)
class Prompting:
    """How a question becomes a prompt, and where a completion ends."""

    system_prompt: str = ""
    prompt_template: str = "{question}"
    stop: Sequence[str] = ()
    chat_template: bool = True  # if the tokenizer has one
    thinking: bool = True  # False asks a reasoning model to answer at once


class LanguageModel:
    """A Hugging Face causal LM with its tokenizer. The command line runs a faster subclass, `FastModel`."""

    def __init__(self, model: Any, tokenizer: Any, dtype: torch.dtype = torch.float32) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer
        # The dtype of matmuls. Trained weights stay in fp32, since bf16 would round most updates of 1e-6 to nothing.
        self.dtype = dtype
        self.prompting = Prompting()

        listed = model.generation_config.eos_token_id
        self.stop_ids = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
        special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.control_tokens = {i: token for i, token in special.items() if token not in ("<think>", "</think>")}
        self.skipped_ids = self.stop_ids | {
            i for i, token in self.control_tokens.items() if token not in REASONING_MARKERS
        }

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
        except ValueError:  # sampling here ignores these settings, but save_pretrained would refuse invalid ones
            model.generation_config = transformers.GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return cls(model.to(device), transformers.AutoTokenizer.from_pretrained(name), dtype)

    def encode(self, question: str, system: str = "") -> list[int]:
        """The prompt's tokens. `system` is the problem's own system turn, which follows the common one."""
        system = self.escape_special_tokens(f"{self.prompting.system_prompt}\n\n{system}".strip())
        text = self.prompting.prompt_template.replace("{question}", self.escape_special_tokens(question))
        if not (self.tokenizer.chat_template and self.prompting.chat_template):
            return self.tokenizer.encode(f"{system}\n\n{text}" if system else text)
        turns = [("system", system)] if system else []
        turns.append(("user", self.escape_special_tokens(text)))
        # Some vision templates drop a plain string, and want a list of parts. A rare character tests for that.
        in_parts = "¿" not in self.chat([("user", "¿")], in_parts=False)
        return self.tokenizer.encode(self.chat(turns, in_parts), add_special_tokens=False)  # the template adds any BOS

    def chat(self, turns: list[tuple[str, str]], in_parts: bool) -> str:
        """The (role, text) turns under the chat template, followed by the opening of the assistant's turn."""
        chat = [{"role": role, "content": [{"type": "text", "text": t}] if in_parts else t} for role, t in turns]
        options = {} if self.prompting.thinking else {"enable_thinking": False}
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)
        except jinja2.TemplateError as error:
            raise PromptError(f"the chat template refuses the prompt ({error}): try --prompt-template alone") from None

    def escape_special_tokens(self, text: str) -> str:
        """Turn "<eos>" into "< eos>", so that text from a user or a model is never encoded as a control token."""
        for token in self.control_tokens.values():
            if token in text:
                text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def fits(self, question: str, new_tokens: int, system: str = "") -> bool:
        return len(self.encode(question, system)) + new_tokens <= self.context

    def decode_raw(self, ids: list[int]) -> str:
        """The text with its control tokens."""
        return self.tokenizer.decode([i for i in ids if i < self.vocabulary])

    def decode(self, ids: list[int]) -> str:
        """A completion's text, without control tokens, up to any stop text."""
        return cut_at_stop(self.decode_raw([i for i in ids if i not in self.skipped_ids]), self.prompting.stop)

    def reasoning_opened_by(self, prompt: list[int]) -> str:
        """The marker, such as "<think>", with which the chat template opens the reasoning; else ""."""
        return "".join(OPEN_REASONING.findall(self.decode_raw(prompt[-8:])))  # no marker is longer than 8 tokens

    def has_stopped(self, ids: list[int]) -> bool:
        text = self.decode_raw(ids) if self.prompting.stop else ""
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

    def logits(self, sample: Sample) -> Tensor:
        """[T, V], for each token of the completion, from the model's own forward pass."""
        with self.autocast():
            logits = self.model(self.tensor([sample.prompt + sample.completion]), use_cache=False).logits[0]
        return logits[len(sample.prompt) - 1 : -1]  # each position predicts the next token

    def tokens(self, samples: Sequence[Sample]) -> Tokens:
        """The N completion tokens of these samples, one after another, each with its sample's advantage."""
        targets = self.tensor([token for sample in samples for token in sample.completion])
        completions = self.tensor([i for i, sample in enumerate(samples) for _ in sample.completion])
        advantages = self.tensor([sample.advantage for sample in samples], torch.float)[completions]
        return Tokens(targets, advantages, completions=completions)

    def micro_batches(
        self, samples: Sequence[Sample], budget: int, prefixes: Any = None
    ) -> Iterator[tuple[Tensor, Tokens]]:
        """`outputs` and `tokens`, in micro-batches. Call backward on each before taking the next.

        `FastModel` first runs each group's prompt once. It then calls this method on the rest of the samples, with the
        prompts' KV cache as `prefixes`.
        """
        cached = prefixes.width if prefixes else 0
        lengths = [cached + len(sample.prompt) + len(sample.completion) - 1 for sample in samples]
        for batch in progress(by_length(lengths, budget)):
            micro_batch = [samples[i] for i in batch]
            cache, cache_mask = prefixes.cache_for(batch) if cached else (None, None)
            yield self.outputs(micro_batch, cache, cache_mask), self.tokens(micro_batch)

    def outputs(self, samples: Sequence[Sample], cache: Any = None, cache_mask: Tensor | None = None) -> Tensor:
        """What `loss` takes for each completion token: hidden states [N, H] under a plain head, else logits [N, V]."""
        ids, mask = self.pad([sample.prompt + sample.completion[:-1] for sample in samples])  # [B, T]
        mask = mask if cache_mask is None else torch.cat([cache_mask, mask], 1)
        model = self.model.base_model if self.plain_head else self.model
        with self.autocast():
            outputs = model(**self.inputs(ids, mask, cache))[0]  # [B, T, H or V]
        places: list[int] = []  # among the B * T positions, those that predict a completion token
        for b, sample in enumerate(samples):
            first = b * ids.shape[1] + len(sample.prompt) - 1
            places += range(first, first + len(sample.completion))
        return outputs.flatten(0, 1).index_select(0, self.tensor(places)).to(self.dtype)

    def loss(self, outputs: Tensor, tokens: Tokens, objective: Objective, count: int | None = None) -> grpo_loss.Loss:
        """The GRPO loss, summed over these tokens and divided by `count`."""
        if self.plain_head:
            return grpo_loss.grpo_loss(outputs, self.model.get_output_embeddings().weight, tokens, objective, count)
        return grpo_loss.unfused_loss(outputs, tokens, objective, count)

    def decoders(self, prompts: list[list[int]], sampling: Sampling) -> Iterator["Decoder"]:
        """A decoder for each batch of rows. `FastModel` first splits long rows further, and then calls this method."""
        for start in range(0, len(prompts), sampling.batch):
            yield self.new_decoder(prompts[start : start + sampling.batch], sampling)

    def new_decoder(self, prompts: list[list[int]], sampling: Sampling) -> "Decoder":
        """`FastModel` replaces this method, to give the decoder a preallocated cache or a CUDA graph."""
        return Decoder(self, prompts)


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    """The text before any stop text. A closing tag stays, since it belongs to the answer.

    >>> cut_at_stop("Paris. It lies on the Seine.", ["."]), cut_at_stop("<answer>4</answer> Next", ["</answer>"])
    ('Paris', '<answer>4</answer>')
    """
    for stop in stops:
        before, found, _ = text.partition(stop)
        text = before + found if stop.startswith("</") else before
    return text.strip()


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
    """Are the logits just hidden @ weight.T? Configs name soft caps and scales in many ways, so run the model."""
    head = lm.model.get_output_embeddings()
    seen: list[Tensor] = []

    def magnify(_module: Any, _inputs: Any, output: Any) -> None:
        seen.append(output[0].mul_(1000))  # a soft cap shows only on large logits

    with lm.model.base_model.register_forward_hook(magnify), lm.autocast():
        logits = lm.model(lm.tensor([[1, 2, 3]])).logits
        if not seen or getattr(head, "bias", None) is not None or seen[0].shape[-1] != head.weight.shape[1]:
            return False
        expected = seen[0] @ head.weight.T
    return bool((logits - expected).abs().max() <= 0.01 * expected.abs().max())  # 1% allows for bf16


# ---- Sampling

SYNC_EVERY = 8  # tokens between checks for finished rows; each check waits for the GPU
TOP_P_CANDIDATES = 1024  # the likeliest tokens, among which the nucleus of top-p nearly always lies
# How far cached decoding may differ from a plain forward pass, relative to the logits' deviation.
FP32_TOLERANCE = 0.01  # with TF32 matmuls, a healthy model differs by about 0.001
BF16_TOLERANCE = 0.15


class Decoder:
    """A batch of rows that grow by a token at a time, on a KV cache.

    On a GPU, `GraphDecoder` replaces `step` and `worth_shrinking`. With `--sampler loop`, the methods here run.
    """

    def __init__(self, lm: LanguageModel, prompts: list[list[int]], cache: Any = None) -> None:
        """Run each distinct prompt once, then fan its cache out to the rows that share it."""
        self.lm, self.cache = lm, transformers.DynamicCache(config=lm.model.config) if cache is None else cache
        distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        ids, self.mask = lm.pad([list(prompt) for prompt in distinct], left=True)  # [prompts, T]
        logits = lm.model(**lm.inputs(ids, self.mask, self.cache), logits_to_keep=1).logits[:, -1]
        owners = lm.tensor([distinct[tuple(prompt)] for prompt in prompts])  # [B]
        self.logits = logits[owners]  # [B, V], for the first token
        self.keep(owners)

    def worth_shrinking(self, unfinished_share: float) -> bool:
        return unfinished_share < 1

    def keep(self, rows: Tensor) -> None:
        """Make these rows the batch. An index may repeat."""
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def step(self, token: Tensor) -> Tensor:
        """The logits [B, V] that follow `token` [B]."""
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self.lm.model(**self.lm.inputs(token[:, None], self.mask, self.cache)).logits[:, -1]


@torch.no_grad()
def check_decoding(lm: LanguageModel, start: Callable[[list[list[int]]], Decoder]) -> None:
    """A self-check: three decoding steps on prompts of unequal length must give the logits that training sees."""
    ids = lm.tokenizer.encode("What is 1 + 2 + 3 ? It is 6 , since 1 + 2 is 3 .")
    rows = [ids[:6], ids[:12]]
    decoder = start([row[:-3] for row in rows])
    for t in -3, -2, -1:
        logits = decoder.step(lm.tensor([row[t] for row in rows]))
    plain = torch.stack([lm.model(lm.tensor([row])).logits[0, -1] for row in rows]).float()
    error = ((logits - plain).std() / plain.std()).item()
    tolerance = FP32_TOLERANCE if logits.dtype == torch.float32 else BF16_TOLERANCE
    if not error <= tolerance:  # NaN fails too
        raise ValueError(f"decoding with the KV cache gives logits {error:.1%} away from the plain forward pass")


@torch.no_grad()
def generate(lm: LanguageModel, prompts: list[list[int]], sampling: Sampling, seed: int) -> list[list[int]]:
    """One completion per prompt, stop token included. The checkpoint's sampling settings are ignored."""
    generator = torch.Generator(lm.model.device).manual_seed(seed)
    completions = []
    # One autocast block, so that the weights are cast once, and a captured CUDA graph reads the current weights.
    with lm.autocast():
        for decoder in lm.decoders(prompts, sampling):
            completions += decode_rows(decoder, sampling, generator)
            del decoder  # frees its KV cache before the next one is allocated
    return completions


def decode_rows(decoder: Decoder, sampling: Sampling, generator: torch.Generator) -> list[list[int]]:
    """Draw tokens until every row has stopped. A row may run past its stop token, and is cut there afterwards."""
    lm, logits = decoder.lm, decoder.logits  # [B, V]
    completions: list[list[int]] = [[] for _ in logits]
    live = completions  # the completions that are still in the batch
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
            unfinished = [i for i, completion in enumerate(live) if not lm.has_stopped(completion)]
            if not unfinished or length == sampling.max_new_tokens:
                break
            if decoder.worth_shrinking(len(unfinished) / len(live)):
                rows = lm.tensor(unfinished)
                decoder.keep(rows)
                live, token = [live[i] for i in unfinished], token[rows]
        logits = decoder.step(token)
    return [_until_stop(lm, completion) for completion in completions]


def _until_stop(lm: LanguageModel, ids: list[int]) -> list[int]:
    """The shortest prefix of `ids` that has stopped, or else all of `ids`."""
    return ids[: bisect.bisect_left(range(len(ids)), True, key=lambda n: lm.has_stopped(ids[:n]))]


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """One token per row of `logits` [B, V], by inverting the cumulative distribution."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    probs = (logits.float() / sampling.temperature).softmax(-1)  # [B, V]
    order = None  # once `probs` is sorted, the token id of each column
    if sampling.top_p < 1:
        top = probs.topk(min(TOP_P_CANDIDATES, probs.shape[1]))  # far cheaper than sorting the whole vocabulary
        holds_nucleus = (top.values.sum(-1) >= sampling.top_p).all()
        probs, order = top if holds_nucleus else probs.sort(descending=True)
        probs = probs.masked_fill(probs.cumsum(-1) - probs >= sampling.top_p, 0)
    cumulative = probs.cumsum(-1)
    uniform = 1 - torch.rand(len(probs), 1, device=probs.device, generator=generator)  # in (0, 1]
    picked = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=probs.shape[1] - 1)
    return (picked if order is None else order.gather(1, picked))[:, 0]
