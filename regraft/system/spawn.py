"""Starts and stops processes that never outlive their parent.

`python spawn.py PARENT_PID COMMAND...` becomes COMMAND, which the kernel kills when the parent ends. It is a script
because code between fork and exec is unsafe in a parent that has threads.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, Protocol

SHOW_STACK = signal.SIGUSR2
_PR_SET_PDEATHSIG = 1


class Stoppable(Protocol):
    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def wait(self, timeout: float | None = None) -> int: ...


def spawn(command: Sequence[str], **options: Any) -> subprocess.Popen[str]:
    """Starts a child process. It is killed when the calling thread ends, which must therefore outlast it."""
    wrapped = [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]
    return subprocess.Popen(wrapped, encoding="utf-8", errors="replace", **options)


def stop(processes: Sequence[Stoppable], grace_seconds: float) -> None:
    """Asks the processes to end, and kills those that have not after the grace period, or on a second interrupt."""
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait(grace_seconds)
    except subprocess.TimeoutExpired:
        pass
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):
        sys.exit("The parent process has already ended.")
    os.execv(sys.argv[2], sys.argv[2:])
