"""A language model that learns from rewards on its own samples, by GRPO. Afterwards it is an ordinary one."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from regraft.config.schema import Config
from regraft.config.schema.training import DataConfig
from regraft.data import preferences
from regraft.data.rows import Fields, Row
from regraft.data.sources import DataFiles
from regraft.data.store import RowSet
from regraft.errors import InputError
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.metrics.preferences import OF_OWN_ANSWERS
from regraft.evaluation.results import Outcomes
from regraft.lora.parents import Parents
from regraft.models.base import Base
from regraft.models.metadata import PromptFormat
from regraft.objectives.interface import DefaultMetrics, Preview, RowSizes, Wording
from regraft.objectives.rl import evaluation, findings, preparation
from regraft.objectives.rl.layout import TASK, PromptLayout
from regraft.objectives.rl.store import PromptStore, Settings
from regraft.objectives.sft import Supervised, preview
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


class Reinforcement(Supervised):
    wording = Wording(changed_rows="Prompts on which the sample changed")
    has_token_loss = sets_share_settings = False

    feedback_row = staticmethod(preparation.feedback_row)
    prepare_held_out = staticmethod(preparation.prepare_held_out)
    prepare_set = staticmethod(preparation.prepare_set)
    check_eval_set = staticmethod(evaluation.check_eval_set)
    check_references = staticmethod(evaluation.check_references)
    formats_for = staticmethod(evaluation.formats_for)
    outcomes = staticmethod(evaluation.outcomes)
    findings = staticmethod(findings.findings)

    def recognises_row(self, fields: Fields, data: DataConfig) -> bool:
        return False  # It needs rewards, and naming them implies the task.

    def stated_settings(self, config: Config) -> dict[str, Any]:
        """The rewards count by their content, and not by their paths."""
        return config.rl.model_dump(exclude_defaults=True, exclude={"rewards", "reward_weights"})

    def run_identity(self, config: Config) -> list[object]:
        return [TASK, self.stated_settings(config), config.data.max_length]

    def rewards(self, config: Config) -> dict[str, float]:
        if not config.rl.rewards:
            raise InputError("The task 'rl' needs a reward. Name one in rl.rewards, such as rewards.py:score.")
        return config.rl.weighted

    def row_layout(self, config: Config, first_row: Row) -> PromptLayout:
        return PromptLayout(preparation.choose_format(config, first_row, prefers_chat=True))

    def layout_of(self, prompt_format: PromptFormat) -> PromptLayout:
        return PromptLayout(prompt_format)

    def layout_columns(self, has_templates: bool) -> str:
        return super().layout_columns(has_templates) + ("" if has_templates else f"|{preferences.COLUMNS}")

    def data_key(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> list[object]:
        return [TASK, config.rl.temperature, config.rl.max_new_tokens, task_of_parents(parents)]

    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        preparation.PromptDataBuilder(config, base, files, parents).write(out)

    def open_store(self, data: Path) -> PromptStore:
        return PromptStore(data)

    def preview(self, run: Run, tokenizer: Tokenizer, count: int) -> Preview:
        shown = preview.show(run.data, tokenizer, count, lambda at: f"Prompt {at + 1}")
        about = f"in prompts that each get {run.config.rl.group_size} sampled answers"
        return shown._replace(profile=shown.profile | {"labels": {}}, about_tokens=about)

    def check_trainable(self, config: Config, data: Path) -> None:
        if config.rl.kl and config.lora.whole_modules == "all":
            raise InputError("rl.kl needs the model of step 0, which full fine-tuning does not keep. Remove one.")
        preparation.require_references(config.rl.rewards, PromptStore(data))

    def defaults(self, data: Path) -> Defaults:
        return Defaults(wanted_steps=50, most_epochs=3, lr_share=0.5)

    def training_settings(self, run: Run) -> dict[str, Any]:
        assert run.scorers
        summary = run.data.summary
        own = Settings(
            rl=run.config.rl, scorers=run.scorers, of_rows=summary.rows_format, max_length=summary.max_length
        )
        return own.model_dump(mode="json")

    def row_sizes(self, job: TrainJob) -> RowSizes:
        """As if every answer took all of its room."""
        settings, prompts = Settings.model_validate(job.settings), PromptStore(job.data).index["length"]
        lengths = np.minimum(prompts + settings.rl.max_new_tokens, settings.max_length)
        samples = settings.rl.group_size
        return RowSizes(
            int(lengths.max()), samples, *(samples * float(own.mean()) for own in (lengths, lengths - prompts))
        )

    def training_task(self, trainable: TrainableModel, job: TrainJob, world: World) -> TrainingTask:
        from regraft.objectives.rl.training import GrpoTask

        return GrpoTask(trainable, job, world)

    def default_metrics(self, rows: RowSet) -> DefaultMetrics:
        return DefaultMetrics(["reward", *OF_OWN_ANSWERS, "base_loss"], [], "reward")

    def score(
        self, loaded: LoadedModel, eval_job: EvalJob, share: int, shares: int
    ) -> Generator[ProgressEvent, None, Outcomes]:
        from regraft.objectives.rl.scoring import SamplingScorer

        return SamplingScorer(loaded, eval_job, share, shares).score()
