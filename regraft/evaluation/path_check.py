"""Evaluation's start-up check: packs are used only if they give the logits of the model's own forward pass."""

import logging
from collections.abc import Sequence

import torch

from regraft.data.examples import Example
from regraft.evaluation.prefill import CACHE, prefill
from regraft.models.loading import Model
from regraft.packing.check import TOLERANCES, changes_logits, explained, objection_to_packing, rows_to_compare
from regraft.packing.paths import FastPath, ModelPath, PlainPath

log = logging.getLogger(__name__)


def choose_path(model: Model, rows: Sequence[list[int]]) -> ModelPath:
    """`rows` are the token ids that the model will be run on."""
    by_length = sorted((row for row in rows if len(row) > 1), key=lambda row: (len(row), row))
    # The check's backward pass would hold all the weights that are now fetched layer by layer.
    is_offloaded = any(parameter.is_meta for parameter in model.parameters())
    if len(by_length) < 2 or is_offloaded:
        return PlainPath(model)
    examples = rows_to_compare(by_length[-1], by_length[len(by_length) // 4])
    fast = FastPath(model, in_chunks=not changes_logits(model, examples[-1]))
    if objection := objection_to_packing(model, examples) or explained(lambda: _compare(fast, examples)):
        log.info("Evaluation takes the plain path, because %s.", objection)
        return PlainPath(model)
    return fast


@torch.no_grad()
def _compare(fast: FastPath, examples: list[Example]) -> str | None:
    expected = [PlainPath(fast.model).label_logits([example]) for example in examples]
    with fast.in_use():
        packed = fast.label_logits(examples)
    prefilled = _next_logits(fast.model, [example.input_ids[:-1] for example in examples])
    gap = max(_gap(packed, torch.cat(expected)), _gap(prefilled, torch.stack([own[-1] for own in expected])))
    return None if gap <= TOLERANCES[fast.model.dtype] else f"on packed rows its logits are off by {gap:.2%}"


def _next_logits(model: Model, prompts: list[list[int]]) -> torch.Tensor:
    """As generation gets them: from the prefilled cache and each prompt's last token."""
    lengths = torch.tensor(list(map(len, prompts)), device=model.device)[:, None]
    logits: torch.Tensor = model(
        input_ids=torch.tensor([prompt[-1:] for prompt in prompts], device=model.device),
        attention_mask=torch.arange(int(lengths.max()), 0, -1, device=model.device) <= lengths,
        position_ids=lengths - 1,
        **{CACHE: prefill(model, prompts)},
    ).logits
    return logits[:, -1]


def _gap(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """By spreads: an offset that a position's logits share changes nothing, and would make any gap look small."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    return float(((actual - expected).std(dim=-1).norm() / expected.std(dim=-1).norm()).nan_to_num(1))
