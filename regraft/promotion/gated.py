"""Carries out the gate's verdict."""

from regraft.evaluation.scores import EvalFolder
from regraft.gate.verdict import Decision, Ending, Verdict, judge
from regraft.promotion.candidate import Candidate
from regraft.promotion.contest import Contest
from regraft.promotion.lineage import Lineage, upload_entry
from regraft.tracking.registry import Registry
from regraft.tracking.transfer import ModelFiles
from regraft.tracking.versions import CHALLENGER, CHAMPION, Action, Standings, Version


def promote_if_better(run: Candidate, contest: Contest, mlflow_run_id: str) -> Decision | None:
    """None when the champion has changed since the contest began, so that the candidate must be compared again."""
    return _Promotion(run, contest, mlflow_run_id).carry_out()


class _Promotion:
    def __init__(self, run: Candidate, contest: Contest, mlflow_run_id: str) -> None:
        self._run, self._contest, self._mlflow_run_id = run, contest, mlflow_run_id
        self._content = contest.contestants["candidate"].content
        self._registry = Registry(run.origin.name)
        self._verdict: Verdict = judge(run.gate, EvalFolder(root=run.folder.eval), contest.titles)

    def carry_out(self) -> Decision | None:
        standings = self._registry.read()
        if self._champion_moved(standings):
            return None
        if version := standings.settled_version(self._run.origin.run, self._content):
            return self._already_registered(version, standings)
        if standings.was_rolled_back(self._run.origin.run):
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
            standings = editor.standings
            if self._champion_moved(standings) or standings.settled_version(self._run.origin.run, self._content):
                return None
            if standings.was_rolled_back(self._run.origin.run):
                return None
            number = editor.register(entry)
            editor.appoint(number, action, self._verdict.reason)
        return self._decision("challenger" if action == "challenger" else "promoted", number, self._verdict.reason)

    def _champion_moved(self, standings: Standings) -> bool:
        now, then = standings.champion, self._contest.champion
        return (now and (now.number, now.created)) != (then and (then.number, then.created))

    def _already_registered(self, version: Version, standings: Standings) -> Decision:
        aliases = [alias for alias, number in standings.aliases.items() if number == version.number]
        if not version.events and {CHAMPION, CHALLENGER}.intersection(aliases):
            self._complete_history(version.number, "promoted" if CHAMPION in aliases else "challenger")
        state = standings.standing_of(version)
        return self._decision("unchanged", version.number, f"This model is already {version.title}, {state}.")

    def _complete_history(self, number: int, action: Action) -> None:
        """After a kill between setting the alias and recording that."""
        with self._registry.locked() as editor:
            version = editor.standings.versions[number]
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
        return self._contest.rival.number if self._contest.rival else None

    def _decision(self, outcome: Ending, version: int | None, reason: str) -> Decision:
        return Decision(
            outcome=outcome,
            promoted=outcome == "promoted",
            version=version,
            compared_with=self._compared_with,
            comparison=self._verdict.reason,
            **self._verdict.model_dump() | {"reason": reason},
        )
