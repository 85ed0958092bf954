"""A model's repeated layers: the unit that is compiled, recomputed, sharded and streamed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules."""
    if isinstance(module, nn.ModuleList):
        return list(dict.fromkeys(module))
    return [block for child in module.children() for block in find_blocks(child)]


def replace_classes(modules: Iterable[nn.Module], replacement: Callable[[type], type]) -> ExitStack:
    """Until the result is closed. With `replaced_forwards`, each block would be compiled anew."""
    undo = ExitStack()
    for module in modules:
        undo.callback(setattr, module, "__class__", type(module))
        module.__class__ = replacement(type(module))
    return undo


@contextmanager
def replaced_forwards(modules: Iterable[nn.Module], replacement: Callable[[Any], Forward]) -> Iterator[None]:
    """The modules keep their classes, names and hooks, so nothing else can tell."""
    originals = {module: module.forward for module in modules}
    try:
        for module in originals:
            module.forward = replacement(module)
        yield
    finally:
        for module, original in originals.items():
            module.forward = original
