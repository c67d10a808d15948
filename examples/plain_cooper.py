"""Cooper (arXiv 2508.05613) on one page: the paper's method and nothing else. Copy it and change it.

    python examples/plain_cooper.py "$(python toy.py hard)" --reward static    # the frozen RM is hacked
    python examples/plain_cooper.py "$(python toy.py hard)" --reward cooper    # retrained, it keeps the accuracy up

The folder holds policy/, a trained reward_model/, and train.jsonl and test.jsonl with a question and a reference on
each line. In shapes, B counts completions, P is the prompts' length, T the completions', and V the vocabulary.
"""

import argparse
import json
import random
import re
import sys
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for verifier.py, if it is not installed
import verifier

G, MAX_NEW_TOKENS = 4, 24  # completions per question; the authors' example has 16, of 512 tokens
EPSILON, BETA, WARMUP = 0.2, 0.001, 20  # the clip, the weight of the KL term, and the policy's steps of warm-up
UPDATES = 1  # on each rollout. At 1 the ratio is 1, and the clip does nothing
MICRO_BATCH = 32  # completions in one pass of the policy
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RM_INPUT = "<question>{}</question>\n<reference_answer>{}</reference_answer>\n<completion>{}</completion>"
REWRITE = 'Text: "{}"\n\nChange as little as you can, so that the final answer is wrong. Write only the new text.'
Example = tuple[str, str, str]  # question, reference, completion


class Model:
    def __init__(self, kind: Any, name: Path | str, lr: float = 0.0, warmup: int = 0) -> None:
        self.net, report = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)  # no dropout
        if report["missing_keys"]:
            sys.exit(f"{name} is not trained for its job. For a reward model, see `python verify_rm.py train --help`")
        self.net.to(DEVICE).generation_config = transformers.GenerationConfig()  # forget its own sampling settings
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: min(1, (n + 1) / max(warmup, 1)))

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()


class Samples(NamedTuple):
    ids: Tensor  # [B, P + T]: padding, the prompt, a completion, and padding
    real: Tensor  # [B, P + T]: true for all but the padding
    mask: Tensor  # [B, T]: true for a completion's tokens, its end token included
    texts: list[str]
    finished: list[bool]  # false if it was cut off


def sample(lm: Model, prompts: list[str]) -> Samples:
    is_chat, end = bool(lm.tokenizer.chat_template), lm.tokenizer.eos_token_id
    if is_chat:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = lm.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = lm.tokenizer(prompts, padding=True, padding_side="left", add_special_tokens=not is_chat)
    ids, real = torch.tensor(inputs.input_ids, device=DEVICE), torch.tensor(inputs.attention_mask, device=DEVICE)
    settings = dict(do_sample=True, top_k=0, max_new_tokens=MAX_NEW_TOKENS, eos_token_id=end, pad_token_id=end)
    rows = lm.net.generate(ids, attention_mask=real, **settings)  # [B, P + T]
    completions = rows[:, ids.shape[1] :]  # [B, T]
    is_end = (completions == end).long()
    mask = is_end.cumsum(1) - is_end == 0  # no end token has come before
    texts = lm.tokenizer.batch_decode(completions, skip_special_tokens=True)
    return Samples(rows, torch.cat([real.bool(), mask], 1), mask, texts, is_end.bool().any(1).tolist())


def rm_logits(rm: Model, examples: list[Example]) -> Tensor:
    """VerifyRM, R(q, r, o), sees the reference answer. The reward is the sigmoid of this."""
    inputs = rm.tokenizer([RM_INPUT.format(*example) for example in examples], padding=True, return_tensors="pt")
    return rm.net(inputs.input_ids.to(DEVICE), attention_mask=inputs.attention_mask.to(DEVICE)).logits[:, 0]  # [B]


def verdict(question: str, reference: str, completion: str) -> str:
    """The rule misses many right answers, but its "correct" and its "wrong" can be trusted."""
    return verifier.check(reference, completion, question).status


# ---- Stage 1: policy optimization with GRPO


def logprobs(lm: Model, samples: Samples, rows: Tensor) -> Tensor:
    ids, real, T = samples.ids[rows], samples.real[rows], samples.mask.shape[1]
    positions = (real.cumsum(1) - 1).clamp(min=0)  # padding takes no position
    logits = lm.net(ids, attention_mask=real, position_ids=positions, logits_to_keep=T + 1).logits[:, :-1]  # [B, T, V]
    return logits.log_softmax(-1).gather(2, ids[:, -T:, None])[:, :, 0]  # [B, T]


def update_policy(policy: Model, start: Model, samples: Samples, rewards: Tensor) -> None:
    groups = rewards.view(-1, G)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).view(-1, 1)  # [B, 1]
    parts = torch.arange(len(rewards)).split(MICRO_BATCH)
    with torch.no_grad():
        old_logprobs = [logprobs(policy, samples, rows) for rows in parts]  # pi_old, which drew the samples
        ref_logprobs = [logprobs(start, samples, rows) for rows in parts]  # pi_ref, the frozen starting policy
    for _ in range(UPDATES):
        for rows, old, ref in zip(parts, old_logprobs, ref_logprobs, strict=True):
            logp = logprobs(policy, samples, rows)  # [B, T]
            ratio = (logp - old).exp()
            clipped = ratio.clamp(1 - EPSILON, 1 + EPSILON)
            gain = torch.minimum(ratio * advantages[rows], clipped * advantages[rows])
            kl = (ref - logp).exp() - (ref - logp) - 1
            loss = (BETA * kl - gain)[samples.mask[rows]].sum() / samples.mask.sum()
            loss.backward()
        policy.update()


