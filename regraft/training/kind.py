"""Whether a run trains in full or continues the champion, and why."""

from datetime import datetime
from typing import Literal

from regraft.records import StoredRecord


class TrainingKind(StoredRecord):
    reason: str
    """A sentence for the report."""
    recipe: str
    """The digest of the settings that the weights depend on."""
    full_at: datetime
    """When a model was last trained in full, whether or not it was promoted."""
    parent: tuple[int, int] | None = None
    """The number and the time of creation of the version that is continued."""
    stale: int = 0
    """The examples that were changed or removed since the weights were last trained in full."""

    @property
    def name(self) -> Literal["full", "incremental"]:
        return "incremental" if self.parent else "full"

    def summary(self) -> dict[str, str]:
        """For a result, and for `regraft check`."""
        return {"kind": self.name, "kind_reason": self.reason}
