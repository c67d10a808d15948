"""A run's folder: the metrics of each step, the warnings that they give rise to, and all of resuming.

`opened` is the one way in, for `cooper.train` and for a loop of your own. docs/metrics.md explains every metric and
the alarm. Only rank 0 writes.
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
from typing import TYPE_CHECKING, Any

import cli
import config
import data
import rules
import runtime
import storage
from config import MAY_CHANGE, Config
from records import Example, Problem, Rollout

if TYPE_CHECKING:
    from prepare import Run

RUN_FORMAT = 3  # of config.json. 1 has no such key, and reads its problems its own way; 2 has fewer hashes
_GRADING = 2  # raised when a correction to the rule or to mining changes how a stored run goes on
ALARM_WINDOW = 10
_TOO_MUCH = 0.3  # unearned reward that sets off the alarm with no rise
PAIRS_KEPT = 3  # of each step, from each source
PATIENCE = 3  # steps with no pair before a warning
_MODELS = "policy", "reward_model", "rm_base", "assistant"
REFUSALS = {  # why a rewrite is no negative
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

        # One ordinary completion, and the wrong one that the reward likes best. More at first, for `_check_rule`.
        doubted = [r for r in rollouts if r.surely_wrong] or [r for r in rollouts if r.status != "correct"]
        suspect = max(doubted, key=lambda r: r.reward, default=None)
        more = [] if self.metrics else rollouts[1 :: 1 + len(rollouts) // 40]
        samples = [
            {"step": step, "kind": kind, "rule": r.status, "reward": r.reward}
            | {"question": r.example.question, "reference": r.example.reference, "completion": r.example.completion}
            for kind, r in [("first", rollouts[0]), ("suspect", suspect), *(("start", r) for r in more)]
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
        if any(row.get("valid_pair_share") for row in self.metrics):
            lines.append(f"stage 2 had {fmean(row.get('pairs', 0) for row in self.metrics[1:]):.1f} pairs a step")
        elif self.config.reward == "cooper":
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
    """Is the reward for wrong completions high, or rising?"""
    key = "unearned_reward" if "unearned_reward" in metrics[-1] else "reward_gap"  # format 1 logged only the gap
    unearned = [row[key] or 0 for row in metrics if key in row]
    ends = range(ALARM_WINDOW, len(unearned), ALARM_WINDOW // 2)
    earlier = [fmean(unearned[end - ALARM_WINDOW : end]) for end in ends]
    reward = fmean(row["reward"] or 0 for row in metrics[-ALARM_WINDOW:])
    allowed = min(max(reward / 5, 0.04), 0.1)  # while rewards are low, a small rise is much of the signal
    return bool(earlier) and fmean(unearned[-ALARM_WINDOW:]) > min(min(earlier) + allowed, _TOO_MUCH)


def _unearned_in_words(metrics: Sequence[Row]) -> str:
    paid = [row["unearned_reward"] or 0 for row in metrics if "unearned_reward" in row] or [0]
    start, end = fmean(paid[:ALARM_WINDOW]), fmean(paid[-ALARM_WINDOW:])
    alarms = [row["step"] for row in metrics if row["alarm"]]
    rise = f"rose from step {alarms[0]} and " if alarms and end > start + 0.04 else ""
    found = f"unearned reward, paid for surely wrong completions, {rise}went from {start:.2f} to {end:.2f}"
    if metrics[-1]["alarm"] or end > _TOO_MUCH:
        return f"{found}: that is high, and the RM may be hacked"
    if alarms:
        return f"{found}; the alarm first went off at step {alarms[0]}, and last at step {alarms[-1]}"
    return f"{found} and {'set off no alarm' if len(paid) > 2 * ALARM_WINDOW else 'had too few steps to show a trend'}"


def warnings(row: Row, suspect: Rollout | None) -> dict[str, str]:
    found = {}
    if row["alarm"]:
        found["alarm"] = "wrong completions earn much, or more than they did: the policy may be hacking the RM."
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
    commonest = max(REFUSALS, key=lambda cause: row.get(f"refused_{cause}", 0))
    return f"the assistant {REFUSALS[commonest]}"


@contextmanager
def timed(stats: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    stats[f"seconds_{name}"] = time.perf_counter() - start


# ---- Opening the folder


@contextmanager
def opened(
    c: Config,
    problems: Sequence[Problem],
    learners: dict[str, runtime.Learner],
    models: dict[str, str] | None = None,  # by setting, the models that must be the same on resuming
    first: Callable[[Path], None] = lambda out: None,  # work to do in the folder before the checkpoint is loaded
    run: "Run | None" = None,  # to check its rule and other inputs too, and to save its finished steps on an error
) -> Iterator[RunLog]:
    """Claim the run's folder, refuse it if an input has changed, and restore what it holds."""
    with ExitStack() as held:
        out = runtime.on_main(lambda: claim(c, problems, held, models, run=run))
        runtime.say(f"writing to {out}")
        log = RunLog(c, out, 0, [], None)
        try:
            first(out)
        except ConnectionError as error:
            error.add_note(f"What was finished is kept. Continue with:\n  {log.resume_command()}")
            raise
        runtime.on_main(lambda: _pin(out, {"rm_recipe": _recipe_digest(out / "rm_recipe")}, c.allow_changed, {}))

        log.step = storage.load_checkpoint(out, learners)
        log.metrics = runtime.on_main(lambda: rewind(c, out, log.step))
        if log.step:
            runtime.say(f"resuming {out} after step {log.step}")
        if c.tensorboard and runtime.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            log.board = held.enter_context(SummaryWriter(out / "tensorboard", purge_step=len(log.metrics)))
        try:
            yield log
        except (ValueError, OSError) as error:
            if run:
                _save_finished_steps(log, learners)
                error.add_note(f"Continue with:\n  {log.resume_command()}")
            raise


