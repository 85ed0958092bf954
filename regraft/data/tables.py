"""Reads CSV, TSV and Excel: finds the separator, and the header below any title. Each cell is text, as typed."""

import csv
import fnmatch
import logging
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

from regraft.data.column_names import count_usual
from regraft.data.rows import Row, plain_name
from regraft.data.text_files import File, too_large
from regraft.errors import InputError, RegraftError, first_line
from regraft.system.encoding import FENCE, MIB, ROW_CHARACTERS

log = logging.getLogger(__name__)

Line = tuple[int, list[str]]
"""The number of its line, and its cells."""
_MOST_TITLES, _LONGEST_HEADER = 10, 2**16
LINES_SEEN = 50
"""From which the header is found."""
_SEPARATORS = ",;\t|"
_STATED = re.compile(r'"?sep=(.)"?\n', re.I)
_DIGITS = re.compile(r"(?P<whole>0+)(\.(?P<decimals>0+))?(?P<percent>%)?")


def table_rows(records: Iterator[Line], at: Callable[[int], str], remedy: str) -> Iterator[Row]:
    records = filled(records)
    if not (first := list(islice(records, LINES_SEEN))):
        return
    titles = count_titles(first)
    (header_line, header), *below = first[titles:]
    _check_header(header, [cells for _, cells in below], at(header_line))
    if titles:
        log.warning("%s is taken as the header, and all above it as a title.", at(header_line))
    has_warned, is_all_named = False, len(header) > 1 and all(header)
    for line, cells in chain(below, records):
        if is_all_named and len(cells) == len(header) and cells[-1] != header[-1]:  # Nothing below concerns it.
            yield Row(dict(zip(header, cells, strict=True)), at(line))
            continue
        if len(cells) == 1 < len(header) and FENCE.fullmatch(cells[0]):
            continue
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
    """Whether a space follows the separator by habit. The header tells, since no column's name begins with one."""
    _, (header, *_) = _first_records(file, separator)
    return len(header) > 1 and header[1].startswith(" ")


def _records(file: File, separator: str, **dialect: Any) -> Iterator[Line]:
    line, characters = 1, 0

    def lines() -> Iterator[str]:
        nonlocal characters
        for number, text in enumerate(file.lines()):
            if (characters := characters + len(text)) > ROW_CHARACTERS:
                raise too_large(file.at(line))
            yield "\n" if number + 1 < file.header_line or (number == 0 and _STATED.fullmatch(text)) else text

    reader = csv.reader(lines(), delimiter=separator, **dialect)
    try:
        for cells in reader:
            yield line, cells
            line, characters = reader.line_num + 1, 0
    except csv.Error as error:
        raise InputError(f'{file.at(line)}: {error}. Close each quoted cell, and double any " inside it.') from None


def read_workbook(file: File) -> Iterator[Row]:
    with _open_sheet(file) as records:
        below_titles = (record for record in records if record[0] >= file.header_line)
        yield from table_rows(_padded(below_titles), lambda row: f"{file.label} row {row}", "")


def find_header_line(file: File, is_workbook: bool, columns: Collection[str]) -> int:
    """For a title that has several cells. 0 if the first line is the header, or none of the first is.

    The header has the config's `columns`. Without any it has usual names and stands apart, since a row may hold such
    words too: it follows an empty line, or is wider or narrower than the first.
    """
    lines = _first_lines(file, is_workbook)
    for number, (line, ways) in enumerate(lines):
        for names, first in zip(ways, lines[0][1], strict=True):
            stands_apart = line > lines[number - 1][0] + 1 or len(names) != len(first)
            is_usual = count_usual(names) > 1 and stands_apart if number else count_usual(names) > 0
            if _has_all(names, columns) if columns else is_usual:
                return line if number else 0
    return 0


def _has_all(names: list[str], columns: Collection[str]) -> bool:
    return all(plain_name(column) in names or plain_name(column.partition(".")[0]) in names for column in columns)


