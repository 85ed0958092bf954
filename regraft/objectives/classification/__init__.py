"""A classifier: a calibrated logistic regression on a base's pooled vectors, and an adapter trained under it."""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.config.schema import Config
from regraft.config.schema.training import DataConfig
from regraft.data.feedback import Taught, by_templates
from regraft.data.rows import Fields, Row, RowError
from regraft.data.sources import DataFiles
from regraft.data.split import Reading
from regraft.data.store import RowSet
from regraft.errors import InputError
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.results import Outcomes
from regraft.inference.eval_model import EvalModel
from regraft.lora.parents import Parents
from regraft.models.base import LABEL_HEAD, Base
from regraft.models.metadata import METADATA_FILE, PromptFormat
from regraft.objectives.classification import (
    evaluation,
    findings,
    first_config,
    layout,
    preparation,
    preview,
    serving,
    steps,
)
from regraft.objectives.classification.classifier import CLASSIFIER, Classifier
from regraft.objectives.classification.store import LabelStore
from regraft.objectives.interface import Objective, RowSizes, Wording
from regraft.system.jobs import ProgressEvent
from regraft.training.launch import TrainJob
from regraft.training.schedule import Defaults

if TYPE_CHECKING:
    from regraft.evaluation.rewards.records import AnswerScorer
    from regraft.inference.loading import LoadedModel
    from regraft.models.tokenizer import Tokenizer
    from regraft.runs.run import Run
    from regraft.serving.responding import Hosting, Responder
    from regraft.training.distributed import World
    from regraft.training.task import TrainingTask
    from regraft.training.trainable_model import TrainableModel


class Classification(Objective):
    head = LABEL_HEAD
    wording = Wording(
        prompt="Text", reference="Label", library="sentence-transformers", first_rival="the commonest label"
    )
    has_token_loss = base_is_rival = False
    adapter_files = (CLASSIFIER,)
    vllm_arguments = None
    adapter_serving_obstacle = "it is a classifier's, whose pooling and linear layer come with the whole model"

    better_first_config = staticmethod(first_config.for_labels)
    preview = staticmethod(preview.show)
    prepare_set = staticmethod(preparation.prepare_set)
    finish_adapter = staticmethod(steps.finish_adapter)
    save_merged = staticmethod(serving.save_merged)
    default_metrics = staticmethod(evaluation.default_metrics)
    check_eval_set = staticmethod(evaluation.check_eval_set)
    formats_for = staticmethod(evaluation.formats_for)
    findings = staticmethod(findings.findings)
    predict = staticmethod(serving.predict)
    write_mlflow_flavor = staticmethod(serving.write_mlflow_flavor)

    def recognises_row(self, fields: Fields, data: DataConfig) -> bool:
        return False  # A config without `task` has always meant a language model for such rows.

    def recognises_model(self, folder: Path, writes_text: bool) -> bool:
        return (folder / CLASSIFIER).is_file() and (folder / METADATA_FILE).is_file()

    def stated_settings(self, config: Config) -> dict[str, Any]:
        return config.classification.stated()

    def run_identity(self, config: Config) -> list[object]:
        return [config.classification.stated()]

    def row_layout(self, config: Config, first_row: Row) -> Reading:
        return layout.LabelLayout(preparation.data_format(config, first_row))

    def feedback_row(self, config: Config, like: Row | None, taught: Taught) -> Fields:
        own = preparation.data_format(config, like or Row({"text": "", "label": ""}, "A trace"))
        fields, reading = by_templates(taught, own.prompts, str(own.completion)), layout.LabelLayout(own)
        if like and not reading.read(like.fields).is_a_list and len(reading.read(fields).labels) != 1:
            raise RowError("it is a list of labels, and the rows have one label each")
        return fields

    def layout_columns(self, has_templates: bool) -> str:
        return "" if has_templates else layout.USUAL_COLUMNS

    def data_key(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> list[object]:
        """No row that a parent has learnt from calibrates."""
        return [layout.TASK, config.classification.model_dump(exclude={"target_precision"}), parents.identity]

    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        preparation.LabelDataBuilder(config, base, files, parents).write(out)

    def prepare_held_out(self, config: Config, files: DataFiles, model: EvalModel) -> RowSet:
        own = model.metadata.prompt_format if model.metadata and model.objective.head == self.head else None
        return preparation.prepare_held_out(config, files, own)

    def open_store(self, data: Path) -> LabelStore:
        return LabelStore(data)

    def defaults(self, data: Path) -> Defaults:
        return Defaults(wanted_steps=1000, most_epochs=3, lr_share=0.7)

    def extra_steps(self, run: Run) -> dict[str, Callable[[], bool]]:
        return {"fit_baseline": partial(steps.ensure_baseline, run)}

    def training_settings(self, run: Run) -> dict[str, Any]:
        return {"baseline": str(steps.FittingJob.of(run).baseline_folder)}

    def row_sizes(self, job: TrainJob) -> RowSizes:
        lengths = LabelStore(job.data).index["length"]
        return RowSizes(int(lengths.max()), 1, float(lengths.mean()), float(lengths.mean()))

    def training_task(self, trainable: TrainableModel, job: TrainJob, world: World) -> TrainingTask:
        from regraft.objectives.classification.training import ClassifierTask

        return ClassifierTask(trainable, job, world)

    def prepare_tokenizer(self, tokenizer: Tokenizer, prompt_format: PromptFormat) -> None:
        assert prompt_format.embedding
        layout.prepare_tokenizer(tokenizer, prompt_format.embedding)

    def probe_rows(self, run: Run, count: int) -> list[list[int]]:
        store = LabelStore(run.data.folder)
        return [store[position].input_ids for position in store.canonical_order()[:count]]

    def score(
        self, loaded: LoadedModel, eval_job: EvalJob, share: int, shares: int
    ) -> Generator[ProgressEvent, None, Outcomes]:
        from regraft.objectives.classification.scoring import score

        return score(loaded, eval_job, share, shares)

    def labels_to_reward(self, model: EvalModel) -> list[str]:
        return Classifier.read(model.adapter or model.folder, model.title).labels

    def answer_scorer(self, loaded: LoadedModel, label: str | None) -> AnswerScorer:
        from regraft.objectives.classification.scoring import Runner, label_probabilities

        return partial(label_probabilities, Runner(loaded), layout.LabelLayout(loaded.prompt_format), str(label))

    def base_adapter(self, run: Run) -> Path:
        return steps.baseline_folder(run) / steps.ADAPTER

    def stated_format(self, config: Config, model: EvalModel) -> PromptFormat | None:
        raise InputError(f"{model.title} is no classifier of regraft's. Train one on it with 'regraft run'.")

    def responder(self, loaded: LoadedModel, hosting: Hosting) -> Responder:
        from regraft.objectives.classification.responding import responder

        return responder(loaded)
