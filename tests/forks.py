"""Starts regraft's processes as forks of one that has imported the large libraries, which saves seconds for each.

A fork has the environment, folder and streams that `Popen` was given. It is also a real child of the process that
asked: it is forked twice, and the asker adopts the orphan. So signals, exit statuses and the tether work as usual.
"""

import ctypes
import fcntl
import gc
import importlib
import inspect
import os
import pickle
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partialmethod
from unittest import mock

from regraft.system import jobs, spawn
from regraft.system.environment import collect_seldom

from servers import copy_prefect_database, copying_mlflow_databases, read_mlflows_migrations_once

MIGRATE = "REGRAFT_TEST_MIGRATE"
"""It names the database, mlflow or prefect, that a fork creates as it does for users. Any other is copied."""
_JOBS = "regraft.system.child"
_PREFECT_SERVER = "regraft.system.environment"
_PROGRAMS = ("regraft", "prefect", "mlflow", "lm_eval")
_FORKED = (*_PROGRAMS, _JOBS, _PREFECT_SERVER)
_IMPORTS = (
    *jobs._IMPORTS,
    *("regraft.training.worker", "regraft.cli.main", "regraft.runs.skip_check", "regraft.report.page"),
    *("mlflow.store.tracking.sqlalchemy_store", "mlflow.store.model_registry.sqlalchemy_store"),
    *("transformers.models.llama.modeling_llama", "prefect.main", "prefect.server.api.server"),
    *("prefect.flow_engine", "prefect.task_engine", "prefect.automations", "prefect.artifacts", "uvicorn"),
    *("prefect_kubernetes", "prefect_docker", "deepspeed.module_inject.auto_ep_config", "anyio._backends._asyncio"),
    *("regraft.objectives.classification.training", "regraft.objectives.embedding.training", "aiosqlite"),
    *("regraft.objectives.sft.training", "regraft.objectives.sft.scoring", "regraft.objectives.sft.preparation"),
    *("regraft.objectives.preference.training", "regraft.objectives.preference.worker"),
    *("regraft.objectives.rl.training", "regraft.evaluation.grading_worker"),
    *("regraft.search.sweep", "regraft.report.mlflow_logging", "matplotlib.backends.backend_svg"),
    *("deepspeed.runtime.zero.stage3", "transformers.models.bert.modeling_bert", "alembic.command"),
)
_READ_ON_IMPORT = ("HF_HOME", "HF_ENDPOINT", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "OMP_NUM_THREADS", "DS_ACCELERATOR")
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1", "MLFLOW_LOGGING_LEVEL": "ERROR"}
_PR_SET_CHILD_SUBREAPER = 36
_EXECUTE = subprocess.Popen._execute_child


