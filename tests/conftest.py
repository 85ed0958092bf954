import gc
import json
import os
import pkgutil
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from pydantic import BaseModel

import regraft  # before any other library, since it switches their telemetry off
from regraft.system.environment import collect_seldom

collect_seldom()

ON_GPU = bool(os.environ.get("REGRAFT_TEST_GPU"))
if not ON_GPU:
    os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and a tiny model gains nothing from threads.
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"
for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "PREFECT_PROFILE"):
    os.environ.pop(name, None)
# MLflow searches the whole path for each of these whenever it starts a run.
sys.modules.update({name: None for name in ("pyspark", "dbruntime", "IPython") if not find_spec(name)})

# `make install-llama` puts llama.cpp there.
os.environ["PATH"] += f"{os.pathsep}{Path(sys.prefix, 'llama.cpp', 'bin')}"

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
SHARED_MLFLOW = "REGRAFT_TEST_MLFLOW"
MEMORY_DISK = Path("/dev/shm")
SLOW_FIXTURES = {"prefect_url", "mlflow_server", "server", "nodes", "fresh_compiler", "finish", "shared_data"}
# Begun last, one of these would keep one process busy long after the other has finished.
SLOWEST_FILES = [
    "deploying",
    "tutorials",
    "flow",
    "nights",
    "bad_days",
    "launchers",
    "kills",
    "server",
    "gpu_branch",
    "image_training",
    "stored",
    "skip_check",
    "doctor",
    "sweep",
    "tune",
    "serving",
    "memory",
    "full_fine_tuning",
    "api",
]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests of plain functions")


def pytest_collection_modifyitems(config, items):
    places = {f"test_{name}.py": place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]


def is_slow(item):
    return bool(SLOW_FIXTURES.intersection(item.fixturenames) or item.get_closest_marker("slow"))


def pytest_configure(config):
    keep_files_in_memory(config)
    if not ON_GPU:
        trust_one_certificate(config)
    if config.getoption("numprocesses", None) and not config.getoption("quick"):
        share_an_mlflow_server(config)


def share_an_mlflow_server(config):
    """Among the processes that run tests side by side, which inherit its address."""
    from servers import serve_mlflow

    config.add_cleanup((cleanup := ExitStack()).close)
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mlflow-server-")))
    os.environ[SHARED_MLFLOW] = cleanup.enter_context(serve_mlflow(folder, waiting=False))


def trust_one_certificate(config):
    """Each of Prefect's many clients reads all that are trusted, although it speaks plain HTTP here."""
    import certifi

    first, end, _ = certifi.contents().partition("-----END CERTIFICATE-----")
    file = tempfile.NamedTemporaryFile("w", suffix=".pem")  # noqa: SIM115
    config.add_cleanup(file.close)
    print(first + end, file=file, flush=True)
    os.environ["PREFECT_API_SSL_CERT_FILE"] = file.name


def keep_files_in_memory(config):
    """regraft and SQLite wait for the disk after each write, so the tests' files go to memory if there is room."""
    if "TMPDIR" in os.environ or not MEMORY_DISK.is_dir() or os.statvfs(MEMORY_DISK).f_flag & os.ST_NOEXEC:
        return
    if shutil.disk_usage(MEMORY_DISK).free > 4 * 2**30:
        folder = os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="tests-", dir=MEMORY_DISK)
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(scope="session", autouse=True)
def forked_processes(request):
    from forks import ForkServer, skipping_processes

    server = ForkServer()
    with skipping_processes() if request.config.getoption("quick") else nullcontext() if ON_GPU else server.in_use():
        yield
    server.close()


@pytest.fixture(scope="session", autouse=True)
def copied_mlflow_databases():
    if ON_GPU:  # Those tests need no MLflow.
        yield
        return
    from servers import copying_mlflow_databases, read_mlflows_migrations_once

    read_mlflows_migrations_once()
    with copying_mlflow_databases():
        yield


@pytest.fixture(scope="session", autouse=True)
def away_from_the_users_prefect(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))


