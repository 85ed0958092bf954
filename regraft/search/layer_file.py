"""Writes a winner's choices as a config file, to be layered over the config that was searched."""

from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from regraft.config import keys
from regraft.config.choosing import Choices, laid_over, nested
from regraft.records import write_atomically


def as_sections(choices: Choices) -> dict[str, Any]:
    return reduce(laid_over, (nested(keys.from_dotted(key), value) for key, value in choices.items()), {})


def write_layer(file: Path, sections: dict[str, Any], about: str) -> None:
    heading = f"# {about}\n# Name this file after the config: regraft run CONFIG {file.name}\n"
    write_atomically(file, heading + yaml.safe_dump(sections, sort_keys=False, allow_unicode=True))
