"""Which format an embedder is scored in, and which metrics fit its rows."""

from regraft.config.judging import DATA_TEMPLATE, OWN_TEMPLATE, metric_name
from regraft.config.schema import Config, DataConfig
from regraft.data.embedding.formats import format_of_folder
from regraft.data.embedding.held_out import holds_scored_pairs, read_scored_pairs
from regraft.data.eval_rows import RowSet
from regraft.errors import InputError
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.embedding.metrics import OF_RANKINGS
from regraft.evaluation.exams import Exam
from regraft.models.base import NO_HEAD
from regraft.models.card import PromptFormat
from regraft.models.embedding_format import EmbeddingFormat
from regraft.models.sentence_files import has_sentence_files
from regraft.objectives.interface import DefaultMetrics


def own_embedding_format(model: Contestant, config: Config | None = None) -> EmbeddingFormat:
    """The one that it was trained with, or else what its files say, under what `config` does."""
    trained = model.card and model.card.prompt_format.embedding
    return trained or format_of_folder(config, model.folder, model.tokenizer_folder, model.trust_remote_code)


def as_prompt_format(embedding: EmbeddingFormat) -> PromptFormat:
    return PromptFormat(task="embedding", embedding=embedding)


def formats_for(model: Contestant, exam: Exam, is_base: bool = False) -> dict[str, PromptFormat]:
    model.require_head(NO_HEAD, model.objective if model.is_in_service else None)
    has_own = model.is_in_service or (model.card and model.card.prompt_format.embedding)
    usual = as_prompt_format(own_embedding_format(model)) if has_own else exam.rows.prompt_format
    published = _published_format(model, usual) if is_base else None
    return {OWN_TEMPLATE if model.card else DATA_TEMPLATE: usual} | ({"own": published} if published else {})


def _published_format(model: Contestant, asked: PromptFormat) -> PromptFormat | None:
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


def check_exam(exam: Exam) -> None:
    usual = default_metrics(exam.rows).usual
    kind, fitting = ("scored pairs", usual) if usual == ["spearman"] else ("an embedder's queries", [*usual, "loss"])
    if misfit := next((name for name in exam.metrics if name not in fitting), None):
        raise InputError(
            f"{exam.section}: {metric_name(misfit)} cannot be measured on {kind}. "
            f"In the metrics and in the gate, choose from: {', '.join(fitting)}."
        )
    if len({pair.score for _, pair in read_scored_pairs(exam.rows.path, exam.limit)}) == 1:
        raise InputError(f"{exam.section}: all pairs have the same score. To search with them, remove that column.")
    if exam.templates or exam.labels:
        raise InputError("evaluate.templates and evaluate.labels have no effect on an embedder. Remove them.")
