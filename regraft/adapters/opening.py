"""The tools' inputs and outputs."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from regraft import folders
from regraft.errors import InputError
from regraft.home import user_path
from regraft.lora.adapter import Adapter
from regraft.models.card import CARD, Card, read_card
from regraft.models.tokenizer import has_tokenizer, tokenizer_files, widest_tokenizer
from regraft.models.trained_rows import TrainedRows, save_trained_rows
from regraft.promotion.locating import Loading, saved_adapter
from regraft.runs.adapters import as_standard

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opened:
    adapter: Adapter
    folder: Path
    """Plain PEFT, and so perhaps a copy."""
    source: Path

    @classmethod
    def named(cls, name: str, loading: Loading) -> "Opened":
        saved = saved_adapter(name)
        folder = as_standard(saved, loading.base, loading.trust_remote_code)
        return cls(Adapter.read(folder, name), folder, saved.folder)


def new_path(out: Path, inputs: Sequence[Opened], flag: str = "--out") -> Path:
    out = user_path(out).resolve()
    if inside := next((one.source for one in inputs if out.is_relative_to(one.source)), None):
        raise InputError(f"{flag} {out} is inside the adapter {inside}, which is never changed. Name another place.")
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise InputError(f"{flag} {out} exists. Name a new place, or delete it.")
    return out


def write_adapter(adapter: Adapter, made_from: Sequence[Opened], out: Path, trust_remote_code: bool) -> None:
    """With its inputs' tokenizer and prompt format, and the rows that any of them was trained on."""
    own = {one.adapter.title: one.folder for one in reversed(made_from) if has_tokenizer(one.folder)}
    tokenizer = widest_tokenizer(own, trust_remote_code) if len(own) > 1 else next(iter(own.values()), None)
    card = _shared_card(made_from)
    with folders.publish(out) as staging:
        adapter.save(staging)
        for path in tokenizer_files(tokenizer) if tokenizer else []:
            shutil.copyfile(path, staging / path.name)
        if card:
            card.save(staging / CARD)
            save_trained_rows(staging, *(TrainedRows(one.folder).hashes for one in made_from))


def _shared_card(inputs: Sequence[Opened]) -> Card | None:
    """The first one's, with the tokens of all. It names no run, since the result is another model."""
    cards = {one.adapter.title: card for one in inputs if (card := read_card(one.folder))}
    if not cards:
        return None
    (title, first), *_ = cards.items()
    for other, card in cards.items():
        for field, difference in (("base", "base"), ("quantization", "rounding"), ("prompt_format", "prompt format")):
            if getattr(card, field) != getattr(first, field):
                log.warning("%s has another %s than %s. The result has the latter's.", other, difference, title)
    vocabularies = [card.vocabulary.model_dump() for card in cards.values()]
    joined = {key: list(dict.fromkeys(item for one in vocabularies for item in one[key])) for key in vocabularies[0]}
    return first.model_copy(update={"origin": None, "vocabulary": first.vocabulary.model_copy(update=joined)})
