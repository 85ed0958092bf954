"""Merges an adapter into its base, then proves that the files on disk behave like the two together.

One block is in memory at a time, beside the embedding matrices.
"""

from __future__ import annotations

import logging
import shutil
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from regraft.errors import InputError
from regraft.images.processors import ImageProcessor, find_processor
from regraft.images.trial import trial_image
from regraft.lora.apply_adapter import attach_whole_adapter, warn_of_tokens_without_rows
from regraft.lora.files import read_settings, tensor_shapes
from regraft.merge.check import Pass, Probe, compare, run_probe
from regraft.merge.jobs import MERGE_REPORT, MergeJob
from regraft.models.base import LM_HEAD, TRAINED_ROWS, skeleton
from regraft.models.embedding_matrices import grow_embeddings, is_tied, tie_if_equal, untie_embeddings
from regraft.models.loading import TORCH_DTYPES, MappedModel, Model, best_device, find_blocks, kept_in_fp32, text_blocks
from regraft.models.metadata import METADATA_FILE, read_metadata
from regraft.models.multimodal import copy_processor, towers
from regraft.models.quantization import round_block
from regraft.models.tokenizer import load_tokenizer, tokenizer_folder
from regraft.objectives.registry import all_objectives
from regraft.system.hardware import Dtype

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_SHARD_BYTES = 2 * 10**9
_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")
_SENTENCES = [
    "The parcel left the warehouse on Monday and should arrive within three working days.",
    "Question: what is 12 times 7?\nAnswer: 84",
    'def greet(name):\n    return {"message": "Hello, " + name}',
]


def merge_and_verify(job: MergeJob) -> None:
    trusted = job.base.trust_remote_code
    tokenizer = load_tokenizer(tokenizer_folder(job.adapter, job.base.folder), trusted)
    processor = _image_processor(job)
    image = processor and processor.fitted(trial_image())
    probe = Probe(_probe_rows(job, tokenizer), sorted(tokenizer.added_tokens_decoder), _with_an_image(processor, image))
    base, expected = _merge(job, tokenizer, probe)
    of_the_files = probe
    if processor:
        processor.save_settings(job.out)
        of_the_files = probe._replace(with_an_image=_with_an_image(find_processor(job.out, None, trusted), image))
    actual = _streamed(
        job, MappedModel(job.out, job.dtype, trusted, job.out.parent, job.base.head), of_the_files, expected
    )
    is_exact = job.dtype == "fp32"
    rounded_base = base if is_exact else _streamed(job, _open_base(job, job.dtype, len(tokenizer)), probe, base)
    report = compare(expected, actual, base, rounded_base, job.dtype)
    report.model_copy(update={"compared": job.base.head.output, "with_an_image": bool(processor) or None}).save(
        job.out / MERGE_REPORT
    )


def _image_processor(job: MergeJob) -> ImageProcessor | None:
    """For an adapter that was trained on images, or another tool's that changes the image encoder or the projector."""
    if job.base.head != LM_HEAD:
        return None
    metadata = read_metadata(job.adapter)
    chosen = metadata.prompt_format.vision if metadata else None
    processor = find_processor(job.base.folder, chosen, job.base.trust_remote_code)
    if metadata or not processor:
        return processor if chosen else None
    others, names = towers(skeleton(job.base)), tensor_shapes(job.adapter)
    if not any(f".{tower}." in name for tower in others for name in names):
        return None
    try:
        if processor.token_id not in processor.own_inputs(processor.placeholder, [trial_image()])["input_ids"]:
            raise InputError("The base's tokenizer lacks its token for an image.")
    except InputError as error:  # Merging needs none, and whoever trained it may keep theirs elsewhere.
        log.warning("The merge is verified on text only. %s", error)
        return None
    return processor


def _with_an_image(processor: ImageProcessor | None, image: Any) -> dict[str, Any] | None:
    return processor.own_inputs(processor.framed_placeholder + _SENTENCES[0], [image]) if processor else None


