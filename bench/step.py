"""One whole GRPO step against TRL's GRPOTrainer: 4 x 8 completions of up to 128 tokens, fp32, rule reward.

Both sides allocate AdamW's state first, as every step but the first finds it, and sample for themselves.
"""

import argparse
import json
import random
import tempfile
import time
from typing import Any

import common
import torch

import config
import cooper
import data
import verifier


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    for p in optimizer.param_groups[0]["params"]:
        p.grad = torch.zeros_like(p)
    optimizer.step()
    optimizer.zero_grad()


def ours(args: argparse.Namespace, problems: list[data.Problem]) -> tuple[float, float]:
    flags = f"--policy {args.policy} --data {args.data} --reward rule --group-size 8 --max-new-tokens 128"
    run = cooper.set_up(config.parse(f"{flags} {args.ours}".split()), verifier.check)
    allocate_state(run.learners["policy"].optimizer)
    start = time.perf_counter()
    _, stats = cooper.cooper_step(run, problems, random.Random(args.seed))
    return time.perf_counter() - start, stats["completion_tokens"]


def theirs(args: argparse.Namespace, problems: list[data.Problem]) -> tuple[float, float]:
    import datasets
    import transformers
    import trl

    marks, lengths = list[float](), list[int]()

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    def reward(completions: list, completion_ids: list, reference: list[str], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [float(verifier.verify(r, c[0]["content"])) for r, c in zip(reference, completions, strict=True)]

    batch = int(args.only.split("-")[1])
    settings = trl.GRPOConfig(
        tempfile.mkdtemp(),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=32 // batch,
        gradient_checkpointing=args.only.endswith("-recompute"),
        num_generations=8,
        max_completion_length=128,
        beta=0.001,
        max_steps=1,
        bf16=False,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        seed=args.seed,
    )
    rows = [{"prompt": [{"role": "user", "content": p.question}], "reference": p.reference} for p in problems]
    trainer = trl.GRPOTrainer(args.policy, reward, settings, datasets.Dataset.from_list(rows), callbacks=[Clock()])
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), 1e-6, fused=True)
    allocate_state(trainer.optimizer)
    trainer.train()
    return marks[1] - marks[0], sum(lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="gsm8k", help="problems; the docs' figures use a file of MAWPS")
    parser.add_argument("--policy", default=common.SMALL_MODEL)
    parser.add_argument("--peers", nargs="+", default=["trl-2", "trl-8"], help="trl-MICROBATCH[-recompute]")
    parser.add_argument("--ours", default="", help="more flags for cooper.py")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        problems = random.Random(args.seed).sample(data.load_problems(args.data), 4)
        seconds, tokens = (ours if args.only == "ours" else theirs)(args, problems)
        print(json.dumps({"seconds": seconds, "ms_per_token": 1000 * seconds / tokens, "gb": common.peak_memory()}))
        return
    medians = common.take_turns(["ours", *args.peers], args.repeats)
    speedup = min(medians[name]["ms_per_token"] for name in args.peers) / medians["ours"]["ms_per_token"]
    memory = medians["ours"]["gb"] / min(medians[name]["gb"] for name in args.peers)
    print(json.dumps({"speedup": speedup, "memory_ratio": memory} | medians))


if __name__ == "__main__":
    main()
