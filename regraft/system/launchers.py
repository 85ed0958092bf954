"""Training on several machines: under torchrun or Slurm's srun, or from a hostfile with DeepSpeed's launcher.

torchrun and srun start the command once for each GPU. The first runs the flow, and the others follow its jobs.
DeepSpeed's launcher runs in its one-node mode, over one ssh connection for each machine. Its pdsh mode cleans up by
killing processes by name, which would hit other runs too.
"""

import ipaddress
import logging
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from regraft.errors import InputError, TransientError, first_line
from regraft.records import digest
from regraft.system.encoding import read_text
from regraft.system.folders import home, user_path
from regraft.system.job_file import Follower, RemoteProcess, SharedFolder, address_towards, gloo_interface
from regraft.system.jobs import Process, start_child
from regraft.system.spawn import spawn, stop

log = logging.getLogger(__name__)

_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_TORCHRUN_PLACE, _TORCHRUN_JOB = _PLACE, ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
_SLURM_PLACE, _SLURM_JOB = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"), ("SLURM_JOB_ID", "SLURM_STEP_ID")
_PARTING_SECONDS = 10
_LINE = re.compile(r"(?P<host>\w[\w.@-]*)\s+slots=(?P<slots>[1-9][0-9]*)")
# They are written to the job file, so nothing that could be a credential goes along.
_FORWARDED = re.compile(r"(NCCL|GLOO|UCX|FI|OMP|MKL|DS|TORCH|TORCHINDUCTOR|PYTORCH)_\w+|PATH|LD_LIBRARY_PATH|CUDA_HOME")


@dataclass(frozen=True)
class Allocation:
    launcher: str
    job: str
    place: dict[str, str]
    """This process's variables, as torch and DeepSpeed name them."""
    folder: SharedFolder | None = None

    @property
    def size(self) -> int:
        return int(self.place["WORLD_SIZE"])

    @property
    def local_size(self) -> int:
        return int(self.place["LOCAL_SIZE"])

    @property
    def leads(self) -> bool:
        return self.place["RANK"] == "0"

    @property
    def path(self) -> Path:
        return home("jobs") / self.job

    def follow(self) -> None:
        """Returns when the flow has ended."""
        Follower(self.path, self.place).follow()

    @contextmanager
    def processes(self, request: dict[str, Any], environment: dict[str, str]) -> Iterator[list[Process]]:
        assert self.folder
        with self.folder.job(request, range(1, self.size), environment) as others:
            yield [start_child({**gloo_interface(self.folder.address), **environment, **self.place}), *others]


_current: ContextVar[Allocation | None] = ContextVar("allocation", default=None)
current_allocation = _current.get


def find_allocation() -> Allocation | None:
    """None unless this process is one of several that a launcher started."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        found = _read("torchrun", _TORCHRUN_JOB, _TORCHRUN_PLACE, int(os.environ["LOCAL_WORLD_SIZE"]))
    elif "SLURM_STEP_NUM_TASKS" in os.environ:
        on_each_node = -(-int(os.environ["SLURM_STEP_NUM_TASKS"]) // int(os.environ["SLURM_STEP_NUM_NODES"]))
        found = _read("srun", _SLURM_JOB, _SLURM_PLACE, on_each_node)
    else:
        return None
    return found if found.size > 1 else None


def unused_nodes() -> int:
    """In a Slurm batch script, a command without srun has only the first machine."""
    return int(os.environ.get("SLURM_JOB_NUM_NODES", "1")) - 1


@contextmanager
def leading(allocation: Allocation | None) -> Iterator[None]:
    if allocation is None:
        yield
        return
    with SharedFolder(allocation.path, _address_of_first_task(allocation)).beating() as folder:
        token = _current.set(replace(allocation, folder=folder))
        try:
            yield
        finally:
            _current.reset(token)


def _read(launcher: str, job: tuple[str, ...], place: tuple[str, ...], local_size: int) -> Allocation:
    numbers = {name: os.environ[source] for name, source in zip(_PLACE, place, strict=True)}
    name = digest([os.environ.get(variable) for variable in (*job, "MASTER_ADDR")])[:16]
    return Allocation(launcher, name, numbers | {"LOCAL_SIZE": str(local_size)})


def _address_of_first_task(allocation: Allocation) -> str:
    if allocation.local_size == allocation.size:
        return "127.0.0.1"
    name = os.environ.get("MASTER_ADDR") or socket.gethostname()
    with suppress(OSError):
        if not ipaddress.ip_address(address := socket.gethostbyname(name)).is_loopback:
            return address
    raise InputError(f"Other machines cannot reach this one as '{name}'. Set MASTER_ADDR to its IP address.")


def read_hostfile(path: str) -> dict[str, int]:
    """The slots of each host, in the file's order."""
    try:
        lines = read_text(user_path(path)).splitlines()
    except OSError as error:
        raise InputError(f"train.hostfile: {first_line(error)}. Name a file of 'host slots=N' lines.") from None
    hosts: dict[str, int] = {}
    for number, line in enumerate(lines, start=1):
        if not (text := line.partition("#")[0].strip()):
            continue
        if not (parts := _LINE.fullmatch(text)):
            raise InputError(f"{path}, line {number}: cannot read '{text}'. Write 'host slots=N', with N at least 1.")
        if parts["host"] in hosts:
            raise InputError(f"{path}, line {number}: {parts['host']} is listed twice. Remove one line.")
        hosts[parts["host"]] = int(parts["slots"])
    if not hosts:
        raise InputError(f"{path} lists no host. Add a line 'host slots=N' for each machine.")
    return hosts


