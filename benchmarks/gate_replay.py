"""Replays 120 nights of real classifiers through the gate's own code. docs/gate.md has the method and the results.

python benchmarks/gate_replay.py --data DIR {banking77,e2e} [--draws N] [--cache FILE]
"""

import argparse
import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from regraft.config.schema.evaluation import GateConfig
from regraft.evaluation.results import Outcome
from regraft.gate.comparison import Pairs
from regraft.gate.policy import compare_with_best, compare_with_rival, is_the_better, may_ratchet

Labelled = list[tuple[str, str]]
Served = Callable[[list[list[Outcome]]], Iterator[int]]
"""Takes each night's outcomes, and gives the night whose model is in service after each but the first."""

NIGHTS, FIRST_ROWS, TRAIN_ROWS, TEST_ROWS = 120, 1200, 10_003, 3080
STEPS, BATCH, LR = 600, 64, 6e-3
SIZES, HARM = (200, 1000), 0.01


def banking77(data: Path) -> tuple[Labelled, Labelled]:
    train, test = (_table(data / "banking77" / name, "text", "category") for name in ("train.csv", "test.csv"))
    return train, test


def e2e(data: Path) -> tuple[Labelled, Labelled]:
    """The task is to tell a restaurant's customer rating from its description."""
    ratings = {
        ref: re.search(r"customer rating\[(.*?)\]", mr) for ref, mr in _table(data / "e2e/trainset.csv", "ref", "mr")
    }
    rows = [(text, rating[1] if rating else "none") for text, rating in ratings.items()]
    chosen = [rows[place] for place in np.random.default_rng(0).permutation(len(rows))[: TRAIN_ROWS + TEST_ROWS]]
    return chosen[:TRAIN_ROWS], chosen[TRAIN_ROWS:]


def _table(path: Path, *columns: str) -> Labelled:
    with path.open(newline="", encoding="utf-8") as lines:
        return [(row[columns[0]], row[columns[1]]) for row in csv.DictReader(lines)]


def train_nights(train: Labelled, test: Labelled) -> np.ndarray:
    """For each night and test row, whether the model is right, and its probability of the right label."""
    from sentence_transformers import SentenceTransformer

    encoder, names = (
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"),
        sorted({label for _, label in train}),
    )
    inputs, asked = (
        8 * torch.tensor(encoder.encode([text for text, _ in rows], batch_size=64)) for rows in (train, test)
    )
    labels, right = (torch.tensor([names.index(label) for _, label in rows]) for rows in (train, test))
    arrival, nights = torch.randperm(len(train), generator=torch.manual_seed(0)), []
    for night, size in enumerate(np.linspace(FIRST_ROWS, len(train), NIGHTS).astype(int)):
        torch.manual_seed(night)
        export = arrival[:size]
        chances = _fit(inputs[export], _as_exported(labels[export], night, len(names)), len(names))(asked).softmax(1)
        nights.append(torch.stack([chances.argmax(1) == right, chances.gather(1, right[:, None])[:, 0]]).detach())
    return torch.stack(nights).numpy()


def _as_exported(labels: Tensor, night: int, count: int) -> Tensor:
    """Every twentieth night a fifth of the labels is off by one: whole labels and scattered rows, in turn."""
    if night % 20 != 13:
        return labels
    is_shifted = labels % 5 == night % 5 if night % 40 == 13 else torch.rand(len(labels)) < 0.2
    return (labels + is_shifted) % count


def _fit(inputs: Tensor, labels: Tensor, count: int) -> nn.Module:
    model = nn.Sequential(nn.Linear(inputs.shape[1], 128), nn.GELU(), nn.Linear(128, count))
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, STEPS)
    for _ in range(STEPS):
        batch = torch.randint(len(inputs), (BATCH,))
        nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


def outcomes_of(night: np.ndarray) -> list[Outcome]:
    sizes = {"label_tokens": 1, "label_bytes": 1}
    return [
        Outcome(
            row_id=str(row), group=str(row), loss_sum=-np.log(chance + 1e-30), scores={"exact_match": right}, **sizes
        )
        for row, (right, chance) in enumerate(night.T.tolist())
    ]


def through_the_gate(policy: str) -> Served:
    gate = GateConfig(metric="exact_match", policy=policy)

    def served(nights: list[list[Outcome]]) -> Iterator[int]:
        champion = best = 0
        for night, candidate in enumerate(nights[1:], 1):
            pairs = {rival: Pairs(gate.metric, False, candidate, nights[rival], 0, 0) for rival in (champion, best)}
            verdict = compare_with_rival(gate, pairs[champion], "the champion")
            if verdict.passed and best != champion:
                verdict = compare_with_best(gate, verdict, pairs[best], "the best")
            if verdict.passed:
                champion, best = night, best if may_ratchet(gate) and not is_the_better(pairs[best]) else night
            yield champion

    return served


def replay(scores: np.ndarray, draws: int) -> Iterator[str]:
    rules = {"no gate": lambda nights: iter(range(1, NIGHTS))} | {
        f"`{one}`": through_the_gate(one) for one in ("strict", "balanced")
    }
    outcomes, random = list(map(outcomes_of, scores)), np.random.default_rng(0)
    for size in SIZES:
        found: dict[str, list[tuple[float, ...]]] = {name: [] for name in rules}
        for order in (random.permutation(TEST_ROWS) for _ in range(draws)):
            seen, truth = (
                [[night[row] for row in order[:size]] for night in outcomes],
                scores[:, 0, order[max(SIZES) :]].mean(1),
            )
            for name, rule in rules.items():
                found[name].append(_judged(np.array([0, *rule(seen)]), truth))
        for name, years in found.items():
            accuracy, gap, promotions, harmful = np.mean(years, axis=0)
            yield f"| {size:,} | {name} | {accuracy:.2%} | {100 * gap:.2f} | {promotions:.1f} | {harmful:.2f} |"


def _judged(served: np.ndarray, truth: np.ndarray) -> tuple[float, ...]:
    accuracy, ceiling = truth[served[1:]].mean(), np.maximum.accumulate(truth)[1:].mean()
    return accuracy, ceiling - accuracy, np.count_nonzero(np.diff(served)), (np.diff(truth[served]) < -HARM).sum()


def main() -> None:
    sets = {"banking77": banking77, "e2e": e2e}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=sets)
    parser.add_argument("--data", type=Path, required=True, help="has banking77/ and e2e/")
    parser.add_argument("--draws", type=int, default=100, help="of the held-out rows")
    parser.add_argument("--cache", type=Path, help="a .npy file that keeps the models' answers")
    arguments = parser.parse_args()
    is_cached = arguments.cache and arguments.cache.exists()
    scores = np.load(arguments.cache) if is_cached else train_nights(*sets[arguments.set](arguments.data))
    if arguments.cache and not is_cached:
        np.save(arguments.cache, scores)
    print("| Held-out rows | Policy | Accuracy served | Points below the ceiling | Promotions | Harmful ones |")
    for line in replay(scores, arguments.draws) if arguments.draws else ():
        print(line, flush=True)


if __name__ == "__main__":
    main()