@pytest.fixture(scope="session", autouse=True)
def brief_model_configs():
    """transformers writes each one out for a log line that nobody gets, which is a quarter of loading a tiny model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.PreTrainedConfig.__repr__", object.__repr__)
        yield


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Evaluation collects garbage, and would search all that the libraries and earlier tests have left, each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    from tiny import save_base

    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return SHARED_DATA


@pytest.fixture
def config_file(tmp_path, base):
    """A small experiment: 22 rows in batches of 5, so that an epoch ends in a short batch."""
    from tiny import parity_rows, write_jsonl

    write_jsonl(tmp_path / "train.jsonl", parity_rows(22))
    write_jsonl(tmp_path / "eval.jsonl", parity_rows(7, start=100))
    config = {
        "name": "tiny",
        "model": {"base": str(base)},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        "lora": {"rank": 4, "alpha": 8},
        # With a large epsilon Adam no longer hides a gradient's scale, nor magnifies rounding near zero.
        "train": {"max_steps": 6, "batch_size": 5, "lr": 0.01, "warmup_steps": 2, "eps": 1e-4},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return tmp_path / "config.yaml"


@pytest.fixture
def plan(config_file, tmp_path):
    """Prepares the small experiment, with other rows if given, and overrides written as `train__lr=0.1`."""
    from regraft.runs.validation import validate

    from tiny import write_jsonl

    def prepare(rows=None, **overrides):
        dotted = {key.replace("__", "."): value for key, value in overrides.items()}
        if rows is not None:
            dotted = {"data.train": write_jsonl(tmp_path / "rows.jsonl", rows), "data.eval": None} | dotted
        return validate(regraft.load_config(config_file, dotted))

    return prepare


@pytest.fixture
def inline_jobs(monkeypatch):
    """Runs one-process jobs in this process, which saves their seconds of imports. Several ranks stay real children."""
    from torch.nn import functional

    from regraft.system.jobs import run_job

    def run_inline(title, target, job, on_event=lambda event: None, environments=({},), stall_minutes=None):
        if len(environments) > 1:
            return run_job(title, target, job, on_event, environments, stall_minutes)
        with monkeypatch.context() as patch:
            patch.setattr(functional, "linear", functional.linear)  # ZeRO-3 would leave its own to every later test.
            for name, value in environments[0].items():
                patch.setenv(name, value)
            for event in pkgutil.resolve_name(target)(job) or ():
                on_event(event.model_dump(mode="json"))
        return None

    monkeypatch.setattr("regraft.system.jobs.Standby.warm_up", lambda standby: None)
    for module in ("lora.jobs", "lora.lookup", "merge.jobs", "training.launch", "evaluation.runner", "system.jobs"):
        monkeypatch.setattr(f"regraft.{module}.run_job", run_inline)


@pytest.fixture(scope="session")
def one_rank_world(tmp_path_factory):
    from torch import distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{tmp_path_factory.mktemp('world') / 'store'}"
    distributed.init_process_group("nccl" if ON_GPU else "gloo", store, rank=0, world_size=1)


@pytest.fixture
def train(inline_jobs, one_rank_world):
    """Takes a planned run to its final adapter."""
    from regraft.runs.run import ensure_adapter, ready_for_training
    from regraft.training.launch import ensure_trained

    def carry_out(run, on_step=lambda step: None):
        ready_for_training(run)
        ensure_trained(run.train_job, on_step)
        ensure_adapter(run)
        return run

    return carry_out


@pytest.fixture
def finish(train):
    """Takes a planned run as far as its evaluation."""
    from regraft.evaluation.runner import ensure_evaluated
    from regraft.registry.promotion import plan_comparison
    from regraft.runs.run import ensure_merged

    def carry_out(run):
        ensure_merged(train(run))
        contest = plan_comparison(run.candidate)
        ensure_evaluated(contest.eval_models, run.eval_sets, run.folder.eval, suites=run.suites)
        return contest

    return carry_out


@pytest.fixture
def flash_kernel():
    """Half precision takes the GPU's attention. Gives the window of each call."""
    from flash_on_cpu import flash_on_cpu

    with flash_on_cpu() as windows:
        yield windows


@pytest.fixture
def fresh_compiler(monkeypatch):
    import torch
    from torch._dynamo.utils import counters
    from torch._logging._internal import trace_log

    # pytest gives this logger a handler, and torch then writes out every graph, which takes long.
    monkeypatch.setattr(trace_log, "handlers", [])
    monkeypatch.setattr(trace_log, "addHandler", lambda handler: None)
    torch.compiler.reset()
    counters.clear()


def _compile_with(backend, monkeypatch):
    import torch

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))


@pytest.fixture
def dynamo_alone(monkeypatch):
    """For a test of what is compiled and when. The graphs then run as they are, which halves its time."""
    _compile_with("eager", monkeypatch)


@pytest.fixture
def tracing_compiler(monkeypatch):
    """Dynamo and AOTAutograd, which every device shares, without the C++ that only a CPU's last stage writes."""
    _compile_with("aot_eager", monkeypatch)


