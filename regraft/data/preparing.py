"""Prepares the data that a config names, or reuses what was prepared from the same content."""

import logging
from pathlib import Path

import regraft
from regraft import folders
from regraft.config import Config
from regraft.data.building import DataBuilder
from regraft.data.chat_template import read_chat_template
from regraft.data.embedding.building import EmbeddingBuilder
from regraft.data.embedding.held_out import corpus_files
from regraft.data.files import DataFile, unchanged
from regraft.data.sets import prepare_sets
from regraft.data.sources import find_corpus
from regraft.data.summary import SUMMARY, DataSummary, PreparedData
from regraft.models.base import Base
from regraft.models.card import embedding_format_of
from regraft.models.embedding_format import EmbeddingFormat
from regraft.models.parents import NO_PARENTS, Parents
from regraft.models.sentence_files import read_sentence_files
from regraft.records import digest

log = logging.getLogger(__name__)

_LAYOUT = 3
"""Raised when the cached files change, so that earlier ones are built again."""


def prepare_data(
    config: Config,
    base: Base,
    train: list[DataFile],
    held_out: list[DataFile],
    parents: Parents = NO_PARENTS,
    corpus: list[DataFile] | None = None,
) -> PreparedData:
    corpus = find_corpus(config.data) if corpus is None else corpus
    all_corpora = corpus_files(corpus, train + held_out)

    @unchanged(train + held_out + all_corpora)
    def build(out: Path) -> None:
        log.info("Reading and tokenising the data.")
        if base.headless:
            EmbeddingBuilder(config, base, (train, held_out, corpus), parents).write(out)
        else:
            DataBuilder(config, base, train, held_out, parents).write(out)

    key = _cache_key(config, base, train, held_out, parents)
    if base.headless:
        key = digest(key, bool(corpus), [file.digest for file in all_corpora], _embedding_settings(config, base))
    return open_prepared(config, folders.cached("data", key, build))


def open_prepared(config: Config, folder: Path) -> PreparedData:
    data = PreparedData(folder=folder, summary=DataSummary.load(folder / SUMMARY), sets={})
    return data.model_copy(update={"sets": prepare_sets(config, data.held_out)})


def _embedding_settings(config: Config, base: Base) -> list[object]:
    """Without those that only training reads, so that runs which differ in them share their data."""
    read = config.embedding.model_dump(include={*EmbeddingFormat.model_fields, "example_length"})
    return [
        read,
        bool(config.embedding.mine_negatives),
        embedding_format_of(base.folder) or read_sentence_files(base.folder),
    ]


def _cache_key(config: Config, base: Base, train: list[DataFile], held_out: list[DataFile], parents: Parents) -> str:
    return digest(
        regraft.__version__,
        _LAYOUT,
        [[(file.label, file.digest, file.weight) for file in side] for side in (train, held_out)],
        config.data.settings(),
        read_chat_template(config.data.chat_template),
        config.task,
        base.pin.revision,
        config.model.new_tokens,
        *parents.tokenizer_identity,
    )
