"""The scripts' command lines: a dataclass becomes flags, and a fixable error becomes one line."""

import argparse
import dataclasses
import functools
import inspect
import io
import math
import os
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers

T = TypeVar("T")
COLUMNS_HELP = "columns to use where guessing fails, as in question=Task,reference=Result"
LORA_HELP = "train adapters of this rank on frozen weights, at 10 times the default learning rates"
EVAL_RULE_HELP = "FILE.py:FUNCTION that grades held-out problems in place of the rule"
JUDGE_SETTLES_HELP = "where the rule is undecided, take a trusted judge's verdict as the label"


def option(default: Any, help: str, low: float | None = None, choices: Sequence[str] | None = None) -> Any:
    """A dataclass field that is also a flag. `...` as the default makes it required."""
    default = dataclasses.MISSING if default is ... else default
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "choices": choices})


def sampler_option() -> Any:
    default = "graph" if torch.cuda.is_available() else "loop"
    return option(default, "how tokens are decoded; see sampler.py", choices=("loop", "continuous", "graph"))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def script(name: str) -> str:
    """How to run one of the scripts here, from the repository or installed."""
    return f"python -m {__package__}.{name}" if __package__ else f"python {name}.py"


def started_as() -> list[str]:
    """What stood between `python` and the flags of this very command."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if __package__ and spec and spec.parent == __package__:
        return ["-m", spec.name.removesuffix(".__main__")]
    return sys.argv[:1]


# ---- Settings that several commands share


@dataclass
class Settings:
    """A command's flags. Their ranges are checked when they are made, in a program too."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_value(field, getattr(self, field.name))


@dataclass(kw_only=True)
class Grades(Settings):
    rule: str | None = option(None, "FILE.py:FUNCTION of (reference, completion), in place of the maths verifier")


@dataclass(kw_only=True)
class Samples(Grades):
    system_prompt: str = option("", "a system turn before every question")
    prompt_template: str = option("{question}", "the user's turn, with {question} where the question goes")
    stop: list[str] = option((), r"texts that end a completion; in bash, a newline is $'\n'")
    chat_template: bool = option(True, "use the tokenizer's chat template, if it has one")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop)
        if "" in self.stop:
            raise ValueError("--stop cannot be empty text")
        if "{question}" not in self.prompt_template:
            raise ValueError("--prompt-template must hold {question}, where the question goes")
        (self.system_prompt + self.prompt_template).encode()  # the shell may have passed bytes that are no text


def check_value(field: dataclasses.Field, value: Any) -> None:
    low, choices = field.metadata.get("low"), field.metadata.get("choices")
    if value is not None and low is not None and not low <= value < math.inf:
        raise ValueError(f"{flag(field.name)} must be at least {low}")
    if value is not None and choices and value not in choices:
        raise ValueError(f"{flag(field.name)} must be one of {', '.join(choices)}")


def defaults_from(settle: Callable[[dict[str, Any]], dict[str, Any]]) -> Callable[[type[T]], type[T]]:
    """For a dataclass whose defaults depend on what is given: `settle` fills in the arguments first."""

    def decorate(settings: Any) -> Any:
        plain_init = settings.__init__

        @functools.wraps(plain_init)
        def init(self: Any, *values: Any, **named: Any) -> None:
            given = inspect.signature(plain_init).bind(self, *values, **named).arguments
            del given["self"]
            plain_init(self, **settle(given))

        settings.__init__ = init
        return settings

    return decorate


# ---- Parsing and running


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> typing.NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def parse_flags(config: Any, argv: Sequence[str], command: str = "") -> dict[str, Any]:
    """The fields of the dataclass `config` that `argv` sets."""
    started = started_as()
    prog = " ".join(["python", *started]) if started[0] == "-m" else Path(started[0]).name
    prog = f"{prog} {command}".strip()
    parser = Parser(prog, description=config.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    fields = sorted(dataclasses.fields(config), key=lambda field: field.kw_only is True)  # the shared ones last
    for field in fields:
        kind = (typing.get_args(field.type) or [field.type])[0]  # int for `int | None` and for `list[int]`
        required = field.default is dataclasses.MISSING
        shown = "" if required or field.default in (None, "", ()) else f" (default: {field.default})"
        options = {"help": field.metadata["help"] + shown, "required": required}
        if kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options |= {"type": kind, "choices": field.metadata["choices"]}
        if typing.get_origin(field.type) is list:
            options |= {"nargs": "+", "action": "extend"}
        if field.name == "columns":
            options["action"] = "append"
        parser.add_argument(flag(field.name), **options)
    given = vars(parser.parse_args(argv))
    if "columns" in given:
        given["columns"] = ",".join(given["columns"])
    for field in fields:
        check_value(field, given.get(field.name))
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
    except (ValueError, OSError, MemoryError, FloatingPointError, KeyboardInterrupt) as error:
        if os.environ.get("COOPER_TRACEBACK"):
            raise
        if isinstance(error, KeyboardInterrupt):
            print("interrupted; what was saved is intact", file=sys.stderr)
            sys.exit(130)
        message = str(error) or ("out of memory" if isinstance(error, MemoryError) else repr(error))
        message = "\n".join([message, *getattr(error, "__notes__", [])])
        sys.exit("error: " + "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
