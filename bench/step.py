"""One whole GRPO step against TRL's GRPOTrainer, with fp32 weights and the rule as the reward.

    python bench/step.py                    # SmolLM2-135M, 4 x 8 completions of up to 128 tokens
    python bench/step.py --random 1.5B --precision bf16 --shape 16 16 512 --steps 2 --peers trl-16   # for a GPU

Both sides allocate AdamW's state first, as every step but the first finds it, and sample for themselves.
The last of --steps is timed.
"""

import argparse
import json
import random
import tempfile
import time
from typing import Any

import common
import stand_ins
import torch

import cooper
import verifier
from cooper_rl import config, data
from cooper_rl.run import prepare

Times = dict[str, float]  # seconds in all and by phase, and the count of completion tokens


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    for p in optimizer.param_groups[0]["params"]:
        p.grad = torch.zeros_like(p)
    optimizer.step()
    optimizer.zero_grad()


def ours(args: argparse.Namespace, problems: list[data.Problem]) -> Times:
    _, group, length = args.shape
    flags = f"--policy {args.policy} --data {args.data} --reward rule --group-size {group} --max-new-tokens {length}"
    with tempfile.TemporaryDirectory() as out:
        c = config.parse(f"{flags} --precision {args.precision} --out {out} {args.ours}".split())
        with prepare.opened(c) as (run, _):
            allocate_state(run.optimizers["policy"].adamw)
            for step in range(args.steps):
                cooper.SECONDS.clear()
                start = time.perf_counter()
                stats = cooper.cooper_step(run, problems, random.Random(args.seed + step)).stats
            seconds = time.perf_counter() - start
    return {"seconds": seconds, "sampling": cooper.SECONDS["sample"], "tokens": stats["completion_tokens"]}


def theirs(args: argparse.Namespace, problems: list[data.Problem]) -> Times:
    import datasets
    import transformers
    import trl

    marks, lengths = list[float](), list[int]()  # a step's marks: its start, the end of sampling, and its end

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    def reward(completions: list, completion_ids: list, reference: list[str], **_: Any) -> list[float]:
        lengths[:] = map(len, completion_ids)
        return [float(verifier.verify(r, c[0]["content"])) for r, c in zip(reference, completions, strict=True)]

    batch, (questions, group, length) = int(args.only.split("-")[1]), args.shape
    settings = trl.GRPOConfig(
        tempfile.mkdtemp(),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=questions * group // batch,
        gradient_checkpointing=args.only.endswith("-recompute"),
        num_generations=group,
        max_completion_length=length,
        beta=0.001,
        max_steps=args.steps,
        bf16=args.precision == "bf16",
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
    generate = trainer._generate

    def marked_generate(*arguments: Any, **options: Any) -> Any:
        result = generate(*arguments, **options)
        marks.append(time.perf_counter())
        return result

    trainer._generate = marked_generate
    trainer.train()
    return {"seconds": marks[-1] - marks[-3], "sampling": marks[-2] - marks[-3], "tokens": sum(lengths)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="gsm8k", help="problems; the docs' figures use a file of MAWPS")
    parser.add_argument("--policy", default=common.SMALL_MODEL)
    parser.add_argument("--random", choices=stand_ins.SHAPES, help="random weights and questions; needs no network")
    parser.add_argument("--shape", nargs=3, type=int, default=[4, 8, 128], help="questions, group, most new tokens")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--peers", nargs="+", default=["trl-2", "trl-8"], help="trl-MICROBATCH[-recompute]")
    parser.add_argument("--ours", default="", help="more flags for cooper.py")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        problems = random.Random(args.seed).sample(data.load_problems(args.data), args.shape[0])
        times = (ours if args.only == "ours" else theirs)(args, problems)
        per_token = {"ms_per_token": 1000 * times["seconds"] / times["tokens"]}
        return print(json.dumps(times | per_token | {"gb": common.peak_memory()}))
    with tempfile.TemporaryDirectory() as folder:
        flags = stand_ins.save(args.random, args.shape[2] // 2, folder) if args.random else []
        medians = common.take_turns(["ours", *args.peers], args.repeats, *flags)
    speedup = min(medians[name]["ms_per_token"] for name in args.peers) / medians["ours"]["ms_per_token"]
    memory = medians["ours"]["gb"] / min(medians[name]["gb"] for name in args.peers)
    print(json.dumps({"speedup": speedup, "memory_ratio": memory} | medians))


if __name__ == "__main__":
    main()
