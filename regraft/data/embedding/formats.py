"""Settles whether a config trains an embedder, and that embedder's format: the model's own, under the config's."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.config import Config
from regraft.config.embedding import INSTRUCTION_SLOT, EmbeddingConfig
from regraft.data.embedding.groups import GroupStore
from regraft.data.embedding.solved import fixed_examples
from regraft.data.embedding.texts import TextEncoder
from regraft.errors import InputError
from regraft.models.base import Shape, read_shape
from regraft.models.card import read_card
from regraft.models.embedding_format import IN_CONTEXT_PROMPT, IN_CONTEXT_TOKENS, EmbeddingFormat
from regraft.models.sentence_files import SentenceSettings, read_sentence_files
from regraft.models.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

_USUAL_INSTRUCTION = "Given a query, find the passages that answer it."
_RESERVED_POSITIONS = 2  # RoBERTa and its kin count from 2.
_FOR_LANGUAGE_MODELS = ("text", "system", "chat_template", "chat_template_args", "allow_special_tokens")


def new_tokens_of(config: Config) -> list[str]:
    return [*config.model.new_tokens, *(IN_CONTEXT_TOKENS if config.embedding.in_context else [])]


def own_format(folder: Path, shape: Shape, tokenizer: Tokenizer) -> EmbeddingFormat:
    """A model that says nothing is pooled at a stop token if it is a decoder, and otherwise by the mean."""
    if trained := embedding_format_of(folder):
        return trained
    stated = read_sentence_files(folder)
    settings = stated or SentenceSettings(pooling="lasttoken" if shape.is_causal_lm else "mean")
    limit, positions = settings.max_length or int(tokenizer.model_max_length), shape.max_positions
    if positions and limit > positions:
        limit = positions if shape.is_causal_lm else positions - _RESERVED_POSITIONS
    own = {"max_length": limit, "appends_stop": shape.is_causal_lm and not stated}
    return EmbeddingFormat(**settings.model_dump() | own)


def choose_embedding_format(
    config: Config, own: EmbeddingFormat, shape: Shape, tokenizer: Tokenizer, store: GroupStore | None = None
) -> EmbeddingFormat:
    settings = config.embedding
    _refuse_misfits(config, own, shape)
    chosen = own.model_copy(update=_stated(config, own, store))
    if INSTRUCTION_SLOT in chosen.query_prompt and not chosen.instruction:
        chosen = chosen.model_copy(update={"instruction": _USUAL_INSTRUCTION})
    encoder = TextEncoder(tokenizer, chosen)
    if settings.in_context:
        chosen = chosen.model_copy(update={"examples": fixed_examples(settings, store, encoder)})
    for prompt in (chosen.before_query(), chosen.passage_prompt):
        encoder.require_room_after(prompt)
    return chosen


def format_of_folder(config: Config | None, folder: Path, tokenizer_folder: Path, trusted: bool) -> EmbeddingFormat:
    """For a model that is not being trained."""
    shape, tokenizer = read_shape(folder, str(folder), trusted), load_tokenizer(tokenizer_folder, trusted)
    own = own_format(folder, shape, tokenizer)
    return choose_embedding_format(config, own, shape, tokenizer) if config else own


def _stated(config: Config, own: EmbeddingFormat, store: GroupStore | None) -> dict[str, Any]:
    settings = config.embedding
    stated = {key: value for key, value in settings.stated().items() if key in EmbeddingFormat.model_fields}
    stated |= {"query_prompt": IN_CONTEXT_PROMPT, "examples": []} if settings.in_context else {}
    return stated | {
        "max_length": min(own.max_length, config.data.max_length),
        "instruction": settings.instruction or (_shared_instruction(store) if store else None) or own.instruction,
        "dimensions": sorted(set(settings.dimensions or own.dimensions)),
    }


def _shared_instruction(store: GroupStore) -> str | None:
    first = store[0].query.instruction
    return first if first and all(store[n].query.instruction == first for n in range(len(store))) else None


def _refuse_misfits(config: Config, own: EmbeddingFormat, shape: Shape) -> None:
    settings: EmbeddingConfig = config.embedding
    if idle := next((key for key in _FOR_LANGUAGE_MODELS if getattr(config.data, key)), None):
        raise InputError(f"data.{idle} has no effect on the task 'embedding'. Remove it.")
    if settings.in_context and not shape.is_causal_lm:
        raise InputError(f"embedding.in_context needs a decoder, and this {shape.model_type} is none. Remove it.")
    if own.in_context and settings.query_prompt is not None:
        raise InputError("embedding.query_prompt: this model takes in-context queries. Use embedding.instruction.")
    if shape.hidden_size and max(settings.dimensions, default=0) > shape.hidden_size:
        raise InputError(f"embedding.dimensions: the model's vectors have only {shape.hidden_size}. List lower ones.")


def embedding_format_of(folder: Path) -> EmbeddingFormat | None:
    card = read_card(folder)
    return card.prompt_format.embedding if card else None
