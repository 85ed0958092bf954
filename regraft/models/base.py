"""Finds the base model, pins its content and reads its shape, all without loading weights."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import transformers
from safetensors import SafetensorError, safe_open

from regraft.config.schema.training import ModelConfig
from regraft.errors import InputError, RemoteCodeError, first_line
from regraft.models import hub
from regraft.models.multimodal import PROCESSOR_FILES, auto_class_for, writes_without_images
from regraft.models.sentence_transformers import pooling_file
from regraft.models.tokenizer import has_tokenizer, tokenizer_files
from regraft.records import Record, StoredRecord, digest, file_digest, read_json_object
from regraft.system import folders
from regraft.system.folders import user_path
from regraft.system.hardware import Dtype, require_bitsandbytes

# Not .bin or .safetensors, which an inference server would take for weights.
TRAINED_ROWS = "trained_rows.npy"
M4_MODEL = "unwrapped_model"
"""m4 keeps its tokenizer beside this folder."""
_WEIGHT_SUFFIXES = {".safetensors", ".bin"}
_MODEL_SUFFIXES = _WEIGHT_SUFFIXES | {".json", ".txt", ".model", ".jinja", ".tiktoken", ".py"}
_RECORD, _LAYOUT = "shape.json", 3
DEQUANTIZED = {"bitsandbytes": "with bitsandbytes", "fp8": "in FP8", "mxfp4": "in MXFP4"}
"""The ways to store a base that regraft can train on, by transformers' `quant_method`."""
BYTES: dict[Dtype, int] = {"fp32": 4, "bf16": 2, "fp16": 2}
_DTYPE_NAMES: dict[str, Dtype] = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}


class Pin(Record):
    """Which model, exactly."""

    source: str
    """A hub id or an absolute path."""
    revision: str
    """The hub's commit, or a digest of the folder's files."""
    on_hub: bool

    @property
    def peft_settings(self) -> dict[str, str | None]:
        """How an adapter's config names it."""
        return {"base_model_name_or_path": self.source, "revision": self.revision if self.on_hub else None}


class Shape(StoredRecord):
    model_type: str
    hidden_size: int | None
    max_positions: int | None
    is_causal_lm: bool = True
    """Whether its architecture can write text. The files may still lack the head."""


class Head(Record):
    """What is put on a base's last layer. An objective names one."""

    auto_class: str
    peft_task_type: str
    output: Literal["logits", "states"]
    needs_decoder: bool
    makes: str
    """For messages."""
    keeps_towers: bool = True
    """False for an adapter that was made for only the language model inside a multimodal base."""
    new_layer: str | None = None
    """One with a single output, which a base may lack. It is then loaded as zeros. An adapter trains it whole."""

    @property
    def settings(self) -> dict[str, int]:
        """For the model's config."""
        return {"num_labels": 1} if self.new_layer else {}


LM_HEAD = Head(
    auto_class="AutoModelForCausalLM",
    peft_task_type="CAUSAL_LM",
    output="logits",
    needs_decoder=True,
    makes="a language model",
)
NO_HEAD = Head(
    auto_class="AutoModel",
    peft_task_type="FEATURE_EXTRACTION",
    output="states",
    needs_decoder=False,
    makes="an embedder",
)
LABEL_HEAD = NO_HEAD.model_copy(update={"makes": "a classifier"})
"""Its linear layer lies outside the transformers model, after the pooling."""
SCORE_LAYER = "score"
SCALAR_HEAD = Head(
    auto_class="AutoModelForSequenceClassification",
    peft_task_type="SEQ_CLS",
    output="states",
    needs_decoder=True,
    makes="a reward model",
    new_layer=SCORE_LAYER,
)
HEADS = {head.peft_task_type: head for head in (LM_HEAD, NO_HEAD, SCALAR_HEAD)}


class Base(Record):
    pin: Pin
    shape: Shape
    folder: Path
    trust_remote_code: bool
    head: Head = LM_HEAD


