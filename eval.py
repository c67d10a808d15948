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
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import transformers

import assistant
import cli
import config
import data
import rm_recipe
import rules
import runtime
import storage
import verifier
import verify_rm
from cli import option
from records import Example, Problem
from rules import ANSWER_FREE
from sampler import LanguageModel, Prompting, Sampling, rollout

SAMPLES, TEMPERATURE, TOP_P = 8, 0.7, 0.95
_HASHES = {  # in config.json, of what must be alike for scores to be
    "rule_sha256": "rule",
    "eval_rule_sha256": "grader (--eval-rule)",
    "eval_data_sha256": "held-out set",
    "problems_sha256": "training problems",
}


def graded_samples(
    lm: LanguageModel,
    problems: Sequence[Problem],
    samples: int,
    sampling: Sampling,
    seed: int,
    grade: rules.Function = verifier.check,
) -> list[list[Example]]:
    """For each problem, its completions labelled by `grade`. The ranks share the work, and all get all."""
    mine = runtime.my_share(list(enumerate(problems)))
    seed = runtime.rng(seed, "eval", runtime.rank()).getrandbits(63)
    groups = rollout(lm, [p.question for _, p in mine], samples, sampling, seed, [p.system for _, p in mine])
    graded = []
    with runtime.failing_together():
        for (i, p), group in zip(mine, groups, strict=True):
            examples = [Example(p.question, p.reference, text) for text in group.texts]
            graded.append((i, [replace(e, label=rules.verdict(grade, e).status == "correct") for e in examples]))
    return [examples for _, examples in sorted(runtime.gather(graded), key=lambda item: item[0])]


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


def plot_runs(runs: Sequence[Path], path: Path) -> None:
    """The paper's two panels, held-out accuracy and training reward, and the part of that reward that is unearned."""
    names = [run.resolve().name for run in runs]
    names = names if len(set(names)) == len(names) else list(map(str, runs))
    _draw({name: [run] for name, run in zip(names, runs, strict=True)}, path)


def _draw(groups: dict[str, list[Path]], path: Path, count: int = 3) -> None:
    """A thick line is a group's mean, and a thin one a single run. A cross is a run's first alarm."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(max(4 * count, 10), 4.2), layout="constrained")
    titles = {"eval_accuracy": "Held-out accuracy", "reward": "Training reward", "unearned_reward": "Unearned reward"}
    panels = dict(zip(titles, figure.subplots(1, count), strict=False))
    for i, (name, runs) in enumerate(groups.items()):
        logs = list(map(_metrics, runs))
        for key, axes in panels.items():
            curves = [_curve(metrics, key, window=1 if key == "eval_accuracy" else 10) for metrics in logs]
            for curve in curves:
                axes.plot(curve.keys(), curve.values(), color=f"C{i}", lw=0.7, alpha=0.4)
            steps = [step for step in curves[0] if all(step in curve for curve in curves)]
            mean = [statistics.fmean(curve[step] for curve in curves) for step in steps]
            label = f"{name.lstrip('_')}: {mean[-1]:.0%}" if mean and key == "eval_accuracy" else None
            axes.plot(steps, mean, ".-" if label else "-", color=f"C{i}", lw=2.5, label=label)
        for metrics, curve in zip(logs, curves, strict=True):
            first_alarm = [row["step"] for row in metrics if row.get("alarm") and row["step"] in curve][:1]
            axes.plot(first_alarm, [curve[step] for step in first_alarm], "X", color=f"C{i}", mec="black", ms=9)
    for key, axes in panels.items():
        axes.set(title=titles[key], xlabel="step", ylim=(-0.02, 1.02))
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    axes.set_xlabel("step; ✖ is the first alarm")
    columns = 3 if max(map(len, groups)) < 40 else 1
    for text in figure.legend(loc="outside lower center", ncols=columns, frameon=False).get_texts():
        text.set_parse_math(False)  # a folder's name is text, $ and all
    with storage.atomic_file(path) as scratch:  # a viewer may have the picture open
        figure.savefig(scratch, dpi=110, format=path.suffix[1:] or "png")


def _metrics(run: Path) -> list[dict[str, Any]]:
    if not (metrics := storage.read_log(run / "metrics.jsonl")):
        raise FileNotFoundError(f"{run} has no metrics.jsonl: give the folder of a run")
    return metrics


def _curve(metrics: list[dict[str, Any]], key: str, window: int) -> dict[int, float]:
    """By step, the mean of the latest `window` values."""
    rows = [row for row in metrics if row.get(key) is not None]
    values = [row[key] for row in rows]
    return {row["step"]: statistics.fmean(values[max(i + 1 - window, 0) : i + 1]) for i, row in enumerate(rows)}


# ---- The four commands


def _as_trained(given: dict[str, Any]) -> dict[str, Any]:
    """Models in a run's folder are prompted and graded as in that run, unless the flags say otherwise."""
    names = ["system_prompt", "prompt_template", "stop", "chat_template", "max_new_tokens"]
    names += [] if given.get("rule") else ["rule", "eval_rule"]
    runs = []
    for saved in filter(None, (config.stored(Path(model).parent) for model in given.get("policy", []))):
        if not saved["policy"] and saved["task"] != "sums":
            saved["eval_rule"] = saved.get("eval_rule") or config.TRUTH
        if not (saved.get("rule") or given.get("rule")) and saved.get("rule_sha256", "maths") != "maths":
            raise ValueError("a program gave this model's run its rule: name that function with --rule")
        runs.append(saved)
    taken = {}
    for name in [name for name in names if name not in given]:
        values = [saved[name] for saved in runs if name in saved]
        if any(value != values[0] for value in values):
            runtime.say(f"note: these models' runs differ in {cli.flag(name)}, so all get its default")
        elif values:
            taken[name] = values[0]
    if taken:
        runtime.say("as in the run: " + " ".join(f"{cli.flag(k)} {v!r}" for k, v in taken.items() if v))
    return taken | given


