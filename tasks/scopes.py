"""What holds while a flow runs: its logs, the lock on its run, and the status that MLflow is left with."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect.logging.handlers import APILogHandler

from regraft import folders
from regraft.errors import RegraftError
from regraft.runs.provenance import DebugLog, RedactingFormatter, listening
from regraft.runs.run import Run
from regraft.tasks.base import reused_tasks
from regraft.tasks.records import open_run
from regraft.tracking.tracker import Tracker

log = logging.getLogger(__name__)


@contextmanager
def flow_scope() -> Iterator[DebugLog]:
    debug_log, prefect_log = DebugLog(), APILogHandler(logging.INFO)
    prefect_log.setFormatter(RedactingFormatter())
    token = reused_tasks.set({})
    with listening(debug_log), listening(prefect_log):
        try:
            yield debug_log
        except BaseException:
            log.debug("The run failed.", exc_info=True)
            raise
        finally:
            reused_tasks.reset(token)


@contextmanager
def run_scope(run: Run, debug_log: DebugLog) -> Iterator[Tracker]:
    with folders.locked(run.folder.root):
        log.info("Run: %s", run.folder.root)
        run.folder.root.mkdir(exist_ok=True)
        debug_log.keep_in(run.folder.root)
        tracker = open_run(run)
        try:
            yield tracker
        except BaseException as error:
            with suppress(RegraftError):  # If MLflow is what failed, the first error says so.
                tracker.end("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
