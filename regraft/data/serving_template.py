"""A chat template with a model's whole prompt format in it, for servers that know nothing else of that format."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from regraft.data.chat_template import with_fixed_date
from regraft.data.templates import Template
from regraft.data.text_codec import TextCodec
from regraft.models.card import PromptFormat

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

_SLOT = "\0"


def serving_template(prompt_format: PromptFormat, tokenizer: Tokenizer) -> str | None:
    """It takes the last message as `regraft predict` takes a text. None for a model of documents."""
    if prompt_format.task == "text":
        return None
    question = " + messages[-1]['content'] + ".join(map(_literal, text_around_column(prompt_format) or ["", ""]))
    if prompt_format.task == "completion":
        return f"{{{{- {_literal(_start_text(TextCodec(tokenizer)))} + {question} -}}}}"
    arguments = prompt_format.chat_template_args.items()
    rules = [_rule(f"{name} is not defined", name, repr(value)) for name, value in arguments if name.isidentifier()]
    if prompt_format.prompt:
        asked = f"messages[:-1] + [{{'role': 'user', 'content': {question}}}]"
        rules.append(_rule("messages[-1]['role'] == 'user'", "messages", asked))
    if prompt_format.system:
        prompted = f"[{{'role': 'system', 'content': {_literal(prompt_format.system)}}}] + messages"
        rules.append(_rule("messages[0]['role'] != 'system'", "messages", prompted))
    return "".join(rules) + with_fixed_date(prompt_format.chat_template or tokenizer.get_chat_template())


def text_around_column(prompt_format: PromptFormat) -> list[str] | None:
    """The fixed parts of a prompt that has one column. With several, the client has to write the whole prompt."""
    template = Template(prompt_format.prompt or "", "data.prompt")
    return template.render({template.columns[0]: _SLOT}).split(_SLOT) if len(template.columns) == 1 else None


def _start_text(codec: TextCodec) -> str:
    """A template writes its own BOS, behind which SentencePiece leaves out the space that starts a text."""
    start = codec.decode(codec.start_ids)
    return start if codec.encode(f"{start}a") == codec.start_ids + codec.encode("a") else f"{start} "


def _rule(condition: str, name: str, value: str) -> str:
    # An expression ends the rule, since a block would swallow the white space with which the template may begin.
    return f"{{% if {condition} %}}{{% set {name} = {value} %}}{{% endif %}}{{{{ '' }}}}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
