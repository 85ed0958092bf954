"""Names a run by what its weights depend on, and lays out its folder."""

from collections.abc import Callable
from pathlib import Path

from regraft.config import Config
from regraft.config.spaces import tune_space, without_lists
from regraft.data.embedding.checks import check_trainable
from regraft.data.embedding.formats import wants_an_embedder
from regraft.data.embedding.groups import GroupStore
from regraft.data.embedding.passages import TRAINED
from regraft.data.files import DataFile
from regraft.data.preparing import prepare_data
from regraft.data.sources import find_data
from regraft.data.store import TokenStore
from regraft.data.summary import PreparedData
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.embedding.jobs import CorpusVectors, MiningJob
from regraft.evaluation.exams import Exam, check_references, plan_exams, with_gate_for
from regraft.home import home
from regraft.models.base import Base, describe_base
from regraft.models.card import Card, Origin
from regraft.models.embedding_format import EmbeddingFormat
from regraft.models.jobs import AdapterJob
from regraft.models.machine import resolve_precision
from regraft.models.parents import NO_PARENTS, Parents
from regraft.models.targets import check_parents, check_targets
from regraft.processes.jobs import run_job
from regraft.records import Record, digest
from regraft.storage.remote import Remote
from regraft.training.checkpoints import is_final
from regraft.training.launch import TrainJob
from regraft.training.plan import Plan, make_plan
from regraft.training.setup import Setup, make_setup


class RunFolder(Record):
    root: Path

    @property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @property
    def initial_adapter(self) -> Path:
        return self.root / "initial"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def history(self) -> Path:
        return self.root / "steps.jsonl"

    @property
    def adapter(self) -> Path:
        return self.root / "adapter"

    @property
    def probe_rows(self) -> Path:
        return self.root / "probe_rows.json"

    @property
    def merged(self) -> Path:
        return self.root / "merged"

    @property
    def eval(self) -> Path:
        return self.root / "eval"

    @property
    def result(self) -> Path:
        return self.root / "result.json"

    @property
    def trimmed(self) -> Path:
        """Exists while the large files are missing on purpose."""
        return self.root / "trimmed"

    @property
    def report(self) -> Path:
        return self.root / "report.html"


class Run(Record):
    """Everything that is decided before any weights load."""

    config: Config
    base: Base
    data: PreparedData
    plan: Plan
    setup: Setup
    exams: list[Exam]
    parents: Parents = NO_PARENTS
    place: Path | None = None
    """A trial's folder, since it is not kept among the runs."""

    @property
    def id(self) -> str:
        summary = self.data.summary
        trained_on = summary.counts.digest, summary.tokens_digest, summary.prompt_format, summary.vocabulary
        experiment = self.config.lora.identity(), self.plan, *self.config.model.rounding, *self.parents.identity
        return digest(self.base.pin.revision, trained_on, *experiment, *self._contrast)[:12]

    @property
    def _contrast(self) -> tuple[object, ...]:
        """The `embedding` keys that are not in the prompt format. It is empty for a language model."""
        in_format = set(EmbeddingFormat.model_fields)
        return (self.config.embedding.model_dump(exclude=in_format),) if self.base.headless else ()

    @property
    def name(self) -> str:
        return f"{self.config.name}-{self.id}"

    @property
    def folder(self) -> RunFolder:
        return RunFolder(root=self.place or home("runs") / self.name)

    @property
    def is_trained(self) -> bool:
        return is_final(self.folder.adapter, self.plan.steps)

    @property
    def longest_row(self) -> int:
        """In tokens. For an embedder, the most that a text may have."""
        folder = self.data.folder
        return self.data.summary.max_length if self.base.headless else int(TokenStore(folder).index["length"].max())

    @property
    def origin(self) -> Origin:
        counts = self.data.summary.counts
        return Origin(name=self.config.name, run=self.name, data_digest=counts.digest, train_rows=counts.train_rows)

    @property
    def card(self) -> Card:
        card = Card(
            base=self.base.pin,
            prompt_format=self.data.summary.prompt_format,
            vocabulary=self.data.summary.vocabulary,
            quantization=self.config.model.quantization,
            origin=self.origin,
        )
        return card.at_step(0, self.plan.steps)

    @property
    def adapter_job(self) -> AdapterJob:
        return AdapterJob(
            base=self.base,
            card=self.card,
            lora=self.config.lora,
            seed=self.plan.seed,
            data=self.data.folder,
            out=self.folder.initial_adapter,
            parents=self.parents,
        )

    @property
    def mining_job(self) -> MiningJob | None:
        settings, summary, base = self.config.embedding, self.data.summary, self.base
        if not (settings.mine_negatives and (embedding := summary.prompt_format.embedding)):
            return None
        miner = Contestant(
            title="the base",
            folder=base.folder,
            content=base.pin.revision,
            card=None,
            # The precision in which evaluation will load it, so that the two share the corpus's vectors.
            dtype=resolve_precision(self.plan.precision),
            trust_remote_code=base.trust_remote_code,
        )
        vectors = CorpusVectors(contestant=miner, embedding=embedding, folder=self.data.folder, name=TRAINED)
        count, margin = settings.mine_negatives, settings.mining_margin
        return MiningJob(vectors=vectors, count=count, margin=margin, rows_digest=summary.tokens_digest)

    @property
    def train_job(self) -> TrainJob:
        return TrainJob(
            base=self.base,
            initial_adapter=self.folder.initial_adapter,
            data=self.data.folder,
            plan=self.plan,
            setup=self.setup,
            checkpoints=self.folder.checkpoints,
            history=self.folder.history,
            lr_ratio=self.config.lora.lr_ratio,
            embedding=self.config.embedding,
            negatives=mining.file if (mining := self.mining_job) else None,
        )


def plan_run(config: Config, base: Base, data: PreparedData, parents: Parents = NO_PARENTS) -> Run:
    check_targets(config.lora, base, trains_token_rows=bool(data.summary.vocabulary.trained_ids))
    check_parents(parents, config.lora, base, is_quantized=bool(config.model.quantization))
    config = with_gate_for(config, data.held_out)
    store = GroupStore(data.folder) if base.headless else TokenStore(data.folder)
    if isinstance(store, GroupStore):
        check_trainable(config, store)
    plan = make_plan(config, store, base.shape)
    exams = plan_exams(config, data.held_out, data.sets)
    for exam in exams:
        check_references(exam, parents.tokenizer or base.folder, base.trust_remote_code)
    setup = make_setup(without_lists(config) if config.train.tune else config, plan)
    return Run(config=config, base=base, data=data, plan=plan, setup=setup, exams=exams, parents=parents)


def rehearse(
    config: Config,
    files: tuple[list[DataFile], list[DataFile]] | None = None,
    find_parents: Callable[[Base], Parents] | None = None,
) -> Run:
    """Finds bad input without Prefect or the base's weights. What it prepares is cached for the flow."""
    assert find_parents or not config.lora.parents
    if config.train.tune:
        tune_space(config)
    if config.storage:
        Remote.open(config.storage, "storage")
    train, held_out = files or find_data(config.data)
    base = describe_base(config.model, headless=wants_an_embedder(config, lambda: train))
    parents = find_parents(base) if find_parents else NO_PARENTS
    run = plan_run(config, base, prepare_data(config, base, train, held_out, parents), parents)
    if config.train.deepspeed:
        run_job("Checking train.deepspeed", "regraft.training.startup:check_config", run.setup)
    return run
