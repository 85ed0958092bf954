"""Reads the data afresh, and sums up what a flow run is asked for, before any tokenizer or weights are loaded."""

from functools import partial
from typing import Any

from regraft.config import Config
from regraft.config.judging import BUILT_IN_METRICS, metric_name
from regraft.data.census import distinct_rows, rows_digest
from regraft.data.chat_template import read_chat_template
from regraft.data.embedding.formats import wants_an_embedder
from regraft.data.embedding.held_out import corpus_files
from regraft.data.embedding.layouts import is_flag_embedding
from regraft.data.files import DataFile, rows_of
from regraft.data.sources import find_corpus, find_data, find_files
from regraft.evaluation.custom import source_digest
from regraft.models.base import Pin, pin_base
from regraft.promotion.parents import find_parents, parents_in_a_request
from regraft.records import Record, digest
from regraft.runs.run import Run, rehearse
from regraft.tracking.memory import Request
from regraft.training.plan import Plan, stated_precision


class Intake(Record):
    request: Request
    base: Pin
    train: list[DataFile]
    held_out: list[DataFile]
    corpus: list[DataFile] = []


def take_in(config: Config) -> Intake:
    base = pin_base(config.model)
    train, held_out = find_data(config.data)
    corpus = find_corpus(config.data)
    found = {"data.train": train, "data.eval": held_out, **find_sets(config)}
    found |= _corpora(corpus, found)
    rows = {key: rows_digest(files) for key, files in found.items() if files}
    if wants_an_embedder(config, lambda: train):
        rows["data.train"] = digest(rows["data.train"], _batched_apart(train))
    mined_from = [rows.get("data.corpus")] if config.embedding.mine_negatives else []
    experiment = _experiment(config, base)
    request = Request(
        settings=_settings_digest(config, experiment),
        rows=digest(rows),
        training=_training_digest(config, experiment, rows["data.train"], *mined_from),
        sources={key: digest(written) for key, written in _written_sources(config).items() if key in found},
        row_counts=count_rows(found),
    )
    return Intake(request=request, base=base, train=train, held_out=held_out, corpus=corpus)


def _batched_apart(train: list[DataFile]) -> list[tuple[str, bool]]:
    """For these files it matters which rows they hold."""
    apart = (file for file in train if not file.shares_negatives or is_flag_embedding(next(rows_of(file)).fields))
    return sorted((rows_digest([file]), file.shares_negatives) for file in apart)


def _corpora(own: list[DataFile], found: dict[str, list[DataFile]]) -> dict[str, list[DataFile]]:
    """A changed document calls for a new evaluation, although no row has changed."""
    of_sets = {f"{key}.corpus": corpus_files([], files) for key, files in found.items() if key.startswith("evaluate.")}
    corpora = {"data.corpus": corpus_files(own, found["data.train"] + found["data.eval"]), **of_sets}
    return {key: files for key, files in corpora.items() if files}


def rehearse_intake(config: Config, intake: Intake) -> Run:
    return rehearse(config, (intake.train, intake.held_out), partial(find_parents, config, intake.request.training))


def find_sets(config: Config) -> dict[str, list[DataFile]]:
    paths = {f"evaluate.sets.{name}": settings.path for name, settings in config.evaluate.sets.items()}
    return {key: find_files(path, "eval", key) for key, path in paths.items()}


def count_rows(found: dict[str, list[DataFile]]) -> dict[str, dict[int, int]]:
    return {
        key: {
            n: len(distinct_rows([file for file in files if file.entry == n])) for n in {file.entry for file in files}
        }
        for key, files in found.items()
    }


def settings_digest(config: Config, base: Pin) -> str:
    """Of all but the rows that can change a run's result. Paths differ between machines, so contents stand in."""
    return _settings_digest(config, _experiment(config, base))


def _settings_digest(config: Config, experiment: list[object]) -> str:
    whole = "storage", "keep_runs", "retrain", "tune", "sweep", "train", "model", "embedding"
    idle: dict[str, Any] = dict.fromkeys(whole, True)
    idle |= {"data": {"train", "eval", "corpus", "chat_template"}, "evaluate": {"sets": {"__all__": {"path"}}}}
    content = config.model_dump(exclude=idle) | {"lora": config.lora.stated()}
    for section in ("evaluate", "gate"):
        content[section] = _with_portable_metrics(content[section])
    if config.gate.metric == "loss" and "metric" in config.gate.model_fields_set:  # An embedder has another default.
        content["gate"]["is_stated"] = True
    return digest(content, *experiment)


def _training_digest(config: Config, experiment: list[object], *rows: str | None) -> str:
    data = config.data.model_dump(exclude={"train", "corpus", "chat_template"}) | {"eval": bool(config.data.eval)}
    return digest(*rows, config.seed, config.task, data, config.lora.identity(), *experiment)


def _experiment(config: Config, base: Pin) -> list[object]:
    train = config.train.model_dump(include={*Plan.model_fields, "epochs", "max_steps"})
    return [
        train | {"precision": stated_precision(config.train)},
        base.revision,
        config.model.new_tokens,
        read_chat_template(config.data.chat_template),
        *config.model.rounding,
        *parents_in_a_request(config),
        *filter(None, [config.embedding.stated()]),
    ]


def _with_portable_metrics(value: Any, key: str = "") -> Any:
    if isinstance(value, dict) and key != "templates":
        return {name: _with_portable_metrics(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_portable_metrics(item, key) for item in value]
    is_function = key in ("metric", "metrics") and isinstance(value, str) and value not in BUILT_IN_METRICS
    return [metric_name(value), source_digest(value)] if is_function else value


def _written_sources(config: Config) -> dict[str, Any]:
    """With references unresolved, so that `exports/${DAY}.csv` is the same source every night."""
    written = config.shareable()
    sets = {f"evaluate.sets.{name}": settings["path"] for name, settings in written["evaluate"]["sets"].items()}
    data = written["data"]
    corpus = data["corpus"] or [data["train"], data["eval"]]
    return {"data.train": data["train"], "data.eval": data["eval"], "data.corpus": corpus, **sets}
