"""A chat model that answers questions about documents, with none in its prompt. Afterwards it is an ordinary one."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.config.schema import Config
from regraft.config.schema.training import DataConfig
from regraft.data.feedback import Taught, by_templates
from regraft.data.readers import DataFile, format_suffix
from regraft.data.rows import MODEL_LABELLED, Fields, Row, normalised_hash
from regraft.data.sources import DataFiles
from regraft.data.store import RowSet, StoreWriter
from regraft.data.tokenize import Encoded
from regraft.errors import InputError
from regraft.inference.eval_model import EvalModel
from regraft.lora.parents import Parents
from regraft.models.base import Base
from regraft.models.metadata import PromptFormat
from regraft.objectives.distillation import Distillation
from regraft.objectives.distillation.preparation import StudentBuilder
from regraft.objectives.distillation.teachers import Teacher, portable_model
from regraft.objectives.distillation.views import View
from regraft.objectives.document.erasing import derived_rows
from regraft.objectives.document.layout import QuestionLayout
from regraft.objectives.document.passages import (
    ANSWER,
    PASSAGE,
    QUESTION,
    TITLE,
    DocumentFiles,
    is_a_document,
    list_names,
)
from regraft.objectives.document.prompts import teachers_view
from regraft.objectives.document.questions import Questioning
from regraft.objectives.interface import Completed, FirstConfig
from regraft.system.remote_storage import open_filesystem
from regraft.training.schedule import Defaults

if TYPE_CHECKING:
    from regraft.runs.run import Run

TASK, _METRIC = "document", "token_f1"
_BASE = "HuggingFaceTB/SmolLM2-360M-Instruct"
_TEMPLATES = {"prompt": f"{{{QUESTION}}}", "completion": f"{{{ANSWER}}}"}
_ABOUT_EVAL = f"with the columns {QUESTION} and {ANSWER}; without it, a tenth of the written ones is held out"
_STYLE = "The model learns to answer questions about these files. To learn to write like them, set task: text."
_FOR_ROWS = ("prompt", "completion", "text", "images", "image_size", "id", "split_by_date")


class _Builder(StudentBuilder):
    def _is_distilled(self, row: Row) -> bool:
        """The user's own answers are learnt as they are."""
        return MODEL_LABELLED in row.fields

    def _train_on(self, row: Row, encoded: Encoded, weight: float, writer: StoreWriter) -> None:
        super()._train_on(row, encoded, weight, writer)
        if MODEL_LABELLED in row.fields:  # By this hash, `regraft erase` finds the models that have learnt a passage.
            self._trained_prompts.append(normalised_hash(row.fields[PASSAGE]))


def _as_chats(config: Config) -> Config:
    return config.model_copy(update={"task": "chat", "data": config.data.model_copy(update=_TEMPLATES)})


def _size(filesystem: Any, names: list[str]) -> int:
    return sum(filesystem.sizes(names))


class Documents(Distillation):
    takes_images = False
    _builder, _context_in_words = _Builder, "the passage"

    def recognises_row(self, fields: Fields, data: DataConfig) -> bool:
        return False  # A config without `task` has always meant next-token training for text files.

    def first_config_of_files(self, source: str) -> FirstConfig | None:
        """A text file by itself is as likely a corpus to learn the style of."""
        filesystem, path = open_filesystem(source, "DATA")
        names: list[str] = []
        with suppress(Exception):  # Reading it as rows will say what is wrong.
            names = list_names(filesystem, path, source)
        documents = list(filter(is_a_document, names))
        tables = [name for name in names if format_suffix(name) and not is_a_document(name)]
        own = [name for name in documents if not Path(name).stem.lower().startswith(("readme", "license", "licence"))]
        if (
            not own
            or (tables and _size(filesystem, own) <= _size(filesystem, tables))
            or (names == [path] and format_suffix(path))
        ):
            return None
        return FirstConfig(TASK, _BASE, states_task=True, gate_metric=_METRIC, about_eval=_ABOUT_EVAL, hints=[_STYLE])

    def stated_settings(self, config: Config) -> dict[str, Any]:
        own = config.document
        stated = own.model_dump(exclude_defaults=True, exclude={"writer", "writer_url"})
        return (
            super().stated_settings(config)
            | stated
            | {"writer": portable_model("document.writer", own.writer, own.writer_url)}
        )

    def with_defaults(self, config: Config) -> Config:
        gate = (
            config.gate
            if "metric" in config.gate.model_fields_set
            else config.gate.model_copy(update={"metric": _METRIC})
        )
        metrics = (
            [_METRIC, "exact_match"]
            if config.evaluate.metrics is None and not config.evaluate.judge.model
            else config.evaluate.metrics
        )
        return config.model_copy(
            update={"gate": gate, "evaluate": config.evaluate.model_copy(update={"metrics": metrics})}
        )

    def find_files(self, config: Config) -> DataFiles:
        stated = [f"data.{key}" for key in _FOR_ROWS if getattr(config.data, key)] + ["distill.labels"] * bool(
            config.distill.labels
        )
        if stated:
            raise InputError(f"{stated[0]} has no effect on the task '{TASK}'. Remove it.")
        return DocumentFiles(config)

    def files_to_erase(self, config: Config, source: str, columns: Sequence[str]) -> list[DataFile]:
        return DocumentFiles(config).find(source, "FILE")

    def derived_rows(self, name: str, rows: Sequence[Row]) -> list[Row]:
        return derived_rows(name, rows)

    def row_layout(self, config: Config, first_row: Row) -> QuestionLayout:
        return QuestionLayout()

    def feedback_row(self, config: Config, like: Row | None, taught: Taught) -> Fields:
        return by_templates(taught, [_TEMPLATES["prompt"]], _TEMPLATES["completion"])

    def layout_columns(self, has_templates: bool) -> str:
        return "|".join([TITLE, PASSAGE, QUESTION, ANSWER, "context", super().layout_columns(has_templates)])

    def complete_rows(self, config: Config, files: DataFiles, is_a_dry_run: bool) -> Completed:
        return Questioning(config, is_a_dry_run).complete(files)

    def _view(self, config: Config, teacher: Teacher, students: PromptFormat) -> View:
        return teachers_view(config)

    def _bases_view(self, run: Run) -> View:
        return teachers_view(run.config)

    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        super().write_data(_as_chats(config), base, files, parents, out)

    def prepare_held_out(self, config: Config, files: DataFiles, model: EvalModel) -> RowSet:
        return super().prepare_held_out(_as_chats(config), files, model)

    def stated_format(self, config: Config, model: EvalModel) -> PromptFormat | None:
        return super().stated_format(_as_chats(config), model)

    def defaults(self, data: Path) -> Defaults:
        """Facts have to be learnt by heart."""
        return Defaults(wanted_steps=5000, most_epochs=5, lr_share=1.5)
