"""SIGKILL at seeded moments of two nights' runs, each time followed by the same command.

REGRAFT_TEST_KILLS sets their number, which is spread over the objectives.
The seed fixes each kill's task, and how far into it the kill falls.
"""

import math
import os
import random
from collections import Counter
from contextlib import nullcontext
from itertools import count, islice
from pathlib import Path

import pytest
from mlflow import MlflowClient
from objectives_nights import OBJECTIVES, two_nights

from regraft.records import file_digest
from regraft.registry.client import Registry
from regraft.system import folders
from regraft.tracking.store import tracking_uri

from commands import Command, champion
from forks import fresh_interpreters

ALL_KILLS = int(os.environ.get("REGRAFT_TEST_KILLS", 0))
KILLS = math.ceil(ALL_KILLS / (1 + len(OBJECTIVES))) or 3
"""For each objective."""
FIRST_TO_BE_HIT = ["promote", "train", "merge"]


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


@pytest.fixture
def kill_and_compare(config_file, retrain, tmp_path, monkeypatch):
    def carry_out(nights, seed):
        nights = [night | {"train.save_every": 2, "lora.dropout": 0.1} for night in nights]
        first = outcome_of(retrain(nights[0]))  # In this process, since all forks order their sets alike.
        result, seconds = Command(config_file, nights[1]).finish()
        unbroken = [first, outcome_of(result)]
        assert [outcome["champion"] for outcome in unbroken] == [1, 2]

        stages, hits = list(seconds), Counter()
        planned = moments(stages, random.Random(seed))
        for round_number in count():
            monkeypatch.setenv("REGRAFT_HOME", str(tmp_path / f"round-{round_number}"))
            chosen = sorted(islice(planned, KILLS - hits.total()), key=lambda one: (stages.index(one[1]), one[2]))
            for night, (overrides, expected) in enumerate(zip(nights, unbroken, strict=True)):
                for stage, share in (moment[1:] for moment in chosen if moment[0] == night):
                    hits.update(filter(None, [Command(config_file, overrides).kill_in(stage, share, seconds)]))
                    assert champion() in (night, night + 1)
                assert outcome_of(Command(config_file, overrides).finish()[0]) == expected
            if hits.total() >= KILLS:
                print(f"{hits.total()} kills:", dict(hits))
                return

    return carry_out


def test_runs_that_are_killed_end_as_unbroken_ones_do(colours, kill_and_compare):
    # A fork leaves out most of the start-up, and some of many kills fall into that.
    with fresh_interpreters() if ALL_KILLS else nullcontext():
        kill_and_compare([colours(known) for known in (2, 3)], seed=0)


@pytest.mark.skipif(not ALL_KILLS, reason="runs with 'make test-kills'")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_so_do_those_of_each_other_objective(objective, kill_and_compare):
    with two_nights(objective) as nights:
        kill_and_compare(nights, seed=objective)
