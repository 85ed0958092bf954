"""Finds a config's documents, and cuts each into passages. Those are its rows."""

import glob
import json
import logging
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import regraft
from regraft.config import Config
from regraft.config.schema.types import Source, Sources
from regraft.data.downloads import explain
from regraft.data.readers import JOINED, DataFile, format_suffix, unchanged
from regraft.data.sources import DataFiles, fetch_file, find_files, fixed_part, listed
from regraft.errors import InputError, RegraftError
from regraft.objectives.document import reading
from regraft.objectives.document.facts import SENTENCE_END
from regraft.records import digest, file_digest
from regraft.redaction import redact
from regraft.system import folders
from regraft.system.remote_storage import open_filesystem

log = logging.getLogger(__name__)

TITLE, PASSAGE, QUESTION, ANSWER = "title", "passage", "question", "answer"
_ROWS, _BLANK_PAGES = "rows", "blank_pages.json"
_HIDDEN = re.compile(r"(^|/)(\.|~\$)")
_BREAKS = (re.compile(r"\n\n"), SENTENCE_END, re.compile(r"\s+"))
_DECIDING_CHARACTERS, _SHORTEST_SHARE, _NAMED = 24, 0.15, 20


def cut(text: str, longest: int) -> Iterator[str]:
    """Always at the break whose next words have the lowest hash, so that an edit moves no cut far from it."""
    waiting = [text]
    while waiting:
        if len(piece := waiting.pop().strip()) > longest:
            at = _best_break(piece, int(_SHORTEST_SHARE * longest))
            waiting += [piece[at:], piece[:at]]
        elif piece:
            yield piece


def _best_break(text: str, margin: int) -> int:
    def rank(at: int) -> tuple[int, int]:
        return zlib.crc32(text[at : at + _DECIDING_CHARACTERS].encode()), abs(2 * at - len(text))

    by_kind = (
        [one.end() for one in kind.finditer(text) if margin < one.end() < len(text) - margin] for kind in _BREAKS
    )
    return min(next(filter(None, by_kind), [len(text) // 2]), key=rank)


def _suffix(name: str) -> str:
    return PurePosixPath(name.partition("?")[0] if name.startswith("http") else name).suffix.lower()


def is_a_document(name: str) -> bool:
    return _suffix(name) in reading.READERS


def list_names(filesystem: Any, path: str, url: str) -> list[str]:
    """Unlike among data files, a README counts."""
    if url.startswith(("http://", "https://")) or filesystem.isfile(path):
        return [path]
    if not (filesystem.isdir(path) or glob.has_magic(path)):
        return [filesystem.info(path)["name"]]  # raises, with the reason
    is_a_folder = filesystem.isdir(path)
    names = filesystem.find(path) if is_a_folder else filter(filesystem.isfile, filesystem.glob(path))
    root = path.rstrip("/") if is_a_folder else fixed_part(path)
    return sorted(name for name in names if not _HIDDEN.search(name.removeprefix(root)))


class DocumentFiles(DataFiles):
    """A data file that the config names by itself holds the user's own questions with their answers."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.data, config.evaluate.sets)
        self._longest = config.document.passage_length

    @cached_property
    def train(self) -> list[DataFile]:
        return self.find(self._data.train, "data.train")

    @cached_property
    def held_out(self) -> list[DataFile]:
        return self._named_in_eval

    def find(self, sources: Sources | None, key: str) -> list[DataFile]:
        found = {
            file.address: replace(file, entry=entry)
            for entry, source in enumerate(listed(sources))
            for file in (self._documents(source, key) if _may_hold_documents(source) else self._rows(source, key))
        }
        files = [(one, self._passages(one) if one.suffix in reading.READERS else one) for one in found.values()]
        if blank := [one.label for one, own in files if not own]:
            problem = f"No text is found in {_some(blank)}. If it is a scan, run OCR on it first."
            if len(blank) == len(files):
                raise InputError(f"{key}: {problem}")
            log.warning("%s", problem)
        return [own for _, own in files if own]

    def _rows(self, source: Any, key: str) -> list[DataFile]:
        return find_files(source, "train", key, self._data.encoding, [QUESTION, ANSWER])

    def _documents(self, source: Any, key: str) -> list[DataFile]:
        filesystem, path = open_filesystem(source.path, where := f"{key}: {source.path}")
        try:
            names = list_names(filesystem, path, source.path)
            labels = {
                name: redact(name if "file" in filesystem.protocol else filesystem.unstrip_protocol(name))
                for name in names
            }
            files = [
                fetch_file(filesystem, name, labels[name], name == path, source, _suffix(name))
                for name in names
                if is_a_document(name)
            ]
        except RegraftError:
            raise
        except Exception as error:  # as in `sources`
            raise explain(error, where) from None
        if not files:
            raise InputError(f"{where} holds no documents. Their names must end in {', '.join(reading.READERS)}.")
        tested = {file.label for file in self._named_in_eval}
        if others := [label for name, label in labels.items() if not (is_a_document(name) or label in tested)]:
            log.warning("Files that are no text, Markdown, HTML or PDF are skipped: %s.", _some(others))
        return files

    def _passages(self, file: DataFile) -> DataFile | None:
        name = " ".join(re.split(r"[\s_-]+", PurePosixPath(file.label.partition("?")[0]).stem)).strip()

        @unchanged([file])
        def build(out: Path) -> None:
            document = reading.read_document(reading.Source(file.path, file.label, self._data.encoding), file.suffix)
            (out / _BLANK_PAGES).write_text(json.dumps(document.pages_without_text))
            with (out / _ROWS).open("w", encoding="utf-8") as lines:
                rows = enumerate(_rows_of(document, name, self._longest), 1)
                lines.writelines(f"{json.dumps([f'passage {number}', fields])}\n" for number, fields in rows)

        folder = folders.cached(
            "passages", digest(regraft.__version__, file.content, self._data.encoding, name, self._longest), build
        )
        if not (path := folder / _ROWS).stat().st_size:
            return None
        if pages := json.loads((folder / _BLANK_PAGES).read_bytes()):
            log.warning("%s has pages without text, which may be scans: %s.", file.label, _some(list(map(str, pages))))
        return replace(file, path=path, suffix=JOINED, digest=file_digest(path))


def _may_hold_documents(source: object) -> bool:
    return isinstance(source, Source) and (
        is_a_document(source.path) or not format_suffix(source.path.partition("?")[0])
    )


def _rows_of(document: reading.Document, name: str, longest: int) -> Iterator[dict[str, str]]:
    for headings, text in document.sections:
        title = ": ".join(dict.fromkeys(filter(None, [document.title or name, *headings])))
        yield from ({TITLE: title, PASSAGE: passage} for passage in cut(text, longest))


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
