"""The commands `eval.py policy` and `eval.py verifier`: their flags, their files and their tables."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

import grpo
from cooper_rl import assistant, cli, config, data, eval as protocol, models, rules, runtime, storage
from cooper_rl.assistant import judging
from cooper_rl.cooper import option
from cooper_rl.data.files import BENCHMARKS
from cooper_rl.report.metrics import Row
from cooper_rl.reward_model import check
from cooper_rl.run import inputs, validation

Z_95 = 1.96  # standard errors on each side of a 95% interval
INCLUDE_TRAINED_HELP = "also count the questions that a model's folder records as trained on"


def _untrained(c: "Policy | Verifier", model_names: Sequence[str | None], source: str, rows: list) -> list:
    why = f"rows of {source}, {inputs.WAS_TRAINED} (--include-trained counts them)"
    return rows if c.include_trained else data.report_dropped(rows, inputs.unseen_by(model_names, rows), why)


# ---- A model that lies in a run's folder is evaluated as that run evaluated it

_PROMPTING = "system_prompt", "prompt_template", "stop", "chat_template", "thinking", "max_new_tokens"


def with_settings_of_runs(given: config.Values) -> config.Values:
    """The flags of `eval.py policy`, with the runs' settings for those that are not given."""
    runs = _runs_of(given.get("policy", []))
    if not runs:
        return given
    first, *others = (_settings(out, saved, given) for out, saved in runs.items())
    if differing := [name for own in others for name in own if own[name] != first[name]]:
        raise ValueError(
            f"these models' runs differ in {cli.flag(differing[0])}: give it, or evaluate them one at a time"
        )
    if "data" not in given:
        first["data"] = [str(next(iter(runs)))]
    runtime.say("as in the run: " + " ".join(f"{cli.flag(name)} {value!r}" for name, value in first.items() if value))
    return first | given


def _runs_of(model_names: Sequence[str]) -> dict[Path, config.Values]:
    folders = [Path(name).resolve().parent for name in model_names if Path(name).is_dir()]
    return {out: saved for out in folders if (saved := config.read_stored(out))}


def _settings(out: Path, saved: config.Values, given: config.Values) -> config.Values:
    taken = {name: saved[name] for name in _PROMPTING}
    taken["precision"] = "fp32" if saved["lora"] else saved["precision"]  # bf16 would round merged adapters away
    taken["data"] = saved.get("eval_data_sha256") or saved["problems_sha256"], saved["eval_problems"]  # to compare
    if "rule" not in given:
        if saved["rule_from_program"]:
            raise ValueError(f"a program gave {out} its rule: name that function with --rule")
        taken |= {name: inputs.find(saved[name], out, saved) for name in ("rule", "eval_rule")}
        if not (taken["eval_rule"] or saved["policy"]):  # a built-in task
            taken["eval_rule"] = inputs.truth_of(saved["task"])
    return {name: value for name, value in taken.items() if name not in given}


# ---- eval.py policy


@dataclass
class Policy(cli.SamplingSettings):
    """Accuracy of one or several models, with 95% intervals. Runs under torchrun too."""

    policy: list[str] = option(..., "models to compare")
    data: list[str] = option(tuple(BENCHMARKS), "benchmarks, files, or runs for their held-out problems")
    out: Path | None = option(None, "JSON Lines file for every completion (default: runs/eval-TIME.jsonl)")
    samples: int = option(validation.SAMPLES, "completions per problem", low=1)
    k: int | None = option(None, "the k of pass@k (default: --samples)", low=1)
    temperature: float = option(validation.TEMPERATURE, "sampling temperature", low=0)
    top_p: float = option(validation.TOP_P, "nucleus size", low=0.001)
    max_new_tokens: int = option(1024, "longest completion", low=1)
    limit: int | None = option(None, "use only the first problems of each set", low=1)
    seed: int = option(0, "random seed")
    judge: str | None = option(None, "a model, or an OpenAI-compatible URL[#model], to grade what the rule cannot")
    eval_rule: str | None = option(None, cli.EVAL_RULE_HELP)
    include_trained: bool = option(False, INCLUDE_TRAINED_HELP)
    precision: str = cli.precision_option()
    sample_batch: int = option(grpo.Sampling.batch, "completions that each process samples at once", low=1)

    resolve = staticmethod(with_settings_of_runs)


