"""The arithmetic on vectors: the logistic regression, its calibration, and the threshold for abstaining."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.stats import beta
from torch import Tensor
from torch.nn import functional

from regraft.objectives.classification.classifier import Abstention, Classifier, Score
from regraft.objectives.classification.mlflow_model import choose_labels

STRENGTHS = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
"""scikit-learn's C, for vectors whose mean squared distance from their centre is 1."""
USUAL_STRENGTH, FINAL_STRENGTH = 10.0, 3.0
_ITERATIONS, _FOLDS = 100, 5
_SURE_OF_THE_PRECISION = 0.8


@dataclass(frozen=True)
class Rows:
    vectors: Tensor
    targets: Tensor
    """A label's number for each row, or a line of zeros and ones."""
    weights: Tensor
    labels: int

    def __len__(self) -> int:
        return len(self.vectors)

    def only(self, chosen: Tensor) -> "Rows":
        return Rows(self.vectors[chosen], self.targets[chosen], self.weights[chosen], self.labels)


@dataclass(frozen=True)
class Layer:
    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, classifier: Classifier, device: torch.device) -> Self:
        return cls(*(torch.from_numpy(one).to(device) for one in classifier.weight_and_bias()))

    def __call__(self, vectors: Tensor) -> Tensor:
        return functional.linear(vectors, self.weight, self.bias)

    def rescaled(self, scale: float, shift: float = 0.0) -> Self:
        return type(self)(self.weight * scale, self.bias * scale + shift)


def row_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """The negative logarithm of the probability of each row's labels."""
    if targets.ndim == 1:
        return functional.cross_entropy(logits, targets, reduction="none")
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)


def probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.softmax(1) if targets.ndim == 1 else logits.sigmoid()


def as_lines(targets: Tensor, labels: int) -> Tensor:
    return functional.one_hot(targets, labels).float() if targets.ndim == 1 else targets


def logistic_regression(rows: Rows, strength: float) -> Layer:
    """Vectors are centred and scaled first, since those of many bases all point nearly the same way."""
    centre = rows.vectors.mean(0)
    spread = (rows.vectors - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
    scaled, shares = (rows.vectors - centre) / spread, rows.weights / rows.weights.sum()
    weight, bias = scaled.new_zeros((rows.labels, len(centre))), scaled.new_zeros(rows.labels)

    def loss() -> Tensor:
        penalty = weight.square().sum() / (2 * strength * rows.weights.sum())
        return row_losses(functional.linear(scaled, weight, bias), rows.targets) @ shares + penalty

    _minimise(loss, [weight, bias])
    return Layer(weight / spread, bias - weight @ centre / spread)


def out_of_fold_logits(rows: Rows, groups: Tensor, strength: float) -> Tensor:
    """Each row's, from a regression that has seen no row of its group, unless there is only one group."""
    folds, logits = _folds(groups), rows.vectors.new_zeros((len(rows), rows.labels))
    for fold in folds.unique():
        layer = logistic_regression(rows.only(folds != fold), strength)
        logits[folds == fold] = layer(rows.vectors[folds == fold])
    return logits


def has_labels_in_other_folds(rows: Rows, groups: Tensor) -> Tensor:
    """For each row, whether the regression that predicts it out of fold has seen all of its labels."""
    lines, folds = as_lines(rows.targets, rows.labels), _folds(groups)
    counts = lines.new_zeros((_FOLDS, rows.labels)).index_add_(0, folds, lines)
    is_only_here = counts == counts.sum(0)
    return ~(is_only_here[folds] & (lines > 0)).any(1)


def calibration(logits: Tensor, targets: Tensor) -> tuple[float, float]:
    """The scale (one over the temperature) and the shift that make the logits likeliest. A softmax ignores the shift.

    As in Platt scaling, each label is taken as slightly unsure. Otherwise a few rows without an error would show
    that the model is certain.
    """
    lines, doubt = as_lines(targets, logits.shape[1]).double(), 1 / (len(targets) + 2)
    unit = logits.std().clamp(min=1e-6).item()
    scaled, log_scale, shift = logits.double() / unit, lines.new_zeros(()), lines.new_zeros(())

    def loss() -> Tensor:
        calibrated = scaled * log_scale.exp() + shift
        if targets.ndim == 1:
            runner_up = functional.one_hot(scaled.masked_fill(lines > 0, -torch.inf).argmax(1), lines.shape[1])
            return functional.cross_entropy(calibrated, lines * (1 - doubt) + runner_up * doubt)
        unsure = lines + (1 - 2 * lines) * doubt / lines.shape[1]
        return row_losses(calibrated, unsure).mean()

    _minimise(loss, [log_scale, shift])
    return log_scale.exp().item() / unit, shift.item() if targets.ndim > 1 else 0.0


def confidence_and_truth(logits: Tensor, targets: Tensor, needs_a_label: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the confidence of its answer and whether that is right."""
    found = probabilities(logits.double(), targets).cpu().numpy()
    answers = [choose_labels(line, targets.ndim > 1, needs_a_label) for line in found]
    wanted = [np.flatnonzero(line).tolist() for line in as_lines(targets, logits.shape[1]).cpu().numpy()]
    is_right = [numbers == own for (numbers, _), own in zip(answers, wanted, strict=True)]
    return np.array([confidence for _, confidence in answers]), np.array(is_right)


def score(logits: Tensor, targets: Tensor, needs_a_label: bool) -> Score:
    errors = probabilities(logits, targets) - as_lines(targets, logits.shape[1])
    exact_match = confidence_and_truth(logits, targets, needs_a_label)[1].mean()
    return Score(exact_match=float(exact_match), brier=errors.square().sum(1).mean().item())


def find_threshold(confidence: np.ndarray, is_right: np.ndarray, target: float) -> Abstention:
    """The lowest confidence above which a Clopper-Pearson bound of the precision still reaches the target."""
    order = np.argsort(-confidence, kind="stable")
    ordered, right, rows = confidence[order], is_right[order].cumsum(), np.arange(1, len(order) + 1)
    bounds = np.nan_to_num(beta.ppf(1 - _SURE_OF_THE_PRECISION, right, rows - right + 1))
    is_a_cut = np.append(ordered[1:] < ordered[:-1], True)
    reaching = np.flatnonzero((bounds >= target) & is_a_cut)
    threshold = float(ordered[reaching[-1]]) if len(reaching) else target
    return Abstention(target_precision=target, threshold=threshold, is_confirmed=bool(len(reaching)))


def _folds(groups: Tensor) -> Tensor:
    distinct, ranks = groups.unique(return_inverse=True)
    return (ranks if len(distinct) > 1 else torch.arange(len(groups), device=groups.device)) % _FOLDS


@torch.enable_grad()
def _minimise(loss: Callable[[], Tensor], values: list[Tensor]) -> None:
    optimizer = torch.optim.LBFGS(
        [value.requires_grad_() for value in values],
        max_iter=_ITERATIONS,
        tolerance_change=1e-7,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(closure)
    for value in values:
        value.requires_grad_(False)
