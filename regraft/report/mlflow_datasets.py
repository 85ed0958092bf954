"""A run's data as MLflow's inputs: each source with its digest and size, and the rows that it is scored on."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from regraft.config.schema.types import Paths, Query, Source, Sources, TracesSource
from regraft.data.readers import DataFile
from regraft.data.row_ids import distinct_rows
from regraft.data.sources import DataFiles, listed
from regraft.records import digest
from regraft.redaction import redact
from regraft.runs.run import Run
from regraft.tracking.tracker import DatasetRecord

_DIGEST, _LONGEST_NAME, _LONGEST_SOURCE = 12, 200, 5000


def datasets_of(run: Run, files: DataFiles) -> Iterator[DatasetRecord]:
    data, sets = run.config.data, run.config.evaluate.sets
    yield from (training := list(_by_source(data.train, files.train, "training")))
    held_out = list(_by_source(data.eval, files.held_out, "evaluation"))
    name, own_digest = scored_rows(run)
    size = {"num_rows": run.data.summary.counts.eval_rows}
    yield (held_out or training)[0]._replace(name=name, digest=own_digest, context="evaluation", profile=size)
    yield from held_out
    for (name, settings), own in zip(sets.items(), files.sets.values(), strict=True):
        yield from _by_source(settings.path, own, f"set {name}")


def scored_rows(run: Run) -> tuple[str, str]:
    """The name and the digest of the data set that its main scores are on."""
    return "held-out rows", run.eval_sets[0].rows.digest[:_DIGEST]


def _by_source(sources: Sources | Paths | None, files: list[DataFile], context: str) -> Iterator[DatasetRecord]:
    for entry, source in enumerate(listed(sources)):
        if own := [file for file in files if file.entry == entry]:
            name, kind, place = _described(source)
            size = {"num_rows": len(distinct_rows(own)), "bytes": sum(file.path.stat().st_size for file in own)}
            content = digest([file.digest for file in own])[:_DIGEST]
            address = {"url" if kind == "http" else "uri": redact(place)[:_LONGEST_SOURCE]}
            yield DatasetRecord(name[:_LONGEST_NAME], content, context, kind, address, size)


def _described(source: Source | Query | TracesSource) -> tuple[str, str, str]:
    """Its name, its kind in MLflow's words, and where it is. A URL's query and a database's user may be secret."""
    if isinstance(source, TracesSource):
        return f"traces of {source.traces}", "external", source.traces
    if isinstance(source, Query):
        return "SQL query", "external", _without_secrets(source.url)
    scheme = source.path.partition("://")[0] if "://" in source.path else ""
    path = f"{scheme}://{_without_secrets(source.path)}" if scheme else source.path
    kind = {"": "local", "file": "local", "https": "http"}.get(scheme, scheme)
    return PurePosixPath(path).name or "data", kind, path


def _without_secrets(url: str) -> str:
    """What stands between its login and its query. A password may hold a `?`, and a query an `@`."""
    return redact(url).partition("://")[2].partition("?")[0].rpartition("@")[2]
