import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from regraft import InputError
from regraft.errors import TransientError
from regraft.tracking.tracker import Tracker, flatten
from regraft.training.checkpoints import Step

from servers import free_port


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'mlflow.db'}"


@pytest.fixture
def client(uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return MlflowClient(uri)


def step(number):
    return Step(step=number, loss=1 / number, lr=0.1, grad_norm=1, tokens=10, seconds=2, peak_memory=2**30)


def losses(client, tracker):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(tracker.run_id, "train/loss"))


def test_long_and_changed_params_stay_in_one_run(client):
    trackers = []
    for tokens in (512, 64):
        trackers.append(Tracker("params", "params-1"))
        trackers[-1].log_params(flatten({"data": {"system": "x" * 7000}, "train": {"micro_batch_tokens": tokens}}))
    data = client.get_run(trackers[0].run_id).data
    assert trackers[0].run_id == trackers[1].run_id != Tracker("params", "params-2").run_id
    assert data.params["data.system"].endswith("x…")
    assert (data.params["train.micro_batch_tokens"], data.tags["latest.train.micro_batch_tokens"]) == ("512", "64")


def test_a_resumed_run_has_each_step_once(client):
    Tracker("steps", "steps-1").log_steps(map(step, [1, 2, 3]))
    resumed = Tracker("steps", "steps-1")
    resumed.log_steps(map(step, range(2, 301)))
    assert losses(client, resumed) == [(number, 1 / number) for number in range(1, 301)]


def test_steps_wait_while_mlflow_is_away(client, monkeypatch, caplog):
    def refuse(*_):
        raise MlflowException("connection refused")

    tracker = Tracker("away", "away-1")
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "log_batch", refuse)
        tracker.log_step(step(1))
    tracker.log_steps([step(2)])
    assert "Training goes on" in caplog.text
    assert losses(client, tracker) == [(1, 1), (2, 0.5)]


def test_a_deleted_experiment_or_a_dead_server_is_explained(client, monkeypatch):
    client.delete_experiment(client.create_experiment("gone"))
    with pytest.raises(InputError, match="'gone' was deleted"):
        Tracker("gone", "gone-1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(TransientError, match="MLFLOW_TRACKING_URI") as raised:
        Tracker("any", "any-1")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("wrong", ["./mlruns", "nosuch://store"])
def test_a_uri_that_mlflow_cannot_use_is_the_users_mistake(monkeypatch, wrong):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", wrong)
    with pytest.raises(InputError, match="Set MLFLOW_TRACKING_URI to a server"):
        Tracker("any", "any-1")


def test_the_gates_reason_describes_a_run_until_a_person_does():
    tracker = Tracker("tiny", "run")
    for reason in ("First.", "Second."):
        tracker.log_decision("rejected", None, reason, f"**Rejected.** {reason}")
    assert tracker.tag("mlflow.note.content") == "**Rejected.** Second."
    tracker.set_tags({"mlflow.note.content": "Mine."})
    tracker.log_decision("promoted", 1, "Third.", "**Promoted.** Third.")
    assert (tracker.tag("mlflow.note.content"), tracker.tag("gate.reason")) == ("Mine.", "Third.")
