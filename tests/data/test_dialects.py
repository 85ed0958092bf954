"""Chats as other tools write them, and rows that are no chats to learn from."""

import json

import pytest

from regraft import InputError
from regraft.data.formats import Layout
from regraft.data.rows import RowError, Template
from regraft.models.metadata import PromptFormat
from regraft.redaction import quoting

from tiny import chat

SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOL = {"name": "stock", "description": "Counts", "parameters": SCHEMA}
BARE, ITEM = {"name": "stock", "description": "Counts"}, {"item": "nail"}
CALL = {"name": "stock", "arguments": ITEM}
EXPECTED = [
    ("system", "Brief", "", []),
    ("user", "Nails?", "", []),
    ("assistant", "Looking", "Count", [CALL]),
    ("tool", '{"n": 4}', "", []),
    ("assistant", "Four", "", []),
]


def turns(roles, contents, role="role", content="content"):
    return [
        {role: one} | (text if isinstance(text, dict) else {content: text})
        for one, text in zip(roles.split(), contents, strict=True)
    ]


def typed(kind, key, value):
    return {"type": kind, key: value}


def langchain(wrap):
    extra = {"additional_kwargs": {"reasoning_content": "Count"}, "response_metadata": {}, "invalid_tool_calls": []}
    messages = [
        ("system", {"content": "Brief"}),
        ("human", {"content": "Nails?", "additional_kwargs": {}, "name": None}),
        (
            "ai",
            {
                "content": "Looking",
                "tool_calls": [{"name": "stock", "args": ITEM, "id": "1", "type": "tool_call"}],
                **extra,
            },
        ),
        ("tool", {"content": '{"n": 4}', "tool_call_id": "1", "status": "success"}),
        ("ai", {"content": "Four", "tool_calls": []}),
    ]
    return {"tools": [TOOL], "messages": [wrap(kind, fields) for kind, fields in messages]}


DIALECTS = {
    "OpenAI": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": turns(
            "developer user assistant tool assistant",
            [
                "Brief",
                [typed("text", "text", "Nails?")],
                {
                    "content": "Looking",
                    "reasoning": "Count",
                    "refusal": None,
                    "tool_calls": [{"function": CALL | {"arguments": json.dumps(ITEM)}}],
                },
                '{"n": 4}',
                {"content": None, "refusal": "Four"},
            ],
        ),
    },
    "OpenAI's Responses": {
        "tools": [{"type": "function", **TOOL}],
        "messages": [
            *turns("system user", ["Brief", {"type": "message", "content": [typed("input_text", "text", "Nails?")]}]),
            {"type": "reasoning", "summary": [typed("summary_text", "text", "Count")]},
            {"role": "assistant", "content": [typed("output_text", "text", "Looking")]},
            {"type": "function_call", "call_id": "1", "name": "stock", "arguments": json.dumps(ITEM)},
            {"type": "function_call_output", "call_id": "1", "output": '{"n": 4}'},
            {"role": "assistant", "content": "Four"},
        ],
    },
    "Anthropic": {
        "system": [typed("text", "text", "Brief")],
        "tools": [BARE | {"input_schema": SCHEMA}],
        "messages": turns(
            "user assistant user assistant",
            [
                "Nails?",
                [
                    typed("thinking", "thinking", "Count") | {"signature": "abc"},
                    typed("text", "text", "Looking"),
                    {"type": "tool_use", "id": "1", "name": "stock", "input": ITEM},
                ],
                [{"type": "tool_result", "tool_use_id": "1", "content": [typed("text", "text", '{"n": 4}')]}],
                "Four",
            ],
        ),
    },
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Brief"}]},
        "tools": [
            {
                "functionDeclarations": [
                    BARE | {"parameters": {"type": "OBJECT", "properties": {"item": {"type": "STRING"}}}}
                ]
            }
        ],
        "contents": turns(
            "user model user model",
            [
                [{"text": "Nails?"}],
                [
                    {"text": "Count", "thought": True},
                    {"text": "Looking"},
                    {"functionCall": {"name": "stock", "args": ITEM}},
                ],
                [{"functionResponse": {"name": "stock", "response": {"n": 4}}}],
                [{"text": "Four"}],
            ],
            content="parts",
        ),
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Brief"}],
        "toolConfig": {"tools": [{"toolSpec": BARE | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": turns(
            "user assistant user assistant",
            [
                [{"text": "Nails?"}],
                [
                    {"reasoningContent": {"reasoningText": {"text": "Count"}}},
                    {"text": "Looking"},
                    {"toolUse": {"toolUseId": "1", "name": "stock", "input": ITEM}},
                ],
                [{"toolResult": {"toolUseId": "1", "content": [{"json": {"n": 4}}]}}],
                [{"text": "Four"}],
            ],
        ),
    },
    "LangChain": langchain(lambda kind, fields: {"type": kind, **fields}),
    "LangChain's messages_to_dict": langchain(lambda kind, fields: {"type": kind, "data": fields}),
    "LangChain's dumpd": langchain(
        lambda kind, fields: {
            "lc": 1,
            "type": "constructor",
            "id": ["langchain", f"{kind.title()}Message"],
            "kwargs": fields,
        }
    ),
    "LLaMA-Factory": {
        "tools": json.dumps([TOOL]),
        "messages": [
            turn | {"loss_weight": float(turn["role"] == "assistant")}
            for turn in turns(
                "system user assistant tool assistant",
                [
                    *([typed("text", "value", text)] for text in ("Brief", "Nails?")),
                    [
                        typed("reasoning", "value", "Count"),
                        typed("text", "value", "Looking"),
                        typed("tool_call", "value", json.dumps(CALL)),
                    ],
                    *([typed("text", "value", text)] for text in ('{"n": 4}', "Four")),
                ],
            )
        ],
    },
    "ms-swift": {
        "tools": json.dumps([{"type": "function", "function": TOOL}]),
        "messages": turns(
            "system user assistant tool_call tool_response assistant",
            [
                "Brief",
                "Nails?",
                {"content": "Looking", "thinking": "Count"},
                json.dumps({"name": "stock", "parameters": ITEM}),
                '{"n": 4}',
                "Four",
            ],
        ),
    },
}


