"""Parses the command line, runs a command, and turns its outcome into output and an exit status."""

import argparse
import io
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Container
from contextlib import redirect_stdout
from typing import NoReturn

from rich.console import Console
from rich.text import Text

import regraft
from regraft.cli import adapter, init_and_check, models, operations, registry, serving, training
from regraft.cli.adapter import TOOLS
from regraft.cli.common import json_argument, loading_arguments
from regraft.errors import InputError, RegraftError, explain_full_disk
from regraft.redaction import redact
from regraft.system.environment import bypass_proxy_for_loopback, collect_seldom
from regraft.system.progress import console

_OVERRIDES = "Any config key can be overridden, as in --train.lr=1e-4. Later files win, and overrides win over files."
_Commands = dict[str, argparse.ArgumentParser]
_GROUPS = init_and_check, training, models, serving, adapter, registry, operations
COMMANDS = {command.name: command for group in _GROUPS for command in group.COMMANDS}
_QUIET_LIBRARIES = {
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",  # Prefect's own records still reach its server
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser, commands = _parser()
    if not words or words[0] not in COMMANDS:
        return parser.parse_args(words)
    name, *rest = words
    if name == "adapter":
        return _parse_tool(parser, rest, commands)
    command = commands[name]
    overrides: dict[str, str] = {}
    if COMMANDS[name].takes_overrides:
        rest, overrides = _take_overrides(rest, own_flags=command._option_string_actions)
    # Intermixed, so that a flag may stand between MODEL and what follows it.
    return command.parse_intermixed_args(rest, argparse.Namespace(command=name, overrides=overrides))


def _parse_tool(parser: argparse.ArgumentParser, words: list[str], commands: _Commands) -> argparse.Namespace:
    tool = commands.get(f"adapter {words[0]}") if words else None
    if tool is None:
        return parser.parse_args(["adapter", *words])
    return tool.parse_intermixed_args(words[1:], argparse.Namespace(command="adapter", tool=words[0]))


def _take_overrides(words: list[str], own_flags: Container[str]) -> tuple[list[str], dict[str, str]]:
    overrides: dict[str, str] = {}
    kept, remaining = [], iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if not word.startswith("--") or flag in own_flags:
            kept.append(word)
            continue
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{flag} is not an option, and as an override it needs a value: {flag}=VALUE.")
        overrides.pop(flag[2:], None)  # a repeated key takes its last place in the order
        overrides[flag[2:]] = value
    return kept, overrides


def _parser() -> tuple[argparse.ArgumentParser, _Commands]:
    parser = _Parser(prog="regraft", description="Keeps a fine-tuned model current.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"regraft {regraft.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments, _, takes_overrides in COMMANDS.values():
        epilog = _OVERRIDES if takes_overrides else None
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        add_arguments(command)
        if name not in ("ui", "serve", "adapter"):
            json_argument(command)
    return parser, dict(commands.choices) | _add_tools(commands.choices["adapter"])


def _add_tools(command: argparse.ArgumentParser) -> _Commands:
    tools = command.add_subparsers(dest="tool", required=True, metavar="TOOL")
    for name, (summary, add_arguments) in TOOLS.items():
        tool = tools.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for add in (add_arguments, loading_arguments, json_argument):
            add(tool)
    return {f"adapter {name}": tool for name, tool in tools.choices.items()}


def main(words: list[str] | None = None) -> int:
    collect_seldom()
    bypass_proxy_for_loopback()
    _set_up_output()
    try:
        return _run_command(sys.argv[1:] if words is None else words)
    except Exception as error:
        return _fail(*_message_and_status(error))
    except KeyboardInterrupt:
        return _fail("Interrupted. The same command goes on from where this one stopped.", 1)


def _message_and_status(error: Exception) -> tuple[str, int]:
    if full_disk := explain_full_disk(error):
        return full_disk, 1
    if isinstance(error, RegraftError):
        return str(error), 2 if isinstance(error, InputError) else 1
    if isinstance(error, OSError):
        return f"{error}. Check the disk's free space and the permissions.", 1
    return f"regraft has a bug. Please report this:\n{traceback.format_exc()}", 1


def _run_command(words: list[str]) -> int:
    arguments = parse_arguments(words)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for the result alone, whatever libraries print.
            output = COMMANDS[arguments.command].run(arguments)
    finally:
        signal.signal(signal.SIGTERM, previous)
    if output and arguments.json:
        print(json.dumps(output.document, indent=2))
    elif output:
        Console(highlight=False, soft_wrap=True).print(*output.display, sep="\n")
    return output.exit_status if output else 0


def _fail(message: str, status: int) -> int:
    console.print(Text.assemble(("Error: ", "bold red"), redact(message)), soft_wrap=True)
    return status


class _ConsoleHandler(logging.Handler):
    """Shows each warning once, although several steps may give it."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = redact(record.getMessage())
        if record.levelno < logging.WARNING:
            console.print(Text(text), soft_wrap=True)
        elif text not in self._warnings or record.name.startswith("regraft.serving."):  # A server runs for months.
            self._warnings.add(text)
            console.print(Text.assemble(("Warning: ", "yellow"), text), soft_wrap=True)


_CONSOLE_HANDLER = _ConsoleHandler()


def _set_up_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Workers often run in an ASCII locale.
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    logger = logging.getLogger("regraft")
    logger.setLevel(logging.INFO)
    logger.addHandler(_CONSOLE_HANDLER)
