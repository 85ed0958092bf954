"""Gives a trial's child processes their devices, and lets another thread end them."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from regraft.processes.tether import Stoppable

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


class Enclosure:
    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self.environment = dict(environment or {})
        self.is_closed = False
        self._at_work: Sequence[Stoppable] = ()
        self._lock = threading.Lock()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Children that this thread starts inside belong to it."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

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


_current: ContextVar[Enclosure | None] = ContextVar("enclosure", default=None)
current_enclosure = _current.get


def enclosed_environment() -> dict[str, str]:
    enclosure = current_enclosure()
    return enclosure.environment if enclosure else {}
