"""`regraft export`: writes the files that an inference server loads. It finds a whole export there, or none."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from regraft.errors import InputError, RegraftError
from regraft.lora.files import ADAPTER_CONFIG, read_settings
from regraft.lora.lookup import LoadOptions, as_standard, find_base
from regraft.lora.renaming import with_own_names
from regraft.merge.jobs import merge_source
from regraft.models.base import model_files, skeleton
from regraft.models.metadata import read_metadata
from regraft.models.sentence_transformers import copy_module_folders
from regraft.records import ABSENT_IF_NONE, StoredRecord
from regraft.registry.lookup import find_folder, find_version, locate, of_version, saved_adapter, saved_adapter_of
from regraft.registry.versions import Version
from regraft.serving.vllm import require_servable, serve_command, with_one_rank_and_scale
from regraft.system import folders
from regraft.system.folders import MANIFEST, Manifest, home, user_path
from regraft.system.lease import leased
from regraft.system.remote_storage import Remote, discard_folder, manifest_of, put_folder
from regraft.training.checkpoints import OPTIMIZER

log = logging.getLogger(__name__)

Kind = Literal["model", "adapter", "gguf"]
_VERSION_SLOT = "{version}"
STAMP = "export.json"
_STAGING, _LOCK = ".partial", ".lock"
# No server loads a folder without its config, and the stamp and the manifest vouch for the rest.
_LAST = ["config.json", ADAPTER_CONFIG, STAMP, MANIFEST]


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
    scores: Annotated[dict[str, Any] | None, ABSENT_IF_NONE] = None
    """Of a GGUF file, where llama.cpp is installed."""


def export(model: str, out: str, kind: Kind, loading: LoadOptions) -> Export:
    # The alias is read once, so the stamp is true even if the champion changes meanwhile.
    version = find_version(model) if model.startswith("models:") else None
    target = open_target(out, version)
    place = target.path if target.is_local else str(target)
    with tempfile.TemporaryDirectory(dir=home("cache")) as scratch:
        find = _adapter_of if kind == "adapter" else _whole_model_of
        source = find(model, version, loading, Path(scratch, "source"))
        stamp = stamp_of(kind, source, version)
        with delivered(target) as staging:
            write_files(source, staging, loading.trust_remote_code)
            stamp.save(staging / STAMP)
            command = serve_command(staging, place, stamp.name or "model")
    return Export(**dict(stamp), out=place, serve_command=command)


def open_target(out: str, version: Version | None) -> Remote:
    if not out:
        raise InputError("--out is empty. Name a folder or a URL.")
    if _VERSION_SLOT in out and not version:
        raise InputError(f"--out holds {_VERSION_SLOT}, so name the model as models:/NAME@champion or models:/NAME/3.")
    out = out.replace(_VERSION_SLOT, str(version and version.number))
    return Remote.open(out if "://" in out else str(user_path(out).resolve()), "--out")


def _whole_model_of(model: str, version: Version | None, loading: LoadOptions, scratch: Path) -> Path:
    found = of_version(version, loading) if version else locate(model, loading)
    if not found.adapter:
        return found.folder
    merge_source(found.adapter, scratch, "auto", loading.base, loading.trust_remote_code)
    return scratch


def _adapter_of(model: str, version: Version | None, loading: LoadOptions, scratch: Path) -> Path:
    if not (version or find_folder(model)):
        raise InputError(f"--adapter needs a run, an adapter's folder or models:/NAME@champion, but {model} is none.")
    saved = saved_adapter_of(version) if version else saved_adapter(model)
    adapter = saved.folder if saved.is_plain_peft else as_standard(saved, loading.base, loading.trust_remote_code)
    require_servable(adapter, version.title if version else model)
    return with_one_rank_and_scale(_with_the_bases_names(adapter, loading, scratch.with_name("experts")), scratch)


def _with_the_bases_names(adapter: Path, loading: LoadOptions, scratch: Path) -> Path:
    """vLLM passes over a tensor whose module it does not find, and would serve the bare base."""
    metadata, has_experts = read_metadata(adapter), bool(read_settings(adapter).get("target_parameters"))
    if metadata and not (metadata.may_lack_towers or has_experts):
        return adapter
    try:
        base = find_base(adapter, metadata, loading.base, loading.trust_remote_code)
    except RegraftError as error:
        log.warning("The adapter's module names could not be checked against its base. %s", error)
        return adapter
    from regraft.serving.experts import with_each_expert_apart  # torch takes seconds to import.

    adapter = with_own_names(model := skeleton(base), adapter)
    return with_each_expert_apart(model, adapter, scratch) if has_experts else adapter


def stamp_of(kind: Kind, source: Path, version: Version | None) -> Stamp:
    metadata = read_metadata(source)
    origin = metadata.origin if metadata else None
    name = version.name if version else origin.name if origin else None
    return Stamp(kind=kind, name=name, version=version and version.number, run=origin and origin.model_id)


def write_files(source: Path, out: Path, trust_remote_code: bool, links_weights: bool = False) -> None:
    for path in model_files(source):
        if links_weights and path.suffix == ".safetensors":
            (out / path.name).symlink_to(path.resolve())
        elif path.name not in _NOT_FOR_SERVERS:
            shutil.copyfile(path, out / path.name)
    copy_module_folders(source, out)
    if metadata := read_metadata(source):
        metadata.objective.prepare_export(metadata, source, out, trust_remote_code)


@contextmanager
def delivered(out: Remote) -> Iterator[Path]:
    """Yields an empty folder, whose files replace those at `out` if the block succeeds."""
    if out.is_local:
        folder = Path(out.path).resolve()
        if folder.is_file():
            raise InputError(f"--out {folder} is a file. Name a folder.")
        with folders.locked(folder):
            _require_replaceable(out)
            with folders.publish(folder) as staging:
                yield staging
        return
    with leased(out / _LOCK, str(out)), tempfile.TemporaryDirectory(dir=home("cache")) as scratch:
        _require_replaceable(out)
        with folders.publish(Path(scratch, "export")) as staging:
            yield staging
        _upload(Path(scratch, "export"), out)


def _require_replaceable(out: Remote) -> None:
    """Only an earlier export may be replaced, whole or as an interrupted replacement left it."""
    manifests = filter(None, map(manifest_of, (out, out / _STAGING)))
    ours = {name for manifest in manifests if STAMP in manifest.files for name in (*manifest.files, MANIFEST)}
    if others := _files_at(out) - ours:
        raise InputError(f"--out {out} holds other files, such as {min(others)}. Name a new place.")


def _files_at(out: Remote) -> set[str]:
    return {name for name in out.files() if not name.startswith((f"{_STAGING}/", f"{_LOCK}/"))}


def _upload(folder: Path, out: Remote) -> None:
    """A store cannot rename. So the slow part happens beside the earlier export, which stays whole if that fails."""
    staging = out / _STAGING
    if manifest_of(staging):  # An earlier swap was cut short, and its manifest says which files are ours.
        _clear(out)
    discard_folder(staging)
    try:
        put_folder(folder, staging)
    except BaseException:
        with suppress(RegraftError):
            discard_folder(staging)
        raise
    _clear(out)
    names = Manifest.load(folder / MANIFEST).files
    for name in sorted(names, key=lambda name: _LAST.index(name) if name in _LAST else -1):
        (staging / name).move_to(out / name)
    (out / MANIFEST).upload(folder / MANIFEST)
    discard_folder(staging)


def _clear(out: Remote) -> None:
    for name in sorted(_files_at(out), key=lambda name: (name == MANIFEST, name not in _LAST)):
        (out / name).delete()
