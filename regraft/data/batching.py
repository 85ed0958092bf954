"""Groups sequences so that each group fits a token budget. A sequence over the budget goes alone."""

from collections.abc import Sequence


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
