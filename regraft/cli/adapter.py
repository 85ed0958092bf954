"""`regraft adapter`: the arguments, action and display of each tool. Actions import torch when they run."""

from __future__ import annotations

import argparse
import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, get_args

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from regraft.cli.common import Command, Output, loading_of
from regraft.config.schema.types import read_layers
from regraft.errors import InputError
from regraft.lora import Layout, Method
from regraft.records import Record
from regraft.system.folders import using_cache

if TYPE_CHECKING:
    from regraft.lora.adapter import Update
    from regraft.lora.files import Kept
    from regraft.lora.lookup import LoadOptions
    from regraft.lora.tools import Inspection, Made, Module, OpenedAdapter

_ADAPTER = "a run, a checkpoint, a PEFT or trainer's folder, or models:/NAME@champion"
_LAYOUTS = get_args(Layout)
Shown = tuple[Record, list[RenderableType]]
_BARS, _MOST_BARS = "▁▂▃▄▅▆▇█", 32


def _inspect_arguments(tool: argparse.ArgumentParser) -> None:
    tool.add_argument("adapter", metavar="ADAPTER", help=_ADAPTER)
    tool.add_argument("--plot", type=Path, metavar="FILE", help="draw each update's singular values, as .png or .svg")


def _resize_arguments(tool: argparse.ArgumentParser) -> None:
    tool.add_argument("adapter", metavar="ADAPTER", help=_ADAPTER)
    tool.add_argument("--rank", type=_rank, metavar="R", help="of every module; with --energy, the highest")
    tool.add_argument("--energy", type=_share, metavar="SHARE", help="the lowest ranks that keep this, as in 0.99")
    _out(tool)


def _combine_arguments(tool: argparse.ArgumentParser) -> None:
    tool.add_argument("adapters", nargs="+", metavar="ADAPTER", help=_ADAPTER)
    tool.add_argument("--method", choices=get_args(Method), default="sum", help="default: sum")
    tool.add_argument("--weights", type=_numbers, metavar="W,W", help="one for each adapter (default: 1 each)")
    tool.add_argument("--rank", type=_rank, metavar="R", help="for svd, ties and dare (default: the ranks' sum)")
    tool.add_argument(
        "--density", type=_share, metavar="SHARE", help="of entries that ties or dare keep (default: 0.5)"
    )
    tool.add_argument("--seed", type=_index, default=0, metavar="N", help="for dare (default: 0)")
    _out(tool)


def _import_arguments(tool: argparse.ArgumentParser) -> None:
    tool.add_argument("file", type=Path, metavar="FILE", help=".safetensors or .pt, with q_proj.A, q_proj.B and so on")
    tool.add_argument("--layout", choices=_LAYOUTS, help="B is [layers, outputs, rank], or [layers, rank, outputs]")
    scale = tool.add_mutually_exclusive_group()
    scale.add_argument("--alpha", type=float, help="the scale is alpha / sqrt(rank), or in doc-to-lora alpha itself")
    scale.add_argument("--scale", type=float, help="the factor before B @ A")
    tool.add_argument("--layers", type=_layers, metavar="0-3,7", help="that the tensors are for (default: all)")
    tool.add_argument("--document", type=_index, metavar="N", help="counted from 0, if the file has several")
    _out(tool)


def _export_arguments(tool: argparse.ArgumentParser) -> None:
    tool.add_argument("adapter", metavar="ADAPTER", help=_ADAPTER)
    tool.add_argument("--layout", choices=_LAYOUTS, default=_LAYOUTS[0], help=f"default: {_LAYOUTS[0]}")
    tool.add_argument("--layers", type=_layers, metavar="0-3,7", help="default: all that it adapts")
    tool.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new .safetensors file")


def _out(tool: argparse.ArgumentParser) -> None:
    tool.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for the adapter")


