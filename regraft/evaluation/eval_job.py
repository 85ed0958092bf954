"""One model on one set of rows, and the outcomes that it has had on any of those rows before."""

from collections.abc import Callable
from pathlib import Path

import regraft
from regraft.config.schema.types import Auto
from regraft.data.store import RowSet
from regraft.evaluation.results import Outcome, Outcomes
from regraft.inference.eval_model import EvalModel
from regraft.lora.lookup import named_base
from regraft.models.base import fetch_weights
from regraft.models.metadata import TOKENIZATION, PromptFormat
from regraft.records import Record, digest
from regraft.system import folders

OUTCOMES = "outcomes.json"
_PREFIX = 16
OutcomeSource = Callable[[str], Outcomes | None]
"""Finds outcomes that are not on this disk, by an `EvalJob`'s `scoring_key`."""


class EvalJob(Record):
    """One model on one set of rows in one format."""

    eval_model: EvalModel
    set_name: str | None
    rows: RowSet
    prompt_format: PromptFormat
    limit: int | None
    max_length: int
    max_new_tokens: int | Auto | None
    """None when no metric needs answers."""
    labels: list[str] | None
    """Those beyond the rows' own. None when no metric needs labels."""
    chooses: bool
    needs_confidence: bool = False
    earlier: Path | None = None
    """A file of outcomes with the same `scoring_key`."""

    @property
    def scoring_key(self) -> str:
        """Of the model and how it is asked, but not of the rows."""
        settings = self.model_dump(exclude={"eval_model", "rows", "limit", "earlier"})
        return digest(
            regraft.__version__,
            TOKENIZATION,
            self.eval_model.content,
            self.eval_model.dtype,
            settings,
            *(self.rows.shots or ()),
        )

    @property
    def key(self) -> str:
        """It begins as the `scoring_key` does, so that the cache can be searched by that."""
        return self.scoring_key[:_PREFIX] + digest(self.scoring_key, self.rows.digest, self.limit)

    @property
    def folder(self) -> Path:
        return folders.cache_entry("outcomes", self.key)

    def outcomes(self) -> Outcomes:
        return Outcomes.load(self.folder / OUTCOMES)

    def with_earlier(self, elsewhere: OutcomeSource, scratch: Path) -> "EvalJob":
        """With the latest that the cache has, or else with what is found elsewhere."""
        if cached := folders.latest_like(self.folder, _PREFIX):
            return self.model_copy(update={"earlier": cached / OUTCOMES})
        if not (found := elsewhere(self.scoring_key)):
            return self
        found.save(file := scratch / f"{self.key}-earlier.json")
        return self.model_copy(update={"earlier": file})

    def of_the_base(self) -> "EvalJob":
        """For `regraft evaluate` and a sweep, which score one model alone. One that names no base is its own."""
        model = self.eval_model
        if not (pin := model.pin or (model.metadata and model.metadata.base)):
            return self
        if model.pin:
            folder = model.folder
        else:
            fetch_weights(base := named_base(pin.source, pin.revision, model.trust_remote_code))
            folder, pin = base.folder, base.pin
        untrained = {"title": "the base", "folder": folder, "adapter": None, "content": pin.revision, "metadata": None}
        changes = {"eval_model": model.model_copy(update=untrained), "prompt_format": self.rows.prompt_format}
        return self.model_copy(update=changes)

    def known(self, basis: str) -> dict[int, Outcome]:
        """By the rows' ids."""
        earlier = Outcomes.load(self.earlier) if self.earlier else None
        return {int(row.row_id, 16): row for row in earlier.rows} if earlier and earlier.basis == basis else {}
