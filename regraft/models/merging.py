"""Merges an adapter into its base, then proves that the files on disk behave like the two together."""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING

import torch

from regraft.models import embeddings
from regraft.models.card import CARD, Card
from regraft.models.drift import compare, logits_of
from regraft.models.jobs import MERGE_REPORT, MergeJob
from regraft.models.loading import TORCH_DTYPES, Model, attach_whole_adapter, best_device, load_model
from regraft.models.tokenizer import load_tokenizer
from regraft.models.trained_rows import TRAINED_ROWS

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
    model = attach_whole_adapter(model, job.adapter, len(tokenizer), job.base.pin.source)
    expected = logits_of(model, rows)
    embeddings.separate_tables(model)
    merged = model.merge_and_unload().to(TORCH_DTYPES[job.dtype])
    if was_tied:
        embeddings.tie_if_equal(merged)
    _save(merged, tokenizer, job)
    return base_logits, expected


def _save(model: Model, tokenizer: Tokenizer, job: MergeJob) -> None:
    generation = model.generation_config
    if (job.adapter / CARD).is_file():
        generation.eos_token_id = Card.load(job.adapter / CARD).vocabulary.stop_ids
    for name in (CARD, TRAINED_ROWS):
        if (job.adapter / name).is_file():
            shutil.copyfile(job.adapter / name, job.out / name)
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
