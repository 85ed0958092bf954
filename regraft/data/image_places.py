"""Puts a row's images where its text has places for them, or else before the question."""

import re

from regraft.config.yaml_text import map_text
from regraft.data.messages import Message
from regraft.data.rows import ESCAPE_MARK, Fields, RowError
from regraft.images.marks import IMAGES, MARK, PLACEHOLDER, SLOT, keys_in, mark_of


def placed(texts: list[str], marks: str, usual: int = 0) -> list[str]:
    """Each place takes one image, and a single place takes all. Without any, they begin the `usual` text."""
    images, slots = list(map(mark_of, keys_in(marks))), sum(text.count(SLOT) for text in texts)
    if not slots:
        return [marks + text if number == usual else text for number, text in enumerate(texts)]
    if slots != len(images) and not (images and slots == 1):
        raise RowError(f"it has places for {slots} images, but {len(images)} images. Give it one for each place")
    in_order = iter(images if slots > 1 else [marks])
    return [re.sub(SLOT, lambda _: next(in_order), text) for text in texts]


def with_images_placed(messages: list[Message], marks: str) -> list[Message]:
    first_question = next((number for number, one in enumerate(messages) if one["role"] == "user"), 0)
    texts = [as_an_answer(one["content"]) if one["role"] == "assistant" else one["content"] for one in messages]
    contents = placed(texts, marks, first_question)
    for number, (message, content) in enumerate(zip(messages, contents, strict=True), 1):
        if message["role"] == "assistant" and MARK.search(content):
            raise RowError(f"message {number} is an answer with an image, which no model can write. Move the image")
    return [message | {"content": content} for message, content in zip(messages, contents, strict=True)]


def as_an_answer(text: str) -> str:
    """There `<image>` is no place for one, but text, as in a page that is transcribed."""
    return text.replace(SLOT, PLACEHOLDER.replace("<", f"<{ESCAPE_MARK}"))


def beside_images(fields: Fields, marks: str) -> Fields:
    """The row with a column of these images. In its text, `<image>` then stands for a place."""
    placing: Fields = map_text(fields, lambda text: text.replace(PLACEHOLDER, SLOT)) if marks else fields
    return placing | {IMAGES: marks}


def without_images(fields: Fields) -> Fields:
    """With a word in the place of each, for a look at the row's answer that needs no processor."""
    if IMAGES not in fields:
        return fields
    worded: Fields = map_text(fields, lambda text: MARK.sub("image", text).replace(SLOT, "image"))
    return worded | {name: "" for name, cell in fields.items() if cell == fields[IMAGES]}
