"""Checkpoints, exported models and logs. A kill leaves none half written, and loading one cannot run code."""

import copy
import hashlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, load_model, save_file

from cooper_rl import runtime
from cooper_rl.runtime import Learner
from verify_rm import Example

CHECKPOINT_FORMAT = 1

# ---- Folders


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the name `path` only once all of it is on the disk."""
    scratch = path.with_name(f".{path.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for file in filter(Path.is_file, scratch.rglob("*")):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        remove_folder(path)
        scratch.rename(path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"could not write {path}; what was saved before is intact ({error})") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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
    yield scratch
    scratch.replace(path)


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
def locked(lock: Path, what: Path) -> Iterator[None]:
    """Be the only writer of `what`. The system frees the lock if we are killed."""
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another run is writing to {what}") from None
    with held:
        yield


# ---- Models


def export(model: Any, tokenizer: Any, path: Path, notes: dict[str, Any] | None = None) -> None:
    """Write an ordinary `from_pretrained` folder, with any adapters merged in."""
    with atomic_folder(path) as folder:
        (merged(model) if hasattr(model, "peft_config") else model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if notes:
            (folder / "notes.json").write_text(json.dumps(notes))


@torch.no_grad()
def merged(model: Any) -> Any:
    """A copy on the CPU with no adapters. It is fp32, since bf16 would round away much of what they learnt."""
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


def save_checkpoint(out: Path, step: int, learners: dict[str, Learner]) -> None:
    """Keep this and the one before. Data order and random state follow from the seed and `step`."""
    moments = {name: learner.optimizer_state() for name, learner in learners.items()}
    counts = {name: learner.counts for name, learner in learners.items()}

    def write() -> None:
        with atomic_folder(out / "checkpoints" / f"step-{step:08d}") as folder:
            for name, learner in learners.items():
                weights = {key: p.detach().cpu().contiguous() for key, p in learner.trained.items()}
                save_file(weights, folder / f"{name}.safetensors")
                save_file(moments[name], folder / f"{name}.optimizer.safetensors")
            (folder / "state.json").write_text(json.dumps({"format": CHECKPOINT_FORMAT, "step": step} | counts))
        for old in checkpoints(out)[:-2]:
            remove_folder(old)

    runtime.on_main(write)


def load_checkpoint(out: Path, learners: dict[str, Learner]) -> int:
    """Restore the newest checkpoint and return its step, or 0 if there is none."""
    folder = runtime.on_main(lambda: max(checkpoints(out), default=None))
    if folder is None:
        return 0
    try:
        state = json.loads((folder / "state.json").read_text())
        if state["format"] != CHECKPOINT_FORMAT:
            raise ValueError(f"it has format {state['format']}, and this version reads {CHECKPOINT_FORMAT}")
        for name, learner in learners.items():
            missing, unexpected = load_model(learner.model, folder / f"{name}.safetensors", strict=False)
            if unexpected or learner.trained.keys() & missing:
                raise ValueError(f"its {name} is another kind of model")
            learner.load_optimizer_state(load_file(folder / f"{name}.optimizer.safetensors"))
            learner.counts = state[name]
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        advice = "Every node must see it; if it is damaged, move it away to use the one before"
        raise ValueError(f"cannot load {folder}: {runtime.first_line(error)}. {advice}") from error
    return state["step"]


# ---- Logs, as JSON Lines


def read_log(path: Path) -> list[dict[str, Any]]:
    """The rows of a log, less a last line that a kill cut short."""
    rows = []
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: broken JSON: {error}") from None
    return rows


def read_examples(path: Path) -> list[Example]:
    return [
        Example(row["question"], row["reference"], row["completion"], row.get("label"), row.get("finished", True))
        for row in read_log(path)
    ]


def append_log(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        for row in rows:
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
            file.write(json.dumps(finite) + "\n")
        file.flush()
        os.fsync(file.fileno())


def write_log(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomic_file(path) as scratch:
        append_log(scratch, rows)


def mend_last_line(path: Path) -> None:
    """Before appending to a log of ours: end its last line if that is whole, and else cut off what a kill left."""
    content = path.read_bytes() if path.exists() else b""
    if last := content.rpartition(b"\n")[2]:
        with path.open("ab") as file:
            try:
                json.loads(last)
                file.write(b"\n")
            except ValueError:
                file.truncate(len(content) - len(last))


@contextmanager
def continued(logs: list[Path], settings: dict[str, Any], key: str) -> Iterator[None]:
    """Be the only writer of logs that are new, or were begun with these very settings, which lie beside the first."""
    first = logs[0].resolve()
    beside = first.with_name(f"{first.name}.settings.json")
    check_writable(first.parent)
    with locked(first.with_name(f".{first.name}.lock"), logs[0]):
        saved, settings = read_json(beside), json.loads(json.dumps(settings))
        if beside.exists() and "cooper_command" not in saved:
            raise FileExistsError(f"{beside} holds something else: choose another --out")
        changes = [f"--{k.replace('_', '-')} (was {saved.get(k)!r})" for k in settings if saved.get(k) != settings[k]]
        for log in (log for log in logs if log.exists() and log.stat().st_size):
            if saved.get("cooper_command") != settings["cooper_command"] or not _starts_as_ours(log, key):
                raise FileExistsError(f"{log} holds something else, or has no settings beside it: choose another --out")
            if changes:
                raise FileExistsError(f"{log} was made with another {', '.join(changes)}: choose another --out")
        write_log(beside, [settings])
        yield


def _starts_as_ours(log: Path, key: str) -> bool:
    """Our rows have this key. A user may have put another file in the place of ours, and left the settings."""
    with log.open("rb") as file:
        line = file.readline()
    is_torn = line.startswith(b'{"') and not line.endswith((b"\n", b"}"))
    return is_torn or f'"{key}": '.encode() in line


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def digest(rows: Sequence[Any]) -> str:
    systems = "".join(ascii(row.system) for row in rows if getattr(row, "system", ""))
    return hashlib.sha256((ascii(rows) + systems).encode()).hexdigest()


def digest_of_files(paths: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()
