"""Deployments, against a real Prefect server and worker."""

import asyncio
import json
import os
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from prefect.client.schemas.filters import ArtifactFilter
from prefect.events import emit_event
from prefect.states import Cancelling, Crashed, Running, Scheduled

from regraft import load_config
from regraft.config.loading import config_to_deploy, load_deployed_config
from regraft.training.checkpoints import latest_checkpoint, read_history

from places import ROOT
from pools import connected, create_pool, emit_until_a_run_starts, ending, events_of, runs_of
from servers import PREFECT, has_ended, is_training, serve_prefect, serve_webhook, wait_until, work

DEPLOYMENTS = ROOT / "deployments"
REMOTE = ["--model.base=org/model", "--data.train=s3://bucket/train.csv", "--data.eval=${DATA}/eval.csv"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_prefect(tmp_path_factory.mktemp("prefect")) as url:
        with connected(url) as client:
            create_pool(client, "regraft-process")
            for kind in ("docker", "kubernetes"):
                create_pool(client, f"regraft-{kind}", kind, DEPLOYMENTS / f"{kind}-pool.json")
        yield url


@pytest.fixture
def prefect(server):
    with connected(server) as client:
        yield client


def flags(overrides):
    return [f"--{key}={value}" for key, value in overrides.items()]


def test_a_scheduled_run_promotes_the_next_finds_nothing_new_and_a_cancelled_one_leaves_no_process(
    prefect, server, on_server, config_file, colours, regraft, plan, tmp_path
):
    settings = colours() | {"data.train": "${EXPORTS}/colours-3.jsonl"}
    deployed = regraft("deploy", config_file, *flags(settings), "--pool=regraft-process", "--cron=0 2 * * *")
    endless = plan(**colours(train__max_steps=10**6)).folder
    config_file.unlink()
    wait_until(lambda: len(runs_of(prefect, deployed["id"])) >= 3, pause=1)
    first, second, *_ = runs_of(prefect, deployed["id"])
    assert (first.auto_scheduled, first.expected_start_time.hour) == (True, 2)

    with work(
        "regraft-process", server, tmp_path / "worker.log", EXPORTS=str(tmp_path), REGRAFT_HOME="elsewhere"
    ) as worker:
        for night, name in [(first, on_server), (second, f"{on_server}-nothing-new")]:
            prefect.set_flow_run_state(
                night.id, Scheduled(scheduled_time=datetime.now(UTC)), force=True
            )  # The night has come.
            assert ending(prefect, night).name == "Completed", (tmp_path / "worker.log").read_text()
            assert prefect.read_flow_run(night.id).name.startswith(name)
        status = regraft("status", on_server, "--check")
        champion, nights = status["champion"], [night["outcome"] for night in status["nights"]]
        assert (nights, datetime.fromisoformat(status["next_night_due"]).hour) == (["skipped", "promoted"], 8)
        of_the_night = ArtifactFilter(flow_run_id={"any_": [first.id]}, type={"any_": ["markdown"]})
        (summary,) = prefect.read_artifacts(artifact_filter=of_the_night)
        assert "Promoted as version 1" in summary.data
        assert f"/runs/{champion['mlflow_run_id']})" in summary.data

        long = prefect.create_flow_run_from_deployment(
            deployed["id"], parameters={"overrides": {"train.max_steps": 10**6}}
        )
        wait_until(lambda: len(read_history(endless.history)) > 3, pause=0.5)
        assert ending(prefect, prefect.create_flow_run_from_deployment(deployed["id"])).name == "Cancelled"
        processes = worker.children(recursive=True)
        assert any("regraft.system.child" in process.cmdline() for process in filter(is_training, processes))
        prefect.set_flow_run_state(long.id, Cancelling())
        assert ending(prefect, long).name == "Cancelled"
        wait_until(lambda: all(map(has_ended, processes)))
    logs = [path.read_text()[-5000:] for path in (endless.root / "debug.log", tmp_path / "worker.log")]
    assert latest_checkpoint(endless.checkpoints).name == f"checkpoint-{len(read_history(endless.history))}", logs

    regraft("promote", endless.checkpoints / latest_checkpoint(endless.checkpoints).name)
    regraft("rollback", on_server)
    assert [(event, payload["model_uri"][-1]) for event, payload in events_of(prefect, on_server, 4)] == [
        *[("regraft.promoted", "1"), ("regraft.unchanged", "1")],
        *[("regraft.promoted", "2"), ("regraft.rolled-back", "1")],
    ]


def test_a_crashed_run_is_submitted_again_only_so_often_and_runs_do_not_pile_up(prefect, config_file, regraft):
    from prefect.flow_engine import run_flow

    from regraft.flows import retrain

    words = [
        "--name=crashing",
        "--pool=regraft-process",
        "--cron=0 2 * * *",
        "--resubmissions=1",
        "--data.train=gone.csv",
    ]
    identity = regraft("deploy", config_file, *words)["id"]
    assert regraft("deploy", config_file, *words)["id"] == identity
    assert sum(automation.name.startswith("regraft crashing:") for automation in prefect.read_automations()) == 2
    run = prefect.create_flow_run_from_deployment(identity)
    deployment = {"prefect.resource.id": f"prefect.deployment.{identity}", "prefect.resource.role": "deployment"}
    for _ in range(2):
        prefect.set_flow_run_state(run.id, Running(), force=True)
        beat = emit_event(
            "prefect.flow-run.heartbeat", {"prefect.resource.id": f"prefect.flow-run.{run.id}"}, related=[deployment]
        )
        wanted = {"filter": {"id": {"id": [str(beat.id)]}}}
        wait_until(
            lambda wanted=wanted: prefect.request("POST", "/events/filter", json=wanted).json()["events"], pause=1
        )
        prefect.set_flow_run_state(run.id, Crashed())
        wait_until(lambda: prefect.read_flow_run(run.id).state.name == "AwaitingRetry", pause=1)
    assert (
        "begun 2 times" in run_flow(retrain, prefect.read_flow_run(run.id), run.parameters, return_type="state").message
    )

    wait_until(lambda: sum(one.auto_scheduled for one in runs_of(prefect, identity)) >= 3, pause=1)
    *overdue, future = [one for one in runs_of(prefect, identity) if one.auto_scheduled][:3]
    for late in overdue:
        prefect.set_flow_run_state(late.id, Scheduled(scheduled_time=datetime.now(UTC) - timedelta(days=1)), force=True)
    assert "gone.csv does not exist" in run_flow(retrain, overdue[0], run.parameters, return_type="state").message
    assert [prefect.read_flow_run(one.id).state.name for one in (overdue[1], future)] == ["Cancelled", "Scheduled"]
    assert [(event, "begun" in payload["reason"]) for event, payload in events_of(prefect, "crashing", 2)] == [
        ("regraft.failed", True),
        ("regraft.failed", False),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--pool=regraft-kubernets"], "Did you mean 'regraft-kubernetes'"),
        (["--pool=regraft-process", "--cron=nightly"], "is no schedule"),
        (["--pool=regraft-process", "--cron=0 2 * * *", "--timezone=Mars"], "--timezone"),
        (["--pool=regraft-process", "--train.lr=fast", "--seed=${UNSET}"], "train.lr cannot be"),
        (["--pool=regraft-process", "--data.train=https://me:word@host/a.csv"], "data.train holds a secret"),
        (["--pool=regraft-process", "--data.train=https://host/a.csv?X-Amz-Signature=1"], "data.train holds a secret"),
        (["--pool=regraft-process", "--job-variable=env.MLFLOW_TRACKING_URI=http://me:word@host"], "holds a secret"),
        (["--pool=regraft-process", "--job-variable=env.AWS_SECRET_ACCESS_KEY=word"], "holds a secret"),
        (["--pool=regraft-process", "--data.train={sql: S, url: 'mssql:///?odbc_connect=a%3BPWD%3Db'}"], "a secret"),
        (["--pool=regraft-process", "--job-variable=env.MLFLOW_TRACKING_URI=sqlite:///a.db"], "path absolute"),
        (["--pool=regraft-docker", *REMOTE[1:]], "model.base names the local path"),
        (["--pool=regraft-docker", *REMOTE, "--storage=mirror"], "storage names the local path"),
        (["--pool=regraft-docker", *REMOTE, "--data.train={sql: S, url: 'sqlite:///a.db'}"], "names the local path"),
        (["--pool=regraft-docker", *REMOTE, "--evaluate.metrics=bleu,mine.py:score"], "names the local path"),
        (["--pool=regraft-docker", *REMOTE], "cannot reach an embedded MLflow"),
        (
            ["--pool=regraft-kubernetes", *REMOTE, "--job-variable=env.MLFLOW_TRACKING_URI=http://localhost:5000"],
            "cannot reach",
        ),
        (["--pool=regraft-kubernetes", *REMOTE, "--job-variable=gpu=2"], "Did you mean 'gpus'"),
    ],
)
def test_what_could_not_work_on_the_pool_is_refused(prefect, config_file, regraft, words, message):
    assert message in regraft("deploy", config_file, *words, status=2)
    assert "tiny" not in [deployment.name for deployment in prefect.read_deployments()]


