"""One trainer on one workload, in a process of its own that takes a step only when it is told to."""

import os
import subprocess
import sys
import time
from pathlib import Path

from regraft.records import Record
from regraft.system.jobs import HUGE_PAGES
from regraft.system.spawn import spawn, stop

OURS = "regraft"
RANK, ALPHA, LR = 16, 32, 1e-4


class Trial(Record):
    trainer: str
    folder: Path
    """Holds `base/` and the rows."""
    batch_size: int
    steps: int
    warm_up: int
    on_gpu: bool
    compile: bool
    module: str | None = None
    """Of a benchmark that has its own `train`."""
    bf16: bool = False
    """On a CPU. A GPU always has it."""
    repeats: bool = False
    """Whether the timed steps take the warm-up's batches again, so that each trainer has met their shapes."""

    def batch_of(self, step: int) -> int:
        return step - self.warm_up if self.repeats and step > self.warm_up else step


class Tick(Record):
    """The end of an optimizer step."""

    tokens: int
    loss: float
    peak_memory: int


class Measurement(Record):
    trainer: str
    tokens_per_second: float
    wall_seconds: float
    """From the start of the process, so with imports, loading and compilation."""
    peak_gib: float
    final_loss: float


class TrialError(Exception):
    pass


def take_turns(trials: list[Trial]) -> list[Measurement]:
    """Step by step in turn, so that a shared machine's changing speed treats them all alike."""
    runners: list[_Runner] = []
    try:
        runners.extend(map(_Runner, trials))
        for _ in range(trials[0].steps):
            for runner in runners:
                runner.step()
    finally:
        stop([runner.process for runner in runners], grace_seconds=0)
    return [runner.measurement() for runner in runners]


class _Runner:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._log = trial, trial.folder / f"{trial.trainer}.log"
        self._ticks: list[Tick] = []
        self._seconds: list[float] = []
        command = [sys.executable, "-m", "benchmarks.speed.trainer", trial.model_dump_json()]
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            # Peers get huge pages too, although they would not ask for them.
            environment = HUGE_PAGES | os.environ | {"REGRAFT_HOME": str(trial.folder / "home")}
            self.process = spawn(command, env=environment, **pipes)

    def step(self) -> None:
        assert self.process.stdout
        started = time.perf_counter()
        print(file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise TrialError(f"{self._trial.trainer} ended with status {self.process.wait()}: {last_words}")
        self._seconds.append(time.perf_counter() - started)
        self._ticks.append(Tick.model_validate_json(line))

    def measurement(self) -> Measurement:
        warm_up, last = self._trial.warm_up, self._ticks[-1]
        return Measurement(
            trainer=self._trial.trainer,
            tokens_per_second=sum(tick.tokens for tick in self._ticks[warm_up:]) / sum(self._seconds[warm_up:]),
            wall_seconds=sum(self._seconds),
            peak_gib=last.peak_memory / 2**30,
            final_loss=last.loss,
        )
