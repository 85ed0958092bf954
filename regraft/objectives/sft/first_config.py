"""What `regraft init` writes for a language model: it recognises a layout, or chooses a table's input and answer."""

import logging
import re
from contextlib import suppress
from itertools import islice
from typing import Any

from regraft.config.schema.training import DataConfig
from regraft.data.column_names import ANSWERS, CONTEXTS, INPUTS, OPTIONS
from regraft.data.detection import infer_task, inner_rows, is_a_verdict, require_supervised
from regraft.data.readers import DataFile, rows_of
from regraft.data.rows import (
    Fields,
    Row,
    RowError,
    Template,
    as_text,
    columns_in,
    look_up,
    plain_name,
    with_plain_names,
)
from regraft.errors import InputError
from regraft.objectives.interface import ColumnChoice, FirstConfig
from regraft.objectives.sft.table_columns import Column, are_labels, columns_of

log = logging.getLogger(__name__)

# Small enough for a first run on a CPU.
_BASE, CHAT_BASE = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROWS_SEEN, _MOST_INPUTS = 2000, 3
_UNNAMED = (True, len(ANSWERS) + len(INPUTS))


def guess(file: DataFile, stated: ColumnChoice) -> FirstConfig:
    rows = list(islice(rows_of(file), _ROWS_SEEN))
    fields = [row.fields for row in rows]
    if not stated.target:
        _refuse_other_kinds(rows, stated)
    if not (stated.inputs or stated.target):
        with suppress(RowError):
            task = infer_task(fields[0], DataConfig())
            answers = [as_text(with_plain_names(one).get("completion")) for one in fields]
            return _first_config(task, has_labels=task == "completion" and are_labels(answers))
    usable = [column for column in columns_of(fields) if column.holds_content]
    inputs = [stated_column(name, "--input", rows) for name in stated.inputs]
    target = stated_column(stated.target, "--target", rows) if stated.target else None
    if not (inputs or any(column.is_text for column in usable)):
        names = ", ".join(fields[0])
        raise InputError(
            f"{file.label} has no column with text in it. Its columns are: {names}. Name one with --input."
        )
    found = from_columns(usable, inputs, target, list(fields[0]))
    _warn_of_later_items(" ".join(map(str, found.templates.values())), fields)
    return found


def _warn_of_later_items(templates: str, rows: list[Fields]) -> None:
    paths = columns_in(templates)
    lists = {path[: first.start()] for path in paths for first in re.finditer(r"\.0(?=\.|$)", path)}
    for name in sorted(lists):
        if not any(path.startswith(f"{name}.1") for path in paths) and any(_has(row, f"{name}.1") for row in rows):
            log.warning("Only the first item of '%s' is read. If each item is a row, save each on its own line.", name)


def _has(row: Fields, path: str) -> bool:
    with suppress(RowError):
        return bool(look_up(row, path, "") != "")
    return False


def _first_config(task: str, has_labels: bool = False, **found: Any) -> FirstConfig:
    metric, base = "exact_match" if has_labels else "loss", CHAT_BASE if task == "chat" else _BASE
    return FirstConfig(task, base, has_labels=has_labels, gate_metric=metric, **found)


def _refuse_other_kinds(rows: list[Row], stated: ColumnChoice) -> None:
    for row in rows:
        try:
            require_supervised(row.fields, "--input and --target")
        except RowError as error:
            raise row.error(error) from None
    with suppress(RowError):
        infer_task(rows[0].fields, DataConfig())
        return
    for name, value in with_plain_names(rows[0].fields).items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and {"role", "from"} & value[0].keys():
            raise rows[0].error(f"'{name}' holds a chat. Rename it to 'messages'")
    if path := inner_rows(rows[0].fields, is_alone=len(rows) == 1):
        raise rows[0].error(
            f"the rows are inside it, in the list '{path}'. Save one of them on each line of a .jsonl file"
        )


def stated_column(name: str, flag: str, rows: list[Row]) -> Column:
    cells = []
    for row in rows:
        try:
            cells.append(as_text(look_up(row.fields, name, flag)))
        except RowError as error:
            raise row.error(error) from None
    return Column(next((own for own in rows[0].fields if plain_name(own) == plain_name(name)), name), cells)


