"""Takes a folded adapter apart again, along the lines that its start.json gives."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from regraft.lora.adapter import Adapter, Rows
from regraft.lora.settings import with_targets
from regraft.lora.start import Stacked, Start
from regraft.lora.update import Update

Updates = dict[str, Update]


def split(adapter: Adapter, start: Start) -> tuple[Adapter, Adapter]:
    """The frozen part, which training adds to the base, and the part that it trains."""
    frozen = _between(adapter, {}, {module: start.frozen_rank(module) for module in adapter.updates})
    trained = _between(adapter, {module: update.rank for module, update in frozen.items()}, None)
    magnitudes = {module: vector for module, vector in adapter.magnitudes.items() if module in trained}
    rows = _rows(adapter, set(adapter.token_ids).difference(start.stacked_ids))
    return (
        Adapter(adapter.title, adapter.settings, frozen, rows=_rows(adapter, set(start.stacked_ids))),
        replace(
            adapter, settings=with_targets(adapter.settings, trained), updates=trained, magnitudes=magnitudes, rows=rows
        ),
    )


def stacked_parts(adapter: Adapter, start: Start) -> Iterator[tuple[Stacked, Updates]]:
    passed = dict.fromkeys(adapter.updates, 0)
    for stacked in start.stack:
        ends = {module: rank + stacked.ranks.get(module, 0) for module, rank in passed.items()}
        yield stacked, _between(adapter, passed, ends)
        passed = ends


def own_part(adapter: Adapter, start: Start) -> Updates:
    """What the adapter adds to its stack, PiSSA's start included."""
    stack = start.model_copy(update={"pissa_ranks": {}})
    return _between(adapter, {module: stack.frozen_rank(module) for module in adapter.updates}, None)


def trained_part(folded: Tensor, like: Tensor) -> Tensor:
    """A view. What is trained comes last along every axis, token rows included."""
    return folded[tuple(slice(-size, None) for size in like.shape)]


def _between(adapter: Adapter, starts: Mapping[str, int], ends: Mapping[str, int] | None) -> Updates:
    parts = {name: one.part(starts.get(name, 0), ends[name] if ends else None) for name, one in adapter.updates.items()}
    return {module: update for module, update in parts.items() if update.rank}


def _rows(adapter: Adapter, ids: set[int]) -> dict[str, Rows]:
    chosen = {table: {n: row for n, row in rows.items() if n in ids} for table, rows in adapter.rows.items()}
    return {table: rows for table, rows in chosen.items() if rows}
