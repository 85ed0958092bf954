"""Streams the rows of a file. No reader infers a schema or retypes a cell."""

import csv
import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow
import pyarrow.parquet

from regraft.data.json_stream import json_values
from regraft.data.rows import PASSAGE, Fields, Row
from regraft.errors import InputError, first_line

# Plain text is read as passages, so that one large file can be streamed and a part of it held out.
_SHORTEST_PASSAGE, _LONGEST_PASSAGE = 2_000, 16_000
_UNDECODABLE = re.compile("[\udc80-\udcff\x00]")

JOINED = "joined"
"""In place of a suffix, for rows that regraft has put together from several files. Each keeps its place in one."""
LINES = "lines"
"""In place of ".txt", where each line is a row."""

csv.field_size_limit(2**31 - 1)


def format_suffix(name: str) -> str | None:
    """Such as ".csv" or ".jsonl.gz"; None for a file that no reader takes."""
    match = re.search(r"(\.\w+)(\.gz)?$", name.lower())
    return match[0] if match and match[1] in SUFFIXES else None


def read_rows(path: Path, suffix: str, label: str) -> Iterator[Row]:
    readers = _READERS | {JOINED: _read_joined, LINES: _read_lines}
    return _explained(readers[suffix.removesuffix(".gz")], path, suffix, label)


def read_lines(path: Path, suffix: str, label: str) -> Iterator[Row]:
    """A plain text file as one row for each line that is not blank."""
    return _explained(_read_lines, path, suffix, label)


def _explained(reader: Callable[["_File"], Iterator[Row]], path: Path, suffix: str, label: str) -> Iterator[Row]:
    file = _File(path, suffix.endswith(".gz"), label)
    try:
        yield from reader(file)
    except UnicodeDecodeError:
        raise InputError(f"{label} line {file.first_undecodable_line()}: not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise InputError(f"{label} is not a whole {suffix} file: {first_line(error)}. Export it again.") from None


class _File:
    def __init__(self, path: Path, compressed: bool, label: str) -> None:
        self.path, self.label = path, label
        self._open: Any = gzip.open if compressed else open

    def text(self, newline: str | None = None, errors: str = "strict") -> TextIO:
        stream: TextIO = self._open(self.path, "rt", encoding="utf-8-sig", newline=newline, errors=errors)
        return stream

    def at(self, line: int) -> str:
        return f"{self.label} line {line}"

    def first_undecodable_line(self) -> int:
        with self.text(errors="surrogateescape") as lines:
            return next((number for number, line in enumerate(lines, 1) if _UNDECODABLE.search(line)), 1)


def _read_csv(file: _File) -> Iterator[Row]:
    return _read_table(file, delimiter=",")


def _read_tsv(file: _File) -> Iterator[Row]:
    """Spreadsheets quote TSV cells as they do CSV cells; most other tools write quotation marks as plain text."""
    quoted, unquoted = (_tsv_shape(file, quoting) for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE))
    if quoted and unquoted and quoted[0] != unquoted[0] and quoted[1] > 1:
        raise InputError(
            f"{file.label} has {quoted[0]} rows if its quotation marks enclose cells, and {unquoted[0]} if they are "
            "text. Save it as CSV or JSON Lines, which leave no doubt."
        )
    return _read_table(file, delimiter="\t", quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)


def _tsv_shape(file: _File, quoting: int) -> tuple[int, int] | None:
    """Rows and columns, or None if the file is no table when it is read this way."""
    try:
        widths = Counter(len(row.fields) for row in _read_table(file, delimiter="\t", quoting=quoting))
    except InputError:
        return None
    return widths.total(), max(widths, default=0)


def _read_table(file: _File, **dialect: Any) -> Iterator[Row]:
    records = _table_records(file, dialect)
    header_line, header = next(records, (1, []))
    repeated = [name for name in header if name and header.count(name) > 1]
    if repeated:
        raise InputError(f"{file.at(header_line)}: the column '{repeated[0]}' appears twice. Rename one.")
    for line, cells in records:
        if len(cells) != len(header):
            raise InputError(
                f"{file.at(line)}: {len(cells)} cells, but the header on line {header_line} has {len(header)}. Put the "
                f"header first, separate cells with {dialect['delimiter']!r}, and quote any cell that holds one."
            )
        # A nameless column is a data frame's row number. Keeping it would change every id when rows are reordered.
        yield Row({name: cell for name, cell in zip(header, cells, strict=True) if name}, file.at(line))


def _table_records(file: _File, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    with file.text(newline="") as stream:
        reader, line = csv.reader(stream, strict=True, **dialect), 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f'{file.at(line)}: {error}. Close each quoted cell, and double any " inside it.') from None


def _read_json(file: _File) -> Iterator[Row]:
    with file.text() as stream:
        for line, value in json_values(stream, file.label):
            if not isinstance(value, dict):
                raise InputError(f'{file.at(line)}: a row must be a JSON object, such as {{"text": "..."}}.')
            yield Row(value, file.at(line))


def _read_joined(file: _File) -> Iterator[Row]:
    with file.text() as lines:
        yield from (Row(fields, f"{file.label} {place}") for place, fields in map(json.loads, lines))


def _read_parquet(file: _File) -> Iterator[Row]:
    with pyarrow.parquet.ParquetFile(file.path) as table:
        records = (record for batch in table.iter_batches(batch_size=1024) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            fields = {name: _without_padding(value) for name, value in record.items()}
            yield Row(json.loads(json.dumps(fields, default=cell_text)), f"{file.label} row {number}")


def _without_padding(value: Any) -> Any:
    """Parquet gives every nested object the keys of all the others, with null for those it never had."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value


def cell_text(value: object) -> str:
    """For a typed cell that JSON has no form for, such as a date or a decimal."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _read_lines(file: _File) -> Iterator[Row]:
    with file.text() as lines:
        yield from (Row({"text": line.rstrip("\n")}, file.at(n)) for n, line in enumerate(lines, 1) if line.strip())


def _read_text(file: _File) -> Iterator[Row]:
    passage, after, start = "", "", 1
    with file.text() as lines:
        for number, line in enumerate(lines, 1):
            if _begins_passage(line, passage):
                # Line breaks go with the text that follows them, where most tokenizers cut anyway.
                body = passage.rstrip()
                yield Row(_passage(body, after, is_last=False), file.at(start))
                passage, after, start = passage[len(body) :], body[-32:], number
            passage += line
    if passage.strip():
        yield Row(_passage(passage, after, is_last=True), file.at(start))


def _begins_passage(line: str, passage: str) -> bool:
    """Decided by the line's own hash, so that text inserted earlier in the file moves only the cuts near it."""
    if len(passage) < _SHORTEST_PASSAGE or line.isspace() or passage.isspace():
        return False
    return zlib.crc32(line.encode()) % _SHORTEST_PASSAGE < len(line) or len(passage) >= _LONGEST_PASSAGE


def _passage(text: str, after: str, is_last: bool) -> Fields:
    return {"text": text} if is_last and not after else {"text": text, PASSAGE: {"after": after, "is_last": is_last}}


_READERS: dict[str, Callable[[_File], Iterator[Row]]] = {
    ".csv": _read_csv,
    ".tsv": _read_tsv,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
    ".txt": _read_text,
    ".md": _read_text,
}
SUFFIXES = list(_READERS)
