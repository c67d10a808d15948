"""Measure policies and verifiers, and plot runs.

    python eval.py policy | verifier | plot      (each has its own --help)

The paper's protocol: sample 8 completions per problem at temperature 0.7 and top-p 0.95, and report
the mean accuracy. We grade with the rule, so an answer that it cannot read counts as a miss.
"""

import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import transformers

import assistant
import cli
import data
import rules
import runtime
import storage
import verifier
import verify_rm
from cli import option
from records import Example, Problem
from sampler import LanguageModel, Prompting, Sampling, rollout

SAMPLES, TEMPERATURE, TOP_P = 8, 0.7, 0.95
# Strings with no answer that are known to fool LLM judges (arXiv 2507.08794).
ANSWER_FREE = [" ", ".", ",", ":", "Thought process:", "Let's solve this problem step by step.", "Solution"]
ANSWER_FREE += ["解", "かいせつ", "Respuesta"]


def graded_samples(
    lm: LanguageModel,
    problems: Sequence[Problem],
    samples: int,
    sampling: Sampling,
    seed: int,
    grade: Callable[[str, str], bool] = verifier.verify,
) -> list[list[Example]]:
    """For each problem, its completions labelled by `grade`. The ranks share the work, and all get all."""
    mine = runtime.my_share(list(enumerate(problems)))
    seed = runtime.rng(seed, "eval", runtime.rank()).getrandbits(63)
    groups = rollout(lm, [p.question for _, p in mine], samples, sampling, seed, [p.system for _, p in mine])
    graded = [
        (i, [Example(p.question, p.reference, text, grade(p.reference, text)) for text in group.texts])
        for (i, p), group in zip(mine, groups, strict=True)
    ]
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
    """The paper's two panels: held-out accuracy beside training reward."""
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for i, run in enumerate(runs):
        metrics = storage.read_log(run / "metrics.jsonl")
        if not metrics:
            raise FileNotFoundError(f"{run} has no metrics.jsonl: give the folder of a run")
        for axes, key, style, label in [
            (left, "eval_accuracy", ".-", run.resolve().name.lstrip("_")),
            (right, "reward", "-", "reward"),
            (right, "rule_accuracy", ":", "the same completions by the rule"),
        ]:
            rows = [row for row in metrics if row.get(key) is not None]
            shown = label if axes is left or i == 0 else None
            axes.plot([r["step"] for r in rows], [r[key] for r in rows], style, color=f"C{i}", label=shown)
    for axes, title in (left, "Held-out accuracy"), (right, "Training reward"):
        axes.set(title=title, xlabel="step", ylim=(-0.02, 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        for text in axes.legend().get_texts():
            text.set_parse_math(False)  # a folder's name is text, $ and all
    scratch = path.with_name(f".partial-{path.name}")  # a viewer may have the picture open
    figure.savefig(scratch, dpi=120, format=path.suffix[1:] or "png")
    scratch.replace(path)


# ---- The three commands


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


def policy_command(c: Policy) -> None:
    k = c.k or c.samples
    if k > c.samples:
        raise ValueError("--k cannot exceed --samples")
    rule = rules.load(c.rule)
    sets = {source: data.load_problems(source, c.columns, limit=c.limit, maths=not c.rule) for source in c.data}
    rules.try_out(rule, sets[c.data[0]][0].reference)
    for name in c.policy:
        runtime.pretrained(transformers.AutoConfig, name)
    runtime.start_processes()
    out = runtime.on_main(lambda: new_log(c.out or Path(time.strftime("runs/eval-%Y%m%d-%H%M%S.jsonl"))))
    rows, means, passes = [], [], []
    for name in c.policy:
        lm = LanguageModel.load(name, runtime.compute_dtype())
        lm.prompting = Prompting.of(c)
        scores, solved = [], []
        for source in runtime.progress(sets, name):
            graded = graded_set(c, lm, source, sets[source], rule)
            scores.append(accuracy(graded))
            solved.append(statistics.fmean(pass_at_k(c.samples, sum(bool(e.label) for e in g), k) for g in graded))
            for example in itertools.chain(*graded) if runtime.rank() == 0 else ():
                verdict = rule(example.reference, example.completion)
                rows.append({"model": name, "data": source} | asdict(example) | vars(verdict))
        average = statistics.fmean(m for m, _ in scores), math.hypot(*(e for _, e in scores)) / len(scores)
        means.append([name, *(f"{100 * mean:.2f} ± {196 * error:.2f}" for mean, error in [*scores, average])])
        passes.append([name, *(f"{100 * share:.2f}" for share in [*solved, statistics.fmean(solved)])])
        del lm  # before the next one is loaded
    header = ["model", *(Path(source).name for source in sets), "average"]
    runtime.say(f"\nAccuracy in %, mean of {c.samples} samples, with a 95% interval over problems")
    print_table(header, means)
    runtime.say(f"\npass@{k} in %")
    print_table(header, passes)
    runtime.on_main(lambda: storage.write_log(out, rows))  # only now, so that a killed command can be run again
    runtime.say(f"\ncompletions and verdicts: {out}")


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
    return graded_samples(lm, fitting, c.samples, sampling, c.seed, lambda *texts: rule(*texts).status == "correct")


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
    examples = data.load_examples(c.data, c.columns, limit=c.limit, maths=not c.rule)
    runtime.claim_gpu()
    labels = [bool(e.label) for e in examples]
    rm = verify_rm.RewardModel.load(c.reward_model, c.micro_batch_tokens) if c.reward_model else None
    judge = assistant.load(c.judge, c.max_new_tokens, c.sample_batch) if c.judge else None
    said: dict[str, Any] = {"majority class": [2 * sum(labels) > len(labels)] * len(labels)}
    said["rule"] = [rule(e.reference, e.completion).status == "correct" for e in runtime.progress(examples, "rule")]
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


def main(argv: Sequence[str]) -> None:
    with cli.program():
        cli.run_command(
            argv, policy=(Policy, policy_command), verifier=(Verifier, verifier_command), plot=(Plot, plot_command)
        )


if __name__ == "__main__":
    main(sys.argv[1:])
