"""What `regraft check` shows of a language model's training rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich.text import Text

from regraft.data.stats import PreparedData, count_duplicates, label_balance, length_histogram
from regraft.data.store import TokenStore
from regraft.data.tokenize import UNTRAINED, Example
from regraft.images.marks import count_image_tokens, decoded
from regraft.objectives.interface import Preview
from regraft.redaction import visible

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

# Brackets as well as colour, so that the marks survive a pipe.
_OPEN, _CLOSE = "⟦", "⟧"


def show(
    data: PreparedData, tokenizer: Tokenizer, count: int, title: Callable[[int], str] = lambda at: f"Example {at + 1}"
) -> Preview:
    store, decode = TokenStore(data.folder), partial(tokenizer.decode, skip_special_tokens=True)
    first = {position: store[position] for position in range(min(count, len(store)))}
    examples = {title(position): example for position, example in first.items() if example}
    return Preview(
        examples=[_as_the_model_has_it(one, data.summary.image_token_id) for one in examples.values()],
        lines=[line for name, one in examples.items() for line in _trained_example(name, one, tokenizer)],
        profile={
            "duplicate_rows": count_duplicates(store.row_ids()),
            "lengths": [one.model_dump() for one in length_histogram(store)],
            "labels": label_balance(store, lambda ids: str(decode(ids)).strip()),
        },
        about_tokens=f"of which {data.summary.counts.label_tokens:,} are trained",
    )


def _as_the_model_has_it(example: Example, image_token_id: int | None) -> dict[str, Any]:
    if image_token_id is None:
        return asdict(example)
    ids = [image_token_id if token < 0 else token for token in example.input_ids]
    return asdict(example) | {"input_ids": ids, "image_tokens": count_image_tokens(example.input_ids)}


def _trained_example(title: str, example: Example, tokenizer: Tokenizer) -> list[Text]:
    of_images = f"{count} of them image tokens, " if (count := count_image_tokens(example.input_ids)) else ""
    heading = f"{title}: {len(example)} tokens, {of_images}{example.label_count} {_OPEN}trained{_CLOSE}"
    return [Text(heading, style="bold"), _marked(example, tokenizer), Text()]


def _marked(example: Example, tokenizer: Tokenizer) -> Text:
    marked, end, shown = Text(), 0, ""
    for is_trained, labels in groupby(example.labels, key=lambda label: label != UNTRAINED):
        end += len(list(labels))
        # Decoding from the start keeps the spaces that a tokenizer drops at the start of a text.
        so_far = decoded(
            example.input_ids[:end], lambda ids: str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        )
        span, shown = visible(so_far[len(shown) :]), so_far
        marked.append(f"{_OPEN}{span}{_CLOSE}" if is_trained else span, style="bold green" if is_trained else "dim")
    return marked
