"""What MLflow and Prefect are given to show."""

import json
from pathlib import Path

import mlflow
import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.sorting import FlowRunSort
from sklearn.metrics import precision_recall_fscore_support

from regraft import flows
from regraft.config.schema.types import Query, Source
from regraft.evaluation.results import EvalFolder
from regraft.records import file_digest
from regraft.registry.transfer import _briefly
from regraft.report.mlflow_datasets import _described
from regraft.report.mlflow_logging import _as_a_key
from regraft.tracking.artifacts import Artifacts
from regraft.tracking.store import open_client, tracking_uri
from regraft.tracking.tracker import Tracker, first_found

from tiny import colour_rows, write_jsonl


def shown(tags):
    return {key for key in tags if not key.startswith("mlflow.")}


def table(run_id, name):
    stored = json.loads(Artifacts.of_run(run_id).read(name))
    return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


@pytest.mark.prefect_ui
def test_two_nights(retrain, colours, config_file, regraft, monkeypatch):
    settings = {"evaluate.metrics": ["macro_f1"], "gate.hold_suspicious": False}
    first, client = retrain(colours(2) | settings), open_client()
    client.update_run(first["mlflow_run_id"], name="my baseline")
    client.set_tag(first["mlflow_run_id"], "mlflow.note.content", "Mine.")
    result = flows.retrain([str(config_file)], colours(3) | settings, learning_rate=0.02)
    run, version = client.get_run(result["mlflow_run_id"]), client.get_model_version("tiny", "2")

    assert run.info.run_name.startswith("promoted v2 · 20")
    assert run.data.tags["mlflow.note.content"].startswith("**Promoted as version 2.** The candidate")
    assert shown(run.data.tags) == {"regraft.run", "gate.outcome", "gate.reason", "training"}
    assert shown(version.tags) == {
        "regraft.run",
        "regraft.format",
        "base",
        "base_revision",
        "data_digest",
        "beat_version",
    }
    assert not shown(client.get_experiment_by_name("tiny").tags) | shown(client.get_registered_model("tiny").tags)
    assert all(one in version.description for one in ("added 16", "`train.lr` was `0.01`, and is `0.02`", "is better"))
    assert {"system/cpu_utilization_percentage", "system/system_memory_usage_megabytes"} <= run.data.metrics.keys()

    inputs = {one.dataset.name: one for one in run.inputs.dataset_inputs}
    trained, file = inputs["colours-3.jsonl"], Path("colours-3.jsonl").absolute()
    assert (trained.tags[0].value, json.loads(trained.dataset.source)) == ("training", {"uri": str(file)})
    assert json.loads(trained.dataset.profile) == {"num_rows": 48, "bytes": file.stat().st_size}

    (output,) = run.outputs.model_outputs
    model = client.get_logged_model(output.model_id)
    assert (str(model.status), json.loads(model.tags["mlflow.modelVersions"])[0]["version"]) == ("READY", 2)
    linked = {one.key: (one.value, one.dataset_digest) for one in model.metrics}
    assert linked["candidate/loss"] == (result["metrics"]["candidate"]["loss"], inputs["held-out rows"].dataset.digest)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    fetched = Path(
        mlflow.artifacts.download_artifacts(model.model_uri, dst_path="fetched"), "model", "model.safetensors"
    )
    assert file_digest(fetched) == file_digest(Path(result["merged_dir"], "model.safetensors"))

    rows = table(first["mlflow_run_id"], "predictions.json")
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in table(run.info.run_id, "predictions.json")]
    labels = table(first["mlflow_run_id"], "labels.json")
    columns = ([row[key].strip() for row in rows] for key in ("reference", "prediction"))
    expected = precision_recall_fscore_support(*columns, labels=[one["label"] for one in labels], zero_division=0)
    assert [one[key] for key in ("precision", "recall", "f1") for one in labels] == pytest.approx(
        [x for own in expected[:3] for x in own]
    )

    with get_client(sync_client=True) as prefect:
        (flow_run,) = prefect.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)
        bars = prefect.read_artifacts(
            artifact_filter=ArtifactFilter(flow_run_id={"any_": [flow_run.id]}, type={"any_": ["progress"]})
        )
    assert flow_run.state.message == f"Promoted as version 2: {result['gate']['reason']}"
    assert [bar.data for bar in bars if bar.description.startswith("Training 40/40")] == [100]

    assert not flows.retrain([str(config_file)], colours(2) | settings, force=True)["skipped"]
    mine = client.get_run(first["mlflow_run_id"])
    assert (mine.info.run_name, mine.data.tags["mlflow.note.content"]) == ("my baseline", "Mine.")

    (erased,) = colour_rows(1, start=100)
    regraft("erase", "tiny", write_jsonl(Path("erase.jsonl"), [erased]), "--yes")
    left = [row["prompt"] for row in table(run.info.run_id, "predictions.json")]
    assert 0 < len(left) < len(EvalFolder(root=Path(result["run_dir"], "eval")).outcomes("candidate"))
    assert f"{erased['text']}\n" not in left


def test_state_under_its_old_name_is_found_until_its_run_is_opened_again():
    old, new = (Tracker("tiny", name) for name in ("old", "new"))
    open_client().set_tag(old.run_id, "regraft.trusted_at", "2")
    new.set_tags({"regraft.trusted_at": "1"})
    assert first_found("tiny", "regraft.trusted_at", "!= 'held'", by="regraft.trusted_at").id == old.run_id
    Tracker("tiny", "old").set_tags({"regraft.trusted_at": "held"})
    assert first_found("tiny", "regraft.trusted_at", "!= 'held'", by="regraft.trusted_at").id == new.run_id


@pytest.mark.parametrize(
    ("source", "place"),
    [
        (Query(url="postgresql://app:Xk29?z@db/prod?sslkey=a", sql="select 1"), "db/prod"),
        (Source(path="https://me:Xk29@host/rows.csv?sig=a@b"), "https://host/rows.csv"),
    ],
)
def test_a_data_sets_source_has_no_secret(source, place):
    assert _described(source)[2] == place


def test_a_long_setting_is_shown_where_it_changed():
    before, after = _briefly(f"{'Hello. ' * 20}Be brief.{' Bye.' * 20}", f"{'Hello. ' * 20}Be kind.{' Bye.' * 20}")
    assert ("Be brief." in before, "Be kind." in after, len(before) < 70) == (True, True, True)


def test_mlflow_takes_any_name_of_a_suites_metric():
    Tracker("tiny", "run").log_metrics({(key := _as_a_key("exact_match,maj@8")): 1.0}, step=0)
    assert key == "exact_match:maj_8"
