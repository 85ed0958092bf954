"""What MLflow remembers of earlier nights' rows, and how tonight's compare with them."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from regraft.data.changes import Changes, Difference, changes_by_row_ids, untrained_labels
from regraft.data.readers import rows_of
from regraft.data.row_ids import RowIds
from regraft.data.snapshot import SNAPSHOT, Snapshot, answer_hash, cells_of, remembered_sides, rows_at
from regraft.data.sources import DataFiles
from regraft.data.split import Reading
from regraft.gate.holding import Review
from regraft.gate.suspicion import find_suspicions, is_mass_relabelling
from regraft.registry.client import Registry
from regraft.registry.transfer import scores_at_promotion
from regraft.registry.versions import CHAMPION
from regraft.runs.skip_check import ROW_IDS
from regraft.tracking.requests import latest_trusted_run
from regraft.tracking.tracker import Tracker, read_artifact, read_hashes

_REVIEW = "review.json"
_LEAST_SHARE_SURVIVING = 0.2


class Tonight(NamedTuple):
    snapshot: Snapshot
    layout: Reading
    files: DataFiles

    def examples(self, positions: Iterable[int]) -> dict[int, tuple[str, str]]:
        rows = rows_at(self.files.train, positions)
        return {at: (row.origin, " ".join(cells_of(self.layout, row).inputs.values())) for at, row in rows}

    def held_out_answers(self) -> Iterator[tuple[int, int]]:
        """The id of each held-out row, and the hash of its answer."""
        yield from self.snapshot.rows[self.snapshot.held_out][["raw", "answer"]].tolist()
        for file in self.files.held_out:
            yield from ((row.id, answer_hash(cells_of(self.layout, row))) for row in rows_of(file))


class _PastRows(NamedTuple):
    snapshot: Snapshot | None
    row_ids: RowIds | None = None
    """Only for a run of regraft 0.1.0, which kept no more. Its snapshot is made of the rows that are still there."""


class History:
    def __init__(self, name: str, tonight: Callable[[], Snapshot]) -> None:
        """Tonight's snapshot is taken only if there is something to compare it with."""
        self._state, self._trusted, self._tonight = Registry(name).read(), latest_trusted_run(name), tonight
        self._name = name
        self._rows_of = cache(lambda run_id: _read_rows(run_id, tonight) if run_id else _PastRows(None))

    def is_outdated(self) -> bool:
        """Whether a person or another run has since changed what tonight is to be compared with."""
        now = Registry(self._name).read()
        return (now.aliases.get(CHAMPION), now.accepted) != (self._state.aliases.get(CHAMPION), self._state.accepted)

    @cached_property
    def _champions(self) -> _PastRows:
        champion = self._state.incumbent
        return self._rows_of(champion.mlflow_run_id if champion and champion.model else None)

    @property
    def _accepted(self) -> Snapshot | None:
        return self._rows_of(self._state.accepted and self._state.accepted.mlflow_run_id).snapshot

    @property
    def _last_trusted(self) -> Snapshot | None:
        return self._rows_of(self._trusted and self._trusted.mlflow_run_id).snapshot

    @property
    def _is_trust_current(self) -> bool:
        """Not if a person has since said what to trust, by a rollback, a promotion or accepting a night."""
        trusted, change, accepted = self._trusted, self._state.last_change, self._state.accepted
        if not trusted or (change and change.number > trusted.last_event):
            return False
        return not accepted or accepted.time < trusted.time

    def with_remembered_sides(self) -> Snapshot | None:
        """None if every row's hash gives it the side that it had."""
        if not (earlier := list(filter(None, [self._champions.snapshot, self._accepted, self._last_trusted]))):
            return None
        sides = remembered_sides(tonight := self._tonight(), earlier)
        return None if np.array_equal(sides, tonight.held_out) else tonight.with_sides(sides)

    def review(self, tonight: Tonight) -> Review:
        champion, accepted = self._state.incumbent, self._state.accepted
        untrained = untrained_labels(tonight.snapshot)
        if champion is None:
            return Review(untrained_labels=untrained)
        trusted = self._last_trusted if self._is_trust_current else None
        baseline = self._accepted or self._champions.snapshot or trusted
        known = {
            "changes": self._changes(tonight.snapshot, champion.model),
            "untrained_labels": untrained,
            "usual": accepted.scores if accepted else scores_at_promotion(champion),
        }
        return (review_rows(tonight, baseline, trusted) if baseline else Review()).model_copy(update=known)

    def _changes(self, now: Snapshot, since: str | None) -> Changes:
        before, row_ids = self._champions
        if row_ids is not None:
            return changes_by_row_ids(row_ids, now, since)
        return Difference(before, now).changes(since) if before else Changes(since=since)


