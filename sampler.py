"""A language model, and drawing completions from it fast.

`rollout` gives each question a group of completions. A prompt runs once for its whole group, and rows that
have finished leave the batch. How a token is decoded is up to the engine; see decoding.py:

    loop         one ordinary forward pass per token
    graph        a step of fixed shape, which a GPU replays as a CUDA graph; the default there

Models stay in eval mode throughout, so dropout never makes the ratio or the KL noisy.
"""

import bisect
import copy
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import torch
import transformers
from torch import Tensor

import decoding
import runtime

ENGINES = "loop", "continuous", "graph"  # "continuous" means this device's default
SYNC_EVERY = 8  # tokens between looks at which rows have finished; each look waits for the GPU

_ROW_TOKENS, _ROW_PROMPT_TOKENS = 1024, 128  # a batch of longer rows holds fewer than `Sampling.batch`
_LIKELIEST = 1024  # tokens among which the nucleus of top-p nearly always lies


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 512
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    batch: int = 256  # most completions in flight, which bounds the KV cache
    engine: str = "graph" if torch.cuda.is_available() else "loop"


@dataclass(frozen=True)
class Prompting:
    """How a question becomes a prompt, and where a completion ends."""

    system_prompt: str = ""
    prompt_template: str = "{question}"
    stop: Sequence[str] = ()
    chat_template: bool = True  # if the tokenizer has one
    thinking: bool = True  # False asks a reasoning model to answer at once

    @classmethod
    def of(cls, settings: Any) -> "Prompting":
        return cls(settings.system_prompt, settings.prompt_template, settings.stop or (), settings.chat_template)


@dataclass
class Group:
    """One prompt and the completions sampled for it. What stopped one is in `completions`, not in `texts`."""

    prompt: list[int]
    completions: list[list[int]]
    texts: list[str]
    finished: list[bool]  # False where max_new_tokens cut the completion off


