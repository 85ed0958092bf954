"""`predict`, `evaluate` and `export`. A model is a hub id, a folder, an adapter, a run or `models:/NAME@champion`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from regraft.api.console import on_the_console
from regraft.api.frames import Rows, are_rows, as_files, cells_of, is_a_column, save_rows, split_off_frames
from regraft.api.results import Evaluation, Predictions
from regraft.config.loading import Files, load_config_without_training
from regraft.config.schema import Config
from regraft.config.schema.types import Auto
from regraft.errors import InputError
from regraft.objectives.interface import PredictRequest
from regraft.system.folders import using_cache
from regraft.system.hardware import Dtype

if TYPE_CHECKING:
    from regraft.lora.lookup import LoadOptions
    from regraft.serving.export import Export

Place = str | os.PathLike[str]


def load_options(
    dtype: Dtype | Auto, base: Place | None, trust_remote_code: bool, config: Config | None = None
) -> LoadOptions:
    from regraft.lora.lookup import LoadOptions

    if dtype not in (known := ("auto", *get_args(Dtype))):
        raise InputError(f"dtype cannot be '{dtype}'. Choose from: {', '.join(known)}.")
    is_trusted = trust_remote_code or bool(config and config.model.trust_remote_code)
    return LoadOptions(dtype, os.fspath(base) if base else None, is_trusted)


@on_the_console()
@using_cache()
def predict(
    model: Place,
    inputs: str | Sequence[str] | Mapping[str, Any] | Rows | None = None,
    *,
    file: Place | None = None,
    images: Sequence[Place] = (),
    max_new_tokens: int = 256,
    out: Place | None = None,
    role: Literal["query", "passage"] | None = None,
    dimensions: int | None = None,
    dtype: Dtype | Auto = "auto",
    base: Place | None = None,
    trust_remote_code: bool = False,
) -> Predictions:
    """Asks a model in the format that it was trained on. It is loaded for each call, so pass all inputs at once.

    `inputs` are a text, several, a row, or rows such as a data frame. `out`, `role` and `dimensions` are for embedders.
    """
    if images and (file or not isinstance(inputs, str | None)):
        raise InputError("--image goes with TEXT. A file's rows name their own images, so remove it.")
    if (inputs is None and not images) == (file is None):
        raise InputError("Give either a TEXT to answer or --file. See 'regraft predict --help'.")
    if max_new_tokens < 1:
        raise InputError(f"--max-new-tokens is {max_new_tokens}, which leaves no room for an answer. Raise it.")
    if isinstance(inputs, list | tuple) and not inputs:
        return Predictions(predictions=[])
    named = os.fspath(file) if file else None
    request = PredictRequest(
        [],
        named,
        max_new_tokens,
        Path(out) if out else None,
        role,
        dimensions,
        None,
        [os.fspath(one) for one in images],
    )
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        request = request if file else _with_inputs(request, "" if inputs is None else inputs, Path(scratch))
        return _ask(os.fspath(model), load_options(dtype, base, trust_remote_code), request)


def _with_inputs(request: PredictRequest, inputs: Any, scratch: Path) -> PredictRequest:
    listed: Any = [inputs] if isinstance(inputs, str) or type(inputs) is dict else inputs
    listed = cells_of(listed) if is_a_column(listed) else listed
    if are_rows(listed):
        return replace(request, file=str(save_rows(listed, scratch / "inputs")))
    if not (isinstance(listed, list | tuple) and all(isinstance(one, str) for one in listed)):
        raise InputError("The inputs must be all texts, or all rows. Fill in or drop any that are missing.")
    return replace(request, texts=listed)


def _ask(name: str, loading: LoadOptions, request: PredictRequest) -> Predictions:
    from regraft.registry.lookup import find_version, locate, of_version

    # The alias is read once, so the stamp is true even if the champion changes meanwhile.
    version = find_version(name) if name.startswith("models:") else None
    model = of_version(version, loading) if version else locate(name, loading)
    if request.images and not model.objective.takes_images:
        raise InputError(f"{model.title} is {model.objective.head.makes}, which takes no images. Remove --image.")
    registered_as = (version.name, version.number) if version else None
    document, lines = model.objective.predict(model, replace(request, registered_as=registered_as))
    return Predictions(**document, lines=lines)


@on_the_console()
@using_cache()
def evaluate(
    model: Place,
    configs: Files = (),
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Place | Rows | None = None,
    dtype: Dtype | Auto = "auto",
    base: Place | None = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Scores any model on a config's evaluation rows, or on `data`."""
    settings, frames = split_off_frames(overrides, eval=data)
    config = load_config_without_training(configs, settings)
    if not (config.data.eval or config.data.train or config.evaluate.suites):
        raise InputError("There are no rows to evaluate on. Set data.eval, in a config file or as --data.eval=FILE.")
    from regraft.evaluation.results import EvalFolder
    from regraft.registry.lookup import locate
    from regraft.runs import result
    from regraft.runs.standalone_evaluation import evaluate_model

    located = locate(os.fspath(model), load_options(dtype, base, trust_remote_code, config))
    with as_files(frames, f"{config.name}.evaluate") as files:
        folder = evaluate_model(located, load_config_without_training(configs, settings | files))
    return Evaluation(eval_dir=folder, **dict(result.Evaluation.read(EvalFolder(root=folder), ("candidate",))))


@on_the_console()
@using_cache()
def export(
    model: Place,
    out: Place,
    *,
    adapter: bool = False,
    format: Literal["safetensors", "gguf"] = "safetensors",
    quantize: str | None = None,
    base: Place | None = None,
    trust_remote_code: bool = False,
) -> Export:
    """Writes a model's files for an inference server, into a folder or to a URL."""
    if format not in ("safetensors", "gguf"):
        raise InputError(f"format cannot be '{format}'. Choose from: safetensors, gguf.")
    if adapter if format == "gguf" else quantize is not None:
        raise InputError("--quantize goes only with --format gguf, and --adapter only without it. Remove one.")
    from regraft.serving.export import export as export_model
    from regraft.serving.gguf.export import export_gguf

    name, place, loading = os.fspath(model), os.fspath(out), load_options("auto", base, trust_remote_code)
    if format == "gguf":
        return export_gguf(name, place, loading, quantize)
    return export_model(name, place, "adapter" if adapter else "model", loading)
