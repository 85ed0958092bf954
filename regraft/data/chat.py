"""A model's chat template: renders messages with it, and extends it where it cannot show them.

What a template can do is found by trying it, never from a model's name.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date
from importlib import resources
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from regraft.data.messages import REASONING_FIELDS, Message, reasoning_of
from regraft.data.rows import RowError
from regraft.data.tool_schemas import Tool
from regraft.errors import InputError, first_line
from regraft.images.marks import as_parts, keys_in
from regraft.system.encoding import read_text
from regraft.system.folders import user_path

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

# Some templates print today's date. Left alone, they would make unchanged data look new every night.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)
MARK = "regraftprobe"
QUESTION: Message = {"role": "user", "content": "Hello"}
ANSWER: Message = {"role": "assistant", "content": MARK}
RESULT: Message = {"role": "tool", "tool_call_id": "123456789", "content": "Done"}


def tool_named(name: str) -> Tool:
    parameters = {"type": "object", "properties": {}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


def calling(name: str = MARK, argument: Any = 1, call_id: str = "123456789") -> Message:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"a": argument}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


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
    def __init__(
        self, tokenizer: Tokenizer, source: str | None, arguments: dict[str, Any], has_images: bool = False
    ) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        self.models_own: str | None = tokenizer.get_chat_template() if tokenizer.chat_template else None
        self.source = self._taking_strings(source or self.models_own or built_in("default"))
        if has_images and built_in("text_parts") not in self.source:
            # Some write a string otherwise than a list of parts, which is what such a model has learnt.
            self.source = built_in("text_parts") + self.source
        self._use(self.source)
        self._shows_system = self._shows_mark([{"role": "system", "content": MARK}, QUESTION])
        self._extensions = self._find_extensions()
        self._use(self.source_with(self._extensions))
        self._call_ids = self._find_call_ids()
        reasoned = calling() | dict.fromkeys(["content", *REASONING_FIELDS], "Well")
        self._takes_reasoning_text_and_call = self._shows_mark([QUESTION, reasoned])

    def source_with(self, extensions: Collection[str]) -> str:
        return "".join(built_in(name) for name in self._extensions if name in extensions) + self.source

    def extensions_for(self, messages: Sequence[Message]) -> frozenset[str]:
        """Those that a chat with tools needs. A model is saved with only these, since they are part of its name."""
        roles = pairwise(message["role"] for message in messages)
        has_results_to_join = any(role == "tool" and following != "assistant" for role, following in roles)
        return frozenset(name for name in self._extensions if has_results_to_join or name != "joined_results")

    def adapted(self, messages: list[Message]) -> list[Message]:
        """With their calls' ids as this template takes them."""
        if not self._shows_system and messages and messages[0]["role"] == "system":
            raise RowError("the chat template has no place for a system message. Remove it, or set data.chat_template")
        return _with_ids(messages, self._call_ids) if self._call_ids else messages

    def with_reasoning(self, message: Message, reasoning: str | None = None) -> Message:
        """Its own or the given one, in every field that a template may read."""
        text = reasoning_of(message) if reasoning is None else reasoning
        if not (text or reasoning_of(message)):
            return message
        has_place = self._takes_reasoning_text_and_call or not (message["content"] and "tool_calls" in message)
        without = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        return without | dict.fromkeys(REASONING_FIELDS, text) if text and has_place else without

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        arguments: Mapping[str, Any] | None = None,
        *,
        for_answer: bool = False,
    ) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                list(map(_with_image_parts, messages)),
                tools=list[Any](tools) or None,
                chat_template=self._rendered_source,
                add_generation_prompt=for_answer,
                tokenize=False,
                **{**self._arguments, **(arguments or {})},
            )
        except Exception as error:  # A template can raise anything.
            raise RowError(
                f"the chat template fails: {first_line(error)}. Adapt the data or data.chat_template"
            ) from None
        return str(text)

    def tried(self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, for_answer: bool = False) -> str:
        """Empty if the template refuses them."""
        with suppress(RowError):
            return self.render(messages, tools, for_answer=for_answer)
        return ""

    def _use(self, source: str) -> None:
        self._rendered_source = with_fixed_date(source)

    def _taking_strings(self, source: str) -> str:
        """The templates of some multimodal models read only lists of parts, and write nothing for a string."""
        for candidate in (source, built_in("text_parts") + source):
            self._use(candidate)
            if self._shows_mark([{"role": "user", "content": MARK}]):
                return candidate
        return source

    def _find_extensions(self) -> list[str]:
        """Jinja to put before the template, which writes as text whatever it would drop. Other chats are unchanged."""
        shown = {
            "tool_list" if self._shows_system else "tool_list_in_question": self._shows_mark(
                [QUESTION], [tool_named(MARK)]
            ),
            "tool_calls": self._shows_mark([QUESTION, calling()]),
        }
        needed = [name for name, is_shown in shown.items() if not is_shown]
        source = "".join(map(built_in, needed)) + self.source
        self._use(source)
        must_alternate = built_in("tool_calls") in source and not self.tried([QUESTION, calling(), RESULT, RESULT])
        return ["joined_results"] * must_alternate + needed

    def _find_call_ids(self) -> re.Pattern[str] | None:
        """What the template demands of them, if anything."""
        if not self.tried([QUESTION, calling(call_id="call_1")]):
            return re.compile(r"[A-Za-z0-9]{9}")
        return None if self.tried([QUESTION, calling(), {"role": "tool", "content": "Done"}]) else re.compile(r".+")

    def _shows_mark(self, messages: list[Message], tools: Sequence[Tool] = ()) -> bool:
        return MARK in self.tried(messages, tools)


def _with_image_parts(message: Message) -> Message:
    return message | {"content": as_parts(message["content"])} if keys_in(message["content"]) else message


def _with_ids(messages: list[Message], allowed: re.Pattern[str]) -> list[Message]:
    """Each call and result gets an id of that form. A result without one answers the oldest open call."""
    adapted, waiting, count = [], list[tuple[Any, str]](), 0
    for message in messages:
        if "tool_calls" in message:
            given = [call.get("id") for call in message["tool_calls"]]
            waiting = [(one, _call_id(one, allowed, count := count + 1)) for one in given]
            calls = [call | {"id": new} for call, (_, new) in zip(message["tool_calls"], waiting, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            place = next((n for n, (one, _) in enumerate(waiting) if one == message.get("tool_call_id")), 0)
            message = message | {"tool_call_id": waiting.pop(place)[1]}
        adapted.append(message)
    return adapted


def _call_id(given: Any, allowed: re.Pattern[str], number: int) -> str:
    return given if isinstance(given, str) and allowed.fullmatch(given) else f"call{number:05}"
