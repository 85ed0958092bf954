"""`regraft init` and what `regraft check` tells."""

import csv
from collections import Counter
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from regraft import load_config
from regraft.lora.jobs import PARAMETER_COUNTS, ParameterCounts, ensure_initial_adapter
from regraft.search.memory_estimate import _survey_on_paper

from embedders import topic_rows
from reference import completion_sequences
from tiny import chat, colour_rows, parity_rows, write_jsonl


def write_csv(name, header, rows):
    with Path(name).open("w", newline="", encoding="utf-16") as file:
        csv.writer(file, delimiter=";").writerows([header, *rows])
    return name


TICKETS = [
    (n, f"2026-01-{n + 1:02}", f"My card number {n} is lost", "ab"[n % 2], f"Sorry about {n}", "closed")
    for n in range(30)
]


@pytest.mark.parametrize(
    ("header", "columns", "templates", "metric"),
    [
        (
            ["Ticket ID", "Created at", " Customer  says", "Team"],
            [0, 1, 2, 3],
            ("{Customer says}\n", "{Team}"),
            "exact_match",
        ),
        (["Team", "Complaint"], [3, 2], ("{Complaint}\n", "{Team}"), "exact_match"),
        (["Reply", "Team", "Text"], [4, 3, 2], ("{Text}\n", "{Reply}"), "loss"),
        (["No", "Answers", "Questions"], [0, 2, 4], ("{Questions}\n", "{Answers}"), "loss"),
        (["Ticket-ID", "Frage", "Antwort", "Sprache"], [0, 4, 2, 5], ("{Frage}\n", "{Antwort}"), "loss"),
        (["Reference", "Message", "Type", "Status"], [0, 2, 3, 5], ("{Message}\n", "{Type}"), "exact_match"),
        (["ticketId", "text", "label_id"], [0, 2, 3], ("{text}\n", "{label_id}"), "exact_match"),
        (["question", "context", "answer"], [4, 2, 3], ("{context}\n\n{question}\n", "{answer}"), "exact_match"),
        (["english", "french"], [4, 2], ("{english}\n", "{french}"), "loss"),
    ],
)
def test_init_finds_the_input_and_the_answer_of_a_spreadsheet(regraft, base, header, columns, templates, metric):
    data = write_csv("My Tickets (2).CSV", header, [[row[n] for n in columns] for row in TICKETS])
    written = regraft("init", data, "--base", base)
    config = load_config("my-tickets-2.yaml")
    assert ((config.data.prompt, config.data.completion), config.gate.metric) == (templates, metric)
    counts = regraft("check", written["config_file"])["data"]
    assert counts["train_rows"] + counts["eval_rows"] == 30


@pytest.mark.parametrize(
    ("rows", "task"),
    [
        ([chat(f"{n}?", "yes") for n in range(9)], "chat"),
        (parity_rows(9), "completion"),
        ([{"id": n, "story": f"Once upon {n} times"} for n in range(9)], "text"),
        (topic_rows(22), "embedding"),
    ],
)
def test_init_writes_a_config_that_reads_its_data_from_anywhere(regraft, base, encoder, rows, task, monkeypatch):
    write_jsonl(Path("${rows}.jsonl"), rows)
    Path("configs").mkdir()
    regraft("init", "${rows}.jsonl", "--out=configs/first.yaml", "--base", encoder if task == "embedding" else base)
    monkeypatch.chdir("configs")
    assert regraft("check", "first.yaml")["config"]["task"] == task


def test_init_overwrites_nothing_and_explains_what_it_cannot_use(regraft):
    write_jsonl(Path("a.jsonl"), parity_rows(9))
    Path("a.yaml").write_text("mine")
    assert "Name a new file with --out" in regraft("init", "a.jsonl", status=2)
    assert Path("a.yaml").read_text() == "mine"
    assert "does not exist" in regraft("init", "gone.csv", status=2)
    assert "no column with text" in regraft("init", write_csv("ids.csv", ["id", "note"], [[1, ""]]), status=2)
    assert "Rename it" in regraft("init", write_csv("odd.csv", ["Q: what", "label"], [["a", "b"]]), status=2)


