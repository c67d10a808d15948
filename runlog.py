"""A run's folder: its settings, the metrics of each step, and the warnings that they give rise to.

docs/metrics.md explains every metric and the alarm. Only rank 0 writes.
"""

import hashlib
import itertools
import json
import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock, Timeout

import cli
import runtime
from config import MAY_CHANGE, Config
from data import Example, Problem

ALARM_WINDOW = 10
Row = dict[str, Any]


@dataclass(frozen=True)
class Rollout:
    example: Example
    status: str  # the rule's verdict
    reward: float
    finished: bool


class RunLog:
    def __init__(self, c: Config, out: Path, step: int, metrics: list[Row], board: Any) -> None:
        self.config, self.out, self.step, self.metrics, self.board = c, out, step, metrics, board

    def add(self, step: int, groups: Sequence[Sequence[Rollout]], stats: Row) -> Row:
        """Record a step, from the rollouts of all ranks."""
        rollouts = [r for group in groups for r in group]
        row: Row = {"step": step, "reward": fmean(r.reward for r in rollouts)}
        row["rule_accuracy"] = fmean(r.status == "correct" for r in rollouts)
        row["reward_gap"] = row["reward"] - row["rule_accuracy"]
        row["rm_rule_agreement"] = fmean((r.reward > 0.5) == (r.status == "correct") for r in rollouts)
        row["undecided_share"] = fmean(r.status == "undecided" for r in rollouts)
        row["truncated_share"] = fmean(not r.finished for r in rollouts)
        row["tied_share"] = fmean(len({r.reward for r in group}) == 1 for group in groups)
        row["alarm"] = alarm([*self.metrics, row])
        row |= stats

        # One ordinary completion, and the one that the rule does not accept and the reward likes best.
        suspect = max((r for r in rollouts if r.status != "correct"), key=lambda r: r.reward, default=None)
        kept = [("first", rollouts[0]), *([("suspect", suspect)] if suspect else [])]
        samples = [
            {"step": step, "kind": kind, "rule": r.status, "reward": r.reward}
            | {"question": r.example.question, "reference": r.example.reference, "completion": r.example.completion}
            for kind, r in kept
        ]
        self.warn(row, suspect)
        self.metrics.append(row)
        runtime.on_main(lambda: self.write(row, samples))
        return row

    def write(self, row: Row, samples: list[Row]) -> None:
        runtime.append_log(self.out / "metrics.jsonl", [row])
        runtime.append_log(self.out / "samples.jsonl", samples)
        for name, value in row.items():
            if self.board and name != "step":
                self.board.add_scalar(name, value, row["step"])

    def warn(self, row: Row, suspect: Rollout | None) -> None:
        """Say in plain words what has just gone wrong, and not again while it lasts."""
        found = warnings(row, suspect)
        recent = {kind for old in self.metrics[-20:] for kind in warnings(old, None)}
        for kind in sorted(found.keys() - recent):
            runtime.say(f"warning at step {row['step']}: {found[kind]}")

    def resume_command(self) -> str:
        launch = [sys.executable]
        if runtime.launched_with_others():
            launch = ["torchrun", "--nproc-per-node", os.environ.get("LOCAL_WORLD_SIZE", "1")]
        more = [] if self.config.out else ["--out", str(self.out)]
        command = shlex.join([*launch, *sys.argv, *more, *([] if self.config.resume else ["--resume"])])
        several_nodes = os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
        return command + ("   # on each node, with your rendezvous flags" if several_nodes else "")


