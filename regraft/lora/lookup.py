"""Finds the adapter and its base in a run, a checkpoint, or a folder of the Trainer, TRL, FlagEmbedding or m4."""

import logging
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from regraft.config.schema.training import ModelConfig
from regraft.config.schema.types import Auto
from regraft.errors import InputError
from regraft.lora.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_head, read_settings, tensor_shapes
from regraft.models.base import (
    LM_HEAD,
    M4_MODEL,
    NO_HEAD,
    Base,
    Head,
    describe_base,
    fetch_weights,
    linked_with_tokenizer,
)
from regraft.models.metadata import METADATA_FILE, ModelMetadata, read_metadata
from regraft.models.tokenizer import has_tokenizer, tokenizer_files
from regraft.records import Record, digest, file_digest, read_json_object
from regraft.runs.folder import RunFolder, list_checkpoints
from regraft.system import folders
from regraft.system.hardware import Dtype
from regraft.system.jobs import run_job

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
    matrix: Path | None = None
    """FlagEmbedding's input embedding matrix, with the added tokens' rows."""

    @property
    def weights(self) -> Path:
        return self.folder / (ADAPTER_WEIGHTS if (self.folder / ADAPTER_WEIGHTS).is_file() else PICKLED_WEIGHTS)

    @property
    def content(self) -> str:
        files = [self.folder / ADAPTER_CONFIG, self.weights, self.matrix]
        files += tokenizer_files(self.tokenizer) if self.tokenizer else []
        return digest([file_digest(path) for path in files if path])

    @property
    def is_plain_peft(self) -> bool:
        """Whether its folder alone makes an adapter. Another tool's may have to be moved under the base's head."""
        is_scattered = self.base or self.matrix or self.tokenizer not in (None, self.folder)
        lacks_a_head = (
            adapter_head(read_settings(self.folder)) == NO_HEAD and not (self.folder / METADATA_FILE).is_file()
        )
        return self.weights.name == ADAPTER_WEIGHTS and not (is_scattered or lacks_a_head)

    @property
    def is_standard(self) -> bool:
        """Also without copies of the embedding matrices, which PEFT saves at whatever length their trainer chose."""
        if not self.is_plain_peft or (self.folder / METADATA_FILE).is_file():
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
    matrices = (place / _FLAG_EMBEDDING_TABLE for place in _places(save))
    return SavedAdapter(
        folder=folder,
        tokenizer=folder if has_tokenizer(folder) else tokenizer_of(save),
        base=save / M4_MODEL if (save / M4_MODEL / "config.json").is_file() else None,
        matrix=next((path for path in matrices if path.is_file()), None),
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


def find_adapter(source: Path, base_name: str | None = None, trust_remote_code: bool = False) -> Path:
    return as_standard(find_saved_adapter(source), base_name, trust_remote_code)


def as_standard(saved: SavedAdapter, base_name: str | None, trust_remote_code: bool) -> Path:
    """A plain PEFT folder. The base is looked for only if another tool's folder has to be converted."""
    if saved.is_standard:
        return saved.folder
    name = base_name or (str(saved.base) if saved.base else None)
    return standard_adapter(saved, find_base(saved.folder, read_metadata(saved.folder), name, trust_remote_code))


def find_saved_adapter(source: Path) -> SavedAdapter:
    save = _in_a_run(source) or _latest_intact_save(source)
    saved = adapter_in(save)
    if saved is None and (model_in(save) / "config.json").is_file():
        raise InputError(f"{save} holds a whole model and no adapter. Use it as it is, or name it as model.base.")
    if saved is None or not saved.weights.is_file():
        missing = ADAPTER_WEIGHTS if saved else ADAPTER_CONFIG
        raise InputError(f"{save} has no {missing}. Name a run folder, a checkpoint or a PEFT adapter.")
    return saved


def _in_a_run(source: Path) -> Path | None:
    """Never an older checkpoint in place of a run's adapter: that would pass off a half-trained model as the result."""
    run = RunFolder(root=source)
    adapter = run.adapter if run.adapter.is_dir() else source
    checkpoints = [str(path) for path in list_checkpoints(run.checkpoints).values()]
    alternative = f" To use a checkpoint, name it, as in {checkpoints[0]}." if checkpoints else ""
    is_ours = (adapter / folders.MANIFEST).exists() or adapter != source
    if is_ours and (damage := folders.find_damage(adapter)):
        raise InputError(f"{adapter} is damaged: {damage}. Run its config again to rebuild it.{alternative}")
    if checkpoints and adapter == source:
        raise InputError(f"The run in {source} has no final adapter. Run its config again to finish it.{alternative}")
    return adapter if is_ours else None


def _latest_intact_save(source: Path) -> Path:
    """`source` may be a run's own folder of checkpoints."""
    save = latest_save(source)
    if (save / folders.MANIFEST).exists() and (damage := folders.find_damage(save)):
        raise InputError(f"{save} is damaged: {damage}. Name another checkpoint.")
    return save


def find_base(adapter: Path, metadata: ModelMetadata | None, base_name: str | None, trust_remote_code: bool) -> Base:
    peft_config = read_settings(adapter)
    name = base_name or peft_config.get("base_model_name_or_path")
    if not name:
        raise InputError(f"{adapter / ADAPTER_CONFIG} names no base model. Pass --base.")
    head = metadata.objective.head if metadata else None
    base = named_base(name, None if base_name else peft_config.get("revision"), trust_remote_code, head)
    if metadata and base.pin.revision != metadata.base.revision:
        if not base_name:
            raise InputError(f"{name} has changed since this adapter was trained on it. Restore it, or pass --base.")
        log.warning("%s is not the very model that this adapter was trained on.", name)
    return base


def named_base(name: str, revision: str | None, trust_remote_code: bool, head: Head | None = LM_HEAD) -> Base:
    """A hub id or a folder, from a command line or an adapter's files."""
    is_folder = Path(name).is_dir()
    settings = ModelConfig(
        base=str(Path(name).resolve()) if is_folder else name,
        revision=None if is_folder else revision,
        trust_remote_code=trust_remote_code,
    )
    try:
        return describe_base(settings, head=head)
    except InputError as error:
        raise InputError(f"{error} (For this command, use --base and --trust-remote-code.)") from None


@dataclass(frozen=True)
class LoadOptions:
    dtype: Dtype | Auto = "auto"
    """`auto` is a merged model's own precision, and for any other the one that suits the machine."""
    base: str | None = None
    """In place of the one that an adapter names."""
    trust_remote_code: bool = False


class ConversionJob(Record):
    saved: SavedAdapter
    base: Base
    out: Path


def standard_adapter(saved: SavedAdapter, base: Base) -> Path:
    """Its own folder, or a converted copy in the cache."""
    if saved.is_standard:
        return saved.folder

    def build(out: Path) -> None:
        fetch_weights(base)
        job = ConversionJob(saved=saved, base=base, out=out)
        run_job("Reading the adapter", "regraft.lora.conversion:convert_adapter", job)

    key = digest(saved.content, base.pin, base.head.output)
    return folders.cached("adapters", key, build)
