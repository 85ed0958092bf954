"""Prepares a language model's data: settles the prompt format, and writes the tokens and the rows to be scored."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable, Iterator
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import regraft
from regraft.config import Config
from regraft.config.schema.evaluation import SetConfig
from regraft.config.schema.training import DataConfig
from regraft.config.schema.types import Task
from regraft.data.chat import read_chat_template
from regraft.data.detection import infer_task
from regraft.data.formats import Layout
from regraft.data.readers import DataFile, rows_of
from regraft.data.rows import Row, RowError, plain_name
from regraft.data.sources import DataFiles
from regraft.data.split import Grouper, sided_rows
from regraft.data.stats import (
    NOTHING_HELD_OUT,
    OVERLAP,
    SUMMARY,
    DataCounts,
    DataSummary,
    LabelSpellings,
    RowWarnings,
    has_labels,
)
from regraft.data.store import (
    EVAL_ROWS,
    EvalRow,
    RowSet,
    StoreWriter,
    TokenStore,
    digest_of,
    read_eval_rows,
    stored_rows,
)
from regraft.data.token_cache import token_cache
from regraft.data.tokenize import Encoded, Encoder
from regraft.data.turns import Turns
from regraft.errors import InputError
from regraft.images.marks import images_of
from regraft.images.processors import require_processor
from regraft.inference.eval_model import EvalModel
from regraft.lora.parents import Parents
from regraft.models.base import Base
from regraft.models.metadata import (
    TOKENIZATION,
    PromptFormat,
    TrainedRows,
    Vocabulary,
    read_metadata,
    save_trained_rows,
)
from regraft.models.tokenizer import declared_stop_ids, has_chat_template, load_tokenizer, tokenizer_digest
from regraft.records import digest
from regraft.redaction import may_quote, quoted

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

ROW_FORMATS = ("text", "completion", "chat")
"""The tasks that say how a language model's rows are laid out. Under any other, that is inferred."""
_TASKS_BY_KEY = {
    "prompt": ["completion", "chat"],
    "text": ["text"],
    "images": ["chat", "completion"],
    "image_size": ["chat", "completion"],
    "system": ["chat"],
    "chat_template": ["chat"],
    "chat_template_args": ["chat"],
}


def choose_format(task: str | None, data: DataConfig, first_row: Row) -> PromptFormat:
    try:
        return format_for(task if task in ROW_FORMATS else infer_task(first_row.fields, data), data)
    except RowError as error:
        raise first_row.error(error) from None


def stated_format(task: str | None, data: DataConfig) -> PromptFormat | None:
    """The format that the config gives without a look at the data, if it gives one."""
    if task in ROW_FORMATS or data.prompt or data.text:
        return format_for(task if task in ROW_FORMATS else infer_task({}, data), data)
    return format_for("chat", data) if data.asks_for_a_chat else None


def format_for(task: Task, data: DataConfig) -> PromptFormat:
    _refuse_idle_settings(task, data)
    settings = data.model_dump(include=set(PromptFormat.model_fields))
    return PromptFormat(task=task, **settings | {"chat_template": read_chat_template(data.chat_template)})


def for_images(
    chosen: PromptFormat, config: Config, files: list[DataFile], model: Path, trust_remote_code: bool, title: str
) -> PromptFormat:
    """The format with the size at which this model is to see the files' images, if they have any."""
    if not (sides := [side for file in files for side in file.image_sides or ()]):
        if config.data.image_size:
            raise InputError("data.image_size is set, but no row has an image. Name their column in data.images.")
        return chosen
    processor = require_processor(model, None, trust_remote_code, title)
    changes: dict[str, object] = {
        "vision": processor.choose(config.data.images, config.data.image_size, min(sides), max(sides))
    }
    # Such a model has learnt to find an image where its chat template puts it.
    if chosen.task == "completion" and not config.task and has_chat_template(model):
        changes["task"] = "chat"
    return chosen.model_copy(update=changes)


def task_of_parents(parents: Parents) -> str | None:
    """How the latest of them is asked."""
    known = filter(None, (read_metadata(parent.folder) for parent in reversed(parents.all)))
    return next((metadata.prompt_format.asked_as for metadata in known), None)


