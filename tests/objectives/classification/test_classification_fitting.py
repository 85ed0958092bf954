"""The arithmetic on vectors and the label metrics, against scikit-learn, SciPy and torchmetrics."""

import json

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit
from torchmetrics.functional.classification import binary_calibration_error

from regraft.evaluation.metrics import find_metric
from regraft.evaluation.metrics.labels import report_labels
from regraft.objectives.classification import fitting

from tiny import outcome

ROWS = np.arange(150)


def blobs(count=150, labels=3):
    random = np.random.default_rng(0)
    targets = random.integers(labels, size=count)
    vectors = 5 + 0.1 * (random.normal(size=(labels, 6))[targets] + random.normal(size=(count, 6)))
    scaled = (vectors - vectors.mean(0)) / np.sqrt(vectors.var(0).sum())
    return vectors, scaled, targets


def as_rows(vectors, targets, weights=None):
    weights = np.ones(len(vectors)) if weights is None else weights
    own = torch.tensor(targets) if targets.ndim == 1 else torch.tensor(targets).float()
    return fitting.Rows(torch.tensor(vectors).float(), own, torch.tensor(weights).float(), 3)


def test_the_regression_is_scikit_learns_on_centred_and_scaled_vectors():
    vectors, scaled, targets = blobs()
    rows = as_rows(vectors, targets, weights := np.linspace(0.5, 2, 150))
    expected = LogisticRegression(C=10, tol=1e-8).fit(scaled, targets, weights).predict_proba(scaled)
    np.testing.assert_allclose(fitting.logistic_regression(rows, 10)(rows.vectors).softmax(1), expected, atol=3e-3)


def test_with_several_labels_to_a_row_each_has_its_own_regression():
    vectors, scaled, _ = blobs()
    rows = as_rows(vectors, lines := (scaled[:, :3] + scaled[:, 3:] > 0).astype(int))
    expected = [LogisticRegression(C=3, tol=1e-8).fit(scaled, own).predict_proba(scaled)[:, 1] for own in lines.T]
    np.testing.assert_allclose(fitting.logistic_regression(rows, 3)(rows.vectors).sigmoid().T, expected, atol=3e-3)


@pytest.mark.parametrize(
    ("groups", "folds"),
    [(ROWS // 4, ROWS // 4 % 5), (ROWS % 2 * 5, ROWS % 2), (ROWS * 0, ROWS % 5)],
    ids=["many", "two", "one"],
)
def test_no_row_is_predicted_by_a_regression_that_saw_its_group(groups, folds):
    vectors, _, targets = blobs()
    found = fitting.out_of_fold_logits(as_rows(vectors, targets), torch.tensor(groups), 10).softmax(1)
    expected = np.zeros((150, 3))
    for seen, unseen in PredefinedSplit(folds).split():
        scaled = (vectors - vectors[seen].mean(0)) / np.sqrt(vectors[seen].var(0).sum())
        expected[unseen] = LogisticRegression(C=10).fit(scaled[seen], targets[seen]).predict_proba(scaled[unseen])
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_a_row_calibrates_only_if_other_folds_have_its_labels(is_multi_label):
    random = np.random.default_rng(0)
    groups = random.permutation(40) // 2
    lines = random.random((40, 30)) < 0.05 if is_multi_label else np.eye(30, dtype=bool)[random.integers(30, size=40)]
    targets = torch.tensor(lines).float() if is_multi_label else torch.tensor(lines.argmax(1))
    found = fitting.has_labels_in_other_folds(
        fitting.Rows(torch.zeros(40, 1), targets, torch.ones(40), 30), torch.tensor(groups)
    )
    expected = [lines[groups % 5 != group % 5].any(0)[own].all() for own, group in zip(lines, groups, strict=True)]
    assert (found.tolist(), set(expected)) == (expected, {False, True})


@pytest.mark.parametrize("scale", [0.2, 5.0])
def test_calibration_recovers_the_scale_and_the_shift(scale):
    torch.manual_seed(0)
    true = 2 * torch.randn(20_000, 4)
    one, several = torch.multinomial(true.softmax(1), 1)[:, 0], torch.bernoulli((true - 1).sigmoid())
    assert fitting.calibration(true / scale, one) == (pytest.approx(scale, rel=0.03), 0)
    assert fitting.calibration(true / scale, several) == pytest.approx((scale, -1), rel=0.03)


def test_a_few_rows_without_an_error_do_not_make_a_model_certain():
    logits, targets = torch.eye(3).repeat(6, 1), torch.arange(18) % 3
    scale, _ = fitting.calibration(logits, targets)
    assert (logits * scale).softmax(1).max().item() == pytest.approx(19 / 20, abs=1e-3)


def test_the_threshold_is_the_lowest_whose_lower_bound_reaches_the_target():
    random = np.random.default_rng(0)
    confidence = random.beta(5, 1, 400).round(2)
    is_right = random.random(400) < confidence

    def reaches(threshold):
        answered = is_right[confidence >= threshold]
        return binomtest(answered.sum(), len(answered), alternative="greater").proportion_ci(0.8).low >= 0.9

    found = fitting.find_threshold(confidence, is_right, 0.9)
    assert (found.threshold, found.is_confirmed) == (min(filter(reaches, set(confidence))), True)
    beyond = fitting.find_threshold(confidence, is_right, 0.999)
    assert (beyond.threshold, beyond.is_confirmed) == (0.999, False)


def test_the_calibration_error_is_that_of_torchmetrics():
    random = np.random.default_rng(0)
    confidence, is_right = random.random(300), random.random(300) < 0.6
    pairs = enumerate(zip(confidence, is_right, strict=True))
    rows = [outcome(n, reference="a", prediction="a" if right else "b", confidence=sure) for n, (sure, right) in pairs]
    expected = binary_calibration_error(torch.tensor(confidence), torch.tensor(is_right), n_bins=15)
    assert find_metric("ece").value(rows) == pytest.approx(expected.item())


def test_lists_of_labels_are_scored_label_by_label():
    wanted, given = np.random.default_rng(0).random((2, 80, 4)) < 0.4
    names = np.array(list("abcd"))
    rows = [
        outcome(n, has_label_lists=True, reference=json.dumps([*names[ours]]), prediction=json.dumps([*names[theirs]]))
        for n, (ours, theirs) in enumerate(zip(wanted, given, strict=True))
    ]
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(wanted, given)
    report = report_labels(rows, names)
    assert find_metric("macro_f1").value(rows) == pytest.approx(f1.mean())
    assert [*report.precision.values(), *report.recall.values()] == pytest.approx([*precision, *recall])
