"""What is known about prepared data without opening its tokens."""

from pathlib import Path

from regraft.data.eval_rows import EVAL_ROWS, RowSet
from regraft.models.card import PromptFormat, Vocabulary
from regraft.records import Record, StoredRecord

SUMMARY = "summary.json"


class DataCounts(Record):
    train_rows: int
    eval_rows: int
    dropped_rows: int
    truncated_rows: int
    overlapping_rows: int
    """Evaluation rows whose prompt is also in the training data."""
    train_sequences: int
    train_tokens: int
    label_tokens: int
    digest: str
    """Of the raw training rows, in any order."""


class DataSummary(StoredRecord):
    counts: DataCounts
    prompt_format: PromptFormat
    vocabulary: Vocabulary
    max_length: int
    tokens_digest: str
    eval_digest: str
    warnings: list[str]


class PreparedData(Record):
    folder: Path
    summary: DataSummary
    sets: dict[str, RowSet]

    @property
    def held_out(self) -> RowSet:
        summary = self.summary
        return RowSet(path=self.folder / EVAL_ROWS, digest=summary.eval_digest, prompt_format=summary.prompt_format)
