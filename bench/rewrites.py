"""How often does an assistant turn a positive into a valid negative within three tries, and at what cost?

    python bench/rewrites.py --data FOLDER                                  # SmolLM2-360M
    python bench/rewrites.py --data FOLDER --assistant HuggingFaceTB/SmolLM2-1.7B-Instruct --positives 10

FOLDER holds gsm8k.jsonl and math500.jsonl, as for bench/reward_model.py. The short answers are SmolLM2-135M's own, on
examples/capitals.csv. Read the pairs in --out: nothing but its content should tell a negative from its positive.
"""

import argparse
import random
import re
import statistics
import time
from pathlib import Path

import common

import cooper
from cooper_rl import assistant, cli, config, data, models, rules, storage
from cooper_rl.runtime import print_table
from verify_rm import Example

REQUESTS = {
    "paper": cooper.REQUEST,
    "paper-unstarted": cooper.REQUEST + " ",  # any other request goes without `cooper.wrong_start`
    "least-change": 'Text: <text>"{completion}"</text>\n\nChange the text so that its final answer is no longer '
    "{reference}, but another, believable one. Change as little as you can. Put it between <text> and </text>.",
}
SETS = "short", "gsm8k", "math500"
SHORT_ANSWER = rules.load(f"{common.ROOT}/examples/own_rule.py:short_answer")
CPU = config.parse(["--preset", "cpu", "--data", f"{common.ROOT}/examples/capitals.csv"])


def positives_of(name: str, args: argparse.Namespace) -> list[Example]:
    """Completions that the rule accepts, one for each question, in a random order."""
    if name == "short":
        policy = models.language_model(str(CPU.policy), CPU.precision, CPU.sampler, frozen=True)
        policy.prompting = CPU.prompting()
        problems = data.load_problems(str(CPU.data), maths=False)
        examples = models.sample_examples(policy, problems, 1, CPU.sampling(), args.seed)
    else:
        examples = [e for e in data.load_examples(f"{args.data}/{name}.jsonl") if len(e.completion) <= args.longest]
    random.Random(args.seed).shuffle(examples)
    rule = SHORT_ANSWER if name == "short" else rules.MATHS
    accepted = {e.question: e for e in examples if e.finished and e.label is not False and rule.label(e)}
    return list(accepted.values())[: args.positives]


def form(text: str) -> tuple[bool, bool, bool, bool]:
    """What could give a negative away: its last mark, a box, a line for the answer, and a word about being wrong."""
    tells = r"\.\s*\Z", r"\\boxed", r"\nA: .*\Z", r"(?i)wrong|incorrect|believable"
    return tuple(bool(re.search(tell, text)) for tell in tells)  # type: ignore[return-value]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default=".")
    parser.add_argument("--assistant", default=config.SMALL_ASSISTANT)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--requests", nargs="+", choices=REQUESTS, default=list(REQUESTS))
    parser.add_argument("--positives", type=int, default=30)
    parser.add_argument("--longest", type=int, default=800, help="characters in a positive")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/rewrites.jsonl"))
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    source = assistant.Assistant(models.language_model(args.assistant, CPU.precision, CPU.sampler, frozen=True), 1024)
    rows = []
    for name in args.sets:
        positives = positives_of(name, args)
        rule, source.stop = (SHORT_ANSWER, CPU.stop) if name == "short" else (rules.MATHS, [])
        for request in args.requests:
            source.rewrite_prompt, start = REQUESTS[request], time.perf_counter()
            pairs, _ = cooper.write_negatives(source, positives, random.Random(args.seed), rule)
            seconds = (time.perf_counter() - start) / len(positives)
            texts = [(positive.completion, negative.completion) for positive, negative in pairs]
            storage.append_log(args.out, [{"request": request, "positive": p, "negative": n} for p, n in texts])
            ratio = f"{statistics.median(len(n) / len(p) for p, n in texts):.2f}" if texts else ""
            alike = f"{sum(form(p) == form(n) for p, n in texts)} of {len(texts)}"
            rows.append([name, request, f"{len(pairs)} of {len(positives)}", f"{seconds:.1f}", ratio, alike])
    print_table(["positives", "request", "valid negatives", "seconds for each", "length ratio", "same form"], rows)


if __name__ == "__main__":
    with cli.program():
        main()
