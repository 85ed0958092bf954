"""An embedder's files: the merged folder and its MLflow flavor."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.data.embedding.formats import embedding_format_of
from regraft.models.base import read_shape
from regraft.models.card import PromptFormat
from regraft.models.framing import save_format
from regraft.models.jobs import MergeJob
from regraft.models.sentence_files import read_sentence_files, write_sentence_files
from regraft.models.tokenizer import load_tokenizer
from regraft.tracking.flavor import MLMODEL, WEIGHTS, write_environment

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer


def save_merged(model: Any, tokenizer: Tokenizer, job: MergeJob) -> None:
    from regraft.models.merging import save_weights

    save_weights(model, job.out)
    width = model.config.get_text_config().hidden_size
    if embedding := embedding_format_of(job.adapter):
        save_format(embedding, tokenizer, width, job.out, job.base.trust_remote_code)
        return
    tokenizer.save_pretrained(job.out)
    if bases_own := read_sentence_files(job.base.folder):
        write_sentence_files(bases_own, width, uses_template=False, out=job.out)


def save_stated_format(prompt_format: PromptFormat, model: Path, trust_remote_code: bool) -> None:
    assert prompt_format.embedding
    width = read_shape(model, str(model), trust_remote_code).hidden_size or 0
    save_format(prompt_format.embedding, load_tokenizer(model, trust_remote_code), width, model, trust_remote_code)


def write_mlflow_flavor(model: Path, out: Path, trust_remote_code: bool) -> None:
    write_environment(out, "sentence-transformers")
    _describe_embedder().save(str(out / MLMODEL))


def _describe_embedder() -> Any:
    """A request's texts are passages, unless it has "prompt_name": "query"."""
    from mlflow import pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ParamSchema, ParamSpec, llm

    task, role = {"task": "llm/v1/embeddings"}, ParamSchema([ParamSpec("prompt_name", "string", "document")])
    signature = ModelSignature(llm.EMBEDDING_MODEL_INPUT_SCHEMA, llm.EMBEDDING_MODEL_OUTPUT_SCHEMA, role)
    described = Model(signature=signature, metadata=task)
    pyfunc.add_to_model(
        described, "mlflow.sentence_transformers", WEIGHTS, python_env="python_env.yaml", model_config=task
    )
    return described
