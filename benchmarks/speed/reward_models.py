"""python -m benchmarks.speed.reward_models --data DIR [--steps N] [--held-out N] [--peer TEXT] [--own-start]

A reward model on PandaLM's pairs, against TRL: the same base, tokens, batches, LoRA settings and optimizer. Both start
from the head and adapter that TRL draws, unless --own-start is given.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.preferences import BATCH_SIZE, PAIRS_AT_ONCE, argument_parser, planned, trials_of, write_rows
from benchmarks.speed.report import Match, table
from benchmarks.speed.trials import ALPHA, OURS, RANK, Tick, Trial, take_turns
from regraft.objectives.preference.store import PreferenceStore
from regraft.runs.folder import checkpoint_path
from regraft.runs.run import Run

_TASK, _START = {"task": "reward_model"}, "start"


def main() -> None:
    parser = argument_parser("reward_models")
    parser.add_argument("--own-start", action="store_true", help="regraft draws its own head and adapter")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as scratch:
        os.environ["REGRAFT_HOME"], folder = str(Path(scratch, "home")), Path(scratch)
        write_rows(arguments.data, folder, arguments.steps * BATCH_SIZE, arguments.held_out)
        if not arguments.own_start:
            _, trial, *_ = trials_of(run := _planned(folder), folder, "", "reward_models")
            _peer(run, trial).model.save_pretrained(folder / _START)
        ours, *peers = take_turns(trials_of(run := _planned(folder), folder, arguments.peer, "reward_models"))
        matches = [Match(workload="Reward model", ours=ours, peer=peer) for peer in peers]
        print(f"Each pair of figures is regraft's / the peer's.\n\n{table(matches)}", flush=True)
        adapters = {OURS: checkpoint_path(run.folder.checkpoints, run.plan.steps)}
        for name, adapter in (adapters | {peer.trainer: folder / peer.trainer for peer in peers}).items():
            _print_held_out_scores(planned(folder, "held-out", _TASK), name, adapter)


def _planned(folder: Path) -> Run:
    start = str(folder / _START) if (folder / _START).exists() else None
    return planned(folder, "train", _TASK | {"lora": {"rank": RANK, "alpha": ALPHA, "continue_from": start}})


def train(trial: Trial, on_step: Callable[[Tick], None]) -> None:
    from benchmarks.speed.ours import take_steps

    run = _planned(trial.folder)
    return take_steps(run.train_job, trial, on_step) if trial.trainer == OURS else _train_peer(run, trial, on_step)


def _train_peer(run: Run, trial: Trial, on_step: Callable[[Tick], None]) -> None:
    from benchmarks.speed.peers import reporter

    def save_and_tell(tick: Tick) -> None:
        if trainer.state.global_step == trial.steps:
            trainer.model.save_pretrained(trial.folder / trial.trainer)
        on_step(tick)

    trainer, lengths = _peer(run, trial), PreferenceStore(run.data.folder).lengths
    trainer.add_callback(reporter(save_and_tell, [int(lengths[own].sum()) for own in _batches(run)], trial.on_gpu))
    trainer.train()


def _batches(run: Run) -> list[list[int]]:
    return list(map(run.plan.batch_order(PreferenceStore(run.data.folder)).positions, range(1, run.plan.steps + 1)))


def _peer(run: Run, trial: Trial) -> Any:
    import datasets
    import peft
    import trl

    from benchmarks.speed.peers import trainer_settings

    class OnTokens(trl.RewardTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    store, together = PreferenceStore(run.data.folder), PAIRS_AT_ONCE[trial.trainer]
    pairs = [
        {"chosen_ids": store.sequence(row, 0).input_ids, "rejected_ids": store.sequence(row, 1).input_ids}
        for batch in _batches(run)
        for row in batch
    ]
    sizes = {"per_device_train_batch_size": together, "gradient_accumulation_steps": BATCH_SIZE // together}
    settings = trl.RewardConfig(
        train_sampling_strategy="sequential", max_length=None, **trainer_settings(trial), **sizes
    )
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    return OnTokens(_with_a_new_head(run), settings, train_dataset=datasets.Dataset.from_list(pairs), peft_config=lora)


def _with_a_new_head(run: Run) -> Any:
    import transformers

    transformers.set_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(run.base.folder, num_labels=1, dtype=torch.float32)


@torch.no_grad()
def _print_held_out_scores(run: Run, name: str, adapter: Path) -> None:
    """By plain transformers, one text at a time."""
    import peft

    model = peft.PeftModel.from_pretrained(_with_a_new_head(run), adapter).merge_and_unload().eval()
    texts = PreferenceStore(run.data.folder).sequences
    scores = torch.cat([model(torch.tensor([texts[number].input_ids])).logits[0] for number in range(len(texts))])
    leads = scores[::2] - scores[1::2]
    loss, accuracy = -torch.nn.functional.logsigmoid(leads).mean(), (leads > 0).float().mean()
    print(
        f"{name}: on {len(leads)} held-out pairs, the loss is {loss:.4f} and the accuracy {accuracy:.3f}.", flush=True
    )


if __name__ == "__main__":
    main()
