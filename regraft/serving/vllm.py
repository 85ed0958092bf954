"""What vLLM's LoRA serving accepts, by its `PEFTHelper` of release 0.32, and the command that serves an export."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from regraft.errors import InputError
from regraft.models.card import read_card
from regraft.models.jobs import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from regraft.records import read_json_object

_RANK_LIMITS = (8, 16, 32, 64, 128, 256, 320, 512)
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_PLAIN_TENSORS = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
_REFUSED_SETTINGS = {
    "trainable_token_indices": "it trains rows of the token tables, for new tokens or a chat's terminator",
    "use_dora": "it is a DoRA adapter",
    "modules_to_save": "it holds whole modules",
    "lora_bias": "it trains biases",
    "alora_invocation_tokens": "it is an activated LoRA",
    "layer_replication": "it replicates layers",
    "use_bdlora": "it is block-diagonal",
    "use_qalora": "it is a QA-LoRA adapter",
}


def require_servable(adapter: Path, title: str) -> None:
    if objection := next(_objections(adapter, read_json_object(adapter / ADAPTER_CONFIG)), None):
        raise InputError(f"vLLM cannot serve {title} as an adapter, because {objection}. Export it without --adapter.")


def serve_command(files: Path, place: str, name: str) -> str:
    """For the export in `files`, once that is at `place`."""
    if not (files / ADAPTER_CONFIG).is_file():
        return shlex.join(["vllm", "serve", place, "--served-model-name", name, "--host", "127.0.0.1"])
    config = read_json_object(files / ADAPTER_CONFIG)
    words = ["vllm", "serve", config.get("base_model_name_or_path") or "BASE", "--host", "127.0.0.1"]
    words += ["--revision", config["revision"]] if config.get("revision") else []
    words += ["--chat-template", f"{place}/chat_template.jinja"] if (files / "chat_template.jinja").is_file() else []
    rank_limit = next(limit for limit in _RANK_LIMITS if limit >= _highest_rank(config))
    return shlex.join(
        [*words, "--enable-lora", "--max-lora-rank", str(rank_limit), "--lora-modules", f"{name}={place}"]
    )


def _objections(adapter: Path, config: dict[str, Any]) -> Iterator[str]:
    if (card := read_card(adapter)) and card.quantization:
        yield "it was trained and scored on a base rounded to 4 bits, which the server would not have"
    if config.get("peft_type") != "LORA":
        yield f"its kind is {config.get('peft_type')}, not LoRA"
    yield from (reason for setting, reason in _REFUSED_SETTINGS.items() if config.get(setting))
    if config.get("bias", "none") != "none":
        yield "it trains biases"
    if isinstance(start := config.get("init_lora_weights"), str) and start.lower() not in _PLAIN_STARTS:
        yield f"its start, {start}, changes the base's weights"
    if _highest_rank(config) > _RANK_LIMITS[-1]:
        yield f"its rank is above {_RANK_LIMITS[-1]}"
    yield from (f"it holds the whole tensor {name}" for name in _tensors(adapter) if not name.endswith(_PLAIN_TENSORS))


def _highest_rank(config: dict[str, Any]) -> int:
    return int(max([config.get("r", 1), *(config.get("rank_pattern") or {}).values()]))


def _tensors(adapter: Path) -> list[str]:
    try:
        with safe_open(adapter / ADAPTER_WEIGHTS, "np") as file:
            return list(file.keys())
    except SafetensorError as error:
        raise InputError(f"{adapter / ADAPTER_WEIGHTS} is damaged: {error}. Restore the file.") from None
