"""All that a sweep's trials share. None of it comes from the evaluation rows or from `evaluate.sets`."""

from dataclasses import dataclass
from functools import cached_property

from regraft.config import Config
from regraft.config.choosing import Choices, with_choices
from regraft.config.schema import TASK_SECTIONS
from regraft.config.spaces import Space, sweep_space
from regraft.data.census import rows_digest
from regraft.data.chat_template import read_chat_template
from regraft.data.sources import DataFiles
from regraft.data.split import Grouper
from regraft.data.validation import split_alike, split_for_validation
from regraft.errors import InputError
from regraft.evaluation.exams import Exam
from regraft.models.base import pin_base
from regraft.objectives.interface import Objective
from regraft.objectives.registry import resolve_objective
from regraft.promotion.parents import find_parents, parents_in_a_request
from regraft.records import digest
from regraft.runs.identity import exam_digest, settings_digest
from regraft.runs.run import Run
from regraft.runs.validation import RunInputs
from regraft.search.ledger import Search
from regraft.search.sweep.sampling import method_and_count

_WITHOUT_JUDGING: Choices = {
    "evaluate.sets": {},
    "evaluate.templates": {},
    "evaluate.template": None,
    "evaluate.metrics": [],
    "gate.guards": [],
    "data.eval": None,
}
_OF_READING, _LENGTH = ("task", "data"), "data.max_length"
_OF_THE_TOKENS = ("model.base", "model.revision", "model.new_tokens", "task", "data.completion", "data.text")


@dataclass(frozen=True)
class Sweep:
    config: Config
    """With the sweep's metric as its only one."""
    space: Space
    files: DataFiles
    """With the validation rows as the held-out ones."""
    request: str
    """A digest under which MLflow remembers the parents, so that a sweep's own winner does not start another."""

    @cached_property
    def reference(self) -> Run:
        """It is not trained, but all trials sit its exam."""
        return self.run_with({})

    @property
    def exam(self) -> Exam:
        return self.reference.exams[0]

    @property
    def metric(self) -> str:
        return self.reference.config.gate.metric

    @cached_property
    def search(self) -> Search:
        config, varied = self.config, [self.config, *self.space.configs(self.config)]
        settings = config.sweep.model_dump(include={"space", "stop_early"})
        # What is "auto" comes to another value with other choices, so the stated settings count too.
        stated = config.train.model_dump(include={"epochs", "max_steps", "lr"})
        # A choice may name a model or a file whose content changes.
        bases = {pin_base(model).revision for model in {digest(one.model): one.model for one in varied}.values()}
        templates = {read_chat_template(one.data.chat_template) or "" for one in varied}
        trials = self.reference.id, rows_digest(self.files.train), stated, settings, sorted(bases), sorted(templates)
        return Search(model=config.name, kind="sweep", key=digest(trials, exam_digest(self.exam), self.metric))

    def run_with(self, choices: Choices) -> Run:
        return self.inputs_for(with_choices(self.config, choices, "sweep.space"), self.files).run

    def inputs_for(self, config: Config, files: DataFiles) -> RunInputs:
        inputs = RunInputs(config, files)
        if config.lora.parents:
            inputs.parents = find_parents(config.name, config.lora, self.request, inputs.base)
        return inputs


def plan_sweep(config: Config) -> Sweep:
    """Finds bad input before any trial, also what would stop the winner's run, such as a broken evaluation file."""
    space = sweep_space(config)
    method_and_count(config.sweep, space)
    metric = {"gate.metric": config.sweep.metric} if config.sweep.metric else {}
    own = with_choices(config, _shared_choices(space) | _WITHOUT_JUDGING | metric, "sweep.space")
    files = DataFiles(config.data, config.evaluate.sets)
    objective = _require_one_objective(own, space, files)
    if not files.held_out:
        _require_one_split(space.within(*_OF_READING).configs(own), objective, files)
    fraction, task = own.sweep.validation_fraction, [own.task, type(objective).__name__]
    fit, validation = split_for_validation(own.data, files, _grouper(own, objective, files), fraction, task)
    settings = settings_digest(own, pin_base(own.model), parents_in_a_request(own.name, own.lora))
    request = digest(rows_digest(fit + validation), settings, own.sweep.space)
    sweep = Sweep(own, space, files.with_split(fit, validation), request)
    _require_one_measure(sweep)
    sweep.inputs_for(with_choices(config, _shared_choices(space)), files).validate()
    return sweep


def _grouper(config: Config, objective: Objective, files: DataFiles) -> Grouper:
    return Grouper(objective.row_layout(config, files.first_row()), config.data.group_by)


def _shared_choices(space: Space) -> Choices:
    """Those that say how rows are read. The exam has room for the longest rows that any trial takes."""
    lengths = [choices[_LENGTH] for choices in space.within(_LENGTH).variations()]
    return space.within(*_OF_READING).first | ({_LENGTH: max(lengths)} if lengths else {})


def _require_one_objective(config: Config, space: Space, files: DataFiles) -> Objective:
    configs = [config, *space.within("task", *TASK_SECTIONS).configs(config)]
    objective, *others = {resolve_objective(one, lambda: files.first_row().fields) for one in configs}
    if others:
        raise InputError("sweep.space: its choices lead to different objectives. Set task in the config.")
    return objective


def _require_one_split(configs: list[Config], objective: Objective, files: DataFiles) -> None:
    """Otherwise the winner could be evaluated on rows that chose it."""
    if not split_alike([_grouper(config, objective, files) for config in configs], files.train):
        raise InputError(
            "sweep.space: its templates would hold out different rows. "
            "Set data.eval, or data.group_by to a column that tells the rows apart."
        )


def _require_one_measure(sweep: Sweep) -> None:
    is_by_token = sweep.metric in ("loss", "perplexity") and sweep.reference.objective.has_token_loss
    for key in sweep.space.within(*_OF_THE_TOKENS).axes if is_by_token else ():
        raise InputError(
            f"sweep.space: with another {key}, the {sweep.metric} is over other tokens. "
            "Set sweep.metric to one of the answers, such as exact_match, or to loss_per_byte."
        )
