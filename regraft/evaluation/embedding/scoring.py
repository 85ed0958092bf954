"""Embeds a corpus, and scores queries against it, or pairs against their scores. The child's side."""

import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from regraft.data.embedding.held_out import holds_scored_pairs, read_queries, read_scored_pairs
from regraft.data.embedding.layouts import Judged, ScoredPair, Text
from regraft.data.eval_rows import EvalRow
from regraft.evaluation.embedding.embedder import Embedder
from regraft.evaluation.embedding.jobs import CorpusVectors, VectorJob
from regraft.evaluation.embedding.search import QUERIES_AT_ONCE, dot_products, search
from regraft.evaluation.jobs import Advance, Sitting
from regraft.evaluation.loaded import LoadedModel, take_share
from regraft.evaluation.outcomes import Outcome, Outcomes
from regraft.models.base import NO_HEAD
from regraft.models.trained_rows import TrainedRows

TEXTS_AT_ONCE = 256

# The same for every model and run, so that their losses can be compared.
_COSINE_TEMPERATURE = 0.05


def embed_corpus(job: VectorJob) -> Iterator[Advance]:
    share, passages, contestant = take_share(), job.vectors.passages, job.vectors.contestant
    embedder = Embedder(LoadedModel(contestant, NO_HEAD), job.vectors.embedding)
    with os.fdopen(os.open(job.out, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as out:  # Every share writes its own part.
        for start in range(share * TEXTS_AT_ONCE, len(passages), job.shares * TEXTS_AT_ONCE):
            end = min(start + TEXTS_AT_ONCE, len(passages))
            vectors = embedder.passages([passages[position] for position in range(start, end)]).cpu().numpy()
            out.seek(start * vectors[0].nbytes)
            out.write(vectors.tobytes())
            if share == 0:
                yield Advance(done=end, total=len(passages), note=f"passages by {contestant.title}")


def score_embedder(
    loaded: LoadedModel, sitting: Sitting, share: int, shares: int
) -> Generator[Advance, None, Outcomes]:
    assert sitting.prompt_format.embedding
    embedder, contestant = Embedder(loaded, sitting.prompt_format.embedding), loaded.contestant
    are_pairs, trained = holds_scored_pairs(sitting.rows.path), TrainedRows(contestant.adapter or contestant.folder)
    rows: list[Any] = (read_scored_pairs if are_pairs else read_queries)(sitting.rows.path, sitting.limit)
    rows, outcomes = rows[len(rows) * share // shares : len(rows) * (share + 1) // shares], []
    for start in range(0, len(rows), QUERIES_AT_ONCE):
        held, samples = zip(*rows[start : start + QUERIES_AT_ONCE], strict=True)
        found = _compared(samples, embedder) if are_pairs else _searched(samples, embedder, sitting)
        outcomes += [_outcome(*parts, trained) for parts in zip(held, samples, found, strict=True)]
        yield Advance(done=len(outcomes), total=len(rows), note=f"queries of {contestant.title}")
    return Outcomes(rows=outcomes, too_long=0, labels=[], vocabulary="")


def _compared(pairs: Sequence[ScoredPair], embedder: Embedder) -> Iterator[dict[str, Any]]:
    """Neither text answers the other, so both are worded as queries."""
    firsts = embedder.queries([Text(pair.first, is_query=True) for pair in pairs])
    seconds = embedder.queries([Text(pair.second, is_query=True) for pair in pairs])
    for pair, similarity in zip(pairs, (firsts * seconds).sum(1).tolist(), strict=True):
        yield {"prompt": pair.first, "reference": pair.second, "similarity_and_score": (similarity, pair.score)}


def _searched(queries: Sequence[Judged], embedder: Embedder, sitting: Sitting) -> Iterator[dict[str, Any]]:
    vectors = CorpusVectors.for_sitting(sitting)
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


def _outcome(held: EvalRow, sample: Judged | ScoredPair, found: dict[str, Any], trained: TrainedRows) -> Outcome:
    in_training = trained.has_any(sample.hashes)
    names = {"row_id": f"{held.row.id:016x}", "group": f"{held.group:016x}", "in_training": in_training}
    return Outcome(**names | {"loss_sum": 0.0, "label_tokens": 1, "label_bytes": 1} | found)
