"""Parses the command line, runs a command, and turns its outcome into output and an exit status."""

import argparse
import io
import json
import signal
import sys
import traceback
from collections.abc import Container
from contextlib import redirect_stdout
from itertools import starmap
from typing import NoReturn

from rich.console import Console
from rich.text import Text

import regraft
from regraft.api.console import on_the_console
from regraft.cli import adapter, init_and_check, models, operations, registry, serving, training
from regraft.cli.adapter import TOOLS
from regraft.cli.common import json_argument, loading_arguments
from regraft.errors import InputError, RegraftError, explain_full_disk
from regraft.redaction import redact
from regraft.system.environment import collect_seldom
from regraft.system.progress import console

_OVERRIDES = "Any config key can be overridden, as in --train.lr=1e-4. Later files win, and overrides win over files."
_Commands = dict[str, argparse.ArgumentParser]
_GROUPS = init_and_check, training, models, serving, adapter, registry, operations
COMMANDS = {command.name: command for group in _GROUPS for command in group.COMMANDS}
PURPOSES = {
    "Train a model": ["init", "check", "run", "sweep", "tune"],
    "Try it": ["predict", "evaluate", "ui"],
    "Put it into service": ["serve", "export", "promote", "rollback"],
    "Keep it current": ["deploy", "status", "accept"],
    "Work on adapters": ["merge", "adapter"],
    "Look after machines and data": ["doctor", "gc", "erase"],
}
_OPENING = """Keeps a fine-tuned model current. To begin:

  regraft init data.csv
  regraft run data.yaml"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser, commands = build_parser()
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


def build_parser() -> tuple[argparse.ArgumentParser, _Commands]:
    parser = _Parser(
        prog="regraft",
        usage="regraft COMMAND ...",
        description="\n\n".join([_OPENING, *starmap(_listed, PURPOSES.items())]),
        epilog="'regraft COMMAND --help' explains one.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"regraft {regraft.__version__}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", prog="regraft", help=argparse.SUPPRESS
    )
    for name, summary, add_arguments, _, takes_overrides in COMMANDS.values():
        epilog = _OVERRIDES if takes_overrides else None
        command = commands.add_parser(name, description=summary, epilog=epilog, allow_abbrev=False)
        add_arguments(command)
        if name not in ("ui", "serve", "adapter"):
            json_argument(command)
    return parser, dict(commands.choices) | _add_tools(commands.choices["adapter"])


def _listed(purpose: str, names: list[str]) -> str:
    return "\n".join([f"{purpose}:", *(f"  {name:<10}{COMMANDS[name].summary}" for name in names)])


def _add_tools(command: argparse.ArgumentParser) -> _Commands:
    tools = command.add_subparsers(dest="tool", required=True, metavar="TOOL")
    for name, (summary, add_arguments) in TOOLS.items():
        tool = tools.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for add in (add_arguments, loading_arguments, json_argument):
            add(tool)
    return {f"adapter {name}": tool for name, tool in tools.choices.items()}


def main(words: list[str] | None = None) -> int:
    collect_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Workers often run in an ASCII locale.
    try:
        with on_the_console():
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
