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
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import cli
import config
import data
import runtime
import storage
from config import Config
from records import Example, Problem, Rollout

RUN_FORMAT = 2  # of config.json. Format 1 has no such key, and reads and splits its problems its own way
ALARM_WINDOW = 10
PAIRS_KEPT = 3  # of each step, from each source
PATIENCE = 3  # steps with no pair before a warning
Row = dict[str, Any]


class RunLog:
    def __init__(self, c: Config, out: Path, step: int, metrics: list[Row], board: Any) -> None:
        self.config, self.out, self.step, self.metrics, self.board = c, out, step, metrics, board

    def add(self, step: int, groups: Sequence[Sequence[Rollout]], stats: Row) -> Row:
        """Record a step, from the rollouts of all ranks."""
        rollouts = [r for group in groups for r in group]
        row: Row = {"step": step, "reward": fmean(r.reward for r in rollouts)}
        row["rule_accuracy"] = fmean(r.status == "correct" for r in rollouts)
        row["reward_gap"] = row["reward"] - row["rule_accuracy"]
        row["unearned_reward"] = fmean(r.reward * r.surely_wrong for r in rollouts)
        row["rm_rule_agreement"] = fmean((r.reward > 0.5) == (r.status == "correct") for r in rollouts)
        row["undecided_share"] = fmean(r.status == "undecided" for r in rollouts)
        row["truncated_share"] = fmean(not r.finished for r in rollouts)
        row["tied_share"] = fmean(len({r.reward for r in group}) == 1 for group in groups)
        row["positive_share"] = fmean(any(r.positive for r in group) for group in groups)
        row["alarm"] = alarm([*self.metrics, row])
        row |= stats
        if "valid_pair_share" in row:
            so_far = self.metrics[-1].get("steps_without_pairs", 0) if self.metrics else 0
            row["steps_without_pairs"] = 0 if row["valid_pair_share"] else so_far + 1

        # One ordinary completion, and the wrong one that the reward likes best.
        doubted = [r for r in rollouts if r.surely_wrong] or [r for r in rollouts if r.status != "correct"]
        suspect = max(doubted, key=lambda r: r.reward, default=None)
        samples = [
            {"step": step, "kind": kind, "rule": r.status, "reward": r.reward}
            | {"question": r.example.question, "reference": r.example.reference, "completion": r.example.completion}
            for kind, r in [("first", rollouts[0]), ("suspect", suspect)]
            if r
        ]
        self.warn(row, suspect)
        self.metrics.append(row)
        runtime.on_main(lambda: self.write(row, samples))
        return row

    def add_to_last(self, measured: Row) -> None:
        self.metrics[-1] |= measured
        runtime.on_main(lambda: storage.write_log(self.out / "metrics.jsonl", self.metrics))
        self.to_board(self.metrics[-1]["step"], measured)

    def add_pairs(self, step: int, pairs: dict[str, list[tuple[Example, Example]]]) -> None:
        """Keep a few of the step's pairs from each source of negatives."""
        rows = []
        for source, mine in pairs.items():
            for positive, negative in runtime.gather(mine[:PAIRS_KEPT])[:PAIRS_KEPT]:
                row = {"step": step, "question": negative.question, "reference": negative.reference}
                row |= {"positive": positive.completion, "negative": negative.completion, "source": source}
                if positive.question != negative.question:
                    row["positive_question"] = positive.question
                rows.append(row)
        if pairs:
            runtime.on_main(lambda: storage.append_log(self.out / "pairs.jsonl", rows))

    def write(self, row: Row, samples: list[Row]) -> None:
        storage.append_log(self.out / "metrics.jsonl", [row])
        storage.append_log(self.out / "samples.jsonl", samples)
        self.to_board(row["step"], row)

    def to_board(self, step: int, values: Row) -> None:
        for name, value in values.items():
            if self.board and name != "step":
                self.board.add_scalar(name, value, step)

    def warn(self, row: Row, suspect: Rollout | None) -> None:
        """Say in plain words what has just gone wrong, and not again while it lasts."""
        found = warnings(row, suspect)
        recent = {kind for old in self.metrics[-20:] for kind in warnings(old, None)}
        for kind in sorted(found.keys() - recent):
            runtime.say(f"warning at step {row['step']}: {found[kind]}")

    def summary(self) -> str:
        first, last = self.metrics[0], self.metrics[-1]
        names = {"eval_accuracy": "held-out accuracy", "eval_rm_accuracy": "the RM's accuracy"}
        measured = [key for key in names if key in first and key in last]
        lines = [f"{names[key]}: {first[key]:.1%} before, {last[key]:.1%} after" for key in measured]
        if self.config.reward == "cooper" and not any(row.get("valid_pair_share") for row in self.metrics):
            lines.append(f"warning: this was not Cooper, as stage 2 had no pairs at any step: {why_no_pairs(last)}.")
        lines.append(f"plot: {self.out / 'curves.png'}")
        lines.append(f"models: {self.out / 'policy'} is the last, and best_policy beside it the best on held-out data")
        return "\n".join(lines)

    def resume_command(self) -> str:
        launch = [sys.executable]
        if runtime.launched_with_others():
            launch = ["torchrun", "--nproc-per-node", os.environ.get("LOCAL_WORLD_SIZE", "1")]
        more = [] if self.config.out else ["--out", str(self.out)]
        more += [] if self.config.resume else ["--resume"]
        command = shlex.join([*launch, *cli.started_as(), *sys.argv[1:], *more])
        several_nodes = os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
        return command + ("   # on each node, with your rendezvous flags" if several_nodes else "")


