"""The tasks that decide whether the model goes into service."""

import logging

from regraft.evaluation.scores import ensure_evaluated
from regraft.gate.verdict import Decision
from regraft.promotion.contest import Contest, open_contest
from regraft.promotion.gated import promote_if_better
from regraft.runs.run import Run
from regraft.tasks.base import note_reuse, regraft_task
from regraft.tracking.tracker import Tracker

log = logging.getLogger(__name__)


@regraft_task
def find_champion(run: Run) -> Contest:
    contest = open_contest(run.candidate)
    log.info("Champion: %s.", contest.champion.title if contest.champion else "none yet")
    return contest


@regraft_task
def evaluate(run: Run, contest: Contest) -> None:
    note_reuse(ensure_evaluated(contest.contestants, run.exams, run.folder.eval))


@regraft_task
def promote(run: Run, contest: Contest, tracker: Tracker) -> Decision | None:
    decision = promote_if_better(run.candidate, contest, tracker.run_id)
    if decision is None:
        log.info("The registry changed during the evaluation, so the candidate is compared again.")
    else:
        log.info("Gate: %s. %s", decision.outcome, decision.reason)
        note_reuse(decision.outcome == "unchanged")
    return decision
