"""Reads a row as one text or a pair, with its labels, and turns texts into the tokens that a classifier sees."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from regraft.config.schema.types import Templated
from regraft.data.rows import MODEL_LABELLED, Cells, Fields, Row, RowError, Template, as_text, is_json, with_plain_names
from regraft.errors import InputError
from regraft.models.metadata import LabelFormat, PromptFormat
from regraft.models.sentence_transformers import EmbeddingFormat
from regraft.objectives.embedding.embedding_tokenizer import Tokens, build_format_into, special_ids

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

TASK = "classification"
_USUAL_COLUMNS = [("prompt", "completion"), ("text", "label"), ("text", "labels")]
USUAL_COLUMNS = "|".join(dict.fromkeys(name for pair in _USUAL_COLUMNS for name in pair))
_ITEM = re.compile(r"""(?<![^\s,])(?:np\.\w+\()?('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[\d.]++)\)?(?![^\s,])""")


@dataclass(frozen=True)
class Labelled:
    inputs: list[str]
    texts: list[str]
    labels: list[str]
    """Sorted, and each once."""
    is_a_list: bool

    @property
    def dropped_because(self) -> str | None:
        if not any(self.texts):
            return "the text is empty"
        return None if self.labels or self.is_a_list else "the label is empty"


class LabelLayout:
    def __init__(self, prompt_format: PromptFormat, section: str = "data") -> None:
        own = prompt_format.classification or LabelFormat()
        self._prompts = [Template(source, f"{section}.prompt") for source in prompt_format.prompts]
        self._label = Template(prompt_format.completion or "", f"{section}.completion")
        self._separator, self._sources = own.separator, "".join(prompt_format.prompts)

    @property
    def columns(self) -> list[str]:
        return sorted({column for prompt in self._prompts for column in prompt.columns})

    @property
    def columns_as_written(self) -> list[str]:
        return sorted(self.columns, key=lambda column: self._sources.find(f"{{{column}}}"))

    def texts(self, fields: Fields) -> list[str]:
        return [prompt.render(fields).strip() for prompt in self._prompts]

    def read(self, fields: Fields) -> Labelled:
        inputs = [as_text(value) for prompt in self._prompts for value in prompt.values(fields)]
        cell = fields.get(MODEL_LABELLED) or self._label.render(fields).strip()
        listed = list_in(cell)
        if listed is None and self._separator and cell:
            listed = cell.split(self._separator)
        labels = {" ".join(label.split()) for label in ([cell] if listed is None else listed)}
        return Labelled(inputs, self.texts(fields), sorted(labels - {""}), listed is not None)

    def read_row(self, row: Row) -> Labelled:
        try:
            return self.read(row.fields)
        except RowError as error:
            raise row.error(error) from None

    def cells(self, fields: Fields) -> Cells:
        row, texts = self.read(fields), dict[str, str]()
        for prompt in self._prompts:
            texts |= prompt.texts(fields)
        return Cells(texts, as_answer(row.labels, len(row.labels) > 1))


def list_in(cell: str) -> list[str] | None:
    """As JSON spells it, or as a data frame that is saved to CSV does. "[urgent]" is one label."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        items = json.loads(cell) if is_json(cell) else _python_items(cell[1:-1])
        if isinstance(items, list) and all(isinstance(item, str | int | float) for item in items):
            return list(map(as_text, items))
    return None


def _python_items(text: str) -> list[object] | None:
    """One by one, since NumPy leaves the commas out, and Python would join such strings into one."""
    has_other_text = _ITEM.sub("", text).replace(",", "").strip()
    return None if has_other_text else list(map(ast.literal_eval, _ITEM.findall(text)))


def as_answer(labels: Iterable[str], as_list: bool) -> str:
    return json.dumps(sorted(labels), ensure_ascii=False) if as_list else "".join(labels)


def choose_format(settings: Templated, separator: str | None, first_row: Row, section: str = "data") -> PromptFormat:
    """Without how its texts become vectors, which depends on the base."""
    prompts, label = settings.prompts, settings.completion or "{label}"  # Only with a teacher is it left out.
    if len(prompts) == 1 and len(pair := list_in(prompts[0]) or []) == 2:  # as a flag gives it
        prompts = pair
    if not prompts:
        text, name = _usual_columns(first_row, section)
        prompts, label = [f"{{{text}}}"], f"{{{name}}}"
    if not all(Template(source, f"{section}.prompt").columns for source in prompts):
        raise InputError(f"{section}.prompt names no column, so every row would get the same text. Name one.")
    own = LabelFormat(second_prompt=next(iter(prompts[1:]), None), separator=separator)
    return PromptFormat(task=TASK, prompt=prompts[0], completion=label, classification=own)


def _usual_columns(row: Row, section: str) -> tuple[str, str]:
    names = with_plain_names(row.fields).keys()
    if found := next((pair for pair in _USUAL_COLUMNS if names >= set(pair)), None):
        return found
    if found := next((pair for pair in _USUAL_COLUMNS if names >= {pair[0], MODEL_LABELLED}), None):
        return found
    raise row.error(
        f"it has no columns 'text' and 'label'. Name yours, as in {section}.prompt: \"{{message}}\" and "
        f'{section}.completion: "{{category}}"'
    )


def prepare_tokenizer(tokenizer: Tokenizer, embedding: EmbeddingFormat) -> None:
    """Packed rows have no segment ids, so the saved tokenizer gives none either."""
    build_format_into(tokenizer, embedding)
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]


class LabelEncoder:
    """It makes the tokens that sentence-transformers makes. Of a pair that is too long, the longer text is cut."""

    def __init__(self, tokenizer: Tokenizer, embedding: EmbeddingFormat) -> None:
        prepare_tokenizer(tokenizer, embedding)
        self._tokenizer, self._limit = tokenizer, embedding.max_length
        if self._limit < 2 * (sum(map(len, special_ids(tokenizer))) + 1):
            raise InputError(f"data.max_length is {self._limit}, which leaves no room for a text. Raise it.")

    def encode(self, rows: Sequence[Sequence[str]]) -> list[Tokens]:
        whole = self._ids(rows)
        return [
            Tokens(ids) if len(ids) <= self._limit else Tokens(self._ids([texts], self._limit)[0], truncated=True)
            for texts, ids in zip(rows, whole, strict=True)
        ]

    def _ids(self, rows: Sequence[Sequence[str]], limit: int | None = None) -> list[list[int]]:
        columns = list(map(list, zip(*rows, strict=True)))
        cut = {"truncation": "longest_first", "max_length": limit} if limit else {}
        return self._tokenizer(*columns, verbose=False, **cut)["input_ids"] if rows else []
