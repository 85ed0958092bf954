"""Progress on standard error: a bar on a terminal, an occasional log line anywhere else."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)

console = Console(stderr=True)

_SECONDS_BETWEEN_LINES = 20

ShowProgress = Callable[[int, int, str], None]
"""Takes the units done, the units in all, and a note."""


class _Clock:
    """Estimates the time left from the first report on, which leaves out start-up and work done before a resume."""

    def __init__(self) -> None:
        self._first: tuple[int, float] | None = None
        self._latest = 0

    def time_left(self, done: int, total: int) -> str:
        if self._first is None or done < self._latest:  # a lower count is the next phase of the work
            self._first = done, time.monotonic()
        self._latest = done
        first_done, started = self._first
        if done <= first_done:
            return ""
        seconds = (time.monotonic() - started) / (done - first_done) * (total - done)
        return f"{timedelta(seconds=round(seconds))} left"


_label: ContextVar[str] = ContextVar("label", default="")


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """For work that may run beside other work: its progress goes into lines that name it, and not into a bar."""
    token = _label.set(label)
    try:
        yield
    finally:
        _label.reset(token)


_observer: ContextVar[Callable[[float, str], None] | None] = ContextVar("observer", default=None)


@contextmanager
def observed_by(observer: Callable[[float, str], None]) -> Iterator[None]:
    """Inside, it gets all progress too, in per cent and in words."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@contextmanager
def progress(title: str) -> Iterator[ShowProgress]:
    clock, next_line, label = _Clock(), 0.0, _label.get()
    has_bar, heading = console.is_terminal and not label, f"{label}: {title}" if label else title
    columns = TextColumn(title), BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, disable=not has_bar, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)

        def show(done: int, total: int, note: str) -> None:
            nonlocal next_line
            status = ", ".join(filter(None, [f"{done}/{total}", note, clock.time_left(done, total)]))
            bar.update(task, completed=done, total=total, description=status)
            if observer := _observer.get():
                observer(100 * done / max(total, 1), f"{heading} {status}")
            if done == total or time.monotonic() >= next_line:
                log.log(logging.DEBUG if has_bar else logging.INFO, "%s %s", heading, status)
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

        yield show
