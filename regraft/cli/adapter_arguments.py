"""The tools under `regraft adapter`, and their arguments."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from regraft.config.types import read_layers
from regraft.lora.choices import Layout, Method

_ADAPTER = "a run, a checkpoint, a PEFT or trainer's folder, or models:/NAME@champion"
_LAYOUTS = get_args(Layout)


def _inspect(tool: argparse.ArgumentParser) -> None:
    tool.add_argument("adapter", metavar="ADAPTER", help=_ADAPTER)
    tool.add_argument("--plot", type=Path, metavar="FILE", help="draw each update's singular values, as .png or .svg")


def _resize(tool: argparse.ArgumentParser) -> None:
    tool.add_argument("adapter", metavar="ADAPTER", help=_ADAPTER)
    tool.add_argument("--rank", type=_rank, metavar="R", help="of every module; with --energy, the highest")
    tool.add_argument("--energy", type=_share, metavar="SHARE", help="the lowest ranks that keep this, as in 0.99")
    _out(tool)


def _combine(tool: argparse.ArgumentParser) -> None:
    tool.add_argument("adapters", nargs="+", metavar="ADAPTER", help=_ADAPTER)
    tool.add_argument("--method", choices=get_args(Method), default="sum", help="default: sum")
    tool.add_argument("--weights", type=_numbers, metavar="W,W", help="one for each adapter (default: 1 each)")
    tool.add_argument("--rank", type=_rank, metavar="R", help="for svd, ties and dare (default: the ranks' sum)")
    tool.add_argument(
        "--density", type=_share, metavar="SHARE", help="of entries that ties or dare keep (default: 0.5)"
    )
    tool.add_argument("--seed", type=_index, default=0, metavar="N", help="for dare (default: 0)")
    _out(tool)


def _import(tool: argparse.ArgumentParser) -> None:
    tool.add_argument("file", type=Path, metavar="FILE", help=".safetensors or .pt, with q_proj.A, q_proj.B and so on")
    tool.add_argument("--layout", choices=_LAYOUTS, help="B is [layers, outputs, rank], or [layers, rank, outputs]")
    scale = tool.add_mutually_exclusive_group()
    scale.add_argument("--alpha", type=float, help="the scale is alpha / sqrt(rank), or in doc-to-lora alpha itself")
    scale.add_argument("--scale", type=float, help="the factor before B @ A")
    tool.add_argument("--layers", type=_layers, metavar="0-3,7", help="that the tensors are for (default: all)")
    tool.add_argument("--document", type=_index, metavar="N", help="counted from 0, if the file has several")
    _out(tool)


def _export(tool: argparse.ArgumentParser) -> None:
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
    "inspect": ("show what an adapter is made of", _inspect),
    "resize": ("give an adapter another rank", _resize),
    "combine": ("make one adapter of several", _combine),
    "import": ("make an adapter of generated A and B tensors that are stacked by layer", _import),
    "export": ("write an adapter's A and B tensors stacked by layer", _export),
}
