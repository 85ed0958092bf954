"""Embeds the rows of any data file into a Parquet file, a block at a time. The child's side."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, islice

import pyarrow
import pyarrow.parquet

from regraft.data.embedding.beir import passage_of
from regraft.data.embedding.layouts import Text, query_of
from regraft.data.files import rows_of, unchanged
from regraft.data.rows import Row
from regraft.data.templates import as_text
from regraft.errors import InputError
from regraft.evaluation.embedding.embedder import Embedder
from regraft.evaluation.embedding.predicting import STAMP, EmbeddingJob
from regraft.evaluation.jobs import Advance
from regraft.evaluation.loaded import LoadedModel
from regraft.models.base import NO_HEAD

_ROWS_AT_ONCE = 1024


def write_vectors(job: EmbeddingJob) -> Iterator[Advance]:
    total = sum(1 for _ in _texts(job))  # Also finds a bad row before any work is done.
    if not total:
        raise InputError("--file has no rows. Give one text on each line.")
    embedder, texts, writer = Embedder(LoadedModel(job.contestant, NO_HEAD), job.embedding), _texts(job), None
    with unchanged(job.files), ExitStack() as closing:
        for done in range(0, total, _ROWS_AT_ONCE):
            table = _table(list(islice(texts, _ROWS_AT_ONCE)), embedder, job)
            writer = writer or closing.enter_context(pyarrow.parquet.ParquetWriter(job.out, table.schema))
            writer.write_table(table)
            yield Advance(done=done + len(table), total=total, note="texts")


def _texts(job: EmbeddingJob) -> Iterator[tuple[str, Text]]:
    """Each with its row's id, or else its number from 0."""
    rows = (row for file in job.files for row in rows_of(file)) if job.files else [Row({"text": job.text}, "TEXT")]
    for number, row in zip(count(), rows):
        text = query_of(row) if job.stamp.role == "query" else Text(passage_of(row))
        if not (text.words.strip() or job.files):
            raise row.error("the text is empty. Give one")
        yield as_text(row.fields.get("_id", row.fields.get("id", number))), text


def _table(rows: list[tuple[str, Text]], embedder: Embedder, job: EmbeddingJob) -> pyarrow.Table:
    names, texts = zip(*rows, strict=True)
    vectors = embedder.as_served(texts, job.stamp.role == "query", job.dimensions).cpu().numpy()
    if job.dimensions and job.dimensions > vectors.shape[1]:
        raise InputError(f"--dimensions: the model's vectors have only {vectors.shape[1]}. Ask for fewer.")
    columns = {
        "id": names,
        "text": [text.words for text in texts],
        "embedding": pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
        "model_version": [job.stamp.model_version] * len(rows),
    }
    return pyarrow.table(columns, metadata={STAMP: job.stamp.model_dump_json()})
