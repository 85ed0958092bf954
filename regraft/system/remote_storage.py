"""A place in a store, and published folders kept there. Their manifest is written last, and so commits them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

import fsspec

from regraft.errors import InputError, RegraftError, TransientError, first_line
from regraft.redaction import redact
from regraft.system import folders
from regraft.system.folders import MANIFEST, Manifest

HTTP_SILENCE_SECONDS = 300.0


def open_filesystem(url: str, where: str) -> tuple[Any, str]:
    """The filesystem and the path in it. Other machines write there too, so no listing is remembered."""
    options = _for_the_web() if url.startswith(("http://", "https://")) else {}
    try:
        filesystem, path = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        raise InputError(f"{where} cannot be opened: {first_line(error)}. Check the URL's scheme.") from None
    return filesystem, path


def _for_the_web() -> dict[str, Any]:
    """By default aiohttp gives up after five minutes, however well a download is going."""
    from aiohttp import ClientTimeout

    silence = HTTP_SILENCE_SECONDS
    return {"client_kwargs": {"timeout": ClientTimeout(total=None, sock_connect=silence, sock_read=silence)}}


@dataclass(frozen=True)
class Remote:
    filesystem: Any
    path: str
    key: str
    """The config key or the flag that names it, for messages."""

    @classmethod
    def open(cls, url: str, key: str) -> Self:
        filesystem, path = open_filesystem(url, f"{key}: {url}")
        return cls(filesystem, path.rstrip("/"), key)

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}")

    def __str__(self) -> str:
        return redact(self.filesystem.unstrip_protocol(self.path))

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def is_local(self) -> bool:
        return "file" in self.filesystem.protocol

    def children(self) -> list[Self]:
        with self._explained(), suppress(FileNotFoundError):
            paths = {path.rstrip("/") for path in self.filesystem.ls(self.path, detail=False)}
            return [self / PurePosixPath(path).name for path in sorted(paths - {self.path})]
        return []

    def files(self) -> set[str]:
        """The names of all files below, relative to this place."""
        with self._explained():
            return {path.removeprefix(f"{self.path}/") for path in self.filesystem.find(self.path)}

    def read(self) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError):
            return bytes(self.filesystem.cat_file(self.path))
        return None

    def write(self, content: bytes) -> None:
        with self._writing():
            self.filesystem.pipe_file(self.path, content)

    def upload(self, file: Path) -> None:
        with self._writing():
            self.filesystem.put_file(str(file), self.path)

    def download(self, file: Path) -> None:
        """Leaves no file if there is none here."""
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._explained(), suppress(FileNotFoundError):
            self.filesystem.get_file(self.path, str(file))

    def move_to(self, target: Self) -> None:
        with target._writing():
            self.filesystem.mv(self.path, target.path)

    def delete(self) -> None:
        with self._explained(), suppress(FileNotFoundError):
            self.filesystem.rm(self.path, recursive=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._explained():
            if not {"s3", "gs", "gcs", "abfs"}.intersection(self.filesystem.protocol):  # It would create the bucket.
                self.filesystem.makedirs(self.path.rpartition("/")[0], exist_ok=True)
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RegraftError:
            raise
        except Exception as error:  # Each filesystem has its own kinds. Their text can hold the URL, hence `from None`.
            problem = f"{self.key}: cannot use {self}: {first_line(error)}"
            if isinstance(error, PermissionError | FileNotFoundError | NotADirectoryError | NotImplementedError):
                raise InputError(f"{problem}. Name an existing bucket or a folder that you may write to.") from None
            raise TransientError(f"{problem}. Check the store, the network and your credentials.") from None


def manifest_of(remote: Remote) -> Manifest | None:
    with suppress(ValueError):
        return Manifest.parse((remote / MANIFEST).read() or b"", str(remote))
    return None


def put_folder(folder: Path, remote: Remote) -> None:
    manifest = Manifest.load(folder / MANIFEST)
    if manifest_of(remote) == manifest:
        return
    discard_folder(remote)
    for name in [*manifest.files, MANIFEST]:
        (remote / name).upload(folder / name)


def get_folder(remote: Remote, target: Path) -> str | None:
    """Publishes a copy as `target`, or else says what is wrong with the original."""
    manifest = manifest_of(remote)
    if manifest is None or any(name.startswith("/") or ".." in name.split("/") for name in manifest.files):
        return f"{MANIFEST} is missing or unreadable"
    try:
        with folders.publish(target, manifest.key) as staging:
            for name in [*manifest.files, MANIFEST]:
                (remote / name).download(staging / name)
            if damage := folders.find_damage(staging):
                raise _DamagedError(damage)
            (staging / MANIFEST).unlink()
    except _DamagedError as error:
        return str(error)
    return None


def discard_folder(remote: Remote) -> None:
    (remote / MANIFEST).delete()
    remote.delete()


class _DamagedError(Exception):
    pass