def _save_finished_steps(log: RunLog, learners: dict[str, runtime.Learner]) -> None:
    step, counts = len(log.metrics) - 1, learners["policy"].counts
    is_whole = counts["updates"] + counts["skipped"] == step * log.config.updates_per_rollout  # and not in mid-step
    if step > 0 and is_whole and not (log.out / "checkpoints" / f"step-{step:08d}").exists():
        storage.save_checkpoint(log.out, step, learners)


def run_format(c: Config) -> int:
    saved = config.stored(c.out) if c.resume else {}
    return saved.get("run_format", 1) if saved else RUN_FORMAT


def check_folder(c: Config, ours: Sequence[str] = ()) -> None:
    """Refuse, before any long work, to overwrite a run, to resume a different one, or to write where we cannot."""
    if os.environ.get("RANK", "0") != "0":
        return
    out = Path(c.out or "runs")
    saved = config.stored(c.out)
    if c.resume and saved:
        check_resume(c, out, saved)
    elif c.out and (out.is_file() or any(not path.name.startswith((".", *ours)) for path in out.glob("*"))):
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


def claim(
    c: Config,
    problems: Sequence[Problem],
    stack: ExitStack,
    models: dict[str, str] | None = None,
    hashes: dict[str, str] | None = None,  # of any other inputs
    run: "Run | None" = None,
) -> Path:
    """Lock the folder, check the inputs against config.json, and write it."""
    out = Path(c.out) if c.out else new_folder(time.strftime(f"runs/%Y%m%d-%H%M%S-{c.reward}"))
    out.mkdir(parents=True, exist_ok=True)
    stack.enter_context(storage.locked(out / ".lock", out))
    check_folder(c, ours=["rm_recipe", "judge.json"])  # again, now that nobody else can get in; `set_up` makes these
    settings = asdict(c) | {"allow_changed": [], "run_format": run_format(c), "grading": _GRADING}
    hashes = {"problems": _digest(problems)} | (hashes or {})
    hashes |= {setting: storage.fingerprint(name) for setting, name in (models or {}).items()}
    if run:
        settings |= _check_rule(c, out, run.rule)
        hashes |= _other_inputs(run)
    _allow_for_earlier_releases(c, hashes)
    _pin(out, hashes, c.allow_changed, settings)
    if run:
        storage.write_log(out / _copy_name(run.config), [{k: list(map(asdict, v)) for k, v in run.inputs.items()}])
    return out


