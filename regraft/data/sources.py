"""Expands files, folders, globs, URLs, hub data sets and SQL queries into local files whose content is known."""

from __future__ import annotations

import glob
import logging
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import regraft
from regraft.config.schema.evaluation import SetConfig
from regraft.config.schema.training import DataConfig
from regraft.config.schema.types import Paths, Query, Source, Sources, TracesSource
from regraft.data import beir
from regraft.data.downloads import download, explain
from regraft.data.image_rows import image_column, require_images, with_images
from regraft.data.readers import (
    JOINED,
    LINES,
    SUFFIXES,
    WORKBOOK,
    DataFile,
    format_suffix,
    read_rows,
    rows_of,
    unchanged,
    with_header,
)
from regraft.data.rows import Row, columns_in
from regraft.errors import InputError, RegraftError
from regraft.records import digest, file_digest
from regraft.redaction import redact
from regraft.system import folders
from regraft.system.folders import home
from regraft.system.remote_storage import open_filesystem

log = logging.getLogger(__name__)

_TEST_NAME = re.compile(r"(test|testset|eval|validation|valid|val|dev|devset)(?![a-z])", re.I)
_BROKEN_LOGIN = re.compile(r"https?://[^/@:\[]+:(?!\d+/)[^/?#@]*[/?#].*@")
Side = Literal["train", "eval", "corpus"]
_NOT_DATA = re.compile(r"(^|/)(\.|~\$|_temporary/)|(^|/)(readme|licen[cs]e|dataset_infos?|_success)(\.[^/]*)?$", re.I)
_LARGEST_EMPTY_FILE = 2**16
_SPLIT_NAMES = {"train": ["train|training"], "eval": ["validation|valid|val|dev", "test|eval"]}


class DataFiles:
    """The files that a config names. Each source is fetched or queried when it is first needed, and only once."""

    def __init__(
        self, data: DataConfig, sets: Mapping[str, SetConfig] | None = None, takes_images: bool = False
    ) -> None:
        self._data, self._sets, self._takes_images = data, sets or {}, takes_images

    @cached_property
    def train(self) -> list[DataFile]:
        """A folder or glob does not take in the files of `data.eval`."""
        reserved = {file.address for file in self._named_in_eval}
        found = find_files(self._data.train, "train", encoding=self._data.encoding, columns=_named_in(self._data))
        train = [file for file in found if file.is_named or file.address not in reserved] or found
        for file in train:
            if not file.is_named and _TEST_NAME.match(PurePosixPath(file.label).name):
                log.warning("%s looks like test data but is trained on. If it is, name it in data.eval.", file.label)
        return self._with_images(train, "data.train")

    @cached_property
    def held_out(self) -> list[DataFile]:
        """Empty if rows are to be split off."""
        if self._named_in_eval or self._data.split_by_date:
            return self._named_in_eval
        return [file.test_split for file in self.train if file.test_split]

    @cached_property
    def corpus(self) -> list[DataFile]:
        return find_files(self._data.corpus, "corpus", encoding=self._data.encoding)

    @cached_property
    def sets(self) -> dict[str, list[DataFile]]:
        """By their config key."""
        sets = {f"evaluate.sets.{name}": settings for name, settings in self._sets.items()}
        return {
            key: self._with_images(
                find_files(own.path, "eval", key, self._data.encoding, _named_in(own) or _named_in(self._data)), own=own
            )
            for key, own in sets.items()
        }

    @property
    def as_exported(self) -> DataFiles:
        """Before any row is added to them or left out."""
        return self

    @property
    def all_corpora(self) -> list[DataFile]:
        return corpus_files(self.corpus, self.train + self.held_out)

    def first_row(self) -> Row:
        return next(rows_of(self.train[0]))

    def without_erased(self, files: list[DataFile], key: str) -> list[DataFile]:
        """Also for rows that were made from these. `key` is for messages."""
        return files

    def with_split(self, train: list[DataFile], held_out: list[DataFile]) -> DataFiles:
        files = DataFiles(self._data)
        files.train, files.held_out, files.corpus = train, held_out, self.corpus
        return files

    @cached_property
    def _named_in_eval(self) -> list[DataFile]:
        found = find_files(self._data.eval, "eval", encoding=self._data.encoding, columns=_named_in(self._data))
        return self._with_images(found, "data.eval")

    def _with_images(self, files: list[DataFile], key: str = "", own: SetConfig | None = None) -> list[DataFile]:
        """With a `key`, a column that the config names must have some."""
        if not self._takes_images:
            return files
        column, has_templates = self._data.images, bool(self._data.all_templates or (own and own.all_templates))
        # Beside rows whose images were found by their column's name, so are those of a set with its own templates.
        finds_column = own and not column and any(file.image_sides for file in self._named_in_eval or self.train)
        files = [with_images(file, image_column(file) if finds_column else column, has_templates) for file in files]
        if column and key:
            require_images(files, column, key)
        return files


