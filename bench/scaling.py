"""Does loading grow linearly with the data, and does memory stay flat over 1,000 steps of the built-in task?"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import common

import data


def load(name: str) -> None:
    count, suffix = name.split(".")
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, name)).open("w") as file:
            file.write("question,answer\n" * (suffix == "csv"))
            for i in range(int(count)):  # no two references alike, so that no cache helps
                row = {"question": f"Problem {i} " + "word " * 50, "answer": f"{i}/{random.randint(2, 99)}"}
                file.write((",".join(row.values()) if suffix == "csv" else json.dumps(row)) + "\n")
        before, start = common.peak_memory(), time.perf_counter()
        assert len(data.load_problems(str(path))) == int(count)
    print(json.dumps({"seconds": time.perf_counter() - start, "gb": common.peak_memory() - before}))


def train() -> None:
    import cooper

    step, peaks = cooper.cooper_step, []
    cooper.cooper_step = lambda *arguments: peaks.append(common.peak_memory()) or step(*arguments)  # type: ignore
    with tempfile.TemporaryDirectory() as folder:
        cooper.main(["--steps", "1000", "--prompts-per-step", "4", "--eval-every", "100", "--out", folder])
    print("peak GB by step:", {i: round(peaks[i - 1], 3) for i in (100, 250, 500, 750, 1000)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["loading", "training"])
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--seed", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        load(args.only)
    elif args.what == "loading":
        common.take_turns([f"{count}.{suffix}" for suffix in ("jsonl", "csv") for count in (10_000, 100_000)], 1)
    else:
        train()
