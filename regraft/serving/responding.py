"""What the server's front asks of a model's process, and what an objective writes to answer it."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Literal

from regraft.data.messages import Message, read_messages
from regraft.data.rows import Fields
from regraft.errors import InputError
from regraft.inference.streaming import Engine
from regraft.records import Record

Route = Literal["chat/completions", "completions", "classify", "embeddings"]
Event = dict[str, Any]
Events = Generator[Event, None, None]
"""A request's first event is ACCEPTED, then come pieces of `text`, and the last has the `answers`."""
ACCEPTED: Event = {"accepted": True}
ORIGIN = "The request"


class TooLongError(InputError):
    """OpenAI's clients know this by a code of its own."""


class Call(Record):
    route: Route
    inputs: list[str | Fields] = []
    """Each as `regraft predict` takes a text. A completion has one."""
    messages: list[Message] = []
    tools: list[dict[str, Any]] = []
    takes_one_call: bool = False
    template_arguments: dict[str, Any] = {}
    max_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: list[str] = []
    is_streamed: bool = False
    as_queries: bool = False
    dimensions: int | None = None

    @property
    def texts(self) -> list[str | Fields]:
        """For a model that takes no conversation, a chat is its last message."""
        return [read_messages(self.messages)[-1]["content"]] if self.messages else self.inputs


class Answer(Record):
    text: str = ""
    tool_calls: list[dict[str, Any]] = []
    cut_short: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    label: str | list[str] | None = None
    confidence: float | None = None
    scores: dict[str, float] = {}
    vector: list[float] = []


def finished(*answers: Answer) -> Event:
    return {"answers": [answer.model_dump(exclude_defaults=True) for answer in answers]}


@dataclass(frozen=True)
class Responder:
    routes: tuple[Route, ...]
    respond: Callable[[Call], Events]
    """It is called by many threads at once. A RowError or an InputError before the first event is the client's."""
    probe: Call
    """A version goes into service only after it has answered this."""


@dataclass(frozen=True)
class Hosting:
    most_tokens: int
    """Of a prompt and its answer together."""
    outside_engine: Engine | None
    """llama.cpp's or vLLM's server, for a model that writes text."""
