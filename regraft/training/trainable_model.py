"""Puts the base and the adapter on a process's device: whole, in 4 bits, or sharded."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from regraft.images.inputs import ImageInputs
from regraft.images.processors import require_processor
from regraft.lora.adapter import Adapter, split
from regraft.lora.apply_adapter import add_updates, attach_adapter, write_rows
from regraft.lora.files import read_start, tensor_shapes
from regraft.lora.jobs import PARAMETER_COUNTS, ParameterCounts
from regraft.models.base import BYTES, Base
from regraft.models.embedding_matrices import grow_embeddings
from regraft.models.loading import TORCH_DTYPES, MappedModel, Model, load_model
from regraft.models.metadata import METADATA_FILE, ModelMetadata
from regraft.models.quantization import quantize_onto
from regraft.models.tokenizer import load_tokenizer
from regraft.system.hardware import Precision
from regraft.training.deepspeed import FlatAdapter
from regraft.training.distributed import World
from regraft.training.engine_setup import EngineSetup
from regraft.training.launch import TrainJob
from regraft.training.memory import BYTES_OF_OPTIMIZER_STATE, MOST_MEMORY_FOR_THE_BASE
from regraft.training.whole_model import WholeModelEngine, WholeWeights
from regraft.training.zero3 import keep_towers_whole, shard_base

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainableModel:
    model: Model
    """In evaluation mode, which keeps the base's own dropout off."""
    adapter: FlatAdapter | WholeWeights
    setup: EngineSetup
    """With its stage settled."""
    weights: int
    release: Callable[[], None] = lambda: None
    """To be called after each pass."""
    engine: WholeModelEngine | None = None
    """Only where it holds the model itself."""

    @property
    def is_sharded(self) -> bool:
        return self.setup.zero == 3

    @property
    def in_lockstep(self) -> bool:
        """Whether the processes talk in each pass, and so must all make the same number."""
        return self.is_sharded or self.engine is not None

    @property
    def has_dropout(self) -> bool:
        return self.engine is None and bool(self.model.peft_config["default"].lora_dropout)

    def switch_dropout(self, is_on: bool) -> None:
        """LoRA's own. It is off until training begins."""
        for layer in self.model.modules() if self.has_dropout else ():
            if isinstance(layer, LoraLayer) and isinstance(layer, nn.Module):
                layer.lora_dropout.train(is_on)
                layer.training = is_on  # DoRA asks the layer. Its `train` would reach the base's layer too.

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """During training."""
        self.switch_dropout(False)
        yield
        self.switch_dropout(True)


def load_trainable(job: TrainJob, precision: Precision, world: World) -> TrainableModel:
    base, dtype = _as_adapted(job.base, job.initial_adapter), TORCH_DTYPES[precision]
    weights = ParameterCounts.load(job.initial_adapter / PARAMETER_COUNTS).total
    state = weights * BYTES_OF_OPTIMIZER_STATE * job.trains_all
    setup = choose_zero_stage(job.setup, weights * BYTES[precision], world.device_memory(), world.device.type, state)
    is_quantized = ModelMetadata.load(job.initial_adapter / METADATA_FILE).quantization
    if job.trains_all and setup.zero >= 2 and not is_quantized:
        return _load_whole(job.model_copy(update={"base": base, "setup": setup}), precision, weights, world)
    if setup.zero < 3 and not is_quantized:
        model = load_model(base.folder, precision, base.trust_remote_code, world.device, base.head)
        model = _with_adapter(model, job, keep=lambda weight: weight.to(dtype))
        _take_images(model, job)
        return TrainableModel(model, FlatAdapter(model, dtype), setup, weights)
    mapped = MappedModel.of(base, precision, scratch=job.history.parent)
    model = _with_adapter(mapped.model, job, keep=lambda weight: mapped.spill(weight.to(dtype)))
    mapped.fetch((parameter for parameter in model.parameters() if parameter.requires_grad), world.device)
    adapter = FlatAdapter(model, dtype)
    if _take_images(model, job) and setup.zero == 3:
        keep_towers_whole(mapped, world.device)
    if setup.zero == 3:
        return TrainableModel(model, adapter, setup, weights, shard_base(mapped, setup.deepspeed, dtype, world))
    quantize_onto(world.device, mapped, dtype)
    return TrainableModel(model, adapter, setup, weights)


def _load_whole(job: TrainJob, precision: Precision, count: int, world: World) -> TrainableModel:
    mapped, start = MappedModel.of(job.base, precision, job.history.parent), job.resume_from or job.initial_adapter
    grow_embeddings(mapped.model, len(load_tokenizer(job.initial_adapter, job.base.trust_remote_code)))
    weights = WholeWeights(mapped, start, world.device)
    if _take_images(mapped.model, job):
        keep_towers_whole(mapped, world.device)
    engine = WholeModelEngine(weights, job.setup.deepspeed, TORCH_DTYPES[precision], job.plan, world)
    return TrainableModel(mapped.model, weights, job.setup, count, engine.release, engine)


def _take_images(model: Model, job: TrainJob) -> bool:
    """Returns whether the rows have any."""
    if chosen := ModelMetadata.load(job.initial_adapter / METADATA_FILE).prompt_format.vision:
        processor = require_processor(job.base.folder, chosen, job.base.trust_remote_code, job.base.pin.source)
        ImageInputs(model, lambda: processor, in_training=True)
    return bool(chosen)


def _as_adapted(base: Base, adapter: Path) -> Base:
    """A run that regraft 0.1.0 began on only a multimodal base's language model goes on with that."""
    metadata, names = ModelMetadata.load(adapter / METADATA_FILE), tensor_shapes(adapter)
    is_whole = not metadata.may_lack_towers or any("language_model." in name for name in names)
    return base.model_copy(update={"head": base.head.model_copy(update={"keeps_towers": is_whole})})


def choose_zero_stage(
    setup: EngineSetup, base_bytes: int, device_memory: float, device_type: str, state_bytes: int = 0
) -> EngineSetup:
    """`state_bytes` are the optimizer's in full fine-tuning, of which each process has its share from stage 2 on."""
    usable, is_gpu = device_memory * MOST_MEMORY_FOR_THE_BASE, device_type == "cuda"
    offload = is_gpu and (base_bytes + state_bytes) / setup.ranks > usable
    if not setup.may_shard or base_bytes + state_bytes / setup.ranks <= usable or not (offload or setup.ranks > 1):
        return setup
    sizes = (base_bytes + state_bytes) / 2**30, device_memory / 2**30, ", and kept in main memory" if offload else ""
    what = "The model with its optimizer" if state_bytes else "The base"
    log.info("%s takes %.1f GiB and a device has %.1f, so it is sharded with ZeRO-3%s.", what, *sizes)
    return setup.sharded(offload and base_bytes / setup.ranks > usable, offload and state_bytes > 0)


def _with_adapter(model: Model, job: TrainJob, keep: Callable[[Tensor], Tensor]) -> Model:
    """The adapter's frozen part is merged into the base, where it costs nothing. `keep` takes each changed weight."""
    tokens = len(load_tokenizer(job.initial_adapter, job.base.trust_remote_code))
    start = read_start(job.initial_adapter)
    if not (start.has_frozen_part or start.stacked_ids):
        return attach_adapter(model, job.initial_adapter, tokens, trainable=True)
    frozen, trained = split(Adapter.read(job.initial_adapter), start)
    grow_embeddings(model, tokens)
    write_rows(model, frozen.rows)
    add_updates(model, frozen.updates, keep)
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        trained.save(Path(scratch))
        return attach_adapter(model, Path(scratch), tokens, trainable=True)
