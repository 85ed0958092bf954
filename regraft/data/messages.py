"""Reads a conversation as other tools write it, and gives it in the one form that chat templates take.

That is OpenAI's: a role, a string as content, and perhaps `tool_calls`, reasoning and `weight: 0`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from regraft.data.rows import RowError, as_text
from regraft.errors import suggest
from regraft.models.roles import CALL_ROLES, ROLES
from regraft.redaction import quoted

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""Each template that shows reasoning reads one of these."""
_MASKS = ("weight", "loss_weight", "loss", "loss_scale", "loss_mask", "train", "training")
_PART_KINDS = {
    **dict.fromkeys(["text", "inputtext", "outputtext", "refusal"], "text"),
    **dict.fromkeys(["thinking", "reasoning", "reasoningcontent"], "reasoning"),
    **dict.fromkeys(["tooluse", "toolcall", "functioncall"], "call"),
    **dict.fromkeys(["toolresult", "functionresponse"], "result"),
    **dict.fromkeys(["redactedthinking", "cachepoint"], "nothing"),
    "json": "json",
}
"""By a part's `type`, or where it has none by its key, without letter case and underscores."""
_RESULT_PARTS = ("text", "input_text", "tool_result", "image_url", "input_image")
_MEDIA = re.compile(r"image|video|audio|file|document|inline_?data", re.I)
_TEXT_KEYS = ("text", "value", *REASONING_FIELDS, "reasoningText", "content", "parts", "summary", "refusal")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "id")


def read_messages(value: Any) -> list[Message]:
    turns = parsed(value, "the conversation")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RowError('the conversation must be a list of messages, such as [{"role": "user", "content": "Hi"}]')
    messages: list[Message] = []
    for number, turn in enumerate(map(_unwrapped, turns), 1):
        for message in _messages_in(turn, number):
            if messages and _goes_on(messages[-1], turn, message):
                message = _joined(messages.pop(), message)
            messages.append(message)
    return messages


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def has_content(message: Message) -> bool:
    return bool(message["content"].strip()) or "tool_calls" in message


def reasoning_of(message: Message) -> str:
    return next(filter(None, (text_in(message.get(name)) for name in REASONING_FIELDS)), "")


def text_in(value: Any) -> str:
    """Of a string, a list of parts, or a part, however deep its tool wraps it."""
    if isinstance(value, dict):
        return next(filter(None, (text_in(value.get(key)) for key in _TEXT_KEYS)), "")
    return "".join(map(text_in, value)) if isinstance(value, list) else value if isinstance(value, str) else ""


def parsed(value: Any, what: str) -> Any:
    """Tables, and some data sets, hold JSON inside a string."""
    if not isinstance(value, str):
        return value
    try:
        content = json.loads(value)
        json.dumps(content, ensure_ascii=False).encode()  # refuses half a surrogate pair
    except ValueError as error:
        raise RowError(f"{what} is not valid JSON ({error}). Correct or remove the row") from None
    return content


def _unwrapped(turn: Message) -> Message:
    """LangChain wraps a message in `data` or `kwargs`, and keeps the provider's own fields apart."""
    inner = turn.get("kwargs", turn.get("data"))
    if isinstance(inner, dict) and "content" in inner and not turn.keys() & {"role", "from"}:
        class_name = as_text(turn["id"][-1]) if isinstance(turn.get("id"), list) and turn["id"] else ""
        turn = {"type": class_name.removesuffix("Message") or turn.get("type"), **inner}
    fields = _without_none(turn)
    own = fields.pop("additional_kwargs", None)
    return _without_none(own) | {k: v for k, v in fields.items() if v != []} if isinstance(own, dict) else fields


def _speaker(turn: Message) -> str:
    """Gemini leaves out the user's role. LangChain and OpenAI's Responses API say it in `type`."""
    stated = turn.get("from") or turn.get("role") or turn.get("type") or ("user" if "parts" in turn else "")
    return str(stated).strip().lower()


