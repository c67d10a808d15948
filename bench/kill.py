"""SIGKILL a run at random moments, half of them during a save. Each resume must end where an undisturbed run does.

python bench/kill.py [--kills 20] [--processes 1] [-- flags for cooper.py]
"""

import argparse
import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COOPER = Path(__file__).resolve().parent.parent / "cooper.py"


def outcome(out: Path) -> dict:
    """A run's final weights, samples, pairs and metrics, timings aside."""
    names = "policy/model.safetensors", "reward_model/model.safetensors", "samples.jsonl", "pairs.jsonl"
    hashes = {name: hashlib.sha256((out / name).read_bytes()).hexdigest() for name in names if (out / name).exists()}
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    metrics = [{key: value for key, value in row.items() if not key.startswith("seconds_")} for row in rows]
    return hashes | {"metrics": metrics}


def workers_of(pid: int) -> list[int]:
    """torchrun puts its workers in sessions of their own, so a signal to its group misses them."""
    return list(map(int, subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("flags", nargs="*", default=["--steps", "8", "--eval-samples", "1"])
    args = parser.parse_args()
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={args.processes}"]
    command = [sys.executable, *launcher * (args.processes > 1), str(COOPER), *args.flags, "--save-every", "2"]

    def start(out: Path) -> subprocess.Popen:
        with out.with_suffix(".log").open("a") as log:
            process = subprocess.Popen([*command, "--resume", "--out", out], stdout=log, stderr=log)
        while not (out / "config.json").exists() and process.poll() is None:
            time.sleep(0.005)
        return process

    rng, matches = random.Random(0), 0
    with tempfile.TemporaryDirectory() as folder:
        process, began = start(Path(folder, "whole")), time.time()
        if process.wait():
            sys.exit(Path(folder, "whole.log").read_text())
        duration = Path(folder, "whole/metrics.jsonl").stat().st_mtime - began
        for i in range(args.kills):
            process = start(out := Path(folder, f"kill{i}"))
            victims = [*workers_of(process.pid), process.pid]
            time.sleep(rng.uniform(0, 0.8 * duration))
            while i % 2 and not any(out.glob("checkpoints/.*.partial")) and not (out / "policy").exists():
                time.sleep(0.0005)
            for pid in victims:
                os.kill(pid, signal.SIGKILL)
            process.wait()
            moment = "during a save" if any(out.glob("checkpoints/.*.partial")) else "between saves"
            newest = max((path.name for path in out.glob("checkpoints/step-*")), default="none")
            same = start(out).wait() == 0 and outcome(out) == outcome(Path(folder, "whole"))
            matches += same
            print(f"killed {moment}, last checkpoint {newest}: {'same' if same else 'DIFFERENT'}", flush=True)
    print(f"{matches} of {args.kills} resumed runs match the undisturbed one")
    sys.exit(matches != args.kills)


if __name__ == "__main__":
    main()
