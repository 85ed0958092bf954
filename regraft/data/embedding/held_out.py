"""Writes the rows that an embedder is scored on, and beside them the corpus that it must search."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path

from regraft.data.embedding.beir import passage_of
from regraft.data.embedding.layouts import Judged, PairLayout, ScoredPair, Text
from regraft.data.embedding.passages import CORPUS, Passages, PassageWriter
from regraft.data.eval_rows import EVAL_ROWS, EvalRow, digest_of, read_eval_rows, sample
from regraft.data.files import DataFile, rows_of
from regraft.data.rows import Row
from regraft.data.split import Grouper
from regraft.data.tally import Tally
from regraft.records import digest


class HeldOutWriter(ExitStack):
    """Without a corpus of the user's own, every passage that it sees is searched."""

    def __init__(self, out: Path, grouper: Grouper, tally: Tally, has_own_corpus: bool) -> None:
        super().__init__()
        self._lines = self.enter_context((out / EVAL_ROWS).open("w", encoding="utf-8"))
        self.corpus = self.enter_context(PassageWriter(out, CORPUS))
        self._grouper, self._tally, self._has_own_corpus = grouper, tally, has_own_corpus
        self._kind: type | None = None

    def see(self, row: Row, sample: Judged | ScoredPair, is_held_out: bool) -> None:
        if is_held_out:
            self._write(row, sample)
        if isinstance(sample, ScoredPair):
            return
        if not self._has_own_corpus:
            self.corpus.add([*sample.positives, *sample.negatives])
        elif is_held_out and self.corpus.add(sample.positives):
            self._tally.note(row.origin, "with a positive that data.corpus lacks, which is searched too")

    def _write(self, row: Row, sample: Judged | ScoredPair) -> None:
        self._kind = self._kind or type(sample)
        if not isinstance(sample, self._kind):
            raise row.error("scored pairs and queries are mixed here. Move one kind to a set in evaluate.sets")
        self._lines.write(replace(self._grouper.for_evaluation(row), fields=sample.for_evaluation()).to_line())


def read_corpus(files: list[DataFile]) -> Iterator[Text]:
    passages = (passage_of(row) for file in files for row in rows_of(file))
    return (Text(words) for words in passages if words.strip())


def held_out_digest(folder: Path) -> str:
    return digest(digest_of(read_eval_rows(folder / EVAL_ROWS)), Passages(folder, CORPUS).digest)


def holds_scored_pairs(path: Path) -> bool:
    return any(isinstance(PairLayout().of(held.row), ScoredPair) for held in islice(read_eval_rows(path), 1))


def read_scored_pairs(path: Path, limit: int | None) -> list[tuple[EvalRow, ScoredPair]]:
    rows = ((held, PairLayout().of(held.row)) for held in sample(read_eval_rows(path), limit))
    return [(held, pair) for held, pair in rows if isinstance(pair, ScoredPair)]


def read_queries(path: Path, limit: int | None) -> list[tuple[EvalRow, Judged]]:
    """Rows with the same query become one, which has all their positives."""
    layout, merged = PairLayout(), dict[Text, tuple[EvalRow, Judged, dict[Text, int]]]()
    for held in sorted(read_eval_rows(path), key=lambda held: held.row.id):
        if isinstance(judged := layout.of(held.row), Judged):
            grades = merged.setdefault(judged.query, (held, judged, {}))[2]
            grades |= {
                text: max(grade, grades.get(text, 0))
                for text, grade in zip(judged.positives, judged.grades, strict=True)
            }
    whole = {
        held.row.id: replace(judged, positives=list(grades), grades=list(grades.values()))
        for held, judged, grades in merged.values()
    }
    return [(held, whole[held.row.id]) for held in sample((held for held, _, _ in merged.values()), limit)]
