"""A child that imports the heavy libraries ahead of a run's jobs, and does one after another while it stays light."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from regraft.processes.tether import stop
from regraft.processes.worker import Worker, start_child

_IMPORTS = ("regraft.models.adapter", "regraft.training.rank", "regraft.models.merging", "regraft.evaluation.worker")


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


_current: ContextVar[Standby | None] = ContextVar("standby", default=None)
current_standby = _current.get


@contextmanager
def without_standby() -> Iterator[None]:
    """Inside, each job gets a fresh process."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def worker_on_standby() -> Iterator[None]:
    """Inside, jobs that need one process go to it. An inner block uses the outer one's."""
    if current_standby():
        yield
        return
    standby = Standby()
    token = _current.set(standby)
    try:
        standby.warm_up()
        yield
    finally:
        _current.reset(token)
        standby.close()
