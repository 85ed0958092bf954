"""A job that fails or hangs on request."""

import logging
import os
import signal
import sys
import time
from pathlib import Path

from regraft.errors import InputError
from regraft.records import Record
from regraft.system.jobs import run_job

from places import importing


class Job(Record):
    pid: int = 0


def save_between_two_signals():
    """Sends the parent SIGTERM, and then once more when the parent has passed it on."""
    received = []
    signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    os.kill(os.getppid(), signal.SIGTERM)
    while not received:
        time.sleep(0.01)
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(0.3)
    Path("saved").touch()


def act(job: Job):  # noqa: C901
    logging.getLogger("regraft.child").warning("hello")
    print("error: noise from a library")
    yield Job(pid=os.getpid())
    Path(f"began-{os.getpid()}").touch()
    while len(list(Path().glob("began-*"))) < int(os.environ.get("TOGETHER", 0)):
        time.sleep(0.01)
    match os.environ["ACTION"]:
        case "refuse":
            raise InputError("bad input")
        case "crash":
            raise KeyError("surprise")
        case "exhaust":
            bytearray(2**60)
        case "fill":
            Path("/dev/full").write_text("more")
        case "grow":
            sys.modules["__main__"]._MOST_BYTES_KEPT = 0
        case "die":
            signal.raise_signal(signal.SIGKILL)
        case "toil":
            for _ in range(2):
                time.sleep(1.3)
                time.sleep(1.3)
        case "save":
            save_between_two_signals()
        case "hang":
            time.sleep(600)


def run(*actions, on_event=lambda event: None, together=False):
    common = importing(__file__) | {"TOGETHER": str(len(actions) * together)}
    environments = [common | {"ACTION": action} for action in actions]
    run_job("Acting", "acting:act", Job(), on_event, environments)
