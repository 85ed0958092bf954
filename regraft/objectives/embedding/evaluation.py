"""The flow's side of scoring an embedder: its format and metrics, and cached vectors, hard negatives and BM25."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import regraft
from regraft.config.schema import Config
from regraft.config.schema.evaluation import DATA_TEMPLATE, OWN_TEMPLATE, metric_name
from regraft.config.schema.training import DataConfig
from regraft.data.store import RowSet
from regraft.errors import InputError
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.metrics.ranking import OF_RANKINGS
from regraft.evaluation.runner import shares_for
from regraft.inference.eval_model import EvalModel
from regraft.models.base import NO_HEAD
from regraft.models.metadata import PromptFormat
from regraft.models.sentence_transformers import EmbeddingFormat, has_sentence_files
from regraft.objectives.embedding.embedding_tokenizer import format_of_folder
from regraft.objectives.embedding.preparation import holds_scored_pairs, read_scored_pairs
from regraft.objectives.embedding.store import CORPUS, TRAINED, Passages
from regraft.objectives.interface import DefaultMetrics
from regraft.records import Record, StoredRecord, digest
from regraft.runs.run import Run
from regraft.system import folders
from regraft.system.hardware import resolve_precision
from regraft.system.jobs import run_with_progress

VECTORS, NEGATIVES, BASELINE = "vectors.f32", "negatives.npy", "bm25.json"


def own_embedding_format(model: EvalModel, config: Config | None = None) -> EmbeddingFormat:
    """The one that it was trained with, or else what its files say, under what `config` does."""
    trained = model.metadata and model.metadata.prompt_format.embedding
    return trained or format_of_folder(config, model.folder, model.tokenizer_folder, model.trust_remote_code)


def as_prompt_format(embedding: EmbeddingFormat) -> PromptFormat:
    return PromptFormat(task="embedding", embedding=embedding)


def formats_for(model: EvalModel, eval_set: EvalSet, is_base: bool = False) -> dict[str, PromptFormat]:
    model.require_head(NO_HEAD, model.objective if model.is_in_service else None)
    has_own = model.is_in_service or (model.metadata and model.metadata.prompt_format.embedding)
    usual = as_prompt_format(own_embedding_format(model)) if has_own else eval_set.rows.prompt_format
    published = _published_format(model, usual) if is_base else None
    return {OWN_TEMPLATE if model.metadata else DATA_TEMPLATE: usual} | ({"own": published} if published else {})


def _published_format(model: EvalModel, asked: PromptFormat) -> PromptFormat | None:
    """An embedder's own, where it differs. In another one it could be beaten by a model that is worse."""
    if not (asked.embedding and has_sentence_files(model.folder)):
        return None
    own = own_embedding_format(model)
    limit = min(own.max_length, max(asked.embedding.max_length, DataConfig().max_length))
    own = own.model_copy(update={"max_length": limit, "dimensions": asked.embedding.dimensions})
    return as_prompt_format(own) if own != asked.embedding else None


def default_metrics(rows: RowSet) -> DefaultMetrics:
    """The loss falls when scores merely spread out, so by default the gate looks at the order."""
    if holds_scored_pairs(rows.path):
        return DefaultMetrics([], ["spearman"], gate="spearman")
    return DefaultMetrics(["loss"], list(OF_RANKINGS), gate="ndcg_at_10")


def is_a_search(rows: RowSet) -> bool:
    return bool(rows.path.stat().st_size) and not holds_scored_pairs(rows.path)


def check_eval_set(eval_set: EvalSet) -> None:
    usual = default_metrics(eval_set.rows).usual
    kind, fitting = ("scored pairs", usual) if usual == ["spearman"] else ("an embedder's queries", [*usual, "loss"])
    if misfit := next((name for name in eval_set.metrics if name not in fitting), None):
        raise InputError(
            f"{eval_set.section}: {metric_name(misfit)} cannot be measured on {kind}. "
            f"In the metrics and in the gate, choose from: {', '.join(fitting)}."
        )
    if len({pair.score for _, pair in read_scored_pairs(eval_set.rows.path, eval_set.limit)}) == 1:
        raise InputError(f"{eval_set.section}: all pairs have the same score. To search with them, remove that column.")
    if eval_set.templates or eval_set.labels:
        raise InputError("evaluate.templates and evaluate.labels have no effect on an embedder. Remove them.")


class CorpusVectors(Record):
    """One model's, in the order of the passages."""

    eval_model: EvalModel
    embedding: EmbeddingFormat
    folder: Path
    name: str

    @classmethod
    def for_eval_job(cls, eval_job: EvalJob) -> "CorpusVectors":
        assert eval_job.prompt_format.embedding
        embedding, folder = eval_job.prompt_format.embedding, eval_job.rows.path.parent
        return cls(eval_model=eval_job.eval_model, embedding=embedding, folder=folder, name=CORPUS)

    @property
    def passages(self) -> Passages:
        return Passages(self.folder, self.name)

    @property
    def key(self) -> str:
        embedding = self.embedding if self.passages.has_queries else self.embedding.for_passages()
        return digest(
            regraft.__version__, self.eval_model.content, self.eval_model.dtype, embedding, self.passages.digest
        )

    def ensure(self) -> None:
        def build(out: Path) -> None:
            shares = shares_for([self.eval_model])
            job = VectorJob(vectors=self, shares=len(shares), out=out / VECTORS)
            run_with_progress("Embedding", "regraft.objectives.embedding.search:embed_corpus", job, shares)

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
            "Mining", "regraft.objectives.embedding.search:mine", job.model_copy(update={"out": out / NEGATIVES})
        )

    with folders.locked(job.file.parent):
        return folders.ensure(job.file.parent, job.key, build)


def bm25_baseline(rows: RowSet, limit: int | None) -> dict[str, float]:
    def build(out: Path) -> None:
        job = BaselineJob(rows=rows.path, limit=limit, out=out / BASELINE)
        run_with_progress("BM25", "regraft.objectives.embedding.search:score_baseline", job)

    return Baseline.load(
        folders.cached("bm25", digest(regraft.__version__, rows.digest, limit), build) / BASELINE
    ).metrics


def mining_job(run: Run) -> MiningJob | None:
    settings, summary, base = run.config.embedding, run.data.summary, run.base
    if not (settings.mine_negatives and (embedding := summary.prompt_format.embedding)):
        return None
    miner = EvalModel(
        title="the base",
        folder=base.folder,
        content=base.pin.revision,
        metadata=None,
        # The precision in which evaluation will load it, so that the two share the corpus's vectors.
        dtype=resolve_precision(run.plan.precision),
        trust_remote_code=base.trust_remote_code,
    )
    vectors = CorpusVectors(eval_model=miner, embedding=embedding, folder=run.data.folder, name=TRAINED)
    count, margin = settings.mine_negatives, settings.mining_margin
    return MiningJob(vectors=vectors, count=count, margin=margin, rows_digest=summary.tokens_digest)