def _messages_in(turn: Message, number: int) -> Iterator[Message]:
    """One, unless it holds tool results, each of which is a message."""
    speaker = _speaker(turn)
    if speaker not in ROLES:
        raise RowError(f"message {number} has the unknown role {quoted(speaker)}. {suggest(speaker, ROLES)}")
    message = {key: value for key, value in turn.items() if key not in ("from", "train_detail", *_MASKS)}
    parts = _sorted_parts(_take_parts(message, speaker, number), number)
    yield from map(_result, parts["result"])
    if parts["result"] and not (parts["text"] or parts["call"]):
        return
    message |= {"role": ROLES[speaker], "content": "".join(map(text_in, parts["text"]))}
    if parts["call"]:
        calls = [call for part in parts["call"] for call in _tool_calls(part, number)]
        # LangChain lists a call again beside the provider's own part for it.
        message["tool_calls"] = [call for n, call in enumerate(calls) if "id" not in call or call not in calls[:n]]
    if reasoning := "".join(map(text_in, parts["reasoning"])):
        message[REASONING_FIELDS[0]] = reasoning
    if message["role"] == "assistant" and _is_masked(turn, [*parts["text"], *parts["reasoning"]], number):
        message["weight"] = 0
    yield message


def _take_parts(message: Message, speaker: str, number: int) -> list[Any]:
    """Removes from the message whatever holds its content, and gives that as parts."""
    content = _take(message, "value", "content", "parts")
    calls = _take(message, "tool_calls", "function_call") or None
    if speaker == "function_call_output":
        return [{"tool_result": message | {"content": message.get("output")}}]
    if speaker in CALL_ROLES:
        calls, content = content or {key: message.pop(key) for key in list(message)}, None
    if speaker == "reasoning":
        return [{"reasoning": content or message.pop("summary", "")}]
    if content is None and calls is None and (content := message.pop("refusal", None)) is None:
        raise RowError(f"message {number} has no content. Add it, or remove the message")
    is_a_result = ROLES[speaker] == "tool" and not _are_parts(content)
    if content is None or isinstance(content, str | int | float) or is_a_result:
        content = [as_text(content)]
    return [*(content if isinstance(content, list) else [content]), *([{"tool_call": calls}] if calls else [])]


def _sorted_parts(parts: list[Any], number: int) -> Mapping[str, list[Any]]:
    by_kind = defaultdict(list)
    for part in (one for given in parts for one in _single_parts(given)):
        kind, body = _kind_and_body(part)
        if kind is None:
            raise _unreadable(part, number)
        if kind == "result" and isinstance(body, dict) and isinstance(inner := body.get("content"), list):
            body = body | {"content": "".join(map(text_in, _sorted_parts(inner, number)["text"]))}
        by_kind["text" if kind == "json" else kind].append(as_text(body) if kind == "json" else body)
    return by_kind


def _single_parts(part: Any) -> list[Any]:
    """A part without a `type` may hold several things, as when Gemini writes an empty text beside a call."""
    if not isinstance(part, dict) or part.get("type") is not None:
        return [part]
    keys = [key for key in _without_none(part) if _kind_of(key) or _MEDIA.search(key)]
    return [{name: part[name] for name in part if name == key or name not in keys} for key in keys] or [part]


def _kind_and_body(part: Any) -> tuple[str | None, Any]:
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else None, part
    part = _without_none(part)
    key = next((key for key in part if _kind_of(key)), None)
    is_media = bool(_MEDIA.search(str(part.get("type", ""))))
    kind = _kind_of(part.get("type", key)) or ("text" if isinstance(part.get("text"), str) and not is_media else None)
    if kind == "text":
        has_text = any(isinstance(part.get(name), str) for name in _TEXT_KEYS)
        return ("reasoning" if part.get("thought") else "text") if has_text else None, part
    if kind == "reasoning":
        return kind, part if "type" in part else part[key]
    return kind, part[key] if key else part.get("value", part)


def _kind_of(name: Any) -> str | None:
    return _PART_KINDS.get(str(name).lower().replace("_", ""))


def _are_parts(content: Any) -> bool:
    """A tool may also answer with any JSON."""
    parts = (
        [_without_none(part) if isinstance(part, dict) else {} for part in content]
        if isinstance(content, list)
        else [{}]
    )
    return all(
        part.get("type") in _RESULT_PARTS or list(part) == ["text"] or _kind_and_body(part)[0] == "result"
        for part in parts
    )


