"""Measures the merge error, and decides whether it is too large.

When two experts score nearly alike, rounding decides between them, and the logits then differ by far more than
rounding. So a mixture of experts is compared with the same choices of experts on both sides.

A row of special tokens alone magnifies rounding too: in bf16, SmolLM2's logits can move ten times as far as on text.
So added tokens are compared by their embeddings, and not by logits.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regraft.errors import RegraftError
from regraft.images.trial import own_logits
from regraft.merge.jobs import MergeReport
from regraft.models.loading import TORCH_DTYPES, Model, token_outputs
from regraft.system.hardware import Dtype

log = logging.getLogger(__name__)

# fp32 sums in another order differ by about a millionth of the logits' size.
_FP32_TOLERANCE = 1e-4
# A sound half-precision merge adds one more rounding of the weights to the noise that the base has anyway.
_TIMES_THE_BASE_NOISE = 3
# Beyond what the base's own rounding explains, this share of a router's choices may be near-ties.
_NEAR_TIES = 0.03
_AFTER_AN_IMAGE = 64
# An embedding is rounded once, and twice more where the model scales it. Each time it moves by at most half an epsilon.
_EPSILONS = 2


class Routing(TorchFunctionMode):
    """Inside, it notes what each top-k selection picks. Given an earlier pass's `choices`, it picks those instead."""

    def __init__(self, choices: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.choices: list[Tensor] = []
        self._imposed, self._changed = iter(choices), 0

    @property
    def changed_share(self) -> float:
        """Of the imposed choices, those that this pass would not have made."""
        return self._changed / max(1, sum(map(Tensor.numel, self.choices)))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        self.choices.append(result.indices.cpu())
        imposed = next(self._imposed, None)
        if imposed is None or imposed.shape != result.indices.shape:
            return result
        scores, dim = args[0], args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1)
        imposed = imposed.to(scores.device)
        is_own = torch.zeros_like(scores, dtype=torch.bool).scatter_(dim, result.indices, True)
        self._changed += int((~is_own.gather(dim, imposed)).sum())
        return type(result)((scores.gather(dim, imposed), imposed))


class Probe(NamedTuple):
    rows: list[list[int]]
    added_tokens: list[int]
    """They may be absent from the rows, and they are where a merge goes wrong."""
    with_an_image: dict[str, Any] | None = None
    """A processor's output, for the model's own pass on pixels."""


class Pass(NamedTuple):
    logits: torch.Tensor
    """Or an embedder's last states, at every position of every row, as one fp32 matrix."""
    embeddings: torch.Tensor
    """Of the added tokens."""
    routing: Routing


@torch.no_grad()
def run_probe(model: Model, probe: Probe, routed_as: Pass | None = None) -> Pass:
    """In one pass, since weights may come from disk. A mixture of experts takes the experts that `routed_as` took."""
    rows = probe.rows
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    with Routing(routed_as.routing.choices if routed_as else ()) as routing:
        # Only an encoder's tokens see the padding after them. It is the same on both sides, so it needs no mask.
        logits = token_outputs(model, input_ids=padded.to(model.device), use_cache=False)
        with_an_image = [own_logits(model, probe.with_an_image, _AFTER_AN_IMAGE)] if probe.with_an_image else []
    of_rows = [own[: len(row)].float().cpu() for own, row in zip(logits, rows, strict=True)]
    embeddings = model.get_input_embeddings()(torch.tensor([probe.added_tokens], dtype=torch.long, device=model.device))
    return Pass(torch.cat(of_rows + with_an_image), embeddings[0].float().cpu(), routing)


def compare(expected: Pass, actual: Pass, base: Pass, rounded_base: Pass, dtype: Dtype) -> MergeReport:
    """`expected` is base + adapter in fp32; `actual` and `rounded_base` are the merged files and base in `dtype`."""
    base_noise = _size(rounded_base.logits - base.logits)
    report = MergeReport(
        dtype=dtype,
        max_logit_diff=(actual.logits - expected.logits).abs().max().item(),
        top1_agreement=(actual.logits.argmax(-1) == expected.logits.argmax(-1)).double().mean().item(),
        drift=_size(actual.logits - expected.logits),
        tolerance=_FP32_TOLERANCE * _size(expected.logits) + _TIMES_THE_BASE_NOISE * base_noise,
        adapter_effect=_size(expected.logits - base.logits),
    )
    if not report.drift <= report.tolerance:  # written so that NaN fails
        raise _unsound(dtype, f"the merge error is {report.drift:.3g}, and the tolerance is {report.tolerance:.3g}")
    if actual.routing.changed_share > _NEAR_TIES + _TIMES_THE_BASE_NOISE * rounded_base.routing.changed_share:
        raise _unsound(dtype, f"{actual.routing.changed_share:.0%} of its choices of experts differ")
    if wrong := _count_wrong_embeddings(expected.embeddings, actual.embeddings, dtype):
        raise _unsound(dtype, f"the embeddings of {wrong} of its added tokens differ")
    if dtype != "fp32" and report.drift > report.adapter_effect / 2:
        log.warning(
            "Rounding to %s moves the logits by %.3g and the adapter only by %.3g. An fp32 merge keeps the update.",
            *(dtype, report.drift, report.adapter_effect),
        )
    return report


def _count_wrong_embeddings(expected: Tensor, actual: Tensor, dtype: Dtype) -> int:
    """A reserved token's may be so small that fp16 has only zero for it."""
    precision = torch.finfo(TORCH_DTYPES[dtype])
    tolerance = (_FP32_TOLERANCE + _EPSILONS * precision.eps) * expected.abs().amax(1) + precision.tiny
    return int((~((actual - expected).abs().amax(1) <= tolerance)).sum())


def _unsound(dtype: Dtype, finding: str) -> RegraftError:
    remedy = "Check the adapter's weights" if dtype == "fp32" else "Merge in fp32 (merge.dtype: fp32, or --dtype fp32)"
    return RegraftError(
        f"The {dtype} merge does not behave like the adapter: {finding}. Nothing was written. {remedy}."
    )


def _size(logits: torch.Tensor) -> float:
    return logits.square().mean().sqrt().item()
