"""The input embeddings and the output head: resizing them for new tokens, starting new rows, and tying them."""

from typing import Any

import torch
from torch import nn


def embedding_matrices(model: Any) -> list[Any]:
    """The input's, and the head's if there is one."""
    return [matrix for matrix in (model.get_input_embeddings(), model.get_output_embeddings()) if matrix is not None]


def embedding_names(model: Any) -> list[str]:
    matrices = embedding_matrices(model)
    return [name for name, module in model.named_modules() if any(module is matrix for matrix in matrices)]


def input_embedding_name(model: Any) -> str:
    return next(name for name in embedding_names(model) if model.get_submodule(name) is model.get_input_embeddings())


@torch.no_grad()
def grow_embeddings(model: Any, rows: int) -> None:
    """Makes room for `rows` tokens. A padded embedding matrix that already has the room keeps its size."""
    old_rows = model.get_input_embeddings().weight.shape[0]
    if rows <= old_rows:
        return
    model.resize_token_embeddings(rows, mean_resizing=False)
    # Means in place of random values: an adapter does not store a head's bias, so every load must give the same one.
    for tensor in (getattr(matrix, name, None) for matrix in embedding_matrices(model) for name in ("weight", "bias")):
        if tensor is not None:
            tensor[old_rows:] = tensor[:old_rows].mean(dim=0, dtype=torch.float32)


@torch.no_grad()
def start_rows(model: Any, pieces: dict[int, list[int]]) -> None:
    """Starts each new token as the mean of the tokens that used to spell it, so that it begins near its meaning."""
    for matrix in (matrix.weight for matrix in embedding_matrices(model)):
        for token_id, piece_ids in pieces.items():
            matrix[token_id] = (matrix[piece_ids] if piece_ids else matrix).mean(dim=0, dtype=torch.float32)


def untie_embeddings(model: Any) -> None:
    """Gives every user of a shared weight its own copy, so that merging into one cannot change another."""
    seen: set[int] = set()
    for module in model.modules():
        weight = module._parameters.get("weight")
        if weight is not None:
            if weight.data_ptr() in seen:
                module.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
            seen.add(weight.data_ptr())


def is_tied(model: Any) -> bool:
    matrix, *heads = embedding_matrices(model)
    return any(head.weight.data_ptr() == matrix.weight.data_ptr() for head in heads)


def tie_if_equal(model: Any) -> None:
    """Ties untied embedding matrices again if they still agree, and makes the config's flag say which it is."""
    matrix, head = model.get_input_embeddings(), model.get_output_embeddings()
    if torch.equal(matrix.weight, head.weight):
        head.weight = matrix.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied(model)