def test_a_deployment_for_other_machines_holds_references_and_no_secret(prefect, config_file, regraft, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://mlflow.invalid:5000")
    monkeypatch.setenv("DB_PASSWORD", "on-this-machine-too")
    query = "--data.train={sql: S, url: 'postgresql://me:${DB_PASSWORD}@db/a?sslmode=require'}"
    words = [*REMOTE, query, "--name=far", "--pool=regraft-kubernetes", "--job-variable=gpus=4"]
    stored = prefect.read_deployment(regraft("deploy", config_file, *words)["id"])
    assert stored.parameters["config"]["data"]["train"]["url"] == "postgresql://me:${DB_PASSWORD}@db/a?sslmode=require"
    assert (stored.job_variables["gpus"], stored.job_variables["env"].get("REGRAFT_HOME")) == (4, None)
    assert "on-this-machine-too" not in stored.model_dump_json()


def test_a_deployed_config_loads_on_the_worker_as_its_files_would(tmp_path, monkeypatch):
    files = {
        "ds.json": '{"a": 1e3, "b": "1e3", "c": true, "d": "${STAGE:-2}"}',
        "chat.jinja": "{{ messages }} ${KEPT}",
        "one.yaml": "name: 007\nmodel: {base: '${BASE}', new_tokens: [1.10, true]}\n"
        "train: {lr: 1e-4, deepspeed: ds.json}\nseed: ${DAY}",
        "two.yaml": "data: {train: ['${DATA}/a.csv', 'b/${DAY}.csv', '${UNSET:-c}/c.csv'], "
        "system: '$${X}', chat_template: chat.jinja}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    deployed = config_to_deploy(["one.yaml", "two.yaml"], {"train.epochs": "2"})
    for name, value in {"BASE": "org/m", "DATA": "/mnt", "DAY": "25", "STAGE": "1"}.items():
        monkeypatch.setenv(name, value)
    expected = load_config(["one.yaml", "two.yaml"], {"train.epochs": 3}).model_dump()
    expected["data"]["chat_template"] = files["chat.jinja"]
    for name in files:
        (tmp_path / name).unlink()
    monkeypatch.chdir("/")
    assert (
        load_deployed_config(json.loads(json.dumps(deployed.content)), [], {"train.epochs": 3}).model_dump() == expected
    )


@pytest.fixture(scope="module")
def shipped(server, tmp_path_factory):
    """`prefect deploy` on the shipped file."""
    names = ("MLFLOW_TRACKING_URI", "REGRAFT_STORAGE", "REGRAFT_HOME", "REGRAFT_IMAGE")
    environment = os.environ | {name: name.lower() for name in names} | {"PREFECT_API_URL": server}
    command = [*PREFECT, "deploy", "--all", "--prefect-file", DEPLOYMENTS / "prefect.yaml"]
    subprocess.run(command, env=environment, cwd=tmp_path_factory.mktemp("deploying"), check=True)


def as_the_worker_would(configuration, prefect, name):
    from prefect.client.orchestration import get_client

    deployment = prefect.read_deployment_by_name(f"retrain/{name}")
    assert (deployment.global_concurrency_limit.limit, len(deployment.schedules)) == (1, 1)
    run, pool = prefect.create_flow_run_from_deployment(deployment.id), prefect.read_work_pool(f"regraft-{name}")

    async def resolve():
        async with get_client() as client:
            return await configuration.resolve_for_flow_run(run, client=client, work_pool=pool, worker_name="test")

    return asyncio.run(resolve())


def test_the_shipped_kubernetes_job_fits_kubernetes_own_schema(shipped, prefect):
    import kubernetes_validate
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

    job = as_the_worker_would(KubernetesWorkerJobConfiguration, prefect, "kubernetes").job_manifest
    pod = job["spec"]["template"]["spec"]
    del pod["completions"], pod["parallelism"]  # Prefect demands them in the pod, where Kubernetes ignores them.
    kubernetes_validate.validate(job | {"metadata": job["metadata"] | {"name": "job"}}, "1.34", strict=True)
    (container,) = pod["containers"]
    assert (container["image"], container["resources"]["limits"]) == ("regraft_image", {"nvidia.com/gpu": 1})
    assert (pod["terminationGracePeriodSeconds"], container["envFrom"]) == (180, [{"secretRef": {"name": "regraft"}}])
    assert {"name": "MLFLOW_TRACKING_URI", "value": "mlflow_tracking_uri"} in container["env"]


def test_the_shipped_docker_settings_pass_dockers_client_and_secrets_stay_references(shipped, prefect):
    from docker.models.containers import _create_container_args
    from prefect.blocks.system import Secret
    from prefect_docker.worker import DockerWorkerJobConfiguration

    for name in ("database-url", "hf-token"):
        Secret(value=f"value-of-{name}").save(name)
    settings = as_the_worker_would(DockerWorkerJobConfiguration, prefect, "docker")
    assert (settings.env["HF_TOKEN"], settings.env["REGRAFT_STORAGE"]) == ("value-of-hf-token", "regraft_storage")
    assert "value-of" not in prefect.read_deployment_by_name("retrain/docker").model_dump_json()
    host = _create_container_args({"image": settings.image, "version": "1.44", **settings.container_create_kwargs})
    assert (host["host_config"]["ShmSize"], host["host_config"]["DeviceRequests"][0]["Count"]) == (16 * 2**30, -1)


def test_the_shipped_config_loads_and_the_servers_are_the_tested_versions(monkeypatch):
    for name in ("REGRAFT_STORAGE", "DATABASE_URL"):
        monkeypatch.setenv(name, "scheme://place")
    deployed = yaml.safe_load((DEPLOYMENTS / "prefect.yaml").read_text())["deployments"][0]["parameters"]["config"]
    assert load_deployed_config(deployed, [], {}).data.train.url == "scheme://place"
    pins = dict(
        line.split("==") for line in (DEPLOYMENTS.parent / "constraints.txt").read_text().split() if "==" in line
    )
    compose = (DEPLOYMENTS / "compose.yaml").read_text()
    assert (f"prefect:{pins['prefect']}-" in compose, f"mlflow=={pins['mlflow']} " in compose) == (True, True)


@pytest.mark.parametrize("name", ["tune", "sweep"])
def test_a_search_is_deployed_beside_the_retraining_and_runs_from_what_the_deployment_carries(
    prefect, config_file, regraft, one_rank_world, name
):
    from prefect.flow_engine import run_flow
    from prefect.flows import load_flow_from_entrypoint

    words = [config_file, f"--name=beside-{name}", "--pool=regraft-process"]
    assert "sweep.space is not set" in regraft("deploy", *words, "--flow=sweep", status=2)
    spaces = ["--tune.space.train.zero=[0,1]", "--sweep.space.train.lr=[1e-6,1e-2]", "--sweep.stop_early=false"]
    regraft("deploy", *words)
    deployed = regraft("deploy", *words, *spaces, f"--flow={name}")
    assert deployed["deployment"] == f"{name}/beside-{name}"
    assert sum(one.name.startswith(f"regraft beside-{name}") for one in prefect.read_automations()) == 4
    config_file.unlink()
    run = prefect.create_flow_run_from_deployment(deployed["id"])
    result = run_flow(
        load_flow_from_entrypoint(prefect.read_deployment(deployed["id"]).entrypoint), run, run.parameters
    )
    assert [trial["status"] for trial in result["trials"]] == ["ok", "ok"]
    assert sum(one.name.startswith(f"regraft beside-{name}") for one in prefect.read_automations()) == 4


def test_promotions_holds_and_failures_reach_a_webhook_and_a_schedule_is_noted(prefect, config_file, regraft):
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    from regraft.tasks.base import emit

    words = ["deploy", config_file, "--name=told", "--pool=regraft-process"]
    with serve_webhook() as (url, received):
        CustomWebhookNotificationBlock(name="ops", url=url, json_data={"text": "{{body}}"}).save("ops")
        assert "Did you mean 'custom-webhook/ops'" in regraft(*words, "--notify=custom-webhook/opps", status=2)
        regraft(*words, "--notify=ops")
        identity = regraft(*words, "--notify=custom-webhook/ops", "--cron=0 2 * * *")["id"]
        run = prefect.create_flow_run_from_deployment(identity)
        wait_until(lambda: emit("promoted", "told", 3, reason="Better.") or received, pause=1)
        for what in ("unchanged", "rejected", "held", "failed"):
            emit(what, "told", reason='{{ 6 * 7 }} "quoted"')
        prefect.set_flow_run_state(run.id, Crashed(message="No such image."), force=True)
        wait_until(lambda: len({one["text"] for one in received}) >= 4, pause=0.2)
    assert {one["text"] for one in received} == {
        "regraft told: promoted (version 3). Better.",
        *(f'regraft told: {what}. {{{{ 6 * 7 }}}} "quoted"' for what in ("held", "failed")),
        "regraft told: crashed. No such image.",
    }
    due = datetime.fromisoformat(regraft("status", "told", "--check")["next_night_due"])
    assert (due.hour, timedelta(hours=6) <= due - datetime.now(UTC) <= timedelta(hours=30)) == (8, True)
    regraft(*words)
    assert "nothing called" in regraft("status", "told", status=2)


def test_an_event_starts_a_night_and_one_run_serves_a_burst_of_them(prefect, config_file, regraft):
    from prefect.flow_engine import run_flow

    from regraft.flows import retrain

    words = [config_file, "--name=evented", "--pool=regraft-process", "--data.train=gone.csv"]
    after_a_flow = "--on-event=prefect.flow-run.Completed"
    loops = [
        ["--on-event=regraft.*"],
        ["--on-event=prefect.task-run.*"],
        [after_a_flow, "--on-resource=prefect.flow.*"],
    ]
    assert all("would never end" in regraft("deploy", *words, *flags, status=2) for flags in loops)
    regraft("deploy", *words, after_a_flow, "--on-resource=prefect.deployment.export")
    (automation,) = prefect.read_automations_by_name("regraft evented: run on an event")
    assert automation.trigger.match_related.root == {"prefect.resource.id": "prefect.deployment.export"}
    identity = regraft("deploy", *words, "--on-event=data.exported", "--on-resource=tickets.*")["id"]
    emit_until_a_run_starts(prefect, identity, "data.exported", "tickets.1")
    for resource in ("invoices.1", "tickets.2"):
        emit_event("data.exported", {"prefect.resource.id": resource})
    wait_until(lambda: len(runs_of(prefect, identity)) >= 2, 60, pause=1)
    first, second = runs_of(prefect, identity)
    forced = prefect.create_flow_run_from_deployment(identity, parameters={"force": True, "data": "other.csv"})
    assert "other.csv does not exist" in run_flow(retrain, forced, forced.parameters, return_type="state").message
    assert prefect.read_flow_run(second.id).state.name == "Scheduled"
    by_hand = prefect.create_flow_run_from_deployment(identity)
    assert "gone.csv does not exist" in run_flow(retrain, first, first.parameters, return_type="state").message
    assert [prefect.read_flow_run(one.id).state.name for one in (second, by_hand)] == ["Cancelled", "Scheduled"]
    prefect.delete_flow_run(by_hand.id)

    form = prefect.read_deployment(identity).parameter_openapi_schema["properties"]
    assert (form["force"]["type"], all(one["description"] for one in form.values())) == ("boolean", True)
    regraft("deploy", *words)
    assert not prefect.read_automations_by_name("regraft evented: run on an event")
