"""What a chat template writes for tool calls is read back."""

import pytest

from regraft.data.chat import QUESTION, ChatTemplate
from regraft.data.formats import Chat
from regraft.data.tool_calls import CallFormat
from regraft.data.turns import Turns

from templates import WITH_A_TWIN, tokenizer_for
from tiny import byte_tokenizer

KINDS = {"city": "string", "zip": "string", "days": "integer", "exact": "boolean", "hours": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "x"} for name, kind in KINDS.items()},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool", "parameters": PARAMETERS | {"required": []}},
    }
    for name in ("get", "get_weather", "now")
]
CALLS = [
    ("get_weather", {"city": "Köln, or get (near)", "days": 3, "exact": True, "hours": [1, 2], "zip": "50667"}),
    ("now", {}),
]


def written(turns, calls):
    listed = [{"id": "123456789", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    (turn,) = turns.of(Chat([], [QUESTION, {"role": "assistant", "content": "", "tool_calls": listed}], TOOLS, []))
    return turn.answer.removesuffix(turn.end)


@pytest.mark.parametrize("name", WITH_A_TWIN)
def test_calls_are_read_as_a_real_template_writes_them(name):
    turns = Turns(ChatTemplate(tokenizer_for(name), None, {}), tokenizer_for(name))
    call_format = CallFormat.of(turns)
    takes_one_call = name.startswith(("llama3_", "gptoss"))
    for calls in (CALLS[:1], CALLS[1:], *[CALLS] * (not takes_one_call)):
        text = written(turns, calls)
        assert call_format.read(text[text.index(call_format.opening) :], TOOLS) == calls, text


def test_a_malformed_or_unknown_call_is_none():
    call_format = CallFormat.of(Turns(ChatTemplate(byte_tokenizer(), None, {}), byte_tokenizer()))
    assert call_format.read('<tool_call>\n{"name": "now", "arguments": {}}', TOOLS) == [("now", {})]
    good, other = (f'{{"name": "{name}", "arguments": {{}}}}' for name in ("now", "other"))
    pairs = [(other, good), (good, other), ('{"name": "now"}', good)]
    for text in ('{"name": "now", "arguments": {"a": ', other, *map("\n</tool_call>\n<tool_call>\n".join, pairs)):
        assert call_format.read(f"<tool_call>\n{text}", TOOLS) == []
