"""Merges a run's adapter, for the flow, or any run folder, checkpoint or PEFT adapter, for `regraft merge`."""

import logging
from pathlib import Path

from regraft import folders
from regraft.config.schema import Auto, Dtype, ModelConfig
from regraft.data.store import TokenStore
from regraft.errors import InputError
from regraft.models.base import Base, describe_base, fetch_weights
from regraft.models.card import CARD, Card
from regraft.models.jobs import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MERGE_REPORT, MergeReport, merge_into
from regraft.records import StoredRecord, digest, read_json_object
from regraft.runs.run import Run, RunFolder
from regraft.training.checkpoints import list_checkpoints
from regraft.training.setup import best_precision

log = logging.getLogger(__name__)

# The comparison holds four fp32 logit matrices of this many positions.
_PROBE_ROWS, _PROBE_LENGTH = 6, 192


class ProbeRows(StoredRecord):
    """A few training rows, kept in the run folder so that a later merge is verified on real data too."""

    input_ids: list[list[int]]


def ensure_merged(run: Run) -> bool:
    """Returns whether the merged files were there already."""
    folder, store = run.folder, TokenStore(run.data.folder)
    rows = [store[position].input_ids[-_PROBE_LENGTH:] for position in store.canonical_order()[:_PROBE_ROWS]]
    ProbeRows(input_ids=rows).save(folder.probe_rows)
    dtype = _resolve_dtype(run.config.merge.dtype, Card.load(folder.adapter / CARD))
    key = digest(folders.content_digest(folder.adapter), run.base.pin.revision, dtype)
    return folders.ensure(folder.merged, key, lambda out: merge_into(out, run.base, folder.adapter, dtype, rows))


def merge_source(
    source: Path, out: Path, dtype: Dtype | Auto = "auto", base_name: str | None = None, trust_remote_code: bool = False
) -> MergeReport:
    adapter = _find_adapter(source.resolve())
    card = _read_card(adapter)
    base = _find_base(adapter, card, base_name, trust_remote_code)
    out = out.resolve()
    _require_replaceable(out, base)
    fetch_weights(base)
    with folders.publish(out) as staging:
        merge_into(staging, base, adapter, _resolve_dtype(dtype, card), _probe_rows_near(adapter))
    return MergeReport.load(out / MERGE_REPORT)


def _resolve_dtype(dtype: Dtype | Auto, card: Card | None) -> Dtype:
    if dtype != "auto":
        return dtype
    return card.precision if card and card.precision else best_precision()


def _find_adapter(source: Path) -> Path:
    """Never an older checkpoint in place of a run's adapter: that would pass off a half-trained model as the result."""
    run = RunFolder(root=source)
    adapter = run.adapter if run.adapter.is_dir() else source
    checkpoints = [str(path) for path in list_checkpoints(run.checkpoints).values()]
    alternative = f" To merge a checkpoint, name it, as in {checkpoints[0]}." if checkpoints else ""
    is_ours = (adapter / folders.MANIFEST).exists() or adapter != source
    if is_ours and (damage := folders.find_damage(adapter)):
        raise InputError(f"{adapter} is damaged: {damage}. Run its config again to rebuild it.{alternative}")
    if checkpoints and adapter == source:
        raise InputError(f"The run in {source} has no final adapter. Run its config again to finish it.{alternative}")
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (adapter / name).is_file():
            raise InputError(f"{adapter} has no {name}. Name a run folder, a checkpoint or a PEFT adapter.")
    return adapter


def _read_card(adapter: Path) -> Card | None:
    try:
        return Card.load(adapter / CARD) if (adapter / CARD).is_file() else None
    except ValueError:
        raise InputError(f"{adapter / CARD} is damaged. Restore the file.") from None


def _find_base(adapter: Path, card: Card | None, base_name: str | None, trust_remote_code: bool) -> Base:
    peft_config = read_json_object(adapter / ADAPTER_CONFIG)
    name = base_name or peft_config.get("base_model_name_or_path")
    if not name:
        raise InputError(f"{adapter / ADAPTER_CONFIG} names no base model. Pass --base.")
    is_folder = Path(name).is_dir()
    settings = ModelConfig(
        base=str(Path(name).resolve()) if is_folder else name,
        revision=None if base_name or is_folder else peft_config.get("revision"),
        trust_remote_code=trust_remote_code,
    )
    try:
        base = describe_base(settings)
    except InputError as error:
        raise InputError(f"{error} (For this command, use --base and --trust-remote-code.)") from None
    if card and base.pin.revision != card.base.revision:
        if not base_name:
            raise InputError(f"{name} has changed since this adapter was trained on it. Restore it, or pass --base.")
        log.warning("%s is not the very model that this adapter was trained on.", name)
    return base


def _require_replaceable(out: Path, base: Base) -> None:
    """Only an empty folder, or an earlier merge with nothing added to it, may be replaced."""
    if out == base.folder:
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