def _unreadable(part: Any, number: int) -> RowError:
    names = [str(part.get("type", "")), *_without_none(part)] if isinstance(part, dict) else []
    if media := next(filter(_MEDIA.search, names), None):
        return RowError(
            f"message {number} holds something other than text ({quoted(media)}). regraft takes no video, audio or "
            "files, and gives images only to a model that writes text. Remove such rows"
        )
    return RowError(f"message {number} holds something other than text. Give its content as a string")


def _is_masked(turn: Message, parts: list[Any], number: int) -> bool:
    whole = _mask_of(turn, number)
    pieces = turn.get("train_detail") if isinstance(turn.get("train_detail"), list) else parts
    masks = {whole if (own := _mask_of(piece, number)) is None else own for piece in pieces or ()}
    if True in masks and len(masks) > 1:
        raise RowError(f"message {number} is trained only in part, and regraft trains whole turns. Mark the whole turn")
    return bool(whole) if not masks else True in masks


def _mask_of(piece: Any, number: int) -> bool | None:
    """True for what is marked as not to be trained."""
    marks = {key: piece[key] for key in _MASKS if piece.get(key) is not None} if isinstance(piece, dict) else {}
    if isinstance(marks.get("loss"), float):  # ms-swift's is true or false. This one was measured.
        del marks["loss"]
    for key, value in marks.items():
        if value not in (0, 1):
            raise RowError(f"message {number} has the {key} {quoted(as_text(value))}. Use 0 (not trained) or 1")
    return not all(marks.values()) if marks else None


def _tool_calls(value: Any, number: int) -> list[dict[str, Any]]:
    calls = parsed(value, f"the tool call in message {number}")
    return [_tool_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]


def _tool_call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise RowError(f"a tool call in message {number} names no function. Give it 'name' and 'arguments'")
    given = _first(function, _ARGUMENT_KEYS)
    others = [key for key, value in function.items() if value and re.search(r"arg|param|input", key, re.I)]
    if others and not any(key in function for key in _ARGUMENT_KEYS):
        raise RowError(f"a tool call in message {number} has {quoted(others[0])}, but no 'arguments'. Rename it")
    # Templates serialise the arguments themselves; left as a string they would be quoted twice.
    arguments = parsed(given or {}, f"'arguments' in message {number}")
    identity = _without_none({"id": _first(call, _CALL_ID_KEYS)})
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _result(body: Any) -> Message:
    fields = body if isinstance(body, dict) else {"content": body}
    content = next((fields[key] for key in ("content", "response", "output") if key in fields), None)
    known = {"tool_call_id": _first(fields, _CALL_ID_KEYS), "name": fields.get("name")}
    return {"role": "tool", **_without_none(known), "content": as_text(content)}


def _goes_on(earlier: Message, turn: Message, message: Message) -> bool:
    """ms-swift and OpenAI's Responses API write an answer's reasoning, text and calls as messages of their own."""
    is_a_loose_call = _speaker(turn) == "tool_call" or turn.get("type") == "function_call"
    only_reasons = bool(reasoning_of(earlier)) and not (has_content(earlier) or reasoning_of(message))
    are_alike = earlier["role"] == message["role"] == "assistant" and is_trained(earlier) == is_trained(message)
    return are_alike and (is_a_loose_call or only_reasons)


def _joined(earlier: Message, later: Message) -> Message:
    calls = [*earlier.get("tool_calls", []), *later.get("tool_calls", [])]
    return (
        later | earlier | {"content": earlier["content"] + later["content"]} | ({"tool_calls": calls} if calls else {})
    )


def _take(message: Message, *keys: str) -> Any:
    values = [message.pop(key) for key in keys if key in message]
    return next(filter(None, values), values[0] if values else None)


def _first(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next(filter(None, map(fields.get, keys)), None)


def _without_none(fields: Mapping[str, Any]) -> Message:
    return {key: value for key, value in fields.items() if value is not None}
