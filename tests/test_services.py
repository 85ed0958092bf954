"""A machine vanishes, with PostgreSQL and an S3 server behind real Prefect and MLflow. See `make test-services`."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
import sqlalchemy
import yaml
from transformers import AutoModelForCausalLM

from regraft.runs.mirror import MirroredRun
from regraft.system.remote_storage import manifest_of
from regraft.training.checkpoints import STATE, TrainingState

from pools import connected, create_pool, ending, events_of
from reference import assert_same_weights, weights_of
from servers import free_port, kill_all, running, serve_mlflow, serve_prefect, wait_until, work
from tiny import colour_rows

pytestmark = pytest.mark.services


def program(name):
    assert shutil.which(name), f"{name} is not on the PATH. conda-forge has it, in postgresql or seaweedfs."
    return shutil.which(name)


def succeeds(attempt):
    with suppress(Exception):
        attempt()
        return True
    return False


def execute(url, statement, rows=None):
    with sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool).connect() as link:
        link.execute(sqlalchemy.text(statement), rows)


@pytest.fixture
def postgres():
    """The server's address, without a database. PostgreSQL refuses to run as root."""
    owner = "nobody" if os.geteuid() == 0 else getpass.getuser()
    as_owner, port = ["runuser", "-u", owner, "--"] if os.geteuid() == 0 else [], free_port()
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, owner)
        subprocess.run(
            [*as_owner, program("initdb"), "-D", "data", "-U", "regraft", "-A", "trust", "-E", "UTF8"],
            cwd=folder,
            check=True,
        )
        url = f"postgresql+psycopg://regraft@127.0.0.1:{port}"
        command = [*as_owner, program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
        with running(command, Path(folder, "log"), lambda: succeeds(lambda: execute(f"{url}/postgres", "SELECT 1"))):
            for database in ("prefect", "mlflow", "shop"):
                execute(f"{url}/postgres", f"CREATE DATABASE {database}")
            yield url


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    ports = {
        f"-{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    login = {"AWS_ACCESS_KEY_ID": "regraft", "AWS_SECRET_ACCESS_KEY": "for-this-test-only"}
    where = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['-s3.port']}", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in (login | where | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    (folder := tmp_path / "seaweed").mkdir()
    command = [program("weed"), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=50", "-s3.port.iceberg=0"]

    def is_listening():
        return succeeds(lambda: socket.create_connection(("127.0.0.1", ports["-s3.port"])).close())

    with running([*command, *(f"{flag}={port}" for flag, port in ports.items())], folder / "log", is_listening):
        wait_until(lambda: succeeds(lambda: fsspec.filesystem("s3", skip_instance_cache=True).mkdir("models")), pause=1)
        yield "s3://models"


def test_a_run_whose_machine_vanishes_is_resubmitted_and_ends_with_the_unbroken_weights(
    postgres, bucket, config_file, colours, plan, train, regraft, tmp_path, monkeypatch
):
    shop = f"{postgres}/shop"
    execute(
        shop, "CREATE TABLE items (text text, label text, added date DEFAULT '2026-01-01', price numeric DEFAULT 1.10)"
    )
    execute(shop, "INSERT INTO items VALUES (:text, :label)", colour_rows(48))
    monkeypatch.setenv("SHOP", shop)
    query = {"sql": "SELECT * FROM items WHERE text LIKE 'item%' ORDER BY random()", "url": "${SHOP}"}
    settings = colours(
        data__train=query, storage=f"{bucket}/mirror", train__max_steps=600, train__save_every=20, lora__dropout=0.1
    )
    (tmp_path / "nightly.yaml").write_text(yaml.safe_dump(settings))
    run = train(plan(**settings))
    unbroken, mirror = weights_of(run.folder.adapter), MirroredRun.at(f"{bucket}/mirror", run.name)
    shutil.rmtree("home")

    with (
        serve_mlflow(tmp_path, f"{postgres}/mlflow") as mlflow,
        serve_prefect(tmp_path, f"{postgres.replace('psycopg', 'asyncpg')}/prefect") as server,
        connected(server) as prefect,
    ):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow)
        deployed = regraft("deploy", config_file, "nightly.yaml", "--pool", create_pool(prefect, "gpus"))
        night = prefect.create_flow_run_from_deployment(deployed["id"])
        with work("gpus", server, tmp_path / "first.log") as worker:
            wait_until(lambda: any(map(manifest_of, mirror.checkpoints().values())), seconds=600, pause=0.2)
            kill_all(worker)  # Nobody is left to report the crash.
        shutil.rmtree("home")
        execute(shop, "INSERT INTO items VALUES (:text, :label)", colour_rows(9, start=500))

        with work("gpus", server, tmp_path / "second.log"):
            wait_until(lambda: prefect.read_flow_run(night.id).run_count == 2, seconds=600, pause=1)
            assert ending(prefect, night).name == "Completed", (tmp_path / "second.log").read_text()
        assert 0 < TrainingState.load(run.folder.adapter / STATE).resumed_from_step < 600
        assert_same_weights(weights_of(run.folder.adapter), unbroken, tolerance=0)
        assert [event for event, _ in events_of(prefect, "tiny", 1)] == ["regraft.promoted"]

        for _ in range(2):
            regraft("export", "models:/tiny@champion", "--out", f"{bucket}/served")
    fsspec.filesystem("s3", skip_instance_cache=True).get(f"{bucket}/served", "served", recursive=True)
    assert json.loads(Path("served/export.json").read_text())["run"] == run.name
    assert AutoModelForCausalLM.from_pretrained("served").config.model_type == "llama"
