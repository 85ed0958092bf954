"""Takes a flow run that is submitted again back to the data that it began with, whatever has arrived since."""

import logging
from pathlib import Path

from regraft import folders
from regraft.config import Config
from regraft.home import home
from regraft.models.base import pin_base
from regraft.scheduling.intake import count_rows, find_sets, settings_digest
from regraft.scheduling.mirror import MirroredRun
from regraft.scheduling.shrinkage import require_unshrunk
from regraft.storage.remote import get_folder
from regraft.tracking.memory import Beginning, unfinished_beginning

log = logging.getLogger(__name__)


def restore_beginning(config: Config, flow_run_id: str) -> Beginning | None:
    """With its prepared data back in the cache. None if the flow run has to begin anew."""
    beginning = unfinished_beginning(config.name, flow_run_id)
    if beginning is None:
        return None
    base = beginning.base if beginning.base.on_hub and config.model.base == beginning.base.source else None
    if settings_digest(config, base or pin_base(config.model)) != beginning.request.settings:
        log.warning("The settings or the base have changed since this flow run began, so it begins anew.")
        return None
    if problem := _restore_data(config, beginning):
        log.warning("The data that this flow run began with is gone (%s), so it is read afresh.", problem)
        return None
    if not config.retrain.force:  # The sets are only scored, and so are not kept but read again.
        require_unshrunk(config, count_rows(find_sets(config)), beginning.request, beginning.run)
    log.info("Going on with %s, on the data that it began with.", beginning.run)
    return beginning


def data_folder(beginning: Beginning) -> Path:
    return home("cache", "data") / Path(beginning.data).name


def _restore_data(config: Config, beginning: Beginning) -> str | None:
    folder = data_folder(beginning)
    with folders.locked(folder):
        if folders.find_damage(folder) is None:
            return None
        if not config.storage:
            return "storage is not set"
        return get_folder(MirroredRun.at(config.storage, beginning.run).data / folder.name, folder)
