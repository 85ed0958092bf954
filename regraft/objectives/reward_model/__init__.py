"""A decoder with a scalar head, which learns from pairs to score the better answer higher."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.config.schema import Config
from regraft.config.schema.training import DataConfig
from regraft.data.rows import Fields
from regraft.data.sources import DataFiles
from regraft.data.store import RowSet
from regraft.errors import InputError
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.results import Outcomes
from regraft.inference.eval_model import EvalModel
from regraft.lora.parents import Parents
from regraft.models.base import SCALAR_HEAD, Base
from regraft.models.metadata import ModelMetadata, PromptFormat
from regraft.objectives.interface import DefaultMetrics, Objective, Wording
from regraft.objectives.preference import Preference
from regraft.objectives.preference.preparation import prepare_held_out
from regraft.objectives.reward_model import preparation, serving
from regraft.objectives.sft.preparation import task_of_parents
from regraft.system.jobs import ProgressEvent
from regraft.training.launch import TrainJob
from regraft.training.schedule import Defaults

if TYPE_CHECKING:
    from regraft.evaluation.rewards.records import AnswerScorer
    from regraft.inference.loading import LoadedModel
    from regraft.runs.run import Run
    from regraft.serving.responding import Hosting, Responder
    from regraft.training.distributed import World
    from regraft.training.task import TrainingTask
    from regraft.training.trainable_model import TrainableModel

TASK, _METRIC = "reward_model", "preference_accuracy"


class RewardModel(Preference):
    """It has the rows of preferences, and nothing of a language model's scoring or serving."""

    head = SCALAR_HEAD
    wording = Wording(changed_rows="Rows whose order changed", reference="Good answer", answer_of="Scores of {}")
    gives_answers = writes_tokens = takes_images = False
    vllm_arguments = None
    adapter_serving_obstacle = "it is a reward model's, whose head comes with the whole model"

    prepare_set = staticmethod(preparation.prepare_set)
    check_eval_set = staticmethod(preparation.check_eval_set)
    save_merged = staticmethod(serving.save_merged)
    predict = staticmethod(serving.predict)
    write_mlflow_flavor = staticmethod(serving.write_mlflow_flavor)

    def recognises_row(self, fields: Fields, data: DataConfig) -> bool:
        return False  # Without `task`, such rows train a language model.

    def stated_settings(self, config: Config) -> dict[str, Any]:
        return config.reward_model.model_dump(exclude_defaults=True)

    def run_identity(self, config: Config) -> list[object]:
        return [TASK]

    def data_key(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> list[object]:
        return [TASK, config.reward_model.rejected, task_of_parents(parents)]

    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        preparation.RewardDataBuilder(config, base, files, parents).write(out)

    @staticmethod
    def prepare_held_out(config: Config, files: DataFiles, model: EvalModel) -> RowSet:
        return prepare_held_out(config.model_copy(update={"task": TASK}), files, model)

    def defaults(self, data: Path) -> Defaults:
        return Defaults(wanted_steps=50, most_epochs=2, lr_share=0.5)

    def extra_steps(self, run: Run) -> dict[str, Callable[[], bool]]:
        return {}

    def training_settings(self, run: Run) -> dict[str, Any]:
        return {}

    def training_task(self, trainable: TrainableModel, job: TrainJob, world: World) -> TrainingTask:
        from regraft.objectives.reward_model.training import RewardModelTask

        return RewardModelTask(trainable, job, world)

    def default_metrics(self, rows: RowSet) -> DefaultMetrics:
        return DefaultMetrics([_METRIC, "loss"], [], _METRIC)

    def score(
        self, loaded: LoadedModel, eval_job: EvalJob, share: int, shares: int
    ) -> Generator[ProgressEvent, None, Outcomes]:
        from regraft.objectives.reward_model.scoring import PairScorer

        return PairScorer(loaded, eval_job, share, shares).score()

    def outcomes(self, eval_jobs: Mapping[str, dict[str, EvalJob]]) -> dict[str, dict[str, Outcomes]]:
        return Objective.outcomes(self, eval_jobs)

    def labels_to_reward(self, model: EvalModel) -> list[str]:
        return []

    def answer_scorer(self, loaded: LoadedModel, label: str | None) -> AnswerScorer:
        from regraft.objectives.reward_model.scoring import Runner

        return Runner(loaded).of_attempts

    def stated_format(self, config: Config, model: EvalModel) -> PromptFormat | None:
        raise InputError(f"{model.title} is no reward model of regraft's. Train one on it with 'regraft run'.")

    def responder(self, loaded: LoadedModel, hosting: Hosting) -> Responder:
        from regraft.objectives.reward_model.responding import responder

        return responder(loaded, hosting)

    def prepare_export(self, metadata: ModelMetadata, source: Path, out: Path, trust_remote_code: bool) -> None:
        """The merged files are right as they are."""
