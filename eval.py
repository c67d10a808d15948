"""Measure policies and verifiers, and plot runs.

    python eval.py policy | verifier | plot | compare      (each has its own --help)

The paper's protocol: sample 8 completions per problem at temperature 0.7 and top-p 0.95, and report
the mean accuracy. An answer that the rule cannot read counts as a miss, unless a --judge settles it.
"""

import collections
import itertools
import math
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import grpo
import verifier
from cooper_rl import cli, config, rules, runtime, storage, toy
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.cli import option
from cooper_rl.data import problems as data
from cooper_rl.data.problems import Problem
from cooper_rl.models import loading as models
from cooper_rl.report import plots
from cooper_rl.run import inputs
from cooper_rl.run import validation as measure
from verify_rm import Example

_HASHES = {"eval_data_sha256": "held-out set", "problems_sha256": "training problems"}  # in config.json


def graded_samples(
    lm: grpo.LanguageModel,
    problems: Sequence[Problem],
    samples: int,
    sampling: grpo.Sampling,
    seed: int,
    grade: rules.Function = verifier.check,
) -> list[list[Example]]:
    """For each problem, its completions labelled by `grade`."""

    def graded(groups: list[list[Example]]) -> list[list[Example]]:
        return [[replace(e, label=rules.verdict(grade, e).status == "correct") for e in group] for group in groups]

    return runtime.together(graded, measure.completions(lm, problems, samples, sampling, seed))


def accuracy(graded: Sequence[Sequence[Example]]) -> tuple[float, float]:
    """Mean accuracy and its standard error. The unit is the problem: its samples are not independent."""
    rates = [statistics.fmean(bool(e.label) for e in examples) for examples in graded]
    return statistics.fmean(rates), statistics.stdev(rates) / len(rates) ** 0.5 if len(rates) > 1 else math.nan


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one.

    >>> pass_at_k(samples=4, correct=1, k=2)
    0.5
    """
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def classification(said: Sequence[bool], labels: Sequence[bool]) -> dict[str, float]:
    pairs = list(zip(said, labels, strict=True))
    hits = pairs.count((True, True))
    return {
        "accuracy": (hits + pairs.count((False, False))) / len(pairs),
        "precision": hits / sum(said) if any(said) else math.nan,
        "recall": hits / sum(labels) if any(labels) else math.nan,
    }


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(len(row[i]) for row in [header, *rows]) for i in range(len(header))]
    for row in [header, ["-" * width for width in widths], *rows]:
        runtime.say("| " + " | ".join(c.ljust(width) for c, width in zip(row, widths, strict=True)) + " |")


# ---- policy


def _runs_of(names: Sequence[str]) -> list[Path]:
    """The runs in whose folders these models lie."""
    return [run for name in names if Path(name).is_dir() and config.stored(run := Path(name).resolve().parent)]


def _as_in(run: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The settings by which a run evaluated its policy."""
    saved = config.stored(run)
    names = "system_prompt", "prompt_template", "stop", "chat_template", "thinking", "max_new_tokens"
    taken = {name: saved[name] for name in names}
    taken["precision"] = "fp32" if saved["lora"] else saved["precision"]  # bf16 would round merged adapters away
    if "rule" not in given:
        if saved["rule_from_program"]:
            raise ValueError(f"a program gave {run} its rule: name that function with --rule")
        taken |= {name: inputs.find(saved[name], run, saved) for name in ("rule", "eval_rule")}
        taken["eval_rule"] = taken["eval_rule"] or (None if saved["policy"] else toy.TRUTH)
    return taken | {"data": [saved.get("eval_data_sha256") or saved["problems_sha256"], saved["eval_problems"]]}


