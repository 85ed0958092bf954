"""Tells from a row's columns which of the well-known layouts it has."""

import re
from functools import lru_cache
from typing import Any

from regraft.config.schema.training import DataConfig
from regraft.config.schema.types import Task
from regraft.data.rows import (
    PASSAGE,
    Fields,
    RowError,
    as_text,
    plain_name,
    with_plain_names,
)
from regraft.images.marks import IMAGES, apart_from_images
from regraft.redaction import quoted

# Beside any other column, "text" is as likely the input of a labelled row as a document.
DOCUMENT_COLUMNS = {"text", PASSAGE, "id", "_id", "title", "url", "source", "date", "timestamp", "meta", "metadata"}
CHAT_COLUMNS = ("messages", "conversations", "conversation", "contents")
COLUMNS_BY_LAYOUT = {
    "chat": CHAT_COLUMNS,
    "pair": ("prompt", "completion"),
    "alpaca": ("instruction", "input", "output", "history"),
}
_ANSWER = r"(responses?|messages|answer|completion|output|text)"
BETTER, WORSE = (
    rf"({_ANSWER}_)?({side})(_{_ANSWER})?" for side in ("chosen|preferred", "rejected|(non_|dis)preferred")
)
_MEDIA = r"(image|video|audio)s?(_(path|url)s?)?"
IMAGE_COLUMN = r"images?(_(path|url)s?)?"
_PARTS_OF_A_ROW, _MOST_INNER_ITEMS = (*CHAT_COLUMNS, "answers", "annotations", "tools"), 20
_VERDICTS = ("true", "false")


def infer_task(fields: Fields, data: DataConfig, section: str = "data") -> Task:
    fields = with_plain_names(fields)
    if data.text:
        return "text"
    layout = "pair" if data.prompt else layout_of(fields)
    if not data.prompt:
        require_supervised(fields, f"{section}.prompt and {section}.completion")
    if layout == "pair":
        return "chat" if data.asks_for_a_chat else "completion"
    if layout in ("chat", "alpaca"):
        return "chat"
    if layout == "text" and set(fields) <= DOCUMENT_COLUMNS:
        return "text"
    raise unknown_layout(fields, section=section)


def is_marks(cell: Any) -> bool:
    return isinstance(cell, str) and not apart_from_images(cell)[1]


def may_have_images(fields: Fields) -> bool:
    """Whether a row without templates is one that a language model answers. An embedder's has a query."""
    names = with_plain_names(fields).keys()
    has_a_prompt = names & {*CHAT_COLUMNS, "prompt", "instruction", "question", "input", "texts"} or any(
        map(is_a_verdict, names)
    )
    return bool(has_a_prompt) and "query" not in names


def require_supervised(fields: Fields, templates: str) -> None:
    """Read as a plain chat, a preference row would teach a bad answer, and a row with an image a blind one."""
    if not (names := _telling_columns(tuple(fields))):
        return
    has_a_layout = layout_of(with_plain_names(fields)) not in (None, "text")
    for name in names:
        plain, is_a_flag = plain_name(name), as_text(fields[name]).strip().lower() in _VERDICTS
        if (plain == "kto_tag" and fields[name] is not None) or (has_a_layout and plain == "label" and is_a_flag):
            raise _preference_row(name, "export only the good rows, without that column")
        if is_a_flag or plain == "label" or fields[name] in (None, "", 0, [], "[]", {}):
            continue
        if re.fullmatch(WORSE, plain) and (has_a_layout or any(re.fullmatch(BETTER, plain_name(n)) for n in names)):
            raise _preference_row(name, f"name their column with {templates}")
        is_read = IMAGES in fields and is_marks(fields[name])
        if has_a_layout and re.fullmatch(_MEDIA, plain) and not is_read:
            raise RowError(
                f"this row has {quoted(name)}, which would not be read: regraft gives images only to a model that "
                f"writes text, and takes no video or audio. Remove such rows, or name the text to read with {templates}"
            )


@lru_cache(maxsize=256)
def _telling_columns(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if re.fullmatch(f"label|kto_tag|{BETTER}|{WORSE}|{_MEDIA}", plain_name(name))]


def _preference_row(column: str, remedy: str) -> RowError:
    return RowError(
        f"this is a preference row (it has {quoted(column)}). To learn from both the good and the bad answers, set "
        f"task: preference. To train on the good answers alone, {remedy}"
    )


def is_a_verdict(column: str) -> bool:
    """Whether it holds a preference row's better or worse answer."""
    return bool(re.fullmatch(f"{BETTER}|{WORSE}|kto_tag", plain_name(column.partition(".")[0])))


def without_verdicts(fields: Fields) -> Fields:
    """A preference row's prompt can be asked like any other."""
    return {
        name: value for name, value in with_plain_names(fields).items() if name != "label" and not is_a_verdict(name)
    }


def conversation_column(fields: Fields) -> str | None:
    """Under its less usual names it must look like a chat, since those are also common for plain text."""
    has_another_layout = any(
        fields.keys() >= set(pair) for pair in (("instruction", "output"), COLUMNS_BY_LAYOUT["pair"])
    )
    present = (
        name for name in (CHAT_COLUMNS[:2] if has_another_layout else CHAT_COLUMNS) if fields.get(name) is not None
    )
    return next(
        (
            name
            for name in present
            if name in CHAT_COLUMNS[:2] or lists_objects(fields[name]) or spells_a_list(fields[name])
        ),
        None,
    )


def spells_a_list(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"\s*\[\s*\{", value))


def layout_of(fields: Fields) -> str | None:
    if conversation_column(fields):
        return "chat"
    if "instruction" in fields and "output" in fields:
        return "alpaca"
    if "prompt" in fields and "completion" in fields:
        return "chat" if isinstance(fields["prompt"], list) else "pair"
    return "text" if "text" in fields else None


def inner_rows(fields: Fields, is_alone: bool) -> str | None:
    """The path of the rows, in a JSON object that only wraps them. Unless it `is_alone` in its file, they are many."""
    path, level, most = "", [fields], 0
    while lists := [
        (name, one)
        for name, one in level[0].items()
        if lists_objects(one) and (not path or name not in _PARTS_OF_A_ROW)
    ]:
        name, inner = max(lists, key=lambda item: len(item[1]))
        path, level, most = f"{path}.0.{name}" if path else name, inner, max(most, len(inner))
    return path if path and (is_alone or most > _MOST_INNER_ITEMS) else None


def lists_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def unknown_layout(fields: Fields, task: Task | None = None, section: str = "data") -> RowError:
    if len(fields) <= 3 and (path := inner_rows(fields, is_alone=False)):
        return RowError(f"the rows seem to be in its list {quoted(path)}. Save one on each line of a .jsonl file")
    columns = ", ".join(quoted(name) for name in fields if name not in (PASSAGE, IMAGES)) or "none"
    return RowError(
        f"its columns ({columns}) are no known layout{f' for the task {task!r}' if task else ''}. Name the columns in "
        f'templates, as in {section}.prompt: "{{question}}\\n" and {section}.completion: "{{answer}}", '
        "or for documents set task: text"
    )
