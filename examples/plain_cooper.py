"""Cooper (arXiv 2508.05613) on one page: the paper's method and nothing else. Copy it and change it.

    python examples/plain_cooper.py "$(python toy.py)"

The folder holds policy/, reward_model/, and train.jsonl and test.jsonl with a question and a reference on each line.
toy.py makes one for a CPU. In shapes, G is the group size, P the prompt's length, T the completions', V the vocabulary.
"""

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for verifier.py, if it is not installed
import verifier

STEPS, QUESTIONS, G, MAX_NEW_TOKENS = 60, 16, 8, 24  # the authors' example: 16 completions of 512 tokens
POLICY_LR, RM_LR = 3e-4, 1e-4  # for tiny models; the authors' example: 1e-6 and 1e-5
EPSILON, BETA = 0.2, 0.001  # the clip, and the weight of the KL term
UPDATES = 1  # on each rollout. At 1 the ratio is 1, and the clip does nothing
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RM_INPUT = "<question>{}</question>\n<reference_answer>{}</reference_answer>\n<completion>{}</completion>"
REWRITE = 'Text: "{}"\n\nChange as little as you can, so that the final answer is wrong. Write only the new text.'


class Model:
    def __init__(self, kind: Any, name: Path | str, lr: float = 0.0) -> None:
        self.net = kind.from_pretrained(name, dtype=torch.float32).to(DEVICE)  # in eval mode, so with no dropout
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr)
        self.net.generation_config = GenerationConfig()  # forget the checkpoint's own sampling settings

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


@dataclass
class Group:
    ids: Tensor  # [G, P + T]: the prompt, a completion, and padding
    mask: Tensor  # [G, T]: true for a completion's tokens, its end token included
    texts: list[str]
    finished: list[bool]  # false if it was cut off


def sample(lm: Model, prompt: str, count: int) -> Group:
    if lm.tokenizer.chat_template:
        ids = lm.tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    else:
        ids = lm.tokenizer(prompt)
    prompts = torch.tensor([ids["input_ids"]] * count, device=DEVICE)  # [G, P]
    end = lm.tokenizer.eos_token_id
    settings = dict(do_sample=True, top_k=0, max_new_tokens=MAX_NEW_TOKENS, eos_token_id=end, pad_token_id=end)
    rows = lm.net.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)  # [G, P + T]
    completions = rows[:, prompts.shape[1] :]  # [G, T]
    is_end = (completions == end).long()
    ends_before = is_end.cumsum(1) - is_end
    texts = lm.tokenizer.batch_decode(completions, skip_special_tokens=True)
    return Group(rows, ends_before == 0, texts, is_end.bool().any(1).tolist())


def rm_logit(rm: Model, question: str, reference: str, completion: str) -> Tensor:
    """VerifyRM, R(q, r, o), sees the reference answer. The reward is the sigmoid of this."""
    ids = rm.tokenizer.encode(RM_INPUT.format(question, reference, completion))
    return rm.net(torch.tensor([ids], device=DEVICE)).logits[0, 0]


# ---- Stage 1: policy optimization with GRPO


@torch.no_grad()
def advantages_of(rm: Model, question: str, reference: str, group: Group) -> Tensor:
    """How much better than the rest of its group each completion is paid."""
    rewards = torch.stack([rm_logit(rm, question, reference, text) for text in group.texts]).sigmoid()  # [G]
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)  # [G]


def logprobs(lm: Model, group: Group) -> Tensor:
    T = group.mask.shape[1]
    logits = lm.net(group.ids).logits[:, -T - 1 : -1]  # [G, T, V]; each position predicts the next token
    return logits.log_softmax(-1).gather(2, group.ids[:, -T:, None])[:, :, 0]  # [G, T]


