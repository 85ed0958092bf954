"""A classifier that also learns from the labels that a teacher gives to unlabelled rows."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from regraft.config.schema import Config
from regraft.data.feedback import Taught
from regraft.data.readers import rows_of
from regraft.data.rows import MODEL_LABELLED, Fields, Row, RowError, normalised
from regraft.data.sources import DataFiles
from regraft.errors import InputError
from regraft.evaluation.metrics.text import split_thinking
from regraft.inference.chat_server import Reply
from regraft.models.metadata import PromptFormat
from regraft.objectives.classification import Classification
from regraft.objectives.classification.layout import LabelLayout, as_answer
from regraft.objectives.classification.preparation import data_format
from regraft.objectives.distillation.answering import Answering
from regraft.objectives.distillation.asking import AskingJob, Request, Shown
from regraft.objectives.distillation.replies import add_reply
from regraft.objectives.distillation.teachers import find_teacher, teachers_settings
from regraft.objectives.distillation.views import STAND_IN, AnswerSlot, OpenReading, View, read_context
from regraft.objectives.interface import Completed
from regraft.runs.scorers import labels_of
from regraft.system.jobs import ProgressEvent

if TYPE_CHECKING:
    from regraft.inference.eval_model import EvalModel

_INSTRUCTIONS = "Classify the user's text. Reply with exactly one of these labels, and nothing else:\n{}"
_ROWS_AT_ONCE = 1024


def _format_of(config: Config, row: Row) -> PromptFormat:
    return data_format(config, Row(row.fields | {MODEL_LABELLED: STAND_IN}, row.origin))


class ClassifierStudent(Classification):
    has_a_teacher = True

    def stated_settings(self, config: Config) -> dict[str, Any]:
        return super().stated_settings(config) | {"distill": teachers_settings(config)}

    def row_layout(self, config: Config, first_row: Row) -> OpenReading:
        own = _format_of(config, first_row)
        return OpenReading(LabelLayout(own), AnswerSlot(own.completion))

    def feedback_row(self, config: Config, like: Row | None, taught: Taught) -> Fields:
        like = like and Row(self.row_layout(config, like).slot.readable(like.fields), like.origin)
        return super().feedback_row(config, like, taught)

    def layout_columns(self, has_templates: bool) -> str:
        return f"{super().layout_columns(has_templates)}|{MODEL_LABELLED}|label"

    def own_templates(self, config: Config) -> list[str]:
        return list(filter(None, [read_context(config)]))

    def complete_rows(self, config: Config, files: DataFiles, is_a_dry_run: bool) -> Completed:
        for key in config.distill.model_dump(include={"top_k", "answer_weight"}, exclude_defaults=True):
            raise InputError(
                f"distill.{key} has no effect on a classifier, which learns the teacher's labels. Remove it."
            )
        labelling = _Labelling(config, self, files)
        return labelling.complete(files, labelling.request, is_a_dry_run)

    def complete_held_out(self, config: Config, files: DataFiles) -> DataFiles:
        """The training rows' labels are among those to choose from."""
        labelling = _Labelling(config, self, files)
        return labelling.complete(files.with_split([], files.held_out), labelling.request, is_a_dry_run=False).files


