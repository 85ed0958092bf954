"""Small immutable records, their files, and the digests that key them."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

from regraft.errors import InputError

ABSENT_IF_NONE = Field(exclude_if=lambda value: value is None)
"""For a field that few records have: the files and digests of the others stay as they are without it."""


class Record(BaseModel):
    """What tasks and processes hand to one another."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class StoredRecord(Record):
    """A record that outlives the program. A subclass raises `format_version` when its layout changes."""

    format_version: int = 1
    newest_format: ClassVar[int] = 0
    """Set where only some records need a later format, so that the others stay readable for earlier releases."""

    def content(self) -> dict[str, Any]:
        """The fields, for use inside a record that has a version of its own."""
        return self.model_dump(mode="json", exclude={"format_version"})

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), str(path))

    @classmethod
    def load_if_there(cls, path: Path) -> Self | None:
        """For a file in a folder that a user names."""
        try:
            return cls.load(path) if path.is_file() else None
        except ValueError:
            raise InputError(f"{path} is damaged. Restore the file.") from None

    @classmethod
    def parse(cls, text: str | bytes, origin: str) -> Self:
        content = json.loads(text)
        known = cls.newest_format or cls.model_fields["format_version"].default
        if isinstance(content, dict) and content.get("format_version", known) > known:
            found = content["format_version"]
            raise InputError(f"{origin} was written by a newer regraft (format {found}). Upgrade it.")
        return cls.model_validate(content)


def read_json_object(path: Path) -> dict[str, Any]:
    """For the files that come with a user's model or adapter."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Restore the file.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore the file.")
    return content


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_into_cache(path: Path, content: bytes) -> None:
    """Several processes may write it at once. Its readers check it, so this does not wait for the disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def digest(*parts: Any) -> str:
    """The SHA-256 of records and JSON-like values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(to_jsonable_python(parts), sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