@cli.defaults_from(_as_trained)
@dataclass
class Policy(cli.Samples):
    """Accuracy of one or several models, by the paper's protocol. Runs under torchrun too."""

    policy: list[str] = option(..., "models to compare")
    data: list[str] = option(tuple(data.BENCHMARKS), "benchmarks or files")
    out: Path | None = option(None, "JSON Lines file for every completion (default: runs/eval-TIME.jsonl)")
    samples: int = option(SAMPLES, "completions per problem", low=1)
    k: int | None = option(None, "the k of pass@k (default: --samples)", low=1)
    temperature: float = option(TEMPERATURE, "sampling temperature", low=0)
    top_p: float = option(TOP_P, "nucleus size", low=0.001)
    max_new_tokens: int = option(1024, "longest completion", low=1)
    limit: int | None = option(None, "use only the first problems of each set", low=1)
    sample_batch: int = option(Sampling.batch, "completions in flight per process", low=1)
    sampler: str = cli.sampler_option()
    columns: str = option("", cli.COLUMNS_HELP)
    seed: int = option(0, "random seed")
    judge: str | None = option(None, "a model, or an OpenAI-compatible URL[#model], to settle undecided answers")
    eval_rule: str | None = option(None, cli.EVAL_RULE_HELP)


def policy_command(c: Policy) -> None:
    k = c.k or c.samples
    if k > c.samples:
        raise ValueError("--k cannot exceed --samples")
    rule = rules.load(c.eval_rule or c.rule)
    sets = {source: data.load_problems(source, c.columns, limit=c.limit, maths=not c.rule) for source in c.data}
    sets = {source: data.for_rule(rule, problems) for source, problems in sets.items()}
    for name in c.policy:
        runtime.pretrained(transformers.AutoConfig, name)
    runtime.start_processes()
    out = runtime.on_main(lambda: new_log(c.out or Path(time.strftime("runs/eval-%Y%m%d-%H%M%S.jsonl"))))
    judge = assistant.load(c.judge, c.max_new_tokens + 1024, c.sample_batch) if c.judge else None
    graded, rows = {}, []
    for name in c.policy:
        lm = LanguageModel.load(name, runtime.compute_dtype())
        lm.prompting = Prompting.of(c)
        for source in runtime.progress(sets, name):
            graded[name, source] = graded_set(c, lm, source, sets[source], rule)
        del lm  # before the next one is loaded
    verdicts = {e: rules.verdict(rule, e) for groups in graded.values() for group in groups for e in group}
    undecided = [e for e, verdict in verdicts.items() if verdict.status == "undecided"]
    said: dict[Example, bool | None] = {}
    try:
        said = _settled(judge, list(verdicts), undecided, rule) if judge else {}
    except ConnectionError as error:
        error.add_note(f"The completions are in {out}, with the rule's verdicts only")
        raise
    finally:  # only now, so that a killed command can be run again
        for (name, source), groups in graded.items():
            for e in itertools.chain(*groups):
                settled = {"label": bool(said[e]), "judge": said[e]} if e in said else {}
                rows.append({"model": name, "data": source} | asdict(e) | vars(verdicts[e]) | settled)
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


