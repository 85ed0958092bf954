"""Contrastive training of an embedder, on queries with their passages."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.config.schema import Config, DataConfig
from regraft.data.census import rows_digest
from regraft.data.embedding.building import EmbeddingBuilder
from regraft.data.embedding.checks import check_trainable
from regraft.data.embedding.drawing import TrainingSettings
from regraft.data.embedding.formats import embedding_format_of
from regraft.data.embedding.groups import GroupStore
from regraft.data.embedding.layouts import PairLayout, is_flag_embedding, is_for_an_embedder, shares_negatives
from regraft.data.embedding.sets import prepare_held_out, prepare_set
from regraft.data.eval_rows import RowSet
from regraft.data.files import DataFile, rows_of
from regraft.data.rows import Fields, Row
from regraft.data.sources import DataFiles
from regraft.data.summary import SUMMARY, DataSummary
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.embedding.jobs import CorpusVectors, bm25_baseline, ensure_mined, mining_job
from regraft.evaluation.embedding.predicting import predict
from regraft.evaluation.exams import Exam
from regraft.evaluation.jobs import Advance, Sitting
from regraft.evaluation.outcomes import Outcomes
from regraft.models.base import NO_HEAD, Base
from regraft.models.card import PromptFormat
from regraft.models.embedding_format import EmbeddingFormat
from regraft.models.framing import frame
from regraft.models.parents import Parents
from regraft.models.sentence_files import has_sentence_files, read_sentence_files
from regraft.objectives.embedding.evaluation import (
    as_prompt_format,
    check_exam,
    default_metrics,
    formats_for,
    is_a_search,
    own_embedding_format,
)
from regraft.objectives.embedding.preview import first_rows, preview
from regraft.objectives.embedding.serving import save_merged, save_stated_format, write_mlflow_flavor
from regraft.objectives.interface import FirstConfig, Objective, RowSizes, Wording
from regraft.records import digest
from regraft.runs.identity import hashed
from regraft.training.defaults import Defaults
from regraft.training.launch import TrainJob

if TYPE_CHECKING:
    from regraft.evaluation.loaded import LoadedModel
    from regraft.models.tokenizer import Tokenizer
    from regraft.runs.run import Run
    from regraft.training.task import TrainingTask
    from regraft.training.trainee import Trainee
    from regraft.training.world import World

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
    has_token_loss = False
    caches_gradients = True
    sets_share_settings = False
    vllm_arguments = ("--runner", "pooling")
    adapter_serving_obstacle = "it is an embedder's, whose pooling and stop token come with the whole model"

    prepare_set = staticmethod(prepare_set)
    preview = staticmethod(preview)
    save_merged = staticmethod(save_merged)
    default_metrics = staticmethod(default_metrics)
    check_exam = staticmethod(check_exam)
    formats_for = staticmethod(formats_for)
    save_format = staticmethod(save_stated_format)
    predict = staticmethod(predict)
    write_mlflow_flavor = staticmethod(write_mlflow_flavor)

    def recognises_row(self, fields: Fields, data: DataConfig) -> bool:
        return is_for_an_embedder(fields)

    def recognises_model(self, folder: Path, writes_text: bool) -> bool:
        return not writes_text or has_sentence_files(folder)

    def first_config(self, file: DataFile) -> FirstConfig:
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
        return PairLayout(config.data.prompt, config.data.completion)

    def data_key(self, config: Config, base: Base, files: DataFiles) -> list[object]:
        """Without the keys that only training reads, so that runs which differ in them share their data."""
        read = config.embedding.model_dump(include={*EmbeddingFormat.model_fields, "example_length"})
        bases_own = embedding_format_of(base.folder) or read_sentence_files(base.folder)
        corpora = [file.digest for file in files.all_corpora]
        return [bool(files.corpus), corpora, [read, bool(config.embedding.mine_negatives), bases_own]]

    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        EmbeddingBuilder(config, base, files, parents).write(out)

    def prepare_held_out(self, config: Config, files: DataFiles, model: Contestant) -> RowSet:
        return prepare_held_out(config.data, files, self.stated_format(config, model))

    def open_store(self, data: Path) -> GroupStore:
        return GroupStore(data)

    def check_trainable(self, config: Config, data: Path) -> None:
        check_trainable(config, GroupStore(data))

    def defaults(self, data: Path) -> Defaults:
        return Defaults(wanted_steps=300, most_epochs=3, lr_share=0.3)

    def extra_steps(self, run: Run) -> dict[str, Callable[[], bool]]:
        return {"mine_negatives": partial(ensure_mined, job)} if (job := mining_job(run)) else {}

    def training_settings(self, run: Run) -> dict[str, Any]:
        mining = mining_job(run)
        return TrainingSettings(config=run.config.embedding, negatives=mining and mining.file).model_dump(mode="json")

    def row_sizes(self, job: TrainJob) -> RowSizes:
        summary, texts = DataSummary.load(job.data / SUMMARY), TrainingSettings(**job.settings).config.group_size + 1
        tokens = texts / 2 * summary.counts.train_tokens / summary.counts.train_sequences  # It counts two of them.
        return RowSizes(summary.max_length, texts, tokens, tokens)

    def training_task(self, trainee: Trainee, job: TrainJob, world: World) -> TrainingTask:
        from regraft.training.embedder import EmbedderTask

        return EmbedderTask(trainee, job, world)

    def prepare_tokenizer(self, tokenizer: Tokenizer, prompt_format: PromptFormat) -> None:
        assert prompt_format.embedding
        frame(tokenizer, prompt_format.embedding)

    def probe_rows(self, run: Run, count: int) -> list[list[int]]:
        return [text.input_ids for row in first_rows(run, count // 2) for text in (row.query, row.passages[0])]

    def before_scoring(self, sitting: Sitting) -> None:
        if is_a_search(sitting.rows):
            CorpusVectors.for_sitting(sitting).ensure()

    def score(
        self, loaded: LoadedModel, sitting: Sitting, share: int, shares: int
    ) -> Generator[Advance, None, Outcomes]:
        from regraft.evaluation.embedding.scoring import score_embedder

        return score_embedder(loaded, sitting, share, shares)

    def baseline(self, exam: Exam) -> dict[str, float] | None:
        if not is_a_search(exam.rows):
            return None
        return {name: value for name, value in bm25_baseline(exam.rows, exam.limit).items() if name in exam.metrics}

    def stated_format(self, config: Config, model: Contestant) -> PromptFormat:
        return as_prompt_format(own_embedding_format(model, config))
