"""What the doctor's child processes do, besides a run's own jobs."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from regraft.doctor.trial import RandomModelJob
from regraft.errors import RegraftError
from regraft.training.distributed import World
from regraft.training.launch import TrainJob

_EOS = "<|endoftext|>"
# Heads as wide as real models', and grouped, so that the GPU picks the kernels that it will pick for those.
_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "max_position_embeddings": 512}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
# Large enough for NCCL to take the route that gradients take.
_NUMBERS_SUMMED = 2**22


def save_random_model(job: RandomModelJob) -> None:
    """A Qwen3 with one token for each byte."""
    symbols = [_EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_EOS).save_pretrained(job.out)
    config = transformers.AutoConfig.for_model("qwen3", vocab_size=len(symbols), eos_token_id=0, **_SHAPE, **_HEADS)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(job.out)


def sum_over_processes(job: TrainJob) -> None:
    world = World.join(job.setup.stall_minutes)
    numbers = torch.arange(_NUMBERS_SUMMED, device=world.device) % 1000
    total = world.sum_in_place(numbers.float() * (world.rank + 1))
    if not torch.equal(total, numbers.float() * sum(range(1, world.size + 1))):
        raise RegraftError(f"A sum over {world.size} processes came out wrong on process {world.rank}.")
