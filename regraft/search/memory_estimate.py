"""What engine settings should cost in memory and time: from the loaded model, or for `check` from its config."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from regraft.config.schema.training import LoraConfig
from regraft.lora.files import is_named, layer_of
from regraft.models.base import BYTES, skeleton
from regraft.records import Record
from regraft.runs.run import Run
from regraft.system import hardware
from regraft.system.hardware import main_memory
from regraft.training.engine_setup import EngineSetup, offloads
from regraft.training.launch import MemorySurvey
from regraft.training.memory import (
    BYTES_OF_OPTIMIZER_STATE,
    BYTES_PER_LOGIT,
    FEWEST_TOKENS,
    MOST_TOKENS,
    ActivationMemory,
    choose_sizes,
)

# Bytes for each trained weight that a step adds to what the survey saw. Frozen weights have none of these.
_GRADIENT_COPIES, _ADAM, _PARTITION, _BUCKET = 12, 8, 4, 4
_GATHERED_BLOCKS = 2
# What oneDNN keeps for each shape of product, and the allocator for reuse, after the survey: fitted to SmolLM2-135M.
_LIBRARY_CACHES = {"cpu": 2**26, "cuda": 0}
# Only to order the trials. Each is a guess at how much longer a step takes.
_TIME = {"checkpointing": 1.35, "stage_3": 1.2, "offload_param": 2.0, "offload_optimizer": 1.05, "plain": 1.5}
_TIME_OF_COMPILED = {"cpu": 1.01, "cuda": 0.8}
_PROCESS = 0.75 * 2**30
# Of each matrix's inputs and outputs, about this share is kept for the backward pass.
_KEPT_SHARE = 0.85
_BYTES_OF_NF4, _BYTES_OF_A_TRAINED_WEIGHT = 0.5625, 12
_EXPERT_LAYERS = {"gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"}


@dataclass(frozen=True)
class Estimate:
    survey: MemorySurvey
    setup: EngineSetup

    @cached_property
    def sizes(self) -> tuple[int, bool]:
        """The tokens in a micro-batch and whether to checkpoint, as the processes will settle what is "auto"."""
        survey = self.survey
        activation_memory = (
            survey.activation_memory._replace(logits=0) if self._chunks_logits else survey.activation_memory
        )
        return choose_sizes(self.setup, activation_memory, survey.free, survey.longest_row, survey.device_type)

    @cached_property
    def memory(self) -> int:
        """The peak on one device, in bytes."""
        besides_the_base = self.survey.in_use - Estimate(self.survey, self.survey.setup)._base
        caches = _LIBRARY_CACHES[self.survey.device_type]
        return round(besides_the_base + self._base + self._optimizer + self._activations + caches)

    @property
    def memory_share(self) -> float:
        return self.memory / self.survey.available

    @property
    def time(self) -> float:
        """Of a step, relative to other settings'."""
        (tokens, checkpointing), device = self.sizes, self.survey.device_type
        applies = {"checkpointing": checkpointing, "stage_3": self._stage == 3, "plain": not self.setup.fast_path}
        applies |= {offload: offloads(self._zero, offload) for offload in ("offload_param", "offload_optimizer")}
        time = 1 + FEWEST_TOKENS[device] / 4 / min(tokens, MOST_TOKENS[device], self._tokens_of_a_rank)
        for name in filter(applies.get, applies):
            time *= _TIME[name]
        return time * (_TIME_OF_COMPILED[device] if self.setup.compile is True else 1)

    @property
    def _zero(self) -> dict[str, object]:
        setup = self.survey.setup if self.setup.may_shard and self.survey.setup.zero == 3 else self.setup
        return dict(setup.deepspeed["zero_optimization"])

    @property
    def _stage(self) -> object:
        return self._zero["stage"]

    @property
    def _chunks_logits(self) -> bool:
        return self.survey.chunked_logits and self.setup.fast_path and self._stage != 3

    @property
    def _tokens_of_a_rank(self) -> int:
        return max(self.survey.longest_row, self.survey.step_tokens // self.setup.ranks)

    def _leaves_the_device(self, offload: str) -> bool:
        return self.survey.device_type == "cuda" and offloads(self._zero, offload)

    @property
    def _base(self) -> float:
        """With what the survey sees of the trained weights."""
        survey, ranks = self.survey, self.setup.ranks
        weights, trained = survey.frozen, survey.trained * _BYTES_OF_A_TRAINED_WEIGHT
        if self._shards_the_model:
            weights = max(survey.frozen, survey.trained)
            trained = 0 if self._leaves_the_device("offload_optimizer") else weights * BYTES_OF_OPTIMIZER_STATE // ranks
        if self._stage != 3:
            return weights * survey.weight_bytes + trained
        shard = 0 if self._leaves_the_device("offload_param") else weights / ranks
        gathered = survey.embedding_matrix + _GATHERED_BLOCKS * self._block
        return (shard + gathered) * survey.weight_bytes + trained

    @property
    def _block(self) -> float:
        survey = self.survey
        weights = max(survey.frozen, survey.trained * survey.trains_all)
        return (weights - survey.embedding_matrix) / max(survey.activation_memory.blocks, 1)

    @property
    def _shards_the_model(self) -> bool:
        return self.survey.trains_all and self._stage in (2, 3)

    @property
    def _optimizer(self) -> float:
        if self._shards_the_model:  # A whole gradient lives only until it is sent.
            return (self.survey.embedding_matrix + self._block) * (self.survey.weight_bytes + _BUCKET)
        if self._stage == 0:
            return self.survey.trained * (_GRADIENT_COPIES + _ADAM)
        shard = 0 if self._leaves_the_device("offload_optimizer") else (_ADAM + _PARTITION) / self.setup.ranks
        return self.survey.trained * (_GRADIENT_COPIES + _BUCKET + shard)

    @property
    def _activations(self) -> float:
        survey, (budget, checkpointing) = self.survey, self.sizes
        tokens = max(survey.longest_row, min(budget, self._tokens_of_a_rank))
        labels = tokens * min(1, survey.step_labels / survey.step_tokens)
        with_logits = min(labels, survey.chunk) if self._chunks_logits else labels
        in_blocks = survey.activation_memory._replace(logits=0).for_a_pass(tokens, checkpointing)
        return in_blocks + with_logits * survey.activation_memory.logits


class Forecast(Record):
    """In bytes, for one process."""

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
        available=round(survey.available),
        device=survey.device_type,
        micro_batch_tokens=estimate.sizes[0],
        activation_checkpointing=estimate.sizes[1],
    )


def _survey_on_paper(run: Run) -> MemorySurvey:
    from regraft.forward.losses import CHUNK
    from regraft.models.loading import text_blocks  # torch, which a flow must not import

    model, rows, gpus = skeleton(run.base), run.row_sizes, hardware.gpu_count()
    size = BYTES[hardware.resolve_precision(run.plan.precision)]
    blocks, table = text_blocks(model), model.get_input_embeddings().weight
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
    return MemorySurvey(
        device_type="cuda" if gpus else "cpu",
        setup=run.setup.model_copy(update={"deepspeed": {"zero_optimization": {"stage": 0}}}),
        in_use=in_use,
        free=(hardware.gpu_memory() if gpus else main_memory() / run.setup.ranks) - in_use,
        weight_bytes=size,
        frozen=frozen,
        trained=trained,
        trains_all=run.train_job.trains_all,
        embedding_matrix=table.numel(),
        activation_memory=ActivationMemory(max(activations, 1), logits, len(blocks), constant=size * adapted_experts),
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
