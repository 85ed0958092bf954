"""Merges an adapter into its base, then proves that the files on disk behave like the two together."""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING

import torch
from peft import get_peft_model_state_dict
from safetensors import SafetensorError, safe_open

from regraft.errors import InputError, first_line
from regraft.models import embeddings
from regraft.models.card import CARD, Card
from regraft.models.drift import compare, logits_of
from regraft.models.jobs import ADAPTER_WEIGHTS, MERGE_REPORT, MergeJob
from regraft.models.loading import TORCH_DTYPES, Model, attach_adapter, best_device, load_model
from regraft.models.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

_SENTENCES = [
    "The parcel left the warehouse on Monday and should arrive within three working days.",
    "Question: what is 12 times 7?\nAnswer: 84",
    'def greet(name):\n    return {"message": "Hello, " + name}',
]


def merge_and_verify(job: MergeJob) -> None:
    trusted = job.base.trust_remote_code
    has_tokenizer = (job.adapter / "tokenizer_config.json").is_file()
    tokenizer = load_tokenizer(job.adapter if has_tokenizer else job.base.folder, trusted)
    rows = _probe_rows(job, tokenizer)
    base_logits, expected = _merge(job, tokenizer, rows)
    actual = logits_of(load_model(job.out, job.dtype, trusted, _device_for(job)), rows)
    rounded_base = base_logits if job.dtype == "fp32" else _rounded_base_logits(job, len(tokenizer), rows)
    compare(expected, actual, base_logits, rounded_base, job.dtype).save(job.out / MERGE_REPORT)


def _merge(job: MergeJob, tokenizer: Tokenizer, rows: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Writes the merged files. Returns the fp32 logits of the base, and of base + adapter before merging."""
    model = load_model(job.base.folder, "fp32", job.base.trust_remote_code)
    embeddings.grow_tables(model, len(tokenizer))
    base_logits, was_tied = logits_of(model, rows), embeddings.is_tied(model)
    model = _attach_whole(model, job, len(tokenizer))
    expected = logits_of(model, rows)
    embeddings.separate_tables(model)
    merged = model.merge_and_unload().to(TORCH_DTYPES[job.dtype])
    if was_tied:
        embeddings.tie_if_equal(merged)
    _save(merged, tokenizer, job)
    return base_logits, expected


def _attach_whole(model: Model, job: MergeJob, vocabulary_size: int) -> Model:
    """PEFT only warns about tensors that are missing or have no place, and the comparison could not notice them."""
    weights = job.adapter / ADAPTER_WEIGHTS
    try:
        with safe_open(weights, "pt") as file:
            stored = set(file.keys())
        model = attach_adapter(model, job.adapter, vocabulary_size)
    except SafetensorError as error:
        raise InputError(f"{weights} is damaged: {first_line(error)}. Restore it, or name a checkpoint.") from None
    except (RuntimeError, ValueError, KeyError) as error:
        raise _misfit(job, " ".join(str(error).split("\n\t")[:2])) from None
    needed = set(get_peft_model_state_dict(model, save_embedding_layers=False))
    unmatched = (needed - stored) | {name for name in stored - needed if "lora_" in name}
    if unmatched:
        raise _misfit(job, f"only one of them has {min(unmatched)}")
    return model


def _misfit(job: MergeJob, detail: str) -> InputError:
    return InputError(
        f"The adapter in {job.adapter} does not fit {job.base.pin.source}: {detail.rstrip('.')}. "
        "Use the base and the tokenizer that it was trained with."
    )


def _save(model: Model, tokenizer: Tokenizer, job: MergeJob) -> None:
    generation = model.generation_config
    if (job.adapter / CARD).is_file():
        generation.eos_token_id = Card.load(job.adapter / CARD).vocabulary.stop_ids
        shutil.copyfile(job.adapter / CARD, job.out / CARD)
    # Many published models set sampling values without do_sample. transformers loads that, but refuses to save it.
    model.generation_config = type(generation)()
    model.save_pretrained(job.out)
    generation._from_model_config = False
    generation.to_json_file(job.out / "generation_config.json")
    tokenizer.save_pretrained(job.out)


def _probe_rows(job: MergeJob, tokenizer: Tokenizer) -> list[list[int]]:
    rows = job.rows or [tokenizer.encode(sentence) for sentence in _SENTENCES]
    # The latest tokens may be absent from the rows, and they are where a merge goes wrong.
    latest_tokens = sorted(tokenizer.added_tokens_decoder)[-32:]
    return [row[: job.base.shape.max_positions] for row in [*rows, latest_tokens] if row]


def _rounded_base_logits(job: MergeJob, vocabulary_size: int, rows: list[list[int]]) -> torch.Tensor:
    model = load_model(job.base.folder, job.dtype, job.base.trust_remote_code, _device_for(job))
    embeddings.grow_tables(model, vocabulary_size)
    return logits_of(model, rows)


def _device_for(job: MergeJob) -> torch.device | None:
    """Half precision is slow on many CPUs, and fp32 weights may not fit the GPU."""
    return None if job.dtype == "fp32" else best_device()
