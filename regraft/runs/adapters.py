"""Finds the adapter in a run folder, a checkpoint or another tool's folder, and the base that it belongs to."""

import logging
from pathlib import Path

from regraft import folders
from regraft.config.schema import ModelConfig
from regraft.errors import InputError
from regraft.lora.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_settings
from regraft.models.base import LM_HEAD, Base, Head, describe_base
from regraft.models.card import Card, read_card
from regraft.models.jobs import standard_adapter
from regraft.models.saved import SavedAdapter, adapter_in, latest_save, model_in
from regraft.runs.folder import RunFolder, list_checkpoints

log = logging.getLogger(__name__)


def find_adapter(source: Path, base_name: str | None = None, trust_remote_code: bool = False) -> Path:
    return as_standard(find_saved_adapter(source), base_name, trust_remote_code)


def as_standard(saved: SavedAdapter, base_name: str | None, trust_remote_code: bool) -> Path:
    """A plain PEFT folder. The base is looked for only if another tool's folder has to be converted."""
    if saved.is_standard:
        return saved.folder
    name = base_name or (str(saved.base) if saved.base else None)
    return standard_adapter(saved, find_base(saved.folder, read_card(saved.folder), name, trust_remote_code))


def find_saved_adapter(source: Path) -> SavedAdapter:
    save = _in_a_run(source) or _latest_intact_save(source)
    saved = adapter_in(save)
    if saved is None and (model_in(save) / "config.json").is_file():
        raise InputError(f"{save} holds a whole model and no adapter. Use it as it is, or name it as model.base.")
    if saved is None or not saved.weights.is_file():
        missing = ADAPTER_WEIGHTS if saved else ADAPTER_CONFIG
        raise InputError(f"{save} has no {missing}. Name a run folder, a checkpoint or a PEFT adapter.")
    return saved


def _in_a_run(source: Path) -> Path | None:
    """Never an older checkpoint in place of a run's adapter: that would pass off a half-trained model as the result."""
    run = RunFolder(root=source)
    adapter = run.adapter if run.adapter.is_dir() else source
    checkpoints = [str(path) for path in list_checkpoints(run.checkpoints).values()]
    alternative = f" To use a checkpoint, name it, as in {checkpoints[0]}." if checkpoints else ""
    is_ours = (adapter / folders.MANIFEST).exists() or adapter != source
    if is_ours and (damage := folders.find_damage(adapter)):
        raise InputError(f"{adapter} is damaged: {damage}. Run its config again to rebuild it.{alternative}")
    if checkpoints and adapter == source:
        raise InputError(f"The run in {source} has no final adapter. Run its config again to finish it.{alternative}")
    return adapter if is_ours else None


def _latest_intact_save(source: Path) -> Path:
    """`source` may be a run's own folder of checkpoints."""
    save = latest_save(source)
    if (save / folders.MANIFEST).exists() and (damage := folders.find_damage(save)):
        raise InputError(f"{save} is damaged: {damage}. Name another checkpoint.")
    return save


def find_base(adapter: Path, card: Card | None, base_name: str | None, trust_remote_code: bool) -> Base:
    peft_config = read_settings(adapter)
    name = base_name or peft_config.get("base_model_name_or_path")
    if not name:
        raise InputError(f"{adapter / ADAPTER_CONFIG} names no base model. Pass --base.")
    head = card.objective.head if card else None
    base = named_base(name, None if base_name else peft_config.get("revision"), trust_remote_code, head)
    if card and base.pin.revision != card.base.revision:
        if not base_name:
            raise InputError(f"{name} has changed since this adapter was trained on it. Restore it, or pass --base.")
        log.warning("%s is not the very model that this adapter was trained on.", name)
    return base


def named_base(name: str, revision: str | None, trust_remote_code: bool, head: Head | None = LM_HEAD) -> Base:
    """A hub id or a folder, from a command line or an adapter's files."""
    is_folder = Path(name).is_dir()
    settings = ModelConfig(
        base=str(Path(name).resolve()) if is_folder else name,
        revision=None if is_folder else revision,
        trust_remote_code=trust_remote_code,
    )
    try:
        return describe_base(settings, head=head)
    except InputError as error:
        raise InputError(f"{error} (For this command, use --base and --trust-remote-code.)") from None
