"""Checkpoints, exported models and logs. A kill leaves none half written, and loading one cannot run code."""

import collections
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
import transformers
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, load_model
from torch import Tensor

import runtime
from records import Example
from runtime import Learner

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
    """The same for one file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{path.name}")
    scratch.unlink(missing_ok=True)
    yield scratch
    scratch.replace(path)


def remove_folder(path: Path) -> None:
    """Rename first, so that a kill half-way leaves no half folder under the real name."""
    trash = path.with_name(".cooper-trash")
    shutil.rmtree(trash, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(trash))


def refuse_to_overwrite(path: Path) -> None:
    """Check, before any long work, that `path` is new or empty, and can be written."""
    if path.stat().st_size if path.is_file() else any(path.glob("*")):
        raise FileExistsError(f"{path} already exists: choose another --out")
    check_writable(path.parent)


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


def fingerprint(name: str) -> str:
    """A hash of a model's weight files, in a folder or in the hub's cache."""
    folder = Path(transformers.utils.cached_file(name, "config.json")).parent
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


# ---- Checkpoints


def checkpoints(out: Path) -> list[Path]:
    return sorted(out.glob("checkpoints/step-*"))


def save_checkpoint(out: Path, step: int, learners: dict[str, Learner]) -> None:
    """Keep this and the one before. Data order and random state follow from the seed and `step`."""
    streams = {name: learner.optimizer_tensors() for name, learner in learners.items()}
    counts = {name: learner.counts for name, learner in learners.items()}

    def drain() -> None:
        for stream in streams.values():
            collections.deque(stream, maxlen=0)

    def write() -> None:
        try:
            with atomic_folder(out / "checkpoints" / f"step-{step:08d}") as folder:
                for name, learner in learners.items():
                    shapes = {key: p.shape for key, p in learner.trained.items()}
                    write_tensors(folder / f"{name}.safetensors", shapes, learner.trained.items())
                    write_tensors(folder / f"{name}.optimizer.safetensors", adam_shapes(learner), streams[name])
                (folder / "state.json").write_text(json.dumps({"format": CHECKPOINT_FORMAT, "step": step} | counts))
        finally:
            drain()  # after a failure, the other ranks are still sending
        for old in checkpoints(out)[:-2]:
            remove_folder(old)

    if runtime.rank() > 0:
        drain()
    runtime.on_main(write)


def adam_shapes(learner: Learner) -> dict[str, Sequence[int]]:
    updated = learner.trained if learner.counts["updates"] else {}
    return {
        f"{name}:{key}": () if key == "step" else p.shape for name, p in updated.items() for key in runtime.ADAM_KEYS
    }


def write_tensors(path: Path, shapes: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write an fp32 safetensors file one tensor at a time. The library wants them all in memory at once."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, (_, tensor) in zip(shapes, tensors, strict=True):
            file.write(tensor.detach().cpu().float().contiguous().numpy().data)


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
    return [Example(row["question"], row["reference"], row["completion"], row.get("label")) for row in read_log(path)]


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
