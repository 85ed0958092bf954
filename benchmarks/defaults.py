"""The default recipe against others around it: the figures of docs/performance.md.

Usage: python benchmarks/defaults.py DATA [SET...]. Finished runs and scores in REGRAFT_HOME are reused.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Scoring comes afterwards, since a run would score the base and the champion too.
UNSCORED = {"data.eval": "null", "data.eval_fraction": 0, "keep_runs": "all"}
CHATS_TO_TRAIN = 128


@dataclass(frozen=True)
class Trials:
    config: dict[str, Any]
    metric: str
    recipes: list[dict[str, float]]
    """Keys of `train`. The first is empty, and so has the defaults."""


def banking77(data: Path) -> Trials:
    files = {"train": f"{data}/banking77/train_30shot.csv", "eval": f"{data}/banking77/test.csv"}
    config = {
        "model": {"base": "HuggingFaceTB/SmolLM2-135M"},
        "data": files | {"prompt": "{text}\n", "completion": "{category}"},
    }
    return Trials(config, "exact_match", [{}, {"lr": 1e-3}])


def e2e(data: Path) -> Trials:
    files = {"train": f"{data}/e2e/train_every26th.csv", "eval": f"{data}/e2e/testset_w_refs.csv"}
    config = {"model": {"base": "openai-community/gpt2"}, "data": files | {"prompt": "{mr}\n", "completion": "{ref}"}}
    return Trials(config, "bleu", [{}, {"lr": 2e-3, "epochs": 2}])


def chat(data: Path) -> Trials:
    """Glaive's chats with tool calls, each once, split by their place in the file."""
    rows = list(
        dict.fromkeys(map(json.dumps, json.loads((data / "sharegpt/glaive_toolcall_en_demo.json").read_text())))
    )
    files = {"train": scratch("chats.jsonl"), "eval": scratch("other-chats.jsonl")}
    files["train"].write_text("\n".join(rows[:CHATS_TO_TRAIN]))
    files["eval"].write_text("\n".join(rows[CHATS_TO_TRAIN:]))
    config = {"model": {"base": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "data": files | {"max_length": 512}}
    return Trials(config, "loss", [{}, {"lr": 3e-3}, {"lr": 3e-4}])


def scratch(name: str) -> Path:
    folder = Path(os.environ.get("REGRAFT_HOME", ".regraft"), "benchmarks").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def regraft(*words: object, settings: dict[str, Any]) -> dict[str, Any]:
    flags = (f"--{key}={value}" for key, value in settings.items())
    command = [sys.executable, "-m", "regraft", *map(str, words), *flags, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def show(name: str, trials: Trials) -> None:
    config = scratch(f"{name}.yaml")
    config.write_text(json.dumps(trials.config | {"name": name}, default=str))
    print(f"\n| {name} | Steps | Peak learning rate | {trials.metric} | Loss |\n|---|---|---|---|---|", flush=True)
    for recipe in trials.recipes:
        settings = UNSCORED | {f"train.{key}": value for key, value in recipe.items()}
        plan, run = regraft("check", config, settings=settings)["plan"], regraft("run", config, settings=settings)
        scored = regraft("evaluate", run["run_dir"], config, settings={"evaluate.metrics": trials.metric})
        scores = " | ".join(f"{scored['metrics']['candidate'][metric]:.3f}" for metric in (trials.metric, "loss"))
        print(f"| {recipe or 'defaults'} | {plan['steps']} | {plan['lr']:g} | {scores} |", flush=True)


if __name__ == "__main__":
    sets = {make.__name__: make for make in (banking77, e2e, chat)}
    for chosen in sys.argv[2:] or sets:
        show(chosen, sets[chosen](Path(sys.argv[1]).absolute()))