# ---- Stage 2: reward model optimization


def spoil(text: str) -> str:
    """The toy follows no instructions, so this stands in for its assistant: change the result, and jumble words."""
    old = re.findall(r"\d+", f"0 {text}")[-1]
    new = abs(int(old) + random.choice([-1, 1]) * random.randint(1, random.choice([2, int(old) + 1])))
    where = random.choice([rf"\b{old}\b", rf"{old}(?=\D*$)"])  # in the working too, or only at the end
    words = re.sub(where, str(new), text).split()
    while words and random.random() < 0.5:
        start, end = sorted(random.choices(range(len(words) + 1), k=2))
        words[start:end] = words[random.randrange(len(words)) :][: random.randint(0, 4)] * random.randint(1, 3)
    return " ".join(words)


def make_pairs(assistant: Model, examples: list[Example], finished: list[bool]) -> list[tuple[Example, Example]]:
    """For each question a positive, and a wrong rewrite of it in three tries. Lacking either, it is masked out."""
    accepted = [done and verdict(*example) == "correct" for example, done in zip(examples, finished, strict=True)]
    groups = [[examples[i] for i in range(first, first + G) if accepted[i]] for first in range(0, len(examples), G)]
    positives = [random.choice(group) for group in groups if group]
    originals = [text for _, _, text in positives for _ in range(3)]
    asks = originals and assistant.tokenizer.chat_template
    tries = sample(assistant, list(map(REWRITE.format, originals))).texts if asks else list(map(spoil, originals))
    pairs = []
    for i, (question, reference, text) in enumerate(positives):
        wrong = [new for new in tries[3 * i : 3 * i + 3] if verdict(question, reference, new) == "wrong"]
        pairs += [((question, reference, text), (question, reference, new)) for new in wrong[:1]]
    return pairs


def update_reward_model(rm: Model, pairs: list[tuple[Example, Example]]) -> None:
    margins = rm_logits(rm, [positive for positive, _ in pairs]) - rm_logits(rm, [negative for _, negative in pairs])
    loss = -F.logsigmoid(margins).mean()  # the contrastive loss
    loss.backward()
    rm.update()


# ---- The loop


def cooper_step(policy: Model, start: Model, rm: Model, assistant: Model, problems: list, reward: str) -> tuple:
    """The paper's Figure 2. Returns the completions, their rewards, and stage 2's pairs."""
    asked = [problem for problem in problems for _ in range(G)]
    samples = sample(policy, [question for question, _ in asked])
    examples = [(question, reference, text) for (question, reference), text in zip(asked, samples.texts, strict=True)]
    if reward == "rule":
        rewards = torch.tensor([float(verdict(*example) == "correct") for example in examples], device=DEVICE)
    else:
        with torch.no_grad():
            rewards = rm_logits(rm, examples).sigmoid()  # [B]
    update_policy(policy, start, samples, rewards)  # stage 1
    pairs = make_pairs(assistant, examples, samples.finished) if reward == "cooper" else []
    if pairs:
        update_reward_model(rm, pairs)  # stage 2
    return examples, rewards, pairs


def read(path: Path) -> list[tuple[str, str]]:
    return [(row["question"], str(row["reference"])) for row in map(json.loads, path.read_bytes().splitlines())]


def accuracy(policy: Model, problems: list[tuple[str, str]]) -> float:
    texts = sample(policy, [question for question, _ in problems]).texts
    return fmean(verdict(*problem, text) == "correct" for problem, text in zip(problems, texts, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reward", choices=["rule", "static", "cooper"], default="cooper")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--questions", type=int, default=32, help="in each step")
    parser.add_argument("--lr", type=float, nargs=2, default=[6e-4, 1.5e-3], help="policy's, RM's; real: 1e-6 1e-5")
    parser.add_argument("--policy", help="a hub name, in place of FOLDER/policy")
    args = parser.parse_args()
    for name in ["reward_model/config.json", "train.jsonl", "test.jsonl"] + ["policy/config.json"] * (not args.policy):
        if not (args.folder / name).exists():
            sys.exit(f"{args.folder} has no {name}. `python toy.py hard` makes such a folder")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    policy = Model(transformers.AutoModelForCausalLM, args.policy or args.folder / "policy", args.lr[0], WARMUP)
    start = Model(transformers.AutoModelForCausalLM, args.policy or args.folder / "policy")  # also the assistant
    rm = Model(transformers.AutoModelForSequenceClassification, args.folder / "reward_model", args.lr[1])
    training, test = read(args.folder / "train.jsonl"), read(args.folder / "test.jsonl") * 4
    print(f"step 0: accuracy {accuracy(policy, test):.1%}, on held-out problems", flush=True)
    for step in range(1, args.steps + 1):
        problems = random.choices(training, k=args.questions)
        examples, rewards, pairs = cooper_step(policy, start, rm, start, problems, args.reward)
        if step % 10 == 0 or step == args.steps:
            print(f"step {step}: accuracy {accuracy(policy, test):.1%}, reward {rewards.mean():.2f}", flush=True)
        if step % 50 == 0 or step == args.steps:
            wrong = [(paid, e) for paid, e in zip(rewards.tolist(), examples, strict=True) if verdict(*e) != "correct"]
            for paid, example in sorted(wrong)[-1:]:
                print(f"  best-paid wrong, at {paid:.2f}: {example}")
            for positive, negative in pairs[:1]:
                print(f"  a positive: {positive}\n  its negative: {negative[2]!r}")


if __name__ == "__main__":
    main()
