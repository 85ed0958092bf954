"""Turns a served request, with the answer that a person has approved or given, into a row of the user's own kind."""

from typing import Any, NamedTuple

from regraft.data.image_places import beside_images
from regraft.data.messages import Message, read_messages
from regraft.data.rows import Fields, RowError, Template, as_text, look_up, opened
from regraft.images.marks import apart_from_images


class Taught(NamedTuple):
    request: dict[str, Any]
    """Its `messages`, with any tools, or its `prompt`."""
    answer: Any
    """A text, a list of labels, an object of columns, or a chat's message."""
    is_good: bool = True
    instead_of: Any = None
    """The served answer that it corrects."""

    @property
    def messages(self) -> list[Message]:
        asked = self.request.get("messages") or [{"role": "user", "content": as_text(self.request["prompt"])}]
        return read_messages(asked)

    @property
    def given(self) -> str | Fields:
        """For a format that has one input and no conversation."""
        if "prompt" in self.request:
            prompt: str | Fields = self.request["prompt"]
            return prompt
        turns = [message for message in self.messages if message["role"] != "system"]
        if len(turns) > 1 or self.request.get("tools"):
            raise RowError("it is a conversation, and the rows have one input each")
        return str(turns[0]["content"])

    @property
    def answer_message(self) -> Message:
        is_a_message = isinstance(self.answer, dict) and {"role", "tool_calls"} & self.answer.keys()
        (message,) = read_messages(
            [{"role": "assistant"} | (self.answer if is_a_message else {"content": as_text(self.answer)})]
        )[-1:]
        if message["role"] != "assistant":
            raise RowError("the correction is not the assistant's message")
        return message

    @property
    def answer_text(self) -> str:
        if "tool_calls" in (message := self.answer_message):
            raise RowError("the answer is a tool call, and the rows hold text")
        return str(message["content"])


def by_templates(taught: Taught, prompts: list[str], completion: str) -> Fields:
    columns = sorted({column for source in prompts for column in Template(source, "data.prompt").columns})
    template, text = Template(completion, "data.completion", keeps_json_valid=True), taught.answer_text
    answer = template.parse(text) or _cells(text, template.columns, "the answer")
    marks, given = apart_from_images(taught.given) if isinstance(taught.given, str) else ("", taught.given)
    fields = _cells(given, columns, "the input") | answer
    return beside_images(fields, marks) if marks else fields


def as_a_chat(taught: Taught, usual_system: str | None) -> Fields:
    """The model's earlier answers are context only, since nobody has approved them."""
    earlier = [one | {"weight": 0} if one["role"] == "assistant" else one for one in taught.messages]
    has_the_usual = earlier[0]["role"] == "system" and earlier[0]["content"] == usual_system
    extras = {name: value for name, value in taught.request.items() if name not in ("messages", "prompt")}
    return {"messages": [*earlier[has_the_usual:], taught.answer_message], **extras}


def as_a_document(taught: Taught, source: str) -> Fields:
    """An answer goes on with its prompt."""
    return _cells(as_text(taught.given) + taught.answer_text, Template(source, "data.text").columns, "the text")


def _cells(given: str | Fields, columns: list[str], what: str) -> Fields:
    if isinstance(given, str) and len(columns) <= 1:
        return dict.fromkeys(columns, given)
    fields = opened(given)
    if not isinstance(fields, dict):
        raise RowError(f"{what} has to be a JSON object of the columns {', '.join(columns)}")
    return {column: look_up(fields, column, "the config") for column in columns}  # Nobody has approved the others.
