"""Checks `lora.targets` against the architecture, before any weights are fetched."""

import transformers

from regraft.config.schema import LoraConfig
from regraft.errors import InputError, suggest
from regraft.models.base import Base


def check_targets(lora: LoraConfig, base: Base) -> None:
    """PEFT ignores a misspelt target as long as another one matches."""
    if lora.targets == "all-linear":
        return
    names = _adaptable_modules(base)
    for target in lora.targets:
        if not any(name == target or name.endswith(f".{target}") for name in names):
            known = sorted({name.rpartition(".")[2] for name in names})
            raise InputError(f"lora.targets: {base.pin.source} has no layer '{target}'. {suggest(target, known)}")


def _adaptable_modules(base: Base) -> list[str]:
    import torch  # Slow to import, and the default targets need no check.

    trust = {"trust_remote_code": base.trust_remote_code}
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(base.folder, **trust)
        model = transformers.AutoModelForCausalLM.from_config(config, **trust)
    return [name for name, module in model.named_modules() if getattr(getattr(module, "weight", None), "ndim", 0) >= 2]
