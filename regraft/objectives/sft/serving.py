"""A language model's files: the merged folder, its MLflow flavor, and an export for an inference server."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.data.chat import with_fixed_date
from regraft.data.codec import TextCodec
from regraft.data.rows import Template
from regraft.images.marks import PLACEHOLDER
from regraft.merge.jobs import MergeJob
from regraft.models.metadata import METADATA_FILE, TOKENIZATION, ModelMetadata, PromptFormat, read_metadata
from regraft.models.tokenizer import declared_stop_ids, has_chat_template, has_tokenizer, load_tokenizer
from regraft.records import read_json_object
from regraft.registry.versions import MLMODEL, TOKENIZER, WEIGHTS, installed_version, write_environment

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

_TOKENIZER_FILES = ["config.json", "*token*", "vocab*", "merges.txt", "*.model", "*.jinja", "*.py"]
# As `regraft predict` answers, whatever the base's generation config says.
_GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 256}
_SLOT = "\0"


def save_merged(model: Any, tokenizer: Tokenizer, job: MergeJob) -> None:
    from regraft.merge.merging import save_weights

    generation = model.generation_config
    if (job.adapter / METADATA_FILE).is_file():
        generation.eos_token_id = ModelMetadata.load(job.adapter / METADATA_FILE).vocabulary.stop_ids
    elif has_tokenizer(job.adapter):  # A trainer that brings a chat template changes the token that ends an answer.
        generation.eos_token_id = list(dict.fromkeys([tokenizer.eos_token_id, *declared_stop_ids(job.base.folder)]))
    # Many published models set sampling values without do_sample. transformers loads that, but refuses to save it.
    model.generation_config = type(generation)()
    save_weights(model, job.out)
    generation._from_model_config = False
    generation.to_json_file(job.out / "generation_config.json")
    tokenizer.save_pretrained(job.out)


def prepare_export(metadata: ModelMetadata, source: Path, out: Path, trust_remote_code: bool) -> None:
    tokenizer = load_tokenizer(source, trust_remote_code)
    if template := serving_template(metadata.prompt_format, tokenizer, metadata.tokenization):
        (out / "chat_template.jinja").write_text(template, encoding="utf-8")
    if metadata.prompt_format.task == "chat":  # regraft applies the format itself, and must not get it twice.
        own = {"chat_template": metadata.prompt_format.chat_template or tokenizer.get_chat_template()}
        metadata.model_copy(update={"prompt_format": metadata.prompt_format.model_copy(update=own)}).save(
            out / METADATA_FILE
        )


def write_mlflow_flavor(model: Path, out: Path, trust_remote_code: bool) -> None:
    metadata = read_metadata(model)
    write_environment(out)
    copy_tokenizer(model, out / TOKENIZER)
    if metadata and metadata.prompt_format.task == "chat":
        template = serving_template(metadata.prompt_format, load_tokenizer(model, trust_remote_code))
        (out / TOKENIZER / "chat_template.jinja").write_text(str(template), encoding="utf-8")
    _describe(model, metadata, trust_remote_code).save(str(out / MLMODEL))


def copy_tokenizer(model: Path, out: Path) -> None:
    out.mkdir(parents=True)
    for path in {path for pattern in _TOKENIZER_FILES for path in model.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, out / path.name)


def _describe(model: Path, metadata: ModelMetadata | None, trust_remote_code: bool) -> Any:
    from mlflow.models import Model, ModelSignature
    from mlflow.types import llm

    prompt_format = metadata.prompt_format if metadata else None
    is_chat = prompt_format.task == "chat" if prompt_format else has_chat_template(model)
    task = "llm/v1/chat" if is_chat else "llm/v1/completions"
    signature = (
        ModelSignature(llm.CHAT_MODEL_INPUT_SCHEMA, llm.CHAT_MODEL_OUTPUT_SCHEMA)
        if is_chat
        else ModelSignature(llm.COMPLETIONS_MODEL_INPUT_SCHEMA, llm.COMPLETIONS_MODEL_OUTPUT_SCHEMA)
    )
    described = Model(signature=signature, metadata={"task": task, **_prompt_template(prompt_format)})
    writes_its_bos = is_chat or (metadata and _prompt_spells_bos(metadata, model, trust_remote_code))
    kind = {"task": "text-generation", "inference_task": task, "instance_type": "TextGenerationPipeline"}
    add_pipeline(described, model, _GREEDY | {"add_special_tokens": not writes_its_bos}, **kind)
    return described


def add_pipeline(described: Any, model: Path, settings: dict[str, Any], **kind: str) -> None:
    """Has MLflow serve the folder by a pipeline of transformers, which is called with `settings`."""
    from mlflow import pyfunc

    config, metadata = read_json_object(model / "config.json"), read_metadata(model)
    described.add_flavor(
        "transformers",
        transformers_version=installed_version("transformers"),
        pipeline_model_type=(config.get("architectures") or ["AutoModelForCausalLM"])[0],
        source_model_name=metadata.base.source if metadata else WEIGHTS,  # whose tokenizer reads a request's `stop`
        model_binary=WEIGHTS,
        components=["tokenizer"],
        tokenizer_type="AutoTokenizer",
        **kind,
    )
    pyfunc.add_to_model(described, "mlflow.transformers", python_env="python_env.yaml", model_config=settings)


def _prompt_spells_bos(metadata: ModelMetadata, model: Path, trust_remote_code: bool) -> bool:
    before = (text_around_column(metadata.prompt_format) or [""])[0]
    if not before or metadata.tokenization == 1:
        return False
    codec = TextCodec(load_tokenizer(model, trust_remote_code))
    return bool(codec.start_ids) and codec.encode_start(before) == codec.encode(before)


def _prompt_template(prompt_format: PromptFormat | None) -> dict[str, str]:
    """MLflow can fill one column into a completion's prompt."""
    parts = text_around_column(prompt_format) if prompt_format and prompt_format.task == "completion" else None
    escaped = (part.replace("{", "{{").replace("}", "}}") for part in parts or ())
    return {"prompt_template": "{prompt}".join(escaped)} if parts else {}