def _first_lines(file: File, is_workbook: bool) -> list[tuple[int, list[list[str]]]]:
    """Each line's number, and its filled cells as plain names, under each separator."""
    if is_workbook:
        with _open_sheet(file) as records:
            lines = [(line, [cells]) for line, cells in islice(filled(records), _MOST_TITLES + 1)]
    else:
        texts = ((line, text) for line, text in enumerate(islice(file.lines(), LINES_SEEN), 1) if text.strip(" ,;\t\n"))
        lines = [(line, _readings(text[:_LONGEST_HEADER])) for line, text in islice(texts, _MOST_TITLES + 1)]
    return [(line, [list(filter(None, map(plain_name, cells))) for cells in ways]) for line, ways in lines]


def _readings(line: str) -> list[list[str]]:
    return [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for separator in _SEPARATORS]


@contextmanager
def _open_sheet(file: File) -> Iterator[Iterator[Line]]:
    import openpyxl  # Few runs need it.

    with _explained_workbook(file), file.path.open("rb") as stream:
        with zipfile.ZipFile(stream) as archive:
            file.require_plausible(file.path.stat().st_size, sum(part.file_size for part in archive.infolist()))
            _require_results(archive, file)
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it leaves out
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        with closing(book):
            yield _sheet_records(_only_sheet(book, file))


@contextmanager
def _explained_workbook(file: File) -> Iterator[None]:
    try:
        yield
    except RegraftError:
        raise
    except Exception as error:  # A damaged workbook can raise anything.
        raise InputError(
            f"{file.label} is not a whole .xlsx file: {first_line(error)}. Save it without a password, or as CSV."
        ) from None


def _require_results(archive: zipfile.ZipFile, file: File) -> None:
    """A library that writes a formula saves nothing or 0 as its result, and asks for it to be computed on opening."""
    if "xl/workbook.xml" not in archive.namelist() or b'fullCalcOnLoad="1"' not in archive.read("xl/workbook.xml"):
        return
    for name in fnmatch.filter(archive.namelist(), "xl/worksheets/*.xml"):
        with archive.open(name) as sheet:
            chunks = iter(partial(sheet.read, MIB), b"")
            if any(b"</f>" in before[-3:] + chunk for before, chunk in pairwise(chain([b""], chunks))):
                raise InputError(f"{file.label} has formulas that were never computed. Open it, and save it again.")


def _only_sheet(book: Any, file: File) -> Any:
    sheets = [
        sheet for sheet in book.worksheets if sheet.sheet_state == "visible" and any(filled(_sheet_records(sheet)))
    ]
    if len(sheets) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise InputError(f"{file.label} has several sheets: {titles}. Hide the others, or save the one as CSV.")
    return sheets[0] if sheets else book.worksheets[0]


def _sheet_records(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some tools state a wrong size, and rows beyond it would be lost.
    return ((number, list(map(_as_shown, cells))) for number, cells in enumerate(sheet.iter_rows(), 1))


def _padded(records: Iterator[Line]) -> Iterator[Line]:
    """A workbook leaves out a row's last cells if they are empty, and a note beside the table has no column."""
    records = filled(records)
    first = list(islice(records, LINES_SEEN))
    width = max((len(cells) for _, cells in first), default=0)
    for rows in (first, records):
        yield from ((number, (cells + [""] * width)[:width]) for number, cells in rows)


def _as_shown(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value or ""))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)


def _number(value: float, number_format: str) -> str:
    """What was typed as 007 or 1.10 is stored as a number, and only its format remembers."""
    if not (digits := _DIGITS.fullmatch(number_format)):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    decimals, percent = len(digits["decimals"] or ""), digits["percent"] or ""
    width = len(digits["whole"]) + decimals + bool(decimals) + (value < 0)
    with localcontext(rounding=ROUND_HALF_UP):  # as a spreadsheet shows it
        return f"{Decimal(str(value)) * (100 if percent else 1):0{width}.{decimals}f}{percent}"
