"""How a model did on each row and on each set, the files that hold that, and what a metric is.

A metric is numbers for each row, and a function of their sums. So any metric can be bootstrapped.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from regraft.data.rows import MODEL_LABELLED, Fields
from regraft.records import ABSENT_IF_NONE, Record, StoredRecord
from regraft.redaction import fingerprint

SCORES, KEPT_OUTCOMES, _SUITES = "scores.json", "outcomes.json", "suites"
USERS_TEXT = {"row", "prompt", "reference", "references", "thinking", "prediction", "choice", "slices"}
"""The fields of an outcome that may quote the data."""
Numbers = NDArray[np.float64]
GoodAndBad = tuple[float | None, float | None]
"""A row with a thumb has only one of them."""
Needs = Literal["loss", "answers", "choices", "rankings", "similarities", "preferences"]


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
    is_model_labelled: Annotated[bool | None, ABSENT_IF_NONE] = None
    """Whether the reference is a teacher's answer."""
    turns: int = 1
    """The answers that fit `data.max_length`."""
    truncated: bool = False
    loss_sum: float
    label_tokens: int
    label_bytes: int
    tokens_hash: Annotated[str | None, ABSENT_IF_NONE] = None
    """A row keeps its id when nested keys change their order, but not its tokens."""
    row: Fields | None = None
    prompt: str = ""
    reference: str = ""
    references: Annotated[list[str] | None, ABSENT_IF_NONE] = None
    """All the right answers, of a row that lists them."""
    shots: Annotated[list[str] | None, ABSENT_IF_NONE] = None
    """A hash of the input of each solved row in the prompt."""
    thinking: str = ""
    """What the model wrote up to `</think>`, which no metric sees."""
    prediction: str = ""
    cut_short: bool = False
    """Whether the prediction ran out of new tokens before it ended."""
    is_sampled: Annotated[bool | None, ABSENT_IF_NONE] = None
    """Otherwise the prediction is that of greedy decoding."""
    choice: str = ""
    """The likeliest label."""
    confidence: Annotated[float | None, ABSENT_IF_NONE] = None
    """The model's probability of its prediction."""
    abstains: Annotated[bool | None, ABSENT_IF_NONE] = None
    """None for a model that never does. The prediction is scored all the same."""
    has_label_lists: Annotated[bool | None, ABSENT_IF_NONE] = None
    """Then the reference and the prediction are JSON lists."""
    ranking: Annotated[Ranking | None, ABSENT_IF_NONE] = None
    similarity_and_score: Annotated[tuple[float, float] | None, ABSENT_IF_NONE] = None
    log_probs: Annotated[GoodAndBad | None, ABSENT_IF_NONE] = None
    """Of a preference row's whole answers."""
    log_ratios: Annotated[GoodAndBad | None, ABSENT_IF_NONE] = None
    """The same, less the base's. A reward model has its scores here."""
    base_loss: Annotated[tuple[float, int] | None, ABSENT_IF_NONE] = None
    """The base's summed loss on this model's prediction, and its tokens."""
    slices: Annotated[dict[str, str] | None, ABSENT_IF_NONE] = None
    """Its value in each column that scores are given by."""
    scores: dict[str, float] = {}
    is_erased: Annotated[bool | None, ABSENT_IF_NONE] = None
    """Whether `regraft erase` has taken text out of it."""

    def labels_in(self, answer: str) -> list[str]:
        labels: list[str] = json.loads(answer) if self.has_label_lists else [answer.strip()]
        return labels


def model_labelled(row: Fields) -> dict[str, Any]:
    """For its outcome. Any other row's stays without the field."""
    return {"is_model_labelled": True} if MODEL_LABELLED in row else {}


class Outcomes(StoredRecord):
    """One model on one set of rows, before any metric is applied."""

    rows: list[Outcome]
    too_long: int
    """Rows left out because this tokenizer cannot fit them into `data.max_length`."""
    labels: list[str]
    vocabulary: str
    """A digest of the tokenizer's tokens."""
    basis: str | None = None
    """A digest of what each row's outcome took from the other rows, such as the length of the longest answer. With the
    same basis, it holds among any other rows too. None if it cannot be kept apart from these."""


class KeptOutcomes(StoredRecord):
    """Which files of an `eval/` folder later nights can take rows from."""

    files: dict[str, tuple[str, str]]
    """By the digest of a model and how it was asked: the file's path in the folder, and the outcomes' basis."""


def write_outcomes(path: Path, rows: Iterable[Outcome], leave_out: Iterable[str] = ()) -> None:
    with path.open("w", encoding="utf-8") as lines:
        lines.writelines(row.model_dump_json(exclude_unset=True, exclude=set(leave_out)) + "\n" for row in rows)


def read_outcomes(path: Path) -> list[Outcome]:
    with path.open("rb") as lines:
        return [Outcome.model_validate_json(line) for line in lines]


class Confusion(Record):
    reference: str
    prediction: str
    rows: int


class Answered(Record):
    """The rows on which a model did not abstain."""

    rows: int
    share: float
    precision: float | None


class LabelReport(Record):
    no_label: float
    """The share of answers that are none of the labels."""
    recall: dict[str, float]
    precision: dict[str, float] = {}
    """Of the labels that were predicted."""
    confusions: list[Confusion]
    answered: Annotated[Answered | None, ABSENT_IF_NONE] = None


class Slice(Record):
    """The rows that have one value in a column."""

    rows: int
    metrics: dict[str, float]


