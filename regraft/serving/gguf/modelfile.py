"""Ollama's Modelfile. Its templates are in Go, so the chat template's fixed words are found by trying it."""

import json
import re
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

MODELFILE = "Modelfile"
_SYSTEM, _EARLIER, _ANSWER, _LAST = "regraftsystem", "regraftearlier", "regraftanswer", "regraftlast"
_ROLES = {_SYSTEM: "system", _EARLIER: "user", _ANSWER: "assistant", _LAST: "user"}


def modelfile(file_name: str, tokenizer: PreTrainedTokenizerBase, bos: str, stops: list[str]) -> str:
    """Decoding is greedy, as it was in the gate. Ollama adds the `bos` itself."""
    template = _template(tokenizer, bos) if tokenizer.chat_template else "{{ .Prompt }}"
    parameters = [
        "temperature 0",
        "repeat_penalty 1",
        *(f'stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\s]+', stop)),
    ]
    return "\n".join(
        [f"FROM ./{file_name}", f'TEMPLATE """{template}"""', *(f"PARAMETER {one}" for one in parameters), ""]
    )


def first_prompt(tokenizer: PreTrainedTokenizerBase) -> str:
    return _rendered(tokenizer, _LAST)


def _template(tokenizer: PreTrainedTokenizerBase, bos: str) -> str:
    start, *around_last = _rendered(tokenizer, _LAST).removeprefix(bos).split(_LAST)
    last = "".join(f"{{{{ .Content }}}}{_literal(after)}" for after in around_last)
    chat = re.split(f"{_EARLIER}|{_ANSWER}|{_LAST}", _rendered(tokenizer, _EARLIER, _ANSWER, _LAST).removeprefix(bos))
    takes_a_chat = len(chat) == len(around_last) + 3 and start.startswith(chat[0])
    opening = chat[0] if takes_a_chat else start
    before_last = start.removeprefix(opening)  # the prompt template's words, which only the last message gets
    earlier = (
        f'{{{{ else if eq .Role "user" }}}}{{{{ .Content }}}}{_literal(chat[1])}'
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{_literal(chat[2].removesuffix(before_last))}'
        if takes_a_chat
        else ""
    )
    return (
        f"{_opening(tokenizer, bos, opening, before_last)}{{{{ range $i, $_ := .Messages }}}}"
        f"{{{{ if eq (len (slice $.Messages $i)) 1 }}}}{_literal(before_last)}{last}{earlier}{{{{ end }}}}{{{{ end }}}}"
    )


def _opening(tokenizer: PreTrainedTokenizerBase, bos: str, usual: str, before_last: str) -> str:
    before, is_shown, after = _rendered(tokenizer, _SYSTEM, _LAST).removeprefix(bos).partition(_SYSTEM)
    between = _literal(after.partition(_LAST)[0].removesuffix(before_last))
    with_its_own = f"{{{{ if .System }}}}{_literal(before)}{{{{ .System }}}}{between}"
    return f"{with_its_own}{{{{ else }}}}{_literal(usual)}{{{{ end }}}}" if is_shown else _literal(usual)


def _rendered(tokenizer: PreTrainedTokenizerBase, *marks: str) -> str:
    with suppress(Exception):  # A template can raise anything, and some take no system message.
        messages = [{"role": _ROLES[mark], "content": mark} for mark in marks]
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    return ""


def _literal(text: str) -> str:
    """A string of Go's, with nothing in it that could end the Modelfile's quotes."""
    pieces = (json.dumps(piece, ensure_ascii=False)[1:-1] for piece in text.split('"'))
    return '{{ "' + "\\x22".join(pieces) + '" }}' if text else ""