def describe_base(settings: ModelConfig, pinned: Pin | None = None, head: Head | None = LM_HEAD) -> Base:
    """With `pinned`, a hub model is taken at that commit, although its branch may have moved on.

    A `head` of None is a language model's, if the architecture can have one.
    """
    if pinned and pinned.on_hub:
        settings = settings.model_copy(update={"revision": pinned.revision})
    pin, folder = _locate(settings)
    trusted = settings.trust_remote_code
    entry = record_folder(pin)
    with folders.locked(entry):
        folders.ensure(
            entry, digest(trusted, _LAYOUT), lambda out: read_shape(folder, pin.source, trusted).save(out / _RECORD)
        )
    shape = Shape.load(entry / _RECORD)
    head = head or (LM_HEAD if shape.is_causal_lm else NO_HEAD)
    if head.needs_decoder and not shape.is_causal_lm:
        raise InputError(
            f"model.base: {pin.source} ({shape.model_type}) is not a causal language model. "
            "Choose one, or set task: classification or task: embedding."
        )
    return Base(pin=pin, shape=shape, folder=folder, trust_remote_code=trusted, head=head)


def pin_base(settings: ModelConfig) -> Pin:
    return _locate(settings)[0]


def fetch_weights(base: Base) -> None:
    if base.pin.on_hub:
        hub.download_weights(base.pin.source, base.folder)


def record_folder(pin: Pin) -> Path:
    return folders.cache_entry("models", pin.revision)


def model_files(folder: Path) -> list[Path]:
    """What it takes to load the model, and none of a trainer's leftovers."""
    files = (path for path in folder.iterdir() if path.is_file() and path.name != folders.MANIFEST)
    kept = [path for path in files if path.suffix in _MODEL_SUFFIXES or path.name == TRAINED_ROWS]
    return [path for path in kept if path.suffix != ".bin" or path.name.startswith("pytorch_model")]


def linked_with_tokenizer(model: Path, tokenizer: Path) -> Path:
    """A folder of links to the files of both."""
    files = {
        path.name: path for path in (*tokenizer.glob(PROCESSOR_FILES), *model_files(model), *tokenizer_files(tokenizer))
    }
    folder = folders.cache_entry("linked", digest(files))
    folder.mkdir(exist_ok=True)
    for name, path in files.items():
        with suppress(FileExistsError):
            (folder / name).symlink_to(path)
    return folder


def _locate(settings: ModelConfig) -> tuple[Pin, Path]:
    folder = user_path(settings.base)
    if folder.is_absolute():
        if settings.revision:
            raise InputError(f"model.revision is for hub models, but model.base is the folder {folder}. Remove it.")
        folder = folder.resolve()
        pin, tokenizer = (
            Pin(source=str(folder), revision=_folder_digest(folder), on_hub=False),
            folder.parent / "tokenizer",
        )
        is_from_m4 = folder.name == M4_MODEL and has_tokenizer(tokenizer) and not has_tokenizer(folder)
        return pin, linked_with_tokenizer(folder, tokenizer) if is_from_m4 else folder
    snapshot = hub.download_description(settings.base, settings.revision, with_code=settings.trust_remote_code)
    return Pin(source=settings.base, revision=snapshot.name, on_hub=True), snapshot


def _folder_digest(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise InputError(f"model.base: {folder} {problem}. Name a hub id, or a folder written by save_pretrained.")
    files = [path for path in folder.iterdir() if path.suffix in _MODEL_SUFFIXES and path.is_file()]
    if not any(path.suffix in _WEIGHT_SUFFIXES for path in files):
        raise InputError(f"model.base: {folder} has no weights. Copy the model's .safetensors files into it.")
    named = {path.name: path for path in files}
    if (pooling := pooling_file(folder)) and (folder / pooling).is_file():
        named[pooling] = folder / pooling
    stats = ((name, path, path.stat()) for name, path in named.items())
    return digest({name: _remembered_digest(path, stat.st_size, stat.st_ctime_ns) for name, path, stat in stats})


@lru_cache(maxsize=1024)
def _remembered_digest(path: Path, size: int, changed_at: int) -> str:
    """A sweep pins its base for every trial, and weights are slow to hash."""
    return file_digest(path)


def read_shape(folder: Path, name: str, trust_remote_code: bool) -> Shape:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # A damaged config can raise anything.
        stated = read_json_object(folder / "config.json")
        is_unknown = str(stated.get("model_type")) not in transformers.CONFIG_MAPPING
        if is_unknown and not trust_remote_code and "AutoConfig" in stated.get("auto_map", {}):
            raise RemoteCodeError(
                f"model.base: {name} runs code of its own. Read it, then set model.trust_remote_code: true."
            ) from None
        raise InputError(f"model.base: transformers cannot read {name}: {first_line(error)}.") from None
    if config.is_encoder_decoder:
        raise InputError(
            f"model.base: {name} ({config.model_type}) is not a causal language model, nor an encoder. Choose one."
        )
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    return Shape(
        model_type=config.model_type,
        hidden_size=getattr(text, "hidden_size", None),
        max_positions=positions if positions and positions > 0 else None,
        is_causal_lm=_is_causal_lm(config, trust_remote_code),
    )


def read_text_config(folder: Path, trust_remote_code: bool) -> Any:
    """Of a model that `read_shape` has accepted."""
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code).get_text_config()


