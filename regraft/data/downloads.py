"""Copies a remote file into the cache, and explains why that failed."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsspec.callbacks import Callback

from regraft.errors import InputError, RegraftError, TransientError, first_line
from regraft.records import digest, file_digest
from regraft.system.folders import home
from regraft.system.silence import still_working

log = logging.getLogger(__name__)

_CONTENT_TAGS = ("ETag", "etag", "md5Hash", "blob_id")


def download(
    filesystem: Any, name: str, label: str = "", require_size: Callable[[int], None] = lambda size: None
) -> Path:
    """Unless the store vouches that the copy in the cache is current. `require_size` may raise."""
    details = filesystem.info(name)
    tag = next((str(details[key]) for key in _CONTENT_TAGS if details.get(key)), None)
    folder = home("cache", "downloads")
    tagged = folder / digest(filesystem.unstrip_protocol(name), tag)
    if tag and tagged.is_file():
        tagged.touch()
        return tagged
    require_size(details.get("size") or 0)
    if label:
        log.info("Downloading %s.", label)

    def on_progress(_: object, done: int) -> None:
        still_working()
        require_size(done)

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch, "download")
        filesystem.get_file(name, str(partial), callback=Callback(hooks={"progress": on_progress}))
        return partial.replace(tagged if tag else folder / file_digest(partial))


def explain(error: Exception, where: str) -> RegraftError:
    cause = error.__cause__ or error
    status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(error, PermissionError) or status in (401, 403):
        return InputError(f"{where} may not be read. Check its name, its permissions and your credentials.")
    # fsspec's HTTP filesystem calls every failure "not found", also a server that is down.
    if status == 404 or (isinstance(cause, FileNotFoundError | NotADirectoryError) and status is None):
        return InputError(f"{where} does not exist. Check the path; a relative one starts at the file that names it.")
    return TransientError(f"{where} cannot be fetched: {first_line(cause)}. Check the server and the network.")
