"""An embedder's first training rows as tokens, to be shown or to check a merge on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from regraft.data.embedding.drawing import Drawer, Drawn
from regraft.data.embedding.groups import GroupStore
from regraft.data.embedding.texts import TextEncoder
from regraft.data.examples import UNTRAINED
from regraft.data.profile import count_duplicates
from regraft.markdown import visible
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.interface import Preview
from regraft.runs.run import Run

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

from rich.text import Text as Styled


def first_rows(run: Run, count: int) -> list[Drawn]:
    """In file order, each as one step might draw it, without mined negatives."""
    summary, store = run.data.summary, GroupStore(run.data.folder)
    assert summary.prompt_format.embedding
    tokenizer = load_tokenizer(run.adapter_job.tokenizer, run.base.trust_remote_code, summary.vocabulary.new_tokens)
    drawer = Drawer(store, TextEncoder(tokenizer, summary.prompt_format.embedding), run.config.embedding)
    return [drawer.draw([position], run.plan.seed, position + 1)[0] for position in range(min(count, len(store)))]


def preview(run: Run, tokenizer: Tokenizer, count: int) -> Preview:
    """No token is a label. Texts become tokens only as they are drawn, so there are no lengths."""
    rows, duplicates = first_rows(run, count), count_duplicates(GroupStore(run.data.folder).row_ids())
    return Preview(
        examples=[
            {
                "input_ids": row.query.input_ids,
                "labels": [UNTRAINED] * len(row.query),
                "passages": [passage.input_ids for passage in row.passages],
            }
            for row in rows
        ],
        lines=[line for number, row in enumerate(rows, 1) for line in _query_with_passages(number, row, tokenizer)],
        profile={"duplicate_rows": duplicates, "lengths": [], "labels": None},
        about_tokens="in queries and their first positives",
    )


def _query_with_passages(number: int, row: Drawn, tokenizer: Tokenizer) -> Iterator[Styled]:
    yield Styled(f"Example {number}, with {len(row.passages) - 1} negatives of its own", style="bold")
    for kind, text in zip(("query", "positive", "negative"), [row.query, *row.passages], strict=False):
        yield Styled.assemble((f"{kind}: ", "bold"), visible(str(tokenizer.decode(text.input_ids))))
    yield Styled()