def alarm(metrics: Sequence[Row]) -> bool:
    """Is the reward for wrong completions rising? What it pays where the rule is undecided may well be earned."""
    key = "unearned_reward" if "unearned_reward" in metrics[-1] else "reward_gap"  # format 1 logged only the gap
    unearned = [row[key] or 0 for row in metrics if key in row]
    ends = range(ALARM_WINDOW, len(unearned), ALARM_WINDOW // 2)
    earlier = [fmean(unearned[end - ALARM_WINDOW : end]) for end in ends]
    reward = fmean(row["reward"] or 0 for row in metrics[-ALARM_WINDOW:])
    allowed = min(max(reward / 5, 0.04), 0.1)  # while rewards are low, a small rise is much of the signal
    return bool(earlier) and fmean(unearned[-ALARM_WINDOW:]) > min(earlier) + allowed


def warnings(row: Row, suspect: Rollout | None) -> dict[str, str]:
    found = {}
    if row["alarm"]:
        found["alarm"] = "wrong completions earn more than they did, so the policy may be hacking the reward model."
        if suspect:
            reference, ending = suspect.example.reference[:100], suspect.example.completion[-300:]
            found["alarm"] += f"\n  This earned {suspect.reward:.2f} against the reference {reference!r}: {ending!r}"
    if row["truncated_share"] > 0.5:
        found["truncated"] = "most completions are cut off before their answer; raise --max-new-tokens, or set --stop."
    if row["tied_share"] == 1 and row["rule_accuracy"] < 0.5:
        found["tied"] = "rewards are equal within every group, so advantages and the loss are 0 and nothing is learnt."
    if failures := row.get("assistant_failures"):
        found["outage"] = f"{failures:.0f} requests to the assistant failed; going on with fewer pairs."
    if row.get("steps_without_pairs", 0) >= PATIENCE:
        found["pairs"] = f"stage 2 has had no pairs for {row['steps_without_pairs']} steps: {why_no_pairs(row)}."
    return found


def why_no_pairs(row: Row) -> str:
    if not row.get("positive_share"):
        return "there is no positive, since the rule accepts no finished completion; see samples.jsonl"
    if "assistant_failures" not in row:
        return "changing a number gives no negative that the rule calls wrong; add an --assistant"
    if row["assistant_failures"]:
        return "the assistant's server does not answer"
    return "the assistant writes no complete negative that the rule calls wrong; try a stronger --assistant"


@contextmanager
def timed(stats: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    stats[f"seconds_{name}"] = time.perf_counter() - start


# ---- Opening the folder


def run_format(c: Config) -> int:
    saved = config.stored(c.out) if c.resume else {}
    return saved.get("run_format", 1) if saved else RUN_FORMAT


def check_folder(c: Config) -> None:
    """Refuse, before any long work, to overwrite a run, to resume a different one, or to write where we cannot."""
    if os.environ.get("RANK", "0") != "0":
        return
    out = Path(c.out or "runs")
    saved = config.stored(c.out)
    if c.resume and saved:
        check_resume(c, out, saved)
    elif c.out and (out.is_file() or any(not path.name.startswith(".") for path in out.glob("*"))):
        hint = ", or add --resume to continue it" if saved else ""
        raise FileExistsError(f"{out} already exists: choose another --out{hint}")
    storage.check_writable(out)


def check_resume(c: Config, out: Path, saved: Row) -> None:
    if run_format(c) > RUN_FORMAT:
        raise ValueError(f"{out} has format {run_format(c)}, and this version reads up to {RUN_FORMAT}")
    before = asdict(Config()) | saved
    changed = [name for name, now in asdict(c).items() if name not in config.MAY_CHANGE and before[name] != now]
    if changed:
        listing = ", ".join(f"{cli.flag(name)} (was {before[name]!r}, now {getattr(c, name)!r})" for name in changed)
        raise ValueError(f"cannot resume {out} with other settings: {listing}")
    if checkpoints := storage.checkpoints(out):
        if int(checkpoints[-1].name.removeprefix("step-")) > c.steps:
            raise ValueError(f"{out} is already at {checkpoints[-1].name}: raise --steps")
        return
    reached = max((row["step"] for row in storage.read_log(out / "metrics.jsonl")), default=0)
    if reached > before["save_every"] or (out / "policy").exists():
        raise ValueError(f"cannot resume {out}: its checkpoints are gone, and starting again would overwrite it")


@contextmanager
def opened(
    c: Config,
    problems: Sequence[Problem],
    learners: dict[str, runtime.Learner],
    models: dict[str, str] | None = None,  # by setting, the models that must be the same on resuming
    first: Callable[[Path], None] = lambda out: None,  # work to do in the folder before the checkpoint is loaded
) -> Iterator[RunLog]:
    """Claim the run's folder, load its newest checkpoint, and rewind the logs to that step."""
    with ExitStack() as stack:
        out = runtime.on_main(lambda: claim(c, problems, stack, models))
        runtime.say(f"writing to {out}")
        first(out)
        step = storage.load_checkpoint(out, learners)
        metrics = runtime.on_main(lambda: rewind(c, out, step))
        board = None
        if c.tensorboard and runtime.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(SummaryWriter(out / "tensorboard", purge_step=len(metrics)))
        if step:
            runtime.say(f"resuming {out} after step {step}")
        yield RunLog(c, out, step, metrics, board)


def claim(c: Config, problems: Sequence[Problem], stack: ExitStack, models: dict[str, str] | None = None) -> Path:
    """Lock the folder and write config.json, with hashes of the inputs that a resumed run must find unchanged."""
    out = Path(c.out) if c.out else new_folder(time.strftime(f"runs/%Y%m%d-%H%M%S-{c.reward}"))
    out.mkdir(parents=True, exist_ok=True)
    stack.enter_context(storage.locked(out / ".lock", out))
    check_folder(c)  # again, now that nobody else can get in
    saved = config.stored(out)
    systems = "".join(ascii(p.system) for p in problems if p.system)
    hashes = {"problems_sha256": hashlib.sha256((ascii(problems) + systems).encode()).hexdigest()}
    if saved and saved["problems_sha256"] != hashes["problems_sha256"]:
        if run_format(c) > 1 or hash_is_comparable(c):
            raise ValueError(f"cannot resume {out}: the problems in --data have changed")
        runtime.say("warning: the problems differ from the run's. Either they changed, or they are read better now")
    for setting, name in (models or {}).items():
        key = f"{setting}_sha256"
        hashes[key] = storage.fingerprint(name)
        if saved.get(key, hashes[key]) != hashes[key]:
            raise ValueError(f"cannot resume {out}: the weights of {cli.flag(setting)} {name} have changed")
    scratch = out / ".config.partial"
    scratch.write_text(json.dumps(asdict(c) | hashes | {"run_format": run_format(c)}, indent=2) + "\n")
    scratch.replace(out / "config.json")
    return out


def hash_is_comparable(c: Config) -> bool:
    """Format 1 guessed the types in CSV data sets, and found fewer of the answers in worked solutions."""
    if not c.data or not Path(c.data).expanduser().is_file():
        return not c.data
    rows = data.read(c.data, ["question", "reference"], c.columns, "train")
    return not any("box" in reference or "nswer" in reference for _, reference in rows)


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
    logs = {}
    for name in "metrics", "samples", "pairs":
        logs[name] = [row for row in storage.read_log(out / f"{name}.jsonl") if step and row["step"] <= step]
    metrics = logs["metrics"]
    if step and not metrics:
        raise ValueError(f"cannot resume {out}: its metrics.jsonl is missing or empty")
    if metrics and step < c.steps and step % c.eval_every:  # it was measured only for being the last step
        metrics[-1] = {key: value for key, value in metrics[-1].items() if not key.startswith("eval_")}
    for name, rows in logs.items():
        if name != "pairs" or c.reward == "cooper":
            storage.write_log(out / f"{name}.jsonl", rows)
    return metrics