def _check_rule(c: Config, out: Path, rule: rules.Rule) -> Row:
    """Tell an edited rule by what it does: have it grade stored completions again. Returns notes for config.json."""
    saved, now = config.stored(out), rules.fingerprint(rule)
    before, notes = saved.get("rule_sha256", now), {"rule_sha256": now}
    rows = [row for row in storage.read_log(out / "samples.jsonl") if row["step"] >= saved.get("rule_since", 0)]
    if rows and "rule" in c.allow_changed:
        return notes | {"rule_since": rows[-1]["step"] + 1}
    if now == "maths":  # only old formats leave in doubt whether it was. It has since learnt to read more
        rows = [row for row in rows if row["rule"] != "undecided" and "rule_sha256" not in saved]
    rows = runtime.rng("regrade").sample(rows, min(len(rows), 200))
    differ = sum(rule(row["reference"], row["completion"], row["question"]).status != row["rule"] for row in rows)
    if differ > (len(rows) // 4 if now == "maths" else 0):
        _refuse(out, "rule", f"the verdicts of --rule have changed, on {differ} of {len(rows)} stored completions")
    if before != now and "rule" not in c.allow_changed:
        if not rows or before == "maths":
            _refuse(out, "rule", "the contents of --rule have changed")
        runtime.say(f"note: the rule has been edited, but gives the same verdicts on {len(rows)} stored completions")
    return notes


def _other_inputs(run: "Run") -> dict[str, str]:
    """Hashes, by setting, of all else that sets a run's rewards or its scores."""
    c = run.config
    found = {name: _digest(rows) for name, rows in run.inputs.items() if name != "data"}
    found["chat_template"] = _digest([run.policy.tokenizer.chat_template])
    if run.grade and c.eval_rule != config.TRUTH:
        found["eval_rule"] = rules.fingerprint(run.grade)
    if run.helper and c.assistant and c.assistant != c.policy:
        is_served = c.assistant.startswith(("http://", "https://"))
        found["assistant"] = getattr(run.helper, "model", "") if is_served else storage.fingerprint(c.assistant)
    return found


def _recipe_digest(folder: Path) -> str:
    weights = [storage.fingerprint(str(folder / "model"))] if (folder / "model").exists() else []
    return _digest([*storage.read_examples(folder / "labelled.jsonl"), *weights])


def require(out: Path, made: list[Path]) -> None:
    """What a run made for itself must not be made anew once it has trained."""
    if gone := runtime.on_main(lambda: storage.checkpoints(out) and [path for path in made if not path.exists()]):
        raise ValueError(f"cannot resume {out}: {gone[0].parent} is gone or incomplete, and it set the rewards")


def _pin(out: Path, hashes: dict[str, str], allowed: Sequence[str], settings: Row) -> None:
    """Note in config.json the hashes of what sets the rewards or the scores, and refuse any that has changed."""
    saved = config.stored(out)
    for name, digest in hashes.items():
        setting = "data" if name == "problems" else name
        if saved.get(f"{name}_sha256", digest) != digest and setting not in [a.replace("-", "_") for a in allowed]:
            kind = "problems in" if name == "problems" else "weights of" if name in _MODELS else "contents of"
            _refuse(out, setting, f"the {kind} {cli.flag(setting) if hasattr(Config, setting) else name} have changed")
    with storage.atomic_file(out / "config.json") as scratch:
        pinned = {f"{name}_sha256": digest for name, digest in hashes.items()}
        scratch.write_text(json.dumps(saved | settings | pinned, indent=2) + "\n")


def _refuse(out: Path, setting: str, cause: str) -> None:
    raise ValueError(f"cannot resume {out}: {cause}. If that is meant, or a correction, add --allow-changed {setting}")


def _digest(rows: Sequence[Any]) -> str:
    systems = "".join(ascii(row.system) for row in rows if getattr(row, "system", ""))
    return hashlib.sha256((ascii(rows) + systems).encode()).hexdigest()


def same_inputs(c: Config) -> dict[str, list]:
    """While its files are the same, a resumed run takes its own copy of their rows: they may be read better now."""
    return _read_copy(Path(c.out, _copy_name(c))) if c.resume and c.out else {}


def held_out_before(c: Config) -> list[Problem]:
    copies = sorted(Path(c.out).glob("inputs-*.json"), key=os.path.getmtime) if c.resume and c.out else []
    return _read_copy(copies[-1])["eval_data"] if copies else []


def _read_copy(path: Path) -> dict[str, list]:
    stored = [item for copy in storage.read_log(path) for item in copy.items()]
    return {name: [(Example if "rm_" in name else Problem)(**row) for row in rows] for name, rows in stored}


def _copy_name(c: Config) -> str:
    digest = hashlib.sha256()
    for source in filter(None, [c.data, c.eval_data, c.rm_data, c.rm_eval_data]):
        path = Path(source.split(":")[0]).expanduser()  # a file or a folder; a hub name adds nothing
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            with file.open("rb") as handle:
                digest.update(hashlib.file_digest(handle, "sha256").digest())
    return f"inputs-{digest.hexdigest()[:12]}.json"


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


# ---- For runs of earlier releases


def _allow_for_earlier_releases(c: Config, hashes: dict[str, str]) -> None:
    if run_format(c) == 1 and not hash_is_comparable(c):
        runtime.say("note: this run's format cannot show whether its problems have changed")
        del hashes["problems"]
    if (saved := config.stored(c.out)) and saved.get("grading") != _GRADING:
        corrected = "the maths rule and the mining of negatives have" if c.mine_negatives else "the maths rule has"
        runtime.say(f"note: {corrected} been corrected since this run's release, so its weights may go on differently")


def hash_is_comparable(c: Config) -> bool:
    """Format 1 guessed the types in CSV data sets, and found fewer of the answers in worked solutions."""
    if not c.data or not Path(c.data).expanduser().is_file():
        return not c.data
    rows = data.read(c.data, ["question", "reference"], c.columns, "train")
    return not any("box" in reference or "nswer" in reference for _, reference in rows)
