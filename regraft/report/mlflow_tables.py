"""A run's predictions and its labels' scores, as the tables that MLflow's UI sets side by side."""

from regraft.evaluation.results import EvalFolder, LabelReport, Outcome
from regraft.report.thumbnails import naming_images
from regraft.tracking.tracker import Table

PREDICTIONS, LABELS = "predictions.json", "labels.json"
_MOST_ROWS = 1000


def tables_of(folder: EvalFolder) -> dict[str, Table]:
    """They hold no text that `folder` does not."""
    labels = folder.scores().details["candidate"].labels
    return {PREDICTIONS: _predictions(folder.outcomes("candidate"))} | ({LABELS: _labels(labels)} if labels else {})


def _predictions(outcomes: list[Outcome]) -> Table:
    """Chosen by their ids, so that two runs show the same rows.

    The UI groups by the first column, and compares the second.
    """
    rows = sorted(outcomes, key=lambda row: row.row_id)[:_MOST_ROWS]
    texts = {
        "prompt": [naming_images(row.prompt) for row in rows],
        "prediction": [row.prediction for row in rows],
        "reference": [row.reference for row in rows],
    }
    columns: dict[str, list[object]] = {name: list(cells) for name, cells in texts.items() if any(cells)}
    columns |= {name: [row.scores[name] for row in rows] for name in (rows[0].scores if rows else ())}
    ids: dict[str, list[object]] = {"row_id": [row.row_id for row in rows]}
    columns = columns | ids if "prompt" in columns else ids | columns
    return Table(list(columns), list(map(list, zip(*columns.values(), strict=True))))


def _labels(report: LabelReport) -> Table:
    def line(label: str) -> list[object]:
        precision, recall = report.precision.get(label, 0.0), report.recall[label]
        return [label, precision, recall, 2 * precision * recall / ((precision + recall) or 1)]

    return Table(["label", "precision", "recall", "f1"], list(map(line, report.recall)))
