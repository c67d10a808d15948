"""How far are the sampler's log-probabilities from the update's? Their ratio is taken to be 1 in the first update."""

import argparse
from typing import Any
from unittest.mock import patch

import common
import torch

import data
import eval as evaluation
import grpo
import runtime
import sampler


@torch.no_grad()
def ratios(lm: sampler.LanguageModel, question: str, engine: str, length: int) -> torch.Tensor:
    """For each token of 8 completions, its probability in the update over that in the sampler."""
    drawn = []

    def draw(logits: torch.Tensor, *rest: Any, real: Any = sampler.draw) -> torch.Tensor:
        token = real(logits, *rest)
        drawn.append(logits.float().log_softmax(-1).gather(1, token[:, None]))
        return token

    with patch.object(sampler, "draw", draw), patch.object(lm, "stop_ids", set()):  # so that the rows keep their places
        (group,) = sampler.rollout(lm, [question], 8, sampler.Sampling(length, engine=engine), seed=0)
    (batch,) = grpo.completion_states(lm, [(group, [0.0] * 8)], 10**6, share_prompts=True)
    return (grpo.logprobs(lm, batch, 1.0) - torch.cat(drawn, 1).flatten()).exp()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="gsm8k")
    parser.add_argument("--policy", default=common.SMALL_MODEL)
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args()
    problems, rows = data.load_problems(args.data, limit=2), []
    for precision, engine in ("fp32", "loop"), ("bf16", "loop"), ("bf16", "graph"):
        with runtime.computing_in(precision):
            lm = sampler.LanguageModel.load(args.policy)
        ratio = torch.cat([ratios(lm, p.question, engine, args.length) for p in problems])
        figures = (
            ratio.mean(),
            (ratio - 1).abs().mean(),
            (ratio - 1).abs().max(),
            ((ratio - 1).abs() > 0.2).double().mean(),
        )
        rows.append([precision, engine, str(len(ratio)), *(f"{x:.4f}" for x in figures)])
    header = ["precision", "sampler", "tokens", "mean ratio", "mean distance from 1", "largest", "beyond the clip"]
    evaluation.print_table(header, rows)


if __name__ == "__main__":
    main()
