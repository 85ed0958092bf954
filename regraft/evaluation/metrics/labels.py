"""Metrics for answers from a closed set of labels."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from regraft.errors import InputError
from regraft.evaluation.results import Confusion, LabelReport, Numbers, Rows

LABEL_METRICS = {"macro_f1", "choice_accuracy"}

_MOST_LABELS = 1000
_CONFUSIONS_KEPT = 10
_HIT, _PREDICTED, _TRUE, _PRESENCE = range(4)


def closed_set(answers: Iterable[str]) -> list[str]:
    """One spelling of each label: the first, since the white space around it is part of how a model writes it."""
    spellings: dict[str, str] = {}
    for answer in answers:
        spellings.setdefault(answer.strip(), answer)
        if len(spellings) > _MOST_LABELS:
            raise InputError(
                f"macro_f1 and choice_accuracy are for a closed set of labels, but the evaluation rows have over "
                f"{_MOST_LABELS:,} different answers. Use another metric, such as exact_match or token_f1."
            )
    return [spellings[label] for label in sorted(spellings)]


def report_labels(rows: Rows, labels: Iterable[str]) -> LabelReport:
    known = {label.strip() for label in labels}
    pairs = Counter(_pairs(rows))
    support = Counter(reference for reference, _ in pairs.elements())
    wrong = sorted((-count, *pair) for pair, count in pairs.items() if pair[0] != pair[1] and pair[1] in known)
    return LabelReport(
        no_label=sum(count for (_, prediction), count in pairs.items() if prediction not in known) / len(rows),
        recall={label: pairs[label, label] / count for label, count in sorted(support.items())},
        confusions=[
            Confusion(reference=reference, prediction=prediction, rows=-count)
            for count, reference, prediction in wrong[:_CONFUSIONS_KEPT]
        ],
    )


def macro_f1_statistics(rows: Rows) -> Numbers:
    """Four columns for each label. The matrix is sparse, since a row touches at most two labels."""
    from scipy.sparse import csr_array  # Most commands need no SciPy.

    pairs = _pairs(rows)
    support = Counter(reference for reference, _ in pairs)
    first_column = {label: 4 * number for number, label in enumerate(support)}
    cells: list[tuple[int, int, float]] = []
    for line, (reference, prediction) in enumerate(pairs):
        own = {_HIT: float(prediction == reference), _TRUE: 1.0, _PRESENCE: 1 / support[reference]}
        cells += [(line, first_column[reference] + column, value) for column, value in own.items()]
        if prediction in support:
            cells.append((line, first_column[prediction] + _PREDICTED, 1.0))
    lines, columns, values = zip(*cells, strict=True)
    counts: Numbers = csr_array((values, (lines, columns)), (len(pairs), 4 * len(support)))
    return counts


def macro_f1(sums: Numbers) -> Numbers:
    """Each label's presence is 1 on the real rows.

    In a bootstrap it varies with their weights. Without that, the F1 of a rare label would look certain.
    """
    counts = sums.reshape(*sums.shape[:-1], -1, 4)
    f1 = 2 * counts[..., _HIT] / np.maximum(counts[..., _PREDICTED] + counts[..., _TRUE], 1e-300)
    mean: Numbers = (f1 * counts[..., _PRESENCE]).sum(axis=-1) / counts[..., _PRESENCE].sum(axis=-1)
    return mean


def _pairs(rows: Rows) -> list[tuple[str, str]]:
    return [(row.reference.strip(), row.prediction.strip()) for row in rows]
