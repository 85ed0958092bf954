"""python -m benchmarks.speed.images --data DIR [--images N] [--own N] [--peer TEXT]

One epoch of questions about images, against TRL: the same model, starting adapter, batches and optimizer, and one
tile an image. No image has been encoded before, and the time counts from the start of each process.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.trials import ALPHA, LR, OURS, RANK, Measurement, Tick, Trial, take_turns
from regraft.config import Config
from regraft.data.store import TokenStore
from regraft.data.tokenize import UNTRAINED
from regraft.images.processors import SMALL_IMAGE_MODEL
from regraft.runs.run import Run
from regraft.runs.validation import validate

_BATCH_SIZE = 16
_ROWS_AT_ONCE = {"TRL, whole batches": _BATCH_SIZE, "TRL, four rows at a time": 4}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.images")
    parser.add_argument("--data", type=Path, required=True, help="has easy_vqa/train.jsonl")
    parser.add_argument("--images", type=int, default=30, help="the first so many, with all their questions")
    parser.add_argument("--own", type=int, default=64, help="rows that each have an image of their own")
    parser.add_argument("--peer", default="", help="only those with this text in their name")
    arguments = parser.parse_args()
    print("Each pair of figures is regraft's / the peer's.\n")
    print("| Workload | Peer | Speed-up | Seconds | Peak memory, GiB | Last step's loss |\n" + "|---" * 6 + "|")
    for name, rows in _workloads(arguments.data / "easy_vqa", arguments.images, arguments.own).items():
        ours, *peers = _measured(rows, arguments.peer) if rows else [None]
        for peer in peers:
            print(_table_row(f"{name}, {len(rows)} rows", ours, peer), flush=True)


def _workloads(folder: Path, images: int, own: int) -> dict[str, list[dict[str, str]]]:
    by_image: dict[str, list[dict[str, str]]] = {}
    for row in map(json.loads, (folder / "train.jsonl").read_text("utf-8").splitlines()):
        by_image.setdefault(row["image"], []).append(row | {"image": str(folder.resolve() / row["image"])})
    questions = list(by_image.values())
    return {
        "An image for each row": [rows[0] for rows in questions[:own]],
        f"{images} images": [row for rows in questions[:images] for row in rows],
    }


def _measured(rows: list[dict[str, str]], wanted: str) -> list[Measurement]:
    from regraft.runs.run import ready_for_training

    with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as scratch:
        os.environ["REGRAFT_HOME"], folder = str(Path(scratch, "home")), Path(scratch)
        (folder / "rows.json").write_text(json.dumps(rows))
        ready_for_training(run := _planned(folder))
        sizes = {"batch_size": _BATCH_SIZE, "steps": run.plan.steps, "warm_up": 0, "module": "images"}
        ours = Trial(trainer=OURS, folder=folder, on_gpu=torch.cuda.device_count() > 0, compile=False, **sizes)
        peers = (ours.model_copy(update={"trainer": peer}) for peer in _ROWS_AT_ONCE if wanted in peer)
        return take_turns([ours, *peers])


def _table_row(workload: str, ours: Any, peer: Any) -> str:
    formats = {"wall_seconds": ".0f", "peak_gib": ".1f", "final_loss": ".2f"}
    cells = (" / ".join(format(getattr(one, name), shape) for one in (ours, peer)) for name, shape in formats.items())
    return f"| {workload} | {peer.trainer} | {peer.wall_seconds / ours.wall_seconds:.2f} | {' | '.join(cells)} |"


def _planned(folder: Path) -> Run:
    steps = {"epochs": 1, "batch_size": _BATCH_SIZE, "lr": LR, "schedule": "constant", "warmup_steps": 0, "ranks": 1}
    config = {
        "model": {"base": SMALL_IMAGE_MODEL},
        "data": {"train": str(folder / "rows.json"), "eval_fraction": 0},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "train": steps,
    }
    return validate(Config.model_validate(config))


def train(trial: Trial, on_step: Callable[[Tick], None]) -> None:
    if trial.trainer != OURS:
        return _train_peer(trial, on_step)
    from benchmarks.speed.ours import take_steps

    return take_steps(_planned(trial.folder).train_job, trial, on_step)


def _train_peer(trial: Trial, on_step: Callable[[Tick], None]) -> None:
    import datasets
    import peft
    import transformers
    import trl

    from benchmarks.speed.peers import reporter, trainer_settings

    run, rows = _planned(trial.folder), json.loads((trial.folder / "rows.json").read_text())
    store, together = TokenStore(run.data.folder), _ROWS_AT_ONCE[trial.trainer]
    batches = list(map(run.plan.batch_order(store).positions, range(1, trial.steps + 1)))
    dataset = datasets.Dataset.from_list([_as_trl_has_it(rows[at]) for batch in batches for at in batch])
    base = transformers.AutoModelForImageTextToText.from_pretrained(run.base.folder, dtype=torch.float32)
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    sizes = {"per_device_train_batch_size": together, "gradient_accumulation_steps": _BATCH_SIZE // together}
    trainer = trl.SFTTrainer(
        peft.PeftModel.from_pretrained(base, run.folder.initial_adapter, is_trainable=True),
        args=trl.SFTConfig(**trainer_settings(trial), **sizes, train_sampling_strategy="sequential", max_length=None),
        train_dataset=dataset.cast_column("image", datasets.Image()),
        processing_class=transformers.AutoProcessor.from_pretrained(run.base.folder, **one_tile),
    )
    trainer.data_collator = partial(
        _without_the_last_line_break, trainer.data_collator, base.generation_config.eos_token_id
    )
    first = trainer.data_collator([trainer.train_dataset[0]])
    assert first["pixel_values"].shape[1] == 1, "The peer must have one tile too."
    trainer.add_callback(reporter(on_step, [int(store.index["length"][own].sum()) for own in batches], trial.on_gpu))
    trainer.train()


def _without_the_last_line_break(collate: Callable[[Any], Any], eos: int, rows: Any) -> Any:
    """The template writes one after the end of the turn. TRL would train it, and the losses could not be compared."""
    batch = collate(rows)
    batch["labels"][:, 1:][batch["labels"][:, :-1] == eos] = UNTRAINED
    return batch


def _as_trl_has_it(row: dict[str, str]) -> dict[str, Any]:
    asked, answer = {"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}
    return {"image": row["image"], "prompt": [asked], "completion": [answer]}


if __name__ == "__main__":
    main()
