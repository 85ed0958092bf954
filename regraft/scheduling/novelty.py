"""Decides whether tonight's data calls for a run: it may be unchanged, hardly grown, or suspiciously small."""

import io
import logging
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from regraft import folders
from regraft.config.schema import RetrainConfig
from regraft.data.census import distinct_rows
from regraft.data.files import DataFile
from regraft.gate.verdict import Decision
from regraft.home import home
from regraft.runs.folder import RunFolder
from regraft.runs.result import Result
from regraft.scheduling.shrinkage import require_whole_export
from regraft.tracking.memory import Answered, Request, latest_answer
from regraft.tracking.registry import Registry
from regraft.tracking.tracker import Tracker
from regraft.tracking.versions import Standings

log = logging.getLogger(__name__)

_ROW_IDS = "row_ids.npy"


def find_reason_to_skip(name: str, retrain: RetrainConfig, request: Request, train: list[DataFile]) -> Result | None:
    """An earlier run's result, saying why it still stands. None when there is work to do."""
    if retrain.force:
        return None
    same = latest_answer(name, request, "key")
    if same and same.is_finished and (result := _unchanged(name, same)):
        return result
    require_whole_export(name, request, retrain.max_shrink)
    return None if same else _too_few_new_rows(name, request, train, retrain.min_new_rows)


def keep_skip(earlier: Result, cached: list[str]) -> Result:
    """result.json stays what the command prints, unless a process is at work in its folder."""
    result = earlier.model_copy(update={"cached": cached})
    if result.run_dir:
        with folders.if_free(result.run_dir) as is_free:
            if is_free:
                result.save(RunFolder(root=result.run_dir).result)
    return result


def remember_rows(tracker: Tracker, train: list[DataFile]) -> None:
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        np.save(Path(scratch, _ROW_IDS), distinct_rows(train))
        tracker.log_file(Path(scratch, _ROW_IDS))


def _unchanged(name: str, past: Answered) -> Result | None:
    result = None if _needs_repair(past) else _result_of(past)
    if not (result and result.gate):
        return None
    fate = _fate(past, result.gate, Registry(name).read())
    return _skipped(result, f"The rows and settings are those of {past.run}. {fate}") if fate else None


def _fate(past: Answered, decision: Decision, standings: Standings) -> str | None:
    """What became of that run's model. None if the registry has changed so that its decision no longer holds."""
    if decision.version:
        version = standings.versions.get(decision.version)
        is_same = version and version.model == past.run
        return f"That model is {version.title}, {standings.standing_of(version)}." if version and is_same else None
    champion = standings.champion
    return "That model was not promoted." if decision.compared_with == (champion and champion.number) else None


def _too_few_new_rows(name: str, request: Request, train: list[DataFile], wanted: int) -> Result | None:
    past = latest_answer(name, request, "settings") if wanted else None
    if not past or past.request.sources != request.sources:
        return None
    known, result = past.read_artifact(_ROW_IDS), _result_of(past)
    if not (known and result):
        log.warning("MLflow has lost files of %s, so new rows cannot be counted and the run goes ahead.", past.run)
        return None
    new = len(np.setdiff1d(distinct_rows(train), np.load(io.BytesIO(known)), assume_unique=True))
    reason = f"New rows since {past.run}: {new:,}. retrain.min_new_rows asks for {wanted:,}."
    return _skipped(result, reason) if new < wanted else None


def _folder_of(past: Answered) -> RunFolder:
    return RunFolder(root=home("runs") / Path(past.run).name)


def _needs_repair(past: Answered) -> bool:
    """A run folder that is here should be whole, unless it was trimmed."""
    folder = _folder_of(past)
    if not folder.root.exists() or folder.trimmed.exists():
        return False
    intact = all(map(folders.looks_intact, (folder.adapter, folder.merged, folder.eval)))
    return not (intact and folder.report.is_file() and _local_result(past))


def _local_result(past: Answered) -> Result | None:
    with suppress(OSError, ValueError):
        result = Result.load(_folder_of(past).result)
        return result if result.request == past.request.key else None
    return None


def _result_of(past: Answered) -> Result | None:
    """With the folders that this machine has of it."""
    folder, result = _folder_of(past), _local_result(past)
    if not result and (stored := past.read_artifact(folder.result.name)):
        result = Result.parse(stored, f"The result of {past.run}")
    places = {"run_dir": folder.root, "adapter_dir": folder.adapter, "merged_dir": folder.merged}
    return result and result.model_copy(update={key: path if path.is_dir() else None for key, path in places.items()})


def _skipped(result: Result, reason: str) -> Result:
    gate = result.gate and result.gate.model_copy(update={"outcome": "unchanged", "promoted": False, "reason": reason})
    return result.model_copy(update={"gate": gate, "skipped": True, "notice": None})