def _named_in(section: DataConfig | SetConfig) -> list[str]:
    return [column for template in section.all_templates for column in columns_in(template)]


def listed(sources: Sources | Paths | None) -> list[Source | Query | TracesSource]:
    items: Sequence[Any] = sources if isinstance(sources, list) else [sources] if sources else []
    return [Source(path=source) if isinstance(source, str) else source for source in items]


def find_files(
    sources: Sources | Paths | None,
    side: Side,
    key: str = "",
    encoding: str | None = None,
    columns: Collection[str] = (),
) -> list[DataFile]:
    """A file that several sources reach is read once, with the weight of the last. `key` is for messages.

    `columns` are those that templates name, by which a table's header is told from a title. Traces are no
    files, and `runs.current_rows` adds them.
    """
    key = key or f"data.{side}"
    files = (
        replace(file, entry=n)
        for n, source in enumerate(listed(sources))
        if not isinstance(source, TracesSource)
        for file in _expand(source, side, key, encoding, columns)
    )
    if side == "corpus":
        files = (replace(file, suffix=file.suffix.replace(".txt", LINES)) for file in files)
    return list({file.address: file for file in files}.values())


def _expand(
    source: Source | Query, side: Side, key: str, encoding: str | None, columns: Collection[str]
) -> list[DataFile]:
    if isinstance(source, Query):
        return [_export(source, key)]
    where = f"{key}: {source.path}"
    if _BROKEN_LOGIN.match(source.path):
        raise InputError(f"{where} is not a valid URL. Percent-encode any '/', '?' or '#' in its password.")
    filesystem, path = open_filesystem(source.path, where)

    redacted_folder = cache(redact)  # Redacting searches the environment, which is slow for thousands of files.

    def fetch(name: str, is_named: bool = True) -> DataFile:
        folder, slash, own = (name if "file" in filesystem.protocol else filesystem.unstrip_protocol(name)).rpartition(
            "/"
        )
        label = redact(folder + slash + own) if is_named else redacted_folder(folder) + slash + own
        return replace(_fetch(filesystem, name, label, is_named, source, key), encoding=encoding)

    try:
        if joined := _as_beir(filesystem, path.rstrip("/"), side, source.path, fetch, key):
            return [joined]
        names = list_files(filesystem, path, source.path, side, where)
        return _with_rows([with_header(fetch(name, is_named=name == path), columns) for name in names])
    except RegraftError:
        raise
    except Exception as error:  # Each filesystem has its own kinds. Their text can hold the URL, hence `from None`.
        raise explain(error, where) from None


def _with_rows(files: list[DataFile]) -> list[DataFile]:
    """An export of a quiet day has only its header. If no file has more, reading the first one says so."""
    empty = [file for file in files if len(files) > 1 and _has_no_rows(file)]
    if not empty or empty == files:
        return files
    log.warning("Files without rows are skipped (%d, first: %s).", len(empty), empty[0].label)
    skipped = {file.address for file in empty}
    return [file for file in files if file.address not in skipped]


def _has_no_rows(file: DataFile) -> bool:
    if (size := file.path.stat().st_size) > _LARGEST_EMPTY_FILE:
        return False
    with unchanged([file]):
        return not (
            size and any(islice(read_rows(file.path, file.suffix, file.label, file.encoding, file.header_line), 1))
        )


def _as_beir(
    filesystem: Any, path: str, side: Side, url: str, fetch: Callable[[str], DataFile], key: str
) -> DataFile | None:
    """For such a folder, or one of its tables of judgements."""
    parent, _, _ = path.rpartition("/")
    names_a_split = parent.endswith(f"/{beir.QRELS}")
    root = parent.rpartition("/")[0] if names_a_split else path
    is_a_file = url.startswith(("http://", "https://")) or (format_suffix(path) and not names_a_split)
    if is_a_file or not filesystem.isdir(f"{root}/{beir.QRELS}"):
        return None
    if not (folder := beir.BeirFolder.among(filesystem.find(root, maxdepth=2), root)):
        return None
    corpus = fetch(folder.corpus)
    if side == "corpus":
        return corpus
    if not (qrels := path if names_a_split else folder.qrels_for(side)):
        wanted = f"{beir.QRELS}/{beir.SPLITS[side][0]}.tsv"
        raise InputError(f"{key}: {url} has no {wanted}. Name one of the tables in {beir.QRELS}/ instead.")
    queries, test = fetch(folder.queries), side == "train" and not names_a_split and folder.qrels_for("eval")
    test_split = _joined(fetch(test), queries, corpus) if test else None
    return replace(_joined(fetch(qrels), queries, corpus), test_split=test_split)


