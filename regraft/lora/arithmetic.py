"""Resizes an adapter to other ranks, and combines several by sum, SVD, TIES or DARE.

PEFT's own `add_weighted_adapter` prunes and sums A and B apart in its `ties` and `dare_linear` modes, which is not the
same as doing so to their products. So its functions are given each module's full update.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from peft.utils import merge_utils
from torch import Tensor

from regraft.errors import InputError
from regraft.lora import Method
from regraft.lora.adapter import Adapter, Rows, Update, joined, seeded, truncated_svd
from regraft.lora.files import Kept, in_layer_order, with_targets

RankRule = Callable[[Update], int]
_DENSITY = 0.5


def resize(adapter: Adapter, rank_for: RankRule) -> tuple[Adapter, dict[str, Kept]]:
    """Each module keeps its scale, so alpha changes with the rank."""
    if not adapter.updates:
        raise InputError(f"{adapter.title} holds only whole modules, which have no rank. Use it as it is.")
    adapter.require_plain("resized", with_dora=True, with_whole_modules=True)
    ranks = {module: rank_for(update) for module, update in adapter.updates.items()}
    if any(ranks[module] < update.rank for module, update in adapter.updates.items()):
        adapter.require_plain("shrunk", with_whole_modules=True)
    # So that growing twice does not draw the same rank components twice.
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


@dataclass(frozen=True)
class Recipe:
    method: Method
    weights: Sequence[float]
    rank: int | None = None
    """None is the sum of a module's ranks."""
    density: float | None = None
    seed: int = 0

    def check(self, adapters: int) -> None:
        prunes = self.method in ("ties", "dare")
        problems = {
            f"There are {adapters} adapters and {len(self.weights)} weights. Give one for each.": (
                len(self.weights) != adapters
            ),
            "A sum keeps every rank component. For a --rank, use --method svd.": self.method == "sum" and self.rank,
            "--method svd needs a --rank.": self.method == "svd" and not self.rank,
            "--density is for the methods ties and dare. Remove it.": self.density and not prunes,
            "TIES elects signs before it weighs, so its weights must be above 0. To subtract, use --method sum.": (
                self.method == "ties" and min(self.weights) <= 0
            ),
        }
        if problem := next((message for message, is_so in problems.items() if is_so), None):
            raise InputError(problem)


def combine(adapters: Sequence[Adapter], recipe: Recipe) -> tuple[Adapter, dict[str, Kept]]:
    recipe.check(len(adapters))
    for adapter in adapters:
        adapter.require_plain("combined")
    torch.manual_seed(recipe.seed)  # PEFT's DARE takes no generator.
    modules = sorted({module for adapter in adapters for module in adapter.updates}, key=in_layer_order)
    results = {module: _combined(_terms(module, adapters, recipe), recipe) for module in modules}
    updates, rows = {module: update for module, (update, _) in results.items()}, _combined_rows(adapters, recipe)
    if both := rows.keys() & updates.keys():
        raise InputError(f"One adapter has LoRA on {min(both)} and another rows of it. Merge one, and use that.")
    combined = Adapter("the combination", with_targets(adapters[0].settings, modules), updates, rows=rows)
    return combined, {module: kept for module, (_, kept) in results.items()}


def _terms(module: str, adapters: Sequence[Adapter], recipe: Recipe) -> list[tuple[Update, float]]:
    having = [(one, weight) for one, weight in zip(adapters, recipe.weights, strict=True) if module in one.updates]
    first = having[0][0]
    for other, _ in having:
        if (shape := other.updates[module].shape) != first.updates[module].shape:
            raise InputError(
                f"{module} has the outputs and inputs {first.updates[module].shape} in {first.title}, but {shape} in "
                f"{other.title}. Combine adapters of one base."
            )
    return [(adapter.updates[module], weight) for adapter, weight in having]


def _combined(terms: list[tuple[Update, float]], recipe: Recipe) -> tuple[Update, Kept]:
    total = joined([update.times(weight) for update, weight in terms], terms[0][0].scale)
    rank = recipe.rank or total.rank
    if recipe.method in ("sum", "svd"):
        return total.resized(rank, torch.default_generator), what_is_kept(total, rank)
    merge = merge_utils.ties if recipe.method == "ties" else merge_utils.dare_linear
    weights = torch.tensor([weight for _, weight in terms])
    matrix = merge([update.dense() for update, _ in terms], weights, recipe.density or _DENSITY)
    every_direction = replace(
        truncated_svd(matrix, min(matrix.shape), total.scale), is_for_an_embedding=total.is_for_an_embedding
    )
    energies = every_direction.down.square().sum(dim=1).square()
    energy = float(energies[:rank].sum() / energies.sum()) if energies.any() else 1.0
    nearest = every_direction.part(0, rank).resized(rank, torch.default_generator)
    return nearest, Kept(rank_before=every_direction.rank, rank=rank, energy=energy)


def _combined_rows(adapters: Sequence[Adapter], recipe: Recipe) -> dict[str, Rows]:
    """A token's row is no update but takes the place of the base's, so rows are averaged and never summed."""
    versions: dict[str, dict[int, list[tuple[Tensor, float]]]] = {}
    for adapter, weight in zip(adapters, recipe.weights, strict=True):
        for matrix, rows in adapter.rows.items():
            for token_id, row in rows.items():
                versions.setdefault(matrix, {}).setdefault(token_id, []).append((row, weight))
    return {matrix: {n: _mean(n, rows) for n, rows in sorted(by_id.items())} for matrix, by_id in versions.items()}


def _mean(token_id: int, rows: list[tuple[Tensor, float]]) -> Tensor:
    weights = [weight for _, weight in rows]
    if all(torch.equal(row, rows[0][0]) for row, _ in rows):
        return rows[0][0]
    if min(weights) < 0 or not any(weights):
        raise InputError(f"The adapters' rows for token {token_id} are averaged, which needs weights above 0.")
    return torch.stack([row * weight for row, weight in rows]).sum(dim=0) / sum(weights)
