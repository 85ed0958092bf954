"""The lock on REGRAFT_HOME's cache: any number of commands may use the cache, and it is cleared only when none does."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from regraft.home import home

_LOCK = ".cache.lock"


@contextmanager
def using_cache() -> Iterator[None]:
    with (home() / _LOCK).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


@contextmanager
def if_cache_is_idle() -> Iterator[bool]:
    """Yields whether it is, and if so keeps it that way."""
    with (home() / _LOCK).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_idle = False
        else:
            is_idle = True
        yield is_idle
