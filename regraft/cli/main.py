"""Runs a command, and turns its outcome into output and an exit status."""

import io
import json
import logging
import os
import signal
import sys
import traceback
from contextlib import redirect_stdout

from rich.console import Console
from rich.text import Text

from regraft.cli.arguments import parse_arguments
from regraft.cli.commands import COMMANDS
from regraft.errors import InputError, RegraftError, explain_full_disk
from regraft.processes.collector import collect_seldom
from regraft.progress import console
from regraft.redaction import redact

_QUIET_LIBRARIES = {
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",  # Prefect's own records still reach its server
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}


def main(words: list[str] | None = None) -> int:
    collect_seldom()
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
            output = COMMANDS[arguments.command](arguments)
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
        elif text not in self._warnings:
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
