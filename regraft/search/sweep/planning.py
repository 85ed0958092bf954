"""All that a sweep's trials share. None of it comes from the evaluation rows or from `evaluate.sets`."""

from dataclasses import dataclass
from functools import cached_property

from regraft.config import Config
from regraft.config.choosing import Choices, with_choices
from regraft.config.spaces import Space, sweep_space
from regraft.data.census import rows_digest
from regraft.data.embedding.formats import wants_an_embedder
from regraft.data.preparing import prepare_data
from regraft.data.sources import DataFile, find_corpus, find_data
from regraft.data.validation import first_row, grouper_for, split_for_validation
from regraft.errors import InputError
from regraft.evaluation.exams import Exam
from regraft.models.base import describe_base, pin_base
from regraft.models.parents import NO_PARENTS
from regraft.promotion.parents import find_parents
from regraft.records import digest
from regraft.runs.run import Run, plan_run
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
        """The config's own settings. It is not trained, but all trials sit its exam."""
        return self.run_with({})

    @property
    def exam(self) -> Exam:
        return self.reference.exams[0]

    @property
    def metric(self) -> str:
        return self.reference.config.gate.metric

    @cached_property
    def search(self) -> Search:
        settings = self.config.sweep.model_dump(include={"space", "stop_early"})
        bases = [pin_base(config.model) for config in self._varied("model.base", "model.revision")]
        # What is "auto" comes to another value with other choices, so the stated settings count too.
        stated = self.config.train.model_dump(include={"epochs", "max_steps", "lr"})
        key = digest(
            self.reference.id, stated, self.exam.identity(), self.metric, settings, [pin.revision for pin in bases]
        )
        return Search(model=self.config.name, kind="sweep", key=key)

    def run_with(self, choices: Choices) -> Run:
        config = with_choices(self.config, choices, "sweep.space")
        base = describe_base(config.model, headless=self.embeds)
        parents = find_parents(config, self.request, base) if config.lora.parents else NO_PARENTS
        return plan_run(
            config, base, prepare_data(config, base, self.fit, self.validation, parents, self.corpus), parents
        )

    def require_one_yardstick(self) -> None:
        is_by_token = self.metric in ("loss", "perplexity") and not self.embeds
        for key in (key for key in self.space.axes if is_by_token and key in _OF_THE_TOKENS):
            raise InputError(
                f"sweep.space: with another {key}, the {self.metric} is over other tokens. "
                "Set sweep.metric to one of the answers, such as exact_match, or to loss_per_byte."
            )
        row, configs = first_row(self.fit), [self.config, *self._varied("task", "data.prompt", "data.text")]
        if len({grouper_for(config, self.fit, self.embeds).group(row) for config in configs}) > 1:
            raise InputError(
                "sweep.space: its templates read different columns, and so would split the rows differently. "
                "Set data.group_by to a column that tells the rows apart."
            )

    def _varied(self, *keys: str) -> list[Config]:
        return list(self.space.configs_over(keys, self.config))


def plan_sweep(config: Config) -> Sweep:
    """Finds bad input without Prefect or any weights."""
    space = sweep_space(config)
    method_and_count(config.sweep, space)
    train, held_out = find_data(config.data)
    embeds = wants_an_embedder(config, lambda: train)
    fit, validation = split_for_validation(config, grouper_for(config, train, embeds), train, bool(held_out))
    metric = {"gate.metric": config.sweep.metric} if config.sweep.metric else {}
    own = with_choices(config, _WITHOUT_JUDGING | metric)
    request = digest(rows_digest(fit + validation), settings_digest(own, pin_base(own.model)), own.sweep.space)
    sweep = Sweep(own, space, fit, validation, find_corpus(config.data), embeds, request)
    sweep.require_one_yardstick()
    return sweep
