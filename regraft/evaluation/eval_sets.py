"""What is asked of every model: the held-out rows and the named sets, each with its metrics."""

from collections.abc import Mapping
from typing import Annotated, Any

from regraft.config.schema.evaluation import JUDGE, EvaluateConfig, GateConfig, SetConfig, metric_name, names_a_function
from regraft.config.schema.types import Auto
from regraft.data.sources import DataFiles
from regraft.data.store import RowSet
from regraft.errors import InputError
from regraft.evaluation.metrics import find_metric, is_graded
from regraft.evaluation.metrics.custom import source_digest
from regraft.evaluation.rewards.records import Scorers
from regraft.evaluation.slices import SliceValues, read_slice_values, sliced_by
from regraft.records import ABSENT_IF_NONE, Record, digest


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
    scorers: Scorers | None = None
    slices: Annotated[list[str] | None, ABSENT_IF_NONE] = None

    @property
    def section(self) -> str:
        return f"evaluate.sets.{self.name}" if self.name else "evaluate"

    def slice_values(self) -> SliceValues:
        return read_slice_values(self.rows, self.slices or [], self.section)

    def needs(self, what: str) -> bool:
        return any(find_metric(name).needs == what for name in self.metrics)

    @property
    def function_digests(self) -> list[str | None]:
        return [source_digest(name) for name in self.metrics if names_a_function(name)]

    def identity(self) -> str:
        settings = self.model_dump(exclude={"rows": {"path"}, "scorers": True})
        return digest(settings, self.function_digests, *self.scorers_identity)

    @property
    def scorers_identity(self) -> list[object]:
        """Empty without any, so that stored runs keep their digests."""
        return self.scorers.identity if self.scorers and any(map(is_graded, self.metrics)) else []


def plan_eval_sets(
    settings: EvaluateConfig,
    gate: GateConfig,
    max_length: int,
    held_out: RowSet,
    sets: Mapping[str, RowSet],
    scorers: Scorers | None = None,
) -> list[EvalSet]:
    """The held-out rows come first. Whatever the gate looks at is scored, whether it is listed or not."""
    gate = resolve_gate(gate, held_out)
    is_judged = bool(scorers and scorers.judge and not scorers.has_reward(JUDGE) and settings.metrics is None)
    main = EvalSet(
        name=None,
        rows=held_out,
        metrics=list(dict.fromkeys(_metrics(gate, None, settings.metrics, held_out) + ["win_rate"] * is_judged)),
        max_length=max_length,
        **settings.model_dump(include={"labels", "limit", "max_new_tokens", "templates", "template"}),
    )
    eval_sets = [main, *(_named_eval_set(settings, gate, max_length, name, rows) for name, rows in sets.items())]
    eval_sets = [
        one.model_copy(update={"scorers": scorers, "slices": sliced_by(settings, gate, one.name) or None})
        for one in eval_sets
    ]
    for eval_set in eval_sets:
        eval_set.slice_values()  # It refuses a column that no row has.
        eval_set.rows.objective.check_eval_set(eval_set)
        _check_graded(eval_set)
    return eval_sets


def _check_graded(eval_set: EvalSet) -> None:
    section, scorers = eval_set.section, eval_set.scorers
    if (name := next(filter(is_graded, eval_set.metrics), None)) and not eval_set.rows.objective.writes_tokens:
        raise InputError(f"{section}: {metric_name(name)} is for a language model's answers. Use another metric.")
    if "reward" in eval_set.metrics and not (scorers and scorers.rewards):
        raise InputError(f"{section}: reward is the sum of rl.rewards. Name a function or a model as the metric.")
    if "win_rate" in eval_set.metrics and not (scorers and scorers.judge):
        raise InputError(f"{section}: win_rate needs a judge. Set evaluate.judge.model and its rubric.")
    if "win_rate" in eval_set.metrics and eval_set.templates:
        raise InputError(f"{section}: win_rate compares one answer of each model. Remove evaluate.templates.")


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
    guarded = [guard.metric for guard in gate.guards_on(set_name)]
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
