"""What all commands share: how one is declared, common arguments, and its output."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment

from regraft.api.models import load_options
from regraft.redaction import harmless
from regraft.system.hardware import Dtype

if TYPE_CHECKING:
    from regraft.lora.lookup import LoadOptions


@dataclass(frozen=True)
class Output:
    document: dict[str, Any]
    """For `--json`."""
    display: list[RenderableType]
    exit_status: int = 0


class Command(NamedTuple):
    name: str
    summary: str
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], Output | None]
    takes_overrides: bool = False


@dataclass(frozen=True)
class Verbatim:
    """A model's answer. In a pipe it is exactly as written; on a terminal it cannot move the cursor."""

    text: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Segment((harmless(self.text) if console.is_terminal else self.text) + "\n")


def config_arguments(command: ArgumentParser) -> None:
    command.add_argument("configs", nargs="+", metavar="CONFIG", help="YAML files")


def model_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a hub id, folder, adapter, run or models:/NAME@champion")
    loading_arguments(command)


def loading_arguments(command: ArgumentParser) -> None:
    command.add_argument("--base", metavar="MODEL", help="a hub id or folder, in place of the one the adapter names")
    command.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def precision_argument(command: ArgumentParser, default: str) -> None:
    command.add_argument("--dtype", choices=["auto", *get_args(Dtype)], default="auto", help=f"default: {default}")


def json_argument(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON document on standard output")


def count_argument(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"'{text}' is not a count such as 5")
    return int(text)


def loading_of(arguments: Namespace) -> "LoadOptions":
    return load_options(getattr(arguments, "dtype", "auto"), arguments.base, arguments.trust_remote_code)
