"""A server's requests as MLflow traces, in the model's experiment, and what people have said of the answers."""

import json
import secrets
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from mlflow.entities import Assessment, AssessmentSource, Expectation, Feedback, Span, Trace
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.rest_store import RestStore
from mlflow.tracing.client import TracingClient

from regraft.records import StoredRecord
from regraft.tracking import is_blank
from regraft.tracking.store import explained, open_client, open_experiment, tracking_uri

DISAGREEMENT = "shadow"
"""In place of a route."""
VERDICTS = ("good", "correct", "thumbs", "user_feedback")
CORRECTIONS = ("correction", "expected_response")
"""The names of the assessments that count. Under another, such as "toxic", a yes would be no approval."""
_EXCHANGE, _INPUTS, _OUTPUTS, _TAG = "regraft.exchange", "mlflow.spanInputs", "mlflow.spanOutputs", "mlflow.traceTag."
_YES_OR_NO = {"true": True, "yes": True, "up": True, "false": False, "no": False, "down": False}


class Exchange(StoredRecord):
    """One request with one answer."""

    id: str
    route: str
    model: str
    began: int
    ended: int
    """In nanoseconds."""
    request: dict[str, Any]
    """Its `messages`, with any tools, or its `prompt`."""
    answer: dict[str, Any]
    """As a chat's message."""
    finish_reason: str = "stop"
    choices: int = 1
    """How many answers the reply had."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    confidence: float | None = None
    shadow: str | None = None
    shadows_answer: dict[str, Any] | None = None


class Judged(NamedTuple):
    exchange: Exchange
    correction: Any
    """None for an answer that only has a thumb."""
    time: int
    is_approved: bool


def new_trace_id() -> str:
    return f"tr-{secrets.token_hex(16)}"


def trace_id_of(reply_id: str, index: int) -> str:
    """A reply with several answers has a trace for each."""
    return f"tr-{(int(reply_id.removeprefix('tr-'), 16) + index) % 2**128:032x}"


class Traces:
    def __init__(self, name: str) -> None:
        self._name = name

    def save(self, exchanges: Sequence[Exchange]) -> None:
        """All in one call, which MLflow's public functions cannot do. Nor would they say that it has failed."""
        with explained():
            try:
                self._client.log_spans(self._experiment, list(map(_as_a_span, exchanges)))
            except NotImplementedError as error:  # It could not ask the server's version, and would never ask again.
                RestStore._get_server_version.cache_clear()
                raise MlflowException(str(error)) from None

    def find(self, trace_id: str) -> Exchange | None:
        with explained():
            try:
                trace = self._client.get_trace(trace_id)
            except MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
                    raise
                return None
        return _exchange_in(trace) if trace.info.experiment_id == self._experiment else None

    def assess(self, trace_id: str, is_good: bool, correction: Any) -> None:
        source = AssessmentSource("HUMAN", "regraft serve")
        assessments: list[Assessment] = [Feedback(VERDICTS[0], is_good, source=source)]
        if correction is not None:
            assessments.append(Expectation(CORRECTIONS[0], correction, source=source))
        with explained():
            for assessment in assessments:
                self._client.log_assessment(trace_id, assessment)

    def judged(self, with_thumbs_down: bool = False) -> list[Judged]:
        """Those that were approved or corrected, the latest word last. MLflow's filters have no OR."""
        names = [*(f"feedback.{name}" for name in VERDICTS), *(f"expectation.{name}" for name in CORRECTIONS)]
        found = {}
        for trace in (trace for name in names for trace in self._search(f"{name} IS NOT NULL")):
            if (exchange := _exchange_in(trace)) and (word := _last_word(trace.info.assessments)):
                found[exchange.id] = Judged(exchange, *word)
        wanted = (one for one in found.values() if with_thumbs_down or one.is_approved or one.correction is not None)
        return sorted(wanted, key=lambda one: (one.time, one.exchange.began, one.exchange.id))

    def disagreements(self, served: str, shadow: str, count: int) -> list[Exchange]:
        """The latest first."""
        traces = self._search(f"tags.model = '{served}' AND tags.shadow = '{shadow}'", count)
        return [exchange for trace, _ in zip(traces, range(count), strict=False) if (exchange := _exchange_in(trace))]

    def contents(self) -> Iterator[tuple[str, Any, Any]]:
        """Each trace's id, its inputs, and all else that it says. Also of traces that regraft did not make."""
        for trace in self._search(None):
            said = [[getattr(one, "value", None), one.rationale] for one in trace.info.assessments]
            spans = trace.data.spans
            yield trace.info.trace_id, [span.inputs for span in spans], [said, [span.outputs for span in spans]]

    def delete(self, ids: Sequence[str]) -> None:
        with explained():
            for start in range(0, len(ids), 100):
                self._client.delete_traces(self._experiment, trace_ids=list(ids[start : start + 100]))

    def _search(self, condition: str | None, page_size: int = 500) -> Iterator[Trace]:
        with explained():
            experiment, token = None if is_blank() else open_client().get_experiment_by_name(self._name), None
            while experiment:
                places = [experiment.experiment_id]
                page = self._client.search_traces(None, condition, page_size, page_token=token, locations=places)
                yield from page
                if not (token := page.token):
                    return

    @cached_property
    def _client(self) -> TracingClient:
        return TracingClient(tracking_uri())

    @cached_property
    def _experiment(self) -> str:
        return open_experiment(self._name)[1]


