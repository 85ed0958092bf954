"""Streams the rows of a data file of any format. No reader infers a schema or retypes a cell."""

import json
import logging
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from regraft.data.rows import PASSAGE, Fields, Row
from regraft.data.tables import find_header_line, read_separated, read_workbook
from regraft.data.text_files import File, json_values, too_large
from regraft.errors import InputError, TransientError, first_line
from regraft.records import file_digest
from regraft.system.encoding import NESTING, ROW_CHARACTERS

log = logging.getLogger(__name__)

# Plain text is read as passages, so that one large file can be streamed and a part of it held out.
_SHORTEST_PASSAGE, _LONGEST_PASSAGE = 2_000, 16_000
_PARQUET_ROWS = 64
JOINED = "joined"
"""In place of a suffix, for rows that regraft has put together from several files. Each keeps its place in one."""
LINES = "lines"
"""In place of ".txt", where each line is a row."""
WORKBOOK = ".xlsx"
_READING = "2"
"""Raised when a file gives other rows, so that what was cached of it is made again."""


@dataclass(frozen=True)
class KeptSplit:
    """The rows to hold out, where earlier runs chose others than their hashes now would."""

    row_ids: frozenset[int] = field(repr=False, compare=False)
    digest: str


@dataclass(frozen=True)
class DataFile:
    label: str
    """The name for messages, free of secrets."""
    address: str
    """A digest of the full path or URL."""
    is_named: bool
    """Whether the config names this very file, and not a folder or glob that holds it."""
    path: Path
    suffix: str
    weight: float
    digest: str
    entry: int = 0
    """The place of its source in the config's list."""
    corpus: "DataFile | None" = None
    """Of a BEIR folder."""
    test_split: "DataFile | None" = None
    """Likewise."""
    encoding: str | None = None
    """As `data.encoding`."""
    split: KeptSplit | None = None
    header_line: int = 0
    is_feedback: bool = False
    """Such rows are never held out: an approved answer is the champion's own, and a corrected one its known error."""

    folder: str | None = field(default=None, repr=False)
    """Where its images' relative paths start. A URL here may hold a secret."""
    image_sides: tuple[int, int] | None = None
    """If it has images: the least and the greatest of their longest sides."""

    @property
    def content(self) -> list[str]:
        """For the key of whatever is made from its rows."""
        stated = [self.encoding, self.split and self.split.digest, self.header_line, self.is_feedback]
        return [self.digest, self.suffix, _READING, *map(str, filter(None, stated))]


def rows_of(file: DataFile, binary: Callable[[bytes], str] | None = None) -> Iterator[Row]:
    """`binary` writes a cell of bytes that are no text."""
    rows = read_rows(file.path, file.suffix, file.label, file.encoding, file.header_line, binary)
    first = next(rows, None)
    if first is None:
        raise InputError(f"{file.label} has no rows. Export it again, or leave it out.")
    yield first
    yield from rows


def with_header(file: DataFile, columns: Collection[str]) -> DataFile:
    """A table's header is the line that has the config's `columns` or, if it names none, the usual ones."""

    if file.suffix.removesuffix(".gz") not in (".csv", ".tsv", WORKBOOK):
        return file
    with suppress(InputError, UnicodeError, OSError, EOFError, zlib.error):  # Reading its rows will say what is wrong.
        if line := find_header_line(File(file.path, file.label, file.encoding), file.suffix == WORKBOOK, columns):
            log.warning("%s line %d is taken as the header, and all above it as a title.", file.label, line)
            return replace(file, header_line=line)
    return file


@contextmanager
def unchanged(files: Iterable[DataFile]) -> Iterator[None]:
    """For reading them. What was read from a changing file would be cached under a key for other content."""
    try:
        yield
    except (InputError, OSError):
        _require_unchanged(files)  # A row that is half written is not the user's to correct.
        raise
    _require_unchanged(files)


def _require_unchanged(files: Iterable[DataFile]) -> None:
    for file in files:
        if not file.path.is_file() or file_digest(file.path) != file.digest:
            raise TransientError(f"{file.label} changed while it was read. Run again when the export has finished.")


def format_suffix(name: str) -> str | None:
    """Such as ".csv" or ".jsonl.gz"; None for a file that no reader takes."""
    match = re.search(r"(\.\w+)(\.gz)?$", name.lower())
    return match[0] if match and match[1] in SUFFIXES else None


