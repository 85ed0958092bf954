"""Finds each prompt's likeliest label exactly, without scoring every label.

A label is never likelier than its beginning. Scoring one label gives the probability of every other up to the token
where the two part, and so an upper bound. The search ends when the highest bound is a label that was scored in full,
which for a trained model takes one or two passes.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from regraft.data import batching
from regraft.evaluation.memory import FORWARD_TOKENS, within_memory
from regraft.models.loading import Model, max_positions


def choose(model: Model, prompts: Sequence[list[int]], labels: list[list[int]]) -> Iterator[dict[int, int]]:
    """Yields labels' numbers by the position of their prompts. Each label ends in the stop token."""
    room = (max_positions(model) or 2**62) - max(map(len, labels))
    table = torch.nn.utils.rnn.pad_sequence([torch.tensor(label) for label in labels], batch_first=True)
    bounds = torch.zeros(len(prompts), len(labels))
    scored: set[tuple[int, int]] = set()
    trials = dict.fromkeys(range(len(prompts)), 0)
    while trials:
        pairs = [(prompts[at][-max(room, 1) :], labels[label]) for at, label in trials.items()]
        positions, lengths = list(trials), [len(prompt) + len(label) for prompt, label in pairs]
        for group in batching.group_by_length(lengths, FORWARD_TOKENS[model.device.type]):
            found = within_memory(partial(_bounds, model, table), [pairs[member] for member in group])
            settled = {}
            for at, bound in zip((positions[member] for member in group), found, strict=True):
                scored.add((at, trials[at]))
                bounds[at] = bounds[at].minimum(bound)
                trials[at] = int(bounds[at].argmax())
                if (at, trials[at]) in scored:
                    settled[at] = trials.pop(at)
            yield settled


@torch.inference_mode()
def _bounds(model: Model, table: torch.Tensor, pairs: list[tuple[list[int], list[int]]]) -> list[torch.Tensor]:
    """For each prompt with one label, an upper bound on the log-probability of all labels."""
    rows = [torch.tensor(prompt + label[:-1], device=model.device) for prompt, label in pairs]
    padded = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    mask = padded([torch.ones_like(row) for row in rows])
    logits = model(input_ids=padded(rows), attention_mask=mask, use_cache=False).logits
    return [
        _bounds_along(row[len(prompt) - 1 :][: len(label)].float().log_softmax(-1).cpu(), torch.tensor(label), table)
        for row, (prompt, label) in zip(logits, pairs, strict=True)
    ]


def _bounds_along(log_probabilities: torch.Tensor, label: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    own = log_probabilities[torch.arange(len(label)), label]
    before = own.cumsum(0) - own
    parting = (table[:, : len(label) - 1] == label[:-1]).cumprod(1).sum(1)
    return before[parting] + log_probabilities[parting, table[torch.arange(len(table)), parting]]
