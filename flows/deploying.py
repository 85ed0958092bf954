"""Makes a Prefect deployment of a flow, after refusing what could not work on the pool's machines."""

import logging
import os
import re
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any
from urllib.parse import urlsplit

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import ConcurrencyLimitStrategy, ConcurrencyOptions, WorkPool
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.actions import RunDeployment
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError
from pydantic import ValidationError

from regraft.config.loading import DeployedConfig
from regraft.errors import InputError, suggest
from regraft.flows.notifying import ensure_notifications, find_block
from regraft.flows.parameters import form_of
from regraft.flows.retraining import retrain
from regraft.flows.searching import sweep, tune
from regraft.flows.server import require_own_server
from regraft.redaction import holds_secret, is_secret_name, redact_tokens
from regraft.system.folders import home
from regraft.tasks.deployed import RESUBMISSIONS, ensure_automations, keep_automation, overdue_at, title_of
from regraft.tracking.nights import expect_night
from regraft.tracking.store import SERVER_SCHEMES

log = logging.getLogger(__name__)

_FLOWS: dict[str, Flow[..., Any]] = {flow.name: flow for flow in (retrain, tune, sweep)}
_OF_EVERY_RUN = [
    *((f"prefect.{kind}.",) * 2 for kind in ("flow-run", "task-run", "artifact", "deployment")),
    *((f"prefect.{kind}.", "prefect.flow-run.") for kind in ("deployment", "flow")),
]
"""How the names of a resource and of its events begin."""
_HEARTBEAT_SECONDS = 30
_TRACKING_URI = "MLFLOW_TRACKING_URI"
_RELATIVE_STORE = re.compile(r"sqlite(\+\w+)?:///[^/]")
# A GPU node may have to boot and pull a large image, and the run must keep its place meanwhile.
_START_SECONDS = 3600


@dataclass(frozen=True)
class DeploymentOptions:
    pool: str
    cron: str | None = None
    timezone: str = "UTC"
    job_variables: dict[str, Any] = field(default_factory=dict)
    resubmissions: int = RESUBMISSIONS
    flow: str = "retrain"
    notify: str | None = None
    """A notification block."""
    on_events: list[str] = field(default_factory=list)
    on_resource: str | None = None


def deploy(config: DeployedConfig, options: DeploymentOptions) -> dict[str, Any]:
    schedules = [DeploymentScheduleCreate(schedule=_schedule(options))] if options.cron else []
    if options.flow == "sweep" and not config.content.get("sweep", {}).get("space"):
        raise InputError("sweep.space is not set, so there is nothing to search. Give a key choices there.")
    if options.on_resource and not options.on_events:
        raise InputError("--on-resource narrows --on-event down. Name the event too.")
    if own := [name for name in options.on_events if _sets_itself_off(name, options.on_resource, config.name)]:
        raise InputError(f"--on-event: its own runs send '{own[0]}', so they would never end. Add --on-resource.")
    require_own_server()
    with get_client(sync_client=True) as client:
        pool = _read_pool(client, options.pool)
        variables = _job_variables(pool, options.job_variables)
        if pool.type != "process":
            _require_portable(config, pool, variables)
        block, title = options.notify and find_block(client, options.notify), title_of(options.flow, config.name)
        identity = _create(client, config, options, variables, schedules)
        ensure_automations(client, identity, title, _HEARTBEAT_SECONDS)
        _ensure_trigger(client, identity, title, options)
        if block:
            ensure_notifications(client, block, config.name, identity, title)
    if options.flow != "tune" and _shares_our_mlflow(pool, variables):  # Otherwise its first run will do this.
        expect_night(config.name, options.flow, overdue_at([one.schedule for one in schedules]))
    schedule = {"cron": options.cron, "timezone": options.timezone, "notify": options.notify}
    schedule_and_events = schedule | {"on_events": options.on_events}
    return {"deployment": f"{options.flow}/{config.name}", "id": identity, "pool": pool.name, **schedule_and_events}


def _create(
    client: SyncPrefectClient,
    config: DeployedConfig,
    options: DeploymentOptions,
    variables: dict[str, Any],
    schedules: list[DeploymentScheduleCreate],
) -> str:
    flow = _FLOWS[options.flow]
    # An event's data may have come after the run at work has read its own, and no schedule need make up for it.
    strategy = ConcurrencyLimitStrategy.ENQUEUE if options.on_events else ConcurrencyLimitStrategy.CANCEL_NEW
    one_at_a_time = ConcurrencyOptions(collision_strategy=strategy, grace_period_seconds=_START_SECONDS)
    try:
        identity = client.create_deployment(
            client.create_flow(flow),
            config.name,
            description=flow.description,
            entrypoint=f"{flow.fn.__module__}.{flow.fn.__name__}",
            parameters={"config": config.content, "overrides": {}, "resubmissions": options.resubmissions},
            parameter_openapi_schema=form_of(flow.parameters.model_dump_for_openapi()),
            work_pool_name=options.pool,
            job_variables=variables,
            schedules=schedules,
            concurrency_limit=1,
            concurrency_options=one_at_a_time,
        )
    except PrefectHTTPStatusError as error:
        raise InputError(f"Prefect refuses the deployment: {error.response.text}. Correct --job-variable.") from None
    return str(identity)


