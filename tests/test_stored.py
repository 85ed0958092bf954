"""What a release has stored opens whole in every later one. tests/stored/write.py makes the archives."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.torch import load_file

from regraft import folders, load_config
from regraft.runs.result import Result
from regraft.runs.run import rehearse
from regraft.scheduling.intake import take_in
from regraft.scheduling.novelty import find_reason_to_skip

from reference import assert_same_weights, forget_after, state_of, weights_of
from servers import serve_hub

ARCHIVES = sorted(Path(__file__).with_name("stored").glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path, use_hub):
    """The stored run's result, with its home and its base in place."""
    with tarfile.open(request.param) as archive:
        for member in archive:
            path = tmp_path / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read().replace(b"@ROOT@", bytes(tmp_path)))
            os.utime(path, (0, 0))
    with closing(sqlite3.connect("home/mlflow.db")) as database:
        database.executescript(Path("mlflow.sql").read_text())
    with serve_hub("org/tiny", tmp_path / "base") as url:
        use_hub(url)
        yield Result.load(next(tmp_path.glob("home/runs/*/result.json")))


def test_the_checkpoint_resumes_to_the_stored_adapter_which_merges_to_the_stored_model(stored, train, regraft):
    assert list(map(folders.find_damage, (stored.adapter_dir, stored.merged_dir))) == [None, None]
    regraft("merge", stored.run_dir, "--out", "again")
    weights = [load_file(Path(folder, "model.safetensors")) for folder in ("again", stored.merged_dir)]
    assert_same_weights(*weights, tolerance=1e-5)

    run, adapter = rehearse(load_config("config.yaml")), weights_of(stored.adapter_dir)
    assert run.folder.root == stored.run_dir
    forget_after(run, 35)
    assert state_of(train(run)).resumed_from_step == 35
    assert_same_weights(weights_of(run.folder.adapter), adapter, tolerance=1e-4)


def test_the_registry_entry_is_the_champion_with_its_scores_and_nothing_is_new(stored, regraft):
    # A later MLflow opens its own database only after this.
    subprocess.run([sys.executable, "-m", "mlflow", "db", "upgrade", "sqlite:///home/mlflow.db"], check=True)
    shutil.rmtree(stored.run_dir)
    status = regraft("status", "stored")
    assert (status["champion"]["run"], status["history"][0]["reason"]) == (stored.run_dir.name, stored.gate.reason)
    scores = regraft("evaluate", "models:/stored@champion", "config.yaml")["metrics"]["candidate"]
    assert scores == pytest.approx(
        {name: stored.metrics["candidate"][name] for name in ("loss", "exact_match")}, rel=1e-4
    )
    assert regraft("adapter", "inspect", "models:/stored@champion")["added_tokens"].keys() == {"item"}
    config = load_config("config.yaml")
    assert find_reason_to_skip(config, take_in(config)).gate.version == 1
