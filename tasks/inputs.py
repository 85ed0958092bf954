"""The tasks that settle what a run is, and whether there is one."""

import logging
from typing import Any

from prefect.runtime import flow_run

from regraft import folders
from regraft.config import Config
from regraft.config.loading import load_carried_config
from regraft.data import preparing
from regraft.data.embedding.formats import wants_an_embedder
from regraft.data.summary import SUMMARY, DataSummary, PreparedData
from regraft.models.base import Base, describe_base, fetch_weights, record_folder
from regraft.models.parents import Parents
from regraft.promotion import parents as named_parents
from regraft.runs.result import Result
from regraft.scheduling.intake import Intake, take_in
from regraft.scheduling.novelty import find_reason_to_skip
from regraft.scheduling.resuming import data_folder, restore_beginning
from regraft.tasks.base import note_reuse, regraft_task
from regraft.tracking.memory import Beginning

log = logging.getLogger(__name__)


@regraft_task
def resolve_config(carried: dict[str, Any], files: list[str], overrides: dict[str, Any]) -> Config:
    return load_carried_config(carried, files, overrides)


@regraft_task
def read_data(config: Config) -> Intake | Beginning:
    was_submitted_before = flow_run.run_count > 1
    return (restore_beginning(config, flow_run.id) if was_submitted_before else None) or take_in(config)


@regraft_task
def find_nothing_new(config: Config, start: Intake | Beginning) -> Result | None:
    return find_reason_to_skip(config, start) if isinstance(start, Intake) else None


@regraft_task
def load_model(config: Config, start: Intake | Beginning) -> Base:
    base = describe_base(config.model, start.base, _is_for_an_embedder(config, start))
    log.info("Base: %s at %s.", base.pin.source, base.pin.revision[:12])
    fetch_weights(base)
    note_reuse(folders.used_before(record_folder(base.pin)))
    return base


def _is_for_an_embedder(config: Config, start: Intake | Beginning) -> bool:
    if isinstance(start, Intake):
        return wants_an_embedder(config, lambda: start.train)
    return DataSummary.load(data_folder(start) / SUMMARY).prompt_format.task == "embedding"


@regraft_task
def find_parents(config: Config, base: Base, start: Intake | Beginning) -> Parents:
    found = named_parents.find_parents(config, start.request.training, base)
    for parent in found.all:
        log.info("%s %s.", "Continuing" if parent is found.continued else "Stacking on", parent.title)
    return found


@regraft_task
def prepare_data(config: Config, base: Base, start: Intake | Beginning, parents: Parents) -> PreparedData:
    if isinstance(start, Intake):
        data = preparing.prepare_data(config, base, start.train, start.held_out, parents, start.corpus)
    else:
        data = preparing.open_prepared(config, data_folder(start))
    counts = data.summary.counts
    log.info("Data: %d rows to train on and %d to evaluate on.", counts.train_rows, counts.eval_rows)
    for warning in data.summary.warnings:
        log.warning("%s", warning)
    note_reuse(folders.used_before(data.folder))
    return data
