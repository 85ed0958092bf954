"""What travels with an adapter and a merged model: regraft.json, and hashes of the rows that it was trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import field_serializer

from regraft.config.schema.training import Quantization
from regraft.config.schema.types import Task
from regraft.errors import InputError
from regraft.models.base import TRAINED_ROWS, Pin
from regraft.models.sentence_transformers import EmbeddingFormat
from regraft.objectives.interface import Objective
from regraft.objectives.registry import objective_for
from regraft.records import ABSENT_IF_NONE, Record, StoredRecord
from regraft.system.hardware import Precision

METADATA_FILE = "regraft.json"
TOKENIZATION = 2
"""Raised when a row's tokens change. 1 put a BOS token before a text that had one, ignored a row's
`chat_template_kwargs`, and gave a template earlier reasoning only in the field where the row had it."""


class LabelFormat(Record):
    """What a classifier's rows have beside a prompt and a completion."""

    second_prompt: str | None = None
    separator: str | None = None


class PreferenceFormat(Record):
    """What rows with judged answers have beside a prompt and a completion. Of models, only a reward model has it."""

    asked_as: Task
    rejected: str | None = None


class SamplingFormat(Record):
    """How answers are sampled for rows that are scored by rewards. No model's own format has it."""

    asked_as: Task
    temperature: float
    max_new_tokens: int


class ImageFormat(Record):
    """How a model is given images. Each family's processor has its own settings for the size."""

    column: str | None = None
    longest_side: int | None = None
    keeps_own_size: bool = False
    """Whether an image within that limit is left as it is, where the processor would scale it up to the limit."""


class PromptFormat(Record):
    """How a row becomes the text that a model sees."""

    task: Task
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    system: str | None = None
    chat_template: str | None = None
    """Jinja source, where the tokenizer's own template is not the one in use."""
    chat_template_args: dict[str, Any] = {}
    allow_special_tokens: bool = False
    embedding: Annotated[EmbeddingFormat | None, ABSENT_IF_NONE] = None
    classification: Annotated[LabelFormat | None, ABSENT_IF_NONE] = None
    preference: Annotated[PreferenceFormat | None, ABSENT_IF_NONE] = None
    sampling: Annotated[SamplingFormat | None, ABSENT_IF_NONE] = None
    vision: Annotated[ImageFormat | None, ABSENT_IF_NONE] = None
    context: Annotated[str | None, ABSENT_IF_NONE] = None
    """A template for what a teacher is shown before the prompt. No model's own format has it."""

    @property
    def objective(self) -> Objective:
        """The one that scores and serves a model of this format, whichever one trained it."""
        return objective_for(self.task)

    @property
    def asked_as(self) -> str:
        """The task by whose layout the prompt is written."""
        return own.asked_as if (own := self.preference or self.sampling) else self.task

    @property
    def as_asked(self) -> "PromptFormat":
        """That of a language model which is trained on such rows."""
        return self.model_copy(update={"task": self.asked_as, "preference": None, "sampling": None})

    @property
    def prompts(self) -> list[str]:
        """Two for a pair of texts."""
        second = self.classification.second_prompt if self.classification else None
        return [prompt for prompt in (self.prompt, second) if prompt]

    def summary(self) -> str:
        """As JSON, without what is long or quotes the rows."""
        left_out: Any = {"chat_template": True, "embedding": {"examples"}}
        return self.model_dump_json(indent=2, exclude_defaults=True, exclude=left_out)


class Vocabulary(Record):
    """What training does to the base's tokens."""

    new_tokens: list[str]
    trained_ids: list[int]
    """The embedding rows that this run's config has trained. The adapter may hold a parent's beside them."""
    stop_ids: list[int]


class Origin(Record):
    """The run that trained a model."""

    name: str
    run: str
    data_digest: str
    train_rows: int
    unfinished_at_step: int | None = None

    @property
    def model_id(self) -> str:
        """Two trainings of one run count as one model, although their last bits may differ."""
        return self.run if self.unfinished_at_step is None else f"{self.run}-step-{self.unfinished_at_step}"


class ModelMetadata(StoredRecord):
    format_version: int = 2
    """2 added `quantization`, without which an adapter would be merged into the wrong weights."""
    newest_format: ClassVar[int] = 6
    """3 added `prompt_format.embedding`, 4 `prompt_format.classification`, 5 `prompt_format.preference` and 6
    `prompt_format.vision`. A file has the lowest that it needs, so that earlier releases read it."""
    base: Pin
    prompt_format: PromptFormat
    vocabulary: Vocabulary
    precision: Precision | None = None
    """What it was trained in; None before training."""
    quantization: Quantization | None = None
    """What the base was rounded to for training."""
    origin: Origin | None = None
    tokenization: int = 1
    """The one that it was trained with, and so is asked with."""

    @field_serializer("format_version")
    def _format_needed(self, version: int) -> int:
        own = self.prompt_format
        return (
            6 if own.vision else 5 if own.preference else 4 if own.classification else 3 if own.embedding else version
        )

    @property
    def objective(self) -> Objective:
        return self.prompt_format.objective

    @property
    def may_lack_towers(self) -> bool:
        """regraft 0.1.0 adapted only the language model inside some multimodal bases, under that one's module names."""
        return self.tokenization == 1

    def at_step(self, step: int, last_step: int) -> "ModelMetadata":
        unfinished = {"unfinished_at_step": None if step == last_step else step}
        return self.model_copy(update={"origin": self.origin and self.origin.model_copy(update=unfinished)})


def read_metadata(folder: Path) -> ModelMetadata | None:
    return ModelMetadata.load_if_there(folder / METADATA_FILE)


def save_trained_rows(folder: Path, *hashes: ArrayLike) -> None:
    np.save(folder / TRAINED_ROWS, distinct(np.concatenate([np.asarray(part, "<u8") for part in hashes])))


def distinct(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Sorted. `np.unique` goes by way of a hash table, which takes a hundred times as long for these."""
    ordered = np.sort(hashes)
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))


class TrainedRows:
    """Empty for a model that does not say what it was trained on."""

    def __init__(self, folder: Path) -> None:
        path = folder / TRAINED_ROWS
        try:
            self.hashes = np.load(path) if path.is_file() else np.empty(0, "<u8")
        except (ValueError, EOFError):
            raise InputError(f"{path} is damaged. Restore the file.") from None

    def has_any(self, hashes: Sequence[int]) -> bool:
        return bool(is_among(np.array(hashes, "<u8"), self.hashes).any())


def is_among(wanted: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> NDArray[np.bool_]:
    return ordered.searchsorted(wanted, "left") < ordered.searchsorted(wanted, "right")
