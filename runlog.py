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
from config import MAY_CHANGE, Config
from records import Example, Problem, Rollout

RUN_FORMAT = 3  # of config.json. 1 has no such key, and reads its problems its own way; 2 has fewer hashes
ALARM_WINDOW = 10
PAIRS_KEPT = 3  # of each step, from each source
PATIENCE = 3  # steps with no pair before a warning
_MODELS = "policy", "reward_model", "rm_base", "assistant"
_REFUSALS = {  # why a rewrite is no negative
    "missing": "gives no complete reply; try a stronger --assistant",
    "length": "writes at another length than the positive; try a stronger --assistant",
    "correct": "leaves the answer right; try a stronger --assistant",
    "undecided": "writes what the rule cannot call wrong; that needs a rule that can say False, or a trusted judge",
}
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
        lines = [f"held-out accuracy: {first['eval_accuracy']:.1%} before, {last['eval_accuracy']:.1%} after"]
        for key, row, which in [
            ("eval_rm", first, "labelled completions, before"),
            ("eval_rm", last, "labelled completions, after"),
            ("eval_rm_live", first, "completions of the starting policy"),
            ("eval_rm_live", last, "completions of the last policy"),
        ]:
            if f"{key}_count" in row:
                lines.append(f"the RM's accuracy: {row[f'{key}_accuracy']:.1%} on {row[f'{key}_count']} {which}")
        lines.append(_unearned_in_words(self.metrics))
        if self.config.reward == "cooper" and not any(row.get("valid_pair_share") for row in self.metrics):
            lines.append(f"warning: this was not Cooper, as stage 2 had no pairs at any step: {why_no_pairs(last)}.")
        lines.append(f"plot: {self.out / 'curves.png'}")
        lines.append(f"models: {self.out / 'policy'} is the last, and best_policy beside it the best on held-out data")
        return "\n".join(lines)

    def _restore(self, learners: dict[str, runtime.Learner], held: ExitStack) -> None:
        """Load the newest checkpoint, and rewind the logs to its step."""
        self.step = storage.load_checkpoint(self.out, learners)
        self.metrics = runtime.on_main(lambda: rewind(self.config, self.out, self.step))
        if self.config.tensorboard and runtime.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            self.board = held.enter_context(SummaryWriter(self.out / "tensorboard", purge_step=len(self.metrics)))
        if self.step:
            runtime.say(f"resuming {self.out} after step {self.step}")

    def _save_after(self, error: Exception, learners: dict[str, runtime.Learner]) -> None:
        """Save the finished steps, unless the error came in the middle of an update."""
        step, counts = len(self.metrics) - 1, learners["policy"].counts
        is_whole = counts["updates"] + counts["skipped"] == step * self.config.updates_per_rollout
        if step > 0 and is_whole and not (self.out / "checkpoints" / f"step-{step:08d}").exists():
            storage.save_checkpoint(self.out, step, learners)
        error.add_note(f"Continue with:\n  {self.resume_command()}")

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


def _unearned_in_words(metrics: Sequence[Row]) -> str:
    paid = [row["unearned_reward"] or 0 for row in metrics if "unearned_reward" in row] or [0]
    change = f"from {fmean(paid[:ALARM_WINDOW]):.2f} to {fmean(paid[-ALARM_WINDOW:]):.2f}"
    alarms = [row["step"] for row in metrics if row["alarm"]]
    if not alarms:
        verdict = "set off no alarm" if len(paid) > 2 * ALARM_WINDOW else "had too few steps to show a trend"
        return f"unearned reward, paid for surely wrong completions, went {change} and {verdict}"
    ending = "the RM may be hacked" if metrics[-1]["alarm"] else f"it had fallen back after step {alarms[-1]}"
    return f"unearned reward, paid for surely wrong completions, rose from step {alarms[0]} and went {change}: {ending}"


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
    commonest = max(_REFUSALS, key=lambda cause: row.get(f"refused_{cause}", 0))
    return f"the assistant {_REFUSALS[commonest]}"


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
    changed = [name for name, now in asdict(c).items() if name not in MAY_CHANGE and before[name] != now]
    if all(str(url).startswith(("http://", "https://")) for url in (before["assistant"], c.assistant)):
        changed = [name for name in changed if name != "assistant"]  # a server may move; its model's name is hashed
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


