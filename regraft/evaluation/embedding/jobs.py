"""The flow's side of an embedder's work. Vectors, mined negatives and the baseline are cached by content."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import regraft
from regraft import folders
from regraft.data.embedding.passages import CORPUS, TRAINED, Passages
from regraft.data.eval_rows import RowSet
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.jobs import Sitting, run_with_progress, shares_for
from regraft.models.embedding_format import EmbeddingFormat
from regraft.models.machine import resolve_precision
from regraft.records import Record, StoredRecord, digest
from regraft.runs.run import Run

VECTORS, NEGATIVES, BASELINE = "vectors.f32", "negatives.npy", "bm25.json"


class CorpusVectors(Record):
    """One model's, in the order of the passages."""

    contestant: Contestant
    embedding: EmbeddingFormat
    folder: Path
    name: str

    @classmethod
    def for_sitting(cls, sitting: Sitting) -> "CorpusVectors":
        assert sitting.prompt_format.embedding
        embedding, folder = sitting.prompt_format.embedding, sitting.rows.path.parent
        return cls(contestant=sitting.contestant, embedding=embedding, folder=folder, name=CORPUS)

    @property
    def passages(self) -> Passages:
        return Passages(self.folder, self.name)

    @property
    def key(self) -> str:
        embedding = self.embedding if self.passages.has_queries else self.embedding.for_passages()
        return digest(
            regraft.__version__, self.contestant.content, self.contestant.dtype, embedding, self.passages.digest
        )

    def ensure(self) -> None:
        def build(out: Path) -> None:
            shares = shares_for([self.contestant])
            job = VectorJob(vectors=self, shares=len(shares), out=out / VECTORS)
            run_with_progress("Embedding", "regraft.evaluation.embedding.scoring:embed_corpus", job, shares)

        folders.cached("vectors", self.key, build)

    def open(self) -> NDArray[np.float32]:
        path = folders.cache_entry("vectors", self.key) / VECTORS
        return np.memmap(path, np.float32, mode="r").reshape(len(self.passages), -1)


class VectorJob(Record):
    vectors: CorpusVectors
    shares: int
    out: Path


class MiningJob(Record):
    vectors: CorpusVectors
    """Of the passages that training draws from, which lie beside its rows."""
    count: int
    margin: float
    rows_digest: str
    out: Path = Path()

    @property
    def key(self) -> str:
        return digest(self.vectors.key, self.vectors.embedding, self.count, self.margin, self.rows_digest)

    @property
    def file(self) -> Path:
        return folders.cache_entry("negatives", self.key) / NEGATIVES


class BaselineJob(Record):
    rows: Path
    limit: int | None
    out: Path


class Baseline(StoredRecord):
    metrics: dict[str, float]


def ensure_mined(job: MiningJob) -> bool:
    """Returns whether earlier negatives were reused."""

    def build(out: Path) -> None:
        job.vectors.ensure()
        run_with_progress(
            "Mining", "regraft.evaluation.embedding.mining:mine", job.model_copy(update={"out": out / NEGATIVES})
        )

    with folders.locked(job.file.parent):
        return folders.ensure(job.file.parent, job.key, build)


def bm25_baseline(rows: RowSet, limit: int | None) -> dict[str, float]:
    def build(out: Path) -> None:
        job = BaselineJob(rows=rows.path, limit=limit, out=out / BASELINE)
        run_with_progress("BM25", "regraft.evaluation.embedding.bm25:score_baseline", job)

    return Baseline.load(
        folders.cached("bm25", digest(regraft.__version__, rows.digest, limit), build) / BASELINE
    ).metrics


def mining_job(run: Run) -> MiningJob | None:
    settings, summary, base = run.config.embedding, run.data.summary, run.base
    if not (settings.mine_negatives and (embedding := summary.prompt_format.embedding)):
        return None
    miner = Contestant(
        title="the base",
        folder=base.folder,
        content=base.pin.revision,
        card=None,
        # The precision in which evaluation will load it, so that the two share the corpus's vectors.
        dtype=resolve_precision(run.plan.precision),
        trust_remote_code=base.trust_remote_code,
    )
    vectors = CorpusVectors(contestant=miner, embedding=embedding, folder=run.data.folder, name=TRAINED)
    count, margin = settings.mine_negatives, settings.mining_margin
    return MiningJob(vectors=vectors, count=count, margin=margin, rows_digest=summary.tokens_digest)
