"""Decides whether tonight's data calls for a run: it may be unchanged, hardly grown, or suspiciously small."""

import io
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from regraft.config import Config
from regraft.config.schema.training import RetrainConfig
from regraft.data.readers import DataFile
from regraft.data.row_ids import ALL_COLUMNS, RowIds, distinct_rows, rows_digest
from regraft.data.sources import DataFiles, corpus_files, listed
from regraft.errors import InputError
from regraft.gate.policy import Decision
from regraft.models.base import Pin
from regraft.models.metadata import TOKENIZATION
from regraft.objectives.interface import Objective, TokenCounts
from regraft.records import digest
from regraft.registry.client import Registry
from regraft.registry.parents import parents_in_a_request
from regraft.registry.versions import RegistryState
from regraft.runs.columns import columns_that_matter
from regraft.runs.folder import RunFolder
from regraft.runs.identity import settings_digest, training_digest
from regraft.runs.result import Result
from regraft.system import folders
from regraft.system.folders import home
from regraft.tracking.requests import DecidedRun, Request, latest_decided_run
from regraft.tracking.tracker import Tracker, read_hashes

log = logging.getLogger(__name__)

ROW_IDS, _READ_IDS = "row_ids.npy", "read_ids.npy"
"""Of the whole rows, and of only the columns that matter."""
TokenCounter = Callable[[RowIds | None], TokenCounts | None]
"""Counts the training tokens of these rows, or of all. It gives None if no release has tokenised them otherwise."""


def describe_request(config: Config, objective: Objective, base: Pin, files: DataFiles) -> Request:
    """It needs no tokenizer and no weights."""
    found = {"data.train": files.train, "data.eval": files.held_out, **files.sets}
    # A changed document calls for a new evaluation, although no row has changed.
    corpora = {f"{key}.corpus": corpus_files([], own) for key, own in files.sets.items()}
    found |= {key: own for key, own in {"data.corpus": files.all_corpora, **corpora}.items() if own}
    exported = files.as_exported  # Feedback and erasing change the rows, but are no sign of a broken export.
    counted = found | {"data.train": exported.train, "data.eval": exported.held_out, **exported.sets}
    rows, parents = (
        {key: rows_digest(own) for key, own in found.items() if own},
        parents_in_a_request(config.name, config.lora),
    )
    trained_on, read = objective.training_rows(config, files, rows), rows | _read_rows(config, objective, files)
    return Request(
        settings=settings_digest(config, base, parents),
        rows=digest(rows | {"data.train": trained_on[0]}),
        read_rows=digest(read | {"data.train": objective.training_rows(config, files, read)[0]}),
        training=training_digest(config, base, parents, trained_on),
        recipe=training_digest(config, base, parents, [digest(_stated_weights(config))]),
        sources={key: digest(written) for key, written in _written_sources(config).items() if key in found},
        row_counts=count_rows(counted),
        tokenization=TOKENIZATION,
    )


def _stated_weights(config: Config) -> dict[int, float]:
    weights = (getattr(source, "weight", 1) for source in listed(config.data.train))
    return {place: weight for place, weight in enumerate(weights) if weight != 1}


def _read_rows(config: Config, objective: Objective, files: DataFiles) -> dict[str, str]:
    sources = [("data.train", files.train, ""), ("data.eval", files.held_out, "")]
    sources += [(key, own, name) for name, (key, own) in zip(config.evaluate.sets, files.sets.items(), strict=False)]
    return {key: rows_digest(own, columns_that_matter(config, objective, name)) for key, own, name in sources if own}


def count_rows(found: dict[str, list[DataFile]]) -> dict[str, dict[int, int]]:
    return {
        key: {
            n: len(distinct_rows([file for file in files if file.entry == n])) for n in {file.entry for file in files}
        }
        for key, files in found.items()
    }


def _written_sources(config: Config) -> dict[str, Any]:
    """With references unresolved, so that `exports/${DAY}.csv` is the same source every night."""
    written = config.shareable()
    sets = {f"evaluate.sets.{name}": settings["path"] for name, settings in written["evaluate"]["sets"].items()}
    data = written["data"]
    corpus = data["corpus"] or [data["train"], data["eval"]]
    return {"data.train": data["train"], "data.eval": data["eval"], "data.corpus": corpus, **sets}


def find_reason_to_skip(
    name: str, retrain: RetrainConfig, request: Request, train: list[DataFile], columns: str, count_tokens: TokenCounter
) -> Result | None:
    """An earlier run's result, saying why it still stands. None when there is work to do."""
    if retrain.force:
        return None
    same = latest_decided_run(name, request, "read_key") or latest_decided_run(name, request, "key")
    if same and same.is_finished and (result := _unchanged(name, same)):
        return result if _had_todays_tokens(same, result, lambda: count_tokens(None)) else None
    check_row_counts(name, request, retrain.max_shrink)
    past = latest_decided_run(name, request, "settings") if retrain.min_new_rows and not same else None
    if not (past and (result := _too_few_new_rows(name, past, request, train, columns, retrain.min_new_rows))):
        return None
    return result if _had_todays_tokens(past, result, lambda: count_tokens(_rows_of(past))) else None


def _had_todays_tokens(past: DecidedRun, result: Result, count: Callable[[], TokenCounts | None]) -> bool:
    """An earlier release may have tokenised the same rows wrongly. Every correction changes these counts."""
    if past.request.tokenization == TOKENIZATION or not (today := count()):
        return True
    if today != (result.data.train_tokens, result.data.label_tokens):
        log.info("This regraft makes other tokens of the rows than %s was trained on, so the run goes ahead.", past.run)
        return False
    past.confirm_tokenization(TOKENIZATION)
    return True


