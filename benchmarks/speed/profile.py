"""python -m benchmarks.speed.profile --data DIR

Where a step of short rows spends its time on a CPU, by torch's profiler, whose own cost counts against the products.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
import transformers

from benchmarks.speed import ours
from benchmarks.speed.trials import OURS, Trial
from benchmarks.speed.workloads import WORKLOADS
from regraft.system.jobs import HUGE_PAGES

PRODUCTS = {"mkldnn::_linear_pointwise", "aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_"}
WARM_UP, STEPS = 8, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    profiler, times = torch.profiler.profile(), list[float]()

    def on_step(_: object) -> None:
        if len(times) == WARM_UP:
            profiler.start()
        times.append(time.perf_counter())
        if len(times) == WARM_UP + STEPS + 1:
            profiler.stop()
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as folder:
        os.environ["REGRAFT_HOME"], workload = folder, WORKLOADS["cpu"]["short"]
        tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        workload.prepare(Path(folder), parser.parse_args().data, tokenizer, torch.float32)
        sizes = {"batch_size": workload.batch_size, "steps": workload.steps, "warm_up": WARM_UP}
        with suppress(KeyboardInterrupt):
            ours.train(Trial(trainer=OURS, folder=Path(folder), on_gpu=False, compile=False, **sizes), on_step)
    seconds, shares = times[-1] - times[WARM_UP], Counter[str]()
    for event in profiler.key_averages():
        shares["matrix products" if event.key in PRODUCTS else event.key] += event.self_cpu_time_total / 1e6 / seconds
    shares["Python, outside any operator"] = 1 - shares.total()
    print(f"A step takes {seconds / STEPS:.2f} s.")
    print(*(f"{share:6.1%} {name}" for name, share in shares.most_common(12)), sep="\n")


if __name__ == "__main__":
    if HUGE_PAGES.keys() - os.environ.keys():  # glibc reads it at the start, and a training process has it.
        os.execve(sys.executable, sys.orig_argv, os.environ | HUGE_PAGES)
    main()
