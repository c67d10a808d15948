"""Checkpoints, exported models and logs. A kill leaves none half written, and loading one cannot run code."""

import copy
import dataclasses
import hashlib
import itertools
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, load_model, save_file

from cooper_rl import cli, runtime
from verify_rm import TEMPLATE, Example

CHECKPOINT_FORMAT = 1
KEPT_CHECKPOINTS = 2
Optimizers = Mapping[str, Any]  # a `models.Optimizer` for each model
REWARD_MODEL_CARD = f"""# A reference-based reward model (VerifyRM)

This is a sequence classifier with one label. The reward is the sigmoid of its logit. Its input is these three lines,
with no chat template:

```
{TEMPLATE.format("QUESTION", "REFERENCE ANSWER", "COMPLETION")}
```

`verify_rm.RewardModel.load(folder).score(examples)` builds that input, and cuts the middle out of texts that are too
long. Plain truncation would remove the completion's final answer.
"""

# ---- Folders


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the name `path` only once all of it is on the disk."""
    scratch = path.with_name(f".{path.name}.partial")
    earlier = path.with_name(f".{path.name}.replaced")  # until the new folder has its name
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with _writing(path):
            scratch.mkdir(parents=True)
            yield scratch
            for file in filter(Path.is_file, scratch.rglob("*")):
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            if path.exists():
                remove_folder(earlier)
                path.rename(earlier)
            scratch.rename(path)
    finally:
        if earlier.exists() and not path.exists():
            earlier.rename(path)
        remove_folder(earlier)
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = error.__cause__ or error
        raise OSError(f"could not write {path}; what was saved before is intact ({cause})") from cause


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """The same for one file. A link stays a link, and the file keeps its mode."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{path.name}")
    scratch.unlink(missing_ok=True)
    scratch.touch()
    if path.exists():
        shutil.copymode(path, scratch)
    with _writing(path):
        yield scratch
        scratch.replace(path)


def free_name(path: Path) -> Path:
    """`path` or, if that is taken, the first free one of NAME-2, NAME-3 and so on."""
    names = itertools.chain([path], (path.with_stem(f"{path.stem}-{i}") for i in itertools.count(2)))
    return next(name for name in names if not name.exists())


def remove_folder(path: Path) -> None:
    """Rename first, so that a kill half-way leaves no half folder under the real name."""
    trash = path.with_name(".cooper-trash")
    shutil.rmtree(trash, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(trash))


def refuse_to_overwrite(path: Path, folder: bool = False) -> None:
    """Check, before any long work, that `path` is new or empty, and can be written."""
    if path.exists() and (path.is_dir() != folder or (any(path.iterdir()) if folder else path.stat().st_size)):
        raise FileExistsError(f"{path} already exists: choose another --out")
    check_writable(path.resolve() if path.is_dir() else path.resolve().parent)


