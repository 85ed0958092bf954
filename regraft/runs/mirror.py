"""Keeps what a run needs to resume in `storage`, so that it can go on when its machine is gone."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from regraft.errors import RegraftError, TransientError
from regraft.runs.folder import list_checkpoints, step_of
from regraft.runs.run import Run
from regraft.system import folders
from regraft.system.lease import leased
from regraft.system.remote_storage import Remote, discard_folder, get_folder, put_folder
from regraft.system.silence import watched
from regraft.training.checkpoints import latest_checkpoint

log = logging.getLogger(__name__)

_LOOK_SECONDS, _RETRY_SECONDS = 0.5, 15.0
_CHECKPOINTS_KEPT, _OPENING_RETRIES = 2, 2

T = TypeVar("T")


@dataclass(frozen=True)
class MirroredRun:
    root: Remote

    @classmethod
    def at(cls, storage: str, run_name: str) -> "MirroredRun":
        return cls(Remote.open(storage, "storage") / run_name)

    @property
    def lock(self) -> Remote:
        return self.root / "lock"

    @property
    def opened(self) -> Remote:
        """Holds the time at which a flow last opened the run."""
        return self.root / "opened"

    @property
    def data(self) -> Remote:
        return self.root / "data"

    @property
    def history(self) -> Remote:
        return self.root / "steps.jsonl"

    def checkpoints(self) -> dict[int, Remote]:
        """By step, the highest first."""
        found = ((step_of(child.name), child) for child in (self.root / "checkpoints").children())
        return dict(sorted(((step, child) for step, child in found if step is not None), reverse=True))


class Mirror:
    """Uploads in a thread of its own. When uploads are slower than saves, it passes over checkpoints."""

    def __init__(self, run: Run, remote: MirroredRun, lock_lost: threading.Event) -> None:
        self._run, self._remote, self._lock_lost = run, remote, lock_lost
        self._has_data, self._sent = False, (0, 0)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, daemon=True)

    def restore(self) -> None:
        """Fetches the newest intact checkpoint, if it is ahead of this disk."""
        folder = self._run.folder
        if self._run.is_trained:
            return
        local = latest_checkpoint(folder.checkpoints)
        for step, checkpoint in self._remote.checkpoints().items():
            if local and step <= (step_of(local.name) or 0):
                return
            if damage := get_folder(checkpoint, folder.checkpoints / checkpoint.name):
                log.warning("Skipping %s: %s.", checkpoint, damage)
                discard_folder(checkpoint)  # Otherwise its manifest could pass for the one that replaces it.
                continue
            self._remote.history.download(folder.history)
            log.info("Fetched %s.", checkpoint)
            return

    def require_lock(self) -> None:
        if self._lock_lost.is_set():
            raise RegraftError("Another machine has taken this run over, so this one stops. See the later flow run.")

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the block ends, the last checkpoint that it saved is sent."""
        self._thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            try:
                with watched("The last upload to storage"):
                    self._thread.join()
            except TransientError as error:
                log.warning("%s", error)

    def shed(self) -> None:
        """After the decision only the last checkpoint is of use: with it, a new comparison needs no training."""
        self.require_lock()
        self._remote.data.delete()
        self._prune(keep=1)

    def _keep_up(self) -> None:
        while not self._stopping.wait(_LOOK_SECONDS):
            if not self._try_to_send():
                self._stopping.wait(_RETRY_SECONDS)
        self._try_to_send()

    def _try_to_send(self) -> bool:
        try:
            self.require_lock()
            self._send()
        except (RegraftError, OSError, ValueError) as error:
            log.warning("The mirror in storage is behind, and the run goes on without it. %s", error)
            return False
        return True

    def _send(self) -> None:
        if not self._has_data:
            put_folder(self._run.data.folder, self._remote.data / self._run.data.folder.name)
            self._has_data = True
        with suppress(FileNotFoundError):  # A newer checkpoint has just replaced this one.
            # By time, not step: a damaged one of a higher step stays on disk until the next save.
            saved = {
                (path.stat().st_mtime_ns, step): path
                for step, path in list_checkpoints(self._run.folder.checkpoints).items()
            }
            if saved and (newest := max(saved)) != self._sent:
                self._send_checkpoint(saved[newest])
                self._sent = newest

    def _send_checkpoint(self, checkpoint: Path) -> None:
        with _snapshot(checkpoint, self._run.folder.root / ".sending") as copy:
            if folders.find_damage(copy):
                return
            if self._run.folder.history.is_file():
                self._remote.history.write(self._run.folder.history.read_bytes())
            put_folder(copy, self._remote.root / "checkpoints" / checkpoint.name)
        self._prune(keep=_CHECKPOINTS_KEPT)

    def _prune(self, keep: int) -> None:
        committed = 0
        for checkpoint in self._remote.checkpoints().values():
            if committed >= keep:
                discard_folder(checkpoint)
            else:
                committed += (checkpoint / folders.MANIFEST).read() is not None


@contextmanager
def mirrored(run: Run) -> Iterator[Mirror | None]:
    """Takes the run's lock in `storage`, restores the run from there, and mirrors it. None without `storage`."""
    if not run.config.storage:
        yield None
        return
    remote = MirroredRun.at(run.config.storage, run.name)
    with ExitStack() as stack:
        mirror = Mirror(run, remote, lock_lost=_patiently(lambda: stack.enter_context(leased(remote.lock))))
        _patiently(lambda: remote.opened.write(repr(time.time()).encode()))
        _patiently(mirror.restore)
        with mirror.running():
            yield mirror
        try:
            with watched("Thinning out the mirror"):
                mirror.shed()
        except RegraftError as error:
            log.warning("The run is done, but its mirror was not thinned out. %s", error)


def _patiently(work: Callable[[], T]) -> T:
    """Opening the mirror is no task, so Prefect would not try it again, and nothing else would watch it."""
    work = watched("Opening the mirror")(work)
    for _ in range(_OPENING_RETRIES):
        try:
            return work()
        except TransientError as error:
            log.warning("%s Trying again.", error)
            time.sleep(_RETRY_SECONDS)
    return work()


@contextmanager
def _snapshot(folder: Path, copy: Path) -> Iterator[Path]:
    """Training may prune a checkpoint during its upload. Hard links keep its files, at no cost."""
    shutil.rmtree(copy, ignore_errors=True)
    try:
        yield shutil.copytree(folder, copy, copy_function=_link_or_copy)
    except shutil.Error as error:
        raise FileNotFoundError(folder) if not folder.exists() else error from None
    finally:
        shutil.rmtree(copy, ignore_errors=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some network file systems have no hard links.
        shutil.copyfile(source, target)
