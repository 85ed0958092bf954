"""Groups evaluation rows by the values of a column, such as a language or a customer."""

from collections import defaultdict
from collections.abc import Iterable

from regraft.config.schema.evaluation import EvaluateConfig, GateConfig
from regraft.data.rows import RowError, as_text, look_up
from regraft.data.store import EvalRow, RowSet, read_eval_rows
from regraft.errors import InputError
from regraft.evaluation.results import Outcome

_MOST_VALUES, _EMPTY = 1000, "(empty)"
SliceValues = dict[str, dict[str, str]]
"""By a row's id, its value in each column."""


def sliced_by(evaluate: EvaluateConfig, gate: GateConfig, set_name: str | None) -> list[str]:
    listed = evaluate.sets[set_name].slices if set_name in evaluate.sets and set_name else evaluate.slices
    return list(dict.fromkeys([*listed, *filter(None, (guard.worst_of for guard in gate.guards_on(set_name)))]))


def read_slice_values(rows: RowSet, columns: list[str], section: str) -> SliceValues:
    found: SliceValues = defaultdict(dict)
    held = list(read_eval_rows(rows.path)) if columns else []
    for column in columns:
        for row, value in zip(held, _values(held, column, f"{section}.slices"), strict=True):
            found[f"{row.row.id:016x}"][column] = value
    return dict(found)


def _values(rows: list[EvalRow], column: str, key: str) -> list[str]:
    """Values that differ only in letter case or spacing are one."""
    cells, lacking = [], []
    for held in rows:
        try:
            cells.append(" ".join(as_text(look_up(held.fields, column, key)).split()))
        except RowError as error:
            cells.append("")
            lacking.append(held.row.error(error))
    if rows and len(lacking) == len(rows):
        raise lacking[0]
    if len(spellings := {cell.casefold(): cell for cell in sorted(set(cells))}) > _MOST_VALUES:
        raise InputError(f"{key}: the column '{column}' has over {_MOST_VALUES:,} values. Name a coarser one.")
    return [spellings[cell.casefold()] or _EMPTY for cell in cells]


def by_value(rows: Iterable[Outcome], column: str) -> dict[str, list[Outcome]]:
    found = defaultdict(list)
    for row in rows:
        if row.slices:  # An erased row has lost them.
            found[row.slices[column]].append(row)
    return dict(sorted(found.items()))
