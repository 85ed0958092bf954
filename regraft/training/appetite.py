"""Measures how much memory a token costs, from what autograd keeps for the backward pass."""

from itertools import cycle, islice

import torch
from torch import Tensor, nn

from regraft.data.examples import EMPTY, Example
from regraft.data.plain_loss import row_losses
from regraft.models.blocks import find_blocks
from regraft.models.loading import max_positions
from regraft.training.sizing import Appetite
from regraft.training.trainee import Trainee

_PROBE_TOKENS = 32
# Logits, their log-softmax and its gradient, in fp32.
_BYTES_PER_LOGIT = 12


def measure_appetite(trainee: Trainee, example: Example) -> Appetite:
    """From two lengths, so that what does not grow with the length drops out."""
    longer = min(_PROBE_TOKENS, max_positions(trainee.model) or _PROBE_TOKENS)
    rows = (list(islice(cycle(example.input_ids), length)) for length in (longer, longer // 2))
    more, fewer = (_bytes_kept(trainee, EMPTY.followed_by(row[:-1], row[-1:])) for row in rows)
    return Appetite(
        activations=max(1, more - fewer) / (longer - longer // 2),
        logits=_BYTES_PER_LOGIT * trainee.model.config.get_text_config().vocab_size,
        blocks=len(find_blocks(trainee.model)),
    )


def _bytes_kept(trainee: Trainee, example: Example) -> int:
    kept: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        row_losses(trainee.model, [example])
    trainee.release()
    return sum(storage.nbytes() for storage in kept.values())
