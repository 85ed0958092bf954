"""Prepares the data that a config names, or reuses what was prepared from the same content."""

import logging
from pathlib import Path

import regraft
from regraft import folders
from regraft.config import Config
from regraft.data.building import DataBuilder
from regraft.data.chat_template import read_chat_template
from regraft.data.sets import prepare_sets
from regraft.data.sources import DataFile, require_unchanged
from regraft.data.summary import SUMMARY, DataSummary, PreparedData
from regraft.home import home
from regraft.models.base import Base
from regraft.models.parents import NO_PARENTS, Parents
from regraft.records import digest

log = logging.getLogger(__name__)

_LAYOUT = 2
"""Raised when the cached files change, so that earlier ones are built again."""


def prepare_data(
    config: Config, base: Base, train: list[DataFile], held_out: list[DataFile], parents: Parents = NO_PARENTS
) -> PreparedData:
    key = _cache_key(config, base, train, held_out, parents)

    def build(out: Path) -> None:
        log.info("Reading and tokenising the data.")
        DataBuilder(config, base, train, held_out, parents).write(out)
        require_unchanged(train + held_out)

    folder = home("cache", "data") / key[:24]
    with folders.locked(folder):
        folders.ensure(folder, key, build)
    return open_prepared(config, folder)


def open_prepared(config: Config, folder: Path) -> PreparedData:
    summary = DataSummary.load(folder / SUMMARY)
    return PreparedData(folder=folder, summary=summary, sets=prepare_sets(config, summary.prompt_format))


def _cache_key(config: Config, base: Base, train: list[DataFile], held_out: list[DataFile], parents: Parents) -> str:
    return digest(
        regraft.__version__,
        _LAYOUT,
        [[(file.label, file.digest, file.weight) for file in side] for side in (train, held_out)],
        config.data.model_dump(exclude={"train", "eval"}),
        read_chat_template(config.data.chat_template),
        config.task,
        base.pin.revision,
        config.model.new_tokens,
        *parents.tokenizer_identity,
    )
