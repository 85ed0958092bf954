"""Asks a second version what the first has answered, after the reply, and counts where the two differ."""

import asyncio
from contextlib import suppress
from typing import Any

from regraft.serving.answering import Answering, answering
from regraft.serving.following import Follower
from regraft.serving.recording import Recorder
from regraft.serving.replies import ApiError, as_a_message
from regraft.serving.responding import Answer
from regraft.tracking.traces import DISAGREEMENT, new_trace_id

_MOST_AT_ONCE = 8
"""Requests beyond these are not shadowed, so that a slow shadow builds up no queue."""


class Shadow:
    def __init__(self, follower: Follower, recorder: Recorder) -> None:
        self.follower, self._recorder = follower, recorder
        self._tasks: set[asyncio.Task[None]] = set()

    def compare_later(self, served: Answering) -> None:
        """Sampled answers and vectors would differ anyway."""
        is_comparable = not served.calls[0].temperature and served.calls[0].route != "embeddings"
        if is_comparable and self.follower.current and len(self._tasks) < _MOST_AT_ONCE:
            self._tasks.add(task := asyncio.create_task(self._compare(served)))
            task.add_done_callback(self._tasks.discard)

    async def _compare(self, served: Answering) -> None:
        with suppress(ApiError):  # It is being replaced, or does not take this request.
            async with answering(self.follower, served.calls) as other:
                async for _ in other.events():
                    pass
            self._note(served, other)

    def _note(self, served: Answering, other: Answering) -> None:
        ours, theirs = served.hosted.servable, other.hosted.servable
        for exchange, own, others in zip(served.exchanges(), served.answers, other.answers, strict=True):
            differs = _substance(own) != _substance(others)
            self._recorder.count_comparison(ours.label, theirs.label, differs)
            if differs and ours.may_be_traced and theirs.may_be_traced:
                shadow = {"shadow": theirs.label, "shadows_answer": as_a_message(others)}
                update = {"id": new_trace_id(), "route": DISAGREEMENT, "choices": 1, **shadow}
                self._recorder.record([exchange.model_copy(update=update)])


def _substance(answer: Answer) -> tuple[str, list[Any]]:
    return answer.text.strip(), [call["function"] for call in answer.tool_calls]
