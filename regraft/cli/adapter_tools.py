"""What each tool under `regraft adapter` does, and shows."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from regraft.adapters import making
from regraft.adapters.inspecting import Inspection, Module, inspect_adapter
from regraft.adapters.opening import Opened, new_path
from regraft.errors import InputError
from regraft.lora.combining import Recipe
from regraft.lora.files import name_in_layer
from regraft.lora.resizing import rank_for_energy
from regraft.lora.start import Kept, describe_loss
from regraft.lora.update import Update
from regraft.promotion.locating import Loading
from regraft.records import Record

Shown = tuple[Record, list[RenderableType]]

_BARS, _MOST_BARS = "▁▂▃▄▅▆▇█", 32


def _inspect(arguments: Namespace, loading: Loading) -> Shown:
    opened = Opened.named(arguments.adapter, loading)
    found = inspect_adapter(opened, loading.trust_remote_code)
    if arguments.plot:
        from regraft.adapters.plotting import plot_spectrum

        plot_spectrum(found, new_path(arguments.plot, [opened], "--plot"))
    return found, [*_facts(found), *([_modules_table(found.modules)] if found.modules else [])]


def _resize(arguments: Namespace, loading: Loading) -> Shown:
    rank, energy = arguments.rank, arguments.energy
    if not (rank or energy):
        raise InputError("Give a --rank, an --energy or both. See 'regraft adapter resize --help'.")

    def rank_for(update: Update) -> int:
        return int(min(rank_for_energy(update, energy), rank or update.rank) if energy else rank)

    return _made(making.resize_adapter(arguments.adapter, rank_for, arguments.out, loading))


def _combine(arguments: Namespace, loading: Loading) -> Shown:
    weights = arguments.weights or [1.0] * len(arguments.adapters)
    recipe = Recipe(arguments.method, weights, arguments.rank, arguments.density, arguments.seed)
    return _made(making.combine_adapters(arguments.adapters, recipe, arguments.out, loading))


def _import(arguments: Namespace, loading: Loading) -> Shown:
    stated = {key: getattr(arguments, key) for key in ("layout", "scale", "alpha", "layers")}
    return _made(making.import_adapter(arguments.file, stated, arguments.document, arguments.out, loading))


def _export(arguments: Namespace, loading: Loading) -> Shown:
    done = making.export_adapter(arguments.adapter, arguments.layout, arguments.layers, arguments.out, loading)
    shapes = [Text(f"  {name}: {shape}") for name, shape in done.shapes.items()]
    return done, [Text(f"Wrote {done.file} as {done.layout}, with a scale of {done.scale:g}."), *shapes]


def _made(made: making.Made) -> Shown:
    by_target: dict[str, list[Kept]] = defaultdict(list)
    for module, kept in made.modules.items():
        by_target[name_in_layer(module)].append(kept)
    table = _table("module", "rank before", "rank", "energy kept", "at least")
    for target, own in by_target.items():
        ranks, energies = (_span(k.rank_before for k in own), _span(k.rank for k in own)), [k.energy for k in own]
        table.add_row(Text(target), *ranks, f"{fmean(energies):.1%}", f"{min(energies):.1%}")
    ending = Text(f"Wrote {made.adapter_dir}, with {made.parameters:,} parameters.")
    return made, [table, Text(describe_loss(made.modules) or "Nothing is lost."), ending]


def _facts(found: Inspection) -> list[Text]:
    continued = found.parents["continued"]
    facts = {
        "Base": f"{found.base or 'not named'}{f' at {found.revision}' if found.revision else ''}",
        "Method": ", ".join(found.methods),
        "Parameters": f"{found.parameters:,}",
        "Layers": _runs_of(found.layers),
        "Added tokens": ", ".join(f"{token!r} ({number})" for token, number in found.added_tokens.items()),
        "Whole modules": ", ".join(dict.fromkeys(map(name_in_layer, found.whole_modules))),
        "Continued from": continued and continued["title"],
        "Stacked on": ", ".join(stacked["title"] for stacked in found.parents["stack"]),
    }
    return [Text.assemble((f"{name}: ", "bold"), fact) for name, fact in facts.items() if fact]


def _modules_table(modules: list[Module]) -> Table:
    alike: dict[tuple[str, int, int], list[Module]] = defaultdict(list)
    for module in modules:
        alike[name_in_layer(module.name), module.inputs, module.outputs].append(module)
    table = _table("module", "layers", "inputs", "outputs", "rank")
    table.add_column("mean spectrum")
    for (name, inputs, outputs), own in alike.items():
        table.add_row(Text(name), *map(str, (len(own), inputs, outputs)), _span(one.rank for one in own), _bars(own))
    return table


def _table(first: str, *numbers: str) -> Table:
    table = Table(first, box=box.SIMPLE)
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def _bars(modules: list[Module]) -> str:
    spectra = [module.singular_values[:_MOST_BARS] for module in modules]
    sums = [sum(own[place] for own in spectra if place < len(own)) for place in range(max(map(len, spectra)))]
    return "".join(_BARS[round((len(_BARS) - 1) * value / (sums[0] or 1))] for value in sums)


def _span(numbers: Iterable[int]) -> str:
    lowest, *higher = sorted(set(numbers))
    return f"{lowest}-{higher[-1]}" if higher else str(lowest)


def _runs_of(numbers: list[int]) -> str:
    runs: dict[int, list[int]] = defaultdict(list)
    for place, number in enumerate(numbers):
        runs[number - place].append(number)
    return ",".join(map(_span, runs.values()))


TOOLS: dict[str, Callable[[Namespace, Loading], Shown]] = {
    "inspect": _inspect,
    "resize": _resize,
    "combine": _combine,
    "import": _import,
    "export": _export,
}
