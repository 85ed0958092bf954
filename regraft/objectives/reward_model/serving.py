"""A reward model in use: its merged folder, its MLflow flavor, and `regraft predict`."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.data.rows import Fields, opened
from regraft.errors import InputError
from regraft.inference.eval_model import EvalModel
from regraft.inference.prediction import Asked, questions_in, shown
from regraft.merge.jobs import MergeJob
from regraft.models.metadata import METADATA_FILE, ModelMetadata, read_metadata
from regraft.objectives.interface import PredictRequest
from regraft.objectives.sft.serving import add_pipeline, copy_tokenizer
from regraft.records import Record, StoredRecord
from regraft.registry.versions import MLMODEL, TOKENIZER, write_environment
from regraft.system.jobs import run_with_progress

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer


def save_merged(model: Any, tokenizer: Tokenizer, job: MergeJob) -> None:
    """transformers scores the last token that is not padding, so the pad token must be none that ends a text."""
    from regraft.merge.merging import save_weights

    metadata = read_metadata(job.adapter)
    endings = {tokenizer.eos_token_id, *(metadata.vocabulary.stop_ids if metadata else ()), None}
    special = (number for number, token in sorted(tokenizer.added_tokens_decoder.items()) if token.special)
    pad = next((one for one in (tokenizer.pad_token_id, *special) if one not in endings), None)
    tokenizer.pad_token_id = model.config.pad_token_id = model.config.get_text_config().pad_token_id = pad
    model.config.id2label, model.config.label2id = {0: "reward"}, {"reward": 0}
    model.config.problem_type = "regression"  # A pipeline would otherwise give the score's sigmoid.
    save_weights(model, job.out)
    tokenizer.save_pretrained(job.out)


def write_mlflow_flavor(model: Path, out: Path, trust_remote_code: bool) -> None:
    """It takes a whole text, which for a chat the client has put through the template."""
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, Schema

    metadata, outputs = (
        ModelMetadata.load(model / METADATA_FILE),
        [ColSpec("string", "label"), ColSpec("double", "score")],
    )
    write_environment(out)
    copy_tokenizer(model, out / TOKENIZER)
    described = Model(signature=ModelSignature(Schema([ColSpec("string")]), Schema(list[Any](outputs))))
    settings = {"add_special_tokens": metadata.prompt_format.asked_as != "chat"}
    add_pipeline(described, model, settings, task="text-classification", instance_type="TextClassificationPipeline")
    described.save(str(out / MLMODEL))


class ScoringJob(Record):
    eval_model: EvalModel
    rows: list[tuple[Fields, str]]
    """Each with its origin."""
    out: Path


class Scores(StoredRecord):
    scores: list[float]


def predict(model: EvalModel, request: PredictRequest) -> tuple[dict[str, Any], list[str]]:
    questions = questions_in(request, model)
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        rows = [(as_a_row(one), one.origin) for one in questions]
        job = ScoringJob(eval_model=model, rows=rows, out=Path(scratch, "scores.json"))
        run_with_progress("Prediction", "regraft.objectives.reward_model.scoring:score_all", job)
        found = zip(questions, Scores.load(job.out).scores, strict=True)
    return shown([{"input": one.given, "prediction": f"{score:.4f}", "reward": score} for one, score in found], request)


def as_a_row(question: Asked) -> Fields:
    given = question.given
    fields = opened(given)
    if not isinstance(fields, dict):
        raise InputError(
            f"{question.origin}: a reward model scores an answer to a prompt. "
            'Give both as JSON, such as {"prompt": "...", "completion": "..."}.'
        )
    return fields
