"""Checks `lora.targets` against the architecture, before any weights are fetched."""

import transformers

from regraft.config.schema import LoraConfig
from regraft.errors import InputError, suggest
from regraft.models.base import Base


def check_targets(lora: LoraConfig, base: Base, trains_token_rows: bool) -> None:
    """PEFT ignores a misspelt target as long as another one matches."""
    if lora.targets == "all-linear":
        return
    names, tables = _adaptable_modules(base)
    for target in lora.targets:
        matches = {name for name in names if name == target or name.endswith(f".{target}")}
        if not matches:
            known = sorted({name.rpartition(".")[2] for name in names})
            raise InputError(f"lora.targets: {base.pin.source} has no layer '{target}'. {suggest(target, known)}")
        if trains_token_rows and matches.intersection(tables):
            raise InputError(
                f"lora.targets: rows of '{target}' are trained for new tokens or the chat template's stop token, "
                "which rules out LoRA on it. Remove it from the list."
            )


def _adaptable_modules(base: Base) -> tuple[list[str], list[str]]:
    """Their names, and those of the input table and the head."""
    import torch  # Slow to import, and the default targets need no check.

    from regraft.models.embeddings import table_names

    trust = {"trust_remote_code": base.trust_remote_code}
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(base.folder, **trust)
        model = transformers.AutoModelForCausalLM.from_config(config, **trust)
    weights = {name: getattr(module, "weight", None) for name, module in model.named_modules()}
    return [name for name, weight in weights.items() if getattr(weight, "ndim", 0) >= 2], table_names(model)