def read(fields, **templates):
    return Layout(PromptFormat(task="chat", **templates)).read(fields)


@pytest.mark.parametrize("name", DIALECTS)
def test_every_tools_way_gives_the_same_chat(plan, name):
    sample = read(DIALECTS[name])
    reasoning = ("reasoning_content", "reasoning", "thinking")
    assert [
        (
            one["role"],
            one["content"],
            "".join(one.get(key, "") for key in reasoning),
            [call["function"] for call in one.get("tool_calls", [])],
        )
        for one in sample.messages
    ] == EXPECTED
    assert sample.tools == [{"type": "function", "function": TOOL}]
    warnings = plan([DIALECTS[name]] * 2, data__eval_fraction=0).data.summary.warnings
    assert [one.partition(" (first: ")[::2] for one in warnings if "rows with" in one] == [
        (
            "2 rows with reasoning that the chat template leaves out",
            f"{plan([DIALECTS[name]]).config.data.train} line 1).",
        )
    ]


def answer_with(**fields):
    return {"messages": turns("user assistant user assistant", ["Q", {"content": "Wrong"} | fields, "No", "Right"])}


@pytest.mark.parametrize(
    "mask",
    [
        *(
            {key: off}
            for key, off in [
                ("train", False),
                ("training", False),
                ("loss", False),
                ("loss_scale", 0),
                ("loss_weight", 0.0),
            ]
        ),
        {"content": [typed("text", "text", "Wrong") | {"train": False}]},
        {"train_detail": [{"begin_offset": 0, "end_offset": 4, "train": False}]},
    ],
    ids=str,
)
def test_a_masked_turn_is_context_only(mask):
    assert [one.get("weight", 1) for one in read(answer_with(**mask)).messages] == [1, 0, 1, 1]
    assert [one.get("weight", 1) for one in read(answer_with(train=True)).messages] == [1] * 4


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("Q", "Bad", label=True), "a preference row .*'label'"),
        ({"prompt": "Q", "completion": "Bad", "Label": "FALSE"}, "a preference row .*'label'.*only the good rows"),
        ({"instruction": "Q", "output": "Bad", "kto_tag": False}, "a preference row .*'kto_tag'"),
        (chat("Q", "Old", "Next", chosen={"value": "5"}, rejected={"value": "6"}), "a preference row .*'rejected'"),
        (chat("Q", "Good", rejected_response="Bad"), "a preference row"),
        ({"input": chat("Q"), "preferred_output": [{}], "non_preferred_output": [{}]}, "a preference row"),
        (chat("<image>What?", "A cat", images=["cat.png"]), "has 'images', which would not be read"),
        (chat([{"inlineData": {"data": "AA"}}], "A cat"), "'inlineData'.*takes no video, audio or files"),
        (chat([{"type": "tool_result", "content": [{"type": "image"}]}], "A cat"), "takes no video, audio or files"),
        (answer_with(train_detail=[{"train": False}, {"train": True}]), "trained only in part"),
        (answer_with(loss_scale=0.5), "Use 0"),
        (answer_with(tool_calls=[{"name": "stock", "params": ITEM}]), "has 'params', but no 'arguments'"),
    ],
)
def test_a_row_that_would_teach_something_else_is_refused_by_name(row, message):
    with pytest.raises(RowError, match=message):
        read(row)


