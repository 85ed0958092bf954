"""What the functions return. `model_dump(mode="json")` gives what the command prints with `--json`."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import ConfigDict, Field, PlainSerializer, SerializerFunctionWrapHandler, model_serializer

from regraft.records import Record

if TYPE_CHECKING:
    from regraft.evaluation.results import Outcome

_WithOffset = Annotated[datetime, PlainSerializer(datetime.isoformat, when_used="json")]


class _Partial(Record):
    """Which of its fields it has depends on the kind of model. The others are None, and are not printed."""

    model_config = ConfigDict(extra="allow")

    @model_serializer(mode="wrap")
    def _only_its_own(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}

    def __repr_args__(self) -> Any:
        return [(name, value) for name, value in super().__repr_args__() if name in self.model_fields_set]


class Prediction(_Partial):
    input: str | dict[str, Any] | None = None
    prediction: str | None = None
    cut_short: bool | None = None
    confidence: float | None = None
    label: str | list[str] | None = None
    """A classifier's. None where it abstains."""
    abstained: bool | None = None
    scores: Annotated[dict[str, float] | None, Field(repr=False)] = None
    reward: float | None = None
    id: str | None = None
    text: str | None = None
    embedding: Annotated[list[float] | None, Field(repr=False)] = None


class Predictions(_Partial):
    predictions: list[Prediction] = []
    """One for each input. Vectors that went to a file are not among them."""
    lines: Annotated[list[str], Field(exclude=True, repr=False)] = []
    """What the command prints."""

    @property
    def answers(self) -> list[str | None]:
        return [one.prediction for one in self.predictions]


class Evaluation(Record):
    eval_dir: Path
    metrics: dict[str, Any]
    details: Annotated[dict[str, Any], Field(repr=False)]

    @property
    def scores(self) -> dict[str, float]:
        """On the held-out rows."""
        return self.metrics["candidate"] or {}

    def rows(self, set_name: str | None = None) -> "list[Outcome]":
        """Each with its prompt, reference, prediction and scores."""
        from regraft.evaluation.results import EvalFolder

        return EvalFolder(root=self.eval_dir).outcomes("candidate", set_name)


class VersionStatus(_Partial):
    """With the version's other tags, such as `base` and `data_digest`."""

    version: int
    run: str | None
    mlflow_run_id: str | None
    created: _WithOffset
    since: _WithOffset
    beat_version: int | None


class HeldNight(Record):
    run: str
    time: datetime
    reason: str


class Night(_Partial):
    time: datetime
    outcome: str | None
    run: str | None
    reason: str | None


class RegistryEvent(_Partial):
    time: datetime
    action: str
    version: int
    replaced: int | None
    reason: str


class Status(Record):
    name: str
    champion: VersionStatus | None
    challenger: VersionStatus | None
    hold: HeldNight | None
    needs_a_person: list[str]
    """Each is a sentence that says what to do."""
    shadow: dict[str, Any] | None
    nights: Annotated[list[Night], Field(repr=False)]
    """The last one first."""
    next_night_due: _WithOffset | None
    history: Annotated[list[RegistryEvent], Field(repr=False)]
    latest_runs: Annotated[list[Night], Field(repr=False)]
