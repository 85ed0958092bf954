"""All that a sweep's trials share. None of it comes from the evaluation rows or from `evaluate.sets`."""

from dataclasses import dataclass
from functools import cached_property, partial

from regraft.config import Config
from regraft.config.choosing import Choices, with_choices
from regraft.config.spaces import Space, sweep_space
from regraft.data.census import rows_digest
from regraft.data.chat_template import read_chat_template
from regraft.data.embedding.formats import wants_an_embedder
from regraft.data.files import DataFile
from regraft.data.preparing import prepare_data
from regraft.data.sources import find_corpus, find_data
from regraft.data.validation import split_alike, split_for_validation
from regraft.errors import InputError
from regraft.evaluation.exams import Exam
from regraft.models.base import Base, describe_base, pin_base
from regraft.models.parents import NO_PARENTS, Parents
from regraft.promotion.parents import find_parents
from regraft.records import digest
from regraft.runs.run import Run, plan_run, rehearse
from regraft.scheduling.intake import settings_digest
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
    fit: list[DataFile]
    validation: list[DataFile]
    corpus: list[DataFile]
    embeds: bool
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
        trials = self.reference.id, rows_digest(self.fit), stated, settings, sorted(bases), sorted(templates)
        return Search(model=config.name, kind="sweep", key=digest(trials, self.exam.identity(), self.metric))

    def run_with(self, choices: Choices) -> Run:
        config = with_choices(self.config, choices, "sweep.space")
        base = describe_base(config.model, headless=self.embeds)
        parents = self.parents_of(config, base)
        return plan_run(
            config, base, prepare_data(config, base, self.fit, self.validation, parents, self.corpus), parents
        )

    def parents_of(self, config: Config, base: Base) -> Parents:
        return find_parents(config, self.request, base) if config.lora.parents else NO_PARENTS


def plan_sweep(config: Config) -> Sweep:
    """Finds bad input without Prefect or any weights."""
    space = sweep_space(config)
    method_and_count(config.sweep, space)
    metric = {"gate.metric": config.sweep.metric} if config.sweep.metric else {}
    own = with_choices(config, _shared_choices(space) | _WITHOUT_JUDGING | metric, "sweep.space")
    train, held_out = find_data(config.data)
    embeds = wants_an_embedder(own, lambda: train)
    _require_one_task(own, space, train, embeds)
    if not held_out:
        _require_one_split(own, space, train, embeds)
    fit, validation = split_for_validation(own, train, embeds, bool(held_out))
    request = digest(rows_digest(fit + validation), settings_digest(own, pin_base(own.model)), own.sweep.space)
    sweep = Sweep(own, space, fit, validation, find_corpus(config.data), embeds, request)
    _require_one_measure(sweep)
    return sweep


def rehearse_winner(config: Config, sweep: Sweep) -> None:
    """Finds what would stop the winner's run, such as a broken evaluation file, before the trials and not after."""
    winner = with_choices(config, _shared_choices(sweep.space))
    rehearse(winner, find_parents=partial(sweep.parents_of, winner))


def _shared_choices(space: Space) -> Choices:
    """Those that say how rows are read. The exam has room for the longest rows that any trial takes."""
    lengths = [choices[_LENGTH] for choices in space.within(_LENGTH).variations()]
    return space.within(*_OF_READING).first | ({_LENGTH: max(lengths)} if lengths else {})


def _require_one_task(config: Config, space: Space, train: list[DataFile], embeds: bool) -> None:
    if any(
        wants_an_embedder(one, lambda: train) != embeds for one in space.within("task", "embedding").configs(config)
    ):
        raise InputError("sweep.space: only some of its choices make an embedder. Set task in the config.")


def _require_one_split(config: Config, space: Space, train: list[DataFile], embeds: bool) -> None:
    """Otherwise the winner could be evaluated on rows that chose it."""
    if not split_alike(space.within(*_OF_READING).configs(config), train, embeds):
        raise InputError(
            "sweep.space: its templates would hold out different rows. "
            "Set data.eval, or data.group_by to a column that tells the rows apart."
        )


def _require_one_measure(sweep: Sweep) -> None:
    is_by_token = sweep.metric in ("loss", "perplexity") and not sweep.embeds
    for key in sweep.space.within(*_OF_THE_TOKENS).axes if is_by_token else ():
        raise InputError(
            f"sweep.space: with another {key}, the {sweep.metric} is over other tokens. "
            "Set sweep.metric to one of the answers, such as exact_match, or to loss_per_byte."
        )
