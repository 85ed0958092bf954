"""A version in service, as the server's front sees it: it starts the model's process, asks it, and stops it."""

import asyncio
import json
import socket
import tempfile
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil

from regraft.errors import RegraftError, TransientError
from regraft.images.processors import find_processor
from regraft.inference.eval_model import EvalModel
from regraft.models.base import BYTES, count_weights
from regraft.records import Record
from regraft.serving.responding import Call, Event
from regraft.system import hardware
from regraft.system.jobs import JobGroup, run_job

STOP, GPU_MEMORY = b"stop\n", b"memory\n"
_LONGEST_LINE, _STOP_SECONDS, _LOAD_SECONDS = 2**30, 30, 1800
_WITH_A_BATCH, _BYTES_OF_A_PROCESS = 1.3, 2**30


class ModelJob(Record):
    eval_model: EvalModel
    engine: str
    files: Path
    """What an outside engine loads."""
    most_tokens: int
    is_a_shadow: bool = False
    socket: Path = Path()


class Ready(Record):
    """The model has answered its probe."""


@dataclass(frozen=True)
class Servable:
    label: str
    """NAME/VERSION, for a registered one."""
    version: int | None
    job: ModelJob
    may_be_traced: bool

    @cached_property
    def takes_images(self) -> bool:
        model = self.job.eval_model
        return model.objective.takes_images and find_processor(model.folder, None, False) is not None


class Hosted:
    def __init__(self, servable: Servable) -> None:
        self.servable, self.since = servable, int(time.time())
        self.users = 0
        """The requests that it is answering. Its follower counts them."""
        self.failure: RegraftError | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="regraft-")  # Only this user can reach the socket.
        self._socket, self._jobs = Path(self._scratch.name, "socket"), JobGroup()
        self._has_news, self._thread = threading.Event(), threading.Thread(target=self._run, daemon=True)

    @property
    def is_alive(self) -> bool:
        return self.failure is None

    def start(self, check: Callable[[], None], seconds: float) -> None:
        """Returns once the model has answered its probe. Meanwhile, at this interval, `check` may raise."""
        self._thread.start()
        deadline = time.monotonic() + _LOAD_SECONDS
        while not self._has_news.wait(seconds):
            check()
            if time.monotonic() > deadline:
                raise RegraftError(f"It has not loaded within {_LOAD_SECONDS // 60} minutes. Check the machine.")
        if self.failure:
            raise self.failure

    def stop(self) -> None:
        with suppress(OSError):
            self._tell(STOP)
            self._thread.join(_STOP_SECONDS)
        self._jobs.close()
        if self._thread.is_alive():
            self._thread.join()

    async def ask(self, call: Call) -> AsyncGenerator[Event, None]:
        """Closing the result ends the work on it."""
        reader, writer = await asyncio.open_unix_connection(self._socket, limit=_LONGEST_LINE)
        try:
            writer.write(call.model_dump_json().encode() + b"\n")
            while (line := await reader.readline()).endswith(b"\n"):
                yield (event := json.loads(line))
                if "answers" in event or "error" in event:
                    return
            raise ConnectionResetError
        finally:
            writer.close()

    def has_room_for(self, job: ModelJob) -> bool:
        """Whether that model fits beside this one. vLLM takes all of a GPU for itself."""
        if job.engine == "vllm":
            return False
        model, on_gpu = job.eval_model, None
        with suppress(OSError, ValueError):
            on_gpu = json.loads(self._tell(GPU_MEMORY))
        weights = count_weights(model.folder) * BYTES[hardware.resolve_precision(model.dtype)] * _WITH_A_BATCH
        return bool(weights + _BYTES_OF_A_PROCESS <= (free_memory() if on_gpu is None else on_gpu))

    def _tell(self, line: bytes) -> bytes:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_STOP_SECONDS)
            connection.connect(str(self._socket))
            connection.sendall(line)
            return connection.recv(64)

    def _run(self) -> None:
        job, title = self.servable.job.model_copy(update={"socket": self._socket}), f"Serving {self.servable.label}"
        try:
            with self._scratch, self._jobs.entered():
                run_job(title, "regraft.serving.model_process:host", job, lambda ready: self._has_news.set())
        except RegraftError as error:
            self.failure = error
        finally:
            self.failure = self.failure or TransientError(f"{title} has ended. Start it again.")
            self._has_news.set()


def free_memory() -> int:
    """A container's limit counts this server's own processes."""
    own = psutil.Process()
    used = 0
    for process in [own, *own.children(recursive=True)]:
        with suppress(psutil.Error):
            used += process.memory_info().rss
    return min(int(psutil.virtual_memory().available), hardware.main_memory() - used)
