"""Uploads a model to MLflow with its lineage and model card, and downloads a version."""

import json
import logging
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from os.path import commonprefix
from pathlib import Path
from typing import Any

import jinja2
import mlflow.artifacts
import yaml
from mlflow.entities import LoggedModel

from regraft import redaction
from regraft.errors import InputError, TransientError
from regraft.evaluation.results import UsualScores
from regraft.gate.policy import Verdict
from regraft.lora.files import ADAPTER_CONFIG, Ancestor, Start, read_start
from regraft.models.base import Pin, model_files
from regraft.models.metadata import Origin, TrainedRows, read_metadata
from regraft.objectives.registry import default_objective
from regraft.records import StoredRecord, digest
from regraft.registry.client import Entry
from regraft.registry.versions import ERASED_TAG, MLMODEL, TOKENIZER, WEIGHTS, Version
from regraft.system import folders
from regraft.tracking.artifacts import Artifacts
from regraft.tracking.erasures import erased_training_hashes
from regraft.tracking.logged_models import finish_logged_model, open_logged_model
from regraft.tracking.store import explained, open_client, tracking_uri
from regraft.tracking.tracker import flatten, read_artifact
from regraft.training.checkpoints import OPTIMIZER

log = logging.getLogger(__name__)

_ADAPTER, _LINEAGE, _LONGEST_SETTING = "adapter", "lineage.json", 60


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    """Published, and so with a manifest."""
    adapter: Path | None
    """That was merged into it."""
    trust_remote_code: bool


def _upload(files: ModelFiles, logged: LoggedModel, documents: Mapping[str, str]) -> None:
    """With `documents`, by file name, beside the model."""
    model, store = files.folder, Artifacts(logged.artifact_location).repository
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch, explained():
        wrapper = Path(scratch, "wrapper")
        metadata = read_metadata(model)
        (metadata.objective if metadata else default_objective()).write_mlflow_flavor(
            model, wrapper, files.trust_remote_code
        )
        if files.adapter:
            with folders.publish(wrapper / _ADAPTER) as out:
                for path in (path for path in model_files(files.adapter) if path.name != OPTIMIZER):
                    shutil.copyfile(path, out / path.name)
        last = (wrapper / MLMODEL).rename(Path(scratch, MLMODEL))  # Its presence says that the weights arrived whole.
        for name, text in documents.items():
            (wrapper / name).write_text(text, encoding="utf-8")
        if MLMODEL not in {found.path for found in store.list_artifacts(None)}:
            log.info("Uploading the model to MLflow.")
            store.log_artifacts(str(model), WEIGHTS)
        store.log_artifacts(str(wrapper))
        store.log_artifact(str(last))
    finish_logged_model(logged)


def download_version(version: Version) -> Path:
    """A folder that transformers loads, or a PEFT adapter. It is cached."""
    key = version.content or digest(tracking_uri(), version.name, version.number, version.source, version.created)
    return folders.cached("versions", key, lambda out: _download(version, out))


def download_adapter(version: Version) -> Path:
    """Without the merged weights. It is cached."""
    key = digest(version.source, version.content, version.created)
    return folders.cached("adapters", key, lambda out: _download_adapter(version, out))


def _download_adapter(version: Version, out: Path) -> None:
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        with explained():
            address = open_client().get_model_version_download_uri(version.name, str(version.number))
            place = {"tracking_uri": tracking_uri()}
            if _ADAPTER not in {Path(found.path).name for found in mlflow.artifacts.list_artifacts(address, **place)}:
                raise InputError(
                    f"{version.title.capitalize()} of {version.name} was registered as a whole model, and has no "
                    "adapter. Export it without --adapter; to train on top of it, name that export as model.base."
                )
            adapter = Path(mlflow.artifacts.download_artifacts(f"{address}/{_ADAPTER}", dst_path=scratch, **place))
        if damage := folders.find_damage(adapter):
            raise TransientError(
                f"The adapter of {version.title} is damaged: {damage}. Restore it in {version.source}."
            )
        _move_files(adapter, out)


def _move_files(folder: Path, out: Path) -> None:
    (folder / folders.MANIFEST).unlink(missing_ok=True)
    for path in list(folder.iterdir()):
        path.rename(out / path.name)


def _download(version: Version, out: Path) -> None:
    log.info("Downloading %s of %s.", version.title, version.name)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        with explained():
            address = open_client().get_model_version_download_uri(version.name, str(version.number))
            root = Path(mlflow.artifacts.download_artifacts(address, dst_path=scratch, tracking_uri=tracking_uri()))
        model = _checked(root / WEIGHTS, version) if version.content else _find_model(root, version)
        _move_files(model, out)
        if not version.content and (root / TOKENIZER).is_dir():
            shutil.copytree(root / TOKENIZER, out, dirs_exist_ok=True)


def _checked(model: Path, version: Version) -> Path:
    damage = folders.find_damage(model)
    if damage or folders.content_digest(model) != version.content:
        raise TransientError(
            f"The files of {version.title} of {version.name} are not those that were registered: "
            f"{damage or 'their manifest differs'}. Restore them in {version.source}, or promote another model."
        )
    return model


