"""A user's side of a real Prefect server."""

import json
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.events import emit_event
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.workers.process import ProcessWorker

from servers import wait_until


@contextmanager
def connected(url):
    with temporary_settings({PREFECT_API_URL: url}), get_client(sync_client=True) as client:
        EventsWorker.drain_all()  # A process has one sender, which stays with the first server that it saw.
        yield client
        APILogWorker.drain_all()
        EventsWorker.drain_all()


def create_pool(client, name, kind="process", template=None):
    template = json.loads(template.read_text()) if template else ProcessWorker.get_default_base_job_template()
    client.create_work_pool(WorkPoolCreate(name=name, type=kind, base_job_template=template))
    return name


def runs_of(client, deployment_id):
    found = client.read_flow_runs(flow_run_filter=FlowRunFilter(deployment_id={"any_": [deployment_id]}))
    return sorted(found, key=lambda run: run.expected_start_time)


def emit_until_a_run_starts(client, deployment_id, event, resource):
    """The server loads a changed automation only after it has replied, and an event before that starts nothing."""
    for _ in range(3):
        emit_event(event, {"prefect.resource.id": resource})
        with suppress(AssertionError):
            return wait_until(lambda: runs_of(client, deployment_id), 30, pause=1)
    raise AssertionError(f"{event} starts no run")


def ending(client, run, seconds=600):
    wait_until(lambda: client.read_flow_run(run.id).state.is_final(), seconds, pause=1)
    return client.read_flow_run(run.id).state


def events_of(client, name, count):
    """Waits for so many of regraft's events about a model."""
    since = (datetime.now(UTC) - timedelta(hours=1)).isoformat()
    wanted = {"resource": {"id": [f"regraft.model.{name}"]}, "occurred": {"since": since}, "order": "ASC"}

    def read():
        return client.request("POST", "/events/filter", json={"filter": wanted}).json()["events"]

    wait_until(lambda: len(read()) >= count, pause=1)
    return [(event["event"], event["payload"]) for event in read()]
