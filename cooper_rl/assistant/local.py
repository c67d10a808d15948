"""An assistant that runs in this process."""

import copy
from collections.abc import Sequence

import grpo
from cooper_rl.assistant.rewrites import TEMPERATURE, Assistant, fill, visible
from verify_rm import Example, without_reasoning

OPENING = '"'  # with which the reply to a request for a rewrite is made to start
EXTRA_TOKENS = 8  # that a rewrite may take, beyond one and a half times the length of the longest positive


class LocalModel(Assistant):
    def __init__(self, lm: grpo.LanguageModel, max_new_tokens: int, batch: int) -> None:
        self.lm = copy.copy(lm)  # the same weights with other prompting, since `lm` may be the ref_policy too
        self.lm.prompting = grpo.Prompting(thinking=False)  # Qwen advises against greedy decoding while it thinks
        self.max_new_tokens = min(max_new_tokens, lm.context // 2)
        self.batch = batch

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        sampling = grpo.Sampling(self.max_new_tokens, temperature, batch=self.batch)
        return self._continue(self.lm, list(map(self.lm.encode, prompts)), sampling, seed)

    def ask_for_rewrites(self, positives: Sequence[Example], seed: int) -> list[str | None]:
        """Ours: open a quotation for the model, so that it writes no preamble, and stop where the rewrite ends."""
        texts = [without_reasoning(positive.completion) for positive in positives]
        lm = copy.copy(self.lm)
        closing = [] if any(OPENING in text for text in texts) else [OPENING]
        lm.prompting = grpo.Prompting(stop=[*self.stop, *closing], thinking=False)
        opening = lm.tokenizer.encode(OPENING, add_special_tokens=False)
        prompts = [lm.encode(fill(self.rewrite_prompt, positive)) + opening for positive in positives]
        longest = max(len(lm.tokenizer.encode(text)) for text in texts)
        new_tokens = min(self.max_new_tokens, 3 * longest // 2 + EXTRA_TOKENS)
        return self._continue(lm, prompts, grpo.Sampling(new_tokens, TEMPERATURE, batch=self.batch), seed)

    @staticmethod
    def _continue(
        lm: grpo.LanguageModel, prompts: list[list[int]], sampling: grpo.Sampling, seed: int
    ) -> list[str | None]:
        """The text that follows each prompt, or None for a prompt that leaves it no room."""
        fitting = [i for i, prompt in enumerate(prompts) if len(prompt) + sampling.max_new_tokens <= lm.context]
        replies: list[str | None] = [None] * len(prompts)
        for i, ids in zip(fitting, grpo.sample(lm, [prompts[i] for i in fitting], sampling, seed), strict=True):
            replies[i] = visible(lm.reasoning_opened_by(prompts[i]) + lm.decode(ids), lm.has_stopped(ids))
        return replies
