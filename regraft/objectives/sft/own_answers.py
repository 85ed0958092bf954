"""For rows on which a model's own answer matters: how any answer is put into a row, and how the base reads it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Generic, TypeVar

from regraft.config.schema.evaluation import DATA_TEMPLATE, OWN_TEMPLATE
from regraft.data.formats import Layout
from regraft.data.preferences import Judged, Text, read_asked
from regraft.data.rows import Fields, Row, RowError
from regraft.data.store import EvalRow, read_eval_rows, stored_rows
from regraft.data.tokenize import Encoder
from regraft.errors import InputError
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.runner import ensure_scored
from regraft.inference.eval_model import EvalModel
from regraft.models.metadata import TOKENIZATION, PromptFormat
from regraft.models.tokenizer import has_chat_template
from regraft.objectives.sft.evaluation import first_unreadable

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

_ANSWER = "regraft_answer"
"""Under templates, the column in which a row is given an answer."""
_ROOM_FOR_AN_ANSWER, _UNLIMITED = 1024, 2**31
BaseLosses = dict[str, tuple[float, int]]
"""By the row's id, the summed loss on an answer and its tokens."""


def supervised_format(of_rows: PromptFormat) -> PromptFormat:
    """The one that reads what `OpenLayout.answered` gives."""
    return of_rows.as_asked.model_copy(update={"completion": of_rows.prompt and f"{{{_ANSWER}}}"})


class OpenLayout(Layout):
    """It gives a row any answer, and leaves it to a supervised layout."""

    def __init__(self, of_rows: PromptFormat, section: str = "data") -> None:
        super().__init__(supervised_format(of_rows), section)
        self._supervised = Layout(self._format, section)

    def answered(self, fields: Fields, answer: Text) -> Fields:
        if self._format.prompt:
            return fields | {_ANSWER: answer}
        if isinstance((judged := self._judged(fields)).prompt, list) and self._format.task != "chat":
            raise RowError("this row is a conversation, but the model is asked in plain text. Set data.chat_template")
        return judged.answered(answer)

    def references(self, fields: Fields) -> list[str]:
        return []

    def _judged(self, fields: Fields) -> Judged:
        return read_asked(fields)


OwnLayout = TypeVar("OwnLayout", bound=OpenLayout)


class OpenEncoder(Encoder, Generic[OwnLayout]):
    """It tokenises a row whole, and leaves `limit` to its subclass: a supervised one would drop a long chat."""

    layout_type: type[OwnLayout]
    layout: OwnLayout

    def __init__(
        self,
        tokenizer: Tokenizer,
        of_rows: PromptFormat,
        max_length: int,
        own_tokens: Collection[str] = (),
        tokenization: int = TOKENIZATION,
    ) -> None:
        super().__init__(tokenizer, supervised_format(of_rows), _UNLIMITED, own_tokens, tokenization)
        self.layout, self.limit, self._of_rows = self.layout_type(of_rows), max_length, of_rows


def own_format(
    model: EvalModel, eval_set: EvalSet, as_rows: Callable[[PromptFormat], PromptFormat]
) -> dict[str, PromptFormat]:
    """The rows' answers are the same text for every model. The prompt is the model's own, if it has one."""
    objective, of_rows = eval_set.rows.objective, eval_set.rows.prompt_format
    model.require_head(objective.head, model.only_objective)
    own = model.metadata.prompt_format if model.metadata else None
    if own is None or own.task == "text":
        keeps_own = model.is_in_service and has_chat_template(model.tokenizer_folder)
        return {DATA_TEMPLATE: of_rows.model_copy(update={"chat_template": None}) if keeps_own else of_rows}
    prompt = (own.prompt or of_rows.prompt) if of_rows.prompt else None
    if own.prompt and not prompt:
        raise InputError(
            f"{model.title} was trained with a prompt template, which these rows do not use. Set data.prompt and the "
            "templates that go with it, or give this model another name."
        )
    chosen = as_rows(own.as_asked.model_copy(update={"prompt": prompt, "completion": of_rows.completion}))
    if unreadable := first_unreadable(objective.layout_of(chosen), eval_set.rows):
        origin, problem = unreadable
        raise InputError(
            f"{origin}: {model.title} cannot be asked in the format that it was trained on: {problem}. "
            "Keep its columns in the evaluation rows, or give this model another name."
        )
    return {OWN_TEMPLATE: chosen}


def base_job(jobs: Mapping[str, EvalJob]) -> EvalJob:
    return jobs.get("base") or jobs["candidate"].of_the_base().model_copy(update={"max_new_tokens": None})


def read_by_the_base(base: EvalJob, jobs: Mapping[str, EvalJob], *others: EvalJob) -> dict[str, BaseLosses]:
    """By role, for the models that gave answers. The `others` are scored in the same go."""
    readings = {role: _reading_by(base, job) for role, job in jobs.items() if job.max_new_tokens}
    ensure_scored([*others, *(job for job, _ in readings.values())])
    return {role: _losses(*reading) for role, reading in readings.items()}


def _reading_by(base: EvalJob, job: EvalJob) -> tuple[EvalJob, dict[str, str]]:
    """The job in which the base scores a model's own answers as references, and the id that each row has there."""
    layout = base.prompt_format.objective.layout_of(base.prompt_format)
    held = {one.row.id: one for one in read_eval_rows(job.rows.path)}
    assert isinstance(layout, OpenLayout)
    distinct, ids = dict[tuple[str, str], EvalRow](), {}
    for outcome in (one for one in job.outcomes().rows if one.prediction.strip()):
        own = held[int(outcome.row_id, 16)]
        answered = EvalRow(layout.answered(own.fields, outcome.prediction), own.origin, own.inputs, own.group)
        kept = distinct.setdefault((outcome.prompt, outcome.prediction), answered)
        ids[outcome.row_id] = f"{Row(kept.fields, '').id:016x}"
    asked = supervised_format(base.prompt_format)
    rows = stored_rows(distinct.values, [], asked, [row.to_line() for row in distinct.values()])
    sizes = {"limit": None, "max_new_tokens": None, "max_length": base.max_length + _ROOM_FOR_AN_ANSWER}
    return base.model_copy(update={"rows": rows, "prompt_format": asked, **sizes}), ids


def _losses(reading: EvalJob, ids: dict[str, str]) -> BaseLosses:
    read = {row.row_id: (row.loss_sum, row.label_tokens) for row in reading.outcomes().rows}
    return {row_id: read[there] for row_id, there in ids.items() if there in read}
