"""Ends a step that hangs, so that it cannot stop the following nights, and leaves a long, healthy one alone.

A process shows progress when its call stack changes, when it reads or writes much, or when it says so.
"""

import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from types import FrameType
from typing import TypeVar

import psutil

from regraft.errors import TransientError

T = TypeVar("T")
_MOST_SECONDS_BETWEEN_LOOKS = 20
_BYTES_A_SECOND = 50_000
_limit: ContextVar[float | None] = ContextVar("silence_limit", default=None)
silence_limit = _limit.get
"""In minutes. None outside a flow."""
_last_progress = [0.0]


class _Silent(BaseException):
    """No `except Exception` in a library or a user's metric can swallow it."""


@contextmanager
def limiting_silence(minutes: float) -> Iterator[None]:
    token = _limit.set(minutes)
    try:
        yield
    finally:
        _limit.reset(token)


def still_working(*_: object, **__: object) -> None:
    """For code that waits on healthy work elsewhere. It takes any arguments, so that it can be a callback."""
    _last_progress[0] = time.monotonic()


class Activity:
    """Of one thread, from one look to the next."""

    def __init__(self) -> None:
        self._stack: object = None
        self._bytes, self._time = 0, time.monotonic()

    def has_moved(self, frame: FrameType | None) -> bool:
        """A little reading and writing is no sign: heartbeats do some, and so does this very look."""
        stack = [(one.f_code, one.f_lasti) for one, _ in traceback.walk_stack(frame)] if frame else []
        moved, now = _bytes_moved(), time.monotonic()
        has_moved = stack != self._stack or moved - self._bytes > _BYTES_A_SECOND * max(1, now - self._time)
        self._stack, self._bytes, self._time = stack, moved, now
        return has_moved


def _bytes_moved() -> int:
    with suppress(psutil.Error, OSError, AttributeError):  # Some sandboxes hide the counters.
        counters = psutil.Process().io_counters()
        return int(counters.read_chars + counters.write_chars + counters.read_bytes)
    return 0


@contextmanager
def watched(title: str, may_loop: bool = False) -> Iterator[None]:
    """Raises inside the block if it hangs. With `may_loop`, being busy is no progress, and the whole block is timed.

    Only a signal reaches code that is stuck, and Python gives signals to the main thread alone.
    """
    if not (minutes := silence_limit()) or threading.current_thread() is not threading.main_thread():
        yield
        return
    activity = Activity()

    def look(_: int, frame: FrameType | None) -> None:
        if not may_loop and activity.has_moved(frame):
            still_working()
        if time.monotonic() - _last_progress[0] > 60 * minutes:
            raise _Silent

    still_working()
    try:
        with _every(min(60 * minutes / 4, _MOST_SECONDS_BETWEEN_LOOKS), look):
            yield
    except _Silent as where:
        raise TransientError(
            f"{title} made no progress for {minutes:g} minutes, so it was ended. debug.log shows where it stood. "
            "Run the command again; if it was only slow, raise train.stall_minutes."
        ) from where
    still_working()


@contextmanager
def _every(seconds: float, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    outer_handler = signal.signal(signal.SIGALRM, handler)
    outer_timer = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *outer_timer)
        signal.signal(signal.SIGALRM, outer_handler)


def in_background(work: Callable[[], T]) -> Future[T]:
    """For a library call that no signal interrupts. If nobody waits for it any longer, its thread is left behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return outcome
