"""What holds while a flow runs: its logs, its locks and mirror, and what it leaves behind when it ends."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from prefect.logging.handlers import APILogHandler

from regraft import folders
from regraft.cache import using_cache
from regraft.config import Config
from regraft.errors import RegraftError, explain_full_disk, first_line
from regraft.redaction import redact
from regraft.runs.provenance import DebugLog, RedactingFormatter, listening
from regraft.runs.run import Run
from regraft.runs.validation import RunInputs
from regraft.scheduling.mirror import Mirror, mirrored
from regraft.scheduling.retention import apply_retention
from regraft.tasks.base import reused_tasks
from regraft.tasks.events import emit
from regraft.tasks.records import open_run
from regraft.tracking.tracker import Tracker

log = logging.getLogger(__name__)


@dataclass
class FlowScope:
    name: str
    """The model's, as far as it is known yet."""
    debug_log: DebugLog

    @contextmanager
    def of(self, config: Config) -> Iterator[None]:
        self.name = config.name
        with using_cache():
            yield
        apply_retention(config)


@contextmanager
def flow_scope(carried: dict[str, Any] | None) -> Iterator[FlowScope]:
    name = str((carried or {}).get("name", "regraft"))
    scope, prefect_log = FlowScope(name, DebugLog()), APILogHandler(logging.INFO)
    prefect_log.setFormatter(RedactingFormatter())
    token = reused_tasks.set({})
    with listening(scope.debug_log), listening(prefect_log):
        try:
            yield scope
        except BaseException as error:
            log.debug("The run failed.", exc_info=True)
            if isinstance(error, Exception):  # Anything else is a cancellation or an eviction.
                emit("failed", scope.name, reason=redact(explain_full_disk(error) or first_line(error)))
            raise
        finally:
            reused_tasks.reset(token)


@contextmanager
def run_scope(run: Run, inputs: RunInputs, debug_log: DebugLog) -> Iterator[tuple[Tracker, Mirror | None]]:
    with folders.locked(run.folder.root):
        log.info("Run: %s", run.folder.root)
        run.folder.root.mkdir(exist_ok=True)
        run.folder.trimmed.unlink(missing_ok=True)
        debug_log.keep_in(run.folder.root)
        with mirrored(run) as mirror:
            tracker = open_run(run, inputs)
            try:
                yield tracker, mirror
            except BaseException as error:
                with suppress(RegraftError):  # If MLflow is what failed, the first error says so.
                    if mirror:
                        mirror.require_lock()  # Otherwise the run's status is its new holder's to set.
                    tracker.end("FAILED" if isinstance(error, Exception) else "KILLED")
                raise