class _Labelling(Answering):
    def __init__(self, config: Config, objective: ClassifierStudent, files: DataFiles) -> None:
        self._files = files.train + files.held_out
        self._format = _format_of(config, next(rows_of(self._files[0])))
        super().__init__(config, objective, AnswerSlot(self._format.completion), find_teacher(config))
        model = self._teacher.model
        self._teachers_labels = labels_of(model) if model else None
        if not self._teachers_labels and (self._teachers_labels is not None or not self._teacher.writes_text):
            raise InputError(
                f"The teacher, {self._teacher.name}, gives no labels. Name a classifier or a language model."
            )
        if self._teachers_labels and (config.distill.context or config.distill.labels):
            raise InputError(
                "The teacher is a classifier, with labels of its own. Remove distill.context and distill.labels."
            )

    @cached_property
    def _own_labels(self) -> list[str]:
        layout = LabelLayout(self._format)
        rows = (row for file in self._files for row in rows_of(file) if not self._slot.is_empty(row.fields))
        return sorted({label for row in rows for label in layout.read_row(row).labels})

    @cached_property
    def _labels(self) -> list[str]:
        if len(labels := self._teachers_labels or self._config.distill.labels or self._own_labels) < 2:
            raise InputError(
                "The teacher needs labels to choose from, and the rows have too few. List them in distill.labels."
            )
        return labels

    def request(self) -> Request:
        model = self._teacher.model
        if model and self._teachers_labels:
            self._require_shared_labels()
            return Request(view=View(prompt_format=self._classifiers_format(model)), worker=f"{__name__}:label_rows")
        system, prompt = _INSTRUCTIONS.format("\n".join(self._labels)), "\n\n".join(self._format.prompts)
        plainly = PromptFormat(task="chat", prompt=prompt, system=system, chat_template_args={"enable_thinking": False})
        own = self._teacher.format_for(plainly).model_copy(update={"context": read_context(self._config)})
        return Request(
            view=View(prompt_format=own), labels=self._labels, max_new_tokens=self._config.distill.max_new_tokens
        )

    def _require_shared_labels(self) -> None:
        """Otherwise each of its labels would be learnt as a new one, beside the user's of the same meaning."""
        if self._own_labels and not self._spellings.keys() & set(map(normalised, self._labels)):
            raise InputError(
                f"The teacher, {self._teacher.name}, has none of the labels of your rows. Rename yours, or its own in "
                "the id2label of its config.json."
            )

    def _classifiers_format(self, model: EvalModel) -> PromptFormat:
        """Its own templates, if the rows have their columns."""
        if not model.metadata:
            return self._format
        try:
            for file in self._files:
                LabelLayout(model.metadata.prompt_format).texts(next(rows_of(file)).fields)
        except RowError:
            return self._format
        return model.metadata.prompt_format

    def _shown(self, request: Request) -> Shown:
        return LabelLayout(request.view.prompt_format).texts if self._teachers_labels else request.view.messages

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """The user's own win."""
        return {
            normalised(label): label for label in [*([] if self._teachers_labels else self._labels), *self._own_labels]
        }

    def _as_the_user_spells(self, label: str) -> str:
        return label if label in self._own_labels else self._spellings.get(normalised(label), label)

    def _stand_in(self, number: int) -> str:
        return self._labels[number % len(self._labels)]

    def _answer_in(self, reply: Reply) -> str:
        text = "" if reply.cut_short else split_thinking(reply.text)[1].strip()
        if self._teachers_labels and text:
            is_a_list = text.startswith("[") and text not in self._teachers_labels
            labels = map(self._as_the_user_spells, json.loads(text) if is_a_list else [text])
            return as_answer(list(labels), as_list=is_a_list)
        for said in (text, text.rpartition(":")[2]):  # as in "Label: refund"
            if label := said if said in self._labels else self._spellings.get(normalised(said.strip("* \n"))):
                return label
        raise RowError("the teacher's reply is none of the labels")


def label_rows(job: AskingJob) -> Iterator[ProgressEvent]:
    """In a child process, for a teacher that is a classifier."""
    from regraft.evaluation.rewards.classifiers import ForeignClassifier
    from regraft.inference.loading import LoadedModel, take_share
    from regraft.objectives.classification.scoring import Runner

    rows, layout = list(job.rows(take_share()).items()), LabelLayout(job.request.view.prompt_format)
    teacher = (
        Runner(LoadedModel(job.model, Classification.head))
        if job.model.metadata
        else ForeignClassifier(job.model, None)
    )
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        batch = rows[start : start + _ROWS_AT_ONCE]
        for (key, fields), labels in zip(
            batch, teacher.labels_of([layout.texts(one) for _, one in batch]), strict=True
        ):
            add_reply(job.replies, key, fields, Reply(as_answer(labels, as_list=len(labels) != 1)))
        yield ProgressEvent(done=start + len(batch), total=len(rows), note="labels")
