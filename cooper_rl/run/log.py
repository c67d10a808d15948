"""A run's logs and checkpoints, and putting them back in order when it resumes. Only rank 0 writes."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cooper_rl import cli, cooper, runtime, storage
from cooper_rl.config import Config
from cooper_rl.report import metrics
from cooper_rl.rules import Rule
from cooper_rl.run import resume
from cooper_rl.run.state import Run

Row = dict[str, Any]  # one line of a log
LOGS = "metrics", "samples", "pairs", "refused", "held_out"
LOGGED = 3  # of a step's pairs from each source, and of its rejected rewrites for each cause
FIRST_SAMPLES = 40  # completions that the first step logs, so that a later edit to the rule shows in their verdicts
QUIET_STEPS = 20  # a warning is not repeated while it has applied within so many steps


class RunLog:
    def __init__(self, run: Run, record: resume.Record) -> None:
        self.run, self.config, self.record, self.out = run, run.config, record, record.out
        self.metrics: list[Row] = []
        self.step = 0  # the last one that was finished
        self.board: Any = None  # TensorBoard's writer
        self.stop_requested: Callable[[], bool] = lambda: False

    def steps(self) -> Iterator[int]:
        """The steps that are left. SIGTERM or Ctrl-C ends them after the current one, and so does starvation."""
        total = self.config.steps
        bar = runtime.progress(range(self.step + 1, total + 1), self.config.reward, initial=self.step, total=total)
        with runtime.stop_requests() as self.stop_requested:
            for step in bar:
                cooper.SECONDS.clear()
                yield step
                self._stop_if_requested()  # the request may have come during a checkpoint or an evaluation
                if metrics.is_starved(self.metrics):
                    return self.save_finished_steps()
                bar.set_postfix({key: f"{self.metrics[-1][key]:.2f}" for key in ("reward", "rule_accuracy")}, False)

    def _stop_if_requested(self) -> None:
        if self.stop_requested():
            raise InterruptedError(f"stopped after step {self.step}")

    # ---- Writing

    def add(self, number: int, mine: cooper.Step) -> Row:
        """Record a step. Every rank must call this with its own part."""
        step = cooper.Step(*map(runtime.gather, (mine.rollouts, mine.pairs, mine.mined, mine.rejected)))  # type: ignore[arg-type]
        if number:
            seconds = {f"seconds_{part}": spent for part, spent in cooper.SECONDS.items()}
            sums = runtime.total(list(mine.stats.values()))
            totals = {name: type(value)(total) for (name, value), total in zip(mine.stats.items(), sums, strict=True)}
            step.stats = totals | self.run.health() | seconds
        step.scores = dict(runtime.gather(list(mine.scores.items())))
        row = metrics.of_step(number, step, self.metrics)
        rollouts = [r for group in step.rollouts for r in group]
        doubted = [r for r in rollouts if r.surely_wrong] or [r for r in rollouts if r.status != "correct"]
        suspect = max(doubted, key=lambda r: r.reward, default=None)  # the highest-reward wrong completion

        source = self.config.source_of_negatives
        found = metrics.warnings(row, source, suspect)
        recent = {kind for old in self.metrics[-QUIET_STEPS:] for kind in metrics.warnings(old, source)}
        for kind in sorted(found.keys() - recent):
            runtime.say(f"warning at step {number}: {found[kind]}")

        samples = self._sample_rows(rollouts, suspect)
        self.metrics.append(row)
        self.step = number
        pairs, refused = list(self._pair_rows(step)), list(_rejection_rows(step))
        runtime.on_main(lambda: self._append(samples=samples, pairs=pairs, refused=refused, metrics=[row]))
        self._to_board(row)
        self._stop_if_requested()
        return row

    def _sample_rows(self, rollouts: list[cooper.Scored], suspect: cooper.Scored | None) -> list[Row]:
        start = [] if self.metrics else rollouts[1 :: 1 + len(rollouts) // FIRST_SAMPLES]
        chosen = [("first", rollouts[0]), ("suspect", suspect), *(("start", each) for each in start)]
        return [
            {"kind": kind, "rule": r.status, "reward": r.reward} | storage.texts_of(r.example)
            for kind, r in chosen
            if r
        ]

    def _pair_rows(self, step: cooper.Step) -> Iterator[Row]:
        for source, pairs in (self.config.source_of_negatives, step.pairs), ("mined", step.mined):
            for positive, negative in pairs[:LOGGED]:
                row = storage.texts_of(negative, "negative") | {"positive": positive.completion, "source": source}
                row |= {"positive_score": step.scores.get(positive), "negative_score": step.scores.get(negative)}
                is_borrowed = positive.question != negative.question  # a mined negative may borrow its positive
                yield row | {"positive_question": positive.question} if is_borrowed else row

    def add_evaluation(self, held_out: list[Row], measured: Row) -> None:
        """Add an evaluation to the latest step, in place of any that it had."""
        self.metrics[-1] |= measured

        def write() -> None:
            earlier = [row for row in storage.read_log(self.out / "held_out.jsonl") if row["step"] < self.step]
            storage.write_log(self.out / "held_out.jsonl", earlier + [{"step": self.step} | row for row in held_out])
            storage.write_log(self.out / "metrics.jsonl", self.metrics)

        runtime.on_main(write)
        self._to_board(measured)

    def _append(self, **logs: list[Row]) -> None:
        for name, rows in logs.items():
            if rows or (name == "pairs" and self.config.reward == "cooper"):
                storage.append_log(self.out / f"{name}.jsonl", [{"step": self.step} | row for row in rows])

    def _to_board(self, values: Row) -> None:
        for name, value in values.items():
            if self.board and name != "step" and not isinstance(value, str):
                self.board.add_scalar(name, value, self.step)
                self.board.flush()

    # ---- Stopping and resuming

    def save_checkpoint(self) -> None:
        storage.save_checkpoint(self.out, self.step, self.run.optimizers, self.run.state)

    def save_checkpoint_if_due(self) -> None:
        if self.step % self.config.save_every == 0 or self.step == self.config.steps:
            self.save_checkpoint()

    def save_finished_steps(self) -> None:
        """After an early end. If the policy was already updated in the next step, there is no whole step to save."""
        counts = self.run.optimizers["policy"].counts
        is_whole = counts["updates"] + counts["skipped"] == self.step * self.config.updates_per_rollout
        if is_whole and not (self.out / "checkpoints" / f"step-{self.step:08d}").exists():
            self.save_checkpoint()
            runtime.on_main(lambda: storage.write_log(self.out / "metrics.jsonl", self.metrics))

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """After an error, save the finished steps, and add the command that resumes to the error's message."""
        try:
            yield
        except (ValueError, OSError, MemoryError, RuntimeError, KeyboardInterrupt) as error:
            # Saving takes every rank. All ranks raise the other errors together, but a RuntimeError is one rank's.
            if isinstance(error, RuntimeError) and not (runtime.is_out_of_memory(error) and runtime.world_size() == 1):
                raise
            if self.step and not isinstance(error, KeyboardInterrupt):
                with suppress(OSError):  # the error may have been a failure to write
                    self.save_finished_steps()
            if self.metrics or not isinstance(error, ValueError):  # a failed check names its own remedy
                command = cli.command("--out", str(self.out), "--resume")  # the folder holds all other settings
                error.add_note(f"What was finished is kept. Continue with:\n  {command}")
            raise

    def restore(self) -> None:
        """Load the newest checkpoint, and drop what was logged after it, as if the run had never been stopped."""
        self.step = storage.load_checkpoint(self.out, self.run.optimizers, self.run.state)
        self.metrics = runtime.on_main(lambda: _rewind(self.config, self.out, self.step))
        if self.step:
            runtime.say(f"resuming {self.out} after step {self.step}")
        if self.config.tensorboard and runtime.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(self.out / "tensorboard", purge_step=len(self.metrics))


