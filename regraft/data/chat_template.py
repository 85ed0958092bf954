"""Renders chats, and finds out by experiment what a chat template can do and how it ends an answer."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from datetime import date
from importlib import resources
from typing import TYPE_CHECKING, Any

from regraft.data.messages import Message
from regraft.data.rows import RowError
from regraft.decoding import read_text
from regraft.errors import InputError, first_line
from regraft.home import user_path

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

# Some templates print today's date. Left alone, they would make unchanged data look new every night.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)

_MARK = "regraftprobe"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": _MARK}
_TOOL = {"name": _MARK, "description": "A tool", "parameters": {"type": "object", "properties": {}, "required": []}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _MARK, "arguments": {"a": 1}}}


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
        self.terminator, self.trailer = self._find_ending()
        self.terminator_id: int | None = tokenizer.get_added_vocab().get(self.terminator or "")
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
