"""The Python functions do what the commands do."""

import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import nbclient
import nbformat
import pandas as pd
import pyarrow
import pytest

import regraft as api
from regraft.api.frames import save_rows
from regraft.cli.main import COMMANDS, PURPOSES
from regraft.data.readers import rows_of
from regraft.data.sources import find_files

from servers import SELDOM_COLLECTING
from tiny import colour_rows


def test_importing_it_and_naming_its_functions_loads_no_large_library():
    script = (
        "import sys, regraft as r; r.predict, r.train, r.status; print(*{one.split('.')[0] for one in sys.modules})"
    )
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert {"torch", "mlflow", "prefect", "transformers", "pandas", "pyarrow"}.isdisjoint(loaded)
    assert all(getattr(api, name) for name in api.__all__)


def test_the_help_lists_every_command_once():
    assert sorted(name for names in PURPOSES.values() for name in names) == sorted(COMMANDS)


LABELS = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (pd.DataFrame({"text": ["a", None], "label": [1, None]}, index=[7, 3]), [("a", 1), (None, None)]),
        (pd.DataFrame({"text": ["a"], "label": pd.Categorical(["x"])}).set_index("text"), [("a", "x")]),
        (
            datasets.Dataset.from_dict({"text": list("abc"), "label": [0, 1, -1]}, LABELS).select([2, 1]),
            [("c", None), ("b", "yes")],
        ),
        ([{"text": "a", "label": ["x", "y"]}], [("a", ["x", "y"])]),
    ],
)
def test_rows_in_memory_are_read_as_they_are_meant(rows, expected, tmp_path):
    (file,) = find_files(str(save_rows(rows, tmp_path / "data.train")), "train")
    assert json.dumps([(row.fields.get("text"), row.fields.get("label")) for row in rows_of(file)]) == json.dumps(
        expected
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.train("config.yaml", data=datasets.DatasetDict()), "or one split of a data set"),
        (lambda: api.train("config.yaml", data=pd.DataFrame({"text": ["a", 1]})), "data.train: .*column text"),
        (lambda: api.train("config.yaml", data=pd.DataFrame({"text": []})), "has no rows"),
        (lambda: api.predict("model", pd.Series(["a", None])), "all texts, or all rows"),
        (lambda: api.predict("model", "a", dtype="int8"), "dtype cannot be 'int8'"),
        (lambda: api.export("model", "out", format="onnx"), "format cannot be 'onnx'"),
    ],
)
def test_bad_arguments_are_refused(config_file, inline_jobs, retrain, call, message):
    with pytest.raises(api.InputError, match=message):
        call()


def test_from_a_data_frame_to_a_rollback(retrain, regraft, config_file, colours):
    settings, rows = colours(gate__hold_suspicious=False), colour_rows(48)
    first = api.train(config_file, settings, data=pd.DataFrame(rows[::3] + rows[1::3]))
    second = api.train(config_file, settings, data=datasets.Dataset.from_list(rows))
    assert [(one.gate.version, one.data.train_rows) for one in (first, second)] == [(1, 32), (2, 48)]
    assert api.train(config_file, settings, data=rows).skipped

    model, held = "models:/tiny@champion", pd.DataFrame(colour_rows(6, start=100))
    assert api.predict(model, held["text"]).answers == api.predict(model, held).answers == list(held["label"])
    for column in (datasets.Dataset.from_pandas(held)["text"], pyarrow.table(held)["text"]):
        assert api.predict(model, column).answers == list(held["label"])
    assert api.predict(model, held["text"][0]).model_dump(mode="json") == regraft("predict", model, held["text"][0])
    scored = api.evaluate(first.merged_dir, config_file, settings, data=held)
    assert scored.scores["exact_match"] == sum(row.prediction == row.reference for row in scored.rows()) / 6 == 4 / 6
    assert (api.export(model, Path("served")).version, Path("served/config.json").exists()) == (2, True)

    assert (api.rollback("tiny").version, api.status("tiny").champion.run) == (1, first.run_dir.name)
    assert api.promote(second.run_dir).previous == 1
    assert [event.action for event in api.status("tiny").history][2:] == ["rolled back", "promoted by hand"]


@pytest.mark.slow
def test_in_a_notebook(config_file, prefect_url, monkeypatch):
    """Its kernel has a running event loop, and output that is no file."""
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    monkeypatch.setenv("PYTHONPATH", str(SELDOM_COLLECTING), prepend=os.pathsep)
    cells = [
        "import pandas, regraft; rows = pandas.read_json('train.jsonl', lines=True)",
        "result = regraft.train('config.yaml', {'gate.min_gain': -9, 'evaluate.metrics': []}, data=rows)",
        "result.gate.version, regraft.status('tiny').champion.version",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=300).execute()
    assert notebook.cells[2].outputs[0].data["text/plain"] == "(1, 1)"
    assert "Training 6/6" in str(notebook.cells[1].outputs)
