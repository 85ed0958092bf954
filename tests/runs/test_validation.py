"""One validation serves the command and a deployed flow. It runs once, and before any weights are fetched."""

import sqlite3
from pathlib import Path

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from regraft import InputError
from regraft.data import queries as sql

from servers import serve_hub
from tiny import parity_rows, write_jsonl


@pytest.mark.parametrize("by_command", [True, False])
def test_each_query_runs_once(retrain, regraft, config_file, prefect_url, monkeypatch, by_command):
    with sqlite3.connect("rows.db") as database:
        database.execute("create table rows (prompt, completion)")
        database.executemany("insert into rows values (:prompt, :completion)", parity_rows(30))
    limits = {
        "data.train": "limit 20",
        "data.eval": "limit 5 offset 20",
        "evaluate.sets.more.path": "limit 5 offset 25",
    }
    queries = {key: f"{{sql: select * from rows {limit}, url: 'sqlite:///rows.db'}}" for key, limit in limits.items()}
    asked, run_query = [], sql.run_query
    monkeypatch.setattr(sql, "run_query", lambda query, *more: (asked.append(query.sql), run_query(query, *more)))
    if by_command:
        with temporary_settings({PREFECT_API_URL: prefect_url}):
            result = regraft("run", config_file, *(f"--{key}={query}" for key, query in queries.items()))
    else:
        result = retrain(queries)
    assert (result["data"]["train_rows"], len(asked), len(set(asked))) == (20, 3, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.deepspeed": {"zero_optimization": {"overlap_comms": True}}}, "DeepSpeed refuses 'overlap_comms'"),
        ({"lora.targets": ["q_prj"]}, "Did you mean 'q_proj'"),
    ],
)
def test_a_flow_without_a_command_refuses_bad_input_before_it_fetches_weights(
    retrain, base, use_hub, tmp_path, overrides, message
):
    with serve_hub("org/tiny", base) as url, pytest.raises(InputError, match=message):  # noqa: PT012
        use_hub(url)
        retrain({"model.base": "org/tiny"} | overrides)
    fetched = {path.name for path in (tmp_path / "hub").rglob("*")}
    assert ("config.json" in fetched, "model.safetensors" in fetched) == (True, False)


def test_what_the_command_warns_of_before_the_flow_is_in_the_runs_log(retrain, regraft, config_file):
    write_jsonl(Path("export/test.jsonl"), parity_rows(22))
    result = regraft("run", config_file, "--data.train=export")
    assert Path(result["run_dir"], "debug.log").read_text().count("test.jsonl looks like test data") == 1
