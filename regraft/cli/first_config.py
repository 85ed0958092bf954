"""`regraft init`: writes a first config for a data file."""

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import jinja2

from regraft.config import load_config
from regraft.config.schema import DataConfig
from regraft.config.setting import escape_references
from regraft.data.files import DataFile, rows_of
from regraft.data.sources import find_files
from regraft.errors import InputError
from regraft.home import user_path
from regraft.objectives.interface import FirstConfig
from regraft.objectives.registry import all_objectives
from regraft.redaction import redact


def write_config(data: str, out: Path | None, base: str | None) -> dict[str, Any]:
    if redact(data) != data:
        raise InputError("DATA holds a secret, which would be written into the config. Download the file first.")
    is_local = "://" not in data
    found = _guess(find_files(str(user_path(data).absolute()) if is_local else data, "train", "DATA")[0])
    name = _name_for(out.name if out else data)
    out = out or Path(f"{name}.yaml")
    text = _template().render(
        name=name,
        base=_from(out, base) if base and user_path(base).is_dir() else base or found.base,
        train=_from(out, data) if is_local else data,
        guess=found,
    )
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except (FileExistsError, FileNotFoundError) as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Name a new file with --out.") from None
    return {
        "config_file": str(out.absolute()),
        "task": found.task,
        "text": text,
        "config": load_config(out).shareable(),
    }


def _guess(file: DataFile) -> FirstConfig:
    """The default objective comes last, since it makes something of any table."""
    (default, *others), fields = all_objectives(), next(rows_of(file)).fields
    return next((one for one in others if one.recognises_row(fields, DataConfig())), default).first_config(file)


def _name_for(path: str) -> str:
    stem = PurePosixPath(path.partition("?")[0]).name.partition(".")[0]
    return re.sub(r"\W+", "-", stem.lower(), flags=re.ASCII).strip("-")[:100] or "model"


def _from(config: Path, path: str) -> str:
    """A config's paths start at its folder."""
    own = user_path(path)
    return str(own) if own.is_absolute() else os.path.relpath(own.absolute(), config.absolute().parent.resolve())


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("regraft.cli", ""), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["quoted"] = lambda text: json.dumps(escape_references(text), ensure_ascii=False)
    return environment.get_template("first_config.jinja")
