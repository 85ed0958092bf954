"""An embedder's metrics. Those of a ranking are trec_eval's: a grade is its own gain, and 1 or more is relevant."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from regraft.evaluation.results import Metric, Numbers, Outcome, Ranking, Rows, mean_metric


def ndcg_at_10(ranking: Ranking) -> float:
    return _gain(ranking.hits) / _gain(enumerate(ranking.grades, 1))


def mrr_at_10(ranking: Ranking) -> float:
    return next((1 / rank for rank, _ in ranking.hits if rank <= 10), 0.0)


def recall_at_100(ranking: Ranking) -> float:
    return sum(rank <= 100 for rank, _ in ranking.hits) / len(ranking.grades)


def _gain(hits: Iterable[tuple[int, int]]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in hits if rank <= 10)


def _of_rankings(score: Callable[[Ranking], float]) -> Metric:
    def of_row(row: Outcome) -> float:
        assert row.ranking
        return score(row.ranking)

    return mean_metric(score.__name__, of_row, needs="rankings")


def _ranks(rows: Rows) -> Numbers:
    """Of the model's similarities and of the rows' scores, from -0.5 to 0.5."""
    from scipy.stats import rankdata  # It takes a second to import.

    return (rankdata([row.similarity_and_score for row in rows], axis=0).T - (len(rows) + 1) / 2) / len(rows)  # type: ignore[no-any-return]


def _rank_statistics(rows: Rows) -> Numbers:
    """Spearman's correlation is Pearson's of the ranks. A bootstrap keeps the ranks that all the rows give."""
    ours, theirs = _ranks(rows)
    return np.stack([np.ones(len(rows)), ours, theirs, ours * ours, theirs * theirs, ours * theirs], axis=1)


def _correlation(sums: Numbers) -> Numbers:
    """0 where one side is constant."""
    _, x, y, xx, yy, xy = np.moveaxis(sums / sums[..., :1], -1, 0)
    spread = np.sqrt(np.maximum((xx - x * x) * (yy - y * y), 0))
    return np.where(spread > 1e-12, (xy - x * y) / np.maximum(spread, 1e-12), 0.0)


def _rank_agreement(rows: Rows) -> list[float]:
    """Without ties, their mean is the correlation, nearly."""
    ours, theirs = _ranks(rows)
    return list(map(float, 1 - 6 * (ours - theirs) ** 2))


OF_RANKINGS = {score.__name__: score for score in (ndcg_at_10, mrr_at_10, recall_at_100)}
OF_EMBEDDERS = {name: _of_rankings(score) for name, score in OF_RANKINGS.items()} | {
    "spearman": Metric(_rank_agreement, _rank_statistics, _correlation, "similarities", span=2)
}
