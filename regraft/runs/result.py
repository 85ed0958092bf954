"""`result.json`: what a finished run reports."""

from pathlib import Path
from typing import Any

from regraft.data.summary import DataCounts
from regraft.evaluation.jobs import SCORES, Scores
from regraft.models.jobs import MERGE_REPORT, PARAMETER_COUNTS, MergeReport, ParameterCounts
from regraft.records import StoredRecord
from regraft.runs.run import Run
from regraft.training.checkpoints import STATE, TrainingState


class Result(StoredRecord):
    run_dir: Path
    adapter_dir: Path
    merged_dir: Path
    mlflow_run_id: str
    cached: list[str]
    data: DataCounts
    train: dict[str, Any]
    merge: dict[str, Any]
    metrics: dict[str, dict[str, float]]


def collect_result(run: Run, mlflow_run_id: str, cached: list[str]) -> Result:
    folder = run.folder
    state = TrainingState.load(folder.adapter / STATE)
    parameters = ParameterCounts.load(folder.adapter / PARAMETER_COUNTS)
    return Result(
        run_dir=folder.root,
        adapter_dir=folder.adapter,
        merged_dir=folder.merged,
        mlflow_run_id=mlflow_run_id,
        cached=cached,
        data=run.data.summary.counts,
        train={
            **state.content(),
            "tokens_per_second": state.tokens / state.seconds,
            "trainable_parameters": parameters.trainable,
            "total_parameters": parameters.total,
        },
        merge=MergeReport.load(folder.merged / MERGE_REPORT).content(),
        metrics=Scores.load(folder.eval / SCORES).metrics,
    )
