"""Finds the adapters that `lora.continue_from` and `lora.stack_on` name.

An address under the model's own name, such as its champion, moves with every promotion. So it is no part of what a run
is asked for, and the same training always gets the version that it got first. Otherwise each night's model would be
the next night's reason to train.
"""

import logging

from regraft.config.schema.training import LoraConfig
from regraft.errors import InputError
from regraft.lora.lookup import SavedAdapter, standard_adapter
from regraft.lora.parents import Parent, Parents, Resolved, gather_parents
from regraft.lora.renaming import with_own_names
from regraft.models.base import Base, skeleton
from regraft.registry.client import Registry
from regraft.registry.lookup import find_version, registered_name, saved_adapter, saved_adapter_of
from regraft.registry.versions import CHAMPION, Version
from regraft.tracking.requests import remembered_parents

log = logging.getLogger(__name__)


def parents_in_a_request(own_name: str, lora: LoraConfig) -> list[object]:
    """For digests, and empty without parents. Paths differ between machines, so contents stand in."""

    def portable(name: str) -> object:
        if registered_name(name) == own_name:
            return name
        if not name.startswith("models:"):
            return _saved(name, None).content
        version = _current(name, own_name, lora)
        return version and version.identity

    continued = lora.continue_from and portable(lora.continue_from)
    return [continued, list(map(portable, lora.stack_on))] if lora.parents else []


def find_parents(own_name: str, lora: LoraConfig, training: str, base: Base) -> Parents:
    """`training` is the request's digest of that name."""
    versions = _versions(own_name, lora, training)
    found = {name: _parent(name, versions, base) for name in lora.parents}
    stack = [parent for name in lora.stack_on if (parent := found[name])]
    parents = gather_parents(found[lora.continue_from] if lora.continue_from else None, stack, base)
    own = {name: version for name, version in versions.items() if registered_name(name) == own_name}
    return parents.model_copy(
        update={"resolved": {name: one and (one.number, one.created) for name, one in own.items()}}
    )


def continuing(version: Version, base: Base) -> Parents:
    """Its adapter holds whatever it was stacked on."""
    return gather_parents(_parent(version.title, {version.title: version}, base), [], base)


def _versions(own_name: str, lora: LoraConfig, training: str) -> dict[str, Version | None]:
    addresses = [name for name in lora.parents if name.startswith("models:")]
    has_own = any(registered_name(address) == own_name for address in addresses)
    earlier = _still_fit(own_name, remembered_parents(own_name, training)) if has_own else {}
    return {
        address: earlier[address] if address in earlier else _current(address, own_name, lora) for address in addresses
    }


def _still_fit(name: str, resolved: Resolved) -> dict[str, Version | None]:
    state, fit = Registry(name).read(), {}
    for address, identity in resolved.items():
        version = state.continuable(*identity) if identity else None
        if identity and not version:
            log.warning(
                "This training began from version %d, which is deleted or rolled back or has erased rows, "
                "so it begins anew.",
                identity[0],
            )
        else:
            fit[address] = version
    return fit


def _current(address: str, own_name: str, lora: LoraConfig) -> Version | None:
    """None for a champion that does not exist yet."""
    name = registered_name(address)
    may_be_missing = address.endswith(f"@{CHAMPION}") and (name == own_name or address not in lora.stack_on)
    return Registry(name).read().champion if name and may_be_missing else find_version(address)


def _parent(name: str, versions: dict[str, Version | None], base: Base) -> Parent | None:
    version = versions.get(name)
    if name in versions and not version:
        log.warning("%s had no champion yet when this training began, so it starts fresh.", registered_name(name))
        return None
    if version and version.has_learnt_erased_rows:
        if not name.endswith(f"@{CHAMPION}"):
            raise InputError(f"{name} was trained on rows that are now erased, and would pass them on. Name another.")
        log.warning("%s was trained on rows that are now erased, so this training starts without it.", name)
        return None
    saved = _saved(name, version)
    if saved.base and str(saved.base) != base.pin.source:
        log.warning("m4 may have trained the base of %s too. To keep that, name %s as model.base.", name, saved.base)
    title = f"{version.title} of {version.name}" if version else name
    parent = Parent.at(standard_adapter(saved, base), title)
    return parent.model_copy(update={"folder": with_own_names(skeleton(base), parent.folder)})


def _saved(name: str, version: Version | None) -> SavedAdapter:
    try:
        return saved_adapter_of(version) if version else saved_adapter(name)
    except InputError as error:
        raise InputError(f"lora.continue_from or lora.stack_on: {error}") from None
