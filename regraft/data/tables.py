"""Rows from a table's records: finds the header below any title, and passes over empty and repeated lines."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from regraft.data.rows import Row
from regraft.errors import InputError

Line = tuple[int, list[str]]
"""The number of its line, and its cells."""

_MOST_TITLES = 10


def table_rows(records: Iterator[Line], at: Callable[[int], str], remedy: str) -> Iterator[Row]:
    records = filled(records)
    first = list(islice(records, _MOST_TITLES + 2))
    records = chain(first[count_titles(first) :], records)
    header_line, header = next(records, (1, []))
    for name in (name for name, count in Counter(header).items() if name and count > 1):
        raise InputError(f"{at(header_line)}: the column '{name}' appears twice. Rename one.")
    for line, cells in records:
        if not fits(cells, header):
            raise InputError(
                f"{at(line)}: {len(cells)} cells, but the header on line {header_line} has {len(header)}. {remedy}"
            )
        if cells != header or len(header) == 1:  # Exports that were joined have a header each.
            # A nameless column is a data frame's row number. Keeping it would change every id when rows are reordered.
            yield Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, at(line))


def filled(records: Iterator[Line]) -> Iterator[Line]:
    return ((line, cells) for line, cells in records if any(map(str.strip, cells)))


def count_titles(first: Sequence[Line]) -> int:
    """A title has one cell. Above one column, a bare word is that column's name, whatever its rows may hold."""
    titles = next((n for n, (_, cells) in enumerate(first) if sum(bool(cell.strip()) for cell in cells) > 1), 0)
    if not titles or titles + 1 == len(first) or not first[0][1][0].strip():
        return 0
    is_a_name = len(first[0][1]) == 1 and first[0][1][0].isidentifier() and first[0][1][0].islower()
    return 0 if is_a_name or not fits(first[titles + 1][1], first[titles][1]) else titles


def fits(cells: list[str], header: list[str]) -> bool:
    """Some tools end every line with a separator, or only the header's."""
    named = max((n for n, name in enumerate(header, 1) if name), default=0)
    return len(cells) >= named and not any(cells[len(header) :])
