"""Finds the model that a user names: a hub id, a folder, an adapter, a run or a registered version."""

import re
from pathlib import Path

from regraft.config.schema.training import ModelConfig
from regraft.config.schema.types import NAME_PATTERN
from regraft.errors import InputError, RemoteCodeError, suggest
from regraft.inference.eval_model import EvalModel
from regraft.lora.files import ADAPTER_WEIGHTS
from regraft.lora.lookup import (
    LoadOptions,
    SavedAdapter,
    adapter_in,
    find_adapter,
    find_base,
    find_saved_adapter,
    latest_save,
    model_with_tokenizer,
)
from regraft.merge.jobs import MERGE_REPORT, MergeReport
from regraft.models.base import TRAINED_ROWS, Base, describe_base, fetch_weights, pin_base
from regraft.models.metadata import METADATA_FILE, read_metadata
from regraft.records import digest, file_digest
from regraft.registry.versions import Version
from regraft.runs.folder import RunFolder
from regraft.system import folders
from regraft.system.folders import home, user_path

_REGISTERED = re.compile(r"models:/+(?P<name>[^/@']+)(@(?P<alias>[\w-]+)|/(?P<number>\d+|latest))")


def locate(model: str, loading: LoadOptions, with_weights: bool = True) -> EvalModel:
    """Without weights, a hub model has only its config and its tokenizer until `fetch_weights_of` is called."""
    if model.startswith("models:"):
        return of_version(find_version(model), loading)
    if not model:
        raise InputError("The model's name is empty. Name a hub id, a folder, a run or models:/NAME@champion.")
    if folder := find_folder(model):
        return of_folder(folder, model, loading)
    if model.startswith((".", "/", "~")) or user_path(model).exists():
        raise InputError(f"{model} is not a folder. Name a hub id, a folder, a run or models:/NAME@champion.")
    return _of_other_model(model, model, loading, with_weights)


def identity_of(model: str) -> object:
    """It changes whenever the model does, and needs no download."""
    if model.startswith("models:"):
        return find_version(model).identity
    if find_folder(model) or model.startswith((".", "/", "~")):
        return locate(model, LoadOptions()).content
    try:
        return pin_base(ModelConfig(base=model)).revision
    except InputError as error:  # Its messages are written for the base.
        raise InputError(str(error).removeprefix("model.base: ")) from None


def find_folder(model: str) -> Path | None:
    named_run = home("runs") / model if re.fullmatch(NAME_PATTERN, model) else None
    return next((folder.resolve() for folder in (user_path(model), named_run) if folder and folder.is_dir()), None)


def saved_adapter(name: str) -> SavedAdapter:
    if name.startswith("models:"):
        return saved_adapter_of(find_version(name))
    if not (name and (folder := find_folder(name))):
        raise InputError(f"'{name}' is no folder and no run. Name one of those, or models:/NAME@champion.")
    return find_saved_adapter(folder)


def saved_adapter_of(version: Version) -> SavedAdapter:
    from regraft.registry.transfer import download_adapter, download_version

    return find_saved_adapter(download_adapter(version) if version.content else download_version(version))


def registered_name(address: str) -> str | None:
    parts = _REGISTERED.fullmatch(address)
    return parts["name"] if parts else None


def find_version(address: str) -> Version:
    from regraft.registry.client import Registry  # MLflow takes seconds to import, and most models do not need it.

    if not (parts := _REGISTERED.fullmatch(address)):
        raise InputError(f"{address} is no registry address. Write models:/NAME@champion or models:/NAME/3.")
    state = Registry(parts["name"]).read()
    if not state.versions:
        raise InputError(f"{address}: MLflow has no version of '{parts['name']}'. Check it and MLFLOW_TRACKING_URI.")
    known = {str(number): number for number in state.versions} | {"latest": max(state.versions)}
    known = {f"/{text}": number for text, number in known.items()} | {f"@{a}": n for a, n in state.aliases.items()}
    wanted = address[parts.end("name") :]
    if wanted not in known:
        raise InputError(f"{address} does not exist. {suggest(wanted, list(known)[-12:])}")
    return state.versions[known[wanted]]


