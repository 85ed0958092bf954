"""Draws what a step trains on from its rows (a positive, negatives and solved examples), and previews that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from rich.text import Text as Styled

from regraft.config.schema.embedding import EmbeddingConfig
from regraft.data.stats import count_duplicates
from regraft.data.tokenize import UNTRAINED
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.embedding.embedding_tokenizer import TextEncoder, Tokens, count_fitting, example_from
from regraft.objectives.embedding.store import Group, GroupStore
from regraft.objectives.interface import Preview
from regraft.records import Record
from regraft.redaction import visible
from regraft.runs.run import Run

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class SampledRow:
    query: Tokens
    passages: list[Tokens]
    """The positive comes first."""
    teacher_scores: list[float] | None
    shares_negatives: bool
    never_negatives: list[Tokens]
    """Of all the step's passages."""

    def __len__(self) -> int:
        return len(self.query) + sum(map(len, self.passages))


class RowSampler:
    def __init__(
        self,
        store: GroupStore,
        encoder: TextEncoder,
        settings: EmbeddingConfig,
        mined: NDArray[np.uint64] | None = None,
    ) -> None:
        """`mined` has a line of passage ids for each row in the store's canonical order. 0 stands for none."""
        self._store, self._encoder, self._settings, self._mined = store, encoder, settings, mined
        self._ranks = store.canonical_order().argsort()
        self._pools = {int(store.index["pool"][pool[0]]): pool for pool in store.pools()}

    def draw(self, positions: Sequence[int], seed: int, step: int) -> list[SampledRow]:
        random, store = RandomState([seed, step, 1]), self._store
        groups = [store[position] for position in positions]
        chosen = [self._choose(group, position, random) for group, position in zip(groups, positions, strict=True)]
        ids = list(dict.fromkeys(passage for own in chosen for passage in own))
        passages = self._encoder.passages([store.passages[place] for place in store.passages.positions(ids)])
        by_id = dict(zip(ids, passages, strict=True))
        queries = self._encoder.queries([group.query for group in groups], self._solved(groups, positions[0], random))
        return [
            SampledRow(
                query=query,
                passages=[by_id[passage] for passage in own],
                teacher_scores=None if None in own.values() else list(own.values()),
                shares_negatives=group.shares_negatives and self._settings.in_batch_negatives,
                never_negatives=[passages[n] for n in np.flatnonzero(store.cannot_be_negatives(group, ids))],
            )
            for group, query, own in zip(groups, queries, chosen, strict=True)
        ]

    def _choose(self, group: Group, position: int, random: RandomState) -> dict[int, Any]:
        """Passage ids with the teacher's scores. Mined negatives fill the room that the row's own leave."""
        room = self._settings.group_size - 1
        room = min(room, 1) if group.kind == "only_1neg" else room
        own = [*group.positives, *group.negatives]
        scores = dict(zip(own[::-1], group.teacher_scores[::-1], strict=True)) if group.teacher_scores else {}
        negatives = self._shuffled_negatives(group, group.negatives, random)
        if self._mined is not None and not (group.teacher_scores and negatives):  # The teacher has not seen them.
            negatives += self._shuffled_negatives(group, self._mined[self._ranks[position]].tolist(), random)
        positive = group.positives[random.randint(len(group.positives))]
        return {passage: scores.get(passage) for passage in [positive, *list(dict.fromkeys(negatives))[:room]]}

    def _shuffled_negatives(self, group: Group, ids: list[int], random: RandomState) -> list[int]:
        is_barred = self._store.cannot_be_negatives(group, ids)
        return [ids[number] for number in random.permutation(len(ids)) if ids[number] and not is_barred[number]]

    def _solved(self, groups: list[Group], a_position: int, random: RandomState) -> list[list[str]]:
        """The step's queries take the first so many of one list, so that they share a prefix that is computed once."""
        most = self._settings.most_examples if self._encoder.format.in_context else 0
        pool = self._pools[int(self._store.index["pool"][a_position])]
        drawn = dict.fromkeys(pool[random.randint(len(pool), size=4 * most)].tolist())
        asked = {group.query.words for group in groups}
        # Rows outside the step come first. No query is ever shown its own answer.
        others = sorted(map(self._store.__getitem__, drawn), key=lambda other: other.query.words in asked)[:most]
        solved = {other.query.words: self._as_solved(other) for other in others}
        own = [[text for query, text in solved.items() if query != group.query.words] for group in groups]
        return [self._some(texts, group, random) for texts, group in zip(own, groups, strict=True)]

    def _as_solved(self, group: Group) -> str:
        example = example_from(group, self._store, self._encoder, self._settings.example_length)
        return self._encoder.format.solved(example, group.query.instruction)

    def _some(self, solved: list[str], group: Group, random: RandomState) -> list[str]:
        fitting = count_fitting(solved, group.query.instruction, self._encoder)
        return solved[: random.randint(fitting + 1)]


class TrainingSettings(Record):
    config: EmbeddingConfig
    negatives: Path | None
    """The file of those that were mined."""


def first_rows(run: Run, count: int) -> list[SampledRow]:
    """In file order, each as one step might draw it, without mined negatives."""
    summary, store = run.data.summary, GroupStore(run.data.folder)
    assert summary.prompt_format.embedding
    tokenizer = load_tokenizer(run.adapter_job.tokenizer, run.base.trust_remote_code, summary.vocabulary.new_tokens)
    sampler = RowSampler(store, TextEncoder(tokenizer, summary.prompt_format.embedding), run.config.embedding)
    return [sampler.draw([position], run.plan.seed, position + 1)[0] for position in range(min(count, len(store)))]


def preview(run: Run, tokenizer: Tokenizer, count: int) -> Preview:
    """No token is a label. Texts become tokens only as they are drawn, so there are no lengths."""
    rows, duplicates = first_rows(run, count), count_duplicates(GroupStore(run.data.folder).row_ids())
    return Preview(
        examples=[
            {
                "input_ids": row.query.input_ids,
                "labels": [UNTRAINED] * len(row.query),
                "passages": [passage.input_ids for passage in row.passages],
            }
            for row in rows
        ],
        lines=[line for number, row in enumerate(rows, 1) for line in _query_with_passages(number, row, tokenizer)],
        profile={"duplicate_rows": duplicates, "lengths": [], "labels": None},
        about_tokens="in queries and their first positives",
    )


def _query_with_passages(number: int, row: SampledRow, tokenizer: Tokenizer) -> Iterator[Styled]:
    yield Styled(f"Example {number}, with {len(row.passages) - 1} negatives of its own", style="bold")
    for kind, text in zip(("query", "positive", "negative"), [row.query, *row.passages], strict=False):
        yield Styled.assemble((f"{kind}: ", "bold"), visible(str(tokenizer.decode(text.input_ids))))
    yield Styled()