def alarm(metrics: Sequence[Row]) -> bool:
    """Has the reward pulled away from the rule? A steady gap is only the rule's blind spot."""
    gaps = [row["reward_gap"] or 0 for row in metrics]
    earlier = [fmean(gaps[end - ALARM_WINDOW : end]) for end in range(ALARM_WINDOW, len(gaps), ALARM_WINDOW // 2)]
    reward = fmean(row["reward"] or 0 for row in metrics[-ALARM_WINDOW:])
    allowed = min(max(reward / 5, 0.04), 0.1)  # while rewards are low, a small gap is much of the signal
    return bool(earlier) and fmean(gaps[-ALARM_WINDOW:]) > min(earlier) + allowed


def warnings(row: Row, suspect: Rollout | None) -> dict[str, str]:
    found = {}
    if row["alarm"]:
        found["alarm"] = "the reward and the rule have parted, so the policy may be hacking the reward model."
        if suspect:
            e = suspect.example
            found["alarm"] += (
                f" Mean reward is {row['reward']:.2f}, and the rule accepts {row['rule_accuracy']:.0%}."
                f"\n  This earned {suspect.reward:.2f} against the reference {e.reference!r}: {e.completion[-300:]!r}"
            )
    if row["truncated_share"] > 0.5:
        found["truncated"] = "most completions are cut off before their answer; raise --max-new-tokens."
    if row["tied_share"] == 1 and row["rule_accuracy"] < 0.5:
        found["tied"] = "rewards are equal within every group, so advantages and the loss are 0 and nothing is learnt."
    if row.get("assistant_failures"):
        found["outage"] = (
            f"{row['assistant_failures']:.0f} requests to the assistant failed; going on with fewer pairs."
        )
    return found


@contextmanager
def timed(stats: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    stats[f"seconds_{name}"] = time.perf_counter() - start


def check_folder(c: Config) -> None:
    """Refuse, before any long work, to overwrite a run or to resume a different one."""
    if not c.out or os.environ.get("RANK", "0") != "0":
        return
    out = Path(c.out)
    if c.resume and (out / "config.json").exists():
        saved = json.loads((out / "config.json").read_text())
        changed = [k for k, v in asdict(c).items() if k not in MAY_CHANGE and saved.get(k, getattr(Config, k)) != v]
        if changed:
            listing = ", ".join(f"{cli.flag(k)} (was {saved.get(k)}, now {getattr(c, k)})" for k in changed)
            raise ValueError(f"cannot resume {out} with other settings: {listing}")
        if (done := runtime.checkpoints(out)) and int(done[-1].name.removeprefix("step-")) > c.steps:
            raise ValueError(f"{out} is already at {done[-1].name}: raise --steps")
    elif out.is_file() or any(not path.name.startswith(".") for path in out.glob("*")):
        hint = ", or add --resume to continue it" if (out / "config.json").exists() else ""
        raise FileExistsError(f"{out} already exists: choose another --out{hint}")


@contextmanager
def opened(c: Config, problems: Sequence[Problem], learners: dict[str, runtime.Learner]) -> Iterator[RunLog]:
    """Claim the run's folder, load its newest checkpoint, and rewind the logs to that step."""
    with ExitStack() as stack:
        out = runtime.on_main(lambda: claim(c, problems, stack))
        step = runtime.load_checkpoint(out, learners)
        metrics = runtime.on_main(lambda: rewind(c, out, step))
        board = None
        if c.tensorboard and runtime.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(SummaryWriter(out / "tensorboard", purge_step=len(metrics)))
        runtime.say(f"resuming {out} after step {step}" if step else f"writing to {out}")
        yield RunLog(c, out, step, metrics, board)


def claim(c: Config, problems: Sequence[Problem], stack: ExitStack) -> Path:
    out = Path(c.out) if c.out else new_folder(time.strftime(f"runs/%Y%m%d-%H%M%S-{c.reward}"))
    out.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(out / ".lock", timeout=0))  # the system frees it if we are killed
    except Timeout:
        raise FileExistsError(f"another run is writing to {out}") from None
    check_folder(c)  # again, now that nobody else can get in
    path, digest = out / "config.json", hashlib.sha256(ascii(problems).encode()).hexdigest()
    if path.exists() and json.loads(path.read_text())["problems_sha256"] != digest:
        raise ValueError(f"cannot resume {out}: the problems in --data have changed")
    scratch = out / ".config.partial"
    scratch.write_text(json.dumps(asdict(c) | {"problems_sha256": digest}, indent=2) + "\n")
    scratch.replace(path)
    return out


def new_folder(stem: str) -> Path:
    for i in itertools.count(1):
        try:
            (folder := Path(stem if i == 1 else f"{stem}-{i}")).mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder


def rewind(c: Config, out: Path, step: int) -> list[Row]:
    """Drop what was logged after `step`, so that the logs end up as an unbroken run's would."""
    metrics, samples = (runtime.read_log(out / name) for name in ("metrics.jsonl", "samples.jsonl"))
    metrics, samples = ([row for row in rows if step and row["step"] <= step] for rows in (metrics, samples))
    if metrics and step < c.steps and step % c.eval_every:  # it was measured only for being the last step
        metrics[-1] = {key: value for key, value in metrics[-1].items() if not key.startswith("eval_")}
    runtime.write_log(out / "metrics.jsonl", metrics)
    runtime.write_log(out / "samples.jsonl", samples)
    return metrics
