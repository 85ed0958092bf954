"""A run, with all that is decided before any weights load, and the jobs that it gives to child processes."""

from pathlib import Path

from regraft.config import Config
from regraft.config.spaces import without_lists
from regraft.data.summary import PreparedData
from regraft.evaluation.exams import Exam, plan_exams, resolve_gate
from regraft.home import home
from regraft.models.base import Base
from regraft.models.card import Card, Origin
from regraft.models.jobs import AdapterJob
from regraft.models.parents import NO_PARENTS, Parents
from regraft.models.targets import check_parents, check_targets
from regraft.objectives.interface import Objective, RowSizes
from regraft.promotion.candidate import Candidate
from regraft.records import Record
from regraft.runs.folder import RunFolder
from regraft.runs.identity import run_id
from regraft.training.checkpoints import is_final
from regraft.training.launch import TrainJob
from regraft.training.plan import Plan, make_plan
from regraft.training.setup import Setup, make_setup


class Run(Record):
    """Everything that is decided before any weights load."""

    config: Config
    objective: Objective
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
        return run_id(self.config, self.objective, self.base.pin, self.data.summary, self.plan, self.parents)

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
    def row_sizes(self) -> RowSizes:
        return self.objective.row_sizes(self.train_job)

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
    def candidate(self) -> Candidate:
        return Candidate(self.origin, self.folder, self.base, self.exams, self.config.gate, self.config.shareable())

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
    def train_job(self) -> TrainJob:
        return TrainJob(
            objective=self.objective,
            base=self.base,
            initial_adapter=self.folder.initial_adapter,
            data=self.data.folder,
            plan=self.plan,
            setup=self.setup,
            checkpoints=self.folder.checkpoints,
            history=self.folder.history,
            lr_ratio=self.config.lora.lr_ratio,
            settings=self.objective.training_settings(self),
        )


def plan_run(config: Config, objective: Objective, base: Base, data: PreparedData, parents: Parents) -> Run:
    is_quantized, store = bool(config.model.quantization), objective.open_store(data.folder)
    check_targets(config.lora, base, trains_token_rows=bool(data.summary.vocabulary.trained_ids))
    check_parents(parents, config.lora, base, is_quantized)
    objective.check_trainable(config, data.folder)
    plan = make_plan(config.train, config.lora, config.seed, store, objective.defaults(data.folder), base.shape)
    config = config.model_copy(update={"gate": resolve_gate(config.gate, data.held_out)})
    exams = plan_exams(config.evaluate, config.gate, config.data.max_length, data.held_out, data.sets)
    for exam in exams:
        objective.check_references(exam, parents.tokenizer or base.folder, base.trust_remote_code)
    setup = make_setup((without_lists(config) if config.train.tune else config).train, plan, is_quantized)
    return Run(
        config=config, objective=objective, base=base, data=data, plan=plan, setup=setup, exams=exams, parents=parents
    )
