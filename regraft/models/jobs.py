"""The flow's side of creating and merging an adapter. The work itself happens in child processes."""

from pathlib import Path

from regraft import folders
from regraft.config.schema import Dtype, LoraConfig
from regraft.models.base import Base
from regraft.models.card import Card
from regraft.processes.jobs import run_job
from regraft.records import Record, StoredRecord, digest

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PARAMETER_COUNTS = "parameters.json"
MERGE_REPORT = "merge.json"


class AdapterJob(Record):
    base: Base
    card: Card
    lora: LoraConfig
    seed: int
    data: Path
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


def merge_into(out: Path, base: Base, adapter: Path, dtype: Dtype, rows: list[list[int]]) -> None:
    job = MergeJob(base=base, adapter=adapter, dtype=dtype, rows=rows, out=out)
    run_job("Merging", "regraft.models.merging:merge_and_verify", job)
