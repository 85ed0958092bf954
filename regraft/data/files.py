"""A data file on this disk whose content is known, and reading it while that holds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from regraft.data.readers import read_rows
from regraft.data.rows import Row
from regraft.errors import InputError, TransientError
from regraft.records import file_digest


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

    @property
    def content(self) -> list[str]:
        """For the key of whatever is made from its rows."""
        return [self.digest, self.suffix, *filter(None, [self.encoding])]


def rows_of(file: DataFile) -> Iterator[Row]:
    rows = read_rows(file.path, file.suffix, file.label, file.encoding)
    first = next(rows, None)
    if first is None:
        raise InputError(f"{file.label} has no rows. Export it again, or leave it out.")
    yield first
    yield from rows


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
