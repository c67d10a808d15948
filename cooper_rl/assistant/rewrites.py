"""`cooper.Assistant`, which rewrites positives, made able to answer other prompts too, so that it can judge."""

import copy
from collections.abc import Sequence
from contextlib import suppress

import grpo
from cooper_rl import cooper
from cooper_rl.assistant import judging
from cooper_rl.cooper import Example, NegativeSource, Rewrite, without_reasoning  # noqa: F401
from cooper_rl.rules import Rule


class Assistant(cooper.Assistant):
    failures = 0  # requests that got no reply
    last_error = ""

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        """One reply for each prompt, or None for a prompt that leaves the reply no room."""
        lm = copy.copy(self.lm)
        lm.prompting = grpo.Prompting(thinking=False)  # Qwen advises against greedy decoding while it thinks
        sampling = grpo.Sampling(min(self.max_new_tokens, lm.context // 2), temperature, batch=self.batch)
        fitting = [i for i, prompt in enumerate(prompts) if lm.fits(prompt, sampling.max_new_tokens)]
        groups = grpo.rollout(lm, [prompts[i] for i in fitting], 1, sampling, seed)
        replies = {i: visible(group.texts[0], group.finished[0]) for i, group in zip(fitting, groups, strict=True)}
        return [replies.get(i) for i in range(len(prompts))]

    def confirms_wrong(self, examples: Sequence[Example], rule: Rule) -> list[bool]:
        """As a judge, does it call each example wrong? If its server fails, none is confirmed."""
        with suppress(ConnectionError):
            return [verdict is False for verdict in judging.judge(self, examples, rule)]
        return [False] * len(examples)


def visible(reply: str, ended: bool) -> str:
    """The text after the reasoning, or else the whole reply as a `CutOff`."""
    reply = reply.encode(errors="replace").decode()  # JSON can carry half a character
    return (ended and without_reasoning(reply)) or judging.CutOff(reply)
