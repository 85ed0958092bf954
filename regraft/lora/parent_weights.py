"""What a new adapter takes from its parents: updates to continue or to keep frozen, token rows and whole modules."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from regraft.errors import InputError
from regraft.lora.adapter import Adapter, Rows, Updates, own_part, split, stacked_parts
from regraft.lora.apply_adapter import add_updates, write_rows, write_whole
from regraft.lora.files import Stacked, Start, read_start
from regraft.lora.parents import Parent, Parents
from regraft.models.embedding_matrices import embedding_matrices
from regraft.models.loading import Model

log = logging.getLogger(__name__)


class _Holder(NamedTuple):
    """Of a whole module."""

    parent: Parent
    tensors: dict[str, Tensor]
    includes: set[str]
    """The adapters whose changes are in those values already."""


class ParentWeights:
    """Adapters are known by their content, so that one that is also inside another one's stack counts once."""

    def __init__(self, parents: Parents) -> None:
        self.continued: Adapter | None = None
        self.start = Start()
        """The continued adapter's."""
        self.own: Updates = {}
        """What the continued adapter adds to its stack."""
        self.trained_ids: list[int] = []
        self.stack: dict[str, tuple[Stacked, Updates]] = {}
        self._rows: list[tuple[str, dict[str, Rows]]] = []
        """Later ones win."""
        self._whole: dict[str, _Holder] = {}
        for parent in parents.stack:
            if parent.content not in self.stack:
                self._stack_on(parent)
        if parents.continued:
            self._continue(parents.continued, keeps_its_stack=not parents.stack)

    @property
    def token_ids(self) -> list[int]:
        return sorted({token_id for _, matrices in self._rows for rows in matrices.values() for token_id in rows})

    @property
    def whole_modules(self) -> list[str]:
        return list(self._whole)

    def write_into(self, model: Model, is_whole: Callable[[str], bool]) -> None:
        """New rows and whole modules start from the model's, so the parents' are set there."""
        if not (self.continued or self.stack):
            return
        if self.continued and (module := next(filter(is_whole, self.own), None)):
            self.continued.require_plain(f"continued with {module} as a whole module", with_whole_modules=True)
        for matrix in embedding_matrices(model):
            matrix.weight.data = matrix.weight.data.float()
        for module, holder in self._whole.items():
            write_whole(model, {name: one for name, one in holder.tensors.items() if _module_of(name) == module})
        for content, matrices in self._rows:
            write_rows(model, {matrix: rows for matrix, rows in matrices.items() if self._lacks(matrix, content)})
        for content, updates in [*((key, own) for key, (_, own) in self.stack.items()), ("", self.own)]:
            missing = {name: one for name, one in updates.items() if is_whole(name) and self._lacks(name, content)}
            add_updates(model, missing, keep=lambda weight: weight)

    def _lacks(self, module: str, content: str) -> bool:
        return module not in self._whole or content not in self._whole[module].includes

    def _stack_on(self, parent: Parent) -> None:
        adapter, start = self._read(parent)
        adapter.require_plain("stacked on", with_whole_modules=True)
        self._rows.append((parent.content, adapter.rows))
        own = Stacked(title=parent.title, content=parent.content, ranks={}), own_part(adapter, start)
        for stacked, updates in (*stacked_parts(adapter, start), own):
            self.stack.setdefault(stacked.content, (stacked, updates))

    def _continue(self, parent: Parent, keeps_its_stack: bool) -> None:
        if parent.content in self.stack:
            raise InputError(f"{parent.title} is both continued and stacked on, so it would count twice. Choose one.")
        self.continued, self.start = self._read(parent)
        frozen, trained = split(self.continued, self.start)
        self.own, self.trained_ids = own_part(self.continued, self.start), trained.token_ids
        self._rows = [(parent.content, frozen.rows), *self._rows, (parent.content, trained.rows)]
        for stacked, updates in stacked_parts(self.continued, self.start):
            if keeps_its_stack:
                self.stack[stacked.content] = stacked, updates
            elif stacked.content not in self.stack:
                log.warning("%s was stacked on %s, and lora.stack_on replaces that.", parent.title, stacked.title)

    def _read(self, parent: Parent) -> tuple[Adapter, Start]:
        """And notes its whole modules."""
        adapter, start = Adapter.read(parent.folder, parent.title), read_start(parent.folder)
        inside, modules = {stacked.content for stacked in start.stack}, sorted(set(map(_module_of, adapter.whole)))
        earlier = {self._whole[module].parent: module for module in modules if module in self._whole}
        for other in (other for other in earlier if other.content not in inside):
            log.warning(
                "%s and %s both hold %s whole, and the latter's is used.", other.title, parent.title, earlier[other]
            )
        self._whole |= dict.fromkeys(modules, _Holder(parent, adapter.whole, inside))
        return adapter, start


def _module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]
