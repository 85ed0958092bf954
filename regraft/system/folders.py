"""REGRAFT_HOME, its cache, and output folders that are complete or absent and can prove that they are intact."""

import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from regraft.errors import InputError
from regraft.records import StoredRecord, digest, file_digest
from regraft.system.silence import still_working

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
_LOCK = ".cache.lock"


def home(*parts: str) -> Path:
    """A folder under `REGRAFT_HOME`, created if need be."""
    folder = user_path(os.environ.get("REGRAFT_HOME") or ".regraft").joinpath(*parts).resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. Set REGRAFT_HOME to a writable folder.") from None
    return folder


def has_writable_home() -> bool:
    with suppress(InputError):
        return os.access(home(), os.W_OK)
    return False


def user_path(path: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise for a user who does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


class Manifest(StoredRecord):
    key: str
    """A digest of everything the folder was made from."""
    files: dict[str, str]
    """The SHA-256 of each file."""


@contextmanager
def publish(target: Path, key: str = "") -> Iterator[Path]:
    """Yields an empty folder beside `target`, which takes its place, with a manifest, if the block succeeds."""
    with scratch_folder(target.with_name(f".{target.name}.partial")) as staging:
        yield staging
        _seal(staging, key)
        discard(target)
        staging.rename(target)
        _flush(target.parent)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Empty, and gone afterwards. Its place is fixed, so that the next use clears what a kill has left."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def discard(folder: Path) -> None:
    """Deletes a folder, by way of a rename so that a kill cannot leave half of it under its own name."""
    trash = folder.with_name(f".{folder.name}.discarded")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        folder.rename(trash)
        shutil.rmtree(trash)


def find_damage(folder: Path) -> str | None:
    """What is wrong with a published folder, or None when it is intact."""
    try:
        manifest = Manifest.load(folder / MANIFEST)
    except (OSError, ValueError):
        return f"{MANIFEST} is missing or unreadable"
    for name, checksum in manifest.files.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if file_digest(folder / name) != checksum:
            return f"{name} does not match its checksum"
    return None


def looks_intact(folder: Path) -> bool:
    """A glance in place of `find_damage`, which reads every byte: no file is missing or newer than the manifest."""
    try:
        sealed_at = (folder / MANIFEST).stat().st_mtime_ns
        return all((folder / name).stat().st_mtime_ns <= sealed_at for name in Manifest.load(folder / MANIFEST).files)
    except (OSError, ValueError):
        return False


def content_digest(folder: Path) -> str:
    return digest(Manifest.load(folder / MANIFEST).files)


def ensure(target: Path, key: str, build: Callable[[Path], None]) -> bool:
    """Builds `target` unless it is intact and was made from `key`. Returns whether it was reused."""
    if target.exists():
        damage = find_damage(target)
        if damage:
            log.warning("Rebuilding %s: %s.", target, damage)
        elif Manifest.load(target / MANIFEST).key == key:
            with suppress(OSError):
                target.touch()  # A cache entry's age counts from its last use.
            return True
    with publish(target, key) as staging:
        build(staging)
    return False


def latest_like(entry: Path, prefix_length: int) -> Path | None:
    """The newest intact cache entry whose name begins as this one's does."""
    alike = sorted(entry.parent.glob(f"{entry.name[:prefix_length]}*"), key=lambda one: -one.stat().st_mtime)
    return next((one for one in alike if not find_damage(one)), None)


def cache_entry(kind: str, key: str) -> Path:
    return home("cache", kind) / key[:24]


def cached(kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """The cache's entry of this kind for `key`, built if need be."""
    folder = cache_entry(kind, key)
    with locked(folder):
        ensure(folder, key, build)
    return folder


def used_before(folder: Path) -> bool:
    """Notes that a run uses this cache entry, and says whether one did before.

    Mere existence would not tell: a command builds entries before its flow starts, and so does `regraft check`.
    """
    marker = folder / ".used"
    existed = marker.exists()
    marker.touch()
    return existed


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other processes of this machine away from `path`. The lock ends with its holder, however that ends."""
    lock = _lock_of(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another regraft process that is using %s.", path)
        while not lock.is_locked:
            still_working()  # The holder has its own limit on silence.
            with suppress(Timeout):
                lock.acquire(timeout=1)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def if_free(path: Path) -> Iterator[bool]:
    """As `locked`, but never waits. Yields whether it has the lock."""
    lock = _lock_of(path)
    with suppress(Timeout):
        lock.acquire(blocking=False)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _lock_of(path: Path) -> FileLock:
    return FileLock(path.with_name(f".{path.name}.lock"))


def _seal(folder: Path, key: str) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        # safetensors ignores the umask and writes for the owner alone, which locks out an inference server's user.
        path.chmod(folder.stat().st_mode & 0o666)
        _flush(path)
    Manifest(key=key, files={str(path.relative_to(folder)): file_digest(path) for path in files}).save(
        folder / MANIFEST
    )
    _flush(folder)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def using_cache() -> Iterator[None]:
    with (home() / _LOCK).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


@contextmanager
def if_cache_is_idle() -> Iterator[bool]:
    """Yields whether it is, and if so keeps it that way."""
    with (home() / _LOCK).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_idle = False
        else:
            is_idle = True
        yield is_idle
