"""Which code made a run: a hash of the source that bears on the result, and the git commit if there is one."""

import ast
import functools
import hashlib
import subprocess
import sys
from pathlib import Path
from typing import Any

import grpo

_PACKAGE = Path(__file__).resolve().parent.parent
_ROOT = _PACKAGE.parent


def current() -> dict[str, Any]:
    commit = _git("rev-parse", "HEAD") if (_ROOT / ".git").exists() else None
    is_modified = bool(commit and _git("status", "--porcelain", "--untracked-files=no"))
    return {"sha256": source_hash(), "commit": commit, "uncommitted_changes": is_modified}


@functools.cache  # this process goes on running the source that it started with
def source_hash() -> str:
    """The same in a checkout and in an installed package. Comments, docstrings and formatting do not count."""
    files = [_ROOT / f"{name}.py" for name in ("cooper", "grpo", "verify_rm", "verifier")]
    files += [Path(grpo.grpo_loss.__file__), *_ROOT.glob("verifier_math/*.py")]
    only_read_results = {"eval", "compare", "hacks", "plots", "summary", "tables", "stored_run"}
    files += [file for file in _PACKAGE.rglob("*.py") if file.stem not in only_read_results]
    main = sys.modules["__main__"]
    if hasattr(main, "cooper_step") and hasattr(main, "__file__"):  # perhaps an edited copy of cooper.py
        files.append(Path(str(main.__file__)))
    sources = {_without_prose(file.read_bytes()) for file in files if file.is_file()}
    return hashlib.sha256("\n".join(sorted(sources)).encode()).hexdigest()


def history(earlier: list[dict[str, Any]], steps_done: int, steps: int) -> list[dict[str, Any]]:
    """Each version of the code with the first step that it ran, for a run that now goes on after `steps_done`."""
    unrecorded: list[dict[str, Any]] = [{"from_step": 1, "sha256": None}]  # from an earlier release
    versions = [version for version in earlier or unrecorded if version["from_step"] <= steps_done]
    if versions and (versions[-1]["sha256"] == source_hash() or steps_done == steps):
        return versions
    return [*versions, {"from_step": steps_done + 1} | current()]


def _without_prose(source: bytes) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    # Versions of Python differ in the quotation marks that they write.
    return ast.unparse(tree).replace("'", '"')


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", "-C", _ROOT, *arguments], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):  # there is no git, or it distrusts the folder
        return None
    return done.stdout.strip()
