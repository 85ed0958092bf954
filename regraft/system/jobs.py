"""Runs a function in child processes, and brings back their logs, events and errors.

A standby child imports the heavy libraries ahead of a run's jobs, and does one after another while it stays small.
"""

import json
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import PIPE, Popen
from typing import IO, Any, Protocol

from regraft import errors
from regraft.errors import CrashError, OutOfMemoryError, RegraftError, TransientError, is_allocation_failure
from regraft.records import Record
from regraft.system.progress import progress
from regraft.system.silence import silence_limit, still_working
from regraft.system.spawn import SHOW_STACK, Stoppable, spawn, stop

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
Message = dict[str, Any]
Inbox = SimpleQueue[tuple["Worker", Message]]
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""A step's activations then take a fiftieth of the page faults, which are slow in a virtual machine."""
_ABOVE_PACKAGE = Path(__file__).resolve().parents[2]
_IMPORTS = (
    "regraft.lora.initialisation",
    "regraft.training.worker",
    "regraft.merge.merging",
    "regraft.evaluation.worker",
)
# Long enough for a process to finish its step and write a checkpoint.
GRACE_SECONDS = 120
_STACK_SECONDS, _POLL_SECONDS = 1, 0.5
OnEvent = Callable[[dict[str, Any]], None]


class JobGroup:
    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self.environment = dict(environment or {})
        self.is_closed = False
        self._at_work: Sequence[Stoppable] = ()
        self._lock = threading.Lock()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Children that this thread starts inside belong to it."""
        token = _job_group.set(self)
        try:
            yield
        finally:
            _job_group.reset(token)

    @contextmanager
    def closing_after(self, seconds: float) -> Iterator[None]:
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self.close)
        timer.start()
        try:
            with self.entered():
                yield
        finally:
            timer.cancel()

    def admit(self, processes: Sequence[Stoppable]) -> None:
        with self._lock:
            self._at_work = processes
        if self.is_closed:
            self.close()

    def close(self, gently: bool = False) -> None:
        """Ends the job that is running, and any that comes after. Asked gently, training saves first."""
        with self._lock:
            self.is_closed = True
            for process in self._at_work:
                with suppress(OSError):
                    process.terminate() if gently else process.kill()


_job_group: ContextVar[JobGroup | None] = ContextVar("job_group", default=None)
current_job_group = _job_group.get


def group_environment() -> dict[str, str]:
    job_group = current_job_group()
    return job_group.environment if job_group else {}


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
    command = [sys.executable, "-P", "-m", "regraft.system.child", *imports]
    whole = _with_checkout({**HUGE_PAGES, **os.environ, **_QUIET, **group_environment(), **environment})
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
            # Noted at once, since another process's failure, which it causes, may be taken from the inbox first.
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


class Standby:
    def __init__(self) -> None:
        self._worker: Worker | None = None

    def warm_up(self) -> None:
        self._living_worker()

    @contextmanager
    def worker(self) -> Iterator[Worker]:
        worker = self._living_worker()
        yield worker
        self.warm_up()  # One that used a GPU has ended, and the next imports while the flow goes on.

    def close(self) -> None:
        stop([self._worker.process] if self._worker else [], grace_seconds=0)

    def _living_worker(self) -> Worker:
        if self._worker is None or self._worker.process.poll() is not None:
            self._worker = Worker(start_child({}, _IMPORTS))
        return self._worker


_standby: ContextVar[Standby | None] = ContextVar("standby", default=None)
current_standby = _standby.get


@contextmanager
def without_standby() -> Iterator[None]:
    """Inside, each job gets a fresh process."""
    token = _standby.set(None)
    try:
        yield
    finally:
        _standby.reset(token)


@contextmanager
def worker_on_standby() -> Iterator[None]:
    """Inside, jobs that need one process go to it. An inner block uses the outer one's."""
    if current_standby():
        yield
        return
    standby = Standby()
    token = _standby.set(standby)
    try:
        standby.warm_up()
        yield
    finally:
        _standby.reset(token)
        standby.close()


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
    yields nothing for `stall_minutes` is taken to hang, and is ended. Without that, so is a job that shows no
    activity within the flow's limit on silence.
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
    lent = group_environment().get("OMP_NUM_THREADS", "")
    cores = int(lent) if lent.isdecimal() else len(os.sched_getaffinity(0))
    threads = str(max(1, cores // processes))
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads)} if processes > 1 else {}


