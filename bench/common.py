"""What the benchmarks share. Importing this puts the project's scripts on the path."""

import json
import resource
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def peak_memory() -> float:
    """This process's peak, in GB: of the GPU if it uses one, else resident."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def take_turns(contestants: Sequence[str], repeats: int, *flags: str) -> dict[str, dict[str, float]]:
    """Run this script with `--only NAME` for each contestant in turn, and take medians of the JSON it prints.

    A process for each keeps their peaks of memory apart.
    """
    rows: dict[str, list[dict[str, float]]] = {name: [] for name in contestants}
    for repeat in range(repeats):
        for name in contestants:
            command = [sys.executable, *sys.argv, *flags, "--only", name, "--seed", str(repeat)]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
            rows[name].append(json.loads(done.stdout.splitlines()[-1]))
            print(name, *flags, {key: round(value, 3) for key, value in rows[name][-1].items()}, flush=True)
    return {name: {k: statistics.median(r[k] for r in runs) for k in runs[0]} for name, runs in rows.items()}