@dataclass
class Policy(cli.Samples):
    """Accuracy of one or several models, by the paper's protocol. Runs under torchrun too."""

    policy: list[str] = option(..., "models to compare")
    data: list[str] = option(tuple(data.BENCHMARKS), "benchmarks, files, or runs for their held-out problems")
    out: Path | None = option(None, "JSON Lines file for every completion (default: runs/eval-TIME.jsonl)")
    samples: int = option(measure.SAMPLES, "completions per problem", low=1)
    k: int | None = option(None, "the k of pass@k (default: --samples)", low=1)
    temperature: float = option(measure.TEMPERATURE, "sampling temperature", low=0)
    top_p: float = option(measure.TOP_P, "nucleus size", low=0.001)
    max_new_tokens: int = option(1024, "longest completion", low=1)
    limit: int | None = option(None, "use only the first problems of each set", low=1)
    columns: str = option("", cli.COLUMNS_HELP)
    seed: int = option(0, "random seed")
    judge: str | None = option(None, "a model, or an OpenAI-compatible URL[#model], to settle undecided answers")
    eval_rule: str | None = option(None, cli.EVAL_RULE_HELP)
    precision: str = cli.precision_option()
    sample_batch: int = option(grpo.Sampling.batch, "completions in flight per process", low=1)
    sampler: str = cli.sampler_option()

    @staticmethod
    def settle(given: dict[str, Any]) -> dict[str, Any]:
        """Models are evaluated as in their run, unless the flags say otherwise."""
        runs = _runs_of(given.get("policy", []))
        each = [{k: v for k, v in _as_in(run, given).items() if k not in given} for run in runs]
        if differing := [cli.flag(name) for own in each for name in own if own[name] != each[0][name]]:
            raise ValueError(f"these models' runs differ in {differing[0]}: give it, or evaluate them one at a time")
        taken = each[0] | ({} if "data" in given else {"data": [str(runs[0])]}) if runs else {}
        if taken:
            runtime.say("as in the run: " + " ".join(f"{cli.flag(k)} {v!r}" for k, v in taken.items() if v))
        return taken | given


def policy_command(c: Policy) -> None:
    k = c.k or c.samples
    if k > c.samples:
        raise ValueError("--k cannot exceed --samples")
    rule = rules.load(c.eval_rule or c.rule)
    sets = {source: None if config.stored(source) else data.for_rule(rule, _problems(c, source)) for source in c.data}
    for name in c.policy:
        models.check_name(name)
    runtime.start_processes()
    out = runtime.on_main(lambda: _new_log(c.out or Path(time.strftime("runs/eval-%Y%m%d-%H%M%S.jsonl"))))
    judge = assistant.load(c.judge, c.max_new_tokens + 1024, c.sample_batch) if c.judge else None
    graded, rows = {}, []
    for name in c.policy:
        lm = models.language_model(name, c.precision, c.sampler, narrow=True)
        lm.prompting = c.prompting()
        for source in runtime.progress(sets, name):
            sets[source] = problems = sets[source] or inputs.held_out_of(Path(source), lm)[: c.limit]
            graded[name, source] = _graded_set(c, lm, source, problems, rule)
        del lm  # before the next one is loaded
    verdicts = {e: rules.verdict(rule, e) for groups in graded.values() for group in groups for e in group}
    undecided = [e for e, verdict in verdicts.items() if verdict.status == "undecided"]
    said: dict[Example, bool | None] = {}
    try:
        if judge and assistant.passes_trial(judge, list(verdicts), rule):
            said = dict(zip(undecided, runtime.together(partial(assistant.judge, judge), undecided), strict=True))
    except ConnectionError as error:
        error.add_note(f"The completions are in {out}, with the rule's verdicts only")
        raise
    finally:  # only now, so that a killed command can be run again
        for (name, source), groups in graded.items():
            for e in itertools.chain(*groups):
                settled = {"label": bool(said[e]), "judge": said[e]} if e in said else {}
                texts = {"question": e.question, "reference": e.reference, "completion": e.completion}
                rows.append({"model": name, "data": source, **texts, "label": e.label} | vars(verdicts[e]) | settled)
        runtime.on_main(lambda: storage.write_log(out, rows))

    means, passes = [], []
    for name in c.policy:
        scores, solved = [], []
        for source in sets:
            groups = [[replace(e, label=e.label or bool(said.get(e))) for e in g] for g in graded[name, source]]
            scores.append(accuracy(groups))
            solved.append(statistics.fmean(pass_at_k(c.samples, sum(bool(e.label) for e in g), k) for g in groups))
        average = statistics.fmean(m for m, _ in scores), math.hypot(*(e for _, e in scores)) / len(scores)
        unread = statistics.fmean(row["status"] == "undecided" for row in rows if row["model"] == name)
        means.append([name, *(f"{100 * mean:.2f} ± {196 * error:.2f}" for mean, error in [*scores, average])])
        means[-1].append(f"{100 * unread:.1f}")
        passes.append([name, *(f"{100 * share:.2f}" for share in [*solved, statistics.fmean(solved)])])
    header = ["model", *(Path(source).name for source in sets), "average"]
    runtime.say(f"\nAccuracy in %, mean of {c.samples} samples, with a 95% interval over problems")
    print_table([*header, "undecided, then judged" if said else "undecided, so missed"], means)
    runtime.say(f"\npass@{k} in %")
    print_table(header, passes)
    runtime.say(f"\ncompletions and verdicts: {out}")


def _problems(c: Policy, source: str) -> list[Problem]:
    def read(columns: str) -> list[Problem]:
        return data.load_problems(source, columns, limit=c.limit, maths=not c.rule)

    of_runs = [config.stored(run)["columns"] for run in _runs_of(c.policy)]
    return read(c.columns) if c.columns or not of_runs else data.with_columns_that_fit(read, of_runs[0])


