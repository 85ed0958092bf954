"""Gives an adapter other ranks."""

from collections.abc import Callable
from dataclasses import replace

from regraft.errors import InputError
from regraft.lora.adapter import Adapter
from regraft.lora.start import Kept
from regraft.lora.update import Update, seeded

RankRule = Callable[[Update], int]


def resize(adapter: Adapter, rank_for: RankRule) -> tuple[Adapter, dict[str, Kept]]:
    """Each module keeps its scale, so alpha changes with the rank."""
    if not adapter.updates:
        raise InputError(f"{adapter.title} holds only whole modules, which have no rank. Use it as it is.")
    adapter.require_plain("resized", with_dora=True, with_whole_modules=True)
    ranks = {module: rank_for(update) for module, update in adapter.updates.items()}
    if any(ranks[module] < update.rank for module, update in adapter.updates.items()):
        adapter.require_plain("shrunk", with_whole_modules=True)
    # So that growing twice does not draw the same directions twice.
    random = seeded([update.rank for update in adapter.updates.values()], ranks)
    updates = {module: update.resized(ranks[module], random) for module, update in adapter.updates.items()}
    kept = {module: what_is_kept(update, ranks[module]) for module, update in adapter.updates.items()}
    return replace(adapter, updates=updates), kept


def rank_for_energy(update: Update, energy: float) -> int:
    """The lowest that keeps this share."""
    sums = update.singular_values().square().cumsum(0)
    return int((sums < energy * sums[-1]).sum()) + 1


def what_is_kept(update: Update, rank: int) -> Kept:
    if rank >= update.rank:
        return Kept(rank_before=update.rank, rank=rank, energy=1.0)
    energies = update.singular_values().square()
    lost = energies[rank:].sum()
    return Kept(rank_before=update.rank, rank=rank, energy=1 - float(lost / energies.sum()) if lost else 1.0)


def made_uniform(adapter: Adapter) -> Adapter:
    """The same function, with one rank and one scale for all modules."""
    widest = max(adapter.updates.values(), key=lambda update: update.rank)
    grown = resize(adapter, lambda _: widest.rank)[0]
    return replace(grown, updates={module: update.at_scale(widest.scale) for module, update in grown.updates.items()})
