"""Continuing against training afresh, and accuracy as an adapter is shrunk: the figures of docs/adapters.md.

It needs BANKING77, as configs/banking77.yaml does. Finished runs and scores in REGRAFT_HOME are reused.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CONFIG = str(Path(__file__).parents[1] / "configs" / "banking77.yaml")
# Scoring comes afterwards, since a run would score the base and the champion too.
UNSCORED = ["--data.eval=null", "--data.eval_fraction=0", "--keep_runs=all"]
NEW_TOKEN = ["--model.new_tokens=<intent>", "--data.prompt={text}\n<intent>"]
SHRINKINGS = ["--rank=8", "--rank=4", "--rank=2", "--rank=1", "--energy=0.9"]


def regraft(*words: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "regraft", *words, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def write_half(path: Path) -> Path:
    """Every second row, and so 15 of each intent."""
    with Path(os.environ["BANKING77"], "train_30shot.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *sorted(rows, key=lambda row: row[header.index("category")])[::2]])
    return path


def train_all(half: Path) -> dict[str, dict[str, Any]]:
    first = regraft("run", CONFIG, *UNSCORED, "--name=half", f"--data.train={half}", "--lora.rank=8", "--lora.alpha=16")
    on_all, continued = ["run", CONFIG, *UNSCORED, *NEW_TOKEN], f"--lora.continue_from={first['run_dir']}"
    return {
        "rank 8, half the rows": first,
        "continued at rank 16": regraft(*on_all, continued),
        "continued for half an epoch": regraft(*on_all, continued, "--train.epochs=0.5"),
        "afresh at rank 16": regraft(*on_all),
    }


def scores(model: str) -> str:
    metrics = regraft("evaluate", model, CONFIG, "--evaluate.limit=1000")["metrics"]["candidate"]
    return f"{metrics['exact_match']:.3f} | {metrics['loss']:.3f}"


def show_shrinking(adapter: str, scratch: Path) -> None:
    print("\n| Resized with | Parameters | Mean energy kept | Exact match | Loss |\n|---|---|---|---|---|")
    for number, flag in enumerate(SHRINKINGS):
        made = regraft("adapter", "resize", adapter, flag, f"--out={scratch / str(number)}")
        energy = sum(module["energy"] for module in made["modules"].values()) / len(made["modules"])
        print(f"| `{flag}` | {made['parameters']:,} | {energy:.3f} | {scores(made['adapter_dir'])} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs = train_all(write_half(Path(scratch, "half.csv")))
        print("| Adapter | Steps | Tokens | Seconds | Exact match | Loss |\n|---|---|---|---|---|---|", flush=True)
        for title, run in runs.items():
            cost = f"{run['train']['steps']} | {run['train']['tokens']:,} | {run['train']['seconds']:.0f}"
            print(f"| {title} | {cost} | {scores(run['run_dir'])} |", flush=True)
        show_shrinking(runs["continued at rank 16"]["adapter_dir"], Path(scratch))


if __name__ == "__main__":
    main()