def _claimed(c: Config, problems: Sequence[Problem], held: ExitStack, *inputs: dict[str, str] | None) -> RunLog:
    log = RunLog(c, runtime.on_main(lambda: claim(c, problems, held, *inputs)), 0, [], None)
    runtime.say(f"writing to {log.out}")
    return log


@contextmanager
def opened(
    c: Config,
    problems: Sequence[Problem],
    learners: dict[str, runtime.Learner],
    models: dict[str, str] | None = None,
    first: Callable[[Path], None] = lambda out: None,  # work to do in the folder before the checkpoint is loaded
) -> Iterator[RunLog]:
    """For a loop of your own: claim the run's folder, and restore what it holds."""
    with ExitStack() as held:
        log = _claimed(c, problems, held, models)
        first(log.out)
        log._restore(learners, held)
        yield log


def claim(
    c: Config,
    problems: Sequence[Problem],
    stack: ExitStack,
    models: dict[str, str] | None = None,  # by setting, the models that must be the same on resuming
    hashes: dict[str, str] | None = None,  # likewise for any other input
) -> Path:
    """Lock the folder and write config.json."""
    out = Path(c.out) if c.out else new_folder(time.strftime(f"runs/%Y%m%d-%H%M%S-{c.reward}"))
    out.mkdir(parents=True, exist_ok=True)
    stack.enter_context(storage.locked(out / ".lock", out))
    check_folder(c)  # again, now that nobody else can get in
    hashes = {"problems": _digest(problems)} | (hashes or {})
    hashes |= {setting: storage.fingerprint(name) for setting, name in (models or {}).items()}
    if run_format(c) == 1 and not hash_is_comparable(c):
        runtime.say("note: this run's format cannot show whether its problems have changed")
        del hashes["problems"]
    _pin(out, hashes, c.allow_changed, asdict(c) | {"allow_changed": [], "run_format": run_format(c)})
    return out


def _pin(out: Path, hashes: dict[str, str], allowed: Sequence[str], settings: Row) -> None:
    """Note in config.json the hashes of what sets the rewards or the scores, and refuse any that has changed."""
    saved = config.stored(out)
    for name, digest in hashes.items():
        setting = "data" if name == "problems" else name
        if saved.get(f"{name}_sha256", digest) != digest and setting not in [a.replace("-", "_") for a in allowed]:
            kind = "problems in" if name == "problems" else "weights of" if name in _MODELS else "contents of"
            what = f"the {kind} {cli.flag(setting) if hasattr(Config, setting) else setting}"
            advice = f"If that is meant, or they are only read better now, add --allow-changed {setting}"
            raise ValueError(f"cannot resume {out}: {what} have changed. {advice}")
    with storage._atomic_file(out / "config.json") as scratch:
        pinned = {f"{name}_sha256": digest for name, digest in hashes.items()}
        scratch.write_text(json.dumps(saved | settings | pinned, indent=2) + "\n")


def _digest(rows: Sequence[Any]) -> str:
    systems = "".join(ascii(row.system) for row in rows if getattr(row, "system", ""))
    return hashlib.sha256((ascii(rows) + systems).encode()).hexdigest()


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
    notes = out / "best_policy" / "notes.json"
    if notes.exists() and json.loads(notes.read_text())["step"] > step:
        storage.remove_folder(out / "best_policy_rewound")
        notes.parent.rename(out / "best_policy_rewound")
        runtime.say(f"note: best_policy came after step {step}, so it is now best_policy_rewound")
    return metrics
