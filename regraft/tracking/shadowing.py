"""How often a shadow has answered otherwise than the version in service. Each server keeps a tag of the experiment."""

from typing import Any

from regraft.records import StoredRecord
from regraft.tracking.store import experiment_tags, set_experiment_tags
from regraft.tracking.traces import Exchange, Traces

_COUNTS = "regraft.shadow."
_EXAMPLES = 3


class ShadowCounts(StoredRecord):
    served: str
    shadow: str
    """Both as NAME/VERSION."""
    compared: int = 0
    differ: int = 0


def save_shadow_counts(name: str, server: str, counts: ShadowCounts) -> None:
    """Those of other pairs of versions are out of date."""
    pair = counts.served, counts.shadow
    outdated = (tag for tag, other in _all_counts(name).items() if (other.served, other.shadow) != pair)
    set_experiment_tags(name, dict.fromkeys(outdated) | {_COUNTS + server: counts.model_dump_json()})


def read_shadowing(name: str, aliased: set[str]) -> dict[str, Any] | None:
    """None unless both versions still have an alias."""
    if not (counts := [one for one in _all_counts(name).values() if {one.served, one.shadow} <= aliased]):
        return None
    served, shadow = counts[0].served, counts[0].shadow
    sums = {"compared": sum(one.compared for one in counts), "differ": sum(one.differ for one in counts)}
    examples = list(map(_example, Traces(name).disagreements(served, shadow, _EXAMPLES)))
    return {"served": served, "shadow": shadow, **sums, "examples": examples}


def _all_counts(name: str) -> dict[str, ShadowCounts]:
    tags = experiment_tags(name, _COUNTS)
    return {tag: ShadowCounts.parse(text, f"The MLflow experiment {name}") for tag, text in tags.items()}


def _example(exchange: Exchange) -> dict[str, Any]:
    asked = exchange.request.get("prompt") or exchange.request["messages"][-1].get("content")
    served, shadow = (
        one and (one.get("tool_calls") or one["content"]) for one in (exchange.answer, exchange.shadows_answer)
    )
    return {"trace": exchange.id, "input": asked, "served": served, "shadow": shadow}
