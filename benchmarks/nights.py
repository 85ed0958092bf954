"""What a night costs: the figures and the plot of docs/performance.md.

Usage: python benchmarks/nights.py recipe DATA [--plot FILE]
       python benchmarks/nights.py incremental DATA [--nights N] [OVERRIDE...]
       python benchmarks/nights.py full DATA [OVERRIDE...]

DATA has banking77/. Each night is a whole `regraft run`, in a temporary REGRAFT_HOME unless that is set.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

RECIPE = Path(__file__).parents[1] / "configs" / "banking77.yaml"
ROWS, NEW_ROWS = 10_000, 100


class Night(NamedTuple):
    seconds: float
    result: Any
    ended: float

    @property
    def training(self) -> float:
        return float(self.result["train"]["seconds"])

    def parts(self) -> dict[str, float]:
        """By when the run's files were written."""
        root = Path(self.result["run_dir"])
        opened, merged, scored = (
            (root / name).stat().st_mtime for name in ("config.yaml", "merged/manifest.json", "eval/manifest.json")
        )
        return {
            "Imports, servers and data": opened - (self.ended - self.seconds),
            "Training steps": self.training,
            "Loading, checks, saving and merging": merged - opened - self.training,
            "Scoring": scored - merged,
            "Gate, upload and report": self.ended - scored,
        }


def command(*words: object) -> Night:
    started, whole = time.time(), [sys.executable, "-m", "regraft", *map(str, words), "--json"]
    result = json.loads(subprocess.run(whole, check=True, stdout=subprocess.PIPE).stdout)
    return Night(time.time() - started, result, time.time())


def recipe(data: Path, plot: Path | None) -> None:
    """The later night has another seed, so it trains as much as the first."""
    os.environ["BANKING77"], parts = str(data / "banking77"), {}
    for name, seed in {"First night": 0, "Later night": 1}.items():
        night = command("run", RECIPE, f"--seed={seed}")
        parts[name] = night.parts()
        print(f"{name}: {night.seconds:.0f} s, {night.seconds / night.training:.2f} times its training.")
        print(
            json.dumps([{part: round(seconds) for part, seconds in parts[name].items()}, night.result["metrics"]]),
            flush=True,
        )
    if plot:
        draw(parts, plot)


def draw(nights: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.5 + 0.45 * len(nights)), layout="constrained")
    axes, ends = figure.subplots(), [0.0] * len(nights)
    for part in next(iter(nights.values())):
        widths = [own[part] for own in nights.values()]
        bars = axes.barh(list(nights), widths, left=ends, height=0.6, label=part)
        axes.bar_label(
            bars, [f"{width:.0f}" if width >= 9 else "" for width in widths], label_type="center", color="white"
        )
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.set(xlabel="Seconds")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def incremental(data: Path, nights: int, overrides: list[str]) -> None:
    """A full night, and then so many with which the export grows to 10,000 rows.

    The gate sees a tenth of the export, and never the test rows that give the accuracy.
    """
    with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    random.Random(0).shuffle(rows)
    config = {
        "name": "growing",
        "model": {"base": "HuggingFaceTB/SmolLM2-135M"},
        "data": {"train": "export.csv", "prompt": "{text}\n", "completion": "{category}"},
        "gate": {"metric": "exact_match", "policy": "balanced"},
        "retrain": {"incremental": True},
    }
    Path("config.yaml").write_text(json.dumps(config))

    print("| Rows | Kind | Steps | Training, s | Whole night, s | Held-out exact match | Gate |")
    for count in range(ROWS - nights * NEW_ROWS, ROWS + 1, NEW_ROWS):
        with Path("export.csv").open("w", encoding="utf-8", newline="") as export:
            csv.writer(export).writerows([header, *rows[:count]])
        done = command("run", "config.yaml", *overrides)
        kind, steps = done.result["train"].get("kind", "full"), done.result["train"]["steps"]
        scores = f"{done.result['metrics']['candidate']['exact_match']:.3f} | {done.result['gate']['outcome']}"
        print(f"| {count:,} | {kind} | {steps} | {done.training:.0f} | {done.seconds:.0f} | {scores} |", flush=True)
    tested = command("evaluate", "models:/growing@champion", "config.yaml", f"--data.eval={data}/banking77/test.csv")
    print(f"The champion, on the test rows: {json.dumps(tested.result['metrics'])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["recipe", "incremental", "full"])
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--plot", type=lambda text: Path(text).absolute())
    parser.add_argument("--nights", type=int, default=20)
    arguments, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as scratch:
        os.environ["REGRAFT_HOME"] = str(Path(os.environ.get("REGRAFT_HOME", f"{scratch}/home")).absolute())
        os.chdir(scratch)
        if arguments.what == "recipe":
            recipe(arguments.data, arguments.plot)
        else:
            incremental(arguments.data, 0 if arguments.what == "full" else arguments.nights, overrides)


if __name__ == "__main__":
    main()