def _as_a_span(exchange: Exchange) -> Span:
    """Its inputs and outputs are in OpenAI's shape, which MLflow's UI shows as a chat."""
    choices = [{"message": one} for one in (exchange.answer, exchange.shadows_answer) if one]
    tags = {"mlflow.traceName": exchange.route, "model": exchange.model, "shadow": exchange.shadow}
    usage = {"input_tokens": exchange.prompt_tokens, "output_tokens": exchange.completion_tokens}
    attributes = {
        "mlflow.traceRequestId": exchange.id,
        "mlflow.spanType": "CHAT_MODEL" if "messages" in exchange.request else "LLM",
        "mlflow.chat.tokenUsage": usage | {"total_tokens": sum(usage.values())},
        _INPUTS: exchange.request,
        _OUTPUTS: {"choices": choices},
        _EXCHANGE: exchange.model_dump(exclude={"request", "answer", "shadows_answer"}),
        **{_TAG + name: value for name, value in tags.items() if value},
    }
    return Span.from_dict(
        {
            "name": exchange.route,
            "trace_id": exchange.id,
            "span_id": exchange.id[-16:],
            "parent_span_id": None,
            "start_time_unix_nano": exchange.began,
            "end_time_unix_nano": exchange.ended,
            "status": {"code": "STATUS_CODE_OK"},
            "attributes": {name: json.dumps(value, ensure_ascii=False) for name, value in attributes.items()},
        }
    )


def _exchange_in(trace: Trace) -> Exchange | None:
    for span in trace.data.spans:
        if stored := span.get_attribute(_EXCHANGE):
            answers = (choice["message"] for choice in span.outputs["choices"])
            content = stored | {
                "request": span.inputs,
                **dict(zip(("answer", "shadows_answer"), answers, strict=False)),
            }
            return Exchange.parse(json.dumps(content), f"The trace {trace.info.trace_id}")
    return None


def _last_word(assessments: Sequence[Any]) -> tuple[Any, int, bool] | None:
    """A correction stands until the answer is approved, and an approval until it is taken back."""
    word: tuple[Any, int, bool] | None = None
    by_people = (one for one in assessments if one.valid is not False and one.source.source_type != "LLM_JUDGE")
    for one in sorted(by_people, key=lambda one: (one.last_update_time_ms, isinstance(one, Expectation))):
        if isinstance(one, Expectation) and one.name in CORRECTIONS:
            word = one.value, one.last_update_time_ms or 0, False
        elif isinstance(one, Feedback) and one.name in VERDICTS:
            is_good = _YES_OR_NO.get(str(one.value).strip().lower())
            if is_good or (is_good is False and not (word and word[0] is not None)):
                word = None, one.last_update_time_ms or 0, is_good
    return word