def _rejection_rows(step: cooper.Step) -> Iterator[Row]:
    for cause in metrics.REJECTIONS:
        for positive, rewrite, _ in [each for each in step.rejected if each.cause == cause][:LOGGED]:
            yield {"cause": cause} | storage.texts_of(positive, "positive") | {"rewrite": rewrite.completion}


def _rewind(c: Config, out: Path, step: int) -> list[Row]:
    """Cut every log back to this step, and return the metrics."""
    logs = {name: storage.read_log(out / f"{name}.jsonl") for name in LOGS}
    kept = {name: [row for row in rows if step and row["step"] <= step] for name, rows in logs.items()}
    if step and not kept["metrics"]:
        raise ValueError(f"cannot resume {out}: its metrics.jsonl is missing or empty")
    if 0 < step < c.steps and step % c.eval_every and kept["metrics"][-1]["step"] == step:
        # This step was evaluated only because it was the last, and it no longer is.
        kept["metrics"][-1] = {key: value for key, value in kept["metrics"][-1].items() if not key.startswith("eval_")}
    for name, rows in kept.items():
        if (out / f"{name}.jsonl").exists():
            storage.write_log(out / f"{name}.jsonl", rows)
    best_step = storage.read_json(out / "best_policy" / "notes.json").get("step", 0)
    if best_step > step:
        storage.remove_folder(out / "best_policy_rewound")
        (out / "best_policy").rename(out / "best_policy_rewound")
        runtime.say(f"note: best_policy came after step {step}, so it is now best_policy_rewound")
    elif not step:  # it is the starting policy, with a score that may be an earlier rule's
        storage.remove_folder(out / "best_policy")
    return kept["metrics"]


# ---- Held-out completions


def graded(example: cooper.Example, rule: Rule, grader: Rule) -> Row:
    """A row of held_out.jsonl. Its label is None where the grader cannot be sure, which counts as a miss."""
    status = grader.status(example)
    row = storage.texts_of(example) | {"finished": example.finished}
    row |= {"label": grader.label(example, status), "eval_rule": status}
    try:
        return row | {"rule": status if rule is grader else rule.status(example)}
    except ValueError:  # held-out references need to suit only the grader
        return row | {"rule": None}


def regrade(out: Path, task: str, held_out: list[cooper.Problem], rule: Rule, grader: Rule) -> None:
    """After a rule or a reference has changed, grade every stored evaluation again, so that all are graded alike."""
    references = {problem.question: problem.reference for problem in held_out}
    rows, log = storage.read_log(out / "held_out.jsonl"), storage.read_log(out / "metrics.jsonl")
    for row in rows:
        row["reference"] = references.get(row["question"], row["reference"])
        row |= graded(storage.example_in(row), rule, grader)
    notes = out / "best_policy" / "notes.json"
    for step in {row["step"] for row in rows}:
        measured = metrics.of_held_out([row for row in rows if row["step"] == step], task)
        log = [old | measured if old["step"] == step and "eval_accuracy" in old else old for old in log]
        if (best := storage.read_json(notes)).get("step") == step:
            notes.write_text(json.dumps(best | measured))
    if rows:
        storage.write_log(out / "metrics.jsonl", log)
        storage.write_log(out / "held_out.jsonl", rows)