def _merge(job: MergeJob, tokenizer: Tokenizer, probe: Probe) -> tuple[Pass, Pass]:
    """Writes the merged files. Returns the fp32 passes of the base, and of base + adapter before merging."""
    mapped = _open_base(job, "fp32", len(tokenizer))
    with mapped.streaming():
        base, was_tied = run_probe(mapped.model, probe), is_tied(mapped.model)
        if _rewrites_base(job):
            mapped.fetch(mapped.model.parameters())
        model = attach_whole_adapter(mapped.model, job.adapter, len(tokenizer), job.base.pin.source)
        expected = run_probe(model, probe)
    untie_embeddings(model)
    dtype = TORCH_DTYPES[job.dtype]
    unrounded = kept_in_fp32(mapped.model, dtype)
    for block in find_blocks(mapped.model):
        _merge_block(mapped, block, dtype, unrounded)
    with warnings.catch_warnings(action="ignore"):  # that the blocks are merged already
        merged = model.merge_and_unload()
    _round(merged, dtype)
    if was_tied:
        tie_if_equal(merged)
    _save(merged, tokenizer, job)
    return base, expected


def _round(model: Model, dtype: torch.dtype) -> None:
    """A router's bias decides near-ties. Servers keep it in fp32, also in models for which transformers does not."""
    biases = {tensor for name, tensor in model.state_dict(keep_vars=True).items() if name.endswith(_ROUTER_BIASES)}
    for tensor in {*model.parameters(), *model.buffers()} - kept_in_fp32(model, dtype) - biases:
        tensor.data = tensor.data.to(dtype if tensor.is_floating_point() else None)


def _open_base(job: MergeJob, dtype: Dtype, vocabulary_size: int) -> MappedModel:
    """With the values that the adapter was trained on."""
    mapped = MappedModel.of(job.base, dtype, job.out.parent)
    mapped.fetch_all_but_blocks()
    warn_of_tokens_without_rows(mapped.model, job.adapter, vocabulary_size)
    grow_embeddings(mapped.model, vocabulary_size)
    metadata = read_metadata(job.adapter)
    for block in text_blocks(mapped.model) if metadata and metadata.quantization else []:
        for weight in round_block(block, best_device()):
            weight.data = mapped.spill(weight.data.to(TORCH_DTYPES[dtype]))
    return mapped


def _rewrites_base(job: MergeJob) -> bool:
    """Then PEFT needs the whole base in fp32: it copies layers from it, or subtracts the adapter's start from it."""
    config = read_settings(job.adapter)
    copied = set(config.get("modules_to_save") or ()) - {job.base.head.new_layer}
    return bool(copied) or config.get("init_lora_weights", True) not in (True, False, "gaussian")


def _merge_block(mapped: MappedModel, block: torch.nn.Module, dtype: torch.dtype, unrounded: set[torch.Tensor]) -> None:
    mapped.fetch(block.parameters())
    for layer in block.modules():
        if isinstance(layer, BaseTunerLayer):
            layer.merge()
    for name, weight in block.named_parameters():
        if weight.ndim > 1 and weight.is_floating_point() and "lora_" not in name:
            weight.data = mapped.spill(weight.data if weight in unrounded else weight.data.to(dtype))


def _save(model: Model, tokenizer: Tokenizer, job: MergeJob) -> None:
    for name in (METADATA_FILE, TRAINED_ROWS):
        if (job.adapter / name).is_file():
            shutil.copyfile(job.adapter / name, job.out / name)
    copy_processor(job.base.folder, job.out)
    metadata, fitting = read_metadata(job.adapter), (one for one in all_objectives() if one.head == job.base.head)
    (metadata.objective if metadata else next(fitting)).save_merged(model, tokenizer, job)


def save_weights(model: Model, out: Path) -> None:
    # Told that the weights are on disk, transformers splits stacked experts for one shard at a time.
    model.hf_device_map = {"": "disk"}
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(out, max_shard_size=_SHARD_BYTES)


def _probe_rows(job: MergeJob, tokenizer: Tokenizer) -> list[list[int]]:
    rows = job.rows or [tokenizer.encode(sentence) for sentence in _SENTENCES]
    return [row[: job.base.shape.max_positions] for row in rows if row]


def _streamed(job: MergeJob, mapped: MappedModel, probe: Probe, routed_as: Pass) -> Pass:
    # Half precision is slow on many CPUs. fp32 stays there, so that it rounds as the expected logits did.
    with mapped.streaming(None if job.dtype == "fp32" else best_device()):
        return run_probe(mapped.model, probe, routed_as)