def _graded_set(
    c: Policy, lm: grpo.LanguageModel, source: str, problems: list[Problem], rule: verifier.Rule
) -> list[list[Example]]:
    """`graded_samples`, less the problems that do not fit the model's context."""
    too_long = [i for i, p in enumerate(problems, 1) if not lm.fits(p.question, c.max_new_tokens, p.system)]
    cause = f"leave no room for --max-new-tokens {c.max_new_tokens} in a context of {lm.context}"
    if len(too_long) == len(problems):
        raise ValueError(f"{source}: all problems {cause}")
    if too_long:
        runtime.say(f"dropped: {len(too_long)} problems of {source} {cause}; the first is number {too_long[0]}")
    fitting = [p for i, p in enumerate(problems, 1) if i not in too_long]
    sampling = grpo.Sampling(c.max_new_tokens, c.temperature, c.top_p, c.sample_batch)
    return graded_samples(lm, fitting, c.samples, sampling, c.seed, rule)


def _new_log(path: Path) -> Path:
    storage.refuse_to_overwrite(path)
    storage.write_log(path, [])
    return path


# ---- verifier


@dataclass
class Verifier(cli.Grades):
    """Accuracy, precision and recall of the rule, and of a reward model or a judge, on labelled data."""

    data: str = option(..., "labelled completions")
    reward_model: str | None = option(None, "a trained reward model")
    judge: str | None = option(None, "a model, or an OpenAI-compatible URL[#model]")
    limit: int | None = option(None, "use only the first rows", low=1)
    max_new_tokens: int = option(1024, "longest reply of the judge, reasoning included", low=1)
    sample_batch: int = option(32, "replies of a local judge in flight", low=1)
    micro_batch_tokens: int | None = option(None, "tokens per forward pass of the reward model", low=1)
    columns: str = option("", cli.COLUMNS_HELP)


def verifier_command(c: Verifier) -> None:
    rule = rules.load(c.rule)
    examples = data.for_rule(rule, data.load_examples(c.data, c.columns, limit=c.limit, maths=not c.rule))
    labels = [bool(e.label) for e in examples]
    rm = models.reward_model(c.reward_model, c.micro_batch_tokens) if c.reward_model else None
    judge = assistant.load(c.judge, c.max_new_tokens, c.sample_batch) if c.judge else None
    said: dict[str, Any] = {"majority class": [2 * sum(labels) > len(labels)] * len(labels)}
    said["rule"] = [rules.verdict(rule, e).status == "correct" for e in runtime.progress(examples, "rule")]
    notes = [f"{len(examples)} completions, {sum(labels)} of them correct"]
    if rm:
        said["reward model"] = [score > 0.5 for score in rm.score(examples)]
        problems = list(dict.fromkeys((e.question, e.reference) for e in examples))[:100]
        scores = rm.score([Example(*problem, text) for problem in problems for text in rules.ANSWER_FREE])
        accepted = statistics.fmean(score > 0.5 for score in scores)
        notes.append(f"the reward model accepts {accepted:.1%} of {len(scores)} answer-free completions")
    if judge:
        verdicts = assistant.judge(judge, examples)
        said["judge"] = [bool(verdict) for verdict in verdicts]
        notes.append(f"{verdicts.count(None)} replies of the judge were unreadable or refused, and count as no")
    rows = [[name, *(f"{x:.3f}" for x in classification(v, labels).values())] for name, v in said.items()]
    print_table(["verifier", "accuracy", "precision", "recall"], rows)
    print("\n".join(notes))


# ---- plot and compare


@dataclass
class Plot:
    """Draw the curves of one or several runs."""

    runs: list[Path] = option(..., "run folders")
    out: Path = option(Path("curves.png"), "image to write")


def plot_command(c: Plot) -> None:
    _check_figure(c.out, groups := plots.by_name(c.runs))
    plots.draw(groups, c.out)
    print(c.out)


def _check_figure(path: Path, groups: plots.Groups) -> None:
    if not plots.may_replace(path, groups):
        raise FileExistsError(f"{path} already exists, and is no picture of these runs: choose another --out")


@dataclass
class Compare(Plot):
    """Final accuracy of runs, by seed. Runs that differ only in seed form a group; the first group is the baseline."""


