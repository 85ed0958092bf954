"""What an embedder's child processes do: exact search by vectors or BM25, scoring, mining, and embedding files."""

import logging
import os
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from regraft.data.beir import passage_of
from regraft.data.readers import rows_of, unchanged
from regraft.data.rows import Row, as_text
from regraft.data.store import EvalRow
from regraft.errors import InputError
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.metrics.ranking import OF_RANKINGS
from regraft.evaluation.results import Outcome, Outcomes, Ranking
from regraft.inference.loading import LoadedModel, take_share
from regraft.models.base import NO_HEAD
from regraft.models.metadata import TrainedRows
from regraft.objectives.embedding.evaluation import Baseline, BaselineJob, CorpusVectors, MiningJob, VectorJob
from regraft.objectives.embedding.forward import Embedder
from regraft.objectives.embedding.layouts import QueryRow, ScoredPair, Text, query_of
from regraft.objectives.embedding.preparation import holds_scored_pairs, read_queries, read_scored_pairs
from regraft.objectives.embedding.serving import STAMP, EmbeddingJob
from regraft.objectives.embedding.store import CORPUS, Group, GroupStore, Passages
from regraft.system.jobs import ProgressEvent

log = logging.getLogger(__name__)

QUERIES_AT_ONCE, PASSAGES_AT_ONCE = 1024, 4096
DEPTH = 100
Blocks = Iterable[tuple[int, Tensor]]
"""Scores as [queries, passages], each with the position of its first passage. -inf rules a passage out."""
_LAST_POSITION = 2**32 - 1
_SATURATION, _LENGTH_EFFECT = 1.2, 0.75
# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
# Other rows' positives for the same query are struck out after the search.
_SPARE = 32
TEXTS_AT_ONCE = 256
# The same for every model and run, so that their losses can be compared.
_COSINE_TEMPERATURE = 0.05
_ROWS_AT_ONCE = 1024


class Best:
    """Of equal scores the earlier passage wins. A corpus is in the order of its hashes, which favours none."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._keys: Tensor | None = None

    def add(self, start: int, scores: Tensor) -> None:
        positions = torch.arange(start, start + scores.shape[1], device=scores.device)
        keys = _in_order(scores) << 32 | (_LAST_POSITION - positions)
        keys = keys if self._keys is None else torch.cat([self._keys, keys], dim=1)
        self._keys = keys.topk(min(self._count, keys.shape[1])).values

    def positions(self) -> list[list[int]]:
        assert self._keys is not None
        keys = self._keys.cpu()
        is_found = keys >> 32 > _in_order(torch.tensor(-torch.inf))
        return [
            (_LAST_POSITION - (own[found] & _LAST_POSITION)).tolist() for own, found in zip(keys, is_found, strict=True)
        ]


def _in_order(scores: Tensor) -> Tensor:
    """Whole numbers that sort as the floats do."""
    bits = scores.float().view(torch.int32).long()
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def dot_products(queries: Tensor, vectors: NDArray[np.float32]) -> Iterator[tuple[int, Tensor]]:
    for start in range(0, len(vectors), PASSAGES_AT_ONCE):
        yield start, queries @ torch.tensor(vectors[start : start + PASSAGES_AT_ONCE], device=queries.device).T


@dataclass(frozen=True)
class Found:
    ranking: Ranking
    first: int | None
    """The position of the passage that came first."""
    loss: float
    """InfoNCE against all that is not relevant, as the mean over the query's positives."""


def search(queries: Sequence[QueryRow], corpus: Passages, blocks: Blocks, temperature: float) -> list[Found]:
    """A passage that is the query itself is no result, unless it is given as one."""
    positives = [corpus.positions([text.id for text in query.positives]) for query in queries]
    itself = corpus.positions([query.query_as_passage.id for query in queries])
    relevant = _Cells(positives)
    barred = _Cells([np.setdiff1d([own], relevant_ones) for own, relevant_ones in zip(itself, positives, strict=True)])
    best, of_positives, of_others = (
        Best(DEPTH),
        torch.empty(len(relevant.rows)),
        torch.full((len(queries),), -torch.inf),
    )
    for start, scores in blocks:
        scores[barred.within(start, scores)[1]] = -torch.inf
        best.add(start, scores)
        chosen, cells = relevant.within(start, scores)
        of_positives[chosen], scores[cells] = scores[cells].cpu() / temperature, -torch.inf
        of_others = of_others.logaddexp((scores / temperature).logsumexp(1).cpu())
    losses = torch.nn.functional.softplus(of_others[relevant.rows] - of_positives).split(list(map(len, positives)))
    return [
        Found(
            _ranking(ranked, dict(zip(own.tolist(), query.grades, strict=True))),
            next(iter(ranked), None),
            loss.mean().item(),
        )
        for query, own, ranked, loss in zip(queries, positives, best.positions(), losses, strict=True)
    ]


