"""The config keys that say how a model is scored, and when it is promoted."""

import re
from collections import Counter
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from regraft.config.schema.types import (
    NAME_PATTERN,
    NAME_RULE,
    Auto,
    Count,
    FreeForm,
    Listed,
    Paths,
    Prompt,
    Removable,
    Section,
    Task,
    Templated,
    Text,
    check_url,
    split_commas,
)
from regraft.errors import suggest

BUILT_IN_METRICS = (
    *("loss", "perplexity", "loss_per_byte"),
    *("exact_match", "token_f1", "rouge_l", "bleu", "chrf", "final_number", "json_valid", "json_fields"),
    "tool_call",
    *("vqa_accuracy", "anls", "relaxed_accuracy"),
    *("macro_f1", "choice_accuracy", "ece"),
    *("empty_answers", "repetition", "answer_length", "preference_accuracy", "base_loss", "reward", "win_rate"),
    *("ndcg_at_10", "mrr_at_10", "recall_at_100", "spearman"),
)
OWN_TEMPLATE, DATA_TEMPLATE = "trained", "data"
"""Among `evaluate.templates`, the names of the prompt that a model was trained with, and of `data.prompt`."""

JUDGE = "judge"
"""The name of `evaluate.judge` as a reward."""

_FUNCTION = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+")


def names_a_model(metric: str) -> bool:
    """A reward model or a classifier, with a label after `#`. Any hub id, address or path has a slash."""
    return "/" in metric and not names_a_function(metric)


def names_a_function(metric: str) -> bool:
    return bool(_FUNCTION.fullmatch(metric))


def model_and_label(metric: str) -> tuple[str, str | None]:
    model, _, label = metric.partition("#")
    return model, label or None


def metric_name(metric: str) -> str:
    """What a metric is called in results: without a folder, which differs between machines, and fit for MLflow."""
    if names_a_model(metric):
        model, label = model_and_label(metric)
        name = model.removeprefix("models:").strip("/") if model.startswith("models:") else PurePath(model).name
        return re.sub(r"[^\w.:-]", "_", re.sub("[@/]", ":", name) + (f":{label}" if label else ""))
    file, in_file, function = metric.rpartition(".py:")
    return f"{PurePath(file).name}:{function}" if in_file else metric


def _check_metric(metric: str) -> str:
    if not (metric in BUILT_IN_METRICS or names_a_function(metric) or names_a_model(metric)):
        raise ValueError(
            f"'{metric}' is no metric. {suggest(metric, BUILT_IN_METRICS)} Name your own function as module:function"
        )
    return metric


def _numbered(templates: Any) -> Any:
    return {str(n): item for n, item in enumerate(templates, 1)} if isinstance(templates, list) else templates


Metric = Annotated[str, AfterValidator(_check_metric)]
Metrics = Annotated[list[Metric], Listed]


class SetConfig(Templated):
    path: Paths
    """The evaluation set's rows: a file, folder, glob, URL, `{sql, url}`, or a list of those."""
    task: Task | None = None
    """The task of this set's rows, like `task`."""
    prompt: Prompt | None = None
    """The template for the model's input in this set, like `data.prompt`."""
    completion: Text | None = None
    """The template for the reference answer in this set, like `data.completion`."""
    text: Text | None = None
    """The template for each document in this set, like `data.text`."""
    system: str | None = None
    """A system prompt for this set's chat rows that have none."""
    group_by: Text | None = None
    """A column of this set. Rows with the same value count as one observation."""
    metrics: Metrics | None = None
    """The metrics to compute on this set, like `evaluate.metrics`."""
    labels: Annotated[list[Text], Listed] | None = None
    """Valid labels that none of this set's rows has as its answer."""
    max_new_tokens: Count | Auto | None = None
    """The maximum number of tokens in a generated answer for this set, or `auto`."""
    limit: Count | None = None
    """Score only this many of the set's rows. By default, `evaluate.limit`."""
    slices: Annotated[list[Text], Listed] = []
    """Columns of this set to score by, like `evaluate.slices`."""


def names_a_task_file(task: str) -> bool:
    return task.lower().endswith((".yaml", ".yml"))


class SuiteConfig(Section):
    task: Text
    """A task, group or tag of lm-evaluation-harness, or a task's YAML file."""
    shots: Annotated[int, Field(ge=0)] | None = None
    """Solved examples before each question. By default, as the task says."""
    limit: Count | None = None
    """Score only the first samples of each task."""
    chat: bool = False
    """Ask through the model's chat template."""

    @property
    def name(self) -> str:
        return re.sub(r"[^\w.-]", "_", PurePath(self.task).stem if names_a_task_file(self.task) else self.task)


