"""A language model that learns a teacher's distribution over its answers. Afterwards it is an ordinary one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.config.schema import Config
from regraft.data.feedback import Taught
from regraft.data.formats import Layout
from regraft.data.readers import rows_of
from regraft.data.rows import MODEL_LABELLED, Fields, Row
from regraft.data.sources import DataFiles
from regraft.data.split import Reading
from regraft.data.store import RowSet
from regraft.errors import InputError
from regraft.inference.eval_model import EvalModel
from regraft.lora.parents import Parents
from regraft.models.base import Base, describe_base
from regraft.models.metadata import PromptFormat
from regraft.models.tokenizer import has_chat_template
from regraft.objectives.distillation import findings, top_tokens
from regraft.objectives.distillation.answering import Answering
from regraft.objectives.distillation.asking import Request
from regraft.objectives.distillation.preparation import StudentBuilder, answer_slot, students_format
from regraft.objectives.distillation.store import StudentStore
from regraft.objectives.distillation.teachers import Teacher, find_teacher, teachers_settings
from regraft.objectives.distillation.views import OpenReading, View, read_context
from regraft.objectives.interface import Completed, Findings
from regraft.objectives.sft import Supervised
from regraft.objectives.sft import preparation as supervised
from regraft.training.launch import TrainJob

if TYPE_CHECKING:
    from regraft.runs.run import Run
    from regraft.training.distributed import World
    from regraft.training.task import TrainingTask
    from regraft.training.trainable_model import TrainableModel


class Distillation(Supervised):
    has_a_teacher = True
    _builder, _context_in_words = StudentBuilder, "the context"

    def stated_settings(self, config: Config) -> dict[str, Any]:
        return teachers_settings(config)

    def run_identity(self, config: Config) -> list[object]:
        """The teacher, and all that it is shown, are in the digest of the tokens."""
        return [config.distill.model_dump(include={"answer_weight", "top_k"})]

    def row_layout(self, config: Config, first_row: Row) -> Reading:
        """A chat can hold any row, and has the same inputs as a completion."""
        layout = Layout(chosen := students_format(config, first_row, prefers_chat=True))
        return layout if chosen.task == "text" else OpenReading(layout, answer_slot(config))

    def feedback_row(self, config: Config, like: Row | None, taught: Taught) -> Fields:
        return super().feedback_row(
            config, like and Row(answer_slot(config).readable(like.fields), like.origin), taught
        )

    def layout_columns(self, has_templates: bool) -> str:
        return f"{super().layout_columns(has_templates)}|{MODEL_LABELLED}|completion"

    def own_templates(self, config: Config) -> list[str]:
        return list(filter(None, [read_context(config)]))

    def complete_rows(self, config: Config, files: DataFiles, is_a_dry_run: bool) -> Completed:
        if config.distill.labels:
            raise InputError("distill.labels is for a classifier. Set task: classification, or remove it.")
        if any(file.image_sides for file in files.train + files.held_out):
            raise InputError("A teacher is shown no images. Remove distill, or train on rows without images.")
        chats = has_chat_template(describe_base(config.model).folder)
        students = students_format(config, next(rows_of((files.train or files.held_out)[0])), chats)
        if students.task == "text":
            return Completed(files)
        view = self._view(config, teacher := find_teacher(config).require_text(), students)
        request = Request(view=view, max_new_tokens=config.distill.max_new_tokens)
        return Answering(config, self, answer_slot(config), teacher).complete(files, lambda: request, is_a_dry_run)

    def _view(self, config: Config, teacher: Teacher, students: PromptFormat) -> View:
        own = teacher.format_for(students, keeps_plain_text=config.task == "completion")
        return View(prompt_format=own.model_copy(update={"context": read_context(config)}))

    def _bases_view(self, run: Run) -> View | None:
        """With the context, if there is one."""
        own, context = run.data.summary.rows_format, read_context(run.config)
        return View(prompt_format=own.model_copy(update={"context": context})) if context else None

    def data_key(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> list[object]:
        settings = {
            name: one for name, one in self.stated_settings(config).items() if name not in ("top_k", "answer_weight")
        }
        return [settings, config.distill.answer_weight == 1, supervised.task_of_parents(parents)]

    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        teacher = find_teacher(config).require_text()
        self._builder(config, base, files, parents, teacher, partial(self._view, config, teacher)).write(out)

    def prepare_held_out(self, config: Config, files: DataFiles, model: EvalModel) -> RowSet:
        first_row = next(rows_of((files.held_out if config.data.eval else files.train)[0]))
        own = students_format(config, first_row, has_chat_template(model.tokenizer_folder))
        return supervised.held_out_rows(config, files, model, own, Layout(own))

    def open_store(self, data: Path) -> StudentStore:
        return StudentStore(data)

    def extra_steps(self, run: Run) -> dict[str, Callable[[], bool]]:
        steps: dict[str, Callable[[], bool]] = {}
        if StudentStore(run.data.folder).sequences is not None:
            steps["score_teacher"] = partial(top_tokens.ensure_top_tokens, run)
        if not run.place and (view := self._bases_view(run)):  # A trial has no report.
            steps["score_with_context"] = partial(findings.ensure_scored_with_context, run, view)
        return steps

    def training_settings(self, run: Run) -> dict[str, Any]:
        return {"top_tokens": str(top_tokens.top_tokens_folder(run)), "answer_weight": run.config.distill.answer_weight}

    def training_task(self, trainable: TrainableModel, job: TrainJob, world: World) -> TrainingTask:
        from regraft.objectives.distillation.loss import DistillationLoss
        from regraft.objectives.sft.training import LanguageModelTask

        if (sequences := (store := StudentStore(job.data)).sequences) is None:
            return super().training_task(trainable, job, world)
        table = top_tokens.TopTokens(Path(job.settings["top_tokens"]), sequences)
        return LanguageModelTask(
            trainable, store, job.plan, world, DistillationLoss(table, job.settings["answer_weight"])
        )

    def findings(self, run: Run) -> Findings:
        return findings.findings(run, self._bases_view(run), self._context_in_words)
