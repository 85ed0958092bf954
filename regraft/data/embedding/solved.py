"""The solved examples that stand before an in-context query."""

from collections.abc import Iterable
from itertools import islice

from regraft.config.embedding import EmbeddingConfig, SolvedExample
from regraft.data.embedding.groups import Group, GroupStore
from regraft.data.embedding.texts import TextEncoder
from regraft.errors import InputError


def example_from(group: Group, store: GroupStore, encoder: TextEncoder, length: int) -> SolvedExample:
    """In a clustering task the answer is the category, and not another member of it."""
    is_clustered = group.kind == "symmetric_clustering" and group.category
    response = str(group.category) if is_clustered else store.passages.with_id(group.positives[0]).words
    return SolvedExample(query=encoder.cut(group.query.words, length), response=encoder.cut(response, length))


def count_fitting(solved: list[str], instruction: str | None, encoder: TextEncoder) -> int:
    """Examples may take half of the length limit. The rest is the query's."""

    def fits(count: int) -> bool:
        return encoder.count(encoder.format.before_query(instruction, solved[:count])) <= encoder.format.max_length // 2

    return next(filter(fits, range(len(solved), 0, -1)), 0)


def fixed_examples(settings: EmbeddingConfig, store: GroupStore | None, encoder: TextEncoder) -> list[SolvedExample]:
    """Those that are listed, or the training rows with the lowest ids, which seldom change as the data grows."""
    listed = settings.examples
    examples = listed if isinstance(listed, list) else list(islice(_candidates(settings, store, encoder), listed))
    fitting = count_fitting(list(map(encoder.format.solved, examples)), None, encoder)
    if fitting < len(examples):
        raise InputError(
            f"embedding.examples: {fitting} of {len(examples)} fit into half of the length limit "
            f"({encoder.format.max_length} tokens). "
            "Use fewer, lower embedding.example_length, or raise data.max_length."
        )
    return examples


def _candidates(settings: EmbeddingConfig, store: GroupStore | None, encoder: TextEncoder) -> Iterable[SolvedExample]:
    seen: set[str] = set()
    for group in map(store.__getitem__, store.canonical_order()) if store else ():
        if store and group.query.instruction in (None, encoder.format.instruction) and group.query.words not in seen:
            seen.add(group.query.words)
            yield example_from(group, store, encoder, settings.example_length)
