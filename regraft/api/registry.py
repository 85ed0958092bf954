"""`status`, `accept`, `promote` and `rollback`: a model's champion, by the `name` in its config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from regraft.api.console import on_the_console
from regraft.api.models import Place, load_options
from regraft.api.results import Status
from regraft.config.loading import Files, load_config_without_training
from regraft.system.folders import using_cache

if TYPE_CHECKING:
    from regraft.registry.rollback import Acceptance, Change

_Change = TypeVar("_Change", bound="Change")


@on_the_console()
def status(name: str) -> Status:
    """The champion, the latest nights, and what waits for a person."""
    from regraft.registry.status import read_status

    return Status.model_validate(read_status(name))


@on_the_console()
def accept(name: str) -> Acceptance:
    """Takes a held night's data as right, and promotes its challenger."""
    from regraft.registry import rollback

    return _announced("promoted", rollback.accept(name))


@on_the_console()
@using_cache()
def promote(
    model: Place,
    configs: Files = (),
    overrides: Mapping[str, Any] | None = None,
    *,
    base: Place | None = None,
    trust_remote_code: bool = False,
) -> Change:
    """Makes a model the champion, without a comparison. One that regraft did not train needs a config's `name`."""
    config = load_config_without_training(configs, overrides or {})
    from regraft.registry.rollback import Request, promote_by_hand

    name = config.name if "name" in config.model_fields_set or configs else None
    loading = load_options("auto", base, trust_remote_code, config)
    return _announced("promoted", promote_by_hand(Request(os.fspath(model), loading, config, name)))


@on_the_console()
def rollback(name: str) -> Change:
    """Goes back to the previous champion."""
    from regraft.registry.rollback import roll_back

    return _announced("rolled-back", roll_back(name))


def _announced(event: str, change: _Change) -> _Change:
    from regraft.flows.server import announce

    announce(event, change)
    return change
