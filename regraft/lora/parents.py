"""The earlier adapters that a run starts from, and the tokenizer that comes with them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from regraft.lora.files import Ancestor, adapter_digest, read_settings
from regraft.models.base import Base
from regraft.models.metadata import read_metadata
from regraft.models.tokenizer import has_tokenizer, load_tokenizer, tokenizer_digest, widest_tokenizer
from regraft.records import Record

log = logging.getLogger(__name__)

Resolved = dict[str, tuple[int, int] | None]
"""For each address under the model's own name: its version's number and time of creation, or None for no champion."""


class Parent(Ancestor):
    folder: Path

    @classmethod
    def at(cls, folder: Path, title: str) -> "Parent":
        return cls(folder=folder, title=title, content=adapter_digest(folder))


class Parents(Record):
    continued: Parent | None = None
    stack: list[Parent] = []
    tokenizer: Path | None = None
    """The folder of the one that takes the place of the base's."""
    tokens: list[str] = []
    """That they have added."""
    resolved: Resolved = {}

    @property
    def all(self) -> list[Parent]:
        return [*self.stack, *([self.continued] if self.continued else [])]

    @property
    def identity(self) -> list[object]:
        """For digests. Like `tokenizer_identity` it is empty without parents, so that stored runs keep their names."""
        return [self.continued and self.continued.content, [one.content for one in self.stack]] if self.all else []

    @property
    def tokenizer_identity(self) -> list[object]:
        return [tokenizer_digest(self.tokenizer), self.tokens] if self.tokenizer else []


NO_PARENTS = Parents()


def gather_parents(continued: Parent | None, stack: Sequence[Parent], base: Base) -> Parents:
    parents = Parents(continued=continued, stack=list(stack))
    for parent in parents.all:
        _warn_of_another_base(parent, base)
    own = {parent.title: parent.folder for parent in parents.all if has_tokenizer(parent.folder)}
    if not own:
        return parents
    folder = widest_tokenizer({base.pin.source: base.folder} | own, base.trust_remote_code)
    return parents.model_copy(update={"tokenizer": folder, "tokens": _added_tokens(parents, folder, base)})


def _added_tokens(parents: Parents, folder: Path, base: Base) -> list[str]:
    """Another tool's special tokens are not among them: in a row's text, those stay text."""
    known = load_tokenizer(base.folder, base.trust_remote_code).get_vocab()
    added = sorted(load_tokenizer(folder, base.trust_remote_code).added_tokens_decoder.items())
    all_metadata = filter(None, (read_metadata(parent.folder) for parent in parents.all))
    named = {token for metadata in all_metadata for token in metadata.vocabulary.new_tokens}
    return [one.content for _, one in added if one.content in named or not (one.special or one.content in known)]


def _warn_of_another_base(parent: Parent, base: Base) -> None:
    """Not an error: to carry an adapter over to a later revision of its base is one reason to continue it."""
    metadata = read_metadata(parent.folder)
    named = metadata.base.source if metadata else read_settings(parent.folder).get("base_model_name_or_path")
    if metadata.base.revision != base.pin.revision if metadata else named not in (None, "", base.pin.source):
        log.warning("%s was trained on %s, which may not be the very model that model.base is.", parent.title, named)
