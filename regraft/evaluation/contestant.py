"""A model that is to be asked, and the format that it is asked in."""

from pathlib import Path

from regraft.config.schema import Dtype
from regraft.config.types import Auto
from regraft.data.eval_rows import RowSet, read_eval_rows
from regraft.data.layouts import Layout
from regraft.data.rows import RowError
from regraft.data.templates import Template
from regraft.errors import InputError
from regraft.models.base import Pin
from regraft.models.card import Card, PromptFormat
from regraft.records import Record


class Contestant(Record):
    title: str
    """For messages, as in "the base" or "version 3"."""
    folder: Path
    adapter: Path | None = None
    """Applied to the model in `folder`."""
    content: str
    """A digest of the files."""
    pin: Pin | None = None
    """Of the model in `folder`, unless regraft made it."""
    card: Card | None
    dtype: Dtype | Auto
    trust_remote_code: bool

    @property
    def new_tokens(self) -> list[str]:
        return self.card.vocabulary.new_tokens if self.card else []

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").is_file() else self.folder

    def own_format(self, rows: RowSet) -> PromptFormat | None:
        """The format that it was trained on, if that says anything about rows of this kind."""
        own = self.card.prompt_format if self.card else None
        return None if own is None or "text" in (own.task, rows.prompt_format.task) else own

    def format_for(self, rows: RowSet) -> PromptFormat:
        own, asked = self.own_format(rows), rows.prompt_format
        if own is None:
            return asked
        if rows.imposes_format:
            return asked.model_copy(update=own.model_dump(include={"chat_template", "chat_template_args"}))
        if asked.prompt and not own.prompt:  # A well-known layout only says which columns hold the text.
            return own.model_copy(update=asked.model_dump(include={"prompt", "completion"}))
        if own.prompt and asked.completion and _columns(own.completion) != _columns(asked.completion):
            # Other wording is the model's own affair. Another column is another truth, and holds for every model.
            own = own.model_copy(update={"completion": asked.completion})
        self._require_readable(own, rows)
        return own

    def _require_readable(self, own: PromptFormat, rows: RowSet) -> None:
        layout = Layout(own, section="its data")
        for held in read_eval_rows(rows.path):
            try:
                layout.read(held.fields)
            except RowError as error:
                raise InputError(
                    f"{held.origin}: {self.title} cannot be asked in the format that it was trained on: "
                    f"{str(error).partition('. ')[0]}. Keep its columns in the evaluation rows. "
                    "To replace a champion without a comparison, use 'regraft promote'."
                ) from None


def _columns(template: str | None) -> list[str]:
    return Template(template or "", "data.completion").columns