def _is_causal_lm(config: Any, trust_remote_code: bool) -> bool:
    """BERT's kin have a class for it too, which attends both ways unless they are made decoders."""
    is_masked = any(name.endswith("ForMaskedLM") for name in config.architectures or [])
    is_written_as_one = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or [])
    if is_masked or (type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_written_as_one):
        return False
    has_own_class = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return has_own_class or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or writes_without_images(config)


def auto_class_in(folder: Path, head: Head, trust_remote_code: bool) -> tuple[Any, Any]:
    """The class that loads the model in `folder` under this head, and its config."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code, **head.settings)
    has_own_class = trust_remote_code and head.auto_class in getattr(config, "auto_map", {})
    if head.new_layer and not (has_own_class or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING):
        raise InputError(f"transformers cannot make {head.makes} of a {config.model_type} model. Choose another base.")
    return auto_class_for(config, head.auto_class, head.keeps_towers and not has_own_class), config


def skeleton(base: Base) -> Any:
    """The model without any weights."""
    import torch

    auto_class, config = auto_class_in(base.folder, base.head, base.trust_remote_code)
    with torch.device("meta"), needing_packages(base.pin.source):
        return auto_class.from_config(config, trust_remote_code=base.trust_remote_code)


@contextmanager
def needing_packages(name: str) -> Iterator[None]:
    """Some architectures need one that regraft does not install, as Gemma 3n needs timm."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"model.base: {name} cannot be built: {' '.join(str(error).split()).rstrip('.')}.") from None


def stored_quantization(folder: Path) -> dict[str, Any]:
    """transformers' `quantization_config`. Empty for plain weights."""
    config = read_json_object(folder / "config.json") if (folder / "config.json").is_file() else {}
    return dict(config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {})


def quantization_method(settings: dict[str, Any]) -> str | None:
    """Early bitsandbytes models name none."""
    return str(settings.get("quant_method", "bitsandbytes")).lower() if settings else None


def require_mergeable(base: Base) -> None:
    method = quantization_method(settings := stored_quantization(base.folder))
    if method and method not in DEQUANTIZED:
        raise InputError(
            f"model.base: {base.pin.source} is quantised with {method}, into which no adapter can be merged. Name the "
            "unquantised model. To train it in 4 bits, set model.quantization: nf4."
        )
    if method == "bitsandbytes" and not settings.get("load_in_8bit"):
        require_bitsandbytes("A base that is stored in 4 bits")


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that are there, whatever an index calls them."""
    return sorted(
        {*folder.glob("model*.safetensors"), *filter(Path.is_file, map(folder.joinpath, hub.indexed_weights(folder)))}
    )


def stored_dtype(folder: Path) -> Dtype | None:
    """None unless all the weights have the same one."""
    floats = [name for name in _count_by_dtype(folder) if "F" in name]
    return _DTYPE_NAMES.get(floats[0]) if len(floats) == 1 else None


def count_weights(folder: Path) -> int:
    """Pickles have no header, and are taken to hold half precision."""
    counts = _count_by_dtype(folder)
    in_4_bits = counts["U8"]  # two to a byte
    return counts.total() + in_4_bits or sum(path.stat().st_size for path in folder.glob("pytorch_model*.bin")) // 2


def _count_by_dtype(folder: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    try:
        for path in weight_files(folder):
            with safe_open(path, "numpy") as file:
                for part in map(file.get_slice, file.keys()):
                    counts[part.get_dtype()] += math.prod(part.get_shape())
    except (OSError, SafetensorError):  # Loading the model reports this, with its remedy.
        counts.clear()
    return counts
