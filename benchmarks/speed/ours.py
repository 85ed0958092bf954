"""regraft, through the functions that a run calls, with its default engine settings."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

from benchmarks.speed.trials import ALPHA, LR, RANK, Tick, Trial
from regraft.config import Config
from regraft.data.store import TokenStore
from regraft.lora.initialisation import create_adapter
from regraft.lora.jobs import AdapterJob
from regraft.models.base import describe_base
from regraft.models.metadata import ModelMetadata, PromptFormat, Vocabulary
from regraft.training.checkpoints import Step
from regraft.training.engine_setup import make_setup
from regraft.training.launch import RENDEZVOUS, TrainJob, local_rank
from regraft.training.schedule import BatchOrder, make_plan
from regraft.training.worker import train_worker


def train(trial: Trial, on_step: Callable[[Tick], None]) -> None:
    job, own = _job(_config(trial), trial.folder, Path(tempfile.mkdtemp(dir=trial.folder))), BatchOrder.positions
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in a run's own processes
    with mock.patch.object(BatchOrder, "positions", lambda order, step: own(order, trial.batch_of(step))):
        take_steps(job, trial, on_step)


def take_steps(job: TrainJob, trial: Trial, on_step: Callable[[Tick], None]) -> None:
    os.environ.update(local_rank(0, 1) | {RENDEZVOUS: str(job.history.with_name("rendezvous"))})
    for event in train_worker(job):
        if isinstance(event, Step):
            on_step(Tick(tokens=event.tokens, loss=event.loss, peak_memory=event.peak_memory))
        elif not event.takes_packs or event.compiled != trial.compile:
            raise RuntimeError(f"regraft took {event.in_words()}")


def _config(trial: Trial) -> Config:
    steps = trial.steps + 1  # The last one would save a checkpoint, which the peers do not.
    experiment = {"max_steps": steps, "batch_size": trial.batch_size, "lr": LR, "schedule": "constant"}
    precision = "bf16" if trial.bf16 else "auto"
    return Config.model_validate(
        {
            "model": {"base": str(trial.folder / "base")},
            "data": {},
            "lora": {"rank": RANK, "alpha": ALPHA},
            "train": experiment | {"warmup_steps": 0, "ranks": 1, "compile": trial.compile, "precision": precision},
        }
    )


def _job(config: Config, data: Path, run: Path) -> TrainJob:
    base, initial = describe_base(config.model), run / "initial"
    vocabulary = Vocabulary(new_tokens=[], trained_ids=[], stop_ids=[])
    metadata = ModelMetadata(base=base.pin, prompt_format=PromptFormat(task="chat"), vocabulary=vocabulary)
    initial.mkdir()
    create_adapter(AdapterJob(base=base, metadata=metadata, lora=config.lora, seed=0, data=data, out=initial))
    objective = metadata.objective
    plan = make_plan(config.train, config.lora, config.seed, TokenStore(data), objective.defaults(data), base.shape)
    setup = make_setup(config.train, plan, is_quantized=False)
    outputs = {"checkpoints": run / "checkpoints", "history": run / "steps.jsonl"}
    return TrainJob(
        objective=objective, base=base, initial_adapter=initial, data=data, plan=plan, setup=setup, **outputs
    )
