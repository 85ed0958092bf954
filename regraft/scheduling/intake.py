"""Reads the data afresh, and sums up what a flow run is asked for, before any tokenizer or weights are loaded."""

from typing import Any

from regraft.config import Config
from regraft.data.census import distinct_rows, rows_digest
from regraft.data.files import DataFile
from regraft.data.sources import DataFiles, corpus_files
from regraft.models.base import Pin
from regraft.objectives.interface import Objective
from regraft.promotion.parents import parents_in_a_request
from regraft.records import digest
from regraft.runs.identity import settings_digest, training_digest
from regraft.tracking.memory import Request


def describe_request(config: Config, objective: Objective, base: Pin, files: DataFiles) -> Request:
    """It needs no tokenizer and no weights."""
    found = {"data.train": files.train, "data.eval": files.held_out, **files.sets}
    # A changed document calls for a new evaluation, although no row has changed.
    corpora = {f"{key}.corpus": corpus_files([], own) for key, own in files.sets.items()}
    found |= {key: own for key, own in {"data.corpus": files.all_corpora, **corpora}.items() if own}
    rows, parents = (
        {key: rows_digest(own) for key, own in found.items() if own},
        parents_in_a_request(config.name, config.lora),
    )
    trained_on = objective.training_rows(config, files, rows)
    return Request(
        settings=settings_digest(config, base, parents),
        rows=digest(rows | {"data.train": trained_on[0]}),
        training=training_digest(config, base, parents, trained_on),
        sources={key: digest(written) for key, written in _written_sources(config).items() if key in found},
        row_counts=count_rows(found),
    )


def count_rows(found: dict[str, list[DataFile]]) -> dict[str, dict[int, int]]:
    return {
        key: {
            n: len(distinct_rows([file for file in files if file.entry == n])) for n in {file.entry for file in files}
        }
        for key, files in found.items()
    }


def _written_sources(config: Config) -> dict[str, Any]:
    """With references unresolved, so that `exports/${DAY}.csv` is the same source every night."""
    written = config.shareable()
    sets = {f"evaluate.sets.{name}": settings["path"] for name, settings in written["evaluate"]["sets"].items()}
    data = written["data"]
    corpus = data["corpus"] or [data["train"], data["eval"]]
    return {"data.train": data["train"], "data.eval": data["eval"], "data.corpus": corpus, **sets}
