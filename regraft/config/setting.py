"""One key's value as it was written, and the `${NAME}` references in it."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regraft.config.keys import Key
from regraft.config.yaml_text import Unquoted, map_text
from regraft.errors import InputError

REFERENCE = re.compile(r"\$(?P<escaped>\$)?\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}")


@dataclass(frozen=True)
class Setting:
    key: Key
    written: Any
    """The value, with `${NAME}` references still in it."""
    origin: str
    folder: Path
    """What a relative path in the value is relative to."""
    deferred: bool = False
    """Whether its references are left for another machine to resolve."""

    @property
    def value(self) -> Any:
        return map_text(self.written, self.expand)

    @property
    def is_waiting(self) -> bool:
        """Whether its value cannot be known on this machine."""
        return self.deferred and any(not found["escaped"] for found in REFERENCE.finditer(json.dumps(self.written)))

    def expand(self, text: str) -> str:
        if self.deferred:
            return text
        expanded = REFERENCE.sub(self._look_up, text)
        return Unquoted(expanded) if isinstance(text, Unquoted) or REFERENCE.fullmatch(text) else expanded

    def _look_up(self, reference: re.Match[str]) -> str:
        name, default = reference["name"], reference["default"]
        if reference["escaped"]:
            return reference[0][1:]
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise InputError(
                f"{self.origin}: {'.'.join(self.key)} needs the environment variable {name}, which is not set. "
                f"Set it, give a default as ${{{name}:-value}}, or write $${{{name}}} to keep the text."
            )
        return os.environ[name]


def escape_references(text: str) -> str:
    return REFERENCE.sub(lambda reference: f"${reference[0]}", text)
