"""Merges a run's adapter, for the flow, or any run folder, checkpoint or PEFT adapter, for `regraft merge`."""

from pathlib import Path

from regraft import folders
from regraft.config.schema import Dtype
from regraft.config.types import Auto
from regraft.errors import InputError
from regraft.models.base import Base, fetch_weights
from regraft.models.card import CARD, Card, read_card
from regraft.models.jobs import MERGE_REPORT, MergeReport, merge_into
from regraft.models.machine import best_precision
from regraft.records import StoredRecord
from regraft.runs.adapters import find_adapter, find_base
from regraft.runs.folder import RunFolder


class ProbeRows(StoredRecord):
    """A few training rows, kept in the run folder so that a later merge is verified on real data too."""

    input_ids: list[list[int]]


def merge_source(
    source: Path, out: Path, dtype: Dtype | Auto = "auto", base_name: str | None = None, trust_remote_code: bool = False
) -> MergeReport:
    adapter = find_adapter(source.resolve(), base_name, trust_remote_code)
    card = read_card(adapter)
    base = find_base(adapter, card, base_name, trust_remote_code)
    out = out.resolve()
    _require_replaceable(out, base)
    fetch_weights(base)
    with folders.publish(out) as staging:
        merge_into(staging, base, adapter, resolve_merge_dtype(dtype, card), _probe_rows_near(adapter))
    return MergeReport.load(out / MERGE_REPORT)


def resolve_merge_dtype(dtype: Dtype | Auto, card: Card | None) -> Dtype:
    if dtype != "auto":
        return dtype
    return card.precision if card and card.precision else best_precision()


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
    return ProbeRows.load(found).input_ids if found and (adapter / CARD).is_file() else []
