"""Puts an export in its place, so that a server finds the whole of one export there, or no model at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regraft import folders
from regraft.errors import InputError, RegraftError
from regraft.folders import MANIFEST, Manifest
from regraft.home import home
from regraft.lora.files import ADAPTER_CONFIG
from regraft.storage.lease import leased
from regraft.storage.remote import Remote, discard_folder, manifest_of, put_folder

STAMP = "export.json"

_STAGING, _LOCK = ".partial", ".lock"
# No server loads a folder without its config, and the stamp and the manifest vouch for the rest.
_LAST = ["config.json", ADAPTER_CONFIG, STAMP, MANIFEST]


@contextmanager
def delivered(out: Remote) -> Iterator[Path]:
    """Yields an empty folder, whose files replace those at `out` if the block succeeds."""
    if out.is_local:
        folder = Path(out.path).resolve()
        if folder.is_file():
            raise InputError(f"--out {folder} is a file. Name a folder.")
        with folders.locked(folder):
            _require_replaceable(out)
            with folders.publish(folder) as staging:
                yield staging
        return
    with leased(out / _LOCK, str(out)), tempfile.TemporaryDirectory(dir=home("cache")) as scratch:
        _require_replaceable(out)
        with folders.publish(Path(scratch, "export")) as staging:
            yield staging
        _upload(Path(scratch, "export"), out)


def _require_replaceable(out: Remote) -> None:
    """Only an earlier export may be replaced, whole or as an interrupted replacement left it."""
    manifests = filter(None, map(manifest_of, (out, out / _STAGING)))
    ours = {name for manifest in manifests if STAMP in manifest.files for name in (*manifest.files, MANIFEST)}
    if others := _files_at(out) - ours:
        raise InputError(f"--out {out} holds other files, such as {min(others)}. Name a new place.")


def _files_at(out: Remote) -> set[str]:
    return {name for name in out.files() if not name.startswith((f"{_STAGING}/", f"{_LOCK}/"))}


def _upload(folder: Path, out: Remote) -> None:
    """A store cannot rename. So the slow part happens beside the earlier export, which stays whole if that fails."""
    staging = out / _STAGING
    if manifest_of(staging):  # An earlier swap was cut short, and its manifest says which files are ours.
        _clear(out)
    discard_folder(staging)
    try:
        put_folder(folder, staging)
    except BaseException:
        with suppress(RegraftError):
            discard_folder(staging)
        raise
    _clear(out)
    names = Manifest.load(folder / MANIFEST).files
    for name in sorted(names, key=lambda name: _LAST.index(name) if name in _LAST else -1):
        (staging / name).move_to(out / name)
    (out / MANIFEST).upload(folder / MANIFEST)
    discard_folder(staging)


def _clear(out: Remote) -> None:
    for name in sorted(_files_at(out), key=lambda name: (name == MANIFEST, name not in _LAST)):
        (out / name).delete()
