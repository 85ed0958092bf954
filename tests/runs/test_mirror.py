"""`storage`: the mirror, its lock, and a run that goes on after its disk is lost."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.sorting import FlowRunSort
from prefect.flow_engine import run_flow

from regraft import RegraftError, flows
from regraft.errors import TransientError
from regraft.runs import mirror
from regraft.runs.mirror import MirroredRun, mirrored
from regraft.system import folders, lease
from regraft.system.remote_storage import Remote, get_folder, manifest_of, put_folder
from regraft.tracking.tracker import Tracker
from regraft.training.checkpoints import read_history

from pictures import image_model, question_rows
from reference import assert_same_weights, weights_of
from servers import wait_until
from tiny import parity_rows, write_jsonl


@pytest.fixture(params=["memory", "file"])
def storage(request, tmp_path):
    return f"{request.param}://{tmp_path}/storage"


def stop_at(last_step):
    def on_step(*arguments):
        if arguments[-1].step == last_step:
            raise ZeroDivisionError

    return on_step


def test_a_resubmitted_run_goes_on_with_its_own_data_on_an_empty_disk(retrain, on_server, plan, train, monkeypatch):
    settings = {"storage": "storage", "train.save_every": 2, "lora.dropout": 0.2}
    unbroken = weights_of(train(plan(**settings)).folder.adapter)
    shutil.rmtree("home")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(Tracker, "log_step", stop_at(5))
        retrain(settings)
    shutil.rmtree("home")
    write_jsonl(Path("train.jsonl"), parity_rows(30))

    with get_client(sync_client=True) as client:
        (failed,) = client.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)
    result = run_flow(flows.retrain, failed, failed.parameters)
    assert (result["train"]["resumed_from_step"], result["data"]["train_rows"]) == (4, 22)
    assert_same_weights(weights_of(Path(result["adapter_dir"])), unbroken, tolerance=0)
    assert [step.step for step in read_history(Path(result["run_dir"], "steps.jsonl"))] == [1, 2, 3, 4, 5, 6]
    kept = Path("storage", Path(result["run_dir"]).name)
    assert [path.parent.name for path in kept.rglob("manifest.json")] == ["checkpoint-6"]
    assert retrain(settings | {"keep_runs": 1})["data"]["train_rows"] == 30
    assert not kept.exists()


def test_a_resubmitted_run_finds_its_images_again_on_an_empty_disk(retrain, on_server, monkeypatch, tmp_path_factory):
    write_jsonl(Path("train.jsonl"), question_rows(4))
    write_jsonl(Path("eval.jsonl"), question_rows(2, start=9))
    settings = {"storage": "storage", "train.save_every": 2, "model.base": str(image_model(tmp_path_factory))}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(Tracker, "log_step", stop_at(5))
        retrain(settings)
    shutil.rmtree("home")
    with get_client(sync_client=True) as client:
        (failed,) = client.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)
    result = run_flow(flows.retrain, failed, failed.parameters)
    assert (result["train"]["resumed_from_step"], result["details"]["candidate"]["too_long"]) == (4, 0)


@pytest.mark.parametrize("fault", ["manifest.json", "optimizer.safetensors"])
def test_a_checkpoint_that_is_uncommitted_or_damaged_is_passed_over(plan, train, storage, fault, caplog, monkeypatch):
    outages, download = [TransientError("The store is down.")], Remote.download

    def after_an_outage(remote, file):
        if outages:
            raise outages.pop()
        download(remote, file)

    monkeypatch.setattr(Remote, "download", after_an_outage)
    monkeypatch.setattr(mirror, "_RETRY_SECONDS", 0)
    run = plan(storage=storage, train__save_every=2)
    remote = MirroredRun.at(storage, run.name).root / "checkpoints"
    train(run)
    for name in ("checkpoint-2", "checkpoint-4"):
        put_folder(run.folder.checkpoints / name, remote / name)
    broken = remote / "checkpoint-4" / fault
    broken.delete() if fault == "manifest.json" else broken.write(b"cut")
    shutil.rmtree(run.folder.root)
    with mirrored(run):
        assert [path.name for path in run.folder.checkpoints.iterdir()] == ["checkpoint-2"]
    assert f"checkpoint-4: {fault}" in caplog.text


def test_training_waits_neither_for_a_slow_store_nor_for_a_failing_one(plan, train, storage, monkeypatch, caplog):
    run, trained, uploads, upload = (
        plan(storage=storage, train__save_every=1, train__keep_checkpoints=1),
        threading.Event(),
        [],
        Remote.upload,
    )

    def slow(remote, file):
        uploads.append(remote.path)
        if len(uploads) == 1:
            raise RegraftError("The store is down.")
        if "checkpoint" in remote.path:
            assert trained.wait(300)
        upload(remote, file)

    def on_step(step):  # The first checkpoint is pruned from the disk in the middle of its upload.
        if step.step == 1:
            wait_until(lambda: any("checkpoint-1" in path for path in uploads))

    monkeypatch.setattr(Remote, "upload", slow)
    monkeypatch.setattr(mirror, "_RETRY_SECONDS", 0)
    with mirrored(run):
        train(run, on_step)
        trained.set()
    sent = [Path(path) for path in uploads if "checkpoint" in path]
    assert [path.parent.name for path in sent if path.name == "manifest.json"] == ["checkpoint-1", "checkpoint-6"]
    assert (sent[-1].name, "The store is down" in caplog.text) == ("manifest.json", True)


def test_a_manifest_cannot_lead_out_of_its_folder(storage, tmp_path):
    remote = Remote.open(storage, "storage")
    (remote / "a" / "manifest.json").write(folders.Manifest(key="", files={"../out": "0"}).model_dump_json().encode())
    (remote / "out").write(b"x")
    assert manifest_of(remote / "a")
    assert get_folder(remote / "a", tmp_path / "copy" / "a")
    assert not Path("copy/out").exists()


@pytest.mark.slow
def test_the_lock_admits_one_at_a_time_for_longer_than_its_lease(storage, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)
    inside, seen = [], []

    def hold(seconds):
        with lease.leased(Remote.open(storage, "storage")) as lost:
            inside.append(1)
            time.sleep(seconds)
            seen.append((len(inside), lost.is_set()))
            inside.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hold, [3, 3, 0, 0]))
    assert seen == [(1, False)] * 4


def test_a_dead_holders_lock_expires_and_a_holder_that_lost_it_stops(plan, storage, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)
    run = plan(storage=storage)
    place = MirroredRun.at(storage, run.name).lock
    (place / "dead").write(repr(time.time()).encode())
    with mirrored(run) as held:
        assert "dead" not in [holder.name for holder in place.children()]
        held.require_lock()
        wait_until(lambda: place.delete() or held._lock_lost.is_set())
        with pytest.raises(RegraftError, match="has taken this run over"):
            held.require_lock()
