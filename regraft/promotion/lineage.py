"""Where a version came from: for programs in lineage.json, and for people in its model card."""

from pathlib import Path
from typing import Any

import jinja2

from regraft import folders, markdown
from regraft.gate.verdict import Verdict
from regraft.lora.start import Ancestor, Start, read_start
from regraft.models.base import Pin
from regraft.models.card import Origin, read_card
from regraft.objectives.registry import default_objective
from regraft.records import StoredRecord
from regraft.tracking.registry import Entry
from regraft.tracking.transfer import ModelFiles, upload_model


class Lineage(StoredRecord):
    name: str
    base: Pin | None
    origin: Origin | None
    """None for a model that regraft did not train."""
    config: dict[str, Any] | None
    continued_from: Ancestor | None = None
    stacked_on: list[Ancestor] = []
    taken_from: str | None = None
    """What was named, for a promotion by hand."""
    beat_version: int | None = None
    verdict: Verdict | None = None
    metrics: dict[str, dict[str, float]] = {}

    def tags(self) -> dict[str, str]:
        base = {"base": self.base.source, "base_revision": self.base.revision} if self.base else {}
        return base | ({"data_digest": self.origin.data_digest} if self.origin else {})


def upload_entry(files: ModelFiles, mlflow_run_id: str, lineage: Lineage) -> Entry:
    start = read_start(files.adapter) if files.adapter else Start()
    lineage = lineage.model_copy(update={"continued_from": start.continued, "stacked_on": start.stack})
    card = _model_card(files.folder, lineage)
    documents = {"README.md": card, "lineage.json": lineage.model_dump_json(indent=2) + "\n"}
    return Entry(
        source=upload_model(files, mlflow_run_id, documents),
        mlflow_run_id=mlflow_run_id,
        model=lineage.origin.model_id if lineage.origin else None,
        content=folders.content_digest(files.folder),
        beat=lineage.beat_version,
        lineage=lineage.tags(),
        description=card,
    )


def _model_card(model: Path, lineage: Lineage) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("regraft.promotion", ""), trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"plain": markdown.plain, "code": markdown.code}
    template = environment.get_template("model_card.jinja")
    card = read_card(model)
    wording = (card.objective if card else default_objective()).wording
    # Indented JSON is one code block in Markdown, whatever the user's templates hold.
    return str(template.render(dict(lineage), prompt_format=card and card.prompt_format.summary(), wording=wording))
