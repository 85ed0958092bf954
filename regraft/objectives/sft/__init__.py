"""Supervised fine-tuning of a language model, on documents, on prompts with completions, or on chats."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from regraft.config.schema import Config
from regraft.config.schema.training import DataConfig
from regraft.data.detection import infer_task
from regraft.data.feedback import Taught, as_a_chat, as_a_document, by_templates
from regraft.data.formats import LAYOUT_COLUMNS, Layout
from regraft.data.references import REFERENCES
from regraft.data.row_ids import RowIds
from regraft.data.rows import PASSAGE, Fields, Row, RowError
from regraft.data.sources import DataFiles
from regraft.data.split import Reading
from regraft.data.stats import has_labels
from regraft.data.store import RowSet, TokenStore
from regraft.data.tokenize import Example
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.results import Outcomes
from regraft.images.marks import IMAGES, as_text_tokens
from regraft.inference.eval_model import EvalModel
from regraft.inference.prediction import predict
from regraft.lora.parents import Parents
from regraft.models.base import LM_HEAD, Base
from regraft.models.metadata import PromptFormat
from regraft.objectives.interface import DefaultMetrics, Objective, Preview, RowSizes, TokenCounts
from regraft.objectives.sft import evaluation, image_config, preparation, preview, serving
from regraft.system.jobs import ProgressEvent
from regraft.training.launch import TrainJob
from regraft.training.schedule import Defaults, Store

if TYPE_CHECKING:
    from torch import Tensor

    from regraft.forward.paths import ModelPath
    from regraft.inference.loading import LoadedModel
    from regraft.models.tokenizer import Tokenizer
    from regraft.runs.run import Run
    from regraft.serving.responding import Hosting, Responder
    from regraft.training.distributed import World
    from regraft.training.task import TrainingTask
    from regraft.training.trainable_model import TrainableModel

_FOR_TEXT = Defaults(wanted_steps=300, most_epochs=3, lr_share=1)
# Prose that is learnt by heart makes a model worse. Labels have to be.
_FOR_LABELS = Defaults(wanted_steps=700, most_epochs=5, lr_share=2)


class Supervised(Objective):
    """Another objective for a language model can subclass it, and keep its data, scoring and serving."""

    head = LM_HEAD
    writes_tokens = takes_images = True

    first_config = staticmethod(image_config.guess)
    prepare_set = staticmethod(preparation.prepare_set)
    check_references = staticmethod(evaluation.check_references)
    save_merged = staticmethod(serving.save_merged)
    predict = staticmethod(predict)
    write_mlflow_flavor = staticmethod(serving.write_mlflow_flavor)
    prepare_export = staticmethod(serving.prepare_export)

    def loss(self, path: ModelPath, examples: Sequence[Example], batch: Sequence[Example]) -> Callable[[], Tensor]:
        """One micro-batch's part of the step's loss, which is the mean over all label tokens of `batch`.

        It is called ahead of the step. Only the function that it returns may run the model.
        """
        summed, weight = path.stage(examples), 1 / sum(example.label_count for example in batch)
        return lambda: summed() * weight

    def training_task(self, trainable: TrainableModel, job: TrainJob, world: World) -> TrainingTask:
        from regraft.objectives.sft.training import LanguageModelTask

        return LanguageModelTask(trainable, TokenStore(job.data), job.plan, world, self.loss)

    def recognises_row(self, fields: Fields, data: DataConfig) -> bool:
        with suppress(RowError):
            return bool(infer_task(fields, data))
        return False

    def row_layout(self, config: Config, first_row: Row) -> Reading:
        return Layout(preparation.choose_format(config.task, config.data, first_row))

    def feedback_row(self, config: Config, like: Row | None, taught: Taught) -> Fields:
        data = config.data
        chosen = (
            preparation.choose_format(config.task, data, like) if like else preparation.stated_format(config.task, data)
        )
        task = chosen.task if chosen else "chat" if "messages" in taught.request else "completion"
        if task == "text":
            return as_a_document(taught, data.text or "{text}")
        if task == "chat" and not data.prompt:
            return as_a_chat(taught, data.system)
        return by_templates(taught, data.prompts or ["{prompt}"], data.completion or "{completion}")

    def layout_columns(self, has_templates: bool) -> str:
        return f"{PASSAGE}|{IMAGES}" + ("" if has_templates else f"|{REFERENCES}|{LAYOUT_COLUMNS}")

    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        preparation.DataBuilder(config, base, files, parents).write(out)

    def prepare_held_out(self, config: Config, files: DataFiles, model: EvalModel) -> RowSet:
        own = model.metadata.prompt_format if model.metadata and model.metadata.objective.head == self.head else None
        return preparation.prepare_held_out(config, files, model, own)

    def open_store(self, data: Path) -> Store:
        return TokenStore(data)

    def count_tokens(self, prepare_data: Callable[[], Path], row_ids: RowIds | None) -> TokenCounts:
        index = TokenStore(prepare_data()).index
        chosen = index if row_ids is None else index[np.isin(index["row"], row_ids)]
        return TokenCounts(int(chosen["length"].sum()), int(chosen["labels"].sum()))

    def preview(self, run: Run, tokenizer: Tokenizer, count: int) -> Preview:
        return preview.show(run.data, tokenizer, count)

    def defaults(self, data: Path) -> Defaults:
        return _FOR_LABELS if has_labels(TokenStore(data)) else _FOR_TEXT

    def row_sizes(self, job: TrainJob) -> RowSizes:
        index = TokenStore(job.data).index
        return RowSizes(int(index["length"].max()), 1, float(index["length"].mean()), float(index["labels"].mean()))

    def prepare_tokenizer(self, tokenizer: Tokenizer, prompt_format: PromptFormat) -> None:
        if prompt_format.chat_template:
            tokenizer.chat_template = prompt_format.chat_template

    def probe_rows(self, run: Run, count: int) -> list[list[int]]:
        store = TokenStore(run.data.folder)
        return [as_text_tokens(store[position].input_ids) for position in store.canonical_order()[:count]]

    def default_metrics(self, rows: RowSet) -> DefaultMetrics:
        own = rows.prompt_format
        return DefaultMetrics(
            ["loss"], ["perplexity" if own.task == "text" else "vqa_accuracy" if own.vision else "exact_match"]
        )

    def takes_shots(self, rows: RowSet) -> bool:
        return rows.prompt_format.task in ("completion", "chat")

    def check_eval_set(self, eval_set: EvalSet) -> None:
        evaluation.check_metrics(eval_set)
        evaluation.check_prompts(eval_set)

    def formats_for(self, model: EvalModel, eval_set: EvalSet, is_base: bool = False) -> dict[str, PromptFormat]:
        return evaluation.formats_for(model, eval_set)

    def score(
        self, loaded: LoadedModel, eval_job: EvalJob, share: int, shares: int
    ) -> Generator[ProgressEvent, None, Outcomes]:
        from regraft.objectives.sft.scoring import Scorer

        return Scorer(loaded, eval_job, share, shares).score()

    def layout_of(self, prompt_format: PromptFormat) -> Layout:
        return Layout(prompt_format)

    def stated_format(self, config: Config, model: EvalModel) -> PromptFormat | None:
        return preparation.stated_format(config.task, config.data)

    def responder(self, loaded: LoadedModel, hosting: Hosting) -> Responder:
        from regraft.objectives.sft.responding import responder

        return responder(loaded, hosting)
