"""A run, with all that is decided before any weights load, and the jobs that it gives to child processes."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.config import Config
from regraft.config.search_space import without_lists
from regraft.data.stats import PreparedData
from regraft.errors import InputError
from regraft.evaluation.eval_sets import EvalSet, plan_eval_sets, resolve_gate
from regraft.evaluation.rewards.records import Scorers
from regraft.evaluation.suites import Suite, find_suites
from regraft.lora.jobs import AdapterJob, check_parents, check_targets, ensure_initial_adapter
from regraft.lora.parents import NO_PARENTS, Parents
from regraft.merge.jobs import ProbeRows, merge_into, resolve_merge_dtype
from regraft.models.base import Base, fetch_weights
from regraft.models.metadata import METADATA_FILE, TOKENIZATION, ModelMetadata, Origin
from regraft.objectives.interface import Objective, RowSizes
from regraft.records import Record, digest
from regraft.runs.folder import RunFolder
from regraft.runs.identity import run_id
from regraft.runs.scorers import find_scorers
from regraft.system import folders
from regraft.system.folders import home
from regraft.training.checkpoints import ensure_final_adapter, is_final
from regraft.training.engine_setup import EngineSetup, make_setup
from regraft.training.kind import TrainingKind
from regraft.training.launch import TrainJob
from regraft.training.schedule import Plan, Replay, make_plan

if TYPE_CHECKING:
    from regraft.registry.promotion import Candidate

# The comparison holds four fp32 logit matrices of this many positions.
_PROBE_ROWS, _PROBE_LENGTH = 6, 192


class Run(Record):
    """Everything that is decided before any weights load."""

    config: Config
    objective: Objective
    base: Base
    data: PreparedData
    plan: Plan
    setup: EngineSetup
    eval_sets: list[EvalSet]
    suites: list[Suite] = []
    parents: Parents = NO_PARENTS
    place: Path | None = None
    """A trial's folder, since it is not kept among the runs."""
    kind: TrainingKind | None = None
    """Only with `retrain.incremental`."""

    @property
    def scorers(self) -> Scorers | None:
        return self.eval_sets[0].scorers

    @property
    def id(self) -> str:
        return run_id(
            self.config, self.objective, self.base.pin, self.data.summary, self.plan, self.parents, self.scorers
        )

    @property
    def name(self) -> str:
        return f"{self.config.name}-{self.id}"

    @property
    def task(self) -> str:
        return self.config.task or self.data.summary.rows_format.task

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
    def metadata(self) -> ModelMetadata:
        metadata = ModelMetadata(
            base=self.base.pin,
            prompt_format=self.data.summary.prompt_format,
            vocabulary=self.data.summary.vocabulary,
            quantization=self.config.model.quantization,
            origin=self.origin,
            tokenization=TOKENIZATION,
        )
        return metadata.at_step(0, self.plan.steps)

    @property
    def candidate(self) -> "Candidate":
        from regraft.registry.promotion import Candidate  # It needs MLflow, which a run can do without.

        judged_by = self.eval_sets, self.config.gate
        base_adapter = partial(self.objective.base_adapter, self)
        return Candidate(self.origin, self.folder, self.base, *judged_by, self.config.shareable(), base_adapter)

    @property
    def adapter_job(self) -> AdapterJob:
        return AdapterJob(
            base=self.base,
            metadata=self.metadata,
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
            trains_all=self.config.lora.whole_modules == "all",
            settings=self.objective.training_settings(self),
        )


def plan_run(
    config: Config, objective: Objective, base: Base, data: PreparedData, parents: Parents, replay: Replay | None = None
) -> Run:
    config = objective.with_defaults(config)
    is_quantized, store = bool(config.model.quantization), objective.open_store(data.folder)
    check_targets(config.lora, base, trains_token_rows=bool(data.summary.vocabulary.trained_ids))
    if config.lora.vision and not data.summary.prompt_format.vision:
        raise InputError("lora.vision needs training rows with images. Set data.images, or remove it.")
    check_parents(parents, config.lora, base, is_quantized)
    objective.check_trainable(config, data.folder)
    plan = make_plan(config.train, config.lora, config.seed, store, objective.defaults(data.folder), base.shape)
    plan = plan.as_an_increment(store, replay) if replay else plan
    config = config.model_copy(update={"gate": resolve_gate(config.gate, data.held_out)})
    rows = data.held_out, data.sets
    eval_sets = plan_eval_sets(
        config.evaluate, config.gate, config.data.max_length, *rows, find_scorers(config, objective)
    )
    for eval_set in eval_sets:
        objective.check_references(eval_set, parents.tokenizer or base.folder, base.trust_remote_code)
    setup = make_setup((without_lists(config) if config.train.tune else config).train, plan, is_quantized)
    return Run(
        config=config,
        objective=objective,
        base=base,
        data=data,
        plan=plan,
        setup=setup,
        eval_sets=eval_sets,
        suites=find_suites(config.evaluate.suites, config.gate.guards, data.summary.prompt_format.objective),
        parents=parents,
    )


def ready_for_training(run: Run) -> None:
    """In a flow, each of these is a task."""
    fetch_weights(run.base)
    ensure_initial_adapter(run.adapter_job)
    for step in run.objective.extra_steps(run).values():
        step()


def ensure_adapter(run: Run) -> bool:
    """From the last checkpoint. Returns whether it was there already."""
    finish = partial(run.objective.finish_adapter, run)
    return ensure_final_adapter(run.folder.checkpoints, run.plan.steps, run.folder.adapter, finish)


def ensure_merged(run: Run) -> bool:
    """Returns whether the merged files were there already."""
    folder, rows = run.folder, [row[-_PROBE_LENGTH:] for row in run.objective.probe_rows(run, _PROBE_ROWS)]
    ProbeRows(input_ids=rows).save(folder.probe_rows)
    dtype = resolve_merge_dtype(run.config.merge.dtype, ModelMetadata.load(folder.adapter / METADATA_FILE))
    key = digest(folders.content_digest(folder.adapter), run.base.pin.revision, dtype)
    return folders.ensure(folder.merged, key, lambda out: merge_into(out, run.base, folder.adapter, dtype, rows))
