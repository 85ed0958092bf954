"""Scores models on evaluation sets, in child processes. Outcomes are cached by content, so none is computed twice."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import regraft
from regraft.config.schema.evaluation import DATA_TEMPLATE, OWN_TEMPLATE, metric_name
from regraft.evaluation.eval_job import OUTCOMES, EvalJob, OutcomeSource
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.grading import Answered, grade
from regraft.evaluation.metrics import find_metric, is_graded
from regraft.evaluation.metrics.extraction import report_fields
from regraft.evaluation.metrics.labels import LABEL_METRICS, report_labels
from regraft.evaluation.results import (
    KEPT_OUTCOMES,
    SCORES,
    Details,
    EvalFolder,
    KeptOutcomes,
    Outcome,
    Outcomes,
    Scores,
    Slice,
    VerdictCounts,
    write_outcomes,
)
from regraft.evaluation.slices import SliceValues, by_value
from regraft.evaluation.suites import Suite, write_suite_scores
from regraft.inference.eval_model import SHARE, EvalModel, count_processes
from regraft.models.metadata import PromptFormat
from regraft.records import Record, digest
from regraft.system import folders
from regraft.system.jobs import run_job, share_of_cores
from regraft.system.progress import progress

log = logging.getLogger(__name__)


class ScoringJob(Record):
    eval_jobs: list[EvalJob]
    shares: int
    scratch: Path

    def part(self, eval_job: EvalJob, share: int) -> Path:
        return self.scratch / f"{eval_job.key}-{share}.json"


def plan_eval_job(eval_model: EvalModel, eval_set: EvalSet, prompt_format: PromptFormat) -> EvalJob:
    return EvalJob(
        eval_model=eval_model,
        set_name=eval_set.name,
        rows=eval_set.rows,
        prompt_format=prompt_format,
        limit=eval_set.limit,
        max_length=eval_set.max_length,
        max_new_tokens=eval_set.max_new_tokens if eval_set.needs("answers") else None,
        labels=eval_set.labels if LABEL_METRICS.intersection(eval_set.metrics) else None,
        chooses=eval_set.needs("choices"),
        needs_confidence="ece" in eval_set.metrics,
    )


def _nowhere(scoring_key: str) -> None:
    return None


def ensure_scored(eval_jobs: Sequence[EvalJob], elsewhere: OutcomeSource = _nowhere) -> None:
    missing = {eval_job.key: eval_job for eval_job in eval_jobs if folders.find_damage(eval_job.folder)}
    if not missing:
        return
    environments = shares_for([eval_job.eval_model for eval_job in missing.values()])
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch, progress("Evaluation") as show:
        to_do = [eval_job.with_earlier(elsewhere, Path(scratch)) for eval_job in missing.values()]
        job = ScoringJob(eval_jobs=to_do, shares=len(environments), scratch=Path(scratch))

        def on_event(event: dict[str, Any]) -> None:
            show(*event.values())
            for key, eval_job in list(missing.items()):  # Each is kept at once, in case a later one fails.
                if _keep_if_whole(job, eval_job):
                    del missing[key]

        run_job("Evaluation", "regraft.evaluation.worker:run_eval_jobs", job, on_event, environments)


def _keep_if_whole(job: ScoringJob, eval_job: EvalJob) -> bool:
    files = [job.part(eval_job, share) for share in range(job.shares)]
    if not all(file.exists() for file in files):
        return False
    parts = list(map(Outcomes.load, files))
    whole = parts[0].model_copy(update={"rows": [row for part in parts for row in part.rows]})
    with folders.locked(eval_job.folder):
        folders.ensure(eval_job.folder, eval_job.key, lambda out: whole.save(out / OUTCOMES))
    return True


def shares_for(eval_models: Sequence[EvalModel]) -> list[dict[str, str]]:
    """The environment of each process that is to run them."""
    shares = count_processes(eval_models)
    return [{SHARE: str(share), **share_of_cores(shares)} for share in range(shares)]


def ensure_evaluated(
    eval_models: Mapping[str, EvalModel],
    eval_sets: Sequence[EvalSet],
    target: Path,
    elsewhere: OutcomeSource = _nowhere,
    suites: Sequence[Suite] = (),
) -> bool:
    """Scores all models on the same rows. Returns whether earlier scores were reused."""

    def build(out: Path) -> None:
        plans = {
            role: [_eval_jobs(model, eval_set, role) for eval_set in eval_sets] for role, model in eval_models.items()
        }
        eval_jobs = [eval_job for by_eval_set in plans.values() for own in by_eval_set for eval_job in own.values()]
        for eval_job in eval_jobs:
            if folders.find_damage(eval_job.folder):
                eval_job.prompt_format.objective.before_scoring(eval_job)
        ensure_scored(eval_jobs, elsewhere)
        files: dict[str, tuple[str, str]] = {}
        for number, eval_set in enumerate(eval_sets):
            own = {role: by_eval_set[number] for role, by_eval_set in plans.items()}
            kept = _write_eval_set(eval_set, own, EvalFolder(root=out).of_set(eval_set.name))
            files |= {key: (str(file.relative_to(out)), basis) for key, (file, basis) in kept.items()}
        KeptOutcomes(files=files).save(out / KEPT_OUTCOMES)
        write_suite_scores(eval_models, suites, EvalFolder(root=out))

    reused = folders.ensure(target, evaluation_key(eval_models, eval_sets, suites), build)
    for eval_set in eval_sets:
        _warn_of_gaps(eval_models, eval_set, EvalFolder(root=target).scores(eval_set.name))
    return reused


def evaluation_key(
    eval_models: Mapping[str, EvalModel], eval_sets: Sequence[EvalSet], suites: Sequence[Suite] = ()
) -> str:
    models = {role: (eval_model.content, eval_model.dtype) for role, eval_model in eval_models.items()}
    return digest(
        regraft.__version__, models, [eval_set.identity() for eval_set in eval_sets], *(one.identity for one in suites)
    )


def _eval_jobs(eval_model: EvalModel, eval_set: EvalSet, role: str) -> dict[str, EvalJob]:
    formats = eval_set.rows.objective.formats_for(eval_model, eval_set, is_base=role == "base")
    return {name: plan_eval_job(eval_model, eval_set, prompt_format) for name, prompt_format in formats.items()}


def _write_eval_set(
    eval_set: EvalSet, eval_jobs: Mapping[str, dict[str, EvalJob]], folder: Path
) -> dict[str, tuple[Path, str]]:
    """Returns the file and the basis of the outcomes that can be used again, by their scoring key."""
    found, verdicts = _graded(eval_set, eval_jobs, eval_set.rows.objective.outcomes(eval_jobs))
    vocabularies = {outcomes.vocabulary for own in found.values() for outcomes in own.values()}
    # Losses over different tokens cannot be compared.
    metrics = list(dict.fromkeys(eval_set.metrics + ["loss_per_byte"] * (len(vocabularies) > 1)))
    folder.mkdir(parents=True, exist_ok=True)
    values, counts, details, kept = {}, {}, {}, {}
    slices = eval_set.slice_values()
    for role, own in found.items():
        measured = [name for name in metrics if name != "win_rate" or role != "base" or "champion" not in found]
        rows = {name: _with_scores(outcomes.rows, measured, slices) for name, outcomes in own.items()}
        by_template = {name: _values(scored, measured) for name, scored in rows.items()}
        selected = _select(eval_set, by_template)
        for name, scored in rows.items():
            write_outcomes(file := folder / (f"{role}.jsonl" if name == selected else f"{role}.{name}.jsonl"), scored)
            if basis := own[name].basis:
                kept[eval_jobs[role][name].scoring_key] = file, basis
        values[role], counts[role] = by_template[selected], len(rows[selected])
        details[role] = _details(
            eval_set, own[selected].model_copy(update={"rows": rows[selected]}), measured, selected, by_template
        )
    baseline = eval_set.rows.objective.baseline(eval_set)
    Scores(metrics=values, rows=counts, details=details, bm25=baseline, verdicts=verdicts).save(folder / SCORES)
    return kept


def _graded(
    eval_set: EvalSet, eval_jobs: Mapping[str, dict[str, EvalJob]], found: dict[str, dict[str, Outcomes]]
) -> tuple[dict[str, dict[str, Outcomes]], VerdictCounts | None]:
    if not (eval_set.scorers and any(map(is_graded, eval_set.metrics))):
        return found, None
    models = [
        Answered(role=role, eval_job=eval_jobs[role][name], outcomes=outcomes)
        for role, own in found.items()
        for name, outcomes in own.items()
    ]
    if "win_rate" in eval_set.metrics and "base" not in found:
        ensure_scored([base := models[0].eval_job.of_the_base()])
        models.append(Answered(role="base", eval_job=base, outcomes=base.outcomes()))
    rival = next((n for role in ("champion", "base") for n, one in enumerate(models) if one.role == role), 0)
    graded, verdicts = grade(eval_set.scorers, eval_set.metrics, models, rival)
    in_order = iter(graded)
    return {role: {name: next(in_order) for name in own} for role, own in found.items()}, verdicts


def metric_values(rows: list[Outcome], metrics: list[str]) -> dict[str, float]:
    """Of those metrics that need no judge and no reward."""
    plain = [name for name in metrics if not is_graded(name)]
    return _values(_with_scores(rows, plain, {}), plain)


def _with_scores(rows: list[Outcome], metrics: list[str], slices: SliceValues) -> list[Outcome]:
    columns = {metric_name(name): find_metric(name).row_scores(rows) for name in metrics if rows}
    return [
        row.model_copy(
            update={
                "scores": {name: column[number] for name, column in columns.items()},
                "slices": slices.get(row.row_id),
            }
        )
        for number, row in enumerate(rows)
    ]


def _values(rows: list[Outcome], metrics: list[str]) -> dict[str, float]:
    return {metric_name(name): find_metric(name).value(rows) for name in metrics if rows}


def _select(eval_set: EvalSet, by_template: dict[str, dict[str, float]]) -> str:
    """A trained model gets no pick of templates: it would be chosen on the very rows that then judge it."""
    if OWN_TEMPLATE in by_template:
        return OWN_TEMPLATE
    metric = next((name for name in eval_set.metrics if name != "loss"), "loss")
    sign = 1 if find_metric(metric).higher_is_better else -1
    scores = {name: sign * values[metric_name(metric)] for name, values in by_template.items() if values}
    return eval_set.template or max(scores, key=scores.__getitem__, default=DATA_TEMPLATE)


def _details(
    eval_set: EvalSet, outcomes: Outcomes, metrics: list[str], selected: str, by_template: dict[str, dict[str, float]]
) -> Details:
    rows = outcomes.rows
    return Details(
        in_training=sum(row.in_training for row in rows),
        too_long=outcomes.too_long,
        cut_short=sum(row.cut_short for row in rows),
        vocabulary=outcomes.vocabulary,
        labels=report_labels(rows, outcomes.labels) if rows and outcomes.labels and eval_set.needs("answers") else None,
        template=selected if len(by_template) > 1 else None,
        templates=by_template if len(by_template) > 1 else {},
        fields=report_fields(rows) if "json_fields" in metrics else None,
        slices={column: _slices(rows, column, metrics) for column in eval_set.slices or ()} or None,
    )


def _slices(rows: list[Outcome], column: str, metrics: list[str]) -> dict[str, Slice]:
    return {value: Slice(rows=len(own), metrics=_values(own, metrics)) for value, own in by_value(rows, column).items()}


def _warn_of_gaps(eval_models: Mapping[str, EvalModel], eval_set: EvalSet, scores: Scores) -> None:
    where = f" of the set {eval_set.name}" if eval_set.name else ""
    for role, details in scores.details.items():
        title, rows = eval_models[role].title, scores.rows[role]
        if details.too_long:
            message = "%d rows%s are empty or too long for %s, and are not scored. See data.max_length."
            log.warning(message, details.too_long, where, title)
        if details.cut_short and role != "base":  # A base that never learnt to stop is no news.
            message = "On %d of %d rows%s, the answer of %s was cut short. See %s.max_new_tokens."
            log.warning(message, details.cut_short, rows, where, title, eval_set.section)
