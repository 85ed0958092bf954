"""The config keys that say how a model is scored, and when it is promoted."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from regraft.config.types import (
    NAME_PATTERN,
    NAME_RULE,
    Auto,
    Count,
    Listed,
    Paths,
    Removable,
    Section,
    Task,
    Text,
    check_templates,
)
from regraft.errors import suggest

BUILT_IN_METRICS = (
    *("loss", "perplexity", "loss_per_byte"),
    *("exact_match", "token_f1", "rouge_l", "bleu", "chrf", "final_number", "json_valid", "tool_call"),
    *("macro_f1", "choice_accuracy"),
    *("ndcg_at_10", "mrr_at_10", "recall_at_100", "spearman"),
)
OWN_TEMPLATE, DATA_TEMPLATE = "trained", "data"
"""Among `evaluate.templates`, the names of the prompt that a model was trained with, and of `data.prompt`."""

_FUNCTION = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+")


def metric_name(metric: str) -> str:
    """What a metric is called in results. A function in a file loses its folder, which differs between machines."""
    file, in_file, function = metric.rpartition(".py:")
    return f"{PurePath(file).name}:{function}" if in_file else metric


def _check_metric(metric: str) -> str:
    if metric not in BUILT_IN_METRICS and not _FUNCTION.fullmatch(metric):
        raise ValueError(
            f"'{metric}' is no metric. {suggest(metric, BUILT_IN_METRICS)} Name your own function as module:function"
        )
    return metric


def _numbered(templates: Any) -> Any:
    return {str(n): item for n, item in enumerate(templates, 1)} if isinstance(templates, list) else templates


Metric = Annotated[str, AfterValidator(_check_metric)]
Metrics = Annotated[list[Metric], Listed]


class SetConfig(Section):
    path: Paths
    task: Task | None = None
    prompt: Text | None = None
    completion: Text | None = None
    text: Text | None = None
    system: str | None = None
    group_by: Text | None = None
    metrics: Metrics | None = None
    labels: Annotated[list[Text], Listed] | None = None
    max_new_tokens: Count | Auto | None = None
    limit: Count | None = None


class EvaluateConfig(Section):
    metrics: Metrics | None = None
    labels: Annotated[list[Text], Listed] = []
    max_new_tokens: Count | Auto = "auto"
    limit: Count | None = None
    sets: Annotated[dict[str, SetConfig], Removable] = {}
    templates: Annotated[dict[str, Text], Removable, BeforeValidator(_numbered)] = {}
    template: Text | None = None
    log_text: bool = True

    @model_validator(mode="after")
    def _names_fit(self) -> Self:
        for key, named in (("sets", self.sets), ("templates", self.templates)):
            if wrong := [name for name in named if not re.fullmatch(NAME_PATTERN, name) or len(name) > 100]:
                raise ValueError(f"evaluate.{key}: '{wrong[0]}' cannot be a name. {NAME_RULE}")
        for name, settings in self.sets.items():
            check_templates(f"evaluate.sets.{name}", settings.prompt, settings.completion, settings.text)
        if taken := {OWN_TEMPLATE, DATA_TEMPLATE}.intersection(self.templates):
            raise ValueError(f"evaluate.templates: results use the name '{min(taken)}' already. Choose another")
        if self.template not in (None, *(known := [DATA_TEMPLATE, *self.templates])):
            remedy = suggest(str(self.template), known).rstrip(".")
            raise ValueError(f"evaluate.template: evaluate.templates has no '{self.template}'. {remedy}")
        return self


class Guard(Section):
    metric: Metric
    set: Text | None = None
    floor: float | None = None
    ceiling: float | None = None
    max_drop: Annotated[float, Field(ge=0)] | None = None
    against: Literal["champion", "base"] = "champion"

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.floor is None and self.ceiling is None and self.max_drop is None:
            raise ValueError(f"gate.guards: the guard on {self.metric} has no limit. Set floor, ceiling or max_drop")
        return self


class GateConfig(Section):
    metric: Metric = "loss"
    min_gain: float = 0.0
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] = 0.95
    guards: list[Guard] = []
    approval: Literal["auto", "manual"] = "auto"