def _settled(judge: assistant.Assistant, examples: list[Example], undecided: list[Example], rule: Any) -> dict:
    """The judge's verdicts on what is undecided, if it passes the trial that it would take in a run."""
    if not rm_recipe.passes_trial(judge, examples, rule):
        return {}
    mine = runtime.my_share(undecided)
    with runtime.failing_together():
        said = list(zip(mine, assistant.judge(judge, mine), strict=True))
    return dict(runtime.gather(said))


def graded_set(
    c: Policy, lm: LanguageModel, source: str, problems: list[Problem], rule: verifier.Rule
) -> list[list[Example]]:
    """`graded_samples`, less the problems that do not fit the model's context."""
    too_long = [i for i, p in enumerate(problems, 1) if not lm.fits(p.question, c.max_new_tokens, p.system)]
    cause = f"leave no room for --max-new-tokens {c.max_new_tokens} in a context of {lm.context}"
    if len(too_long) == len(problems):
        raise ValueError(f"{source}: all problems {cause}")
    if too_long:
        runtime.say(f"dropped: {len(too_long)} problems of {source} {cause}; the first is number {too_long[0]}")
    fitting = [p for i, p in enumerate(problems, 1) if i not in too_long]
    sampling = Sampling(c.max_new_tokens, c.temperature, c.top_p, c.sample_batch, c.sampler)
    return graded_samples(lm, fitting, c.samples, sampling, c.seed, rule)


def new_log(path: Path) -> Path:
    storage.refuse_to_overwrite(path)
    storage.write_log(path, [])
    return path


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
    runtime.claim_gpu()
    labels = [bool(e.label) for e in examples]
    rm = verify_rm.RewardModel.load(c.reward_model, c.micro_batch_tokens) if c.reward_model else None
    judge = assistant.load(c.judge, c.max_new_tokens, c.sample_batch) if c.judge else None
    said: dict[str, Any] = {"majority class": [2 * sum(labels) > len(labels)] * len(labels)}
    said["rule"] = [rules.verdict(rule, e).status == "correct" for e in runtime.progress(examples, "rule")]
    notes = [f"{len(examples)} completions, {sum(labels)} of them correct"]
    if rm:
        said["reward model"] = [score > 0.5 for score in rm.score(examples)]
        problems = list(dict.fromkeys((e.question, e.reference) for e in examples))[:100]
        scores = rm.score([Example(*problem, text) for problem in problems for text in ANSWER_FREE])
        accepted = statistics.fmean(score > 0.5 for score in scores)
        notes.append(f"the reward model accepts {accepted:.1%} of {len(scores)} answer-free completions")
    if judge:
        verdicts = assistant.judge(judge, examples)
        said["judge"] = [bool(verdict) for verdict in verdicts]
        notes.append(f"{verdicts.count(None)} replies of the judge were unreadable or refused, and count as no")
    rows = [[name, *(f"{x:.3f}" for x in classification(v, labels).values())] for name, v in said.items()]
    print_table(["verifier", "accuracy", "precision", "recall"], rows)
    print("\n".join(notes))


@dataclass
class Plot:
    """Draw the curves of one or several runs."""

    runs: list[Path] = option(..., "run folders")
    out: Path = option(Path("curves.png"), "image to write")


def plot_command(c: Plot) -> None:
    plot_runs(c.runs, c.out)
    print(c.out)


