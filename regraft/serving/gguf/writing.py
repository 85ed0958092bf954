"""The child process that writes a GGUF file and its Modelfile, and tries the file where llama.cpp is installed."""

import logging
import math
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import transformers
from gguf import GGMLQuantizationType

from regraft.data.codec import TextCodec
from regraft.errors import InputError, RegraftError
from regraft.inference.loading import LoadedModel
from regraft.serving.gguf.job import CHECKOUT, CONVERTER, OWN_TYPES, GgufJob, NotWritableError, find_converter
from regraft.serving.gguf.modelfile import MODELFILE, first_prompt, modelfile
from regraft.serving.gguf.scoring import try_file
from regraft.serving.gguf.vocabulary import describe_special_tokens, describe_vocabulary
from regraft.serving.gguf.weights import Family, Weight
from regraft.system.jobs import ProgressEvent
from regraft.system.spawn import spawn

log = logging.getLogger(__name__)


def write(job: GgufJob) -> Iterator[ProgressEvent]:
    loaded = LoadedModel(job.eval_model)
    encoder = loaded.encoder_up_to(loaded.prompt_format, 2**62)
    bos, stop_ids = _bos_in_prompts(loaded, encoder.codec), loaded.stop_ids(encoder)
    written: str | None = job.type if job.type in OWN_TYPES else None
    try:
        yield from _write_file(job, loaded, written, bos, stop_ids)
    except NotWritableError as unknown:
        _convert(job, written := written if written not in ("q4_0", "q5_0") else None, unknown)
    if job.type and job.type != written:
        _quantize(job.file, job.type)
    start, stops = encoder.codec.decode([] if bos is None else [bos]), [encoder.codec.decode([one]) for one in stop_ids]
    job.file.with_name(MODELFILE).write_text(modelfile(job.file.name, loaded.tokenizer, start, stops), encoding="utf-8")
    try:
        yield from try_file(job, loaded) if job.scores else ()
    except RegraftError as error:
        log.warning("The file is written, but llama.cpp could not run it here. %s", error)


def _bos_in_prompts(loaded: LoadedModel, codec: TextCodec) -> int | None:
    """A tokenizer may have one that the chat template does not write, and the other way round."""
    tokenizer = loaded.tokenizer
    start = codec.encode(first_prompt(tokenizer))[:1] if tokenizer.chat_template else codec.start_ids
    return start[0] if start and start == codec.start_ids else None


def _write_file(
    job: GgufJob, loaded: LoadedModel, type_name: str | None, bos: int | None, stop_ids: list[int]
) -> Iterator[ProgressEvent]:
    model = job.eval_model
    family = Family(transformers.AutoConfig.from_pretrained(model.folder, trust_remote_code=model.trust_remote_code))
    weights, writer = list(family.weights(model.folder)), gguf.GGUFWriter(job.file, family.architecture.name.lower())
    wanted = (type_name or max(weights, key=lambda weight: math.prod(weight.shape)).dtype).upper()
    writer.add_name(job.file.stem)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if wanted == "F32" else f"MOSTLY_{wanted}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_sampling_temp(0.0)
    family.describe(writer)
    describe_vocabulary(writer, loaded.tokenizer, family.config.vocab_size)
    describe_special_tokens(writer, loaded.tokenizer, bos, stop_ids)
    if loaded.tokenizer.chat_template:
        writer.add_chat_template(loaded.tokenizer.get_chat_template())
    yield from _write_tensors(writer, [(weight, _type_for(weight, GGMLQuantizationType[wanted])) for weight in weights])


def _type_for(weight: Weight, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(weight.shape) == 1:
        return GGMLQuantizationType.F32
    return GGMLQuantizationType.F16 if weight.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _write_tensors(
    writer: gguf.GGUFWriter, weights: list[tuple[Weight, GGMLQuantizationType]]
) -> Iterator[ProgressEvent]:
    """One at a time, so that a model of any size fits in memory."""
    for weight, kind in weights:
        size = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, kind))
        writer.add_tensor_info(weight.name, weight.shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, (weight, kind) in enumerate(weights, 1):
        writer.write_tensor_data(gguf.quantize(weight.read().numpy(), kind))
        yield ProgressEvent(done=done, total=len(weights), note="tensors")
    writer.close()


def _convert(job: GgufJob, type_name: str | None, unknown: NotWritableError) -> None:
    if not (converter := find_converter()):
        raise InputError(
            f"regraft cannot write {unknown} as GGUF. It knows the Llama, Qwen, Mistral and Gemma families; for "
            f"others, set {CHECKOUT} to a clone of llama.cpp, which has {CONVERTER}."
        )
    log.info("regraft does not know %s, so %s converts the model.", unknown, converter)
    _run(sys.executable, converter, job.eval_model.folder, "--outfile", job.file, "--outtype", type_name or "auto")


def _quantize(file: Path, type_name: str) -> None:
    if not (program := shutil.which("llama-quantize")):
        raise InputError(f"For this model, --quantize {type_name} needs llama-quantize. Install it, or use q8_0.")
    whole = file.rename(file.with_suffix(".whole"))
    _run(program, whole, file, type_name.upper())
    whole.unlink()


def _run(*command: object) -> None:
    process = spawn(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    last_lines = " ".join(process.communicate()[0].strip().splitlines()[-2:])
    if process.returncode:
        raise RegraftError(f"llama.cpp could not convert the model: {last_lines}. Try a later release of it.")
