"""The config keys that say how a model is scored, and when it is promoted."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from regraft.config.schema.types import (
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
    """As `data.eval`."""
    task: Task | None = None
    """As `task`, for these rows."""
    prompt: Text | None = None
    """As `data.prompt`, for these rows."""
    completion: Text | None = None
    """As `data.completion`, for these rows."""
    text: Text | None = None
    """As `data.text`, for these rows."""
    system: str | None = None
    """As `data.system`, for these rows."""
    group_by: Text | None = None
    """As `data.group_by`, for these rows."""
    metrics: Metrics | None = None
    """As `evaluate.metrics`, for these rows."""
    labels: Annotated[list[Text], Listed] | None = None
    """As `evaluate.labels`, for these rows."""
    max_new_tokens: Count | Auto | None = None
    """As `evaluate.max_new_tokens`, for these rows."""
    limit: Count | None = None
    """As `evaluate.limit`, for these rows."""


class EvaluateConfig(Section):
    """What is [scored](evaluation.md). Changing one retrains nothing."""

    metrics: Metrics | None = None
    """[Metrics](evaluation.md#metrics), or your own as `module:function`. Left out, `exact_match`; for text
    `perplexity`; for an embedder [all of its own](embedders.md#evaluation). `loss` and those of the gate are always
    reported."""
    labels: Annotated[list[Text], Listed] = []
    """Valid labels that no evaluation row has."""
    max_new_tokens: Count | Auto = "auto"
    """`auto` is the longest reference plus 8, at most 512."""
    limit: Count | None = None
    """Score only this many rows, chosen by their prompts' hash and not from the top of the file."""
    sets: Annotated[dict[str, SetConfig], Removable] = {}
    """More [sets](evaluation.md#sets) by name: each a path, or the keys below. A later `null` removes one."""
    templates: Annotated[dict[str, Text], Removable, BeforeValidator(_numbered)] = {}
    """More [prompts](evaluation.md#prompts) to score under, by name or as a list."""
    template: Text | None = None
    """The one that counts for a model without a format of its own. Left out, the best."""
    log_text: bool = True
    """`false` keeps the rows' text out of MLflow."""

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
    """Any metric."""
    set: Text | None = None
    """One of `evaluate.sets`, in place of the held-out rows."""
    floor: float | None = None
    """The lowest score that passes."""
    ceiling: float | None = None
    """The highest score that passes."""
    max_drop: Annotated[float, Field(ge=0)] | None = None
    """How much worse than its rival the candidate may be."""
    against: Literal["champion", "base"] = "champion"
    """That rival: `champion` or `base`."""

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.floor is None and self.ceiling is None and self.max_drop is None:
            raise ValueError(f"gate.guards: the guard on {self.metric} has no limit. Set floor, ceiling or max_drop")
        return self


class GateConfig(Section):
    """[The gate](gate.md) explains these. Changing one retrains nothing."""

    metric: Metric = "loss"
    """What decides. An embedder's default is `ndcg_at_10`, or on scored pairs `spearman`."""
    min_gain: float = 0.0
    """What the gain's lower bound must clear, in the metric's units. May be negative."""
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] = 0.95
    """One-sided, from 0.5 to 0.999."""
    guards: list[Guard] = []
    """[Limits](gate.md#guards) on other metrics and sets."""
    approval: Literal["auto", "manual"] = "auto"
    """With `manual`, a winner waits as `challenger`."""
