"""Runs jobs on other machines, through a folder that they all share.

The flow writes a job file, and keeps rewriting a heartbeat that names it. A launcher starts a follower for each GPU:
`python -m regraft.system.job_file FOLDER`, or under torchrun and srun the command itself. The follower runs the job
in a child, appends its messages to a file, and kills it when the heartbeat stops. No two machines' clocks are compared.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from queue import Empty
from typing import Any, Self

import psutil

from regraft.errors import TransientError
from regraft.records import Record
from regraft.system.jobs import GRACE_SECONDS, Worker, start_child
from regraft.system.spawn import stop

START_SECONDS = 600
FLOW_SILENCE_SECONDS, FOLLOWER_SILENCE_SECONDS = 45, 120
_BEAT_SECONDS, _POLL_SECONDS, _DOUBT_SECONDS = 1.0, 0.1, 10
_HEARTBEAT, _JOB, _EXIT = "heartbeat", "job.json", "exit "
_CUT_OFF = -int(signal.SIGHUP)


class Heartbeat(Record):
    beat: float
    machine: str
    pid: int
    job: str | None
    """The folder of the one that is to be running."""
    stopping: bool


class JobFile(Record):
    request: dict[str, Any]
    environment: dict[str, str]
    address: str
    """The flow's. The route to it tells each machine which of its interfaces to train over."""


