"""Recognises what a row holds, and turns it into a document, a prompt with its completion, or a chat."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from regraft.config.schema.training import DataConfig
from regraft.config.schema.types import Task
from regraft.data.chat import Message, is_trained, read_messages, read_tools
from regraft.data.rows import PASSAGE, Cells, Fields, RowError, Template, as_text, with_plain_names
from regraft.models.metadata import PromptFormat
from regraft.redaction import quoted

# Beside any other column, "text" is as likely the input of a labelled row as a document.
_DOCUMENT_COLUMNS = {"text", PASSAGE, "id", "_id", "title", "url", "source", "date", "timestamp", "meta", "metadata"}
LAYOUT_COLUMNS = "messages|conversations|prompt|completion|instruction|input|output|history|system|tools|functions|text"
"""All that is read of a row without templates."""


@dataclass(frozen=True)
class Document:
    inputs: Any
    """The raw values that the model is given. Rows that agree in them stay on one side of the split."""
    text: str
    after: str = ""
    """The end of the preceding passage of the same file."""
    is_last: bool = True


@dataclass(frozen=True)
class Pair:
    inputs: Any
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    inputs: Any
    messages: list[Message]
    tools: list[dict[str, Any]]
    own_texts: list[str]
    """For each message, what the row itself put into it, without the config's templates and system prompt."""

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in turn or turn["role"] == "tool" for turn in self.messages)


Sample = Document | Pair | Chat


def infer_task(fields: Fields, data: DataConfig, section: str = "data") -> Task:
    fields = with_plain_names(fields)
    wants_chat = bool(data.system or data.chat_template or data.chat_template_args)
    if data.text:
        return "text"
    layout = "pair" if data.prompt else _recognise(fields)
    if layout == "pair":
        return "chat" if wants_chat else "completion"
    if layout in ("chat", "alpaca"):
        return "chat"
    if layout == "text" and set(fields) <= _DOCUMENT_COLUMNS:
        return "text"
    raise _unrecognised(fields, section=section)


class Layout:
    """Reads rows for one prompt format."""

    def __init__(self, prompt_format: PromptFormat, section: str = "data") -> None:
        self._format = prompt_format
        self._prompt = Template(prompt_format.prompt or "{prompt}", f"{section}.prompt")
        self._completion = Template(prompt_format.completion or "{completion}", f"{section}.completion")
        self._text = Template(prompt_format.text or "{text}", f"{section}.text")

    def read(self, fields: Fields, escape: Callable[[Any], Any] = lambda value: value) -> Sample:
        """`escape` is applied to the row's own text, and not to the templates around it."""
        fields = escape(fields)
        if self._format.task == "text":
            return Document(self._text.values(fields), self._text.render(fields), **fields.get(PASSAGE, {}))
        fields = fields if self._format.prompt else with_plain_names(fields)
        layout = "pair" if self._format.prompt else _recognise(fields)
        if layout not in ("pair", "alpaca", "chat"):
            raise _unrecognised(fields, self._format.task)
        if self._format.task == "chat":
            return self._chat(fields, layout, escape)
        if layout == "chat" or (layout == "alpaca" and (fields.get("history") or fields.get("system"))):
            raise RowError("this row is a conversation, but the task is 'completion'. Set task: chat")
        return self._pair(fields) if layout == "pair" else _alpaca_pair(fields, ending="\n\n")

    def cells(self, fields: Fields) -> Cells:
        """A chat is known by its opening and its first answer, which stay as it grows or gets another system prompt."""
        sample = self.read(fields)
        if isinstance(sample, Document):
            return Cells(self._text.texts(fields), None)
        if self._format.prompt:
            answers = self._completion.texts(fields)
            return Cells(self._prompt.texts(fields) or answers, " ".join(answers.values()))
        if isinstance(sample, Pair):
            return Cells({"prompt": "\n".join(sample.inputs)}, sample.completion)
        turns = [message for message in sample.messages if message["role"] != "system"]
        opening = _opening(turns)
        return Cells({"prompt": "\n".join(opening)}, "".join(map(_whole_text, turns[len(opening) :][:1])))

    def _pair(self, fields: Fields) -> Pair:
        answers = self._completion.values(fields)
        if answers and all(value is None for value in answers):
            raise RowError(f"'{self._completion.columns[0]}' is null. Give the row an answer, or remove it")
        # Under a fixed prompt, only their answers tell rows apart.
        inputs = [as_text(value) for value in self._prompt.values(fields) or answers]
        if self._prompt.columns == ["input", "instruction"]:  # as without a template, so that the row is recognised
            inputs = [text for text in reversed(inputs) if text]
        return Pair(inputs, self._prompt.render(fields), self._completion.render(fields))

    def _chat(self, fields: Fields, layout: str, escape: Callable[[Any], Any]) -> Chat:
        if layout == "chat":
            messages = escape(_conversation(fields))  # again, since JSON held in a string can hide text in escapes
            inputs, own_texts = _opening(messages), list(map(_whole_text, messages))
        else:
            pair = self._pair(fields) if layout == "pair" else _alpaca_pair(fields, ending="")
            history = _alpaca_history(fields) if layout == "alpaca" else []
            messages, inputs = [*history, *_exchange(pair.prompt, pair.completion)], _opening(history) or pair.inputs
            own_texts = [*map(_whole_text, history), " ".join(pair.inputs), pair.completion]
        # Templates say which columns matter. Only the well-known layouts bring their own system prompt and tools.
        extras = {} if self._format.prompt else fields
        system = as_text(extras.get("system")) or self._format.system
        if system and not any(message["role"] == "system" for message in messages[:1]):
            messages = [{"role": "system", "content": system}, *messages]
            own_texts.insert(0, as_text(extras.get("system")))
        return Chat(inputs, messages, escape(read_tools(extras.get("tools") or extras.get("functions"))), own_texts)