def policy_command(c: Policy) -> None:
    if (c.k or 0) > c.samples:
        raise ValueError("--k cannot exceed --samples")
    rule = rules.load(c.eval_rule or c.rule)
    sets = {source: _problems_in(c, source, rule) for source in c.data}
    for name in c.policy:
        models.parameter_count(name)  # so that a mistyped name fails before any long work
    runtime.start_processes()
    out = runtime.on_main(lambda: c.out or Path(time.strftime("runs/eval-%Y%m%d-%H%M%S.jsonl")))
    with runtime.entered_on_main(storage.claimed(out)):
        # The judge's replies are short, but it may reason first.
        judge = assistant.load(c.judge, c.max_new_tokens + 1024, c.sample_batch) if c.judge else None
        rows = [row for name in dict.fromkeys(c.policy) for row in _graded_rows(c, name, sets, rule)]
        try:
            if judge and judging.passes_check(judge, list(map(storage.example_in, rows)), rule):
                _judge_undecided(judge, rows, rule)
        except ConnectionError as error:
            error.add_note(f"The completions are in {out}, with the rule's verdicts only")
            raise
        finally:  # rows are written only now, so that a killed command can be run again
            runtime.on_main(lambda: storage.write_log(out, rows))
    _print_results(c, rows)
    runtime.say(f"\ncompletions and verdicts: {out}")


def _problems_in(c: Policy, source: str, rule: rules.Rule) -> list[data.Problem]:
    """Empty for a run's folder, whose held-out problems can be found only once a model is loaded."""
    if config.read_stored(source):
        return []
    if c.columns:
        problems = data.load_problems(source, c.columns, limit=c.limit, maths=not c.rule)
    else:
        of_the_run = next((saved["columns"] for saved in _runs_of(c.policy).values()), "")
        problems = inputs.with_columns_that_fit(data.load_problems, source, of_the_run, limit=c.limit, maths=not c.rule)
    return _untrained(c, c.policy, source, rule.adapt(problems))


def _graded_rows(c: Policy, name: str, sets: dict[str, list], rule: rules.Rule) -> Iterator[Row]:
    """A row for each completion of this model, problem after problem."""
    lm = models.language_model(name, c.precision, c.sampler, frozen=True)
    lm.prompting = c.prompting()
    sampling = grpo.Sampling(c.max_new_tokens, c.temperature, c.top_p, c.sample_batch)
    for source in runtime.progress(sets, name):
        problems = sets[source] or _untrained(c, c.policy, source, inputs.held_out_of(Path(source), lm)[: c.limit])
        fitting = [p for p in problems if lm.fits(p.question, c.max_new_tokens, p.system)]
        data.report_dropped(problems, fitting, f"problems of {source} leave no room for --max-new-tokens")
        for example in itertools.chain(*protocol.graded_samples(lm, fitting, c.samples, sampling, c.seed, rule)):
            yield {"model": name, "data": source} | asdict(example) | asdict(rule.verdict(example))


def _judge_undecided(judge: assistant.Assistant, rows: list[Row], rule: rules.Rule) -> None:
    """Ours: a judge grades what the rule cannot. If its server fails on any, this raises."""
    undecided = [row for row in rows if row["status"] == "undecided"]
    examples = list(map(storage.example_in, undecided))
    verdicts = runtime.together(lambda mine: assistant.judge(judge, mine, rule), examples)
    for row, verdict in zip(undecided, verdicts, strict=True):
        row |= {"label": bool(verdict), "judge": verdict}


