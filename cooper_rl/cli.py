"""The scripts' command lines: a dataclass becomes flags, and a fixable error becomes one line."""

import argparse
import collections
import dataclasses
import errno
import importlib.util
import inspect
import io
import math
import os
import re
import shlex
import shutil
import signal
import sys
import traceback
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from cooper_rl import runtime
from cooper_rl.cooper import option
from grpo import PromptError, Prompting

EVAL_RULE_HELP = "FILE.py:FUNCTION that grades held-out problems in place of the rule"
JUDGE_SETTLES_HELP = "where the rule is undecided, take the judge's verdict as the label"


def precision_option() -> Any:
    meaning = "the dtype of matmuls; auto is bf16 on a GPU that has it"
    return option("auto", meaning, choices=("auto", "fp32", "bf16"), heading="memory and speed")


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def changes(saved: dict[str, Any], now: dict[str, Any]) -> str:
    """Those of the settings `now` that differ from the saved ones, listed for an error message."""
    changed = [name for name in now if saved.get(name) != now[name]]
    return ", ".join(f"{flag(name)} (was {saved.get(name)!r}, now {now[name]!r})" for name in changed)


def started_as() -> list[str]:
    """What stood between `python` and the flags when this program was started, such as ["-m", "cooper_rl"]."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return ["-m", spec.name.removesuffix(".__main__")] if spec and spec.name != "__main__" else sys.argv[:1]


def command(*flags: str) -> str:
    """The shell command that starts this program again, with these flags."""
    launch = [sys.executable]
    if os.environ.get("WORLD_SIZE", "1") != "1":
        launch = ["torchrun", "--nproc-per-node", os.environ.get("LOCAL_WORLD_SIZE", "1")]
    elif shutil.which("python") == sys.executable:
        launch = ["python"]
    line = shlex.join([*launch, *started_as(), *flags])
    has_several_nodes = os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
    return f"{line}   # on each node, with your rendezvous flags" if has_several_nodes else line


# ---- Settings that several commands share


@dataclasses.dataclass(kw_only=True)
class GradingSettings:
    """The flags of every command that grades completions. Ranges are checked on construction, for programs too."""

    rule: str | None = option(None, "FILE.py:FUNCTION, a rule in place of the maths verifier", heading="the task")
    columns: str = option(
        "", "which columns to read, as in question=Task,reference=Result or 'question={Story} {Task}'"
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_value(field, getattr(self, field.name))


@dataclasses.dataclass(kw_only=True)
class TrainingSettings(GradingSettings):
    """The flags of every command that trains a model."""

    precision: str = precision_option()
    micro_batch_tokens: int | None = option(None, "tokens per training pass (default: by device)", low=1)
    activation_checkpointing: bool = option(False, "recompute layers in backward to save memory")
    lora: int = option(0, "train adapters of this rank on frozen weights, at 10 times the default rates", low=0)


@dataclasses.dataclass(kw_only=True)
class SamplingSettings(GradingSettings):
    """The flags of every command that samples completions."""

    system_prompt: str = option("", "a system turn before every question", heading="sampling")
    prompt_template: str = option("{question}", "the user's turn, with {question} where the question goes")
    stop: list[str] = option((), r"texts that end a completion; in bash, a newline is $'\n'")
    chat_template: bool = option(True, "use the tokenizer's chat template, if it has one")
    thinking: bool = option(True, "let a reasoning model think before it answers")
    sampler: str = option(
        "graph" if torch.cuda.is_available() else "loop",
        "how to decode; graph replays each decoding step as a CUDA graph",
        choices=("loop", "graph"),
    )

    def prompting(self) -> Prompting:
        return Prompting(self.system_prompt, self.prompt_template, self.stop, self.chat_template, self.thinking)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop)
        prompts = self.system_prompt + self.prompt_template
        require(
            ("" not in self.stop, "--stop cannot be empty text"),
            ("{question}" in self.prompt_template, "--prompt-template must hold {question}, where the question goes"),
            (not re.search("[\ud800-\udfff]", prompts), "the prompt's flags hold bytes that are not text"),
        )


def require(*conditions: tuple[object, str]) -> None:
    """Raise the message of the first condition that does not hold."""
    for holds, message in conditions:
        if not holds:
            raise ValueError(message)


def check_value(field: dataclasses.Field, value: Any) -> None:
    name, low, choices = flag(field.name), field.metadata.get("low"), field.metadata.get("choices")
    package = value and {"lora": "peft", "tensorboard": "tensorboard"}.get(field.name)
    may_be_url = field.name in ("assistant", "judge") and value and not os.path.exists(value)
    holds_a_key = may_be_url and re.match(r"[^#]*@|.*\?", value)  # "http://me:KEY@host", "http://host?key=KEY"
    require(
        (value is None or low is None or low <= value < math.inf, f"{name} must be at least {low}"),
        (value is None or not choices or value in choices, f"{name} must be one of {', '.join(choices or ())}"),
        (not package or importlib.util.find_spec(package), f"{name} needs a package: pip install {package}"),
        (not holds_a_key, f"{name} is stored and shown, so its URL may hold no key: use COOPER_API_KEY"),
    )


# ---- Parsing and running


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> typing.NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def parse_flags(
    config: Any, argv: Sequence[str], name: str = "", resolve: Callable[[dict], dict] = dict
) -> dict[str, Any]:
    """The fields of the dataclass `config` that `argv` sets. `resolve` adds the defaults that they imply."""
    wants_help = {"-h", "--help"} & set(argv)
    parser = _parser(config, name, {}, lenient=bool(wants_help))
    given = vars(parser.parse_args([word for word in argv if word not in wants_help]))
    if "columns" in given:
        given["columns"] = ",".join(given["columns"])
    for field in dataclasses.fields(config):
        check_value(field, given.get(field.name))
    if wants_help:  # show the defaults that go with the other flags, such as a preset's
        _parser(config, name, resolve(given)).parse_args(["--help"])
    return resolve(given)


def _parser(config: Any, name: str, defaults: dict[str, Any], lenient: bool = False) -> Parser:
    started = started_as()
    prog = " ".join(["python", *started]) if started[0] == "-m" else Path(started[0]).name
    usage = "%(prog)s [flags]"
    parser = Parser(
        f"{prog} {name}".strip(), usage, config.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    groups: Any = collections.defaultdict(parser.add_argument_group)  # by heading
    declared = [name for kind in config.__mro__[::-1] for name in inspect.get_annotations(kind)]
    heading = ""
    for field in sorted(dataclasses.fields(config), key=lambda field: (field.kw_only, declared.index(field.name))):
        heading = field.metadata.get("heading") or heading
        group = groups[heading]
        group.title = heading or "flags"
        kind = (typing.get_args(field.type) or [field.type])[0]  # int for `int | None` and for `list[int]`
        default = defaults.get(field.name, field.default)
        required = default is ...
        shown = "" if default in (None, "", (), []) else f" (default: {default!r})"
        shown = " (required)" if required else shown
        options = {
            "help": field.metadata.get("help", "") + shown.replace("%", "%%"),
            "required": required and not lenient,
        }
        if kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options |= {"type": kind, "choices": field.metadata.get("choices") or None}
        if typing.get_origin(field.type) is list:
            options |= {"nargs": "+", "action": "extend"}
        if field.name == "columns":
            options["action"] = "append"
        group.add_argument(flag(field.name), **options)
    return parser


def run_command(argv: Sequence[str], **commands: tuple[Any, Callable[[Any], object]]) -> None:
    """`script.py COMMAND flags...`, where each command is a (dataclass, function) pair."""
    if not argv or argv[0] not in commands:
        listing = "\n".join(f"  {name:10}{config.__doc__}" for name, (config, _) in commands.items())
        if argv and argv[0] in ("-h", "--help"):
            return print(f"commands, each with its own --help:\n{listing}")
        raise ValueError(f"give one of these commands:\n{listing}")
    config, function = commands[argv[0]]
    function(config(**parse_flags(config, argv[1:], argv[0], getattr(config, "resolve", dict))))


@contextmanager
def program() -> Iterator[None]:
    """Wrap a script's main: our own messages become one line. COOPER_TRACEBACK=1 shows their tracebacks too."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a completion may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        is_fixable = _is_a_message(error)
        if os.environ.get("COOPER_TRACEBACK") or not (is_fixable or runtime.is_out_of_memory(error)):
            raise
        notes = getattr(error, "__notes__", [])
        if isinstance(error, KeyboardInterrupt):
            print("interrupted; what was saved is intact", *notes, sep="\n", file=sys.stderr)
            sys.exit(128 + signal.SIGINT)
        message = (str(error) or repr(error)) if is_fixable else _out_of_memory(error.__cause__ or error)
        message = "\n".join([message, *notes])
        sys.exit("error: " + "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message))
    runtime.stop_processes()


def _is_a_message(error: BaseException) -> bool:
    """Was this error raised for the user to read? Any other is a mistake in the code, and keeps its traceback."""
    origin, package = traceback.extract_tb(error.__traceback__)[-1], Path(__file__).parent
    is_in_the_package = Path(origin.filename).is_relative_to(package) and Path(origin.filename).name != "cooper.py"
    if is_in_the_package and str(origin.line).startswith("raise"):
        return isinstance(error, ValueError | OSError | FloatingPointError | KeyboardInterrupt)
    is_the_systems = isinstance(error, OSError) and error.errno != errno.ENOENT  # such as a full disk
    return is_the_systems or isinstance(error, PromptError | FloatingPointError | KeyboardInterrupt)


def _out_of_memory(error: BaseException) -> str:
    if any(frame.name == "rollout" for frame in traceback.extract_tb(error.__traceback__)):
        return "out of memory: lower --sample-batch or --max-new-tokens"
    return "out of memory: lower --micro-batch-tokens, or add --activation-checkpointing or --lora 16"
