"""An embedder in use: its merged folder, its MLflow flavor, and `regraft predict`, which writes vectors to Parquet."""

from __future__ import annotations

import json
import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pyarrow.parquet

from regraft.data.readers import DataFile
from regraft.data.sources import find_files
from regraft.errors import InputError
from regraft.inference.eval_model import EvalModel
from regraft.merge.jobs import MergeJob
from regraft.models.base import read_shape
from regraft.models.metadata import PromptFormat
from regraft.models.sentence_transformers import EmbeddingFormat, read_sentence_files, write_sentence_files
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.embedding.embedding_tokenizer import embedding_format_of, save_format
from regraft.objectives.embedding.evaluation import own_embedding_format
from regraft.objectives.interface import PredictRequest
from regraft.records import Record
from regraft.registry.versions import MLMODEL, WEIGHTS, write_environment
from regraft.system.folders import home, user_path
from regraft.system.jobs import run_with_progress

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Role = Literal["query", "passage"]
STAMP = b"regraft"
"""The key in the file's metadata."""


def save_merged(model: Any, tokenizer: Tokenizer, job: MergeJob) -> None:
    from regraft.merge.merging import save_weights

    save_weights(model, job.out)
    width = model.config.get_text_config().hidden_size
    if embedding := embedding_format_of(job.adapter):
        save_format(embedding, tokenizer, width, job.out, job.base.trust_remote_code)
        return
    tokenizer.save_pretrained(job.out)
    if bases_own := read_sentence_files(job.base.folder):
        write_sentence_files(bases_own, width, uses_template=False, out=job.out)


def save_stated_format(prompt_format: PromptFormat, model: Path, trust_remote_code: bool) -> None:
    assert prompt_format.embedding
    width = read_shape(model, str(model), trust_remote_code).hidden_size or 0
    save_format(prompt_format.embedding, load_tokenizer(model, trust_remote_code), width, model, trust_remote_code)


def write_mlflow_flavor(model: Path, out: Path, trust_remote_code: bool) -> None:
    write_environment(out, "sentence-transformers")
    _describe_embedder().save(str(out / MLMODEL))


def _describe_embedder() -> Any:
    """A request's texts are passages, unless it has "prompt_name": "query"."""
    from mlflow import pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ParamSchema, ParamSpec, llm

    task, role = {"task": "llm/v1/embeddings"}, ParamSchema([ParamSpec("prompt_name", "string", "document")])
    signature = ModelSignature(llm.EMBEDDING_MODEL_INPUT_SCHEMA, llm.EMBEDDING_MODEL_OUTPUT_SCHEMA, role)
    described = Model(signature=signature, metadata=task)
    pyfunc.add_to_model(
        described, "mlflow.sentence_transformers", WEIGHTS, python_env="python_env.yaml", model_config=task
    )
    return described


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
    eval_model: EvalModel
    embedding: EmbeddingFormat
    stamp: Stamp
    dimensions: int | None
    texts: dict[str, str]
    """By their origins."""
    files: list[DataFile]
    out: Path = Path()


def predict(model: EvalModel, request: PredictRequest) -> tuple[dict[str, Any], list[str]]:
    if request.dimensions == 0:
        raise InputError("--dimensions is 0, which leaves no vector. Raise it.")
    job = _plan_embedding(model, request)
    if request.out:
        written = embed_to_file(job, request.out)
        return written, ["Wrote {rows:,} {role} vectors of {model_version} to {out}.".format(**written)]
    rows = embed_to_rows(job)
    lines = [json.dumps(row if request.file else row["embedding"], ensure_ascii=False) for row in rows]
    return {"predictions": rows, **job.stamp.model_dump()}, lines


def _plan_embedding(model: EvalModel, request: PredictRequest) -> EmbeddingJob:
    """Unless the request says otherwise, a text is a query and a file holds passages."""
    embedding, origin, registered = (
        own_embedding_format(model),
        model.metadata and model.metadata.origin,
        request.registered_as,
    )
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
        eval_model=model,
        embedding=embedding,
        stamp=stamp,
        dimensions=dimensions,
        texts=request.named_texts(),
        files=files,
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
        "Embedding", "regraft.objectives.embedding.search:write_vectors", job.model_copy(update={"out": out})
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
