"""A run's first training rows as tokens, to be shown or to check a merge on."""

from dataclasses import asdict
from typing import Any

from regraft.data.embedding.drawing import Drawer, Drawn
from regraft.data.embedding.groups import GroupStore
from regraft.data.embedding.texts import TextEncoder
from regraft.data.examples import UNTRAINED
from regraft.data.store import TokenStore
from regraft.models.tokenizer import load_tokenizer
from regraft.runs.run import Run


def shown_rows(run: Run, count: int) -> list[dict[str, Any]]:
    """For an embedder, the ids are the query's. No token is a label."""
    if not run.base.headless:
        store = TokenStore(run.data.folder)
        return [asdict(store[position]) for position in range(min(count, len(store)))]
    return [
        {
            "input_ids": row.query.input_ids,
            "labels": [UNTRAINED] * len(row.query),
            "passages": [passage.input_ids for passage in row.passages],
        }
        for row in first_rows(run, count)
    ]


def first_rows(run: Run, count: int) -> list[Drawn]:
    """An embedder's, in file order, each as one step might draw it, without mined negatives."""
    summary, store = run.data.summary, GroupStore(run.data.folder)
    assert summary.prompt_format.embedding
    tokenizer = load_tokenizer(run.adapter_job.tokenizer, run.base.trust_remote_code, summary.vocabulary.new_tokens)
    drawer = Drawer(store, TextEncoder(tokenizer, summary.prompt_format.embedding), run.config.embedding)
    return [drawer.draw([position], run.plan.seed, position + 1)[0] for position in range(min(count, len(store)))]