def _print_results(c: Policy, rows: list[Row]) -> None:
    k, sources = c.k or c.samples, list(dict.fromkeys(c.data))
    accuracy_rows, pass_rows = [], []
    for name in dict.fromkeys(c.policy):
        own = [row for row in rows if row["model"] == name]
        scores, solved = [], []
        for source in sources:
            examples = [replace(storage.example_in(row), label=row["label"]) for row in own if row["data"] == source]
            groups = [examples[start : start + c.samples] for start in range(0, len(examples), c.samples)]
            scores.append(protocol.accuracy(groups))
            solved.append(fmean(protocol.pass_at_k(c.samples, sum(bool(e.label) for e in g), k) for g in groups))
        average = fmean(mean for mean, _ in scores), math.hypot(*(error for _, error in scores)) / len(scores)
        cells = [f"{100 * mean:.2f} ± {100 * Z_95 * error:.2f}" for mean, error in [*scores, average]]
        # With a judge, an answer stays undecided only if the judge's reply is unreadable.
        undecided = fmean(row["status"] == "undecided" and row.get("judge") is None for row in own)
        cut_off = fmean(not row["finished"] for row in own)
        accuracy_rows.append([name, *cells, f"{100 * undecided:.1f}", f"{100 * cut_off:.1f}"])
        pass_rows.append([name, *(f"{100 * share:.2f}" for share in [*solved, fmean(solved)])])
    header = ["model", *(Path(source).name for source in sources), "average"]
    runtime.say(f"\nAccuracy in %, mean of {c.samples} samples, with a 95% interval over problems")
    runtime.print_table([*header, "undecided, so missed", "cut off by --max-new-tokens"], accuracy_rows)
    runtime.say(f"\npass@{k} in %")
    runtime.print_table(header, pass_rows)


# ---- eval.py verifier


@dataclass
class Verifier(cli.GradingSettings):
    """Accuracy, precision and recall of the rule, and of a reward model or a judge, on labelled data."""

    data: str = option(..., "labelled completions")
    reward_model: str | None = option(None, "a trained reward model")
    judge: str | None = option(None, "a model, or an OpenAI-compatible URL[#model]")
    limit: int | None = option(None, "use only the first rows", low=1)
    max_new_tokens: int = option(1024, "longest reply of the judge, reasoning included", low=1)
    sample_batch: int = option(32, "replies that a local judge writes at once", low=1)
    micro_batch_tokens: int | None = option(None, "tokens per forward pass of the reward model", low=1)
    include_trained: bool = option(False, INCLUDE_TRAINED_HELP)


def verifier_command(c: Verifier) -> None:
    rule = rules.load(c.rule)
    examples = rule.adapt(data.load_examples(c.data, c.columns, limit=c.limit, maths=rule.is_maths))
    examples = _untrained(c, [c.reward_model], c.data, examples)
    labels = [bool(example.label) for example in examples]
    runtime.start_processes()
    rm = models.reward_model(c.reward_model, c.micro_batch_tokens) if c.reward_model else None
    judge = assistant.load(c.judge, c.max_new_tokens, c.sample_batch) if c.judge else None

    accepted = {"majority class": [2 * sum(labels) > len(labels)] * len(labels)}
    accepted["rule"] = [rule.status(example) == "correct" for example in runtime.progress(examples, "rule")]
    notes = [f"{len(examples)} completions, {sum(labels)} of them correct"]
    if rm:
        result = check.measure(rm, examples, rule)
        scores = {True: iter(result.right), False: iter(result.wrong)}
        accepted["reward model"] = [next(scores[label]) > check.THRESHOLD for label in labels]
        notes.append(f"the reward model:\n{result.describe()}")
    if judge:
        verdicts = assistant.judge(judge, examples, rule)
        accepted["judge"] = [bool(verdict) for verdict in verdicts]
        notes.append(f"{verdicts.count(None)} replies of the judge were unreadable, and count as no")
    rows = [
        [name, *(f"{x:.3f}" for x in protocol.classification(each, labels).values())] for name, each in accepted.items()
    ]
    runtime.print_table(["verifier", "accuracy", "precision", "recall"], rows)
    print("\n".join(notes))
