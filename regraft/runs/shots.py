"""Gives evaluation rows the solved training rows of `evaluate.shots`."""

from collections.abc import Mapping

from regraft.config import Config
from regraft.data.sources import DataFiles
from regraft.data.split import Grouper, solved_rows
from regraft.data.store import RowSet, read_eval_rows
from regraft.errors import InputError


def with_shots(
    config: Config, files: DataFiles, held_out: RowSet, sets: Mapping[str, RowSet]
) -> tuple[RowSet, dict[str, RowSet]]:
    """A set of another kind than the training rows gets none."""
    if not (count := config.evaluate.shots):
        return held_out, dict(sets)
    if not held_out.objective.takes_shots(held_out):
        raise InputError("evaluate.shots needs prompts with answers that a language model writes. Remove it.")
    if not config.data.train:
        raise InputError("evaluate.shots takes its solved rows from data.train. Set that, or remove it.")
    alike = {name: rows for name, rows in sets.items() if not rows.imposes_format}
    tested = {row.inputs for rows in (held_out, *alike.values()) for row in read_eval_rows(rows.path)}
    grouper = Grouper(held_out.objective.layout_of(held_out.prompt_format), config.data.group_by)
    shots = {"shots": solved_rows(config.data, grouper, files, tested, count)}
    return held_out.model_copy(update=shots), {
        **sets,
        **{name: one.model_copy(update=shots) for name, one in alike.items()},
    }
