"""Groups sequences so that each group fits a token budget. A sequence over the budget goes alone."""

from collections.abc import Sequence


def pack(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Positions grouped to be laid end to end: longest first, each into the first group with room."""
    groups: list[list[int]] = []
    room: list[int] = []
    for position in _longest_first(lengths):
        fitting = next((group for group, left in enumerate(room) if left >= lengths[position]), len(groups))
        if fitting == len(groups):
            groups.append([])
            room.append(budget)
        groups[fitting].append(position)
        room[fitting] -= lengths[position]
    return groups


def group_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Positions grouped to be padded to the longest of each group, which comes first."""
    groups: list[list[int]] = []
    for position in _longest_first(lengths):
        if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > budget:
            groups.append([])
        groups[-1].append(position)
    return groups


def deal(lengths: Sequence[int], hands: int) -> list[list[int]]:
    """Positions shared out so that the hands hold about equally many tokens. A hand may be empty."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    tokens = [0] * hands
    for position in _longest_first(lengths):
        lightest = tokens.index(min(tokens))
        dealt[lightest].append(position)
        tokens[lightest] += lengths[position]
    return dealt


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda position: -lengths[position])
