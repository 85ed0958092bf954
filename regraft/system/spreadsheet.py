"""Writes rows for a person to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

_STARTS_A_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)[-=+@\t\r]")


def for_a_spreadsheet(rows: Iterable[Iterable[str]]) -> bytes:
    """As CSV. It needs the byte order mark, and would run a cell that begins like a formula."""
    text = io.StringIO()
    csv.writer(text).writerows([f"'{cell}" if _STARTS_A_FORMULA.match(cell) else cell for cell in row] for row in rows)
    return text.getvalue().encode("utf-8-sig")
