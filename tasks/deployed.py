"""What a deployment's run does first: bound its resubmissions, clear the queue, and say when the next is due."""

import logging
import os
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import PrefectHTTPStatusError
from prefect.runtime import deployment, flow_run
from prefect.settings import get_current_settings
from prefect.states import Cancelled
from prefect.utilities.asyncutils import run_coro_as_sync
from pydantic import BaseModel

from regraft.errors import InputError, RegraftError, first_line
from regraft.tracking.nights import expect_night

log = logging.getLogger(__name__)

RESUBMISSIONS = 3

_MISSED_HEARTBEATS = 4
_MOST_GRACE = timedelta(hours=6)
_RULE, _A_PERSONS = {"trigger", "actions"}, {"enabled", "description", "tags"}
_HEARTBEAT, CRASHED = "prefect.flow-run.heartbeat", "prefect.flow-run.Crashed"


def take_turn(resubmissions: int) -> None:
    if not deployment.id:
        return
    if flow_run.run_count > resubmissions + 1:
        raise RegraftError(
            f"This flow run has begun {flow_run.run_count - 1} times without finishing, and is given up. "
            "Find the cause in its log, then start a new run, which resumes if the data is the same."
        )
    if not (os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("REGRAFT_HOME")):
        raise InputError(
            "A worker starts each run in a temporary folder, where an embedded MLflow would forget the champion. "
            "Set MLFLOW_TRACKING_URI or REGRAFT_HOME in the deployment's env."
        )
    with get_client(sync_client=True) as client:
        _cancel_backlog(client, deployment.id)
        heartbeat = get_current_settings().flows.heartbeat_frequency
        ensure_automations(client, deployment.id, title_of(flow_run.flow_name, deployment.name), heartbeat)


def expect_next_night(name: str) -> None:
    """Each run does, since the schedule can be changed in Prefect's UI."""
    if deployment.id:
        with get_client(sync_client=True) as client:
            own = client.read_deployment(deployment.id)
        active = [one.schedule for one in own.schedules if one.active and one.schedule and not own.paused]
        expect_night(name, flow_run.flow_name, overdue_at(active))


def overdue_at(schedules: Sequence[BaseModel]) -> datetime | None:
    """The next run's time, and a grace of the time to the one after, up to six hours."""
    times = sorted(time for schedule in schedules for time in _next_times(schedule))
    return times[0] + min([_MOST_GRACE, *(later - times[0] for later in times[1:2])]) if times else None


def _next_times(schedule: BaseModel) -> list[datetime]:
    from prefect.server.schemas import schedules  # Only the server's classes can tell, and they are slow to import.

    own = getattr(schedules, type(schedule).__name__).model_validate(schedule.model_dump())
    times: list[datetime] | None = run_coro_as_sync(own.get_dates(n=2, start=datetime.now(UTC)))
    return [datetime.fromtimestamp(time.timestamp(), UTC) for time in times or ()]


def title_of(flow_name: str, deployment_name: str) -> str:
    """For a deployment's automations. One model can have a deployment of each flow."""
    return deployment_name if flow_name == "retrain" else f"{deployment_name} {flow_name}"


def ensure_automations(client: SyncPrefectClient, deployment_id: UUID | str, name: str, heartbeat: int | None) -> None:
    """Prefect retries a failed run, but neither a crashed one nor one whose machine has silently gone."""
    silence = timedelta(seconds=_MISSED_HEARTBEATS * (heartbeat or 180))
    # Only a crash after a heartbeat counts. So each resubmission needs a start, and `take_turn` bounds the starts.
    rules = {
        "mark a silent run as crashed": (Posture.Proactive, "prefect.flow-run.*", silence, StateType.CRASHED),
        "submit a crashed run again": (Posture.Reactive, CRASHED, timedelta(days=30), StateType.SCHEDULED),
    }
    for purpose, (posture, expected, within, state) in rules.items():
        trigger = EventTrigger(
            match={"prefect.resource.id": "prefect.flow-run.*"},
            match_related={"prefect.resource.id": f"prefect.deployment.{deployment_id}"},
            for_each={"prefect.resource.id"},
            after={_HEARTBEAT},
            expect={expected},
            posture=posture,
            within=within,
        )
        state_name = "AwaitingRetry" if state == StateType.SCHEDULED else None
        action = ChangeFlowRunState(state=state, name=state_name, message=f"regraft's rule: {purpose}.")
        keep_automation(client, AutomationCore(name=f"regraft {name}: {purpose}", trigger=trigger, actions=[action]))


def keep_automation(client: SyncPrefectClient, wanted: AutomationCore) -> None:
    """One that a person has switched off stays off."""
    try:
        found = next(iter(client.read_automations_by_name(wanted.name)), None)
        if found is None:
            client.create_automation(wanted)
        elif found.model_dump(include=_RULE) != wanted.model_dump(include=_RULE):
            # An update sends only the fields that were set, and is refused without the trigger's and actions' types.
            fields = found.model_dump(include=_A_PERSONS) | wanted.model_dump(include={"name", *_RULE})
            client.update_automation(found.id, AutomationCore.model_validate(fields))
    except PrefectHTTPStatusError as error:
        log.warning("Prefect refuses the automation '%s', so runs go without it: %s.", wanted.name, first_line(error))


def _cancel_backlog(client: SyncPrefectClient, deployment_id: str) -> None:
    """Runs that a schedule or an event called for while no worker was free. This one reads the data that they would."""
    overdue = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [deployment_id]},
            "state": {"name": {"any_": ["Scheduled", "Late", "AwaitingConcurrencySlot"]}},
            "next_scheduled_start_time": {"before_": datetime.now(UTC)},
        }
    )
    usual = client.read_deployment(deployment_id).parameters
    # One that goes on after a crash keeps its old data, and one with parameters of its own may read other data.
    given = {name: value for name, value in flow_run.parameters.items() if value}
    is_fresh = flow_run.run_count == 1 and given == {name: value for name, value in usual.items() if value}

    def is_covered(run: FlowRun) -> bool:
        """One that a person has started keeps its turn."""
        is_triggered = bool(run.created_by and run.created_by.type == "AUTOMATION") and run.parameters == usual
        return run.auto_scheduled or (is_triggered and is_fresh)

    while late := list(filter(is_covered, client.read_flow_runs(flow_run_filter=overdue))):
        for run in late:
            client.set_flow_run_state(run.id, Cancelled(message="Another run has taken its turn."), force=True)
