"""What has changed between two exports, and which rows stay held out."""

import random
from datetime import date, timedelta
from pathlib import Path

import pytest

from regraft import InputError
from regraft.config.schema.training import DataConfig
from regraft.data.changes import Difference, untrained_labels
from regraft.data.rows import normalised
from regraft.data.snapshot import Snapshot, remembered_sides
from regraft.data.sources import DataFiles
from regraft.redaction import quoting

from exports import relabelled, tickets, tonight
from tiny import chat

NO_TEMPLATES = {"data__prompt": None, "data__completion": None}


def changes(before, now, settings=None, **new_settings):
    settings = settings or {}
    return Difference(tonight(before, **settings).snapshot, tonight(now, **settings | new_settings).snapshot).changes(
        None
    )


def counts(found):
    return found.added, found.removed, found.relabelled


@pytest.mark.parametrize("seed", range(6))
def test_the_counts_are_those_of_a_comparison_of_dictionaries(seed):
    chance, rows = random.Random(seed), tickets(120)
    before = chance.sample(rows, 80)
    now = [row | {"label": chance.choice(["new", row["label"], row["label"]])} for row in chance.sample(rows, 70)]
    old, new = ({row["id"]: row["label"] for row in own} for own in (before, now))
    found = changes(before, now, {"data__id": "id"} if seed % 2 else {})
    assert counts(found) == (
        len(new.keys() - old),
        len(old.keys() - new),
        sum(old.get(n, new[n]) != new[n] for n in new),
    )
    assert (found.new_labels, found.label_shares[0].label) == (["new"], "new")
    assert found.label_shares[0].now == list(new.values()).count("new") / 70
    assert sum(one.rows for one in found.relabellings) == found.relabelled


REWORDINGS = {
    "another template": (dict, {"data__prompt": "Ticket: {text}\nTeam:", "data__completion": " it is {label}"}),
    "lower case": (lambda row: row | {"text": row["text"].lower()}, {}),
    "no final mark": (lambda row: row | {"text": row["text"].rstrip("?")}, {}),
    "an unused column": (lambda row: row | {"exported_at": "today"}, {}),
    "a column more in the prompt": (lambda row: row | {"channel": "mail"}, {"data__prompt": "{channel}: {text}\n"}),
    "a renamed column": (lambda row: {"body": row["text"], "label": row["label"]}, {"data__prompt": "{body}\n"}),
    "another column in its place": (dict, {"data__prompt": "{id}\n"}),
    "a known layout": (lambda row: {"prompt": row["text"] + "\n", "completion": row["label"]}, NO_TEMPLATES),
    "chats": (lambda row: chat(row["text"], row["label"], "thanks", "welcome"), NO_TEMPLATES),
}


@pytest.mark.parametrize(("reword", "settings"), REWORDINGS.values(), ids=REWORDINGS)
def test_rewording_is_no_change_and_old_rows_keep_their_sides_while_new_ones_go_by_their_hashes(reword, settings):
    before, now = tonight(tickets(200)).snapshot, tonight(list(map(reword, tickets(300))), **settings).snapshot
    assert counts(Difference(before, now).changes(None)) == (100, 0, 0)
    assert remembered_sides(now, [before]).tolist() == [*before.held_out, *now.held_out[200:]]


def test_another_eval_fraction_is_a_new_split():
    before, now = tonight(tickets(100)).snapshot, tonight(tickets(100), data__eval_fraction=0.5).snapshot
    assert remembered_sides(now, [before]).tolist() == now.held_out.tolist() != before.held_out.tolist()


def test_an_id_follows_a_row_whose_text_is_edited():
    edited = [
        row | {"id": float(row["id"]), "text": "Re: " + row["text"]} for row in relabelled(tickets(30), share=0.1)
    ]
    assert [counts(changes(tickets(30), edited, own)) for own in ({"data__id": "id"}, {})] == [(0, 0, 3), (30, 30, 0)]


