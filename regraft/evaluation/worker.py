"""The child process that runs models over evaluation rows, and keeps every row's outcome."""

import gc
from collections.abc import Iterable, Iterator
from itertools import groupby

import torch

from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.runner import ScoringJob
from regraft.forward.matmul import reorder_weights
from regraft.inference.loading import LoadedModel, take_share
from regraft.system.hardware import keep_freed_memory
from regraft.system.jobs import ProgressEvent


def run_eval_jobs(job: ScoringJob) -> Iterator[ProgressEvent]:
    share = take_share()
    keep_freed_memory(of_any_size=True)  # A chunk of logits is larger than glibc would keep.
    for (eval_model, head), eval_jobs in groupby(
        job.eval_jobs, key=lambda one: (one.eval_model, one.prompt_format.objective.head)
    ):
        gc.collect()  # Spread over several GPUs, the model before is in a cycle with its hooks.
        torch.cuda.empty_cache()
        yield from _score_model(LoadedModel(eval_model, head), eval_jobs, share, job)


def _score_model(
    loaded: LoadedModel, eval_jobs: Iterable[EvalJob], share: int, job: ScoringJob
) -> Iterator[ProgressEvent]:
    """Only this function refers to the model, so its memory is free for the next one."""
    reorder_weights(loaded.model)
    for eval_job in eval_jobs:
        outcomes = yield from eval_job.prompt_format.objective.score(loaded, eval_job, share, job.shares)
        outcomes.save(job.part(eval_job, share))
        yield ProgressEvent(done=1, total=1, note=f"scored {loaded.eval_model.title}")