class Details(Record):
    in_training: int
    too_long: int
    cut_short: int
    vocabulary: str
    labels: LabelReport | None = None
    template: str | None = None
    """The one that the model's metrics are for."""
    templates: dict[str, dict[str, float]] = {}
    fields: Annotated[dict[str, float] | None, ABSENT_IF_NONE] = None
    """With `json_fields`, how often each is right."""
    slices: Annotated[dict[str, dict[str, Slice]] | None, ABSENT_IF_NONE] = None
    """By the column and its value."""

    def without_text(self) -> "Details":
        labels = self.labels and self.labels.model_copy(update={"recall": {}, "precision": {}, "confusions": []})
        slices = self.slices and {column: _fingerprinted(own) for column, own in self.slices.items()}
        fields = self.fields and _fingerprinted(self.fields)
        return self.model_copy(update={"labels": labels, "slices": slices, "fields": fields})


def _fingerprinted(named: dict[str, Any]) -> dict[str, Any]:
    return {fingerprint(name): value for name, value in named.items()}


class VerdictCounts(Record):
    """Of the rows that a judge was asked about."""

    asked: int
    unreadable: int
    max_unreadable: float
    compared: int = 0
    follow_the_order: int = 0
    """Of those that were compared, the rows on which it chose the same place in both orders."""


class Scores(StoredRecord):
    """Of one set of rows. Each field is by model: candidate, base, champion, or the best past champion."""

    metrics: dict[str, dict[str, float]]
    rows: dict[str, int]
    details: dict[str, Details] = {}
    bm25: Annotated[dict[str, float] | None, ABSENT_IF_NONE] = None
    """The metrics of the objective's baseline, which needs no model."""
    verdicts: Annotated[VerdictCounts | None, ABSENT_IF_NONE] = None

    def without_text(self) -> "Scores":
        return self.model_copy(update={"details": {role: item.without_text() for role, item in self.details.items()}})


class SuiteScores(StoredRecord):
    """One model on one of lm-evaluation-harness's tasks."""

    metrics: dict[str, float]
    samples: dict[str, dict[str, float]]
    """Of the metrics that are means: by the metric, each sample's score."""
    lower_is_better: list[str]


class UsualScores(Record):
    """What a champion and the base scored on data that is trusted."""

    version: int
    champion: dict[str, float]
    base: dict[str, float]
    base_revision: str
    rows: int


class EvalFolder(Record):
    root: Path

    def of_set(self, name: str | None) -> Path:
        return self.root / "sets" / name if name else self.root

    def scores(self, set_name: str | None = None) -> Scores:
        return Scores.load(self.of_set(set_name) / SCORES)

    def set_scores(self) -> dict[str, Scores]:
        return {path.name: self.scores(path.name) for path in sorted(self.root.glob("sets/*"))}

    def of_suite(self, name: str, role: str) -> Path:
        return self.root / _SUITES / name / f"{role}.json"

    def suite_scores(self) -> dict[str, dict[str, SuiteScores]]:
        """By the suite and the model's role."""
        suites = sorted(self.root.glob(f"{_SUITES}/*"))
        return {one.name: {file.stem: SuiteScores.load(file) for file in sorted(one.iterdir())} for one in suites}

    def outcomes(self, role: str, set_name: str | None = None) -> list[Outcome]:
        return read_outcomes(self.of_set(set_name) / f"{role}.jsonl")

    def copy_for_sharing(
        self, out: Path, with_text: bool, kept: Callable[[str | None], Callable[[Fields], Fields]]
    ) -> None:
        """`kept` takes a set's name, and gives what is left of each of its raw rows."""
        for path in self.root.rglob("*"):
            copy = out / path.relative_to(self.root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.name == SCORES:
                (Scores.load(path) if with_text else Scores.load(path).without_text()).save(copy)
            elif (path.name == KEPT_OUTCOMES and with_text) or path.parents[1] == self.root / _SUITES:
                copy.write_bytes(path.read_bytes())
            elif path.suffix == ".jsonl" and path.is_file():
                trim = kept(None if path.parent == self.root else path.parent.name)
                rows = (
                    one.model_copy(update={"row": trim(one.row)}) if one.row else one for one in read_outcomes(path)
                )
                write_outcomes(copy, rows, leave_out=() if with_text else USERS_TEXT)


Rows = Sequence[Outcome]


@dataclass(frozen=True)
class Metric:
    row_scores: Callable[[Rows], list[float]]
    statistics: Callable[[Rows], Numbers]
    """One line of numbers for each row, whose `scores` are filled in."""
    total: Callable[[Numbers], Numbers]
    """The metric from summed statistics, along the last axis."""
    needs: Needs
    higher_is_better: bool = True
    span: float = 0.0
    """The distance from the worst score to the best, or 0 if that is unknown."""

    def value(self, rows: Rows) -> float:
        return float(self.total(self.statistics(rows).sum(axis=0)))


def ratio(sums: Numbers) -> Numbers:
    """0 where nothing is counted, as in the loss of a row that has no good answer."""
    return sums[..., 0] / np.where(sums[..., 1] == 0, 1, sums[..., 1])


def mean_metric(
    name: str,
    score: Callable[[Outcome], float],
    needs: Needs = "answers",
    higher_is_better: bool = True,
    span: float = 1.0,
) -> Metric:
    return Metric(
        lambda rows: [float(score(row)) for row in rows],
        lambda rows: np.array([(row.scores[name], 1.0) for row in rows]),
        *(ratio, needs, higher_is_better, span),
    )
