"""The teacher's likeliest tokens at each position of each answer, as a cached step. So training holds no second model.

A later night computes only the sequences that are new to it.
"""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

import regraft
from regraft.data.store import TokenStore
from regraft.errors import InputError
from regraft.evaluation.runner import shares_for
from regraft.inference.eval_model import EvalModel
from regraft.objectives.distillation.store import SEQUENCES, StudentStore
from regraft.objectives.distillation.teachers import find_teacher
from regraft.records import Record, digest
from regraft.registry.lookup import fetch_weights_of
from regraft.system import folders
from regraft.system.hardware import resolve_precision
from regraft.system.jobs import run_with_progress

if TYPE_CHECKING:
    from regraft.runs.run import Run

_TABLE, _INDEX, _WANTED, _PREFIX = "top_tokens.npy", "index.npy", "wanted.npy", 16
_ENTRY = np.dtype([("key", "<u8"), ("start", "<i8"), ("length", "<i8")])


class TopTokensJob(Record):
    model: EvalModel
    sequences: Path
    folder: Path
    width: int
    end_tokens: tuple[int, int]
    shares: int

    @property
    def wanted(self) -> NDArray[np.int64]:
        """Each sequence's position in the store, and its first line in the table."""
        places: NDArray[np.int64] = np.load(self.folder / _WANTED)
        return places


def line_of(kept: int) -> np.dtype[np.void]:
    """For one position. `rest` is the probability of all other tokens together."""
    return np.dtype([("ids", "<i4", (kept,)), ("chances", "<f4", (kept,)), ("rest", "<f4")])


def open_table(folder: Path, mode: Literal["r", "r+"] = "r") -> np.memmap[tuple[int], np.dtype[np.void]]:
    return np.load(folder / _TABLE, mmap_mode=mode)  # type: ignore[no-any-return]


class TopTokens:
    def __init__(self, folder: Path, sequences: TokenStore) -> None:
        index, self.table = np.load(folder / _INDEX), open_table(folder)
        self._entries = index[index["key"].searchsorted(sequences.contents())]

    def of(self, sequences: range) -> NDArray[np.void]:
        return np.concatenate([self.table[one["start"] :][: one["length"]] for one in self._entries[sequences]])


def tokens_kept(run: Run) -> int:
    top_k, width = run.config.distill.top_k, StudentStore(run.data.folder).teaching.width
    return width if top_k == "all" else min(top_k, width)


def top_tokens_folder(run: Run) -> Path:
    return folders.cache_entry("top_tokens", _key(run))


def _key(run: Run) -> str:
    """It begins with a digest of the teacher alone, by which earlier nights' are found."""
    own = StudentStore(run.data.folder).teaching
    teacher = own.teacher, own.width, own.end_tokens, resolve_precision(run.plan.precision), tokens_kept(run)
    return digest(regraft.__version__, *teacher)[:_PREFIX] + digest(run.data.summary.tokens_digest)


def ensure_top_tokens(run: Run) -> bool:
    """Returns whether they were there already."""
    target = top_tokens_folder(run)
    with folders.locked(target):
        return folders.ensure(target, _key(run), lambda out: _build(run, folders.latest_like(target, _PREFIX), out))


def _build(run: Run, earlier: Path | None, out: Path) -> None:
    sequences = TokenStore(run.data.folder / SEQUENCES)
    keys, positions = np.unique(sequences.contents(), return_index=True)
    lengths = sequences.index["labels"][positions].astype(np.int64)
    np.save(out / _INDEX, index := np.rec.fromarrays([keys, lengths.cumsum() - lengths, lengths], dtype=_ENTRY))
    _create_table(out, int(lengths.sum()), line_of(tokens_kept(run)))
    is_new = ~_copy_known(earlier, index, out) if earlier else np.ones(len(keys), bool)
    if is_new.any():
        places = np.column_stack([positions, index["start"]])[is_new]
        _compute(run, places[places[:, 0].argsort()], out)  # In the files' order, neighbours may share a passage.


def _create_table(out: Path, positions: int, line: np.dtype[np.void]) -> None:
    if (size := positions * line.itemsize) > (free := shutil.disk_usage(out).free):
        raise InputError(
            f"The teacher's top tokens need {size / 2**30:.1f} GiB, and the disk of REGRAFT_HOME has "
            f"{free / 2**30:.1f} free. Lower distill.top_k, or make room."
        )
    np.lib.format.open_memmap(out / _TABLE, "w+", line, (positions,)).flush()


def _copy_known(earlier: Path, index: NDArray[np.void], out: Path) -> NDArray[np.bool_]:
    old, source, table = np.load(earlier / _INDEX), open_table(earlier), open_table(out, "r+")
    is_known = np.isin(index["key"], old["key"])
    starts = old["start"][old["key"].searchsorted(index["key"][is_known])].tolist()
    for (_, start, length), old_start in zip(index[is_known].tolist(), starts, strict=True):
        table[start : start + length] = source[old_start : old_start + length]
    table.flush()
    return is_known


def _compute(run: Run, places: NDArray[np.int64], out: Path) -> None:
    teacher, teaching = find_teacher(run.config), StudentStore(run.data.folder).teaching
    if not teacher.model or digest(teacher.identity) != teaching.teacher:
        raise InputError(f"The teacher, {teacher.name}, has changed since this run began. Run again.")
    fetch_weights_of(teacher.model)
    environments, own = shares_for([teacher.model]), teaching.model_dump(include={"width", "end_tokens"})
    job = TopTokensJob(
        model=teacher.model, sequences=run.data.folder / SEQUENCES, folder=out, shares=len(environments), **own
    )
    np.save(out / _WANTED, places)
    run_with_progress("Teacher", "regraft.objectives.distillation.worker:write_top_tokens", job, environments)
    (out / _WANTED).unlink()
