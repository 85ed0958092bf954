"""python -m benchmarks.sharding [PROCESSES...]

Each process's memory for weights, gradients and optimizer in full fine-tuning of SmolLM2-135M, in fp32 at stage 3.
"""

import ctypes
import gc
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from regraft import load_config
from regraft.records import Record
from regraft.runs.run import ready_for_training
from regraft.runs.validation import validate
from regraft.training.launch import TrainJob, run_on_workers
from regraft.training.worker import started_worker

STEPS = 2


class Held(Record):
    tensors: float
    resident: float
    """Both in bytes, of the process that has most."""
    weights: int


def tensor_bytes() -> int:
    tensors = (one for one in gc.get_objects() if issubclass(type(one), torch.Tensor))
    storages = (
        one.untyped_storage() for own in tensors for one in (own, own.grad if own.is_leaf else None) if one is not None
    )
    # Those that cannot be resized are mapped from a file.
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.resizable()}.values())


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def measure(job: TrainJob) -> Iterator[Held]:
    """After the last backward pass of the second step, when gradients and moments both exist."""
    before = resident_bytes()
    with started_worker(job) as worker:
        loss = worker.task.loss(*worker.task.choose_path())
        for step in range(1, STEPS + 1):
            for term in loss.terms(worker.task.batch(step)):
                worker.engine.backward(term())
            tensors, resident = (-worker.world.least(-own) for own in (tensor_bytes(), resident_bytes() - before))
            worker.engine.step(1e-5)
        if worker.world.is_first:
            yield Held(tensors=tensors, resident=resident, weights=worker.trainable.adapter.size)


def main() -> None:
    print("| Processes | Tensors, MiB | Bytes a weight | Growth of resident memory, MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as scratch:
        os.environ["REGRAFT_HOME"], rows = scratch, Path(scratch, "rows.jsonl")
        rows.write_text(
            "".join(json.dumps({"prompt": f"{n} + 1 =", "completion": f" {n + 1}"}) + "\n" for n in range(40))
        )
        common = {"model.base": "HuggingFaceTB/SmolLM2-135M", "data.train": str(rows), "lora.whole_modules": "all"}
        for processes in sys.argv[1:] or ["1", "4"]:
            run = validate(
                load_config(overrides=common | {"train.zero": 3, "train.ranks": processes, "train.batch_size": 4})
            )
            ready_for_training(run)
            events: list[dict[str, float]] = []
            run_on_workers("The benchmark", "benchmarks.sharding:measure", run.train_job, run.setup, events.append)
            held = Held.model_validate(events[0])
            tensors, resident = held.tensors / 2**20, held.resident / 2**20
            print(f"| {processes} | {tensors:,.0f} | {held.tensors / held.weights:.1f} | {resident:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
