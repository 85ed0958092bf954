"""Checkpoint folders: finding the one to trust, pruning the rest, and taking the final adapter from it.

A checkpoint is a whole PEFT adapter with its tokenizer, plus Adam's moments under the same tensor names. Nothing in
it depends on the number of processes or the ZeRO stage.
"""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from regraft.errors import RegraftError
from regraft.records import ABSENT_IF_NONE, Record, StoredRecord, write_atomically
from regraft.runs.folder import checkpoint_path, list_checkpoints
from regraft.system import folders
from regraft.training.engine_setup import EngineSettings

log = logging.getLogger(__name__)

OPTIMIZER = "optimizer.safetensors"
STATE = "training.json"


class TrainingState(EngineSettings, StoredRecord):
    steps: int = 0
    resumed_from_step: int = 0
    final_loss: float | None = None
    tokens: int = 0
    seconds: float = 0.0
    ranks: int = 1


def latest_checkpoint(folder: Path) -> Path | None:
    for path in list_checkpoints(folder).values():
        damage = folders.find_damage(path)
        if damage is None:
            return path
        log.warning("Skipping %s: %s.", path.name, damage)
    return None


def prune(folder: Path, newest_step: int, keep: int) -> None:
    """Any checkpoint beyond the newest step was found damaged when the run resumed, so it goes too."""
    existing = list_checkpoints(folder)
    kept = [step for step in existing if step <= newest_step][:keep]
    for step in existing.keys() - kept:
        folders.discard(existing[step])
    for leftover in folder.glob(".checkpoint-*"):
        shutil.rmtree(leftover)


def is_final(adapter: Path, steps: int) -> bool:
    return folders.find_damage(adapter) is None and TrainingState.load(adapter / STATE).steps == steps


def ensure_final_adapter(
    folder: Path, steps: int, target: Path, finish: Callable[[Path], None] = lambda adapter: None
) -> bool:
    """Copies the last step's adapter to `target`, where `finish` gets it. Returns whether it was there already."""

    def build(out: Path) -> None:
        copy_adapter(checkpoint_path(folder, steps), out)
        finish(out)

    latest = latest_checkpoint(folder)
    if latest != checkpoint_path(folder, steps):
        if is_final(target, steps):
            return True
        raise RegraftError(f"The checkpoint of the last step, {steps}, is missing or damaged. Run the command again.")
    return folders.ensure(target, folders.content_digest(latest), build)


def copy_adapter(source: Path, out: Path, leave_out: tuple[str, ...] = ()) -> None:
    ignored = shutil.ignore_patterns(folders.MANIFEST, OPTIMIZER, *leave_out)
    shutil.copytree(source, out, ignore=ignored, dirs_exist_ok=True)


class Step(Record):
    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    seconds: float
    peak_memory: int
    """Of the first process, in bytes: on its GPU if it has one."""
    metrics: Annotated[dict[str, float] | None, ABSENT_IF_NONE] = None
    """The objective's own."""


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
