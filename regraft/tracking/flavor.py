"""The small files that make a folder of weights a model that MLflow serves: by transformers, or as an embedder.

`mlflow.transformers.save_model` writes the same, but first copies the weights, and refuses a tokenizer with code of
its own.
"""

import platform
import shutil
from importlib import metadata
from pathlib import Path

import yaml
from mlflow import pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec, llm

from regraft.data.serving_template import serving_template, text_around_column
from regraft.models.card import Card, PromptFormat, read_card
from regraft.models.tokenizer import has_chat_template, load_tokenizer
from regraft.records import read_json_object

WEIGHTS, TOKENIZER, MLMODEL = "model", "components/tokenizer", "MLmodel"

_TOKENIZER_FILES = ["config.json", "*token*", "vocab*", "merges.txt", "*.model", "*.jinja", "*.py"]
# As `regraft predict` answers, whatever the base's generation config says.
_GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 256}


def write_flavor(model: Path, out: Path, trust_remote_code: bool) -> None:
    card = read_card(model)
    embeds = bool(card and card.prompt_format.embedding)
    packages = ["mlflow", "transformers", "torch", *["sentence-transformers"] * embeds]
    versions = {name: metadata.version(name).partition("+")[0] for name in packages}
    out.mkdir(parents=True, exist_ok=True)
    (out / "requirements.txt").write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))
    environment = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
    (out / "python_env.yaml").write_text(yaml.safe_dump(environment | {"build_dependencies": ["pip"]}))
    if not embeds:
        _copy_tokenizer(model, card, out / TOKENIZER, trust_remote_code)
    (_describe_embedder() if embeds else _describe(model, card, versions["transformers"])).save(str(out / MLMODEL))


def _copy_tokenizer(model: Path, card: Card | None, out: Path, trust_remote_code: bool) -> None:
    out.mkdir(parents=True)
    for path in {path for pattern in _TOKENIZER_FILES for path in model.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, out / path.name)
    if card and card.prompt_format.task == "chat":
        template = serving_template(card.prompt_format, load_tokenizer(model, trust_remote_code))
        (out / "chat_template.jinja").write_text(str(template), encoding="utf-8")


def _describe_embedder() -> Model:
    """A request's texts are passages, unless it has "prompt_name": "query"."""
    task, role = {"task": "llm/v1/embeddings"}, ParamSchema([ParamSpec("prompt_name", "string", "document")])
    signature = ModelSignature(llm.EMBEDDING_MODEL_INPUT_SCHEMA, llm.EMBEDDING_MODEL_OUTPUT_SCHEMA, role)
    described = Model(signature=signature, metadata=task)
    pyfunc.add_to_model(
        described, "mlflow.sentence_transformers", WEIGHTS, python_env="python_env.yaml", model_config=task
    )
    return described


def _describe(model: Path, card: Card | None, transformers_version: str) -> Model:
    config, prompt_format = read_json_object(model / "config.json"), card.prompt_format if card else None
    is_chat = prompt_format.task == "chat" if prompt_format else has_chat_template(model)
    task = "llm/v1/chat" if is_chat else "llm/v1/completions"
    signature = (
        ModelSignature(llm.CHAT_MODEL_INPUT_SCHEMA, llm.CHAT_MODEL_OUTPUT_SCHEMA)
        if is_chat
        else ModelSignature(llm.COMPLETIONS_MODEL_INPUT_SCHEMA, llm.COMPLETIONS_MODEL_OUTPUT_SCHEMA)
    )
    described = Model(signature=signature, metadata={"task": task, **_prompt_template(prompt_format)})
    described.add_flavor(
        "transformers",
        transformers_version=transformers_version,
        task="text-generation",
        inference_task=task,
        instance_type="TextGenerationPipeline",
        pipeline_model_type=(config.get("architectures") or ["AutoModelForCausalLM"])[0],
        source_model_name=card.base.source if card else WEIGHTS,  # whose tokenizer reads a request's `stop`
        model_binary=WEIGHTS,
        components=["tokenizer"],
        tokenizer_type="AutoTokenizer",
    )
    settings = _GREEDY | {"add_special_tokens": not is_chat}  # A chat template writes its own BOS.
    pyfunc.add_to_model(described, "mlflow.transformers", python_env="python_env.yaml", model_config=settings)
    return described


def _prompt_template(prompt_format: PromptFormat | None) -> dict[str, str]:
    """MLflow can fill one column into a completion's prompt."""
    parts = text_around_column(prompt_format) if prompt_format and prompt_format.task == "completion" else None
    escaped = (part.replace("{", "{{").replace("}", "}}") for part in parts or ())
    return {"prompt_template": "{prompt}".join(escaped)} if parts else {}
