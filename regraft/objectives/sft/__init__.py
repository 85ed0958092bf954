"""Supervised fine-tuning of a language model, on documents, on prompts with completions, or on chats."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.config.schema import Config, DataConfig
from regraft.data.building import DataBuilder
from regraft.data.eval_rows import RowSet
from regraft.data.examples import Example
from regraft.data.formatting import choose_format, stated_format
from regraft.data.guessing import guess
from regraft.data.layouts import Layout, infer_task
from regraft.data.profile import has_labels
from regraft.data.rows import Fields, Row, RowError
from regraft.data.sets import prepare_held_out, prepare_set
from regraft.data.sources import DataFiles
from regraft.data.store import TokenStore
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.exams import Exam
from regraft.evaluation.jobs import Advance, Sitting
from regraft.evaluation.outcomes import Outcomes
from regraft.evaluation.predicting import predict
from regraft.models.base import LM_HEAD, Base
from regraft.models.card import PromptFormat
from regraft.models.parents import Parents
from regraft.objectives.interface import DefaultMetrics, Objective, Preview, RowSizes
from regraft.objectives.sft.evaluation import check_metrics, check_prompts, check_references, formats_for
from regraft.objectives.sft.preview import preview
from regraft.objectives.sft.serving import prepare_export, save_merged, write_mlflow_flavor
from regraft.training.defaults import Defaults
from regraft.training.launch import TrainJob

if TYPE_CHECKING:
    from torch import Tensor

    from regraft.evaluation.loaded import LoadedModel
    from regraft.models.tokenizer import Tokenizer
    from regraft.packing.paths import ModelPath
    from regraft.runs.run import Run
    from regraft.training.task import TrainingTask
    from regraft.training.trainee import Trainee
    from regraft.training.world import World

_FOR_TEXT = Defaults(wanted_steps=300, most_epochs=3, lr_share=1)
# Prose that is learnt by heart makes a model worse. Labels have to be.
_FOR_LABELS = Defaults(wanted_steps=700, most_epochs=5, lr_share=2)


class Supervised(Objective):
    """Another objective for a language model can subclass it, and keep its data, scoring and serving."""

    head = LM_HEAD

    first_config = staticmethod(guess)
    prepare_set = staticmethod(prepare_set)
    check_references = staticmethod(check_references)
    save_merged = staticmethod(save_merged)
    predict = staticmethod(predict)
    write_mlflow_flavor = staticmethod(write_mlflow_flavor)
    prepare_export = staticmethod(prepare_export)

    def loss(self, path: ModelPath, examples: Sequence[Example], batch: Sequence[Example]) -> Callable[[], Tensor]:
        """One micro-batch's part of the step's loss, which is the mean over all label tokens of `batch`.

        It is called ahead of the step, in another thread. Only the function that it returns may run the model.
        """
        summed, weight = path.stage(examples), 1 / sum(example.label_count for example in batch)
        return lambda: summed() * weight

    def training_task(self, trainee: Trainee, job: TrainJob, world: World) -> TrainingTask:
        from regraft.training.language_model import LanguageModelTask

        return LanguageModelTask(trainee, TokenStore(job.data), job.plan, world, self.loss)

    def recognises_row(self, fields: Fields, data: DataConfig) -> bool:
        with suppress(RowError):
            return bool(infer_task(fields, data))
        return False

    def row_layout(self, config: Config, first_row: Row) -> Layout:
        return Layout(choose_format(config.task, config.data, first_row))

    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        DataBuilder(config, base, files, parents).write(out)

    def prepare_held_out(self, config: Config, files: DataFiles, model: Contestant) -> RowSet:
        own = model.card.prompt_format if model.card and model.card.objective.head == self.head else None
        return prepare_held_out(config, files, own)

    def open_store(self, data: Path) -> TokenStore:
        return TokenStore(data)

    def preview(self, run: Run, tokenizer: Tokenizer, count: int) -> Preview:
        return preview(run.data, tokenizer, count)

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
        return [store[position].input_ids for position in store.canonical_order()[:count]]

    def default_metrics(self, rows: RowSet) -> DefaultMetrics:
        return DefaultMetrics(["loss"], ["perplexity" if rows.prompt_format.task == "text" else "exact_match"])

    def check_exam(self, exam: Exam) -> None:
        check_metrics(exam)
        check_prompts(exam)

    def formats_for(self, model: Contestant, exam: Exam, is_base: bool = False) -> dict[str, PromptFormat]:
        return formats_for(model, exam)

    def score(
        self, loaded: LoadedModel, sitting: Sitting, share: int, shares: int
    ) -> Generator[Advance, None, Outcomes]:
        from regraft.evaluation.scoring import Scorer

        return Scorer(loaded, sitting, share, shares).score()

    def stated_format(self, config: Config, model: Contestant) -> PromptFormat | None:
        return stated_format(config.task, config.data)
