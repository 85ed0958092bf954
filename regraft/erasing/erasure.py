"""Lists what holds some rows and, when told to, removes it. It can be run again at any point."""

import io
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from regraft.config.loading import load_config_without_training
from regraft.config.schema import TASK_SECTIONS, Config
from regraft.config.schema.types import valid_name
from regraft.data.erased import leaves
from regraft.data.image_rows import with_images
from regraft.data.readers import LINES, DataFile, read_rows, rows_of
from regraft.data.rows import Row, RowError, columns_in, look_up, plain_name
from regraft.data.snapshot import SNAPSHOT, Snapshot, count_answers
from regraft.erasing import copies, databases
from regraft.erasing.scrubbing import known_by
from regraft.erasing.subject import Subject
from regraft.errors import InputError, RegraftError, TransientError
from regraft.models.base import TRAINED_ROWS
from regraft.models.metadata import METADATA_FILE, TrainedRows, is_among
from regraft.objectives.registry import default_objective, resolve_objective, stated_objective
from regraft.records import Record
from regraft.registry.client import Registry
from regraft.registry.transfer import read_version_file
from regraft.registry.versions import WEIGHTS, Version
from regraft.runs.folder import RunFolder
from regraft.system.folders import home, if_cache_is_idle
from regraft.tracking import is_blank
from regraft.tracking.erasures import remember_erased
from regraft.tracking.records import StoredRun, stored_runs, stored_texts
from regraft.tracking.store import tracking_uri
from regraft.tracking.tracker import read_artifact

MOST_ROWS = 1000
_SQLITE = "sqlite:///"


class Erasure(Record):
    name: str
    rows: int
    erased: bool
    copies: list[dict[str, str]]
    caches: list[str]
    versions: list[int]
    """Those that were trained on the rows, themselves or through a parent."""
    cannot_remove: list[str]


def erase(name: str, source: str, for_real: bool) -> Erasure:
    runs = [] if is_blank() else stored_runs(valid_name(name))
    if not runs:
        raise InputError(f"MLflow at {tracking_uri()} has no run of '{name}'. Use the name in your config.")
    with if_cache_is_idle() if for_real else nullcontext(True) as is_idle:
        if not is_idle:
            raise TransientError("Another regraft command is at work, and may copy the rows again. Let it finish.")
        return _Eraser(name, runs, source).run(for_real)


class _Eraser:
    def __init__(self, name: str, runs: list[StoredRun], source: str) -> None:
        self._name, self._runs, self._registry = name, runs, Registry(name)
        stored = (read_artifact(run.id, "config.yaml") for run in runs if not run.is_a_trial)
        self._configs: list[dict[str, Any]] = [yaml.safe_load(text) for text in stored if text]
        config = _for_reading_rows(self._configs[0] if self._configs else {})
        self._rows = _read_rows(source, config)
        objective = resolve_objective(config, lambda: self._rows[0].fields)
        reading = objective.row_layout(config, self._rows[0]), _input_columns(config), self._answer_counts()
        self._barred = Subject(self._rows, *reading)
        self._subject = Subject([*self._rows, *objective.derived_rows(name, self._rows)], *reading)
        for ids, names in [known_by(one, self._subject) for one in copies.candidates_outcomes(name, runs)]:
            self._subject.include(ids, names)
        self._prefect = home() / "prefect" / "prefect.db"
        self._unreached: list[str] = []

    def run(self, for_real: bool) -> Erasure:
        name, subject = self._name, self._subject
        texts, caches = stored_texts(name, self._runs) + self._registry.stored_texts(), copies.caches()
        found = [
            *copies.on_this_disk(name, subject),
            *copies.in_mlflow(name, self._runs, texts, subject),
            *copies.in_prefect(self._prefect, subject),
            *self._in_mirrors(),
        ]
        versions = {number: (one, self._was_trained(one)) for number, one in self._registry.read().versions.items()}
        trained = [number for number, (_, was_trained) in versions.items() if was_trained]
        if for_real:
            self._remove([*found, *caches], trained)
        return Erasure(
            name=name,
            rows=len(self._rows),
            erased=for_real,
            copies=[{"kind": copy.kind, "where": copy.where} for copy in found],
            caches=[copy.where for copy in caches],
            versions=trained,
            cannot_remove=[*self._in_models(list(versions.values())), *self._unreached, *self._out_of_reach()],
        )

    def _remove(self, found: list[copies.Copy], trained: list[int]) -> None:
        """The rows are barred first, so that a run on another machine does not bring them back meanwhile."""
        remember_erased(self._name, self._barred.rows, self._barred.trained_hashes)
        for number in trained:
            self._registry.mark_as_trained_on_erased_rows(number)
        # Outcomes go last, so that after a kill they still tell which rows and names are theirs.
        for copy in sorted(found, key=lambda copy: copy.where.endswith(copies.OUTCOMES)):
            copy.remove()
        mlflows = [Path(tracking_uri().removeprefix(_SQLITE))] * tracking_uri().startswith(_SQLITE)
        for database in (path for path in [self._prefect, *mlflows] if path.is_file()):
            databases.rebuild(database)

    def _answer_counts(self) -> Counter[int]:
        """The most rows that had each answer on any night."""
        counts = Counter[int]()
        for stored in filter(None, (read_artifact(run.id, SNAPSHOT) for run in self._runs if not run.is_a_trial)):
            counts |= count_answers(Snapshot.parse(stored, f"A run of {self._name}").answers)
        return counts

    def _in_mirrors(self) -> Iterator[copies.Copy]:
        """One that is out of reach, as an old run's may be, does not hold up the rest."""
        for written in dict.fromkeys(filter(None, (config.get("storage") for config in self._configs))):
            try:
                storage = str(load_config_without_training([], {"storage": written}).storage)
                yield from copies.in_the_mirror(self._name, storage, self._subject)
            except RegraftError as error:
                self._unreached.append(f"What the mirror in {written} holds. {error}")

    def _was_trained(self, version: Version) -> bool | None:
        """A model's list has its parents' rows too. None if it has no list."""
        stored, wanted = read_version_file(version, f"{WEIGHTS}/{TRAINED_ROWS}"), self._subject.trained_hashes
        return bool(is_among(np.array(wanted, "<u8"), np.load(io.BytesIO(stored))).any()) if stored else None

    def _in_models(self, versions: list[tuple[Version, bool | None]]) -> Iterator[str]:
        runs = (RunFolder(root=root) for root in copies.run_folders(self._name))
        holders = [version.title for version, was_trained in versions if was_trained]
        holders += [run.root.name for run in runs if TrainedRows(run.adapter).has_any(self._subject.trained_hashes)]
        if holders:
            yield f"The weights of {', '.join(holders)}, and their exports and checkpoints. Only retraining forgets."
        for version, was_trained in versions:
            metadata = read_version_file(version, f"{WEIGHTS}/{METADATA_FILE}")
            texts = _examples_in(json.loads(metadata)) if metadata else ()
            if any(map(self._subject.is_quoted_in, texts)):
                yield f"The in-context examples in the files of {version.title}. Retrain it with others."
            if was_trained is None:
                yield f"Whatever {version.title} has learnt, since it does not say which rows it was trained on."

    def _out_of_reach(self) -> Iterator[str]:
        data = self._configs[0].get("data", {}) if self._configs else {}
        named = leaves([data.get(key) for key in ("train", "eval", "corpus")])
        sources = [text for text in named if not text.replace(".", "").isdecimal() and text != self._name]
        yield f"Your own data{' (' + ', '.join(sources) + ')' if sources else ''}. Delete the rows there."
        yield "A corpus's passages, and rows that stay in a URL, query or BEIR source: the next run copies those again."
        yield "Recent requests in the memory of a running 'regraft serve'. Restart it, and erase again."
        yield "The disks of other workers. Run this command on each that has a REGRAFT_HOME of its own."
        yield "What the server of a teacher or a judge keeps."
        if not tracking_uri().startswith(_SQLITE):
            yield "What the MLflow server's database and its backups keep of deleted records."
        if os.environ.get("PREFECT_API_URL"):
            yield "The logs on your Prefect server, whose warnings may quote a label."


