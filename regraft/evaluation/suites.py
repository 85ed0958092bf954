"""Tasks of lm-evaluation-harness: checks them before any training, and scores models on them, once each."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from regraft.config.schema.evaluation import Guard, SuiteConfig, names_a_task_file
from regraft.errors import InputError, suggest
from regraft.evaluation.results import EvalFolder, SuiteScores
from regraft.inference.eval_model import EvalModel
from regraft.objectives.interface import Objective
from regraft.records import Record, digest, file_digest
from regraft.system import folders
from regraft.system.folders import user_path
from regraft.system.jobs import run_with_progress

_HARNESS, _SCORES = "regraft.evaluation.harness", "scores.json"


class Suite(Record):
    settings: SuiteConfig
    content: str
    """A digest of the harness's version, and of its tasks' settings and samples."""
    means: list[str]
    """The metrics that have a score for each sample."""

    @property
    def identity(self) -> object:
        return [portable_suite(self.settings), self.content]


class DescribingJob(Record):
    suites: list[SuiteConfig]
    out: Path


class SuiteJob(Record):
    model: EvalModel
    settings: SuiteConfig
    out: Path


def portable_suite(suite: SuiteConfig) -> object:
    """For digests: a task file counts by its content, with that of the Python files beside it."""
    files = []
    if names_a_task_file(suite.task):
        if not (file := user_path(suite.task)).is_file():
            raise InputError(f"evaluate.suites: {file} does not exist. Check the path.")
        files = [file, *sorted(file.parent.glob("*.py"))]
    return [suite.model_dump() | {"task": suite.name}, *map(file_digest, files)]


def find_suites(listed: list[SuiteConfig], guards: list[Guard], objective: Objective) -> list[Suite]:
    if not listed:
        return []
    if not objective.writes_tokens:
        raise InputError(f"evaluate.suites are for language models, and this is {objective.head.makes}. Remove them.")
    if not find_spec("lm_eval"):
        raise InputError("evaluate.suites needs lm-evaluation-harness. Run: pip install 'regraft[suites]'")
    list(map(portable_suite, listed))
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        job = DescribingJob(suites=listed, out=Path(scratch, "suites.jsonl"))
        run_with_progress("Reading the suites", f"{_HARNESS}:describe_suites", job)
        suites = list(map(Suite.model_validate_json, job.out.read_bytes().splitlines()))
    for guard, suite in product(guards, suites):
        if guard.suite == suite.settings.name and guard.metric not in suite.means:
            remedy = suggest(guard.metric, suite.means) if suite.means else "Remove the guard."
            raise InputError(f"gate.guards: {guard.suite} has no '{guard.metric}' for each sample. {remedy}")
    return suites


def write_suite_scores(models: Mapping[str, EvalModel], suites: Sequence[Suite], folder: EvalFolder) -> None:
    for suite, (role, model) in product(suites, models.items()):
        if model.metadata and not model.objective.writes_tokens:  # such as a classifier that is the champion
            continue
        key = digest(model.content, model.dtype, suite.identity)
        scores = SuiteScores.load(folders.cached("suites", key, partial(_score, model, suite.settings)) / _SCORES)
        (file := folder.of_suite(suite.settings.name, role)).parent.mkdir(parents=True, exist_ok=True)
        scores.save(file)


def _score(model: EvalModel, settings: SuiteConfig, out: Path) -> None:
    job = SuiteJob(model=model, settings=settings, out=out / _SCORES)
    run_with_progress(f"{settings.name} on {model.title}", f"{_HARNESS}:score_suite", job)
