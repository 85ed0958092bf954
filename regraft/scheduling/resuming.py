"""Takes a flow run that is submitted again back to the data that it began with, whatever has arrived since."""

import logging

from regraft import folders
from regraft.config import Config
from regraft.data.sources import DataFiles
from regraft.models.base import pin_base
from regraft.promotion.parents import parents_in_a_request
from regraft.runs.identity import settings_digest
from regraft.scheduling.intake import count_rows
from regraft.scheduling.mirror import MirroredRun
from regraft.scheduling.shrinkage import require_unshrunk
from regraft.storage.remote import get_folder
from regraft.tracking.memory import Beginning, unfinished_beginning

log = logging.getLogger(__name__)


def restore_beginning(config: Config, files: DataFiles, flow_run_id: str) -> Beginning | None:
    """With its prepared data back in the cache. None if the flow run has to begin anew."""
    beginning = unfinished_beginning(config.name, flow_run_id)
    if beginning is None:
        return None
    base = beginning.base if beginning.base.on_hub and config.model.base == beginning.base.source else None
    settings = settings_digest(config, base or pin_base(config.model), parents_in_a_request(config.name, config.lora))
    if settings != beginning.request.settings:
        log.warning("The settings or the base have changed since this flow run began, so it begins anew.")
        return None
    if problem := _restore_data(config.storage, beginning):
        log.warning("The data that this flow run began with is gone (%s), so it is read afresh.", problem)
        return None
    if not config.retrain.force:  # The sets are only scored, and so are not kept but read again.
        require_unshrunk(count_rows(files.sets), beginning.request, beginning.run, config.retrain.max_shrink)
    log.info("Going on with %s, on the data that it began with.", beginning.run)
    return beginning


def _restore_data(storage: str | None, beginning: Beginning) -> str | None:
    folder = beginning.data_folder
    with folders.locked(folder):
        if folders.find_damage(folder) is None:
            return None
        if not storage:
            return "storage is not set"
        return get_folder(MirroredRun.at(storage, beginning.run).data / folder.name, folder)
