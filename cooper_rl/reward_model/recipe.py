"""The steps of VerifyRM's training recipe, over files and ranks: collect, label and fit. Each survives a kill.

The paper keeps what a rule and an LLM judge label alike. Ours: with no judge, the rule labels what it is sure of.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import grpo
import verifier
import verify_rm
from cooper_rl import rules, runtime, storage
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.data.problems import Problem
from verify_rm import Example, RewardModel

SAVE_EVERY = 100  # steps of `fit` between checkpoints


def collect(
    out: Path, lm: grpo.LanguageModel, name: str, problems: Sequence[Problem], sampling: grpo.Sampling, seed: int
) -> None:
    """Give each entry of `problems` one completion by the model `name` in `out`, unless it has one."""
    rows = runtime.on_main(lambda: _rows_so_far(out))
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
        questions, systems = [p.question for p in mine], [p.system for p in mine]
        groups = grpo.rollout(lm, questions, 1, sampling, rng.getrandbits(63), systems)
        rows = [
            {"model": name, "question": p.question, "reference": p.reference}
            | {"completion": group.texts[0], "finished": group.finished[0]}
            for p, group in zip(mine, groups, strict=True)
        ]
        _append_together(out, rows)


def _rows_so_far(path: Path) -> list[dict[str, Any]]:
    storage.mend_last_line(path)
    return storage.read_log(path)


def _append_together(path: Path, rows: list[dict[str, Any]]) -> None:
    rows = runtime.gather(rows)
    runtime.on_main(lambda: storage.append_log(path, rows))


def dropped_beside(out: Path) -> Path:
    return out.with_suffix(".dropped.jsonl")


def label(
    out: Path,
    examples: Sequence[Example],
    judge: assistant.Assistant | None,
    rule: verifier.Rule,
    batch: int,
    judge_settles: bool = False,
) -> None:
    """Append the examples that get a label to `out`, and the others to a file beside it."""
    dropped = dropped_beside(out)
    have = runtime.on_main(lambda: _already_labelled(out, dropped))
    todo = list((collections.Counter(examples) - have).elements())
    size = batch * runtime.world_size()
    spare = min(1 + batch // 10, len(examples) // 3)  # a few prompts may fail on a server each time
    for start in runtime.progress(range(0, len(todo), size), "label"):
        mine = runtime.my_share(todo[start : start + size])
        with runtime.failing_together():
            verdicts = assistant.judge(judge, mine, spare) if judge else [None] * len(mine)
            rows = []
            for example, judged in zip(mine, verdicts, strict=True):
                status = rules.verdict(rule, example).status
                said = verify_rm.hybrid_label(status, judged, judge_settles) if judge else rules.label(example, rule)
                said = None if said and not example.finished else said  # it might have gone on to another answer
                rows.append(asdict(example) | {"label": said, "rule": status, "judge": judged})
        _append_together(out, [row for row in rows if row["label"] is not None])
        _append_together(dropped, [row for row in rows if row["label"] is None])
    runtime.on_main(lambda: _report_labels(out, dropped, judge))


def _already_labelled(out: Path, dropped: Path) -> collections.Counter[Example]:
    """What an earlier call has settled. Rows that were dropped with no verdict of a judge get another try."""
    storage.mend_last_line(out)
    storage.write_log(dropped, [row for row in _rows_so_far(dropped) if row["judge"] is not None])
    return collections.Counter(replace(e, label=None) for path in (out, dropped) for e in storage.read_examples(path))


def _report_labels(out: Path, dropped: Path, judge: assistant.Assistant | None) -> None:
    kept, lost = storage.read_log(out), storage.read_log(dropped)
    print(f"kept {len(kept)} in {out}, {sum(row['label'] for row in kept)} of them correct")
    if not judge:
        return print(f"dropped {len(lost)} that are cut off, or on which the rule is undecided, to {dropped}")
    unreadable = sum(row["judge"] is None for row in lost)
    print(f"dropped {len(lost) - unreadable} disagreements and {unreadable} unreadable replies to {dropped}")
    if isinstance(judge, assistant.ServedModel) and judge.refused:
        runtime.say(f"of the unreadable, the server refused {judge.refused}: {judge.last_error}")
    if isinstance(judge, assistant.ServedModel) and judge.failures:
        runtime.say(f"of the unreadable, the server failed on {judge.failures}, to be tried again: {judge.last_error}")
    table = collections.Counter((row["rule"], row["judge"]) for row in kept + lost)
    print(f"{'rule':12}{'judge: yes':>12}{'no':>12}{'unreadable':>12}")
    for status in ("correct", "wrong", "undecided"):
        print(f"{status:12}" + "".join(f"{table[status, judged]:12}" for judged in (True, False, None)))


def fit(
    rm: RewardModel, examples: Sequence[Example], epochs: int, size: int, lr: float, seed: int, out: Path | None = None
) -> None:
    """`verify_rm.fit` on all ranks, with checkpoints in `out`."""
    if len({example.label for example in examples}) < 2:
        advice = "A rule that never says False needs a judge that passes its trial"
        raise ValueError(f"there must be both correct and wrong completions to train on. {advice}")
    runtime.say(f"training the reward model on {len(examples)} completions")
    learners = {"reward_model": runtime.Learner(rm.model, lr)}
    done = storage.load_checkpoint(out, learners) if out else 0
    share = slice(runtime.rank(), None, runtime.world_size())
    losses = verify_rm.fit(rm, learners["reward_model"], examples, epochs, size, seed, done, share)
    bar = runtime.progress(losses, "reward model", initial=done, total=epochs * math.ceil(len(examples) / size))
    for step, loss in enumerate(bar, done + 1):
        bar.set_postfix(loss=f"{runtime.total(loss):.3f}", refresh=False)
        if out and step % SAVE_EVERY == 0:
            storage.save_checkpoint(out, step, learners)


def accuracy(rm: RewardModel, examples: Sequence[Example]) -> float:
    """Agreement with the labels at a threshold of 0.5. The ranks share the work."""
    scores = runtime.together(rm.score, examples)
    return sum((score > 0.5) == e.label for score, e in zip(scores, examples, strict=True)) / len(examples)


def report_accuracy(rm: RewardModel, validation: Sequence[Example]) -> None:
    if validation:
        correct = sum(bool(example.label) for example in validation)
        majority, reached = max(correct, len(validation) - correct) / len(validation), accuracy(rm, validation)
        runtime.say(f"validation accuracy {reached:.3f}; majority class {majority:.3f}; {len(validation)} completions")
        if reached <= majority:
            advice = "It needs more labelled completions, more epochs, another learning rate or another base model"
            runtime.say(f"warning: this reward model is no better than always guessing the majority class. {advice}")
