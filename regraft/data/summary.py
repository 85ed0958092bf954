"""What is known about prepared data without opening its tokens."""

from pathlib import Path

from regraft.models.card import PromptFormat, Vocabulary
from regraft.records import Record, StoredRecord

SUMMARY = "summary.json"
EVAL_ROWS = "eval.jsonl"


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
