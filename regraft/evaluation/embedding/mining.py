"""Finds hard negatives: the passages that the base ranks highest, among those well below the row's positives."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from regraft.data.embedding.groups import Group, GroupStore
from regraft.evaluation.embedding.embedder import Embedder
from regraft.evaluation.embedding.jobs import MiningJob
from regraft.evaluation.embedding.search import QUERIES_AT_ONCE, Best, dot_products
from regraft.evaluation.jobs import Advance
from regraft.evaluation.loaded import LoadedModel
from regraft.models.base import NO_HEAD

log = logging.getLogger(__name__)

# Other rows' positives for the same query are struck out after the search.
_SPARE = 32


def mine(job: MiningJob) -> Iterator[Advance]:
    store = GroupStore(job.vectors.folder)
    embedder = Embedder(LoadedModel(job.vectors.contestant, NO_HEAD), job.vectors.embedding)
    order, mined = store.canonical_order(), np.zeros((len(store), job.count), "<u8")
    for start in range(0, len(order), QUERIES_AT_ONCE):
        groups = [store[position] for position in order[start : start + QUERIES_AT_ONCE]]
        for number, (group, ids) in enumerate(zip(groups, _hardest(groups, store, embedder, job), strict=True), start):
            kept = ids[~store.cannot_be_negatives(group, ids.tolist())][: job.count]
            mined[number, : len(kept)] = kept
        yield Advance(done=start + len(groups), total=len(order), note="queries")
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
