"""A run's folder, as reports read it. Each file is read once."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cooper_rl import config, storage
from cooper_rl.report import metrics


@dataclass(frozen=True)
class StoredRun:
    folder: Path

    @cached_property
    def settings(self) -> config.Values:
        if not (saved := config.read_stored(self.folder)):
            raise FileNotFoundError(f"{self.folder} is not the folder of a run")
        return saved

    @cached_property
    def metrics(self) -> list[dict]:
        if not (rows := storage.read_log(self.folder / "metrics.jsonl")):
            raise FileNotFoundError(f"{self.folder} has no metrics.jsonl: give the folder of a run")
        # A figure that an earlier release did not log is measured from the completions that it kept.
        for row in (row for row in rows if "eval_count" in row and "eval_undecided_share" not in row):
            if kept := [completion for completion in self.held_out if completion["step"] == row["step"]]:
                row |= metrics.of_held_out(kept, self.settings["task"])
        return rows

    @cached_property
    def held_out(self) -> list[dict]:
        """Every evaluation's completions."""
        return storage.read_log(self.folder / "held_out.jsonl")

    @property
    def code(self) -> str:
        """A short name for the code that made the run. If an edit came before a resume, it names both versions."""
        versions = self.settings.get("code") or [{"sha256": None}]
        return " then ".join((version["sha256"] or "unrecorded")[:10] for version in versions)


def by_name(folders: list[Path]) -> dict[str, StoredRun]:
    """Each run under its folder's name, or under its path if names repeat."""
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = list(map(str, folders))
    return {name: StoredRun(folder) for name, folder in zip(names, folders, strict=True)}
