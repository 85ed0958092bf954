"""Takes a flow run that is submitted again back to the data that it began with, whatever has arrived since."""

import logging

from regraft.config import Config
from regraft.data.sources import DataFiles
from regraft.models.base import pin_base
from regraft.registry.parents import parents_in_a_request
from regraft.runs.identity import settings_digest
from regraft.runs.mirror import MirroredRun
from regraft.runs.skip_check import count_rows, require_unshrunk
from regraft.system import folders
from regraft.system.remote_storage import get_folder
from regraft.tracking.requests import ResumePoint, unfinished_resume_point

log = logging.getLogger(__name__)


def restore_resume_point(config: Config, files: DataFiles, flow_run_id: str) -> ResumePoint | None:
    """With its prepared data back in the cache. None if the flow run has to begin anew."""
    resume_point = unfinished_resume_point(config.name, flow_run_id)
    if resume_point is None:
        return None
    base = resume_point.base if resume_point.base.on_hub and config.model.base == resume_point.base.source else None
    settings = settings_digest(config, base or pin_base(config.model), parents_in_a_request(config.name, config.lora))
    if settings != resume_point.request.settings:
        log.warning("The settings or the base have changed since this flow run began, so it begins anew.")
        return None
    if problem := _restore_data(config.storage, resume_point):
        log.warning("The data that this flow run began with is gone (%s), so it is read afresh.", problem)
        return None
    if not config.retrain.force:  # The sets are only scored, and so are not kept but read again.
        require_unshrunk(
            count_rows(files.as_exported.sets), resume_point.request, resume_point.run, config.retrain.max_shrink
        )
    log.info("Going on with %s, on the data that it began with.", resume_point.run)
    return resume_point


def _restore_data(storage: str | None, resume_point: ResumePoint) -> str | None:
    folder = resume_point.data_folder
    with folders.locked(folder):
        if folders.find_damage(folder) is None:
            return None
        if not storage:
            return "storage is not set"
        return get_folder(MirroredRun.at(storage, resume_point.run).data / folder.name, folder)
