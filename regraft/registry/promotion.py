"""Finds the champion that a run's candidate must beat, and promotes the candidate if the gate says so."""

import logging
from dataclasses import dataclass
from typing import Any

from regraft.config.schema.evaluation import GateConfig
from regraft.errors import InputError, RegraftError
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.results import EvalFolder
from regraft.gate.policy import Decision, GateOutcome, Verdict, judge
from regraft.inference.eval_model import EvalModel
from regraft.lora.lookup import LoadOptions
from regraft.models.base import Base
from regraft.models.metadata import Origin
from regraft.records import Record
from regraft.registry.client import Registry
from regraft.registry.lookup import of_published, of_version
from regraft.registry.transfer import Lineage, ModelFiles, upload_entry
from regraft.registry.versions import CHALLENGER, CHAMPION, Action, RegistryState, Version
from regraft.runs.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """A run's merged model, and how it is to be judged."""

    origin: Origin
    folder: RunFolder
    base: Base
    eval_sets: list[EvalSet]
    gate: GateConfig
    config: dict[str, Any]
    """For its lineage."""


class Comparison(Record):
    champion: Version | None
    """When the comparison began."""
    rival: Version | None
    """The version to beat. None stands for the base."""
    eval_models: dict[str, EvalModel]

    @property
    def titles(self) -> dict[str, str]:
        return {role: eval_model.title for role, eval_model in self.eval_models.items()}


def plan_comparison(run: Candidate) -> Comparison:
    loading = LoadOptions(trust_remote_code=run.base.trust_remote_code)
    candidate = of_published(run.folder.merged, "the candidate", loading)
    untrained = {"title": "the base", "folder": run.base.folder, "content": run.base.pin.revision, "metadata": None}
    eval_models = {"candidate": candidate, "base": candidate.model_copy(update=untrained)}
    state = Registry(run.origin.name).read()
    rival = champion = state.champion
    if champion and champion == state.registered_version(run.origin.run, candidate.content):
        # A repeated run keeps the comparison that made it champion, rather than overwrite it with one against itself.
        rival = state.versions.get(champion.first_rival or 0)
    if rival:
        try:
            eval_models["champion"] = _entered(rival, run.eval_sets, loading)
        except RegraftError as error:
            if rival == champion:
                raise
            log.warning("%s is out of service and left out of the scores: %s", rival.title.capitalize(), error)
            rival = None
    return Comparison(champion=champion, rival=rival, eval_models=eval_models)


def _entered(version: Version, eval_sets: list[EvalSet], loading: LoadOptions) -> EvalModel:
    eval_model = of_version(version, loading).model_copy(update={"is_in_service": True})
    for eval_set in eval_sets:
        usual, *_ = eval_set.rows.objective.formats_for(eval_model, eval_set).values()
        rows = eval_set.rows.model_copy(update={"prompt_format": usual})
        try:
            rows.objective.check_references(
                eval_set.model_copy(update={"rows": rows}), eval_model.tokenizer_folder, loading.trust_remote_code
            )
        except InputError as error:
            raise InputError(
                f"In the format of {version.title}, {error.cause}. "
                "Use another metric, or replace the champion without a comparison by 'regraft promote'."
            ) from None
    if not version.model:
        log.warning("What %s was trained on is unknown, so none of its rows can be kept out.", version.title)
    return eval_model


def promote_if_better(run: Candidate, comparison: Comparison, mlflow_run_id: str) -> Decision | None:
    """None when the champion has changed since the comparison began, so that the candidate must be compared again."""
    return _Promotion(run, comparison, mlflow_run_id).decide()


class _Promotion:
    def __init__(self, run: Candidate, comparison: Comparison, mlflow_run_id: str) -> None:
        self._run, self._comparison, self._mlflow_run_id = run, comparison, mlflow_run_id
        self._content = comparison.eval_models["candidate"].content
        self._registry = Registry(run.origin.name)
        self._verdict: Verdict = judge(run.gate, EvalFolder(root=run.folder.eval), comparison.titles)

    def decide(self) -> Decision | None:
        state = self._registry.read()
        if self._champion_moved(state):
            return None
        if version := state.registered_version(self._run.origin.run, self._content):
            return self._already_registered(version, state)
        if state.was_rolled_back(self._run.origin.run):
            return self._decision("rejected", None, "This model was rolled back, and only a person may put it back.")
        if not self._verdict.passed:
            return self._decision("rejected", None, self._verdict.reason)
        return self._register()

    def _register(self) -> Decision | None:
        # The upload can take minutes, so it comes before the lock.
        files = ModelFiles(self._run.folder.merged, self._run.folder.adapter, self._run.base.trust_remote_code)
        entry = upload_entry(files, self._mlflow_run_id, self._lineage())
        action: Action = "challenger" if self._run.gate.approval == "manual" else "promoted"
        with self._registry.locked() as editor:
            state = editor.state
            if self._champion_moved(state) or state.registered_version(self._run.origin.run, self._content):
                return None
            if state.was_rolled_back(self._run.origin.run):
                return None
            number = editor.register(entry)
            editor.appoint(number, action, self._verdict.reason)
        return self._decision("challenger" if action == "challenger" else "promoted", number, self._verdict.reason)

    def _champion_moved(self, state: RegistryState) -> bool:
        now, then = state.champion, self._comparison.champion
        return (now and (now.number, now.created)) != (then and (then.number, then.created))

    def _already_registered(self, version: Version, state: RegistryState) -> Decision:
        aliases = [alias for alias, number in state.aliases.items() if number == version.number]
        if not version.events and {CHAMPION, CHALLENGER}.intersection(aliases):
            self._complete_history(version.number, "promoted" if CHAMPION in aliases else "challenger")
        status = state.status_of(version)
        return self._decision("unchanged", version.number, f"This model is already {version.title}, {status}.")

    def _complete_history(self, number: int, action: Action) -> None:
        """After a kill between setting the alias and recording that."""
        with self._registry.locked() as editor:
            version = editor.state.versions[number]
            if not version.events:
                editor.record(number, action, version.beat if action == "promoted" else None, self._verdict.reason)

    def _lineage(self) -> Lineage:
        return Lineage(
            name=self._run.origin.name,
            base=self._run.base.pin,
            origin=self._run.origin,
            config=self._run.config,
            beat_version=self._compared_with,
            verdict=self._verdict,
            metrics=EvalFolder(root=self._run.folder.eval).scores().metrics,
        )

    @property
    def _compared_with(self) -> int | None:
        return self._comparison.rival.number if self._comparison.rival else None

    def _decision(self, outcome: GateOutcome, version: int | None, reason: str) -> Decision:
        return Decision(
            outcome=outcome,
            promoted=outcome == "promoted",
            version=version,
            compared_with=self._compared_with,
            comparison=self._verdict.reason,
            **self._verdict.model_dump() | {"reason": reason},
        )
