"""The steps of a run that take it from its plan to a merged model, for the flow, a trial and the doctor."""

from regraft import folders
from regraft.models.base import fetch_weights
from regraft.models.card import CARD, Card
from regraft.models.jobs import ensure_initial_adapter, merge_into
from regraft.records import digest
from regraft.runs.merging import ProbeRows, resolve_merge_dtype
from regraft.runs.run import Run

# The comparison holds four fp32 logit matrices of this many positions.
_PROBE_ROWS, _PROBE_LENGTH = 6, 192


def ready_for_training(run: Run) -> None:
    """In a flow, each of these is a task."""
    fetch_weights(run.base)
    ensure_initial_adapter(run.adapter_job)
    for step in run.objective.extra_steps(run).values():
        step()


def ensure_merged(run: Run) -> bool:
    """Returns whether the merged files were there already."""
    folder, rows = run.folder, [row[-_PROBE_LENGTH:] for row in run.objective.probe_rows(run, _PROBE_ROWS)]
    ProbeRows(input_ids=rows).save(folder.probe_rows)
    dtype = resolve_merge_dtype(run.config.merge.dtype, Card.load(folder.adapter / CARD))
    key = digest(folders.content_digest(folder.adapter), run.base.pin.revision, dtype)
    return folders.ensure(folder.merged, key, lambda out: merge_into(out, run.base, folder.adapter, dtype, rows))
