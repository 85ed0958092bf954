"""Thirty whole nights of a tiny model on Banking77 tickets, some with a broken export. docs/nights.md has the result.

python benchmarks/broken_exports.py --data DIR
"""

import argparse
import csv
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from regraft import RegraftError, flows
from regraft.flows.server import prefect_server
from regraft.registry.status import read_status

Rows = list[dict[str, str]]
NIGHTS, FIRST_ROWS, NEW_ROWS, LABELS, NEW_LABEL_ON = 30, 600, 20, 10, 16
CHANCE = random.Random(0)


def unassigned(rows: Rows, share: float = 0.7) -> Rows:
    return [row | {"category": "Unassigned"} if CHANCE.random() < share else row for row in rows]


def shifted(rows: Rows) -> Rows:
    return [row | {"category": later["category"]} for row, later in zip(rows, [*rows[1:], rows[0]], strict=True)]


def swapped(rows: Rows) -> Rows:
    first, second, *_ = sorted({row["category"] for row in rows})
    return [row | {"category": {first: second, second: first}.get(row["category"], row["category"])} for row in rows]


def filtered(rows: Rows) -> Rows:
    lost = sorted({row["category"] for row in rows})[:2]
    return [row for row in rows if row["category"] not in lost]


def breakages(others: Rows) -> dict[int, tuple[str, Callable[[Rows], Rows]]]:
    return {
        4: ("70% of the labels become Unassigned", unassigned),
        5: ("the same again, with more rows", unassigned),
        8: (
            "70% of the new rows are Unassigned",
            lambda rows: rows[: -2 * NEW_ROWS] + unassigned(rows[-2 * NEW_ROWS :]),
        ),
        11: ("the labels slip by one row", shifted),
        14: ("another project's data", lambda rows: others[: len(rows)]),
        18: (
            "half the labels are empty",
            lambda rows: [row | {"category": row["category"] * (n % 2)} for n, row in enumerate(rows)],
        ),
        20: ("texts are cut to 12 characters", lambda rows: [row | {"text": row["text"][:12]} for row in rows]),
        22: ("two labels are swapped", swapped),
        24: ("two labels' rows are filtered out", filtered),
        26: ("the export stops half way", lambda rows: rows[: len(rows) // 2]),
    }


def exports(tickets: Rows, others: Rows) -> Iterator[tuple[str | None, Rows]]:
    """Each night brings new rows, a few corrections and another `exported_at`. One brings a new label."""
    *usual, late = sorted({row["category"] for row in tickets})[: LABELS + 1]
    waiting, of_late = ([row for row in tickets if row["category"] in own] for own in (usual, [late]))
    truth, rows = {row["text"]: row["category"] for row in tickets}, []
    for night in range(1, NIGHTS + 1):
        arrived = [waiting.pop() for _ in range(NEW_ROWS if rows else FIRST_ROWS)]
        arrived += [of_late.pop() for _ in range(40 if night == NEW_LABEL_ON else 2 * (night > NEW_LABEL_ON))]
        rows = [row | {"category": truth[row["text"]]} if CHANCE.random() < 0.2 else row for row in rows]
        rows += [row | {"category": CHANCE.choice(usual)} if CHANCE.random() < 0.03 else row for row in arrived]
        what, damage = breakages(others).get(night, (None, list))
        yield what, [row | {"exported_at": f"night {night}"} for row in damage(rows)]


def save_tiny_model(folder: Path, texts: list[str]) -> None:
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts, vocab_size=2000, special_tokens=["</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="</s>")
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def run_night(rows: Rows, folder: Path) -> tuple[str, str]:
    with (folder / "tickets.csv").open("w", newline="", encoding="utf-8") as lines:
        writer = csv.DictWriter(lines, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    config = {
        "name": "tickets",
        "model": {"base": str(folder / "base")},
        "data": {"train": str(folder / "tickets.csv"), "prompt": "{text}\n", "completion": "{category}"},
        "lora": {"whole_modules": "all"},
        "train": {"max_steps": 200, "lr": 0.003},
        "gate": {"metric": "exact_match", "policy": "balanced", "after_rollback": "wait", "max_recall_drop": 0.5},
    }
    try:
        gate = flows.retrain(config=config)["gate"]
    except RegraftError as error:
        return "failed", str(error)
    return "held" if gate["held"] else gate["outcome"], gate["reason"]


def _read(path: Path) -> Rows:
    with path.open(newline="", encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    return CHANCE.sample(rows, len(rows))


def main(data: Path, folder: Path) -> None:
    tickets = _read(data / "banking77/train.csv")
    others = [{"text": row["text"], "category": row["label"]} for row in _read(data / "sentiment/reviews.csv")]
    save_tiny_model(folder / "base", [text for row in tickets for text in row.values()])
    served_broken = held_ordinary = 0
    for night, (breakage, rows) in enumerate(exports(tickets, others), 1):
        before = night > 1 and read_status("tickets")["champion"]
        outcome, reason = run_night(rows, folder)
        served_broken += bool(breakage and read_status("tickets")["champion"] != before)
        held_ordinary += not breakage and outcome in ("held", "failed")
        print(f"| {night} | {breakage or 'ordinary'} | {outcome} | {reason} |", flush=True)
    print(f"Broken exports served: {served_broken}. Ordinary nights held or failed: {held_ordinary}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has banking77/ and sentiment/")
    with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as scratch:
        os.environ["REGRAFT_HOME"] = str(Path(scratch, "home"))
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        data = parser.parse_args().data
        with prefect_server():
            main(data, Path(scratch))
