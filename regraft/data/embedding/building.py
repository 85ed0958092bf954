"""One pass over an embedder's files, which writes the training rows, the held-out rows and the corpus."""

from array import array
from collections.abc import Iterator
from pathlib import Path

from regraft.config import Config
from regraft.data.embedding import formats
from regraft.data.embedding.groups import GroupStore, GroupWriter
from regraft.data.embedding.held_out import HeldOutWriter, held_out_digest, read_corpus
from regraft.data.embedding.layouts import Judged, PairLayout, ScoredPair, is_flag_embedding, shares_negatives
from regraft.data.embedding.texts import TextEncoder
from regraft.data.files import DataFile
from regraft.data.rows import Row
from regraft.data.sources import DataFiles, corpus_files
from regraft.data.split import Grouper, sided_files
from regraft.data.summary import SUMMARY, DataCounts, DataSummary
from regraft.data.tally import NOTHING_HELD_OUT, OVERLAP, Tally
from regraft.models.base import Base
from regraft.models.card import PromptFormat, Vocabulary
from regraft.models.parents import Parents
from regraft.models.tokenizer import load_tokenizer
from regraft.models.trained_rows import TrainedRows, save_trained_rows

_ROWS_AT_ONCE = 512


class EmbeddingBuilder:
    def __init__(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> None:
        self._config, self._base = config, base
        self._train, self._held_out, self._corpus = files.train, files.held_out, files.corpus
        self._new_tokens = list(dict.fromkeys([*parents.tokens, *formats.new_tokens_of(config)]))
        self._tokenizer = load_tokenizer(parents.tokenizer or base.folder, base.trust_remote_code, self._new_tokens)
        bases_own = load_tokenizer(base.folder, base.trust_remote_code) if parents.tokenizer else self._tokenizer
        self._own_format = formats.own_format(base.folder, base.shape, bases_own)
        self._tally, self._trained_queries = Tally(), array("Q")
        self._held_out_queries: list[tuple[str, list[int]]] = []

    def write(self, out: Path) -> None:
        self._read(out)
        store = GroupStore(out)
        save_trained_rows(out, store.row_ids(), self._trained_queries)
        embedding = formats.choose_embedding_format(
            self._config, self._own_format, self._base.shape, self._tokenizer, store
        )
        counts = self._count(store, TextEncoder(self._tokenizer, embedding), out)
        ids = self._tokenizer.get_vocab()
        DataSummary(
            counts=counts,
            prompt_format=PromptFormat(task="embedding", embedding=embedding),
            vocabulary=Vocabulary(
                new_tokens=self._new_tokens,
                trained_ids=sorted({ids[token] for token in formats.new_tokens_of(self._config)}),
                stop_ids=[],
            ),
            max_length=embedding.max_length,
            tokens_digest=store.content_digest(),
            eval_digest=held_out_digest(out),
            warnings=list(self._warnings(counts, embedding.max_length)),
        ).save(out / SUMMARY)

    def _read(self, out: Path) -> None:
        data = self._config.data
        layout = PairLayout(data.prompt, data.completion)
        grouper = Grouper(layout, data.group_by)
        with GroupWriter(out) as groups, HeldOutWriter(out, grouper, self._tally, bool(self._corpus)) as held_out:
            held_out.corpus.add(read_corpus(corpus_files(self._corpus, self._train + self._held_out)))
            if self._config.embedding.mine_negatives:
                groups.passages.add(read_corpus(corpus_files(self._corpus, self._train)))
            for file, row, is_held_out in sided_files(data, grouper, self._train, self._held_out):
                sample = layout.of(row)
                held_out.see(row, sample, is_held_out)
                if is_held_out:
                    self._held_out_queries.append((row.origin, sample.hashes))
                else:
                    self._train_on(sample, row, file, groups)

    def _train_on(self, sample: Judged | ScoredPair, row: Row, file: DataFile, groups: GroupWriter) -> None:
        if isinstance(sample, ScoredPair):
            raise row.error(
                "this is a pair with a score, which can only be evaluated. Name the file in data.eval or "
                "evaluate.sets. To train on its good pairs, keep only those, without the score"
            )
        # FlagEmbedding's files are tasks of their own. Plain pairs may be one export in many files.
        pool = int(file.address[:15], 16) if is_flag_embedding(row.fields) else shares_negatives(file)
        groups.add(sample, row.id, file.weight, pool, shares_negatives(file))
        self._trained_queries.extend(sample.hashes)

    def _count(self, store: GroupStore, encoder: TextEncoder, out: Path) -> DataCounts:
        trained = TrainedRows(out)
        overlapping = [origin for origin, hashes in self._held_out_queries if trained.has_any(hashes)]
        for origin in overlapping:
            self._tally.note(origin, OVERLAP)
        tokens = truncated = 0
        for length, is_cut in _measure(store, encoder):
            tokens, truncated = tokens + length, truncated + is_cut
        return DataCounts(
            train_rows=len(store),
            eval_rows=len(self._held_out_queries),
            dropped_rows=0,
            truncated_rows=truncated,
            overlapping_rows=len(overlapping),
            train_sequences=len(store),
            train_tokens=tokens,
            label_tokens=tokens,
            digest=store.rows_digest(),
        )

    def _warnings(self, counts: DataCounts, limit: int) -> Iterator[str]:
        yield from self._tally.sentences()
        if counts.truncated_rows:
            whose = "data.max_length" if limit < self._own_format.max_length else "the model's own limit"
            yield f"In {counts.truncated_rows:,} of the training rows a text is cut to {limit} tokens, {whose}."
        if not counts.eval_rows:
            yield NOTHING_HELD_OUT


def _measure(store: GroupStore, encoder: TextEncoder) -> Iterator[tuple[int, bool]]:
    """The tokens of each row's query and first positive, and whether either is cut."""
    for start in range(0, len(store), _ROWS_AT_ONCE):
        groups = [store[position] for position in range(start, min(start + _ROWS_AT_ONCE, len(store)))]
        queries = encoder.queries([group.query for group in groups], [[]] * len(groups))
        positives = encoder.passages([store.passages.with_id(group.positives[0]) for group in groups])
        for pair in zip(queries, positives, strict=True):
            yield sum(map(len, pair)), any(tokens.truncated for tokens in pair)