class ForkServer:
    """The asker's end. The server starts when it is first needed, and ends when this end is closed."""

    def __init__(self, connection=None):
        self._connection, self._process, self._lock = connection, None, threading.Lock()
        self._environment = os.environ.copy()

    def in_use(self):
        def execute(process, *arguments):
            asked = inspect.signature(_EXECUTE).bind(process, *arguments).arguments
            environment = dict(asked["env"] or os.environ)
            if not self.can_fork(asked["args"], environment):
                return _EXECUTE(process, *arguments)
            process.pid, process._child_created = self._fork(asked, environment), True
            ends = (asked[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"))
            return process._close_pipe_fds(*ends)

        return mock.patch.object(subprocess.Popen, "_execute_child", execute)

    def can_fork(self, command, environment):
        is_alike = all(environment.get(name) == self._environment.get(name) for name in _READ_ON_IMPORT)
        return is_alike and _module_of(command) in _FORKED

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def _fork(self, asked, environment):
        given = (asked[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        streams = {number: number if own == -1 else own for number, own in enumerate(given)}
        streams |= {number: number for number in asked["pass_fds"]}
        folder = os.path.abspath(asked["cwd"] or ".")  # noqa: PTH100
        request = list(map(os.fspath, asked["args"])), environment, folder, asked["start_new_session"], list(streams)
        with self._lock, _adopting_orphans():
            self._connection = self._connection or self._start()
            # After an interrupt it stays taken, since the next request would get this one's reply.
            connection, self._connection = self._connection, None
            socket.send_fds(connection, [pickle.dumps((*request, os.getpid()))], list(streams.values()))
            pid, self._connection = int(connection.recv(32)), connection
            return pid

    def _start(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command, environment = [sys.executable, __file__, str(theirs.fileno())], self._environment | _QUIET
            self._process = subprocess.Popen(
                command, env=environment, stdout=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        return ours


def fresh_interpreters():
    """Inside, processes start as they do for users."""
    return mock.patch.object(ForkServer, "can_fork", return_value=False)


def skipping_processes():
    """Inside, a test is skipped as it starts a Python process."""
    from pytest import skip  # noqa: PT013 - The server has no use for pytest.

    def execute(process, command, *arguments):
        if sys.executable in command:
            skip("it starts a process")
        return _EXECUTE(process, command, *arguments)

    return mock.patch.object(subprocess.Popen, "_execute_child", execute)


@contextmanager
def _adopting_orphans():
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _module_of(command):
    is_python = isinstance(command, list) and command[0] == sys.executable and "-m" in command
    return command[command.index("-m") + 1] if is_python else None


def _serve(connection):
    """Returns only in a fork, with its command."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        message, streams, *_ = socket.recv_fds(connection, 2**20, 8)
        if not message:
            os._exit(0)
        command, environment, folder, has_own_session, numbers, asker = pickle.loads(message)
        if _fork_an_orphan(connection, asker):
            if has_own_session:
                os.setsid()
            _take_over(dict(zip(numbers, streams, strict=True)), environment, folder)
            return command
        for stream in streams:
            os.close(stream)


def _fork_an_orphan(connection, asker):
    """True in the orphan. The asker learns its id once it has adopted it."""
    reading, writing = os.pipe()
    if not (between := os.fork()):
        if orphan := os.fork():
            os.write(writing, b"%d" % orphan)
            os._exit(0)
        os.close(reading), os.close(writing), connection.close()
        for _ in range(10_000):
            if os.getppid() == asker:
                return True
            threading.Event().wait(0.001)
        os._exit(1)
    os.waitpid(between, 0)
    with suppress(OSError):  # The asker may have been killed.
        connection.send(os.read(reading, 32))
    os.close(reading), os.close(writing)
    return False


def _take_over(streams, environment, folder):
    aside = {number: fcntl.fcntl(stream, fcntl.F_DUPFD, 512) for number, stream in streams.items()}
    for stream in streams.values():  # One may have the number that another is to get.
        os.close(stream)
    for number, stream in aside.items():
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # The old object knows only the old kind of file.
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.modules["torch"].seed(), sys.modules["numpy"].random.seed()  # or a missing seed would go unnoticed
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _read_prefects_settings_again():
    sys.modules["prefect.context"].refresh_global_settings_context()
    sys.modules["prefect.logging.configuration"].setup_logging(incremental=False)


class _AsIfPrefectWereImportedByFlows:
    """Prefect reads its settings when it is imported, and the command line sets some before that."""

    def find_spec(self, name, *_):
        if name in ("regraft.flows", "regraft.tasks"):
            sys.meta_path.remove(self)
            _read_prefects_settings_again()


def _with_a_server_of_its_own(command):
    """A flow can adopt only its own descendants. Returns `command`, or in that server's forks, theirs."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        theirs.close()
        ForkServer(ours).in_use().start()
        return command
    ours.close()
    for number in range(3):  # Whoever reads the flow's output waits for all who hold it.
        os.dup2(os.open(os.devnull, os.O_RDWR), number)
    return _serve(theirs)


def _with_defaults(name, **defaults):
    kind = pkgutil.resolve_name(name)
    kind.__init__ = partialmethod(kind.__init__, **defaults)


def _spare_needless_work(module):
    if module == "regraft" and os.environ.get(MIGRATE) != "mlflow":
        copying_mlflow_databases().start()
    if module not in ("regraft", _JOBS, _PREFECT_SERVER):  # Those choose for themselves.
        collect_seldom()
    if module == _PREFECT_SERVER:
        if os.environ.get(MIGRATE) != "prefect":
            copy_prefect_database(os.environ["PREFECT_HOME"])
        # It has no timed services, yet would look for due ones four times a second, throughout the tests.
        _with_defaults("docket:Worker", scheduling_resolution=timedelta(seconds=10))
    if module == "lm_eval":  # Listing its own tasks takes ten times as long as a test's task.
        _with_defaults("lm_eval.tasks:TaskManager", include_defaults=False)


def _run(command):
    if spawn.__file__ in command:
        sys.argv = command[command.index(spawn.__file__) :]
        with mock.patch.object(os, "execv"):
            runpy.run_path(spawn.__file__, run_name="__main__")
    sys.argv = command[command.index("-m") + 1 :]
    sys.meta_path.insert(0, _AsIfPrefectWereImportedByFlows())
    if sys.argv[0] in ("prefect", _PREFECT_SERVER):
        _read_prefects_settings_again()
    _spare_needless_work(sys.argv[0])
    if sys.argv[0] not in _PROGRAMS:
        sys.modules.pop(sys.argv[0], None)  # runpy warns of a module that is there already
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    del sys.path[0]
    gc.disable()
    for name in _IMPORTS:
        importlib.import_module(name)
    sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("llama")  # It builds a table.
    read_mlflows_migrations_once()
    sys.stdout.flush()
    gc.freeze()
    gc.enable()
    asked = _serve(socket.socket(fileno=int(sys.argv[1])))
    _run(_with_a_server_of_its_own(asked) if _module_of(asked) == "regraft" else asked)
