"""Finds each prompt's likeliest label exactly, without scoring every label.

A label is never likelier than its beginning. Scoring one label gives the probability of every other up to the token
where the two part, and so an upper bound. The search ends when the highest bound is a label that was scored in full,
which for a trained model takes one or two passes.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from regraft.data.tokenize import EMPTY, Example
from regraft.forward.paths import ModelPath
from regraft.inference.loading import FORWARD_TOKENS, within_memory
from regraft.models.loading import max_positions


def choose(path: ModelPath, prompts: Sequence[list[int]], labels: list[list[int]]) -> Iterator[dict[int, int]]:
    """Yields labels' numbers by the position of their prompts. Each label ends in the EOS token."""
    room = (max_positions(path.model) or 2**62) - max(map(len, labels))
    table = torch.nn.utils.rnn.pad_sequence([torch.tensor(label) for label in labels], batch_first=True)
    bounds = torch.zeros(len(prompts), len(labels))
    scored: set[tuple[int, int]] = set()
    trials = dict.fromkeys(range(len(prompts)), 0)
    while trials:
        examples = [EMPTY.followed_by(prompts[at][-max(room, 1) :], labels[label]) for at, label in trials.items()]
        positions = list(trials)
        for group in path.split(examples, FORWARD_TOKENS[path.model.device.type]):
            found = within_memory(partial(_bounds, path, table), [examples[member] for member in group])
            decided = {}
            for at, bound in zip((positions[member] for member in group), found, strict=True):
                scored.add((at, trials[at]))
                bounds[at] = bounds[at].minimum(bound)
                trials[at] = int(bounds[at].argmax())
                if (at, trials[at]) in scored:
                    decided[at] = trials.pop(at)
            yield decided


@torch.inference_mode()
def _bounds(path: ModelPath, table: torch.Tensor, examples: list[Example]) -> list[torch.Tensor]:
    """For each prompt with one label, an upper bound on the log-probability of all labels."""
    with path.in_use():
        by_example = path.label_logits(examples).split([example.label_count for example in examples])
    return [
        _bounds_along(logits.float().log_softmax(-1).cpu(), torch.tensor(example.input_ids[-len(logits) :]), table)
        for logits, example in zip(by_example, examples, strict=True)
    ]


def _bounds_along(log_probabilities: torch.Tensor, label: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    own = log_probabilities[torch.arange(len(label)), label]
    before = own.cumsum(0) - own
    parting = (table[:, : len(label) - 1] == label[:-1]).cumprod(1).sum(1)
    return before[parting] + log_probabilities[parting, table[torch.arange(len(table)), parting]]
