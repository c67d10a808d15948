"""The scripts' command lines: a dataclass becomes flags, and a fixable error becomes one line."""

import argparse
import dataclasses
import io
import math
import os
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

COLUMNS_HELP = "columns to use where guessing fails, as in question=Task,reference=Result"


def option(default: Any, help: str, low: float | None = None, choices: Sequence[str] | None = None) -> Any:
    """A dataclass field that is also a flag. `...` as the default makes it required."""
    default = dataclasses.MISSING if default is ... else default
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "choices": choices})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> typing.NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def parse_flags(config: Any, argv: Sequence[str], command: str = "") -> dict[str, Any]:
    """The fields of the dataclass `config` that `argv` sets."""
    prog = f"{Path(sys.argv[0]).name} {command}".strip()
    parser = Parser(prog, description=config.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for field in dataclasses.fields(config):
        kind = (typing.get_args(field.type) or [field.type])[0]  # int for `int | None` and for `list[int]`
        required = field.default is dataclasses.MISSING
        shown = "" if required or field.default in (None, "") else f" (default: {field.default})"
        options = {"help": field.metadata["help"] + shown, "required": required}
        if kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            nargs = "+" if typing.get_origin(field.type) is list else None
            options |= {"type": kind, "choices": field.metadata["choices"], "nargs": nargs}
        parser.add_argument(flag(field.name), **options)
    given = vars(parser.parse_args(argv))
    for field in dataclasses.fields(config):
        low = field.metadata["low"]
        if low is not None and not low <= given.get(field.name, low) < math.inf:
            parser.error(f"{flag(field.name)} must be at least {low}")
    return given


def run_command(argv: Sequence[str], **commands: tuple[Any, Callable[[Any], object]]) -> None:
    """`script.py COMMAND flags...`, where each command is a (dataclass, function) pair."""
    if not argv or argv[0] not in commands:
        listing = "\n".join(f"  {name:10}{config.__doc__}" for name, (config, _) in commands.items())
        if argv and argv[0] in ("-h", "--help"):
            return print(f"commands, each with its own --help:\n{listing}")
        raise ValueError(f"give one of these commands:\n{listing}")
    config, function = commands[argv[0]]
    function(config(**parse_flags(config, argv[1:], argv[0])))


@contextmanager
def program() -> Iterator[None]:
    """Wrap a script's main: errors that a user can fix become one line. COOPER_TRACEBACK=1 shows all."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a completion may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        if os.environ.get("COOPER_TRACEBACK"):
            raise
        sys.exit(f"error: {error}")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
