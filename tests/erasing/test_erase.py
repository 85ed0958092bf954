"""`regraft erase`."""

import json
import shutil
import sqlite3
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from regraft.data.formats import Layout
from regraft.data.rows import Row, columns_in
from regraft.erasing import databases
from regraft.erasing.scrubbing import scrubber_for
from regraft.erasing.subject import Subject
from regraft.models.metadata import PromptFormat
from regraft.registry.client import Registry
from regraft.runs.mirror import MirroredRun
from regraft.system import folders
from regraft.system.remote_storage import put_folder
from regraft.tracking.store import open_client
from regraft.tracking.traces import Traces
from regraft.tracking.tracker import Tracker

from classifiers import TEMPLATES, kind_rows
from embedders import topic_rows
from servers import copy_prefect_database
from tiny import chat, colour_rows, write_jsonl
from traced import trace

MARKER = "zqjxkvwzq"


def holders(tokenizer_folder):
    """The files with the marker, as text or as token ids in JSON, a token store or an array."""
    ids = AutoTokenizer.from_pretrained(tokenizer_folder).encode(f" {MARKER}", add_special_tokens=False)[1:]
    arrays = [np.array(ids, kind).tobytes() for kind in ("<u4", "<i8")]
    stores = [b"".join(one.to_bytes(4, "little") + mask for one in ids) for mask in (b"\0", b"\1")]
    forms = [MARKER.encode(), *([*arrays, *stores, ",".join(map(str, ids)).encode()] * (len(ids) > 3))]
    files = (path for root in ("home", "mirror") for path in Path(root).rglob("*") if path.is_file())
    return {
        str(path)
        for path in files
        for content in [path.read_bytes()]
        for seen in [b"".join(content.split()) if path.suffix == ".json" else content]
        if any(form in seen for form in forms)
    }


def test_no_copy_is_left_and_the_next_night_trains_without_the_rows(retrain, colours, plan, regraft, base, tmp_path):
    trained = [{"text": f"I am {MARKER} {n}", "label": f"Dear {MARKER}, it is sent"} for n in range(30)]
    tested = {"text": f"{'a long story ' * 20}of {MARKER} {'and more ' * 40}a", "label": f"To {MARKER}"}
    own = write_jsonl(tmp_path / "own.jsonl", [*colour_rows(48), *trained])
    settings = colours(
        storage=str(tmp_path / "mirror"), lora__continue_from="models:/tiny@champion", gate__min_gain=-0.9
    )
    settings |= {"data.eval": str(write_jsonl(tmp_path / "test.jsonl", [*colour_rows(9, start=100), tested]))}
    settings |= {"data.train": [str(own), {"traces": "tiny"}], "evaluate.metrics": ["exact_match", "macro_f1"]}
    first = Path(retrain(settings)["run_dir"])
    regraft("promote", base, "--name=tiny"), regraft("rollback", "tiny")
    data = plan(**settings).data.folder
    put_folder(data, MirroredRun.at(settings["storage"], first.name).data / data.name)  # as a killed run leaves it
    theirs, others = trace(trained[0]["text"], correction="blue"), trace("item 500 a", correction="red")
    file, before = write_jsonl(tmp_path / "erase.jsonl", [*trained, tested]), holders(base)
    kinds = {"tokens.bin", "probe_rows.json", "candidate.jsonl", "report.html", "rows.npz", "mlflow.db"}
    assert kinds <= {Path(path).name for path in before}

    listed = regraft("erase", "tiny", file)
    assert (holders(base), listed["versions"], listed["erased"]) == (before, [1], False)
    assert {copy["kind"] for copy in listed["copies"]} == {"file", "artifact", "trace", "mirror"}
    assert {"kind": "trace", "where": theirs} in listed["copies"]
    assert all(words in str(listed["cannot_remove"]) for words in ("weights of version 1", str(own), "version 2 has"))
    with folders.using_cache():
        assert "Let it finish" in regraft("erase", "tiny", file, "--yes", status=1)
    answer = regraft("predict", "models:/tiny@champion", "item 7 b")
    scores = json.loads((first / "result.json").read_text())["metrics"]
    assert regraft("erase", "tiny", file, "--yes") == listed | {"erased": True}

    assert (holders(base), regraft("erase", "tiny", file)["copies"]) == (set(), [])
    assert [one.exchange.id for one in Traces("tiny").judged()] == [others]
    assert (folders.find_damage(first / "eval"), folders.looks_intact(first / "eval")) == (None, True)
    assert json.loads((first / "result.json").read_text())["metrics"] == scores
    assert "item 100 b" in (first / "eval" / "candidate.jsonl").read_text()
    assert regraft("predict", "models:/tiny@champion", "item 7 b") == answer
    assert "now erased" in regraft("status", "tiny")["needs_a_person"][0]
    regraft("merge", first, "--out=again", "--dtype=bf16")

    night = retrain(settings)
    assert (night["data"]["train_rows"], night["data"]["eval_rows"], night["parents"].get("continued")) == (49, 9, None)
    assert holders(base) == set()
    marked = [version.has_learnt_erased_rows for version in Registry("tiny").read().versions.values()]
    assert marked == [True, False, False]
    regraft("promote", "again")
    assert Registry("tiny").read().champion.has_learnt_erased_rows


