"""Names a tune by what its result depends on, keeps it in MLflow, and writes the winner's files."""

import json
import logging
import math
import os
from importlib import metadata
from pathlib import Path
from typing import Any

import regraft
from regraft.config.choosing import Choices
from regraft.config.spaces import DEEPSPEED, ENGINE_KEYS
from regraft.models import machine
from regraft.models.memory_limits import main_memory, process_limits
from regraft.records import StoredRecord, digest, write_atomically
from regraft.runs.run import Run
from regraft.search.engine.candidates import STAGE, ZERO, configured, setup_with
from regraft.search.engine.climb import speed_of
from regraft.search.engine.searching import find_fastest
from regraft.search.layer_file import as_sections, write_layer
from regraft.search.ledger import Search
from regraft.search.recording import recorded
from regraft.search.trials import Trial

log = logging.getLogger(__name__)

_JSON = "deepspeed.json"


class TuneResult(StoredRecord):
    tune_dir: Path
    config_file: Path
    deepspeed_file: Path
    mlflow_run_id: str
    reused: bool
    best: dict[str, Any]
    trials: list[dict[str, Any]]
    pruned: list[dict[str, str]]


def tune_of(run: Run) -> Search:
    config, train = run.config, run.config.train
    engine = {key: getattr(train, key.removeprefix("train.")) for key in (*ENGINE_KEYS, "train.fast_path", DEEPSPEED)}
    adapter = {key: value for key, value in config.lora.identity().items() if key not in ("alpha", "lr_ratio")}
    model = run.base.pin.revision, run.plan.precision, config.model.quantization, adapter, config.model.new_tokens
    software = regraft.__version__, *map(metadata.version, ("torch", "transformers", "deepspeed"))
    key = digest(model, _data_shape(run), _hardware(), run.setup.ranks, software, engine, config.tune.space)
    return Search(model=config.name, kind="tune", key=digest(key, config.tune.steps))


def _data_shape(run: Run) -> list[object]:
    """To the nearest power of two, so that a night's new rows seldom call for a new search."""
    counts, longest = run.data.summary.counts, run.row_sizes.longest
    lengths = counts.train_tokens / counts.train_sequences, counts.label_tokens / counts.train_sequences, longest
    return [
        run.plan.batch_size,
        [round(math.log2(length)) for length in lengths],
        run.objective.stated_settings(run.config),
    ]


def _hardware() -> list[object]:
    if machine.gpu_count():
        return [machine.device_names(), round(machine.gpu_memory() / 2**30)]
    threads = os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))
    return [machine.device_names(), threads, round(main_memory() / 2**29), process_limits()]


def tune(run: Run, again: bool = False) -> TuneResult:
    search = tune_of(run)
    with recorded(search, _metrics, again) as (ledger, recorder):
        before = ledger.entries.revision
        best = find_fastest(run, ledger)
        _write_winner(search, run, best)
        result = TuneResult(
            tune_dir=search.folder,
            config_file=search.best,
            deepspeed_file=search.folder / _JSON,
            mlflow_run_id=recorder.tracker.run_id,
            reused=ledger.entries.revision == before,
            best=_shown(best),
            trials=list(map(_shown, ledger.trials)),
            pruned=[{"name": name, "reason": reason} for name, reason in ledger.entries.pruned.items()],
        )
        result.save(search.folder / "result.json")
        recorder.name_best(best, [result.config_file, result.deepspeed_file])
    log.info("The fastest settings are %s, at %s tokens/s.", best.name, f"{speed_of(best):,.0f}")
    return result


def with_settings(run: Run, choices: Choices) -> Run:
    return run.model_copy(update={"setup": setup_with(run, choices)})


def _write_winner(search: Search, run: Run, best: Trial) -> None:
    train = configured(run.config, best.choices).shareable()["train"]
    present, removed = _apart_from_nulls(train["deepspeed"] or {}, "deepspeed")
    write_atomically(search.folder / _JSON, json.dumps(present, indent=2) + "\n")
    chosen = {key for key in best.choices if not key.startswith(DEEPSPEED)} | (
        {ZERO} if STAGE in best.choices else set()
    )
    own = as_sections({key: train[key.removeprefix("train.")] for key in sorted(chosen)}).get("train", {})
    # A layer leaves the keys that it does not name, so those that the winner goes without are named.
    sections = {"train": own | {"tune": False, "deepspeed": _JSON} | dict.fromkeys(removed)}
    write_layer(search.best, sections, f"The fastest of regraft tune on {machine.device_names()[0]}: {best.name}")


def _apart_from_nulls(settings: dict[str, Any], prefix: str) -> tuple[dict[str, Any], list[str]]:
    """The settings without their nulls, and the dotted keys of those."""
    present, removed = {}, []
    for name, value in settings.items():
        if value is None:
            removed.append(f"{prefix}.{name}")
        elif isinstance(value, dict):
            present[name], inner = _apart_from_nulls(value, f"{prefix}.{name}")
            removed += inner
        else:
            present[name] = value
    return present, removed


def _shown(trial: Trial) -> dict[str, Any]:
    memory = {name: trial.figures.get(name) for name in ("peak_memory", "estimated_memory")}
    return {
        **trial.model_dump(include={"name", "status", "cause", "seconds"}),
        "tokens_per_second": speed_of(trial) if trial.status == "ok" else None,
        **{name: size and round(size) for name, size in memory.items()},
        "measurements": trial.measured,
        "loss": trial.figures.get("loss"),
        "settings": trial.choices,
    }


def _metrics(trial: Trial) -> dict[str, float]:
    memory = {f"{name}_gib": size / 2**30 for name, size in trial.figures.items() if name.endswith("_memory")}
    return memory | ({"tokens_per_second": speed_of(trial)} if trial.status == "ok" else {})
