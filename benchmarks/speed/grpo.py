"""python -m benchmarks.speed.grpo --data DIR [--workload NAME] [--steps N] [--peer TEXT]

GRPO against TRL, sampling included: the same model, starting adapter, prompts, sizes and optimizer. Each draws its own
samples, and counts their tokens with their prompts'. The reward costs nothing and differs within every group, so that
regraft can leave none out.
"""

import argparse
import csv
import json
import os
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.speed.report import Match, table
from benchmarks.speed.trials import ALPHA, LR, OURS, RANK, Tick, Trial, take_turns
from regraft.config import Config
from regraft.objectives.rl.store import PromptStore
from regraft.runs.run import Run, ready_for_training
from regraft.runs.validation import validate

_PROMPTS, _GROUP, _MICRO_BATCH_TOKENS = 4, 8, 512
_SAMPLES_AT_ONCE = {"TRL, 4 samples a pass": 4, "TRL, 32 samples a pass": 32}


class Workload(NamedTuple):
    base: str
    max_new_tokens: int
    rows: Callable[[Path], list[dict[str, Any]]]


def _questions(data: Path) -> list[dict[str, Any]]:
    with (data / "gsm8k/train.jsonl").open(encoding="utf-8") as lines:
        return [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in islice(lines, 1000)]


def _beginnings(data: Path) -> list[dict[str, Any]]:
    with (data / "sentiment/reviews.csv").open(encoding="utf-8", newline="") as file:
        return [
            {"prompt": " ".join(row["text"].split()[:4])} for row in csv.DictReader(file) if row["source"] == "imdb"
        ]


_WORKLOADS = {
    "gsm8k": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", 64, _questions),
    "reviews": Workload("HuggingFaceTB/SmolLM2-135M", 16, _beginnings),
}


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.grpo")
    parser.add_argument("--data", type=Path, required=True, help="has gsm8k/ and sentiment/")
    parser.add_argument("--workload", choices=_WORKLOADS, default="gsm8k")
    parser.add_argument("--steps", type=int, default=5, help="of which the first is not timed")
    parser.add_argument("--peer", default="", help="only those with this text in their name")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as scratch:
        os.environ["REGRAFT_HOME"], folder = str(Path(scratch, "home")), Path(scratch)
        _write_config(_WORKLOADS[arguments.workload], arguments.data, folder)
        ready_for_training(_planned(folder))
        sizes = {"batch_size": _PROMPTS, "steps": arguments.steps, "warm_up": 1, "module": "grpo"}
        trial = Trial(trainer=OURS, folder=folder, on_gpu=torch.cuda.device_count() > 0, compile=False, **sizes)
        others = (trial.model_copy(update={"trainer": peer}) for peer in _SAMPLES_AT_ONCE if arguments.peer in peer)
        ours, *peers = take_turns([trial, *others])
    matches = [Match(workload=f"GRPO, {arguments.workload}", ours=ours, peer=peer) for peer in peers]
    print(f"Each pair of figures is regraft's / the peer's.\n\n{table(matches)}")


def _write_config(workload: Workload, data: Path, folder: Path) -> None:
    (folder / "rows.json").write_text(json.dumps(workload.rows(data)))
    steps = {"epochs": 1, "batch_size": _PROMPTS, "lr": LR, "schedule": "constant", "warmup_steps": 0, "ranks": 1}
    config = {
        "model": {"base": workload.base},
        "data": {"train": str(folder / "rows.json"), "eval_fraction": 0},
        "rl": {"rewards": [f"{__file__}:reward"], "group_size": _GROUP, "max_new_tokens": workload.max_new_tokens},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "train": steps | {"micro_batch_tokens": _MICRO_BATCH_TOKENS},
    }
    (folder / "config.json").write_text(json.dumps(config))


def _planned(folder: Path) -> Run:
    return validate(Config.model_validate_json((folder / "config.json").read_bytes()))


def train(trial: Trial, on_step: Callable[[Tick], None]) -> None:
    from benchmarks.speed.ours import take_steps

    run = _planned(trial.folder)
    return take_steps(run.train_job, trial, on_step) if trial.trainer == OURS else _train_peer(run, trial, on_step)


def _train_peer(run: Run, trial: Trial, on_step: Callable[[Tick], None]) -> None:
    import datasets
    import peft
    import transformers
    import trl

    from benchmarks.speed.peers import reporter, trainer_settings

    store, together, tokens = PromptStore(run.data.folder), _SAMPLES_AT_ONCE[trial.trainer], list[int]()
    positions = [at for step in range(1, trial.steps + 1) for at in run.plan.batch_order(store).positions(step)]
    rows = [store.row(at).fields | {"prompt_tokens": len(store[at])} for at in positions]

    def counting(completion_ids: list[list[int]], prompt_tokens: list[int], **_: object) -> list[float]:
        tokens.append(sum(map(len, completion_ids)) + sum(prompt_tokens))
        return reward(completion_ids)

    sizes = {"per_device_train_batch_size": together, "gradient_accumulation_steps": _PROMPTS * _GROUP // together}
    sampling = {"num_generations": _GROUP, "max_completion_length": run.config.rl.max_new_tokens}
    settings = trl.GRPOConfig(shuffle_dataset=False, **trainer_settings(trial), **sizes, **sampling)
    base = transformers.AutoModelForCausalLM.from_pretrained(run.base.folder, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, run.folder.initial_adapter, is_trainable=True)
    trainer = trl.GRPOTrainer(model, counting, settings, datasets.Dataset.from_list(rows))
    trainer.add_callback(reporter(on_step, tokens, trial.on_gpu))
    trainer.train()


if __name__ == "__main__":
    main()