@pytest.mark.parametrize("kind", ["classifier", "embedder"])
def test_the_other_objectives_copies_go_too(retrain, regraft, encoder, tmp_path, kind):
    if kind == "classifier":
        rows, settings = kind_rows(60), {key.replace("__", "."): value for key, value in TEMPLATES.items()}
        theirs = [{"text": f"{row['text']} {MARKER}", "label": "rock"} for row in kind_rows(2)]
        Path("erase.txt").write_text("\n".join(row["text"] for row in theirs))
    else:
        rows, settings = topic_rows(22), {}
        theirs = [{"query": f"who is {MARKER} {n}", "pos": [f"{MARKER} lives at number {n}"]} for n in range(2)]
        write_jsonl(tmp_path / "erase.jsonl", theirs)
    files = {
        side: write_jsonl(tmp_path / f"{side}.jsonl", [*rows, one])
        for side, one in zip(("train", "eval"), theirs, strict=True)
    }
    run = Path(
        retrain(settings | {"model.base": str(encoder), **{f"data.{side}": str(file) for side, file in files.items()}})[
            "run_dir"
        ]
    )
    assert str(
        run.relative_to(tmp_path) / ("mislabelled.csv" if kind == "classifier" else "eval/candidate.jsonl")
    ) in holders(encoder)
    erased = regraft("erase", "tiny", next(tmp_path.glob("erase.*")), "--yes")
    assert (holders(encoder), run.name in erased["cannot_remove"][0]) == (set(), True)


def test_so_do_a_prompts_other_pairs_and_its_bad_answers(retrain, regraft, base, tmp_path):
    def pairs(*asked):
        sides = [{"chosen": "yes", "rejected": f"{word} {text}"} for text in asked for word in ("no", "never")]
        prompts = [text for text in asked for _ in range(2)]
        return [
            {side: chat(text, said)["messages"] for side, said in own.items()}
            for text, own in zip(prompts, sides, strict=True)
        ]

    theirs = {"train": f"who is {MARKER} today", "eval": f"where does {MARKER} live"}
    files = {
        f"data.{side}": str(write_jsonl(tmp_path / f"{side}.jsonl", pairs(f"{side} 1", f"{side} 2", text)))
        for side, text in theirs.items()
    }
    retrain(files)
    assert "candidate.jsonl" in {Path(path).name for path in holders(base)}
    regraft("erase", "tiny", write_jsonl(tmp_path / "erase.jsonl", pairs(*theirs.values())[::2]), "--yes")
    assert holders(base) == set()
    night = retrain(files)["data"]
    assert (night["train_rows"], night["eval_rows"], holders(base)) == (4, 4, set())


def test_a_file_that_cannot_be_used_is_refused(regraft, base, tmp_path):
    file = write_jsonl(tmp_path / "erase.jsonl", [{"prompt": "a", "completion": "b"}] * 1001)
    assert "has no run of 'tiny'" in regraft("erase", "tiny", file, status=2)
    regraft("promote", base, "--name=tiny")
    assert "between 1 and 1,000 rows" in regraft("erase", "tiny", file, status=2)
    assert "no known layout" in regraft("erase", "tiny", write_jsonl(file, [{"id": 3}]), status=2)


def subject_of(*rows, **settings):
    columns = tuple(columns_in(settings.get("prompt", "")))
    return Subject([Row(row, "") for row in rows], Layout(PromptFormat(**settings)), columns, Counter())


def test_other_peoples_rows_and_traces_are_not_taken_for_the_erased_ones():
    long, stock = "My number is 555 0100, please call", "Is there anything else that I can do?"
    theirs = [{"l": "refund", "s": "refund", "b": ""}, {"l": "b", "s": "Hi", "b": long}]
    table = subject_of(*theirs, task="completion", prompt="{s} {b}", completion="{l}")
    cells = [("c", "Refund!", ""), ("c", "hi", long.upper()), ("refund", "refund", "now"), ("refund", "Hi", "")]
    assert [table.rows.has(dict(zip("lsb", row, strict=True))) for row in cells] == [True, True, False, False]
    traces = [
        {"prompt": {"s": "Hi", "b": long}},
        chat(json.dumps({"s": "Hi", "b": long})),
        chat(f"{long} Bo"),
        chat("Hi"),
    ]
    assert [table.is_in_a_trace([one], []) for one in traces] == [True, True, False, False]

    system = [{"role": "system", "content": "You are the assistant of a bank"}]
    chats = subject_of(chat("Hi", "Hello", long, stock, "thanks", "Bye"), chat("Bob", "No"), task="chat")
    rows = [chat("Hi", "Hey", long, "No", "thanks", "Bye"), {"messages": system + chat("Bob", "Yes")["messages"]}]
    rows += [chat("Hi", "Hello", "thanks", "Bye"), chat("Bob", "No", "Why?", stock)]
    assert list(map(chats.rows.has, rows)) == [True, True, False, False]
    traces = [chat("Hi", "Hello", long), chat("Bob"), chat("Hi"), chat("Bob is here"), chat("a", "b", long)]
    assert [chats.is_in_a_trace([one], [stock]) for one in traces] == [True, True, False, False, False]


