"""What engine settings should cost in memory and in time, from one survey of the loaded model."""

from dataclasses import dataclass
from functools import cached_property

from regraft.training.deepspeed_config import offloads
from regraft.training.measures import Survey
from regraft.training.setup import Setup
from regraft.training.sizing import FEWEST_TOKENS, MOST_TOKENS, choose_sizes

# Bytes for each trained weight that a step adds to what the survey saw. Frozen weights have none of these.
_GRADIENT_COPIES, _ADAM, _PARTITION, _BUCKET = 12, 8, 4, 4
_GATHERED_BLOCKS = 2
# What oneDNN keeps for each shape of product, and the allocator for reuse, after the survey: fitted to SmolLM2-135M.
_LIBRARY_CACHES = {"cpu": 2**26, "cuda": 0}
# Only to order the trials. Each is a guess at how much longer a step takes.
_TIME = {"checkpointing": 1.35, "stage_3": 1.2, "offload_param": 2.0, "offload_optimizer": 1.05, "plain": 1.5}
_TIME_OF_COMPILED = {"cpu": 1.01, "cuda": 0.8}


@dataclass(frozen=True)
class Estimate:
    survey: Survey
    setup: Setup

    @cached_property
    def sizes(self) -> tuple[int, bool]:
        """The tokens in a micro-batch and whether to checkpoint, as the ranks will settle what is "auto"."""
        survey = self.survey
        appetite = survey.appetite._replace(logits=0) if self._chunks_logits else survey.appetite
        return choose_sizes(self.setup, appetite, survey.free, survey.longest_row, survey.device_type)

    @cached_property
    def memory(self) -> int:
        """The peak on one device, in bytes."""
        besides_the_base = self.survey.in_use - Estimate(self.survey, self.survey.setup)._base
        caches = _LIBRARY_CACHES[self.survey.device_type]
        return round(besides_the_base + self._base + self._optimizer + self._activations + caches)

    @property
    def share_of_room(self) -> float:
        return self.memory / self.survey.room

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
        settled = self.survey.setup if self.setup.may_shard and self.survey.setup.zero == 3 else self.setup
        return dict(settled.deepspeed["zero_optimization"])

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
        survey = self.survey
        if self._stage != 3:
            return survey.frozen * survey.weight_bytes
        shard = 0 if self._leaves_the_device("offload_param") else survey.frozen / self.setup.ranks
        gathered = survey.table + _GATHERED_BLOCKS * (survey.frozen - survey.table) / max(survey.appetite.blocks, 1)
        return (shard + gathered) * survey.weight_bytes

    @property
    def _optimizer(self) -> float:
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
        in_blocks = survey.appetite._replace(logits=0).for_a_pass(tokens, checkpointing)
        return in_blocks + with_logits * survey.appetite.logits