def _as_suites(suites: Any) -> Any:
    listed = split_commas(suites)
    return [{"task": one} if isinstance(one, str) else one for one in listed] if isinstance(listed, list) else listed


class JudgeConfig(Section):
    model: Text | None = None
    """The [judge](judges.md): a model's name on the server at `url`, or without that a hub id, a folder or an address
    in the registry."""
    url: Text | None = None
    """An OpenAI-compatible server, such as `http://127.0.0.1:8000/v1`. Prompts and answers are sent to it, with the key
    in `REGRAFT_JUDGE_KEY` if that is set."""
    rubric: Text | None = None
    """What makes an answer good, in your own words. A judge needs it."""
    options: FreeForm = {}
    """More fields for the server's requests, such as `{max_tokens: 500}`. `temperature` is 0 unless you set it here, or
    remove it with `null`."""
    max_unreadable: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The share of verdicts that may be unreadable. More block the promotion."""
    concurrency: Annotated[int, Field(gt=0, le=256)] = 4
    """How many requests each process has open at once."""
    timeout_seconds: Annotated[float, Field(gt=0, le=86_400)] = 300.0
    """How long to wait for one verdict."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.model_dump(exclude_defaults=True) and not (self.model and self.rubric):
            raise ValueError("evaluate.judge needs a model and a rubric. Set both, or remove the judge")
        check_url("evaluate.judge.url", self.url)
        if self.options and not self.url:
            raise ValueError("evaluate.judge.options are for a server. Set evaluate.judge.url, or remove them")
        return self


class EvaluateConfig(Section):
    """How models are [scored](evaluation.md). Changing these keys does not repeat the training."""

    metrics: Metrics | None = None
    """The [metrics](evaluation.md#metrics) to compute, your own as `module:function`, or a
    [reward model or classifier](rewards.md#rewards). The default is `exact_match`, with `macro_f1` and `ece` for a
    classifier, `vqa_accuracy` for images and `win_rate` with a judge; or `perplexity` for text, or all of an
    [embedder's metrics](embedders.md#evaluation). The gate's metrics are always added, and so is `loss` where the rows
    have one."""
    labels: Annotated[list[Text], Listed] = []
    """Valid labels that no evaluation row has as its answer, for `macro_f1` and `choice_accuracy`."""
    max_new_tokens: Count | Auto = "auto"
    """The maximum number of tokens in a generated answer. `auto` is the longest reference plus 8, up to 512, or
    `rl.max_new_tokens`."""
    limit: Count | None = None
    """Score only this many rows. They are chosen by a hash of their prompt, not from the top of the file."""
    shots: Annotated[int, Field(ge=0, le=64)] = 0
    """How many [solved training rows](evaluation.md#few-shot-prompts) to put before each question, for every model."""
    sets: Annotated[dict[str, SetConfig], Removable] = {}
    """More [evaluation sets](evaluation.md#sets) by name, each a path or a mapping of the keys below. Set one to `null`
    in a later file to remove it."""
    slices: Annotated[list[Text], Listed] = []
    """Columns, such as a language or a customer, [by whose values](evaluation.md#slices) the scores are given too."""
    suites: Annotated[list[SuiteConfig], BeforeValidator(_as_suites)] = []
    """[Tasks of lm-evaluation-harness](evaluation.md#suites), each a name, a YAML file or a mapping of the keys
    below."""
    templates: Annotated[dict[str, Text], Removable, BeforeValidator(_numbered)] = {}
    """More [prompt templates](evaluation.md#prompts) to score each model with, by name or as a list."""
    template: Text | None = None
    """The name of the template that counts for a model with no prompt format of its own. By default, the best."""
    judge: JudgeConfig = JudgeConfig()
    """A model that [judges answers](judges.md), for `win_rate` or as a reward."""
    log_text: bool = True
    """Send the evaluation rows and the answers to MLflow. With `false`, it gets the scores without that text."""

    @model_validator(mode="after")
    def _names_fit(self) -> Self:
        for key, named in (("sets", self.sets), ("templates", self.templates)):
            if wrong := [name for name in named if not re.fullmatch(NAME_PATTERN, name) or len(name) > 100]:
                raise ValueError(f"evaluate.{key}: '{wrong[0]}' cannot be a name. {NAME_RULE}")
        if twice := [name for name, count in Counter(one.name for one in self.suites).items() if count > 1]:
            raise ValueError(f"evaluate.suites: two are called '{twice[0]}'. Remove one, or rename its file")
        if taken := {OWN_TEMPLATE, DATA_TEMPLATE}.intersection(self.templates):
            raise ValueError(f"evaluate.templates: results use the name '{min(taken)}' already. Choose another")
        if self.template not in (None, *(known := [DATA_TEMPLATE, *self.templates])):
            remedy = suggest(str(self.template), known).rstrip(".")
            raise ValueError(f"evaluate.template: evaluate.templates has no '{self.template}'. {remedy}")
        return self


