"""`python -m regraft.system.child [MODULE...]` imports the modules, and then does the jobs on its standard input.

A job is a JSON line that names a function and holds its record. Log records, the records that the function yields,
and its error go to the parent as JSON lines on standard output. Whatever libraries print goes to standard error.
"""

import faulthandler
import gc
import importlib
import json
import logging
import os
import pkgutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, TextIO, get_type_hints

import psutil

from regraft.errors import (
    DiskFullError,
    OutOfMemoryError,
    RegraftError,
    explain_full_disk,
    first_line,
    is_out_of_memory,
)
from regraft.system.environment import overridden
from regraft.system.silence import Activity
from regraft.system.spawn import SHOW_STACK

# A child that has grown past this ends after its job, since only an exit returns memory for certain.
_MOST_BYTES_KEPT = 2 * 2**30
_SECONDS_BETWEEN_LOOKS = 1


class _Channel(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream, self._sending = stream, threading.RLock()

    def send(self, kind: str, **content: Any) -> None:
        with self._sending:
            print(json.dumps({"kind": kind, **content}), file=self._stream, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", logger=record.name, level=record.levelno, text=record.getMessage())


def _open_channel() -> _Channel:
    channel = _Channel(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    logger = logging.getLogger("regraft")
    logger.addHandler(channel)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    return channel


def _report_activity(channel: _Channel) -> None:
    """So that the parent can tell a long job from one that hangs."""
    activity = Activity()
    with suppress(OSError):  # The parent has gone.
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if activity.has_moved(sys._current_frames().get(threading.main_thread().ident or 0)):
                channel.send("active")


def _carry_out(request: dict[str, Any], channel: _Channel) -> bool:
    try:
        with overridden(os.environ, request["environment"]):
            _import_for_good(request["target"].partition(":")[0])
            _switch_off_cudnn_attention()
            function = pkgutil.resolve_name(request["target"])
            for event in function(get_type_hints(function)["job"].model_validate_json(request["job"])) or ():
                channel.send("event", event=event.model_dump(mode="json"))
    except Exception as error:
        channel.send("error", **_described(error))
    else:
        return True
    return False


def _switch_off_cudnn_attention() -> None:
    """It plans anew for each length, so for every decoding step, and has given wrong answers (pytorch#193893)."""
    if torch := sys.modules.get("torch"):
        torch.backends.cuda.enable_cudnn_sdp(False)


def _described(error: Exception) -> dict[str, str | None]:
    """The name of the error that the parent is to raise, if it is a known one, and its text."""
    if full_disk := explain_full_disk(error):
        return {"type": DiskFullError.__name__, "text": full_disk}
    if isinstance(error, RegraftError):
        return {"type": type(error).__name__, "text": str(error)}
    traceback.print_exception(error)
    kind = OutOfMemoryError.__name__ if is_out_of_memory(error) else None
    return {"type": kind, "text": f"{type(error).__name__}: {first_line(error)}"}


def _is_light() -> bool:
    """Between jobs, a child may hold no GPU and little memory."""
    gc.collect()
    memory, torch = psutil.Process().memory_info(), sys.modules.get("torch")
    return memory.rss - memory.shared < _MOST_BYTES_KEPT and not (torch and torch.cuda.is_initialized())


def _import_for_good(module: str) -> None:
    """What an import makes is never garbage, and searching it for some would take seconds."""
    if module not in sys.modules:
        gc.disable()
        importlib.import_module(module)
        gc.freeze()
        gc.enable()


def main(modules: list[str]) -> int:
    channel, lines = _open_channel(), os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A library that asks a question must not get a job for an answer.
    faulthandler.register(SHOW_STACK)
    threading.Thread(target=_report_activity, args=(channel,), daemon=True).start()
    for module in modules:
        _import_for_good(module)
    for line in lines:
        request = json.loads(line)
        if not _carry_out(request, channel):
            return 1
        if not (request["stay"] and _is_light()):
            break
        channel.send("ready")
    return 0


if __name__ == "__main__":
    status = main(sys.argv[1:])
    sys.stdout.flush()
    # A normal exit takes a second to unload torch, and can hang in a process group whose peers are gone.
    os._exit(status)
