"""Reads a row with a better and a worse answer, or with one answer and a thumb, as other tools write it."""

import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

from regraft.data.detection import BETTER, WORSE, conversation_column, spells_a_list
from regraft.data.formats import alpaca_history
from regraft.data.messages import Message, parsed, read_messages
from regraft.data.rows import Fields, RowError, as_text, with_plain_names
from regraft.redaction import quoted

Text = str | list[Message]
THUMBS = ("kto_tag", "label")
_PROMPTS, _ANSWERS = ("prompt", "question", "input"), ("completion", "output", "response")
_OF_ALPACA = ("instruction", "input", "history")
_VERDICTS = dict.fromkeys(["true", "1", "1.0", "yes", "good", "up"], True) | dict.fromkeys(
    ["false", "0", "0.0", "no", "bad", "down"], False
)
COLUMNS = "|".join([BETTER, WORSE, *THUMBS, *_PROMPTS, *_ANSWERS])
"""Those that are read beside a supervised row's."""


class Judged(NamedTuple):
    """The prompt and the answers are all texts, or all lists of messages."""

    prompt: Text
    good: Text | None
    bad: Text | None
    others: Fields
    """The remaining columns, such as the system prompt and the tools."""
    is_plain_text: bool = False
    """Whether the prompt is only what two texts begin with, and so fits no chat template."""

    def answered(self, answer: Text) -> Fields:
        """As a supervised row, in which only this answer is trained."""
        if isinstance(self.prompt, str):
            return self.others | {"prompt": self.prompt, "completion": answer}
        context = [one | {"weight": 0} if one["role"] == "assistant" else one for one in self.prompt]
        return self.others | {"messages": [*context, *_as_messages(answer, "assistant")]}


def is_a_preference_row(fields: Fields) -> bool:
    """Without a stated task, only true and false count as a thumb. Any other label may be a class."""
    fields = with_plain_names(fields)
    has_an_answer = bool(conversation_column(fields)) or any(name in fields for name in _ANSWERS[:2])
    has_a_thumb = fields.get("kto_tag") is not None or as_text(fields.get("label")).strip().lower() in ("true", "false")
    return (has_an_answer and has_a_thumb) or bool(
        column_of(fields, WORSE) and (has_an_answer or column_of(fields, BETTER))
    )


def column_of(fields: Fields, pattern: str) -> str | None:
    """Of plain names. An empty text counts, unless the row has a thumb, as in a table of both kinds of row."""
    absent: tuple[object, ...] = (None, []) if thumb_column(fields) is None else (None, [], "")
    return next((name for name, value in fields.items() if re.fullmatch(pattern, name) and value not in absent), None)


def thumb_column(fields: Fields) -> str | None:
    return next((name for name in THUMBS if as_text(fields.get(name)).strip()), None)


def read_thumb(fields: Fields) -> bool:
    """Of a row with plain names, which has no worse answer."""
    if (name := thumb_column(fields)) is None:
        raise RowError("it has no 'rejected' answer and no 'label' that is true or false. Add one, or change the task")
    if (text := as_text(fields[name]).strip().lower()) not in _VERDICTS:
        raise RowError(f"its '{name}' is {quoted(text)}. Write true for a good answer and false for a bad one")
    return _VERDICTS[text]


def read_judged(fields: Fields) -> Judged:
    fields = _unwrapped(with_plain_names(fields))
    better, worse = column_of(fields, BETTER), column_of(fields, WORSE)
    is_good = bool(worse) or read_thumb(fields)
    others = {name: cell for name, cell in fields.items() if name not in (better, worse, *THUMBS)}
    prompt = _take_prompt(others)
    prompt, first = (prompt, _text(fields[better])) if better else _take_answer(prompt, others)
    if not worse:
        return _alike(Judged(_required(prompt), first if is_good else None, None if is_good else first, others))
    second = _text(fields[worse])
    if prompt is None or _opens_a_conversation(first):
        return _by_common_start(first, second, others)
    if _opens_a_conversation(second) and isinstance(prompt, list):  # ms-swift's rejected_messages
        return _by_common_start([*prompt, *_as_messages(first, "assistant")], second, others)
    return _alike(Judged(prompt, first, second, others))


