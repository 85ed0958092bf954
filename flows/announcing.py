"""Tells the user's Prefect server of a change of champion that a person made."""

import logging

from prefect.events.worker import EventsWorker
from prefect.settings import get_current_settings

from regraft.errors import RegraftError
from regraft.flows.server import require_own_server
from regraft.promotion.by_hand import Change
from regraft.tasks.events import emit

log = logging.getLogger(__name__)


def announce(what: str, change: Change) -> None:
    if change.version == change.previous or not get_current_settings().api.url:
        return
    try:
        require_own_server()
    except RegraftError as error:
        log.warning("The champion has changed, but no automation will hear of it. %s", error)
        return
    emit(what, change.name, change.version, reason="By hand.", previous=change.previous)
    EventsWorker.drain_all()