def of_version(version: Version, loading: LoadOptions) -> EvalModel:
    from regraft.registry.transfer import download_version

    if version.model and version.content and re.fullmatch(NAME_PATTERN, version.model):
        merged = RunFolder(root=home("runs") / version.model).merged
        if folders.find_damage(merged) is None and folders.content_digest(merged) == version.content:
            return of_published(merged, version.title, loading)
    folder = download_version(version)
    return (
        of_published(folder, version.title, loading) if version.content else of_folder(folder, version.title, loading)
    )


def of_folder(folder: Path, title: str, loading: LoadOptions) -> EvalModel:
    run = RunFolder(root=folder)
    if run.merged.is_dir() and not (folder / "config.json").exists():
        return of_folder(run.merged, title, loading)
    if run.adapter.is_dir() or run.checkpoints.is_dir() or adapter_in(folder := latest_save(folder)):
        return _of_adapter_alone(find_adapter(folder, loading.base, loading.trust_remote_code), title, loading)
    if not all((folder / name).is_file() for name in (MERGE_REPORT, METADATA_FILE, folders.MANIFEST)):
        return _of_other_model(str(model_with_tokenizer(folder)), title, loading)
    if damage := folders.find_damage(folder):
        raise InputError(f"{folder} is damaged: {damage}. Merge it again; if the change is yours, delete its manifest.")
    return of_published(folder, title, loading)


def of_published(folder: Path, title: str, loading: LoadOptions) -> EvalModel:
    """For a folder that is known to match its manifest."""
    return _eval_model(folder, title, folders.content_digest(folder), loading)


def _of_other_model(source: str, title: str, loading: LoadOptions, with_weights: bool = True) -> EvalModel:
    try:
        base = describe_base(ModelConfig(base=source, trust_remote_code=loading.trust_remote_code), head=None)
        if with_weights:
            fetch_weights(base)
    except RemoteCodeError:
        raise InputError(f"{source} runs code of its own. Read it, then pass --trust-remote-code.") from None
    except InputError as error:  # Its messages are written for a config.
        raise InputError(str(error).removeprefix("model.base: ")) from None
    return of_base(base, title, loading)


def fetch_weights_of(model: EvalModel) -> None:
    if model.pin and model.pin.on_hub:
        settings = ModelConfig(base=model.pin.source, trust_remote_code=model.trust_remote_code)
        fetch_weights(describe_base(settings, model.pin, head=None))


def of_base(base: Base, title: str, loading: LoadOptions) -> EvalModel:
    known = {"pin": base.pin, "writes_text": base.shape.is_causal_lm}
    return _eval_model(base.folder, title, base.pin.revision, loading).model_copy(update=known)


def _eval_model(folder: Path, title: str, content: str, loading: LoadOptions) -> EvalModel:
    if loading.base:
        raise InputError(f"--base is for an adapter, but {title} is a whole model. Remove it.")
    is_merged = (folder / MERGE_REPORT).is_file()
    return EvalModel(
        title=title,
        folder=folder,
        content=content,
        metadata=read_metadata(folder),
        dtype=MergeReport.load(folder / MERGE_REPORT).dtype if is_merged and loading.dtype == "auto" else loading.dtype,
        trust_remote_code=loading.trust_remote_code,
    )


def _of_adapter_alone(adapter: Path, title: str, loading: LoadOptions) -> EvalModel:
    base = find_base(adapter, read_metadata(adapter), loading.base, loading.trust_remote_code)
    fetch_weights(base)
    return of_adapter(adapter, base, title, loading)


def of_adapter(adapter: Path, base: Base, title: str, loading: LoadOptions) -> EvalModel:
    metadata = read_metadata(adapter)
    small = (path for path in adapter.iterdir() if path.suffix in (".json", ".jinja", ".model", ".txt"))
    files = [path for path in (adapter / ADAPTER_WEIGHTS, adapter / TRAINED_ROWS, *small) if path.is_file()]
    return EvalModel(
        title=title,
        folder=base.folder,
        adapter=adapter,
        pin=base.pin,
        writes_text=base.shape.is_causal_lm,
        content=digest(base.pin.revision, {path.name: file_digest(path) for path in files}),
        metadata=metadata,
        dtype=metadata.precision if metadata and metadata.precision and loading.dtype == "auto" else loading.dtype,
        trust_remote_code=loading.trust_remote_code,
    )
