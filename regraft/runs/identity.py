"""What names a run, and what tells whether a night has anything new. Stored runs and rollbacks are keyed by these.

A digest covers field names as well as values. So that a new config key renames nothing, only the fields that are
listed here always count. Any other counts when it differs from its default. Never add to these lists.
"""

from collections.abc import Container
from typing import Any

from pydantic import BaseModel

from regraft.config.schema import TASK_SECTIONS, Config
from regraft.config.schema.embedding import EmbeddingConfig, SolvedExample
from regraft.config.schema.evaluation import JUDGE, EvaluateConfig, GateConfig, Guard, SetConfig
from regraft.config.schema.training import DataConfig, MergeConfig, TrainConfig
from regraft.data.chat import read_chat_template
from regraft.data.stats import DataSummary
from regraft.data.store import RowSet
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.rewards.records import Scorers
from regraft.evaluation.suites import portable_suite
from regraft.lora.parents import Parents
from regraft.models.base import Pin
from regraft.models.metadata import PromptFormat, Vocabulary
from regraft.models.sentence_transformers import EmbeddingFormat
from regraft.objectives.interface import Objective
from regraft.objectives.registry import stated_objective
from regraft.records import digest
from regraft.runs.scorers import portable, portable_judge
from regraft.training.schedule import Plan, stated_precision

_SCHEDULE = "batch_size lr schedule warmup_steps min_lr_ratio betas eps weight_decay max_grad_norm precision"
_ALWAYS_HASHED: dict[type[BaseModel], str] = {
    Config: "name seed task data lora merge evaluate gate",
    DataConfig: "eval_fraction group_by split_by_date system prompt completion text chat_template_args "
    "allow_special_tokens max_length",
    TrainConfig: f"epochs max_steps {_SCHEDULE}",
    MergeConfig: "dtype",
    EvaluateConfig: "metrics labels max_new_tokens limit sets templates template log_text",
    SetConfig: "task prompt completion text system group_by metrics labels max_new_tokens limit",
    GateConfig: "metric min_gain confidence guards approval",
    Guard: "metric set floor ceiling max_drop against",
    EmbeddingConfig: "most_examples example_length group_size in_batch_negatives temperature distillation "
    "mine_negatives mining_margin",
    SolvedExample: "query response",
    Plan: f"seed steps {_SCHEDULE}",
    PromptFormat: "task prompt completion text system chat_template chat_template_args allow_special_tokens",
    EmbeddingFormat: "pooling pools_prompt normalize similarity max_length lowercase query_prompt passage_prompt "
    "appends_stop instruction in_context examples dimensions",
    Vocabulary: "new_tokens trained_ids stop_ids",
    EvalSet: "name rows metrics labels limit max_length max_new_tokens templates template",
    RowSet: "digest prompt_format imposes_format imposes_system",
}
_SOURCES = ("train", "eval", "corpus", "encoding")
"""Paths differ between machines, so the rows stand in for these."""
_WITHOUT_EFFECT = ("storage", "keep_runs", "retrain", "tune", "sweep")


def hashed(record: BaseModel, without: Container[str] = ()) -> dict[str, Any]:
    always = _ALWAYS_HASHED.get(type(record), "").split()
    return {
        name: _hashed_value(value)
        for name, value in record
        if name not in without and (name in always or value != type(record).model_fields[name].default)
    }


def _hashed_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _hashed_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_hashed_value, value))
    return hashed(value) if isinstance(value, BaseModel) else value


def run_id(
    config: Config,
    objective: Objective,
    base: Pin,
    data: DataSummary,
    plan: Plan,
    parents: Parents,
    scorers: Scorers | None = None,
) -> str:
    """Of all that the weights depend on."""
    trained_on = data.counts.digest, data.tokens_digest, hashed(data.prompt_format), hashed(data.vocabulary)
    schedule = hashed(plan, without=["replay"]) | ({"replay": hashed(plan.replay, ["new"])} if plan.replay else {})
    experiment = config.lora.identity(), schedule, *config.model.rounding, *parents.identity
    # Two objectives may read rows in the same format.
    task = [] if config.task in (None, data.prompt_format.task) else [config.task]
    rewards = scorers.rewards_identity if scorers else []
    return digest(base.revision, trained_on, *experiment, *objective.run_identity(config), *task, *rewards)[:12]


def settings_digest(config: Config, base: Pin, parents: list[object]) -> str:
    """Of all but the rows that can change a run's result. `parents` stand in for the keys that name them."""
    content = hashed(config, without=(*_WITHOUT_EFFECT, "train", "model", "distill", *TASK_SECTIONS))
    content |= {"data": hashed(config.data, without=(*_SOURCES, "chat_template")), "lora": config.lora.stated()}
    for settings in content["evaluate"]["sets"].values():
        del settings["path"]
    for section in ("evaluate", "gate"):
        content[section] = _with_portable_metrics(content[section])
    if config.evaluate.suites:
        content["evaluate"]["suites"] = list(map(portable_suite, config.evaluate.suites))
    if config.evaluate.judge.model:
        content["evaluate"]["judge"] = portable_judge(config)
    if config.gate.metric == "loss" and "metric" in config.gate.model_fields_set:  # An objective may prefer another.
        content["gate"]["is_stated"] = True
    return digest(content, *_experiment(config, base, parents))


def training_digest(config: Config, base: Pin, parents: list[object], rows: list[str | None]) -> str:
    """Of only the rows and settings that the weights depend on, before any of them is tokenised."""
    data = hashed(config.data, without=(*_SOURCES, "chat_template", "id")) | {"eval": bool(config.data.eval)}
    return digest(*rows, config.seed, config.task, data, config.lora.identity(), *_experiment(config, base, parents))


def eval_set_digest(eval_set: EvalSet) -> str:
    """It is part of a sweep's name."""
    settings = hashed(eval_set, without=["scorers"]) | {"rows": hashed(eval_set.rows, without=["path"])}
    return digest(settings, eval_set.function_digests, *eval_set.scorers_identity)


def _experiment(config: Config, base: Pin, parents: list[object]) -> list[object]:
    of_speed = TrainConfig.model_fields.keys() - {*Plan.model_fields, "epochs", "max_steps"}
    objective = stated_objective(config)
    rewards = objective.rewards(config) if objective else {}
    return [
        hashed(config.train, without=of_speed) | {"precision": stated_precision(config.train)},
        base.revision,
        config.model.new_tokens,
        read_chat_template(config.data.chat_template),
        *config.model.rounding,
        *parents,
        *filter(None, [objective and objective.stated_settings(config)]),
        *([portable_judge(config) if name == JUDGE else portable(name), weight] for name, weight in rewards.items()),
    ]


def _with_portable_metrics(value: Any, key: str = "") -> Any:
    if isinstance(value, dict) and key != "templates":
        return {name: _with_portable_metrics(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_portable_metrics(item, key) for item in value]
    return portable(value) if key in ("metric", "metrics") and isinstance(value, str) else value
