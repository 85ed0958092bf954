"""The parent's end of a child process, on this machine or another."""

import json
import logging
import os
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from subprocess import PIPE, Popen
from typing import IO, Any, Protocol

from regraft.processes.enclosure import enclosed_environment
from regraft.processes.tether import Stoppable, spawn

Message = dict[str, Any]
Inbox = SimpleQueue[tuple["Worker", Message]]

_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
_ABOVE_PACKAGE = Path(__file__).resolve().parents[2]


class Process(Stoppable, Protocol):
    """The part of `Popen` that a process on another machine has too."""

    @property
    def stdin(self) -> IO[str] | None: ...

    @property
    def stdout(self) -> Iterable[str] | None: ...

    @property
    def stderr(self) -> Iterable[str] | None: ...

    def poll(self) -> int | None: ...


def start_child(environment: Mapping[str, str], imports: Sequence[str] = ()) -> Popen[str]:
    command = [sys.executable, "-P", "-m", "regraft.processes.child", *imports]
    whole = _with_checkout({**os.environ, **_QUIET, **enclosed_environment(), **environment})
    return spawn(command, env=whole, stdin=PIPE, stdout=PIPE, stderr=PIPE)


def _with_checkout(environment: dict[str, str]) -> dict[str, str]:
    """`python -m regraft` runs in a clone that is not installed, but a child does not import from its folder."""
    if not (_ABOVE_PACKAGE / "pyproject.toml").is_file():
        return environment
    folders = filter(None, [environment.get("PYTHONPATH"), str(_ABOVE_PACKAGE)])
    return environment | {"PYTHONPATH": os.pathsep.join(folders)}


class Worker:
    """A process whose output is always being read, so that a busy parent never holds it up."""

    def __init__(self, process: Process, inbox: Inbox | None = None) -> None:
        self.process = process
        self.inbox: Inbox = SimpleQueue() if inbox is None else inbox
        self.error: Message | None = None
        self.last_output = ""
        """The last line that its libraries printed."""
        threading.Thread(target=self._read_messages, daemon=True).start()

    def send(self, **request: Any) -> None:
        """A process on another machine has no input, and reads the job file instead."""
        if self.process.stdin:
            with suppress(OSError, ValueError):  # If it has ended, its exit status is on the way.
                print(json.dumps(request), file=self.process.stdin, flush=True)

    def _read_messages(self) -> None:
        output_reader = threading.Thread(target=self._read_output, daemon=True)
        output_reader.start()
        for line in self.process.stdout or ():
            try:
                message = json.loads(line)
            except ValueError:  # cut short by a kill, or printed while Python started
                message = _as_output(line)
            # Noted at once, since another rank's failure, which it causes, may be taken from the inbox first.
            self.error = message if message["kind"] == "error" else self.error
            self.last_output = message.get("printed") or self.last_output
            self.inbox.put((self, message))
        output_reader.join(timeout=5)
        self.inbox.put((self, {"kind": "exit", "status": self.process.wait()}))
        if self.process.stdin:
            with suppress(OSError):
                self.process.stdin.close()

    def _read_output(self) -> None:
        for line in self.process.stderr or ():
            self.last_output = line.strip() or self.last_output
            self.inbox.put((self, _as_output(line)))


def _as_output(line: str) -> Message:
    return {"kind": "log", "logger": __name__, "level": logging.DEBUG, "text": line.rstrip(), "printed": line.strip()}
