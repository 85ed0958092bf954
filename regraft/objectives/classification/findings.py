"""What a classifier's run tells beside its scores: which model won, its threshold, and the likely mislabelled rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from regraft.objectives.classification.classifier import Abstention, Classifier, Selection
from regraft.objectives.classification.layout import as_answer
from regraft.objectives.classification.steps import BASELINE, Baseline, baseline_folder
from regraft.objectives.classification.store import LabelStore
from regraft.objectives.interface import Findings, RowTable
from regraft.records import write_atomically
from regraft.system.spreadsheet import for_a_spreadsheet

if TYPE_CHECKING:
    from regraft.runs.run import Run

MISLABELLED = "mislabelled.csv"
_ROWS_SHOWN = 20


def findings(run: Run) -> Findings:
    classifier, suspects = Classifier.read(run.folder.adapter, run.name), _suspects(run)
    selection, abstention, file = classifier.selection, classifier.abstention, run.folder.root / MISLABELLED
    assert selection
    write_atomically(file, for_a_spreadsheet(suspects))
    figures: dict[str, Any] = {
        "candidate": "fine-tuned" if selection.is_fine_tuned else "frozen",
        **selection.model_dump(exclude={"is_fine_tuned"}),
        **(abstention.model_dump() if abstention else {}),
        "labels": len(classifier.labels),
        "suspect_rows": len(suspects) - 1,
    }
    sentences = [*_about_the_choice(selection), *(_about_abstaining(abstention) if abstention else ())]
    about = (
        f"A classifier that had not seen them gives {len(suspects) - 1:,} training rows another label. "
        f"{MISLABELLED} in the run's folder lists them, the likeliest to be wrong first."
    )
    headings = [name.replace("_", " ").capitalize() for name in suspects[0]]
    table = RowTable("Rows that may be mislabelled", about, headings, suspects[1 : _ROWS_SHOWN + 1])
    return Findings(figures, "The classifier", sentences, [table] if table.rows else [], [file])


def _about_the_choice(selection: Selection) -> Iterator[str]:
    yield "The base's scores are those of a logistic regression on its frozen vectors."
    if not (selection.fine_tuned and selection.frozen):
        yield "No rows could be set aside to judge fine-tuning, so that classifier is the candidate."
        return
    own, frozen = selection.fine_tuned, selection.frozen
    finding = "beat it" if selection.is_fine_tuned else "did not beat it, so that classifier is the candidate"
    yield (
        f"Fine-tuning {finding}: on {selection.calibration_rows:,} calibration rows, its Brier score is "
        f"{own.brier:.3f} against {frozen.brier:.3f} (lower is better), and it gets {own.exact_match:.1%} right "
        f"against {frozen.exact_match:.1%}."
    )


def _about_abstaining(abstention: Abstention) -> Iterator[str]:
    target = f"{100 * abstention.target_precision:g}%"
    yield f"For a precision of {target}, the candidate abstains below a confidence of {abstention.threshold:.3f}."
    if not abstention.is_confirmed:
        yield "The calibration rows could not confirm that precision at any confidence. Add rows, or lower the target."


def _suspects(run: Run) -> list[list[str]]:
    """With a header."""
    store, suspects = LabelStore(run.data.folder), Baseline.load(baseline_folder(run) / BASELINE).suspects
    quoted, as_lists = store.origins_and_texts([0, *(one.position for one in suspects)]), store.labels.is_multi_label
    header = [*["row", "text", "text_pair"][: len(quoted[0])], "label", "suggested", "confidence"]
    return [header] + [
        [
            *quoted[one.position],
            as_answer(store.label_names(one.position), as_lists),
            as_answer(one.suggested, as_lists),
            f"{one.confidence:.3f}",
        ]
        for one in suspects
    ]
