"""How a model did on each row."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from regraft.data.rows import Fields
from regraft.records import ABSENT_IF_NONE, Record, StoredRecord

USERS_TEXT = {"row", "prompt", "reference", "thinking", "prediction", "choice"}
"""The fields of an outcome that may quote the data."""


class Ranking(Record):
    hits: list[tuple[int, int]]
    """The rank, from 1, and the grade of each relevant passage among the first hundred."""
    grades: list[int]
    """Of all the relevant ones, the highest first."""


class Outcome(Record):
    row_id: str
    group: str
    in_training: bool = False
    """Whether the model or an ancestor was trained on this row or its prompt."""
    earlier_turn_in_training: bool = False
    turns: int = 1
    """The answers that fit `data.max_length`."""
    truncated: bool = False
    loss_sum: float
    label_tokens: int
    label_bytes: int
    row: Fields | None = None
    prompt: str = ""
    reference: str = ""
    thinking: str = ""
    """What the model wrote up to `</think>`, which no metric sees."""
    prediction: str = ""
    cut_short: bool = False
    """Whether the prediction ran out of new tokens before it ended."""
    choice: str = ""
    """The likeliest label."""
    ranking: Annotated[Ranking | None, ABSENT_IF_NONE] = None
    similarity_and_score: Annotated[tuple[float, float] | None, ABSENT_IF_NONE] = None
    scores: dict[str, float] = {}


class Outcomes(StoredRecord):
    """One model on one set of rows, before any metric is applied."""

    rows: list[Outcome]
    too_long: int
    """Rows left out because this tokenizer cannot fit them into `data.max_length`."""
    labels: list[str]
    vocabulary: str
    """A digest of the tokenizer's tokens."""


def write_outcomes(path: Path, rows: Iterable[Outcome], leave_out: Iterable[str] = ()) -> None:
    with path.open("w", encoding="utf-8") as lines:
        lines.writelines(row.model_dump_json(exclude_unset=True, exclude=set(leave_out)) + "\n" for row in rows)


def read_outcomes(path: Path) -> list[Outcome]:
    with path.open("rb") as lines:
        return [Outcome.model_validate_json(line) for line in lines]
