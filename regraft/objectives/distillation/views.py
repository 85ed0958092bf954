"""How a model is shown a row, and how a row gets the answer that it lacks."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from regraft.config import Config
from regraft.config.schema.distillation import names_a_text_file
from regraft.data.detection import conversation_column
from regraft.data.formats import Chat, Layout, Pair, Sample
from regraft.data.messages import Message, has_content, read_messages
from regraft.data.rows import MODEL_LABELLED, Cells, Fields, RowError, Template, as_text, plain_name, with_plain_names
from regraft.data.shots import Shots
from regraft.data.split import Reading
from regraft.errors import InputError
from regraft.models.metadata import PromptFormat
from regraft.records import Record
from regraft.system.encoding import read_text
from regraft.system.folders import user_path

CUT_SHORT = "regraft:cut_short"
"""In a row whose teacher ran out of tokens. The end of its answer is not trained."""
STAND_IN = "-"


def read_context(config: Config) -> str | None:
    if not (context := config.distill.context) or not names_a_text_file(context):
        return context
    file: Path = user_path(context)
    try:
        text = read_text(file).strip()
    except OSError as error:
        raise InputError(f"distill.context: cannot read {file}: {error.strerror}. Check the path.") from None
    if not text:
        raise InputError(f"distill.context: {file} is empty. Write the teacher's prompt into it.")
    return text


class AnswerSlot:
    """Where the rows of one config have their answer."""

    def __init__(self, completion: str | None) -> None:
        """None is for rows in a well-known layout."""
        self._template = Template(completion, "data.completion") if completion else None

    def is_empty(self, fields: Fields) -> bool:
        """False for a row that has no prompt either, which is left for its layout to refuse."""
        if self._template:
            return MODEL_LABELLED not in fields and not self._own_answer(self._template, fields)
        plain = with_plain_names(fields)
        if column := conversation_column(plain):
            return any(one["role"] != "assistant" or not has_content(one) for one in read_messages(plain[column])[-1:])
        column = _answer_column(plain)
        return bool(column) and (plain.get(column) == [] or not as_text(plain.get(column)).strip())

    def filled(self, fields: Fields, answer: str) -> Fields:
        marked, plain = fields | {MODEL_LABELLED: answer}, with_plain_names(fields)
        if self._template:
            return marked
        turn = {"role": "assistant", "content": answer}
        if column := conversation_column(plain):
            *earlier, last = read_messages(plain[column])
            return _with_cell(marked, column, [*earlier, *[last] * (last["role"] != "assistant"), turn])
        return _with_cell(marked, _answer_column(plain), [turn] if isinstance(plain.get("prompt"), list) else answer)

    def readable(self, fields: Fields) -> Fields:
        return self.filled(fields, STAND_IN) if self.is_empty(fields) else fields

    @staticmethod
    def _own_answer(template: Template, fields: Fields) -> str:
        try:
            return template.render(fields).strip()
        except RowError:  # A file of unlabelled rows need not have the column.
            return ""


def _answer_column(plain: Fields) -> str:
    return "output" if "instruction" in plain else "completion" if "prompt" in plain else ""


def _with_cell(fields: Fields, column: str, value: object) -> Fields:
    return fields | {next((name for name in fields if plain_name(name) == column), column): value}


@dataclass(frozen=True)
class OpenReading:
    """It also reads a row that the teacher has not answered yet."""

    layout: Reading
    slot: AnswerSlot

    def read(self, fields: Fields, /) -> object:
        return self.layout.read(self.slot.readable(fields))

    def cells(self, fields: Fields, /) -> Cells:
        return self.layout.cells(self.slot.readable(fields))


class View(Record):
    """What a teacher is shown of a row."""

    prompt_format: PromptFormat
    shots: list[Fields] = []
    """Solved rows, which come first."""

    def with_an_answer(self, fields: Fields) -> Fields:
        """Only the prompt matters, but a layout reads no row without an answer."""
        return fields | {MODEL_LABELLED: STAND_IN} if self.prompt_format.prompt else AnswerSlot(None).readable(fields)

    def read(self, fields: Fields) -> Sample:
        return self._layout.read(self.with_an_answer(fields))

    def messages(self, fields: Fields) -> list[Message]:
        """All before the last answer."""
        sample = self.read(fields)
        if isinstance(sample, Pair):
            return [{"role": "user", "content": self._shots.before_pair(sample).prompt}]
        assert isinstance(sample, Chat)
        if sample.uses_tools:
            raise RowError("it has tools, and a teacher writes only text. Give the row its answer, or remove it")
        return [
            {"role": one["role"], "content": one["content"]} for one in self._shots.before_chat(sample).messages[:-1]
        ]

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.prompt_format)

    @cached_property
    def _shots(self) -> Shots:
        return Shots(list(map(self._layout.read, self.shots)))
