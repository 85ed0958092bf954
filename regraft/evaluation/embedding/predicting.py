"""The command's side of `regraft predict` for an embedder: a text or a whole file, written to Parquet."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any, Literal

import pyarrow.parquet

from regraft.data.files import DataFile
from regraft.data.sources import find_files
from regraft.errors import InputError
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.jobs import run_with_progress
from regraft.home import home, user_path
from regraft.models.embedding_format import EmbeddingFormat
from regraft.objectives.embedding.evaluation import own_embedding_format
from regraft.objectives.interface import PredictRequest
from regraft.records import Record

log = logging.getLogger(__name__)

Role = Literal["query", "passage"]
STAMP = b"regraft"
"""The key in the file's metadata."""


class Stamp(Record):
    """Vectors can be compared only if their `model_version` is the same."""

    format_version: int = 1
    model_version: str
    name: str | None
    version: int | None
    run: str | None
    content: str
    role: Role
    similarity: str


class EmbeddingJob(Record):
    contestant: Contestant
    embedding: EmbeddingFormat
    stamp: Stamp
    dimensions: int | None
    text: str | None
    files: list[DataFile]
    out: Path = Path()


def predict(model: Contestant, request: PredictRequest) -> tuple[dict[str, Any], list[str]]:
    if request.dimensions == 0:
        raise InputError("--dimensions is 0, which leaves no vector. Raise it.")
    job = _plan_embedding(model, request)
    if request.out:
        written = embed_to_file(job, request.out)
        return written, ["Wrote {rows:,} {role} vectors of {model_version} to {out}.".format(**written)]
    rows = embed_to_rows(job)
    lines = [json.dumps(row if request.file else row["embedding"], ensure_ascii=False) for row in rows]
    return {"predictions": rows, **job.stamp.model_dump()}, lines


def _plan_embedding(model: Contestant, request: PredictRequest) -> EmbeddingJob:
    """Unless the request says otherwise, a text is a query and a file holds passages."""
    embedding, origin, registered = own_embedding_format(model), model.card and model.card.origin, request.registered_as
    if (dimensions := request.dimensions) and dimensions not in embedding.dimensions:
        log.warning("The model was not trained for vectors of %d dimensions. See embedding.dimensions.", dimensions)
    unregistered = origin.model_id if origin else model.content[:12]
    stamp = Stamp(
        model_version="{}/{}".format(*registered) if registered else unregistered,
        name=registered[0] if registered else origin and origin.name,
        version=registered and registered[1],
        run=origin and origin.model_id,
        content=model.content,
        role=request.role or ("passage" if request.file else "query"),
        similarity=embedding.similarity,
    )
    files = find_files(request.file, "corpus", "--file") if request.file else []
    return EmbeddingJob(
        contestant=model, embedding=embedding, stamp=stamp, dimensions=dimensions, text=request.text, files=files
    )


def embed_to_file(job: EmbeddingJob, out: Path) -> dict[str, Any]:
    out = user_path(out).resolve()
    _require_replaceable(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=out.parent, prefix=".regraft-")
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}. Name another place.") from None
    with scratch as folder:
        _embedded(job, Path(folder)).replace(out)
    return {"out": str(out), "rows": pyarrow.parquet.read_metadata(out).num_rows, **job.stamp.model_dump()}


def embed_to_rows(job: EmbeddingJob) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=home("cache")) as scratch:
        rows: list[dict[str, Any]] = pyarrow.parquet.read_table(_embedded(job, Path(scratch))).to_pylist()
    return rows


def _embedded(job: EmbeddingJob, scratch: Path) -> Path:
    out = scratch / "vectors.parquet"
    run_with_progress(
        "Embedding", "regraft.evaluation.embedding.writing:write_vectors", job.model_copy(update={"out": out})
    )
    return out


def _require_replaceable(out: Path) -> None:
    """Only a file of vectors that this command wrote is."""
    if out.suffix.lower() != ".parquet":
        raise InputError(f"--out {out} is to be a Parquet file. Name one that ends in .parquet.")
    try:
        is_free = not out.exists() or STAMP in (pyarrow.parquet.read_schema(out).metadata or {})
    except (OSError, pyarrow.ArrowException):
        is_free = False
    if not is_free:
        raise InputError(f"--out {out} exists and holds no vectors of regraft's. Name a new file, or delete it.")
