"""Takes a config to a planned run, and finds bad input on the way, before any weights are fetched.

MLflow is imported late: it takes seconds, and a first config can be checked without it.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from logging import LogRecord
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import regraft
from regraft.config.schema import Config
from regraft.config.search_space import tune_space
from regraft.data.chat import read_chat_template
from regraft.data.readers import unchanged
from regraft.data.snapshot import Snapshot, take_snapshot, with_kept_split
from regraft.data.sources import DataFiles
from regraft.data.split import Reading, is_split_by_input
from regraft.data.stats import SUMMARY, DataSummary, PreparedData
from regraft.errors import TransientError
from regraft.evaluation.eval_sets import prepare_sets
from regraft.lora.parents import NO_PARENTS, Parents
from regraft.models.base import (
    DEQUANTIZED,
    Base,
    Pin,
    describe_base,
    pin_base,
    quantization_method,
    require_mergeable,
    stored_quantization,
)
from regraft.objectives.interface import Completed, Objective
from regraft.objectives.registry import resolve_objective, stated_objective
from regraft.records import digest
from regraft.redaction import may_quote, quoting
from regraft.runs.columns import columns_that_matter
from regraft.runs.current_rows import CurrentFiles
from regraft.runs.result import Result
from regraft.runs.run import Run, plan_run
from regraft.runs.shots import with_shots
from regraft.system import folders
from regraft.system.jobs import run_job
from regraft.system.remote_storage import Remote
from regraft.system.silence import limiting_silence
from regraft.tracking import is_blank

if TYPE_CHECKING:
    from regraft.gate.holding import Review
    from regraft.runs.history import History, Tonight
    from regraft.tracking.requests import Request, ResumePoint

log = logging.getLogger(__name__)

_DATA_LAYOUT = 5
"""Raised when the cached files change, so that earlier ones are built again."""


Validated = TypeVar("Validated")
_HandedOver = tuple[object, ExitStack, list[LogRecord]]
_handed_over: ContextVar[list[_HandedOver] | None] = ContextVar("handed_over", default=None)


class RunInputs:
    """Each part is worked out once, when a command or a flow's task first asks for it."""

    def __init__(
        self, config: Config, files: DataFiles | None = None, needs_mlflow: bool = True, is_a_dry_run: bool = False
    ) -> None:
        self.config, self.files = config, files or CurrentFiles(config, needs_mlflow)
        self._is_a_dry_run = is_a_dry_run
        self.resume_point: ResumePoint | None = None
        """Of a flow run that was submitted again. Its data takes the place of today's."""
        self._is_valid, self._needs_mlflow = False, needs_mlflow

    @cached_property
    def objective(self) -> Objective:
        if self.resume_point:
            trained = DataSummary.load(self.resume_point.data_folder / SUMMARY).rows_format
            return stated_objective(self.config) or trained.objective
        return resolve_objective(self.config, lambda: self.files.first_row().fields)

    @cached_property
    def pin(self) -> Pin:
        return self.resume_point.base if self.resume_point else pin_base(self.config.model)

    @cached_property
    def request(self) -> Request:
        from regraft.runs.skip_check import describe_request

        if self.resume_point:
            return self.resume_point.request
        pin = self.pin  # A wrong model is reported before a slow query runs.
        return describe_request(self.config, self.objective, pin, self.files)

    @cached_property
    def standing_result(self) -> Result | None:
        """An earlier run's, if there is nothing new to train on."""
        from regraft.runs.skip_check import find_reason_to_skip

        if self.resume_point:
            return None
        config, count_tokens = (
            self.config,
            partial(self.objective.count_tokens, lambda: self._prepare_data(self.parents)),
        )
        return find_reason_to_skip(
            config.name, config.retrain, self.request, self.files.train, self.columns, count_tokens
        )

    @cached_property
    def columns(self) -> str:
        return columns_that_matter(self.config, self.objective)

    @cached_property
    def dry_run(self) -> RunInputs:
        """With stand-ins for a teacher's new replies, so that bad input is found before any is paid for."""
        if self._is_a_dry_run or self.resume_point or not self.objective.has_a_teacher:
            return self
        return RunInputs(self.config, self.files, self._needs_mlflow, is_a_dry_run=True)

    @cached_property
    def completed(self) -> Completed:
        return self.objective.complete_rows(self.config, self.files, self._is_a_dry_run)

    @property
    def rows(self) -> DataFiles:
        """Those of `files`, with what a teacher adds. Whether a night has anything new is known without them."""
        return self.completed.files

    @cached_property
    def snapshot(self) -> Snapshot:
        return self._remembered_split or self._by_hash

    @cached_property
    def split_files(self) -> DataFiles:
        """They hold out the rows that earlier nights did."""
        kept = self._remembered_split
        return self.rows.with_split(with_kept_split(self.rows.train, kept), []) if kept else self.rows

    @cached_property
    def review(self) -> Review:
        return self._history.review(self.tonight)

    def current_review(self) -> Review:
        """Made again if, say, a held night was accepted while this one trained."""
        if not self.resume_point and self._history.is_outdated():
            del self._history
            self.review = self._history.review(self.tonight)
        return self.review

    @property
    def tonight(self) -> Tonight:
        from regraft.runs.history import Tonight

        return Tonight(self.snapshot, self._layout, self.rows)

    @cached_property
    def _layout(self) -> Reading:
        return self.objective.row_layout(self.config, self.rows.first_row())

    @cached_property
    def _by_hash(self) -> Snapshot:
        reading = [self.config.task, type(self.objective).__name__, self.objective.stated_settings(self.config)]
        return take_snapshot(self.config.data, self._layout, self.rows, reading)

    @cached_property
    def _history(self) -> History:
        from regraft.runs.history import History

        return History(self.config.name, lambda: self._by_hash)

    @cached_property
    def _remembered_split(self) -> Snapshot | None:
        if not is_split_by_input(self.config.data, self.files) or is_blank():
            return None
        try:
            return self._history.with_remembered_sides()
        except TransientError as error:
            if self._needs_mlflow:
                raise
            log.warning("%s. So rows are held out by their hashes, and a run may hold out others.", error.cause)
            return None

    @cached_property
    def base(self) -> Base:
        base = describe_base(self.config.model, self.pin, self.objective.head)
        require_mergeable(base)
        if method := quantization_method(stored_quantization(base.folder)):
            hint = "" if self.config.model.quantization else " To hold it in 4 bits, set model.quantization: nf4."
            log.warning(
                "The base is stored %s. It is trained and merged as a dequantised copy.%s", DEQUANTIZED[method], hint
            )
        return base

    @cached_property
    def parents(self) -> Parents:
        if not self.config.lora.parents:
            return NO_PARENTS
        from regraft.registry.parents import find_parents

        return find_parents(self.config.name, self.config.lora, self.request.training, self.base)

    @cached_property
    def data(self) -> PreparedData:
        return self._data_under(self.parents)

    def _data_under(self, parents: Parents) -> PreparedData:
        folder = self.resume_point.data_folder if self.resume_point else self._prepare_data(parents)
        data = PreparedData(folder=folder, summary=DataSummary.load(folder / SUMMARY), sets={})
        if self.resume_point and data.summary.prompt_format.vision:
            # The mirror has no images. Reading today's rows copies them into the cache again.
            self.files.train + self.files.held_out
        sets = prepare_sets(self.config.evaluate.sets, self.files, data.held_out)
        if not self.config.evaluate.shots:
            return data.model_copy(update={"sets": sets})
        held_out, sets = with_shots(self.config, self.split_files, data.held_out, sets)
        return data.model_copy(update={"sets": sets, "shots": held_out.shots})

    @cached_property
    def run(self) -> Run:
        if self.config.retrain.incremental:
            try:
                return self._plan_tonight()
            except TransientError as error:
                if self._needs_mlflow:
                    raise
                log.warning("%s. So this is the plan of a full retraining, and a run may be incremental.", error.cause)
        return plan_run(self.config, self.objective, self.base, self.data, self.parents)

    def _plan_tonight(self) -> Run:
        from regraft.registry.parents import continuing
        from regraft.runs.incremental import NightPlanner

        config, data, parents = self.config, self.data, self.parents
        examples = self.objective.open_store(data.folder).contents()
        kind, increment = NightPlanner(config.name, config.retrain, self.request, examples).plan()
        if increment:
            parents = continuing(increment.parent, self.base).model_copy(update={"resolved": parents.resolved})
            # The champion has tonight's tokens, so the rows need not be tokenised again with its copy of the tokenizer.
            data = self._data_under(self.parents.model_copy(update={"continued": parents.continued}))
        run = plan_run(config, self.objective, self.base, data, parents, increment.replay if increment else None)
        return run.model_copy(update={"kind": kind})

    def validate(self) -> Run:
        if not self._is_valid:
            if self.config.data.id and not self.resume_point:
                self.snapshot  # noqa: B018  # Taking it finds a row without an id.
            if self.config.train.tune:
                tune_space(self.config)
            if self.config.storage:
                Remote.open(self.config.storage, "storage")
            if self.config.train.deepspeed:
                run_job("Checking train.deepspeed", "regraft.training.deepspeed:check_config", self.run.setup)
        self._is_valid = True
        return self.run

    def _prepare_data(self, parents: Parents) -> Path:
        config, files = self.config, self.split_files

        @unchanged(files.train + files.held_out + files.all_corpora)
        def build(out: Path) -> None:
            log.info("Reading and tokenising the data.")
            self.objective.write_data(config, self.base, files, parents, out)

        key = digest(
            regraft.__version__,
            _DATA_LAYOUT,
            [[(file.label, file.digest, file.weight) for file in side] for side in (files.train, files.held_out)],
            config.data.settings(),
            read_chat_template(config.data.chat_template),
            config.task,
            self.base.pin.revision,
            config.model.new_tokens,
            may_quote(),  # Its warnings name columns.
            *parents.tokenizer_identity,
            *{file.split.digest for file in files.train if file.split},
        )
        more = self.objective.data_key(config, self.base, files, parents)
        return folders.cached("data", digest(key, *more) if more else key, build)


def validate(config: Config) -> Run:
    return RunInputs(config, needs_mlflow=False).validate()


@contextmanager
def guarded(config: Config) -> Iterator[None]:
    """Inside, a step that hangs is ended, and with `evaluate.log_text: false` no message quotes the data."""
    with limiting_silence(config.train.stall_minutes), quoting(config.evaluate.log_text):
        yield


@contextmanager
def handing_over(validated: object, held: ExitStack, logged: list[LogRecord]) -> Iterator[None]:
    """A command validates before it starts Prefect, which takes long. Inside, its flow goes on from there.

    `held` is closed as the flow takes over, and keeps the cache from being cleared until then. The warnings among
    `logged` are given again, for the flow's own logs.
    """
    token = _handed_over.set([(validated, held, logged)])
    try:
        yield
    finally:
        _handed_over.reset(token)


def take_over(kind: type[Validated]) -> Validated | None:
    """What a command has validated, at most once. A deployed run has no command, and validates for itself."""
    waiting = _handed_over.get()
    if not (waiting and isinstance(validated := waiting[0][0], kind)):
        return None
    _, held, logged = waiting.pop()
    held.close()
    for record in (record for record in logged if record.levelno >= logging.WARNING):
        log.handle(record)
    return validated
