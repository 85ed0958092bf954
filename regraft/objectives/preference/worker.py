"""The child process that computes the reference model's log-probabilities."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from regraft.errors import RegraftError
from regraft.forward.matmul import reorder_weights
from regraft.inference.generation import choose_path, row_losses
from regraft.inference.loading import FORWARD_TOKENS, LoadedModel, take_share, within_memory
from regraft.objectives.preference.reference import ReferenceJob
from regraft.objectives.preference.store import PreferenceStore
from regraft.system.hardware import keep_freed_memory
from regraft.system.jobs import ProgressEvent

_SEQUENCES_AT_ONCE = 8192


def score_reference(job: ReferenceJob) -> Iterator[ProgressEvent]:
    share, store = take_share(), PreferenceStore(job.data)
    wanted = np.array_split(job.wanted, job.shares)[share].tolist()
    log_probs, done = np.empty(len(wanted)), 0
    keep_freed_memory(of_any_size=True)
    reorder_weights(model := LoadedModel(job.model).model)
    for start in range(0, len(wanted), _SEQUENCES_AT_ONCE):
        examples = [store.sequence(*place) for place in wanted[start : start + _SEQUENCES_AT_ONCE]]
        path = choose_path(model, [example.input_ids for example in examples])
        for group in path.split(examples, FORWARD_TOKENS[model.device.type]):
            losses = within_memory(partial(row_losses, path), [examples[member] for member in group])
            log_probs[np.add(group, start)], done = np.negative(losses), done + len(group)
            yield ProgressEvent(done=done, total=len(wanted), note="log-probabilities")
    if not np.isfinite(log_probs).all():
        raise RegraftError(f"The loss of the model at step 0 is not finite in {job.model.dtype}. Check its weights.")
    np.save(job.part(share), log_probs)
