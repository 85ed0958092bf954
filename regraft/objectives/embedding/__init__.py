"""Contrastive training of an embedder, on queries with their passages."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.config.schema import Config
from regraft.config.schema.training import DataConfig
from regraft.data.feedback import Taught, by_templates
from regraft.data.readers import DataFile, rows_of
from regraft.data.row_ids import rows_digest
from regraft.data.rows import Fields, Row
from regraft.data.sources import DataFiles
from regraft.data.stats import SUMMARY, DataSummary
from regraft.data.store import RowSet
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.results import Outcomes
from regraft.inference.eval_model import EvalModel
from regraft.lora.parents import Parents
from regraft.models.base import NO_HEAD, Base
from regraft.models.metadata import PromptFormat
from regraft.models.sentence_transformers import EmbeddingFormat, has_sentence_files, read_sentence_files
from regraft.objectives.embedding import evaluation, preparation, sampling, serving
from regraft.objectives.embedding.embedding_tokenizer import build_format_into, embedding_format_of
from regraft.objectives.embedding.layouts import (
    PairLayout,
    is_flag_embedding,
    is_for_an_embedder,
    layout_columns,
    shares_negatives,
)
from regraft.objectives.embedding.store import GroupStore
from regraft.objectives.interface import ColumnChoice, FirstConfig, Objective, RowSizes, Wording
from regraft.records import digest
from regraft.runs.identity import hashed
from regraft.system.jobs import ProgressEvent
from regraft.training.launch import TrainJob
from regraft.training.schedule import Defaults

if TYPE_CHECKING:
    from regraft.inference.loading import LoadedModel
    from regraft.models.tokenizer import Tokenizer
    from regraft.runs.run import Run
    from regraft.serving.responding import Hosting, Responder
    from regraft.training.distributed import World
    from regraft.training.task import TrainingTask
    from regraft.training.trainable_model import TrainableModel

REBUILD_THE_INDEX = (
    "This embedder's vectors cannot be compared with any other version's. "
    "Rebuild the index with it before it embeds any query."
)


class Embedding(Objective):
    head = NO_HEAD
    wording = Wording(
        changed_rows="Queries that moved most",
        prompt="Query",
        reference="Positive",
        answer_of="{}'s first result",
        library="sentence-transformers",
        notice=REBUILD_THE_INDEX,
    )
    has_token_loss = gives_answers = False
    caches_gradients = True
    sets_share_settings = False
    vllm_arguments = ("--runner", "pooling")
    adapter_serving_obstacle = "it is an embedder's, whose pooling and EOS token come with the whole model"

    prepare_set = staticmethod(preparation.prepare_set)
    preview = staticmethod(sampling.preview)
    save_merged = staticmethod(serving.save_merged)
    default_metrics = staticmethod(evaluation.default_metrics)
    check_eval_set = staticmethod(evaluation.check_eval_set)
    formats_for = staticmethod(evaluation.formats_for)
    save_format = staticmethod(serving.save_stated_format)
    predict = staticmethod(serving.predict)
    write_mlflow_flavor = staticmethod(serving.write_mlflow_flavor)

    def recognises_row(self, fields: Fields, data: DataConfig) -> bool:
        return is_for_an_embedder(fields)

    def recognises_model(self, folder: Path, writes_text: bool) -> bool:
        return not writes_text or has_sentence_files(folder)

    def first_config(self, file: DataFile, stated: ColumnChoice) -> FirstConfig:
        corpus = "corpus: documents.jsonl   # all that is searched; without it, the passages in the data"
        return FirstConfig("embedding", "sentence-transformers/all-MiniLM-L6-v2", states_task=True, hints=[corpus])

    def stated_settings(self, config: Config) -> dict[str, Any]:
        return config.embedding.stated()

    def run_identity(self, config: Config) -> list[object]:
        return [hashed(config.embedding, without=EmbeddingFormat.model_fields)]  # Those are in the prompt format.

    def training_rows(self, config: Config, files: DataFiles, digests: Mapping[str, str]) -> list[str | None]:
        # Where a file is batched apart from the others, it matters which rows it holds.
        apart = (
            one for one in files.train if not shares_negatives(one) or is_flag_embedding(next(rows_of(one)).fields)
        )
        train = digest(digests["data.train"], sorted((rows_digest([one]), shares_negatives(one)) for one in apart))
        return [train, digests.get("data.corpus")] if config.embedding.mine_negatives else [train]

    def row_layout(self, config: Config, first_row: Row) -> PairLayout:
        return PairLayout(config.data.first_prompt, config.data.completion)

    def feedback_row(self, config: Config, like: Row | None, taught: Taught) -> Fields:
        """The correction is the passage that the query should find."""
        return by_templates(taught, config.data.prompts or ["{query}"], config.data.completion or "{positive}")

    def layout_columns(self, has_templates: bool) -> str:
        return layout_columns(has_templates)

    def data_key(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> list[object]:
        """Without the keys that only training reads, so that runs which differ in them share their data."""
        read = config.embedding.model_dump(include={*EmbeddingFormat.model_fields, "example_length"})
        bases_own = embedding_format_of(base.folder) or read_sentence_files(base.folder)
        corpora = [file.digest for file in files.all_corpora]
        return [bool(files.corpus), corpora, [read, bool(config.embedding.mine_negatives), bases_own]]

    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        preparation.EmbeddingBuilder(config, base, files, parents).write(out)

    def prepare_held_out(self, config: Config, files: DataFiles, model: EvalModel) -> RowSet:
        return preparation.prepare_held_out(config.data, files, self.stated_format(config, model))

    def open_store(self, data: Path) -> GroupStore:
        return GroupStore(data)

    def check_trainable(self, config: Config, data: Path) -> None:
        preparation.check_trainable(config, GroupStore(data))

    def defaults(self, data: Path) -> Defaults:
        return Defaults(wanted_steps=300, most_epochs=3, lr_share=0.3)

    def extra_steps(self, run: Run) -> dict[str, Callable[[], bool]]:
        return {"mine_negatives": partial(evaluation.ensure_mined, job)} if (job := evaluation.mining_job(run)) else {}

    def training_settings(self, run: Run) -> dict[str, Any]:
        mining = evaluation.mining_job(run)
        return sampling.TrainingSettings(config=run.config.embedding, negatives=mining and mining.file).model_dump(
            mode="json"
        )

    def row_sizes(self, job: TrainJob) -> RowSizes:
        summary, texts = (
            DataSummary.load(job.data / SUMMARY),
            sampling.TrainingSettings(**job.settings).config.group_size + 1,
        )
        tokens = texts / 2 * summary.counts.train_tokens / summary.counts.train_sequences  # It counts two of them.
        return RowSizes(summary.max_length, texts, tokens, tokens)

    def training_task(self, trainable: TrainableModel, job: TrainJob, world: World) -> TrainingTask:
        from regraft.objectives.embedding.training import EmbedderTask

        return EmbedderTask(trainable, job, world)

    def prepare_tokenizer(self, tokenizer: Tokenizer, prompt_format: PromptFormat) -> None:
        assert prompt_format.embedding
        build_format_into(tokenizer, prompt_format.embedding)

    def probe_rows(self, run: Run, count: int) -> list[list[int]]:
        return [text.input_ids for row in sampling.first_rows(run, count // 2) for text in (row.query, row.passages[0])]

    def before_scoring(self, eval_job: EvalJob) -> None:
        if evaluation.is_a_search(eval_job.rows):
            evaluation.CorpusVectors.for_eval_job(eval_job).ensure()

    def score(
        self, loaded: LoadedModel, eval_job: EvalJob, share: int, shares: int
    ) -> Generator[ProgressEvent, None, Outcomes]:
        from regraft.objectives.embedding.search import score_embedder

        return score_embedder(loaded, eval_job, share, shares)

    def baseline(self, eval_set: EvalSet) -> dict[str, float] | None:
        if not evaluation.is_a_search(eval_set.rows):
            return None
        return {
            name: value
            for name, value in evaluation.bm25_baseline(eval_set.rows, eval_set.limit).items()
            if name in eval_set.metrics
        }

    def stated_format(self, config: Config, model: EvalModel) -> PromptFormat:
        return evaluation.as_prompt_format(evaluation.own_embedding_format(model, config))

    def responder(self, loaded: LoadedModel, hosting: Hosting) -> Responder:
        from regraft.objectives.embedding.responding import responder

        return responder(loaded)