def _whole_text(message: Message) -> str:
    return " ".join([message["content"], *(as_text(call["function"]) for call in message.get("tool_calls", []))])


def _opening(messages: list[Message]) -> list[str]:
    """All before the first trained answer. Every answer is scored, so chats that begin alike must stay together."""
    first_answer = next((i for i, message in enumerate(messages) if i and is_trained(message)), 0)
    return [message["content"] for message in messages[:first_answer]]


def _recognise(fields: Fields) -> str | None:
    if fields.get("messages") is not None or fields.get("conversations") is not None:
        return "chat"
    if "instruction" in fields and "output" in fields:
        return "alpaca"
    if "prompt" in fields and "completion" in fields:
        return "chat" if isinstance(fields["prompt"], list) else "pair"
    return "text" if "text" in fields else None


def _unrecognised(fields: Fields, task: Task | None = None, section: str = "data") -> RowError:
    columns = ", ".join(quoted(name) for name in fields if name != PASSAGE) or "none"
    return RowError(
        f"its columns ({columns}) are no known layout{f' for the task {task!r}' if task else ''}. Name the columns in "
        f'templates, as in {section}.prompt: "{{question}}\\n" and {section}.completion: "{{answer}}", '
        "or for documents set task: text"
    )


def _conversation(fields: Fields) -> list[Message]:
    for name in ("messages", "conversations"):
        if fields.get(name) is not None:
            return read_messages(fields[name])
    context = [{**message, "weight": 0} for message in read_messages(fields["prompt"])]
    return context + read_messages(fields["completion"])


def _alpaca_pair(fields: Fields, ending: str) -> Pair:
    if fields["output"] is None:
        raise RowError("'output' is null. Give the row an answer, or remove it")
    parts = [text for text in (as_text(fields["instruction"]), as_text(fields.get("input"))) if text]
    return Pair(parts, "\n\n".join(parts) + ending if parts else "", as_text(fields["output"]))


def _alpaca_history(fields: Fields) -> list[Message]:
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError("'history' must be a list of [instruction, answer] pairs")
    return [message for question, answer in history for message in _exchange(as_text(question), as_text(answer))]


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