def update_policy(policy: Model, start: Model, groups: list[Group], advantages: list[Tensor]) -> None:
    with torch.no_grad():
        old_logprobs = [logprobs(policy, group) for group in groups]  # pi_old, which drew the samples
        ref_logprobs = [logprobs(start, group) for group in groups]  # pi_ref, the frozen starting policy
    num_tokens = sum(group.mask.sum() for group in groups)
    for _ in range(UPDATES):
        for group, advantage, old, ref in zip(groups, advantages, old_logprobs, ref_logprobs, strict=True):
            logp = logprobs(policy, group)  # [G, T]
            ratio = (logp - old).exp()
            clipped = ratio.clamp(1 - EPSILON, 1 + EPSILON)
            gain = torch.minimum(ratio * advantage[:, None], clipped * advantage[:, None])
            kl = (ref - logp).exp() - (ref - logp) - 1
            loss = (BETA * kl - gain)[group.mask].sum() / num_tokens
            loss.backward()
        policy.update()


# ---- Stage 2: reward model optimization


def pick_positive(question: str, reference: str, group: Group) -> str | None:
    """The rule misses many right answers, but what it accepts can be trusted."""
    finished = [text for text, done in zip(group.texts, group.finished, strict=True) if done]
    accepted = [text for text in finished if verifier.verify(reference, text, question)]
    return random.choice(accepted) if accepted else None


def write_negative(assistant: Model, question: str, reference: str, positive: str) -> str | None:
    """Have a frozen LM spoil the positive. One that follows no instructions can only answer the question afresh."""
    prompt = REWRITE.format(positive) if assistant.tokenizer.chat_template else question
    tries = sample(assistant, prompt, 3).texts
    wrong = [text for text in tries if verifier.check(reference, text, question).status == "wrong"]
    return wrong[0] if wrong else None


def update_reward_model(rm: Model, assistant: Model, problems: list[tuple[str, str]], groups: list[Group]) -> None:
    losses = []
    for (question, reference), group in zip(problems, groups, strict=True):
        positive = pick_positive(question, reference, group)
        negative = write_negative(assistant, question, reference, positive) if positive else None
        if positive and negative:  # any other question is masked out
            margin = rm_logit(rm, question, reference, positive) - rm_logit(rm, question, reference, negative)
            losses.append(-F.logsigmoid(margin))  # the contrastive loss
    if losses:
        torch.stack(losses).mean().backward()
        rm.update()


# ---- The loop


def cooper_step(policy: Model, start: Model, rm: Model, assistant: Model, problems: list[tuple[str, str]]) -> None:
    """The paper's Figure 2."""
    groups = [sample(policy, question, G) for question, _ in problems]
    advantages = [advantages_of(rm, *problem, group) for problem, group in zip(problems, groups, strict=True)]
    update_policy(policy, start, groups, advantages)
    update_reward_model(rm, assistant, problems, groups)


def read(path: Path) -> list[tuple[str, str]]:
    rows = map(json.loads, path.read_bytes().splitlines())
    return [(row["question"], str(row["reference"])) for row in rows]


def accuracy(policy: Model, problems: list[tuple[str, str]]) -> float:
    verdicts = [verifier.verify(r, text, q) for q, r in problems for text in sample(policy, q, 4).texts]
    return sum(verdicts) / len(verdicts)


def main(folder: Path) -> None:
    random.seed(0)
    torch.manual_seed(0)
    policy = Model(AutoModelForCausalLM, folder / "policy", POLICY_LR)
    start = Model(AutoModelForCausalLM, folder / "policy")
    rm = Model(AutoModelForSequenceClassification, folder / "reward_model", RM_LR)
    assistant = start  # any frozen LM will do
    training, test = read(folder / "train.jsonl"), read(folder / "test.jsonl")
    for step in range(STEPS + 1):
        if step > 0:
            cooper_step(policy, start, rm, assistant, random.choices(training, k=QUESTIONS))
        if step % 20 == 0:
            print(f"step {step}: held-out accuracy {accuracy(policy, test):.1%}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
