"""Reads OpenAI and ShareGPT conversations, and renders them with a chat template.

What a template can do, and how it ends an answer, is found by trying it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from datetime import date
from importlib import resources
from typing import TYPE_CHECKING, Any

from regraft.data.rows import RowError
from regraft.errors import InputError, first_line, suggest
from regraft.redaction import quoted
from regraft.system.encoding import read_text
from regraft.system.folders import user_path

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

Message = dict[str, Any]
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}
# Some templates print today's date. Left alone, they would make unchanged data look new every night.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)
_MARK = "regraftprobe"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": _MARK}
_TOOL = {"name": _MARK, "description": "A tool", "parameters": {"type": "object", "properties": {}, "required": []}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _MARK, "arguments": {"a": 1}}}


def read_messages(value: Any) -> list[Message]:
    turns = _parsed(value, "the conversation")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RowError('the conversation must be a list of messages, such as [{"role": "user", "content": "Hi"}]')
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = _parsed(value, "the tool list") if value else []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("'tools' must be a list of function schemas")
    return [_without_nulls(tool if "function" in tool else {"type": "function", "function": tool}) for tool in tools]


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _message(turn: dict[str, Any], number: int) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = str(message.pop("from", None) or message.get("role", "")).lower()
    content = message.pop("value", message.get("content"))
    if speaker not in _ROLES:
        raise RowError(f"message {number} has the unknown role {quoted(speaker)}. {suggest(speaker, _ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise RowError(f"message {number} has the weight {message['weight']!r}. Use 0 (not trained) or 1")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, None
    if calls:
        message["tool_calls"] = _tool_calls(calls, number)
    elif content is None:
        raise RowError(f"message {number} has no content. Add it, or remove the message")
    return {**message, "role": _ROLES[speaker], "content": _text(content, speaker, number)}


def _text(content: Any, speaker: str, number: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    if _ROLES[speaker] == "tool" or isinstance(content, int | float):
        return json.dumps(content, ensure_ascii=False)
    raise RowError(f"message {number} holds something other than text. Give its content as a string")


def _tool_calls(value: Any, number: int) -> list[dict[str, Any]]:
    calls = _parsed(value, f"the tool call in message {number}")
    return [_tool_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]


def _tool_call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise RowError(f"a tool call in message {number} names no function. Give it 'name' and 'arguments'")
    # Templates serialise the arguments themselves; left as a string they would be quoted twice.
    arguments = _parsed(function.get("arguments") or {}, f"'arguments' in message {number}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parsed(value: Any, what: str) -> Any:
    """Tables, and some data sets, hold JSON inside a string."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
        json.dumps(parsed, ensure_ascii=False).encode()  # refuses half a surrogate pair
    except ValueError as error:
        raise RowError(f"{what} is not valid JSON ({error}). Correct or remove the row") from None
    return parsed


def _without_nulls(schema: Any) -> Any:
    """A list of tools that went through Arrow has each tool's parameters in all the others, as nulls."""
    if isinstance(schema, dict):
        kept = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
        return {key: _without_nulls(value) for key, value in kept.items()}
    return [_without_nulls(item) for item in schema] if isinstance(schema, list) else schema


def built_in(name: str) -> str:
    return resources.files("regraft.data").joinpath("jinja", f"{name}.jinja").read_text(encoding="utf-8")


def read_chat_template(setting: str | None) -> str | None:
    """The source that `data.chat_template` stands for: the word "default", Jinja text, or a file of it."""
    if setting is None or "{" in setting:
        return setting
    if setting == "default":
        return built_in("default")
    try:
        return read_text(user_path(setting))
    except OSError as error:
        raise InputError(
            f"data.chat_template: {first_line(error)}. Name a Jinja file, or write the template."
        ) from None


def with_fixed_date(source: str) -> str:
    return _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), source)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        self.models_own: str | None = tokenizer.get_chat_template() if tokenizer.chat_template else None
        self.source = source or self.models_own or built_in("default")
        self._use(self.source)
        self.end_of_turn_token, self.trailer = self._find_ending()
        self.end_of_turn_id: int | None = tokenizer.get_added_vocab().get(self.end_of_turn_token or "")
        self._shows_system = self._shows_mark([{"role": "system", "content": _MARK}, _QUESTION])
        self.source_with_tools = self._tool_support() + self.source
        self._use(self.source_with_tools)

    def render(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]], *, for_answer: bool) -> str:
        if not self._shows_system and messages[0]["role"] == "system":
            raise RowError("the chat template has no place for a system message. Remove it, or set data.chat_template")
        return self._render(messages, tools, for_answer)

    def _use(self, source: str) -> None:
        self._rendered_source = with_fixed_date(source)

    def _render(self, messages: Sequence[Message], tools: Sequence[Any] = (), for_answer: bool = False) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self._rendered_source,
                add_generation_prompt=for_answer,
                tokenize=False,
                **self._arguments,
            )
        except Exception as error:  # A template can raise anything.
            raise RowError(
                f"the chat template fails: {first_line(error)}. Adapt the data or data.chat_template"
            ) from None
        return str(text)

    def _find_ending(self) -> tuple[str | None, str]:
        """The token that ends an answer, and the text after it, which the model never has to write."""
        try:
            _, found, ending = self._render([_QUESTION, _ANSWER]).rpartition(_MARK)
        except RowError as error:
            raise InputError(f"On a plain question and answer, {error}.") from None
        if not found:
            raise InputError("The chat template leaves out the assistant's messages. Set data.chat_template.")
        tokens = [token for token in self._tokenizer.added_tokens_decoder.values() if token.content.strip()]
        present = [token for token in tokens if token.content in ending]
        if not present:
            return None, ""
        first = min(present, key=lambda token: (not token.special, ending.index(token.content), -len(token.content)))
        return first.content, ending.partition(first.content)[2]

    def _tool_support(self) -> str:
        """Jinja to put before the template, which writes as text whatever it would drop. Other chats are unchanged."""
        lists_tools = self._shows_mark([_QUESTION], [{"type": "function", "function": _TOOL}])
        shows_calls = self._shows_mark([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}])
        return ("" if lists_tools else built_in("tool_list")) + ("" if shows_calls else built_in("tool_calls"))

    def _shows_mark(self, messages: list[Message], tools: Sequence[Any] = ()) -> bool:
        try:
            return _MARK in self._render(messages, tools)
        except RowError:
            return False