def prefers_chat(tokenizer: Tokenizer, parents: Parents) -> bool:
    """For a method that improves a model: it is asked as it has been."""
    inherited = task_of_parents(parents)
    return inherited == "chat" if inherited else bool(tokenizer.chat_template)


def with_templates_of(settings: SetConfig, usual: PromptFormat) -> PromptFormat:
    return usual.model_copy(update=settings.model_dump(include={"prompt", "completion", "system"}, exclude_none=True))


def exported_format(chosen: PromptFormat, turns: Turns | None, extensions: Collection[str]) -> PromptFormat:
    """The format with the chat template that the data turned out to need, where that is not the model's own."""
    if turns is None:
        return chosen
    source = turns.template.source_with(extensions)
    return chosen.model_copy(update={"chat_template": None if source == turns.template.models_own else source})


def format_warnings(chosen: PromptFormat, turns: Turns | None, extensions: Collection[str]) -> Iterator[str]:
    if "\\n" in (chosen.prompt or ""):
        yield "data.prompt holds a backslash and an n. For a line break, use \"...\" in YAML or $'...' in a shell."
    if turns is None:
        return
    if not (chosen.chat_template or turns.template.models_own):
        yield "The base has no chat template, so regraft's default one is used and saved with the model."
    elif extensions:
        yield "The chat template would drop tools, so it is extended to write them as text, and saved that way."
    if not turns.ends_turns:
        yield "The chat template ends answers with no EOS token, so one is trained after each. Add {{ eos_token }}."


def _refuse_idle_settings(task: Task, data: DataConfig) -> None:
    for key, tasks in _TASKS_BY_KEY.items():
        if getattr(data, key) and task not in tasks:
            raise InputError(f"data.{key} has no effect on the task '{task}'. Remove it, or set task: {tasks[0]}.")


