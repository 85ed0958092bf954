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

from regraft.data.templates import Template
from regraft.models.card import PromptFormat
from regraft.records import read_json_object

WEIGHTS, TOKENIZER, MLMODEL = "model", "components/tokenizer", "MLmodel"

_TOKENIZER_FILES = ["config.json", "*token*", "vocab*", "merges.txt", "*.model", "*.jinja", "*.py"]
_SLOT = "\0"


def write_flavor(model: Path, prompt_format: PromptFormat | None, out: Path) -> None:
    (out / TOKENIZER).mkdir(parents=True)
    for path in {path for pattern in _TOKENIZER_FILES for path in model.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, out / TOKENIZER / path.name)
    versions = {name: metadata.version(name).partition("+")[0] for name in ("mlflow", "transformers", "torch")}
    (out / "requirements.txt").write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))
    environment = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
    (out / "python_env.yaml").write_text(yaml.safe_dump(environment | {"build_dependencies": ["pip"]}))
    _describe(model, prompt_format, versions["transformers"]).save(str(out / MLMODEL))


def _describe(model: Path, prompt_format: PromptFormat | None, transformers_version: str) -> Model:
    config = read_json_object(model / "config.json")
    is_chat = prompt_format.task == "chat" if prompt_format else _has_chat_template(model)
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
        source_model_name=WEIGHTS,
        model_binary=WEIGHTS,
        components=["tokenizer"],
        tokenizer_type="AutoTokenizer",
    )
    pyfunc.add_to_model(
        described, "mlflow.transformers", python_env="python_env.yaml", model_config={"do_sample": False}
    )
    return described


def _prompt_template(prompt_format: PromptFormat | None) -> dict[str, str]:
    """MLflow can fill one column into a completion's prompt."""
    if not (prompt_format and prompt_format.task == "completion" and prompt_format.prompt):
        return {}
    template = Template(prompt_format.prompt, "data.prompt")
    if len(template.columns) != 1:
        return {}
    text = template.render({template.columns[0]: _SLOT})
    return {"prompt_template": text.replace("{", "{{").replace("}", "}}").replace(_SLOT, "{prompt}")}


def _has_chat_template(model: Path) -> bool:
    settings = model / "tokenizer_config.json"
    return (model / "chat_template.jinja").is_file() or (
        settings.is_file() and bool(read_json_object(settings).get("chat_template"))
    )
