"""The record of each step, kept in a JSON Lines file beside the checkpoints."""

from contextlib import suppress
from pathlib import Path

from regraft.records import Record, write_atomically


class Step(Record):
    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    seconds: float
    peak_memory: int
    """Of the first rank, in bytes: on its GPU if it has one."""


def read_history(path: Path) -> list[Step]:
    steps = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # A kill can cut the last line short.
            steps.append(Step.model_validate_json(line))
    return steps


def rewind_history(path: Path, last_step: int) -> None:
    """Forgets the steps that a resumed run is about to repeat."""
    write_atomically(path, "".join(_line(step) for step in read_history(path) if step.step <= last_step))


def append_step(path: Path, step: Step) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(step))


def _line(step: Step) -> str:
    return step.model_dump_json() + "\n"
