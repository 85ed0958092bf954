"""regraft's log on standard error, without the libraries' own chatter."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.text import Text

from regraft.redaction import redact
from regraft.system.environment import bypass_proxy_for_loopback
from regraft.system.progress import console

_QUIET_LIBRARIES = {
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",  # Prefect's own records still reach its server
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}


class _ConsoleHandler(logging.Handler):
    """Shows each warning once, although several steps may give it."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = redact(record.getMessage())
        if record.levelno < logging.WARNING:
            console.print(Text(text), soft_wrap=True)
        elif text not in self._warnings or record.name.startswith("regraft.serving."):  # A server runs for months.
            self._warnings.add(text)
            console.print(Text.assemble(("Warning: ", "yellow"), text), soft_wrap=True)


def _is_on_the_console(handler: logging.Handler) -> bool:
    return getattr(handler, "stream", None) in (sys.stderr, sys.stdout)


def _is_of_a_library(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] != "regraft"


@contextmanager
def on_the_console() -> Iterator[None]:
    """A program that gives the logger `regraft` a level or a handler of its own is followed in that."""
    bypass_proxy_for_loopback()
    logger, unset = logging.getLogger("regraft"), _QUIET_LIBRARIES.keys() - os.environ.keys()
    level, handler = logger.level, _ConsoleHandler(logger.level or logging.INFO)
    os.environ.update({name: _QUIET_LIBRARIES[name] for name in unset})
    logger.setLevel(handler.level)
    # Importing Prefect gives the root logger one, which would show each line a second time.
    others = [] if logger.handlers else list(filter(_is_on_the_console, logging.root.handlers))
    for other in others:
        other.addFilter(_is_of_a_library)
    if not logger.handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for other in others:
            other.removeFilter(_is_of_a_library)
        logger.removeHandler(handler)
        logger.setLevel(level)
        for name in unset:
            os.environ.pop(name, None)
