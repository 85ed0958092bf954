"""What a run's folder says of it: result.json, its config, its command and packages, and its debug log."""

import logging
import platform
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Self

import yaml

from regraft.data.changes import Changes
from regraft.data.stats import DataCounts
from regraft.evaluation.results import SCORES, Details, EvalFolder, Scores
from regraft.gate.holding import Review
from regraft.gate.policy import Decision
from regraft.lora.files import read_start
from regraft.lora.jobs import PARAMETER_COUNTS, ParameterCounts
from regraft.merge.jobs import MERGE_REPORT, MergeReport
from regraft.records import ABSENT_IF_NONE, Record, StoredRecord, write_atomically
from regraft.redaction import redact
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

        # `regraft evaluate` may be given suites alone.
        main = folder.scores() if (folder.root / SCORES).exists() else Scores(metrics={}, rows={})
        sets = folder.set_scores()
        suites = {
            name: by_role({role: one.metrics for role, one in own.items()})
            for name, own in folder.suite_scores().items()
        }
        return cls(
            metrics=metrics(main)
            | {"sets": {name: metrics(one) for name, one in sets.items()}}
            | ({"suites": suites} if suites else {}),
            details=shown(main.details) | {"sets": {name: shown(one.details) for name, one in sets.items()}},
        )


class DataResult(DataCounts):
    changes: Changes | None = None
    """None without a champion."""
    untrained_labels: list[str] = []
    """Those that only held-out rows have."""

    @classmethod
    def of(cls, counts: DataCounts, review: Review) -> Self:
        return cls(**dict(counts), changes=review.changes, untrained_labels=review.untrained_labels)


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
    data: DataResult
    parents: dict[str, Any] = {}
    train: dict[str, Any]
    merge: dict[str, Any]
    metrics: dict[str, Any]
    details: dict[str, Any] = {}
    findings: Annotated[dict[str, Any] | None, ABSENT_IF_NONE] = None
    """The objective's own figures."""
    gate: Decision | None = None
    notice: Annotated[str | None, ABSENT_IF_NONE] = None
    """What a person must do because of the decision."""

    def in_a_sentence(self) -> str:
        return f"{self.gate.headline}: {self.gate.reason}" if self.gate else "It has not faced the gate."


def collect_result(
    run: Run, decision: Decision, mlflow_run_id: str, cached: list[str], request: str = "", review: Review | None = None
) -> Result:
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
        data=DataResult.of(run.data.summary.counts, review or Review()),
        parents=read_start(folder.adapter).summary(),
        train={
            **state.content(),
            "tokens_per_second": state.tokens / state.seconds,
            "trainable_parameters": parameters.trainable,
            "total_parameters": parameters.total,
            **(run.kind.summary() if run.kind else {}),
        },
        merge=MergeReport.load(folder.merged / MERGE_REPORT).content(),
        metrics=evaluation.metrics,
        details=evaluation.details,
        findings=run.objective.findings(run).figures or None,
        gate=decision,
        notice=run.objective.wording.notice if decision.version else None,
    )


class Environment(StoredRecord):
    command: str
    python: str
    platform: str
    packages: dict[str, str]


def record_provenance(run: Run) -> bool:
    """Returns whether the run folder held this very config already."""
    folder = run.folder
    text = yaml.safe_dump(run.config.shareable(), sort_keys=False, allow_unicode=True)
    unchanged = folder.config.is_file() and folder.config.read_text(encoding="utf-8") == text
    write_atomically(folder.config, text)
    Environment(
        command=shlex.join(map(redact, sys.argv)),
        python=platform.python_version(),
        platform=platform.platform(),
        packages=_package_versions(),
    ).save(folder.root / "environment.json")
    return unchanged


@cache
def _package_versions() -> dict[str, str]:
    """A distribution parses its file again for each of its own attributes."""
    described = (found.metadata for found in metadata.distributions())
    return dict(sorted((one["Name"], one["Version"]) for one in described if one and "Name" in one))


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class DebugLog(logging.Handler):
    """Holds records back until the run has a name, and so a folder to keep them in."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(RedactingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._pending: list[str] = []
        self._path: Path | None = None

    def keep_in(self, folder: Path, name: str = "debug.log") -> None:
        self._path = folder / name
        self._write()

    def emit(self, record: logging.LogRecord) -> None:
        self._pending.append(self.format(record) + "\n")
        try:
            self._write()
        except OSError:  # A full disk is reported by the work that hits it, and must not hide that report.
            self._pending.clear()

    def _write(self) -> None:
        if self._path:
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._pending)
            self._pending.clear()


@contextmanager
def listening(handler: logging.Handler) -> Iterator[None]:
    """Passes all that regraft logs to `handler`."""
    logger = logging.getLogger("regraft")
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