def _examples_in(value: Any) -> Iterator[str]:
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from leaves(item) if key == "examples" else _examples_in(item)


def _for_reading_rows(stored: dict[str, Any]) -> Config:
    """Only the keys that say what a row holds, since the others may need variables that are not set here."""
    data = {
        key: stored.get("data", {}).get(key) for key in ("prompt", "completion", "text", "system", "encoding", "images")
    }
    sections = {
        name: {key: value for key, value in stored[name].items() if not key.endswith("_url")}
        for name in TASK_SECTIONS
        if name in stored
    }
    sections |= (
        {"distill": {"teacher": "unused"}} if any(map(stored.get("distill", {}).get, ("teacher", "context"))) else {}
    )
    return Config.model_validate({"task": stored.get("task"), "model": {"base": "unused"}, "data": data, **sections})


def _input_columns(config: Config) -> tuple[str, ...]:
    templates = config.data.prompts or filter(None, [config.data.text])
    return tuple(sorted({column for text in templates for column in columns_in(text)}))


def _read_rows(source: str, config: Config) -> list[Row]:
    """With templates, a row needs only the columns of its input, and a text file may have one input on each line."""
    inputs = _input_columns(config)
    rows: list[Row] = []
    for file in (stated_objective(config) or default_objective()).files_to_erase(config, source, inputs):
        if len(inputs) == 1 and file.suffix.startswith(".txt"):
            lines = read_rows(file.path, LINES, file.label, file.encoding)
            rows += (Row({inputs[0]: row.fields["text"]}, row.origin) for row in islice(lines, MOST_ROWS + 1))
        else:
            rows += islice(rows_of(_with_images(file, config)), MOST_ROWS + 1)
    if not 0 < len(rows) <= MOST_ROWS:
        raise InputError(f"{source} must have between 1 and {MOST_ROWS:,} rows. Erase a larger file in parts.")
    if (column := config.data.images) and plain_name(column) not in map(plain_name, rows[0].fields):
        raise InputError(f"{source} has no column '{column}'. A row is known by its images too, so add them.")
    return [_with_an_answer(row, columns_in(config.data.completion or "")) for row in rows]


def _with_images(file: DataFile, config: Config) -> DataFile:
    """A question is many rows', so only its image says which one is meant."""
    if not (stated_objective(config) or default_objective()).takes_images:
        return file
    return with_images(file, config.data.images, bool(config.data.all_templates))


def _with_an_answer(row: Row, columns: list[str]) -> Row:
    try:
        for column in columns:
            look_up(row.fields, column, "data.completion")
    except RowError:
        return Row(dict.fromkeys(columns, "-") | row.fields, row.origin)
    return row