@contextmanager
def processes_on_hosts(
    hosts: dict[str, int], folder: Path, request: dict[str, Any], environment: dict[str, str]
) -> Iterator[list[RemoteProcess]]:
    """`folder` must be on a file system that all of them share."""
    (folder / "hostfile").write_text("".join(f"{host} slots={slots}\n" for host, slots in hosts.items()))
    forwarded = {name: value for name, value in os.environ.items() if _FORWARDED.fullmatch(name)}
    shared = SharedFolder(folder / "jobs", _address_for_hosts(hosts))
    with ExitStack() as cleanup, shared.beating():
        launchers = [_Launcher(host, node, folder, shared) for node, host in enumerate(hosts)]
        cleanup.callback(_end, launchers)

        def require_launchers() -> None:
            for launcher in launchers:
                launcher.require_running()

        with shared.job(request, range(sum(hosts.values())), forwarded | environment, require_launchers) as processes:
            yield processes


class _Launcher:
    def __init__(self, host: str, node: int, folder: Path, shared: SharedFolder) -> None:
        self.host, self._log = host, folder / f"node-{node}.log"
        place = [
            f"--hostfile={folder / 'hostfile'}",
            "--no_ssh",
            f"--node_rank={node}",
            f"--master_addr={shared.address}",
        ]
        program = ["--no_local_rank", "--module", "regraft.system.job_file", str(shared.path)]
        python = ["env", f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}", "PYTHONSAFEPATH=1", sys.executable]
        remote = shlex.join([*python, "-m", "deepspeed.launcher.runner", *place, *program])
        with self._log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            # In a session of its own: Ctrl-C must not cut the processes off before they have saved.
            self.process = spawn([_ssh(), "-o", "BatchMode=yes", host, remote], start_new_session=True, **streams)

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace").strip()

    def require_running(self) -> None:
        if self.process.poll() is not None:
            raise TransientError(
                f"Training on {self.host} did not start: {self.output.rpartition(chr(10))[2].rstrip('.')}. It needs "
                f"ssh without a password, {sys.executable}, and REGRAFT_HOME on a shared file system."
            )


def _end(launchers: list[_Launcher]) -> None:
    """They end by themselves once their followers have lost the flow."""
    with suppress(subprocess.TimeoutExpired):
        for launcher in launchers:
            launcher.process.wait(_PARTING_SECONDS)
    stop([launcher.process for launcher in launchers], grace_seconds=0)
    for launcher in launchers:
        log.debug("%s printed:\n%s", launcher.host, launcher.output)


def _ssh() -> str:
    if found := shutil.which("ssh"):
        return found
    raise InputError("train.hostfile needs ssh, which is not on the PATH. Install an OpenSSH client.")


def _address_for_hosts(hosts: dict[str, int]) -> str:
    """The one by which this machine reaches the first host that is not itself."""
    if chosen := os.environ.get("MASTER_ADDR"):
        return chosen
    for host in hosts:
        settings = subprocess.run([_ssh(), "-G", host], capture_output=True, text=True, check=False).stdout
        name = found[1] if (found := re.search(r"^hostname (\S+)", settings, re.MULTILINE)) else host
        try:
            address = address_towards(name)
        except OSError as error:
            raise InputError(f"train.hostfile: cannot reach {host}: {error.strerror}. Correct its name.") from None
        if not ipaddress.ip_address(address).is_loopback:
            return address
    return "127.0.0.1"
