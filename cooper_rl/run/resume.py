"""Checks that a new run overwrites nothing, and that a resumed one has the same settings and inputs."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from cooper_rl import cli, config, migrate, rules, runtime, storage
from cooper_rl.run import provenance

_MODELS = "policy", "reward_model", "rm_base", "assistant"


def check_folder(c: config.Config) -> config.Values:
    """Return the settings of the run to resume, or nothing for a new run. Raise if the folder cannot be used."""
    out, saved = Path(c.out or "runs"), config.read_stored(c.out)
    if c.resume and saved:
        _check_settings(c, out, saved)
    elif c.out and (out.is_file() or any(not path.name.startswith(".") for path in out.glob("*"))):
        hint = ", or add --resume to continue it" if saved else ""
        raise FileExistsError(f"{out} already exists: choose another --out{hint}")
    storage.check_writable(out)
    return saved


def _check_settings(c: config.Config, out: Path, saved: config.Values) -> None:
    free = set(config.MAY_CHANGE)
    if cli.is_url(saved["assistant"] or "") and cli.is_url(c.assistant or ""):
        free.add("assistant")  # a server may move; the name of its model is checked with the hashes
    if allows(c, "data"):
        free.add("columns")
    if changes := cli.changes(saved, {name: now for name, now in asdict(c).items() if name not in free}):
        raise ValueError(f"cannot resume {out} with other settings: {changes}")
    if steps_done(out) > c.steps:
        raise ValueError(f"{out} is already at step {steps_done(out)}: raise --steps")
    if not steps_done(out) and (_last_logged_step(out) > saved["save_every"] or (out / "policy").exists()):
        raise ValueError(f"cannot resume {out}: its checkpoints are gone, and starting again would overwrite it")


def steps_done(out: Path) -> int:
    """The step of the newest checkpoint, after which the run goes on."""
    return max((int(path.name.removeprefix("step-")) for path in storage.checkpoints(out)), default=0)


def _last_logged_step(out: Path) -> int:
    return max((row["step"] for row in storage.read_log(out / "metrics.jsonl")), default=-1)


def allows(c: config.Config, setting: str) -> bool:
    return setting in [name.replace("-", "_") for name in c.allow_changed]


def make_folder(c: config.Config) -> Path:
    while True:
        out = Path(c.out or storage.free_name(Path(time.strftime(f"runs/%Y%m%d-%H%M%S-{c.reward}"))))
        with suppress(FileExistsError):  # another run has taken the name meanwhile
            out.mkdir(parents=True, exist_ok=bool(c.out))
            return out


class Record:
    """A run's config.json: its settings, its code, and the hashes of its inputs. Only rank 0 uses it."""

    def __init__(self, c: config.Config, out: Path, saved: config.Values) -> None:
        self.config, self.out, self.saved = c, out, saved
        self.rules_changed = False  # whether the stored evaluations must be graded again

    def check_hashes(self, hashes: Mapping[str, str | None]) -> None:
        c = self.config
        for name, digest in hashes.items():
            if digest and (self.saved.get(f"{name}_sha256") or digest) != digest:
                setting = "data" if name == "problems" or (name == "eval_data" and not c.eval_data) else name
                kind = "problems in" if setting == "data" else "weights of" if name in _MODELS else "contents of"
                what = cli.flag(setting) if hasattr(config.Config, setting) else name
                self.refuse_unless_allowed(setting, f"the {kind} {what} have changed")

    def check_rules(self, rule: rules.Rule, grader: rules.Rule) -> None:
        """Have the rule and the grader grade the stored completions again. That shows an edit wherever it was made."""
        saved = self.saved
        if saved and saved["rule_from_program"] and rule.is_maths:
            self.refuse_unless_allowed("rule", "a program gave it its --rule, and must give it again")
        if not steps_done(self.out):  # the run starts again, so nothing that it logged will stay
            return
        samples = storage.read_log(self.out / "samples.jsonl")
        samples = [row for row in samples if row["step"] >= saved.get("rule_since", 0)]
        held_out = storage.read_log(self.out / "held_out.jsonl")
        self._check_verdicts("rule", rule, samples + held_out)
        if grader is not rule:
            self._check_verdicts("eval_rule", grader, held_out)
        if migrate.grader_was_edited(saved, grader):
            self.refuse_unless_allowed("eval_rule", "the contents of --eval-rule have changed")

    def _check_verdicts(self, setting: str, rule: rules.Rule, rows: list[config.Values]) -> None:
        stored = {storage.example_in(r): r[setting] for r in rows if r[setting]}
        count = len(rule.changed_verdicts(stored))
        if count <= migrate.tolerated(self.saved, rule, len(stored)):
            return
        self.rules_changed = True
        cause = f"the verdicts of {cli.flag(setting)} have changed, on {count} of {len(stored)} stored completions"
        is_our_code = rule.is_maths or (setting == "eval_rule" and self.config.eval_rule == rules.TRUTH)
        code_has_changed = (self.saved.get("code") or [{}])[-1].get("sha256") != provenance.source_hash()
        if is_our_code and code_has_changed and self.saved["run_format"] == migrate.RUN_FORMAT:
            runtime.say(f"note: with the new code, {cause}; the stored evaluations are graded again")
        else:
            self.refuse_unless_allowed(setting, cause)

    def refuse_unless_allowed(self, setting: str, cause: str) -> None:
        if not allows(self.config, setting):
            advice = f"If that is meant, or a correction, add --allow-changed {setting}"
            raise ValueError(f"cannot resume {self.out}: {cause}. {advice}")

    def write(self, given: config.Config, hashes: Mapping[str, str], notes: config.Values) -> None:
        """Store the settings as they were given, with the code that is about to run."""
        last_step, done = _last_logged_step(self.out), steps_done(self.out)
        here, out = Path.cwd(), self.out.resolve()
        start = {"started_in": [os.path.relpath(here, out) if here.drive == out.drive else str(here), str(here)]}
        code = provenance.history(self.saved.get("code", []), done, given.steps)
        if done and code[-1]["from_step"] > done:
            runtime.say(f"note: the code has changed since step {done}; config.json records both versions")
        self.saved = start | migrate.upgraded(self.saved, last_step) | asdict(given) | notes
        self.saved |= {"allow_changed": [], "run_format": migrate.RUN_FORMAT, "code": code}
        if done and (self.rules_changed or allows(given, "rule")):
            self.saved["rule_since"] = last_step + 1  # earlier samples have the earlier rule's verdicts
        self.pin(**hashes)

    def pin(self, **hashes: str | None) -> None:
        """Check these hashes, and write config.json with them. None says that a thing is being remade."""
        self.check_hashes(hashes)
        self.saved |= {f"{name}_sha256": digest for name, digest in hashes.items()}
        with storage.atomic_file(self.out / "config.json") as scratch:
            scratch.write_text(json.dumps(self.saved, indent=2) + "\n")
