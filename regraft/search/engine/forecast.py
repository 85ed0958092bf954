"""The memory that training should need, from the architecture alone. `regraft check` has no weights to survey."""

from typing import Any

from regraft.config.schema import LoraConfig
from regraft.lora.files import is_named, layer_of
from regraft.models import machine
from regraft.models.blocks import find_blocks
from regraft.models.memory_limits import main_memory
from regraft.models.targets import skeleton
from regraft.models.weight_files import BYTES
from regraft.packing.chunked_loss import CHUNK
from regraft.records import Record
from regraft.runs.run import Run
from regraft.search.engine.estimate import Estimate
from regraft.training.measures import Survey
from regraft.training.sizing import BYTES_PER_LOGIT, Appetite

_PROCESS = 0.75 * 2**30
# Of each matrix's inputs and outputs, about this share is kept for the backward pass.
_KEPT_SHARE = 0.85
_BYTES_OF_NF4, _BYTES_OF_A_TRAINED_WEIGHT = 0.5625, 12
_EXPERT_LAYERS = {"gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"}


class Forecast(Record):
    """In bytes, for one rank."""

    needed: int
    available: int
    device: str
    micro_batch_tokens: int
    activation_checkpointing: bool


def forecast_memory(run: Run) -> Forecast:
    survey = _survey_on_paper(run)
    estimate = Estimate(survey, run.setup)
    return Forecast(
        needed=estimate.memory,
        available=round(survey.room),
        device=survey.device_type,
        micro_batch_tokens=estimate.sizes[0],
        activation_checkpointing=estimate.sizes[1],
    )


def _survey_on_paper(run: Run) -> Survey:
    model, rows, gpus = skeleton(run.base), run.row_sizes, machine.gpu_count()
    size = BYTES[machine.resolve_precision(run.plan.precision)]
    blocks, table = find_blocks(model), model.get_input_embeddings().weight
    in_blocks = {id(weight) for block in blocks for weight in block.parameters()}
    matrices = {name: one for name, one in model.named_parameters() if id(one) in in_blocks and one.ndim == 2}
    weights = sum(weight.numel() for weight in model.parameters())
    rounded = sum(one.numel() for one in matrices.values()) if run.config.model.quantization else 0
    trained = _trained_weights(run.config.lora, model, matrices)
    frozen = round(weights - rounded * (1 - _BYTES_OF_NF4 / size))
    in_use = _PROCESS + frozen * size + trained * _BYTES_OF_A_TRAINED_WEIGHT
    chosen_widths, adapted_experts = _experts(run.config.lora, model)
    activations = _KEPT_SHARE * size * (sum(sum(one.shape) for one in matrices.values()) + chosen_widths)
    logits = BYTES_PER_LOGIT * len(table) * (run.base.head.output == "logits")
    return Survey(
        device_type="cuda" if gpus else "cpu",
        setup=run.setup.model_copy(update={"deepspeed": {"zero_optimization": {"stage": 0}}}),
        in_use=in_use,
        free=(machine.gpu_memory() if gpus else main_memory() / run.setup.ranks) - in_use,
        weight_bytes=size,
        frozen=frozen,
        trained=trained,
        table=table.numel(),
        appetite=Appetite(max(activations, 1), logits, len(blocks), constant=size * adapted_experts),
        chunked_logits=True,
        chunk=CHUNK,
        longest_row=rows.longest,
        heaviest_step=1,
        step_tokens=round(run.plan.batch_size * rows.mean_tokens),
        step_labels=round(run.plan.batch_size * rows.mean_labels),
    )


def _experts(lora: LoraConfig, model: Any) -> tuple[int, int]:
    """The inputs and outputs of the experts that one token chooses, and the weights that PEFT copies in each pass."""
    modules = [module for name, module in model.named_modules() if name.endswith(".experts")]
    stacks = [(module, one) for module in modules for one in module.parameters(recurse=False) if one.ndim == 3]
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    is_named_at_all = lora.targets == "all-linear" or not _EXPERT_LAYERS.isdisjoint(lora.targets)
    # PEFT finds the experts that a model's files hold as linear layers. Transposed ones never were.
    adapted = (one for module, one in stacks if is_named_at_all and not getattr(module, "is_transposed", True))
    return chosen * sum(sum(one.shape[1:]) for _, one in stacks), sum(one.numel() for one in adapted)


def _trained_weights(lora: LoraConfig, model: Any, matrices: dict[str, Any]) -> int:
    def is_adapted(module: str) -> bool:
        is_listed = lora.targets == "all-linear" or any(is_named(module, target) for target in lora.targets)
        return is_listed and (lora.layers is None or layer_of(module) in lora.layers)

    def is_whole(name: str) -> bool:
        return lora.whole_modules == "all" or any(f".{module}." in f".{name}" for module in lora.whole_modules)

    whole = sum(weight.numel() for name, weight in model.named_parameters() if is_whole(name))
    adapted = (one for name, one in matrices.items() if is_adapted(name.rpartition(".")[0]) and not is_whole(name))
    return int(whole + lora.rank * sum(sum(one.shape) for one in adapted))