class LanguageModel:
    """A Hugging Face causal LM with its tokenizer."""

    def __init__(self, model: Any, tokenizer: Any, recompute: bool = False) -> None:
        self.model = model.to(runtime.device()).eval()
        self.tokenizer = tokenizer
        self.dtype = runtime.chosen_dtype  # of its matmuls; None is the device's own
        self.prompting = Prompting()
        listed = model.generation_config.eos_token_id
        self.stop_ids = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
        self.control_tokens = runtime.control_tokens(tokenizer)
        self.vocabulary = len(tokenizer)  # the lm_head is often wider
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        self.cache_keyword = "cache" if takes_cache else "past_key_values"  # renamed in transformers 5.27
        self.plain_head = has_plain_head(model)
        self.graph_works: bool | None = None  # found out on first use
        self.recompute = recompute
        if recompute:
            runtime.checkpoint_activations(model)

    @classmethod
    def load(cls, name: str, dtype: torch.dtype = torch.float32, recompute: bool = False) -> "LanguageModel":
        model = runtime.pretrained(transformers.AutoModelForCausalLM, name, dtype=dtype)
        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # we never read these settings, but save_pretrained would refuse them
            model.generation_config = transformers.GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
        return cls(model, runtime.pretrained(transformers.AutoTokenizer, name), recompute)

    def with_adapters(self, rank: int, recompute: bool = False) -> "LanguageModel":
        """This model plus LoRA. The two share their frozen weights, so `self` is the copy with its adapters off."""
        shared = {id(p): p for p in self.model.parameters()}
        model = copy.deepcopy(self.model, memo=shared)
        runtime.add_adapters(model, rank)
        return LanguageModel(model, self.tokenizer, recompute)

    def encode(self, question: str, system: str = "") -> list[int]:
        """The prompt's tokens. `system` is the problem's own system turn, which follows the common one."""
        prompting = self.prompting
        system = runtime.defuse(f"{prompting.system_prompt}\n\n{system}".strip(), self.control_tokens)
        text = prompting.prompt_template.replace("{question}", runtime.defuse(question, self.control_tokens))
        if not (self.tokenizer.chat_template and prompting.chat_template):
            return self.tokenizer.encode(f"{system}\n\n{text}" if system else text)
        chat = [{"role": "system", "content": system}] if system else []
        chat.append({"role": "user", "content": runtime.defuse(text, self.control_tokens)})
        options = {} if prompting.thinking else {"enable_thinking": False}
        try:
            text = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template refuses the prompt ({error}): try --prompt-template alone") from None
        return self.tokenizer.encode(text, add_special_tokens=False)  # the template has written any BOS

    def fits(self, question: str, new_tokens: int, system: str = "") -> bool:
        return len(self.encode(question, system)) + new_tokens <= self.context

    def spell(self, ids: list[int]) -> str:
        return self.tokenizer.decode([i for i in ids if i < self.vocabulary])

    def decode(self, ids: list[int]) -> str:
        """A completion's text, without control tokens, up to any stop text."""
        text = self.spell([i for i in ids if i not in self.stop_ids and i not in self.control_tokens])
        for stop in self.prompting.stop:
            before, found, _ = text.partition(stop)
            text = before + found if stop.startswith("</") else before  # a closing tag belongs to the answer
        return text.strip()

    def has_stopped(self, ids: list[int]) -> bool:
        if not self.stop_ids.isdisjoint(ids):
            return True
        text = self.spell(ids) if self.prompting.stop else ""
        return any(stop in text for stop in self.prompting.stop)

    def until_stop(self, ids: list[int]) -> list[int]:
        """The shortest start of `ids` that has stopped, or else all of them."""
        length = bisect.bisect_left(range(len(ids)), True, key=lambda n: self.has_stopped(ids[:n]))
        return ids[:length]

    def inputs(self, ids: Tensor, mask: Tensor, cache: Any) -> dict[str, Any]:
        """Arguments for a forward pass over `ids` [B, T]. `mask` [B, cached + T] also covers the cache."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]  # padding takes no position
        cached = {self.cache_keyword: cache, "use_cache": cache is not None}
        return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **cached}


@torch.no_grad()
def has_plain_head(model: Any) -> bool:
    """Are the logits just hidden @ weight.T? Configs name caps and scales in many ways, so we try it."""
    head = model.get_output_embeddings()
    seen: list[Tensor] = []

    def magnify(_module: Any, _inputs: Any, output: Any) -> None:
        seen.append(output[0].mul_(1000))  # a soft cap shows only on large logits

    with model.base_model.register_forward_hook(magnify), runtime.autocast():
        logits = model(runtime.tensor([[1, 2, 3]])).logits
        if not seen or getattr(head, "bias", None) is not None or seen[0].shape[-1] != head.weight.shape[1]:
            return False
        expected = seen[0] @ head.weight.T
    return bool((logits - expected).abs().max() <= 0.01 * expected.abs().max())


# ---- Sampling


def rollout(
    lm: LanguageModel, questions: Sequence[str], size: int, sampling: Sampling, seed: int, systems: Sequence[str] = ()
) -> list[Group]:
    """Sample `size` completions for each question."""
    prompts = list(map(lm.encode, questions, systems or [""] * len(questions)))
    if not prompts:
        return []
    longest = max(map(len, prompts))
    if longest + sampling.max_new_tokens > lm.context:
        raise ValueError(f"a prompt of {longest} tokens overruns the context of {lm.context}: lower --max-new-tokens")
    sampled = sample(lm, [prompt for prompt in prompts for _ in range(size)], sampling, seed)
    groups = []
    for i, prompt in enumerate(prompts):
        rows = sampled[i * size : (i + 1) * size]
        opening = "<think>" if lm.spell(prompt[-8:]).rstrip().endswith("<think>") else ""  # so that it is not graded
        texts = [opening + lm.decode(row) for row in rows]
        groups.append(Group(prompt, rows, texts, [lm.has_stopped(row) for row in rows]))
    return groups


@torch.no_grad()
@runtime.if_out_of_memory("lower --sample-batch or --max-new-tokens")
def sample(lm: LanguageModel, prompts: list[list[int]], sampling: Sampling, seed: int) -> list[list[int]]:
    """One completion per prompt, stop token included. The checkpoint's sampling settings are ignored."""
    generator = torch.Generator(runtime.device()).manual_seed(seed)
    completions = []
    with runtime.autocast(lm.dtype):  # one block, so that weights are cast once and a captured graph sees today's
        for batch in runtime.progress(_batches(prompts, sampling), "batches", leave=False, delay=10):
            completions += sample_batch(lm, batch, sampling, generator)
    return completions


