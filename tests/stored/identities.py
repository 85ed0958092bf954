"""Configs whose run names and digests must never change: skipped nights, resuming and rollbacks are keyed by them."""

from regraft import load_config
from regraft.runs.validation import RunInputs

LABELS = {"data.train": "all.jsonl", "data.prompt": "{text}\n", "data.completion": "{label}"}
PAIRS = {"model.base": "org/encoder", "data.train": "pairs.jsonl"}
CONFIGS = {
    "defaults": {"data.train": "parity.jsonl"},
    "templates": LABELS,
    "plain text": {"data.train": "texts.jsonl"},
    "chat": {"data.train": "chats.jsonl", "data.eval": "held-chats.jsonl"},
    "chat from columns": LABELS | {"task": "chat", "data.system": "Name the colour."},
    "a base in a folder": LABELS | {"model.base": "models/tiny"},
    "new tokens": LABELS | {"model.new_tokens": ["item", "<colour>"]},
    "qlora in bf16": LABELS | {"model.quantization": "nf4", "train.precision": "bf16"},
    "lora methods": LABELS | {"lora.dora": True, "lora.rslora": True, "lora.lr_ratio": 4, "lora.targets": ["q_proj"]},
    "a schedule": LABELS | {"seed": 7, "train.lr": 1e-3, "train.epochs": 2, "train.schedule": "cosine"},
    "engine settings": LABELS | {"train.ranks": 2, "train.zero": 3, "train.micro_batch_tokens": 64},
    "sets and guards": LABELS
    | {
        "evaluate.sets.other": "other.jsonl",
        "gate.metric": "exact_match",
        "gate.guards": [{"metric": "loss", "set": "other", "max_drop": 0.5}],
    },
    "weighted sources": LABELS | {"data.train": ["half.jsonl", {"path": "other.jsonl", "weight": 2}]},
    "continued": LABELS | {"lora.continue_from": "models:/continued/1", "lora.rank": 8},
    "stacked": LABELS | {"lora.stack_on": ["models:/continued/1"]},
    "embedder": PAIRS,
    "embedder with mining": PAIRS | {"embedding.mine_negatives": 2, "embedding.temperature": 0.1},
    "decoder as embedder": PAIRS | {"model.base": "org/tiny", "task": "embedding"},
}


def identity_of(overrides):
    config = load_config(overrides={"name": "golden", "model.base": "org/tiny"} | overrides)
    inputs = RunInputs(config)
    run, request = inputs.validate(), inputs.request
    return {
        "run": run.name,
        "rows": run.data.summary.counts.digest,
        "tokens": run.data.summary.tokens_digest,
        "request": {"key": request.key, **request.model_dump(include={"settings", "rows", "training"})},
    }
