"""Runs a tune's trials within its budget. It needs neither Prefect nor MLflow."""

import logging
import math
from time import monotonic

from regraft.config.spaces import tune_space
from regraft.errors import InputError, RegraftError
from regraft.processes.enclosure import Enclosure
from regraft.processes.standby import without_standby
from regraft.records import digest
from regraft.runs.run import Run
from regraft.runs.steps import ready_for_training
from regraft.search.engine.candidates import Candidate, default_space, expand, setup_to_survey
from regraft.search.engine.climb import Climb, speed_of
from regraft.search.ledger import Ledger
from regraft.search.trials import Trial, all_failed, best_of, failure_of
from regraft.training.measures import Survey, Timing, TimingJob, survey, time_steps

log = logging.getLogger(__name__)

# "auto" steps: enough for so many tokens on each rank, within these bounds.
_TIMED_TOKENS, _FEWEST_STEPS, _MOST_STEPS = {"cpu": 2_000, "cuda": 200_000}, 3, 20
# The rest of the budget is for measuring the leaders again.
_SHARE_FOR_NEW_TRIALS = 0.8
_REMEDY = "Widen tune.space, raise tune.trial_minutes and tune.budget_minutes, or mend the cause. Then run it again."


def find_fastest(run: Run, ledger: Ledger) -> Trial:
    """Goes on from the trials in the ledger. A search that has ended within the same limits takes no time."""
    limits = digest(run.config.tune.model_dump(include={"trial_minutes", "budget_minutes", "exhaustive"}))
    if ledger.entries.concluded_under != limits:
        if ledger.entries.basis != run.data.summary.tokens_digest:  # Speeds on other rows cannot be compared.
            ledger.start_afresh(basis=run.data.summary.tokens_digest)
        _Searcher(run.model_copy(update={"place": ledger.search.workplace("")}), ledger).search()
    if (best := best_of(ledger.trials, speed_of)) is None:
        failure = all_failed(ledger.trials, _REMEDY)
        ledger.start_afresh()  # Otherwise the next attempt would find them finished, whatever has been mended.
        raise failure
    if ledger.entries.concluded_under != limits:
        ledger.amend(concluded_under=limits)
        ledger.search.clear_workplaces()
    return best


class _Searcher:
    def __init__(self, run: Run, ledger: Ledger) -> None:
        self._run, self._ledger, self._limits = run, ledger, run.config.tune
        ready_for_training(run)
        self._survey = self._take_survey()

    def search(self) -> None:
        given = tune_space(self._run.config)
        space = given if given.axes else default_space(self._run, self._survey)
        candidates, pruned = expand(self._run, space, self._survey)
        if not candidates:
            name, reason = next(iter(pruned.items()))
            raise InputError(f"tune.space has no combination to try. Add leaner or valid ones. Of {name}: {reason}")
        log.info("Tuning: %d of %d combinations are valid, distinct and may fit.", len(candidates), space.size)
        self._ledger.amend(pruned=pruned, trials=self._that_stand())
        while candidate := self._next(candidates):
            self._try(candidate)

    def _take_survey(self) -> Survey:
        job, enclosure = self._run.train_job.model_copy(update={"setup": setup_to_survey(self._run)}), Enclosure()
        minutes = max(self._limits.trial_minutes, self._limits.budget_minutes)
        try:
            with without_standby(), enclosure.closing_after(60 * minutes):
                return survey(job)
        except RegraftError:
            if enclosure.is_closed:
                raise RegraftError(
                    f"The model did not load in {minutes:g} minutes. Raise tune.budget_minutes."
                ) from None
            raise

    def _that_stand(self) -> list[Trial]:
        """Without those that ran out of time and would now get more."""
        return [
            trial
            for trial in self._ledger.trials
            if trial.status != "timed_out" or trial.figures["time_limit"] + 1 >= self._time_limit()
        ]

    def _next(self, candidates: list[Candidate]) -> Candidate | None:
        climb, budget = Climb(candidates, self._ledger.trials), 60 * self._limits.budget_minutes
        has_leader = best_of(self._ledger.trials, speed_of) is not None
        new = climb.next_new(self._limits.exhaustive)
        if new and self._spent() < budget * (_SHARE_FOR_NEW_TRIALS if has_leader else 1):
            return new
        if self._spent() < budget and (again := climb.next_again()):
            return again
        if new or climb.next_again():
            log.warning("tune.budget_minutes is spent before the search's end. With more, it goes on from here.")
        return None

    def _spent(self) -> float:
        return sum(trial.seconds for trial in self._ledger.trials)

    def _time_limit(self) -> float:
        return min(60 * self._limits.trial_minutes, 60 * self._limits.budget_minutes - self._spent())

    def _try(self, candidate: Candidate) -> None:
        new = Trial(name=candidate.name, choices=candidate.choices)
        before, started = next((one for one in self._ledger.trials if one.name == new.name), new), monotonic()
        figures = before.figures | {"estimated_memory": candidate.estimate.memory, "time_limit": self._time_limit()}
        trial = self._measured(candidate, before.model_copy(update={"figures": figures}))
        self._ledger.record(trial.model_copy(update={"seconds": before.seconds + monotonic() - started}))
        log.info("%s: %s", trial.name, trial.cause or f"{trial.measured[-1]:,.0f} tokens/s.")

    def _measured(self, candidate: Candidate, trial: Trial) -> Trial:
        enclosure, seconds = Enclosure(), trial.figures["time_limit"]
        try:
            with without_standby(), enclosure.closing_after(seconds):
                timing = time_steps(self._job(candidate))
        except RegraftError as error:
            if not enclosure.is_closed:
                return trial.ended(*failure_of(error))
            if trial.measured and seconds < 60 * self._limits.trial_minutes:
                return trial  # The budget has ended, and its first measurement stands.
            return trial.ended("timed_out", f"It had not finished after {seconds:,.0f} s, and was ended.")
        return _with_timing(trial, timing, wants_compiling=candidate.estimate.setup.compile is True)

    def _job(self, candidate: Candidate) -> TimingJob:
        """Every trial takes the same batches. The heaviest comes first, so that the peak of memory is the run's."""
        found, steps = self._survey, self._limits.steps
        if steps == "auto":
            wanted = _TIMED_TOKENS[found.device_type] * self._run.setup.ranks / found.step_tokens
            steps = min(_MOST_STEPS, max(_FEWEST_STEPS, math.ceil(wanted)))
        return TimingJob(
            training=self._run.train_job.model_copy(update={"setup": candidate.estimate.setup}),
            warm_up=[found.heaviest_step, *([1] if found.device_type == "cuda" else [])],
            timed=list(range(1, steps + 1)),
        )


def _with_timing(trial: Trial, timing: Timing, wants_compiling: bool) -> Trial:
    if wants_compiling and not timing.settled.compiled:
        return trial.ended("invalid", "This model cannot be compiled here.")
    peak = max(timing.peak_memory, trial.figures.get("peak_memory", 0))
    return trial.having(timing.tokens_per_second, peak_memory=peak, loss=timing.loss).ended("ok")
