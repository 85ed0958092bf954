"""A lock that holds across machines, in any store that can write, list and delete: files, or MLflow's tags.

A contender writes a claim of its own and then lists all. Of two that do so at once, at least one sees the other,
withdraws and tries again. A waiter compares no clocks: a holder is dead once the waiter has itself watched its claim
stay the same for the length of the lease. So a holder either renews its claim or is done within that time.
"""

import logging
import random
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from regraft.errors import RegraftError
from regraft.system.remote_storage import Remote
from regraft.system.silence import still_working

log = logging.getLogger(__name__)

LEASE_SECONDS = 60.0

_RENEWALS_PER_LEASE = 6
_LONGEST_SKEW_SECONDS = 24 * 3600


class Claims(Protocol):
    def read(self) -> Mapping[str, object]:
        """Each one's value, by its name."""

    def write(self, name: str) -> None: ...

    def delete(self, name: str) -> None: ...


@dataclass(frozen=True)
class Lease:
    name: str
    claimed_at: float

    @property
    def is_half_spent(self) -> bool:
        return time.monotonic() - self.claimed_at > LEASE_SECONDS / 2


@contextmanager
def hold_lease(claims: Claims, what: str) -> Iterator[Lease]:
    """`what` names the locked thing in messages."""
    first_seen: dict[tuple[str, object], float] = {}
    while True:
        if holders := claims.read():
            _expire(claims, holders, first_seen, what)
        else:
            lease = Lease(uuid.uuid4().hex, time.monotonic())
            try:
                claims.write(lease.name)
                if list(claims.read()) == [lease.name]:
                    yield lease
                    return
            finally:
                with suppress(RegraftError):  # A claim that stays behind expires.
                    claims.delete(lease.name)
        still_working()  # The holder has its own limit on silence.
        time.sleep(random.SystemRandom().uniform(0, LEASE_SECONDS / 60))  # Seeded workers must not pause in step.


def _expire(
    claims: Claims, holders: Mapping[str, object], first_seen: dict[tuple[str, object], float], what: str
) -> None:
    if not first_seen:
        log.info("Another process holds %s. Waiting for it, or %g s if it is gone.", what, LEASE_SECONDS)
    for claim in holders.items():
        if time.monotonic() - first_seen.setdefault(claim, time.monotonic()) > LEASE_SECONDS:
            log.warning("The process that held %s is gone, so its lock is taken over.", what)
            claims.delete(claim[0])


@dataclass(frozen=True)
class _Files:
    """Each holds the time at which it was last renewed."""

    place: Remote

    def read(self) -> dict[str, bytes | None]:
        return {file.name: file.read() for file in self.place.children()}

    def write(self, name: str) -> None:
        (self.place / name).write(repr(time.time()).encode())

    def delete(self, name: str) -> None:
        (self.place / name).delete()


@contextmanager
def leased(place: Remote, what: str = "this run") -> Iterator[threading.Event]:
    """For any length of time. Yields an event that is set if the lock is taken over, as after a freeze."""
    lost, done = threading.Event(), threading.Event()
    with hold_lease(_Files(place), what) as lease:
        renewer = threading.Thread(target=_renew, args=(place, lease.name, lost, done), daemon=True)
        renewer.start()
        try:
            yield lost
        finally:
            done.set()
            renewer.join()


def _renew(place: Remote, name: str, lost: threading.Event, done: threading.Event) -> None:
    while not done.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
        try:
            if (place / name).read() is None:
                lost.set()
                return
            _Files(place).write(name)
        except RegraftError as error:
            log.debug("The lock was not renewed: %s", error)


def may_be_held(place: Remote) -> bool:
    """Without waiting, and so by the holder's clock, with a day to spare."""
    for holder in place.children():
        with suppress(ValueError):
            if time.time() - float(holder.read() or 0) > _LONGEST_SKEW_SECONDS:
                continue
        return True
    return False
