"""`regraft predict` for a language model: reads the questions, and gives each the prompt that training would."""

import json
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from regraft.data.detection import conversation_column, without_verdicts
from regraft.data.image_places import beside_images
from regraft.data.image_rows import read_image, with_images
from regraft.data.messages import is_trained, read_messages
from regraft.data.preferences import is_a_preference_row, read_asked
from regraft.data.readers import LINES, DataFile, read_rows, rows_of
from regraft.data.rows import Fields, Row, RowError, Template, is_json
from regraft.data.sources import find_files
from regraft.data.tokenize import Encoder
from regraft.errors import InputError, RegraftError
from regraft.images.files import ImageError, keep, key_of
from regraft.images.marks import mark_of
from regraft.images.parts import inline_bytes
from regraft.inference.eval_model import EvalModel
from regraft.models.metadata import PromptFormat
from regraft.objectives.interface import PredictRequest
from regraft.records import ABSENT_IF_NONE, Record, StoredRecord
from regraft.redaction import quoted, redact
from regraft.system.jobs import run_with_progress

log = logging.getLogger(__name__)

# The row gets a stand-in answer and then takes training's own path, so that the two cannot drift apart.
_ANSWER = "a"


class Asked(Record):
    given: str | Fields
    origin: str = "TEXT"
    images: str = ""
    """The marks of those beside a text."""
    shown: Fields | None = None
    """A row with its images' paths, and not their marks."""


class PredictionJob(Record):
    eval_model: EvalModel
    questions: list[Asked]
    max_new_tokens: int
    out: Path


class Prediction(Record):
    input: str | Fields
    prediction: str
    cut_short: bool
    confidence: Annotated[float | None, ABSENT_IF_NONE] = None


class Predictions(StoredRecord):
    predictions: list[Prediction]


def predict(model: EvalModel, request: PredictRequest) -> tuple[dict[str, Any], list[str]]:
    found = answer_questions(model, questions_in(request, model), request.max_new_tokens)
    return shown([one.model_dump() for one in found], request)


def questions_in(request: PredictRequest, model: EvalModel) -> list[Asked]:
    if request.out or request.role or request.dimensions is not None:
        raise InputError(f"--out, --as and --dimensions are for embedders, and {model.title} is none. Remove them.")
    if request.file:
        return read_questions(request.file, model.metadata.prompt_format if model.metadata else None)
    images = "".join(map(_mark_of, request.images))
    return [Asked(given=text, origin=origin, images=images) for origin, text in request.named_texts().items()]


def _mark_of(source: str) -> str:
    try:
        return mark_of(keep(inline_bytes(source) or read_image(source, ".")))
    except (ImageError, RegraftError) as error:
        raise InputError(
            f"--image {quoted(redact(source))} {str(error).partition('; a relative')[0].rstrip('.')}."
        ) from None


def shown(rows: list[dict[str, Any]], request: PredictRequest) -> tuple[dict[str, Any], list[str]]:
    lines = [json.dumps(row, ensure_ascii=False) if request.file else row["prediction"] for row in rows]
    return {"predictions": rows}, lines


def read_questions(source: str, own: PromptFormat | None = None) -> list[Asked]:
    """The rows of any data file. In a plain text file, each line is one."""
    questions = []
    for file in find_files(source, "eval", "--file"):
        if file.suffix.startswith((".txt", ".md")):
            rows = read_rows(file.path, LINES, file.label)
            questions += [Asked(given=row.fields["text"], origin=row.origin) for row in rows]
        else:
            questions += _questions_of(file, own)
    if not questions:
        raise InputError(f"--file: {source} has no rows. Give one question on each line.")
    return questions


def _questions_of(file: DataFile, own: PromptFormat | None) -> list[Asked]:
    marked = file
    if own is None or own.objective.takes_images:
        marked = with_images(file, own.vision.column if own and own.vision else None, bool(own and own.prompt))
    if marked is file:
        return [Asked(given=row.fields, origin=row.origin) for row in rows_of(file)]
    rows = zip(rows_of(marked), rows_of(file, binary=lambda content: mark_of(key_of(content))), strict=True)
    return [Asked(given=row.fields, origin=row.origin, shown=raw.fields) for row, raw in rows]


