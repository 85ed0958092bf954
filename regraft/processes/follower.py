"""`python -m regraft.processes.follower INVITATION` lends the flow a child, as the rank that its launcher made it."""

import json
import os
import select
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from regraft.errors import TransientError
from regraft.processes.jobs import GRACE_SECONDS
from regraft.processes.meeting import PATIENCE_SECONDS, Invitation, gloo_interface, kept_alive
from regraft.processes.tether import stop
from regraft.processes.worker import start_child


def await_invitation(file: Path, seconds: float = PATIENCE_SECONDS) -> tuple[Invitation, socket.socket]:
    """The flow may start later than its followers, and a killed one may have left its file."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError):
            invitation = Invitation.model_validate_json(file.read_bytes())
            return invitation, connect(invitation)
        time.sleep(0.2)
    raise TransientError(
        f"The flow could not be reached through {file}. Every machine must have REGRAFT_HOME on one shared file system."
    )


def connect(invitation: Invitation) -> socket.socket:
    return kept_alive(socket.create_connection((invitation.address, invitation.port), timeout=30))


def lend_child(invitation: Invitation, connection: socket.socket, place: Mapping[str, str]) -> bool:
    """Waits for a job and sees it through. Returns False if the flow ended without one."""
    with connection:
        try:
            connection.sendall(f"{invitation.password} {place['RANK']}\n".encode())
            with connection.makefile("rb", buffering=0) as unbuffered:  # What follows the line is for the child.
                welcome = json.loads(unbuffered.readline())
        except (OSError, ValueError):
            return False
        if welcome.get("answer") != invitation.answer:
            return False
        status = _run_child(
            connection, {**gloo_interface(connection.getsockname()[0]), **welcome["environment"], **place}
        )
        with suppress(OSError):
            connection.sendall(f"\nexit {status}\n".encode())
        return True


def _run_child(connection: socket.socket, environment: Mapping[str, str]) -> int:
    child = start_child(environment, stdin=connection, stdout=connection, stderr=None)
    hang_up = select.poll()
    hang_up.register(connection, select.POLLRDHUP)
    try:
        while child.poll() is None and not hang_up.poll(100):
            pass
    except KeyboardInterrupt:  # A preemption reaches every task, and the first rank cannot save without the others.
        stop([child], GRACE_SECONDS)
        raise
    finally:
        stop([child], grace_seconds=0)
    return child.returncode


if __name__ == "__main__":
    lend_child(*await_invitation(Path(sys.argv[1]), seconds=60), {"RANK": os.environ["RANK"]})
