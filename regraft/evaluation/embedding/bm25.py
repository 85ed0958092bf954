"""The lexical baseline, by Lucene's formula. Libraries hold their index in memory; this reads the corpus in blocks."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from regraft.data.embedding.held_out import read_queries
from regraft.data.embedding.layouts import Text
from regraft.data.embedding.passages import CORPUS, Passages
from regraft.evaluation.embedding.jobs import Baseline, BaselineJob
from regraft.evaluation.embedding.metrics import OF_RANKINGS
from regraft.evaluation.embedding.search import PASSAGES_AT_ONCE, QUERIES_AT_ONCE, search
from regraft.evaluation.jobs import Advance
from regraft.evaluation.outcomes import Ranking

_SATURATION, _LENGTH_EFFECT = 1.2, 0.75
# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def score_baseline(job: BaselineJob) -> Iterator[Advance]:
    queries, corpus = [query for _, query in read_queries(job.rows, job.limit)], Passages(job.rows.parent, CORPUS)
    index, rankings = Bm25([one.query for one in queries], corpus), list[Ranking]()
    for start in range(0, len(queries), QUERIES_AT_ONCE):
        some = queries[start : start + QUERIES_AT_ONCE]
        rankings += [found.ranking for found in search(some, corpus, index.scores([one.query for one in some]), 1.0)]
        yield Advance(done=len(rankings), total=len(queries), note="queries")
    Baseline(metrics={name: fmean(map(score, rankings)) for name, score in OF_RANKINGS.items()}).save(job.out)


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


class Bm25:
    """Knows only the words of the queries."""

    def __init__(self, queries: Sequence[Text], corpus: Passages) -> None:
        self._corpus = corpus
        self._columns = {word: n for n, word in enumerate({word for text in queries for word in words_of(text.words)})}
        holding, words = np.zeros(len(self._columns)), 0
        for _, counts, lengths in self._blocks():
            holding, words = holding + (counts > 0).sum(axis=0), words + lengths.sum()
        self._rarity = np.log1p((len(corpus) - holding + 0.5) / (holding + 0.5))
        self._mean_length = max(words, 1) / len(corpus)

    def scores(self, queries: Sequence[Text]) -> Iterator[tuple[int, Tensor]]:
        """A passage that has none of a query's words is not found."""
        weights = self._count(queries)[0].multiply(self._rarity).tocsr()
        for start, counts, lengths in self._blocks():
            damping = _SATURATION * (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * lengths / self._mean_length)
            counts.data /= counts.data + np.repeat(damping, np.diff(counts.indptr))
            scores = torch.from_numpy((weights @ counts.T).toarray()).float()
            yield start, scores.masked_fill(scores == 0, -torch.inf)

    def _blocks(self) -> Iterator[tuple[int, sparse.csr_array, np.ndarray]]:
        for start in range(0, len(self._corpus), PASSAGES_AT_ONCE):
            positions = range(start, min(start + PASSAGES_AT_ONCE, len(self._corpus)))
            yield start, *self._count(map(self._corpus.__getitem__, positions))

    def _count(self, texts: Iterable[Text]) -> tuple[sparse.csr_array, np.ndarray]:
        """How often each text has each word, and how many words it has in all."""
        columns, counts, ends, lengths = list[int](), list[int](), [0], []
        for words in (words_of(text.words) for text in texts):
            own = Counter(self._columns[word] for word in words if word in self._columns)
            columns += own
            counts += own.values()
            ends.append(len(columns))
            lengths.append(len(words))
        return sparse.csr_array((counts, columns, ends), (len(lengths), len(self._columns)), float), np.array(lengths)
