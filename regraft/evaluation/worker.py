"""The child process that runs models over evaluation rows, and keeps every row's outcome."""

import gc
from collections.abc import Iterable, Iterator
from itertools import groupby

import torch

from regraft.evaluation.jobs import Advance, ScoringJob, Sitting
from regraft.evaluation.loaded import LoadedModel, take_share


def sit_all(job: ScoringJob) -> Iterator[Advance]:
    share, head = take_share(), job.sittings[0].rows.objective.head
    for contestant, sittings in groupby(job.sittings, key=lambda sitting: sitting.contestant):
        gc.collect()  # Spread over several GPUs, the model before is in a cycle with its hooks.
        torch.cuda.empty_cache()
        yield from _sit(LoadedModel(contestant, head), sittings, share, job)


def _sit(loaded: LoadedModel, sittings: Iterable[Sitting], share: int, job: ScoringJob) -> Iterator[Advance]:
    """Only this function refers to the model, so its memory is free for the next one."""
    for sitting in sittings:
        outcomes = yield from sitting.rows.objective.score(loaded, sitting, share, job.shares)
        outcomes.save(job.part(sitting, share))
        yield Advance(done=1, total=1, note=f"scored {loaded.contestant.title}")
