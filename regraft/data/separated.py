"""Reads CSV and TSV, with whichever separator makes the file a table."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from regraft import limits
from regraft.data.rows import Row
from regraft.data.tables import LINES_SEEN, Line, count_titles, filled, fits, table_rows
from regraft.data.text_files import File, too_large
from regraft.errors import InputError

_SEPARATORS = ",;\t|"
_STATED = re.compile(r'"?sep=(.)"?\n', re.I)

csv.field_size_limit(2**31 - 1)


def read_separated(file: File, usual: str) -> Iterator[Row]:
    separator = _find_separator(file, usual)
    return _rows(file, separator, _tab_quoting(file) if separator == "\t" else csv.QUOTE_MINIMAL)


def _find_separator(file: File, usual: str) -> str:
    """The one under which the header and the rows agree. Prose and titles mislead csv.Sniffer and CleverCSV."""
    if stated := _STATED.fullmatch(next(file.lines(), "")):
        return stated[1]
    shapes = {separator: _shape(file, separator) for separator in dict.fromkeys(usual + _SEPARATORS)}
    chosen = max(shapes, key=shapes.__getitem__)
    if chosen != usual and (
        rivals := [other for other in shapes if other != chosen and shapes[other] == shapes[chosen]]
    ):
        raise InputError(
            f"{file.label} is a table with {chosen!r} between its cells, and also with {rivals[0]!r}. "
            f"Make its first line sep={chosen} or sep={rivals[0]}."
        )
    return chosen


def _shape(file: File, separator: str) -> tuple[bool, bool, int]:
    """Greater is better: a header of several columns, then first rows that fit it, then fewer titles."""
    titles, (header, *rows) = _first_records(file, separator)
    return len(header) > 1, len(header) > 1 and all(fits(cells, header) for cells in rows), -titles


def _first_records(file: File, separator: str) -> tuple[int, list[list[str]]]:
    """The number of titles, and the cells from the header on."""
    first: list[Line] = []
    with suppress(InputError):  # Reading the file will say what is wrong there.
        first.extend(islice(filled(_records(file, separator)), LINES_SEEN))
    titles = count_titles(first)
    return titles, [cells for _, cells in first[titles:]] or [[]]


def _tab_quoting(file: File) -> int:
    """Spreadsheets quote TSV cells as they do CSV cells; most other tools write quotation marks as plain text."""
    quoted, unquoted = (_tab_shape(file, quoting) for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE))
    if quoted and unquoted and quoted[0] != unquoted[0] and quoted[1] > 1:
        raise InputError(
            f"{file.label} has {quoted[0]} rows if its quotation marks enclose cells, and {unquoted[0]} if they are "
            "text. Save it as CSV or JSON Lines, which leave no doubt."
        )
    return csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE


def _tab_shape(file: File, quoting: int) -> tuple[int, int] | None:
    """Rows and columns, or None if the file is no table when it is read this way."""
    try:
        widths = Counter(len(row.fields) for row in _rows(file, "\t", quoting))
    except InputError:
        return None
    return widths.total(), max(widths, default=0)


def _rows(file: File, separator: str, quoting: int) -> Iterator[Row]:
    remedy = f"Put the header first, separate cells with {separator!r}, and quote any cell that holds one."
    records = _records(file, separator, quoting=quoting, strict=True, skipinitialspace=_is_spaced(file, separator))
    return table_rows(records, file.at, remedy)


def _is_spaced(file: File, separator: str) -> bool:
    """Whether a space follows the separator by habit: in the header, and in each of the first rows."""
    _, first = _first_records(file, separator)
    return len(first) > 1 and all(len(cells) > 1 and cells[1].startswith(" ") for cells in first)


def _records(file: File, separator: str, **dialect: Any) -> Iterator[Line]:
    line, characters = 1, 0

    def lines() -> Iterator[str]:
        nonlocal characters
        for number, text in enumerate(file.lines()):
            if (characters := characters + len(text)) > limits.ROW_CHARACTERS:
                raise too_large(file.at(line))
            yield "\n" if number == 0 and _STATED.fullmatch(text) else text

    reader = csv.reader(lines(), delimiter=separator, **dialect)
    try:
        for cells in reader:
            yield line, cells
            line, characters = reader.line_num + 1, 0
    except csv.Error as error:
        raise InputError(f'{file.at(line)}: {error}. Close each quoted cell, and double any " inside it.') from None
