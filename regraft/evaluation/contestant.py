"""A model that is to be asked, and the format that it is asked in."""

from pathlib import Path

from regraft.config import Config
from regraft.config.schema import DataConfig, Dtype
from regraft.config.types import Auto
from regraft.data.embedding.formats import format_of_folder
from regraft.data.eval_rows import RowSet, read_eval_rows
from regraft.data.layouts import Layout
from regraft.data.rows import RowError
from regraft.data.templates import Template
from regraft.errors import InputError
from regraft.models.base import Pin
from regraft.models.card import Card, PromptFormat
from regraft.models.embedding_format import EmbeddingFormat
from regraft.models.sentence_files import has_sentence_files
from regraft.models.tokenizer import has_chat_template, tokenizer_folder
from regraft.records import Record

_WELL_KNOWN_ANSWERS = (["completion"], ["output"])
_OTHER_KIND = "Give each kind of model a config and a name of its own."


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
    is_in_service: bool = False
    """Such a model is served through its own chat template, whichever one the config trains."""
    writes_text: bool = True
    """False for an encoder."""

    @property
    def only_embeds(self) -> bool:
        return not self.writes_text or bool(self.card and self.card.prompt_format.embedding)

    @property
    def is_embedder(self) -> bool:
        return self.only_embeds or (self.card is None and has_sentence_files(self.folder))

    def own_embedding_format(self, config: Config | None = None) -> EmbeddingFormat:
        """The one that it was trained with, or else what its files say, under what `config` does."""
        trained = self.card and self.card.prompt_format.embedding
        return trained or format_of_folder(config, self.folder, self.tokenizer_folder, self.trust_remote_code)

    @property
    def new_tokens(self) -> list[str]:
        return self.card.vocabulary.new_tokens if self.card else []

    @property
    def tokenizer_folder(self) -> Path:
        return tokenizer_folder(self.adapter, self.folder)

    def own_format(self, rows: RowSet) -> PromptFormat | None:
        """The format that it was trained on, if that says anything about rows of this kind."""
        own = self.card.prompt_format if self.card else None
        return None if own is None or "text" in (own.task, rows.prompt_format.task) else own

    def format_for(self, rows: RowSet) -> PromptFormat:
        if rows.prompt_format.embedding:
            return self._format_for_embedding(rows)
        if self.only_embeds:
            raise InputError(f"These rows are a language model's, but {self.title} is an embedder. {_OTHER_KIND}")
        own, asked = self.own_format(rows), rows.prompt_format
        if own is None:
            keeps_own = self.is_in_service and has_chat_template(self.tokenizer_folder)
            return asked.model_copy(update={"chat_template": None}) if keeps_own else asked
        if rows.imposes_format:
            kept = {"chat_template", "chat_template_args"} | (set() if rows.imposes_system else {"system"})
            return asked.model_copy(update=own.model_dump(include=kept))
        if asked.prompt and not own.prompt:
            has_same_truth = _columns(asked.completion) in _WELL_KNOWN_ANSWERS
            if has_same_truth and _first_unreadable(own, rows) is None:
                return own
            return own.model_copy(update=asked.model_dump(include={"prompt", "completion"}))
        if own.prompt and asked.completion and _columns(own.completion) != _columns(asked.completion):
            # Other wording is the model's own affair. Another column is another truth, and holds for every model.
            own = own.model_copy(update={"completion": asked.completion})
        if unreadable := _first_unreadable(own, rows):
            origin, problem = unreadable
            raise InputError(
                f"{origin}: {self.title} cannot be asked in the format that it was trained on: {problem}. Keep its "
                "columns in the evaluation rows. To replace a champion without a comparison, use 'regraft promote'."
            )
        return own

    def published_format(self, asked: PromptFormat) -> PromptFormat | None:
        """An embedder's own, where it differs. In another one it could be beaten by a model that is worse."""
        if not (asked.embedding and has_sentence_files(self.folder)):
            return None
        own = self.own_embedding_format()
        limit = min(own.max_length, max(asked.embedding.max_length, DataConfig().max_length))
        own = own.model_copy(update={"max_length": limit, "dimensions": asked.embedding.dimensions})
        return PromptFormat(task="embedding", embedding=own) if own != asked.embedding else None

    def _format_for_embedding(self, rows: RowSet) -> PromptFormat:
        if self.is_in_service and not self.is_embedder:
            raise InputError(f"These rows are an embedder's, but {self.title} is a language model. {_OTHER_KIND}")
        has_own = self.is_in_service or (self.card and self.card.prompt_format.embedding)
        return PromptFormat(task="embedding", embedding=self.own_embedding_format()) if has_own else rows.prompt_format


def _first_unreadable(prompt_format: PromptFormat, rows: RowSet) -> tuple[str, str] | None:
    """Where it is, and what is wrong."""
    layout = Layout(prompt_format, section="its data")
    for held in read_eval_rows(rows.path):
        try:
            layout.read(held.fields)
        except RowError as error:
            return held.origin, str(error).partition(". ")[0]
    return None


def _columns(template: str | None) -> list[str]:
    return Template(template or "", "data.completion").columns
