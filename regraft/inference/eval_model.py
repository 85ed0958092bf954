"""A model that is to be run, and where it goes: a copy on each GPU if it fits, or else one across them."""

from collections.abc import Iterable
from pathlib import Path

from regraft.config.schema.types import Auto
from regraft.errors import InputError
from regraft.models.base import BYTES, Head, Pin, count_weights
from regraft.models.metadata import TOKENIZATION, ModelMetadata
from regraft.models.tokenizer import tokenizer_folder
from regraft.objectives.interface import Objective
from regraft.objectives.registry import default_objective, recognise_model
from regraft.records import Record
from regraft.system import hardware
from regraft.system.hardware import Dtype

SHARE = "REGRAFT_SHARE"
"""Which of the processes this is, and so which GPU and which part of the rows it takes."""
# The rest is for the cache and the logits.
_MOST_MEMORY_FOR_WEIGHTS = 0.8


class EvalModel(Record):
    title: str
    """For messages, as in "the base" or "version 3"."""
    folder: Path
    adapter: Path | None = None
    """Applied to the model in `folder`."""
    content: str
    """A digest of the files."""
    pin: Pin | None = None
    """Of the model in `folder`, unless regraft made it."""
    metadata: ModelMetadata | None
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
            self.metadata.objective
            if self.metadata
            else recognise_model(self.folder, self.writes_text) or default_objective()
        )

    @property
    def only_objective(self) -> Objective | None:
        """None for a decoder that regraft did not train, which could be scored by any."""
        return self.objective if self.metadata or not self.writes_text else None

    def require_head(self, wanted: Head, own: Objective | None) -> None:
        if own and own.head != wanted:
            raise InputError(
                f"These rows are {wanted.makes}'s, but {self.title} is {own.head.makes}. "
                "Give each kind of model a config and a name of its own."
            )

    @property
    def new_tokens(self) -> list[str]:
        return self.metadata.vocabulary.new_tokens if self.metadata else []

    @property
    def tokenization(self) -> int:
        return self.metadata.tokenization if self.metadata else TOKENIZATION

    @property
    def tokenizer_folder(self) -> Path:
        return tokenizer_folder(self.adapter, self.folder)


def fits_one_gpu(eval_model: EvalModel) -> bool:
    """True without a GPU, where there is no other place for it."""
    if not hardware.gpu_count():
        return True
    dtype = hardware.resolve_precision(eval_model.dtype)
    size = count_weights(eval_model.folder) * BYTES[dtype]
    return size <= hardware.gpu_memory() * _MOST_MEMORY_FOR_WEIGHTS


def count_processes(eval_models: Iterable[EvalModel]) -> int:
    return max(1, hardware.gpu_count()) if all(map(fits_one_gpu, eval_models)) else 1
