"""Finds what a trainer saved last in its output folder: the Hugging Face Trainer's, TRL's, FlagEmbedding's or m4's."""

import logging
import re
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from regraft.errors import InputError
from regraft.lora.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_head, read_settings, tensor_shapes
from regraft.models.base import M4_MODEL, NO_HEAD, linked_with_tokenizer
from regraft.models.card import CARD
from regraft.models.tokenizer import has_tokenizer, tokenizer_files
from regraft.records import Record, digest, file_digest, read_json_object

log = logging.getLogger(__name__)

PICKLED_WEIGHTS = "adapter_model.bin"

_NUMBERED = re.compile(r"(checkpoint|opt_step)-(?P<step>\d+)")
_M4_ADAPTER, _M4_MARKER = "unwrapped_adapter", "finished-saving"
_TRAINER_MARKER = "trainer_state.json"
_FLAG_EMBEDDING_TABLE = "embedding/emb.pth"


class SavedAdapter(Record):
    """An adapter, and what its tool keeps of it in other places."""

    folder: Path
    tokenizer: Path | None = None
    base: Path | None = None
    """m4 also trains weights outside the adapter, so its own copy of the base is the one to use."""
    table: Path | None = None
    """FlagEmbedding's input table, with the added tokens' rows."""

    @property
    def weights(self) -> Path:
        return self.folder / (ADAPTER_WEIGHTS if (self.folder / ADAPTER_WEIGHTS).is_file() else PICKLED_WEIGHTS)

    @property
    def content(self) -> str:
        files = [self.folder / ADAPTER_CONFIG, self.weights, self.table]
        files += tokenizer_files(self.tokenizer) if self.tokenizer else []
        return digest([file_digest(path) for path in files if path])

    @property
    def is_plain_peft(self) -> bool:
        """Whether its folder alone makes an adapter. Another tool's may have to be moved under the base's head."""
        is_scattered = self.base or self.table or self.tokenizer not in (None, self.folder)
        lacks_a_head = adapter_head(read_settings(self.folder)) == NO_HEAD and not (self.folder / CARD).is_file()
        return self.weights.name == ADAPTER_WEIGHTS and not (is_scattered or lacks_a_head)

    @property
    def is_standard(self) -> bool:
        """Also without copies of the token tables, which PEFT saves at whatever length their trainer chose."""
        if not self.is_plain_peft or (self.folder / CARD).is_file():
            return self.is_plain_peft
        shapes = tensor_shapes(self.folder)
        return not any(
            len(shapes[name]) == 2 and not re.search("lora_|trainable_tokens_delta", name) for name in shapes
        )


def latest_save(folder: Path) -> Path:
    """`folder` itself, unless it has only checkpoints. A final model is never passed over, however damaged."""
    numbered = {int(found["step"]): path for path in folder.glob("*-*") if (found := _NUMBERED.fullmatch(path.name))}
    if not numbered or any((folder / name).is_file() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "config.json")):
        if (folder / M4_MODEL).is_dir() and not (folder / _M4_MARKER).exists():
            raise InputError(f"{folder} has no {_M4_MARKER}, so m4 did not finish it. Name an earlier step.")
        return folder
    has_markers = any((path / _TRAINER_MARKER).is_file() for path in numbered.values())
    for _, path in sorted(numbered.items(), reverse=True):
        marker = _M4_MARKER if path.name.startswith("opt_step") else _TRAINER_MARKER if has_markers else None
        if (flaw := _flaw(path, marker)) is None:
            log.warning("%s has no final model, so %s is used, the latest that is complete.", folder, path.name)
            return path
        log.warning("Skipping %s: %s.", path, flaw)
    raise InputError(f"{folder} has no final model and no complete checkpoint. Let its training save one.")


def adapter_in(save: Path) -> SavedAdapter | None:
    folder = save / _M4_ADAPTER if (save / _M4_ADAPTER).is_dir() else save
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    tables = (place / _FLAG_EMBEDDING_TABLE for place in _places(save))
    return SavedAdapter(
        folder=folder,
        tokenizer=folder if has_tokenizer(folder) else tokenizer_of(save),
        base=save / M4_MODEL if (save / M4_MODEL / "config.json").is_file() else None,
        table=next((path for path in tables if path.is_file()), None),
    )


def model_in(save: Path) -> Path:
    return save / M4_MODEL if (save / M4_MODEL).is_dir() else save


def model_with_tokenizer(save: Path) -> Path:
    """One folder that has both."""
    model, tokenizer = model_in(save), tokenizer_of(save)
    if tokenizer is None or tokenizer == model or not (model / "config.json").is_file():
        return model
    return linked_with_tokenizer(model, tokenizer)


def tokenizer_of(save: Path) -> Path | None:
    return next(filter(has_tokenizer, [model_in(save), save / "tokenizer", *_places(save)]), None)


def _places(save: Path) -> list[Path]:
    """What does not change in training is saved once, beside the checkpoints."""
    return [save, save.parent] if _NUMBERED.fullmatch(save.name) else [save]


def _flaw(save: Path, marker: str | None) -> str | None:
    if marker and not (save / marker).exists():
        return f"it has no {marker}, which is written after the weights"
    adapter = adapter_in(save)
    files = [adapter.weights] if adapter else _weight_files(model_in(save))
    unreadable = (f"{path.name} is missing or cut short" for path in files if not _is_readable(path))
    return next(unreadable, None) if files else "it has neither an adapter nor a model"


def _weight_files(model: Path) -> list[Path]:
    if not (model / "config.json").is_file():
        return []
    for index in model.glob("*.index.json"):
        return [model / name for name in set(read_json_object(index).get("weight_map", {}).values())]
    return [*model.glob("model*.safetensors"), *model.glob("pytorch_model*.bin")]


def _is_readable(weights: Path) -> bool:
    """Both formats say how long they are: safetensors in its header, and torch's in the zip directory at its end."""
    if weights.suffix == ".bin":
        return zipfile.is_zipfile(weights)
    try:
        with safe_open(weights, "np"):
            return True
    except (OSError, SafetensorError):
        return False
