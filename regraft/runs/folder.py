"""The layout of a run's folder, and of its checkpoints."""

import re
from pathlib import Path

from regraft.records import Record

_CHECKPOINT_NAME = re.compile(r"checkpoint-(\d+)")

REPLIES = "replies"
"""Beside the runs, here and in `storage`: the folder of what teachers have replied, by the name of the student."""


class RunFolder(Record):
    root: Path

    @property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @property
    def initial_adapter(self) -> Path:
        return self.root / "initial"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def history(self) -> Path:
        return self.root / "steps.jsonl"

    @property
    def adapter(self) -> Path:
        return self.root / "adapter"

    @property
    def probe_rows(self) -> Path:
        return self.root / "probe_rows.json"

    @property
    def merged(self) -> Path:
        return self.root / "merged"

    @property
    def eval(self) -> Path:
        return self.root / "eval"

    @property
    def result(self) -> Path:
        return self.root / "result.json"

    @property
    def trimmed(self) -> Path:
        """Exists while the large files are missing on purpose."""
        return self.root / "trimmed"

    @property
    def report(self) -> Path:
        return self.root / "report.html"


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def step_of(name: str) -> int | None:
    match = _CHECKPOINT_NAME.fullmatch(name)
    return int(match[1]) if match else None


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, the highest first."""
    found = ((step_of(path.name), path) for path in folder.glob("checkpoint-*"))
    return dict(sorted(((step, path) for step, path in found if step is not None), reverse=True))
