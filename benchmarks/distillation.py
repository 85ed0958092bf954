"""The figures of docs/distillation.md.

    python benchmarks/distillation.py classifier BANKING77 OUT
    python benchmarks/distillation.py top-tokens PAIRS_JSONL [--rows N]

BANKING77 has train.csv, test.csv, and the first 30 rows of each label in train_30shot.csv. Each line of PAIRS_JSONL
has a prompt and a chosen answer.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

import regraft  # noqa: F401  # It switches the libraries' telemetry off.

CONFIG = Path(__file__).parents[1] / "configs" / "banking77_student.yaml"
LARGE, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELLED, KEPT = 5, (1, 4, 16, 32, 128, 1024)


def read_rows(path: Path) -> list[tuple[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def write_rows(path: Path, rows: list[tuple[str, ...]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def accuracy(*flags: str) -> float:
    line = [sys.executable, "-m", "regraft", "run", str(CONFIG), *flags, "--json"]
    result = json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)
    return float(result["metrics"]["candidate"]["exact_match"])


def classifier(data: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    os.environ |= {"REGRAFT_HOME": str(out / "home"), "BANKING77": str(out)}
    seen, counts = read_rows(data / "train_30shot.csv"), Counter[str]()
    labelled = [row for row in seen if not counts.update([row[1]]) and counts[row[1]] <= LABELLED]
    barred = {" ".join(text.lower().split()) for text, _ in seen + read_rows(data / "test.csv")}
    texts = [(text,) for text, _ in read_rows(data / "train.csv") if " ".join(text.lower().split()) not in barred]
    write_rows(out / "labelled.csv", [("text", "category"), *labelled])
    write_rows(out / "texts.csv", [("text",), *texts])
    shutil.copyfile(data / "test.csv", out / "test.csv")
    alone, larger = "--distill.teacher=null", "--model.base=sentence-transformers/all-mpnet-base-v2"
    teacher = accuracy("--name=teacher", alone, larger, f"--data.train={data / 'train_30shot.csv'}")
    before, student = accuracy("--name=alone", alone, f"--data.train={out / 'labelled.csv'}"), accuracy()
    print(f"{len(labelled)} labelled rows: {before:.4f}. With {len(texts)} more texts: {student:.4f}.")
    print(f"The teacher: {teacher:.4f}. The student closes {(student - before) / (teacher - before):.0%} of the gap.")


def top_tokens(pairs: Path, rows: int) -> None:
    """Against the whole divergence, at the start of training. The gradient is that in the student's logits."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from regraft.objectives.distillation.loss import SoftTargets

    tokenizer, sums = AutoTokenizer.from_pretrained(SMALL), defaultdict(lambda: torch.zeros(6, dtype=torch.float64))
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (LARGE, SMALL)]
    distinct = {row["prompt"]: row["chosen"] for row in map(json.loads, pairs.read_text().splitlines())}
    for prompt, answer in islice(distinct.items(), rows):
        asked = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        labels = torch.tensor([*tokenizer.encode(answer), tokenizer.eos_token_id])
        with torch.no_grad():
            ids = torch.cat([torch.tensor(asked["input_ids"]), labels[:-1]])[None]
            theirs, ours = (model(ids).logits[0, -len(labels) :].log_softmax(1) for model in models)
        whole, exact = (theirs.exp() * (theirs - ours)).sum(), ours.exp() - theirs.exp()
        for kept in KEPT:
            chances, top = theirs.exp().topk(kept)
            rest = theirs.exp().scatter(1, top, 0).sum(1, keepdim=True)
            targets = SoftTargets(top, chances, rest, labels[:, None], torch.zeros_like(rest))
            losses, gradient = targets.loss_with_gradient(ours, torch.arange(len(labels)))
            squares = (gradient - exact).square().sum(), exact.square().sum()
            sums[kept] += torch.tensor([len(labels), chances.sum(), losses.sum(), whole, *squares])
    for kept, (count, mass, loss, whole, error, size) in sums.items():
        errors = f"loss {loss / whole - 1:+.1%}, gradient {(error / size).sqrt():.1%}"
        print(f"top {kept}: {mass / count:.1%} of the mass, {errors} ({count:.0f} tokens, KL {whole / count:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["classifier", "top-tokens"])
    parser.add_argument("paths", type=lambda text: Path(text).absolute(), nargs="+")
    parser.add_argument("--rows", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.what == "classifier":
        classifier(*arguments.paths)
    else:
        top_tokens(arguments.paths[0], arguments.rows)


if __name__ == "__main__":
    main()
