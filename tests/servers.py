"""Small servers on loopback."""

import fcntl
import hashlib
import json
import os
import random
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from pathlib import Path
from socketserver import ThreadingTCPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

import psutil

COMMIT = "c" * 40
SELDOM_COLLECTING = Path(__file__).with_name("seldom_collecting")
PREFECT = [sys.executable, "-m", "prefect", "--no-prompt"]


@contextmanager
def serve(respond):
    """`respond(path, request)` returns a status, headers and a body, which may come in pieces."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = respond(unquote(urlsplit(self.path).path), self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body) if isinstance(body, bytes) else 0, **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            with suppress(ConnectionError):
                for piece in [] if self.command == "HEAD" else [body] if isinstance(body, bytes) else body:
                    self.wfile.write(piece)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def serve_slowly(pieces, pause):
    def trickle():
        for piece in pieces:
            yield piece
            time.sleep(pause)

    return serve(lambda *_: (200, {"Content-Length": sum(map(len, pieces))}, trickle()))


@contextmanager
def serve_webhook():
    """Yields its address, and the JSON that it has been sent."""
    received = []
    with serve(lambda _, request: received.append(json.loads(request.body)) or (200, {}, b"")) as url:
        yield url, received


class Relay(ThreadingTCPServer):
    """Stands between clients and a server, as a network that can be cut."""

    daemon_threads, is_cut = True, False

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), None)
        self._target, self.url = ("127.0.0.1", urlsplit(url).port), f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, client, _):
        with socket.create_connection(self._target) as server, suppress(OSError):
            while True:
                source = select.select([client, server], [], [])[0][0]
                if self.is_cut or not (data := source.recv(2**16)):
                    return
                (server if source is client else client).sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def serve_folder(folder):
    def respond(path, _):
        file = folder / path.lstrip("/")
        return (200, {}, file.read_bytes()) if file.is_file() else (404, {}, b"")

    return serve(respond)


def serve_hub(repo, folder, token=None):
    """The parts of the Hugging Face hub's API that serve one model or data set. With a token, it is gated."""
    return serve(_hub(repo, folder, token))


def serve_models(folder):
    """A hub that has each subfolder as org/NAME."""

    def respond(path, request):
        name = path.partition("/org/")[2].partition("/")[0]
        return _hub(f"org/{name}", folder / name)(path, request)

    return serve(respond)


def _hub(repo, folder, token=None):
    def entry(path):
        name = str(path.relative_to(folder))
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0" * 40}
        return {
            "type": "file",
            "path": name,
            "size": path.stat().st_size,
            "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
        }

    def respond(path, request):
        _, found, rest = path.partition(f"/{repo}")
        verb, _, name = [*rest.lstrip("/").split("/", 2), "", ""][:3]
        if not found:
            return 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        if verb in ("resolve", "tree") and not (folder / name).exists():
            return 404, {"X-Error-Code": "EntryNotFound"}, b"{}"
        if verb == "resolve":
            if token and request.headers.get("Authorization") != f"Bearer {token}":
                return 401, {"X-Error-Code": "GatedRepo"}, b"{}"
            return 200, {"X-Repo-Commit": COMMIT, "ETag": entry(folder / name)["oid"]}, (folder / name).read_bytes()
        if verb == "tree":
            listed = (
                (folder / name).rglob("*") if "recursive=true" in request.path.lower() else (folder / name).iterdir()
            )
            return 200, {}, json.dumps([entry(file) for file in listed]).encode()
        if verb == "paths-info":
            asked = unquote(request.body.decode())
            return 200, {}, json.dumps([e for e in map(entry, folder.rglob("*")) if e["path"] in asked]).encode()
        files = [{"rfilename": entry(file)["path"]} for file in folder.rglob("*") if file.is_file()]
        return 200, {}, json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode()

    return respond


