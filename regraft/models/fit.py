"""Whether an adapter's tensors have the shapes of a model's layers."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from regraft.errors import InputError
from regraft.lora.files import PREFIX, in_layer_order, read_settings, tensor_shapes
from regraft.lora.settings import unusual_traits
from regraft.lora.weights import is_transposed
from regraft.models.embeddings import input_table_name, table_names

log = logging.getLogger(__name__)

Shape = tuple[int, ...]


def require_fit(model: Any, adapter: Path, tokens: int, base_name: str, knows_every_name: bool = True) -> None:
    """For a model without an adapter, whose tables are yet to make room for `tokens`.

    Without `knows_every_name`, unknown names are left to PEFT, which maps some. So are all of PEFT's other variants.
    """
    settings, length = read_settings(adapter), max(tokens, len(model.get_input_embeddings().weight))
    if any(unusual_traits(settings)):
        return
    for name, theirs, ours in sorted(_shapes(model, adapter, length), key=lambda found: in_layer_order(found[0])):
        if ours is None and knows_every_name:
            raise misfit(adapter, base_name, f"only the adapter has {name}")
        if ours not in (None, theirs):
            detail = f"{name} is {_shown(theirs)} in the adapter and {_shown(ours)} in the base"
            raise misfit(adapter, base_name, detail)
    ids = settings.get("trainable_token_indices") or []
    if (last := max(chain(*ids.values()) if isinstance(ids, dict) else ids, default=0)) >= length:
        raise misfit(adapter, base_name, f"it has a row for token {last}, and there are {length} tokens")


def warn_of_tokens_without_rows(model: Any, adapter: Path, tokens: int) -> None:
    """For a model whose tables are yet to grow. PEFT does not always save a resized table."""
    table, missing = f"{PREFIX}{input_table_name(model)}.", tokens - len(model.get_input_embeddings().weight)
    if missing > 0 and not any(name.startswith(table) and "lora_" not in name for name in tensor_shapes(adapter)):
        log.warning(
            "The tokenizer has %d tokens that neither base nor adapter has a row for. They get the mean.", missing
        )


def misfit(adapter: Path, base_name: str, detail: str) -> InputError:
    return InputError(
        f"The adapter in {adapter} does not fit {base_name}: {detail.rstrip('.')}. "
        "Use the base and the tokenizer that it was trained with."
    )


def _shapes(model: Any, adapter: Path, length: int) -> Iterator[tuple[str, Shape, Shape | None]]:
    """A name, its shape in the adapter, and that in the model. A weight with LoRA is given as it lies in the model."""
    stored = {name.removeprefix(PREFIX): shape for name, shape in tensor_shapes(adapter).items()}
    tables, has_experts = table_names(model), read_settings(adapter).get("target_parameters")
    own = {
        name: (length, *tensor.shape[1:]) if name.rpartition(".")[0] in tables else tuple(tensor.shape)
        for name, tensor in model.state_dict().items()
    }
    for name, shape in stored.items():
        module, _, factor = name.partition(".lora_")
        up = stored.get(f"{module}.lora_{factor.replace('A', 'B')}", ())
        if factor in ("A.weight", "embedding_A") and len(up) == 2 and (f"{module}.weight" in own or not has_experts):
            ours = own.get(f"{module}.weight")
            is_reversed = ours and is_transposed(model.get_submodule(module))
            yield module, (shape[1], up[0]) if is_reversed else (up[0], shape[1]), ours
        elif not factor and "token_adapter" not in name:
            yield name, shape, own.get(name.replace(".base_layer.", "."))


def _shown(shape: Shape | None) -> str:
    return " x ".join(map(str, shape or ()))
