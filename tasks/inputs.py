"""The tasks that settle what a run is, and whether there is one."""

import logging
from typing import Any

from prefect.runtime import flow_run

from regraft.config import Config
from regraft.config.loading import load_deployed_config
from regraft.data.changes import describe_untrained
from regraft.models.base import fetch_weights, record_folder
from regraft.runs.result import Result
from regraft.runs.resume import restore_resume_point
from regraft.runs.run import Run
from regraft.runs.validation import RunInputs, take_over
from regraft.system import folders
from regraft.tasks.base import note_reuse, regraft_task

log = logging.getLogger(__name__)


@regraft_task("Resolve the config")
def resolve_config(deployed: dict[str, Any], files: list[str], overrides: dict[str, Any]) -> Config:
    return load_deployed_config(deployed, files, overrides)


@regraft_task("Read the data")
def read_data(config: Config) -> RunInputs:
    inputs = take_over(RunInputs) or RunInputs(config)
    if flow_run.run_count > 1:
        inputs.resume_point = restore_resume_point(config, inputs.files, flow_run.id)
    log.debug("The rows and settings have the digest %s.", inputs.request.key)
    return inputs


@regraft_task("Look for anything new")
def find_nothing_new(inputs: RunInputs) -> Result | None:
    return inputs.standing_result


@regraft_task("Find the base model")
def load_model(inputs: RunInputs) -> None:
    """Its config and its tokenizer. The weights wait until all input is known to be good."""
    log.info("Base: %s at %s.", inputs.base.pin.source, inputs.base.pin.revision[:12])
    note_reuse(folders.used_before(record_folder(inputs.base.pin)))


@regraft_task("Find the parent adapters")
def find_parents(inputs: RunInputs) -> None:
    for parent in inputs.parents.all:
        log.info("%s %s.", "Continuing" if parent is inputs.parents.continued else "Stacking on", parent.title)


@regraft_task("Ask the teacher")
def ask_teacher(inputs: RunInputs) -> None:
    inputs.dry_run.validate()
    for calls in inputs.dry_run.completed.calls:
        log.info("%s", calls.in_words())
    for warning in inputs.completed.warnings:
        log.warning("%s", warning)
    note_reuse(not any(calls.new for calls in inputs.completed.calls))


@regraft_task("Tokenise the data")
def prepare_data(inputs: RunInputs) -> None:
    summary = inputs.data.summary
    log.info("Data: %d rows to train on and %d to evaluate on.", summary.counts.train_rows, summary.counts.eval_rows)
    for warning in summary.warnings:
        log.warning("%s", warning)
    note_reuse(folders.used_before(inputs.data.folder))


@regraft_task("Check the settings")
def validate(inputs: RunInputs) -> Run:
    run = inputs.validate()
    if run.kind:
        log.info("%s", run.kind.reason)
    return run


@regraft_task("See what has changed")
def compare_rows(inputs: RunInputs) -> None:
    """With those of the champion's run."""
    if inputs.resume_point:
        return
    review = inputs.review
    if review.changes:
        log.info("%s", review.changes.in_words())
    for warning in describe_untrained(review.untrained_labels):
        log.warning("%s", warning)
    for suspicion in review.suspicions:
        log.warning("The data looks wrong: %s.", suspicion)


@regraft_task("Download the weights")
def download_weights(run: Run) -> None:
    fetch_weights(run.base)
