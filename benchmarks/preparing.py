"""python benchmarks/preparing.py BANKING77_TRAIN_CSV [ROWS...]

Times `regraft check`, which reads, splits and tokenises, on files of so many distinct rows, and takes its peak memory.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

_SETTINGS = ["--model.base=HuggingFaceTB/SmolLM2-135M", "--data.prompt={text}\n", "--data.completion={category}"]


def write_rows(source: Path, count: int, out: Path) -> None:
    with source.open(encoding="utf-8", newline="") as lines, out.open("w", encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(lines)
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([f"{n}: {text}", label] for n, (text, label) in enumerate(islice(cycle(rows), count)))


def measure(source: Path, count: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(source, count, Path(scratch, "rows.csv"))
        Path(scratch, "config.yaml").write_text("data: {train: rows.csv}")
        command = [sys.executable, "-m", "regraft", "check", "config.yaml", *_SETTINGS]
        environment = os.environ | {"REGRAFT_HOME": scratch}
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=scratch, env=environment, stdout=sys.stderr).pid, 0)
        seconds = time.perf_counter() - started
    if status:
        sys.exit("regraft check failed.")
    return f"| {count:,} | {seconds:.0f} | {usage.ru_utime + usage.ru_stime:.0f} | {usage.ru_maxrss / 2**20:.2f} |"


if __name__ == "__main__":
    print("| Rows | Wall time, s | CPU time, s | Peak memory, GiB |\n|---|---|---|---|")
    for rows in sys.argv[2:] or (1_000, 100_000, 1_000_000):
        print(measure(Path(sys.argv[1]), int(rows)), flush=True)
