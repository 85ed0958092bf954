"""Puts the base and the adapter on a rank's device: whole, in 4 bits, or sharded."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from regraft.config.schema import Precision
from regraft.lora.adapter import Adapter
from regraft.lora.folding import split
from regraft.lora.start import read_start
from regraft.models.baking import add_updates, write_rows
from regraft.models.card import CARD, Card
from regraft.models.embeddings import grow_tables
from regraft.models.jobs import PARAMETER_COUNTS, ParameterCounts
from regraft.models.loading import TORCH_DTYPES, Model, attach_adapter, load_model
from regraft.models.mapped import MappedModel
from regraft.models.quantized import quantize_onto
from regraft.models.tokenizer import load_tokenizer
from regraft.models.weight_files import BYTES
from regraft.training.flat import FlatAdapter
from regraft.training.launch import TrainJob
from regraft.training.setup import Setup
from regraft.training.sharding import shard_base
from regraft.training.sizing import MOST_MEMORY_FOR_THE_BASE
from regraft.training.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trainee:
    model: Model
    """In evaluation mode, which keeps the base's own dropout off."""
    adapter: FlatAdapter
    setup: Setup
    """With its stage settled."""
    weights: int
    release: Callable[[], None] = lambda: None
    """To be called after each pass."""

    @property
    def is_sharded(self) -> bool:
        return self.setup.zero == 3


def load_trainee(job: TrainJob, precision: Precision, world: World) -> Trainee:
    base, dtype = job.base, TORCH_DTYPES[precision]
    weights = ParameterCounts.load(job.initial_adapter / PARAMETER_COUNTS).total
    setup = settle_stage(job.setup, weights * BYTES[precision], world.device_memory(), world.device.type)
    if setup.zero < 3 and not Card.load(job.initial_adapter / CARD).quantization:
        model = load_model(base.folder, precision, base.trust_remote_code, world.device, base.head)
        model = _with_adapter(model, job, keep=lambda weight: weight.to(dtype))
        return Trainee(model, FlatAdapter(model, dtype), setup, weights)
    mapped = MappedModel.of(base, precision, scratch=job.history.parent)
    model = _with_adapter(mapped.model, job, keep=lambda weight: mapped.spill(weight.to(dtype)))
    mapped.fetch((parameter for parameter in model.parameters() if parameter.requires_grad), world.device)
    adapter = FlatAdapter(model, dtype)
    if setup.zero == 3:
        return Trainee(model, adapter, setup, weights, shard_base(mapped, setup.deepspeed, dtype, world))
    quantize_onto(world.device, mapped, dtype)
    return Trainee(model, adapter, setup, weights)


def settle_stage(setup: Setup, base_bytes: int, device_memory: float, device_type: str) -> Setup:
    room = device_memory * MOST_MEMORY_FOR_THE_BASE
    offload = device_type == "cuda" and base_bytes / setup.ranks > room
    if not setup.may_shard or base_bytes <= room or not (offload or setup.ranks > 1):
        return setup
    sizes = base_bytes / 2**30, device_memory / 2**30, ", and kept in main memory" if offload else ""
    log.info("The base takes %.1f GiB and a device has %.1f, so it is sharded with ZeRO-3%s.", *sizes)
    return setup.sharded(offload)


def _with_adapter(model: Model, job: TrainJob, keep: Callable[[Tensor], Tensor]) -> Model:
    """The adapter's frozen part is merged into the base, where it costs nothing. `keep` takes each changed weight."""
    tokens = len(load_tokenizer(job.initial_adapter, job.base.trust_remote_code))
    start = read_start(job.initial_adapter)
    if not (start.has_frozen_part or start.stacked_ids):
        return attach_adapter(model, job.initial_adapter, tokens, trainable=True)
    frozen, trained = split(Adapter.read(job.initial_adapter), start)
    grow_tables(model, tokens)
    write_rows(model, frozen.rows)
    add_updates(model, frozen.updates, keep)
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        trained.save(Path(scratch))
        return attach_adapter(model, Path(scratch), tokens, trainable=True)
