"""Runs lm-evaluation-harness, in a child process."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir, nullcontext
from difflib import get_close_matches
from importlib import metadata
from statistics import fmean
from typing import Any

from lm_eval.tasks import TaskManager

from regraft.config.schema.evaluation import SuiteConfig, names_a_task_file
from regraft.errors import InputError, first_line, suggest
from regraft.evaluation.results import SuiteScores
from regraft.evaluation.suites import DescribingJob, Suite, SuiteJob
from regraft.records import digest
from regraft.system.folders import user_path

_BATCH_SIZE = {"cpu": 8, "cuda": "auto"}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
Tasks = dict[str, Any]


def _load(suite: SuiteConfig) -> tuple[Any, dict[str, Tasks]]:
    """A task file's relative paths begin in its own folder. Listing the harness's own tasks takes seconds."""
    file = user_path(suite.task) if names_a_task_file(suite.task) else None
    manager = TaskManager(include_defaults=not file)
    if not (file or suite.task in manager.all_tasks):
        near = get_close_matches(suite.task, manager.all_tasks)
        remedy = suggest(suite.task, near) if near else "'lm_eval ls tasks' lists them."
        raise InputError(f"evaluate.suites: there is no task '{suite.task}'. {remedy}")
    try:
        with chdir(file.parent) if file else nullcontext():
            return manager, manager.load([str(file or suite.task)])
    except Exception as error:  # A task runs its own code, and fetches its own data.
        raise InputError(
            f"evaluate.suites: {suite.task} cannot be loaded: {type(error).__name__}: {first_line(error)}. "
            "Try it with the command lm_eval."
        ) from None


def _metric_name(metric: str, filter_name: str) -> str:
    return f"{metric},{filter_name}".removesuffix(",none")


def _means(tasks: Tasks) -> Iterator[str]:
    for task in tasks.values():
        filters = [one["name"] for one in task.config.filter_list or [{"name": "none"}]]
        for metric, aggregate in task.aggregation().items():
            if getattr(aggregate, "__name__", "") == "mean":
                yield from (_metric_name(metric, name) for name in filters)


def describe_suites(job: DescribingJob) -> None:
    job.out.write_text("".join(f"{_describe(suite).model_dump_json()}\n" for suite in job.suites), encoding="utf-8")


def _describe(suite: SuiteConfig) -> Suite:
    tasks = _load(suite)[1]["tasks"]
    if unsafe := [name for name, task in tasks.items() if getattr(task, "UNSAFE_CODE", False)]:
        raise InputError(f"evaluate.suites: {unsafe[0]} runs the code that a model writes. Remove it.")
    content = {
        name: [_ADDRESS.sub("", repr(task.dump_config())), digest(list(map(repr, task.eval_docs)))]
        for name, task in tasks.items()
    }
    return Suite(settings=suite, content=digest(metadata.version("lm_eval"), content), means=sorted({*_means(tasks)}))


def score_suite(job: SuiteJob) -> None:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    from regraft.inference.loading import LoadedModel

    (manager, found), loaded, suite = _load(job.settings), LoadedModel(job.model), job.settings
    if suite.chat and not loaded.tokenizer.chat_template:
        raise InputError(f"evaluate.suites: {job.model.title} has no chat template. Remove 'chat' from {suite.name}.")
    top = [*found["groups"].values()][:1] or [*found["tasks"].values()]
    results = simple_evaluate(
        HFLM(loaded.model, tokenizer=loaded.tokenizer, batch_size=_BATCH_SIZE[loaded.model.device.type]),
        tasks=top,
        task_manager=manager,
        num_fewshot=suite.shots,
        limit=suite.limit,
        apply_chat_template=suite.chat,
        bootstrap_iters=0,
    )
    name = next(iter(found["groups"] or found["tasks"])) if len(top) == 1 else ""
    _scores(results, name, {*_means(found["tasks"])}).save(job.out)


def _scores(results: Any, name: str, means: set[str]) -> SuiteScores:
    """Where the harness has no figure for the whole, as for a tag, it is the mean over all samples."""
    samples: dict[str, dict[str, float]] = defaultdict(dict)
    for task, sample in ((task, one) for task, own in results["samples"].items() for one in own):
        for metric in sample["metrics"]:
            if (key := _metric_name(metric, sample["filter"])) in means:
                samples[key][f"{task}/{sample['doc_id']}"] = float(sample[metric])
    own = {
        key.removesuffix(",none"): float(value)
        for key, value in results["results"].get(name, {}).items()
        if "," in key and "_stderr," not in key and not isinstance(value, str)
    }
    metrics = {key: fmean(scores.values()) for key, scores in samples.items()} | own
    lower = {metric for one in results["higher_is_better"].values() for metric, up in one.items() if up is False}
    return SuiteScores(
        metrics=metrics, samples=samples, lower_is_better=[key for key in metrics if key.partition(",")[0] in lower]
    )
