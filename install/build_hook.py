"""Turns the flat scripts into the package `cooper_rl` when a wheel is built, by rewriting their imports.

Inside a package, names such as `data`, `config` and `kernels` collide with nothing.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def in_package(source: str, modules: list[str]) -> str:
    ours = "|".join(modules)
    source = re.sub(rf"^( *)from ({ours})\b", r"\1from cooper_rl.\2", source, flags=re.M)
    source = re.sub(rf"^( *)import ({ours})\b", r"\1from cooper_rl import \2", source, flags=re.M)
    if "import grpo_loss" in source:  # in the package, the kernels' folder need not be on the path
        source = rewritten(source, r"^(#.*\n)*sys\.path\.append\(.*kernels.*\n", "")
        source = rewritten(source, r"^import grpo_loss$", "from cooper_rl.kernels import grpo_loss")
        source = rewritten(source, r"^from grpo_loss import", "from cooper_rl.kernels.grpo_loss import")
    if left := re.search(rf"^ *(from|import)\b([\w ]+,)* ({ours}|grpo_loss)\b.*", source, flags=re.M):
        raise ValueError(f"cannot rewrite this import for the package: {left[0]}")
    return source


def rewritten(source: str, pattern: str, replacement: str) -> str:
    source, count = re.subn(pattern, replacement, source, flags=re.M)
    if count != 1:
        raise ValueError(f"expected one line like {pattern!r} to rewrite for the package, and found {count}")
    return source


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        scripts = sorted(root.glob("*.py"))
        modules = [script.stem for script in scripts] + ["verifier_math"]
        self.scratch = tempfile.TemporaryDirectory()
        for path in [*scripts, *root.glob("verifier_math/*.py"), *root.glob("kernels/*.py")]:
            copy = Path(self.scratch.name, path.relative_to(root))
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(in_package(path.read_text(encoding="utf-8"), modules), encoding="utf-8")
        for folder in "", "kernels", "verifier_math":
            Path(self.scratch.name, folder, "__init__.py").touch()
        build_data["force_include"][self.scratch.name] = "cooper_rl"

    def finalize(self, *_: Any) -> None:
        self.scratch.cleanup()
