"""A lock that holds across machines for as long as its holder keeps renewing it.

A contender writes a file of its own and then lists all. Of two that do so at once, at least one sees the other,
withdraws and tries again. A waiter compares no clocks: a holder is dead once the waiter has itself watched its file
stay the same for the length of the lease.
"""

import logging
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from regraft.errors import RegraftError
from regraft.storage.remote import Remote

log = logging.getLogger(__name__)

LEASE_SECONDS = 60.0

_RENEWALS_PER_LEASE = 6
_LONGEST_SKEW_SECONDS = 24 * 3600


@contextmanager
def leased(place: Remote) -> Iterator[threading.Event]:
    """Yields an event that is set if the lock is taken over, as after this machine was frozen or cut off."""
    own, lost, done = place / uuid.uuid4().hex, threading.Event(), threading.Event()
    renewer = threading.Thread(target=_renew, args=(own, lost, done), daemon=True)
    try:
        _acquire(place, own)
        renewer.start()
        yield lost
    finally:
        done.set()
        if renewer.is_alive():
            renewer.join()
        with suppress(RegraftError):  # A file that stays behind expires.
            own.delete()


def may_be_held(place: Remote) -> bool:
    """Without waiting, and so by the holder's clock, with a day to spare."""
    for holder in place.children():
        with suppress(ValueError):
            if time.time() - float(holder.read() or 0) > _LONGEST_SKEW_SECONDS:
                continue
        return True
    return False


def _acquire(place: Remote, own: Remote) -> None:
    first_seen: dict[tuple[str, bytes | None], float] = {}
    while True:
        if not (holders := place.children()):
            _stamp(own)
            if [holder.name for holder in place.children()] == [own.name]:
                return
            own.delete()
        elif not first_seen:
            log.info("Another machine holds this run. Waiting for it, or %g s if it is gone.", LEASE_SECONDS)
        for holder in holders:
            if time.monotonic() - first_seen.setdefault((holder.name, holder.read()), time.monotonic()) > LEASE_SECONDS:
                log.warning("The machine that held this run is gone, so its lock is taken over.")
                holder.delete()
        time.sleep(random.SystemRandom().uniform(0, LEASE_SECONDS / 30))  # Seeded workers must not pause in step.


def _renew(own: Remote, lost: threading.Event, done: threading.Event) -> None:
    while not done.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
        try:
            if own.read() is None:
                lost.set()
                return
            _stamp(own)
        except RegraftError as error:
            log.debug("The lock was not renewed: %s", error)


def _stamp(own: Remote) -> None:
    own.write(repr(time.time()).encode())
