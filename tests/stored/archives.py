"""Packs a folder into an archive and back, with @ROOT@ for the folder, which MLflow and a result know by its path."""

import io
import os
import sqlite3
import tarfile
from contextlib import closing
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
_LEFT_OUT = {"hub", "cache", "prefect", "debug.log", "environment.json", "mlflow.db"}


def pack(root, archive):
    with closing(sqlite3.connect(root / "home" / "mlflow.db")) as database:
        (root / "mlflow.sql").write_text("\n".join(database.iterdump()))
    with tarfile.open(archive, "x:xz") as out:
        for path in sorted(path for path in root.rglob("*") if path.is_file()):
            name = path.relative_to(root)
            if not any(part in _LEFT_OUT or part.startswith(".") for part in name.parts):
                # A mirror's data names its source files, under a checksum and only for messages.
                placeholder = bytes(root) if name.parts[0] == "storage" else b"@ROOT@"
                content, member = path.read_bytes().replace(bytes(root), placeholder), tarfile.TarInfo(str(name))
                member.size = len(content)
                out.addfile(member, io.BytesIO(content))


@cache
def _files_of(archive):
    with tarfile.open(archive) as members:
        return {member.name: members.extractfile(member).read() for member in members}


def unpack(archive, root):
    for name, content in _files_of(archive).items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.replace(b"@ROOT@", bytes(root)))
        os.utime(path, (0, 0))
    with closing(sqlite3.connect(root / "home" / "mlflow.db")) as database:
        database.executescript((root / "mlflow.sql").read_text())
