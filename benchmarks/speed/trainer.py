"""A trial's process. It prints a line after each step, and reads one before the next."""

import gc
import os
import sys
from importlib import import_module
from itertools import count

from benchmarks.speed.trials import OURS, Tick, Trial


def main(trial: Trial) -> None:
    ticks = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    steps = count(1)

    def on_step(tick: Tick) -> None:
        if next(steps) == trial.warm_up:
            gc.collect()  # What compiling leaves would otherwise stop one of the timed steps for half a second.
        print(tick.model_dump_json(), file=ticks, flush=True)
        input()

    input()
    module = trial.module or ("ours" if trial.trainer == OURS else "peers")
    import_module(f"benchmarks.speed.{module}").train(trial, on_step)


if __name__ == "__main__":
    main(Trial.model_validate_json(sys.argv[1]))
