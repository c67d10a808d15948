"""Whose a run's folder is. A run starts only in an empty one, and continues only with what it began with."""

import itertools
import json
import os
import time
from dataclasses import asdict
from pathlib import Path

import verifier
from cooper_rl import cli, config, migrate, rules, storage
from cooper_rl.assistant import rewrites as assistant
from cooper_rl.config import MAY_CHANGE, Config, Values
from verify_rm import Example

_MODELS = "policy", "reward_model", "rm_base", "assistant"


def check(c: Config) -> None:
    """Refuse, before any long work, to overwrite a run, to resume a different one, or to write where we cannot."""
    out, saved = Path(c.out or "runs"), config.stored(c.out)
    if c.resume and saved:
        _check_settings(c, out, saved)
    elif c.out and (out.is_file() or any(not path.name.startswith(".") for path in out.glob("*"))):
        hint = ", or add --resume to continue it" if saved else ""
        raise FileExistsError(f"{out} already exists: choose another --out{hint}")
    storage.check_writable(out)


def _check_settings(c: Config, out: Path, saved: Values) -> None:
    changed = [name for name, now in asdict(c).items() if name not in MAY_CHANGE and saved[name] != now]
    if all(assistant.is_url(url or "") for url in (saved["assistant"], c.assistant)):
        changed = [name for name in changed if name != "assistant"]  # a server may move; its model's name is pinned
    if changed:
        listing = ", ".join(f"{cli.flag(name)} (was {saved[name]!r}, now {getattr(c, name)!r})" for name in changed)
        raise ValueError(f"cannot resume {out} with other settings: {listing}")
    if checkpoints := storage.checkpoints(out):
        if int(checkpoints[-1].name.removeprefix("step-")) > c.steps:
            raise ValueError(f"{out} is already at {checkpoints[-1].name}: raise --steps")
        return
    reached = max((row["step"] for row in storage.read_log(out / "metrics.jsonl")), default=0)
    if reached > saved["save_every"] or (out / "policy").exists():
        raise ValueError(f"cannot resume {out}: its checkpoints are gone, and starting again would overwrite it")


def make(c: Config) -> Path:
    if c.out:
        Path(c.out).mkdir(parents=True, exist_ok=True)
        return Path(c.out)
    stem = time.strftime(f"runs/%Y%m%d-%H%M%S-{c.reward}")
    for i in itertools.count(1):
        try:
            (out := Path(stem if i == 1 else f"{stem}-{i}")).mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return out


def check_rules(c: Config, out: Path, rule: verifier.Rule, grade: verifier.Rule) -> None:
    """Have both rules grade the stored completions again. That shows an edit wherever it was made."""
    saved = config.stored(out)
    samples = [row for row in storage.read_log(out / "samples.jsonl") if row["step"] >= saved.get("rule_since", 0)]
    held_out = storage.read_log(out / "held_out.jsonl")
    if saved and saved["rule_from_program"] and rule is verifier.check:
        _refuse_unless_allowed(c, out, "rule", "a program gave it its --rule, and must give it again")
    for name, function, rows in (
        ("rule", rule, samples + held_out),
        ("eval_rule", grade, held_out * (grade is not rule)),
    ):
        given = {Example(r["question"], r["reference"], r["completion"]): r[name] for r in rows if r[name]}
        if given and (count := rules.changed_verdicts(function, given)) > migrate.tolerated(saved, rule, len(given)):
            cause = f"the verdicts of {cli.flag(name)} have changed, on {count} of {len(given)} stored completions"
            _refuse_unless_allowed(c, out, name, cause)
    if migrate.grader_was_edited(saved, grade):
        _refuse_unless_allowed(c, out, "eval_rule", "the contents of --eval-rule have changed")


def check_hashes(c: Config, out: Path, hashes: dict[str, str]) -> None:
    saved = config.stored(out)
    for name, digest in hashes.items():
        if saved.get(f"{name}_sha256", digest) != digest:
            setting = "data" if name == "problems" or (name == "eval_data" and not c.eval_data) else name
            kind = "problems in" if setting == "data" else "weights of" if name in _MODELS else "contents of"
            what = cli.flag(setting) if hasattr(Config, setting) else name
            _refuse_unless_allowed(c, out, setting, f"the {kind} {what} have changed")


def _refuse_unless_allowed(c: Config, out: Path, setting: str, cause: str) -> None:
    if setting not in [name.replace("-", "_") for name in c.allow_changed]:
        raise ValueError(
            f"cannot resume {out}: {cause}. If that is meant, or a correction, add --allow-changed {setting}"
        )


def write_settings(c: Config, out: Path, hashes: dict[str, str], notes: Values) -> None:
    """config.json: the settings, and what a resumed run needs to know that its inputs are the same."""
    last_step = max((row["step"] for row in storage.read_log(out / "metrics.jsonl")), default=-1)
    saved = migrate.upgraded(config.stored(out), last_step)
    start = {"started_in": [os.path.relpath(Path.cwd(), out.resolve()), str(Path.cwd())]}
    changes = {"rule_since": last_step + 1} if "rule" in c.allow_changed else {}
    settings = asdict(c) | {"allow_changed": [], "run_format": migrate.RUN_FORMAT}
    _write(out, start | saved | settings | notes | changes, hashes)


def pin(c: Config, out: Path, hashes: dict[str, str]) -> None:
    """Check and note what the run came by after it had begun."""
    check_hashes(c, out, hashes)
    _write(out, config.stored(out), hashes)


def _write(out: Path, settings: Values, hashes: dict[str, str]) -> None:
    with storage.atomic_file(out / "config.json") as scratch:
        pinned = {f"{name}_sha256": digest for name, digest in hashes.items()}
        scratch.write_text(json.dumps(settings | pinned, indent=2) + "\n")