def review_rows(tonight: Tonight, baseline: Snapshot, last_night: Snapshot | None) -> Review:
    difference = Difference(baseline, tonight.snapshot)
    # Against an old champion, a few corrections each night add up.
    is_gradual = bool(last_night and not is_mass_relabelling(Difference(last_night, tonight.snapshot)))
    added, new_labels = tonight.snapshot.rows[difference.added], difference.young_labels
    unknowable = (row for row, answer in (tonight.held_out_answers() if new_labels else ()) if answer in new_labels)
    return Review(
        suspicions=find_suspicions(difference, tonight.examples, may_be_relabelled=is_gradual),
        new_rows=[f"{row:016x}" for row in added["raw"][added["held_out"]].tolist()],
        rows_with_new_labels=[f"{row:016x}" for row in unknowable],
        is_replaced=len(added) == len(tonight.snapshot),
    )


def _read_rows(run_id: str, tonight: Callable[[], Snapshot]) -> _PastRows:
    if stored := read_artifact(run_id, SNAPSHOT):
        return _PastRows(Snapshot.parse(stored, f"The rows of the MLflow run {run_id}"))
    if (known := read_hashes(run_id, ROW_IDS)) is None:
        return _PastRows(None)
    survivors = tonight().only(np.isin(tonight().rows["raw"], known))
    is_telling = len(survivors) >= _LEAST_SHARE_SURVIVING * len(known)
    return _PastRows(_with_its_split(survivors, run_id) if is_telling else None, known)


def _with_its_split(survivors: Snapshot, run_id: str) -> Snapshot:
    """The rows that a run scored are those that it held out, unless it scored only some, or others."""
    config, scored = (read_artifact(run_id, name) for name in ("config.yaml", "eval/candidate.jsonl"))
    settings = yaml.safe_load(config) if config else {}
    ids = np.array([int(json.loads(line)["row_id"], 16) for line in (scored or b"").splitlines()], np.uint64)
    held_out, data = np.isin(ids, survivors.rows["raw"]), settings.get("data", {})
    has_other_split = any(data.get(key) for key in ("eval", "group_by", "split_by_date"))
    is_known = held_out.any() and not (has_other_split or settings.get("evaluate", {}).get("limit"))
    info = survivors.info.model_copy(update={"eval_fraction": data.get("eval_fraction") if is_known else None})
    return Snapshot(info, survivors.rows, survivors.cells).with_sides(np.isin(survivors.rows["raw"], ids))


def remember_review(tracker: Tracker, snapshot: Snapshot, review: Review, with_text: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        (snapshot if with_text else snapshot.without_text()).save(Path(scratch, SNAPSHOT))
        (review if with_text else review.without_text()).save(Path(scratch, _REVIEW))
        for name in (SNAPSHOT, _REVIEW):
            tracker.log_file(Path(scratch, name))


def remembered_review(tracker: Tracker) -> Review:
    """For a flow run that goes on with the data that it began with."""
    stored = read_artifact(tracker.run_id, _REVIEW)
    return Review.parse(stored, f"The MLflow run {tracker.run_id}") if stored else Review()
