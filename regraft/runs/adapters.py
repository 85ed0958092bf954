"""Finds the adapter in a run folder, a checkpoint or a PEFT folder, and the base that it belongs to."""

import logging
from pathlib import Path

from regraft import folders
from regraft.config.schema import ModelConfig
from regraft.errors import InputError
from regraft.models.base import Base, describe_base
from regraft.models.card import Card
from regraft.models.jobs import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from regraft.records import read_json_object
from regraft.runs.run import RunFolder
from regraft.training.checkpoints import list_checkpoints

log = logging.getLogger(__name__)


def find_adapter(source: Path) -> Path:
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
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (adapter / name).is_file():
            raise InputError(f"{adapter} has no {name}. Name a run folder, a checkpoint or a PEFT adapter.")
    return adapter


def find_base(adapter: Path, card: Card | None, base_name: str | None, trust_remote_code: bool) -> Base:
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