sample_continuous = sample


def _batches(prompts: list[list[int]], sampling: Sampling) -> list[list[list[int]]]:
    """Cut the rows so that neither a batch's cache, nor the one pass over its distinct prompts, grows without bound."""
    batches: list[list[list[int]]] = []
    rows = distinct = width = 0
    for prompt in prompts:
        rows += 1
        distinct += not batches or prompt != batches[-1][-1]
        width = max(width, len(prompt))
        cache_fits = rows * (width + sampling.max_new_tokens) <= sampling.batch * _ROW_TOKENS
        prompts_fit = distinct * width <= sampling.batch * _ROW_PROMPT_TOKENS
        if not (batches and rows <= sampling.batch and cache_fits and prompts_fit):
            batches.append([])
            rows, distinct, width = 1, 1, len(prompt)
        batches[-1].append(prompt)
    return batches


def sample_batch(
    lm: LanguageModel, prompts: list[list[int]], sampling: Sampling, generator: torch.Generator
) -> list[list[int]]:
    """Decode with the graph if it is wanted and has proved itself on this model, and else with the loop."""
    engine = Sampling.engine if sampling.engine == "continuous" else sampling.engine
    if engine == "graph" and lm.graph_works is not False:
        try:
            if lm.graph_works is None:
                decoding.check_graph(lm, prompts)
                lm.graph_works = True
            return decode_rows(decoding.Graph(lm, prompts, sampling.max_new_tokens), sampling, generator)
        except (torch.OutOfMemoryError, FloatingPointError):
            raise
        except Exception as error:  # models and drivers fail in many ways, and the loop needs neither trick
            cause = runtime.first_line(error)
            print(f"note: on rank {runtime.rank()}, --sampler graph gives way to the loop: {cause}", file=sys.stderr)
            lm.graph_works = False
    return decode_rows(decoding.Loop(lm, prompts), sampling, generator)


def decode_rows(decoder: decoding.Loop, sampling: Sampling, generator: torch.Generator) -> list[list[int]]:
    """Draw until every row has stopped. A row may run on past its stop, and is cut there afterwards."""
    lm, logits = decoder.lm, decoder.logits  # [B, V]
    completions: list[list[int]] = [[] for _ in logits]
    live = completions  # those still in the batch
    unseen: list[Tensor] = []  # tokens that the host has not fetched yet
    for length in runtime.progress(range(1, sampling.max_new_tokens + 1), "tokens", leave=False, delay=10):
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
                rows = runtime.tensor(going_on)
                decoder.keep(rows)
                live, token = [live[i] for i in going_on], token[rows]
        logits = decoder.step(token)
    return [lm.until_stop(completion) for completion in completions]


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """One token per row of `logits` [B, V], by inverting the cumulative distribution."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    probs, order = (logits.float() / sampling.temperature).softmax(-1), None
    if sampling.top_p < 1:
        top = probs.topk(min(_LIKELIEST, probs.shape[1]))  # far cheaper than sorting them all
        probs, order = top if (top.values.sum(-1) >= sampling.top_p).all() else probs.sort(descending=True)
        probs = probs.masked_fill(probs.cumsum(-1) - probs >= sampling.top_p, 0)
    cumulative = probs.cumsum(-1)
    uniform = 1 - torch.rand(len(probs), 1, device=probs.device, generator=generator)  # in (0, 1]
    picked = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=probs.shape[1] - 1)
    return (picked if order is None else order.gather(1, picked))[:, 0]
