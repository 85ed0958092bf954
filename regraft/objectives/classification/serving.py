"""A classifier in use: its merged folder, its MLflow flavor, and `regraft predict`."""

from __future__ import annotations

import json
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from safetensors.numpy import save_file

from regraft.data.rows import Row, RowError
from regraft.inference.eval_model import EvalModel
from regraft.inference.prediction import Asked, fields_of, questions_in, shown
from regraft.merge.jobs import MergeJob
from regraft.models.metadata import METADATA_FILE, ModelMetadata, PromptFormat
from regraft.models.sentence_transformers import MODULES
from regraft.objectives.classification import mlflow_model
from regraft.objectives.classification.classifier import CLASSIFIER, Classifier, Decided
from regraft.objectives.classification.layout import LabelLayout, prepare_tokenizer
from regraft.objectives.embedding.embedding_tokenizer import save_format
from regraft.objectives.interface import PredictRequest
from regraft.objectives.sft.serving import text_around_column
from regraft.records import Record, StoredRecord, digest, file_digest
from regraft.registry.versions import MLMODEL, WEIGHTS, write_environment
from regraft.system.jobs import run_with_progress

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

_DENSE, _CODE = "3_Dense", "code"


def save_merged(model: Any, tokenizer: Tokenizer, job: MergeJob) -> None:
    """A sentence-transformers model whose last module gives the labels' probabilities."""
    from regraft.merge.merging import save_weights

    classifier = Classifier.read(job.adapter, str(job.adapter))
    embedding = ModelMetadata.load(job.adapter / METADATA_FILE).prompt_format.embedding
    assert embedding
    model.config.id2label = dict(enumerate(classifier.labels))
    model.config.label2id = {label: number for number, label in enumerate(classifier.labels)}
    save_weights(model, job.out)
    prepare_tokenizer(tokenizer, embedding)
    width = model.config.get_text_config().hidden_size
    save_format(embedding, tokenizer, width, job.out, job.base.trust_remote_code)
    _add_dense_module(classifier, job.out)
    shutil.copyfile(job.adapter / CLASSIFIER, job.out / CLASSIFIER)


def _add_dense_module(classifier: Classifier, out: Path) -> None:
    weight, bias = classifier.weight_and_bias()
    activation = f"torch.nn.modules.activation.{'Sigmoid' if classifier.is_multi_label else 'Softmax'}"
    settings = {"in_features": weight.shape[1], "out_features": len(bias), "activation_function": activation}
    modules = json.loads((out / MODULES).read_bytes())
    number = len(modules)
    modules.append({"idx": number, "name": str(number), "path": _DENSE, "type": "sentence_transformers.models.Dense"})
    (out / _DENSE).mkdir()
    save_file({"linear.weight": weight, "linear.bias": bias}, out / _DENSE / "model.safetensors")
    for name, content in {f"{_DENSE}/config.json": settings, MODULES: modules}.items():
        (out / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_mlflow_flavor(model: Path, out: Path, trust_remote_code: bool) -> None:
    """Its code lies in a package named by its content, since one process may load several versions."""
    metadata, classifier = ModelMetadata.load(model / METADATA_FILE), Classifier.read(model, str(model))
    templates = _fixed_parts(metadata.prompt_format)
    settings = classifier.model_dump(include={"labels", "is_multi_label", "needs_a_label"}) | {
        "name": metadata.base.source,
        "templates": templates,
        "threshold": classifier.abstention.threshold if classifier.abstention else 0,
        "trust_remote_code": trust_remote_code,
    }
    source = Path(mlflow_model.__file__)
    package = out / _CODE / f"classifier_{digest(settings, file_digest(source))[:12]}"
    write_environment(out, "sentence-transformers")
    package.mkdir(parents=True)
    shutil.copyfile(source, package / "__init__.py")
    (package / mlflow_model.SETTINGS).write_text(json.dumps(settings), encoding="utf-8")
    _describe(package.name, takes_a_pair=len(templates) > 1).save(str(out / MLMODEL))


def _fixed_parts(prompt_format: PromptFormat) -> list[list[str]]:
    """Of each template. Where one has several columns, the client writes the whole text."""
    formats = (prompt_format.model_copy(update={"prompt": prompt}) for prompt in prompt_format.prompts)
    return [text_around_column(one) or ["", ""] for one in formats]


def _describe(loader: str, takes_a_pair: bool) -> Any:
    from mlflow import pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, Schema, llm

    second = [ColSpec("string", "text_pair", required=False)] * takes_a_pair
    columns: list[Any] = [*llm.COMPLETIONS_MODEL_INPUT_SCHEMA.inputs, *second]
    signature = ModelSignature(Schema(columns), llm.COMPLETIONS_MODEL_OUTPUT_SCHEMA)
    described = Model(signature=signature, metadata={"task": "llm/v1/completions"})
    pyfunc.add_to_model(described, loader, data=WEIGHTS, code=_CODE, python_env="python_env.yaml")
    return described


class LabellingJob(Record):
    eval_model: EvalModel
    texts: list[list[str]]
    out: Path


class Label(Record):
    prediction: str
    cut_short: bool = False
    """Both as a completion model gives them."""
    label: str | list[str] | None
    confidence: float
    abstained: bool
    scores: dict[str, float]

    @classmethod
    def of(cls, decided: Decided, is_multi_label: bool) -> Self:
        return cls(
            prediction="" if decided.abstains else decided.answer,
            label=None if decided.abstains else decided.labels if is_multi_label else decided.answer,
            confidence=decided.confidence,
            abstained=decided.abstains,
            scores=decided.scores,
        )


class Labels(StoredRecord):
    labels: list[Label]


def predict(model: EvalModel, request: PredictRequest) -> tuple[dict[str, Any], list[str]]:
    assert model.metadata
    layout, questions = LabelLayout(model.metadata.prompt_format, "the model's data"), questions_in(request, model)
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        job = LabellingJob(
            eval_model=model, texts=[texts_of(layout, one) for one in questions], out=Path(scratch, "labels.json")
        )
        run_with_progress("Prediction", "regraft.objectives.classification.scoring:label_all", job)
        labels = Labels.load(job.out).labels
    return shown([{"input": one.given, **dict(label)} for one, label in zip(questions, labels, strict=True)], request)


def texts_of(layout: LabelLayout, question: Asked) -> list[str]:
    row = Row(fields_of(question.given, layout.columns, question.origin), question.origin)
    try:
        texts = layout.texts(row.fields)
    except RowError as error:
        raise row.error(error) from None
    if not any(texts):
        raise row.error("the text is empty. Change it")
    return texts
