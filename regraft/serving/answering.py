"""Takes one request to the model in service and back, and then to its trace and the shadow."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field

from regraft.serving.following import Follower, UnavailableError
from regraft.serving.hosted import Hosted
from regraft.serving.replies import ApiError, as_a_message, finish_reason
from regraft.serving.responding import Answer, Call, Event
from regraft.tracking.traces import Exchange, new_trace_id, trace_id_of

_ATTEMPTS, _SECONDS_TO_NOTICE_A_CRASH = 3, 0.5


@dataclass
class Answering:
    """A request that the model has accepted."""

    hosted: Hosted
    calls: list[Call]
    streams: list[AsyncGenerator[Event, None]]
    began: int
    id: str = field(default_factory=new_trace_id)
    answers: list[Answer] = field(default_factory=list)

    async def events(self) -> AsyncIterator[tuple[int, str | Answer]]:
        """Each choice's pieces of text, and then its answer. All choices are being written meanwhile."""
        try:
            for stream in self.streams:
                async for event in stream:
                    if "text" in _checked(event):
                        yield len(self.answers), event["text"]
                    for answer in map(Answer.model_validate, event.get("answers", ())):
                        self.answers.append(answer)
                        yield len(self.answers) - 1, answer
        except OSError:
            raise ApiError(503, "The model's process ended during this request. Try again.") from None

    def exchanges(self) -> list[Exchange]:
        """One for each answer. Passages are left out, since indexing would copy a whole corpus into MLflow."""
        if self.calls[0].route == "embeddings" and not self.calls[0].as_queries:
            return []
        asked = [(call, one) for call in self.calls for one in _requests_in(call)]
        known = {
            "model": self.hosted.servable.label,
            "began": self.began,
            "ended": time.time_ns(),
            "choices": len(asked),
        }
        return [
            Exchange.model_validate(
                known
                | answer.model_dump(include={"prompt_tokens", "completion_tokens", "confidence"})
                | {"id": trace_id_of(self.id, index), "route": call.route, "request": request}
                | {"answer": as_a_message(answer), "finish_reason": finish_reason(answer)}
            )
            for index, ((call, request), answer) in enumerate(zip(asked, self.answers, strict=True))
        ]


@asynccontextmanager
async def answering(follower: Follower, calls: list[Call]) -> AsyncIterator[Answering]:
    began = time.time_ns()
    for _ in range(_ATTEMPTS):
        async with AsyncExitStack() as held:
            try:
                hosted = await held.enter_async_context(follower.model())
                streams = [await held.enter_async_context(aclosing(hosted.ask(call))) for call in calls]
                for stream in streams:
                    _checked(await anext(stream))
            except UnavailableError as error:
                raise ApiError(503, str(error)) from None
            except OSError:
                await asyncio.sleep(_SECONDS_TO_NOTICE_A_CRASH)
                continue
            yield Answering(hosted, calls, streams, began)
            return
    raise ApiError(503, "The model's process does not answer. See the server's log.")


def _checked(event: Event) -> Event:
    if "error" in event:
        raise ApiError(**event["error"])
    return event


def _requests_in(call: Call) -> list[dict[str, object]]:
    chat = {"messages": call.messages, "tools": call.tools, "chat_template_kwargs": call.template_arguments}
    return [{"prompt": one} for one in call.inputs] or [{name: value for name, value in chat.items() if value}]
