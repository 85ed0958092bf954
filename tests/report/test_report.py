"""report.html, and what of a run reaches MLflow."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from mlflow import MlflowClient

from regraft.registry.promotion import promote_if_better
from regraft.report.mlflow_logging import log_result
from regraft.report.page import render_report
from regraft.runs.result import collect_result, record_provenance
from regraft.tracking.tracker import Tracker

from tiny import colour_rows, write_jsonl

HOSTILE = '</td><script>alert(1)</script><img src="x">{{ 7 * 7 }}&amp;'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.fixture
def record(plan, finish, on_server):
    def carry_out(overrides):
        run = plan(**overrides)
        contest, tracker = finish(run), Tracker(on_server, run.name)
        record_provenance(run)
        result = collect_result(run, promote_if_better(run.candidate, contest, tracker.run_id), tracker.run_id, [])
        result.save(run.folder.result)
        run.folder.report.write_text(render_report(run, result))
        log_result(run, result, tracker)
        return run, result

    return carry_out


def test_the_report_shows_the_decision_and_the_changed_rows_as_text(record, colours):
    rows = [row | {"text": HOSTILE + row["text"]} for row in colour_rows(30, start=100)]
    settings = {
        "data__eval": write_jsonl(Path("hostile.jsonl"), [*rows, {"text": "a", "label": HOSTILE}]),
        "evaluate__metrics": "macro_f1",
    }
    first, _ = record(colours(known=2))
    run, result = record(colours(known=3, **settings))
    page = Page(run.folder.report.read_text())
    assert {"svg", "path"} <= page.tags
    assert page.tags.isdisjoint({"script", "img", "link"})
    assert page.attributes.isdisjoint({"src", "href"})
    assert {result.gate.headline, result.gate.reason, "Version 1", HOSTILE} <= set(page.texts)

    right = [
        {
            row["row_id"]
            for row in map(json.loads, (run.folder.eval / f"{role}.jsonl").read_text().splitlines())
            if row["prediction"] == row["reference"]
        }
        for role in ("candidate", "champion")
    ]
    assert {f"Newly right: {len(right[0] - right[1])}", f"Newly wrong: {len(right[1] - right[0])}"} <= set(page.texts)
    assert any(text.startswith(HOSTILE + "item") for text in page.texts)
    assert "Promoted as version 1" in Page(first.folder.report.read_text()).texts


@pytest.mark.parametrize("rows", [[], [{"text": f"document {n} " * 5} for n in range(30)]])
def test_a_run_without_answers_or_held_out_rows_has_a_report_too(record, rows):
    settings = (
        {"rows": rows, "model__new_tokens": "document"} if rows else {"data__eval": None, "data__eval_fraction": 0}
    )
    run, result = record(settings)
    assert result.gate.reason in Page(run.folder.report.read_text()).texts
    assert (result.gate.gain is None) == (not rows)


def test_one_setting_keeps_the_rows_text_out_of_mlflow_even_afterwards(record, colours):
    def stored(result):
        run, client = MlflowClient().get_run(result.mlflow_run_id), MlflowClient()
        files = Path(client.download_artifacts(run.info.run_id, "")).rglob("*")
        texts = [path.read_text() for path in files if path.suffix in (".json", ".jsonl", ".html", ".md", ".yaml")]
        return "".join([*texts, str(run.data), str(client.search_model_versions(f"run_id = '{run.info.run_id}'"))])

    settings = {"evaluate__metrics": "macro_f1,choice_accuracy", "evaluate__templates": ["{text}?"]}
    shared = stored(record(colours(evaluate__sets={"gone": "colours.jsonl"}, **settings))[1])
    run, result = record(colours(evaluate__log_text=False, **settings))
    private = stored(result)
    for text in ("item 1", "green"):
        assert (
            text in shared,
            text in private,
            text in run.folder.result.read_text() + run.folder.report.read_text(),
        ) == (True, False, True)
    assert '"exact_match":1.0' in private
