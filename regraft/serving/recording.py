"""Sends traces to MLflow from a thread of its own, so that no reply waits for it, and takes feedback on them."""

import logging
import random
import threading
import uuid
from collections import OrderedDict
from collections.abc import Sequence

from regraft.errors import TransientError
from regraft.serving.replies import ApiError
from regraft.serving.requests import Feedback
from regraft.tracking.shadowing import ShadowCounts, save_shadow_counts
from regraft.tracking.traces import Exchange, Traces, trace_id_of

log = logging.getLogger(__name__)

_SEND_SECONDS, _RETRY_SECONDS, _TRACES_AT_ONCE = 1.0, 2.0, 100
_MOST_BYTES_HELD = 32 * 2**20


class _Held:
    """Exchanges as JSON. When it is full, the oldest make way."""

    def __init__(self) -> None:
        self._by_id, self._bytes, self._lock = OrderedDict[str, str](), 0, threading.Lock()
        self.dropped = 0

    def add(self, exchange: Exchange) -> None:
        text = exchange.model_dump_json()
        with self._lock:
            self._by_id[exchange.id], self._bytes = text, self._bytes + len(text)
            while self._bytes > _MOST_BYTES_HELD:
                self._bytes -= len(self._by_id.popitem(last=False)[1])
                self.dropped += 1

    def oldest(self, count: int) -> list[str]:
        with self._lock:
            return [trace_id for trace_id, _ in zip(self._by_id, range(count), strict=False)]

    def send(self, ids: Sequence[str], traces: Traces) -> None:
        """They stay here if that fails."""
        with self._lock:
            texts = {one: self._by_id[one] for one in ids if one in self._by_id}
        if texts:
            traces.save([Exchange.model_validate_json(text) for text in texts.values()])
        with self._lock:
            self._bytes -= sum(len(self._by_id.pop(one, "")) for one in texts)


class Recorder:
    def __init__(self, name: str, share: float) -> None:
        """Requests outside the `share` are held for a while, and are recorded after all if they get feedback."""
        self._name, self._share, self._traces = name, share, Traces(name)
        self._unsent, self._unsampled = _Held(), _Held()
        self._server_id = uuid.uuid4().hex[:12]
        self._counts: ShadowCounts | None = None
        self._saved_counts: ShadowCounts | None = None
        self._sending, self._closed = threading.Lock(), threading.Event()
        self.problem: str | None = None
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._unsent.dropped

    def record(self, exchanges: Sequence[Exchange]) -> None:
        held = self._unsent if random.random() < self._share else self._unsampled
        for exchange in exchanges if self._share else ():
            held.add(exchange)

    def count_comparison(self, served: str, shadow: str, differs: bool) -> None:
        counts = self._counts
        if not counts or (counts.served, counts.shadow) != (served, shadow):
            counts = ShadowCounts(served=served, shadow=shadow)
        self._counts = counts.model_copy(update={"compared": counts.compared + 1, "differ": counts.differ + differs})

    def add_feedback(self, feedback: Feedback) -> None:
        """It is in MLflow when this returns."""
        if problem := self.problem:
            raise TransientError(problem)
        trace_id = trace_id_of(feedback.id, feedback.index or 0)
        with self._sending:
            for held in (self._unsent, self._unsampled):
                held.send([trace_id], self._traces)
        if not (exchange := self._traces.find(trace_id)):
            cause = "Tracing may be off or sampled, or the version may have been trained with log_text: false"
            raise ApiError(404, f"There is no trace of this answer. {cause}.", "trace_not_found", "id")
        if exchange.choices > 1 and feedback.index is None:
            raise ApiError(400, f"That reply had {exchange.choices} answers. Say which with 'index'.", param="index")
        self._traces.assess(trace_id, bool(feedback.good), feedback.correction)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._send()

    def _keep_sending(self) -> None:
        while not self._closed.wait(_RETRY_SECONDS if self.problem else _SEND_SECONDS):
            self._send()

    def _send(self) -> None:
        try:
            while ids := self._unsent.oldest(_TRACES_AT_ONCE):
                with self._sending:
                    self._unsent.send(ids, self._traces)
                if len(ids) < _TRACES_AT_ONCE:  # One call for many traces costs far less than one for each.
                    break
            if (counts := self._counts) and counts != self._saved_counts:
                save_shadow_counts(self._name, self._server_id, counts)
                self._saved_counts = counts
            self.problem = None
        except Exception as error:  # This thread has to outlast any failure.
            if not self.problem or self._closed.is_set():
                log.warning("Traces %s. %s", "are lost" if self._closed.is_set() else "wait in memory", error)
            self.problem = f"Traces wait in memory. {error}"
