"""Writes the files that an inference server loads, stamped with what they are."""

import shutil
import tempfile
from pathlib import Path
from typing import Literal

from regraft.errors import InputError
from regraft.home import home, user_path
from regraft.models.base import model_files
from regraft.models.card import read_card
from regraft.models.sentence_files import copy_pooling
from regraft.promotion.locating import (
    Loading,
    find_folder,
    find_version,
    locate,
    of_version,
    saved_adapter,
    saved_adapter_of,
)
from regraft.records import StoredRecord
from regraft.runs.adapters import as_standard
from regraft.runs.merging import merge_source
from regraft.serving.delivery import STAMP, delivered
from regraft.serving.vllm import require_servable, serve_command, with_one_rank_and_scale
from regraft.storage.remote import Remote
from regraft.tracking.versions import Version
from regraft.training.checkpoints import OPTIMIZER

Kind = Literal["model", "adapter"]

_VERSION_SLOT = "{version}"
_NOT_FOR_SERVERS = {OPTIMIZER, STAMP}


class Stamp(StoredRecord):
    kind: Kind
    name: str | None
    version: int | None
    """None unless the model was named by its registry address."""
    run: str | None


class Export(Stamp):
    out: str
    serve_command: str


def export(model: str, out: str, kind: Kind, loading: Loading) -> Export:
    # The alias is read once, so the stamp is true even if the champion changes meanwhile.
    version = find_version(model) if model.startswith("models:") else None
    target = _target(out, version)
    place = target.path if target.is_local else str(target)
    with tempfile.TemporaryDirectory(dir=home("cache")) as scratch:
        find = _adapter_of if kind == "adapter" else _whole_model_of
        source = find(model, version, loading, Path(scratch, "source"))
        stamp = _stamp(kind, source, version)
        with delivered(target) as staging:
            _write(source, staging, loading.trust_remote_code)
            stamp.save(staging / STAMP)
            command = serve_command(staging, place, stamp.name or "model")
    return Export(**dict(stamp), out=place, serve_command=command)


def _target(out: str, version: Version | None) -> Remote:
    if not out:
        raise InputError("--out is empty. Name a folder or a URL.")
    if _VERSION_SLOT in out and not version:
        raise InputError(f"--out holds {_VERSION_SLOT}, so name the model as models:/NAME@champion or models:/NAME/3.")
    out = out.replace(_VERSION_SLOT, str(version and version.number))
    return Remote.open(out if "://" in out else str(user_path(out).resolve()), "--out")


def _whole_model_of(model: str, version: Version | None, loading: Loading, scratch: Path) -> Path:
    found = of_version(version, loading) if version else locate(model, loading)
    if not found.adapter:
        return found.folder
    merge_source(found.adapter, scratch, "auto", loading.base, loading.trust_remote_code)
    return scratch


def _adapter_of(model: str, version: Version | None, loading: Loading, scratch: Path) -> Path:
    if not (version or find_folder(model)):
        raise InputError(f"--adapter needs a run, an adapter's folder or models:/NAME@champion, but {model} is none.")
    saved = saved_adapter_of(version) if version else saved_adapter(model)
    adapter = saved.folder if saved.is_plain_peft else as_standard(saved, loading.base, loading.trust_remote_code)
    require_servable(adapter, version.title if version else model)
    return with_one_rank_and_scale(adapter, scratch)


def _stamp(kind: Kind, source: Path, version: Version | None) -> Stamp:
    card = read_card(source)
    origin = card.origin if card else None
    name = version.name if version else origin.name if origin else None
    return Stamp(kind=kind, name=name, version=version and version.number, run=origin and origin.model_id)


def _write(source: Path, out: Path, trust_remote_code: bool) -> None:
    for path in model_files(source):
        if path.name not in _NOT_FOR_SERVERS:
            shutil.copyfile(path, out / path.name)
    copy_pooling(source, out)
    if card := read_card(source):
        card.objective.prepare_export(card, source, out, trust_remote_code)
