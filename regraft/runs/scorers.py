"""Finds the rewards, the judge and the models that a config names to score answers by, and refuses unfit ones."""

from regraft.config import Config
from regraft.config.schema.evaluation import JUDGE, metric_name, model_and_label, names_a_function, names_a_model
from regraft.errors import InputError, suggest
from regraft.evaluation.metrics.custom import source_digest, takes_the_row
from regraft.evaluation.rewards.records import JudgeSetup, Reward, Scorers
from regraft.inference.eval_model import EvalModel
from regraft.lora.lookup import LoadOptions
from regraft.objectives.interface import Objective
from regraft.records import read_json_object
from regraft.registry.lookup import identity_of, locate


def named_metrics(config: Config) -> list[str]:
    lists = [config.evaluate.metrics, *(one.metrics for one in config.evaluate.sets.values())]
    listed = (metric for metrics in lists for metric in metrics or ())
    return sorted({*listed, config.gate.metric, *(guard.metric for guard in config.gate.guards if not guard.suite)})


def portable(metric: str) -> object:
    """For digests: a metric or reward by its content, with no path. It fetches no weights."""
    if names_a_model(metric):
        return [metric_name(metric), identity_of(model_and_label(metric)[0])]
    return [metric_name(metric), source_digest(metric)] if names_a_function(metric) else metric


def portable_judge(config: Config) -> object:
    """Without the settings that change no verdict."""
    judge = config.evaluate.judge
    model = identity_of(judge.model) if judge.model and not judge.url else [judge.url, judge.model]
    return [model, judge.rubric, judge.options, judge.max_unreadable]


def find_scorers(config: Config, objective: Objective) -> Scorers | None:
    """None if it names none."""
    weights, judge = objective.rewards(config), config.evaluate.judge
    models = list(filter(names_a_model, named_metrics(config)))
    if not (weights or models or judge.model):
        return None
    if JUDGE in weights and not judge.model:
        raise InputError("The reward 'judge' needs evaluate.judge. Set its model and its rubric.")
    loading = LoadOptions(trust_remote_code=config.model.trust_remote_code)
    return Scorers(
        rewards=[_reward(name, weight, loading) for name, weight in weights.items()],
        models=[_reward(name, 1, loading) for name in models],
        judge=JudgeSetup(settings=judge, model=None if judge.url else _judge(judge.model, loading))
        if judge.model
        else None,
        patience_minutes=config.train.stall_minutes / 2,  # Its error must come before that of the whole step.
        may_quote=config.evaluate.log_text,
    )


def _reward(name: str, weight: float, loading: LoadOptions) -> Reward:
    if names_a_function(name):
        takes_the_row(name)  # It refuses a signature that fits neither kind.
    if not names_a_model(name):
        return Reward(name=name, weight=weight)
    source, label = model_and_label(name)
    model = _located(source, f"The reward or metric {name}", loading)
    labels = labels_of(model, label)
    if labels is None:
        raise InputError(f"{source} is neither a reward model nor a classifier, so it gives no score. Name one.")
    if label and label not in labels:
        raise InputError(f"{source} has no label '{label}'. {suggest(label, labels) if labels else 'Leave it out.'}")
    if labels and not label:
        raise InputError(f"{source} is a classifier. Name the label to reward, as in '{source}#{labels[-1]}'.")
    return Reward(name=name, weight=weight, model=model)


def labels_of(model: EvalModel, wanted: str | None = None) -> list[str] | None:
    """A classifier's. Empty for a model that gives one score, and None for one that gives none."""
    return model.objective.labels_to_reward(model) if model.metadata else _labels_of_a_foreign(model, wanted)


def _labels_of_a_foreign(model: EvalModel, wanted: str | None) -> list[str] | None:
    config = read_json_object(model.folder / "config.json")
    if model.adapter or not any(
        name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()
    ):
        return None
    labels = list(map(str, (config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}).values()))
    return labels if len(labels) > 1 or wanted else []


def _judge(name: str, loading: LoadOptions) -> EvalModel:
    model = _located(name, "evaluate.judge has no url, so its model is run here", loading)
    if not model.objective.writes_tokens:
        raise InputError(f"evaluate.judge.model: {name} is {model.objective.head.makes}. Name a chat model.")
    return model


def _located(name: str, subject: str, loading: LoadOptions) -> EvalModel:
    try:
        return locate(name, loading).model_copy(update={"title": name})
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None
