"""Measures how much memory a token costs, from what autograd keeps for the backward pass."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor, nn

from regraft.models.blocks import find_blocks
from regraft.models.loading import max_positions
from regraft.training.sizing import BYTES_PER_LOGIT, Appetite
from regraft.training.trainee import Trainee

_PROBE_TOKENS = 32


def measure_appetite(trainee: Trainee, input_ids: list[int], run: Callable[[list[int]], object]) -> Appetite:
    """From two lengths, so that what does not grow with the length drops out. `run` puts a row through the model."""
    longer = min(_PROBE_TOKENS, max_positions(trainee.model) or _PROBE_TOKENS)
    rows = (list(islice(cycle(input_ids), length)) for length in (longer, longer // 2))
    more, fewer = (_bytes_kept(trainee, partial(run, row)) for row in rows)
    has_head = trainee.model.get_output_embeddings() is not None
    return Appetite(
        activations=max(1, more - fewer) / (longer - longer // 2),
        logits=BYTES_PER_LOGIT * trainee.model.config.get_text_config().vocab_size * has_head,
        blocks=len(find_blocks(trainee.model)),
    )


def _bytes_kept(trainee: Trainee, run: Callable[[], object]) -> int:
    kept: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        # The chunked loss takes a gradient in the forward pass. Under ZeRO-3 this would hold every gathered weight.
        return torch.empty(0) if trainee.is_sharded else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run()
    trainee.release()
    return sum(storage.nbytes() for storage in kept.values())