class Guard(Section):
    metric: str
    """The metric that this guard limits. With `suite`, one of that task's own, such as `acc_norm`."""
    set: Text | None = None
    """The name of the set in `evaluate.sets` to check. By default, the held-out rows."""
    suite: Text | None = None
    """The name of the task in `evaluate.suites` to check, in place of a set."""
    worst_of: Text | None = None
    """A column. The limits then hold for the rows of each of [its values](evaluation.md#slices)."""
    min_rows: Count = 1
    """With `worst_of`, a value that has fewer rows is not checked."""
    floor: float | None = None
    """The lowest score that passes the guard."""
    ceiling: float | None = None
    """The highest score that passes the guard."""
    max_drop: Annotated[float, Field(ge=0)] | None = None
    """How much worse the candidate may score than the model that `against` names."""
    against: Literal["champion", "base"] = "champion"
    """The model that `max_drop` compares with: `champion` or `base`."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.suite:
            _check_metric(self.metric)
        elif self.set or self.worst_of:
            raise ValueError("gate.guards: a suite has no set and no columns. Remove 'set' and 'worst_of'")
        if self.min_rows > 1 and not self.worst_of:
            raise ValueError("gate.guards: min_rows goes with worst_of. Name a column there, or remove it")
        if self.floor is None and self.ceiling is None and self.max_drop is None:
            raise ValueError(f"gate.guards: the guard on {self.metric} has no limit. Set floor, ceiling or max_drop")
        if self.metric == "win_rate" and self.against == "base":
            raise ValueError("gate.guards: win_rate is always against the champion. Remove 'against'")
        return self


class GateConfig(Section):
    """When a model is promoted. [The gate](gate.md) explains these keys. Changing them does not repeat the training."""

    metric: Metric = "loss"
    """The metric that decides promotion. For a classifier the default is `exact_match`, for preferences and a reward
    model `preference_accuracy`, and for reinforcement learning `reward`. For an embedder it is `ndcg_at_10`, or
    `spearman` on scored pairs."""
    policy: Literal["strict", "balanced"] = "strict"
    """`strict` promotes only a model that is proved better. `balanced`, which `regraft init` writes, also takes a
    fresher model that is no worse."""
    min_gain: float = 0.0
    """The gain that a candidate needs, in the metric's units. It may be negative. Under `strict`, the lower confidence
    bound of the gain must exceed it."""
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] = 0.95
    """The one-sided confidence level of the gain's bounds, from 0.5 to 0.999. Under `balanced`, a candidate is refused
    if it is worse at this level."""
    guards: list[Guard] = []
    """[Limits](gate.md#guards) on other metrics and evaluation sets. Breaking one blocks the promotion."""
    max_recall_drop: Annotated[float, Field(ge=0, le=1)] | None = None
    """Block a candidate whose recall of any one label is lower than the champion's by more than this, and by at least
    three rows."""
    check_answers: bool = True
    """After training on preferences or rewards, block a candidate whose own answers have become
    [empty, repetitive, far longer or unlikely](preferences.md#the-gate)."""
    approval: Literal["auto", "manual"] = "auto"
    """With `auto`, a model that passes is promoted. With `manual`, it waits as `challenger` for `regraft promote`."""
    after_rollback: Literal["compete", "wait"] = "compete"
    """With `wait`, which `regraft init` writes, a model that passes after a rollback waits as `challenger`, until a
    person next changes the champion. With `compete`, it is promoted."""
    hold_suspicious: bool = True
    """Keep the champion when the data has [changed suspiciously](nights.md#held-nights), until the data is mended or
    a person runs `regraft accept`."""

    def guards_on(self, set_name: str | None) -> list[Guard]:
        """None stands for the held-out rows."""
        return [guard for guard in self.guards if guard.set == set_name and not guard.suite]
