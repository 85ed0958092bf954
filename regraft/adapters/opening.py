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
from regraft.models.card import CARD, Card, Vocabulary, read_card
from regraft.models.tokenizer import has_tokenizer, tokenizer_files, widest_tokenizer
from regraft.models.trained_rows import TrainedRows, save_trained_rows
from regraft.promotion.locating import Loading, saved_adapter
from regraft.runs.adapters import as_standard

log = logging.getLogger(__name__)

_CHAT_TEMPLATE = "chat_template.jinja"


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
    _warn_of_differences(made_from)
    card = _shared_card(made_from)
    with folders.publish(out) as staging:
        adapter.save(staging)
        for path in _shared_tokenizer(made_from, trust_remote_code):
            shutil.copyfile(path, staging / path.name)
        if card:
            card.save(staging / CARD)
            save_trained_rows(staging, *(TrainedRows(one.folder).hashes for one in made_from))


def _warn_of_differences(inputs: Sequence[Opened]) -> None:
    for other in inputs[1:]:
        first, own = _traits(inputs[0]), _traits(other)
        for trait in (trait for trait in first if trait in own and own[trait] != first[trait]):
            titles = other.adapter.title, trait, inputs[0].adapter.title
            log.warning("%s has another %s than %s. The result has the latter's.", *titles)


def _traits(opened: Opened) -> dict[str, object]:
    named: dict[str, object] = {"base": opened.adapter.settings.get("base_model_name_or_path")}
    if not (card := read_card(opened.folder)):
        return named
    return named | {"revision": card.base.revision, "rounding": card.quantization, "prompt format": card.prompt_format}


def _shared_tokenizer(inputs: Sequence[Opened], trust_remote_code: bool) -> list[Path]:
    """The files of the one that has all tokens, with the first one's chat template."""
    own = {one.adapter.title: one.folder for one in reversed(inputs) if has_tokenizer(one.folder)}
    if len(own) < 2:
        return [path for folder in own.values() for path in tokenizer_files(folder)]
    widest, first = widest_tokenizer(own, trust_remote_code), next(reversed(own.values()))
    files = [path for path in tokenizer_files(widest) if path.name != _CHAT_TEMPLATE]
    return [*files, *first.glob(_CHAT_TEMPLATE)]


def _shared_card(inputs: Sequence[Opened]) -> Card | None:
    """The first one's, with the tokens of all. It names no run, since the result is another model."""
    cards = [card for one in inputs if (card := read_card(one.folder))]
    if not cards:
        return None
    vocabularies = [card.vocabulary.model_dump() for card in cards]
    joined = {key: list(dict.fromkeys(item for one in vocabularies for item in one[key])) for key in vocabularies[0]}
    return cards[0].model_copy(update={"origin": None, "vocabulary": Vocabulary(**joined)})
