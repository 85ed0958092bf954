"""Runs trials side by side, each lane with devices of its own."""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context

from regraft.errors import InputError
from regraft.models import machine
from regraft.models.weight_files import BYTES, count_weights
from regraft.processes.allocation import current_allocation
from regraft.processes.enclosure import VISIBLE_GPUS, Enclosure
from regraft.processes.jobs import GRACE_SECONDS, share_of_cores
from regraft.processes.standby import without_standby, worker_on_standby
from regraft.runs.run import Run
from regraft.training.sizing import MOST_MEMORY_FOR_THE_BASE


def lanes_for(run: Run) -> list[dict[str, str]]:
    """The environment of each."""
    wanted, gpus = run.config.sweep.parallel, machine.gpu_count()
    is_placed = bool(run.setup.hosts or current_allocation())
    if is_placed and wanted not in ("auto", 1):
        raise InputError("sweep.parallel: with a hostfile, torchrun or srun, each trial takes all ranks. Remove it.")
    needed = 1 if run.config.train.ranks == "auto" else run.config.train.ranks
    lanes = wanted if wanted != "auto" else 1 if is_placed or _is_sharded(run) else max(1, gpus // needed)
    if gpus and lanes > 1 and lanes * needed > gpus:
        raise InputError(
            f"sweep.parallel is {lanes}, which needs {lanes * needed} GPUs, but {gpus} are visible. Lower it."
        )
    if lanes == 1:
        return [{}]
    visible = (os.environ.get(VISIBLE_GPUS) or ",".join(map(str, range(gpus)))).split(",")
    each = gpus // lanes
    own = [{VISIBLE_GPUS: ",".join(visible[lane * each :][:each])} if gpus else {} for lane in range(lanes)]
    return [share_of_cores(lanes) | devices for devices in own]


def _is_sharded(run: Run) -> bool:
    """Whether a trial should have all the GPUs."""
    if run.setup.zero == 3 or not machine.gpu_count():
        return True
    precision = machine.resolve_precision(run.plan.precision)
    base = count_weights(run.base.folder) * BYTES[precision]
    return run.setup.may_shard and base > machine.gpu_memory() * MOST_MEMORY_FOR_THE_BASE


def in_lanes(work: Callable[[], None], environments: list[dict[str, str]]) -> None:
    """Calls `work` once in each. If one call fails or this thread is interrupted, all are ended."""
    if len(environments) == 1:
        with worker_on_standby():
            return work()
    enclosures = list(map(Enclosure, environments))
    with ThreadPoolExecutor(len(enclosures)) as threads:
        lanes = [threads.submit(copy_context().run, _enclosed, work, enclosure) for enclosure in enclosures]
        try:
            for lane in wait(lanes, return_when=FIRST_EXCEPTION).done:
                lane.result()
        finally:
            _end(enclosures, lambda: wait(lanes, GRACE_SECONDS))
    return None


def _enclosed(work: Callable[[], None], enclosure: Enclosure) -> None:
    with enclosure.entered(), without_standby(), worker_on_standby():
        work()


def _end(enclosures: list[Enclosure], give_time: Callable[[], object]) -> None:
    try:
        for enclosure in enclosures:
            enclosure.close(gently=True)
        give_time()
    finally:
        for enclosure in enclosures:
            enclosure.close()