def _checked(read: Callable[[str], object], is_right: Callable[..., bool], example: str) -> Callable[[str], object]:
    def convert(text: str) -> object:
        try:
            if is_right(value := read(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"'{text}' is not {example}")

    return convert


_rank = _checked(int, lambda rank: 0 < rank <= 2**16, "a rank such as 8")
_index = _checked(int, lambda number: 0 <= number < 2**32, "a whole number from 0")
_share = _checked(float, lambda share: 0 < share <= 1, "a share above 0 and up to 1")
_layers = _checked(read_layers, bool, "a list of layers such as 0-3,7")
_numbers = _checked(
    lambda text: list(map(float, text.split(","))), lambda found: all(map(math.isfinite, found)), "a list such as 1,0.5"
)

TOOLS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "inspect": ("show what an adapter is made of", _inspect_arguments),
    "resize": ("give an adapter another rank", _resize_arguments),
    "combine": ("make one adapter of several", _combine_arguments),
    "import": ("make an adapter of generated A and B tensors that are stacked by layer", _import_arguments),
    "export": ("write an adapter's A and B tensors stacked by layer", _export_arguments),
}


def _open(name: str, loading: LoadOptions) -> OpenedAdapter:
    from regraft.lora.adapter import Adapter
    from regraft.lora.lookup import as_standard
    from regraft.lora.tools import OpenedAdapter
    from regraft.registry.lookup import saved_adapter

    saved = saved_adapter(name)
    folder = as_standard(saved, loading.base, loading.trust_remote_code)
    return OpenedAdapter(Adapter.read(folder, name), folder, saved.folder)


def _inspect(arguments: Namespace, loading: LoadOptions) -> Shown:
    from regraft.lora.tools import inspect_adapter, new_path, plot_spectrum

    opened = _open(arguments.adapter, loading)
    found = inspect_adapter(opened, loading.trust_remote_code)
    if arguments.plot:
        plot_spectrum(found, new_path(arguments.plot, [opened], "--plot"))
    return found, [*_facts(found), *([_modules_table(found.modules)] if found.modules else [])]


def _resize(arguments: Namespace, loading: LoadOptions) -> Shown:
    from regraft.lora import tools
    from regraft.lora.arithmetic import rank_for_energy

    rank, energy = arguments.rank, arguments.energy
    if not (rank or energy):
        raise InputError("Give a --rank, an --energy or both. See 'regraft adapter resize --help'.")

    def rank_for(update: Update) -> int:
        return int(min(rank_for_energy(update, energy), rank or update.rank) if energy else rank)

    return _made(tools.resize_adapter(_open(arguments.adapter, loading), rank_for, arguments.out, loading))


def _combine(arguments: Namespace, loading: LoadOptions) -> Shown:
    from regraft.lora import tools
    from regraft.lora.arithmetic import Recipe

    weights = arguments.weights or [1.0] * len(arguments.adapters)
    recipe = Recipe(arguments.method, weights, arguments.rank, arguments.density, arguments.seed)
    return _made(
        tools.combine_adapters([_open(name, loading) for name in arguments.adapters], recipe, arguments.out, loading)
    )


def _import(arguments: Namespace, loading: LoadOptions) -> Shown:
    from regraft.lora import tools

    stated = {key: getattr(arguments, key) for key in ("layout", "scale", "alpha", "layers")}
    return _made(tools.import_adapter(arguments.file, stated, arguments.document, arguments.out, loading))


def _export(arguments: Namespace, loading: LoadOptions) -> Shown:
    from regraft.lora import tools

    done = tools.export_adapter(_open(arguments.adapter, loading), arguments.layout, arguments.layers, arguments.out)
    shapes = [Text(f"  {name}: {shape}") for name, shape in done.shapes.items()]
    return done, [Text(f"Wrote {done.file} as {done.layout}, with a scale of {done.scale:g}."), *shapes]


def _made(made: Made) -> Shown:
    from regraft.lora.files import describe_loss, name_in_layer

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
    from regraft.lora.files import name_in_layer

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
    from regraft.lora.files import name_in_layer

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


ACTIONS: dict[str, Callable[[Namespace, LoadOptions], Shown]] = {
    "inspect": _inspect,
    "resize": _resize,
    "combine": _combine,
    "import": _import,
    "export": _export,
}


@using_cache()
def adapter(arguments: Namespace) -> Output:
    record, shown = ACTIONS[arguments.tool](arguments, loading_of(arguments))
    return Output(record.model_dump(mode="json"), shown)


COMMANDS = [Command("adapter", "inspect, resize, combine, import or export adapters", lambda command: None, adapter)]