def from_columns(usable: list[Column], inputs: list[Column], target: Column | None, names: list[str]) -> FirstConfig:
    if target and target in inputs:
        raise InputError(f"'{target.path}' is both --input and --target. Name two columns.")
    free = [column for column in usable if column not in (*inputs, target) and not is_a_verdict(column.path)]
    main = inputs[0] if inputs else _main_input(free)
    targets = ranked_targets([column for column in free if column != main], main)
    if not main:
        raise InputError("No column with text is left beside --target. Name one with --input.")
    if not (target := target or next(iter(targets), None)):
        inputs = inputs or [main]
        return _described("text", {"text": "\n\n".join(map(in_braces, inputs))}, inputs, None, usable, targets, names)
    if not inputs:
        main, target = (main, target) if target not in targets else _in_reading_order(main, target, usable)
        rest = [column for column in usable if column != target and not is_a_verdict(column.path)]
        inputs = _with_partners(main, target, rest)
    templates = {"prompt": "\n\n".join(map(in_braces, inputs)) + "\n", "completion": in_braces(target)}
    return _described("completion", templates, inputs, target, usable, targets, names)


def _described(
    task: str,
    templates: dict[str, str],
    inputs: list[Column],
    target: Column | None,
    usable: list[Column],
    targets: list[Column],
    names: list[str],
) -> FirstConfig:
    used = [column.path for column in (*inputs, target) if column]
    choice = ColumnChoice(
        inputs=[column.path for column in inputs],
        target=target.path if target else None,
        other_inputs=[
            column.path for column in usable if (column.is_prose or column.is_whole) and column.path not in used
        ],
        other_targets=[
            column.path for column in targets if column.path not in used and not set(OPTIONS) & set(column.words)
        ],
    )
    unused = [name for name in names if not any(path == name or path.startswith(f"{name}.") for path in used)]
    has_labels = bool(target and target.are_labels)
    return _first_config(task, has_labels, templates=templates, unused_columns=unused, columns=choice)


def _main_input(columns: list[Column]) -> Column | None:
    """By its name, or else the longest. "answers.text" and "label_text" are answers, whatever their last word."""

    def rank(column: Column) -> tuple[object, ...]:
        is_an_answer = column.rank_in(ANSWERS) is not None and len(column.words) > 1
        named = None if is_an_answer or column.are_labels else column.rank_in(INPUTS)
        return (
            not column.is_filled,
            column.is_an_aside,
            named or _UNNAMED,
            column.rank_in(ANSWERS) is not None,
            -column.length,
        )

    texts = [column for column in columns if column.is_text]
    main = min(texts, key=rank, default=None)
    # Of "question1" and "question2", the first leads.
    return main and next(
        column for column in texts if rank(column)[:3] == rank(main)[:3] != (False, False, _UNNAMED) or column == main
    )


def ranked_targets(columns: list[Column], main: Column | None) -> list[Column]:
    """By their names. Then come labels, the last of them first, and then the longest text."""

    def rank(column: Column) -> tuple[object, ...]:
        named = column.rank_in(ANSWERS)
        order = -columns.index(column) if column.are_labels and not named else -column.length if not named else 0
        kind = named[1] if named else len(ANSWERS)
        return (
            not column.is_filled,
            column.is_an_aside or column.is_an_option,
            kind,
            not column.are_labels,
            not column.is_text and bool(named),
            order,
        )

    return sorted((one for one in columns if one.is_text or one.are_labels or one.rank_in(ANSWERS)), key=rank)


def _in_reading_order(main: Column, target: Column, usable: list[Column]) -> tuple[Column, Column]:
    """Of two texts whose names say nothing, such as "english" and "french", the later one answers."""
    is_open = target.rank_in(ANSWERS) == main.rank_in(ANSWERS) and not (target.are_labels or main.rank_in(INPUTS))
    return (
        (target, main) if is_open and target.is_text and usable.index(target) < usable.index(main) else (main, target)
    )


def _with_partners(main: Column, target: Column, columns: list[Column]) -> list[Column]:
    """A context comes before the question. A label may judge several texts together, which keep the file's order."""
    others = [one for one in columns if one != main and one.is_text and not one.is_an_aside]
    contexts = [one for one in others if one.is_an_option or (one.words and one.words[-1] in CONTEXTS)]
    texts = [one for one in others if one.is_prose and not one.rank_in(ANSWERS) and one not in contexts]
    is_judged = not target.is_prose
    partners = [one for one in texts if is_judged or one.words == main.words or one.rank_in(INPUTS)][: _MOST_INPUTS - 1]
    chosen = [one for one in columns if one == main or one in contexts or one in partners]
    return sorted(chosen, key=lambda one: one.words[-1:] not in (["context"], ["passage"]))


def in_braces(column: Column) -> str:
    name = " ".join(column.path.split())
    with suppress(InputError):
        if Template(f"{{{name}}}", "").columns == [name]:
            return f"{{{name}}}"
    raise InputError(
        f"A template cannot name the column {column.path!r}. Rename it, without braces, quotes, ':' or ','."
    )
