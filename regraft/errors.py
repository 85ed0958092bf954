"""The errors that regraft raises on purpose. Each message names the cause and the remedy."""

import difflib
import errno
import re
import signal
from collections.abc import Iterable

from regraft.redaction import redact

# copytree, safetensors, tokenizers and NumPy give neither a type nor a code for it, only words.
_FULL_DISK = re.compile(r"\[Errno (28|122)\] [\w ]+|os error (28|122)\b|\d+ requested and \d+ written")
_FREE_SOME_SPACE = "What was finished is kept. Free space, as with 'regraft gc --yes', and run the command again."


class RegraftError(Exception):
    """A failure that is fully explained by its message."""

    def __init__(self, message: str) -> None:
        # Prefect stores exception messages, so they are cleaned here and not only where they are printed.
        super().__init__(redact(message))

    @property
    def cause(self) -> str:
        """The message without its last sentence, which is the remedy."""
        return str(self).rpartition(". ")[0] or str(self).rstrip(".")

    @property
    def remedy(self) -> str:
        return str(self).removeprefix(self.cause).removeprefix(".").strip()


class InputError(RegraftError):
    """The config, the data or an argument is wrong. Trying again cannot help."""


class RemoteCodeError(InputError):
    """A model has code of its own, which is not trusted."""


class TransientError(RegraftError):
    """A server did not answer or a process was killed. Trying again may help."""

    def __init__(self, message: str, ended_by: int | None = None) -> None:
        super().__init__(message)
        self.ended_by = ended_by
        """The signal, if one ended the process."""


class DiskFullError(RegraftError):
    """Says nothing about the work that met it."""


class CrashError(RegraftError):
    """A child process failed in a way that regraft does not know."""


class StoppedError(RegraftError):
    """A process was asked to stop, and has."""


class OutOfMemoryError(RegraftError):
    """Smaller micro-batches may help."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on a GPU only. Its CPU allocator and CUDA's libraries raise a plain RuntimeError."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    signs = ("out of memory", "can't allocate memory", "Cannot allocate memory", "ALLOC_FAILED", "std::bad_alloc")
    is_named = type(error).__name__ in ("OutOfMemoryError", "MemoryError")  # by name, since torch may not be imported
    return is_named or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs))


def explain_full_disk(error: BaseException | None) -> str | None:
    """The message for an error that a full disk caused, whatever other error it has been turned into since."""
    while error:
        if isinstance(error, DiskFullError):
            return str(error)
        is_sqlites = getattr(error, "sqlite_errorname", None) == "SQLITE_FULL"
        if is_sqlites or (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
            return f"The disk is full ({first_line(error)}). {_FREE_SOME_SPACE}"
        if not isinstance(error, RegraftError) and (words := _FULL_DISK.search(str(error))):
            return f"The disk is full ({words[0]}). {_FREE_SOME_SPACE}"
        error = error.__cause__ or error.__context__
    return None


def cause_of(error: BaseException) -> str:
    """One line for MLflow and Prefect."""
    return redact(explain_full_disk(error) or first_line(error))


def was_killed(error: BaseException) -> bool:
    """By SIGKILL, which is how the kernel answers a lack of memory."""
    return isinstance(error, TransientError) and error.ended_by == signal.SIGKILL


def is_allocation_failure(line: str) -> bool:
    """What C++, Rust and the C library print as they end a process for want of memory."""
    return bool(
        re.fullmatch(r"what\(\): +std::bad_alloc|memory allocation of \d+ bytes failed|cannot allocate .*", line)
    )


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or lists them when none is near."""
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
