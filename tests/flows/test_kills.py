"""SIGKILL at seeded moments of two nights' runs, each time followed by the same command.

REGRAFT_TEST_KILLS sets their number. The seed fixes each kill's task, and how far into it the kill falls.
"""

import os
import random
from collections import Counter
from contextlib import nullcontext
from itertools import count, islice
from pathlib import Path

import pytest
from mlflow import MlflowClient

from regraft.records import file_digest
from regraft.registry.client import Registry
from regraft.system import folders
from regraft.tracking.store import tracking_uri

from commands import Command, champion
from forks import fresh_interpreters

KILLS, KILLS_IN_A_ROUND = int(os.environ.get("REGRAFT_TEST_KILLS", 3)), 20
FIRST_TO_BE_HIT = ["promote", "train", "merge"]


@pytest.fixture(autouse=True)
def real_start_ups_for_many_kills():
    """Some of those fall into the start-up, most of which a fork leaves out."""
    with fresh_interpreters() if len(FIRST_TO_BE_HIT) < KILLS else nullcontext():
        yield


def outcome_of(result):
    client, state = MlflowClient(tracking_uri()), Registry("tiny").read()
    runs = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
    losses = client.get_metric_history(result["mlflow_run_id"], "train/loss")
    return {
        "adapter": file_digest(Path(result["adapter_dir"], "adapter_model.safetensors")),
        "merged": folders.content_digest(Path(result["merged_dir"])),
        "result": [result["metrics"], result["train"]["final_loss"], result["train"]["tokens"]],
        "gate": [result["gate"][key] for key in ("version", "compared_with", "gain_low")],
        "champion": champion(),
        "versions": {number: version.content for number, version in state.versions.items()},
        "history": [(event.action, event.version, event.replaced) for event in state.history],
        "runs": sorted(
            (run.data.tags["regraft.run"], run.info.status, run.data.tags["gate.outcome"], run.data.tags["gate.reason"])
            for run in runs
        ),
        "losses": sorted((metric.step, metric.value) for metric in losses),
    }


def moments(stages, chance):
    """Without end, and through all the stages before any comes again."""
    while True:
        others = [stage for stage in stages if stage not in FIRST_TO_BE_HIT]
        for stage in FIRST_TO_BE_HIT + chance.sample(others, len(others)):
            yield chance.randrange(2), stage, chance.random()


def test_runs_that_are_killed_end_as_unbroken_ones_do(config_file, colours, retrain, tmp_path, monkeypatch):
    nights = [colours(known, train__save_every=5, lora__dropout=0.1) for known in (2, 3)]
    first = outcome_of(retrain(nights[0]))  # In this process, since all forks order their sets alike.
    result, seconds = Command(config_file, nights[1]).finish()
    unbroken = [(first, seconds), (outcome_of(result), seconds)]
    assert [outcome["champion"] for outcome, _ in unbroken] == [1, 2]

    stages, hits = list(unbroken[0][1]), Counter()
    planned = moments(stages, random.Random(0))
    for round_number in count():
        monkeypatch.setenv("REGRAFT_HOME", str(tmp_path / f"round-{round_number}"))
        chosen = list(islice(planned, min(KILLS_IN_A_ROUND, KILLS - hits.total())))
        chosen.sort(key=lambda moment: (stages.index(moment[1]), moment[2]))
        for night, (overrides, (expected, seconds)) in enumerate(zip(nights, unbroken, strict=True)):
            for stage, share in (moment[1:] for moment in chosen if moment[0] == night):
                hits.update(filter(None, [Command(config_file, overrides).kill_in(stage, share, seconds)]))
                assert champion() in (night, night + 1)
            assert outcome_of(Command(config_file, overrides).finish()[0]) == expected
        print(f"{hits.total()} kills:", {stage: hits[stage] for stage in stages})
        if hits.total() >= KILLS:
            break
