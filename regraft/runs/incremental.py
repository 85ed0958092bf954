"""Decides whether tonight continues the champion on what is new, or retrains in full.

Rows are compared by what is learnt from them, so a corrected row is one that is removed and one that is new.
"""

import hashlib
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from regraft.config.schema.training import RetrainConfig
from regraft.data.row_ids import RowIds
from regraft.models.metadata import distinct
from regraft.registry.client import Registry
from regraft.registry.versions import Version
from regraft.system import folders
from regraft.tracking.requests import Request
from regraft.tracking.trainings import examples_of, kind_for_request, kind_of_run, latest_full_training
from regraft.training.kind import TrainingKind
from regraft.training.schedule import Replay

_NEW = "new.npy"


class Increment(NamedTuple):
    parent: Version
    replay: Replay


class NightPlanner:
    def __init__(self, name: str, retrain: RetrainConfig, request: Request, examples: RowIds) -> None:
        self._name, self._retrain, self._request = name, retrain, request
        self._examples, self._state = distinct(examples), Registry(name).read()
        self._examples_of = cache(examples_of)

    def plan(self) -> tuple[TrainingKind, Increment | None]:
        """The same training gets the plan that it got first. Otherwise it would go on from its own result."""
        earlier = kind_for_request(self._name, self._request.training) or self._champions_if_nothing_changed()
        if earlier and ((increment := self._increment(earlier)) or not earlier.parent):
            return earlier, increment
        kind = self._decide()
        return kind, self._increment(kind)

    def _champions_if_nothing_changed(self) -> TrainingKind | None:
        """As when all new rows are held out."""
        if not self._champions or self._obstacle():
            return None
        return self._champions[0] if np.array_equal(self._champions[1], self._examples) else None

    @cached_property
    def _champions(self) -> tuple[TrainingKind, RowIds] | None:
        champion = self._state.champion
        if not (champion and champion.model and (kind := kind_of_run(self._name, champion.model))):
            return None
        examples = self._examples_of(champion.mlflow_run_id)
        return None if examples is None else (kind, examples)

    def _obstacle(self) -> str | None:
        if not (champion := self._state.champion):
            return "there is no champion yet"
        if champion.has_learnt_erased_rows:
            return f"{champion.title} was trained on rows that are now erased"
        if not self._champions:
            return f"{champion.title} has no record of what it was trained on"
        if self._champions[0].recipe != self._request.recipe:
            return f"{champion.title} was trained with other settings, or on another base"
        return None

    def _decide(self) -> TrainingKind:
        if obstacle := self._obstacle():
            return full_training(self._request, obstacle)
        champion, latest = self._state.champion, latest_full_training(self._name)
        assert champion
        assert self._champions
        before, known = self._champions
        new, gone = (
            len(np.setdiff1d(*pair, assume_unique=True)) for pair in ((self._examples, known), (known, self._examples))
        )
        kind = TrainingKind(
            reason=f"Incremental night: {champion.title} is continued on the new and corrected examples ({new:,}), "
            "with a replay of old ones.",
            recipe=self._request.recipe,
            full_at=max(before.full_at, (latest or before).full_at),
            parent=(champion.number, champion.created),
            stale=before.stale + gone,
        )
        reason = self._why_full_is_due(kind, new, len(known))
        return full_training(self._request, reason) if reason else kind

    def _why_full_is_due(self, kind: TrainingKind, new: int, known: int) -> str | None:
        retrain = self._retrain
        if datetime.now(UTC) - kind.full_at >= timedelta(days=retrain.full_every_days):
            return f"the last one was on {kind.full_at:%Y-%m-%d} (retrain.full_every_days)"
        if kind.stale > retrain.max_changed * known:
            return (
                f"{kind.stale:,} examples were changed or removed since the champion's last one (retrain.max_changed)"
            )
        if new * (1 + retrain.replay) >= len(self._examples):
            return f"with {new:,} of {len(self._examples):,} examples new, continuing would cost as much"
        return None

    def _increment(self, kind: TrainingKind) -> Increment | None:
        parent = self._state.continuable(*kind.parent) if kind.parent else None
        if not parent or (known := self._examples_of(parent.mlflow_run_id)) is None:
            return None
        new = np.setdiff1d(self._examples, known, assume_unique=True)
        key = hashlib.sha256(new.tobytes()).hexdigest()
        folder = folders.cached("increments", key, lambda out: np.save(out / _NEW, new))
        return Increment(parent, Replay(new=folder / _NEW, digest=key, ratio=self._retrain.replay))


def full_training(request: Request, because: str) -> TrainingKind:
    reason = f"Full retraining, because {because}."
    return TrainingKind(reason=reason, recipe=request.recipe, full_at=datetime.now(UTC))
