"""Reads DeepSpeed's hostfile, and starts ranks on its machines with DeepSpeed's launcher.

The launcher runs in its one-node mode, over one ssh connection for each machine. Its pdsh mode cleans up by killing
processes by name, which would hit other runs too.
"""

import ipaddress
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from regraft.decoding import read_text
from regraft.errors import InputError, TransientError, first_line
from regraft.home import user_path
from regraft.processes.job_file import RemoteProcess, SharedFolder, address_towards
from regraft.processes.tether import spawn, stop

log = logging.getLogger(__name__)

_PARTING_SECONDS = 10
_LINE = re.compile(r"(?P<host>\w[\w.@-]*)\s+slots=(?P<slots>[1-9][0-9]*)")
# They are written to the job file, so nothing that could be a credential goes along.
_FORWARDED = re.compile(r"(NCCL|GLOO|UCX|FI|OMP|MKL|DS|TORCH|TORCHINDUCTOR|PYTORCH)_\w+|PATH|LD_LIBRARY_PATH|CUDA_HOME")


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
        program = ["--no_local_rank", "--module", "regraft.processes.job_file", str(shared.path)]
        python = ["env", f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}", "PYTHONSAFEPATH=1", sys.executable]
        remote = shlex.join([*python, "-m", "deepspeed.launcher.runner", *place, *program])
        with self._log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            # In a session of its own: Ctrl-C must not cut the ranks off before they have saved.
            self.process = spawn([_ssh(), "-o", "BatchMode=yes", host, remote], start_new_session=True, **streams)

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace").strip()

    def require_running(self) -> None:
        if self.process.poll() is not None:
            raise TransientError(
                f"The ranks on {self.host} did not start: {self.output.rpartition(chr(10))[2].rstrip('.')}. It needs "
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
