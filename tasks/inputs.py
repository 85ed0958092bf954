"""The tasks that settle what a run is."""

import logging
from typing import Any

from regraft import folders
from regraft.config import Config, load_config
from regraft.data import preparing
from regraft.data.summary import PreparedData
from regraft.models.base import Base, describe_base, fetch_weights, record_folder
from regraft.tasks.base import note_reuse, regraft_task

log = logging.getLogger(__name__)


@regraft_task
def resolve_config(files: list[str], overrides: dict[str, Any]) -> Config:
    return load_config(files, overrides)


@regraft_task
def load_model(config: Config) -> Base:
    base = describe_base(config.model)
    log.info("Base: %s at %s.", base.pin.source, base.pin.revision[:12])
    fetch_weights(base)
    note_reuse(folders.used_before(record_folder(base.pin)))
    return base


@regraft_task
def prepare_data(config: Config, base: Base) -> PreparedData:
    data = preparing.prepare_data(config, base)
    counts = data.summary.counts
    log.info("Data: %d rows to train on and %d to evaluate on.", counts.train_rows, counts.eval_rows)
    for warning in data.summary.warnings:
        log.warning("%s", warning)
    note_reuse(folders.used_before(data.folder))
    return data
