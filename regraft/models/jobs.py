"""The flow's side of creating, converting and merging an adapter. The work itself happens in child processes."""

from pathlib import Path
from typing import Literal

from regraft import folders
from regraft.config.schema import Dtype, LoraConfig
from regraft.models.base import Base, fetch_weights
from regraft.models.card import Card
from regraft.models.parents import NO_PARENTS, Parents
from regraft.models.saved import SavedAdapter
from regraft.processes.jobs import run_job
from regraft.records import Record, StoredRecord, digest

PARAMETER_COUNTS = "parameters.json"
MERGE_REPORT = "merge.json"


class AdapterJob(Record):
    base: Base
    card: Card
    lora: LoraConfig
    seed: int
    data: Path
    out: Path
    parents: Parents = NO_PARENTS

    @property
    def tokenizer(self) -> Path:
        return self.parents.tokenizer or self.base.folder


class ConversionJob(Record):
    saved: SavedAdapter
    base: Base
    out: Path


class ParameterCounts(StoredRecord):
    trainable: int
    total: int


class MergeJob(Record):
    base: Base
    adapter: Path
    dtype: Dtype
    rows: list[list[int]]
    """Token ids on which the merged files are compared with the adapter; when empty, built-in sentences are used."""
    out: Path


class MergeReport(StoredRecord):
    dtype: Dtype
    compared: Literal["logits", "states"] = "logits"
    """An embedder has no logits, and its last layer's states stand in for them."""
    max_logit_diff: float
    top1_agreement: float
    drift: float
    """The root mean square of the logits' difference between the merged files and base + adapter in fp32."""
    tolerance: float
    """The largest drift that passes."""
    adapter_effect: float
    """The same measure between the base and base + adapter."""


def ensure_initial_adapter(job: AdapterJob) -> bool:
    """Writes the step-0 adapter with its tokenizer. Returns whether an earlier one was reused."""

    def build(out: Path) -> None:
        run_job("Creating the adapter", "regraft.models.adapter:create_adapter", job.model_copy(update={"out": out}))

    card = job.card
    made_from = job.base.pin.revision, card.prompt_format, card.vocabulary, card.origin, job.lora.identity(), job.seed
    return folders.ensure(job.out, digest(*made_from), build)


def standard_adapter(saved: SavedAdapter, base: Base) -> Path:
    """Its own folder, or a converted copy in the cache."""
    if saved.is_standard:
        return saved.folder

    def build(out: Path) -> None:
        fetch_weights(base)
        job = ConversionJob(saved=saved, base=base, out=out)
        run_job("Reading the adapter", "regraft.models.converting:convert_adapter", job)

    key = digest(saved.content, base.pin, base.head)
    return folders.cached("adapters", key, build)


def merge_into(out: Path, base: Base, adapter: Path, dtype: Dtype, rows: list[list[int]]) -> None:
    job = MergeJob(base=base, adapter=adapter, dtype=dtype, rows=rows, out=out)
    run_job("Merging", "regraft.models.merging:merge_and_verify", job)
