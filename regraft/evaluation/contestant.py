"""A model that is to be asked, and the format that it is asked in."""

from pathlib import Path

from regraft.config.schema import Dtype
from regraft.config.types import Auto
from regraft.errors import InputError
from regraft.models.base import Head, Pin
from regraft.models.card import Card
from regraft.models.tokenizer import tokenizer_folder
from regraft.objectives.interface import Objective
from regraft.objectives.registry import default_objective, recognise_model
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
    is_in_service: bool = False
    """Such a model is served through its own chat template, whichever one the config trains."""
    writes_text: bool = True
    """False for an encoder."""

    @property
    def objective(self) -> Objective:
        """The one that serves it."""
        return (
            self.card.objective if self.card else recognise_model(self.folder, self.writes_text) or default_objective()
        )

    @property
    def only_objective(self) -> Objective | None:
        """None for a decoder that regraft did not train, which could be scored by any."""
        return self.objective if self.card or not self.writes_text else None

    def require_head(self, wanted: Head, own: Objective | None) -> None:
        if own and own.head != wanted:
            raise InputError(
                f"These rows are {wanted.makes}'s, but {self.title} is {own.head.makes}. "
                "Give each kind of model a config and a name of its own."
            )

    @property
    def new_tokens(self) -> list[str]:
        return self.card.vocabulary.new_tokens if self.card else []

    @property
    def tokenizer_folder(self) -> Path:
        return tokenizer_folder(self.adapter, self.folder)
