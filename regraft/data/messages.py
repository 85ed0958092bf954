"""Brings OpenAI and ShareGPT conversations into the form that chat templates expect."""

import json
from typing import Any

from regraft.data.rows import RowError
from regraft.errors import suggest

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
        raise RowError(f"message {number} has the unknown role '{speaker}'. {suggest(speaker, _ROLES)}")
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
