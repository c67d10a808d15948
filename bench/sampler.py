"""Useful tokens a second of our samplers against `model.generate`, on 4 x 8 completions of up to 128 tokens."""

import argparse
import random
import statistics

import common
import decoding_speed

import data
import runtime
import sampler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="gsm8k", help="problems; the docs' figures use a file of MAWPS")
    parser.add_argument("--policy", default=common.SMALL_MODEL)
    parser.add_argument("--engines", nargs="+", default=["loop", "graph"], choices=sampler.ENGINES)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    lm = sampler.LanguageModel.load(args.policy, runtime.compute_dtype())
    problems = data.load_problems(args.data)
    rates: dict[str, list[float]] = {engine: [] for engine in [*args.engines, "generate"]}
    for seed in range(args.repeats):
        questions = [p.question for p in random.Random(seed).sample(problems, 4)]
        for engine in rates:
            rates[engine].append(decoding_speed.tokens_per_second(engine, lm, questions, 8, 128, seed))
    for engine, runs in rates.items():
        ratio = statistics.median(runs) / statistics.median(rates["generate"])
        print(
            f"{engine}: {statistics.median(runs):.1f} tokens/s, {ratio:.2f} x generate; runs {list(map(round, runs))}"
        )


if __name__ == "__main__":
    main()