@contextmanager
def running(command, log, ready=lambda: True, environment=None):
    """A program, from when it is ready. It ends with all its children."""
    folders = filter(None, [os.environ.get("PYTHONPATH"), str(SELDOM_COLLECTING)])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)} | (environment or {})
    with log.open("w") as output:
        options = {"env": environment, "cwd": log.parent, "stdout": output, "stderr": output}
        process = psutil.Popen(list(map(str, command)), **options)
    try:
        wait_until(lambda: ready() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        kill_all(process)
        process.wait()


def kill_all(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@contextmanager
def paused(process):
    """With all its descendants, which it yields."""
    members = [process, *process.children(recursive=True)]
    for member in members:
        member.suspend()
    try:
        yield members[1:]
    finally:
        for member in members:
            member.resume()


def is_training(process):
    """Only a rank has the training tokens mapped."""
    with suppress(psutil.Error):
        return any(region.path.endswith("tokens.bin") for region in process.memory_maps())
    return False


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def serve_mlflow(folder, database=None, waiting=True):
    """A real server that also stores the artifacts, so that a client needs nothing else."""
    url = f"http://127.0.0.1:{free_port()}"
    options = ["--host", "127.0.0.1", "--port", url.rpartition(":")[2], "--workers", "1"]
    stores = [
        "--backend-store-uri",
        database or f"sqlite:///{folder}/mlflow.db",
        "--artifacts-destination",
        folder / "files",
    ]
    command = [sys.executable, "-m", "mlflow", "server", *options, *stores]
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(command, folder / "mlflow.log", lambda: not waiting or is_healthy(url), settings):
        yield url


@contextmanager
def serve_prefect(folder, database=None):
    """A whole server, with its scheduler and automations."""
    url = f"http://127.0.0.1:{free_port()}/api"
    settings = {
        "PREFECT_HOME": str(folder / "prefect-server"),
        "PREFECT_UI_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": database or f"sqlite+aiosqlite:///{folder}/prefect.db",
    }
    copy_prefect_database(folder)
    command = [*PREFECT, "server", "start", "--host", "127.0.0.1", "--port", urlsplit(url).port]
    with running(command, folder / "prefect.log", lambda: is_healthy(url), settings):
        yield url


def copy_prefect_database(folder):
    """Prefect's migrations take seven seconds, so they run once, and a folder without a database gets a copy."""
    template = Path(tempfile.gettempdir(), f"regraft-tests-{os.getuid()}-prefect-{version('prefect')}.db")
    with template.with_suffix(".lock").open("w") as lock, tempfile.TemporaryDirectory() as home:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not template.exists():
            command = [*PREFECT, "server", "database", "upgrade", "--yes"]
            subprocess.run(command, env=os.environ | {"PREFECT_HOME": home}, check=True, stdout=subprocess.DEVNULL)
            Path(home, "prefect.db").rename(template)
    if not Path(folder, "prefect.db").exists():
        shutil.copyfile(template, Path(folder, "prefect.db"))


def copying_mlflow_databases():
    """MLflow takes a second or two to create a database, so inside it makes one, and each home gets a copy."""
    from regraft.tracking import store

    template = Path(tempfile.gettempdir(), f"regraft-tests-{os.getuid()}-mlflow-{version('mlflow')}.db")

    def create_or_copy(create=store._create_database):
        database = store.home() / "mlflow.db"
        if template.exists():
            return _copy_whole(template, database)
        create()
        return _copy_whole(database, template)

    return mock.patch.object(store, "_create_database", create_or_copy)


def _copy_whole(source, target):
    """Another process may look at any time, and this one may be killed."""
    shutil.copyfile(source, target.with_suffix(f".{os.getpid()}")).rename(target)


def read_mlflows_migrations_once():
    """It loads every one of them whenever it opens a database, to learn the last one's name."""
    from mlflow.store.db import utils

    utils._get_latest_schema_revision = cache(utils._get_latest_schema_revision)
    utils._get_latest_schema_revision()


def work(pool, prefect_url, log, **environment):
    """A process worker."""
    settings = {
        "PREFECT_API_URL": prefect_url,
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "PREFECT_WORKER_PREFETCH_SECONDS": "0",
    }
    return running([*PREFECT, "worker", "start", "--pool", pool], log, environment=settings | environment)


def is_healthy(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def free_port():
    """Below those that the kernel hands out. A client might take one of them before the server has started."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_768)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition, seconds=300, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
