"""Reads an Excel workbook's one sheet, with each cell as the text that a CSV of it would hold."""

import fnmatch
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

from regraft import limits
from regraft.data.rows import Row
from regraft.data.tables import LINES_SEEN, Line, filled, table_rows
from regraft.data.text_files import File
from regraft.errors import InputError, RegraftError, first_line

_DIGITS = re.compile(r"(?P<whole>0+)(\.(?P<decimals>0+))?(?P<percent>%)?")


def read_workbook(file: File) -> Iterator[Row]:
    import openpyxl  # Few runs need it.

    with _explained(file), file.path.open("rb") as stream:
        with zipfile.ZipFile(stream) as archive:
            file.require_plausible(file.path.stat().st_size, sum(part.file_size for part in archive.infolist()))
            _require_results(archive, file)
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it leaves out
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        with closing(book):
            yield from table_rows(_padded(_records(_only_sheet(book, file))), lambda row: f"{file.label} row {row}", "")


@contextmanager
def _explained(file: File) -> Iterator[None]:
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
            chunks = iter(partial(sheet.read, limits.MIB), b"")
            if any(b"</f>" in before[-3:] + chunk for before, chunk in pairwise(chain([b""], chunks))):
                raise InputError(f"{file.label} has formulas that were never computed. Open it, and save it again.")


def _only_sheet(book: Any, file: File) -> Any:
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible" and any(filled(_records(sheet)))]
    if len(sheets) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise InputError(f"{file.label} has several sheets: {titles}. Hide the others, or save the one as CSV.")
    return sheets[0] if sheets else book.worksheets[0]


def _records(sheet: Any) -> Iterator[Line]:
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