def read_asked(fields: Fields) -> Judged:
    """Of any row that has a prompt. Its answer, if it has one, is the good one."""
    if is_a_preference_row(fields):
        return read_judged(fields)
    others = {name: cell for name, cell in _unwrapped(with_plain_names(fields)).items() if name not in THUMBS}
    prompt: Text | None = _required(_take_prompt(others))
    answer = None
    with suppress(RowError):
        prompt, answer = _take_answer(prompt, others)
    return _alike(Judged(_required(prompt), answer, None, others))


def _unwrapped(fields: Fields) -> Fields:
    """OpenAI keeps the messages and the tools in `input`."""
    inner = fields.get("input")
    inner = parsed(inner, "'input'") if isinstance(inner, str) and re.match(r'\s*\{\s*"messages"', inner) else inner
    if isinstance(inner, dict) and "messages" in inner:
        return {name: cell for name, cell in fields.items() if name != "input"} | inner
    return fields


def _take_prompt(others: Fields) -> Text | None:
    if name := conversation_column(others):
        others.pop("prompt", None)  # UltraFeedback repeats the question there.
        return read_messages(others.pop(name))
    if "instruction" in others:
        history = alpaca_history(others)
        instruction, given, _ = (as_text(others.pop(name, None)) for name in _OF_ALPACA)
        asked = "\n\n".join(filter(None, [instruction, given]))
        return [*history, {"role": "user", "content": asked}] if history else asked
    name = next((name for name in _PROMPTS if others.get(name) is not None), None)
    return _text(others.pop(name)) if name else None


def _take_answer(prompt: Text | None, others: Fields) -> tuple[Text | None, Text]:
    """It has a column of its own, or else it ends the conversation."""
    if name := next((name for name in _ANSWERS if others.get(name) is not None), None):
        return prompt, _text(others.pop(name))
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        return prompt[:-1], prompt[-1:]
    raise RowError("it has no answer. Add 'chosen' beside 'rejected', or 'completion' beside 'label'")


def _text(cell: Any) -> Text:
    """An answer may itself be JSON, so a text counts as messages only if it names a speaker."""
    if isinstance(cell, str) and (spells_a_list(cell) or cell.startswith("{")) and re.search('"(role|from)":', cell):
        cell = parsed(cell, "a list of messages")
    turns = [cell] if isinstance(cell, dict) else cell
    are_messages = isinstance(turns, list) and all(isinstance(one, dict) and {"role", "from"} & {*one} for one in turns)
    return read_messages(turns) if are_messages else as_text(cell)


def _required(prompt: Text | None) -> Text:
    if prompt is None:
        raise RowError("it has no prompt. Add the column 'prompt' or 'messages', or name another in data.prompt")
    return prompt


def _opens_a_conversation(answer: Text) -> bool:
    return isinstance(answer, list) and bool(answer) and answer[0]["role"] != "assistant"


def _by_common_start(good: Text, bad: Text, others: Fields) -> Judged:
    if isinstance(good, str) and isinstance(bad, str):
        # White space stays with the word after it, as most tokenizers have it.
        start = re.sub(r"\s*\S*$", "", os.path.commonprefix([good, bad]))  # noqa: RUF071
        return Judged(_required(start or None), good[len(start) :], bad[len(start) :], others, is_plain_text=True)
    good, bad = _as_messages(good, "assistant"), _as_messages(bad, "assistant")
    differing = (at for at, pair in enumerate(zip(good, bad, strict=False)) if pair[0] != pair[1])
    shared = next(differing, min(len(good), len(bad)) - 1)
    return _alike(Judged(_required(good[:shared] or None), good[shared:], bad[shared:], others))


def _alike(judged: Judged) -> Judged:
    if not any(isinstance(part, list) for part in judged[:3]):
        return judged
    prompt = _as_messages(judged.prompt, "user")
    good, bad = (None if answer is None else _as_messages(answer, "assistant") for answer in (judged.good, judged.bad))
    if not prompt or prompt[-1]["role"] == "assistant" or any(map(_opens_a_conversation, filter(None, (good, bad)))):
        raise RowError("its answers must be the assistant's, and follow one prompt that ends in another's message")
    return judged._replace(prompt=prompt, good=good, bad=bad)


def _as_messages(text: Text, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text
