"""Every GPU check in one command. It needs no network, no `datasets` and no peers.

python bench/gpu.py             # meant for one 80 GB card
python bench/gpu.py --dry-run   # the same code at tiny sizes, on any machine
"""

import argparse
import json
import random
import time

import common
import grpo_loss
import loss as loss_bench
import tokenizers
import torch
import transformers

import config
import cooper
import grpo
import runtime
import verifier
import verify_rm
from data import Problem

QWEN_1_5B = {"vocab_size": 151_936, "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2}
TINY = dict(zip(QWEN_1_5B, [80, 16, 32, 2, 2, 1], strict=True))


def report(check: str, **results: object) -> None:
    print(json.dumps({"check": check} | results), flush=True)


def check_kernel(count: int, width: int, vocab: int) -> None:
    """All `count` rows in one chunk, against float64 a few rows at a time."""
    hidden, weight, tokens = loss_bench.inputs(count, width, vocab)
    tokens = tokens._replace(advantages=torch.randn_like(tokens.advantages))
    logp = grpo_loss.token_logprobs(hidden, weight, tokens.targets)
    tokens = tokens._replace(old_logprobs=logp + 0.6 * torch.randint_like(logp, -1, 2), ref_logprobs=logp + 0.5)
    objective = grpo.Objective(beta=0.1)
    loss = grpo_loss.grpo_loss(hidden, weight, tokens, objective, chunk=count).loss
    ours = torch.autograd.grad(loss, [hidden, weight])
    h, w = (x.detach().double().requires_grad_() for x in (hidden, weight))
    for rows in (slice(start, start + 1024) for start in range(0, count, 1024)):
        logp = (h[rows] @ w.T).log_softmax(-1).gather(1, tokens.targets[rows, None])[:, 0]
        (grpo_loss.token_loss(logp, tokens.part(rows), objective)[0].sum() / count).backward()
    errors = [float(torch.norm(g - x.grad) / torch.norm(x.grad)) for g, x in zip(ours, (h, w), strict=True)]  # type: ignore
    report("kernel", backend=grpo_loss.backend(h.device), logits=count * vocab, gradient_errors=errors)
    assert max(errors) < 0.03


def check_steps(shape: dict[str, int], prompts: int, new_tokens: int) -> None:
    """Random weights never reach an answer, so a coin stands in for the rule and stage 2 gets its pairs."""
    numbers = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(shape["vocab_size"])}, "0"))
    numbers.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=numbers)
    settings = transformers.Qwen2Config(tie_word_embeddings=True, eos_token_id=1, num_labels=1, **shape)
    with runtime.device():
        policy, reference = (grpo.LanguageModel(transformers.Qwen2ForCausalLM(settings), tokenizer) for _ in range(2))
        rm = verify_rm.RewardModel(transformers.Qwen2ForSequenceClassification(settings), tokenizer)
    reference.model.load_state_dict(policy.model.state_dict())
    problems = [Problem(f"What is {i} " + "+ 1 " * (new_tokens // 8), "1") for i in range(prompts)]

    for engine in grpo.ENGINES:
        start = time.perf_counter()
        groups = grpo.rollout(policy, [p.question for p in problems], 16, grpo.Sampling(new_tokens, engine=engine), 0)
        tokens = sum(len(completion) for group in groups for completion in group.completions)
        report("sampler", engine=engine, tokens_per_second=tokens / (time.perf_counter() - start))

    def coin(reference: str, completion: str) -> verifier.Verdict:
        return verifier.Verdict("correct" if random.Random(completion).random() < 0.5 else "wrong", None, "")

    c = config.Config(prompts_per_step=prompts, max_new_tokens=new_tokens)
    learners = {"policy": runtime.Learner(policy.model, c.lr), "reward_model": runtime.Learner(rm.model, c.rm_lr)}
    run = cooper.Run(c, coin, policy, reference, rm, None, learners, problems, [], [])
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    for step in 1, 2:
        _, stats = cooper.cooper_step(run, problems, random.Random(step))
        report("step", peak_gb=common.peak_memory(), **stats)
        assert stats["pairs"] and stats["grad_norm"] > 0 and stats["kl"] < (1e-5 if step == 1 else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true")
    dry = parser.parse_args().dry_run
    if not dry and not torch.cuda.is_available():
        parser.error("no GPU found; --dry-run needs none")
    size = (24, 16, 100) if dry else (16384, 1536, 151_936)  # 2.5e9 logits, past 2**31
    check_kernel(*size)
    for name in ["ours", "plain"] + ["compile"] * (not dry):
        report("loss", contestant=name, **loss_bench.measure(name, *size))
    check_steps(*((TINY, 4, 8) if dry else (QWEN_1_5B, 8, 512)))
    report("done", device=torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    main()