def test_a_first_config_goes_from_a_spreadsheet_to_a_champion(regraft, retrain, base):
    data = write_csv("colours.csv", ["Text", "Label"], [(row["text"], row["label"]) for row in colour_rows(240)])
    config = regraft("init", data, "--base", base)["config_file"]
    assert regraft("run", config, "--train.lr=0.01")["gate"]["outcome"] == "promoted"


def test_check_counts_lengths_duplicates_overlap_and_labels(regraft, config_file, base):
    rows = [*parity_rows(21), *parity_rows(3), {"prompt": "long " * 30, "completion": parity_rows(1)[0]["completion"]}]
    rows.append(parity_rows(1, start=100)[0])
    found = regraft("check", config_file, f"--data.train={write_jsonl(Path('rows.jsonl'), rows)}")
    lengths = [len(ids) for ids, _ in completion_sequences(AutoTokenizer.from_pretrained(base), rows)]
    bins = found["profile"]["lengths"]
    assert [one["sequences"] for one in bins] == [
        sum(one["shortest"] <= n <= one["longest"] for n in lengths) for one in bins
    ]
    assert (sum(one["sequences"] for one in bins), all(bins[end]["sequences"] for end in (0, -1))) == (len(rows), True)
    assert (found["profile"]["duplicate_rows"], found["data"]["overlapping_rows"]) == (3, 1)
    assert found["profile"]["labels"] == Counter(row["completion"].strip() for row in rows)
    assert 0 < found["memory"]["needed"] < found["memory"]["available"]


@pytest.mark.parametrize(
    "lora", [{}, {"lora__targets": "q_proj,down_proj", "lora__layers": "1"}, {"lora__whole_modules": "all"}]
)
def test_the_forecast_counts_the_weights_that_peft_trains(plan, inline_jobs, lora):
    run = plan(**lora)
    ensure_initial_adapter(run.adapter_job)
    assert (
        _survey_on_paper(run).trained == ParameterCounts.load(run.folder.initial_adapter / PARAMETER_COUNTS).trainable
    )


@pytest.mark.parametrize(
    ("count", "answer", "epochs", "lr"),
    [
        (160, lambda n: f"label {n % 7}", 5, 2e-3),
        (4000, lambda n: f"label {n % 7}", 3, 2e-3),
        (160, lambda n: f"number {n}", 3, 1e-3),
        (4000, lambda n: f"number {n}", 2, 1e-3),
        (160, lambda n: f"A long reply that is one of only a few, such as this, number {n % 7}.", 3, 1e-3),
    ],
)
def test_the_default_recipe_follows_the_number_of_rows_and_the_kind_of_answer(plan, count, answer, epochs, lr):
    rows = [{"prompt": f"question {n}\n", "completion": answer(n)} for n in range(count)]
    chosen = plan(rows, data__eval_fraction=0, train__max_steps=None, train__lr="auto", train__batch_size=16).plan
    assert (chosen.steps, chosen.lr) == (epochs * count // 16, lr)


def test_init_takes_no_constant_column_for_the_answer_whatever_it_is_called(regraft):
    write_jsonl(Path("rows.jsonl"), [row | {"reference": "see the manual"} for row in colour_rows(30)])
    assert regraft("init", "rows.jsonl")["config"]["data"]["completion"] == "{label}"


@pytest.mark.parametrize(
    ("flags", "precision", "count"), [("avx2 avx512_bf16", "auto", 1), ("amx_bf16", "fp32", 0), ("avx2", "auto", 0)]
)
def test_bf16_is_suggested_where_the_cpu_has_it(regraft, config_file, monkeypatch, flags, precision, count):
    monkeypatch.setattr("regraft.system.hardware._processor", lambda: f"flags : {flags}")
    assert len(regraft("check", config_file, f"--train.precision={precision}")["suggestions"]) == count