@dataclass
class _Compare(Plot):
    """Final accuracy of runs, by seed. Runs that differ only in seed form a group; the first group is the baseline."""


def _compare_command(c: _Compare) -> None:
    settings = {run: _settings_of(run) for run in c.runs}
    differing = [key for key in settings[c.runs[0]] if len({repr(own[key]) for own in settings.values()}) > 1]
    groups: dict[str, list[Path]] = {}
    seen = collections.Counter[tuple[str, int]]()
    for run, own in settings.items():
        name, seed = " ".join(f"{key}={own[key]}" for key in differing) or "all", config.stored(run)["seed"]
        seen[name, seed] += 1
        if seen[name, seed] > 1:
            name += f" #{seen[name, seed]}"
            print(f"note: {run} has the settings and seed of an earlier run, as after an edit, so it is in '{name}'")
        groups.setdefault(name, []).append(run)
    compare(groups, c.out)


def _settings_of(run: Path) -> dict[str, Any]:
    """Those that may bear on a result. What a run made beside its own folder has the same name in every run."""
    saved = asdict(config.Config()) | {"rule_sha256": "maths"} | config.stored(run)
    if "problems_sha256" not in saved:
        raise FileNotFoundError(f"{run} is not the folder of a run")
    names = [name for name in asdict(config.Config()) if name == "steps" or name not in {*config.MAY_CHANGE, "seed"}]
    own = {name: saved[name] or None if isinstance(saved[name], list | tuple) else saved[name] for name in names}
    if saved["out"] and own["reward_model"]:
        own["reward_model"] = own["reward_model"].replace(saved["out"], "OUT")
    return own | {key: saved.get(key, "")[:8] or None for key in _HASHES}


def _warn_if_unlike(runs: list[Path]) -> None:
    """Say what would make a table of these runs mislead."""
    saved = [{"rule_sha256": "maths"} | config.stored(run) for run in runs]
    unlike = {what for key, what in _HASHES.items() if len({own.get(key) for own in saved}) > 1}
    if len({_metrics(run)[-1].get("eval_count") for run in runs} - {None}) > 1:
        unlike.add("held-out set")
    samples = [row for run in runs for row in storage.read_log(run / "samples.jsonl")]
    verdicts = {(row["question"], row["reference"], row["completion"], row["rule"]) for row in samples}
    if len(verdicts) > len({verdict[:3] for verdict in verdicts}):  # an edit that no hash shows
        unlike.add("rule")
    if unlike:
        print(f"warning: these runs differ in their {' and '.join(sorted(unlike))}, which may explain any gap")
    for run, own in zip(runs, saved, strict=True):
        if own["reward"] == "cooper" and not any(row.get("valid_pair_share") for row in _metrics(run)):
            print(f"warning: {run} was not Cooper, as stage 2 had no pairs at any step")


def compare(groups: dict[str, list[Path]], figure: Path, panels: int = 3) -> None:
    """Print each group's seeds, their mean, and its mean difference from the first group on shared seeds."""
    finals: dict[str, dict[int, float]] = {name: {} for name in groups}
    for name, runs in groups.items():
        for run in runs:
            saved, last = config.stored(run), _metrics(run)[-1]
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
        logs = list(map(_metrics, groups[name]))
        start = statistics.fmean(100 * log[0]["eval_accuracy"] for log in logs)
        sizes = ", ".join(sorted({str(log[-1].get("eval_count", "not stored")) for log in logs}))
        rows.append([name, *by_seed, f"{statistics.fmean(final.values()):.1f}", gap, f"{start:.1f}", sizes])
    header = ["group", *(f"seed {seed}" for seed in seeds), "mean", "paired difference ± standard error"]
    print_table([*header, "at the start", "held-out problems"], rows)
    _warn_if_unlike([run for runs in groups.values() for run in runs])
    _draw(groups, figure, panels)
    print(f"figure: {figure}")


def main(argv: Sequence[str]) -> None:
    with cli.program():
        measures: dict[str, Any] = {"policy": (Policy, policy_command), "verifier": (Verifier, verifier_command)}
        cli.run_command(argv, **measures, plot=(Plot, plot_command), compare=(_Compare, _compare_command))


if __name__ == "__main__":
    main(sys.argv[1:])
