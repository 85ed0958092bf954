"""One check's outcome, and how a failure becomes a cause and a remedy."""

import logging
from collections.abc import Callable
from typing import Literal

from regraft.errors import CrashError, DiskFullError, RegraftError, explain_full_disk, first_line
from regraft.records import Record
from regraft.redaction import redact

log = logging.getLogger(__name__)

_ASK_FOR_HELP = "Report this to regraft, with doctor.log from REGRAFT_HOME."


class Check(Record):
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    remedy: str | None = None


class NotApplicableError(Exception):
    """Its message says why there is nothing to check."""


def run_check(name: str, test: Callable[[], str], advice: str = "") -> Check:
    """`test` returns what it found, or raises. `advice` is added to the remedy that the error itself gives."""
    log.info("Checking %s.", name)
    try:
        return Check(name=name, status="ok", detail=redact(test()))
    except NotApplicableError as reason:
        return Check(name=name, status="skipped", detail=str(reason))
    except Exception as error:  # One broken part must not keep the others from being checked.
        log.debug("The check of %s failed.", name, exc_info=True)
        cause, remedy = _cause_and_remedy(error)
        return Check(name=name, status="failed", detail=cause, remedy=f"{remedy} {advice}".strip() or _ASK_FOR_HELP)


def _cause_and_remedy(error: Exception) -> tuple[str, str]:
    if full_disk := explain_full_disk(error):
        error = DiskFullError(full_disk)
    if not isinstance(error, RegraftError):
        return redact(f"{type(error).__name__}: {first_line(error)}."), ""
    return f"{error.cause.replace('debug.log', 'doctor.log')}.", "" if isinstance(error, CrashError) else error.remedy