def _sets_itself_off(event: str, resource: str | None, name: str) -> bool:
    own = [(f"regraft.model.{name}", "regraft."), *_OF_EVERY_RUN]
    start = event.removesuffix("*")
    return any(
        (start.startswith(events) or (event != start and events.startswith(start))) and fnmatch(source, resource or "*")
        for source, events in own
    )


def _trigger(options: DeploymentOptions) -> EventTrigger:
    """A flow run's events have that run as their resource, and its deployment and flow as related ones."""
    wanted = {"prefect.resource.id": options.on_resource} if options.on_resource else {}
    is_related = (options.on_resource or "").startswith(("prefect.deployment.", "prefect.flow.")) and all(
        event.startswith("prefect.flow-run.") for event in options.on_events
    )
    return EventTrigger(expect=set(options.on_events), **{"match_related" if is_related else "match": wanted})


def _ensure_trigger(client: SyncPrefectClient, deployment_id: str, title: str, options: DeploymentOptions) -> None:
    """Like a schedule, it lasts until a deployment without it."""
    name = f"regraft {title}: run on an event"
    if options.on_events:
        start = RunDeployment(deployment_id=deployment_id)
        return keep_automation(client, AutomationCore(name=name, trigger=_trigger(options), actions=[start]))
    for automation in client.read_automations_by_name(name):
        client.delete_automation(automation.id)
    return None


def _schedule(options: DeploymentOptions) -> CronSchedule:
    try:
        return CronSchedule(cron=str(options.cron), timezone=options.timezone)
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("timezone",):
            raise InputError(f"--timezone: '{options.timezone}' is unknown. Name one like Europe/Oslo.") from None
        raise InputError(f"--cron: '{options.cron}' is no schedule. Write five fields, as in '0 2 * * *'.") from None


def _read_pool(client: SyncPrefectClient, name: str) -> WorkPool:
    try:
        return client.read_work_pool(name)
    except ObjectNotFound:
        known = [pool.name for pool in client.read_work_pools()]
        remedy = suggest(name, known) if known else f"Create it with 'prefect work-pool create {name}'."
        raise InputError(f"Prefect has no work pool '{name}'. {remedy}") from None


def _job_variables(pool: WorkPool, given: dict[str, Any]) -> dict[str, Any]:
    """Runs use this shell's MLflow and, on a process pool, its REGRAFT_HOME, unless the pool says otherwise."""
    known = _pool_variables(pool)
    if unknown := sorted(given.keys() - known.keys()):
        raise InputError(f"--job-variable: the pool has no variable '{unknown[0]}'. {suggest(unknown[0], known)}")
    ours = {_TRACKING_URI: os.environ.get(_TRACKING_URI), "REGRAFT_HOME": pool.type == "process" and str(home())}
    env = {name: value for name, value in ours.items() if value and name not in (known.get("env") or {})}
    env |= {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(_HEARTBEAT_SECONDS), **given.get("env", {})}
    for name, value in env.items():
        is_block = value.startswith("{{")  # The worker looks it up.
        if holds_secret(value) or redact_tokens(value) != value or (is_secret_name(name) and not is_block):
            raise InputError(
                f"{name} holds a secret, and Prefect would store it. Give secrets to the workers themselves; for "
                "MLflow, as MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
            )
    if _RELATIVE_STORE.match(uri := env.get(_TRACKING_URI, "")):
        raise InputError(
            f"{_TRACKING_URI} is {uri}, but each run starts in a temporary folder. Make the path absolute."
        )
    return given | {"env": env}


def _pool_variables(pool: WorkPool) -> dict[str, Any]:
    """With their defaults."""
    properties = pool.base_job_template.get("variables", {}).get("properties", {})
    return {"env": {}} | {name: schema.get("default") for name, schema in properties.items()}


def _shares_our_mlflow(pool: WorkPool, variables: dict[str, Any]) -> bool:
    env, ours = (_pool_variables(pool)["env"] or {}) | variables["env"], os.environ.get(_TRACKING_URI)
    return env.get(_TRACKING_URI) == ours and bool(ours or env.get("REGRAFT_HOME") == str(home()))


def _require_portable(config: DeployedConfig, pool: WorkPool, variables: dict[str, Any]) -> None:
    where, defaults = f"The {pool.type} pool '{pool.name}' runs on other machines", _pool_variables(pool)
    for key, path in config.local_paths.items():
        raise InputError(
            f"{where}, but {key} names the local path {path}. Use a bucket, a query, a hub id or an installed module. "
            "For a volume that the workers mount, begin the path with a reference, as in ${DATA}/train.csv."
        )
    uri = variables["env"].get(_TRACKING_URI) or (defaults["env"] or {}).get(_TRACKING_URI, "")
    # A Docker worker lends its containers the host's network when Prefect itself is on loopback.
    is_here = urlsplit(uri).hostname in ("localhost", "127.0.0.1", "::1") and pool.type != "docker"
    if is_here or not uri.startswith((*SERVER_SCHEMES, "{{")):
        raise InputError(
            f"{where}, which cannot reach {f'MLflow at {uri}' if uri else 'an embedded MLflow'}. Set {_TRACKING_URI} "
            f"to a server that they can, or pass --job-variable env.{_TRACKING_URI}=http://HOST:5000."
        )
    if "image" in defaults and not (variables.get("image") or defaults["image"]):
        log.warning("Prefect's default image has no regraft. Pass --job-variable image=IMAGE.")
    if not config.content.get("storage"):
        log.warning("storage is not set, so a run whose machine vanishes starts again from its first step.")
