"""A language model that learns from better and worse answers. Afterwards it is an ordinary chat or completion model."""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.config.schema import Config
from regraft.config.schema.training import DataConfig
from regraft.data import preferences
from regraft.data.detection import BETTER, WORSE
from regraft.data.readers import DataFile, rows_of
from regraft.data.rows import Fields, Row
from regraft.data.sources import DataFiles
from regraft.data.store import RowSet
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.metrics.preferences import OF_OWN_ANSWERS
from regraft.evaluation.results import Outcomes
from regraft.lora.parents import Parents
from regraft.models.base import Base
from regraft.models.metadata import PromptFormat
from regraft.objectives.interface import ColumnChoice, DefaultMetrics, FirstConfig, Preview, RowSizes, Wording
from regraft.objectives.preference import evaluation, preparation, reference
from regraft.objectives.preference.layout import TASK, PreferenceLayout
from regraft.objectives.preference.store import PreferenceStore
from regraft.objectives.sft import Supervised, preview
from regraft.objectives.sft.first_config import CHAT_BASE
from regraft.objectives.sft.preparation import task_of_parents
from regraft.system.jobs import ProgressEvent
from regraft.training.launch import TrainJob
from regraft.training.schedule import Defaults

if TYPE_CHECKING:
    from regraft.inference.loading import LoadedModel
    from regraft.models.tokenizer import Tokenizer
    from regraft.runs.run import Run
    from regraft.training.distributed import World
    from regraft.training.task import TrainingTask
    from regraft.training.trainable_model import TrainableModel

_METRIC = "preference_accuracy"


class Preference(Supervised):
    wording = Wording(changed_rows="Rows on which the preference changed", reference="Good answer")
    has_token_loss = sets_share_settings = False
    learns_from_bad_answers = True

    feedback_row = staticmethod(preparation.feedback_row)
    prepare_held_out = staticmethod(preparation.prepare_held_out)
    prepare_set = staticmethod(preparation.prepare_set)
    check_eval_set = staticmethod(evaluation.check_eval_set)
    formats_for = staticmethod(evaluation.formats_for)
    outcomes = staticmethod(evaluation.outcomes)

    def recognises_row(self, fields: Fields, data: DataConfig) -> bool:
        return preferences.is_a_preference_row(fields)

    @staticmethod
    def first_config(file: DataFile, stated: ColumnChoice) -> FirstConfig:
        for row in islice(rows_of(file), 2000):
            preparation.read_row(row)
        return FirstConfig(TASK, CHAT_BASE, states_task=True, gate_metric=_METRIC)

    def stated_settings(self, config: Config) -> dict[str, Any]:
        return config.preference.stated()

    def run_identity(self, config: Config) -> list[object]:
        return [TASK, config.preference.stated()]

    def row_layout(self, config: Config, first_row: Row) -> PreferenceLayout:
        """A chat can hold any row, and has the same inputs as a completion."""
        return PreferenceLayout(preparation.choose_format(config, first_row, prefers_chat=True))

    def layout_columns(self, has_templates: bool) -> str:
        own = "|".join([BETTER, WORSE, *preferences.THUMBS]) if has_templates else preferences.COLUMNS
        return f"{super().layout_columns(has_templates)}|{own}"

    def own_templates(self, config: Config) -> list[str]:
        return list(filter(None, [preparation.rejected_template(config)]))

    def data_key(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> list[object]:
        return [TASK, config.preference.rejected, config.preference.loss, task_of_parents(parents)]

    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        preparation.PreferenceBuilder(config, base, files, parents).write(out)

    def open_store(self, data: Path) -> PreferenceStore:
        return PreferenceStore(data)

    def preview(self, run: Run, tokenizer: Tokenizer, count: int) -> Preview:
        shown = preview.show(run.data, tokenizer, 2 * count, lambda at: f"Row {at // 2 + 1}, {('good', 'bad')[at % 2]}")
        return shown._replace(profile=shown.profile | {"labels": {}})

    def defaults(self, data: Path) -> Defaults:
        return Defaults(wanted_steps=50, most_epochs=2, lr_share=0.1)

    def extra_steps(self, run: Run) -> dict[str, Callable[[], bool]]:
        return {"score_reference": partial(reference.ensure_reference, run)}

    def training_settings(self, run: Run) -> dict[str, Any]:
        return {"preference": run.config.preference.stated(), "reference": str(reference.reference_folder(run))}

    def row_sizes(self, job: TrainJob) -> RowSizes:
        """A row's answers go through the model together."""
        store = PreferenceStore(job.data)
        lengths, labels = store.lengths.sum(axis=1), store.sequences.index["labels"].sum()
        return RowSizes(int(lengths.max()), 1, float(lengths.mean()), float(labels / len(lengths)))

    def training_task(self, trainable: TrainableModel, job: TrainJob, world: World) -> TrainingTask:
        from regraft.objectives.preference.training import PreferenceTask

        return PreferenceTask(trainable, job, world)

    def probe_rows(self, run: Run, count: int) -> list[list[int]]:
        return list(filter(None, super().probe_rows(run, 2 * count)))[:count]

    def layout_of(self, prompt_format: PromptFormat) -> PreferenceLayout:
        return PreferenceLayout(prompt_format)

    def default_metrics(self, rows: RowSet) -> DefaultMetrics:
        return DefaultMetrics([_METRIC, "loss", *OF_OWN_ANSWERS, "base_loss"], [], _METRIC)

    def score(
        self, loaded: LoadedModel, eval_job: EvalJob, share: int, shares: int
    ) -> Generator[ProgressEvent, None, Outcomes]:
        from regraft.objectives.preference.scoring import PreferenceScorer

        return PreferenceScorer(loaded, eval_job, share, shares).score()
