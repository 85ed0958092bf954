"""`regraft init` chooses the columns that a person would, and says so."""

import json
import logging
from pathlib import Path

import pytest

from tiny import chat, write_jsonl

CELLS = {
    "text": lambda n: f"A customer's message, number {n}",
    "short": lambda n: f"Claim {n}",
    "label": lambda n: ["card", "fee", "pin"][n % 3],
    "number": lambda n: n % 3,
    "zone": lambda n: ["Pacific", "Eastern"][n // 3 % 2],
    "uuid": lambda n: f"{n:08x}-aaaa-bbbb-cccc-dddddddddddddddddddddddddddddddddd",
    "day": lambda n: f"2026-01-0{n % 2 + 1}",
    "stamp": lambda n: f"Mon, {n + 1} Feb 2026 10:00:00 +0000",
    "link": lambda n: f"https://example.org/a/very/long/address/that/is/longer/than/any/text/{n}",
    "sum": lambda n: str(n * 17),
    "sparse": lambda n: "gold" * (n % 9 == 0),
    "squad": lambda n: {"text": [f"Place {n}"] * (1 + n % 2), "answer_start": [n] * (1 + n % 2)},
    "squad in a cell": lambda n: json.dumps(CELLS["squad"](n)),
    "task": lambda n: {"text": CELLS["text"](n)},
    "choices": lambda n: [
        {
            "id": n,
            "completed_by": n % 2,
            "result": [{"value": {"choices": [CELLS["label"](n)]}, "from_name": "topic", "type": "choices"}],
        }
    ],
    "fields": lambda n: json.dumps({"city": f"Town {n}", "category": "ab"[n % 2]}),
    "tags": lambda n: ["card", "fee", "pin"][: 1 + n % 3],
    "options": lambda n: [f"Option {n}", f"Another {n}", f"A third {n}"][: 2 + (n == 5)],
    "two languages": lambda n: {"de": f"Satz {n}", "en": f"The sentence {n}"},
}


def table(**columns):
    return write_jsonl(
        Path("rows.jsonl"), [{name: CELLS[kind](n) for name, kind in columns.items()} for n in range(24)]
    )


@pytest.mark.parametrize(
    ("columns", "inputs", "target"),
    [
        (
            {"airline_sentiment": "label", "airline_sentiment_gold": "sparse", "text": "text", "user_timezone": "zone"},
            ["text"],
            "airline_sentiment",
        ),
        ({"team": "label", "complaint": "text", "country": "zone"}, ["complaint"], "team"),
        ({"text": "text", "label": "number", "label_text": "label"}, ["text"], "label_text"),
        ({"premise": "text", "hypothesis": "short", "label": "number"}, ["premise", "hypothesis"], "label"),
        (
            {"question1": "short", "question2": "text", "is_duplicate": "number"},
            ["question1", "question2"],
            "is_duplicate",
        ),
        (
            {"claim": "short", "evidence": "text", "verdict": "label", "explanation": "text"},
            ["claim", "evidence"],
            "verdict",
        ),
        ({"subject": "short", "body": "text", "queue": "label"}, ["subject", "body"], "queue"),
        (
            {"key": "uuid", "opened": "stamp", "page": "link", "says": "short", "team": "label", "closed": "day"},
            ["says"],
            "team",
        ),
        ({"problem": "text", "answer": "sum"}, ["problem"], "answer"),
        ({"question": "short", "context": "text", "answers": "squad"}, ["context", "question"], "answers.text.0"),
        ({"question": "short", "answers": "squad in a cell"}, ["question"], "answers.text.0"),
        (
            {"id": "sum", "annotations": "choices", "data": "task"},
            ["data.text"],
            "annotations.0.result.0.value.choices.0",
        ),
        ({"text": "text", "output": "fields"}, ["text"], "output"),
        ({"source": "short", "target": "text"}, ["source"], "target"),
        ({"text": "text", "labels": "tags"}, ["text"], "labels"),
        ({"question": "text", **dict.fromkeys("ABCD", "short"), "answer": "label"}, ["question", *"ABCD"], "answer"),
        (
            {"question": "text", "choices": "options", "answer": "number"},
            ["question", "choices.0", "choices.1", "choices.2?"],
            "answer",
        ),
        ({"Class Index": "number", "Title": "short", "Description": "text"}, ["Title", "Description"], "Class Index"),
        ({"message": "text", "contact_preferred": "zone", "label": "label"}, ["message"], "label"),
        ({"translation": "two languages"}, ["translation.de"], "translation.en"),
    ],
)
def test_the_choice_is_a_persons_and_the_config_reads_it(regraft, plan, base, columns, inputs, target):
    written = regraft("init", table(**columns), "--base", base)
    assert (written["columns"]["inputs"], written["columns"]["target"]) == (inputs, target)
    data = written["config"]["data"]
    assert data["prompt"] == "\n\n".join(f"{{{name}}}" for name in inputs) + "\n"
    counts = plan(
        data__train="rows.jsonl", data__eval=None, data__prompt=data["prompt"], data__completion=data["completion"]
    ).data.summary.counts
    assert counts.train_rows + counts.eval_rows == 24


def test_it_names_the_rivals_and_takes_another_choice(regraft, caplog):
    data = table(sentiment="label", text="text", signature="short", user_timezone="zone")
    with caplog.at_level(logging.INFO, "regraft"):
        regraft("init", data, "--input=text")
    assert "given 'text', and learns to answer with 'sentiment'" in caplog.text
    assert "could also be given 'signature'" in caplog.text
    assert "could also be 'signature', 'user_timezone'. Choose with --target" in caplog.text
    chosen = regraft("init", data, "--out=b.yaml", "--input", "Signature", "--input=text", "--target=user_timezone")[
        "config"
    ]["data"]
    assert (chosen["prompt"], chosen["completion"]) == (["{signature}", "{text}"], "{user_timezone}")
    assert "Did you mean 'sentiment'" in regraft("init", data, "--out=c.yaml", "--target=sentimnt", status=2)
    assert "both --input and --target" in regraft(
        "init", data, "--out=c.yaml", "--target=text", "--input=text", status=2
    )


QUESTIONS = [{"question": "Where?", "answers": [{"text": "Oslo"}]}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"version": "v2", "data": [{"paragraphs": [{"context": "Oslo", "qas": QUESTIONS}]}]}],
            "in the list 'data.0.paragraphs.0.qas'",
        ),
        ([{"count": 2, "rows": [{"text": "A", "label": "b"}] * 2}], "in the list 'rows'"),
        ([chat("Q", "A"), {"prompt": "Q", "chosen": "Good", "rejected": "Bad"}], "line 2: this is a preference row"),
        ([{"prompt": "Q", "chosen": "Good", "rejected": "Bad"}, chat("Q", "A")], "line 2: it has no 'rejected' answer"),
        ([{"dialog": chat("Q", "A")["messages"]}], "Rename it to 'messages'"),
        ([{"image": "a.png", "caption": "A cat"}], "the image 'a.png' does not exist"),
    ],
)
def test_what_it_cannot_use_is_refused_with_the_cause(regraft, rows, message):
    assert message in regraft("init", write_jsonl(Path("rows.jsonl"), rows), status=2)
    assert not Path("rows.yaml").exists()


def test_the_good_answers_of_a_preference_file_can_be_asked_for(regraft):
    data = write_jsonl(
        Path("rows.jsonl"), [{"prompt": f"Q {n}", "chosen": f"Good {n}", "rejected": f"Bad {n}"} for n in range(9)]
    )
    chosen = regraft("init", data, "--target=chosen")["config"]["data"]
    assert (chosen["prompt"], chosen["completion"]) == ("{prompt}\n", "{chosen}")


def test_rows_without_an_answer_are_dropped_and_further_answers_are_mentioned(regraft, base, caplog):
    rows = [{"question": f"Where is {n}?", "answers": {"text": [f"Place {n}"] * (n % 3)}} for n in range(24)]
    written = regraft("init", write_jsonl(Path("rows.jsonl"), rows), "--base", base)
    assert (written["columns"]["target"], "first item of 'answers.text'" in caplog.text) == ("answers.text.0", True)
    assert regraft("check", written["config_file"])["data"]["dropped_rows"] == 8