def _find_model(root: Path, version: Version) -> Path:
    """In a version that another tool registered."""
    for folder in (root / "peft", root / WEIGHTS, root / "pipeline", root):
        if (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file():
            return folder
    raise InputError(
        f"Version {version.number} of {version.name} holds no transformers weights. "
        "Register the model's folder or hub id with 'regraft promote'."
    )


class Lineage(StoredRecord):
    name: str
    base: Pin | None
    origin: Origin | None
    """None for a model that regraft did not train."""
    config: dict[str, Any] | None
    continued_from: Ancestor | None = None
    stacked_on: list[Ancestor] = []
    taken_from: str | None = None
    """What was named, for a promotion by hand."""
    beat_version: int | None = None
    best_version: int | None = None
    """The past champion that was still better."""
    verdict: Verdict | None = None
    metrics: dict[str, dict[str, float]] = {}
    changed_rows: str | None = None
    changed_settings: dict[str, tuple[str, str]] = {}
    """Since the version that it beat: by the key, its value then and now."""

    def tags(self) -> dict[str, str]:
        base = {"base": self.base.source, "base_revision": self.base.revision} if self.base else {}
        return base | ({"data_digest": self.origin.data_digest} if self.origin else {})


def read_version_file(version: Version, name: str) -> bytes | None:
    """None for a version that regraft did not register."""
    if not (version.content and version.mlflow_run_id):
        return None
    if version.logged_model:
        return Artifacts(version.source).read_if_there(name)
    return read_artifact(version.mlflow_run_id, f"models/{version.content[:12]}/{name}")


def read_lineage(version: Version) -> Lineage | None:
    stored = read_version_file(version, _LINEAGE)
    return Lineage.parse(stored, f"The lineage of {version.title}") if stored else None


def changed_settings(version: Version, config: dict[str, Any], base: Pin) -> dict[str, tuple[str, str]]:
    """Keys that one of the two releases lacks are left out."""
    if not ((lineage := read_lineage(version)) and lineage.config and lineage.base):
        return {}
    then, now = (
        flatten(one) | {"model.revision": pin.revision[:12]}
        for one, pin in ((lineage.config, lineage.base), (config, base))
    )
    changed = (key for key in now if key in then and now[key] != then[key])
    return {key: _briefly(then[key], now[key]) for key in changed}


def _briefly(then: object, now: object) -> tuple[str, str]:
    """Of long values, the part where they begin to differ."""
    texts = [json.dumps(value, ensure_ascii=False) for value in (then, now)]
    is_long = max(map(len, texts)) > _LONGEST_SETTING
    shared = len(commonprefix(texts))  # noqa: RUF071 - they are not paths
    start = max(0, shared - _LONGEST_SETTING // 3) * is_long
    end = start + _LONGEST_SETTING
    before, after = ("…" * bool(start) + text[start:end] + "…" * (len(text) > end) for text in texts)
    return before, after


def may_log_text(version: Version) -> bool:
    """False if its config said so when it was promoted, or when its run was last opened."""
    lineage, run_id = read_lineage(version), version.content and version.mlflow_run_id
    configs = [lineage and lineage.config, yaml.safe_load((run_id and read_artifact(run_id, "config.yaml")) or "")]
    return all(config.get("evaluate", {}).get("log_text", True) is True for config in configs if config)


def scores_at_promotion(version: Version) -> UsualScores | None:
    """None for a version that passed no gate. Its run's own files may be from a later night."""
    lineage = read_lineage(version)
    if not (lineage and lineage.base and lineage.verdict and lineage.verdict.rows):
        return None
    return UsualScores(
        version=version.number,
        champion=lineage.metrics["candidate"],
        base=lineage.metrics["base"],
        base_revision=lineage.base.revision,
        rows=lineage.verdict.groups,
    )


def upload_entry(files: ModelFiles, mlflow_run_id: str, lineage: Lineage) -> Entry:
    start = read_start(files.adapter) if files.adapter else Start()
    lineage = lineage.model_copy(update={"continued_from": start.continued, "stacked_on": start.stack})
    card = _model_card(files.folder, lineage)
    documents = {"README.md": card, _LINEAGE: lineage.model_dump_json(indent=2) + "\n"}
    is_marked = TrainedRows(files.folder).has_any(erased_training_hashes(lineage.name))
    content = folders.content_digest(files.folder)
    _upload(files, logged := open_logged_model(lineage.name, mlflow_run_id, content, lineage.tags()), documents)
    return Entry(
        source=logged.artifact_location,
        logged_model=logged.model_id,
        mlflow_run_id=mlflow_run_id,
        model=lineage.origin.model_id if lineage.origin else None,
        content=content,
        beat=lineage.beat_version,
        best=lineage.best_version,
        lineage=lineage.tags() | ({ERASED_TAG: f"{datetime.now(UTC):%Y-%m-%d}"} if is_marked else {}),
        description=redaction.padded(card),
    )


def _model_card(model: Path, lineage: Lineage) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("regraft.registry", ""), trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"plain": redaction.plain, "code": redaction.code}
    template = environment.get_template("model_card.jinja")
    metadata = read_metadata(model)
    wording = (metadata.objective if metadata else default_objective()).wording
    # Indented JSON is one code block in Markdown, whatever the user's templates hold.
    return str(
        template.render(dict(lineage), prompt_format=metadata and metadata.prompt_format.summary(), wording=wording)
    )
