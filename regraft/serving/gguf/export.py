"""`regraft export --format gguf`, and the files that an outside engine of `regraft serve` loads."""

import re
import shlex
import shutil
import tempfile
from pathlib import Path

import regraft
from regraft.config.schema.types import NAME_PATTERN
from regraft.errors import InputError
from regraft.inference.eval_model import EvalModel
from regraft.lora.lookup import LoadOptions
from regraft.merge.jobs import merge_source
from regraft.models.metadata import read_metadata
from regraft.records import digest
from regraft.registry.lookup import find_version, locate, of_version
from regraft.registry.versions import Version
from regraft.serving.export import STAMP, Export, delivered, open_target, stamp_of, write_files
from regraft.serving.gguf.job import GgufJob, GgufScores, valid_type
from regraft.system import folders
from regraft.system.folders import home
from regraft.system.jobs import run_with_progress


def export_gguf(model: str, out: str, loading: LoadOptions, quantize: str | None) -> Export:
    quantize = None if quantize is None else valid_type(quantize)
    version = find_version(model) if model.startswith("models:") else None
    target = open_target(out, version)
    found = of_version(version, loading) if version else locate(model, loading)
    if not found.objective.writes_tokens:
        raise InputError(f"--format gguf is for language models, and {found.title} is none. Leave it out.")
    if found.metadata and found.metadata.prompt_format.vision:
        raise InputError(f"--format gguf writes no image encoder, which {found.title} needs. Leave it out.")
    source = cached_whole_model(found, loading)
    stamp, place = stamp_of("gguf", source, version), target.path if target.is_local else str(target)
    name = f"{stamp.name if stamp.name and re.fullmatch(NAME_PATTERN, stamp.name) else 'model'}.gguf"
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch, delivered(target) as staging:
        file = Path(scratch, "scores.json") if shutil.which("llama-server") else None
        held_out = file and _outcomes_of(found, version, Path(scratch))
        _write_gguf(
            source, GgufJob(eval_model=found, file=staging / name, type=quantize, held_out=held_out, scores=file)
        )
        stamp.save(staging / STAMP)
        scores = GgufScores.load(file).content() if file and file.exists() else None
    command = shlex.join(["llama-server", "--model", f"{place}/{name}"])
    return Export(**dict(stamp), out=place, serve_command=command, scores=scores)


def _outcomes_of(model: EvalModel, version: Version | None, scratch: Path) -> Path | None:
    """On the held-out rows of the run that trained it: from its folder, or else from MLflow."""
    origin, name = model.metadata and model.metadata.origin, "eval/candidate.jsonl"
    roots = [(model.adapter or model.folder).parent, home("runs") / Path(origin.model_id).name] if origin else []
    if local := next((root / name for root in roots if (root / name).is_file()), None):
        return local
    from regraft.tracking.tracker import read_artifact  # MLflow takes seconds to import.

    if not (origin and version and version.mlflow_run_id and (stored := read_artifact(version.mlflow_run_id, name))):
        return None
    (scratch / "outcomes.jsonl").write_bytes(stored)
    return scratch / "outcomes.jsonl"


def _write_gguf(source: Path, job: GgufJob) -> None:
    with tempfile.TemporaryDirectory(dir=home("cache")) as scratch:
        write_files(source, Path(scratch), job.eval_model.trust_remote_code, links_weights=True)
        served = {"folder": Path(scratch), "adapter": None, "metadata": read_metadata(Path(scratch))}
        job = job.model_copy(update={"eval_model": job.eval_model.model_copy(update=served)})
        run_with_progress("GGUF", "regraft.serving.gguf.writing:write", job)


def cached_gguf(folder: Path, model: EvalModel) -> Path:
    """Of the whole model in `folder`, in its own precision."""

    def build(out: Path) -> None:
        _write_gguf(folder, GgufJob(eval_model=model, file=out / "model.gguf", type=None))

    return folders.cached("gguf", digest(regraft.__version__, model.content), build) / "model.gguf"


def cached_whole_model(model: EvalModel, loading: LoadOptions) -> Path:
    if not (adapter := model.adapter):
        return model.folder

    def build(out: Path) -> None:
        merge_source(adapter, out / "model", "auto", loading.base, loading.trust_remote_code)

    return folders.cached("merged", digest(regraft.__version__, model.content), build) / "model"
