"""Builds an embedder's format into its tokenizer, so that every library that loads it makes the same tokens."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import normalizers, processors

from regraft.errors import InputError, RegraftError
from regraft.models.embedding_format import IN_CONTEXT_ENDING, IN_CONTEXT_TOKENS, EmbeddingFormat
from regraft.models.sentence_files import write_sentence_files
from regraft.models.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer


def frame(tokenizer: Tokenizer, embedding: EmbeddingFormat) -> None:
    """Doing it twice changes nothing more."""
    if embedding.appends_stop:
        _append_stop(tokenizer)
    core = tokenizer.backend_tokenizer
    if embedding.lowercase and not (core.normalizer and core.normalizer.normalize_str("A").islower()):
        core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [core.normalizer])])
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # Padding on the left would move the positions of a model that learns them.
    sides = {"padding_side": "right", "truncation_side": "right"}
    tokenizer.init_kwargs |= sides
    vars(tokenizer).update(sides, model_max_length=embedding.max_length)
    tokenizer.chat_template = _in_context_template(tokenizer) if embedding.in_context else None


def save_format(
    embedding: EmbeddingFormat, tokenizer: Tokenizer, width: int, out: Path, trust_remote_code: bool
) -> None:
    """Writes the tokenizer and sentence-transformers' files, and proves that the tokenizer comes back the same."""
    frame(tokenizer, embedding)
    (out / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.save_pretrained(out)
    write_sentence_files(embedding.for_sentence_transformers(), width, embedding.in_context, out)
    if special_ids(load_tokenizer(out, trust_remote_code)) != special_ids(tokenizer):
        raise RegraftError(
            f"{type(tokenizer).__name__} forgets the stop token when it is loaded, so a server would make other "
            "vectors. Set tokenizer_class to PreTrainedTokenizerFast in the base's tokenizer_config.json."
        )


def special_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a text, and after it."""
    framed = tokenizer("a", return_special_tokens_mask=True)
    own = [place for place, is_special in enumerate(framed["special_tokens_mask"]) if not is_special]
    return framed["input_ids"][: own[0]], framed["input_ids"][own[-1] + 1 :]


def _append_stop(tokenizer: Tokenizer) -> None:
    before, after = special_ids(tokenizer)
    if after:
        return
    if tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no eos_token to pool at. Set one in its tokenizer_config.json.")
    names = {f"token{number}": number for number in [*before, tokenizer.eos_token_id]}
    text = [*(f"token{number}" for number in before), "$A", f"token{tokenizer.eos_token_id}"]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=text,
        pair=[*text, "$B", text[-1]],
        special_tokens=[
            {"id": name, "ids": [number], "tokens": [tokenizer.convert_ids_to_tokens(number)]}
            for name, number in names.items()
        ],
    )


def _in_context_template(tokenizer: Tokenizer) -> str:
    """sentence-transformers' prompts only go before a text. It adds an ending, after cutting, by a chat template."""
    before, after = ("".join(tokenizer.convert_ids_to_tokens(ids)) for ids in special_ids(tokenizer))
    # SentencePiece puts a space before a text, but not behind a token that is spelt out.
    loses_space = tokenizer.encode(f"{before}a{after}", add_special_tokens=False) != tokenizer.encode("a")
    parts = [
        json.dumps(before),
        *([f"' ' if not text.startswith((' ', '{IN_CONTEXT_TOKENS[0]}'))"] if loses_space else []),
        "text",
        f"{json.dumps(IN_CONTEXT_ENDING)} if messages[1:] and messages[0].content.endswith('{IN_CONTEXT_TOKENS[1]}')",
        json.dumps(after),
    ]
    return "{% set text = messages | map(attribute='content') | join %}" + "".join(f"{{{{ {p} }}}}" for p in parts)
