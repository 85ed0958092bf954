"""Gives a data file's rows the marks of their images, in place of paths, URLs or bytes.

The result is a file like any other. Its digest changes with an image's content, and not with its path.
"""

import json
import logging
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import regraft
from regraft.data.detection import IMAGE_COLUMN, may_have_images, spells_a_list
from regraft.data.downloads import download, explain
from regraft.data.formats import with_a_usual_layout
from regraft.data.image_places import beside_images
from regraft.data.readers import JOINED, DataFile, joined_line, rows_of, unchanged
from regraft.data.rows import Fields, Row, RowError, as_text, is_json, look_up, plain_name
from regraft.errors import InputError, RegraftError, TransientError
from regraft.images.files import ImageError, content_of, keep, require_small, size_of
from regraft.images.marks import mark_of
from regraft.images.parts import as_a_data_url, inline_bytes, map_images, source_in, text_part
from regraft.records import digest, file_digest
from regraft.redaction import may_quote, quoted, redact
from regraft.system import folders
from regraft.system.folders import home, user_path
from regraft.system.remote_storage import open_filesystem
from regraft.system.silence import still_working

log = logging.getLogger(__name__)

_THREADS, _ROWS_AT_ONCE, _REMEMBERED = 8, 64, 2**16
_LARGEST_UNCACHED = 2**14
_ANSWER = "found"
_AN_IMAGE = re.compile(r"^data:|\.(jpe?g|png|webp|gif|bmp|tiff?|avif)(\?|$)", re.I)


def with_images(file: DataFile, column: str | None, has_templates: bool) -> DataFile:
    """The very file if it has none. Templates say which columns matter, so beside them only `column` is read."""
    if not column and (has_templates or not _shows_images(file)):
        return file
    reader, folder = _Reader(file, column, has_templates), home("cache", "downloads")
    with unchanged([file]), tempfile.TemporaryDirectory(dir=folder) as scratch:
        with (partial := Path(scratch, "rows")).open("w", encoding="utf-8") as lines:
            lines.writelines(f"{joined_line(file, row)}\n" for row in reader.rows())
        if not reader.sides:
            return _without_any(file, column) if column else file
        path = partial.replace(folder / (content := file_digest(partial)))
    return replace(file, path=path, suffix=JOINED, digest=content, image_sides=(min(reader.sides), max(reader.sides)))


def _without_any(file: DataFile, column: str) -> DataFile:
    """It may hold text alone. It must not be read blind because its column has another name."""
    if other := image_column(file):
        raise InputError(
            f"{file.label} has its images in '{other}', and not in '{column}'. Correct data.images, or the file."
        )
    if plain_name(column) not in map(plain_name, next(rows_of(file)).fields):
        log.warning("%s has no column '%s', so its rows have no images.", file.label, column)
    return file


def require_images(files: list[DataFile], column: str, key: str) -> None:
    if files and not any(file.image_sides for file in files):
        first = next(rows_of(files[0]))
        try:
            look_up(first.fields, column, "data.images")
        except RowError as error:
            raise first.error(error) from None
        raise InputError(f"{key}: no row has an image in the column '{column}'. Add some, or remove data.images.")


def image_column(file: DataFile, among: Collection[str] = ()) -> str | None:
    """For a first config: the one that is named for images or, among those that the user names, that holds some."""
    rows, named = [row.fields for row in islice(_raw_rows(file), _ROWS_AT_ONCE)], set(map(plain_name, among))
    for name in (name for name in rows[0] if (plain_name(name) in named if named else _holds_images(name))):
        sources = [source for row in rows for item in _listed(row.get(name)) if (source := source_in(item))]
        is_an_aside = not named and "url" in plain_name(name)  # as a product's photo is, in a table of texts
        if sources and not is_an_aside and (_holds_images(name) or all(map(_AN_IMAGE.search, sources))):
            return name
    return None


def with_marks(request: Fields) -> Fields:
    """Of a trace, which holds its images' bytes."""

    def kept(source: str) -> dict[str, str]:
        if (content := inline_bytes(source)) is None:
            raise ImageError("was not saved with the trace")
        return text_part(mark_of(keep(content)))

    try:
        return dict(map_images(request, kept))
    except ImageError as error:
        raise RowError(f"its image {error}") from None


def longest_sides(keys: Iterable[int]) -> tuple[int, int] | None:
    """The least and the greatest, of images that are kept."""
    sides = {max(size_of(content_of(key))) for key in keys}
    return (min(sides), max(sides)) if sides else None


def _shows_images(file: DataFile) -> bool:
    def look() -> bool:
        with unchanged([file]):
            first, rows = next(iter(_raw_rows(file))), _raw_rows(file)
            return may_have_images(first.fields) and any(_has_an_image(row.fields) for row in rows)

    def build(out: Path) -> None:
        (out / _ANSWER).write_text("yes" * look())

    if file.path.stat().st_size <= _LARGEST_UNCACHED:
        return look()
    return bool((folders.cached("image_scans", digest(regraft.__version__, file.content), build) / _ANSWER).read_text())


