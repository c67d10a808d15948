"""Useful tokens a second of our samplers against `model.generate`, on 4 x 8 completions of up to 128 tokens."""

import argparse
import random
import statistics
import time

import common
import torch

import data
import grpo
import runtime


def useful_tokens(engine: str, lm: grpo.LanguageModel, questions: list[str], seed: int) -> int:
    if engine != "generate":
        groups = grpo.rollout(lm, questions, 8, grpo.Sampling(128, engine=engine), seed)
        return sum(len(completion) for group in groups for completion in group.completions)
    torch.manual_seed(seed)
    ids, mask = runtime.pad([lm.encode(question) for question in questions], left=True)
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": 128, "num_return_sequences": 8}
    rows = lm.model.generate(ids, attention_mask=mask, **settings)[:, ids.shape[1] :].tolist()
    return sum(next((i for i, token in enumerate(row, 1) if token in lm.stop_ids), len(row)) for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="gsm8k", help="problems; the docs' figures use a file of MAWPS")
    parser.add_argument("--policy", default=common.SMALL_MODEL)
    parser.add_argument("--engines", nargs="+", default=["loop"], choices=grpo.ENGINES)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    lm, problems = (grpo.LanguageModel.load(args.policy, runtime.compute_dtype()), data.load_problems(args.data))
    rates: dict[str, list[float]] = {engine: [] for engine in [*args.engines, "generate"]}
    for seed in range(args.repeats):
        questions = [p.question for p in random.Random(seed).sample(problems, 4)]
        for engine in rates:
            start = time.perf_counter()
            rates[engine].append(useful_tokens(engine, lm, questions, seed) / (time.perf_counter() - start))
    for engine, runs in rates.items():
        ratio = statistics.median(runs) / statistics.median(rates["generate"])
        print(
            f"{engine}: {statistics.median(runs):.1f} tokens/s, {ratio:.2f} x generate; runs {list(map(round, runs))}"
        )


if __name__ == "__main__":
    main()
