"""What vLLM's LoRA serving accepts, by its `PEFTHelper` of release 0.32, and the command that serves an export."""

import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.errors import InputError
from regraft.lora.files import ADAPTER_CONFIG, read_settings, tensor_shapes, unusual_traits
from regraft.models.base import model_files
from regraft.models.metadata import read_metadata
from regraft.objectives.registry import default_objective, recognise_model

_OF_TEXT = re.compile(r"\.(language_model|text_model|lm_head)\.")
_RANK_LIMITS = (8, 16, 32, 64, 128, 256, 320, 512)
_PLAIN_TENSORS = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
_REFUSED_SETTINGS = {
    "trainable_token_indices": "it trains rows of the embedding matrices, for new tokens or a chat's end-of-turn token",
    "use_dora": "it is a DoRA adapter",
    "modules_to_save": "it holds whole modules",
}


def require_servable(adapter: Path, title: str) -> None:
    if obstacle := next(_obstacles(adapter, read_settings(adapter)), None):
        raise InputError(f"vLLM cannot serve {title} as an adapter, because {obstacle}. Export it without --adapter.")


def with_one_rank_and_scale(adapter: Path, scratch: Path) -> Path:
    """vLLM reads neither `rank_pattern` nor `alpha_pattern`, and would scale such modules wrongly."""
    config = read_settings(adapter)
    if not (config.get("rank_pattern") or config.get("alpha_pattern")) or config.get("target_parameters"):
        return adapter
    from regraft.lora.adapter import Adapter  # torch takes seconds to import.
    from regraft.lora.arithmetic import made_uniform

    scratch.mkdir()
    for path in model_files(adapter):
        shutil.copyfile(path, scratch / path.name)
    made_uniform(Adapter.read(adapter)).save(scratch)
    return scratch


def serve_command(files: Path, place: str, name: str) -> str:
    """For the export in `files`, once that is at `place`."""
    if not (files / ADAPTER_CONFIG).is_file():
        if (runner := (recognise_model(files) or default_objective()).vllm_arguments) is None:
            return shlex.join(["regraft", "predict", place, "TEXT"])
        return shlex.join(["vllm", "serve", place, *runner, "--served-model-name", name, "--host", "127.0.0.1"])
    config = read_settings(files)
    words = ["vllm", "serve", config.get("base_model_name_or_path") or "BASE", "--host", "127.0.0.1"]
    words += ["--revision", config["revision"]] if config.get("revision") else []
    words += ["--chat-template", f"{place}/chat_template.jinja"] if (files / "chat_template.jinja").is_file() else []
    rank_limit = next(limit for limit in _RANK_LIMITS if limit >= _highest_rank(config))
    return shlex.join(
        [*words, "--enable-lora", "--max-lora-rank", str(rank_limit), "--lora-modules", f"{name}={place}"]
    )


def _obstacles(adapter: Path, config: dict[str, Any]) -> Iterator[str]:
    if (metadata := read_metadata(adapter)) and metadata.quantization:
        yield "it was trained and scored on a base rounded to 4 bits, which the server would not have"
    if metadata and metadata.objective.adapter_serving_obstacle:
        yield metadata.objective.adapter_serving_obstacle
    if metadata and metadata.prompt_format.vision and not all(map(_OF_TEXT.search, tensor_shapes(adapter))):
        yield "it changes the image encoder or the projector, which vLLM would leave out"
    yield from unusual_traits(config)
    yield from (reason for setting, reason in _REFUSED_SETTINGS.items() if config.get(setting))
    if _highest_rank(config) > _RANK_LIMITS[-1]:
        yield f"its rank is above {_RANK_LIMITS[-1]}"
    yield from (
        f"it holds the whole tensor {name}" for name in tensor_shapes(adapter) if not name.endswith(_PLAIN_TENSORS)
    )


def _highest_rank(config: dict[str, Any]) -> int:
    return int(max([config.get("r", 1), *(config.get("rank_pattern") or {}).values()]))
