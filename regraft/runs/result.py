"""`result.json`: what a finished run reports."""

from pathlib import Path
from typing import Annotated, Any, Self

from regraft.data.summary import DataCounts
from regraft.evaluation.scores import Details, EvalFolder, Scores
from regraft.gate.verdict import Decision
from regraft.lora.start import read_start
from regraft.models.jobs import MERGE_REPORT, PARAMETER_COUNTS, MergeReport, ParameterCounts
from regraft.records import ABSENT_IF_NONE, Record, StoredRecord
from regraft.runs.run import Run
from regraft.training.checkpoints import STATE, TrainingState

ROLES = ("candidate", "base", "champion")


class Evaluation(Record):
    """The part of a result that `regraft evaluate` prints too."""

    metrics: dict[str, Any]
    details: dict[str, Any] = {}

    @classmethod
    def read(cls, folder: EvalFolder, roles: tuple[str, ...]) -> Self:
        def by_role(found: dict[str, Any]) -> dict[str, Any]:
            return {role: found.get(role) for role in roles}

        def shown(details: dict[str, Details]) -> dict[str, Any]:
            return by_role(
                {role: item.model_dump(mode="json", exclude={"vocabulary"}) for role, item in details.items()}
            )

        def metrics(scores: Scores) -> dict[str, Any]:
            return by_role(scores.metrics) | ({"bm25": scores.bm25} if scores.bm25 else {})

        main, sets = folder.scores(), folder.set_scores()
        return cls(
            metrics=metrics(main) | {"sets": {name: metrics(one) for name, one in sets.items()}},
            details=shown(main.details) | {"sets": {name: shown(one.details) for name, one in sets.items()}},
        )


class Result(StoredRecord):
    run_dir: Path | None
    adapter_dir: Path | None
    merged_dir: Path | None
    """A folder is None only after a skip, if this disk does not have it."""
    mlflow_run_id: str
    request: str = ""
    skipped: bool = False
    """Nothing called for a run, so all but the gate's outcome and reason is that of the run before."""
    cached: list[str]
    data: DataCounts
    parents: dict[str, Any] = {}
    train: dict[str, Any]
    merge: dict[str, Any]
    metrics: dict[str, Any]
    details: dict[str, Any] = {}
    gate: Decision | None = None
    notice: Annotated[str | None, ABSENT_IF_NONE] = None
    """What a person must do because of the decision."""


def collect_result(run: Run, decision: Decision, mlflow_run_id: str, cached: list[str], request: str = "") -> Result:
    folder = run.folder
    state = TrainingState.load(folder.adapter / STATE)
    parameters = ParameterCounts.load(folder.adapter / PARAMETER_COUNTS)
    evaluation = Evaluation.read(EvalFolder(root=folder.eval), ROLES)
    return Result(
        run_dir=folder.root,
        adapter_dir=folder.adapter,
        merged_dir=folder.merged,
        mlflow_run_id=mlflow_run_id,
        request=request,
        cached=cached,
        data=run.data.summary.counts,
        parents=read_start(folder.adapter).summary(),
        train={
            **state.content(),
            "tokens_per_second": state.tokens / state.seconds,
            "trainable_parameters": parameters.trainable,
            "total_parameters": parameters.total,
        },
        merge=MergeReport.load(folder.merged / MERGE_REPORT).content(),
        metrics=evaluation.metrics,
        details=evaluation.details,
        gate=decision,
        notice=run.objective.wording.notice if decision.version else None,
    )
