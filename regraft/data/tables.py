"""Rows from a table's records: finds the header below any title, and passes over empty and repeated lines."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from regraft.data.rows import Row
from regraft.errors import InputError

Line = tuple[int, list[str]]
"""The number of its line, and its cells."""

log = logging.getLogger(__name__)

_MOST_TITLES = 10
LINES_SEEN = 50
"""From which the header is found."""


def table_rows(records: Iterator[Line], at: Callable[[int], str], remedy: str) -> Iterator[Row]:
    records = filled(records)
    if not (first := list(islice(records, LINES_SEEN))):
        return
    titles = count_titles(first)
    (header_line, header), *below = first[titles:]
    _check_header(header, [cells for _, cells in below], at(header_line))
    if titles:
        log.warning("%s is taken as the header, and all above it as a title.", at(header_line))
    has_warned = False
    for line, cells in chain(below, records):
        if not fits(cells, header):
            raise InputError(
                f"{at(line)}: {len(cells)} cells, but the header on line {header_line} has {len(header)}. {remedy}"
            )
        if not has_warned and (has_warned := bool(_nameless(cells, header))):
            log.warning("%s has a cell in a column without a name. Such cells are left out.", at(line))
        # Exports that were joined have a header each, and perhaps a byte-order mark.
        if [cells[0].removeprefix("\ufeff"), *cells[1:]] != header or len(header) == 1:
            yield Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, at(line))


def _check_header(header: list[str], rows: list[list[str]], origin: str) -> None:
    for name in (name for name, count in Counter(header).items() if name and count > 1):
        raise InputError(f"{origin}: the column '{name}' appears twice. Rename one.")
    uses = Counter(place for cells in rows for place in _nameless(cells, header))
    for place in (place for place, count in uses.items() if count > len(rows) / 2):
        raise InputError(
            f"{origin} is taken as the header, but has no name for column {place + 1}, which most rows fill. "
            "Name it, or delete all that stands above the real header."
        )


def _nameless(cells: list[str], header: list[str]) -> list[int]:
    """A first column without a name is a data frame's index. Kept, it would change every id when rows are reordered."""
    return [place for place, name in enumerate(header[: len(cells)]) if place and not name and cells[place].strip()]


def filled(records: Iterator[Line]) -> Iterator[Line]:
    return ((line, cells) for line, cells in records if any(map(str.strip, cells)))


def count_titles(first: Sequence[Line]) -> int:
    """A title has one cell, and the table below it has several. A bare word is a single column's name."""
    widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in first]
    titles = next((n for n, width in enumerate(widths[: _MOST_TITLES + 1]) if width > 1), 0)
    below = widths[titles + 1 :]
    if not (titles and below) or sum(width > 1 for width in below) < len(below) / 2:
        return 0
    corner, next_line = first[0][1][0].strip(), first[1][1]
    is_a_name = corner.isidentifier() and corner.islower()
    has_an_index = not corner and next_line[0].strip().isdecimal()
    return 0 if is_a_name or has_an_index or not fits(first[titles + 1][1], first[titles][1]) else titles


def fits(cells: list[str], header: list[str]) -> bool:
    """Some tools end every line with a separator, or only the header's."""
    named = max((n for n, name in enumerate(header, 1) if name), default=0)
    return len(cells) >= named and not any(cells[len(header) :])
