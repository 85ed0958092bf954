"""Runs a function in child processes, and brings back their logs, events and errors."""

import json
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from queue import SimpleQueue
from subprocess import DEVNULL, PIPE
from typing import Any

from regraft import errors
from regraft.errors import RegraftError, TransientError
from regraft.processes.tether import spawn, stop
from regraft.records import Record

log = logging.getLogger(__name__)

# Long enough for a rank to finish its step and write a checkpoint.
_GRACE_SECONDS = 120
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}

Message = dict[str, Any]
OnEvent = Callable[[dict[str, Any]], None]


def run_job(
    title: str,
    target: str,
    job: Record,
    on_event: OnEvent = lambda event: None,
    environments: Sequence[Mapping[str, str]] = ({},),
) -> None:
    """Calls `target` ("module:function") with `job`, in one process for each of `environments`.

    The function is named, not passed, so that this process need not import what it imports.
    """
    inbox: SimpleQueue[tuple[_Child, Message]] = SimpleQueue()
    children: list[_Child] = []
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        job_file = Path(scratch, "job.json")
        job_file.write_text(job.model_dump_json(), encoding="utf-8")
        try:
            children.extend(_Child([target, str(job_file)], environment, inbox) for environment in environments)
            _supervise(title, children, inbox, on_event)
        finally:
            stop([child.process for child in children], _GRACE_SECONDS)


class _Child:
    """A process whose output is always being read, so that a busy parent never holds it up."""

    def __init__(
        self, arguments: list[str], environment: Mapping[str, str], inbox: SimpleQueue[tuple["_Child", Message]]
    ) -> None:
        command = [sys.executable, "-P", "-m", "regraft.processes.child", *arguments]
        self.process = spawn(
            command, env={**os.environ, **_QUIET, **environment}, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
        )
        self.error: Message | None = None
        self._inbox = inbox
        threading.Thread(target=self._read_messages, daemon=True).start()

    def _read_messages(self) -> None:
        output_reader = threading.Thread(target=self._read_output, daemon=True)
        output_reader.start()
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                try:
                    self._inbox.put((self, json.loads(line)))
                except ValueError:  # cut short by a kill, or printed while Python started
                    self._put_output(line)
        output_reader.join(timeout=5)
        self._inbox.put((self, {"kind": "exit", "status": self.process.wait()}))

    def _read_output(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self._put_output(line)

    def _put_output(self, line: str) -> None:
        self._inbox.put((self, {"kind": "log", "logger": __name__, "level": logging.DEBUG, "text": line.rstrip()}))


def _supervise(
    title: str, children: list[_Child], inbox: SimpleQueue[tuple[_Child, Message]], on_event: OnEvent
) -> None:
    running = len(children)
    while running:
        child, message = inbox.get()
        if message["kind"] == "log":
            # The other ranks only repeat what the first one says.
            level = message["level"] if child is children[0] else logging.DEBUG
            logging.getLogger(message["logger"]).log(level, "%s", message["text"])
        elif message["kind"] == "event":
            on_event(message["event"])
        elif message["kind"] == "error":
            child.error = message
        elif message["status"] == 0:
            running -= 1
        else:
            failure = _failure(title, child, children)
            stop([other.process for other in children], grace_seconds=0)
            raise failure


def _failure(title: str, failed: _Child, children: list[_Child]) -> RegraftError:
    """A killed rank makes its peers fail too, so a kill is the cause wherever it is found."""
    for child in children:
        status = child.process.poll()
        if status is not None and status < 0:
            hint = " That usually means the machine ran out of memory." if status == -signal.SIGKILL else ""
            return TransientError(f"{title} was ended by {signal.Signals(-status).name}.{hint} Run the command again.")
    if failed.error and failed.error["type"]:
        error_type: type[RegraftError] = getattr(errors, failed.error["type"], RegraftError)
        return error_type(failed.error["text"])
    cause = failed.error["text"] if failed.error else f"exit status {failed.process.returncode}"
    return RegraftError(f"{title} failed with {cause}. In a run, debug.log has the details.")
