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
_MEGABYTE = 2**20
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


def activity(frame: FrameType | None) -> object:
    """A value that stays the same while the thread that is at `frame` hangs."""
    moved = 0
    with suppress(psutil.Error, OSError, AttributeError):  # Some sandboxes hide the counters.
        counters = psutil.Process().io_counters()
        moved = counters.read_chars + counters.write_chars + counters.read_bytes
    return [(one.f_code, one.f_lasti) for one, _ in traceback.walk_stack(frame)] if frame else [], moved // _MEGABYTE


@contextmanager
def watched(title: str, may_loop: bool = False) -> Iterator[None]:
    """Raises inside the block if it hangs. With `may_loop`, being busy is no progress, and the whole block is timed.

    Only a signal reaches code that is stuck, and Python gives signals to the main thread alone.
    """
    if not (minutes := silence_limit()) or threading.current_thread() is not threading.main_thread():
        yield
        return
    before: object = None

    def look(_: int, frame: FrameType | None) -> None:
        nonlocal before
        if not may_loop and before != (before := activity(frame)):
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
