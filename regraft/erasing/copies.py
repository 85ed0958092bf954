"""Finds the copies of a subject's rows: on this disk, in MLflow, in Prefect's database and in the mirror."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from regraft.erasing import databases
from regraft.erasing.scrubbing import scrubbed_text, scrubber_for
from regraft.erasing.subject import Subject
from regraft.errors import InputError
from regraft.models.metadata import TrainedRows
from regraft.records import write_atomically
from regraft.registry.client import Registry
from regraft.runs.folder import REPLIES, RunFolder
from regraft.runs.mirror import MirroredRun
from regraft.system import folders
from regraft.system.folders import MANIFEST, Manifest, home
from regraft.system.remote_storage import Remote
from regraft.tracking.artifacts import Artifacts
from regraft.tracking.logged_models import logged_models
from regraft.tracking.records import StoredRun, StoredText
from regraft.tracking.traces import Traces

_OF_A_MODEL = re.compile(r"^(models/[^/]+/)?\.?(merged|model|adapter|initial|checkpoints|components|code|sending)[./]")
"""A version is known by the checksums of these files, so they cannot change."""
OUTCOMES = "candidate.jsonl"
_CACHES_WITHOUT_ROWS = ("versions", "adapters", "merged", "gguf", "dequantized", "compiled")


@dataclass(frozen=True)
class Copy:
    kind: str
    where: str
    remove: Callable[[], object]


@dataclass(frozen=True)
class _Files:
    """A folder on this disk, or an MLflow run's artifacts."""

    title: str
    names: list[str]
    read: Callable[[str], bytes]
    write: Callable[[str, bytes], object]

    def copies(self, kind: str, subject: Subject) -> Iterator[Copy]:
        for name in (name for name in self.names if not _OF_A_MODEL.search(name)):
            if (scrub := scrubber_for(name)) and (clean := scrub(self.read(name), subject)) is not None:
                yield Copy(kind, f"{self.title}/{name}", partial(self._replace, name, clean))

    def _replace(self, name: str, content: bytes) -> None:
        """A published folder stays intact, so that no later night takes its run for damaged."""
        self.write(name, content)
        for folder in (one.removesuffix(MANIFEST) for one in self.names if PurePosixPath(one).name == MANIFEST):
            if name.startswith(folder):
                listed = Manifest.parse(self.read(folder + MANIFEST), self.title)
                files = listed.files | {name.removeprefix(folder): hashlib.sha256(content).hexdigest()}
                self.write(folder + MANIFEST, listed.model_copy(update={"files": files}).model_dump_json().encode())


def run_folders(name: str) -> list[Path]:
    return sorted(path for path in home("runs").iterdir() if _is_named_for(name, path.name))


def _is_named_for(name: str, folder: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{12}}", folder))


def candidates_outcomes(name: str, runs: list[StoredRun]) -> Iterator[bytes]:
    for root in [*run_folders(name), home("evaluations")]:
        yield from (path.read_bytes() for path in root.rglob(OUTCOMES))
    for run in runs:
        yield from (run.artifacts.read(file) for file in run.artifacts.files() if file.endswith(OUTCOMES))


def on_this_disk(name: str, subject: Subject) -> Iterator[Copy]:
    """`regraft evaluate` keeps its results under no name, so all of those are searched."""
    runs, kinds = run_folders(name), (f"{name}-tune", f"{name}-sweep")
    searches = [path for path in home("searches").iterdir() if any(_is_named_for(one, path.name) for one in kinds)]
    for root in [*runs, *searches, *sorted(home("evaluations").glob("*/")), home() / REPLIES / name]:
        names = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
        read, write = partial(_read_file, root), partial(_write_file, root)
        yield from _Files(str(root), names, read, write).copies("file", subject)
    for run in (RunFolder(root=root) for root in runs):
        if run.probe_rows.is_file() and TrainedRows(run.adapter).has_any(subject.trained_hashes):
            yield Copy("file", str(run.probe_rows), run.probe_rows.unlink)


def caches() -> list[Copy]:
    """All that can hold rows. Tokens, vectors and downloads cannot all be searched, and any can be made again."""
    kinds = (path for path in home("cache").iterdir() if path.is_dir() and path.name not in _CACHES_WITHOUT_ROWS)
    return [Copy("cache", str(path), partial(folders.discard, path)) for path in sorted(kinds) if any(path.iterdir())]


def in_mlflow(name: str, runs: list[StoredRun], texts: list[StoredText], subject: Subject) -> Iterator[Copy]:
    owners = {f"runs:/{run.id}": run.artifacts for run in runs}
    owners |= {f"models:/{model.model_id}": Artifacts(model.artifact_location) for model in logged_models(name)}
    for version in Registry(name).read().versions.values():  # A search leaves out a logged model that was deleted.
        if version.logged_model:
            owners[f"models:/{version.logged_model}"] = Artifacts(version.source)
    for title, own in owners.items():
        yield from _Files(title, list(own.files()), own.read, own.write).copies("artifact", subject)
    for stored in texts:
        if (clean := scrubbed_text(stored.text, subject)) != stored.text:
            yield Copy("tag", stored.where, partial(stored.replace, clean))
    traces = Traces(name)
    for trace_id, *content in traces.contents():
        if subject.is_in_a_trace(*content):
            yield Copy("trace", trace_id, partial(traces.delete, [trace_id]))


def in_prefect(database: Path, subject: Subject) -> Iterator[Copy]:
    if database.is_file() and (quotes := databases.prefects_quotes(database, subject)):
        yield Copy("database", str(database), partial(databases.replace_quotes, database, quotes))


def in_the_mirror(name: str, storage: str, subject: Subject) -> Iterator[Copy]:
    """The prepared data of runs that have not finished goes whole, like a cache. A teacher's other replies stay."""
    if not (runs := (store := Remote.open(storage, "storage")).children()):
        raise InputError("Nothing is there. If it has moved, delete its runs' data/ folders by hand.")
    for root in runs:
        if _is_named_for(name, root.name) and (data := MirroredRun(root).data).files():
            yield Copy("mirror", str(data), data.delete)
    replies = store / REPLIES / name
    read, write = (lambda file: (replies / file).read() or b""), lambda file, content: (replies / file).write(content)
    yield from _Files(str(replies), sorted(replies.files()), read, write).copies("mirror", subject)


def _read_file(root: Path, name: str) -> bytes:
    return (root / name).read_bytes()


def _write_file(root: Path, name: str, content: bytes) -> None:
    write_atomically(root / name, content)
