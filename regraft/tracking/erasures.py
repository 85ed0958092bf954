"""What has been erased, as hashes in the tags of a model's experiment, so that every worker has them."""

from collections.abc import Iterator, Sequence

from regraft.data.erased import ErasedRows
from regraft.records import StoredRecord, digest
from regraft.tracking.store import experiment_tags, set_experiment_tags

_ERASED = "regraft.erased."
_HASHES_IN_A_TAG = 200
"""A tag takes 5,000 characters."""


class _Erased(StoredRecord):
    columns: tuple[str, ...] = ()
    inputs: list[str] = []
    """Of these columns, by which a data file's rows are known."""
    trained: list[str] = []
    """As a model's list of trained rows has them."""


def read_erased(name: str) -> ErasedRows:
    return ErasedRows((part.columns, int(one, 16)) for part in _parts(name) for one in part.inputs)


def erased_training_hashes(name: str) -> list[int]:
    return [int(one, 16) for part in _parts(name) for one in part.trained]


def remember_erased(name: str, erased: ErasedRows, trained: Sequence[int]) -> None:
    parts = [_Erased(trained=some) for some in _in_tags(set(trained))]
    for columns in {columns for columns, _ in erased.entries}:
        inputs = {one for own, one in erased.entries if own == columns}
        parts += [_Erased(columns=columns, inputs=some) for some in _in_tags(inputs)]
    set_experiment_tags(name, {_ERASED + digest(text)[:16]: text for text in map(_Erased.model_dump_json, parts)})


def _in_tags(hashes: set[int]) -> Iterator[list[str]]:
    spelt = sorted(f"{one:016x}" for one in hashes)
    return (spelt[start : start + _HASHES_IN_A_TAG] for start in range(0, len(spelt), _HASHES_IN_A_TAG))


def _parts(name: str) -> list[_Erased]:
    return [_Erased.parse(text, f"The MLflow experiment {name}") for text in experiment_tags(name, _ERASED).values()]
