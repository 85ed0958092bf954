"""Whether an adapter's tensors have the shapes of a model's layers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.errors import InputError
from regraft.lora.files import PREFIX, in_layer_order, read_settings, tensor_shapes
from regraft.lora.weights import widths
from regraft.models.embeddings import table_names

Shape = tuple[int, ...]


def require_fit(model: Any, adapter: Path, base_name: str, knows_every_name: bool = True) -> None:
    """For a model without an adapter. Without `knows_every_name`, unknown names are left to PEFT, which maps some."""
    for name, theirs, ours in sorted(_shapes(model, adapter), key=lambda found: in_layer_order(found[0])):
        if ours is None and knows_every_name:
            raise misfit(adapter, base_name, f"only the adapter has {name}")
        if ours not in (None, theirs):
            raise misfit(
                adapter, base_name, f"{name} is {_shown(theirs)} in the adapter and {_shown(ours)} in the base"
            )


def misfit(adapter: Path, base_name: str, detail: str) -> InputError:
    return InputError(
        f"The adapter in {adapter} does not fit {base_name}: {detail.rstrip('.')}. "
        "Use the base and the tokenizer that it was trained with."
    )


def _shapes(model: Any, adapter: Path) -> Iterator[tuple[str, Shape, Shape | None]]:
    """A name, its shape in the adapter, and that in the model. A table's length is the tokenizer's affair."""
    stored = {name.removeprefix(PREFIX): shape for name, shape in tensor_shapes(adapter).items()}
    layers = {name: layer for name, layer in model.named_modules() if getattr(layer, "weight", None) is not None}
    tensors, tables, has_experts = (
        model.state_dict(),
        table_names(model),
        read_settings(adapter).get("target_parameters"),
    )
    for name, shape in stored.items():
        module = name.removesuffix(".lora_A.weight")
        up = stored.get(f"{module}.lora_B.weight")
        if up and len(up) == 2 and module not in tables and (module in layers or not has_experts):
            yield module, (up[0], shape[1]), widths(layers[module]) if module in layers else None
        elif "lora_" not in name and "token_adapter" not in name:
            skipped = name.rpartition(".")[0] in tables
            yield name, shape[skipped:], tuple(tensors[name].shape)[skipped:] if name in tensors else None


def _shown(shape: Shape | None) -> str:
    return " x ".join(map(str, shape or ()))
