"""Measures how far merged files are from the adapter, and decides whether that is too far."""

import logging

import torch

from regraft.config.schema import Dtype
from regraft.errors import RegraftError
from regraft.models.jobs import MergeReport
from regraft.models.loading import Model

log = logging.getLogger(__name__)

# fp32 sums in another order differ by about a millionth of the logits' size.
_FP32_TOLERANCE = 1e-4
# A sound half-precision merge adds one more rounding of the weights to the noise that the base has anyway.
_TIMES_THE_BASE_NOISE = 3


@torch.no_grad()
def logits_of(model: Model, rows: list[list[int]]) -> torch.Tensor:
    """The logits, or an embedder's last states, at every position of every row, as one fp32 matrix.

    It takes one pass, since weights may come from disk.
    """
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    # Only an encoder's tokens see the padding after them. It is the same on both sides, so it needs no mask.
    output = model(input_ids=padded.to(model.device), use_cache=False)
    logits = output.logits if "logits" in output else output.last_hidden_state
    return torch.cat([own[: len(row)].float().cpu() for own, row in zip(logits, rows, strict=True)])


def compare(
    expected: torch.Tensor, actual: torch.Tensor, base: torch.Tensor, rounded_base: torch.Tensor, dtype: Dtype
) -> MergeReport:
    """`expected` is base + adapter in fp32; `actual` and `rounded_base` are the merged files and base in `dtype`."""
    report = MergeReport(
        dtype=dtype,
        max_logit_diff=(actual - expected).abs().max().item(),
        top1_agreement=(actual.argmax(-1) == expected.argmax(-1)).double().mean().item(),
        drift=_size(actual - expected),
        tolerance=_FP32_TOLERANCE * _size(expected) + _TIMES_THE_BASE_NOISE * _size(rounded_base - base),
        adapter_effect=_size(expected - base),
    )
    if not report.drift <= report.tolerance:  # written so that NaN fails
        remedy = (
            "Check the adapter's weights" if dtype == "fp32" else "Merge in fp32 (merge.dtype: fp32, or --dtype fp32)"
        )
        raise RegraftError(
            f"The {dtype} merge does not behave like the adapter: its logits drift by {report.drift:.3g}, and the "
            f"tolerance is {report.tolerance:.3g}. Nothing was written. {remedy}."
        )
    if dtype != "fp32" and report.drift > report.adapter_effect / 2:
        log.warning(
            "Rounding to %s moves the logits by %.3g and the adapter only by %.3g. An fp32 merge keeps the update.",
            *(dtype, report.drift, report.adapter_effect),
        )
    return report


def _size(logits: torch.Tensor) -> float:
    return logits.square().mean().sqrt().item()
