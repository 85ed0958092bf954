"""Runs a function in child processes, and brings back their logs, events and errors."""

import logging
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from subprocess import Popen
from typing import Any

from regraft import errors
from regraft.errors import CrashError, OutOfMemoryError, RegraftError, TransientError, is_a_last_gasp
from regraft.processes.child import SHOW_STACK
from regraft.processes.enclosure import current_enclosure, enclosed_environment
from regraft.processes.standby import current_standby
from regraft.processes.tether import stop
from regraft.processes.worker import Inbox, Process, Worker, start_child
from regraft.records import Record

# Long enough for a rank to finish its step and write a checkpoint.
GRACE_SECONDS = 120
_STACK_SECONDS = 1

OnEvent = Callable[[dict[str, Any]], None]


def run_job(
    title: str,
    target: str,
    job: Record,
    on_event: OnEvent = lambda event: None,
    environments: Sequence[Mapping[str, str]] = ({},),
    stall_minutes: float | None = None,
) -> None:
    """Calls `target` ("module:function") with `job`, in one process for each of `environments`.

    The function is named, not passed, so that this process need not import what it imports. A job that
    yields nothing for `stall_minutes` is taken to hang, and is ended.
    """
    standby = current_standby()
    if standby is None or len(environments) > 1:
        return run_on(list(map(start_child, environments)), title, request_for(target, job), on_event, stall_minutes)
    with standby.worker() as worker:
        worker.send(**request_for(target, job) | {"environment": dict(environments[0]), "stay": True})
        return _supervise(title, [worker], on_event, stall_minutes)


def request_for(target: str, job: Record) -> dict[str, Any]:
    return {"target": target, "job": job.model_dump_json(), "environment": {}, "stay": False}


def run_on(
    processes: Sequence[Process],
    title: str,
    request: dict[str, Any],
    on_event: OnEvent,
    stall_minutes: float | None = None,
) -> None:
    """As `run_job`, in children that have been started. They end with the job."""
    inbox: Inbox = SimpleQueue()
    workers = [Worker(process, inbox) for process in processes]
    for worker in workers:
        worker.send(**request)
    _supervise(title, workers, on_event, stall_minutes)


def share_of_cores(processes: int) -> dict[str, str]:
    """For the environment of one of several, unless the user has set it."""
    lent = enclosed_environment().get("OMP_NUM_THREADS", "")
    cores = int(lent) if lent.isdecimal() else len(os.sched_getaffinity(0))
    threads = str(max(1, cores // processes))
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads)} if processes > 1 else {}


def _supervise(title: str, workers: list[Worker], on_event: OnEvent, stall_minutes: float | None) -> None:
    if enclosure := current_enclosure():
        enclosure.admit([worker.process for worker in workers])
    try:
        failed = _relay(workers, on_event, stall_minutes and 60 * stall_minutes)
    except Empty:
        _end_stalled(workers)
        raise TransientError(
            f"{title} made no progress for {stall_minutes:g} minutes, so its processes were ended. debug.log shows "
            "where each stood. Run the command again; if it was only slow, raise train.stall_minutes."
        ) from None
    except BaseException:
        stop([worker.process for worker in workers], GRACE_SECONDS)
        raise
    if failed:
        failure = _failure(title, failed, workers)
        stop([worker.process for worker in workers], grace_seconds=0)
        raise failure


def _end_stalled(workers: list[Worker]) -> None:
    """Those on this machine first print their stacks."""
    for worker in workers:
        if isinstance(worker.process, Popen):
            worker.process.send_signal(SHOW_STACK)
    time.sleep(_STACK_SECONDS)
    stop([worker.process for worker in workers], grace_seconds=0)
    with suppress(Empty):
        _relay(workers, lambda event: None, _STACK_SECONDS)


def _relay(workers: list[Worker], on_event: OnEvent, patience: float | None) -> Worker | None:
    """Until all are done, or one has failed, which it returns. Raises `Empty` after `patience` without an event."""
    running, last_event = len(workers), time.monotonic()
    while running:
        worker, message = workers[0].inbox.get(timeout=patience and max(0, last_event + patience - time.monotonic()))
        if message["kind"] == "log":
            # The other ranks only repeat what the first one says.
            level = message["level"] if worker is workers[0] else logging.DEBUG
            logging.getLogger(message["logger"]).log(level, "%s", message["text"])
        elif message["kind"] == "event":
            on_event(message["event"])
            last_event = time.monotonic()
        elif message.get("status"):
            return worker
        elif message["kind"] != "error":
            running -= 1
    return None


def _failure(title: str, failed: Worker, workers: list[Worker]) -> RegraftError:
    """One rank's end makes its peers fail too, so a kill or a known error is the cause wherever it is found."""
    for worker in workers:
        status = worker.process.poll()
        if status and status != -signal.SIGKILL and not worker.error and is_a_last_gasp(worker.last_output):
            return _out_of_memory(title, worker.last_output)
        if status is not None and status < 0:
            hint = " That usually means the machine ran out of memory." if status == -signal.SIGKILL else ""
            message = f"{title} was ended by {signal.Signals(-status).name}.{hint} Run the command again."
            return TransientError(message, ended_by=-status)
    known = next((worker.error for worker in (failed, *workers) if worker.error and worker.error["type"]), None)
    if known and known["type"] == OutOfMemoryError.__name__:
        return _out_of_memory(title, known["text"])
    if known:
        error_type: type[RegraftError] = getattr(errors, known["type"], RegraftError)
        return error_type(known["text"])
    cause = failed.error["text"] if failed.error else f"exit status {failed.process.poll()}"
    return CrashError(f"{title} failed with {cause}. In a run, debug.log has the details.")


def _out_of_memory(title: str, words: str) -> OutOfMemoryError:
    return OutOfMemoryError(f"{title} ran out of memory ({words}). Use a device that has more free.")
