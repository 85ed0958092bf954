"""The load of this machine while a run is open, for MLflow's tab of system metrics."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlflow.entities import Metric
from mlflow.system_metrics.metrics.base_metrics_monitor import BaseMetricsMonitor
from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor
from mlflow.utils.time import get_current_time_millis

from regraft.errors import RegraftError
from regraft.tracking.store import explained, open_client

log = logging.getLogger(__name__)

_FIRST_SECONDS, _LONGEST_SECONDS, _GROWTH = 1.0, 30.0, 1.2
"""A run of seconds gets a curve, and one of days not too many points."""


class _Sampler:
    """MLflow's own sends nothing in its first ten seconds, and gives up when the server is away once."""

    def __init__(self, run_id: str) -> None:
        self._run_id, self._client, self.has_ended = run_id, open_client(), threading.Event()
        self._monitors: list[BaseMetricsMonitor] = [CPUMonitor()]
        with suppress(ImportError, RuntimeError):  # There is no NVIDIA GPU.
            self._monitors.append(GPUMonitor())
        with explained():
            self._began = self._client.get_run(run_id).info.start_time

    def run(self) -> None:
        self._sample()  # The CPU's load is that since the call before.
        pause, is_last = _FIRST_SECONDS, False
        while not is_last:
            is_last, pause = self.has_ended.wait(pause), min(pause * _GROWTH, _LONGEST_SECONDS)
            try:
                with explained():
                    self._client.log_batch(self._run_id, self._sample())
            except RegraftError as error:
                log.debug("One sample of system metrics is lost. %s", error)

    def _sample(self) -> list[Metric]:
        """A step is a second since the run began, so a resumed run goes on after its first part."""
        now, values = get_current_time_millis(), dict[str, float]()
        for monitor in self._monitors:
            monitor.collect_metrics()
            values |= monitor.aggregate_metrics()
            monitor.clear_metrics()
        return [
            Metric(f"system/{name}", value, now, max(0, now - self._began) // 1000) for name, value in values.items()
        ]


@contextmanager
def logging_system_metrics(run_id: str) -> Iterator[None]:
    sampler = _Sampler(run_id)
    (thread := threading.Thread(target=sampler.run, daemon=True)).start()
    try:
        yield
    finally:
        sampler.has_ended.set()
        thread.join(_LONGEST_SECONDS)
