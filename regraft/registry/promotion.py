"""Finds the champion that a run's candidate must beat, and promotes the candidate if the gate says so."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from regraft.config.schema.evaluation import GateConfig
from regraft.errors import InputError, RegraftError
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.results import EvalFolder, UsualScores
from regraft.gate.comparison import read_pairs
from regraft.gate.holding import Review, reasons_to_hold
from regraft.gate.policy import Decision, GateOutcome, Verdict, is_the_better, judge, may_ratchet
from regraft.inference.eval_model import EvalModel
from regraft.lora.lookup import LoadOptions
from regraft.models.base import Base
from regraft.models.metadata import Origin
from regraft.records import Record
from regraft.registry.client import Editor, Registry
from regraft.registry.lookup import of_adapter, of_published, of_version
from regraft.registry.transfer import Lineage, ModelFiles, changed_settings, upload_entry
from regraft.registry.versions import CHALLENGER, CHAMPION, Action, Hold, RegistryState, Version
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
    base_adapter: Callable[[], Path | None] = lambda: None


class Comparison(Record):
    champion: Version | None
    """When the comparison began."""
    rival: Version | None
    """The version to beat. None stands for the base."""
    best: Version | None = None
    """The best past champion, if the candidate must keep up with that too."""
    is_repeated: bool = False
    """Whether the candidate is the champion already."""
    eval_models: dict[str, EvalModel]

    @property
    def titles(self) -> dict[str, str]:
        return {role: eval_model.title for role, eval_model in self.eval_models.items()}


def plan_comparison(run: Candidate) -> Comparison:
    loading = LoadOptions(trust_remote_code=run.base.trust_remote_code)
    candidate = of_published(run.folder.merged, "the candidate", loading)
    untrained = {"title": "the base", "folder": run.base.folder, "content": run.base.pin.revision, "metadata": None}
    eval_models = {"candidate": candidate, "base": candidate.model_copy(update=untrained)}
    if adapter := run.base_adapter():
        eval_models["base"] = of_adapter(adapter, run.base, "the base", replace(loading, dtype=candidate.dtype))
    state = Registry(run.origin.name).read()
    champion, rival = state.champion, state.incumbent
    best = state.best_past_champion() if may_ratchet(run.gate) else None
    if is_repeated := bool(champion and champion == state.registered_version(run.origin.run, candidate.content)):
        # A repeated run keeps the comparison that made it champion, rather than overwrite it with one against itself.
        rival, best = state.versions.get((champion and champion.first_rival) or 0), None
    elif rival and not champion:
        log.warning("There is no champion now, so the candidate must beat the last one that survives, %s.", rival.title)
    for role, version in {"champion": rival, "best": best}.items():
        try:
            eval_models |= {role: _entered(version, run.eval_sets, loading)} if version else {}
        except RegraftError as error:
            if not version or (role == "champion" and not is_repeated):
                raise
            log.warning("%s is out of service and left out of the scores: %s", version.title.capitalize(), error)
    rival, best = rival if "champion" in eval_models else None, best if "best" in eval_models else None
    return Comparison(champion=champion, rival=rival, best=best, is_repeated=is_repeated, eval_models=eval_models)


def require_comparable(run: Candidate) -> None:
    """Before training, which would be wasted if the champion cannot be scored on tonight's rows."""
    rival = Registry(run.origin.name).read().incumbent
    if rival and rival.model != run.origin.run:
        _entered(rival, run.eval_sets, LoadOptions(trust_remote_code=run.base.trust_remote_code))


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
                "Use another metric, or train with retrain.force: true and then use 'regraft promote' on that run."
            ) from None
    if not version.model:
        log.warning("What %s was trained on is unknown, so none of its rows can be kept out.", version.title)
    return eval_model


def promote_if_better(
    run: Candidate, comparison: Comparison, mlflow_run_id: str, review: Review | None = None
) -> Decision | None:
    """None when the champion has changed since the comparison began, so that the candidate must be compared again."""
    return _Promotion(run, comparison, mlflow_run_id, review or Review()).decide()


def release_hold(name: str) -> None:
    """For a night whose data is as it should be."""
    registry = Registry(name)
    state = registry.read()
    if state.last_hold or ((challenger := state.holder_of(CHALLENGER)) and challenger.was_only_held):
        with registry.locked() as editor:
            editor.release()
        log.info("The data is no longer suspicious, so the held night needs no person.")


