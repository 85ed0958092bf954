"""Lets processes on other machines lend the flow a child each. The connection is that child's input and output.

They find the flow through a file in REGRAFT_HOME, whose two secrets let each side recognise the other.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from regraft.errors import InputError, TransientError
from regraft.processes.child import STOP
from regraft.records import Record

PATIENCE_SECONDS = 600
_GREETING_SECONDS, _LONGEST_GREETING = 10, 1024
# A machine that vanishes closes no connection. With these, that is noticed in two minutes.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}


class Invitation(Record):
    address: str
    port: int
    password: str
    answer: str


class RemoteChild:
    """Stands in for `Popen`. The follower ends the child when the connection closes, and reports how it exited."""

    stderr = None

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._ended, self._status = connection, threading.Event(), -int(signal.SIGHUP)
        self.stdin = connection.makefile("w", encoding="utf-8")

    @property
    def stdout(self) -> Iterator[str]:
        with suppress(OSError), self._connection.makefile(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if line.startswith("exit "):
                    self._status = int(line.removeprefix("exit "))
                    break
                yield line
        self.kill()

    def poll(self) -> int | None:
        return self._status if self._ended.is_set() else None

    def wait(self, timeout: float | None = None) -> int:
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired("a rank on another machine", timeout or 0)
        return self._status

    def terminate(self) -> None:
        with suppress(OSError):
            self._connection.sendall(STOP.encode())

    def kill(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()
        self._ended.set()


class Meeting:
    def __init__(self, listener: socket.socket, invitation: Invitation) -> None:
        self._listener, self.invitation = listener, invitation

    @contextmanager
    def children(
        self, ranks: range, environment: Mapping[str, str], while_waiting: Callable[[], None] = lambda: None
    ) -> Iterator[list[RemoteChild]]:
        """One for each rank, in that order."""
        found: dict[int, RemoteChild] = {}
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while missing := [rank for rank in ranks if rank not in found]:
                while_waiting()
                if time.monotonic() > deadline:
                    raise TransientError(
                        f"Rank {missing[0]} did not reach {self.invitation.address}. Check that its machine shares "
                        "REGRAFT_HOME and can connect to that address, or name another in MASTER_ADDR."
                    )
                found |= self._admit(missing)
            for child in found.values():
                welcome = {"answer": self.invitation.answer, "environment": environment}
                with suppress(OSError):  # Its loss is reported once the job has started.
                    print(json.dumps(welcome), file=child.stdin, flush=True)
            yield [found[rank] for rank in ranks]
        finally:
            for child in found.values():
                child.kill()

    def _admit(self, missing: list[int]) -> dict[int, RemoteChild]:
        try:
            connection = self._listener.accept()[0]
        except TimeoutError:
            return {}
        with suppress(OSError, ValueError), connection.makefile("rb", buffering=0) as greeting:
            connection.settimeout(_GREETING_SECONDS)
            password, rank = greeting.readline(_LONGEST_GREETING).split()
            if secrets.compare_digest(password, self.invitation.password.encode()) and int(rank) in missing:
                return {int(rank): RemoteChild(kept_alive(connection))}
        connection.close()
        return {}


@contextmanager
def hold_meeting(file: Path, address: str) -> Iterator[Meeting]:
    """Listens on that one address."""
    try:
        listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise InputError(f"Cannot listen on {address}: {error.strerror}. Set MASTER_ADDR to this machine's.") from None
    with listener:
        listener.settimeout(0.2)
        (address, port), password, answer = listener.getsockname(), secrets.token_hex(), secrets.token_hex()
        invitation = Invitation(address=address, port=port, password=password, answer=answer)
        file.unlink(missing_ok=True)
        with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as private:
            private.write(invitation.model_dump_json())
        try:
            yield Meeting(listener, invitation)
        finally:
            file.unlink(missing_ok=True)


def kept_alive(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEP_ALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def gloo_interface(own_address: str) -> dict[str, str]:
    """Left alone, gloo takes the address of the host's name, which is often a loopback one."""
    interfaces = psutil.net_if_addrs().items()
    own = (name for name, addresses in interfaces if any(entry.address == own_address for entry in addresses))
    return {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or next(own, "lo")}
