"""Reads rows that are only scored: those of `evaluate.sets`, and the held-out rows when nothing is trained."""

from collections.abc import Callable, Iterable
from pathlib import Path

import regraft
from regraft import folders
from regraft.config import Config
from regraft.config.judging import SetConfig
from regraft.config.schema import DataConfig
from regraft.data.eval_rows import EVAL_ROWS, EvalRow, RowSet, digest_of, read_eval_rows
from regraft.data.files import DataFile, rows_of, unchanged
from regraft.data.formatting import ROW_FORMATS, choose_format
from regraft.data.layouts import Layout, infer_task
from regraft.data.rows import Row, RowError
from regraft.data.sources import DataFiles
from regraft.data.split import Grouper, sided_rows
from regraft.errors import InputError
from regraft.models.card import PromptFormat
from regraft.records import digest


def prepare_held_out(config: Config, files: DataFiles, models_own: PromptFormat | None) -> RowSet:
    """The rows that a run of this config would hold out."""
    data = config.data
    train, held_out = [] if data.eval else files.train, files.held_out
    first_row = next(rows_of([*train, *held_out][0]))
    if models_own and not (data.prompt or data.text) and _can_read(models_own, first_row):
        prompt_format = models_own
    else:
        prompt_format = choose_format(config.task, data, first_row)
    grouper = Grouper(Layout(prompt_format), data.group_by)

    def rows() -> Iterable[EvalRow]:
        return (
            grouper.for_evaluation(row) for row, _, is_held in sided_rows(data, grouper, train, held_out) if is_held
        )

    settings = data.settings(), bool(held_out)
    return _stored(rows, train + held_out, prompt_format, settings)


def prepare_set(section: str, settings: SetConfig, files: list[DataFile], held_out: RowSet) -> RowSet:
    if settings.task not in (None, *ROW_FORMATS):
        raise InputError(f"{section}.task is '{settings.task}', but the model is a language model. Remove the set.")
    usual = held_out.prompt_format
    prompt_format = _format_of(settings, usual, next(rows_of(files[0])), section)
    grouper = Grouper(Layout(prompt_format, section), settings.group_by, section)

    def rows() -> Iterable[EvalRow]:
        return (grouper.for_evaluation(row) for file in files for row in rows_of(file))

    stored = _stored(rows, files, prompt_format, settings.group_by)
    imposed = {"imposes_format": prompt_format != usual, "imposes_system": settings.system is not None}
    return stored.model_copy(update=imposed)


def _format_of(settings: SetConfig, usual: PromptFormat, first_row: Row, section: str) -> PromptFormat:
    """The usual format if the set states no other and its rows fit; else the set's, over what it leaves open."""
    stated = settings.model_dump(include={"task", "system"}, exclude_none=True)
    templates = settings.model_dump(include={"prompt", "completion", "text"})
    if not any(templates.values()) and _can_read(chosen := usual.model_copy(update=stated), first_row):
        return chosen
    try:
        task = settings.task or infer_task(first_row.fields, DataConfig(**templates, system=settings.system), section)
    except RowError as error:
        raise first_row.error(error) from None
    # A model that was trained on chats is asked in a chat, whatever the columns.
    task = "chat" if (task, usual.task) == ("completion", "chat") else task
    return usual.model_copy(update={"task": task} | templates | stated)


def _can_read(prompt_format: PromptFormat, row: Row) -> bool:
    try:
        Layout(prompt_format).read(row.fields)
    except RowError:
        return False
    return True


def _stored(
    rows: Callable[[], Iterable[EvalRow]], files: list[DataFile], prompt_format: PromptFormat, settings: object
) -> RowSet:
    @unchanged(files)
    def build(out: Path) -> None:
        with (out / EVAL_ROWS).open("w", encoding="utf-8") as lines:
            lines.writelines(held.to_line() for held in rows())

    key = digest(regraft.__version__, [(file.label, file.content) for file in files], prompt_format, settings)
    folder = folders.cached("sets", key, build)
    path = folder / EVAL_ROWS
    return RowSet(path=path, digest=digest_of(read_eval_rows(path)), prompt_format=prompt_format)
