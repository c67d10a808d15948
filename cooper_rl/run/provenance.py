"""Which code made a run: a hash of the source that bears on the result, and the git commit if there is one."""

import functools
import hashlib
import subprocess
from pathlib import Path
from typing import Any

from cooper_rl import cooper

_PACKAGE = Path(__file__).resolve().parent.parent
_ROOT = _PACKAGE.parent


@functools.cache  # this process goes on running the source that it started with
def source_hash() -> str:
    """Of the files that run, under whatever names. It is the same in a checkout and in an installed package."""
    scripts = cooper, cooper.grpo, cooper.grpo.grpo_loss, cooper.verify_rm, cooper.verifier
    files = [Path(str(script.__file__)) for script in scripts]
    files += _ROOT.glob("verifier_math/*.py")
    left_out = {"cooper", "eval", "evaluate", "compare", "hacks", "plots", "summary", "stored_run"}
    files += [file for file in _PACKAGE.rglob("*.py") if file.stem not in left_out]  # most of those only read results
    return hashlib.sha256(b"".join(sorted(file.read_bytes() for file in files))).hexdigest()


def history(earlier: list[dict[str, Any]], steps_done: int, steps: int) -> list[dict[str, Any]]:
    """Each version of the code with the first step that it ran, for a run that now goes on after `steps_done`."""
    unrecorded: list[dict[str, Any]] = [{"from_step": 1, "sha256": None}]  # from an earlier release
    versions = [version for version in earlier or unrecorded if version["from_step"] <= steps_done]
    if versions and (versions[-1]["sha256"] == source_hash() or steps_done == steps):
        return versions
    commit = _git("rev-parse", "HEAD") if (_ROOT / ".git").exists() else None
    is_modified = bool(commit and _git("status", "--porcelain", "--untracked-files=no"))
    now = {"from_step": steps_done + 1, "sha256": source_hash(), "commit": commit, "uncommitted_changes": is_modified}
    return [*versions, now]


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", "-C", _ROOT, *arguments], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):  # there is no git, or it distrusts the folder
        return None
    return done.stdout.strip()
