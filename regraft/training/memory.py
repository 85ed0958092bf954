"""Chooses the micro-batch and activation checkpointing from free memory, and smaller ones when it runs out."""

from typing import NamedTuple

from regraft.training.engine_setup import EngineSettings, EngineSetup

# Larger micro-batches are no faster.
MOST_TOKENS = {"cpu": 1024, "cuda": 8192}
# Below this, matrix products lose more than recomputing the activations costs.
FEWEST_TOKENS = {"cpu": 128, "cuda": 1024}
# The rest is for the backward pass's own tensors, a chunk of logits, and fragmentation.
_USABLE_SHARE = 0.7
# With checkpointing, activations fit in the rest.
MOST_MEMORY_FOR_THE_BASE = 0.85
# For each weight that DeepSpeed trains: its fp32 copy, its gradient and Adam's two moments.
BYTES_OF_OPTIMIZER_STATE = 16
# Logits, their log-softmax and its gradient, in fp32.
BYTES_PER_LOGIT = 12


class ActivationMemory(NamedTuple):
    """In bytes."""

    activations: float
    logits: float
    """Both for each token."""
    blocks: int
    constant: float = 0
    """What a pass keeps however few its tokens are."""

    def for_a_pass(self, tokens: float, checkpointing: bool) -> float:
        """With checkpointing, each block keeps its input, about a sixteenth, and one block is worked on."""
        at_work = min(1, 2 / max(self.blocks, 1)) if checkpointing else 1
        kept = min(1, 1 / 16 + at_work)
        return self.constant * at_work + tokens * (self.activations * kept + self.logits)


def choose_sizes(
    setup: EngineSetup, activation_memory: ActivationMemory, free: float, longest_row: int, device_type: str
) -> tuple[int, bool]:
    """The tokens in a micro-batch, and whether to checkpoint."""
    tokens, checkpointing, usable = setup.micro_batch_tokens, setup.activation_checkpointing, free * _USABLE_SHARE
    if checkpointing == "auto":
        needed = max(longest_row, FEWEST_TOKENS[device_type] if tokens == "auto" else tokens)
        checkpointing = activation_memory.for_a_pass(needed, checkpointing=False) > usable
    if tokens == "auto":
        tokens = min(MOST_TOKENS[device_type], fitting_tokens(activation_memory, free, checkpointing))
    return tokens, checkpointing


def fitting_tokens(activation_memory: ActivationMemory, free: float, checkpointing: bool) -> int:
    """A power of two, so that a little more or less free memory does not change the rounding of a resumed run."""
    usable = free * _USABLE_SHARE - activation_memory.for_a_pass(0, checkpointing)
    fitting = max(1, int(usable / activation_memory._replace(constant=0).for_a_pass(1, checkpointing)))
    return 1 << (fitting.bit_length() - 1)


def reduce_memory(
    setup: EngineSetup, used: EngineSettings | None, longest_row: int, batch_size: int
) -> tuple[EngineSetup, str] | None:
    """The next settings to try after memory ran out, and what changed. `used` is None if no step was reached."""
    tokens = min(used.micro_batch_tokens or 0, longest_row * batch_size) if used else 0
    checkpointing = used.activation_checkpointing if used else setup.activation_checkpointing is True
    if tokens > longest_row and (checkpointing or tokens // 2 >= FEWEST_TOKENS["cuda"]):
        smaller = {"micro_batch_tokens": tokens // 2, "activation_checkpointing": checkpointing}
        return setup.model_copy(update=smaller), f"micro-batches of {tokens // 2:,} tokens"
    if not checkpointing:
        saving = {"micro_batch_tokens": tokens or setup.micro_batch_tokens, "activation_checkpointing": True}
        return setup.model_copy(update=saving), "activation checkpointing"
    if setup.may_shard and setup.ranks > 1 and not (used and used.zero == 3):
        return setup.sharded(offload=False), "ZeRO stage 3"
    return None
