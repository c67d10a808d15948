"""The three steps of VerifyRM's training recipe: collect completions, label them, and fit the reward model (RM).

Each step runs on all ranks, and continues after a kill. The paper keeps the completions that the rule-based verifier
and an LLM judge label alike. Ours: with no judge, the rule labels those of which it is sure.
"""

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import grpo
import verify_rm
from cooper_rl import assistant, data, models, rules, runtime, storage
from cooper_rl.reward_model import check

SAVE_EVERY = 100  # steps of `fit` between checkpoints


def collect(
    out: Path, lm: grpo.LanguageModel, name: str, problems: Sequence[data.Problem], sampling: grpo.Sampling, seed: int
) -> None:
    """Give each entry of `problems` one completion by the model `name` in `out`, unless it has one."""
    rows = runtime.on_main(lambda: storage.read_log(out))
    runtime.on_main(lambda: storage.write_log(out, rows))  # without any line that a kill cut short
    have = collections.Counter((row.get("model"), row.get("question"), row.get("reference")) for row in rows)
    todo = []
    for p in problems:
        have[name, p.question, p.reference] -= 1
        if have[name, p.question, p.reference] < 0:
            todo.append(p)
    size = sampling.batch * runtime.world_size()
    for start in runtime.progress(range(0, len(todo), size), "collect"):
        mine = runtime.my_share(todo[start : start + size])
        rng = runtime.rng(seed, name, len(problems) - len(todo) + start + runtime.rank())
        examples = models.sample_examples(lm, mine, 1, sampling, rng.getrandbits(63))
        rows = [{"model": name, **storage.texts_of(example), "finished": example.finished} for example in examples]
        _append_together(out, rows)


def _append_together(path: Path, rows: list[dict[str, Any]]) -> None:
    rows = runtime.gather(rows)
    runtime.on_main(lambda: storage.append_log(path, rows))


def dropped_beside(out: Path) -> Path:
    return out.with_suffix(".dropped.jsonl")


def label(
    out: Path,
    examples: Sequence[verify_rm.Example],
    judge: assistant.Assistant | None,
    rule: rules.Rule,
    batch: int,
    judge_settles: bool = False,
) -> None:
    """Append the examples that get a label to `out`, and the others to a file beside it."""
    dropped = dropped_beside(out)
    done = runtime.on_main(lambda: _keep_valid_labels(out, examples, rule))
    todo = list((collections.Counter(examples) - done).elements())
    size = batch * runtime.world_size()
    allowed_failures = min(1 + batch // 10, len(examples) // 3)  # a few prompts may fail on a server every time
    for start in runtime.progress(range(0, len(todo), size), "label"):
        mine = runtime.my_share(todo[start : start + size])
        with runtime.failing_together():
            verdicts = assistant.judge(judge, mine, rule, allowed_failures) if judge else [None] * len(mine)
            rows = []
            for example, judged in zip(mine, verdicts, strict=True):
                status = rule.status(example)
                found = verify_rm.hybrid_label(status, judged, judge_settles) if judge else rule.label(example, status)
                if found and not example.finished:  # it might have gone on to another answer
                    found = None
                rows.append(asdict(example) | {"label": found, "rule": status, "judge": judged})
        _append_together(out, [row for row in rows if row["label"] is not None])
        _append_together(dropped, [row for row in rows if row["label"] is None])
    runtime.on_main(lambda: _report_labels(out, dropped, judge))


def stale_labels(out: Path, rule: rules.Rule) -> list[verify_rm.Example]:
    """The examples in `out`, or dropped from it, on which the rule has changed its verdict since they were labelled."""
    rows = [row for path in (out, dropped_beside(out)) for row in storage.read_log(path) if "rule" in row]
    return rule.changed_verdicts({storage.example_in(row): row["rule"] for row in rows})


def _keep_valid_labels(
    out: Path, examples: Sequence[verify_rm.Example], rule: rules.Rule
) -> collections.Counter[verify_rm.Example]:
    """Remove the rows that must be labelled again, and return the examples of the others.

    A row is labelled again if the rule has changed its verdict, or if it was dropped with no verdict of a judge.
    """
    dropped = dropped_beside(out)
    rows = {path: storage.read_log(path) for path in (out, dropped)}
    rows[dropped] = [row for row in rows[dropped] if row["judge"] is not None]
    if stale := set(stale_labels(out, rule)) & {replace(example, label=None) for example in examples}:
        runtime.say(f"the rule has changed its verdict on {len(stale)} completions, which are labelled again")
    for path in rows:
        rows[path] = [row for row in rows[path] if storage.example_in(row) not in stale]
        storage.write_log(path, rows[path])
    return collections.Counter(map(storage.example_in, rows[out] + rows[dropped]))


def _report_labels(out: Path, dropped: Path, judge: assistant.Assistant | None) -> None:
    kept, lost = storage.read_log(out), storage.read_log(dropped)
    print(f"kept {len(kept)} in {out}, {sum(row['label'] for row in kept)} of them correct")
    unreadable = sum(row["judge"] is None for row in lost)
    causes = f"disagreements and {unreadable} unreadable replies" if judge else "that are cut off or undecided"
    print(f"dropped {len(lost) - unreadable * bool(judge)} {causes} to {dropped}")
    if judge and judge.failures:
        runtime.say(f"of the unreadable, the server failed on {judge.failures}, to be tried again: {judge.last_error}")


def fit(
    rm: verify_rm.RewardModel,
    examples: Sequence[verify_rm.Example],
    epochs: int,
    size: int,
    lr: float,
    seed: int,
    out: Path | None = None,
) -> None:
    """`verify_rm.fit` on all ranks, with checkpoints in `out`."""
    if len({example.label for example in examples}) < 2:
        advice = "A rule that never says False needs a judge that passes its check"
        raise ValueError(f"there must be both correct and wrong completions to train on. {advice}")
    runtime.say(f"training the reward model on {len(examples)} completions")
    optimizers = {"reward_model": models.Optimizer(rm.model, lr)}
    done = storage.load_checkpoint(out, optimizers) if out else 0
    share = slice(runtime.rank(), None, runtime.world_size())
    losses = verify_rm.fit(rm, optimizers["reward_model"], examples, epochs, size, seed, done, share)
    bar = runtime.progress(losses, "reward model", initial=done, total=epochs * math.ceil(len(examples) / size))
    for step, loss in enumerate(bar, done + 1):
        bar.set_postfix(loss=f"{runtime.total([loss])[0]:.3f}", refresh=False)
        if out and step % SAVE_EVERY == 0:
            storage.save_checkpoint(out, step, optimizers)


def fit_to_accuracy(
    rm: verify_rm.RewardModel,
    batches: Iterable[list[verify_rm.Example]],
    validation: Sequence[Sequence[verify_rm.Example]],
    target: float,
    lr: float,
    check_every: int,
) -> bool:
    """For the built-in tasks: stop once the RM has the target's accuracy on each kind of validation example."""
    optimizer = torch.optim.AdamW(rm.model.parameters(), lr, fused=True)
    for step, batch in enumerate(runtime.progress(batches, "reward model"), 1):
        verify_rm.cross_entropy_backward(rm, batch, len(batch))
        torch.nn.utils.clip_grad_norm_(rm.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % check_every == 0 and all(check.accuracy(kind, rm.score(kind)) >= target for kind in validation):
            return True
    return False


def report_check(rm: verify_rm.RewardModel, validation: Sequence[verify_rm.Example], rule: rules.Rule) -> None:
    if validation:
        result = check.measure(rm, validation, rule)
        runtime.say(f"the reward model, on {len(validation)} validation completions:\n{result.describe()}")