def test_templates_may_read_a_preference_row_and_a_later_one_stops_the_run(plan):
    row = {"chosen": chat("Q", "Good")["messages"], "rejected": chat("Q", "Bad")["messages"], "images": ["a.png"]}
    assert read(row, prompt="{chosen.0.content}", completion="{chosen.-1.content}").messages == row["chosen"]
    with pytest.raises(InputError, match="line 2: this is a preference row"):
        plan([chat("Q", "A", images=[], label=None), chat("Q", "Bad", label=False)])


@pytest.mark.parametrize("found", [[{"text": "A hit", "score": 3}], [{"type": "video"}], [{"reasoning": "Why"}]])
def test_a_tools_own_json_stays_whole(found):
    assert read({"messages": turns("user tool assistant", ["Q", found, "A"])}).messages[1]["content"] == json.dumps(
        found
    )


def test_a_column_with_text_that_no_layout_reads_is_reported(plan):
    rows = [chat(f"{n}?", "A", id=f"row{n}", source="web", turns=2) for n in range(9)]
    rows[3] |= {"reasoning": "Hm"}
    rows[4] = {"system": "Outer", "messages": [{"role": "system", "content": "Inner"}, *rows[4]["messages"]]}
    assert [(one.partition(" (")[0], one[-8:]) for one in plan(rows).data.summary.warnings] == [
        ("1 row with text in the column 'reasoning', which is not read", "line 4)."),
        ("1 row with text in the column 'system', which is not read", "line 5)."),
    ]


@pytest.mark.parametrize("cell", ['He said "no"', "a\\b\nc", "é"])
@pytest.mark.parametrize(
    "template",
    [
        '{"a": "<{x}>", "b": {x}, "n": {n}}',
        '{{"a": "<{x}>", "b": {x}, "n": {n}}}',
        'Here: {"a": "<{x}>", "b": {x}, "n": {n}} {x}',
    ],
)
def test_a_json_completion_stays_valid_whatever_a_cell_holds(template, cell):
    written = Template(template, "data.completion", keeps_json_valid=True).render({"x": cell, "n": "3"})
    assert json.loads(written.removeprefix("Here: ").removesuffix(f" {cell}")) == {"a": f"<{cell}>", "b": cell, "n": 3}


@pytest.mark.parametrize("template", ["[{x}]", 'He said "{x}"', '{"a" "{x}"}'])
def test_a_completion_that_is_no_json_gets_its_cell_as_it_is(template):
    assert Template(template, "", keeps_json_valid=True).render({"x": 'a"b'}) == template.replace("{x}", 'a"b')


@pytest.mark.parametrize(
    "extra",
    [{"model_chosen": "gpt-4", "is_preferred": True}, {"video": False, "images": 0}, {"contents": [{"title": "A"}]}],
    ids=str,
)
@pytest.mark.parametrize("row", [chat("Q", "A"), {"instruction": "Q", "output": "A"}], ids=["chat", "alpaca"])
def test_a_column_that_only_sounds_like_another_layouts_changes_nothing(row, extra):
    assert read(row | extra).messages == chat("Q", "A")["messages"]


USE = {"id": "1", "name": "stock"}


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (
            [{"content": [USE | {"type": "tool_use", "input": ITEM}], "tool_calls": [USE | {"args": ITEM}]}],
            [("", 1, 1)],
        ),
        ([{"content": [{"text": "", "functionCall": {"name": "stock", "args": ITEM}}]}], [("", 1, 1)]),
        ([{"content": None, "tool_calls": [{"name": "now", "metadata": {"a": 1}}]}], [("", 1, 1)]),
        ([{"content": [typed("output", "text", "A")], "loss": 0.37, "data": {"content": "B"}}], [("A", 0, 1)]),
        (
            [{"content": "A", "loss": False}, {"role": "tool_call", "content": json.dumps(CALL)}],
            [("A", 0, 0), ("", 1, 1)],
        ),
    ],
)
def test_each_text_and_call_is_read_once_with_its_own_mask(answers, expected):
    messages = read(
        {"messages": [{"role": "user", "content": "Q", "loss": 0.5}, *({"role": "assistant"} | one for one in answers)]}
    ).messages
    assert [(one["content"], len(one.get("tool_calls", [])), one.get("weight", 1)) for one in messages[1:]] == expected


@pytest.mark.parametrize(
    ("template", "cell"),
    [('{"t": [{x}]}', '"a", "b"'), ('{"t": [{x}]}', "1, 2"), ('{"t": "{x}"}', 'a \\"b\\"'), ('d["{x}"]', "\\")],
)
def test_a_cell_that_is_written_for_its_place_stays_as_it_is(template, cell):
    assert Template(template, "", keeps_json_valid=True).render({"x": cell}) == template.replace("{x}", cell)


def test_without_log_text_a_warning_names_no_column_although_check_has_cached_one_that_does(plan):
    rows = [chat(f"{n}?", "A") | {"Private name": "text"} for n in range(9)]
    assert "Private name" in plan(rows).data.summary.warnings[0]
    with quoting(False):
        assert "Private name" not in plan(rows).data.summary.warnings[0]
