"""The reference model's log-probabilities, as a cached step. So training holds no second model.

The reference is the model at step 0. A later night computes only the sequences that are new to it.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import regraft
from regraft.config.schema.preference import PreferenceConfig
from regraft.data.snapshot import Mask
from regraft.evaluation.runner import shares_for
from regraft.inference.eval_model import EvalModel
from regraft.lora.lookup import LoadOptions
from regraft.objectives.preference.store import PreferenceStore
from regraft.records import Record, digest
from regraft.registry.lookup import of_adapter
from regraft.system import folders
from regraft.system.hardware import resolve_precision
from regraft.system.jobs import run_with_progress

if TYPE_CHECKING:
    from regraft.runs.run import Run

TABLE = np.dtype([("key", "<u8"), ("log_prob", "<f8")])
_FILE, _WANTED, _PREFIX = "log_probs.npy", "wanted.npy", 16


class ReferenceJob(Record):
    model: EvalModel
    data: Path
    folder: Path
    shares: int

    @property
    def wanted(self) -> NDArray[np.intp]:
        """The row and the side of each sequence."""
        places: NDArray[np.intp] = np.load(self.folder / _WANTED)
        return places

    def part(self, share: int) -> Path:
        return self.folder / f"part-{share}.npy"


def by_kto(store: PreferenceStore, settings: PreferenceConfig) -> Mask:
    """For each row."""
    return np.logical_or(~store.is_a_pair, settings.loss == "kto")


def needed(store: PreferenceStore, settings: PreferenceConfig) -> Mask:
    """[rows, 3]. SimPO and ORPO have no reference."""
    is_kto = by_kto(store, settings)
    has_reference = is_kto | (settings.loss in ("dpo", "ipo"))
    return np.column_stack([(store.lengths > 0) & has_reference[:, None], is_kto])


def reference_folder(run: Run) -> Path:
    return folders.cache_entry("references", _key(run))


def _key(run: Run) -> str:
    """It begins with a digest of the model alone, by which earlier nights' are found."""
    config, summary, is_kto = run.config, run.data.summary, run.config.preference.loss == "kto"
    start = [run.parents.identity, config.lora.identity()] if run.parents.all else None
    precision = resolve_precision(run.plan.precision)
    weights = run.base.pin.revision, config.model.rounding, start, summary.vocabulary, precision
    # An image's tokens may be the same at another size, but not its features.
    model = digest(regraft.__version__, *weights, *filter(None, [summary.prompt_format.vision]))[:_PREFIX]
    sequences = summary.tokens_digest, is_kto, config.preference.loss in ("dpo", "ipo")
    return model + digest(*sequences)


def ensure_reference(run: Run) -> bool:
    """Returns whether it was there already."""
    target = reference_folder(run)
    with folders.locked(target):
        return folders.ensure(target, _key(run), lambda out: _build(run, _earlier_table(target), out))


def _earlier_table(target: Path) -> NDArray[np.void]:
    intact = folders.latest_like(target, _PREFIX)
    return np.load(intact / _FILE) if intact else np.empty(0, TABLE)


def _build(run: Run, earlier: NDArray[np.void], out: Path) -> None:
    store = PreferenceStore(run.data.folder)
    keys, is_needed = store.keys(), needed(store, run.config.preference)
    known = earlier[np.isin(earlier["key"], keys[is_needed])]
    places = np.argwhere(is_needed & ~np.isin(keys, known["key"]))
    new_keys, first = np.unique(keys[tuple(places.T)], return_index=True)
    in_order = first.argsort()  # A row's answers stay together, and so share their prompt.
    new = np.empty(len(new_keys), TABLE)
    if len(new):
        new["key"], new["log_prob"] = new_keys[in_order], _computed(run, places[first[in_order]], out)
    np.save(out / _FILE, np.sort(np.concatenate([known, new]), order="key"))


def _computed(run: Run, places: NDArray[np.intp], scratch: Path) -> NDArray[np.float64]:
    loading = LoadOptions(resolve_precision(run.plan.precision), trust_remote_code=run.base.trust_remote_code)
    model = of_adapter(run.folder.initial_adapter, run.base, "the reference model", loading)
    environments = shares_for([model])
    job = ReferenceJob(model=model, data=run.data.folder, folder=scratch, shares=len(environments))
    np.save(scratch / _WANTED, places)
    run_with_progress("Reference", "regraft.objectives.preference.worker:score_reference", job, environments)
    log_probs = np.concatenate([np.load(job.part(share)) for share in range(job.shares)])
    for path in (scratch / _WANTED, *map(job.part, range(job.shares))):
        path.unlink()
    return log_probs


def read_reference(folder: Path, store: PreferenceStore, settings: PreferenceConfig) -> NDArray[np.float32]:
    """[rows, 3], with 0 where none is needed."""
    table, is_needed = np.load(folder / _FILE), needed(store, settings)
    log_probs = np.zeros(is_needed.shape, np.float32)
    log_probs[is_needed] = table["log_prob"][table["key"].searchsorted(store.keys()[is_needed])]
    return log_probs
