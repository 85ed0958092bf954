"""The peers, tuned: no activation checkpointing, a fused optimizer, no cuDNN attention, and the least padding.

Libraries are imported late, because Unsloth must come before the others.
"""

import importlib
import os
import random
import resource
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from typing import Any

from benchmarks.speed.trials import ALPHA, LR, RANK, Tick, Trial
from regraft.data.store import TokenStore
from regraft.data.tokenize import Example
from regraft.training.schedule import BatchOrder

_PADDED = {"padding_free": False}
_PADDING_FREE = {"padding_free": True}
_LIGER = {"use_liger_kernel": True}
_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
KERNELS = ("flash_attn", "xformers")
"""The peers use these on a GPU, if they are installed."""


@dataclass(frozen=True)
class Peer:
    needs: tuple[str, ...]
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def missing(self) -> list[str]:
        return [package for package in self.needs if not find_spec(package)]


PEERS = {
    "cpu": {
        "TRL, grouped by length": Peer(("trl",), _PADDED),
        "TRL, padding-free": Peer(("trl",), _PADDING_FREE),
    },
    "cuda": {
        "TRL + Liger, grouped by length": Peer(("trl", "liger_kernel"), _PADDED | _LIGER),
        "TRL + Liger, padding-free": Peer(("trl", "liger_kernel"), _PADDING_FREE | _LIGER),
        "Unsloth, grouped by length": Peer(("unsloth",), _PADDED),
        "Unsloth, padding-free": Peer(("unsloth",), _PADDING_FREE),
    },
}


def is_worth_running(job: Trial) -> bool:
    """Long rows go one at a time, so a trainer's padding-free mode would only repeat its other one.

    On a GPU without flash-attn, TRL's would score every pair of tokens in the batch.
    """
    peer = _peer_of(job)
    lacks_kernel = "liger_kernel" in peer.needs and not find_spec("flash_attn")
    return not (peer.settings["padding_free"] and (_are_long(job) or lacks_kernel))


def _peer_of(job: Trial) -> Peer:
    return PEERS["cuda" if job.on_gpu else "cpu"][job.trainer]


def train(job: Trial, on_step: Callable[[Tick], None]) -> None:
    peer = _peer_of(job)
    model, tokenizer = (_load_with_unsloth if "unsloth" in peer.needs else _load_with_peft)(job)
    import datasets
    import torch
    import trl

    torch.backends.cuda.enable_cudnn_sdp(False)
    batches = _batches(job, is_grouped=not peer.settings["padding_free"])
    rows = datasets.Dataset.from_list([asdict(row) for batch in batches for row in batch])
    rows._unsloth_truncated_to = _longest(job)  # Without this promise, Unsloth pads rows that come tokenised.
    settings = trl.SFTConfig(**_common_settings(job), **peer.settings)
    trainer = trl.SFTTrainer(model, args=settings, train_dataset=rows, processing_class=tokenizer)
    if getattr(trainer.data_collator, "padding_free", False) != peer.settings["padding_free"]:
        raise RuntimeError("the trainer changed its padding mode")
    trainer.add_callback(reporter(on_step, [sum(map(len, batch)) for batch in batches], job.on_gpu))
    trainer.train()


def _batches(job: Trial, is_grouped: bool) -> list[list[Example]]:
    """Those of regraft, or grouped by a full sort: on so few rows the trainer's own sampler would pad too much."""
    store = TokenStore(job.folder)
    order, steps = BatchOrder(store, 0, job.batch_size), map(job.batch_of, range(1, job.steps + 1))
    batches = [[store[position] for position in order.positions(step)] for step in steps]
    if not is_grouped or _are_long(job):
        return batches
    timed = sorted((row for batch in batches[job.warm_up :] for row in batch), key=len)
    grouped = [timed[start : start + job.batch_size] for start in range(0, len(timed), job.batch_size)]
    shuffled = random.Random(0).sample(grouped, len(grouped))
    return (shuffled if job.repeats else batches[: job.warm_up]) + shuffled


def _are_long(job: Trial) -> bool:
    return _longest(job) > 4096


def _longest(job: Trial) -> int:
    return int(TokenStore(job.folder).index["length"].max())


def _common_settings(job: Trial) -> dict[str, Any]:
    # Long rows go one at a time, which spares the peer all padding.
    together = 1 if _are_long(job) else job.batch_size
    return trainer_settings(job) | {
        "per_device_train_batch_size": together,
        "gradient_accumulation_steps": job.batch_size // together,
        "train_sampling_strategy": "sequential",
        "max_length": None,
        "dataset_kwargs": {"skip_prepare_dataset": True},
    }


def trainer_settings(job: Trial) -> dict[str, Any]:
    """For any trainer that is built on that of transformers."""
    return {
        "output_dir": str(job.folder / "peer"),
        "max_steps": job.steps,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": job.on_gpu,
        "use_cpu": not job.on_gpu,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def _load_with_peft(job: Trial) -> tuple[Any, Any]:
    import peft
    import transformers

    attention = "flash_attention_2" if job.on_gpu and find_spec("flash_attn") else "sdpa"
    model = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "base", attn_implementation=attention)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules=_TARGETS)
    return peft.get_peft_model(model, lora), transformers.AutoTokenizer.from_pretrained(job.folder / "base")


def _load_with_unsloth(job: Trial) -> tuple[Any, Any]:
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_COMPILE_LOCATION=str(job.folder / "unsloth_compiled"))
    fast = importlib.import_module("unsloth").FastLanguageModel
    unchecked = {"use_gradient_checkpointing": False}
    model, tokenizer = fast.from_pretrained(str(job.folder / "base"), _longest(job), load_in_4bit=False, **unchecked)
    return fast.get_peft_model(model, r=RANK, lora_alpha=ALPHA, target_modules=_TARGETS, **unchecked), tokenizer


def reporter(on_step: Callable[[Tick], None], tokens: list[int], on_gpu: bool) -> Any:
    import torch
    from transformers import TrainerCallback

    class Reporter(TrainerCallback):
        def on_log(self, _: Any, state: Any, *__: Any, logs: dict[str, float], **___: Any) -> None:
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            peak = torch.cuda.max_memory_allocated() if on_gpu else resident
            on_step(Tick(tokens=tokens[state.global_step - 1], loss=logs["loss"], peak_memory=peak))

    return Reporter()
