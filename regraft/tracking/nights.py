"""How a model's latest nights ended, skipped and failed ones too, and when the next is due.

They are tags of its MLflow experiment, one for each, so that two nights at once cannot overwrite each other.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime

from regraft.errors import RegraftError
from regraft.records import Record, StoredRecord
from regraft.tracking.store import experiment_tags, set_experiment_tags
from regraft.tracking.tracker import Tracker

log = logging.getLogger(__name__)

NightOutcome = Literal[
    "running", "promoted", "challenger", "rejected", "unchanged", "held", "skipped", "failed", "cancelled", "crashed"
]
_NIGHT, _SCHEDULE = "regraft.night.", "regraft.schedule."
_NIGHTS_KEPT, _LONGEST_REASON = 10, 1000
_HEARTBEAT_SECONDS, _SILENCE_OF_A_CRASH = 60, timedelta(minutes=10)


class Night(StoredRecord):
    time: datetime
    last_seen: datetime
    outcome: NightOutcome = "running"
    run: str | None = None
    reason: str = ""


class Schedule(StoredRecord):
    noted: datetime
    due: AwareDatetime
    """If no night has begun by then, the model has gone quiet."""


class NightLog:
    """Keeping it never fails a night, nor hides why one failed."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        """The model's. Nothing is written while it is unknown."""
        self._night, self._writing = Night(time=_now(), last_seen=_now()), threading.Lock()

    def note(self, **fields: object) -> None:
        self._night = self._night.model_copy(update=fields)

    @contextmanager
    def running(self) -> Iterator[None]:
        """A night that is killed cannot say so. Its heartbeat stops instead."""
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(_HEARTBEAT_SECONDS):
                self.write()

        self.write()
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def fail(self, cause: str) -> None:
        """One that fails before it has a run gets one, so that MLflow's UI shows it."""
        self.note(outcome="failed", reason=cause)
        if self.name and self.write() and not self._night.run:
            with _trying():
                Tracker(self.name, f"{self.name}-failed-{self._night.time:%Y%m%d-%H%M%S}").fail(cause)

    def write(self) -> bool:
        if not self.name:
            return False
        with self._writing, _trying():
            night = self._night.model_copy(update={"last_seen": _now(), "reason": self._night.reason[:_LONGEST_REASON]})
            tag = f"{_NIGHT}{night.time:%Y%m%d-%H%M%S-%f}"
            outdated = sorted({tag, *experiment_tags(self.name, _NIGHT)})[:-_NIGHTS_KEPT]
            set_experiment_tags(self.name, {tag: night.model_dump_json()} | dict.fromkeys(outdated))
            return True
        return False


@contextmanager
def _trying() -> Iterator[None]:
    try:
        yield
    except (RegraftError, OSError) as error:
        log.warning("'regraft status' may not show this: %s", error)


def expect_night(name: str, flow: str, due: datetime | None) -> None:
    """None for a deployment without a schedule."""
    with _trying():
        if due or _SCHEDULE + flow in experiment_tags(name):
            set_experiment_tags(
                name, {_SCHEDULE + flow: Schedule(noted=_now(), due=due).model_dump_json() if due else None}
            )


class Nights(Record):
    latest: list[Night]
    """The last one first."""
    due: datetime | None
    """None without a schedule."""


def read_nights(name: str) -> Nights:
    tags, origin = experiment_tags(name), f"The MLflow experiment {name}"
    nights = [_as_of_now(Night.parse(tags[tag], origin)) for tag in sorted(_with_prefix(tags, _NIGHT), reverse=True)]
    schedules = [Schedule.parse(tags[tag], origin) for tag in _with_prefix(tags, _SCHEDULE)]
    # No other night can begin while one is running, so each minute of it puts the next one off.
    dues = (one.due + (max([one.noted, *(night.last_seen for night in nights)]) - one.noted) for one in schedules)
    return Nights(latest=nights, due=min(dues, default=None))


def _as_of_now(night: Night) -> Night:
    if night.outcome != "running" or _now() - night.last_seen < _SILENCE_OF_A_CRASH:
        return night
    return night.model_copy(update={"outcome": "crashed", "reason": "Its process or machine vanished without a word."})


def _with_prefix(tags: dict[str, str], prefix: str) -> list[str]:
    return [tag for tag in tags if tag.startswith(prefix)]


def _now() -> datetime:
    return datetime.now(UTC)
