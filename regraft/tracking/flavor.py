"""The small files that make a folder of weights a model of MLflow's transformers flavor.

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
from mlflow.types import llm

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
    (out / TOKENIZER).mkdir(parents=True)
    for path in {path for pattern in _TOKENIZER_FILES for path in model.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, out / TOKENIZER / path.name)
    if card and card.prompt_format.task == "chat":
        template = serving_template(card.prompt_format, load_tokenizer(model, trust_remote_code))
        (out / TOKENIZER / "chat_template.jinja").write_text(str(template), encoding="utf-8")
    versions = {name: metadata.version(name).partition("+")[0] for name in ("mlflow", "transformers", "torch")}
    (out / "requirements.txt").write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))
    environment = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
    (out / "python_env.yaml").write_text(yaml.safe_dump(environment | {"build_dependencies": ["pip"]}))
    _describe(model, card, versions["transformers"]).save(str(out / MLMODEL))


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