def _raw_rows(file: DataFile) -> Iterator[Row]:
    return rows_of(file, binary=as_a_data_url)


def _has_an_image(fields: Fields) -> bool:
    sources: list[str] = []
    for name, cell in fields.items():
        if _holds_images(name):
            sources += filter(None, map(source_in, _listed(cell)))
        elif not isinstance(cell, str) or spells_a_list(cell):
            _in_messages(cell, sources.append)
    return bool(sources)


@lru_cache(1024)
def _holds_images(column: str) -> bool:
    return bool(re.fullmatch(IMAGE_COLUMN, plain_name(column)))


def _listed(cell: Any) -> list[Any]:
    """A table holds a list as JSON, and pandas writes it with single quotes."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = next((json.loads(text) for text in (cell, cell.replace("'", '"')) if is_json(text)), cell)
    return cell if isinstance(cell, list) else [] if cell is None else [cell]


def _in_messages(cell: Any, change: Callable[[str], Any]) -> Any:
    """The very cell unless it has an image."""
    parsed = json.loads(cell) if spells_a_list(cell) and is_json(cell) else cell
    return changed if (changed := map_images(parsed, change)) != parsed else cell


class _Reader:
    def __init__(self, file: DataFile, column: str | None, has_templates: bool) -> None:
        self._file, self._column, self._has_templates = file, column, has_templates
        self._by_address, self.sides = lru_cache(_REMEMBERED)(self._fetch), set[int]()

    def rows(self) -> Iterator[Row]:
        raw = _raw_rows(self._file)
        with ThreadPoolExecutor(_THREADS) as threads:
            while some := list(islice(raw, _ROWS_AT_ONCE)):
                marking = [threads.submit(self._marked, row.fields) for row in some]
                for row, marked in zip(some, marking, strict=True):
                    yield Row(_awaited(row, marked.result), row.origin)
                still_working()

    def _marked(self, fields: Fields) -> Fields:
        own = {name: "".join(map(self._mark, _listed(cell))) for name, cell in self._cells(fields).items()}
        marks = "".join(own.values())
        others = {name: cell for name, cell in fields.items() if name not in own}
        others = {name: _in_messages(cell, lambda one: text_part(self._mark(one))) for name, cell in others.items()}
        marked = beside_images(others | own, marks)
        return marked if self._has_templates else with_a_usual_layout(marked)

    def _cells(self, fields: Fields) -> Fields:
        wanted = self._column and plain_name(self._column)
        return {
            name: cell
            for name, cell in fields.items()
            if (plain_name(name) == wanted if wanted else _holds_images(name))
        }

    def _mark(self, item: Any) -> str:
        if not (source := source_in(item)):
            if item in (None, {}) or isinstance(item, str):
                return ""
            raise _BadImageError(as_text(item), ImageError("is no path, URL or bytes. Correct the cell"))
        try:
            content = inline_bytes(source)
            return self._by_address(source) if content is None else self._kept(content)
        except (ImageError, RegraftError) as error:
            raise _BadImageError(source, error) from None

    def _fetch(self, source: str) -> str:
        return self._kept(read_image(source, self._file.folder))

    def _kept(self, content: bytes) -> str:
        key = keep(content)
        self.sides.add(max(size_of(content)))
        return mark_of(key)


class _BadImageError(Exception):
    """Its source, and what is wrong."""


def _awaited(row: Row, result: Callable[[], Fields]) -> Fields:
    try:
        return result()
    except _BadImageError as bad:
        source, problem = bad.args
        name = "in it" if source.startswith("data:") or len(source) > 1000 else _shown(source)
        error = row.error(f"the image {name} {problem}")
        raise TransientError(str(error)) if isinstance(problem, TransientError) else error from None


def _shown(source: str) -> str:
    return repr(redact(source)) if may_quote() else quoted(source)


def read_image(source: str, folder: str | None) -> bytes:
    """From a path or a URL. A relative path starts at `folder`, which may be a URL too."""
    if "://" not in source and not user_path(source).is_absolute():
        if folder is None:
            raise ImageError("has a relative path, but the rows come from no folder. Give a whole path or a URL")
        source = f"{folder}/" + source.replace("\\", "/")  # as Windows writes a path
    try:
        path = _downloaded(source) if "://" in source else user_path(source)
        require_small(path.stat().st_size)
        if not path.is_file():
            raise ImageError("is not a file. Correct its path")
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise ImageError("does not exist. Check its path; a relative one starts at the data file") from None
    except OSError as error:
        raise ImageError(f"cannot be read: {error.strerror}. Check its path and permissions") from None


def _downloaded(url: str) -> Path:
    filesystem, name = open_filesystem(url, "")
    try:
        return download(filesystem, name, require_size=require_small)
    except ImageError:
        raise
    except Exception as error:  # Each filesystem has its own kinds.
        raise type(explained := explain(error, ""))(str(explained).strip()) from None