def serving_template(prompt_format: PromptFormat, tokenizer: Tokenizer, tokenization: int = TOKENIZATION) -> str | None:
    """It takes the last message as `regraft predict` takes a text. None for a model of documents."""
    if prompt_format.task == "text":
        return None
    question = " + messages[-1]['content'] + ".join(map(_literal, text_around_column(prompt_format) or ["", ""]))
    if prompt_format.task == "completion":
        start = _start_text(TextCodec(tokenizer))
        is_spelt = f"({question}).startswith({_literal(start.strip())})" if start and tokenization > 1 else "false"
        return f"{{{{- ('' if {is_spelt} else {_literal(start)}) + {question} -}}}}"
    arguments = prompt_format.chat_template_args.items()
    rules = [_rule(f"{name} is not defined", name, repr(value)) for name, value in arguments if name.isidentifier()]
    if prompt_format.prompt:
        content = _question_in_parts(prompt_format) if prompt_format.vision else question
        asked = f"messages[:-1] + [{{'role': 'user', 'content': {content}}}]"
        rules.append(_rule("messages[-1]['role'] == 'user'", "messages", asked))
    if prompt_format.system:
        prompted = f"[{{'role': 'system', 'content': {_literal(prompt_format.system)}}}] + messages"
        rules.append(_rule("messages[0]['role'] != 'system'", "messages", prompted))
    return "".join(rules) + with_fixed_date(prompt_format.chat_template or tokenizer.get_chat_template())


def _question_in_parts(prompt_format: PromptFormat) -> str:
    """The last message, as a string or as parts, with its images where training had them."""
    given = "messages[-1]['content']"
    parts = f"([{{'type': 'text', 'text': {given}}}] if {given} is string else {given})"
    asked = f"({parts} | selectattr('type', 'eq', 'text') | map(attribute='text') | join)"
    source = _SLOT.join(text_around_column(prompt_format) or ["", ""])
    before, _, after = source.partition(PLACEHOLDER) if PLACEHOLDER in source else ("", "", source)
    texts = (
        f" + {asked} + ".join(map(_literal, own.replace(PLACEHOLDER, "").split(_SLOT))) if own else ""
        for own in (before, after)
    )
    first, last = (f"[{{'type': 'text', 'text': {text}}}]" if text else "[]" for text in texts)
    return f"{first} + ({parts} | rejectattr('type', 'eq', 'text') | list) + {last}"


def text_around_column(prompt_format: PromptFormat) -> list[str] | None:
    """The fixed parts of a prompt that has one column. With several, the client has to write the whole prompt."""
    template = Template(prompt_format.prompt or "", "data.prompt")
    return template.render({template.columns[0]: _SLOT}).split(_SLOT) if len(template.columns) == 1 else None


def _start_text(codec: TextCodec) -> str:
    """A template writes its own BOS, behind which SentencePiece leaves out the space that starts a text."""
    start = codec.decode(codec.start_ids)
    return start if codec.encode(f"{start}a") == codec.start_ids + codec.encode("a") else f"{start} "


def _rule(condition: str, name: str, value: str) -> str:
    # An expression ends the rule, since a block would swallow the white space with which the template may begin.
    return f"{{% if {condition} %}}{{% set {name} = {value} %}}{{% endif %}}{{{{ '' }}}}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
