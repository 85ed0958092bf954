"""Uses all the GPUs: a copy of the model on each if it fits, and otherwise one model across them."""

from collections.abc import Iterable

from regraft.evaluation.contestant import Contestant
from regraft.models import machine
from regraft.models.weight_files import BYTES, count_weights

SHARE = "REGRAFT_SHARE"
"""Which of the processes this is, and so which GPU and which part of the rows it takes."""

# The rest is for the cache and the logits.
_MOST_MEMORY_FOR_WEIGHTS = 0.8


def fits_one_gpu(contestant: Contestant) -> bool:
    """True without a GPU, where there is no other place for it."""
    if not machine.gpu_count():
        return True
    dtype = machine.resolve_precision(contestant.dtype)
    size = count_weights(contestant.folder) * BYTES[dtype]
    return size <= machine.gpu_memory() * _MOST_MEMORY_FOR_WEIGHTS


def count_processes(contestants: Iterable[Contestant]) -> int:
    return max(1, machine.gpu_count()) if all(map(fits_one_gpu, contestants)) else 1