@pytest.fixture
def colours(tmp_path):
    """Overrides for a task that a tiny model can learn: `colours(known)` trains on so many of its three labels."""
    from tiny import colour_rows, write_jsonl

    def overrides(known=3, **more):
        rows = [row for n, row in enumerate(colour_rows(48)) if n % 3 < known]
        return {
            "data.train": str(write_jsonl(tmp_path / f"colours-{known}.jsonl", rows)),
            "data.eval": str(write_jsonl(tmp_path / "colours.jsonl", colour_rows(36, start=100))),
            "data.prompt": "{text}\n",
            "data.completion": "{label}",
            "gate.metric": "exact_match",
            "train.max_steps": 40,
            "train.batch_size": 8,
            "train.eps": 1e-8,
            "lora.rank": 16,
            "lora.alpha": 32,
        } | {key.replace("__", "."): value for key, value in more.items()}

    return overrides


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    from servers import is_healthy, serve_mlflow, wait_until

    shared = os.environ.get(SHARED_MLFLOW)
    with nullcontext(shared) if shared else serve_mlflow(tmp_path_factory.mktemp("mlflow-server")) as url:
        wait_until(lambda: is_healthy(url), pause=0.1)
        yield url


@pytest.fixture
def on_server(mlflow_server, monkeypatch, config_file, tmp_path):
    """Points regraft at a real MLflow server, under a name of this test's own, which it returns."""
    name = f"model.{tmp_path.name}{os.environ.get('PYTEST_XDIST_WORKER', '')}"
    config_file.write_text(yaml.safe_dump(yaml.safe_load(config_file.read_text()) | {"name": name}))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    return name


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    from prefect.logging.handlers import APILogWorker

    from regraft.system.embedded_prefect import embedded_server

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGRAFT_HOME", str(tmp_path_factory.mktemp("server")))
        with embedded_server() as url:
            patch.undo()
            yield url
            APILogWorker.drain_all()


@pytest.fixture
def retrain(prefect_url, config_file, inline_jobs, one_rank_world, monkeypatch, request):
    """A flow in this process. Its charts are made but not drawn, which tests/report and the real commands do."""
    from prefect.settings import PREFECT_API_URL, PREFECT_LOGGING_TO_API_ENABLED, temporary_settings

    from regraft import flows
    from regraft.flows.server import prefect_server

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, text, **__: text.write("<svg ></svg>"))
    if not (is_shown := bool(request.node.get_closest_marker("prefect_ui"))):
        monkeypatch.setattr("prefect.task_engine.emit_task_run_state_change_event", lambda *_, **__: None)
        monkeypatch.setattr("regraft.tasks.progress_bar.ProgressBar._send", lambda *_: None)
    with temporary_settings({PREFECT_API_URL: prefect_url, PREFECT_LOGGING_TO_API_ENABLED: is_shown}), prefect_server():
        yield lambda overrides=None: flows.retrain([str(config_file)], overrides)


@pytest.fixture(name="regraft")
def command_line(capsys, inline_jobs):
    """Runs a command in this process. Returns its JSON, or its message if it is expected to fail."""
    from regraft.cli.main import main

    def command(*words, status=0, output=None):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status and output != "json" else json.loads(printed.out)

    return command


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    """Points every address of the hub client at a local server, with an empty cache and no pause between retries."""

    def point_at(url):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    return point_at


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from embedders import save_sentence_model

    return save_sentence_model(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def plan_embedder(plan, encoder):
    """As `plan`, for the tiny encoder, with nothing held out unless that is asked for."""
    from embedders import topic_rows

    def prepare(rows=None, **overrides):
        settings = {"model__base": encoder, "data__eval": None, "data__eval_fraction": 0} | overrides
        return plan(None if "data__train" in overrides else rows or topic_rows(22), **settings)

    return prepare


@pytest.fixture
def plan_classifier(plan, encoder, tmp_path):
    """As `plan`, for the tiny encoder on labelled rows, with 30 more of their kind held out."""
    from classifiers import TEMPLATES, kind_rows
    from tiny import write_jsonl

    def prepare(rows=None, held_out=None, **overrides):
        others = write_jsonl(tmp_path / "held-out.jsonl", held_out or kind_rows(30, start=500))
        settings = TEMPLATES | {"model__base": encoder, "data__eval": others} | overrides
        return plan(None if "data__train" in overrides else rows or kind_rows(60), **settings)

    return prepare


@pytest.fixture(autouse=True)
def strict_copies(monkeypatch):
    """pydantic takes any key for `update`, and mypy cannot see one that a renamed field has left behind."""
    copy = BaseModel.model_copy

    def model_copy(self, *, update=None, deep=False):
        if type(self).__module__.startswith("regraft."):
            assert set(update or ()) <= set(type(self).model_fields)
        return copy(self, update=update, deep=deep)

    monkeypatch.setattr(BaseModel, "model_copy", model_copy)


@pytest.fixture
def plan_images(plan, tmp_path_factory):
    """As `plan`, on a tiny image model of one family. All rows are trained on, unless the overrides say otherwise."""
    from pictures import image_model

    def prepare(rows, model_type="idefics3", **overrides):
        base = image_model(tmp_path_factory, model_type)
        return plan(rows, **{"model__base": base, "data__eval_fraction": 0, "train__max_steps": 3} | overrides)

    return prepare