def _supervise(title: str, workers: list[Worker], on_event: OnEvent, stall_minutes: float | None) -> None:
    if job_group := current_job_group():
        job_group.admit([worker.process for worker in workers])
    minutes, signs = stall_minutes or silence_limit(), ("event",) if stall_minutes else ("event", "active")
    try:
        failed = _relay(workers, on_event, minutes and 60 * minutes, signs)
    except Empty:
        _end_stalled(workers)
        raise TransientError(
            f"{title} made no progress for {minutes:g} minutes, so its processes were ended. debug.log shows "
            "where each stood. Run the command again; if it was only slow, raise train.stall_minutes."
        ) from None
    except BaseException:
        with _deaf_to_sigterm():
            stop([worker.process for worker in workers], GRACE_SECONDS)
        raise
    if failed:
        failure = _failure(title, failed, workers)
        stop([worker.process for worker in workers], grace_seconds=0)
        raise failure


@contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """One request to stop can come twice, as from a launcher that signals a process and then its group."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: None))
        yield


def _end_stalled(workers: list[Worker]) -> None:
    """Those on this machine first print their stacks."""
    for worker in workers:
        if isinstance(worker.process, Popen):
            worker.process.send_signal(SHOW_STACK)
    time.sleep(_STACK_SECONDS)
    stop([worker.process for worker in workers], grace_seconds=0)
    with suppress(Empty):
        _relay(workers, lambda event: None, _STACK_SECONDS, signs=())


def _relay(workers: list[Worker], on_event: OnEvent, patience: float | None, signs: Container[str]) -> Worker | None:
    """Until all are done, or one has failed, which it returns. Raises `Empty` after `patience` without a sign."""
    running, last_sign = len(workers), time.monotonic()
    while running:
        worker, message = _next_message(workers[0].inbox, last_sign + (patience or math.inf))
        if message["kind"] == "log":
            # The other processes only repeat what the first one says.
            level = message["level"] if worker is workers[0] else logging.DEBUG
            logging.getLogger(message["logger"]).log(level, "%s", message["text"])
        elif message["kind"] == "event":
            on_event(message["event"])
        elif message.get("status"):
            return worker
        elif message["kind"] not in ("error", "active"):
            running -= 1
        last_sign = time.monotonic() if message["kind"] in signs else last_sign
    return None


def _next_message(inbox: Inbox, deadline: float) -> tuple[Worker, Message]:
    while time.monotonic() < deadline:
        still_working()  # The children have a limit of their own.
        with suppress(Empty):
            return inbox.get(timeout=_POLL_SECONDS)
    return inbox.get_nowait()


def _failure(title: str, failed: Worker, workers: list[Worker]) -> RegraftError:
    """One process's end makes its peers fail too, so a kill or a known error is the cause wherever it is found."""
    for number, worker in enumerate(workers):
        status = worker.process.poll()
        if status == -signal.SIGHUP and not isinstance(worker.process, Popen):
            message = f"{title} lost process {number}, whose machine stopped reporting. Check it, and run again."
            return TransientError(message, ended_by=signal.SIGHUP)
        if status and status != -signal.SIGKILL and not worker.error and is_allocation_failure(worker.last_output):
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


class ProgressEvent(Record):
    done: int
    total: int
    note: str


def run_with_progress(title: str, target: str, job: Record, environments: Sequence[dict[str, str]] = ({},)) -> None:
    with progress(title) as show:
        run_job(title, target, job, lambda event: show(*event.values()), environments)