class _Cells:
    """Some passages of each query."""

    def __init__(self, positions: Sequence[NDArray[np.intp]]) -> None:
        self.rows = torch.from_numpy(np.repeat(np.arange(len(positions)), list(map(len, positions))))
        self._columns = torch.from_numpy(np.concatenate(positions))

    def within(self, start: int, scores: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Which of them a block has, and where."""
        chosen = (start <= self._columns) & (self._columns < start + scores.shape[1])
        return chosen, (self.rows[chosen], self._columns[chosen] - start)


def _ranking(ranked: list[int], grades: dict[int, int]) -> Ranking:
    hits = [(rank, grades[position]) for rank, position in enumerate(ranked, 1) if position in grades]
    return Ranking(hits=hits, grades=sorted(grades.values(), reverse=True))


def score_baseline(job: BaselineJob) -> Iterator[ProgressEvent]:
    queries, corpus = [query for _, query in read_queries(job.rows, job.limit)], Passages(job.rows.parent, CORPUS)
    index, rankings = Bm25([one.query for one in queries], corpus), list[Ranking]()
    for start in range(0, len(queries), QUERIES_AT_ONCE):
        some = queries[start : start + QUERIES_AT_ONCE]
        rankings += [found.ranking for found in search(some, corpus, index.scores([one.query for one in some]), 1.0)]
        yield ProgressEvent(done=len(rankings), total=len(queries), note="queries")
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


def mine(job: MiningJob) -> Iterator[ProgressEvent]:
    store = GroupStore(job.vectors.folder)
    embedder = Embedder(LoadedModel(job.vectors.eval_model, NO_HEAD), job.vectors.embedding)
    order, mined = store.canonical_order(), np.zeros((len(store), job.count), "<u8")
    for start in range(0, len(order), QUERIES_AT_ONCE):
        groups = [store[position] for position in order[start : start + QUERIES_AT_ONCE]]
        for number, (group, ids) in enumerate(zip(groups, _hardest(groups, store, embedder, job), strict=True), start):
            kept = ids[~store.cannot_be_negatives(group, ids.tolist())][: job.count]
            mined[number, : len(kept)] = kept
        yield ProgressEvent(done=start + len(groups), total=len(order), note="queries")
    if short := int((mined[:, -1] == 0).sum()):
        log.warning("%d rows get fewer than %d mined negatives. See embedding.mining_margin.", short, job.count)
    np.save(job.out, mined)


def _hardest(groups: Sequence[Group], store: GroupStore, embedder: Embedder, job: MiningJob) -> Iterator[np.ndarray]:
    """A passage that scores nearly as high as a positive is too likely an answer that nobody marked."""
    queries, vectors, best = (
        embedder.queries([group.query for group in groups]),
        job.vectors.open(),
        Best(job.count + _SPARE),
    )
    positives = (vectors[store.passages.positions(group.positives)] for group in groups)
    lowest = torch.tensor([(own @ query).min() for own, query in zip(positives, queries.cpu().numpy(), strict=True)])
    ceilings = (lowest - job.margin * lowest.abs()).to(queries.device)[:, None]
    for start, scores in dot_products(queries, vectors):
        best.add(start, scores.masked_fill(scores >= ceilings, -torch.inf))
    return (store.passages.ids[np.array(positions, np.intp)] for positions in best.positions())


def embed_corpus(job: VectorJob) -> Iterator[ProgressEvent]:
    share, passages, eval_model = take_share(), job.vectors.passages, job.vectors.eval_model
    embedder = Embedder(LoadedModel(eval_model, NO_HEAD), job.vectors.embedding)
    with os.fdopen(os.open(job.out, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as out:  # Every share writes its own part.
        for start in range(share * TEXTS_AT_ONCE, len(passages), job.shares * TEXTS_AT_ONCE):
            end = min(start + TEXTS_AT_ONCE, len(passages))
            vectors = embedder.passages([passages[position] for position in range(start, end)]).cpu().numpy()
            out.seek(start * vectors[0].nbytes)
            out.write(vectors.tobytes())
            if share == 0:
                yield ProgressEvent(done=end, total=len(passages), note=f"passages by {eval_model.title}")


def score_embedder(
    loaded: LoadedModel, eval_job: EvalJob, share: int, shares: int
) -> Generator[ProgressEvent, None, Outcomes]:
    assert eval_job.prompt_format.embedding
    embedder, eval_model = Embedder(loaded, eval_job.prompt_format.embedding), loaded.eval_model
    are_pairs, trained = holds_scored_pairs(eval_job.rows.path), TrainedRows(eval_model.adapter or eval_model.folder)
    rows: list[Any] = (read_scored_pairs if are_pairs else read_queries)(eval_job.rows.path, eval_job.limit)
    rows, outcomes = rows[len(rows) * share // shares : len(rows) * (share + 1) // shares], []
    for start in range(0, len(rows), QUERIES_AT_ONCE):
        held, samples = zip(*rows[start : start + QUERIES_AT_ONCE], strict=True)
        found = _compared(samples, embedder) if are_pairs else _searched(samples, embedder, eval_job)
        outcomes += [_outcome(*parts, trained) for parts in zip(held, samples, found, strict=True)]
        yield ProgressEvent(done=len(outcomes), total=len(rows), note=f"queries of {eval_model.title}")
    return Outcomes(rows=outcomes, too_long=0, labels=[], vocabulary="")


def _compared(pairs: Sequence[ScoredPair], embedder: Embedder) -> Iterator[dict[str, Any]]:
    """Neither text answers the other, so both are worded as queries."""
    firsts = embedder.queries([Text(pair.first, is_query=True) for pair in pairs])
    seconds = embedder.queries([Text(pair.second, is_query=True) for pair in pairs])
    for pair, similarity in zip(pairs, (firsts * seconds).sum(1).tolist(), strict=True):
        yield {"prompt": pair.first, "reference": pair.second, "similarity_and_score": (similarity, pair.score)}


def _searched(queries: Sequence[QueryRow], embedder: Embedder, eval_job: EvalJob) -> Iterator[dict[str, Any]]:
    vectors = CorpusVectors.for_eval_job(eval_job)
    corpus, blocks = vectors.passages, dot_products(embedder.queries([one.query for one in queries]), vectors.open())
    temperature = _COSINE_TEMPERATURE if embedder.format.by_cosine else 1.0
    for query, found in zip(queries, search(queries, corpus, blocks, temperature), strict=True):
        yield {
            "prompt": query.query.words,
            "reference": query.positives[query.grades.index(max(query.grades))].words,
            "prediction": "" if found.first is None else corpus[found.first].words,
            "ranking": found.ranking,
            "loss_sum": found.loss,
        }


def _outcome(held: EvalRow, sample: QueryRow | ScoredPair, found: dict[str, Any], trained: TrainedRows) -> Outcome:
    in_training = trained.has_any(sample.hashes)
    names = {"row_id": f"{held.row.id:016x}", "group": f"{held.group:016x}", "in_training": in_training}
    return Outcome(**names | {"loss_sum": 0.0, "label_tokens": 1, "label_bytes": 1} | found)


def write_vectors(job: EmbeddingJob) -> Iterator[ProgressEvent]:
    total = sum(1 for _ in _texts(job))  # Also finds a bad row before any work is done.
    if not total:
        raise InputError("--file has no rows. Give one text on each line.")
    embedder, texts, writer = Embedder(LoadedModel(job.eval_model, NO_HEAD), job.embedding), _texts(job), None
    with unchanged(job.files), ExitStack() as closing:
        for done in range(0, total, _ROWS_AT_ONCE):
            table = _table(list(islice(texts, _ROWS_AT_ONCE)), embedder, job)
            writer = writer or closing.enter_context(pyarrow.parquet.ParquetWriter(job.out, table.schema))
            writer.write_table(table)
            yield ProgressEvent(done=done + len(table), total=total, note="texts")


def _texts(job: EmbeddingJob) -> Iterator[tuple[str, Text]]:
    """Each with its row's id, or else its number from 0."""
    given = [Row({"text": text}, origin) for origin, text in job.texts.items()]
    rows = given or (row for file in job.files for row in rows_of(file))
    for number, row in zip(count(), rows):
        text = query_of(row) if job.stamp.role == "query" else Text(passage_of(row))
        if not (text.words.strip() or job.files):
            raise row.error("the text is empty. Give one")
        yield as_text(row.fields.get("_id", row.fields.get("id", number))), text


def _table(rows: list[tuple[str, Text]], embedder: Embedder, job: EmbeddingJob) -> pyarrow.Table:
    names, texts = zip(*rows, strict=True)
    vectors = embedder.as_served(texts, job.stamp.role == "query", job.dimensions).cpu().numpy()
    if job.dimensions and job.dimensions > vectors.shape[1]:
        raise InputError(f"--dimensions: the model's vectors have only {vectors.shape[1]}. Ask for fewer.")
    columns = {
        "id": names,
        "text": [text.words for text in texts],
        "embedding": pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
        "model_version": [job.stamp.model_version] * len(rows),
    }
    return pyarrow.table(columns, metadata={STAMP: job.stamp.model_dump_json()})
