"""For `eval.py policy`: a model that lies in a run's folder is evaluated as that run evaluated it."""

from collections.abc import Sequence
from pathlib import Path

import grpo
from cooper_rl import cli, config, runtime
from cooper_rl.config import Values
from cooper_rl.data import Problem
from cooper_rl.run import inputs

_PROMPTING = "system_prompt", "prompt_template", "stop", "chat_template", "thinking", "max_new_tokens"


def with_settings_of_runs(given: Values) -> Values:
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


def columns(model_names: Sequence[str]) -> str:
    """The --columns of the first run that holds one of these models."""
    return next((saved["columns"] for saved in _runs_of(model_names).values()), "")


def held_out(out: str, policy: grpo.LanguageModel) -> list[Problem]:
    return inputs.held_out_of(Path(out), config.read_stored(out), policy)


def _runs_of(model_names: Sequence[str]) -> dict[Path, Values]:
    folders = [Path(name).resolve().parent for name in model_names if Path(name).is_dir()]
    return {out: saved for out in folders if (saved := config.read_stored(out))}


def _settings(out: Path, saved: Values, given: Values) -> Values:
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
