"""Where regraft's own state stands among MLflow's tags.

The UI shows no tag that begins with `mlflow.`, so the state is stored under that. The code names it without, which is
how 0.1.0 stored it, and reads either.
"""

from collections.abc import Mapping

_OWN, _HIDING = "regraft.", "mlflow."
_SHOWN = ("regraft.run", "regraft.format", "regraft.search", "regraft.trial")
"""People search by these, and an earlier release has to see the format."""


def stored_key(key: str) -> str:
    return _HIDING + key if key.startswith(_OWN) and key not in _SHOWN else key


def own_key(stored: str) -> str:
    return stored.removeprefix(_HIDING) if stored.startswith(_HIDING + _OWN) else stored


def own_tags(stored: Mapping[str, str]) -> dict[str, str]:
    """Of a tag that is there twice, the hidden one is the later."""
    return {own_key(key): stored[key] for key in sorted(stored, key=lambda key: key.startswith(_HIDING))}


def spellings(key: str, stored: Mapping[str, str]) -> list[str]:
    """Those under which it is there."""
    return [one for one in {key, stored_key(key)} if one in stored]
