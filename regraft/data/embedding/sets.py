"""Reads an embedder's rows that are only scored: a named set, or the held-out rows when nothing is trained."""

import logging
from collections.abc import Callable
from pathlib import Path

import regraft
from regraft import folders
from regraft.config.judging import SetConfig
from regraft.config.schema import DataConfig
from regraft.data.embedding.held_out import HeldOutWriter, held_out_digest, read_corpus
from regraft.data.embedding.layouts import PairLayout, ScoredPair
from regraft.data.embedding.passages import CORPUS, Passages
from regraft.data.eval_rows import EVAL_ROWS, RowSet
from regraft.data.files import DataFile, rows_of, unchanged
from regraft.data.sources import DataFiles, corpus_files
from regraft.data.split import Grouper, sided_rows
from regraft.data.tally import Tally
from regraft.errors import InputError
from regraft.models.card import PromptFormat
from regraft.records import digest

log = logging.getLogger(__name__)


def prepare_held_out(data: DataConfig, files: DataFiles, prompt_format: PromptFormat) -> RowSet:
    """The rows and the corpus that a run of this config would have."""
    train, held_out, own = files.train, files.held_out, files.corpus
    layout = PairLayout(data.prompt, data.completion)
    grouper, corpus = Grouper(layout, data.group_by), files.all_corpora

    def write(out: Path, tally: Tally) -> None:
        with HeldOutWriter(out, grouper, tally, has_own_corpus=bool(own)) as writer:
            writer.corpus.add(read_corpus(corpus))
            for row, _, is_held_out in sided_rows(data, grouper, train, held_out):
                writer.see(row, layout.of(row), is_held_out)

    return _stored(write, [train, held_out, corpus], prompt_format, [data.settings(), bool(own)])


def prepare_set(section: str, settings: SetConfig, files: list[DataFile], held_out: RowSet) -> RowSet:
    """A BEIR folder is searched by itself. Other queries search their own passages and the held-out rows' corpus."""
    if settings.task not in (None, "embedding") or settings.text or settings.system or settings.labels:
        raise InputError(f"{section} is written for a language model, but the task is 'embedding'. Remove those keys.")
    layout, corpus = PairLayout(settings.prompt, settings.completion, section), corpus_files([], files)
    stands_alone = bool(corpus) or isinstance(layout.of(next(rows_of(files[0]))), ScoredPair)

    def write(out: Path, tally: Tally) -> None:
        with HeldOutWriter(out, Grouper(layout, settings.group_by, section), tally, has_own_corpus=False) as writer:
            writer.corpus.add(read_corpus(corpus) if stands_alone else Passages(held_out.path.parent, CORPUS))
            for row in (row for file in files for row in rows_of(file)):
                writer.see(row, layout.of(row), is_held_out=True)

    read_by = settings.model_dump(include={"prompt", "completion", "group_by"})
    return _stored(write, [files, corpus], held_out.prompt_format, [read_by, stands_alone or held_out.digest])


def _stored(
    write: Callable[[Path, Tally], None], files: list[list[DataFile]], prompt_format: PromptFormat, settings: object
) -> RowSet:
    @unchanged([file for side in files for file in side])
    def build(out: Path) -> None:
        write(out, tally := Tally())
        (out / "warnings.txt").write_text("\n".join(tally.sentences()), encoding="utf-8")

    key = digest(regraft.__version__, [[(file.label, file.content) for file in side] for side in files], settings)
    folder = folders.cached("sets", key, build)
    for warning in (folder / "warnings.txt").read_text(encoding="utf-8").splitlines():
        log.warning("%s", warning)
    return RowSet(path=folder / EVAL_ROWS, digest=held_out_digest(folder), prompt_format=prompt_format)
