"""python -m benchmarks.speed.embedders --data DIR [WORKLOAD...]

regraft against sentence-transformers' trainer: the same model, LoRA, loss, optimizer and batches.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.speed.report import Match, row, table
from benchmarks.speed.trials import ALPHA, LR, OURS, RANK, Tick, Trial, take_turns
from regraft.config import Config
from regraft.data.readers import rows_of
from regraft.data.sources import find_files
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.embedding.embedding_tokenizer import TextEncoder
from regraft.objectives.embedding.store import GroupStore
from regraft.runs.run import Run
from regraft.runs.validation import validate
from regraft.training.schedule import BatchOrder

_MINILM, _SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"
_AS_IT_COMES, _TUNED = "sentence-transformers", "sentence-transformers, no dropout"
_TEMPERATURE, _WARM_UP = 0.05, 2

Pairs = Iterator[tuple[str, str]]


def claims_and_abstracts(data: Path) -> Pairs:
    (file,) = find_files(str(data / "scifact"), "train")
    return ((one.fields["query"], one.fields["pos"][0]) for one in rows_of(file))


def messages_of_one_intent(data: Path) -> Pairs:
    """No text appears twice, so that regraft gains nothing by embedding it once."""
    by_intent = defaultdict(list)
    with (data / "banking77" / "train.csv").open(encoding="utf-8", newline="") as lines:
        for one in csv.DictReader(lines):
            by_intent[one["category"]].append(one["text"])
    return (pair for texts in by_intent.values() for pair in zip(texts[::2], texts[1::2], strict=False))


class Workload(NamedTuple):
    base: str
    pairs: Callable[[Path], Pairs]
    batch_size: int
    steps: int


WORKLOADS = {
    "abstracts": Workload(_MINILM, claims_and_abstracts, 32, 12),
    "messages": Workload(_MINILM, messages_of_one_intent, 64, 32),
    "messages-decoder": Workload(_SMOLLM, messages_of_one_intent, 32, 10),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.embedders")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--data", type=Path, required=True, help="has scifact/ and banking77/train.csv")
    arguments, matches = parser.parse_args(), []
    for name in arguments.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as folder:
            os.environ["REGRAFT_HOME"] = str(Path(folder, "home"))
            trials = _prepare(WORKLOADS[name], arguments.data.resolve(), Path(folder))
            ours, *peers = take_turns(trials)
        matches += [Match(workload=name, ours=ours, peer=peer) for peer in peers]
        print(*map(row, matches[-len(peers) :]), sep="\n", file=sys.stderr)
    print(f"Each pair of figures is regraft's / the peer's.\n\n{table(matches)}")


def _prepare(workload: Workload, data: Path, folder: Path) -> list[Trial]:
    pairs = [{"query": query, "positive": positive} for query, positive in workload.pairs(data)]
    whole_batches = pairs[: len(pairs) - len(pairs) % workload.batch_size]
    (folder / "pairs.json").write_text(json.dumps(whole_batches))
    # One step more, since the last would save a checkpoint, which the peer does not.
    steps = {"max_steps": workload.steps + 1, "batch_size": workload.batch_size, "warmup_steps": 0, "ranks": 1}
    config = {
        "model": {"base": workload.base},
        "data": {"train": str(folder / "pairs.json"), "eval_fraction": 0},
        "embedding": {"temperature": _TEMPERATURE},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "train": steps | {"lr": LR, "schedule": "constant"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    sizes = {"batch_size": workload.batch_size, "steps": workload.steps, "warm_up": _WARM_UP, "module": "embedders"}
    ours = Trial(trainer=OURS, folder=folder, on_gpu=torch.cuda.device_count() > 0, compile=False, **sizes)
    peers = [_AS_IT_COMES, _TUNED] if workload.base == _MINILM else [_TUNED]  # SmolLM2 has no dropout.
    return [ours, *(ours.model_copy(update={"trainer": peer}) for peer in peers)]


def train(trial: Trial, on_step: Callable[[Tick], None]) -> None:
    from regraft.models.base import fetch_weights

    run = validate(Config.model_validate_json((trial.folder / "config.json").read_text()))
    fetch_weights(run.base)
    (_train_ours if trial.trainer == OURS else _train_peer)(run, trial, on_step)


def _train_ours(run: Run, trial: Trial, on_step: Callable[[Tick], None]) -> None:
    from benchmarks.speed.ours import take_steps
    from regraft.lora.initialisation import create_adapter

    run.folder.initial_adapter.mkdir(parents=True)
    create_adapter(run.adapter_job)
    take_steps(run.train_job, trial, on_step)


def _train_peer(run: Run, trial: Trial, on_step: Callable[[Tick], None]) -> None:
    import datasets
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    from benchmarks.speed.peers import reporter, trainer_settings

    pairs, tokens = _batches(run, trial.steps)
    model = _peers_model(run, trial)
    settings = trainer_settings(trial) | {"per_device_train_batch_size": trial.batch_size}
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(**settings, batch_sampler=_in_order),
        datasets.Dataset.from_list(pairs),
        loss=MultipleNegativesRankingLoss(model, scale=1 / _TEMPERATURE),
    )
    trainer.add_callback(reporter(on_step, tokens, trial.on_gpu))
    trainer.train()


def _batches(run: Run, steps: int) -> tuple[list[dict[str, str]], list[int]]:
    """The pairs in regraft's order, and the tokens of each step."""
    store, embedding = GroupStore(run.data.folder), run.data.summary.prompt_format.embedding
    order, encoder = BatchOrder(store, 0, run.plan.batch_size), TextEncoder(load_tokenizer(run.base.folder), embedding)
    pairs, tokens = [], []
    for groups in ([store[at] for at in order.positions(step)] for step in range(1, steps + 1)):
        queries, positives = [one.query for one in groups], [store.passages.with_id(one.positives[0]) for one in groups]
        pairs += [{"anchor": q.words, "positive": p.words} for q, p in zip(queries, positives, strict=True)]
        tokens.append(sum(map(len, encoder.queries(queries) + encoder.passages(positives))))
    return pairs, tokens


def _peers_model(run: Run, trial: Trial) -> Any:
    import peft
    from sentence_transformers import SentenceTransformer

    from regraft.objectives.embedding.embedding_tokenizer import save_format

    folder = trial.folder / trial.trainer
    folder.mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(run.base.folder / name)
    embedding, tokenizer = run.data.summary.prompt_format.embedding, load_tokenizer(run.base.folder)
    save_format(embedding, tokenizer, run.base.shape.hidden_size, folder, trust_remote_code=False)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0} if trial.trainer == _TUNED else {}
    model = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32}, config_kwargs=no_dropout)
    model.add_adapter(
        peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", exclude_modules=["pooler.dense"])
    )
    return model


def _in_order(dataset: Any, batch_size: int, drop_last: bool, **_: Any) -> Any:
    return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, drop_last)


if __name__ == "__main__":
    main()