@pytest.mark.parametrize(
    ("cell", "message"), [({"id": " "}, "line 2: its 'id' is empty"), ({}, "data.id needs the column 'id'")]
)
def test_a_row_without_an_id_is_refused(cell, message):
    with pytest.raises(InputError, match=message):
        tonight([*tickets(1), {"text": "a", "label": "b"} | cell], data__id="id")


def test_a_repeated_input_counts_each_time_and_is_relabelled_only_if_it_had_one_answer():
    def rows(answers):
        return [{"text": "hello", "label": answer} for answer in answers]

    assert [counts(changes(rows("aab"), rows(now))) for now in ("baa", "aabc", "ab", "abc")] == [
        (0, 0, 0),
        (1, 0, 0),
        (0, 1, 0),
        (1, 1, 0),
    ]
    assert counts(changes(rows("aaa"), rows("abb"))) == (0, 0, 2)


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        *[("Don't stop - now!", "dont stop now", True), ("Ünï…", "ÜNÏ", True), ("你好。", "你好", True)],
        *[
            ("3-4", "3+4", False),
            ("1.5", "15", False),
            ("-5", "5", False),
            ("1 23", "12 3", False),
            (":)", ":(", False),
            ("कि", "का", False),
        ],
    ],
)
def test_case_and_punctuation_count_only_in_numbers(one, other, is_same):
    assert (normalised(one) == normalised(other)) == is_same


def test_a_snapshot_without_text_holds_none_and_a_newer_one_is_refused():
    snapshot = tonight(tickets(30)).snapshot
    snapshot.without_text().save(path := Path("rows.npz"))
    assert [word for word in (b"billing", b"invoice") if word in path.read_bytes()] == []
    assert counts(Difference(Snapshot.parse(path.read_bytes(), ""), snapshot).changes(None)) == (0, 0, 0)
    Snapshot(snapshot.info.model_copy(update={"format_version": 2}), snapshot.rows, snapshot.cells).save(path)
    with pytest.raises(InputError, match="newer regraft"):
        Snapshot.parse(path.read_bytes(), "")


def dated(rows):
    return [row | {"day": str(date(2026, 1, 1) + timedelta(days=n // 5))} for n, row in enumerate(rows)]


def test_a_greeting_that_comes_every_day_does_not_take_its_old_rows_into_the_newest():
    rows = dated([row | {"text": "hello"} if n % 8 == 7 else row for n, row in enumerate(tickets(400))])
    assert tonight(rows, data__split_by_date="day").snapshot.held_out.tolist() == [False] * 360 + [True] * 40


def test_a_label_that_only_the_newest_rows_have_is_reported(regraft, config_file):
    found = tonight(dated(tickets(95) + tickets(5, 100, ["crypto"])), data__split_by_date="day")
    assert untrained_labels(found.snapshot) == ["crypto"]
    settings = [f"--data.train={found.files.train[0].path}", "--data.eval=null", "--data.split_by_date=day"]
    checked = regraft("check", config_file, *settings, "--data.prompt={text}", "--data.completion={label}")
    assert checked["warnings"] == [
        "Only held-out rows have these labels, so the model cannot learn them yet: 'crypto'."
    ]


def test_files_of_a_folder_that_have_no_rows_are_skipped_with_a_note(caplog):
    Path("days").mkdir()
    for name, text in {"1.csv": "text,label\n", "2.jsonl": "", "3.json": "[]"}.items():
        Path("days", name).write_text(text)
    with pytest.raises(InputError, match=r"1\.csv has no rows"):
        DataFiles(DataConfig(train="days")).first_row()
    Path("days/4.csv").write_text("text,label\na,b\n")
    assert [file.path.name for file in DataFiles(DataConfig(train="days")).train] == ["4.csv"]
    assert "Files without rows are skipped (3, first: " in caplog.text


def test_without_log_text_a_lost_header_does_not_put_a_row_into_the_message():
    with quoting(False), pytest.raises(InputError, match="needs the column") as caught:
        tonight([{"my secret": "a", "billing": "b"}])
    assert "secret" not in str(caught.value)