class _Promotion:
    def __init__(self, run: Candidate, comparison: Comparison, mlflow_run_id: str, review: Review) -> None:
        self._run, self._comparison, self._mlflow_run_id = run, comparison, mlflow_run_id
        self._content = comparison.eval_models["candidate"].content
        self._registry, self._folder = Registry(run.origin.name), EvalFolder(root=run.folder.eval)
        base_is_rival = run.eval_sets[0].rows.objective.base_is_rival
        self._verdict: Verdict = judge(run.gate, self._folder, comparison.titles, base_is_rival)
        self._hold, self._changes = self._find_hold(review), review.changes

    def decide(self) -> Decision | None:
        decision = self._decide(self._registry.read())
        if decision and self._hold:
            with self._registry.locked() as editor:
                if self._champion_moved(editor.state):
                    return None
                editor.hold(self._hold)
        elif decision:
            release_hold(self._run.origin.name)
        return decision

    def _decide(self, state: RegistryState) -> Decision | None:
        if self._champion_moved(state):
            return None
        if version := self._settled_version(state):
            return self._already_registered(version, state)
        if state.was_rolled_back(self._run.origin.run):
            return self._decision("rejected", None, "This model was rolled back, and only a person may put it back.")
        if not self._verdict.passed:
            return self._decision("rejected", None, self._verdict.reason)
        return self._register()

    def _settled_version(self, state: RegistryState) -> Version | None:
        version = state.registered_version(self._run.origin.run, self._content)
        still_waits = self._hold and version == state.holder_of(CHALLENGER)
        return version if version and (still_waits or not version.was_only_held) else None

    def _find_hold(self, review: Review) -> Hold | None:
        rival, revision = self._comparison.rival, self._run.base.pin.revision
        if not (rival and self._run.gate.hold_suspicious) or self._comparison.is_repeated:
            return None
        if not (reasons := reasons_to_hold(review, self._folder, rival.number, revision)):
            return None
        scores = self._folder.scores()
        tonight = {"champion": scores.metrics["champion"], "base": scores.metrics["base"]}
        return Hold(
            run=self._run.origin.run,
            mlflow_run_id=self._mlflow_run_id,
            time=datetime.now(UTC),
            reason=f"The data looks wrong, so {rival.title} stays: {'; '.join(reasons)}. Mend the data or, if it is "
            f"right, run 'regraft accept {self._run.origin.name}'.",
            scores=UsualScores(version=rival.number, base_revision=revision, rows=self._verdict.groups or 1, **tonight),
        )

    def _register(self) -> Decision | None:
        # The upload can take minutes, so it comes before the lock.
        files = ModelFiles(self._run.folder.merged, self._run.folder.adapter, self._run.base.trust_remote_code)
        entry = upload_entry(files, self._mlflow_run_id, self._lineage())
        with self._registry.locked() as editor:
            state = editor.state
            if self._champion_moved(state) or self._settled_version(state):
                return None
            if state.was_rolled_back(self._run.origin.run):
                return None
            return self._appoint(editor, editor.register(entry))

    def _appoint(self, editor: Editor, number: int) -> Decision:
        gate, last, reason = self._run.gate, editor.state.last_change, self._verdict.reason
        if is_wary := bool(gate.after_rollback == "wait" and last and last.action == "rolled back"):
            reason += f" After the rollback, it waits for 'regraft accept {self._run.origin.name}'."
        waits = self._hold or is_wary or gate.approval == "manual"
        decision = self._decision("challenger" if waits else "promoted", number, reason)
        editor.appoint(number, "challenger" if waits else "promoted", decision.reason, held=decision.held)
        return decision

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
                replaced, held = version.beat if action == "promoted" else None, bool(self._hold)
                editor.record(number, action, replaced, self._verdict.reason, held)

    def _lineage(self) -> Lineage:
        rival = self._comparison.rival
        return Lineage(
            name=self._run.origin.name,
            base=self._run.base.pin,
            origin=self._run.origin,
            config=self._run.config,
            beat_version=self._compared_with,
            best_version=self._still_the_best(),
            verdict=self._verdict,
            metrics=self._folder.scores().metrics,
            changed_rows=self._changes.in_words() if self._changes else None,
            changed_settings=changed_settings(rival, self._run.config, self._run.base.pin) if rival else {},
        )

    def _still_the_best(self) -> int | None:
        best, role = (self._comparison.best, "best") if self._comparison.best else (self._comparison.rival, "champion")
        if not (best and may_ratchet(self._run.gate)):
            return None
        return None if is_the_better(read_pairs(self._folder, role, self._run.gate.metric)) else best.number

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
            held=bool(self._hold),
            **self._verdict.model_dump() | {"reason": self._hold.reason if self._hold else reason},
        )
