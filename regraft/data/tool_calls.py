"""Reads the tool calls in a model's answer. How they are spelt is found by trying the chat template."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from regraft.data.chat import QUESTION, tool_named
from regraft.data.formats import Chat
from regraft.data.messages import Message
from regraft.data.rows import RowError
from regraft.data.tool_schemas import Tool
from regraft.data.turns import Turns

ToolCall = tuple[str, dict[str, Any]]
"""A function's name, and its arguments."""
_NAME, _FIRST, _SECOND, _WORD = "regraftname", "regraftfirst", "regraftsecond", "regraftword"
_ID = "123456789"
_NUMBERS = {_FIRST: 7771, _SECOND: 7772}


class CallFormat:
    """A call has its name, and then its arguments: as a JSON object, or one by one between fixed marks."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        lead = self._written({"role": "assistant", "content": _WORD}).partition(_WORD)[0]
        before, *between, arguments = self._spelt(_NUMBERS).removeprefix(lead).split(_NAME)
        self.opening = next(iter(before.split()), "")
        """What the first call begins with."""
        self._before_name, self._between_names = _squeezed(before), "".join(between)
        self._read_arguments = (
            _JsonArguments(arguments)
            if re.search(rf'"{_FIRST}": ?7771', arguments)
            else _MarkedArguments(arguments, self._spelt(_NUMBERS | {_FIRST: _WORD}))
        )

    @classmethod
    def of(cls, turns: Turns) -> "CallFormat | None":
        """None unless it reads back what the template writes."""
        arguments = {_FIRST: "a b, c", _SECOND: 2}
        with suppress(RowError, ValueError):
            text = (found := cls(turns))._spelt(arguments)
            if found.opening and found.read(text[text.index(found.opening) :], [tool_named(_NAME)]) == [
                (_NAME, arguments)
            ]:
                return found
        return None

    def read(self, text: str, tools: list[Tool]) -> list[ToolCall]:
        """From the opening on. Empty if any call is malformed or unknown, so that the client sees what was written."""
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        names = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, schemas))})(?![\w-])")
        if not (found := names.search(text)) or _squeezed(text[: found.start()]) != self._before_name:
            return []
        calls, place = [], 0
        with suppress(ValueError, RecursionError):
            while found := names.search(text, place):
                again = self._between_names and self._between_names + found[0]  # Some formats have the name twice.
                start = text.index(again, found.end()) + len(again)
                arguments, place = self._read_arguments(text, start, schemas[found[0]].get("properties") or {})
                calls.append((found[0], arguments))
            return [] if self.opening.startswith("<") and self.opening in text[place:] else calls
        return []

    def _spelt(self, arguments: dict[str, Any]) -> str:
        call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        return self._written({"role": "assistant", "content": "", "tool_calls": [call]})

    def _written(self, answer: Message) -> str:
        (turn,) = self._turns.of(Chat([], [QUESTION, answer], [tool_named(_NAME)], []))
        return turn.answer.removesuffix(turn.end)


class _JsonArguments:
    def __init__(self, spelt: str) -> None:
        """A call's id differs each time, and models confuse the two usual names of the arguments."""
        usual = re.escape(_squeezed(spelt.partition("{")[0])).replace(_ID, r"\w+")
        self._lead = re.compile(re.sub("arguments|parameters", "(arguments|parameters)", usual))

    def __call__(self, text: str, place: int, properties: dict[str, Any]) -> tuple[dict[str, Any], int]:
        start = text.index("{", place)
        if not self._lead.fullmatch(_squeezed(text[place:start])):
            raise ValueError("The name is not followed by its arguments.")
        return json.JSONDecoder().raw_decode(text, start)


class _MarkedArguments:
    """As in <parameter=city>Rome</parameter>, or f(city="Rome"). A string may have marks of its own."""

    def __init__(self, of_numbers: str, of_a_word: str) -> None:
        first, after_key, between, _, last = re.split(f"{_FIRST}|{_SECOND}|7771|7772", of_numbers)
        opens, _, after = of_a_word.partition(_FIRST)[2].partition(_WORD)
        closes, self._marks_strings = after.partition(_SECOND)[0].removesuffix(between), opens != after_key
        end = re.match(r"\s*(<[^<>]*>|.?)", last)  # What follows that may differ when another call comes.
        first, after_key, between, opens, closes = map(re.escape, (first, after_key, between, opens, closes))
        ending = rf"(?={between}[\w.-]+({after_key}|{opens})|{re.escape(end[0] if end else '')})"
        string = rf"{opens}(?P<string>.*?){closes}|" * self._marks_strings
        pair = rf"(?P<key>[\w.-]+)({string}{after_key}(?P<value>.*?)){ending}"
        self._first, self._later = re.compile(first + pair, re.S), re.compile(between + pair, re.S)
        self._begins = re.compile(rf"{first}\w")

    def __call__(self, text: str, place: int, properties: dict[str, Any]) -> tuple[dict[str, Any], int]:
        arguments, pair = {}, self._first.match(text, place)
        if not pair and self._begins.match(text, place):
            raise ValueError("An argument does not end.")
        while pair:
            arguments[pair["key"]] = self._typed(pair, properties.get(pair["key"]))
            pair = self._later.match(text, place := pair.end())
        return arguments, place

    def _typed(self, pair: re.Match[str], schema: Any) -> Any:
        if self._marks_strings and pair["string"] is not None:
            return pair["string"]
        if not (isinstance(schema, dict) and schema.get("type") == "string"):
            for read in (json.loads, ast.literal_eval):
                with suppress(ValueError, SyntaxError, TypeError):
                    return json.loads(json.dumps(read(pair["value"])))
        return pair["value"]


def _squeezed(text: str) -> str:
    return "".join(text.split())
