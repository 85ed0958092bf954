"""A tokenizer in llama.cpp's terms. One that it could not reproduce is refused, and never approximated."""

import json
import re
from typing import Any

import gguf
from gguf import TokenType
from transformers import PreTrainedTokenizerBase

from regraft.data.codec import TextCodec
from regraft.serving.gguf.job import NotWritableError

_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}",): "llama-bpe",
    (rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}",): "qwen2",
    (rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}",): "tekken",
}
"""llama.cpp's name, by how a text is cut before tokens are merged."""
_SPACE = "\u2581"


def describe_vocabulary(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    settings = json.loads(backend.to_str()) if backend else {"model": {}}
    if settings["model"].get("type") != "BPE":
        raise NotWritableError("a tokenizer that is no byte-pair encoding")
    tokens, kinds = _tokens_and_kinds(settings, size, tokenizer.unk_token)
    if _SPACE in json.dumps([settings["normalizer"], settings["pre_tokenizer"]], ensure_ascii=False):
        _describe_sentencepiece(writer, tokenizer, tokens, settings["model"]["merges"])
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(settings["pre_tokenizer"]))
        writer.add_token_merges([" ".join(pair) for pair in settings["model"]["merges"]])
    # llama.cpp looks for an added token in the raw text.
    spelt = (
        one.replace(_SPACE, " ") if kind == TokenType.USER_DEFINED else one
        for one, kind in zip(tokens, kinds, strict=True)
    )
    writer.add_token_list(list(spelt))
    writer.add_token_types(kinds)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)


def describe_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, bos: int | None, stop_ids: list[int]
) -> None:
    """`bos` is the one to add. A template may write one itself, and without any llama.cpp takes an ordinary token."""
    writer.add_bos_token_id(next(one for one in (bos, tokenizer.bos_token_id, stop_ids[0]) if one is not None))
    writer.add_add_bos_token(bos is not None)
    writer.add_add_eos_token(False)
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(adders, stop_ids, strict=False):
        add(token)


def _tokens_and_kinds(settings: dict[str, Any], size: int, unknown: str | None) -> tuple[list[str], list[TokenType]]:
    known = {
        number: (token, TokenType.BYTE if re.fullmatch(r"<0x[0-9A-F]{2}>", token) else TokenType.NORMAL)
        for token, number in settings["model"]["vocab"].items()
    }
    for added in settings["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        is_unknown = added["content"] == unknown == "<unk>"
        known[added["id"]] = added["content"], TokenType.UNKNOWN if is_unknown else kind
    entries = [known.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    return [token for token, _ in entries], [kind for _, kind in entries]


def _describe_sentencepiece(
    writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerBase, tokens: list[str], merges: Any
) -> None:
    """It merges the pair whose result scores highest, so a token's score is the place of its first merge."""
    places = {"".join(pair): place for place, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(places.get(token, len(merges))) for token in tokens])
    # llama.cpp adds the space after every special token. One that belongs only at the start is in the template.
    codec = TextCodec(tokenizer)
    after_a_token = tokenizer.convert_ids_to_tokens(codec.encode(f"{tokenizer.eos_token}a"))[1]
    writer.add_add_space_prefix(after_a_token.startswith(_SPACE))


def _pre_tokenizer(settings: dict[str, Any] | None) -> str:
    steps = (settings or {}).get("pretokenizers", [settings or {}])
    cuts = tuple(filter(None, map(_cut_of, steps)))
    if cuts not in _PRE_TOKENIZERS:
        raise NotWritableError("how this tokenizer cuts a text")
    return _PRE_TOKENIZERS[cuts]


def _cut_of(step: dict[str, Any]) -> str | None:
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else None
    if step.get("type") == "Digits" and step["individual_digits"]:
        return "digits"
    return str(step.get("pattern", {}).get("Regex", "unknown"))