class DataBuilder:
    def __init__(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> None:
        self._data, self._train, self._held_out = config.data, files.train, files.held_out
        self._max_length = min(config.data.max_length, base.shape.max_positions or config.data.max_length)
        new_tokens = list(dict.fromkeys([*parents.tokens, *config.model.new_tokens]))
        tokenizer = load_tokenizer(parents.tokenizer or base.folder, base.trust_remote_code, new_tokens)
        chosen = self._choose_format(config, files.first_row(), tokenizer, parents)
        self._format = for_images(chosen, config, files.train, base.folder, base.trust_remote_code, base.pin.source)
        self._encoder = self._make_encoder(tokenizer, new_tokens)
        if any(file.image_sides for file in (*files.train, *files.held_out)):
            self._encoder.images = require_processor(
                base.folder, self._format.vision, base.trust_remote_code, base.pin.source
            )
            self._encoder.most_positions = base.shape.max_positions
        libraries = type(tokenizer).__name__, version("transformers"), version("tokenizers")
        tokens = tokenizer_digest(parents.tokenizer or base.folder), new_tokens, TOKENIZATION, libraries
        self._encoder_key = digest(
            regraft.__version__,
            config.name,
            tokens,
            self._format,
            self._max_length,
            may_quote(),
            *([base.pin.revision] if self._encoder.images else []),
        )
        self._tokenizer, self._base, self._new_tokens = tokenizer, base, new_tokens
        self._tokens_to_train = config.model.new_tokens
        self._key_columns = set(
            map(plain_name, filter(None, [self._data.id, self._data.group_by, self._data.split_by_date]))
        )
        self._row_warnings, self._spellings = RowWarnings(), LabelSpellings()
        self._trained_prompts, self._held_out_prompts = array("Q"), list[list[int]]()
        self._uses_tools, self._extensions = False, set[str]()
        self._trained_images = set[int]()

    def _choose_format(self, config: Config, first_row: Row, tokenizer: Tokenizer, parents: Parents) -> PromptFormat:
        return choose_format(config.task, config.data, first_row)

    def _make_encoder(self, tokenizer: Tokenizer, new_tokens: list[str]) -> Encoder:
        return Encoder(tokenizer, self._format, self._max_length, new_tokens)

    def write(self, out: Path) -> None:
        grouper = Grouper(self._encoder.layout, self._data.group_by)
        rows = (
            (row, (weight, grouper.for_evaluation(row) if is_held_out else None))
            for row, weight, is_held_out in sided_rows(self._data, grouper, self._train, self._held_out)
        )
        with (
            token_cache(self._encoder, self._encoder_key) as cache,
            StoreWriter(out, has_images=bool(self._format.vision)) as writer,
            (out / EVAL_ROWS).open("w", encoding="utf-8") as eval_lines,
        ):
            for row, (weight, held), encoded in cache.encode(rows):
                self._row_warnings.count(row, encoded)
                self._note_unread_columns(row)
                if encoded.question:
                    self._spellings.add(encoded.question.answer, row.origin)
                if encoded.examples and held:
                    eval_lines.write(held.to_line())
                    self._held_out_prompts.append(encoded.prompt_hashes[-1])
                elif encoded.examples:
                    self._train_on(row, encoded, weight, writer)
        if not self._trained_prompts:
            raise self._nothing_left("train")
        if self._held_out and not self._held_out_prompts:
            raise self._nothing_left("eval")
        store = TokenStore(out)
        save_trained_rows(out, store.row_ids(), self._trained_prompts)
        self._summarise(store, out).save(out / SUMMARY)

    def _train_on(self, row: Row, encoded: Encoded, weight: float, writer: StoreWriter) -> None:
        writer.add(encoded.examples, row.id, weight)
        self._trained_prompts.extend(chain(*encoded.prompt_hashes))
        self._trained_images.update(images_of(row.fields))
        self._uses_tools |= encoded.uses_tools
        self._extensions |= encoded.template_extensions

    def _note_unread_columns(self, row: Row) -> None:
        for name in self._encoder.layout.unread_columns(row.fields):
            if plain_name(name) not in self._key_columns:
                self._row_warnings.note(row.origin, f"with text in the column {quoted(name)}, which is not read")

    def _vocabulary(self) -> Vocabulary:
        """Which of a parent's tokens go on training is settled when the adapter is created."""
        tokenizer, encoder = self._tokenizer, self._encoder
        declared = [tokenizer.eos_token_id, *declared_stop_ids(self._base.folder)]
        # A base model has seldom or never seen these tokens end an answer, and LoRA alone cannot change their rows.
        ends = encoder.end_of_turn_ids(self._uses_tools)
        trained = {end for end in ends if end not in declared or not tokenizer.chat_template}
        trained.update(map(tokenizer.get_vocab().__getitem__, self._tokens_to_train))
        stop_ids = encoder.stop_ids(declared, self._uses_tools)
        return Vocabulary(new_tokens=self._new_tokens, trained_ids=sorted(trained), stop_ids=stop_ids)

    def _count_overlap(self, out: Path) -> int:
        trained, count = TrainedRows(out), 0
        for held, prompt in zip(read_eval_rows(out / EVAL_ROWS), self._held_out_prompts, strict=True):
            if trained.has_any(prompt):
                count += 1
                self._row_warnings.note(held.origin, OVERLAP)
            if not self._trained_images.isdisjoint(images_of(held.fields)):
                self._row_warnings.note(held.origin, "of the evaluation data with an image that is also trained on")
        return count

    def _summarise(self, store: TokenStore, out: Path) -> DataSummary:
        counts = DataCounts(
            train_rows=len(store.row_ids()),
            eval_rows=len(self._held_out_prompts),
            dropped_rows=self._row_warnings.dropped,
            truncated_rows=self._row_warnings.truncated,
            overlapping_rows=self._count_overlap(out),
            train_sequences=int((store.index["length"] > 0).sum()),
            train_tokens=int(store.index["length"].sum()),
            label_tokens=int(store.index["labels"].sum()),
            digest=store.rows_digest(),
        )
        return DataSummary(
            counts=counts,
            prompt_format=exported_format(self._format, self._encoder.turns, self._extensions),
            vocabulary=self._vocabulary(),
            max_length=self._max_length,
            tokens_digest=store.tokens_digest(),
            eval_digest=digest_of(read_eval_rows(out / EVAL_ROWS)),
            warnings=list(self._warnings(counts, store)),
            image_token_id=self._encoder.images and self._encoder.images.token_id,
        )

    def _warnings(self, counts: DataCounts, store: TokenStore) -> Iterator[str]:
        yield from format_warnings(self._format, self._encoder.turns, self._extensions)
        if (vision := self._format.vision) and vision.keeps_own_size:
            yield (
                "Some images fit one tile and some do not, so each keeps its own size. The merged folder's processor "
                f"then has no limit: outside regraft, shrink an image to {vision.longest_side} pixels first."
            )
        yield from self._row_warnings.sentences()
        if (clashes := self._spellings.sentences()) and has_labels(store):
            yield from clashes
        if self._max_length < self._data.max_length:
            yield f"data.max_length is lowered to {self._max_length}, the most that the base takes."
        if not counts.eval_rows:
            yield NOTHING_HELD_OUT

    def _nothing_left(self, side: str) -> InputError:
        reasons = " ".join(self._row_warnings.sentences())
        return InputError(f"data.{side}: no rows are left. {reasons} Raise data.max_length, or correct the rows.")


def prepare_held_out(config: Config, files: DataFiles, model: EvalModel, models_own: PromptFormat | None) -> RowSet:
    """The rows that a run of this config would hold out."""
    data = config.data
    first_row = next(rows_of((files.held_out if data.eval else files.train)[0]))
    if models_own and not (data.prompt or data.text) and _can_read(models_own, first_row):
        prompt_format = models_own
    else:
        prompt_format = choose_format(config.task, data, first_row)
    return held_out_rows(config, files, model, prompt_format, Layout(prompt_format))


def held_out_rows(
    config: Config, files: DataFiles, model: EvalModel, prompt_format: PromptFormat, layout: Layout
) -> RowSet:
    data, grouper = config.data, Grouper(layout, config.data.group_by)
    train, held_out = [] if data.eval else files.train, files.held_out
    if not prompt_format.vision:
        prompt_format = for_images(
            prompt_format, config, train + held_out, model.folder, model.trust_remote_code, model.title
        )

    def rows() -> Iterable[EvalRow]:
        return (
            grouper.for_evaluation(row) for row, _, is_held in sided_rows(data, grouper, train, held_out) if is_held
        )

    settings = data.settings(), bool(held_out)
    return stored_rows(rows, train + held_out, prompt_format, settings)


def prepare_set(section: str, settings: SetConfig, files: list[DataFile], held_out: RowSet) -> RowSet:
    if settings.task not in (None, *ROW_FORMATS):
        raise InputError(f"{section}.task is '{settings.task}', but the model is a language model. Remove the set.")
    usual = held_out.prompt_format
    prompt_format = _format_of(settings, usual, next(rows_of(files[0])), section)
    stored = rows_of_set(section, settings, files, prompt_format, Layout(prompt_format, section))
    imposed = {"imposes_format": prompt_format != usual, "imposes_system": settings.system is not None}
    return stored.model_copy(update=imposed)


def rows_of_set(
    section: str, settings: SetConfig, files: list[DataFile], prompt_format: PromptFormat, layout: Layout
) -> RowSet:
    (grouper := Grouper(layout, settings.group_by, section)).link_images(files)

    def rows() -> Iterable[EvalRow]:
        return (grouper.for_evaluation(row) for file in files for row in rows_of(file))

    return stored_rows(rows, files, prompt_format, settings.group_by)


def _format_of(settings: SetConfig, usual: PromptFormat, first_row: Row, section: str) -> PromptFormat:
    """The usual format if the set states no other and its rows fit; else the set's, over what it leaves open."""
    stated = settings.model_dump(include={"task", "system"}, exclude_none=True)
    templates = settings.model_dump(include={"prompt", "completion", "text"})
    if not any(templates.values()) and _can_read(chosen := usual.model_copy(update=stated), first_row):
        return chosen
    try:
        task = settings.task or infer_task(first_row.fields, DataConfig(**templates, system=settings.system), section)
    except RowError as error:
        raise first_row.error(error) from None
    # A model that was trained on chats is asked in a chat, whatever the columns.
    task = "chat" if (task, usual.task) == ("completion", "chat") else task
    return usual.model_copy(update={"task": task} | templates | stated)


def _can_read(prompt_format: PromptFormat, row: Row) -> bool:
    try:
        Layout(prompt_format).read(row.fields)
    except RowError:
        return False
    return True
