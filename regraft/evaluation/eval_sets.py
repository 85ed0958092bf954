"""What is asked of every model: the held-out rows and the named sets, each with its metrics."""

from collections.abc import Mapping
from typing import Any

from regraft.config.schema.evaluation import EvaluateConfig, GateConfig, SetConfig, metric_name
from regraft.config.schema.types import Auto
from regraft.data.sources import DataFiles
from regraft.data.store import RowSet
from regraft.errors import InputError
from regraft.evaluation.metrics import BUILT_IN, find_metric
from regraft.evaluation.metrics.custom import source_digest
from regraft.records import Record, digest


class EvalSet(Record):
    name: str | None
    """None for the held-out rows."""
    rows: RowSet
    metrics: list[str]
    labels: list[str]
    limit: int | None
    max_length: int
    max_new_tokens: int | Auto
    templates: dict[str, str] = {}
    template: str | None = None

    @property
    def section(self) -> str:
        return f"evaluate.sets.{self.name}" if self.name else "evaluate"

    def needs(self, what: str) -> bool:
        return any(find_metric(name).needs == what for name in self.metrics)

    @property
    def function_digests(self) -> list[str | None]:
        return [source_digest(name) for name in self.metrics if name not in BUILT_IN]

    def identity(self) -> str:
        return digest(self.model_dump(exclude={"rows": {"path"}}), self.function_digests)


def plan_eval_sets(
    settings: EvaluateConfig, gate: GateConfig, max_length: int, held_out: RowSet, sets: Mapping[str, RowSet]
) -> list[EvalSet]:
    """The held-out rows come first. Whatever the gate looks at is scored, whether it is listed or not."""
    gate = resolve_gate(gate, held_out)
    main = EvalSet(
        name=None,
        rows=held_out,
        metrics=_metrics(gate, None, settings.metrics, held_out),
        max_length=max_length,
        **settings.model_dump(include={"labels", "limit", "max_new_tokens", "templates", "template"}),
    )
    eval_sets = [main, *(_named_eval_set(settings, gate, max_length, name, rows) for name, rows in sets.items())]
    for eval_set in eval_sets:
        eval_set.rows.objective.check_eval_set(eval_set)
    return eval_sets


def resolve_gate(gate: GateConfig, held_out: RowSet) -> GateConfig:
    """With the objective's own default metric, unless one is set."""
    metric = held_out.objective.default_metrics(held_out).gate
    return gate.model_copy(update={"metric": metric}) if metric and "metric" not in gate.model_fields_set else gate


def _named_eval_set(evaluate: EvaluateConfig, gate: GateConfig, max_length: int, name: str, rows: RowSet) -> EvalSet:
    """Rows of another kind than the training data share only the limit with the held-out rows."""
    keys = {"limit", "metrics", "labels", "max_new_tokens"}
    shared = keys if rows.objective.sets_share_settings and not rows.imposes_format else {"limit"}
    settings: dict[str, Any] = {"labels": [], "max_new_tokens": "auto"} | evaluate.model_dump(include=shared)
    settings |= evaluate.sets[name].model_dump(include=keys, exclude_none=True)
    metrics = _metrics(gate, name, settings.pop("metrics", None), rows)
    return EvalSet(name=name, rows=rows, metrics=metrics, max_length=max_length, **settings)


def _metrics(gate: GateConfig, set_name: str | None, listed: list[str] | None, rows: RowSet) -> list[str]:
    always, default, _ = rows.objective.default_metrics(rows)
    gated = [] if set_name else [gate.metric]
    guarded = [guard.metric for guard in gate.guards if guard.set == set_name]
    by_name: dict[str, str] = {}
    for metric in [*always, *(default if listed is None else listed), *gated, *guarded]:
        if by_name.setdefault(metric_name(metric), metric) != metric:
            raise InputError(f"The metrics {metric} and {by_name[metric_name(metric)]} have one name. Rename one.")
    return list(by_name.values())


def prepare_sets(sets: Mapping[str, SetConfig], files: DataFiles, held_out: RowSet) -> dict[str, RowSet]:
    return {
        name: held_out.objective.prepare_set(key, settings, found, held_out)
        for (name, settings), (key, found) in zip(sets.items(), files.sets.items(), strict=True)
    }