def test_a_record_keeps_its_own_words_and_a_log_its_other_lines():
    text = f"line one\nof {MARKER} <b>, who has a great deal more to say than a message quotes"
    subject = subject_of({"prompt": "loss", "completion": "a"}, {"prompt": text, "completion": "a"}, task="completion")
    record = {"metric": "loss", "metrics": {"loss": 1.0}, "gate": {"reason": f"See {text[:59]!r}…"}}
    clean = json.loads(scrubber_for("result.json")(json.dumps(record).encode(), subject))
    assert clean == record | {"gate": {"reason": "[erased]"}}
    assert scrubber_for("debug.log")(f"first\n{text[:59]!r}\n".encode(), subject) == b"first\n[erased]\n"


@pytest.mark.slow
def test_prefects_database_loses_its_quotes(tmp_path):
    copy_prefect_database(tmp_path)
    text, file = f"the words of {MARKER}", shutil.move("prefect.db", "own.db")
    with sqlite3.connect(file) as database:
        database.execute("INSERT INTO log (name, level, message, timestamp) VALUES ('a', 1, ?, 0)", [f"See {text}"])
        database.execute("INSERT INTO artifact (data) VALUES (?)", [json.dumps(f"# Held\n{text}")])
    subject = subject_of({"prompt": text, "completion": "a"}, task="completion")
    databases.replace_quotes(Path(file), databases.prefects_quotes(Path(file), subject))
    databases.rebuild(Path(file))
    assert database.execute("SELECT data FROM artifact").fetchall() == [(json.dumps("# Held\n[erased]"),)]
    assert not any(MARKER.encode() in path.read_bytes() for path in tmp_path.glob("own.db*"))


def test_a_deleted_runs_tag_loses_its_quote_and_the_run_stays_deleted(regraft, base, tmp_path, monkeypatch):
    regraft("promote", base, "--name=tiny")
    tracker, client = Tracker("tiny", "tiny-000000000000"), open_client()
    tracker.fail(f"The row 'I am {MARKER}' is wrong.")
    client.delete_run(tracker.run_id)
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:9/api")
    done = regraft("erase", "tiny", write_jsonl(tmp_path / "a.jsonl", [{"text": f"I am {MARKER}"}]), "--yes")
    run = client.get_run(tracker.run_id)
    assert (run.data.tags["failure"], run.info.lifecycle_stage) == ("[erased]", "deleted")
    assert "your Prefect server" in str(done["cannot_remove"])


def test_a_customers_name_goes_from_slices_fields_and_mlflows_table(retrain, colours, regraft, base):
    """The row's two short columns are not looked for in prose, so the table knows it only by its id."""
    rows = [row | {"city": "Oslo", "customer": "Acme", "label": {"hue": row["label"]}} for row in colour_rows(24)]
    theirs = {"text": f"{MARKER} a", "city": "Rome", "customer": f"Mr {MARKER}", "label": {f"of {MARKER}": "red"}}
    files = {"data.train": rows[:16], "data.eval": [*rows[16:], theirs]}
    settings = {key: str(write_jsonl(Path(f"{key}.jsonl"), own)) for key, own in files.items()}
    settings |= {"data.prompt": "{text} {city}\n", "evaluate.metrics": ["json_fields"], "train.max_steps": 2}
    guard = {"metric": "loss", "worst_of": "customer", "floor": 0, "min_rows": 1}
    result = retrain(colours() | settings | {"gate.guards": [guard]})
    assert {"predictions.json", "scores.json", "result.json"} <= {Path(path).name for path in holders(base)}
    regraft("erase", "tiny", write_jsonl(Path("erase.jsonl"), [theirs | {"label": "other"}]), "--yes")
    assert holders(base) == set()
    left = json.loads(Path(result["run_dir"], "result.json").read_text())["details"]["candidate"]
    assert (list(left["slices"]["customer"]), list(left["fields"])) == (["Acme"], ["hue"])
