"""What travels with an adapter and a merged model, so that each can be used without its run."""

from typing import Any

from regraft.config.schema import Precision, Task
from regraft.models.base import Pin
from regraft.records import Record, StoredRecord

CARD = "regraft.json"


class PromptFormat(Record):
    """How a row becomes the text that a model sees."""

    task: Task
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    system: str | None = None
    chat_template: str | None = None
    """Jinja source, where the tokenizer's own template is not the one in use."""
    chat_template_args: dict[str, Any] = {}  # noqa: RUF012
    allow_special_tokens: bool = False


class Vocabulary(Record):
    """What training does to the base's tokens."""

    new_tokens: list[str]
    trained_ids: list[int]
    """The embedding rows that are trained."""
    stop_ids: list[int]


class Card(StoredRecord):
    base: Pin
    prompt_format: PromptFormat
    vocabulary: Vocabulary
    precision: Precision | None = None
    """What it was trained in; None before training."""
