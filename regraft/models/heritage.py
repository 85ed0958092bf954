"""What a new adapter takes from its parents: updates to continue or to keep frozen, token rows and whole modules."""

import logging
from collections.abc import Callable
from dataclasses import replace

from regraft.errors import InputError
from regraft.lora.adapter import Adapter
from regraft.lora.folding import Updates, own_part, split, stacked_parts
from regraft.lora.start import Stacked, Start, read_start
from regraft.models.baking import add_updates, write_rows, write_whole
from regraft.models.loading import Model
from regraft.models.parents import Parent, Parents

log = logging.getLogger(__name__)


class Heritage:
    def __init__(self, parents: Parents) -> None:
        self.continued = parents.continued and Adapter.read(parents.continued.folder, parents.continued.title)
        self.start = read_start(parents.continued.folder) if parents.continued else Start()
        """The continued adapter's."""
        self.own: Updates = own_part(self.continued, self.start) if self.continued else {}
        self.stack: dict[str, tuple[Stacked, Updates]] = {}
        """By content, so that an adapter that is also inside another one's stack counts once."""
        self.trained_ids: list[int] = []
        self._parts: list[Adapter] = []
        """In the order in which they apply."""
        for parent in parents.stack:
            self._stack_on(parent)
        if parents.continued and self.continued:
            self._continue(parents.continued, self.continued, keeps_its_stack=not parents.stack)

    @property
    def token_ids(self) -> list[int]:
        return sorted({token_id for part in self._parts for token_id in part.token_ids})

    @property
    def whole_modules(self) -> list[str]:
        return [name for part in self._parts for name in {tensor.rpartition(".")[0] for tensor in part.whole}]

    def write_into(self, model: Model, is_whole: Callable[[str], bool]) -> None:
        """Rows and whole modules start from the model's, so these are set there, with the updates of such modules."""
        if self._parts:
            for table in (model.get_input_embeddings(), model.get_output_embeddings()):
                table.weight.data = table.weight.data.float()
        for part in self._parts:
            write_whole(model, part.whole)
            write_rows(model, part.rows)
            updates = {module: update for module, update in part.updates.items() if is_whole(module)}
            if updates and self.continued and self.continued.magnitudes:
                self.continued.require_plain(f"continued with {min(updates)} as a whole module")
            add_updates(model, updates, keep=lambda weight: weight)

    def _stack_on(self, parent: Parent) -> None:
        if parent.content in self.stack:
            return
        adapter, start = Adapter.read(parent.folder, parent.title), read_start(parent.folder)
        adapter.require_plain("stacked on", with_whole_modules=True)
        self._parts.append(replace(adapter, updates={}))
        for stacked, updates in stacked_parts(adapter, start):
            self._freeze(stacked, updates)
        self._freeze(Stacked(title=parent.title, content=parent.content, ranks={}), own_part(adapter, start))

    def _continue(self, parent: Parent, adapter: Adapter, keeps_its_stack: bool) -> None:
        if parent.content in self.stack:
            raise InputError(f"{parent.title} is both continued and stacked on, so it would count twice. Choose one.")
        frozen, trained = split(adapter, self.start)
        self.trained_ids = trained.token_ids
        self._parts = [replace(frozen, updates={}), *self._parts, replace(trained, updates={})]
        for stacked, updates in stacked_parts(adapter, self.start):
            if keeps_its_stack:
                self._freeze(stacked, updates)
            elif stacked.content not in self.stack:
                log.warning("%s was stacked on %s, and lora.stack_on replaces that.", parent.title, stacked.title)
        self._parts.append(Adapter(parent.title, {}, self.own))

    def _freeze(self, stacked: Stacked, updates: Updates) -> None:
        if stacked.content not in self.stack:
            self.stack[stacked.content] = stacked, updates
            self._parts.append(Adapter(stacked.title, {}, updates))
