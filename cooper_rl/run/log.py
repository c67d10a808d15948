"""A run's logs and checkpoints, and putting them back in order when it resumes. Only rank 0 writes."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import verifier
from cooper_rl import cli, rules, runtime, storage
from cooper_rl.config import Config
from cooper_rl.data.problems import Problem
from cooper_rl.report import metrics
from cooper_rl.report.metrics import Row, Step
from verify_rm import Example

KEPT = 3  # pairs of a step from each source, and refused rewrites for each cause
LOGS = "metrics", "samples", "pairs", "refused", "held_out"


class RunLog:
    def __init__(self, c: Config, out: Path, learners: dict[str, runtime.Learner]) -> None:
        self.config, self.out, self.learners = c, out, learners
        self.metrics: list[Row] = []
        self.board: Any = None  # TensorBoard's writer
        self.stop_requested: Callable[[], bool] = lambda: False

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def steps(self) -> Iterator[int]:
        """Those that are left. After SIGTERM or Ctrl-C, the next `add` ends them."""
        total = self.config.steps
        bar = runtime.progress(range(self.step + 1, total + 1), self.config.reward, initial=self.step, total=total)
        with runtime.stop_requests() as self.stop_requested:
            for step in bar:
                yield step
                bar.set_postfix({key: f"{self.metrics[-1][key]:.2f}" for key in ("reward", "rule_accuracy")}, False)

    def add(self, number: int, mine: Step) -> Row:
        """Record a step. Every rank must come here with its part."""
        gather = runtime.gather
        step = Step(gather(mine.rollouts), gather(mine.pairs), gather(mine.mined), gather(mine.refused), mine.stats)
        row = metrics.of_step(number, step, self.metrics)

        # One ordinary completion, and the wrong one that the reward likes best. More at first, to tell an edited rule.
        rollouts = [r for group in step.rollouts for r in group]
        doubted = [r for r in rollouts if r.surely_wrong] or [r for r in rollouts if r.status != "correct"]
        suspect = max(doubted, key=lambda r: r.reward, default=None)
        more = [] if self.metrics else rollouts[1 :: 1 + len(rollouts) // 40]
        samples = [
            {"kind": kind, "rule": r.status, "reward": r.reward} | _texts(r.example, completion=r.example)
            for kind, r in [("first", rollouts[0]), ("suspect", suspect), *(("start", r) for r in more)]
            if r
        ]

        # Say in plain words what has just gone wrong, and not again while it lasts.
        found = metrics.warnings(row, suspect)
        recent = {kind for old in self.metrics[-20:] for kind in metrics.warnings(old)}
        for kind in sorted(found.keys() - recent):
            runtime.say(f"warning at step {number}: {found[kind]}")

        self.metrics.append(row)
        self.append(samples=samples, pairs=self.pair_rows(step), refused=_refusal_rows(step), metrics=[row])
        self.to_board(row)
        if number < self.config.steps and self.stop_requested():
            raise InterruptedError(f"stopped after step {number}")
        return row

    def pair_rows(self, step: Step) -> list[Row]:
        rows = []
        for source, pairs in ("assistant" if self.config.assistant else "stand-in", step.pairs), ("mined", step.mined):
            for positive, negative in pairs[:KEPT]:
                borrowed = {"positive_question": positive.question} if positive.question != negative.question else {}
                rows.append(_texts(negative, positive=positive, negative=negative) | {"source": source} | borrowed)
        return rows

    def add_evaluation(self, held_out: list[Row], measured: Row) -> None:
        """Add to the latest step, in place of any evaluation that it had."""
        self.metrics[-1] |= measured

        def write() -> None:
            earlier = [row for row in storage.read_log(self.out / "held_out.jsonl") if row["step"] < self.step]
            storage.write_log(self.out / "held_out.jsonl", earlier + [{"step": self.step} | row for row in held_out])
            storage.write_log(self.out / "metrics.jsonl", self.metrics)

        runtime.on_main(write)
        self.to_board(measured)

    def append(self, **logs: list[Row]) -> None:
        def write() -> None:
            for name, rows in logs.items():
                if rows or (name == "pairs" and self.config.reward == "cooper"):
                    storage.append_log(self.out / f"{name}.jsonl", [{"step": self.step} | row for row in rows])

        runtime.on_main(write)

    def to_board(self, values: Row) -> None:
        for name, value in values.items():
            if self.board and name != "step":
                self.board.add_scalar(name, value, self.step)

    def save_checkpoint(self) -> None:
        storage.save_checkpoint(self.out, self.step, self.learners)

    def save_finished_steps(self) -> None:
        """After an error. If it came after an update within a step, no whole step is left to save."""
        counts = self.learners["policy"].counts
        is_whole = counts["updates"] + counts["skipped"] == self.step * self.config.updates_per_rollout
        if self.step and is_whole and not (self.out / "checkpoints" / f"step-{self.step:08d}").exists():
            self.save_checkpoint()

    def resume_command(self) -> str:
        more = ["--out", str(self.out)] * (not self.config.out) + ["--resume"] * (not self.config.resume)
        return cli.command(*sys.argv[1:], *more)

    def restore(self) -> None:
        """Load the newest checkpoint, and drop what was logged after it, as if the run had never been broken."""
        step = storage.load_checkpoint(self.out, self.learners)
        self.metrics = runtime.on_main(lambda: _rewind(self.config, self.out, step))
        if step:
            runtime.say(f"resuming {self.out} after step {step}")


def _texts(problem: Example, **completions: Example) -> Row:
    shown = {name: example.completion for name, example in completions.items()}
    return {"question": problem.question, "reference": problem.reference} | shown


def _refusal_rows(step: Step) -> list[Row]:
    kept = [r for cause in metrics.REFUSALS for r in [r for r in step.refused if r.cause == cause][:KEPT]]
    return [{"cause": r.cause} | _texts(r.positive, positive=r.positive, rewrite=r.rewrite) for r in kept]


def _rewind(c: Config, out: Path, step: int) -> list[Row]:
    logs = {name: storage.read_log(out / f"{name}.jsonl") for name in LOGS}
    kept = {name: [row for row in rows if step and row["step"] <= step] for name, rows in logs.items()}
    if step and not kept["metrics"]:
        raise ValueError(f"cannot resume {out}: its metrics.jsonl is missing or empty")
    if 0 < step < c.steps and step % c.eval_every:  # it was measured only for being the last step
        kept["metrics"][-1] = {key: value for key, value in kept["metrics"][-1].items() if not key.startswith("eval_")}
    for name, rows in kept.items():
        if (out / f"{name}.jsonl").exists():
            storage.write_log(out / f"{name}.jsonl", rows)
    if storage.read_json(out / "best_policy" / "notes.json").get("step", 0) > step:
        storage.remove_folder(out / "best_policy_rewound")
        (out / "best_policy").rename(out / "best_policy_rewound")
        runtime.say(f"note: best_policy came after step {step}, so it is now best_policy_rewound")
    return kept["metrics"]


# ---- Held-out completions


def graded(example: Example, rule: verifier.Rule, grade: verifier.Rule) -> Row:
    """A row of held_out.jsonl. Its label is None where the grader cannot be sure, which counts as a miss."""
    status = rules.verdict(grade, example).status
    label = False if rules.surely_wrong(example, status, grade is verifier.check) else status == "correct" or None
    row = _texts(example, completion=example) | {"label": label, "eval_rule": status}
    try:
        return row | {"rule": status if rule is grade else rules.verdict(rule, example).status}
    except ValueError:  # these references need suit only the grader
        return row | {"rule": None}


def regrade(out: Path, task: str, held_out: list[Problem], rule: verifier.Rule, grade: verifier.Rule) -> None:
    """After an allowed change, grade every stored evaluation again, so that all come from one grader."""
    references = {p.question: p.reference for p in held_out}
    rows, log = storage.read_log(out / "held_out.jsonl"), storage.read_log(out / "metrics.jsonl")
    for row in rows:
        reference = references.get(row["question"], row["reference"])
        row |= graded(Example(row["question"], reference, row["completion"]), rule, grade)
    notes = out / "best_policy" / "notes.json"
    for step in {row["step"] for row in rows}:
        measured = metrics.of_held_out([row for row in rows if row["step"] == step], task)
        log = [old | measured if old["step"] == step and "eval_accuracy" in old else old for old in log]
        if (best := storage.read_json(notes)).get("step") == step:
            notes.write_text(json.dumps(best | measured))
    if rows:
        storage.write_log(out / "metrics.jsonl", log)
        storage.write_log(out / "held_out.jsonl", rows)