def answer_questions(eval_model: EvalModel, questions: list[Asked], max_new_tokens: int) -> list[Prediction]:
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        out = Path(scratch, "predictions.json")
        job = PredictionJob(eval_model=eval_model, questions=questions, max_new_tokens=max_new_tokens, out=out)
        run_with_progress("Prediction", "regraft.inference.generation:answer_all", job)
        predictions = Predictions.load(out).predictions
    if cut_short := sum(prediction.cut_short for prediction in predictions):
        log.warning("%d of %d answers were cut short. See --max-new-tokens.", cut_short, len(predictions))
    return predictions


class PromptBuilder:
    def __init__(self, prompt_format: PromptFormat, encoder_for: Callable[[PromptFormat], Encoder]) -> None:
        self._format = prompt_format
        source = (prompt_format.text or "{text}") if prompt_format.task == "text" else prompt_format.prompt
        self._template = Template(source or "{prompt}", "the model's prompt template")
        self.columns = self._template.columns
        self.encoder = encoder_for(prompt_format.model_copy(update={"completion": _ANSWER}))

    def prompt_ids(self, given: str | Fields, origin: str, images: str = "") -> list[int]:
        fields = fields_of(given, self._template.columns, origin)
        row = Row(beside_images(fields, images) if images else fields, origin)
        try:
            if self._format.task == "text" and images:
                raise RowError("a model of documents takes no images. Remove them")
            if self._format.task == "text":
                return self._opening(row)
            if self._format.prompt:
                self._template.values(row.fields)  # so that the error names the model's template, not a config key
            encoded = self.encoder.encode(Row(row.fields if self._format.prompt else _answered(row.fields), origin))
        except RowError as error:
            raise row.error(error) from None
        # A chat that was truncated would be answered at an earlier turn.
        if encoded.question is None or (encoded.truncated and self._format.task == "chat"):
            raise row.error("the prompt is empty, or longer than the model takes. Change it")
        return encoded.question.prompt_ids

    def _opening(self, row: Row) -> list[int]:
        """A document's beginning, for the model to go on with."""
        codec = self.encoder.codec
        text = self._template.render(row.fields if self._format.allow_special_tokens else codec.escape(row.fields))
        ids = self.encoder.encode_start(text)
        if not text.strip() or len(ids) >= self.encoder.max_length:
            raise RowError("the text is empty, or longer than the model takes. Change it")
        return ids


def fields_of(given: str | Fields, columns: list[str], origin: str) -> Fields:
    """A text is the cell of the prompt's one column, or a JSON object of several."""
    if not isinstance(given, str):
        return given
    if len(columns) <= 1:
        return dict.fromkeys(columns, given)
    fields = json.loads(given) if is_json(given) else None
    if not isinstance(fields, dict):
        example = json.dumps(dict.fromkeys(columns, "..."))
        raise InputError(f"{origin}: this model's prompt has several columns. Give them as JSON: {example}.")
    return fields


def _answered(fields: Fields) -> Fields:
    """A row of a well-known layout, with the stand-in as its last answer."""
    answer = {"role": "assistant", "content": _ANSWER}
    whole, fields = fields, without_verdicts(fields)
    if name := conversation_column(fields):
        messages = read_messages(fields[name])
        asked = messages[:-1] if messages and is_trained(messages[-1]) else messages
        return fields | {name: [*asked, answer]}
    if "instruction" in fields:
        return fields | {"output": _ANSWER}
    if "prompt" not in fields and (is_a_preference_row(whole) or "question" in fields):
        return read_asked(whole).answered(_ANSWER)
    if "prompt" not in fields:
        raise RowError("this row has none of the columns 'prompt', 'messages' and 'instruction'. Add one")
    return fields | {"completion": [answer] if isinstance(fields["prompt"], list) else _ANSWER}
