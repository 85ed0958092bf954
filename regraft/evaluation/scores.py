"""Scores models on exams, and writes the metrics with every row's outcome."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import regraft
from regraft import folders
from regraft.config.judging import DATA_TEMPLATE, OWN_TEMPLATE, metric_name
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.exams import Exam
from regraft.evaluation.jobs import Sitting, ensure_sat, plan_sitting
from regraft.evaluation.labels import LabelReport, report_labels
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.outcomes import USERS_TEXT, Outcome, Outcomes, read_outcomes, write_outcomes
from regraft.records import ABSENT_IF_NONE, Record, StoredRecord, digest

log = logging.getLogger(__name__)

SCORES = "scores.json"


class Details(Record):
    in_training: int
    too_long: int
    cut_short: int
    vocabulary: str
    labels: LabelReport | None = None
    template: str | None = None
    """The one that the model's metrics are for."""
    templates: dict[str, dict[str, float]] = {}

    def without_text(self) -> "Details":
        labels = self.labels and LabelReport(no_label=self.labels.no_label, recall={}, confusions=[])
        return self.model_copy(update={"labels": labels})


class Scores(StoredRecord):
    """Of one set of rows. Each field is by model: candidate, base or champion."""

    metrics: dict[str, dict[str, float]]
    rows: dict[str, int]
    details: dict[str, Details] = {}
    bm25: Annotated[dict[str, float] | None, ABSENT_IF_NONE] = None
    """The metrics of the objective's baseline, which needs no model."""

    def without_text(self) -> "Scores":
        return self.model_copy(update={"details": {role: item.without_text() for role, item in self.details.items()}})


class EvalFolder(Record):
    root: Path

    def of_set(self, name: str | None) -> Path:
        return self.root / "sets" / name if name else self.root

    def scores(self, set_name: str | None = None) -> Scores:
        return Scores.load(self.of_set(set_name) / SCORES)

    def set_scores(self) -> dict[str, Scores]:
        return {path.name: self.scores(path.name) for path in sorted(self.root.glob("sets/*"))}

    def outcomes(self, role: str, set_name: str | None = None) -> list[Outcome]:
        return read_outcomes(self.of_set(set_name) / f"{role}.jsonl")

    def copy_without_text(self, out: Path) -> None:
        for path in self.root.rglob("*"):
            copy = out / path.relative_to(self.root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.name == SCORES:
                Scores.load(path).without_text().save(copy)
            elif path.suffix == ".jsonl" and path.is_file():
                write_outcomes(copy, read_outcomes(path), leave_out=USERS_TEXT)


def ensure_evaluated(contestants: Mapping[str, Contestant], exams: Sequence[Exam], target: Path) -> bool:
    """Scores all contestants on the same rows. Returns whether earlier scores were reused."""

    def build(out: Path) -> None:
        plans = {role: [_sittings(model, exam, role) for exam in exams] for role, model in contestants.items()}
        sittings = [sitting for by_exam in plans.values() for own in by_exam for sitting in own.values()]
        for sitting in sittings:
            if folders.find_damage(sitting.folder):
                sitting.rows.objective.before_scoring(sitting)
        ensure_sat(sittings)
        for number, exam in enumerate(exams):
            folder = EvalFolder(root=out).of_set(exam.name)
            _write_exam(exam, {role: by_exam[number] for role, by_exam in plans.items()}, folder)

    reused = folders.ensure(target, evaluation_key(contestants, exams), build)
    for exam in exams:
        _warn_of_gaps(contestants, exam, EvalFolder(root=target).scores(exam.name))
    return reused


def evaluation_key(contestants: Mapping[str, Contestant], exams: Sequence[Exam]) -> str:
    models = {role: (contestant.content, contestant.dtype) for role, contestant in contestants.items()}
    return digest(regraft.__version__, models, [exam.identity() for exam in exams])


def _sittings(contestant: Contestant, exam: Exam, role: str) -> dict[str, Sitting]:
    formats = exam.rows.objective.formats_for(contestant, exam, is_base=role == "base")
    return {name: plan_sitting(contestant, exam, prompt_format) for name, prompt_format in formats.items()}


def _write_exam(exam: Exam, sittings: Mapping[str, dict[str, Sitting]], folder: Path) -> None:
    found = {role: {name: sitting.outcomes() for name, sitting in own.items()} for role, own in sittings.items()}
    vocabularies = {outcomes.vocabulary for own in found.values() for outcomes in own.values()}
    # Losses over different tokens cannot be compared.
    metrics = list(dict.fromkeys(exam.metrics + ["loss_per_byte"] * (len(vocabularies) > 1)))
    folder.mkdir(parents=True, exist_ok=True)
    values, counts, details = {}, {}, {}
    for role, own in found.items():
        rows = {name: _with_scores(outcomes.rows, metrics) for name, outcomes in own.items()}
        by_template = {name: _values(scored, metrics) for name, scored in rows.items()}
        selected = _select(exam, by_template)
        for name, scored in rows.items():
            write_outcomes(folder / (f"{role}.jsonl" if name == selected else f"{role}.{name}.jsonl"), scored)
        values[role], counts[role] = by_template[selected], len(rows[selected])
        details[role] = _details(exam, own[selected], selected, by_template)
    Scores(metrics=values, rows=counts, details=details, bm25=exam.rows.objective.baseline(exam)).save(folder / SCORES)


def _with_scores(rows: list[Outcome], metrics: list[str]) -> list[Outcome]:
    columns = {metric_name(name): find_metric(name).row_scores(rows) for name in metrics if rows}
    return [
        row.model_copy(update={"scores": {name: column[number] for name, column in columns.items()}})
        for number, row in enumerate(rows)
    ]


def _values(rows: list[Outcome], metrics: list[str]) -> dict[str, float]:
    return {metric_name(name): find_metric(name).value(rows) for name in metrics if rows}


def _select(exam: Exam, by_template: dict[str, dict[str, float]]) -> str:
    """A trained model gets no pick of templates: it would be chosen on the very rows that then judge it."""
    if OWN_TEMPLATE in by_template:
        return OWN_TEMPLATE
    metric = next((name for name in exam.metrics if name != "loss"), "loss")
    sign = 1 if find_metric(metric).higher_is_better else -1
    scores = {name: sign * values[metric_name(metric)] for name, values in by_template.items() if values}
    return exam.template or max(scores, key=scores.__getitem__, default=DATA_TEMPLATE)


def _details(exam: Exam, outcomes: Outcomes, selected: str, by_template: dict[str, dict[str, float]]) -> Details:
    rows = outcomes.rows
    return Details(
        in_training=sum(row.in_training for row in rows),
        too_long=outcomes.too_long,
        cut_short=sum(row.cut_short for row in rows),
        vocabulary=outcomes.vocabulary,
        labels=report_labels(rows, outcomes.labels) if rows and outcomes.labels and exam.needs("answers") else None,
        template=selected if len(by_template) > 1 else None,
        templates=by_template if len(by_template) > 1 else {},
    )


def _warn_of_gaps(contestants: Mapping[str, Contestant], exam: Exam, scores: Scores) -> None:
    where = f" of the set {exam.name}" if exam.name else ""
    for role, details in scores.details.items():
        title, rows = contestants[role].title, scores.rows[role]
        if details.too_long:
            message = "%d rows%s are empty or too long for %s, and are not scored. See data.max_length."
            log.warning(message, details.too_long, where, title)
        if details.cut_short and role != "base":  # A base that never learnt to stop is no news.
            message = "On %d of %d rows%s, the answer of %s was cut short. See %s.max_new_tokens."
            log.warning(message, details.cut_short, rows, where, title, exam.section)
