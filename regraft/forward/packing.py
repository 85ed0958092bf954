"""Finds the prefixes that rows share, by token ids, and lays the rows out so that each prefix appears once.

Sorted, a row shares with the one before it all that it shares with any earlier one. So a pack is, for each row in
that order, the tokens that it adds: a prefix tree, written depth first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Row = list[int]
# A shared token is computed once, but every row that uses it holds a copy of its keys and values.
_SHARED_TOKENS_PER_OWN = 8


@dataclass(frozen=True)
class PrefixTree:
    input_ids: Ids
    positions: Ids
    paths: list[Ids]
    """For each row as it was given, where its tokens lie in the pack."""
    branches: list[tuple[Ids, int]]
    """In the pack's order: the path of each row that adds tokens, and how many it adds. Those are its last."""

    def __len__(self) -> int:
        return len(self.input_ids)

    def last_descendants(self) -> Ids:
        """A token is seen by those from itself to this one."""
        last = np.empty(len(self), np.int64)
        for path, _ in self.branches:
            last[path] = path[-1]
        return last

    def padded(self, multiple: int) -> "PrefixTree":
        """With one more branch, which is no row's, where the length is not yet such a multiple."""
        if not (missing := -len(self) % multiple):
            return self
        input_ids, positions = (np.pad(own, (0, missing)) for own in (self.input_ids, self.positions))
        return PrefixTree(input_ids, positions, self.paths, [*self.branches, (len(self) + np.arange(missing), missing)])


def build_prefix_tree(rows: Sequence[Row], share: bool = True) -> PrefixTree:
    paths: dict[int, Ids] = {}
    input_ids: list[int] = []
    positions: list[int] = []
    branches, path = [], np.empty(0, np.int64)
    for number, shared in _in_order(rows, share):
        added = rows[number][shared:]
        path = paths[number] = np.concatenate([path[:shared], len(input_ids) + np.arange(len(added))])
        if added:
            branches.append((path, len(added)))
            input_ids += added
            positions += range(shared, len(path))
    return PrefixTree(
        np.array(input_ids), np.array(positions), [paths[number] for number in range(len(rows))], branches
    )


def side_by_side(rows: Sequence[Row]) -> PrefixTree:
    """In the order given, and with nothing shared."""
    lengths = list(map(len, rows))
    paths = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    positions = np.concatenate([np.arange(length) for length in lengths])
    return PrefixTree(np.concatenate(rows), positions, paths, list(zip(paths, lengths, strict=True)))


def split_into_packs(
    rows: Sequence[Row], budget: int, share: bool = True, least_costs: Sequence[int] = ()
) -> list[list[int]]:
    """The rows' numbers, in groups that cost at most `budget` tokens. A row over the budget goes alone."""
    packs: list[list[int]] = []
    room = 0
    for number, shared in _in_order(rows, share):
        cost = len(rows[number]) - shared + shared // _SHARED_TOKENS_PER_OWN
        cost = max(cost, least_costs[number]) if least_costs else cost
        if not packs or cost > room:
            packs.append([])
            room, cost = budget, len(rows[number])
        packs[-1].append(number)
        room -= cost
    return packs


def shard(rows: Sequence[Row], shards: int, share: bool = True) -> list[list[int]]:
    """The rows' numbers, shared out so that the shards compute about equally many tokens. A shard may be empty."""
    order, with_previous = np.array(_in_order(rows, share)).T
    lengths = np.array([len(rows[number]) for number in order])
    fair_share = (lengths - with_previous).sum() / shards
    assigned: list[list[int]] = [[] for _ in range(shards)]
    loads, held = np.zeros(shards, np.int64), np.zeros((shards, len(rows)), np.int64)
    for place in np.argsort(-lengths, kind="stable"):
        added = lengths[place] - held[:, place]
        # Up to its fair share, a shard takes the rows that it can add most cheaply.
        shard = int(np.lexsort((loads, added, np.maximum(loads + added, fair_share)))[0])
        assigned[shard].append(int(order[place]))
        loads[shard] += added[shard]
        held[shard] = np.maximum(held[shard], _shared_with(place, with_previous))
    return assigned


def _shared_with(place: int, with_previous: Ids) -> Ids:
    """Two sorted rows share as much as the least that any neighbours between them do."""
    before = np.minimum.accumulate(with_previous[place:0:-1])[::-1]
    return np.concatenate([before, [0], np.minimum.accumulate(with_previous[place + 1 :])])


def _in_order(rows: Sequence[Row], share: bool) -> list[tuple[int, int]]:
    """Each row's number, and how many tokens it shares with the one before."""
    order = sorted(range(len(rows)), key=rows.__getitem__)
    previous = [[], *(rows[number] if share else [] for number in order)]
    return [(number, common_length(rows[number], other)) for number, other in zip(order, previous, strict=False)]


def common_length(row: Row, other: Row) -> int:
    pairs = enumerate(zip(row, other, strict=False))
    return next((at for at, (own, others) in pairs if own != others), min(len(row), len(other)))


def group_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Positions grouped to be padded to the longest of each group, which comes first."""
    groups: list[list[int]] = []
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > budget:
            groups.append([])
        groups[-1].append(position)
    return groups


def fill_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Positions grouped to be laid end to end, the longest first."""
    groups: list[list[int]] = []
    room = 0
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        if lengths[position] > room:
            groups.append([])
            room = budget
        groups[-1].append(position)
        room -= lengths[position]
    return groups
