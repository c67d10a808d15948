"""Comparing runs: `eval.py compare` and `eval.py plot`."""

import collections
import statistics
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from cooper_rl import config, runtime, storage
from cooper_rl.cooper import option
from cooper_rl.report import metrics, plots
from cooper_rl.report.stored_run import StoredRun, by_name

_HASHES = {"eval_data_sha256": "held-out set", "problems_sha256": "training problems"}  # keys of config.json
_MODELS_AND_LABELS = "policy", "reward_model", "rm_base", "assistant", "rm_data"  # a folder may come to hold others
# Settings that do not tell groups apart. `preset` and `guarded` only stand for other settings.
_IGNORED = (config.MAY_CHANGE | {"seed", "preset", "guarded"}) - {"steps", "name"}


@dataclass
class Plot:
    """Draw the curves of one or several runs."""

    runs: list[Path] = option(..., "run folders")
    out: Path = option(Path("curves.png"), "image to write; if the name is taken, the next free one")


def plot_command(c: Plot) -> None:
    path = storage.free_name(c.out)
    plots.draw({name: [run] for name, run in by_name(c.runs).items()}, path)
    print(path)


@dataclass
class Compare(Plot):
    """Final accuracy by seed. Runs of the same code and settings form a group; the first group is the baseline."""


def compare_command(c: Compare) -> None:
    runs = by_name(c.runs)
    traits = {name: _traits(run) for name, run in runs.items()}
    members = collections.defaultdict(list)  # a second run of the same kind and seed starts a row of its own
    kinds = [(repr(traits[name]), run.settings["seed"]) for name, run in runs.items()]
    for i, name in enumerate(runs):
        members[kinds[i][0], kinds[:i].count(kinds[i])].append(name)
    titles = [traits[names[0]].get("name") or ", ".join(names) for names in members.values()]
    groups = {}
    for title, names in zip(titles, members.values(), strict=True):
        groups[title if titles.count(title) == 1 else f"{title} ({', '.join(names)})"] = [runs[name] for name in names]
    compare(groups, storage.free_name(c.out))

    for title, (name, *_) in zip(groups, members.values(), strict=True):
        varying = [key for key, own in traits[name].items() if any(t.get(key, own) != own for t in traits.values())]
        if differences := [f"{key}={traits[name][key]}" for key in varying if key != "name"]:
            runtime.say(f"{title}: {' '.join(differences)}")


def _traits(run: StoredRun) -> dict[str, Any]:
    """All that may bear on the run's result, except its seed."""
    saved, c = run.settings, config.from_stored(run.settings)
    skipped = _IGNORED | config.unused(c)
    own = {field.name: saved[field.name] for field in fields(c) if field.name not in skipped}
    if "negatives" in own:
        own["negatives"] = c.source_of_negatives
    hashed = [*_HASHES, *(f"{name}_sha256" for name in _MODELS_AND_LABELS if own.get(name))]
    if saved["out"] and saved["out"] in (own["reward_model"] or ""):  # an RM that each run keeps beside its own folder
        own["reward_model"] = own["reward_model"].replace(saved["out"], "OUT")
        hashed.remove("reward_model_sha256")
    return own | {key: (saved.get(key) or "")[:8] for key in hashed} | {"code": run.code}


def compare(groups: plots.Groups, figure: Path, panels: int = len(plots.PANELS)) -> None:
    """Print each group's final accuracies, and its mean difference from the first group on the seeds that both have."""
    finals = {name: {run.settings["seed"]: _final_accuracy(run) for run in runs} for name, runs in groups.items()}
    seeds = sorted({seed for final in finals.values() for seed in final})
    baseline, rows = next(iter(finals.values())), []
    for name, final in finals.items():
        by_seed = [f"{final[seed]:.1f}" if seed in final else "" for seed in seeds]
        averages = [f"{average(final.values()):.1f}" for average in (statistics.fmean, statistics.median)]
        gaps = [final[seed] - baseline[seed] for seed in final if seed in baseline and final is not baseline]
        gap = f"{statistics.fmean(gaps):+.1f}" if gaps else ""
        if len(gaps) > 1:
            gap += f" ± {statistics.stdev(gaps) / len(gaps) ** 0.5:.1f}"
        start = _mean_percent(groups[name], "eval_accuracy", 0)
        sizes = ", ".join(sorted({str(run.metrics[-1].get("eval_count", "not stored")) for run in groups[name]}))
        of_rm = " / ".join(_mean_percent(groups[name], f"eval_rm_accepts_{kind}", -1) for kind in ("right", "wrong"))
        undecided = _mean_percent(groups[name], "eval_undecided_share", -1)
        rows.append([name, *by_seed, *averages, gap, start, undecided, sizes, of_rm.strip(" /") and of_rm])
    header = ["runs", *(f"seed {seed}" for seed in seeds), "mean", "median", "paired difference ± standard error"]
    runtime.print_table(
        [*header, "at the start", "undecided", "held-out problems", "RM accepts, of right / wrong"], rows
    )
    for warning in _warnings(groups):
        runtime.say(f"warning: {warning}")
    plots.draw(groups, figure, panels)
    print(f"figure: {figure}")


def _final_accuracy(run: StoredRun) -> float:
    last = run.metrics[-1]
    has_ended = last["step"] == run.settings["steps"] or metrics.is_starved(run.metrics)
    if not (has_ended and "eval_accuracy" in last):
        raise ValueError(f"{run.folder} has not finished: resume it, or leave it out")
    return 100 * last["eval_accuracy"]


def _mean_percent(runs: list[StoredRun], key: str, index: int) -> str:
    values = [run.metrics[index][key] for run in runs if key in run.metrics[index]]
    return f"{100 * statistics.fmean(values):.1f}" if values else ""


def _warnings(groups: plots.Groups) -> list[str]:
    """What would make a table of these runs mislead."""
    runs = [run for members in groups.values() for run in members]
    compared = _HASHES | {"rule": "rule", "rule_from_program": "rule", "eval_rule": "grader (--eval-rule)"}
    unlike = {what for key, what in compared.items() if len({run.settings.get(key) for run in runs}) > 1}
    # An edit to a rule shows as two verdicts on one completion.
    held_out = [row for run in runs for row in run.held_out]
    samples = [row for run in runs for row in storage.read_log(run.folder / "samples.jsonl")]
    for key, rows in ("rule", samples + held_out), ("eval_rule", held_out):
        verdicts = {((row["question"], row["reference"], row["completion"]), row[key]) for row in rows}
        if len(verdicts) > len({texts for texts, _ in verdicts}):
            unlike.add(compared[key])
    found = [f"these runs differ in their {' and '.join(sorted(unlike))}, which may explain any gap"] if unlike else []

    for name, members in groups.items():
        if len(members) > 1 and any("unrecorded" in run.code for run in members):
            found.append(f"{name}: these runs did not record their code, so they may not be of the same code")
    for run in runs:
        if len(versions := run.settings.get("code", [])) > 1:
            found.append(f"{run.folder}: its code changed at step {versions[-1]['from_step']}")
        source = config.from_stored(run.settings).source_of_negatives
        found += [f"{run.folder}: {trouble}" for trouble in metrics.trouble_in_stage_2(run.metrics, source)]
    return found
