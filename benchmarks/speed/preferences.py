"""python -m benchmarks.speed.preferences --data DIR [--steps N] [--held-out N] [--peer TEXT]

DPO on PandaLM's pairs, against TRL: the same model, starting adapter, tokens, batches and optimizer. Both compute the
reference's log-probabilities before the first step, so that counts towards the wall time.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.report import Match, table
from benchmarks.speed.trials import ALPHA, LR, OURS, RANK, Tick, Trial, take_turns
from regraft.config import Config
from regraft.data.rows import text_hash
from regraft.data.tokenize import UNTRAINED, Example
from regraft.objectives.preference.store import PreferenceStore
from regraft.runs.folder import checkpoint_path
from regraft.runs.run import Run
from regraft.runs.validation import validate

_BASE, BATCH_SIZE, _BETA = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 0.1
_DPO: dict[str, Any] = {"preference": {"beta": _BETA}}
_MICRO_BATCH_TOKENS = 512
"""About the longest pairs' size, which is what TRL holds when it goes pair by pair."""
PAIRS_AT_ONCE = {"TRL, pair by pair": 1, "TRL, padded batches": BATCH_SIZE}


def argument_parser(module: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.speed.{module}")
    parser.add_argument("--data", type=Path, required=True, help="has pandalm/pairs.jsonl")
    parser.add_argument("--steps", type=int, default=80, help="of one epoch, with 8 pairs each")
    parser.add_argument("--held-out", type=int, default=160, help="pairs, whose prompts are not trained on")
    parser.add_argument("--peer", default="", help="only those with this text in their name")
    return parser


def main() -> None:
    arguments = argument_parser("preferences").parse_args()
    with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as scratch:
        os.environ["REGRAFT_HOME"], folder = str(Path(scratch, "home")), Path(scratch)
        write_rows(arguments.data, folder, arguments.steps * BATCH_SIZE, arguments.held_out)
        trials = trials_of(run := planned(folder, "train"), folder, arguments.peer)
        ours, *peers = take_turns(trials)
        matches = [Match(workload="DPO", ours=ours, peer=peer) for peer in peers]
        print(f"Each pair of figures is regraft's / the peer's.\n\n{table(matches)}", flush=True)
        adapters = {OURS: checkpoint_path(run.folder.checkpoints, run.plan.steps)}
        adapters |= {peer.trainer: folder / peer.trainer for peer in peers}
        _print_held_out_losses(planned(folder, "held-out"), adapters)


def write_rows(data: Path, folder: Path, trained: int, held_out: int) -> None:
    rows = list(map(json.loads, (data / "pandalm/pairs.jsonl").read_text("utf-8").splitlines()))
    rows.sort(key=lambda row: text_hash(json.dumps(row)))
    for name, count in {"train": trained, "held-out": held_out}.items():
        own = [row for row in rows if (text_hash(row["prompt"]) % 5 == 0) == (name == "held-out")]
        (folder / f"{name}.json").write_text(json.dumps(own[:count]))


def planned(folder: Path, rows: str, task: dict[str, Any] = _DPO) -> Run:
    steps = {"epochs": 1, "batch_size": BATCH_SIZE, "lr": LR, "schedule": "constant", "warmup_steps": 0, "ranks": 1}
    config = {
        "model": {"base": _BASE},
        "data": {"train": str(folder / f"{rows}.json"), "eval_fraction": 0},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "train": steps | {"micro_batch_tokens": _MICRO_BATCH_TOKENS},
    }
    return validate(Config.model_validate(config | task))


def trials_of(run: Run, folder: Path, wanted: str, module: str = "preferences") -> list[Trial]:
    from regraft.lora.jobs import ensure_initial_adapter
    from regraft.models.base import fetch_weights

    fetch_weights(run.base)
    ensure_initial_adapter(run.adapter_job)
    sizes = {"batch_size": BATCH_SIZE, "steps": run.plan.steps, "warm_up": 1, "module": module}
    ours = Trial(trainer=OURS, folder=folder, on_gpu=torch.cuda.device_count() > 0, compile=False, **sizes)
    return [ours, *(ours.model_copy(update={"trainer": peer}) for peer in PAIRS_AT_ONCE if wanted in peer)]


def train(trial: Trial, on_step: Callable[[Tick], None]) -> None:
    from benchmarks.speed.ours import take_steps
    from regraft.runs.run import ready_for_training

    run = planned(trial.folder, "train")
    if trial.trainer != OURS:
        return _train_peer(run, trial, on_step)
    ready_for_training(run)
    return take_steps(run.train_job, trial, on_step)


def _train_peer(run: Run, trial: Trial, on_step: Callable[[Tick], None]) -> None:
    import datasets
    import trl

    from benchmarks.speed.peers import reporter, trainer_settings

    class OnTokens(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    def save_and_tell(tick: Tick) -> None:
        if trainer.state.global_step == trial.steps:
            model.save_pretrained(trial.folder / trial.trainer, selected_adapters=["default"])
        on_step(tick)

    store, together = PreferenceStore(run.data.folder), PAIRS_AT_ONCE[trial.trainer]
    batches = list(map(run.plan.batch_order(store).positions, range(1, trial.steps + 1)))
    pairs = [_as_ids(store.sequence(row, 0), store.sequence(row, 1)) for batch in batches for row in batch]
    sizes = {"per_device_train_batch_size": together, "gradient_accumulation_steps": BATCH_SIZE // together}
    tuned = {"precompute_ref_log_probs": True, "train_sampling_strategy": "sequential", "max_length": None}
    settings, model = trl.DPOConfig(beta=_BETA, **trainer_settings(trial), **sizes, **tuned), _adapted(run)
    trainer = OnTokens(model, args=settings, train_dataset=datasets.Dataset.from_list(pairs))
    trainer.add_callback(reporter(save_and_tell, [int(store.lengths[own].sum()) for own in batches], trial.on_gpu))
    trainer.train()


def _as_ids(good: Example, bad: Example) -> dict[str, list[int]]:
    start = good.labels.count(UNTRAINED)
    return {"prompt_ids": good.input_ids[:start], "chosen_ids": good.labels[start:], "rejected_ids": bad.labels[start:]}


def _adapted(run: Run, adapter: Path | None = None) -> Any:
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(run.base.folder, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, adapter or run.folder.initial_adapter, is_trainable=adapter is None)


def _print_held_out_losses(run: Run, adapters: dict[str, Path]) -> None:
    """One scorer reads all the adapters."""
    from regraft.forward.matmul import use_fast_matmul
    from regraft.forward.paths import FastPath
    from regraft.inference.generation import row_losses

    def leads(model: Any) -> torch.Tensor:
        use_fast_matmul(model)
        path, rows = FastPath(model.eval(), in_chunks=True), range(len(store.index))
        losses = torch.tensor([row_losses(path, [store.sequence(row, 0), store.sequence(row, 1)]) for row in rows])
        return losses[:, 1] - losses[:, 0]

    store = PreferenceStore(run.data.folder)
    of_base = leads(_adapted(run, adapters[OURS]).unload())
    for name, adapter in adapters.items():
        gains = leads(_adapted(run, adapter).merge_and_unload()) - of_base
        loss, accuracy = -torch.nn.functional.logsigmoid(_BETA * gains).mean(), (gains > 0).float().mean()
        print(f"{name}: on {len(gains)} held-out pairs, the loss is {loss:.4f} and the accuracy {accuracy:.3f}.")


if __name__ == "__main__":
    main()