def read_rows(
    path: Path,
    suffix: str,
    label: str,
    encoding: str | None = None,
    header_line: int = 0,
    binary: Callable[[bytes], str] | None = None,
) -> Iterator[Row]:
    others: dict[str, Callable[[File], Iterator[Row]]] = {
        JOINED: _read_joined,
        LINES: _read_lines,
        ".parquet": partial(_read_parquet, binary=binary),
    }
    reader = (_READERS | others)[suffix.removesuffix(".gz")]
    try:
        yield from reader(File(path, label, encoding, header_line))
    except UnicodeError as error:
        raise InputError(
            f"{label} is not text in one encoding: {first_line(error)}. "
            "Save it as UTF-8 or, in a config, set data.encoding."
        ) from None
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        kind = format_suffix(label) or suffix
        raise InputError(f"{label} is not a whole {kind} file: {first_line(error)}. Export it again.") from None


def _read_json(file: File) -> Iterator[Row]:
    with file.text() as stream:
        for line, value in json_values(stream, file.label):
            if not isinstance(value, dict):
                raise InputError(f'{file.at(line)}: a row must be a JSON object, such as {{"text": "..."}}.')
            yield _shallow(value, file.at(line))


def _shallow(fields: Fields, origin: str) -> Row:
    level: list[Any] = [fields]
    for _ in range(NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return Row(fields, origin)
    raise InputError(f"{origin}: a row may be nested {NESTING} levels deep, and this one is deeper. Remove it.")


def joined_line(file: DataFile, row: Row) -> str:
    """One of the file's rows, for a JOINED file that takes its place."""
    return json.dumps([row.origin.removeprefix(f"{file.label} "), row.fields])


def _read_joined(file: File) -> Iterator[Row]:
    with file.path.open("rb") as lines:
        yield from (Row(fields, f"{file.label} {place}") for place, fields in map(json.loads, lines))


def _read_parquet(file: File, binary: Callable[[bytes], str] | None = None) -> Iterator[Row]:
    def as_json(value: object) -> str:
        return binary(value) if binary and isinstance(value, bytes) and b"\0" in value else cell_text(value)

    with pyarrow.parquet.ParquetFile(file.path) as table:
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        file.require_plausible(file.path.stat().st_size, sum(group.total_byte_size for group in groups))
        records = (record for batch in table.iter_batches(batch_size=_PARQUET_ROWS) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            fields = {name: _without_padding(value) for name, value in record.items()}
            text, origin = json.dumps(fields, default=as_json, ensure_ascii=False), f"{file.label} row {number}"
            if len(text) > ROW_CHARACTERS:
                raise too_large(origin)
            yield _shallow(json.loads(text), origin)


def _without_padding(value: Any) -> Any:
    """Parquet gives every nested object the keys of all the others, with null for those it never had."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value


def cell_text(value: object) -> str:
    """For a typed cell that JSON has no form for, such as a date or a decimal."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _read_lines(file: File) -> Iterator[Row]:
    return (Row({"text": line.rstrip("\n")}, file.at(n)) for n, line in enumerate(file.lines(), 1) if line.strip())


def _read_text(file: File) -> Iterator[Row]:
    passage, after, start = "", "", 1
    for number, line in enumerate(file.lines(), 1):
        if _begins_passage(line, passage):
            # Line breaks go with the text that follows them, where most tokenizers cut anyway.
            body = passage.rstrip()
            yield Row(_passage(body, after, is_last=False), file.at(start))
            passage, after, start = passage[len(body) :], body[-32:], number
        passage += line
        if len(passage) > ROW_CHARACTERS + _LONGEST_PASSAGE:
            raise too_large(file.at(start))
    if passage.strip():
        yield Row(_passage(passage, after, is_last=True), file.at(start))


def _begins_passage(line: str, passage: str) -> bool:
    """Decided by the line's own hash, so that text inserted earlier in the file moves only the cuts near it."""
    if len(passage) < _SHORTEST_PASSAGE or line.isspace() or passage.isspace():
        return False
    return zlib.crc32(line.encode()) % _SHORTEST_PASSAGE < len(line) or len(passage) >= _LONGEST_PASSAGE


def _passage(text: str, after: str, is_last: bool) -> Fields:
    return {"text": text} if is_last and not after else {"text": text, PASSAGE: {"after": after, "is_last": is_last}}


_READERS: dict[str, Callable[[File], Iterator[Row]]] = {
    ".csv": partial(read_separated, usual=","),
    ".tsv": partial(read_separated, usual="\t"),
    WORKBOOK: read_workbook,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
    ".txt": _read_text,
    ".md": _read_text,
}
SUFFIXES = list(_READERS)
