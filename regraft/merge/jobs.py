"""The flow's and `regraft merge`'s side of a merge, whose work happens in a child process."""

from pathlib import Path
from typing import Annotated, Literal

from regraft.config.schema.types import Auto
from regraft.errors import InputError
from regraft.lora.lookup import find_adapter, find_base
from regraft.models.base import Base, fetch_weights, require_mergeable
from regraft.models.metadata import METADATA_FILE, ModelMetadata, read_metadata
from regraft.records import ABSENT_IF_NONE, Record, StoredRecord
from regraft.runs.folder import RunFolder
from regraft.system import folders
from regraft.system.hardware import Dtype, best_precision
from regraft.system.jobs import run_job

MERGE_REPORT = "merge.json"


class MergeJob(Record):
    base: Base
    adapter: Path
    dtype: Dtype
    rows: list[list[int]]
    """Token ids on which the merged files are compared with the adapter; when empty, built-in sentences are used."""
    out: Path


class MergeReport(StoredRecord):
    dtype: Dtype
    compared: Literal["logits", "states"] = "logits"
    """An embedder has no logits, and its last layer's states stand in for them."""
    max_logit_diff: float
    top1_agreement: float
    drift: float
    """The merge error: the root mean square difference in logits between the merged files and base + adapter."""
    tolerance: float
    """The largest merge error that passes."""
    adapter_effect: float
    """The same measure between the base and base + adapter."""
    with_an_image: Annotated[bool | None, ABSENT_IF_NONE] = None
    """Whether a question about an image was among the rows, by the merged folder's own processor."""


class ProbeRows(StoredRecord):
    """A few training rows, kept in the run folder so that a later merge is verified on real data too."""

    input_ids: list[list[int]]


def merge_source(
    source: Path, out: Path, dtype: Dtype | Auto = "auto", base_name: str | None = None, trust_remote_code: bool = False
) -> MergeReport:
    adapter = find_adapter(source.resolve(), base_name, trust_remote_code)
    metadata = read_metadata(adapter)
    base = find_base(adapter, metadata, base_name, trust_remote_code)
    out = out.resolve()
    _require_replaceable(out, base)
    require_mergeable(base)
    fetch_weights(base)
    with folders.publish(out) as staging:
        merge_into(staging, base, adapter, resolve_merge_dtype(dtype, metadata), _probe_rows_near(adapter))
    return MergeReport.load(out / MERGE_REPORT)


def resolve_merge_dtype(dtype: Dtype | Auto, metadata: ModelMetadata | None) -> Dtype:
    if dtype != "auto":
        return dtype
    return metadata.precision if metadata and metadata.precision else best_precision()


def _require_replaceable(out: Path, base: Base) -> None:
    """Only an empty folder, or an earlier merge with nothing added to it, may be replaced."""
    if out == base.folder or str(out) == base.pin.source:
        raise InputError(f"--out {out} is the base model itself. Name a new folder.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if (out / MERGE_REPORT).is_file() and folders.find_damage(out) is None:
        listed = {*folders.Manifest.load(out / folders.MANIFEST).files, folders.MANIFEST}
        if all(str(path.relative_to(out)) in listed for path in out.rglob("*") if path.is_file()):
            return
    raise InputError(f"--out {out} exists and holds other files. Name a new folder.")


def _probe_rows_near(adapter: Path) -> list[list[int]]:
    paths = (RunFolder(root=root).probe_rows for root in adapter.parents[:2])
    found = next((path for path in paths if path.is_file()), None)
    return ProbeRows.load(found).input_ids if found and (adapter / METADATA_FILE).is_file() else []


def merge_into(out: Path, base: Base, adapter: Path, dtype: Dtype, rows: list[list[int]]) -> None:
    job = MergeJob(base=base, adapter=adapter, dtype=dtype, rows=rows, out=out)
    run_job("Merging", "regraft.merge.merging:merge_and_verify", job)