class SharedFolder:
    """The flow's side."""

    def __init__(self, path: Path, address: str) -> None:
        self.path, self.address = path, address
        self._job: str | None = None
        self._stopping, self._lock = False, threading.Lock()

    @contextmanager
    def beating(self) -> Iterator[Self]:
        """Followers end when the block does."""
        self.path.mkdir(mode=0o700, exist_ok=True)  # Whoever can write a job file can run code.
        ended = threading.Event()
        threading.Thread(target=self._keep_beating, args=(ended,), daemon=True).start()
        try:
            yield self
        finally:
            ended.set()
            with self._lock:
                shutil.rmtree(self.path, ignore_errors=True)

    @contextmanager
    def job(
        self, request: dict[str, Any], ranks: range, environment: dict[str, str], check: Callable[[], object] = bool
    ) -> Iterator[list["RemoteProcess"]]:
        """A stand-in for each process, once all have started. Until then `check` is called, and may raise."""
        with tempfile.TemporaryDirectory(dir=self.path, ignore_cleanup_errors=True) as folder:
            job = JobFile(request=request, environment=environment, address=self.address)
            Path(folder, _JOB).write_text(job.model_dump_json(), encoding="utf-8")
            outputs = {rank: Path(folder, f"{rank}.jsonl") for rank in ranks}
            for output in outputs.values():
                output.touch()  # NFS can hide a new file from another machine for a minute.
            self.announce(Path(folder).name)
            try:
                _await_followers(outputs, check)
                first_doubt = cache(time.monotonic)
                yield [RemoteProcess(output, self, first_doubt) for output in outputs.values()]
            finally:
                self.announce(None)

    def announce(self, job: str | None, stopping: bool = False) -> None:
        self._job, self._stopping = job, stopping
        self._beat()

    def _keep_beating(self, ended: threading.Event) -> None:
        while not ended.is_set():
            self._beat()
            ended.wait(_BEAT_SECONDS)

    def _beat(self) -> None:
        """In place, which NFS shows at once and a full disk still allows."""
        with self._lock, suppress(OSError):
            state = Heartbeat(
                beat=time.time(), machine=_this_machine(), pid=os.getpid(), job=self._job, stopping=self._stopping
            )
            with os.fdopen(os.open(self.path / _HEARTBEAT, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(state.model_dump_json().ljust(512))


def _await_followers(outputs: dict[int, Path], check: Callable[[], object]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while missing := [rank for rank, output in outputs.items() if not output.read_bytes()]:
        check()
        if time.monotonic() > deadline:
            raise TransientError(f"Process {missing[0]} did not start. Check that its machine shares REGRAFT_HOME.")
        time.sleep(_POLL_SECONDS)


class RemoteProcess:
    """Stands in for `Popen`, by reading what a follower appends. An empty line is a sign of life."""

    stdin = stderr = None

    def __init__(self, output: Path, folder: SharedFolder, first_doubt: Callable[[], float]) -> None:
        self._output, self._folder, self._first_doubt = output, folder, first_doubt
        self._ended, self._status, self._heard_at = threading.Event(), _CUT_OFF, time.monotonic()

    @property
    def stdout(self) -> Iterator[str]:
        position = 0
        while not self._ended.wait(_POLL_SECONDS) and time.monotonic() - self._heard_at < FOLLOWER_SILENCE_SECONDS:
            for line in self._lines_from(position):
                position, self._heard_at = position + len(line), time.monotonic()
                if (text := line.decode(errors="replace").strip()).startswith(_EXIT):
                    self._status = int(text.removeprefix(_EXIT))
                    self._ended.set()
                elif text:
                    yield text
        self._ended.set()

    def _lines_from(self, position: int) -> list[bytes]:
        with suppress(OSError), self._output.open("rb") as file:  # NFS looks for news only when a file is opened.
            file.seek(position)
            return [line for line in file if line.endswith(b"\n")]
        return []

    def poll(self) -> int | None:
        """Asked after a peer has failed. If this machine has fallen silent since, its loss is the cause."""
        doubted_at = self._first_doubt()
        while self._heard_at < doubted_at + _BEAT_SECONDS and not self._ended.wait(_POLL_SECONDS):
            if time.monotonic() > doubted_at + _DOUBT_SECONDS:
                self._ended.set()
        return self._status if self._ended.is_set() else None

    def wait(self, timeout: float | None = None) -> int:
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired("a process on another machine", timeout or 0)
        return self._status

    def terminate(self) -> None:
        self._folder.announce(self._output.parent.name, stopping=True)

    def kill(self) -> None:
        self._folder.announce(None)
        self._ended.set()


class Follower:
    """The side of a machine that trains, once for each of its processes."""

    def __init__(self, folder: Path, place: Mapping[str, str]) -> None:
        self._folder, self._place = folder, place
        self._latest: Heartbeat | None = None
        self._heard_at = time.monotonic()

    def follow(self, patience: float = START_SECONDS) -> None:
        """Runs one job after another, and returns when the flow has ended."""
        self._await_flow(patience)
        done = None
        while heartbeat := self._heartbeat():
            if heartbeat.job and heartbeat.job != done:
                self._run(done := heartbeat.job)
            time.sleep(_POLL_SECONDS)

    def _await_flow(self, patience: float) -> None:
        """Until the heartbeat changes, since a flow that was killed has left its last one."""
        deadline, first = time.monotonic() + patience, None
        while time.monotonic() < deadline:
            self._listen()
            if first and first != self._latest:
                return
            first = self._latest
            time.sleep(_POLL_SECONDS)
        raise TransientError(f"There is no sign of the flow in {self._folder}. All machines must share REGRAFT_HOME.")

    def _heartbeat(self) -> Heartbeat | None:
        """None once the flow is gone."""
        self._listen()
        latest, silence = self._latest, time.monotonic() - self._heard_at
        return latest if latest and silence < FLOW_SILENCE_SECONDS and not _has_died_here(latest) else None

    def _listen(self) -> None:
        try:
            heartbeat = Heartbeat.model_validate_json((self._folder / _HEARTBEAT).read_bytes())
        except FileNotFoundError:
            self._latest = None
        except (OSError, ValueError):
            return  # It is being written, or the file system is away.
        else:
            if heartbeat != self._latest:
                self._latest, self._heard_at = heartbeat, time.monotonic()

    def _run(self, name: str) -> None:
        try:
            job = JobFile.model_validate_json((self._folder / name / _JOB).read_bytes())
        except FileNotFoundError:
            return  # The flow has given it up already.
        report = partial(_append, self._folder / name / f"{self._place['RANK']}.jsonl")
        worker = Worker(start_child({**gloo_interface(job.address), **job.environment, **self._place}))
        worker.send(**job.request)
        try:
            self._watch(worker, name, report)
        except KeyboardInterrupt:  # A preemption reaches every task, and the first cannot save without the others.
            stop([worker.process], GRACE_SECONDS)
            self._watch(worker, name, report)
            raise
        finally:
            stop([worker.process], grace_seconds=0)

    def _watch(self, worker: Worker, name: str, report: Callable[[str], None]) -> None:
        """Passes the child's messages on until it has ended, or is no longer wanted."""
        was_asked_to_stop, next_sign = False, 0.0
        while (heartbeat := self._heartbeat()) and heartbeat.job == name:
            if heartbeat.stopping and not was_asked_to_stop:
                worker.process.terminate()
                was_asked_to_stop = True
            if time.monotonic() >= next_sign:
                report("")
                next_sign = time.monotonic() + _BEAT_SECONDS
            with suppress(Empty):
                message = worker.inbox.get(timeout=_POLL_SECONDS)[1]
                if message["kind"] == "exit":
                    return report(f"{_EXIT}{message['status']}")
                report(json.dumps(message))
        return None


def _append(output: Path, line: str) -> None:
    with suppress(OSError), output.open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")


@cache
def _this_machine() -> str:
    """Equal for processes that can see each other's ids."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"


def _has_died_here(flow: Heartbeat) -> bool:
    """On the flow's own machine, there is no need to wait for its silence."""
    try:
        return flow.machine == _this_machine() and psutil.Process(flow.pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def address_towards(host: str) -> str:
    """This machine's, on the route to `host`."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 22))  # This sends nothing. It only looks up the route.
        return str(probe.getsockname()[0])


def gloo_interface(flows_address: str) -> dict[str, str]:
    """Left alone, gloo takes the address of the host's name, which is often a loopback one."""
    own_address, interfaces = address_towards(flows_address), psutil.net_if_addrs().items()
    own = (name for name, addresses in interfaces if any(entry.address == own_address for entry in addresses))
    return {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or next(own, "lo")}


if __name__ == "__main__":
    Follower(Path(sys.argv[1]), {"RANK": os.environ["RANK"]}).follow(patience=60)
