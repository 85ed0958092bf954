"""A trial's record. Whatever goes wrong with its settings is a result, and not an error of the search."""

import signal
from collections.abc import Callable, Sequence
from typing import Literal, Self

from regraft.config.choosing import Choices
from regraft.errors import (
    DiskFullError,
    InputError,
    OutOfMemoryError,
    RegraftError,
    StoppedError,
    TransientError,
    explain_full_disk,
    was_killed,
)
from regraft.records import Record

Status = Literal["running", "ok", "stopped", "out_of_memory", "crashed", "timed_out", "invalid"]

_CAUSES_SHOWN = 3
_NO_FAULT = (None, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Trial(Record):
    name: str
    choices: Choices
    status: Status = "running"
    cause: str | None = None
    measured: list[float] = []
    """In a tune, the speed each time that it was run. In a sweep, the score at each check and at the end."""
    figures: dict[str, float] = {}
    seconds: float = 0.0

    @property
    def has_failed(self) -> bool:
        return self.status not in ("running", "ok", "stopped")

    def ended(self, status: Status, cause: str | None = None) -> Self:
        return self.model_copy(update={"status": status, "cause": cause})

    def having(self, measured: float, **figures: float) -> Self:
        return self.model_copy(update={"measured": [*self.measured, measured], "figures": self.figures | figures})


def failure_of(error: RegraftError) -> tuple[Status, str]:
    """Raises the error again if it says nothing about the trial, as with a cancellation or a server that is down."""
    is_circumstance = isinstance(error, StoppedError | DiskFullError) or explain_full_disk(error)
    if is_circumstance or (isinstance(error, TransientError) and error.ended_by in _NO_FAULT):
        raise error
    if isinstance(error, InputError):
        return "invalid", str(error)
    status: Status = "out_of_memory" if isinstance(error, OutOfMemoryError) or was_killed(error) else "crashed"
    return status, f"{error.cause}."


def best_of(trials: Sequence[Trial], merit: Callable[[Trial], float]) -> Trial | None:
    """Of equals, the first."""
    return max((trial for trial in trials if trial.status == "ok"), key=merit, default=None)


def all_failed(trials: Sequence[Trial], remedy: str) -> RegraftError:
    by_cause = {trial.cause: trial for trial in reversed(trials)}
    causes = "".join(f"\n  {trial.name}: {trial.cause}" for trial in [*by_cause.values()][::-1][:_CAUSES_SHOWN])
    kind = InputError if all(trial.status == "invalid" for trial in trials) else RegraftError
    return kind(f"Every trial failed ({len(trials)} in all).{causes}\n{remedy}")
