"""python benchmarks/tuning.py CONFIG... [--KEY=VALUE...]

Compares `regraft tune` with an exhaustive search of the same space, and the memory estimate with the measured peaks.
Each search has a REGRAFT_HOME of its own, so that neither reuses the other's trials. If they name different winners,
the two are timed in turns, since a shared machine's speed drifts by more than they may differ.
"""

import json
import os
import subprocess
import sys
import tempfile
from statistics import fmean, median
from typing import Any
from unittest import mock

from regraft.cli.main import parse_arguments
from regraft.config import load_config
from regraft.lora.jobs import ensure_initial_adapter
from regraft.runs.validation import validate
from regraft.search.tune import with_settings
from regraft.training.launch import TimingJob, time_steps

_ROUNDS = 6


def tune(*words: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as home:
        environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
        command = [sys.executable, "-m", "regraft", "tune", *words, "--json"]
        done = subprocess.run(command, env=environment | {"REGRAFT_HOME": home}, stdout=subprocess.PIPE, check=True)
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def in_turns(words: list[str], choice: dict[str, Any], best: dict[str, Any]) -> None:
    """Who goes first alternates, so that a steady drift favours neither."""
    arguments, speeds = parse_arguments(["tune", *words]), {choice["name"]: [], best["name"]: []}
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, REGRAFT_HOME=home):
        run = validate(load_config(arguments.configs, arguments.overrides | {"train.tune": True}))
        ensure_initial_adapter(run.adapter_job)
        for trial in [choice, best, best, choice] * (_ROUNDS // 2):
            job = TimingJob(training=with_settings(run, trial["settings"]).train_job, warm_up=[4], timed=[1, 2, 3])
            speeds[trial["name"]].append(round(time_steps(job).tokens_per_second))
    share = fmean(speeds[choice["name"]]) / fmean(speeds[best["name"]])
    print(f"In turns: {speeds}. The choice has {share:.1%} of the other's mean speed.")


def count(result: dict[str, Any]) -> str:
    trials = result["trials"]
    runs = sum(len(trial["measurements"]) + (trial["status"] != "ok") for trial in trials)
    lost = sum(trial["status"] == "out_of_memory" for trial in trials)
    minutes = sum(trial["seconds"] for trial in trials) / 60
    return f"{len(trials)} settings in {runs} trials ({lost} out of memory), {minutes:.1f} minutes"


def row(trial: dict[str, Any]) -> str:
    speed, peak = trial["tokens_per_second"], trial["peak_memory"]
    measured = f"{speed:,.0f} | {peak / 2**30:.2f}" if speed else f"{trial['status']} | "
    return f"| {trial['name']} | {measured} | {trial['estimated_memory'] / 2**30:.2f} |"


def main(words: list[str]) -> None:
    climbed, every = tune(*words), tune(*words, "--tune.exhaustive=true")
    measured = {trial["name"]: trial for trial in every["trials"] if trial["status"] == "ok"}
    choice, best = climbed["best"]["name"], every["best"]
    share = measured[choice]["tokens_per_second"] / best["tokens_per_second"] if choice in measured else 0
    errors = [trial["estimated_memory"] / trial["peak_memory"] - 1 for trial in measured.values()]
    print("| Trial | Tokens/s | Peak, GiB | Estimate |\n|---|---|---|---|", *map(row, every["trials"]), sep="\n")
    print(f"\nExhaustive: {count(every)}. Its best is {best['name']}.")
    print(f"tune: {count(climbed)}. Its choice, {choice}, has {share:.1%} of that speed in the exhaustive search.")
    typical = median(map(abs, errors))
    print(f"The estimate is off by {min(errors):+.0%} to {max(errors):+.0%}, and by {typical:.0%} as a median.")
    if choice != best["name"]:
        in_turns(words, climbed["best"], best)


if __name__ == "__main__":
    main(sys.argv[1:])
