"""The outcomes of earlier nights in MLflow, from which a worker with an empty disk scores only new rows."""

from functools import cached_property

from regraft.evaluation.results import KEPT_OUTCOMES, KeptOutcomes, Outcome, Outcomes
from regraft.registry.versions import Version
from regraft.tracking.requests import latest_trusted_run
from regraft.tracking.tracker import read_artifact


class PastOutcomes:
    """Of the last run that was decided, and of the champion's."""

    def __init__(self, name: str, champion: Version | None) -> None:
        self._name, self._champion = name, champion

    def find(self, scoring_key: str) -> Outcomes | None:
        if scoring_key not in self._files:
            return None
        run_id, file, basis = self._files[scoring_key]
        lines = (read_artifact(run_id, f"eval/{file}") or b"").splitlines()
        rows = [row for row in map(Outcome.model_validate_json, lines) if not row.is_erased]
        return Outcomes(rows=rows, too_long=0, labels=[], vocabulary="", basis=basis)

    @cached_property
    def _files(self) -> dict[str, tuple[str, str, str]]:
        runs, files = (self._champion, latest_trusted_run(self._name)), dict[str, tuple[str, str, str]]()
        for run_id in dict.fromkeys(run.mlflow_run_id for run in runs if run and run.mlflow_run_id):
            if stored := read_artifact(run_id, f"eval/{KEPT_OUTCOMES}"):
                kept = KeptOutcomes.parse(stored, f"The MLflow run {run_id}")
                files |= {key: (run_id, *place) for key, place in kept.files.items()}
        return files
