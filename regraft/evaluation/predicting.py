"""The command's side of `regraft predict`: reads the questions, and has a child process answer them."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from regraft.data.files import rows_of
from regraft.data.readers import LINES, read_rows
from regraft.data.rows import Fields
from regraft.data.sources import find_files
from regraft.errors import InputError
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.jobs import run_with_progress
from regraft.objectives.interface import PredictRequest
from regraft.records import Record, StoredRecord

log = logging.getLogger(__name__)


class Asked(Record):
    given: str | Fields
    origin: str = "TEXT"


class PredictionJob(Record):
    contestant: Contestant
    questions: list[Asked]
    max_new_tokens: int
    out: Path


class Prediction(Record):
    input: str | Fields
    prediction: str
    cut_short: bool


class Predictions(StoredRecord):
    predictions: list[Prediction]


def predict(model: Contestant, request: PredictRequest) -> tuple[dict[str, Any], list[str]]:
    if request.out or request.role or request.dimensions is not None:
        raise InputError(f"--out, --as and --dimensions are for embedders, and {model.title} is none. Remove them.")
    asked = read_questions(request.file) if request.file else [Asked(given=request.text or "")]
    rows = [found.model_dump() for found in answer_questions(model, asked, request.max_new_tokens)]
    lines = [json.dumps(row, ensure_ascii=False) if request.file else row["prediction"] for row in rows]
    return {"predictions": rows}, lines


def read_questions(source: str) -> list[Asked]:
    """The rows of any data file. In a plain text file, each line is one."""
    questions = []
    for file in find_files(source, "eval", "--file"):
        if file.suffix.startswith((".txt", ".md")):
            rows = read_rows(file.path, LINES, file.label)
            questions += [Asked(given=row.fields["text"], origin=row.origin) for row in rows]
        else:
            questions += [Asked(given=row.fields, origin=row.origin) for row in rows_of(file)]
    if not questions:
        raise InputError(f"--file: {source} has no rows. Give one question on each line.")
    return questions


def answer_questions(contestant: Contestant, questions: list[Asked], max_new_tokens: int) -> list[Prediction]:
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        out = Path(scratch, "predictions.json")
        job = PredictionJob(contestant=contestant, questions=questions, max_new_tokens=max_new_tokens, out=out)
        run_with_progress("Prediction", "regraft.evaluation.answering:answer_all", job)
        predictions = Predictions.load(out).predictions
    if cut_short := sum(prediction.cut_short for prediction in predictions):
        log.warning("%d of %d answers were cut short. See --max-new-tokens.", cut_short, len(predictions))
    return predictions