def _joined(qrels: DataFile, queries: DataFile, corpus: DataFile) -> DataFile:
    files = [qrels, queries, corpus]

    @unchanged(files)
    def build(out: Path) -> None:
        judgements, questions, documents = (
            read_rows(file.path, file.suffix, file.label, file.encoding) for file in files
        )
        left_out = beir.join_tables(judgements, questions, documents, out / "rows")
        (out / "left_out").write_text("\n".join(left_out))

    folder = folders.cached("beir", digest(regraft.__version__, [file.content for file in files]), build)
    if left_out := (folder / "left_out").read_text().splitlines():
        log.warning(
            "%d queries have no positive and are left out (first: %s %s).", len(left_out), qrels.label, left_out[0]
        )
    return replace(qrels, path=folder / "rows", suffix=JOINED, digest=file_digest(folder / "rows"), corpus=corpus)


def _export(query: Query, key: str) -> DataFile:
    from regraft.data.queries import run_query  # Most configs have no query, and need no SQLAlchemy.

    folder = home("cache", "downloads")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch, "rows")
        run_query(query, partial, key)
        content = file_digest(partial)
        path = partial.replace(folder / content)
    label, weight = f"the query of {key}", getattr(query, "weight", 1.0)
    return DataFile(label, digest(query.url, query.sql), True, path, ".jsonl", weight, content)


def _fetch(filesystem: Any, name: str, label: str, is_named: bool, source: Source, key: str) -> DataFile:
    suffix = format_suffix(name.partition("?")[0] if name.startswith("http") else name)
    if not suffix:
        raise InputError(f"{key}: the format of {label} is unknown. Its name must end in {', '.join(SUFFIXES)}.")
    return fetch_file(filesystem, name, label, is_named, source, suffix)


def fetch_file(filesystem: Any, name: str, label: str, is_named: bool, source: Source, suffix: str) -> DataFile:
    is_local = "file" in filesystem.protocol
    path = Path(name) if is_local else download(filesystem, name, label)
    address = digest(str(path.resolve()) if is_local else filesystem.unstrip_protocol(name))
    folder = (name if is_local else filesystem.unstrip_protocol(name).partition("?")[0]).rpartition("/")[0]
    return DataFile(label, address, is_named, path, suffix, source.weight, file_digest(path), folder=folder)


def corpus_files(own: list[DataFile], data: Iterable[DataFile]) -> list[DataFile]:
    """The user's own, or else those of the BEIR folders among the data."""
    files = own or [file.corpus for file in data if file.corpus]
    return list({file.digest: file for file in files}.values())


def list_files(filesystem: Any, path: str, url: str, side: Side, where: str) -> list[str]:
    if url.startswith(("http://", "https://")) or filesystem.isfile(path):
        return [path]
    if filesystem.isdir(path):
        names = _data_files(filesystem.find(path), path.rstrip("/"), url)
        names = _pick_split(names, path, side, where) if url.startswith("hf://") and side != "corpus" else names
    elif glob.has_magic(path):
        names = _data_files([name for name in filesystem.glob(path) if filesystem.isfile(name)], fixed_part(path), url)
    else:
        return [filesystem.info(path)["name"]]  # raises, with the reason
    if not names:
        raise InputError(f"{where} holds no data files. They must end in one of {', '.join(SUFFIXES)}.")
    return sorted(names)


def fixed_part(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _data_files(names: list[str], root: str, url: str) -> list[str]:
    candidates = [name for name in names if not _NOT_DATA.search(name.removeprefix(root))]
    unreadable = sorted(name for name in candidates if not format_suffix(name))
    if unreadable:
        log.warning("%s: files of unknown format are skipped (%d, first: %s).", url, len(unreadable), unreadable[0])
    readable = [name for name in candidates if format_suffix(name)]
    exports = [name for name in readable if format_suffix(name) != WORKBOOK]
    if exports and exports != readable:
        log.warning("%s: workbooks beside other data files are skipped. If one is not their source, name it.", url)
    return exports or readable


def _pick_split(names: list[str], root: str, side: Side, where: str) -> list[str]:
    """A hub data set holds all its splits and subsets side by side. Reading them all would train on the test rows."""

    def named(words: str) -> list[str]:
        pattern = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.I)
        return [name for name in names if pattern.search(name.removeprefix(root))]

    chosen = next(filter(None, map(named, _SPLIT_NAMES[side])), [])
    if not chosen and any(named(words) for choices in _SPLIT_NAMES.values() for words in choices):
        raise InputError(f"{where} has no split for this purpose. Name its files with a glob.")
    subsets = sorted({str(PurePosixPath(name).parent) for name in chosen})
    if len(subsets) > 1:
        raise InputError(f"{where} has several subsets. Name one of: hf://{', hf://'.join(subsets)}.")
    return chosen or names