def _rows_of(past: DecidedRun) -> RowIds:
    known = read_hashes(past.mlflow_run_id, ROW_IDS)
    return np.empty(0, np.uint64) if known is None else known


def keep_skip(earlier: Result, cached: list[str]) -> Result:
    """result.json stays what the command prints, unless a process is at work in its folder."""
    result = earlier.model_copy(update={"cached": cached})
    if result.run_dir:
        with folders.if_free(result.run_dir) as is_free:
            if is_free:
                result.save(RunFolder(root=result.run_dir).result)
    return result


def remember_rows(tracker: Tracker, train: list[DataFile], columns: str) -> None:
    tracker.log_hashes(ROW_IDS, distinct_rows(train))
    tracker.log_hashes(_READ_IDS, distinct_rows(train, columns))


def _unchanged(name: str, past: DecidedRun) -> Result | None:
    result = None if _needs_repair(past) else _result_of(past)
    if not (result and result.gate):
        return None
    state = Registry(name).read()
    if result.gate.held and state.hold and state.hold.run == past.run:
        return _skipped(result, f"The rows and settings are those of {past.run}. {state.hold.reason}", held=True)
    if state.champion and state.champion.has_learnt_erased_rows and state.champion.model == past.run:
        return None  # It may have them only from a parent, which a new training leaves out.
    fate = None if _is_unsettled(past, result.gate, state) else _what_became_of(past, result.gate, state)
    return _skipped(result, f"The rows and settings are those of {past.run}. {fate}") if fate else None


def _is_unsettled(past: DecidedRun, decision: Decision, state: RegistryState) -> bool:
    """Whether it was held, and its hold has ended without a person's accepting it."""
    version = state.versions.get(decision.version or 0)
    is_accepted = (state.accepted and state.accepted.run == past.run) or (version and not version.was_only_held)
    return decision.held and not is_accepted


def _what_became_of(past: DecidedRun, decision: Decision, state: RegistryState) -> str | None:
    """What became of that run's model. None if the registry has changed so that its decision no longer holds."""
    if decision.version:
        version = state.versions.get(decision.version)
        is_same = version and version.model == past.run
        return f"That model is {version.title}, {state.status_of(version)}." if version and is_same else None
    champion = state.incumbent
    return "That model was not promoted." if decision.compared_with == (champion and champion.number) else None


def _too_few_new_rows(
    name: str, past: DecidedRun, request: Request, train: list[DataFile], columns: str, wanted: int
) -> Result | None:
    if past.request.sources != request.sources:
        return None
    read_ids, result = past.read_artifact(_READ_IDS), _result_of(past)
    known = read_ids or past.read_artifact(ROW_IDS)
    if not (known and result):
        log.warning("MLflow has lost files of %s, so new rows cannot be counted and the run goes ahead.", past.run)
        return None
    state = Registry(name).read()
    if (result.gate and result.gate.held) or state.hold:  # Mended data may have no new row.
        return None
    if state.champion and state.champion.has_learnt_erased_rows:
        return None
    new = len(
        np.setdiff1d(
            distinct_rows(train, columns if read_ids else ALL_COLUMNS), np.load(io.BytesIO(known)), assume_unique=True
        )
    )
    reason = f"New rows since {past.run}: {new:,}. retrain.min_new_rows asks for {wanted:,}."
    return _skipped(result, reason) if new < wanted else None


def _folder_of(past: DecidedRun) -> RunFolder:
    return RunFolder(root=home("runs") / Path(past.run).name)


def _needs_repair(past: DecidedRun) -> bool:
    """A run folder that is here should be whole, unless it was trimmed."""
    folder = _folder_of(past)
    if not folder.root.exists() or folder.trimmed.exists():
        return False
    intact = all(map(folders.looks_intact, (folder.adapter, folder.merged, folder.eval)))
    return not (intact and folder.report.is_file() and _local_result(past))


def _local_result(past: DecidedRun) -> Result | None:
    with suppress(OSError, ValueError):
        result = Result.load(_folder_of(past).result)
        return result if result.request == past.request.key else None
    return None


def _result_of(past: DecidedRun) -> Result | None:
    """With the folders that this machine has of it."""
    folder, result = _folder_of(past), _local_result(past)
    if not result and (stored := past.read_artifact(folder.result.name)):
        result = Result.parse(stored, f"The result of {past.run}")
    places = {"run_dir": folder.root, "adapter_dir": folder.adapter, "merged_dir": folder.merged}
    return result and result.model_copy(update={key: path if path.is_dir() else None for key, path in places.items()})


def _skipped(result: Result, reason: str, held: bool = False) -> Result:
    said = {"outcome": "unchanged", "promoted": False, "reason": reason, "held": held}
    gate = result.gate and result.gate.model_copy(update=said)
    return result.model_copy(update={"gate": gate, "skipped": True, "notice": None})


def check_row_counts(name: str, request: Request, max_shrink: float) -> None:
    """Only a source that is named as before is compared: naming another one is a decision, not an accident."""
    if past := latest_decided_run(name, request, "train_source"):
        alike = [key for key, source in request.sources.items() if source == past.request.sources.get(key)]
        require_unshrunk({key: request.row_counts[key] for key in alike}, past.request, past.run, max_shrink)


def require_unshrunk(counts: dict[str, dict[int, int]], earlier: Request, run: str, max_shrink: float) -> None:
    for key, by_entry in counts.items():
        for entry, count in by_entry.items():
            before = earlier.row_counts.get(key, {}).get(entry, 0)
            if before - count > before * max_shrink:
                source = f"Source {entry + 1} of {key}" if len(by_entry) > 1 else key
                raise InputError(
                    f"{source} has {count:,} distinct rows, but had {before:,} in {run}, so the export may be broken. "
                    "Repair it. If it is right, run once with retrain.force: true, or raise retrain.max_shrink."
                )