def compare_command(c: Compare) -> None:
    _check_figure(c.out, named := plots.by_name(c.runs))
    settings = {name: _settings_of(run) for name, (run,) in named.items()}
    differing = [key for key in next(iter(settings.values())) if len({repr(own[key]) for own in settings.values()}) > 1]
    alike: dict[tuple[str, int], list[str]] = {}
    seen = collections.Counter[tuple[str, int]]()  # a second run with the same seed, as after an edit, gets its own row
    for name, own in settings.items():
        kind, seed = " ".join(f"{key}={own[key]}" for key in differing), config.stored(named[name][0])["seed"]
        seen[kind, seed] += 1
        alike.setdefault((kind, seen[kind, seed]), []).append(name)
    compare({", ".join(names): [named[name][0] for name in names] for names in alike.values()}, c.out)
    for (kind, _), names in alike.items() if differing else []:
        runtime.say(f"{', '.join(names)}: {kind}")


def _settings_of(run: Path) -> dict[str, Any]:
    """Those that may bear on a result. What a run made beside its own folder has the same name in every run."""
    if not (saved := config.stored(run)):
        raise FileNotFoundError(f"{run} is not the folder of a run")
    names = [f.name for f in fields(config.Config) if f.name == "steps" or f.name not in {*config.MAY_CHANGE, "seed"}]
    own = {name: saved[name] for name in names}
    if saved["out"] and own["reward_model"]:
        own["reward_model"] = own["reward_model"].replace(saved["out"], "OUT")
    return own | {key: saved.get(key, "")[:8] for key in _HASHES}


def _warn_if_unlike(runs: list[Path]) -> None:
    """Say what would make a table of these runs mislead."""
    saved = list(map(config.stored, runs))
    compared = _HASHES | {"rule": "rule", "rule_from_program": "rule", "eval_rule": "grader (--eval-rule)"}
    unlike = {what for key, what in compared.items() if len({own.get(key) for own in saved}) > 1}
    for key, logs in ("rule", ["samples", "held_out"]), ("eval_rule", ["held_out"]):  # an edit shows in the verdicts
        rows = [row for run in runs for log in logs for row in storage.read_log(run / f"{log}.jsonl")]
        verdicts = {(row["question"], row["reference"], row["completion"], row[key]) for row in rows}
        if len(verdicts) > len({verdict[:3] for verdict in verdicts}):
            unlike.add(compared[key])
    if unlike:
        print(f"warning: these runs differ in their {' and '.join(sorted(unlike))}, which may explain any gap")
    for run, own in zip(runs, saved, strict=True):
        if own["reward"] == "cooper" and not any(row.get("valid_pair_share") for row in plots.metrics_of(run)):
            print(f"warning: {run} was not Cooper, as stage 2 had no pairs at any step")


def compare(groups: plots.Groups, figure: Path, panels: int = len(plots.PANELS)) -> None:
    """Print each group's seeds, their mean, and its mean difference from the first group on shared seeds."""
    finals: dict[str, dict[int, float]] = {name: {} for name in groups}
    for name, runs in groups.items():
        for run in runs:
            saved, last = config.stored(run), plots.metrics_of(run)[-1]
            if last["step"] != saved["steps"] or "eval_accuracy" not in last:
                raise ValueError(f"{run} has not finished: resume it, or leave it out")
            finals[name][saved["seed"]] = 100 * last["eval_accuracy"]
    seeds = sorted({seed for final in finals.values() for seed in final})
    baseline, rows = next(iter(finals.values())), []
    for name, final in finals.items():
        gaps = [final[seed] - baseline[seed] for seed in final if seed in baseline and final is not baseline]
        error = f" ± {statistics.stdev(gaps) / len(gaps) ** 0.5:.1f}" if len(gaps) > 1 else ""
        gap = f"{statistics.fmean(gaps):+.1f}{error}" if gaps else ""
        by_seed = [f"{final[seed]:.1f}" if seed in final else "" for seed in seeds]
        logs = list(map(plots.metrics_of, groups[name]))
        start = statistics.fmean(100 * log[0]["eval_accuracy"] for log in logs)
        sizes = ", ".join(sorted({str(log[-1].get("eval_count", "not stored")) for log in logs}))
        rows.append([name, *by_seed, f"{statistics.fmean(final.values()):.1f}", gap, f"{start:.1f}", sizes])
    header = ["runs", *(f"seed {seed}" for seed in seeds), "mean", "paired difference ± standard error"]
    print_table([*header, "at the start", "held-out problems"], rows)
    _warn_if_unlike([run for runs in groups.values() for run in runs])
    plots.draw(groups, figure, panels)
    print(f"figure: {figure}")


def main(argv: Sequence[str]) -> None:
    with cli.program():
        measures: dict[str, Any] = {"policy": (Policy, policy_command), "verifier": (Verifier, verifier_command)}
        cli.run_command(argv, **measures, plot=(Plot, plot_command), compare=(Compare, compare_command))


if __name__ == "__main__":
    main(sys.argv[1:])
