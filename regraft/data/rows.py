"""A raw row, and the hashes that identify it."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from regraft.errors import InputError

Fields = dict[str, Any]

PASSAGE = "regraft:passage"
"""The field that links a passage of a plain text file to its neighbours."""


class RowError(Exception):
    """A problem with a row, raised by code that does not know which file the row came from."""


@dataclass
class Row:
    fields: Fields
    origin: str
    """The file and the line."""
    id: int = field(init=False)
    """Depends on the raw fields alone, so it survives reordering, other templates and another file format."""

    def __post_init__(self) -> None:
        try:
            self.id = short_hash({name: value for name, value in self.fields.items() if value is not None})
        except UnicodeEncodeError:
            raise self.error("it holds half of a surrogate pair, as a cut emoji leaves. Remove that escape") from None

    def error(self, problem: object) -> InputError:
        return InputError(f"{self.origin}: {problem}{'' if str(problem).endswith(('.', '?')) else '.'}")


def plain_name(column: str) -> str:
    return "_".join(column.casefold().split())


def with_plain_names(fields: Fields) -> Fields:
    """A header such as " Prompt " counts as "prompt", unless another column does too."""
    names = list(map(plain_name, fields))
    if names == list(fields):
        return fields
    uses = Counter(names)
    return {plain if uses[plain] == 1 else name: fields[name] for name, plain in zip(fields, names, strict=True)}


def short_hash(value: Any) -> int:
    encoded = json.dumps(value, sort_keys=True, ensure_ascii=False).encode()
    return int.from_bytes(hashlib.sha256(encoded).digest()[:8])