def check_writable(folder: Path) -> None:
    nearest = next(path for path in [folder.absolute(), *folder.absolute().parents] if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(f"cannot write to {nearest} ({error.strerror}): choose another --out") from None


@contextmanager
def locked(what: Path) -> Iterator[None]:
    """Be the only writer of `what`. The system frees the lock if the process is killed."""
    lock = what / ".lock" if what.is_dir() else what.resolve().with_name(f".{what.resolve().name}.lock")
    check_writable(lock.parent)
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another run is writing to {what}") from None
    with held:
        yield


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Be the only writer of a file that is new or empty."""
    with locked(path):
        refuse_to_overwrite(path)
        yield


# ---- Models


def export(model: Any, tokenizer: Any, path: Path, notes: dict[str, Any] | None = None) -> None:
    """Write an ordinary `from_pretrained` folder, with any adapters merged in."""
    with atomic_folder(path) as folder:
        (merged(model) if hasattr(model, "peft_config") else model).save_pretrained(folder)
        if model.can_generate():
            _save_stop_tokens(model.generation_config, tokenizer, folder)
        else:
            (folder / "README.md").write_text(REWARD_MODEL_CARD)
        _keep_rope_settings(model.name_or_path, folder)
        tokenizer.save_pretrained(folder)
        if notes:
            (folder / "notes.json").write_text(json.dumps(notes))


def _keep_rope_settings(start: str, folder: Path) -> None:
    """transformers 5 moves these keys into `rope_parameters`. Version 4 would then use its defaults, in silence."""
    original = {}
    with suppress(OSError):  # the starting model's folder may be gone
        original, _ = transformers.PreTrainedConfig.get_config_dict(start or folder, local_files_only=True)
    rope = {key: value for key, value in original.items() if "rope" in key or "rotary" in key}
    (folder / "config.json").write_text(json.dumps(rope | read_json(folder / "config.json"), indent=2))


def _save_stop_tokens(settings: Any, tokenizer: Any, folder: Path) -> None:
    """Training stops at the tokenizer's end token too, so `generate` must."""
    listed = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in listed:
        settings = copy.deepcopy(settings)
        settings.eos_token_id = [token for token in [*listed, tokenizer.eos_token_id] if token is not None]
        settings.save_pretrained(folder)


@torch.no_grad()
def merged(model: Any) -> Any:
    """A CPU copy with LoRA merged in. It is fp32, since bf16 would round away much of what the adapters learnt."""
    weights = {name: t.cpu().float() for name, t in model.state_dict().items() if ".lora_" not in name}
    weights = {name.replace(".base_layer", ""): t for name, t in weights.items()}
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            parameter = getattr(layer, "parameter_name", "weight")  # experts keep theirs under other names
            key = f"{name.replace('.base_layer', '')}.{parameter}"
            weights[key] = weights[key] + layer.get_delta_weight("default").cpu()
    with torch.device("meta"):
        plain = type(model)(copy.deepcopy(model.config))
    plain.load_state_dict(weights, assign=True)
    plain.tie_weights()
    plain.generation_config = getattr(model, "generation_config", None)
    return plain


# ---- Checkpoints


def checkpoints(out: Path) -> list[Path]:
    return sorted(out.glob("checkpoints/step-*"))


def save_checkpoint(out: Path, step: int, optimizers: Optimizers, own_state: dict | None = None) -> None:
    """Save weights, optimizers and rank 0's `cooper.Run.state`. Random draws follow from the seed and `step`."""
    moments = {name: optimizer.optimizer_state() for name, optimizer in optimizers.items()}
    counts = {name: optimizer.counts for name, optimizer in optimizers.items()}

    def write() -> None:
        with atomic_folder(out / "checkpoints" / f"step-{step:08d}") as folder:
            for name, optimizer in optimizers.items():
                weights = {key: p.detach().cpu().contiguous() for key, p in optimizer.trained.items()}
                save_file(weights, folder / f"{name}.safetensors")
                save_file(moments[name], folder / f"{name}.optimizer.safetensors")
            (folder / "state.json").write_text(json.dumps({"format": CHECKPOINT_FORMAT, "step": step} | counts))
            if own_state:
                torch.save(own_state, folder / "own_state.pt")
                _load_own_state(folder)  # so that a value of another kind fails now, and not when the run resumes
        for old in checkpoints(out)[:-KEPT_CHECKPOINTS]:
            remove_folder(old)

    runtime.on_main(write)


def _load_own_state(folder: Path) -> dict[str, Any]:
    with torch.serialization.safe_globals([Example]):
        return torch.load(folder / "own_state.pt", runtime.device(), weights_only=True)


def load_checkpoint(out: Path, optimizers: Optimizers, own_state: dict | None = None) -> int:
    """Restore the newest checkpoint and return its step, or 0 if there is none."""
    folder = runtime.on_main(lambda: max(checkpoints(out), default=None))
    if folder is None:
        return 0
    try:
        state = json.loads((folder / "state.json").read_text())
        if state["format"] != CHECKPOINT_FORMAT:
            raise ValueError(f"it has format {state['format']}, and this version reads {CHECKPOINT_FORMAT}")
        for name, optimizer in optimizers.items():
            missing, unexpected = load_model(optimizer.model, folder / f"{name}.safetensors", strict=False)
            if unexpected or optimizer.trained.keys() & missing:
                raise ValueError(f"its {name} is another kind of model")
            optimizer.load_optimizer_state(load_file(folder / f"{name}.optimizer.safetensors"))
            optimizer.counts = state[name]
        if own_state is not None and (folder / "own_state.pt").exists():
            own_state |= _load_own_state(folder)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        advice = "Every node must see it; if it is damaged, move it away to use the one before"
        raise ValueError(f"cannot load {folder}: {runtime.first_line(error)}. {advice}") from error
    return state["step"]


# ---- Logs, as JSON Lines


def read_log(path: Path) -> list[dict[str, Any]]:
    """The rows of a log, less a last line that a kill cut short."""
    rows = []
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            if number < len(lines):
                raise ValueError(f"{path}, line {number}: broken JSON: {error}") from None
    return rows


def texts_of(example: Example, role: str = "completion") -> dict[str, Any]:
    return {"question": example.question, "reference": example.reference, role: example.completion}


def example_in(row: dict[str, Any]) -> Example:
    """A row's texts, without any label."""
    return Example(row["question"], row["reference"], row["completion"], finished=row.get("finished", True))


def read_examples(path: Path) -> list[Example]:
    return [dataclasses.replace(example_in(row), label=row.get("label")) for row in read_log(path)]


def append_log(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with _writing(path), path.open("a", encoding="utf-8") as file:
        for row in rows:
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
            file.write(json.dumps(finite, default=_as_json) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _as_json(value: Any) -> Any:
    """For cells of a user's file that JSON has no type for, such as a Decimal or a date."""
    return float(value) if isinstance(value, Decimal) else str(value)


def write_log(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomic_file(path) as scratch:
        append_log(scratch, rows)


@contextmanager
def continued(logs: list[Path], settings: dict[str, Any], key: str) -> Iterator[None]:
    """Be the only writer of these logs. Each must be new, or have been begun with the same settings.

    The settings are kept in a file beside the first log. `key` is a field that every row of these logs has.
    """
    first = logs[0].resolve()
    beside = first.with_name(f"{first.name}.settings.json")
    with locked(first):
        saved, settings = read_json(beside), json.loads(json.dumps(settings))
        if beside.exists() and "cooper_command" not in saved:
            raise FileExistsError(f"{beside} holds something else: choose another --out")
        for log in (log for log in logs if log.exists() and log.stat().st_size):
            if saved.get("cooper_command") != settings["cooper_command"] or not _starts_as_ours(log, key):
                raise FileExistsError(f"{log} holds something else, or has no settings beside it: choose another --out")
            if changes := cli.changes(saved, settings):
                raise FileExistsError(f"{log} was made with another {changes}: choose another --out")
        write_log(beside, [settings])
        yield


def _starts_as_ours(log: Path, key: str) -> bool:
    """Does the first row have this key? A user may have replaced the log, and left its settings file behind."""
    with log.open("rb") as file:
        line = file.readline()
    is_torn = line.startswith(b'{"') and not line.endswith((b"\n", b"}"))
    return is_torn or f'"{key}": '.encode() in line


# ---- Small files and hashes


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def digest(items: Sequence[Any]) -> str:
    """A hash of problems, examples or plain values. Stored runs hold these hashes, so the hashed text is fixed."""

    def spelled(item: Any) -> str:
        if not dataclasses.is_dataclass(item):
            return ascii(item)
        names = [name for name in ("question", "reference", "completion", "label") if hasattr(item, name)]
        fields = ", ".join(f"{name}={getattr(item, name)!a}" for name in names)
        return f"{'Example' if 'completion' in names else 'Problem'}({fields})"

    systems = "".join(ascii(item.system) for item in items if getattr(item, "system", ""))
    return hashlib.sha256(f"[{', '.join(map(spelled, items))}]{systems}".encode()).hexdigest()


def digest_of_files(paths: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()
