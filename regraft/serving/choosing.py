"""What `regraft serve` is to serve: a name's champion, another alias, or a model that never changes."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

from regraft.config.schema.types import NAME_PATTERN
from regraft.errors import InputError
from regraft.inference.eval_model import EvalModel
from regraft.lora.files import ADAPTER_CONFIG
from regraft.lora.lookup import LoadOptions
from regraft.registry.client import Registry
from regraft.registry.lookup import find_folder, find_version, locate, of_version, registered_name
from regraft.registry.transfer import may_log_text
from regraft.registry.versions import CHAMPION, Version
from regraft.runs.folder import RunFolder
from regraft.serving.gguf.export import cached_gguf, cached_whole_model
from regraft.serving.hosted import ModelJob, Servable
from regraft.system.folders import using_cache


@dataclass(frozen=True)
class Options:
    engine: str
    most_tokens: int
    loading: LoadOptions
    is_a_shadow: bool = False


@dataclass(frozen=True)
class Choice:
    model: Version | str
    options: Options

    @property
    def identity(self) -> Hashable:
        return self.model if isinstance(self.model, str) else (self.model.number, self.model.created)

    @property
    def label(self) -> str:
        if isinstance(self.model, Version):
            return f"{self.model.name}/{self.model.number}"
        return folder.name if (folder := find_folder(self.model)) else self.model

    @using_cache()
    def prepare(self) -> Servable:
        model, options = self.model, self.options
        found = locate(model, options.loading) if isinstance(model, str) else of_version(model, options.loading)
        job = ModelJob(
            eval_model=found,
            engine=options.engine,
            files=_files_for_the_engine(found, options),
            most_tokens=options.most_tokens,
            is_a_shadow=options.is_a_shadow,
        )
        if isinstance(model, str):
            return Servable(self.label, None, job, may_be_traced=False)
        return Servable(self.label, model.number, job, may_log_text(model))


def as_an_address(model: str) -> str:
    """A bare name means its champion, unless a model's folder or a run is called so."""
    folder = find_folder(model) if re.fullmatch(NAME_PATTERN, model) else None
    signs = (folder / "config.json", folder / ADAPTER_CONFIG, RunFolder(root=folder).config) if folder else ()
    is_a_name = re.fullmatch(NAME_PATTERN, model) and not any(sign.is_file() for sign in signs)
    return f"models:/{model}@{CHAMPION}" if is_a_name else model


def looking_up(address: str, options: Options) -> Callable[[], Choice]:
    if address.startswith("models:"):
        return lambda: Choice(find_version(address), options)
    return lambda: Choice(address, options)


def looking_up_a_shadow(address: str, alias: str, options: Options) -> Callable[[], Choice | None]:
    """It gives None while no version has that alias."""
    if not (name := registered_name(address)):
        raise InputError("--shadow needs a registered model. Name one, as in 'regraft serve support'.")
    return lambda: Choice(version, options) if (version := Registry(name).read().holder_of(alias)) else None


def _files_for_the_engine(model: EvalModel, options: Options) -> Path:
    if options.engine == "regraft":
        return model.folder
    if not model.objective.writes_tokens:
        raise InputError(f"--engine {options.engine} is for language models, and {model.title} is none. Leave it out.")
    folder = cached_whole_model(model, options.loading)
    return cached_gguf(folder, model) if options.engine == "llama.cpp" else folder
