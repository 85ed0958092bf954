"""`python -m regraft.processes.child MODULE:FUNCTION JOB_FILE` calls the function with the record in the file.

Log records, the records that the function yields, and its error go to the parent as JSON lines on standard output.
Whatever libraries print goes to standard error.
"""

import json
import logging
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any, TextIO, get_type_hints

from regraft.errors import RegraftError, first_line


class _Channel(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def send(self, kind: str, **content: Any) -> None:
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


def main(target: str, job_file: str) -> int:
    channel = _open_channel()
    try:
        function = pkgutil.resolve_name(target)
        job = get_type_hints(function)["job"].model_validate_json(Path(job_file).read_bytes())
        for event in function(job) or ():
            channel.send("event", event=event.model_dump(mode="json"))
    except RegraftError as error:
        channel.send("error", type=type(error).__name__, text=str(error))
        return 1
    except Exception as error:
        traceback.print_exc()
        channel.send("error", type=None, text=f"{type(error).__name__}: {first_line(error)}")
        return 1
    return 0


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    # A normal exit takes a second to unload torch, and can hang in a process group whose peers are gone.
    os._exit(status)
