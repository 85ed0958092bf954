"""Keeps the version that an alias names in service, through promotions, crashes and outages of MLflow."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from regraft.errors import InputError, OutOfMemoryError, RegraftError, TransientError, cause_of
from regraft.serving.hosted import Hosted, Servable

log = logging.getLogger(__name__)

DRAIN_SECONDS = 300
_TICK_SECONDS = 0.05


class Wanted(Protocol):
    @property
    def identity(self) -> Hashable: ...

    @property
    def label(self) -> str: ...

    def prepare(self) -> Servable:
        """Downloads and converts it."""


class UnavailableError(RegraftError):
    """No model can answer now."""


class _SupersededError(RegraftError):
    """The alias has moved on while its version was loading."""


class Follower:
    def __init__(
        self, look_up: Callable[[], Wanted | None], poll_seconds: float, beside: "Follower | None" = None
    ) -> None:
        """A shadow runs `beside` another follower, and only while there is room."""
        self._look_up, self._poll_seconds, self._leader = look_up, poll_seconds, beside
        self.current: Hosted | None = None
        self.switches = 0
        self.problems: dict[str, str] = {}
        """Sentences, by what they are about."""
        self.shadow: Follower | None = None
        self._serving: Wanted | None = None
        self._given_up: Hashable = None
        self._is_open, self._hosted = False, set[Hosted]()
        self._counting, self._closed = threading.Lock(), threading.Event()
        # Otherwise a shadow could take the memory that was freed for the next champion.
        self._loading: threading.RLock = beside._loading if beside else threading.RLock()

    def follow(self) -> None:
        """Until it is closed. Only the failure of the very first version is raised."""
        next_look = 0.0
        while not self._closed.wait(_TICK_SECONDS):
            if (self.current and not self.current.is_alive) or time.monotonic() >= next_look:
                self.look()
                next_look = time.monotonic() + self._poll_seconds

    def look(self) -> None:
        if self.current and not self.current.is_alive:
            self._restart(self.current)
        try:
            wanted = self._look_up()
        except RegraftError as error:
            self._report("registry", f"{error} The version in service stays.")
            return
        self._report("registry", None)
        if wanted is None:
            self.retire()
        if wanted is None or (self.current and self._serving and wanted.identity == self._serving.identity):
            self._given_up = None
            self._report("version", None)
        elif wanted.identity != self._given_up:
            self._try(wanted)
        if self._serving and not (self.current or self._leader):  # Its files may have left the cache.
            with suppress(RegraftError):
                self._put_in_service(self._started(self._serving.prepare()))

    @asynccontextmanager
    async def model(self) -> AsyncIterator[Hosted]:
        """It stays until the block ends. While none is loaded, this waits."""
        while not (hosted := self._take()):
            if self._closed.is_set() or (self.current is None and (self._leader or "version" in self.problems)):
                raise UnavailableError("No model is loaded. See /health, and try again.")
            await asyncio.sleep(_TICK_SECONDS)
        try:
            yield hosted
        finally:
            with self._counting:
                hosted.users -= 1

    def retire(self) -> None:
        self._put_in_service(None)

    def close(self) -> None:
        self._closed.set()
        for hosted in list(self._hosted):
            hosted.stop()

    def _take(self) -> Hosted | None:
        with self._counting:
            if not (self._is_open and self.current and self.current.is_alive):
                return None
            self.current.users += 1
            return self.current

    def _try(self, wanted: Wanted) -> None:
        try:
            servable = wanted.prepare()
            with self._loading:
                self._require_still(wanted)
                self._switch_to(servable, wanted)
        except _SupersededError:
            return
        except Exception as error:  # Whatever is wrong with a new version, the old one is to go on.
            if not (self._serving or self._leader) and not self._closed.is_set():
                raise
            may_pass = isinstance(error, TransientError) and not error.ended_by
            self._given_up = None if may_pass or not (self.current or self._leader) else wanted.identity
            stays = f", so {self.current.servable.label} stays" if self.current else ""
            self._report("version", f"{wanted.label} does not load{stays}. {cause_of(error)}.")
        else:
            self._serving, self._given_up, self.switches = wanted, None, self.switches + bool(self._serving)
            self._report("version", None)
            log.info("%s %s.", "Shadowing with" if self._leader else "Serving", wanted.label)

    def _require_still(self, wanted: Wanted | None) -> None:
        """A version that is rolled back while it loads must not go into service."""
        try:
            now = wanted and self._look_up()
        except RegraftError:
            return
        if wanted and not (now and now.identity == wanted.identity):
            raise _SupersededError(wanted.label)

    def _switch_to(self, servable: Servable, wanted: Wanted) -> None:
        if self._leader:
            self.retire()
            if not (self._leader.current and self._leader.current.has_room_for(servable.job)):
                raise InputError("It does not fit in memory beside the version in service. Serve it on its own.")
        elif self.current and not self.current.has_room_for(servable.job):
            return self._swap(self.current, servable, wanted)
        try:
            return self._put_in_service(self._started(servable, wanted))
        except OutOfMemoryError:
            if not self.current:
                raise
        return self._swap(self.current, servable, wanted)

    def _swap(self, old: Hosted, servable: Servable, wanted: Wanted) -> None:
        log.info("Two versions do not fit in memory, so requests wait while %s is loaded.", servable.label)
        if self.shadow:
            self.shadow.retire()
        with self._counting:
            self._is_open = False
        self._stop_when_unused(old)
        try:
            self._put_in_service(self._started(servable, wanted))
        except RegraftError:
            self._restart(old)
            raise

    def _restart(self, ended: Hosted) -> None:
        label = ended.servable.label
        if self._is_open and not self._closed.is_set():
            log.warning("%s. It is started again.", ended.failure and ended.failure.cause)
        try:
            self._put_in_service(self._started(ended.servable))
        except RegraftError as error:
            self.retire()
            self._report("version", f"{label} does not load again. {error}")

    def _started(self, servable: Servable, wanted: Wanted | None = None) -> Hosted:
        self._hosted.add(hosted := Hosted(servable))
        try:
            if self._closed.is_set():
                raise UnavailableError("The server is stopping. Start it again.")
            with self._loading:
                hosted.start(lambda: self._require_still(wanted), self._poll_seconds)
        except RegraftError:
            hosted.stop()
            self._hosted.discard(hosted)
            raise
        return hosted

    def _put_in_service(self, hosted: Hosted | None) -> None:
        with self._counting:
            old, self.current, self._is_open = self.current, hosted, True
        if old and hosted:  # A long answer must not delay the next switch.
            threading.Thread(target=self._stop_when_unused, args=(old,), daemon=True).start()
        elif old:
            self._stop_when_unused(old)

    def _stop_when_unused(self, hosted: Hosted) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS  # A client may have stopped reading.
        while hosted.users and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
        hosted.stop()
        self._hosted.discard(hosted)

    def _report(self, about: str, problem: str | None) -> None:
        before = self.problems
        self.problems = {key: text for key, text in (before | {about: problem}).items() if text}
        if problem and problem != before.get(about) and not self._closed.is_set():
            log.warning("%s", problem)
