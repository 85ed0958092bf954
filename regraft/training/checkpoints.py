"""Checkpoint folders: finding the one to trust, pruning the rest, and taking the final adapter from it.

A checkpoint is a whole PEFT adapter with its tokenizer, plus Adam's moments under the same tensor names. Nothing in
it depends on the number of ranks or the ZeRO stage.
"""

import logging
import shutil
from pathlib import Path

from regraft import folders
from regraft.errors import RegraftError
from regraft.records import StoredRecord
from regraft.runs.folder import checkpoint_path, list_checkpoints
from regraft.training.setup import Settled

log = logging.getLogger(__name__)

OPTIMIZER = "optimizer.safetensors"
STATE = "training.json"


class TrainingState(Settled, StoredRecord):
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


def ensure_final_adapter(folder: Path, steps: int, target: Path) -> bool:
    """Copies the last step's adapter to `target`. Returns whether it was there already."""
    latest = latest_checkpoint(folder)
    if latest != checkpoint_path(folder, steps):
        if is_final(target, steps):
            return True
        raise RegraftError(f"The checkpoint of the last step, {steps}, is missing or damaged. Run the command again.")
    return folders.ensure(target, folders.content_digest(latest), lambda out: copy_adapter(latest, out))


def copy_adapter(source: Path, out: Path, leave_out: tuple[str, ...] = ()) -> None:
    ignored = shutil.ignore_patterns(folders.MANIFEST, OPTIMIZER, *leave_out)
    shutil.copytree(source, out, ignore=ignored, dirs_exist_ok=True)
